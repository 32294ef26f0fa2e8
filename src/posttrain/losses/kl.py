"""`fused_kl`: the checks and casts in front of the operator."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from posttrain.losses.checks import check_head, check_positive, check_tensor
from posttrain.losses.head import Head, Target
from posttrain.losses.kl_op import fused_kl_op


class KLOutput(NamedTuple):
    """In fp32 (float64 for float64 input). A token of weight zero has 0 in `per_token` and `entropy`."""

    loss: Tensor  # scalar, differentiable: the sum of token_weight * per_token
    per_token: Tensor  # [N], detached: the sum over teachers of weight * KL
    entropy: Tensor  # [N], detached: the student's, at the given temperature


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
    """
    _check_inputs(hidden, head, targets, token_weight, vocab_size)
    if direction not in ("reverse", "forward"):
        raise ValueError(f"direction must be 'reverse' or 'forward', got {direction!r}")
    check_positive("temperature", temperature)
    if workspace_bytes is not None:
        check_positive("workspace_bytes", workspace_bytes)

    hidden, weight = _as_operands(hidden, head.weight)
    teachers = [_as_operands(target.hidden.detach(), target.head.weight.detach()) for target in targets]
    tokens = hidden.shape[0]
    dtype = torch.promote_types(hidden.dtype, torch.float32)
    ones = hidden.new_ones(tokens, dtype=dtype)
    heads = [head, *(target.head for target in targets)]
    trains = torch.is_grad_enabled()
    loss, per_token, entropy, *_ = fused_kl_op(
        hidden,
        weight,
        head.bias,
        [teacher_hidden for teacher_hidden, _ in teachers],
        [teacher_weight for _, teacher_weight in teachers],
        [ones.new_empty(0) if each.bias is None else each.bias.detach() for each in heads[1:]],
        torch.stack([ones * target.weight for target in targets]).to(dtype).detach(),
        ones / tokens if token_weight is None else token_weight.detach().to(dtype),
        [float(each.scale) for each in heads],
        [float(each.softcap or 0.0) for each in heads],
        direction == "reverse",
        float(temperature),
        weight.shape[0] if vocab_size is None else vocab_size,
        int(workspace_bytes or 0),
        [trains and tensor is not None and tensor.requires_grad for tensor in (hidden, weight, head.bias)],
    )
    return KLOutput(loss, per_token, entropy)


def _as_operands(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Both in the dtype that `F.linear` would use under autocast, or else in the wider of their two."""
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if dtype != torch.float64 and torch.is_autocast_enabled(hidden.device.type):
        dtype = torch.get_autocast_dtype(hidden.device.type)
    return hidden.to(dtype), weight.to(dtype)


def _check_inputs(
    hidden: Tensor, head: Head, targets: Sequence[Target], token_weight: Tensor | None, vocab_size: int | None
) -> None:
    check_tensor("hidden", hidden, ("N", "H"), None)
    check_head("head", head, hidden, vocab_size)
    tokens, device = hidden.shape[0], hidden.device
    if token_weight is not None:
        check_tensor("token_weight", token_weight, (tokens,), device, floating=False)
    if not isinstance(targets, Sequence) or not targets or not all(isinstance(each, Target) for each in targets):
        raise ValueError("targets must be a list of at least one Target")
    for index, target in enumerate(targets):
        name = f"targets[{index}]"
        check_tensor(f"{name}.hidden", target.hidden, (tokens, "H"), device)
        check_head(f"{name}.head", target.head, target.hidden, vocab_size)
        if vocab_size is None and target.head.weight.shape[0] != head.weight.shape[0]:
            raise ValueError(
                f"{name}.head has a vocabulary of {target.head.weight.shape[0]} and head one of "
                f"{head.weight.shape[0]}; if the extra rows are padding, pass the tokenizer's size as vocab_size"
            )
        if isinstance(target.weight, Tensor):
            shape, place = ((tokens,), device) if target.weight.ndim else ((), None)
            check_tensor(f"{name}.weight", target.weight, shape, place, floating=False)
        elif not 0 <= target.weight < math.inf:
            raise ValueError(f"{name}.weight must be finite and not negative, got {target.weight}")
