"""The chunk loop of the token losses, and their arguments' way to it through a torch operator.

Such a loss's gradient is a number per token times (softmax - one-hot). Asking for that number while the chunk's
logits are still there is what saves the fourth matmul.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from posttrain.losses.autograd import Operator, active_autocast, define_operator
from posttrain.losses.checks import check_ids, check_student, check_token_ids
from posttrain.losses.chunks import ChunkLoop, ChunkSpace, Projection, autocast_dtype, split_evenly, upload
from posttrain.losses.head import Head
from posttrain.losses.tokens.rows import ChosenTokens
from posttrain.losses.tokens.support import Support, SupportedChunk, read_support
from posttrain.losses.workspace import gathered_rows

# For the numbers [n] of tokens that were just scored: the loss's derivative by each one's negative log-probability.
Weigh = Callable[[Tensor], Tensor]

_BANNED_BELOW = -(2.0**50)
_SCHEMA = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor token_ids, Tensor? support, float scale, float softcap, "
    "float temperature, ScalarType? autocast, SymInt vocab_size, SymInt workspace_bytes"
)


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
        self._token_ids, self._support = token_ids, support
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
            scored = [(part, *self._score(part, limit, weigh is not None)) for part, limit in parts]
            if weigh is not None:
                for part, supported, chosen in scored:
                    self._add_gradient(part, supported, chosen, weigh(part.tokens))

    def exact_log_probs(self) -> Tensor:
        return self.log_probs.masked_fill(self.log_probs < _BANNED_BELOW, -math.inf)

    def _score(
        self, space: ChunkSpace, support: Support | None, trains: bool
    ) -> tuple[SupportedChunk | None, ChosenTokens]:
        student, tokens = self._loop.student, space.tokens
        chosen, supported = self._token_ids.index_select(0, tokens).long(), None
        if support is None:
            logits = student.project(space.hidden, space.logits[0])
        else:
            supported = SupportedChunk(student, space, support.ids.index_select(0, tokens), chosen, self._tile)
            logits, chosen = supported.logits, supported.chosen

        scores = ChosenTokens(logits, chosen, triton=self._loop.triton, for_gradient=trains)
        self.log_probs.index_copy_(0, tokens, scores.log_probs)
        self.entropy.index_copy_(0, tokens, scores.entropy)
        return supported, scores

    def _add_gradient(
        self, space: ChunkSpace, supported: SupportedChunk | None, scores: ChosenTokens, weight: Tensor
    ) -> None:
        tokens, hidden, _, buffer = space
        assert buffer is not None
        weight = self.gradients.fit(weight * scores.rest * self._loop.student.gain)
        write = partial(scores.write_gradient, weight)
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


class TokenInputs(NamedTuple):
    """Flat, as an operator needs them. A number that is 0 stands for None."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    token_ids: Tensor
    support: Tensor | None
    scale: float
    softcap: float
    temperature: float
    autocast: torch.dtype | None
    vocab_size: int
    workspace_bytes: int

    def scorer(self, counted: np.ndarray, needs_grad: Sequence[bool]) -> TokenScorer:
        """Checks the ids of the `counted` [N] tokens, for which it waits for the device."""
        vocab_size = self.vocab_size or self.weight.shape[0]
        check_token_ids(self.token_ids, counted, vocab_size)
        support = None if self.support is None else read_support(self.support, self.token_ids, counted, vocab_size)
        weight = self.weight.to(autocast_dtype(self.weight, self.autocast))
        head = Head(weight, self.bias, self.scale, self.softcap or None)
        student = Projection(self.hidden, head, vocab_size, self.temperature, self.autocast)
        return TokenScorer(student, self.token_ids, support, needs_grad, self.workspace_bytes or None)


def check_token_inputs(
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    temperature: float,
    support: Tensor | None,
    vocab_size: int | None,
    workspace_bytes: int | None,
) -> TokenInputs:
    check_student(hidden, head, temperature, vocab_size, workspace_bytes)
    check_ids("token_ids", token_ids, (hidden.shape[0],), hidden.device)
    if support is not None:
        check_ids("support", support, (hidden.shape[0], "K"), hidden.device)
    numbers = float(head.scale), float(head.softcap or 0.0), float(temperature)
    limits = vocab_size or 0, int(workspace_bytes or 0)
    autocast = active_autocast(hidden.device)
    return TokenInputs(hidden, head.weight, head.bias, token_ids, support, *numbers, autocast, *limits)


def token_operator(
    name: str,
    arguments: list[str],
    outputs: int,
    body: Operator,
    shapes: Operator,
    autograd: tuple[Callable[..., Any], ...] | None = None,
) -> Operator:
    """`define_operator` for `body(TokenInputs, *rest, needs_grad)`. `arguments` is the schema of `rest`."""
    schema = f"({', '.join([_SCHEMA, *arguments])}, bool[] needs_grad) -> ({', '.join(['Tensor'] * outputs)})"
    count = len(TokenInputs._fields)
    return define_operator(
        name, schema, lambda *flat: body(TokenInputs(*flat[:count]), *flat[count:]), shapes, autograd
    )
