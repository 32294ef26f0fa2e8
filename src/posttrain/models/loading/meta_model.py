"""A model without its weights, divided into weight groups that are loaded, attached and detached one by one."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from posttrain import cpu
from posttrain.internals import own_buffers, own_parameters
from posttrain.memory import allocate
from posttrain.models.architecture import text_model
from posttrain.models.fusion import fuse_layers
from posttrain.models.head import output_layer
from posttrain.models.loading.checkpoint import Checkpoint, aligned, explained
from posttrain.models.loading.quantization import DENSE_DTYPES, check_no_scale_is_left
from posttrain.models.loading.rules import Rule, dense_rules, mxfp4_rules


@dataclass(frozen=True, eq=False)
class WeightGroup:
    """Tensors that are needed together. Groups with equal keys hold equal tensors, in the same order."""

    checkpoint: Checkpoint
    rules: Sequence[Rule]
    templates: Mapping[str, Tensor]  # by target, in the rules' order: meta tensors with the model's shapes and dtypes

    @cached_property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(source for rule in self.rules for source in rule.sources))

    @cached_property
    def key(self) -> tuple[object, ...]:
        kinds = tuple((template.dtype, template.shape) for template in self.templates.values())
        return self.checkpoint.fingerprint, self.sources, kinds

    @cached_property
    def nbytes(self) -> int:
        return sum(template.nbytes for template in self.templates.values())

    def build(self, data: Tensor, own_memory: bool = False) -> list[Tensor]:
        """The model's tensors, from the bytes of `sources` and on their device.

        Unless each is to have its `own_memory`, they share one block: those bytes, if nothing has to be converted.
        """
        stored, likes = self.checkpoint.unpack(self.sources, data), list(self.templates.values())
        built = (
            tensor
            for rule in self.rules
            for tensor in rule.build([stored(name, self.templates[rule.targets[0]].dtype) for name in rule.sources])
        )
        if own_memory:
            targets = [data.new_empty(like.shape, dtype=like.dtype) for like in likes]
        elif self._is_stored_as_used:
            return list(built)
        else:
            sizes = [aligned(like.nbytes) for like in likes]
            block = allocate((sum(sizes),), torch.uint8, data.device, returnable=True)
            pieces = zip(block.split(sizes), likes, strict=True)
            targets = [piece[: like.nbytes].view(like.dtype).view(like.shape) for piece, like in pieces]
        return [target.copy_(tensor) for target, tensor in zip(targets, built, strict=True)]

    @cached_property
    def _is_stored_as_used(self) -> bool:
        return all(
            rule.build is list
            and rule.sources[0] not in self.checkpoint.encoded
            and self.checkpoint.tensors[rule.sources[0]].dtype == self.templates[rule.targets[0]].dtype
            for rule in self.rules
        )


class MetaModel:
    """`embedding`, each of `layers` and `head` are needed only while their module runs; `frame` is all the rest.

    A detached tensor is a NaN that takes no memory, so a model that reads one cannot give a wrong answer quietly.
    `checkpoint` and `config` are a `ModelSpec`'s.
    """

    def __init__(self, checkpoint: Checkpoint, config: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.config, self._device = config, device
        self._detached: dict[WeightGroup, list[Tensor]] = {}
        self.overridden: set[tuple[nn.Module, str]] = set()  # tensors that an adapter supplies instead
        with explained("a model", checkpoint.source):
            stored = checkpoint.meta_tensors()
            self.model = text_model(config, dtype)
            vars(self.model.config).pop("mxfp4_layout", None)  # it says how to load, and must not be saved
            rules = _rules(self.model, getattr(config, "mxfp4_layout", None), stored)
            if checkpoint.resized_from is not None:
                rules = _resizing(rules, self.model, stored, checkpoint.resized_from)
            templates = self.model.state_dict()
            _check(rules, templates, stored)
        self._slots = {name: slot_of(self.model, name) for name in templates}

        names = {module: name for name, module in self.model.named_modules()}
        self.layer_modules = _layer_modules(self.model)
        modules = [self.model.get_input_embeddings(), output_layer(self.model), *self.layer_modules]
        by_prefix: dict[str, list[Rule]] = {f"{names[module]}.": [] for module in modules} | {"": []}
        for rule in rules:
            prefix = next(prefix for prefix in by_prefix if all(name.startswith(prefix) for name in rule.targets))
            by_prefix[prefix].append(rule)
        self.embedding, self.head, *self.layers, self.frame = (
            WeightGroup(checkpoint, own, {name: templates[name] for rule in own for name in rule.targets})
            for own in by_prefix.values()
        )

    @property
    def groups(self) -> list[WeightGroup]:
        return [self.frame, self.embedding, *self.layers, self.head]

    def attach(self, group: WeightGroup, tensors: Iterable[Tensor]) -> None:
        for name, tensor in zip(group.templates, tensors, strict=True):
            if self._slots[name] not in self.overridden:
                put(*self._slots[name], tensor)

    def detach(self, group: WeightGroup) -> None:
        self.attach(group, self._detached[group])

    def finish(self) -> None:
        """Move from the meta device to the real one. Call it once, after any change to the model's structure."""
        for name, buffer in list(self.model.named_non_persistent_buffers(remove_duplicate=False)):
            put(*slot_of(self.model, name), torch.empty_like(buffer, device=self._device))
        self.model.initialize_weights()  # fills those buffers; on meta tensors it does nothing
        for group in self.groups:
            self.attach(group, (placeholder(template, self._device) for template in group.templates.values()))
            # Made once: small objects that outlive the activations around them would keep the heap from shrinking.
            self._detached[group] = [getattr(*self._slots[name]) for name in group.templates]
        for slot in self.overridden:
            put(*slot, placeholder(getattr(*slot), self._device))
        if self._device.type == "cuda":
            fuse_layers(self.model)
        else:
            cpu.speed_up(self.model)


