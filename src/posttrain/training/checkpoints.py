"""What a run saves of its student: checkpoints that any number of ranks can load, and the finished model."""

import itertools
import json
import math
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor

from posttrain.disk import UNFINISHED, checksum, json_checksum, read_json
from posttrain.export import save_adapter, save_model
from posttrain.quant.layouts import native_layout
from posttrain.training.config import TrainingConfig
from posttrain.training.dataset import Dataset
from posttrain.training.distributed import World
from posttrain.training.metrics import read_metrics, say
from posttrain.training.optimizer import Optimizer
from posttrain.training.policy import Policy
from posttrain.training.run_folder import RunFolder, publishing, remove

_FORMAT = 2  # format 1 has no checksums, and holds only AdamW
_STATE = "state.json"
FILE_BYTES = 128 << 20
_LABEL_FORMAT = 1
_LABEL = "posttrain.json"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class Checkpoints:
    """The schedule and the place in the data follow from the step, so one holds only weights and optimizer state."""

    def __init__(self, folder: RunFolder, world: World, keep: int) -> None:
        self._folder, self._world, self._keep = folder.path / "checkpoints", world, keep

    def latest(self) -> tuple[int, dict[int, str]]:
        """The step of the newest sound checkpoint, or 0; and what is wrong with each newer one, by its step."""
        world, damaged = self._world, dict[int, str]()
        steps = [step for step in self._steps() if step]
        if not world.agrees(str(steps)):
            raise ValueError(f"the ranks see different checkpoints; all must share the folder {self._folder.parent}")
        for step in reversed(steps):
            with world.barrier_after():
                faults = list(itertools.islice(self._faults(step), 1))
            if not (faults := world.gather(faults)):
                return step, damaged
            damaged[step] = f"the checkpoint {self._path(step)} is damaged ({faults[0]})"
        return 0, damaged

    def set_aside(self, step: int) -> None:
        """Keep a damaged one under a name that no longer counts as a checkpoint."""
        remove(aside := self._path(step).with_suffix(".damaged"))
        self._path(step).rename(aside)

    def save(self, step: int, optimizer: Optimizer, prune: bool) -> None:
        world = self._world
        if world.is_main:  # first, since the new one may need the space
            for leftover in self._folder.glob(f"*{UNFINISHED}"):
                shutil.rmtree(leftover)
        with publishing(self._path(step), world) as partial:
            with _plain_errors(), optimizer.tensors() as tensors:
                writer = dcp.HuggingFaceStorageWriter(str(partial), self._files(tensors), save_distributed=True)
                dcp.save(tensors, storage_writer=writer, no_dist=not world.distributed)
            with world.barrier_after():  # each reads its own files, which are still in its machine's page cache
                own = [(path.name, checksum(path)) for path in partial.glob(f"shard-{world.rank + 1:05}-*")]
            checksums = dict(sorted(world.gather(own)))
            if world.is_main:
                sizes = {name: (partial / name).stat().st_size for name in checksums}
                state = {"format": _FORMAT, "step": step, "files": sizes, "checksums": checksums}
                state["optimizer"] = optimizer.scalars()
                (partial / _STATE).write_text(json.dumps(state | {"crc32": json_checksum(state)}))
        if world.is_main and prune:
            for old in self._steps()[: -self._keep]:
                remove(self._path(old))

    def load(self, step: int, optimizer: Optimizer) -> None:
        """In place, from a step that `latest` gave."""
        path = self._path(step)
        state = read_json(path / _STATE)
        if scalars := state.get("optimizer", {"state": {}, "groups": []}):  # format 1 has AdamW's tensors alone
            optimizer.restore(scalars, step)
        try:
            with _plain_errors(), optimizer.tensors() as tensors:
                reader = dcp.HuggingFaceStorageReader(str(path))
                if state["format"] == 1:  # its adapters may cover fewer modules; new ones add zero
                    stored = reader.read_metadata().state_dict_metadata
                    tensors = {name: tensors[name] for name in tensors if name in stored or ".lora_" not in name}
                dcp.load(tensors, storage_reader=reader, no_dist=not self._world.distributed)
        except (OSError, ValueError, SafetensorError) as error:
            message = f"cannot read the checkpoint {path} (remove it to go back to the one before): {error}"
            raise OSError(message) from error

    def _faults(self, step: int) -> Iterator[str]:
        """In this rank's share of the files."""
        path = self._path(step)
        try:
            state: Any = read_json(path / _STATE)
            version, sizes = state["format"], dict(state["files"])
            checksums = dict(state["checksums"]) if version == _FORMAT else {}
            if state["step"] != step or (len(state) > 3 and state.pop("crc32") != json_checksum(state)):
                raise ValueError
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            yield f"{_STATE} is missing, damaged or of another step"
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


