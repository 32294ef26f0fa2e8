"""A run's metrics: metrics.jsonl, the progress line, the trackers and the plot."""

import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from posttrain.disk import sync_path, write_atomically
from posttrain.training.config import TrainingConfig

Log = Callable[[Mapping[str, float]], None]

NAME = "metrics.jsonl"
# Each panel's title, and how the names of its metrics begin.
_PANELS: dict[str, str | tuple[str, ...]] = {
    "Reward": ("reward", "eval_reward", "penalty"),
    "Loss (nats per token)": ("loss", "eval_loss"),
    "Held-out KL by teacher": "eval_kl/",
    "KL to the reference": "kl",
    "Samples left out": ("failed_rewards", "off_policy"),
    "Shares of tokens clipped and of samples without advantage": ("clipped_share", "no_advantage_share"),
    "Student's entropy": "entropy",
    "Completion length": "length_",
    "Share truncated": "truncated_share",
    "Sampler against trainer, |log-probability gap|": "logprob_gap",
    "Gradient norm": "grad_norm",
    "Learning rate": "lr",
    "Seconds": "seconds",
}


class MetricsLog:
    """One row for each step. It is for the main rank alone."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / NAME

    def keep_until(self, step: int) -> None:
        """Drop the rows of the later steps, which will be done again."""
        # A last line that a kill cut short is no damage.
        if any(line.endswith("\n") and _parse(line) is None for line in _lines(self._folder)):
            copy = shutil.copy(self._path, f"{self._path}.damaged")
            say(f"warning: dropped the damaged lines of {self._path}; {copy} has the file as it was")
        self._write(row for row in read_metrics(self._folder) if row["step"] <= step)

    def start_reports(self, stack: ExitStack, config: TrainingConfig, run_id: str, step: int) -> None:
        """Until the stack closes, rows go to the tracker and the console too."""
        self._track = stack.enter_context(_tracker(config.report_to, self._folder, run_id, step + 1))
        self._show = stack.enter_context(_progress(step, config.steps))

    def append(self, row: Mapping[str, float]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        sync_path(self._path)
        self._track(row)
        self._show(row)

    def amend(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add to what an earlier start recorded for a step."""
        self._write({**row, **metrics} if row["step"] == step else row for row in read_metrics(self._folder))
        self._track({"step": step, **metrics})

    def _write(self, rows: Iterable[Mapping[str, float]]) -> None:
        write_atomically(self._path, "".join(json.dumps(row) + "\n" for row in rows))


def read_metrics(folder: str | Path) -> list[dict[str, Any]]:
    """The sound rows of the run in a folder."""
    return [row for row in map(_parse, _lines(Path(folder))) if row is not None]


def _lines(folder: Path) -> list[str]:
    text = (folder / NAME).read_text(encoding="utf-8-sig", errors="replace") if (folder / NAME).is_file() else ""
    return [line for line in text.splitlines(keepends=True) if line.strip()]


def _parse(line: str) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def say(message: str) -> None:
    Console(stderr=True).print(message, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def _progress(done: int, steps: int) -> Iterator[Log]:
    """Gives a function to call with each step's metrics."""
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=steps, completed=done)

        def update(metrics: Mapping[str, float]) -> None:
            status = f"loss {metrics['loss']:.4f}, {metrics['tokens'] / max(metrics['seconds'], 1e-9):.0f} tokens/s"
            status = f"reward {metrics['reward']:.3f}, {status}" if "reward" in metrics else status
            bar.update(task, completed=metrics["step"], description=status)
            if not console.is_terminal:
                say(f"step {metrics['step']}/{steps}: {status}")

        yield update


def check_tracker(name: str | None) -> None:
    if name is not None and find_spec(name) is None:
        raise ValueError(f"report_to is {name}, which is not installed; install posttrain with its {name} extra")


@contextmanager
def _tracker(name: str | None, folder: Path, run_id: str, first_step: int) -> Iterator[Log]:
    """A run that resumes stays one run in the tracker."""
    if name == "tensorboard":
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(str(folder / "tensorboard"), purge_step=first_step) as writer:

            def log(metrics: Mapping[str, float]) -> None:
                for key, value in metrics.items():
                    writer.add_scalar(key, value, metrics["step"])
                writer.flush()

            yield log
    elif name == "wandb":
        import wandb

        with wandb.init(id=run_id, name=folder.name, dir=folder, resume="allow") as run:
            run.define_metric("*", step_metric="step")
            yield lambda metrics: run.log(dict(metrics))
    else:
        yield lambda metrics: None


def plot_run(folder: str | Path) -> Path:
    """Write report.png into a run's folder, finished or not."""
    from matplotlib.figure import Figure

    folder = Path(folder)
    if not (rows := read_metrics(folder)):
        raise ValueError(f"{folder} holds no steps in a {NAME}")
    curves: dict[str, dict[int, float]] = {}
    for row in rows:
        for name, value in row.items():
            before = name.startswith("initial_")
            curves.setdefault(name.removeprefix("initial_"), {})[row["step"] - before] = value
    panels = {title: [name for name in curves if name.startswith(start)] for title, start in _PANELS.items()}
    panels = {title: names for title, names in panels.items() if names}

    height = math.ceil(len(panels) / 3)
    figure = Figure(figsize=(13, 3.1 * height), layout="constrained")
    for place, (title, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(height, 3, place, title=title, xlabel="step")
        for name in names:
            steps, values = zip(*sorted(curves[name].items()), strict=True)
            axes.plot(steps, values, marker="." if len(steps) < 30 else None, label=name.replace("$", r"\$"))
        if all(value >= 0 for name in names for value in curves[name].values()):
            axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        if len(names) > 1 or "/" in names[0]:
            axes.legend(fontsize="small")
    figure.savefig(folder / "report.png", dpi=90)
    return folder / "report.png"
