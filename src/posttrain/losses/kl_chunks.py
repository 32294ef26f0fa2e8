"""The chunk loop of the fused KL, the same on every device. Nothing in it waits for the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from posttrain import products
from posttrain.losses.gradients import HeadGradients
from posttrain.losses.head import Head, Target
from posttrain.losses.kl_plan import Chunk, plan_chunks
from posttrain.losses.kl_steps import RowSteps, ShardedSteps, choose_backend
from posttrain.losses.shards import least_over_shards, sum_over_shards
from posttrain.losses.workspace import chunk_height, logit_buffers
from posttrain_kernels.logits import BANNED, Logits, RowResults

# With the heaviest token at this weight, the kernels' row scales keep fp16 hidden states mid-range.
_FP16_TOP_WEIGHT = 512.0


@dataclass(frozen=True, eq=False)
class KLProblem:
    hidden: Tensor
    head: Head
    targets: list[Target]
    teacher_weight: Tensor  # [K, N]; like token_weight, in the dtype of the results
    token_weight: Tensor  # [N]
    reverse: bool
    temperature: float
    vocab_size: int  # of this rank's shard, if there is a group
    group: ProcessGroup | None = None
    autocast: torch.dtype | None = None  # the heads are already rounded to it

    def operand(self, hidden: Tensor, head: Head, tokens: Tensor) -> Tensor:
        """Rows of `hidden` in the dtype of their product with `head`. A narrower head is widened tile by tile."""
        rows = hidden.index_select(0, tokens).to(autocast_dtype(hidden, self.autocast))
        return rows.to(torch.promote_types(rows.dtype, head.weight.dtype))


def autocast_dtype(tensor: Tensor, autocast: torch.dtype | None) -> torch.dtype:
    return tensor.dtype if autocast is None or tensor.dtype == torch.float64 else autocast


def solve_in_chunks(
    problem: KLProblem, active: np.ndarray, needs_grad: Sequence[bool], workspace_bytes: int | None
) -> tuple[Tensor, Tensor, HeadGradients]:
    """Each token's weighted KL and entropy, and the loss's gradients. `active` [K, N] says where teachers count."""
    hidden, head, vocab_size = problem.hidden, problem.head, problem.vocab_size
    dtype, device = problem.token_weight.dtype, hidden.device
    backend, group = choose_backend(device, dtype), problem.group
    steps = RowSteps(backend, problem.reverse) if group is None else ShardedSteps(backend, problem.reverse, group)
    operand_dtype = torch.promote_types(autocast_dtype(hidden, problem.autocast), head.weight.dtype)
    grad_dtype = backend.gradient_dtype(operand_dtype) if any(needs_grad) else None
    buffer_dtypes = [dtype, dtype] if grad_dtype is None else [dtype, dtype, grad_dtype]
    width = max(each.shape[1] for each in (hidden, *(target.hidden for target in problem.targets)))
    height = chunk_height(workspace_bytes, vocab_size, width, buffer_dtypes, device)
    chunks = plan_chunks(active, least_over_shards(height, device, group), device)

    teacher_weight = problem.teacher_weight.where(problem.token_weight > 0, 0.0)
    total_weight = teacher_weight.sum(0)
    row_weight = problem.token_weight * total_weight * (head.scale / problem.temperature)
    factor = row_weight.new_ones(())
    if grad_dtype == torch.float16 and chunks:
        factor = row_weight.max().clamp(min=1e-20) / _FP16_TOP_WEIGHT
    infinite = _infinite_tokens(problem, teacher_weight)
    row_weight = (row_weight / factor).masked_fill_(infinite, math.nan)

    per_token, entropy = torch.zeros_like(total_weight), torch.zeros_like(total_weight)
    gradients = HeadGradients(hidden, head.weight, vocab_size, needs_grad, factor)
    scorer = _ChunkScorer(problem, steps, teacher_weight / total_weight)
    with logit_buffers(len(chunks[0].tokens) if chunks else 0, vocab_size, buffer_dtypes, device) as buffers:
        for chunk in chunks:
            student, teacher, *own_grad = (buffer[: len(chunk.tokens)] for buffer in buffers)
            grad = None if not any(needs_grad) else own_grad[0] if own_grad else student
            rows = problem.operand(hidden, head, chunk.tokens)
            results = scorer.score(chunk, rows, row_weight.index_select(0, chunk.tokens), student, teacher, grad)
            per_token.index_copy_(0, chunk.tokens, results.loss)
            entropy.index_copy_(0, chunk.tokens, results.entropy)
            if grad is not None:
                gradients.add(chunk.tokens, rows, grad, results.grad_scale)
    gradients.finish()
    sum_over_shards(gradients.hidden, group)
    return per_token.clamp_(min=0).mul_(total_weight).masked_fill_(infinite, math.inf), entropy, gradients


class _ChunkScorer:
    """Fills a chunk's two logit buffers and runs the row steps on them."""

    def __init__(self, problem: KLProblem, steps: RowSteps, shares: Tensor) -> None:
        self._problem, self._steps, self._shares = problem, steps, shares
        heads = [problem.head, *(target.head for target in problem.targets)]
        self._biases = {head: _finite_bias(head, problem.vocab_size, shares.dtype) for head in heads}

    def score(
        self, chunk: Chunk, hidden: Tensor, weight: Tensor, student: Tensor, teacher: Tensor, grad: Tensor | None
    ) -> RowResults:
        if chunk.mixed:
            offsets = self._mix_teachers(chunk, scratch=student, mix=teacher)
            logits = self._project(hidden, self._problem.head, student)
            return self._steps.score(logits, Logits(teacher), offsets, weight, grad)

        logits = self._project(hidden, self._problem.head, student)
        parts = []
        for index, rows in chunk.teachers:
            target = self._project_teacher(index, chunk.tokens[rows], teacher[rows])
            own, own_grad = logits._replace(products=student[rows]), None if grad is None else grad[rows]
            parts.append(self._steps.score(own, target, None, weight[rows], own_grad))
        return RowResults(*map(torch.cat, zip(*parts, strict=True)))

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
        target = self._problem.targets[index]
        return self._project(self._problem.operand(target.hidden, target.head, tokens), target.head, out)

    def _project(self, hidden: Tensor, head: Head, out: Tensor) -> Logits:
        products.project(hidden, head.weight[: self._problem.vocab_size], out)
        return Logits(out, self._biases[head], head.scale, head.softcap, self._problem.temperature)


def _finite_bias(head: Head, vocab_size: int, dtype: torch.dtype) -> Tensor | None:
    return None if head.bias is None else head.bias[:vocab_size].to(dtype).clamp(min=BANNED).contiguous()


def _infinite_tokens(problem: KLProblem, teacher_weight: Tensor) -> Tensor:
    """[N] booleans: the KL's first distribution allows a token that its second bans, however little mass it has."""

    def banned(head: Head) -> Tensor:
        if head.bias is None or head.softcap is not None:  # a softcap turns -inf into a finite logit
            return teacher_weight.new_zeros(1, dtype=torch.bool)
        return head.bias[: problem.vocab_size].float() <= BANNED

    infinite = teacher_weight.new_zeros(teacher_weight.shape[1], dtype=torch.bool)
    for target, weight in zip(problem.targets, teacher_weight, strict=True):
        if target.head.bias is not None or problem.head.bias is not None:
            heads = (problem.head, target.head) if problem.reverse else (target.head, problem.head)
            first, second = map(banned, heads)
            clashes, allowed = sum_over_shards(torch.stack([(second & ~first).sum(), (~first).sum()]), problem.group)
            infinite |= (weight > 0) & ((clashes > 0) | (allowed == 0))
    return infinite