def slot_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds a tensor, and its attribute. They stay good when the module is wrapped."""
    module, _, attribute = name.rpartition(".")
    return model.get_submodule(module), attribute


def put(module: nn.Module, attribute: str, tensor: Tensor) -> None:
    if attribute not in own_parameters(module):
        own_buffers(module)[attribute] = tensor
    else:
        own_parameters(module)[attribute] = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)


def placeholder(like: Tensor, device: torch.device) -> Tensor:
    value = torch.full((), math.nan if like.is_floating_point() else 0, dtype=like.dtype, device=device)
    return value.expand(like.shape)


def _rules(model: Any, mxfp4_layout: str | None, stored: Mapping[str, Tensor]) -> list[Rule]:
    rules = list(dense_rules(model, stored)) if mxfp4_layout is None else mxfp4_rules(model, mxfp4_layout, stored)
    by_target = {rule.targets[0]: rule for rule in rules if len(rule.targets) == 1}
    # A tied tensor is stored under either of its names.
    for pair in model.all_tied_weights_keys.items():
        for missing, present in (pair, pair[::-1]):
            if missing not in by_target and present in by_target:
                by_target[missing] = by_target[present]._replace(targets=(missing,))
                rules.append(by_target[missing])
    return rules


def _resizing(rules: Sequence[Rule], model: Any, stored: Mapping[str, Tensor], old_rows: int) -> list[Rule]:
    """Tensors with a row for each token lose their last rows, or gain rows of zeros for an adapter to fill."""
    templates, rows = model.state_dict(), model.config.get_text_config().vocab_size

    def has_old_rows(rule: Rule) -> bool:
        lengths = (stored[rule.sources[0]].shape[:1], templates[rule.targets[0]].shape[:1])
        return rule.build is list and lengths == ((old_rows,), (rows,))

    return [rule._replace(build=partial(_with_rows, rows)) if has_old_rows(rule) else rule for rule in rules]


def _with_rows(rows: int, tensors: list[Tensor]) -> list[Tensor]:
    (tensor,) = tensors
    return [torch.cat([tensor[:rows], tensor.new_zeros(max(0, rows - len(tensor)), *tensor.shape[1:])])]


def _check(rules: Sequence[Rule], templates: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    if missing := templates.keys() - {name for rule in rules for name in rule.targets}:
        raise ValueError(f"the checkpoint lacks {min(missing)}")
    for rule in rules:
        for key in rule.sources:
            if templates[rule.targets[0]].is_floating_point() and stored[key].dtype not in DENSE_DTYPES:
                raise ValueError(f"{key} is stored as {stored[key].dtype}, which no declared quantization explains")
        for name, tensor in zip(rule.targets, rule.build([stored[source] for source in rule.sources]), strict=True):
            if tensor.shape != templates[name].shape:
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}, but the config says {list(templates[name].shape)}"
                )
    check_no_scale_is_left(stored, {key for rule in rules for key in rule.sources})


def _layer_modules(model: Any) -> list[nn.Module]:
    """The largest list of modules: the decoder's layers."""
    lists = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    return list(dict.fromkeys(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[])))
