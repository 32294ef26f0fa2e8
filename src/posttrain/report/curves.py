"""Runs' metrics as curves, sorted into panels, and their plot."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from posttrain.training.metrics import read_metrics

Curves = dict[str, list[tuple[int, float]]]  # by metric, the steps and values

# Each panel's title, and a pattern for the start of its metrics' names. The first that fits takes a metric.
_PANELS = {
    "Held-out accuracy": r"eval_(pass|maj)@\d+$",
    "Held-out pass@1 by source, and the teachers'": r"eval_pass@1/|eval_teacher/.*/pass@1$",
    "Reward": "(eval_)?(reward|penalty)",
    "Loss (nats per token)": "(eval_)?loss",
    "Held-out KL by teacher": "eval_kl/",
    "KL to the reference": "kl",
    "Samples left out": "(eval_)?failed_rewards|off_policy",
    "Shares of tokens clipped and of samples without advantage": "clipped_share|no_advantage_share",
    "Student's entropy": "entropy",
    "Completion length": "(eval_)?length_",
    "Share truncated": "(eval_)?truncated_share",
    "Sampler against trainer, |log-probability gap|": "logprob_gap",
    "Gradient norm": "grad_norm",
    "Learning rate": "lr$",
    "Tokens trained": "tokens$",
    "Seconds": "seconds",
    "Memory (GiB)": "(planned|peak)_memory",
}
# Further accuracies would crowd the panels, and the ends of an interval are a band around their curve.
_NO_PANEL = re.compile(r"(step|truncated|graphs_captured|graph_failures)$|eval_(pass@|maj@|teacher/)")
_DASHES = ("-", "--", ":", "-.")


def read_curves(folder: Path) -> Curves:
    """A value from before the first step is at step 0. One that is not finite is left out."""
    curves: dict[str, dict[int, float]] = {}
    for row in read_metrics(folder):
        for name, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                curves.setdefault(name.removeprefix("initial_"), {})[row["step"] - name.startswith("initial_")] = value
    for name, points in curves.items():
        if name.startswith("eval_teacher/"):  # it is measured once, and holds throughout
            points[max(curves["step"])] = points[max(points)]
    return {name: sorted(points.items()) for name, points in curves.items()}


def panels(runs: Sequence[Curves]) -> dict[str, list[str]]:
    """The metrics' names by title. Those of a recipe of one's own come last, by the part before their slash."""
    found: dict[str, list[str]] = {title: [] for title in _PANELS}
    for name in dict.fromkeys(name for curves in runs for name in curves):
        title = next((title for title, pattern in _PANELS.items() if re.match(pattern, name)), None)
        if title or not _NO_PANEL.match(name):
            found.setdefault(title or name.partition("/")[0], []).append(name)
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
        for number, (run, curves) in enumerate(runs.items()):
            for name in filter(curves.__contains__, names):
                own = {"color": f"C{number}", "linestyle": _DASHES[names.index(name) % len(_DASHES)]}
                label, style = (f"{run}: {name}", own) if len(runs) > 1 else (name, {})
                _draw(axes, curves, name, label=_literal(label), **style)
        if axes.dataLim.y0 >= 0:
            axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        if len(runs) > 1 or len(names) > 1 or "/" in names[0]:
            axes.legend(fontsize="small")
    figure.savefig(path, dpi=90)
    return path


def _draw(axes: Any, curves: Curves, name: str, **style: Any) -> None:
    (line,) = axes.plot(*zip(*curves[name], strict=True), marker="." if len(curves[name]) < 30 else None, **style)
    low, high = (curves.get(name.replace("pass@1", f"pass@1_{end}", 1), []) for end in ("low", "high"))
    if "pass@1" in name and (outline := low + high[::-1]):
        axes.fill(*zip(*outline, strict=True), color=line.get_color(), alpha=0.15, linewidth=0)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")
