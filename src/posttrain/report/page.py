"""One HTML page that needs no other file. Runs' data go in as JSON, and the script shows them only as text."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

from posttrain.disk import write_atomically
from posttrain.report.curves import panels, read_curves, run_names
from posttrain.report.terminal import facts
from posttrain.training.metrics import printable, say
from posttrain.training.record import read_record, without_secrets
from posttrain.training.replies import Reply, ReplyFile, read_replies, reply_files

T = TypeVar("T")

# A browser opens a page of this size at once. A longer run shows its replies at fewer steps.
_REPLY_BYTES = 16 << 20
_MOST_STEPS = 100
_FRAME = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src '{hash}'">
<title>posttrain report</title>
<style>{style}</style>
<body>
<noscript>This page needs JavaScript. report.png has the curves, and `posttrain samples` prints the replies.</noscript>
<script type="application/json" id="data">{data}</script>
<script>{script}</script>
</body>
</html>
"""


def write_page(folders: Sequence[Path], path: Path) -> Path:
    curves, budget = [read_curves(folder) for folder in folders], _REPLY_BYTES // len(folders)
    runs = [
        {"name": name, "curves": own, "about": _about(folder), "sets": _reply_sets(folder, budget)}
        for name, folder, own in zip(run_names(folders), folders, curves, strict=True)
    ]
    data = json.dumps({"runs": runs, "panels": list(panels(curves).items())}, separators=(",", ":"), ensure_ascii=False)
    # Without a "<", no text can end the element that holds the data.
    data = data.replace("<", "\\u003c").encode(errors="replace").decode()
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    write_atomically(path, _FRAME.format(hash=f"sha256-{digest}", style=style, data=data, script=script))
    return path


def _about(folder: Path) -> dict[str, str]:
    """Names and settings, each as one line."""
    record = read_record(folder) or {}
    names, settings = record.get("names", {}), record.get("settings", {})
    about = {"recipe": settings.get("recipe")} | {key: value for key, value in names.items() if key != "hub_data"}
    about |= {key: value for key, value in settings.items() if key not in about}
    about |= {"versions": record.get("versions"), "command": " ".join(record.get("command", []))}
    return {key: without_secrets(_line(value)) for key, value in about.items() if value not in (None, "", [], {})}


def _line(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_line(inner)}" for key, inner in value.items())
    return ", ".join(map(_line, value)) if isinstance(value, list) else str(value)


def _reply_sets(folder: Path, budget: int) -> list[dict[str, Any]]:
    """Training and held-out replies each get half of the budget, and each of an evaluation's models its part."""
    found, sets = reply_files(folder), []
    kinds = [[file for file in found if file.step is not None and file.is_held_out == kind] for kind in (False, True)]
    kinds = [*filter(None, kinds), *([file] for file in found if file.step is None)]
    for kind in kinds:
        share, largest = budget // len(kinds), max(1, *(file.path.stat().st_size for file in kind))
        chosen = _evenly(kind, min(_MOST_STEPS, max(2, share // largest)))
        sets += [_reply_set(file, share // len(chosen)) for file in chosen]
    return [replies for replies in sets if replies["replies"]]


def _evenly(items: Sequence[T], count: int) -> list[T]:
    """With the first and the last."""
    places = {round(index * (len(items) - 1) / (count - 1)) for index in range(count)}
    return [items[place] for place in sorted(places)]


def _reply_set(file: ReplyFile, budget: int) -> dict[str, Any]:
    try:
        replies = read_replies(file.path)
    except ValueError as error:  # the rest of the page is still worth having
        say(f"warning: {error}")
        replies = []
    shown = replies[: max(1, len(replies) * budget // max(1, file.path.stat().st_size))]
    kind = "evaluation" if file.step is None else "held out" if file.is_held_out else "training"
    about = {"kind": kind, "title": file.title, "step": file.step, "left_out": len(replies) - len(shown)}
    return about | {"replies": [*map(_shown, shown)]}


def _shown(reply: Reply) -> dict[str, Any]:
    """Each span is its text, then its KL or "given", then what is known of the choices at one of its tokens."""
    preferences, spans = {entry["position"]: entry for entry in reply.preferences}, list[list[Any]]()
    for span in reply.spans():
        explained = [position for position in span.positions if position in preferences]
        text, value = printable(span.text), "given" if span.is_given else span.kl and round(span.kl, 3)
        if explained:
            entry = preferences[max(explained, key=lambda position: reply.kl[position] or 0)]
            spans.append([text, value, [*entry["teachers"].items()], entry["student"]])
        elif spans and value in (None, "given") and spans[-1][1:] == [value]:
            spans[-1][0] += text
        else:
            spans.append([text, value])
    order = {"reward": reply.reward, "kl": reply.mean_kl, "length": reply.length}
    return {
        "place": reply.place or reply.id,
        "prompt": printable(reply.prompt),
        "facts": facts(reply),
        "spans": spans,
    } | order
