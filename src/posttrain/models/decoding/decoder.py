"""What a decoder is, and how it borrows a model that may be in training."""

import inspect
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from posttrain.cpu import decoding_forwards
from posttrain.internals import using_attention
from posttrain.models.attention.variant import exact_implementation
from posttrain.models.routing import Recorder
from posttrain.patching import FastForwards, Forward, without_training

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class Span(NamedTuple):
    """Run `tokens[start:stop]` of a row whose cache holds `tokens[:start]`."""

    row: Hashable
    tokens: list[int]
    start: int
    stop: int


class Output(NamedTuple):
    logits: Tensor
    routing: Tensor | None  # [all tokens, MoE layers, k], if it is recorded


class Decoder(Protocol):
    """Keeps a cache for each row and extends it. Call it inside `SamplingPatch.applied`."""

    name: str
    call: "Caller"
    routing: list[np.ndarray]  # if `call` has a recorder: [tokens, MoE layers, k] for each span of the last pass
    crops: bool  # `fork` can take fewer tokens than its source holds
    chunks: bool  # a cache can be extended by several tokens at once

    def bytes_for(self, lengths: Sequence[int]) -> int:
        """What the caches of rows with these lengths take."""

    def reserve(self, lengths: Sequence[int], budget: int) -> bool:
        """Prepare for rows of these lengths, within `budget` bytes. True if that meant forgetting all rows."""

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """[spans, V]: the logits after each span. They last until the next call."""

    def fork(self, source: Hashable, row: Hashable, length: int) -> None:
        """Give a new row the cache of the first `length` tokens of another."""

    def export(self, row: Hashable, length: int) -> tuple[dict[str, Tensor], Any]:
        """A row's cache, as tensors and as JSON data."""

    def load(self, row: Hashable, length: int, tensors: dict[str, Tensor], layout: Any) -> None:
        """Give a new row what `export` returned."""

    def drop(self, row: Hashable) -> None:
        """Forget a row, if it is known."""

    def release(self) -> None:
        """Forget all rows and free all memory."""


class SamplingPatch:
    """For a model's modules as they are now. Make a new one after its weights or its structure change."""

    def __init__(self, model: Any, forwards: Sequence[tuple[nn.Module, Forward]] = ()) -> None:
        """`forwards` take the place of those modules' own."""
        self._modules, self._config = list(model.modules()), model.config.get_text_config(decoder=True)
        self._forwards = FastForwards(list(dict([*decoding_forwards(model), *forwards]).items()))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """No dropout, no autograd, no lost softcap, and faster linear layers."""
        attention = using_attention(self._config, exact_implementation(self._config))
        with without_training(self._modules), attention, self._forwards:
            yield


class Caller:
    """Calls a model with the argument names that its class and its version of transformers use."""

    def __init__(self, model: Any) -> None:
        self.model, self.device = model, model.device
        self.recorder: Recorder | None = None
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._names = set(inspect.signature(inner.forward).parameters)
        self._cache_name = next((name for name in _CACHE_ARGUMENTS if name in self._names), "past_key_values")

    def takes(self, name: str) -> bool:
        return name in self._names

    def __call__(self, token_ids: Tensor, keep: Tensor | None, cache: Any = None, **inputs: Tensor) -> Output:
        """With [B, kept, V] logits at the positions `keep`, or at the last one."""
        if self.recorder is None:
            return Output(self.logits(token_ids, keep, cache, **inputs), None)
        return Output(*self.recorder(lambda: self.logits(token_ids, keep, cache, **inputs)))

    def logits(self, token_ids: Tensor, keep: Tensor | None, cache: Any = None, **inputs: Tensor) -> Tensor:
        options: dict[str, Any] = {"use_cache": cache is not None, "return_dict": True}
        if cache is not None:
            options[self._cache_name] = cache
        if self.takes("output_router_logits"):
            options["output_router_logits"] = False
        if self.takes("logits_to_keep"):
            options["logits_to_keep"] = 1 if keep is None else keep
        logits = self.model(input_ids=token_ids, **inputs, **options).logits
        if keep is None:
            return logits[:, -1:]
        return logits if self.takes("logits_to_keep") else logits[:, keep]
