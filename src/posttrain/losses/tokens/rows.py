"""The row steps of the token losses in torch. `posttrain_kernels.tokens` has the same two functions in Triton.

Both leave the chosen token out of the softmax. Then 1 - p never comes from a subtraction, and a confident token
keeps the digits of its log-probability and of its gradient.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from posttrain.losses.rows import LN2, blocks, centre, dot, exponentiate, negligible
from posttrain_kernels.logits import BANNED, Logits, Others


def score_others(logits: Logits, chosen: Tensor, *, for_gradient: bool) -> Others:
    """The softmax of each row without its column in `chosen` [n]. May overwrite the products."""
    buffer, columns = logits.products, chosen.unsqueeze(1)
    own = buffer.gather(1, columns)
    own = (own if logits.bias is None else own + logits.bias[columns]) * logits.scale
    own_slope: Tensor | float = 1.0
    if logits.softcap is not None:
        own = own.div_(logits.softcap).tanh_()
        own, own_slope = own * logits.softcap, 1 - own.square()
    buffer.scatter_(1, columns, BANNED)

    sums = buffer.new_empty((3, buffer.shape[0], 1))
    for rows, (bits, mass) in blocks(buffer, scratch_buffers=2):
        total, moment, shift = sums[:, rows].unbind()
        slope = centre(logits, rows, bits, shift, with_slope=for_gradient)
        if logits.softcap is not None:  # which made the ban finite
            bits.scatter_(1, columns[rows], BANNED)
        exponentiate(bits, mass, total)
        dot(mass, bits, moment, scratch=bits)
        if for_gradient:
            torch.hardshrink(mass if slope is None else mass.mul_(slope), negligible(mass), out=buffer[rows])

    total, moment, shift = sums.squeeze(2).unbind()
    total.clamp_(min=negligible(total))  # a vocabulary of one has no others
    if for_gradient:
        buffer.scatter_(1, columns, total.unsqueeze(1) * -own_slope)
    return Others(own.squeeze(1) / logits.temperature, shift * -LN2, total, total.log() - moment / total * LN2)


def write_gradient(logits: Logits, chosen: Tensor, others: Others, weight: Tensor, grad: Tensor) -> Tensor:
    """Make `grad`, times the scales [n] returned, `weight * (softmax of the others - one-hot)` times the cap's slope.

    Here `grad` is the products' buffer, which `score_others` filled while it had each row in the cache.
    """
    return weight / others.total


class ChosenTokens:
    """The `log_probs` and `entropy` [n] of a chunk, by these row steps or their kernels. May overwrite the logits."""

    def __init__(self, logits: Logits, chosen: Tensor, *, triton: bool, for_gradient: bool) -> None:
        score, write = score_others, write_gradient
        if triton:
            from posttrain_kernels import tokens

            score, write = tokens.score_others, tokens.write_gradient
        others = score(logits, chosen, for_gradient=for_gradient)
        self.lead = others.own - others.peak  # of the chosen logit over the highest of the others
        odds = self.lead - others.total.log()
        self.log_probs, log_rest = logsigmoid(odds), logsigmoid(-odds)
        self.rest = log_rest.exp()  # 1 - the chosen token's probability, which `write_gradient`'s weight must include
        self.entropy = self.rest * (others.entropy - log_rest) - self.log_probs.exp() * self.log_probs
        self.write_gradient = partial(write, logits, chosen, others)
