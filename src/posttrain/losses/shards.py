"""Collectives for heads that are split by vocabulary across the ranks of a group."""

import torch
import torch.distributed as dist
from torch import Tensor


def rows_of_shard(weight: Tensor, vocab_size: int, group: dist.ProcessGroup) -> int:
    """How many of this rank's rows lie within the first `vocab_size` of the whole head (0: all of it)."""
    sizes = gather(torch.tensor(len(weight), device=weight.device), group).tolist()
    if vocab_size and not sum(sizes[:-1]) < vocab_size <= sum(sizes):
        raise ValueError(f"vocab_size must end within the last shard, of shards of {sizes} rows; got {vocab_size}")
    return min(len(weight), vocab_size - sum(sizes[: group.rank()])) if vocab_size else len(weight)


def least_over_shards(value: int, device: torch.device, group: dist.ProcessGroup | None) -> int:
    return value if group is None else int(gather(torch.tensor(value, device=device), group).min())


def sum_over_shards(tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """In place."""
    if group is not None and tensor.numel():
        dist.all_reduce(tensor, group=group)
    return tensor


def gather(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """[ranks, ...]"""
    gathered = tensor.new_empty((group.size(), tensor.numel()))
    dist.all_gather(list(gathered), tensor.flatten().contiguous(), group=group)
    return gathered.view(-1, *tensor.shape)
