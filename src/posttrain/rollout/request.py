"""What a caller asks an engine for, and what comes back."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    id: str
    prompt_ids: Sequence[int]
    max_new_tokens: int = 64
    temperature: float = 1.0  # 0 is greedy
    seed: int | None = None  # None: a stable hash of the id, so that repeats of a prompt differ
    stop_ids: Sequence[int] = ()  # only these end a rollout early; the one that does is kept
    top_p: float = 1.0
    top_k: int | None = None
    stop_strings: Sequence[str] = ()

    @property
    def effective_seed(self) -> int:
        """From 0 to 2^63 - 1."""
        if self.seed is not None:
            return self.seed % (1 << 63)
        return int.from_bytes(hashlib.sha256(self.id.encode(errors="surrogatepass")).digest()[:8]) >> 1
