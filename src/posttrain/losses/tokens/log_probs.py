"""`fused_log_probs` and `fused_cross_entropy`, and their operators."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from posttrain.losses.autograd import fake_outputs, gradient_dtypes, needed_gradients, scale_saved_gradients
from posttrain.losses.checks import check_tensor, check_values
from posttrain.losses.chunks import result_dtype
from posttrain.losses.head import Head
from posttrain.losses.tokens.scorer import TokenInputs, check_token_inputs, token_operator

_ONLY_HIDDEN = [True, False, False]


class CrossEntropyOutput(NamedTuple):
    """In fp32 (float64 for float64 input). A token of weight zero has 0 in `log_probs` and `entropy`."""

    loss: Tensor  # scalar, differentiable: minus the sum of token_weight * log_probs
    log_probs: Tensor  # [N], detached
    entropy: Tensor  # [N], detached


def fused_log_probs(
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    temperature: float = 1.0,
    *,
    support: Tensor | None = None,
    vocab_size: int | None = None,
    workspace_bytes: int | None = None,
) -> Tensor:
    """[N], differentiable: the log-probability of each token, in fp32 (float64 for float64 input).

    It takes one head-sized matmul, and three more in the backward pass. `fused_cross_entropy` and `fused_grpo`
    know their gradient in advance and take three in all.

    Args:
        hidden: [N, H], the last hidden states, after the final norm.
        head: the model's output layer.
        token_ids: [N], int32 or int64. Row n of `hidden` predicts token n.
        temperature: divides the logits.
        support: [N, K], int32 or int64, padded with -1: the ids that each distribution is renormalised over.
            A row of -1 alone stands for the whole vocabulary.
        vocab_size: score only the first rows of a head that is padded.
        workspace_bytes: the most to allocate beside the gradients, as for `fused_kl`.
    """
    inputs = check_token_inputs(hidden, head, token_ids, temperature, support, vocab_size, workspace_bytes)
    return _log_probs_op(*inputs, needed_gradients(hidden, head))[0]


def fused_cross_entropy(
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    token_weight: Tensor | None = None,
    *,
    temperature: float = 1.0,
    support: Tensor | None = None,
    vocab_size: int | None = None,
    workspace_bytes: int | None = None,
) -> CrossEntropyOutput:
    """The weighted negative log-likelihood. Other arguments are those of `fused_log_probs`.

    Args:
        token_weight: [N], not negative. None means 1/N each. Tokens of weight zero are never read, nor are their ids.
    """
    inputs = check_token_inputs(hidden, head, token_ids, temperature, support, vocab_size, workspace_bytes)
    tokens, dtype = hidden.shape[0], result_dtype(hidden, head.weight)
    if token_weight is None:
        token_weight = hidden.new_ones(tokens, dtype=dtype) / tokens
    check_tensor("token_weight", token_weight, (tokens,), hidden.device, floating=False)
    outputs = _cross_entropy_op(*inputs, token_weight.detach().to(dtype), True, needed_gradients(hidden, head))
    return CrossEntropyOutput(*outputs[:3])


def _cross_entropy(
    inputs: TokenInputs, token_weight: Tensor, check_weight: bool, needs_grad: list[bool]
) -> tuple[Tensor, ...]:
    weights = token_weight.cpu().numpy()
    if check_weight:
        check_values("token_weight", weights, "token", negative=False)
    scorer = inputs.scorer(weights != 0, needs_grad)
    scorer.score(weights.nonzero()[0], lambda tokens: token_weight.index_select(0, tokens))
    log_probs = scorer.exact_log_probs()
    return (token_weight * -log_probs).sum(), log_probs, scorer.entropy, *scorer.gradients.finish()


def _log_probs(inputs: TokenInputs, needs_grad: list[bool]) -> tuple[Tensor, Tensor]:
    """Under a frozen head it also returns each token's gradient for its own hidden state, which saves a matmul."""
    count = len(inputs.hidden)
    scorer = inputs.scorer(np.ones(count, bool), needs_grad if needs_grad == _ONLY_HIDDEN else [False] * 3)
    scorer.score(np.arange(count), lambda tokens: scorer.log_probs.new_full((), -1))
    rows, *_, factor = scorer.gradients.finish()
    return scorer.exact_log_probs(), rows.mul_(factor)


def _log_probs_shapes(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _, log_probs, _, rows, *_ = fake_outputs(hidden, weight, [rest[-1] == _ONLY_HIDDEN, False, False])
    return log_probs, rows


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.dtypes, ctx.settings, ctx.needs_grad = gradient_dtypes(inputs), inputs[5:-1], inputs[-1]
    ctx.save_for_backward(*(output[1:] if ctx.needs_grad == _ONLY_HIDDEN else inputs[:5]))
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    constants = [None] * (len(TokenInputs._fields) - 2)
    if grad is None:
        return None, None, None, *constants
    if ctx.needs_grad == _ONLY_HIDDEN:
        column, factor = grad.unsqueeze(1), grad.new_ones(())
        gradients = [torch.where(column != 0, ctx.saved_tensors[0] * column, 0.0)] * 3
    else:
        *gradients, factor = _cross_entropy_op(*ctx.saved_tensors, *ctx.settings, -grad, False, ctx.needs_grad)[3:]
    return *scale_saved_gradients(gradients, ctx.dtypes, factor), *constants


_cross_entropy_op = token_operator(
    "fused_cross_entropy", ["Tensor token_weight", "bool check_weight"], 7, _cross_entropy, fake_outputs
)
_log_probs_op = token_operator("fused_log_probs", [], 2, _log_probs, _log_probs_shapes, (_save, _backward))
