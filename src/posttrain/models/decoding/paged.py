"""The fast decoder, for models in which tokens meet only inside transformers' attention interface."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from posttrain.internals import using_attention
from posttrain.models.attention.variant import (
    VARIANT_KEYWORDS,
    Variant,
    has_only_variants,
)
from posttrain.models.decoding.attention import Batch, lay_out, split_by_span
from posttrain.models.decoding.decoder import Caller, Output, Span
from posttrain.models.decoding.fast_modules import FastModules
from posttrain.models.decoding.pages import PagePool, Shape, pages_for

_IMPLEMENTATION, _SURVEY = "posttrain_decode", "posttrain_survey"
_MASK_WINDOWS: ContextVar[set[int | None]] = ContextVar("mask_windows")
_ATTEND: ContextVar[Callable[..., Tensor]] = ContextVar("attend")
_UNDERSTOOD = VARIANT_KEYWORDS | {"position_ids", "cache_position"}


def _attention(*arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return _ATTEND.get()(*arguments, **options), None


def _note_mask(*_: Any, local_size: int | None = None, **__: Any) -> None:
    _MASK_WINDOWS.get().add(local_size)


# transformers builds no mask for an implementation that has no mask function.
AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionInterface.register(_SURVEY, _attention)
AttentionMaskInterface.register(_SURVEY, _note_mask)


class PagedDecoder:
    """Runs all spans as one sequence, without padding. Making one raises if the model is of another kind."""

    name, crops, chunks = "paged", True, True

    def __init__(self, model: Any, *, fast: bool = True) -> None:
        self.call = Caller(model)
        self._config = model.config.get_text_config(decoder=True)
        self._windows, self._shapes, dtype = self._survey()
        self.pool = PagePool(self._shapes, dtype, self.call.device)
        self.probe_cache: Any = None
        self.routing: list[np.ndarray] = []
        self._fast = fast
        self._modules: FastModules | None = None

    def use_fp8_cache(self) -> None:
        self.pool = PagePool(self._shapes, self.pool.dtype, self.call.device, fp8=True)

    def bytes_for(self, lengths: Sequence[int]) -> int:
        return self.pool.page_bytes * (sum(map(pages_for, lengths)) + self.pool.spare_pages)

    def reserve(self, lengths: Sequence[int], budget: int) -> bool:
        pool = self.pool
        wanted, most = sum(map(pages_for, lengths)), budget // pool.page_bytes - pool.spare_pages
        if min(wanted, most) <= pool.capacity:
            return False
        wanted = max(wanted, 2 * pool.capacity, pool.last_capacity)
        if 4 * wanted <= most:  # growing holds the old pool and the new at once, and both fit
            pool.expected = wanted
            return False
        had_rows = bool(pool.tables)
        pool.release()
        pool.expected = most
        return had_rows

    def forward(self, spans: Sequence[Span]) -> Tensor:
        for span in spans:
            self.pool.extend(span.row, span.stop)
        batch, last = lay_out(self.pool, spans)
        logits, routing = self.run(batch, last)
        if routing is not None:
            self.routing = split_by_span(routing.cpu().numpy(), spans, last.tolist())
        return logits

    def fork(self, source: Hashable, row: Hashable, length: int) -> None:
        self.pool.fork(source, row, length)

    def export(self, row: Hashable, length: int) -> tuple[dict[str, Tensor], Any]:
        slots = self.pool.send(self.pool.slots(row, length))
        return {str(index): plane.index_select(0, slots) for index, plane in enumerate(self.pool.planes)}, None

    def load(self, row: Hashable, length: int, tensors: dict[str, Tensor], layout: Any) -> None:
        self.pool.extend(row, length)
        slots = self.pool.send(self.pool.slots(row, length))
        for index, plane in enumerate(self.pool.planes):
            plane.index_copy_(0, slots, tensors[str(index)].to(plane.device))

    def drop(self, row: Hashable) -> None:
        self.pool.drop(row)

    def release(self) -> None:
        self.pool.release()
        self._modules = None

    def run(self, batch: Batch, keep: Tensor) -> Output:
        """With the logits after the batch's tokens at the places `keep`."""
        layers = itertools.count()

        def attend_by_token(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
            layer = next(layers)
            return batch.attend(layer, query, key, value, Variant.of_call(query, self._windows[layer], options))

        def attend(_: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, **options: Any) -> Tensor:
            query, key, value = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
            return attend_by_token(query, key, value, **options).unsqueeze(0)

        if self._fast and self._modules is None:
            self._modules = FastModules(self.call.model)
        with self._modules.applied(attend_by_token) if self._modules else nullcontext():
            return self._with_attention(
                _IMPLEMENTATION, attend, batch.token_ids, batch.positions, keep, self.probe_cache
            )

    def _with_attention(
        self,
        name: str,
        attend: Callable[..., Tensor],
        token_ids: Tensor,
        positions: Tensor,
        keep: Tensor,
        cache: Any = None,
    ) -> Output:
        token = _ATTEND.set(attend)
        try:
            with using_attention(self._config, name):
                logits, routing = self.call(token_ids[None], keep, cache, position_ids=positions[None])
            return Output(logits[0], routing)
        finally:
            _ATTEND.reset(token)

    def _survey(self) -> tuple[list[int | None], list[Shape], torch.dtype]:
        """Watch one token go through: each attention call's window, its key and value shapes, and their dtype."""
        layers = [layer for layer in DynamicCache(config=self._config).layers if type(layer).__name__ != "DummyLayer"]
        kinds = getattr(self._config, "layer_types", None) or ()
        if not all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
            raise NotImplementedError("its cache holds more than keys and values")
        if not has_only_variants(self._config) or getattr(self._config, "attention_chunk_size", None):
            raise NotImplementedError("its attention is neither full nor a sliding window")
        windows: list[int | None] = []
        states: list[Tensor] = []
        unstated: set[int] = set()

        def watch(
            module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
        ) -> Tensor:
            unknown = [name for name in options.keys() - _UNDERSTOOD if isinstance(options[name], Tensor)]
            if attention_mask is not None or unknown or key.device != self.call.device:
                raise NotImplementedError("its attention takes a mask or a bias of its own, or spans devices")
            index = getattr(module, "layer_idx", None)
            index = len(windows) if index is None else index
            # Layers that borrow another layer's keys have no cache layer to confirm their window.
            stated = options.get("sliding_window")
            window = getattr(layers[index], "sliding_window", None) if len(layers) >= len(kinds) and layers else stated
            if "sliding_window" not in options and window:
                unstated.add(window)
            if "sliding_window" in options and stated != window:
                raise NotImplementedError("its attention and its cache disagree about the window")
            windows.append(window)
            states.extend((key, value))
            return _blank_output(query, value)

        zero = torch.zeros(1, dtype=torch.long, device=self.call.device)
        try:
            self._with_attention(_IMPLEMENTATION, watch, zero, zero, zero)
        except (AttributeError, KeyError, TypeError) as error:
            raise NotImplementedError(f"it cannot run with another attention function: {error!r}") from error
        if len(windows) < max(len(layers), 1):
            raise NotImplementedError("some of its layers bypass the attention interface")
        if unstated:  # the cache obeys any `sliding_window` in a config, even one that the model ignores
            ignored = unstated - self._mask_windows(zero)
            windows = [None if window in ignored else window for window in windows]
        return windows, [(state.shape[1], state.shape[3]) for state in states], states[1].dtype

    def _mask_windows(self, zero: Tensor) -> set[int | None]:
        """The windows of the masks that the model asks for."""

        def skip(_: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, **options: Any) -> Tensor:
            return _blank_output(query, value)

        token = _MASK_WINDOWS.set(set())
        try:
            self._with_attention(_SURVEY, skip, zero, zero, zero)
            return _MASK_WINDOWS.get()
        finally:
            _MASK_WINDOWS.reset(token)


def _blank_output(query: Tensor, value: Tensor) -> Tensor:
    return value.new_zeros((1, 1, query.shape[1], value.shape[3]))
