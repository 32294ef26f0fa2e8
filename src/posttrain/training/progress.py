"""Shows a run's progress: a bar on a terminal, and a line per step in a log."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


@contextmanager
def show_progress(steps: int) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Gives a function to call with each step's metrics."""
    console = Console(stderr=True, highlight=False)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=steps)

        def update(metrics: Mapping[str, float]) -> None:
            status = f"loss {metrics['loss']:.4f}, {metrics['tokens'] / metrics['seconds']:.0f} tokens/s"
            bar.update(task, completed=metrics["step"], description=status)
            if not console.is_terminal:
                console.print(f"step {metrics['step']}/{steps}: {status}")

        yield update
