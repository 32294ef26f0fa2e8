"""Losses that depend on the logits only through one token's log-probability, chunk by chunk.

Such a loss's gradient is a number per token times (softmax - one-hot). Asking for that number while the chunk's
logits are still there is what saves the fourth product.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from posttrain.losses import token_rows
from posttrain.losses.chunks import ChunkLoop, ChunkSpace, Projection, split_evenly, upload
from posttrain.losses.support import Support, SupportedChunk
from posttrain.losses.workspace import gathered_rows
from posttrain_kernels.logits import Logits, Others

# For the numbers [n] of tokens that were just scored: the loss's derivative by each one's negative log-probability.
Weigh = Callable[[Tensor], Tensor]

_BANNED_BELOW = -(2.0**50)


class _Scored(NamedTuple):
    space: ChunkSpace
    supported: SupportedChunk | None
    logits: Logits
    chosen: Tensor
    others: Others
    rest: Tensor  # 1 - the chosen token's probability


class TokenScorer:
    """Fills `log_probs` and `entropy` [N], which start at 0. In `log_probs` a banned token is still finite."""

    def __init__(
        self,
        student: Projection,
        token_ids: Tensor,
        support: Support | None,
        needs_grad: Sequence[bool],
        workspace_bytes: int | None,
    ) -> None:
        width = student.hidden.shape[1]
        # A slot of the support, with its indices and temporaries, takes the room of three hidden values.
        room = width if support is None else width + 3 * support.ids.shape[1]
        self._loop = loop = ChunkLoop(student, needs_grad, workspace_bytes, buffers=1, width=room)
        self._token_ids, self._support, self._backend = token_ids, support, _choose_backend(loop.triton)
        self._tile = 0 if support is None else gathered_rows(workspace_bytes, width, loop.device)
        self.trains, self.gradients = loop.trains, loop.gradients
        self.height = loop.height if support is None else support.height(loop.height, student.vocab_size)
        self.log_probs = student.hidden.new_zeros(token_ids.shape, dtype=loop.dtype)
        self.entropy = torch.zeros_like(self.log_probs)

    def score(self, tokens: np.ndarray, weigh: Weigh | None = None) -> None:
        """With `weigh`, also add to the gradients."""
        self.score_chunks(split_evenly(tokens, self.height), weigh)

    def score_chunks(self, chunks: list[np.ndarray], weigh: Weigh | None) -> None:
        weigh, support = weigh if self.trains else None, self._support
        if support is not None:  # the tokens that it limits go first
            chunks = [tokens[np.argsort(~support.limited[tokens], kind="stable")] for tokens in chunks]
        spaces = self._loop.visit([upload(tokens, self._loop.device) for tokens in chunks])
        for space, tokens in zip(spaces, chunks, strict=True):
            count = 0 if support is None else int(support.limited[tokens].sum())
            parts = [(space, support if count else None)]
            if 0 < count < len(tokens):
                parts = [(space.part(slice(count)), support), (space.part(slice(count, None)), None)]
            # Both are scored before either is weighed, which may take the log-probabilities of the whole chunk.
            scored = [self._score(part, limit, weigh is not None) for part, limit in parts]
            if weigh is not None:
                for each in scored:
                    self._add_gradient(each, weigh(each.space.tokens))

    def exact_log_probs(self) -> Tensor:
        return self.log_probs.masked_fill(self.log_probs < _BANNED_BELOW, -math.inf)

    def _score(self, space: ChunkSpace, support: Support | None, for_gradient: bool) -> _Scored:
        student, tokens = self._loop.student, space.tokens
        chosen, supported = self._token_ids.index_select(0, tokens).long(), None
        if support is None:
            logits = student.project(space.hidden, space.logits[0])
        else:
            supported = SupportedChunk(student, space, support.ids.index_select(0, tokens), chosen, self._tile)
            logits, chosen = supported.logits, supported.chosen

        others = self._backend.score_others(logits, chosen, for_gradient=for_gradient)
        odds = (others.own - others.peak) - others.total.log()
        log_prob, log_rest = logsigmoid(odds), logsigmoid(-odds)
        rest = log_rest.exp()
        self.log_probs.index_copy_(0, tokens, log_prob)
        self.entropy.index_copy_(0, tokens, rest * (others.entropy - log_rest) - log_prob.exp() * log_prob)
        return _Scored(space, supported, logits, chosen, others, rest)

    def _add_gradient(self, scored: _Scored, weight: Tensor) -> None:
        (tokens, hidden, _, buffer), supported, logits, chosen, others, rest = scored
        assert buffer is not None
        student = self._loop.student
        weight = self.gradients.fit(weight * rest * (student.head.scale / student.temperature))
        write = partial(self._backend.write_gradient, logits, chosen, others, weight)
        grad, scale = (buffer, write(buffer)) if supported is None else supported.spread(write, buffer)
        if weight.is_cpu and not weight.all():  # a GPU would have to be waited for
            kept = _pack_rows(grad, weight.numpy() != 0)
            tokens, hidden, grad, scale = tokens[kept], hidden[kept], grad[: len(kept)], scale[kept]
        if tokens.numel():
            self.gradients.add(tokens, hidden, grad, scale, None if supported is None else supported.head_rows)


def _pack_rows(buffer: Tensor, keep: np.ndarray) -> Tensor:
    """Move the last rows to `keep` into the gaps before them. Returns where each of the first rows came from."""
    count = int(keep.sum())
    origins = np.arange(count)
    gaps = np.flatnonzero(~keep[:count])
    origins[gaps] = count + np.flatnonzero(keep[count:])
    for gap in gaps.tolist():
        buffer[gap] = buffer[int(origins[gap])]
    return torch.from_numpy(origins)


def _choose_backend(triton: bool) -> ModuleType:
    if triton:
        from posttrain_kernels import tokens

        return tokens
    return token_rows
