"""A run's metrics: metrics.jsonl, the progress line and the trackers."""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from posttrain.disk import sync_path, write_atomically
from posttrain.training.best import Criterion
from posttrain.training.config import TrainingConfig
from posttrain.training.replies import reply_files

Log = Callable[[Mapping[str, float]], None]

NAME = "metrics.jsonl"
_ACCURACY = re.compile(r"(?:(teacher/.+?)/)?((?:pass|maj)@\w+)(?:/(.+))?")
# Control characters but tab and newline, those that reverse the direction of text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class MetricsLog:
    """One row for each step. It is for the main rank alone."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / NAME

    def keep_until(self, step: int) -> None:
        """Drop the rows and the kept replies of the later steps, which will be done again."""
        for file in reply_files(self._folder):
            if (file.step or 0) > step:
                file.path.unlink()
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
        _say_results(f"after step {row['step']}", row)

    def announce(self, step: int, results: Mapping[str, float], keep_best: str | None) -> None:
        """An evaluation has ended. The first must have the metric that chooses the best step."""
        row = {f"eval_{name}": value for name, value in results.items()}
        if not step:  # later ones reach the console with their step's row
            _say_results("before training", row)
        if keep_best and Criterion.parse(keep_best).value(row) is None:
            fault = f"keep_best is {keep_best}, but the held-out metrics are {', '.join(results)}"
            if not step:
                raise ValueError(fault)
            say(f"warning: {fault}")  # an error would cost the steps since the last checkpoint

    def amend(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add to what an earlier start recorded for a step."""
        self._write({**row, **metrics} if row["step"] == step else row for row in read_metrics(self._folder))
        self._track({"step": step, **metrics})
        _say_results(f"after step {step}", metrics)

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


def split_metric(name: str) -> tuple[str, ...]:
    """An accuracy's name as "teacher/NAME", the figure and the source. A part that it lacks is empty."""
    return match.groups("") if (match := _ACCURACY.fullmatch(name)) else ("", name, "")


def _say_results(when: str, row: Mapping[str, float]) -> None:
    """The accuracies on one source, or of one teacher, get a line of their own."""
    lines: dict[str, list[str]] = {}
    for name, value in row.items():
        if name.startswith("eval_"):
            teacher, metric, source = split_metric(name.removeprefix("eval_"))
            subject = ", ".join(filter(None, ["held out", when, teacher.replace("/", " ", 1), source]))
            lines.setdefault(subject, []).append(f"{metric} {value:.4g}")
    for subject, results in lines.items():
        say(f"{subject}: {', '.join(results)}")


def say(message: str) -> None:
    Console(stderr=True).print(printable(message), markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """With whatever a terminal would obey, and not show, spelt out as in Python."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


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
            status += f", {metrics['truncated_share']:.0%} cut" if "truncated_share" in metrics else ""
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
