"""What the client needs from an engine. All calls come from one thread at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from posttrain.rollout.request import Request


@dataclass(frozen=True)
class Tokens:
    """What one step produced, in columns. A request's tokens come in order, and may be several."""

    request_ids: Sequence[str]
    token_ids: Sequence[int]
    logprobs: Sequence[float]  # after temperature, top-k and top-p; when greedy, the model's own
    policy_version: int
    fields: Mapping[str, np.ndarray] = field(default_factory=dict)  # each [tokens, ...]
    # By request id, with a request's first token: what `fields` would hold for the prompt's tokens but the first.
    # A field that is known only at the end comes with the last token instead, and has the completion's rows too.
    prompt_fields: Mapping[str, Mapping[str, np.ndarray]] = field(default_factory=dict)


class Engine(Protocol):
    """Turns requests into tokens. It drops a request by itself after a stop id or the last token of its budget.

    The client sees the same from the tokens, and it alone handles stop strings, by `cancel`.
    An engine may also have `identity() -> ModelIdentity | None`, by which a log refuses another model.
    """

    def check(self, request: Request) -> None:
        """Raise ValueError if the request cannot be served, or could not be resumed exactly."""

    def submit(self, request: Request, generated: Sequence[int]) -> None:
        """Queue a request, to resume after the completion tokens that it already has."""

    def step(self) -> Tokens:
        """Do one short piece of work, or wait briefly for one. The result may be empty."""

    def cancel(self, request_id: str) -> None:
        """Forget a request, if it is known. No later step returns a token of it."""

    def suspend(self, folder: Path) -> None:
        """Forget all requests, after saving in `folder` whatever spares them a prefill. May save nothing."""

    def restore(self, folder: Path) -> None:
        """Let later `submit` calls use what `suspend` saved there. Whatever is missing or unfit is recomputed."""

    def close(self) -> None:
        """Forget all requests and free what they held."""
