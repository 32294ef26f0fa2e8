"""GRPO's formula, and the order in which its tokens are scored so that each is projected once.

A token's gradient follows from its own log-probability, except where the sequence mask is in doubt: that takes the
whole sequence's. Such a sequence is kept within one chunk. One too long for that is taken not to be masked.
"""

import heapq
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from posttrain.losses.chunks import upload
from posttrain.losses.objective import GRPOObjective
from posttrain.losses.token_chunks import TokenScorer


@dataclass(frozen=True, eq=False)
class GRPOProblem:
    lengths: np.ndarray  # [S]
    advantages: np.ndarray  # [S], 0 where the weight is
    weights: np.ndarray  # [S], 0 where the length is
    old_log_probs: Tensor  # [N]
    ref_log_probs: Tensor | None  # [N]
    objective: GRPOObjective

    def tokens_of(self, sequences: np.ndarray) -> np.ndarray:
        """The token numbers of the sequences where [S] booleans are true."""
        return np.flatnonzero(np.repeat(sequences, self.lengths))


def solve_grpo(problem: GRPOProblem, scorer: TokenScorer) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Scores every sequence that has weight. Returns the loss, and `kl`, `clipped` and `masked`."""
    formula, objective = _Formula(problem, scorer.log_probs), problem.objective
    counted = problem.weights > 0
    trained = counted & ((problem.advantages != 0) | (objective.beta != 0)) & scorer.trains
    doubtful = (problem.advantages < 0) & (objective.delta is not None)
    long = doubtful & trained & (problem.lengths > scorer.height)

    # These go first, so that after a wrong guess the sums can start again. Subtracting would leave rounding behind.
    if long.any():
        scorer.score(problem.tokens_of(long), formula.weigh)
        formula.decide_masks(long)
        if (masked := formula.masked.cpu().numpy()).any():
            scorer.gradients.clear()
            scorer.score(problem.tokens_of(long if objective.beta else long & ~masked), formula.weigh)

    short = doubtful & ~long

    def weigh(tokens: Tensor) -> Tensor:
        formula.decide_masks(short)
        return formula.weigh(tokens)

    stops = problem.lengths.cumsum()
    whole = [np.arange(stops[each] - problem.lengths[each], stops[each]) for each in np.flatnonzero(short & trained)]
    scorer.score_chunks(pack_chunks(whole, problem.tokens_of(trained & ~doubtful), scorer.height), weigh)
    scorer.score(problem.tokens_of(counted & ~trained))
    formula.decide_masks(short)
    return *formula.results(), formula.masked


def pack_chunks(whole: list[np.ndarray], loose: np.ndarray, max_rows: int) -> list[np.ndarray]:
    """Chunks of near-equal height that split none of the `whole` runs of tokens, topped up with `loose` tokens."""
    total = sum(map(len, whole)) + len(loose)
    chunks: list[list[np.ndarray]] = [[] for _ in range(-(-total // max_rows))]
    loads = [(0, index) for index in range(len(chunks))]
    for run in sorted(whole, key=len, reverse=True):
        if loads[0][0] + len(run) > max_rows:
            heapq.heappush(loads, (0, len(chunks)))
            chunks.append([])
        load, index = loads[0]
        heapq.heapreplace(loads, (load + len(run), index))
        chunks[index].append(run)
    for load, index in loads:
        room = max(0, -(-total // len(chunks)) - load)
        chunks[index].append(loose[:room])
        loose = loose[room:]
    return [tokens for tokens in map(np.concatenate, chunks) if len(tokens)]


class _Terms(NamedTuple):
    loss: Tensor  # weighted, like `pull`
    pull: Tensor  # the loss's derivative by the negative log-probability
    kl: Tensor
    clipped: Tensor


class _Formula:
    """Reads `log_probs` [N] as the scorer fills it."""

    def __init__(self, problem: GRPOProblem, log_probs: Tensor) -> None:
        lengths, device = problem.lengths, log_probs.device
        self._problem, self._log_probs, self._lengths = problem, log_probs, upload(lengths, device)
        self._sequence = upload(np.repeat(np.arange(len(lengths)), lengths), device)
        self._advantages = upload(problem.advantages, device).to(log_probs.dtype)
        self._token_weight = upload(problem.weights / np.maximum(lengths, 1), device).to(log_probs.dtype)
        self.masked = torch.zeros(len(lengths), dtype=torch.bool, device=device)

    def decide_masks(self, sequences: np.ndarray) -> None:
        """Right for those of `sequences` ([S] booleans) whose tokens are all scored."""
        if (delta := self._problem.objective.delta) is None or not sequences.any():
            return
        drift = self._problem.old_log_probs - self._log_probs
        drift = torch.segment_reduce(drift, "sum", lengths=self._lengths, unsafe=True) / self._lengths
        self.masked = torch.where(upload(sequences, drift.device), drift > delta, self.masked)

    def weigh(self, tokens: Tensor) -> Tensor:
        return self._terms(tokens).pull

    def results(self) -> tuple[Tensor, Tensor, Tensor]:
        terms, counted = self._terms(slice(None)), self._token_weight[self._sequence] > 0
        return terms.loss.where(counted, 0.0).sum(), terms.kl.where(counted, 0.0), terms.clipped

    def _terms(self, tokens: Tensor | slice) -> _Terms:
        problem, objective, sequence = self._problem, self._problem.objective, self._sequence[tokens]
        log_probs, old, advantage = self._log_probs[tokens], problem.old_log_probs[tokens], self._advantages[sequence]
        ratio = (log_probs - old).exp()
        low, high = 1 - objective.clip_low, 1 + objective.clip_high
        clipped = ((advantage < 0) & (ratio < low)) | ((advantage > 0) & (ratio > high))
        # Selected rather than multiplied by zero, because a ratio may have overflowed.
        silent = self.masked[sequence] | (advantage == 0)
        gain = torch.where(silent, 0.0, advantage * torch.where(clipped, ratio.clamp(low, high), ratio))
        pull, kl = gain.masked_fill(clipped, 0), torch.zeros_like(gain)
        if problem.ref_log_probs is not None:
            ref = problem.ref_log_probs[tokens]
            gap = ref - log_probs
            # The first form keeps its digits near zero. The second stays finite where the policy's probability is 0.
            kl = torch.where(gap < 1, ratio * (gap.expm1() - gap), (ref - old).exp() - ratio * (1 + gap))
            if objective.beta:
                gain, pull = gain - objective.beta * kl, pull + objective.beta * ratio * gap
        weight = self._token_weight[sequence]
        return _Terms(-weight * gain, weight * pull, kl, clipped)
