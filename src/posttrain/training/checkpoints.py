"""Checkpoints: torch.distributed.checkpoint shards in safetensors, which any number of ranks can load."""

import itertools
import json
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor

from posttrain.training.files import UNFINISHED, checksum, publishing, read_json, remove
from posttrain.training.world import World

_FORMAT = 2  # format 1 has no checksums
_STATE = "state.json"
FILE_BYTES = 128 << 20


class Checkpoints:
    """The schedule and the place in the data follow from the step, so tensors and a step are all that one holds."""

    def __init__(self, folder: Path, world: World, keep: int) -> None:
        self._folder, self._world, self._keep = folder, world, keep

    def latest(self) -> tuple[int, dict[int, str]]:
        """The step of the newest sound checkpoint, or 0; and what is wrong with each newer one, by its step."""
        world, damaged = self._world, dict[int, str]()
        steps = [step for step in self._steps() if step]
        if not world.agrees(str(steps)):
            raise ValueError(f"the ranks see different checkpoints; all must share the folder {self._folder.parent}")
        for step in reversed(steps):
            with world.together():
                faults = list(itertools.islice(self._faults(self._path(step)), 1))
            if not (faults := world.gather(faults)):
                return step, damaged
            damaged[step] = f"the checkpoint {self._path(step)} is damaged ({faults[0]})"
        return 0, damaged

    def set_aside(self, step: int) -> None:
        """Keep a damaged one under a name that no longer counts as a checkpoint."""
        remove(aside := self._path(step).with_suffix(".damaged"))
        self._path(step).rename(aside)

    def save(self, step: int, tensors: dict[str, Tensor], prune: bool = True) -> None:
        world = self._world
        if world.leads:  # first, since the new one may need the space
            for leftover in self._folder.glob(f"*{UNFINISHED}"):
                shutil.rmtree(leftover)
        with publishing(self._path(step), world) as partial:
            with _plain_errors():
                writer = dcp.HuggingFaceStorageWriter(str(partial), self._files(tensors), save_distributed=True)
                dcp.save(tensors, storage_writer=writer, no_dist=not world.distributed)
            with world.together():  # each reads its own files, which are still in its machine's page cache
                own = [(path.name, checksum(path)) for path in partial.glob(f"shard-{world.rank + 1:05}-*")]
            checksums = dict(sorted(world.gather(own)))
            if world.leads:
                sizes = {name: (partial / name).stat().st_size for name in checksums}
                state = {"format": _FORMAT, "step": step, "files": sizes, "checksums": checksums}
                (partial / _STATE).write_text(json.dumps(state))
        if world.leads and prune:
            for old in self._steps()[: -self._keep]:
                remove(self._path(old))

    def load(self, step: int, tensors: dict[str, Tensor]) -> None:
        """In place, from a step that `latest` gave."""
        path = self._path(step)
        try:
            with _plain_errors():
                reader = dcp.HuggingFaceStorageReader(str(path))
                if read_json(path / _STATE)["format"] == 1:  # its adapters may cover fewer modules; new ones add zero
                    stored = reader.read_metadata().state_dict_metadata
                    tensors = {
                        name: tensor for name, tensor in tensors.items() if name in stored or ".lora_" not in name
                    }
                dcp.load(tensors, storage_reader=reader, no_dist=not self._world.distributed)
        except (OSError, ValueError, SafetensorError) as error:
            raise OSError(
                f"cannot read the checkpoint {path} (remove it to go back to the one before): {error}"
            ) from error

    def _faults(self, path: Path) -> Iterator[str]:
        """In this rank's share of the files."""
        try:
            state: Any = read_json(path / _STATE)
            version, sizes = state["format"], dict(state["files"])
            checksums = dict(state["checksums"]) if version == _FORMAT else {}
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            yield f"{_STATE} is missing or unreadable"
            return
        if version not in (1, _FORMAT):
            raise ValueError(f"the checkpoint {path} has format {version}, and this release reads 1 and {_FORMAT}")
        # A missing shard would otherwise leave its part of each tensor as it was.
        names = sorted({*sizes, *(file.name for file in path.glob("*.safetensors"))})
        for name in names[self._world.rank :: self._world.size]:
            if name not in sizes:
                yield f"{_STATE} does not list {name}"
            elif not (path / name).exists() or (path / name).stat().st_size != sizes[name]:
                yield f"{name} is missing or truncated"
            elif version == _FORMAT and checksum(path / name) != checksums.get(name):
                yield f"{name} does not match its checksum"

    def _files(self, tensors: dict[str, Tensor]) -> dict[str, int]:
        """Each tensor's file number. The writer holds a whole file in memory twice, so files are kept small."""
        ends = itertools.accumulate(tensor.numel() * tensor.itemsize // self._world.size for tensor in tensors.values())
        return {name: 1 + end // FILE_BYTES for name, end in zip(tensors, ends, strict=True)}

    def _steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self._folder.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:06}"


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch's own error holds every rank's traceback."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise OSError(str(cause)) from error
