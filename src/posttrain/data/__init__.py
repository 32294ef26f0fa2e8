"""Carries samples from the sampler to the trainer."""

from posttrain.data.packing import pack
from posttrain.data.sample import Sample

__all__ = ["Sample", "pack"]
