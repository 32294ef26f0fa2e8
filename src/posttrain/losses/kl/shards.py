"""Collectives for heads that are split by vocabulary across the ranks of a group."""

import torch
import torch.distributed as dist
from torch import Tensor


def rows_of_shard(weights: list[Tensor], vocab_size: int, group: dist.ProcessGroup) -> int:
    """How many of this rank's rows lie within the first `vocab_size` (0: all). The student's head comes first."""
    own = torch.tensor([len(weight) for weight in weights], device=weights[0].device)
    by_head = gather(own, group).T.tolist()
    scored = []
    for index, sizes in enumerate(by_head):
        name = f"targets[{index - 1}].head" if index else "head"
        before_last = sum(sizes[:-1])
        if vocab_size and not before_last < vocab_size <= sum(sizes):
            raise ValueError(f"vocab_size must end within the last shard of {name}, of {sizes} rows; got {vocab_size}")
        scored.append([*sizes[:-1], vocab_size - before_last] if vocab_size else sizes)
        if scored[-1] != scored[0]:
            raise ValueError(
                f"{name} has shards of {sizes} rows and head has shards of {by_head[0]}; split them at the same "
                "tokens, and if the last shards differ by padding, pass the tokenizer's size as vocab_size"
            )
    return scored[0][group.rank()]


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
