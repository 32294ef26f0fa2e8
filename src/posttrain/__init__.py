"""Post-training for language models. Import the module that you need; this one loads nothing."""

__version__ = "0.1.0"
