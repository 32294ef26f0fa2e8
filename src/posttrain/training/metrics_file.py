"""metrics.jsonl: one row for each step."""

import json
from pathlib import Path
from typing import Any

NAME = "metrics.jsonl"


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The whole rows. A line that a kill cut short is left out."""
    path = folder / NAME
    rows = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(keepends=True), 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            if line.endswith("\n"):
                raise ValueError(f"{path}, line {number}: not valid JSON ({error.msg})") from error
    return rows
