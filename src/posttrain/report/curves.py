"""Runs' metrics as curves, sorted into panels, and their plot."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from posttrain.training.metrics import read_metrics

Curves = dict[str, list[tuple[int, float]]]  # by metric, the steps and values

# Each panel's title, and how the names of its metrics begin.
_PANELS: dict[str, str | tuple[str, ...]] = {
    "Held-out accuracy": ("eval_pass@", "eval_maj@"),
    "Reward": ("reward", "eval_reward", "penalty", "eval_penalty"),
    "Loss (nats per token)": ("loss", "eval_loss"),
    "Held-out KL by teacher": "eval_kl/",
    "KL to the reference": "kl",
    "Samples left out": ("failed_rewards", "off_policy"),
    "Shares of tokens clipped and of samples without advantage": ("clipped_share", "no_advantage_share"),
    "Student's entropy": "entropy",
    "Completion length": ("length_", "eval_length"),
    "Share truncated": ("truncated_share", "eval_truncated_share"),
    "Sampler against trainer, |log-probability gap|": "logprob_gap",
    "Gradient norm": "grad_norm",
    "Learning rate": "lr",
    "Tokens trained": "tokens",
    "Seconds": "seconds",
    "Memory (GiB)": ("planned_memory", "peak_memory"),
}
_NOT_DRAWN = ("step", "truncated", "graphs_captured", "graph_failures")
_DASHES = ("-", "--", ":", "-.")


def read_curves(folder: Path) -> Curves:
    """A value from before the first step is at step 0. One that is not finite is left out."""
    curves: dict[str, dict[int, float]] = {}
    for row in read_metrics(folder):
        for name, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value) and name not in _NOT_DRAWN:
                curves.setdefault(name.removeprefix("initial_"), {})[row["step"] - name.startswith("initial_")] = value
    return {name: sorted(points.items()) for name, points in curves.items()}


def panels(runs: Sequence[Curves]) -> dict[str, list[str]]:
    """The metrics' names by title. Those of a recipe of one's own come last, by the part before their slash."""
    found: dict[str, list[str]] = {title: [] for title in _PANELS}
    for name in dict.fromkeys(name for curves in runs for name in curves):
        title = next((title for title, start in _PANELS.items() if name.startswith(start)), name.partition("/")[0])
        found.setdefault(title, []).append(name)
    return {title: names for title, names in found.items() if names}


def run_names(folders: Sequence[Path]) -> list[str]:
    """As few of the last parts of their paths as tell them apart."""
    paths = [folder.resolve().parts for folder in folders]
    counts = range(1, max(map(len, paths)) + 1)
    count = next(count for count in counts if len({parts[-count:] for parts in paths}) == len(set(paths)))
    return [str(Path(*parts[-count:])) for parts in paths]


def plot_runs(folders: Sequence[Path], path: Path) -> Path | None:
    """Of runs that are finished or not. Among several, each has a colour. Without any metrics there is no plot."""
    from matplotlib.figure import Figure

    runs = dict(zip(run_names(folders), map(read_curves, folders), strict=True))
    if not (found := panels(list(runs.values()))):
        return None
    height = math.ceil(len(found) / 3)
    figure = Figure(figsize=(13, 3.1 * height), layout="constrained")
    for place, (title, names) in enumerate(found.items(), 1):
        axes = figure.add_subplot(height, 3, place, title=_literal(title), xlabel="step")
        for label, points, style in _lines(runs, names):
            axes.plot(*zip(*points, strict=True), marker="." if len(points) < 30 else None, label=label, **style)
        if axes.dataLim.y0 >= 0:
            axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        if len(runs) > 1 or len(names) > 1 or "/" in names[0]:
            axes.legend(fontsize="small")
    figure.savefig(path, dpi=90)
    return path


def _lines(runs: Mapping[str, Curves], names: Sequence[str]) -> list[tuple[str, list[tuple[int, float]], dict]]:
    lines = []
    for run_index, (run, curves) in enumerate(runs.items()):
        for index, name in enumerate(names):
            style = {"color": f"C{run_index}", "linestyle": _DASHES[index % len(_DASHES)]} if len(runs) > 1 else {}
            if name in curves:
                lines.append((_literal(f"{run}: {name}" if style else name), curves[name], style))
    return lines


def _literal(text: str) -> str:
    return text.replace("$", r"\$")
