"""What a caller asks an engine for, and what comes back."""

import hashlib
import math
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    """One completion. Token ids may be given as lists, arrays or tensors, and are copied."""

    id: str
    prompt_ids: Sequence[int]
    max_new_tokens: int = 64
    temperature: float = 1.0  # 0 is greedy
    seed: int | None = None  # None: a stable hash of the id, so that repeats of a prompt differ
    stop_ids: Sequence[int] = ()  # only these end a rollout early; the one that does is kept
    top_p: float = 1.0
    top_k: int | None = None
    stop_strings: Sequence[str] = ()  # sought in the completion's text; the token that completes one is kept

    def __post_init__(self) -> None:
        if not isinstance(self.id, str):
            raise ValueError(f"a request's id must be a string, got {self.id!r}")
        try:
            plain = self._plain_values()
        except ValueError as error:
            raise ValueError(f"request {self.id!r}: {error}") from None
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    @property
    def effective_seed(self) -> int:
        """From 0 to 2^63 - 1."""
        if self.seed is not None:
            return self.seed % (1 << 63)
        return int.from_bytes(hashlib.sha256(self.id.encode(errors="surrogatepass")).digest()[:8]) >> 1

    @property
    def truncates(self) -> bool:
        """Whether top-k or top-p may keep tokens from being drawn."""
        return self.temperature > 0 and (self.top_k is not None or self.top_p < 1)

    def differences(self, other: "Request") -> list[str]:
        """The names of the fields that differ."""
        return [item.name for item in fields(self) if getattr(self, item.name) != getattr(other, item.name)]

    def _plain_values(self) -> dict[str, Any]:
        """The fields as built-in types in one order, so that a request equals its copy from the log."""
        prompt_ids = _token_ids("prompt_ids", self.prompt_ids)
        if not prompt_ids:
            raise ValueError("prompt_ids is empty")
        if not isinstance(self.temperature, Real) or not 0 <= float(self.temperature) < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, got {self.temperature!r}")
        if not isinstance(self.top_p, Real) or not 0 < float(self.top_p) <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p!r}")
        is_list = isinstance(self.stop_strings, list | tuple | set | frozenset)
        if not is_list or not all(isinstance(text, str) and text for text in self.stop_strings):
            raise ValueError(f"stop_strings must be a list of non-empty strings, got {self.stop_strings!r}")
        return {
            "prompt_ids": prompt_ids,
            "max_new_tokens": _integer("max_new_tokens", self.max_new_tokens, 0),
            "temperature": float(self.temperature),
            "seed": None if self.seed is None else _integer("seed", self.seed, -math.inf),
            "stop_ids": tuple(sorted(set(_token_ids("stop_ids", self.stop_ids)))),
            "top_p": float(self.top_p),
            "top_k": None if self.top_k is None else _integer("top_k", self.top_k, 1),
            "stop_strings": tuple(sorted(set(self.stop_strings))),
        }


@dataclass(frozen=True)
class Rollout:
    """A request's completion, without its prompt. The lists and `fields` have one entry for each token."""

    request: Request = field(repr=False)
    token_ids: list[int]
    logprobs: list[float]  # under the distribution that was sampled, rounded to float32
    policy_versions: list[int]
    finish_reason: FinishReason | None  # None where a request was paused, or is read unfinished from the log
    fields: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)
    # One entry for each prompt token but the first, so that `fields` continues them.
    prompt_fields: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)

    @property
    def request_id(self) -> str:
        return self.request.id


class TokenEvent(NamedTuple):
    """One logged token."""

    request_id: str
    token_id: int
    logprob: float
    policy_version: int
    position: int  # in the completion, from 0
    finish_reason: FinishReason | None  # set on a request's last token


def _integer(name: str, value: object, least: float) -> int:
    if not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def _token_ids(name: str, values: Iterable[int]) -> list[int]:
    try:
        ids = array("i", values.tolist() if hasattr(values, "tolist") else list(values)).tolist()
    except (TypeError, OverflowError) as error:
        raise ValueError(f"{name} must be a flat sequence of 32-bit token ids: {error}") from None
    if min(ids, default=0) < 0:
        raise ValueError(f"{name} holds the negative id {min(ids)}")
    return ids
