"""`fused_grpo`: the checks in front of its operator, and the operator."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from posttrain.losses.checks import check_ids, check_tensor, check_values, per_token_constant
from posttrain.losses.chunks import result_dtype
from posttrain.losses.grpo_chunks import GRPOProblem, solve_grpo
from posttrain.losses.head import Head
from posttrain.losses.objective import GRPOObjective
from posttrain.losses.operators import fake_outputs, needed_gradients
from posttrain.losses.token_inputs import TokenInputs, check_token_inputs, token_operator

_DEFAULT_OBJECTIVE = GRPOObjective()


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
    settings = [float(each) for each in (objective.clip_low, objective.clip_high, objective.beta, delta)]
    return GRPOOutput(*_grpo_op(*inputs, *tensors, settings, needed_gradients(hidden, head))[:6])


def _as_tensor(name: str, values: Any, dtype: torch.dtype | None) -> Tensor:
    if isinstance(values, Tensor | np.ndarray):
        return torch.as_tensor(values, dtype=dtype).detach()
    if not isinstance(values, Sequence) or not all(isinstance(each, Real) for each in values):
        raise ValueError(f"{name} must be a tensor or a list of numbers, without None")
    return torch.tensor(values, dtype=dtype)


def _grpo(inputs: TokenInputs, *rest: Any) -> tuple[Tensor, ...]:
    *per_sequence, old, ref, settings, needs_grad = rest
    lengths, advantages, weights = (each.cpu().numpy() for each in per_sequence)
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
    flags = (loss.new_empty(each.shape, dtype=torch.bool) for each in (log_probs, lengths))
    return loss, log_probs, entropy, torch.empty_like(entropy), *flags, *gradients


_ARGUMENTS = "Tensor lengths, Tensor advantages, Tensor sequence_weight, Tensor? old, Tensor? ref, float[] objective"
_grpo_op = token_operator("fused_grpo", [_ARGUMENTS], 10, _grpo, _shapes)
