"""Differentiable log-probabilities and entropies, for a loss that someone else's code computes from them.

The head's gradient can be formed in the forward pass, which saves one matmul in four, only if the loss's derivative
by each log-probability is known by then. So that derivative is forecast. The backward pass compares it with the true
one, and computes the gradients anew if they differ: a wrong forecast costs time, and never changes a result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from posttrain import matmul
from posttrain.losses import Head, Target, fused_kl
from posttrain.losses.autograd import needed_gradients, scale_saved_gradients
from posttrain.losses.chunks import autocast_dtype
from posttrain.losses.tokens.grpo import pack_chunks
from posttrain.losses.tokens.scorer import TokenInputs, TokenScorer, check_token_inputs

_NO_GRADIENTS, _ONLY_HIDDEN = [False] * 3, [True, False, False]
# Two logits closer than this may be equal.
_TIE = 1e-4
_TIES_AT_ONCE = 64


@dataclass
class Forecast:
    """`weigh(log_probs, entropy)` is the loss's derivative by the log-probabilities, times any constant.

    All three are [N]. It is asked for each chunk, when the tokens of later chunks still have zeros.
    """

    weigh: Callable[[Tensor, Tensor], Tensor] | None = None  # a miss removes it
    lengths: list[int] | None = None  # of sequences, each of which is kept within one chunk if it fits


def token_scores(
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    temperature: float,
    support: Tensor | None,
    vocab_size: int | None,
    workspace_bytes: int | None,
    forecast: Forecast,
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities of `fused_log_probs`, the entropy, and how far each token's logit leads all others."""
    inputs = check_token_inputs(hidden, head, token_ids, temperature, support, vocab_size, workspace_bytes)
    return _TokenScores.apply(*inputs[:3], inputs, needed_gradients(hidden, head), forecast)


@torch.no_grad()
def is_top_token(hidden: Tensor, head: Head, token_ids: Tensor, lead: Tensor, vocab_size: int | None) -> Tensor:
    """Of equal logits the first counts, as in `argmax`."""
    is_top, ties = lead > 0, (lead.abs() < _TIE).nonzero().squeeze(1)
    for start in range(0, len(ties), _TIES_AT_ONCE):
        tokens = ties[start : start + _TIES_AT_ONCE]
        is_top[tokens] = head.logits(hidden[tokens])[:, :vocab_size].argmax(1) == token_ids[tokens]
    return is_top


class _TokenScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        inputs: TokenInputs,
        needs_grad: list[bool],
        forecast: Forecast,
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Under a frozen head each token's gradient is a row of its own, which the backward pass can weigh.
        weigh = (lambda log_probs, _: torch.ones_like(log_probs)) if needs_grad == _ONLY_HIDDEN else forecast.weigh
        scorer = inputs.scorer(np.ones(len(hidden), bool), needs_grad if weigh else _NO_GRADIENTS)
        expected = torch.zeros_like(scorer.log_probs)

        def weigh_chunk(tokens: Tensor) -> Tensor:
            assert weigh is not None
            expected[tokens] = weigh(scorer.log_probs, scorer.entropy)[tokens]
            return -expected[tokens]

        with matmul.without_autocast(hidden.device):
            scorer.score_chunks(_chunks(len(hidden), forecast.lengths or [], scorer), weigh_chunk)
        ctx.known = (expected, *scorer.gradients.finish()) if scorer.trains else None
        ctx.settings, ctx.needs_grad, ctx.forecast = inputs[3:], needs_grad, forecast
        ctx.save_for_backward(hidden, weight, bias)
        ctx.mark_non_differentiable(scorer.lead)
        ctx.set_materialize_grads(False)
        return scorer.exact_log_probs(), scorer.entropy, scorer.lead

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        inputs = TokenInputs(*tensors, *ctx.settings)
        dtypes = [tensor.dtype if needed else None for tensor, needed in zip(tensors, ctx.needs_grad, strict=True)]
        totals: list[Any] = [None] * 3
        if grad is not None:
            *gradients, factor = _take_known(ctx, inputs, grad) or _compute_anew(inputs, ctx.needs_grad, grad)
            totals = scale_saved_gradients(gradients, dtypes, factor)
        if grad_entropy is not None:
            _add_entropy_gradients(totals, inputs, ctx.needs_grad, grad_entropy)
        return *totals, None, None, None


def _chunks(count: int, lengths: list[int], scorer: TokenScorer) -> list[np.ndarray]:
    sequences = np.split(np.arange(count), np.cumsum(lengths)[:-1])
    whole = [tokens for tokens in sequences if 0 < len(tokens) <= scorer.height]
    loose = [tokens for tokens in sequences if len(tokens) > scorer.height]
    return pack_chunks(whole, np.concatenate([np.arange(0), *loose]), scorer.height) if count else []


def _take_known(ctx: Any, inputs: TokenInputs, grad: Tensor) -> tuple[Tensor, ...] | None:
    """The forward pass's gradients and their factor, if they are right. `ctx` lets go of them either way."""
    known, ctx.known = ctx.known, None
    if known is None:
        return None
    expected, *gradients, factor = known
    if ctx.needs_grad == _ONLY_HIDDEN:
        return gradients[0].mul_(grad.unsqueeze(1)), *gradients[1:], factor
    grad, expected = grad.double(), expected.double()
    constant = (grad @ expected / (expected @ expected)).nan_to_num(0.0)
    # FSDP's mixed precision rounds the log-probabilities on their way out, and so their gradient on its way in.
    tolerance = 2.0**-7 if autocast_dtype(inputs.hidden, inputs.autocast).itemsize == 2 else 1e-6
    if (grad - constant * expected).norm() <= tolerance * grad.norm():
        return *gradients, factor * constant.to(factor.dtype)
    ctx.forecast.weigh = None
    return None


def _compute_anew(inputs: TokenInputs, needs_grad: list[bool], grad: Tensor) -> tuple[Tensor, ...]:
    counted = (grad != 0).cpu().numpy()
    scorer = inputs.scorer(counted, needs_grad)
    with matmul.without_autocast(grad.device):
        scorer.score(counted.nonzero()[0], lambda tokens: -grad[tokens])
    return scorer.gradients.finish()


def _add_entropy_gradients(totals: list[Any], inputs: TokenInputs, needs_grad: list[bool], grad: Tensor) -> None:
    """The entropy is a constant minus the KL to a uniform teacher. The KL's weights cannot be negative."""
    tensors: Any = inputs[:3]
    leaves = [
        tensor.detach().requires_grad_() if needed else tensor
        for tensor, needed in zip(tensors, needs_grad, strict=True)
    ]
    hidden, head = leaves[0], Head(leaves[1], leaves[2], inputs.scale, inputs.softcap or None)
    uniform = Target(hidden.new_zeros(len(hidden), 1), Head(hidden.new_zeros(len(head.weight), 1)))
    limits: dict[str, Any] = {
        "vocab_size": inputs.vocab_size or None,
        "workspace_bytes": inputs.workspace_bytes or None,
    }
    trained = [index for index, needed in enumerate(needs_grad) if needed]
    for sign in (1, -1):
        if not (weight := (sign * grad).clamp(min=0)).any():
            continue
        with torch.enable_grad(), torch.autocast(hidden.device.type, inputs.autocast, inputs.autocast is not None):
            loss = -sign * fused_kl(hidden, head, [uniform], weight, "reverse", inputs.temperature, **limits).loss
        for index, part in zip(trained, torch.autograd.grad(loss, [leaves[index] for index in trained]), strict=True):
            totals[index] = part if totals[index] is None else totals[index].add_(part)
