"""The arguments that every token loss takes: their checks, and their way through a torch operator."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from posttrain.losses.checks import check_ids, check_student
from posttrain.losses.chunks import Projection, autocast_dtype
from posttrain.losses.head import Head
from posttrain.losses.operators import Operator, active_autocast, define_operator
from posttrain.losses.support import read_support
from posttrain.losses.token_chunks import TokenScorer

_SCHEMA = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor token_ids, Tensor? support, float scale, float softcap, "
    "float temperature, ScalarType? autocast, SymInt vocab_size, SymInt workspace_bytes"
)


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
        vocab_size, ids = self.vocab_size or self.weight.shape[0], self.token_ids.cpu().numpy()
        if (bad := (counted & ((ids < 0) | (ids >= vocab_size))).nonzero()[0]).size:
            raise ValueError(
                f"token_ids must be from 0 to {vocab_size - 1}, got {ids[bad[0]]} at token {bad[0]}; "
                "to leave a token out, drop its row or give it weight zero"
            )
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
