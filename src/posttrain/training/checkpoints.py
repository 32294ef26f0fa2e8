"""Checkpoints: torch.distributed.checkpoint shards in safetensors, which any number of ranks can load."""

import itertools
import json
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor

from posttrain.training.files import UNFINISHED, publishing, remove
from posttrain.training.world import World

_FORMAT = 1
_FILE_BYTES = 128 << 20


class Checkpoints:
    """The schedule and the place in the data follow from the step, so tensors and a step are all that one holds."""

    def __init__(self, folder: Path, world: World, keep: int) -> None:
        self._folder, self._world, self._keep = folder, world, keep

    def latest(self) -> int:
        """The step of the newest, or 0."""
        return max(self._steps(), default=0)

    def save(self, step: int, tensors: dict[str, Tensor]) -> None:
        if self._world.leads:  # first, since the new one may need the space
            for leftover in self._folder.glob(f"*{UNFINISHED}"):
                shutil.rmtree(leftover)
        with publishing(self._path(step), self._world) as partial:
            with _plain_errors():
                writer = dcp.HuggingFaceStorageWriter(str(partial), self._files(tensors), save_distributed=True)
                dcp.save(tensors, storage_writer=writer, no_dist=self._world.size == 1)
            self._world.wait()
            if self._world.leads:
                sizes = {path.name: path.stat().st_size for path in sorted(partial.iterdir())}
                (partial / "state.json").write_text(json.dumps({"format": _FORMAT, "step": step, "files": sizes}))
        if self._world.leads:
            for old in self._steps()[: -self._keep]:
                remove(self._path(old))

    def load(self, step: int, tensors: dict[str, Tensor]) -> None:
        """In place."""
        path = self._path(step)
        try:
            state = json.loads((path / "state.json").read_text())
            if state["format"] != _FORMAT:
                raise ValueError(f"it has format {state['format']}, and this release reads {_FORMAT}")
            # A missing shard would otherwise leave its part of each tensor as it was.
            for name, size in state["files"].items():
                if not (path / name).exists() or (path / name).stat().st_size != size:
                    raise ValueError(f"{name} is missing or truncated")
            with _plain_errors():
                dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(path)), no_dist=self._world.size == 1)
        except (OSError, ValueError) as error:
            raise OSError(
                f"cannot read the checkpoint {path} (remove it to go back to the one before): {error}"
            ) from error

    def _files(self, tensors: dict[str, Tensor]) -> dict[str, int]:
        """Each tensor's file number. The writer holds a whole file in memory twice, so files are kept small."""
        ends = itertools.accumulate(tensor.numel() * tensor.itemsize // self._world.size for tensor in tensors.values())
        return {name: 1 + end // _FILE_BYTES for name, end in zip(tensors, ends, strict=True)}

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
