"""The slower decoders: one on the model's own cache classes, and one with no cache at all."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from posttrain.models.decoding import cache_state
from posttrain.models.decoding.decoder import Caller, Output, Span

# Joining rows holds their old caches and the new one at once.
_COPIES = 2


@dataclass(eq=False)
class _Cohort:
    """Rows that share one cache object, with their lengths."""

    cache: Any
    lengths: dict[Hashable, int]

    @property
    def padded(self) -> bool:
        return len(set(self.lengths.values())) > 1


class _InGroups:
    """A decoder that makes one call of the model for each shape of span."""

    def __init__(self, model: Any) -> None:
        self.call = Caller(model)
        self.routing: list[np.ndarray] = []

    def reserve(self, lengths: Sequence[int], budget: int) -> bool:
        """Caches grow by themselves."""
        return False

    def _in_groups(
        self, spans: Sequence[Span], shape: Callable[[Span], Hashable], run: Callable[[Sequence[Span]], Output]
    ) -> Tensor:
        """Logits in the order of `spans`."""
        groups = defaultdict(list)
        for index, span in enumerate(spans):
            groups[shape(span)].append(index)
        parts, routings = [], {}
        for group in groups.values():
            logits, routing = run([spans[index] for index in group])
            parts.append(logits[:, 0])
            if routing is not None:
                for index, own in zip(group, routing.unflatten(0, (len(group), -1)).cpu().numpy(), strict=True):
                    routings[index] = own[spans[index].start - spans[index].stop :]
        self.routing = [routings[index] for index in sorted(routings)]
        if len(parts) == 1:
            return parts[0]
        order = torch.tensor([index for group in groups.values() for index in group])
        return torch.cat(parts)[order.argsort()]


class CachedDecoder(_InGroups):
    """Batches rows of equal length, and with `pads` all decoding rows. Caches are copied when a batch changes."""

    name, crops = "cached", False

    def __init__(self, model: Any, *, pads: bool, chunks: bool) -> None:
        super().__init__(model)
        self._config = model.config
        self._cohorts: dict[Hashable, _Cohort] = {}
        self.chunks, self._pads = chunks, pads
        # Llama 4. The effect begins thousands of tokens in, where no probe would see it.
        if pads and getattr(self._config.get_text_config(decoder=True), "attn_temperature_tuning", False):
            raise NotImplementedError("it scales queries by the length of the cache, which padding would change")
        tokens = [0] * 8
        self.forward([Span(None, tokens, 0, len(tokens))])
        state = self._state(None)
        self.release()
        self._row_bytes, self._token_bytes = cache_state.row_bytes(state, len(tokens))
        if pads and not cache_state.can_pad(state):
            raise NotImplementedError("its cache cannot be padded")

    def bytes_for(self, lengths: Sequence[int]) -> int:
        tokens = len(lengths) * max(lengths, default=0) if self._pads else sum(lengths)
        return _COPIES * (len(lengths) * self._row_bytes + tokens * self._token_bytes)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        def shape(span: Span) -> Hashable:
            decoding = span.start and span.stop - span.start == 1
            return None if decoding and self._pads else (span.start, span.stop)

        return self._in_groups(spans, shape, self._run)

    def fork(self, source: Hashable, row: Hashable, length: int) -> None:
        self._adopt(row, length, cache_state.join([self._state(source)], 0))

    def export(self, row: Hashable, length: int) -> tuple[dict[str, Tensor], Any]:
        tensors: dict[str, Tensor] = {}
        layout = cache_state.encode(self._state(row), tensors)
        if any(tensor.ndim and tensor.device != self.call.device for tensor in tensors.values()):
            raise ValueError("the cache spans several devices")
        return tensors, layout

    def load(self, row: Hashable, length: int, tensors: dict[str, Tensor], layout: Any) -> None:
        self._adopt(row, length, cache_state.decode(layout, tensors, self.call.device))

    def drop(self, row: Hashable) -> None:
        self._cohorts.pop(row, None)

    def release(self) -> None:
        self._cohorts.clear()

    def _adopt(self, row: Hashable, length: int, state: cache_state.State) -> None:
        self._cohorts[row] = _Cohort(cache_state.new_cache(self._config, state), {row: length})

    def _state(self, row: Hashable) -> cache_state.State:
        cohort = self._cohorts[row]
        return cache_state.row_state(cohort.cache, list(cohort.lengths).index(row), cohort.lengths[row], cohort.padded)

    def _run(self, spans: Sequence[Span]) -> Output:
        rows, starts = [span.row for span in spans], [span.start for span in spans]
        cohort, longest = self._cohorts.get(rows[0]), max(starts)
        if cohort is None or list(cohort.lengths) != rows or any(self._cohorts[row] is not cohort for row in rows):
            state = cache_state.join([self._state(row) for row in rows], starts.index(longest)) if longest else None
            cohort = _Cohort(cache_state.new_cache(self._config, state), {})
            self._cohorts.update(dict.fromkeys(rows, cohort))
        cohort.lengths = {span.row: span.stop for span in spans}
        device = self.call.device
        token_ids = torch.tensor([span.tokens[span.start : span.stop] for span in spans], device=device)
        positions = torch.tensor([range(span.start, span.stop) for span in spans], device=device)
        # Left to themselves, some models count from 0 whatever their cache holds.
        inputs = {"position_ids": positions} if self.call.takes("position_ids") else {}
        if cohort.padded:
            inputs["attention_mask"] = (torch.arange(longest + 1, device=device) >= longest - positions).long()
        return self.call(token_ids, None, cohort.cache, **inputs)


class UncachedDecoder(_InGroups):
    """Runs each row from its first token, for models whose cache is of their own making or gives other logits."""

    name, crops, chunks = "uncached", True, False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        # No cache, but a pass holds several activations for every token.
        self._token_bytes = 64 * model.get_input_embeddings().weight.shape[1]

    def bytes_for(self, lengths: Sequence[int]) -> int:
        return self._token_bytes * sum(lengths)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        def run(group: Sequence[Span]) -> Output:
            token_ids = torch.tensor([span.tokens[: span.stop] for span in group], device=self.call.device)
            return self.call(token_ids, None)

        return self._in_groups(spans, lambda span: span.stop, run)

    def export(self, row: Hashable, length: int) -> tuple[dict[str, Tensor], Any]:
        return {}, None

    def _keep_nothing(self, *arguments: Any, **options: Any) -> None:
        """There is no cache to look after."""

    fork = load = drop = release = _keep_nothing
