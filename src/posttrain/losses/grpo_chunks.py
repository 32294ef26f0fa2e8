"""GRPO's formula, and the order in which its tokens are scored so that each is projected once.

A token's gradient follows from its own log-probability, except where the sequence mask is in doubt: that takes the
whole sequence's. Such a sequence is kept within one chunk. One too long for that is taken not to be masked.
"""

import heapq
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from posttrain.losses.chunks import upload
from posttrain.losses.objective import GRPOObjective
from posttrain.losses.token_chunks import TokenScorer


@dataclass(frozen=True, eq=False)
class GRPOProblem:
    lengths: np.ndarray  # [S]
    advantages: np.ndarray  # [N], 0 where the weight is
    weights: np.ndarray  # [S], 0 where the length is
    old_log_probs: Tensor | None  # [N]; None on-policy
    ref_log_probs: Tensor | None  # [N]
    objective: GRPOObjective

    def tokens_of(self, sequences: np.ndarray) -> np.ndarray:
        """The token numbers of the sequences where [S] booleans are true."""
        return sequences.repeat(self.lengths).nonzero()[0]

    def sequences_with(self, tokens: np.ndarray) -> np.ndarray:
        """[S] booleans: the sequences that hold a token where [N] booleans are true."""
        return np.diff(np.searchsorted(tokens.nonzero()[0], self.lengths.cumsum()), prepend=0) > 0


def solve_grpo(problem: GRPOProblem, scorer: TokenScorer) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Scores every sequence that has weight. Returns the loss, and `kl`, `clipped` and `masked`."""
    formula, objective = _Formula(problem, scorer.log_probs), problem.objective
    counted = problem.weights > 0
    always_trained = problem.sequences_with(problem.advantages > 0) | (objective.beta != 0)
    negative = problem.sequences_with(problem.advantages < 0)
    trained = counted & (always_trained | negative) & scorer.trains
    doubtful = negative & (objective.delta is not None)
    long = doubtful & trained & (problem.lengths > scorer.height)

    # These go first, so that after a wrong guess the sums can start again. Subtracting would leave rounding behind.
    if long.any():
        scorer.score(problem.tokens_of(long), formula.weigh)
        formula.decide_masks(long)
        if (masked := formula.masked.cpu().numpy()).any():
            scorer.gradients.clear()
            scorer.score(problem.tokens_of(long & (always_trained | ~masked)), formula.weigh)

    short = doubtful & ~long

    def weigh(tokens: Tensor) -> Tensor:
        formula.decide_masks(short)
        return formula.weigh(tokens)

    stops = problem.lengths.cumsum()
    whole = [np.arange(stops[each] - problem.lengths[each], stops[each]) for each in np.flatnonzero(short & trained)]
    scorer.score_chunks(pack_chunks(whole, problem.tokens_of(trained & ~doubtful), scorer.height), weigh)
    scorer.score(problem.tokens_of(counted & ~trained))
    if not scorer.trains:  # or the last chunk has decided them all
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


class _Formula:
    """Reads `log_probs` [N] as the scorer fills it."""

    def __init__(self, problem: GRPOProblem, log_probs: Tensor) -> None:
        lengths, device = problem.lengths, log_probs.device
        self._problem, self._log_probs, self._lengths = problem, log_probs, upload(lengths, device)
        self._old = log_probs if problem.old_log_probs is None else problem.old_log_probs
        self._sequence = upload(np.arange(len(lengths)).repeat(lengths), device)
        per_token = np.array([problem.advantages, (problem.weights / np.maximum(lengths, 1)).repeat(lengths)])
        self._advantage, self._weight = upload(per_token, device).to(log_probs.dtype).unbind()
        self.masked = torch.zeros(len(lengths), dtype=torch.bool, device=device)

    def decide_masks(self, sequences: np.ndarray) -> None:
        """Right for those of `sequences` ([S] booleans) whose tokens are all scored."""
        if (delta := self._problem.objective.delta) is None or not sequences.any():
            return
        drift = self._old - self._log_probs
        drift = torch.segment_reduce(drift, "sum", lengths=self._lengths, unsafe=True) / self._lengths
        self.masked = torch.where(upload(sequences, drift.device), drift > delta, self.masked)

    def weigh(self, tokens: Tensor) -> Tensor:
        """The loss's derivative by the negative log-probability."""
        problem, log_probs = self._problem, self._log_probs[tokens]
        ratio = (log_probs - self._old[tokens]).exp()
        gain, clipped = self._policy_term(ratio, self._advantage[tokens], self._sequence[tokens])
        pull = gain.masked_fill_(clipped, 0)
        if problem.objective.beta and problem.ref_log_probs is not None:
            pull.addcmul_(ratio, problem.ref_log_probs[tokens] - log_probs, value=problem.objective.beta)
        return pull.mul_(self._weight[tokens])

    def results(self) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, `kl` and `clipped`."""
        old, ref, beta = self._old, self._problem.ref_log_probs, self._problem.objective.beta
        ratio = (self._log_probs - old).exp()
        gain, clipped = self._policy_term(ratio, self._advantage, self._sequence)
        if ref is None:
            kl = torch.zeros_like(gain)
        else:
            gap = ref - self._log_probs
            # The first form keeps its digits near zero. The second stays finite where the policy's probability is 0.
            kl = torch.where(gap < 1, ratio * (gap.expm1() - gap), (ref - old).exp() - ratio * (1 + gap))
            kl.masked_fill_(self._weight == 0, 0)
        return (self._weight * (beta * kl - gain if beta else -gain)).sum(), kl, clipped

    def _policy_term(self, ratio: Tensor, advantage: Tensor, sequence: Tensor) -> tuple[Tensor, Tensor]:
        """M * min(r * A, clip(r) * A), and where the second is less."""
        objective = self._problem.objective
        free, bounded = advantage * ratio, advantage * ratio.clamp(1 - objective.clip_low, 1 + objective.clip_high)
        # Filled rather than multiplied by zero, because a ratio may have overflowed.
        dropped = (self.masked[sequence] & (advantage < 0)) | (advantage == 0)
        return torch.minimum(free, bounded).masked_fill_(dropped, 0), bounded < free
