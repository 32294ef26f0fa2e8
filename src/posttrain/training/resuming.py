"""Where a start of a run takes up its work."""

from typing import NamedTuple

import torch

from posttrain.training.checkpoints import Checkpoints
from posttrain.training.config import TrainingConfig
from posttrain.training.export import export_names
from posttrain.training.model_folder import holds, read_label
from posttrain.training.progress import say
from posttrain.training.run_folder import RunFolder
from posttrain.training.student import compute_dtype
from posttrain.training.world import World


class Start(NamedTuple):
    step: int
    is_saved: bool  # the run is finished, and its model is written
    has_checkpoint: bool = True  # if not, that model is all that is left of the last step


def saved_dtype(config: TrainingConfig, device: torch.device) -> str:
    return config.save_dtype or str(compute_dtype(config, device)).removeprefix("torch.")


def find_start(config: TrainingConfig, folder: RunFolder, world: World) -> Start:
    """After the newest sound checkpoint. A finished run is never trained again from its beginning."""
    if not world.agrees(f"{config.steps} {config.checkpoint_every}"):
        raise ValueError("the ranks were given different steps or checkpoint intervals")
    checkpoints, model = Checkpoints(folder.path / "checkpoints", world, config.keep_checkpoints), folder.path / "model"
    step, damaged = checkpoints.latest()
    held = read_label(model).get("step", 0)
    if not held and model.exists() and folder.choices.get("horizon") == config.steps and folder.logged(config.steps):
        held = config.steps if not step else 0  # a model without a label, of a run that never had another length
    if max(step, held) > config.steps:
        raise ValueError(
            f"the run in {folder.path} has done {max(step, held)} steps, more than the {config.steps} asked for"
        )
    dtype = saved_dtype(config, world.device)
    is_saved = all(holds(folder.path / name, config.steps, dtype) for name in export_names(config))
    faults = "; ".join(damaged.values())
    if step < config.steps and (is_saved or (held == config.steps and not step)):
        if world.leads:
            say(f"warning: {faults}" if faults else f"the run in {folder.path} has no checkpoint of its last step")
            say(f"{model} already holds step {held}, and stays as it is")
        return Start(held, True, has_checkpoint=False)
    if not step and model.exists():
        raise ValueError(
            f"{faults or f'the run in {folder.path} has no checkpoint'}, so it cannot resume. "
            f"To train on, start a new run with --student {model}"
        )
    if not step and damaged:
        raise OSError(f"{faults}, and there is no earlier one. Remove it to begin the run again")
    with world.together():
        if damaged and world.leads:
            say(f"warning: {faults}; falling back to the checkpoint of step {step}")
            for newer in damaged:
                checkpoints.set_aside(newer)
    return Start(step, is_saved)
