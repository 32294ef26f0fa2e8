"""Files and folders that appear whole or not at all, even after a power cut."""

import json
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from posttrain.disk import sync_path
from posttrain.training.world import World

UNFINISHED = ".partial"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply") from None


def checksum(path: Path) -> int:
    """CRC-32."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            value = zlib.crc32(block, value)
    return value


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(path.name + UNFINISHED)
    partial.write_text(text, encoding="utf-8")
    sync_path(partial)
    partial.replace(path)
    sync_path(path.parent)


@contextmanager
def publishing(folder: Path, world: World) -> Iterator[Path]:
    """An empty folder for all ranks to fill, which then takes the place of `folder`."""
    partial, previous = (folder.with_name(folder.name + suffix) for suffix in (UNFINISHED, ".previous"))
    with world.together():
        if world.leads:
            if previous.exists() and not folder.exists():  # a kill came between the two renames below
                previous.rename(folder)
            remove(previous)
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
    try:
        yield partial
    except Exception as error:
        shutil.rmtree(partial, ignore_errors=True)  # the disk may be full
        # tokenizers reports a failed write as a bare Exception.
        if isinstance(error, OSError | SafetensorError) or type(error) is Exception:
            raise OSError(f"cannot write {folder}: {error}") from error
        raise
    world.wait()
    with world.together():
        if world.leads:
            for path in [*partial.rglob("*"), partial]:
                if not path.is_symlink():
                    sync_path(path)
            if folder.exists():
                folder.rename(previous)
            partial.rename(folder)
            sync_path(folder.parent)
            remove(previous)


def remove(folder: Path) -> None:
    """Half of a folder never stays under its own name."""
    doomed = folder.with_name(f"{folder.name}.old{UNFINISHED}")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed))
