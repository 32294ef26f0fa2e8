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

from posttrain import matmul
from posttrain.losses.autograd import Operator, active_autocast, define_operator
from posttrain.losses.checks import check_ids, check_student, check_token_ids
from posttrain.losses.chunks import ChunkLoop, ChunkSpace, Projection, autocast_dtype, split_evenly, upload
from posttrain.losses.head import Head, HeadRows
from posttrain.losses.tokens.rows import ChosenTokens
from posttrain.losses.workspace import gathered_rows, padded
from posttrain_kernels.logits import BANNED, Logits

# With a support, shorter chunks share fewer rows of the head, but keep the matmuls less busy.
_CPU_ROWS, _CUDA_ROWS = 128, 1024
# Past this share of the vocabulary, gathering the rows costs more than it saves.
_MOST_GATHERED = 0.5
_CHECKED_AT_ONCE = 1024

# For the numbers [n] of tokens that were just scored: the loss's derivative by each one's negative log-probability.
Weigh = Callable[[Tensor], Tensor]

_BANNED_BELOW = -(2.0**50)
_SCHEMA = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor token_ids, Tensor? support, float scale, float softcap, "
    "float temperature, ScalarType? autocast, SymInt vocab_size, SymInt workspace_bytes"
)


class Support(NamedTuple):
    """The ids that the sampler drew each token from."""

    ids: Tensor  # [N, K]
    limited: np.ndarray  # [N] booleans; a row of -1 alone stands for the whole vocabulary
    mean_size: float  # over the tokens that count

    def height(self, most: int, vocab_size: int) -> int:
        """Of a chunk. Tall where even a short one would need most of the head."""
        rows = _CPU_ROWS if self.ids.is_cpu else _CUDA_ROWS
        return min(rows, most) if rows * self.mean_size <= vocab_size else most


def read_support(support: Tensor, token_ids: Tensor, counted: np.ndarray, vocab_size: int) -> Support | None:
    """Checks the rows of the `counted` [N] tokens. None if they limit nothing."""
    pieces = zip(support.split(_CHECKED_AT_ONCE), token_ids.split(_CHECKED_AT_ONCE), strict=True)
    columns = [
        torch.stack([((rows < -1) | (rows >= vocab_size)).any(1), (rows == ids[:, None]).any(1), (rows >= 0).sum(1)])
        for rows, ids in pieces
    ]
    outside, holds_token, sizes = torch.cat(columns, dim=1).cpu().numpy()
    limited = counted & (sizes > 0)
    if (bad := np.flatnonzero(counted & (outside > 0))).size:
        raise ValueError(f"support must hold ids from 0 to {vocab_size - 1}, or -1 as padding; row {bad[0]} does not")
    if (bad := np.flatnonzero(limited & (holds_token == 0))).size:
        raise ValueError(
            f"support lacks the id {int(token_ids[bad[0]])} of token {bad[0]}, so the sampler cannot have drawn it; "
            "are the two shifted alike?"
        )
    return Support(support, limited, np.where(limited, sizes, vocab_size)[counted].mean()) if limited.any() else None


class SupportedChunk:
    """`logits` [n, k] over each token's distinct ids, and `chosen`, its own place among them. Waits for the device.

    It multiplies its hidden states by just the head's rows that any of its tokens allows. That is still a dense
    matmul, which is fast and gives the same bits every time, and the row steps then see a few columns.
    """

    def __init__(self, student: Projection, space: ChunkSpace, support: Tensor, token_ids: Tensor, tile: int) -> None:
        ids = _distinct(support)
        self._padding = ids < 0
        self.chosen = (ids == token_ids.unsqueeze(1)).byte().argmax(1)
        ids = torch.where(self._padding, token_ids.unsqueeze(1), ids)

        present = ids.new_zeros(student.vocab_size, dtype=torch.bool).index_fill_(0, ids.flatten(), True)
        used, buffer = present.nonzero().squeeze(1), space.logits[0]
        self.head_rows: HeadRows | None = None
        if len(used) > _MOST_GATHERED * student.vocab_size:
            self._columns, self._width = ids, student.vocab_size
            student.project(space.hidden, buffer)
        else:
            self._columns, self._width = present.cumsum(0).sub_(1)[ids], len(used)
            self.head_rows = HeadRows(used, tile)
            for columns, _, weight in self.head_rows.tiles(student.head.weight):
                matmul.project(space.hidden, weight, buffer[:, columns])

        # Finished here, because the row steps' softcap would lift the ban on the padding.
        values, bias, cap = buffer.gather(1, self._columns), student.finite_bias(buffer.dtype), student.head.softcap
        values = student.head.finish(values if bias is None else values.add_(bias[ids]))
        self._slope = None if cap is None else 1 - (values / cap).square()
        self.logits = Logits(values.masked_fill_(self._padding, BANNED), temperature=student.temperature)

    def spread(self, write: Callable[[Tensor], Tensor], grad: Tensor) -> tuple[Tensor, Tensor]:
        """Have `write` put the gradient in place of `logits`, and move it to the columns of `grad` that were used."""
        values = self.logits.products
        grad_scale = write(values)
        values = (values if self._slope is None else values.mul_(self._slope)).masked_fill_(self._padding, 0)
        return grad[:, : self._width].zero_().scatter_add_(1, self._columns, values.to(grad.dtype)), grad_scale


def _distinct(support: Tensor) -> Tensor:
    """int64 with -1 for repeats, in aligned rows no longer than the longest needs."""
    width = int((support.amax(0) >= 0).nonzero().max()) + 1
    ids = support[:, :width].sort(dim=1).values.long()
    ids[:, 1:].masked_fill_(ids[:, 1:] == ids[:, :-1], -1)
    return torch.nn.functional.pad(ids, (0, padded(width) - width), value=-1)


class TokenScorer:
    """Fills `log_probs`, `entropy` and `lead` [N], which start at 0. In `log_probs` a banned token is still finite."""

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
        self.entropy, self.lead = torch.zeros_like(self.log_probs), torch.zeros_like(self.log_probs)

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
        self.lead.index_copy_(0, tokens, scores.lead)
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
