"""Runs a function on several gloo ranks, each in its own process."""

import datetime
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist

# Every rank is forked from one process that has done the slow imports.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["posttrain.teachers", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama"]
)


def on_ranks(count, function, *arguments):
    """Each rank's result of `function(rank, *arguments)`. The function must be importable."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(count, _CONTEXT) as pool:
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
