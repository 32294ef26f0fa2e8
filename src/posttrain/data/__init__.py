"""Carries samples from the sampler to the trainer."""

from posttrain.data.sample import Sample

__all__ = ["Sample"]
