"""Runs functions in other processes, alone or as gloo ranks."""

import datetime
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist

# Each is forked from one process that has done the slow imports.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "posttrain.recipes.distillation",
        "torch.distributed.fsdp",
        "torch._dynamo",
        "pandas",  # pyarrow imports it at its first array
        "peft",
        "pytest",
        *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "granitemoe", "qwen3_moe")),
    ]
)


def on_ranks(count, function, *arguments):
    """Each rank's result of `function(rank, *arguments)`. The function must be importable."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(count, PROCESSES) as pool:
        jobs = [
            pool.submit(_run, rank, count, f"file://{folder}/meeting", function, arguments) for rank in range(count)
        ]
        return [job.result() for job in jobs]


def _run(rank, count, meeting, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", meeting, datetime.timedelta(seconds=120), count, rank)
    try:
        return function(rank, *arguments)
    finally:
        dist.destroy_process_group()
