"""`fused_kl`: the checks in front of the operator."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from posttrain.losses.checks import check_head, check_student, check_tensor
from posttrain.losses.chunks import result_dtype
from posttrain.losses.gradients import KnownGradients
from posttrain.losses.head import Head, Target
from posttrain.losses.kl_op import fused_kl_op
from posttrain.losses.operators import active_autocast, needed_gradients


class KLOutput(NamedTuple):
    """In fp32 (float64 for float64 input). A token of weight zero has 0 in `per_token` and `entropy`."""

    loss: Tensor  # scalar, differentiable: the sum of token_weight * per_token
    per_token: Tensor  # [N], detached: the sum over teachers of weight * KL
    entropy: Tensor  # [N], detached: the student's, at the given temperature


class _Options(NamedTuple):
    token_weight: Tensor | None
    direction: str
    temperature: float
    vocab_size: int | None
    workspace_bytes: int | None
    group: ProcessGroup | None


def fused_kl(
    hidden: Tensor,
    head: Head,
    targets: Sequence[Target],
    token_weight: Tensor | None = None,
    direction: Literal["reverse", "forward"] = "reverse",
    temperature: float = 1.0,
    vocab_size: int | None = None,
    *,
    workspace_bytes: int | None = None,
    group: ProcessGroup | None = None,
) -> KLOutput:
    """The exact KL between a student and any number of teachers, over the whole vocabulary, in nats.

    Gradients reach `hidden`, `head.weight` and `head.bias`. Teachers and weights are constants.

    Args:
        hidden: [N, H], the student's last hidden states, after its final norm.
        head: the student's output layer.
        targets: the teachers. Each is evaluated only on the tokens that give it weight.
        token_weight: [N], not negative. None means 1/N each. Tokens of weight zero are never read.
        direction: "reverse" is KL(student || teacher), and "forward" is KL(teacher || student).
        temperature: divides both sides' logits. The loss is not multiplied by its square.
        vocab_size: score only the first rows of every head, for heads that are padded.
        workspace_bytes: the most to allocate beside the gradients. By default 512 MiB on CPU, and on CUDA
            2.75 GiB or a sixteenth of the device, whichever is less.
        group: ranks that each hold consecutive rows of every head, in rank order, and the same of everything else.
            All get the whole result and the whole gradient of `hidden`. `vocab_size` counts across the shards.
    """
    options = _Options(token_weight, direction, temperature, vocab_size, workspace_bytes, group)
    _check_student(hidden, head, options)
    return KLOutput(*_call_operator(hidden, head, targets, needed_gradients(hidden, head), options)[:3])


def fused_kl_in_rounds(
    hidden: Tensor,
    head: Head,
    rounds: Iterable[Sequence[Target]],
    token_weight: Tensor | None = None,
    direction: Literal["reverse", "forward"] = "reverse",
    temperature: float = 1.0,
    vocab_size: int | None = None,
    *,
    workspace_bytes: int | None = None,
    group: ProcessGroup | None = None,
) -> KLOutput:
    """`fused_kl` over the targets of all rounds, holding none of one round when it asks for the next.

    A generator can so load heads that do not fit together. A token costs three more products in each further round
    that scores it.
    """
    options = _Options(token_weight, direction, temperature, vocab_size, workspace_bytes, group)
    _check_student(hidden, head, options)
    needs_grad = needed_gradients(hidden, head)
    sums = None
    for targets in rounds:
        with torch.no_grad():
            sums = _add_round(sums, _call_operator(hidden, head, targets, needs_grad, options))
        del targets
    if sums is None:
        raise ValueError("rounds must hold at least one list of targets")
    loss, per_token, entropy, *gradients = sums
    return KLOutput(KnownGradients.apply(hidden, head.weight, head.bias, loss, gradients), per_token, entropy)


def _add_round(sums: tuple[Tensor, ...] | None, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if sums is None:
        return outputs
    (loss, per_token, entropy, *gradients, factor), (*new, new_factor) = sums, outputs
    loss += new[0]
    per_token += new[1]
    torch.maximum(entropy, new[2], out=entropy)  # zero in a round that skips the token
    for gradient, addend in zip(gradients, new[3:], strict=True):
        gradient.addcmul_(addend, new_factor / factor)
    return sums


def _call_operator(
    hidden: Tensor, head: Head, targets: Sequence[Target], needs_grad: list[bool], options: _Options
) -> tuple[Tensor, ...]:
    token_weight, direction, temperature, vocab_size, workspace_bytes, group = options
    _check_targets(hidden, head, targets, vocab_size, sharded=group is not None)
    heads = [head, *(target.head for target in targets)]
    tokens, dtype = hidden.shape[0], result_dtype(hidden, head.weight)
    ones = hidden.new_ones(tokens, dtype=dtype)
    return fused_kl_op(
        hidden,
        head.weight,
        head.bias,
        [target.hidden.detach() for target in targets],
        [each.weight.detach() for each in heads[1:]],
        [ones.new_empty(0) if each.bias is None else each.bias.detach() for each in heads[1:]],
        torch.stack([ones * target.weight for target in targets]).to(dtype).detach(),
        ones / tokens if token_weight is None else token_weight.detach().to(dtype),
        [float(each.scale) for each in heads],
        [float(each.softcap or 0.0) for each in heads],
        direction == "reverse",
        float(temperature),
        active_autocast(hidden.device),
        vocab_size or 0,
        int(workspace_bytes or 0),
        "" if group is None else group.group_name,
        needs_grad,
    )


def _check_student(hidden: Tensor, head: Head, options: _Options) -> None:
    token_weight, direction, temperature, vocab_size, workspace_bytes, group = options
    check_student(hidden, head, temperature, vocab_size if group is None else None, workspace_bytes)
    if token_weight is not None:
        check_tensor("token_weight", token_weight, (hidden.shape[0],), hidden.device, floating=False)
    if direction not in ("reverse", "forward"):
        raise ValueError(f"direction must be 'reverse' or 'forward', got {direction!r}")


def _check_targets(
    hidden: Tensor, head: Head, targets: Sequence[Target], vocab_size: int | None, sharded: bool
) -> None:
    """Shards' sizes are compared in the operator, where all ranks learn of a mismatch and none is left waiting."""
    tokens, device = hidden.shape[0], hidden.device
    if not isinstance(targets, Sequence) or not targets or not all(isinstance(each, Target) for each in targets):
        raise ValueError("targets must be a list of at least one Target")
    for index, target in enumerate(targets):
        name = f"targets[{index}]"
        check_tensor(f"{name}.hidden", target.hidden, (tokens, "H"), device)
        check_head(f"{name}.head", target.head, target.hidden, None if sharded else vocab_size)
        if not sharded and vocab_size is None and target.head.weight.shape[0] != head.weight.shape[0]:
            raise ValueError(
                f"{name}.head has a vocabulary of {target.head.weight.shape[0]} and head one of "
                f"{head.weight.shape[0]}; if the extra rows are padding, pass the tokenizer's size as vocab_size"
            )
        if isinstance(target.weight, Tensor):
            shape, place = ((tokens,), device) if target.weight.ndim else ((), None)
            check_tensor(f"{name}.weight", target.weight, shape, place, floating=False)
        elif not isinstance(target.weight, Real):
            raise ValueError(f"{name}.weight must be a number or a tensor, got {type(target.weight).__name__}")
        elif not 0 <= float(target.weight) < math.inf:
            raise ValueError(f"{name}.weight must be finite and not negative, got {target.weight}")
