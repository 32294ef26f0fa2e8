"""The sizes that a job's memory follows from. They come from headers and meta tensors, so no weight is read."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import nn

from posttrain.models.activations import Activations, measure_activations
from posttrain.models.head import output_layer
from posttrain.models.skeleton import Skeleton
from posttrain.quant.qat import qat_setting
from posttrain.teachers.teacher import Teacher
from posttrain.teachers.weights import loading_bytes
from posttrain.training.config import TrainingConfig
from posttrain.training.export import check_export
from posttrain.training.inputs import Inputs
from posttrain.training.student import adapt

_META = torch.device("meta")


@dataclass(frozen=True)
class Parameters:
    """Numbers of values."""

    total: int
    trained: int
    quantized: int

    @classmethod
    def of(cls, modules: Iterable[nn.Module]) -> "Parameters":
        modules = list(modules)
        weights = {weight for module in modules for weight in module.parameters(recurse=False)}
        settings = [(module, setting) for module in modules if (setting := qat_setting(module))]
        return cls(
            sum(weight.numel() for weight in weights),
            sum(weight.numel() for weight in weights if weight.requires_grad),
            sum(getattr(module, name).numel() for module, setting in settings for name in setting.weights),
        )


@dataclass(frozen=True)
class StudentFootprint:
    whole: Parameters
    layer: Parameters  # the largest
    root: Parameters  # all outside the layers: the embedding, the head and the last norm
    head: Parameters
    largest_tensor: int  # values
    largest_part: int  # bytes that are read from the checkpoint at once
    width: int
    vocab_size: int
    activations: Activations


@dataclass(frozen=True)
class TeachersFootprint:
    """In bytes, of the teachers or the reference model."""

    resident: int  # all of them, with what they share counted once
    largest: int  # one teacher
    largest_part: int  # a layer, an embedding or a head, while it loads
    layer: int
    head: int
    loading_head: int
    heads: int  # how many differ
    per_sample: int  # the most teachers that score one sample
    width: int
    activations: Activations  # of the widest
    sample_themselves: bool  # in a warm-up


@dataclass(frozen=True)
class Footprint:
    student: StudentFootprint
    teachers: TeachersFootprint | None
    longest: int  # tokens in a sample
    typical: float  # the mean of a step's samples, if they are the longest that there are


def measure_footprint(
    config: TrainingConfig, inputs: Inputs[Any], dtype: torch.dtype, device: torch.device
) -> Footprint:
    lengths = heapq.nlargest(config.batch_size, (item.longest for item in inputs.items))
    teachers = _teachers(config, inputs, dtype) if inputs.frozen else None
    return Footprint(_student(config, inputs, dtype, device), teachers, lengths[0], fmean(lengths))


def _student(config: TrainingConfig, inputs: Inputs[Any], dtype: torch.dtype, device: torch.device) -> StudentFootprint:
    skeleton = Skeleton(inputs.student.weights, inputs.student.config, dtype, _META)
    model, layers = skeleton.model.requires_grad_(not config.lora_rank), skeleton.layer_modules
    # Quantizers read their weights' values, and what they add is counted apart.
    if not config.qat:
        adapt(model, config)
    activations = measure_activations(model, layers, expands_kv=device.type == "cuda")
    if config.qat:
        adapt(model, config)
    check_export(model, inputs, config)
    in_layers = {module for layer in layers for module in layer.modules()}
    return StudentFootprint(
        whole=Parameters.of(model.modules()),
        layer=max((Parameters.of(layer.modules()) for layer in layers), key=lambda counts: counts.total),
        root=Parameters.of(set(model.modules()) - in_layers),
        head=Parameters.of(output_layer(model).modules()),
        largest_tensor=max(weight.numel() for weight in model.parameters()),
        largest_part=max(part.checkpoint.span(part.sources) for part in skeleton.parts),
        width=_width(model),
        vocab_size=output_layer(model).weight.shape[0],
        activations=activations,
    )


def _teachers(config: TrainingConfig, inputs: Inputs[Any], dtype: torch.dtype) -> TeachersFootprint:
    teachers = [Teacher(description, dtype, _META) for description in inputs.frozen.values()]
    parts = [teacher.body_parts + teacher.head_parts for teacher in teachers]
    heads = {tuple(part.key for part in teacher.head_parts): teacher.head_parts for teacher in teachers}.values()
    widest = max((teacher.skeleton for teacher in teachers), key=lambda skeleton: _width(skeleton.model))
    warms_up = bool(getattr(config, "teacher_warmup_steps", 0))
    return TeachersFootprint(
        resident=sum({part.key: part.nbytes for own in parts for part in own}.values()),
        largest=max(sum(part.nbytes for part in set(own)) for own in parts),
        largest_part=max(loading_bytes(part) for own in parts for part in own),
        layer=max(part.nbytes for teacher in teachers for part in teacher.skeleton.layers),
        head=max(sum(part.nbytes for part in head) for head in heads),
        loading_head=max(sum(map(loading_bytes, head)) for head in heads),
        heads=len(heads),
        per_sample=max(len(getattr(item, "teachers", teachers)) for item in inputs.items),
        width=_width(widest.model),
        activations=measure_activations(widest.model.requires_grad_(), widest.layer_modules, expands_kv=False),
        sample_themselves=warms_up
        and any(item.completion_ids is None for item in inputs.items[: inputs.training_count]),
    )


def _width(model: nn.Module) -> int:
    return output_layer(model).weight.shape[1]
