"""The fused KL, chunk by chunk. Nothing here waits for the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from posttrain.losses.chunks import ChunkLoop, ChunkSpace, Projection
from posttrain.losses.gradients import HeadGradients
from posttrain.losses.kl_plan import Chunk, plan_chunks
from posttrain.losses.kl_steps import RowSteps, ShardedSteps, choose_backend
from posttrain.losses.shards import least_over_shards, sum_over_shards
from posttrain_kernels.logits import BANNED, Logits, RowResults


@dataclass(frozen=True, eq=False)
class KLProblem:
    student: Projection
    teachers: list[Projection]
    teacher_weight: Tensor  # [K, N]; like token_weight, in the dtype of the results
    token_weight: Tensor  # [N]
    reverse: bool
    group: ProcessGroup | None = None


def solve_in_chunks(
    problem: KLProblem, active: np.ndarray, needs_grad: Sequence[bool], workspace_bytes: int | None
) -> tuple[Tensor, Tensor, HeadGradients]:
    """Each token's weighted KL and entropy, and the loss's gradients. `active` [K, N] says where teachers count."""
    student, group = problem.student, problem.group
    width = max(each.hidden.shape[1] for each in (student, *problem.teachers))
    loop = ChunkLoop(student, needs_grad, workspace_bytes, buffers=2, width=width)
    backend, gradients = choose_backend(loop.triton), loop.gradients
    steps = RowSteps(backend, problem.reverse) if group is None else ShardedSteps(backend, problem.reverse, group)
    chunks = plan_chunks(active, least_over_shards(loop.height, loop.device, group), loop.device)

    teacher_weight = problem.teacher_weight.where(problem.token_weight > 0, 0.0)
    total_weight = teacher_weight.sum(0)
    row_weight = problem.token_weight * total_weight * (student.head.scale / student.temperature)
    infinite = _infinite_tokens(problem, teacher_weight)
    row_weight = (gradients.fit(row_weight) if chunks else row_weight).masked_fill_(infinite, math.nan)

    per_token, entropy = torch.zeros_like(total_weight), torch.zeros_like(total_weight)
    scorer = _ChunkScorer(problem, steps, teacher_weight / total_weight)
    for chunk, space in zip(chunks, loop.visit([chunk.tokens for chunk in chunks]), strict=True):
        results = scorer.score(chunk, space, row_weight.index_select(0, chunk.tokens))
        per_token.index_copy_(0, chunk.tokens, results.loss)
        entropy.index_copy_(0, chunk.tokens, results.entropy)
        if space.grad is not None:
            gradients.add(chunk.tokens, space.hidden, space.grad, results.grad_scale)
    sum_over_shards(gradients.hidden, group)
    return per_token.clamp_(min=0).mul_(total_weight).masked_fill_(infinite, math.inf), entropy, gradients


class _ChunkScorer:
    """Fills a chunk's two logit buffers and runs the row steps on them."""

    def __init__(self, problem: KLProblem, steps: RowSteps, shares: Tensor) -> None:
        self._problem, self._steps, self._shares = problem, steps, shares

    def score(self, chunk: Chunk, space: ChunkSpace, weight: Tensor) -> RowResults:
        _, hidden, (student, teacher), grad = space
        if chunk.mixed:
            offsets = self._mix_teachers(chunk, scratch=student, mix=teacher)
            logits = self._problem.student.project(hidden, student)
            return self._steps.score(logits, Logits(teacher), offsets, weight, grad)

        logits = self._problem.student.project(hidden, student)
        parts = []
        for index, rows in chunk.teachers:
            target = self._project_teacher(index, chunk.tokens[rows], teacher[rows])
            own, own_grad = logits._replace(products=student[rows]), None if grad is None else grad[rows]
            parts.append(self._steps.score(own, target, None, weight[rows], own_grad))
        return parts[0] if len(parts) == 1 else RowResults(*map(torch.cat, zip(*parts, strict=True)))

    def _mix_teachers(self, chunk: Chunk, scratch: Tensor, mix: Tensor) -> Tensor:
        """Fold the chunk's teachers into `mix`. Returns what each row's loss lacks when scored against that."""
        offsets = self._shares.new_zeros(len(mix))
        for position, (index, rows) in enumerate(chunk.teachers):
            tokens = chunk.tokens[rows]
            overwrite = position == 0 and len(tokens) == len(mix)
            if position == 0 and not overwrite:
                mix.zero_()
            logits = self._project_teacher(index, tokens, scratch[: len(tokens)])
            shares = self._shares[index].index_select(0, tokens)
            into, into_rows = (mix[rows], None) if isinstance(rows, slice) else (mix, rows)
            offsets[rows] += self._steps.mix(logits, into, into_rows, shares, overwrite)
        return offsets

    def _project_teacher(self, index: int, tokens: Tensor, out: Tensor) -> Logits:
        teacher = self._problem.teachers[index]
        return teacher.project(teacher.operand(tokens), out)


def _infinite_tokens(problem: KLProblem, teacher_weight: Tensor) -> Tensor:
    """[N] booleans: the KL's first distribution allows a token that its second bans, however little mass it has."""

    def banned(side: Projection) -> Tensor:
        head = side.head
        if head.bias is None or head.softcap is not None:  # a softcap turns -inf into a finite logit
            return teacher_weight.new_zeros(1, dtype=torch.bool)
        return head.bias[: side.vocab_size].float() <= BANNED

    infinite = teacher_weight.new_zeros(teacher_weight.shape[1], dtype=torch.bool)
    for target, weight in zip(problem.teachers, teacher_weight, strict=True):
        if target.head.bias is not None or problem.student.head.bias is not None:
            sides = (problem.student, target) if problem.reverse else (target, problem.student)
            first, second = map(banned, sides)
            clashes, allowed = sum_over_shards(torch.stack([(second & ~first).sum(), (~first).sum()]), problem.group)
            infinite |= (weight > 0) & ((clashes > 0) | (allowed == 0))
    return infinite
