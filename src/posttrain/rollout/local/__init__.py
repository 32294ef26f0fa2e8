"""Sampling from a transformers model in this process."""

from posttrain.rollout.local.engine import LocalEngine

__all__ = ["LocalEngine"]
