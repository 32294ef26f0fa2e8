"""`posttrain eval`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from posttrain import recipes


def run_eval(config: recipes.EvalConfig, dry_run: bool) -> None:
    from posttrain.recipes import evaluation

    if dry_run:
        evaluation.read(config)
        return print("The inputs are fine.")
    results = evaluation.evaluate(config)
    if os.environ.get("RANK", "0") == "0":
        Console(width=1000).print(_table(results, config.samples))
        print(f"the results are in {Path(config.out, 'results.json')}")


def _table(results: Mapping[str, Mapping[str, Any]], samples: int) -> Table:
    from posttrain.training.metrics import printable

    votes = [f"pass@{samples}", f"maj@{samples}"] * (samples > 1)
    titles = "prompts", "pass@1", "95% interval", *votes, "reward", "tokens", "cut", "failed rewards"
    table = Table("source", "model", box=None, pad_edge=False)
    for title in titles:
        table.add_column(title, justify="right")
    sources = list(dict.fromkeys(source for summary in results.values() for source in summary["sources"]))
    for source in [*sources, *[None] * (len(sources) > 1)]:
        for model, summary in results.items():
            own = summary if source is None else summary["sources"][source]
            table.add_row(
                *(Text(printable(name)) for name in (source or "all", model)),
                f"{own['prompts']:,}",
                f"{own['pass@1']:.1%}",
                f"{own['pass@1_low']:.1%} to {own['pass@1_high']:.1%}",
                *(f"{own[name]:.1%}" for name in votes),
                "" if own["reward"] is None else f"{own['reward']:.3f}",
                f"{own['length_mean']:.0f}",
                f"{own['truncated_share']:.0%}",
                f"{own['failed_rewards']:,}",
            )
    return table
