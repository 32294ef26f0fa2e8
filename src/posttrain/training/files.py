"""Files and folders that appear whole or not at all, even after a power cut."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from posttrain.disk import sync_path
from posttrain.training.world import World

UNFINISHED = ".partial"


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(path.name + UNFINISHED)
    partial.write_text(text, encoding="utf-8")
    sync_path(partial)
    partial.replace(path)
    sync_path(path.parent)


@contextmanager
def publishing(folder: Path, world: World) -> Iterator[Path]:
    """An empty folder for all ranks to fill, which then takes the place of `folder`."""
    partial = folder.with_name(folder.name + UNFINISHED)
    with world.together():
        if world.leads:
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
            for path in [*partial.iterdir(), partial]:
                sync_path(path)
            remove(folder)
            partial.rename(folder)
            sync_path(folder.parent)


def remove(folder: Path) -> None:
    """Half of a folder never stays under its own name."""
    doomed = folder.with_name(f"{folder.name}.old{UNFINISHED}")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed))