class Start(NamedTuple):
    step: int
    is_saved: bool  # the run is finished, and its models are written
    has_checkpoint: bool = True  # if not, those models are all that is left of the last step


def find_start(config: TrainingConfig, folder: RunFolder, world: World) -> Start:
    """After the newest sound checkpoint. A run that has saved a model is never trained again from its beginning."""
    if not world.agrees(f"{config.steps} {config.checkpoint_every}"):
        raise ValueError("the ranks were given different steps or checkpoint intervals")
    checkpoints, model = Checkpoints(folder, world, config.keep_checkpoints), folder.path / "model"
    step, damaged = checkpoints.latest()
    models, faults = [folder.path / name for name in export_names(config)], "; ".join(damaged.values())
    held = max(folder.choices.get("saved_step", 0), *(read_label(path).get("step", 0) for path in models))
    dtype = config.save_dtype or config.compute_dtype(world.device.type)
    is_saved = bool(world.max(world.is_main and all(_holds(path, config.steps, dtype) for path in models)))
    unlabelled = [path for path in models if path.exists() and not read_label(path)]
    if not held and unlabelled == models:  # as a run of format 1 saved them
        newest = max((path.stat().st_mtime for path in folder.path.glob(f"checkpoints/*/{_STATE}")), default=math.inf)
        is_last = folder.choices.get("horizon") == config.steps or model.stat().st_mtime >= newest
        is_saved = is_last and [row["step"] for row in read_metrics(folder.path)][-1:] == [config.steps]
    if (done := max(step, held)) > config.steps:
        raise ValueError(f"the run in {folder.path} has done {done} steps, more than the {config.steps} asked for")
    if is_saved and step < config.steps:
        if world.is_main:
            say(f"warning: {faults}" if faults else f"the run in {folder.path} has no checkpoint of its last step")
            say(f"{model} already holds step {config.steps}, and stays as it is")
        return Start(config.steps, True, has_checkpoint=False)
    if not step and (held or unlabelled):
        raise ValueError(
            f"{faults or f'the run in {folder.path} has no checkpoint'}, so it cannot resume or save its model again. "
            f"To train on, start a new run with --student {model}"
        )
    if not step and damaged:
        raise OSError(f"{faults}, and there is no earlier one. Remove it to begin the run again")
    with world.barrier_after():
        if damaged and world.is_main:
            say(f"warning: {faults}; falling back to the checkpoint of step {step}")
            for newer in damaged:
                checkpoints.set_aside(newer)
    return Start(step, is_saved)


def save_models(
    folder: RunFolder, step: int, policy: Policy, dataset: Dataset[Any], config: TrainingConfig, world: World
) -> None:
    """Those that do not hold this step already. Each says its step, and keeps what the user put in its folder."""
    dtype = config.save_dtype or config.compute_dtype(world.device.type)
    for name in export_names(config):
        if world.max(world.is_main and not _holds(folder.path / name, step, dtype)):
            with publishing(folder.path / name, world) as new:
                export(name, new, policy, dataset, getattr(torch, dtype), world)
                world.on_main(_label, new, folder.path / name, step, dtype)
    folder.choices["saved_step"] = step  # so that the run stays finished even if its models are moved away
    world.on_main(folder.write_record)


def export(name: str, folder: Path, policy: Policy, dataset: Dataset[Any], dtype: torch.dtype, world: World) -> None:
    """Write one of `export_names` into an empty folder. All ranks call it together."""
    source, tokenizer = policy.spec, dataset.tokenizer
    with world.barrier_after():
        if name == "adapter":
            save_adapter(folder, policy.peft_model, source, tokenizer, dtype, world.is_main)
        else:
            layout = native_layout(source.config) if name == "model-mxfp4" else "dense"
            save_model(folder, policy.model, source, tokenizer, dataset.end_ids, dtype, world.is_main, layout)


def export_names(config: TrainingConfig) -> list[str]:
    return ["model", *["model-mxfp4"] * config.qat, *["adapter"] * bool(config.lora_rank)]


def read_label(folder: Path) -> dict[str, Any]:
    """A saved model's `step`, `dtype` and the `files` that the run wrote; nothing if it has no readable label."""
    try:
        label = read_json(folder / _LABEL)
        return {"step": int(label["step"]), "dtype": label["dtype"], "files": dict(label["files"])}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _holds(folder: Path, step: int, dtype: str) -> bool:
    """The user may edit the other files, but not the weights."""
    label = read_label(folder)
    return (label.get("step"), label.get("dtype")) == (step, dtype) and all(
        (folder / name).is_file() and (not _WEIGHTS.fullmatch(name) or checksum(folder / name) == written)
        for name, written in label["files"].items()
    )


def _label(new: Path, old: Path, step: int, dtype: str) -> None:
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
