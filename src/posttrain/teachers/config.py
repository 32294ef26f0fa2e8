"""A teacher pool's budgets, and the counters of what it has used."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class TeacherConfig:
    memory_gb: float | None = None
    """GiB of the device for teachers' weights. None: half of what is free."""
    resident_heads: int | None = None
    """The most heads on the device at once. None: as many as the memory budget holds."""
    cache_gb: float | None = None
    """GiB of host memory for hidden states; the rest go to disk. None: a quarter of what is free."""
    cache_dir: Path | str | None = None
    """Where they go. None: the system's temporary folder."""
    batch_tokens: int = 4096
    """Tokens in one forward pass of a teacher. A longer sample has a pass of its own."""
    wave_tokens: int = 262_144
    """Tokens that go through an offloaded layer while it is loaded. Their activations wait on the device."""
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """For fsspec, such as an endpoint and keys."""
    offload: bool = False
    """Keep no weights on the device between uses, so that an idle pool takes none of it."""

    def __post_init__(self) -> None:
        least = {"memory_gb": 0, "cache_gb": 0, "resident_heads": 1, "batch_tokens": 1, "wave_tokens": 1}
        for name, limit in least.items():
            if (value := getattr(self, name)) is not None and not limit <= value < math.inf:
                raise ValueError(f"{name} must be finite and at least {limit}, got {value}")


@dataclass
class Counters:
    """Since the pool became ready, on this rank."""

    part_loads: int = 0  # layers, embeddings and adapters read for forward passes
    head_loads: int = 0
    bytes_read: int = 0  # from the teachers' storage
    most_heads_held: int = 0  # on the device at once
    tokens_scored: int = 0  # once for each teacher
    cache_memory_bytes: int = 0  # now
    cache_disk_bytes: int = 0  # now
    peak_cache_bytes: int = 0
    waited_seconds: float = 0.0  # for something that had not arrived yet
