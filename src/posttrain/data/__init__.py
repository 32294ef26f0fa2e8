"""Carries samples from the sampler to the trainer: a store, a plan made from its metadata, and a loader."""

from posttrain.data.loader import LoadedBatch, Loader, PackedBatch
from posttrain.data.packing import pack
from posttrain.data.plan import MiniBatch, Plan
from posttrain.data.sample import Sample
from posttrain.data.slices import SampleSlice, whole_sample
from posttrain.data.store import Store, Writer

__all__ = [
    "LoadedBatch",
    "Loader",
    "MiniBatch",
    "PackedBatch",
    "Plan",
    "Sample",
    "SampleSlice",
    "Store",
    "Writer",
    "pack",
    "whole_sample",
]
