"""How a checkpoint's tensors become a model's, so that any part of a model can be loaded alone."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key


class Rule(NamedTuple):
    """`build` takes the tensors stored as `sources` and returns those that the model calls `targets`, in order.

    `invert` goes the other way.
    """

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    build: Callable[[list[Tensor]], list[Tensor]]
    invert: Callable[[list[Tensor]], list[Tensor]] = list


def dense_rules(model: Any, stored: Mapping[str, Tensor]) -> Iterator[Rule]:
    """The renamings and merges that `from_pretrained` would apply. The model and `stored` are on the meta device."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    expected = model.state_dict()
    merges: dict[str, dict[str, str]] = {}
    for key in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if target not in expected and key in expected:
            target, pattern = key, None
        if target in expected and pattern is None:
            yield Rule((key,), (target,), list)
        elif target in expected and pattern is not None:
            merges.setdefault(target, {})[key] = pattern

    if merges:  # some conversions look at the model's tensors, which adapters may have wrapped by then
        model = deepcopy(model)
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for target, patterns in merges.items():
        converter = by_pattern[next(iter(patterns.values()))]
        # In the order in which the inverse gives them.
        patterns = dict(sorted(patterns.items(), key=lambda item: converter.source_patterns.index(item[1])))
        convert = partial(_convert, model, converter, target, patterns)
        targets = tuple(convert([stored[key] for key in patterns]))
        yield Rule(tuple(patterns), targets, partial(_in_order, convert), partial(_invert, model, converter, targets))


def _convert(
    model: Any, converter: Any, target: str, patterns: Mapping[str, str], tensors: list[Tensor]
) -> dict[str, Tensor]:
    converter = deepcopy(converter)
    for (key, pattern), tensor in zip(patterns.items(), tensors, strict=True):
        converter.add_tensor(target, key, pattern, tensor)
    results = converter.convert(target, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def _invert(model: Any, converter: Any, targets: tuple[str, ...], tensors: list[Tensor]) -> list[Tensor]:
    reverse = converter.reverse_transform()
    for name, tensor in zip(targets, tensors, strict=True):
        key, pattern = reverse.rename_source_key(name)
        reverse.add_tensor(key, name, pattern, tensor)
    results = reverse.convert(key, model=model, config=model.config)
    return [value[0] if isinstance(value, list) else value for value in results.values()]


def _in_order(convert: Callable[[list[Tensor]], dict[str, Tensor]], tensors: list[Tensor]) -> list[Tensor]:
    return list(convert(tensors).values())
