"""The clipped policy gradient, and `fused_grpo`, which orders its tokens so that each is projected once.

A token's gradient follows from its own log-probability, except where the sequence mask is in doubt: that takes the
whole sequence's. Such a sequence is kept within one chunk. One too long for that is taken not to be masked.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from posttrain.losses.autograd import fake_outputs, needed_gradients
from posttrain.losses.checks import check_ids, check_tensor, check_values, per_token_constant
from posttrain.losses.chunks import result_dtype, upload
from posttrain.losses.head import Head
from posttrain.losses.tokens.objective import GRPOObjective
from posttrain.losses.tokens.scorer import TokenInputs, TokenScorer, check_token_inputs, token_operator

_DEFAULT_OBJECTIVE = GRPOObjective()


@dataclass(frozen=True, eq=False)
class PolicyGradient:
    """Adds `-token_weight * min(r * A, clip(r) * A)` to a divergence's loss, from the same student logits."""

    token_ids: Tensor  # [N]
    advantages: Tensor  # [N]
    old_log_probs: Tensor | None = None  # [N], at the loss's temperature. None means on-policy: r is exactly 1
    clip_low: float = GRPOObjective.clip_low
    clip_high: float = GRPOObjective.clip_high


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip_low: float, clip_high: float) -> tuple[Tensor, Tensor]:
    """min(r * A, clip(r) * A), and where the second is less. Elsewhere it is its own derivative by log r."""
    free, bounded = advantage * ratio, advantage * ratio.clamp(1 - clip_low, 1 + clip_high)
    # Filled rather than multiplied by zero, because a ratio may have overflowed.
    return torch.minimum(free, bounded).masked_fill_(advantage == 0, 0), bounded < free


class GRPOOutput(NamedTuple):
    """In fp32 (float64 for float64 input). A sequence of weight zero has 0 or False everywhere."""

    loss: Tensor  # scalar, differentiable: minus the objective. The rest is detached.
    log_probs: Tensor  # [N]
    entropy: Tensor  # [N], at the given temperature and over the support
    kl: Tensor  # [N], the estimate of KL(policy || reference); 0 without a reference
    clipped: Tensor  # [N] booleans: the ratio is past the bound that its advantage pushes it toward
    masked: Tensor  # [S] booleans: off-policy, and so without a policy term


def fused_grpo(
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    lengths: Sequence[int] | np.ndarray | Tensor,
    advantages: Sequence[float] | np.ndarray | Tensor,
    old_log_probs: Tensor | None = None,
    ref_log_probs: Tensor | None = None,
    objective: GRPOObjective = _DEFAULT_OBJECTIVE,
    *,
    sequence_weight: Sequence[float] | np.ndarray | Tensor | None = None,
    temperature: float = 1.0,
    support: Tensor | None = None,
    vocab_size: int | None = None,
    workspace_bytes: int | None = None,
) -> GRPOOutput:
    """DeepSeek-V3.2's GRPO loss on S sequences laid end to end. Other arguments are those of `fused_log_probs`.

        loss = -sum over sequences of weight * mean over tokens of [M * min(r * A, clip(r) * A) - beta * KL]

    Args:
        lengths: S integers that sum to N, best on the host. 0 is allowed.
        advantages: [S], or [N] with one for each token. If S equals N, they are the sequences'.
        old_log_probs: [N], the sampler's, at the same temperature and over the same support. None means
            on-policy: r is exactly 1.
        ref_log_probs: [N], the reference model's, likewise. Needed if `objective.beta` is not 0.
        sequence_weight: [S], not negative. None means 1/S each. Sequences of weight zero are never read.
    """
    inputs = check_token_inputs(hidden, head, token_ids, temperature, support, vocab_size, workspace_bytes)
    if not isinstance(objective, GRPOObjective):
        raise ValueError(f"objective must be a GRPOObjective, got {type(objective).__name__}")
    lengths = _as_tensor("lengths", lengths, None)
    lengths = lengths if lengths.numel() else lengths.long()
    check_ids("lengths", lengths, ("S",), None)
    count, dtype = lengths.shape[0], result_dtype(hidden, head.weight)

    advantages = _as_tensor("advantages", advantages, dtype)
    weights = torch.ones(count, dtype=dtype) / count if sequence_weight is None else sequence_weight
    weights = _as_tensor("sequence_weight", weights, dtype)
    if advantages.shape not in ((count,), (hidden.shape[0],)):
        raise ValueError(f"advantages must have shape [{count}] or [{hidden.shape[0]}], got {list(advantages.shape)}")
    check_tensor("sequence_weight", weights, (count,), None)
    old = per_token_constant("old_log_probs", old_log_probs, hidden, dtype)
    ref = per_token_constant("ref_log_probs", ref_log_probs, hidden, dtype)
    if ref is None and objective.beta:
        raise ValueError(f"ref_log_probs is needed, because objective.beta is {objective.beta}")

    delta = math.inf if objective.delta is None else objective.delta
    tensors = lengths, advantages, weights, old, ref
    settings = [float(value) for value in (objective.clip_low, objective.clip_high, objective.beta, delta)]
    return GRPOOutput(*_grpo_op(*inputs, *tensors, settings, needed_gradients(hidden, head))[:6])


