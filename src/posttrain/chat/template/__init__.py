"""A model's own chat template behind the same interface."""
