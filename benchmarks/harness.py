"""What every benchmark shares: options, timing, peak memory, the table and the JSON file."""

import argparse
import contextlib
import ctypes
import gc
import importlib.metadata
import json
import platform
import re
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from posttrain.losses import release_workspace

MIB = 1 << 20
_PACKAGES = ["torch", "triton", "transformers", "trl", "liger-kernel", "torchao", "datasets"]


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options.add_argument("--quick", action="store_true", help="only the headline cases")
    options.add_argument("--json", type=Path, help="also write the results here")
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
    time. A contender stops after `rounds` calls or `seconds` in all; if one call takes longer, that call counts.
    """
    results, runners = {name: Measurement() for name in contenders}, {}
    for name, prepare in contenders.items():
        try:
            run = prepare()
            release_workspace()
            output, elapsed, results[name].peak_mib = measure(run, device)
            results[name].score = score(output) if score and output is not None else None
            del output
            if elapsed > seconds and not getattr(run, "compiles", False):
                results[name].times.append(elapsed)
            else:
                release_workspace()
                _, elapsed, results[name].peak_mib = measure(run, device)
                results[name].times.append(elapsed)
                runners[name] = run
        except ImportError:
            results[name].failure = "absent"
        except Exception as error:
            results[name].failure = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:80]}"
    for _ in range(rounds - 1):
        for name, run in runners.items():
            if sum(results[name].times) < seconds:
                results[name].times.append(timed(run, device)[1])
    return results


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
        self._path, self._console = options.json, Console(width=160)
        self._content = {"device": name, "threads": torch.get_num_threads(), "versions": versions, "tables": {}}
        self._console.print(f"{name}, {torch.get_num_threads()} threads, {versions}")

    def table(self, title, rows):
        columns = list(dict.fromkeys(key for row in rows for key, value in row.items() if value is not None))
        table = Table(*columns, title=title, box=None, title_justify="left", min_width=len(title))
        for row in rows:
            table.add_row(*(_cell(row.get(column)) for column in columns))
        self._console.print(table, "")
        self._content["tables"][title] = rows
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self._content, indent=1))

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


def _cell(value):
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}"
    return "" if value is None else str(value)
