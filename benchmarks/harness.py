"""What every benchmark shares: options, timing, peak memory, the table and the JSON file."""

import argparse
import contextlib
import ctypes
import gc
import importlib.metadata
import json
import os
import platform
import re
import statistics
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from benchmarks import measurements
from posttrain.losses import release_workspace

MIB = 1 << 20
_PACKAGES = ["torch", "triton", "transformers", "trl", "liger-kernel", "torchao", "datasets"]


def parser(description, toy=False):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options.add_argument("--quick", action="store_true", help="only the headline cases")
    options.add_argument("--json", type=Path, help="also write the results here")
    options.add_argument("--jsonl", type=Path, help="also append each row of a table to this file")
    if toy:
        options.add_argument("--toy", action="store_true", help="at a size that Triton's interpreter can run")
    return options


@dataclass
class Measurement:
    """`failure` is "absent" for a peer that is not installed, or the error that stopped a contender."""

    times: list = field(default_factory=list)
    peak_mib: float | None = None
    score: object = None
    failure: str | None = None

    @property
    def seconds(self):
        return statistics.median(self.times) if self.times else None


def race(contenders, device, score=None, seconds=6.0, rounds=7):
    """Time contenders in turn, so that drift hits them alike. Each is a function that returns the function to time.

    A first, untimed call warms each one up. `score` sees its result. The second gives the peak memory as well as a
    time. A contender stops after `rounds` calls or `seconds` in all; if one call takes longer, that call counts,
    unless it may have compiled something, as every first call on a GPU does.
    """
    if os.environ.get("TRITON_INTERPRET") == "1":  # a rehearsal, whose times mean nothing
        seconds = 0
    results, runners = {name: Measurement() for name in contenders}, {}
    for name, prepare in contenders.items():
        try:
            run = prepare()
            release_workspace()
            output, elapsed, results[name].peak_mib = measure(run, device)
            results[name].score = score(output) if score and output is not None else None
            del output
            if elapsed > seconds and device.type != "cuda" and not getattr(run, "compiles", False):
                results[name].times.append(elapsed)
            else:
                release_workspace()
                _, elapsed, results[name].peak_mib = measure(run, device)
                results[name].times.append(elapsed)
                runners[name] = run
        except ImportError:
            results[name].failure = "absent"
        except Exception as error:
            traceback.print_exc()
            results[name].failure = f"{type(error).__name__}: {error}".splitlines()[0][:100]
    for _ in range(rounds - 1):
        for name, run in runners.items():
            if sum(results[name].times) < seconds:
                results[name].times.append(timed(run, device)[1])
    return results


def in_cuda_graph(function, *arguments):
    """As decoding runs it: without the host's share, which would hide a kernel of some tens of microseconds."""
    function(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = function(*arguments)

    def replay():
        graph.replay()
        return out

    replay.inputs = function, arguments  # a graph does not keep its tensors alive
    return replay


def timed(run, device):
    _synchronize(device)
    start = time.perf_counter()
    output = run()
    _synchronize(device)
    return output, time.perf_counter() - start


def measure(run, device):
    """The output, the seconds, and the MiB by which memory peaked above where it began (resident memory on CPU)."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return *timed(run, device), (torch.cuda.max_memory_allocated(device) - before) / MIB
    if platform.system() != "Linux":
        return *timed(run, device), None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = process_mib("VmRSS")
    return *timed(run, device), process_mib("VmHWM") - before


def process_mib(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _synchronize(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Report:
    """Prints each table as it is finished and rewrites the JSON file, so that a run cut short leaves its results."""

    def __init__(self, options):
        device = options.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
        versions = {}
        for package in _PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        self._path, self._lines, self._console = options.json, options.jsonl, Console(width=160)
        machine = {"device": name, "threads": torch.get_num_threads(), "versions": versions}
        self._content = machine | {"tables": {}}
        if self._lines:
            self._lines.parent.mkdir(parents=True, exist_ok=True)
            measurements.append(self._lines, machine)
        self._console.print(f"{name}, {torch.get_num_threads()} threads, {versions}")

    def table(self, title, rows):
        columns = measurements.columns(rows)
        table = Table(*columns, title=title, box=None, title_justify="left", min_width=len(title))
        for row in rows:
            table.add_row(*(measurements.cell(row.get(column)) for column in columns))
            self._keep(title, row)
        self._console.print(table, "")

    def row(self, title, row):
        """One more row of a table whose rows take long."""
        cells = [f"{column} {measurements.cell(row[column])}" for column in measurements.columns([row])]
        print(f"{title}: {', '.join(cells)}")
        self._keep(title, row)

    def race(self, title, results, baseline="posttrain", **columns):
        """A table of `race` results, with times as multiples of the baseline's. `columns` maps names to extra cells."""
        base = results[baseline].seconds
        self.table(
            title,
            [
                {
                    "contender": name,
                    "ms": result.seconds and result.seconds * 1e3,
                    f"time / {baseline}": result.seconds and base and result.seconds / base,
                    "peak MiB": result.peak_mib,
                    **{column: result.seconds and cell(result) for column, cell in columns.items()},
                    "failure": result.failure,
                }
                for name, result in results.items()
            ],
        )

    def _keep(self, title, row):
        self._content["tables"].setdefault(title, []).append(row)
        if self._lines:
            measurements.append_row(self._lines, title, row)
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self._content, indent=1))
