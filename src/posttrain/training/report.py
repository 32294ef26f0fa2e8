"""Plots a run's metrics."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from posttrain.training.metrics_file import NAME, read_metrics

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


def plot_run(folder: str | Path) -> Path:
    """Write report.png into a run's folder, finished or not."""
    folder = Path(folder)
    if not (folder / NAME).is_file() or not (rows := read_metrics(folder)):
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
