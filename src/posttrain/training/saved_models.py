"""The folders of a run's saved models: which there are, the step that each holds, and the user's files in them."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from posttrain.disk import checksum, read_json
from posttrain.training.config import TrainingConfig

_LABEL_FORMAT = 1
_LABEL = "posttrain.json"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def export_names(config: TrainingConfig) -> list[str]:
    return ["model", *["model-mxfp4"] * config.qat, *["adapter"] * bool(config.lora_rank)]


def read_label(folder: Path) -> dict[str, Any]:
    """A saved model's `step`, `dtype` and the `files` that the run wrote; nothing if it has no readable label."""
    try:
        label = read_json(folder / _LABEL)
        return {"step": int(label["step"]), "dtype": label["dtype"], "files": dict(label["files"])}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def holds(folder: Path, step: int, dtype: str) -> bool:
    """The user may edit the other files, but not the weights."""
    label = read_label(folder)
    return (label.get("step"), label.get("dtype")) == (step, dtype) and all(
        (folder / name).is_file() and (not _WEIGHTS.fullmatch(name) or checksum(folder / name) == written)
        for name, written in label["files"].items()
    )


def write_label(new: Path, old: Path, step: int, dtype: str) -> None:
    """`new` is to take the place of `old`, if there is one."""
    files = {name: checksum(new / name) for name in _names(new)}
    _carry_over(old, new)
    label = {"format": _LABEL_FORMAT, "step": step, "dtype": dtype, "files": files}
    (new / _LABEL).write_text(json.dumps(label, indent=2) + "\n")


def _carry_over(old: Path, new: Path) -> None:
    """Files that the run did not write, or that were edited since, stay. The run's own then gets the suffix .new.

    Without a label, nothing tells who wrote a file that the run writes too. The old one then gets the suffix .old.
    """
    written = read_label(old).get("files")
    for name in _names(old):
        source, target = old / name, new / name
        if name == _LABEL or (_WEIGHTS.fullmatch(name) and (written is None or name in written or target.exists())):
            continue
        ours = {(written or {}).get(name), checksum(target) if target.is_file() else None} - {None}
        if ours and source.is_file() and checksum(source) in ours:
            continue
        if target.exists() and written is None:
            target = target.with_name(f"{target.name}.old")
        elif target.exists() and name.endswith(".new"):
            continue
        elif target.exists():
            target.replace(target.with_name(f"{target.name}.new"))
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target, follow_symlinks=False)
        except OSError:  # not every file system has hard links
            shutil.copy2(source, target, follow_symlinks=False)


def _names(folder: Path) -> list[str]:
    files = [path for path in folder.rglob("*") if path.is_symlink() or path.is_file()]
    return sorted(path.relative_to(folder).as_posix() for path in files)