def _as_tensor(name: str, values: Any, dtype: torch.dtype | None) -> Tensor:
    if isinstance(values, Tensor | np.ndarray):
        return torch.as_tensor(values, dtype=dtype).detach()
    if not isinstance(values, Sequence) or not all(isinstance(value, Real) for value in values):
        raise ValueError(f"{name} must be a tensor or a list of numbers, without None")
    return torch.tensor(values, dtype=dtype)


def _grpo(inputs: TokenInputs, *rest: Any) -> tuple[Tensor, ...]:
    *per_sequence, old, ref, settings, needs_grad = rest
    lengths, advantages, weights = (tensor.cpu().numpy() for tensor in per_sequence)
    check_values("lengths", lengths, "sequence", negative=False)
    if lengths.sum() != len(inputs.hidden):
        raise ValueError(f"lengths must sum to the {len(inputs.hidden)} rows of hidden, got {lengths.sum()}")
    check_values("sequence_weight", weights, "sequence", negative=False)
    weights = np.where(lengths > 0, weights, 0)
    counted = (weights > 0).repeat(lengths)
    if len(advantages) == len(lengths):
        check_values("advantages", np.where(weights > 0, advantages, 0), "sequence")
        advantages = advantages.repeat(lengths)
    advantages = np.where(counted, advantages, 0)
    check_values("advantages", advantages, "token")
    for name, values in (("old_log_probs", old), ("ref_log_probs", ref)):
        if values is not None:
            check_values(name, np.where(counted, values.cpu().numpy(), 0), "token")

    clip_low, clip_high, beta, delta = settings
    objective = GRPOObjective(clip_low, clip_high, beta, delta if delta < math.inf and old is not None else None)
    problem = GRPOProblem(lengths.astype(np.int64), advantages, weights, old, ref, objective)
    scorer = inputs.scorer(counted, needs_grad)
    loss, kl, clipped, masked = solve_grpo(problem, scorer)
    return loss, scorer.exact_log_probs(), scorer.entropy, kl, clipped, masked, *scorer.gradients.finish()


def _shapes(*flat: Any) -> tuple[Tensor, ...]:
    loss, log_probs, entropy, *gradients = fake_outputs(*flat)
    lengths = flat[len(TokenInputs._fields)]
    flags = (loss.new_empty(tensor.shape, dtype=torch.bool) for tensor in (log_probs, lengths))
    return loss, log_probs, entropy, torch.empty_like(entropy), *flags, *gradients


_ARGUMENTS = "Tensor lengths, Tensor advantages, Tensor sequence_weight, Tensor? old, Tensor? ref, float[] objective"
_grpo_op = token_operator("fused_grpo", [_ARGUMENTS], 10, _grpo, _shapes)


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
    whole = [np.arange(stops[seq] - problem.lengths[seq], stops[seq]) for seq in np.flatnonzero(short & trained)]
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
        gain, clipped = clipped_surrogate(ratio, advantage, objective.clip_low, objective.clip_high)
        return gain.masked_fill_(self.masked[sequence] & (advantage < 0), 0), clipped
