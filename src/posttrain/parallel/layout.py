"""How many ranks take part in each kind of parallelism."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """The kinds overlap: every rank holds a shard of the weights, and computes on tokens of its own.

    The ranks of a context group, of an expert group and of a replica are each consecutive.
    """

    ranks: int = 1
    context_parallel: int = 1
    expert_parallel: int = 1
    replicas: int = 1

    def __post_init__(self) -> None:
        for name in ("context_parallel", "replicas", "expert_parallel"):
            if self.ranks % (count := getattr(self, name)):
                raise ValueError(f"--{name.replace('_', '-')} {count} does not divide the run's {self.ranks} rank(s)")
        if self.shards % self.expert_parallel:
            raise ValueError(
                f"--expert-parallel {self.expert_parallel} does not divide the {self.shards} rank(s) of a replica"
            )

    @property
    def shards(self) -> int:
        """The ranks that hold one copy of the weights between them."""
        return self.ranks // self.replicas

    @property
    def data_parallel(self) -> int:
        """How many micro-batches run at the same time."""
        return self.ranks // self.context_parallel
