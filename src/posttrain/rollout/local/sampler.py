"""Draws tokens with noise that depends on the seed and the position alone.

A token wins a race in which each runs for an exponential time divided by its probability, which is Gumbel-max. The
winner stays the same when logits move in their last bits, as they do in another batch or after a new prefill. The race
has two rounds, among groups of tokens and then inside one, so a row needs about 2 * sqrt(V) random numbers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from posttrain.backend import use_triton
from posttrain.memory import allocate
from posttrain.models.decoding import transfers
from posttrain.prefetch import to_device
from posttrain.rollout.request import Request

# SplitMix64, with its constants as signed integers.
_STRIDE = 0x9E3779B97F4A7C15 - (1 << 64)
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)), (31, 1))

_Integers = TypeVar("_Integers", np.ndarray, Tensor)

_FIRST_CANDIDATES = 256
_LARGEST_GAIN = 1e30

# The columns of `Sampler.settings`. The seed is mixed already, and the last two hold the bits of fp64 numbers.
_SEED, _GREEDY, _NARROWED, _TOP_K, _TOP_P, _GAIN = range(6)


class Drawn(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]  # a greedy row reports the model's own, at temperature 1
    support: np.ndarray | None  # int32 [rows, K], likeliest first and padded with -1; only -1 where nothing was cut

    def check(self, requests: Sequence[Request]) -> "Drawn":
        if not math.isfinite(sum(self.logprobs)):
            request = requests[int(np.isfinite(self.logprobs).argmin())]
            raise ValueError(f"the model's logits for request {request.id!r} are NaN or infinite")
        return self


class Needs(NamedTuple):
    """What any row of a batch needs. It decides the operators that draw them, and nothing else does."""

    greedy: bool
    narrowing: bool  # of a row whose support is kept
    candidates: int  # how many of the likeliest tokens decide the other rows' top-k and top-p, or 0 without any
    top_p: bool


def support_bound(request: Request, vocab_size: int) -> int:
    """How many tokens its top-k and top-p may leave to draw from, ties apart, or 0 if it has neither."""
    return min(request.top_k or vocab_size, vocab_size) if request.truncates else 0


class Sampler:
    """For logits whose first `vocab_size` columns may be sampled.

    With `keep_support`, rows whose `support_bound` is within it are drawn from that many tokens at most, ties or not.
    Beside the kernels, `draw` keeps no tensor and reads no value, so it can be part of a CUDA graph.
    """

    def __init__(self, vocab_size: int, device: torch.device, keep_support: int | None = None) -> None:
        self.vocab_size, self._device, self._kept = vocab_size, device, min(keep_support or 0, vocab_size)
        self._width = 1 << (vocab_size.bit_length() + 1) // 2
        self._groups = -(-vocab_size // self._width)
        self._is_static = use_triton(device)
        self._masses: Tensor | None = None

    def __call__(
        self, logits: Tensor, requests: Sequence[Request], seeds: Sequence[int], positions: Sequence[int]
    ) -> Drawn:
        settings, needs = self.settings(requests, seeds)
        inputs = to_device(torch.from_numpy(np.column_stack([settings, positions])), self._device)
        token_ids, logprobs, support = map(transfers.start_download, self.draw(logits, inputs, inputs[:, -1], needs))
        transfers.fence(self._device)()
        assert token_ids is not None and logprobs is not None
        return Drawn(token_ids.tolist(), logprobs.tolist(), support).check(requests)

    def settings(self, requests: Sequence[Request], seeds: Sequence[int]) -> tuple[np.ndarray, Needs]:
        """One row of integers for each request. A row of zeros is harmless."""
        size, settings = self.vocab_size, np.empty((len(requests), 6), np.int64)
        bounds = np.array([support_bound(request, size) for request in requests], np.int64)
        temperatures, numbers = np.array([request.temperature for request in requests]), settings.view(np.float64)
        settings[:, _SEED], settings[:, _GREEDY] = _mix(np.array(seeds, np.int64) + _STRIDE), temperatures == 0
        settings[:, _NARROWED], settings[:, _TOP_K] = (bounds > 0) & (bounds <= self._kept), bounds * (bounds < size)
        numbers[:, _TOP_P] = np.where(bounds > 0, [request.top_p for request in requests], 1)
        temperatures = np.where(temperatures > 0, temperatures, 1).clip(1 / _LARGEST_GAIN, _LARGEST_GAIN)
        numbers[:, _GAIN] = math.log2(math.e) / temperatures
        # A top-k that keeps everything is no cut.
        cuts = bounds[(bounds > self._kept) & ((bounds < size) | (numbers[:, _TOP_P] < 1))]
        most = int(cuts.max(initial=0, where=self._is_static | (cuts < size)))
        candidates = min(max(1 << (most - 1).bit_length(), _FIRST_CANDIDATES), size) if len(cuts) else 0
        greedy, narrowing = bool(settings[:, _GREEDY].any()), bool(settings[:, _NARROWED].any())
        return settings, Needs(greedy, narrowing, candidates, bool((numbers[:, _TOP_P] < 1).any()))

    def draw(
        self, logits: Tensor, settings: Tensor, positions: Tensor, needs: Needs
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The tokens at `positions`, and the other parts of `Drawn`. A row of unusable logits gets a NaN."""
        count, logits, numbers = len(logits), logits[:, : self.vocab_size], settings.view(torch.float64)
        padded = self._buffer(count)
        masses = padded[:, : self.vocab_size]
        torch.sub(logits, logits.amax(1, keepdim=True).float(), out=masses)
        masses.mul_(numbers[:, _GAIN, None].float()).exp2_()
        support = self._cut(masses, settings, needs)

        groups, rows = padded.view(count, self._groups, -1), torch.arange(count, device=self._device)
        times, totals = self._times(settings[:, _SEED], positions), groups.sum(2)
        group = (totals / times[:, : self._groups]).argmax(1)
        token_ids = group * self._width + (groups[rows, group] / times[:, self._groups :]).argmax(1)
        if needs.greedy:
            token_ids = logits.argmax(1).where(settings[:, _GREEDY] > 0, token_ids)
        token_ids.clamp_(max=self.vocab_size - 1)  # even a NaN's token is fed back before the host sees it
        return token_ids, (padded[rows, token_ids] / totals.sum(1, dtype=torch.float64)).log().float(), support

    def _buffer(self, count: int) -> Tensor:
        """[count, groups * width], with zeros past the vocabulary. A CPU keeps it, to spare the page faults."""
        masses = self._masses
        if masses is None or len(masses) < count:
            masses = allocate((count, self._groups * self._width), torch.float32, self._device)
            masses[:, self.vocab_size :].zero_()
            self._masses = None if self._is_static else masses
        return masses[:count]

    def _cut(self, masses: Tensor, settings: Tensor, needs: Needs) -> Tensor | None:
        """Apply top-k and top-p, and return the support. Masses are written from it, so the two cannot differ."""
        if needs.candidates or needs.narrowing:
            narrowed, top_k = settings[:, _NARROWED, None] > 0, settings[:, _TOP_K, None]
            top_p = settings.view(torch.float64)[:, _TOP_P, None] if needs.top_p else None
        if needs.candidates:
            _truncate(masses, ~narrowed, top_k, top_p, needs.candidates, may_widen=not self._is_static)
        if needs.narrowing:
            best, token_ids = masses.topk(self._kept)
            _truncate(best, narrowed, top_k, top_p, self._kept, may_widen=False)
            masses.masked_fill_(narrowed, 0).scatter_(1, token_ids, best)
            return token_ids.int().masked_fill_(~((best > 0) & narrowed), -1)
        return masses.new_full((len(masses), self._kept), -1, dtype=torch.int32) if self._kept else None

    def _times(self, seeds: Tensor, positions: Tensor) -> Tensor:
        """[rows, groups + width] exponential variates, in fp64 so that the rarest tokens keep their chance."""
        keys = _mix(seeds + positions * _STRIDE)
        bits = _mix(keys[:, None] + torch.arange(1, self._groups + self._width + 1, device=self._device) * _STRIDE)
        return (bits >> 12).double().add_(2.0**51 + 0.5).mul_(2.0**-52).log_().neg_()


