"""The fused KL as a torch operator."""

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import GroupName, _resolve_process_group
from torch.library import infer_schema

from posttrain.losses.chunks import Projection, autocast_dtype
from posttrain.losses.head import Head
from posttrain.losses.kl_chunks import KLProblem, solve_in_chunks
from posttrain.losses.kl_plan import find_active
from posttrain.losses.operators import define_operator, fake_outputs
from posttrain.losses.shards import rows_of_shard

# loss, per_token, entropy; then the gradients for hidden, weight and bias, and the factor that they all lack
_Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _fused_kl(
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
    """`scales` and `softcaps` begin with the student's. What is empty or 0 stands for None."""
    matrices = [each.to(autocast_dtype(each, autocast)) for each in (weight, *teacher_heads)]
    biases = [bias, *(each if len(each) else None for each in teacher_biases)]
    parts = zip(matrices, biases, scales, softcaps, strict=True)
    heads = (Head(matrix, offsets, scale, softcap or None) for matrix, offsets, scale, softcap in parts)
    group = _resolve_process_group(GroupName(group_name)) if group_name else None
    rows = vocab_size or len(weight) if group is None else rows_of_shard(matrices, vocab_size, group)
    sides = zip((hidden, *teacher_hiddens), heads, strict=True)
    student, *teachers = (Projection(states, head, rows, temperature, autocast) for states, head in sides)
    problem = KLProblem(student, teachers, teacher_weight, token_weight, reverse, group)
    active = find_active(teacher_weight, token_weight)
    per_token, entropy, gradients = solve_in_chunks(problem, active, needs_grad, workspace_bytes or None)
    return (token_weight * per_token).sum(), per_token, entropy, *gradients.finish()


fused_kl_op = define_operator("fused_kl", infer_schema(_fused_kl, mutates_args=()), _fused_kl, fake_outputs)
