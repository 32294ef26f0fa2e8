"""metrics.jsonl: one row for each step."""

import json
from pathlib import Path
from typing import Any

NAME = "metrics.jsonl"


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The sound rows."""
    return [row for row in map(_parse, _lines(folder)) if row is not None]


def is_damaged(folder: Path) -> bool:
    """A last line that a kill cut short does not count."""
    return any(line.endswith("\n") and _parse(line) is None for line in _lines(folder))


def _lines(folder: Path) -> list[str]:
    with (folder / NAME).open(encoding="utf-8-sig", errors="replace") as file:
        return [line for line in file if line.strip()]


def _parse(line: str) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
