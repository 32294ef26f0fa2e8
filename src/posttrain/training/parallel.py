"""Applies a function to a long stream of rows on this rank's share of the cores."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

A = TypeVar("A")
B = TypeVar("B")

_ALONE = 4096  # so few are done before processes would have paid off
_CHUNK = 256
_MOST_WORKERS = 32  # more would wait for the one process that reads


def parallel_map(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """In order, reading only a little ahead. A ValueError arrives as it was raised; side effects may be lost."""
    items = iter(items)
    yield from map(function, islice(items, _ALONE))
    if (workers := _workers()) < 2:
        yield from map(function, items)
    elif first := list(islice(items, _CHUNK)):

        def chunks(chunk: list[A]) -> Iterator[list[A]]:
            while chunk:
                yield chunk
                chunk = list(islice(items, _CHUNK))

        # Unlike a pool's, a DataLoader's workers end when their parent is killed. Forking spares users a main guard.
        for results in DataLoader(
            _Applied(function),
            batch_size=None,
            sampler=chunks(first),
            num_workers=workers,
            collate_fn=lambda results: results,
            multiprocessing_context="fork",
            generator=torch.Generator(),
        ):
            if isinstance(results, ValueError):
                raise results
            yield from results


class _Applied(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, chunk: list[Any]) -> list[Any] | ValueError:
        try:
            return list(map(self._function, chunk))
        except ValueError as error:  # the loader would put a traceback into its message
            return ValueError(str(error))


def _workers() -> int:
    if multiprocessing.current_process().daemon or not hasattr(os, "sched_getaffinity"):
        return 1
    return min(_MOST_WORKERS, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
