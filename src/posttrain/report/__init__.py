"""Shows what a run did: its replies in a terminal, its curves as a plot, and both as a page. It loads no torch."""

from collections.abc import Sequence
from pathlib import Path

from posttrain.report.curves import plot_runs
from posttrain.report.page import write_page
from posttrain.report.terminal import print_samples
from posttrain.training.metrics import NAME, read_metrics
from posttrain.training.replies import reply_files

__all__ = ["print_samples", "write_report"]


def write_report(runs: Sequence[str | Path], out: str | Path | None = None) -> list[Path]:
    """report.png and report.html of these runs, finished or not, by default in the first one's folder."""
    folders = list({Path(run).expanduser().resolve(): Path(run).expanduser() for run in runs}.values())
    if not folders:
        raise ValueError("give the folder of at least one run")
    for folder in folders:
        if not read_metrics(folder) and not reply_files(folder):
            raise ValueError(f"{folder} holds no steps in a {NAME}")
    out = Path(out or folders[0]).expanduser()
    out.mkdir(parents=True, exist_ok=True)
    return [*filter(None, [plot_runs(folders, out / "report.png")]), write_page(folders, out / "report.html")]
