"""How a checkpoint's tensors become a model's, so that any part of a model can be loaded alone."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from posttrain.models.architecture import plain_name
from posttrain.quant.layouts import PROJECTIONS

ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)")


class Rule(NamedTuple):
    """`build` takes the tensors stored as `sources` and returns those that the model calls `targets`, in order.

    `invert` goes the other way.
    """

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    build: Callable[[list[Tensor]], list[Tensor]]
    invert: Callable[[list[Tensor]], list[Tensor]] = list


def renamed(model: Any, keys: Iterable[str]) -> Iterator[tuple[str, str, str | None]]:
    """Each key, the model's name for it, and the pattern of the conversion that it takes part in, if any."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    expected = model.state_dict()
    for key in sorted(keys, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        yield (key, key, None) if target not in expected and key in expected else (key, target, pattern)


def dense_rules(model: Any, stored: Mapping[str, Tensor]) -> Iterator[Rule]:
    """The renamings and merges that `from_pretrained` would apply. The model and `stored` are on the meta device."""
    converters = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightConverter)]
    expected = model.state_dict()
    merges: dict[str, dict[str, str]] = {}
    unplaced: dict[str, str] = {}
    for key, target, pattern in renamed(model, stored):
        if target in expected and pattern is None:
            yield Rule((key,), (target,), list)
        elif target in expected and pattern is not None:
            merges.setdefault(target, {})[key] = pattern
        else:
            unplaced[plain_name(target)] = key
    yield from _separate_experts(model, unplaced)

    if merges:  # some conversions look at the model's tensors, which adapters may have wrapped by then
        model = deepcopy(model)
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for target, patterns in merges.items():
        converter = by_pattern[next(iter(patterns.values()))]
        # In the order in which the inverse gives them.
        patterns = dict(sorted(patterns.items(), key=lambda item: converter.source_patterns.index(item[1])))
        convert = partial(_convert, model, converter, target, patterns)
        targets = tuple(convert([stored[key] for key in patterns]))
        invert = partial(_invert, model, converter, targets, [stored[key].shape for key in patterns])
        yield Rule(tuple(patterns), targets, partial(_in_order, convert), invert)


def _separate_experts(model: Any, keys: Mapping[str, str]) -> Iterator[Rule]:
    """Quantizers store experts one by one, also where transformers reads them only fused. `keys` are by plain name."""
    modules = {plain_name(name): (name, module) for name, module in model.named_modules()}
    for name in sorted({match[1] for match in map(ONE_EXPERT.match, keys) if match} & modules.keys()):
        full_name, experts = modules[name]
        if not hasattr(experts, "gate_up_proj") or not getattr(experts, "is_concatenated", True):
            continue
        count, is_transposed = len(experts.down_proj), experts.gate_up_proj.shape[2] == 2 * experts.down_proj.shape[1]
        spelling = PROJECTIONS[f"{name}.0.w2.weight" in keys]
        for attribute in ("gate_up_proj", "down_proj"):
            pieces = [f"{name}.{expert}.{matrix}.weight" for expert in range(count) for matrix in spelling[attribute]]
            if all(piece in keys for piece in pieces):
                fuse, split = partial(_fuse, count, is_transposed), partial(_split, len(pieces), is_transposed)
                yield Rule(tuple(keys[piece] for piece in pieces), (f"{full_name}.{attribute}",), fuse, split)


def _fuse(count: int, is_transposed: bool, matrices: list[Tensor]) -> list[Tensor]:
    fused = torch.cat(matrices).unflatten(0, (count, -1))
    return [fused.mT if is_transposed else fused]


def _split(pieces: int, is_transposed: bool, tensors: list[Tensor]) -> list[Tensor]:
    (fused,) = tensors
    return list((fused.mT if is_transposed else fused).flatten(0, 1).chunk(pieces))


def _convert(
    model: Any, converter: Any, target: str, patterns: Mapping[str, str], tensors: list[Tensor]
) -> dict[str, Tensor]:
    converter = deepcopy(converter)
    for (key, pattern), tensor in zip(patterns.items(), tensors, strict=True):
        converter.add_tensor(target, key, pattern, tensor)
    results = converter.convert(target, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def _invert(
    model: Any, converter: Any, targets: tuple[str, ...], shapes: list[torch.Size], tensors: list[Tensor]
) -> list[Tensor]:
    reverse = converter.reverse_transform()
    for name, tensor in zip(targets, tensors, strict=True):
        key, pattern = reverse.rename_source_key(name)
        reverse.add_tensor(key, name, pattern, tensor)
    results = reverse.convert(key, model=model, config=model.config)
    values = [value[0] if isinstance(value, list) else value for value in results.values()]
    # Some conversions transpose only what does not fit the model, so their reverse never does.
    return [value if value.shape == shape else value.mT for value, shape in zip(values, shapes, strict=True)]


def _in_order(convert: Callable[[list[Tensor]], dict[str, Tensor]], tensors: list[Tensor]) -> list[Tensor]:
    return list(convert(tensors).values())
