"""Draws the manual's plots from the JSON files that the benchmarks wrote: python -m benchmarks.plots results"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

# A bar's label: the benchmark, how its table's title begins, and the peers of which the fastest counts.
LEADS = {
    "Fused KL, against Liger": ("fused_kl", "", ("Liger",)),
    "Log-probabilities, against TRL": ("log_probs", "log-probabilities:", ("TRL",)),
    "Cross-entropy, against torch": ("log_probs", "cross-entropy", ("torch",)),
    "GRPO loss, against TRL and Liger": ("log_probs", "GRPO:", ("TRL", "Liger")),
    "Quick Instruction, against separate prefills": ("quick", "", ("LocalEngine", "transformers")),
    "A command, against SWE-ReX": ("sandbox", "`echo hi`", ("SWE-ReX",)),
    "A function call, against runc": ("sandbox", "Warm function", ("runc",)),
    "A first result, against unpacking tar": ("images", "First result", ("tar",)),
}


def tables(folder, benchmark):
    return json.loads((folder / f"{benchmark}.json").read_text())["tables"]


def plot_leads(folder):
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="times as fast as the peer")
    for label, (benchmark, start, peers) in LEADS.items():
        rows = next(rows for title, rows in tables(folder, benchmark).items() if title.startswith(start))
        lead = min(row["time / posttrain"] for row in rows if row["contender"].startswith(peers) and row["ms"])
        axes.bar_label(axes.barh(label, lead, color="C0"), fmt="%.1f", padding=3)
    axes.axvline(1, color="grey", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    return figure


def plot_steps(folder):
    figure, cases = Figure(figsize=(10, 3.2), layout="constrained"), tables(folder, "recipes")
    labels = [title.replace(" SmolLM2-135M,", "") for title in cases]
    for axes, column in zip(figure.subplots(1, 2, sharey=True), ("tokens/s", "peak MiB"), strict=True):
        for place, name in enumerate(("posttrain", "TRL")):
            places = [index + 0.4 * place - 0.2 for index in range(len(cases))]
            bars = axes.barh(places, [rows[place][column] for rows in cases.values()], 0.4, label=name)
            axes.bar_label(bars, fmt="%.0f", padding=2, fontsize="small")
        axes.set(xlabel=column, yticks=range(len(cases)), yticklabels=labels, ylim=(len(cases) - 0.5, -0.5))
        axes.margins(x=0.12)
    axes.legend()
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "images")
    options = parser.parse_args()
    for name, plot in {"leads": plot_leads, "steps": plot_steps}.items():
        plot(options.results).savefig(options.out / f"{name}.png", dpi=90)


if __name__ == "__main__":
    main()
