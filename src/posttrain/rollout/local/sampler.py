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

from posttrain.memory import allocate
from posttrain.rollout.request import Request

# SplitMix64, with its constants as signed integers.
_STRIDE = 0x9E3779B97F4A7C15 - (1 << 64)
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)), (31, 1))

_Integers = TypeVar("_Integers", np.ndarray, Tensor)

_FIRST_CANDIDATES = 256
_LARGEST_GAIN = 1e30


class Drawn(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]  # a greedy row reports the model's own, at temperature 1
    support: np.ndarray | None  # int32 [rows, K], likeliest first and padded with -1; only -1 where nothing was cut


def support_bound(request: Request, vocab_size: int) -> int:
    """How many tokens its top-k and top-p may leave to draw from, ties apart, or 0 if it has neither."""
    return min(request.top_k or vocab_size, vocab_size) if request.truncates else 0


class Sampler:
    """For logits whose first `vocab_size` columns may be sampled. It keeps one buffer between calls.

    With `keep_support`, rows whose `support_bound` is within it are drawn from that many tokens at most, ties or not.
    """

    def __init__(self, vocab_size: int, device: torch.device, keep_support: int | None = None) -> None:
        self._vocab_size, self._device, self._kept = vocab_size, device, min(keep_support or 0, vocab_size)
        self._width = 1 << (vocab_size.bit_length() + 1) // 2
        self._groups = -(-vocab_size // self._width)
        self._lanes = torch.arange(1, self._groups + self._width + 1, device=device) * _STRIDE
        self._masses = torch.empty(0, self._groups * self._width, dtype=torch.float32, device=device)

    def __call__(
        self, logits: Tensor, requests: Sequence[Request], seeds: Sequence[int], positions: Sequence[int]
    ) -> Drawn:
        count, logits = len(logits), logits[:, : self._vocab_size]
        if len(self._masses) < count:
            self._masses = allocate((count, self._masses.shape[1]), torch.float32, self._device)
            self._masses[:, self._vocab_size :] = 0
        masses = self._masses[:count, : self._vocab_size]
        gains = [min(math.log2(math.e) / (request.temperature or 1), _LARGEST_GAIN) for request in requests]
        torch.sub(logits, logits.amax(1, keepdim=True).float(), out=masses)
        masses.mul_(self._send(np.array(gains, np.float32)).clamp_(min=1 / _LARGEST_GAIN)).exp2_()
        bounds = [support_bound(request, self._vocab_size) for request in requests]
        if cut := [row for row, bound in enumerate(bounds) if bound > self._kept]:
            masses[cut] = _truncate(masses[cut], [requests[row] for row in cut])
        support = self._narrow(masses, requests, bounds) if self._kept else None

        groups, rows = self._masses[:count].view(count, self._groups, -1), torch.arange(count, device=self._device)
        times, totals = self._times(seeds, positions), groups.sum(2)
        group = (totals / times[:, : self._groups]).argmax(1)
        token_ids = group * self._width + (groups[rows, group] / times[:, self._groups :]).argmax(1)
        if greedy := [row for row, request in enumerate(requests) if not request.temperature]:
            token_ids[greedy] = logits[greedy].argmax(1)
        logprobs = (self._masses[rows, token_ids] / totals.sum(1, dtype=torch.float64)).log().float().tolist()
        for request, logprob in zip(requests, logprobs, strict=True):
            if not math.isfinite(logprob):
                raise ValueError(f"the model's logits for request {request.id!r} are NaN or infinite")
        return Drawn(token_ids.tolist(), logprobs, support)

    def _narrow(self, masses: Tensor, requests: Sequence[Request], bounds: Sequence[int]) -> np.ndarray:
        """Truncate the rows whose support is kept. Their masses are written from it, so the two cannot differ."""
        support = np.full((len(masses), self._kept), -1, np.int32)
        if rows := [row for row, bound in enumerate(bounds) if 0 < bound <= self._kept]:
            best, token_ids = (masses if len(rows) == len(masses) else masses[rows]).topk(self._kept)
            best, places = _truncate(best, [requests[row] for row in rows]), self._send(np.array(rows))
            masses.index_fill_(0, places[:, 0], 0)
            masses[places, token_ids] = best
            support[rows] = token_ids.where(best > 0, -1).cpu().numpy()
        return support

    def _send(self, values: np.ndarray) -> Tensor:
        """As a column on the device, without waiting for the forward pass that is still running there."""
        return torch.from_numpy(values[:, None]).to(self._device, non_blocking=True)

    def _times(self, seeds: Sequence[int], positions: Sequence[int]) -> Tensor:
        """[rows, groups + width] exponential variates, in fp64 so that the rarest tokens keep their chance."""
        keys = _mix(_mix(np.array(seeds, np.int64) + _STRIDE) + np.array(positions, np.int64) * _STRIDE)
        bits = _mix(self._send(keys) + self._lanes)
        return (bits >> 12).double().add_(2.0**51 + 0.5).mul_(2.0**-52).log_().neg_()


def _mix(state: _Integers) -> _Integers:
    for shift, factor in _ROUNDS:
        state = (state ^ ((state >> shift) & ((1 << 64 - shift) - 1))) * factor
    return state


def _truncate(masses: Tensor, requests: Sequence[Request]) -> Tensor:
    """Zero what top-k drops, and then what top-p drops of the rest. Tokens that tie with the last one kept stay."""
    size = masses.shape[1]
    limits = [request.top_k if request.top_k and request.top_k < size else 0 for request in requests]
    candidates = min(max(*limits, _FIRST_CANDIDATES), size)
    best = masses.topk(candidates).values
    if any(limits):
        last = torch.tensor(limits, device=masses.device)[:, None] - 1
        floor = best.gather(1, last.clamp(min=0)) * (last >= 0)
        masses.masked_fill_(masses < floor, 0)
    if all(request.top_p == 1 for request in requests):
        return masses
    shares = torch.tensor([request.top_p for request in requests], dtype=torch.float64, device=masses.device)[:, None]
    wanted = masses.sum(1, keepdim=True) * shares.where(shares < 1, 0)
    # Sorting the whole vocabulary is slow and seldom needed.
    while (short := best.cumsum(1, dtype=torch.float64) < wanted)[:, -1].any() and candidates < size:
        candidates = min(8 * candidates, size)
        best = masses.topk(candidates).values
    floor = best.gather(1, short.sum(1, keepdim=True).clamp(max=candidates - 1)) * (shares < 1)
    return masses.masked_fill_(masses < floor, 0)
