"""Shows a run's progress: a bar on a terminal, and a line per step in a log."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from transformers.utils import logging

from posttrain.training.trackers import Log


@contextmanager
def without_library_bars() -> Iterator[None]:
    """transformers draws one for every model that it saves."""
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def say(message: str) -> None:
    Console(stderr=True).print(message, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def show_progress(done: int, steps: int) -> Iterator[Log]:
    """Gives a function to call with each step's metrics."""
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=steps, completed=done)

        def update(metrics: Mapping[str, float]) -> None:
            status = f"loss {metrics['loss']:.4f}, {metrics['tokens'] / metrics['seconds']:.0f} tokens/s"
            status = f"reward {metrics['reward']:.3f}, {status}" if "reward" in metrics else status
            bar.update(task, completed=metrics["step"], description=status)
            if not console.is_terminal:
                say(f"step {metrics['step']}/{steps}: {status}")

        yield update
