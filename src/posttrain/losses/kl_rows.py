"""The row steps of the fused KL in torch. `posttrain_kernels.kl` has the same three functions in Triton.

Rows go a few at a time, so that all passes over them hit the cache. The work is in bits, because torch's exp2 is
up to four times as fast as its exp.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from posttrain_kernels.logits import Logits, RowResults

_LN2 = math.log(2)
_ELEMENTS_PER_THREAD = 400_000


def gradient_dtype(operand_dtype: torch.dtype) -> torch.dtype | None:
    """None: the gradient takes the place of the student's logits."""
    return None


def kl_rows(
    student: Logits,
    teacher: Logits,
    row_weight: Tensor,
    grad: Tensor | None,
    *,
    reverse: bool,
    mixed: bool,
    tilt: Tensor | None = None,
) -> RowResults:
    """Each row's KL and entropy, and in `grad` the gradient of `row_weight * KL` for `scale * products / temperature`.

    With `mixed`, the teacher is a buffer that `mix_teacher` filled, and the loss lacks the offsets that it returned.
    With `tilt`, the gradient also has that many times the student's probabilities: a shard's tie to the others.
    """
    sums = row_weight.new_ones((6, len(row_weight), 1))
    weight = row_weight * _LN2 if reverse else row_weight
    sums[4:] = 0
    # Below this a value is lost in every sum, and as a denormal it would slow the products that follow.
    negligible = torch.finfo(sums.dtype).tiny * 2**24
    for rows, (s, s_mass, t, t_mass) in _blocks(student.products, scratch_buffers=4):
        s_total, t_total, s_moment, gap, s_shift, t_shift = sums[:, rows]
        slope = _centre(student, rows, s, s_shift, with_slope=grad is not None)
        _exponentiate(s, s_mass, s_total)
        if not mixed:
            _centre(teacher, rows, t, t_shift)
            _exponentiate(t, t_mass, t_total)

        if reverse:
            torch.sub(s, teacher.products[rows] if mixed else t, out=t)
            _dot(s_mass, t, gap, scratch=t_mass)
        elif mixed:
            t_mass = teacher.products[rows]
            torch.sum(t_mass, 1, keepdim=True, out=t_total)
            _dot(t_mass, s, gap, scratch=t)
            gap.neg_()
        else:
            _dot(t_mass, t.sub_(s), gap, scratch=t)
        _dot(s_mass, s, s_moment, scratch=s)
        if grad is None:
            continue

        if reverse:
            t.sub_(gap / s_total).mul_(s_mass)
        else:
            torch.addcmul(s_mass, t_mass, s_total / t_total, value=-1, out=t)
        # The entries must sum to zero. Removing what rounding left restores the digits that a dominant token loses.
        t.addcmul_(s_mass, t.sum(1, keepdim=True).div_(s_total), value=-1)
        if tilt is not None:
            t.mul_(weight[rows, None]).addcmul_(s_mass, tilt[rows, None])
        torch.hardshrink(t if slope is None else t.mul_(slope), negligible, out=grad[rows])

    s_total, t_total, s_moment, gap, s_shift, t_shift = sums.squeeze(2)
    first, second = (s_total, t_total) if reverse else (t_total, s_total)
    loss = gap / first * _LN2 + torch.log(s_total if mixed and not reverse else second / first)
    entropy = s_total.log() - s_moment / s_total * _LN2
    lses = (total.log() - shift * _LN2 for total, shift in ((s_total, s_shift), (t_total, t_shift)))
    return RowResults(loss, entropy, (weight if tilt is None else 1.0) / s_total, *lses)


def mix_teacher(
    teacher: Logits, mix: Tensor, mix_rows: Tensor | None, shares: Tensor, *, reverse: bool, overwrite: bool
) -> Tensor:
    """Add one teacher's `shares` [n] to `mix_rows` of `mix` (None: all its rows), and return its offsets [n].

    The reverse KL's gradient depends only on the weighted sum of the teachers' logits, and the forward KL's on that
    of their probabilities. What remains of a teacher is one number per row: its normaliser, or its entropy.
    """
    sums = shares.new_empty((3, len(shares), 1))
    for rows, (t, mass) in _blocks(teacher.products, scratch_buffers=2):
        total, moment, shift = sums[:, rows]
        _centre(teacher, rows, t, shift)
        _exponentiate(t, mass, total)
        part, share = t, shares[rows].unsqueeze(1)
        if not reverse:
            _dot(mass, t, moment, scratch=t)
            part, share = mass, share / total
        if mix_rows is not None:
            mix.index_add_(0, mix_rows[rows], part.mul_(share))
        elif overwrite:
            torch.mul(part, share, out=mix[rows])
        else:
            mix[rows].addcmul_(part, share)
    total, moment, _ = sums.squeeze(2)
    return shares * (total.log() if reverse else moment / total * _LN2 - total.log())


def _blocks(buffer: Tensor, scratch_buffers: int) -> Iterator[tuple[slice, tuple[Tensor, ...]]]:
    """Slices of `buffer`'s rows, each with scratch space of its shape."""
    count, vocab_size = buffer.shape
    height = torch.get_num_threads() * max(1, _ELEMENTS_PER_THREAD // vocab_size) if buffer.is_cpu else count
    # The workspace reserves a sixteenth for scratch.
    height = max(1, min(height, count // 32))
    scratch = buffer.new_empty((scratch_buffers, height, vocab_size))
    whole = scratch.unbind()
    for start in range(0, count, height):
        yield slice(start, start + height), whole if start + height <= count else scratch[:, : count - start].unbind()


def _centre(logits: Logits, rows: slice, out: Tensor, shift: Tensor, with_slope: bool = False) -> Tensor | None:
    """Write the logits in bits, and the shift that put each row's peak at 0. Returns the softcap's slope, if asked."""
    values, gain, slope = logits.products[rows], logits.scale, None
    if logits.bias is not None:
        values = torch.add(values, logits.bias, out=out)
    if logits.softcap is not None:
        values = torch.mul(values, logits.scale / logits.softcap, out=out).tanh_()
        gain = logits.softcap
        slope = values.square().neg_().add_(1) if with_slope else None
    gain /= logits.temperature * _LN2
    torch.add(torch.amax(values, 1, keepdim=True, out=shift).mul_(-gain), values, alpha=gain, out=out)
    return slope


def _exponentiate(bits: Tensor, mass: Tensor, total: Tensor) -> None:
    torch.sum(torch.exp2(bits, out=mass), 1, keepdim=True, out=total)


def _dot(left: Tensor, right: Tensor, out: Tensor, scratch: Tensor) -> None:
    torch.sum(torch.mul(left, right, out=scratch), 1, keepdim=True, out=out)
