"""The fused KL as a torch operator, which autograd and torch.compile each see as one node."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import GroupName, _resolve_process_group

from posttrain.losses.gradients import scale_saved_gradients
from posttrain.losses.head import Head, Target
from posttrain.losses.kl_chunks import KLProblem, autocast_dtype, solve_in_chunks
from posttrain.losses.kl_plan import find_active
from posttrain.losses.shards import rows_of_shard

# loss, per_token, entropy; then the gradients for hidden, weight and bias, and the factor that they all lack
_Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def result_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in (hidden.dtype, weight.dtype) else torch.float32


@torch.library.custom_op("posttrain::fused_kl", mutates_args=())
def fused_kl_op(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher_hiddens: list[Tensor],
    teacher_heads: list[Tensor],
    teacher_biases: list[Tensor],
    teacher_weight: Tensor,
    token_weight: Tensor,
    scales: list[float],
    softcaps: list[float],
    reverse: bool,
    temperature: float,
    autocast: torch.dtype | None,
    vocab_size: int,
    workspace_bytes: int,
    group_name: str,
    needs_grad: list[bool],
) -> _Outputs:
    """`scales` and `softcaps` begin with the student's. What is empty or 0 stands for None.

    Autocast's rounding happens in here, so that fp32 masters get gradients that never passed through 16 bits.
    """
    matrices = [each.to(autocast_dtype(each, autocast)) for each in (weight, *teacher_heads)]
    biases = [bias, *(each if len(each) else None for each in teacher_biases)]
    parts = zip(matrices, biases, scales, softcaps, strict=True)
    head, *heads = (Head(matrix, offsets, scale, softcap or None) for matrix, offsets, scale, softcap in parts)
    targets = [Target(*each) for each in zip(teacher_hiddens, heads, teacher_weight, strict=True)]
    group = _resolve_process_group(GroupName(group_name)) if group_name else None
    rows = vocab_size or len(weight) if group is None else rows_of_shard(matrices, vocab_size, group)
    problem = KLProblem(
        hidden, head, targets, teacher_weight, token_weight, reverse, temperature, rows, group, autocast
    )
    with torch.autocast(hidden.device.type, enabled=False):
        active = find_active(teacher_weight, token_weight)
        per_token, entropy, gradients = solve_in_chunks(problem, active, needs_grad, workspace_bytes or None)
        loss = (token_weight * per_token).sum()
    return loss, per_token, entropy, gradients.hidden, gradients.weight, gradients.bias, gradients.factor


@fused_kl_op.register_fake
def _shapes(hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    tokens = hidden.shape[:1]
    wanted = zip((hidden.shape, weight.shape, weight.shape[:1]), rest[-1], strict=True)
    shapes = [(), tokens, tokens, *(shape if needed else (0,) for shape, needed in wanted), ()]
    return tuple(hidden.new_empty(shape, dtype=result_dtype(hidden, weight)) for shape in shapes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Outputs) -> None:
    ctx.dtypes = [tensor.dtype if needed else None for tensor, needed in zip(inputs, inputs[-1], strict=False)]
    ctx.constants = [[None] * len(teachers) for teachers in inputs[3:6]] + [None] * len(inputs[6:])
    ctx.save_for_backward(*output[3:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_loss: Tensor | None, *_: Tensor | None) -> tuple[Any, ...]:
    if grad_loss is None:
        return None, None, None, *ctx.constants
    *gradients, factor = ctx.saved_tensors
    return *scale_saved_gradients(gradients, ctx.dtypes, grad_loss * factor), *ctx.constants


fused_kl_op.register_autograd(_backward, setup_context=_save)
