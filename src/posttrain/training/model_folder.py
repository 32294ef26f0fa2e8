"""A run's saved model: it says which step it holds, and a newer one keeps what the user put in its folder."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from posttrain.training.files import checksum, publishing, read_json
from posttrain.training.world import World

_FORMAT = 1
_LABEL = "posttrain.json"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def read_label(folder: Path) -> dict[str, Any]:
    """The `step`, the `dtype` and the checksums of the other `files`; nothing if the folder has no readable label."""
    try:
        label = read_json(folder / _LABEL)
        return {"step": int(label["step"]), "dtype": label["dtype"], "files": dict(label["files"])}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def holds(folder: Path, step: int, dtype: str) -> bool:
    label = read_label(folder)
    return (label.get("step"), label.get("dtype")) == (step, dtype) and all(
        (folder / name).exists() for name in label["files"]
    )


@contextmanager
def replacing_model(folder: Path, step: int, dtype: str, world: World) -> Iterator[Path]:
    """An empty folder for all ranks to fill."""
    with publishing(folder, world) as new:
        yield new
        world.wait()
        with world.together():
            if world.leads:
                files = {name: None if _WEIGHTS.fullmatch(name) else checksum(new / name) for name in _names(new)}
                _carry_over(folder, new)
                label = {"format": _FORMAT, "step": step, "dtype": dtype, "files": files}
                (new / _LABEL).write_text(json.dumps(label, indent=2) + "\n")


def _carry_over(old: Path, new: Path) -> None:
    """Files that the run did not write, or that were edited since, stay. The run's own then gets the suffix .new."""
    written = read_label(old).get("files")
    for name in _names(old):
        source, target = old / name, new / name
        if name == _LABEL or _WEIGHTS.fullmatch(name):
            continue
        if written is None:  # only its name tells who wrote a file
            is_ours = target.exists()
        else:
            is_ours = name in written and not source.is_symlink() and checksum(source) == written[name]
        if is_ours or (name.endswith(".new") and target.exists()):
            continue
        if target.exists():
            target.replace(target.with_name(f"{target.name}.new"))
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target, follow_symlinks=False)
        except OSError:  # not every file system has hard links
            shutil.copy2(source, target, follow_symlinks=False)


def _names(folder: Path) -> list[str]:
    return sorted(
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or path.is_file()
    )
