"""Conversations and completions to train on."""

from posttrain.training.dataset import Example, Examples, read_examples

__all__ = ["Example", "Examples", "read_examples"]
