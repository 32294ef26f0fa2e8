"""What a teacher pool has done."""

from dataclasses import dataclass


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