def _mix(state: _Integers) -> _Integers:
    for shift, factor in _ROUNDS:
        state = (state ^ ((state >> shift) & ((1 << 64 - shift) - 1))) * factor
    return state


def _truncate(
    masses: Tensor, chosen: Tensor, top_k: Tensor, top_p: Tensor | None, candidates: int, may_widen: bool
) -> None:
    """In the chosen rows, zero what top-k drops, and then what top-p drops of the rest. Ties with the last one stay."""
    size, best = masses.shape[1], masses.topk(candidates).values
    floor = best.gather(1, (top_k - 1).clamp_(0, candidates - 1)) * (chosen & (top_k > 0))
    masses.masked_fill_(masses < floor, 0)
    if top_p is None:
        return
    chosen = chosen & (top_p < 1)
    wanted = masses.sum(1, keepdim=True) * top_p * chosen
    short = best.cumsum(1, dtype=torch.float64) < wanted
    # Sorting the whole vocabulary is slow and seldom needed.
    while may_widen and candidates < size and short[:, -1].any():
        candidates = min(8 * candidates, size)
        best = masses.topk(candidates).values
        short = best.cumsum(1, dtype=torch.float64) < wanted
    floor = best.gather(1, short.sum(1, keepdim=True).clamp_(max=candidates - 1)) * chosen
    masses.masked_fill_(masses < floor, 0)
