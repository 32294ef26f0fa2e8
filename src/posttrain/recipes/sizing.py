"""A dry run: every check that needs no weights, and the memory plan."""

from dataclasses import replace
from typing import Any

import torch

from posttrain.memory import GIB, total_bytes
from posttrain.recipes.distill_inputs import DistillInputs
from posttrain.recipes.grpo_inputs import GRPOInputs
from posttrain.recipes.sft_inputs import SFTInputs
from posttrain.training.config import TrainingConfig
from posttrain.training.memory_plan import Limits, MemoryPlan, measure_limits, plan_memory
from posttrain.training.run_folder import RunFolder
from posttrain.training.student import compute_dtype
from posttrain.training.world import World, choose_device, launched_as_rank, planned_ranks

_INPUTS: dict[str, Any] = {"distill": DistillInputs, "sft": SFTInputs, "grpo": GRPOInputs}


def dry_run(config: TrainingConfig) -> MemoryPlan:
    """Nothing is written. A device that this machine does not have stands for another machine."""
    inputs, given = _INPUTS[config.RECIPE](config), (config.device_memory_gb or 0) * GIB
    lacks_gpu = config.device == "cuda" and not torch.cuda.is_available()
    if given and (lacks_gpu or given > 1.1 * total_bytes(choose_device(config.device))):
        device, limits = torch.device(config.device or "cuda"), Limits(given)
    else:
        device = choose_device(config.device)
        limits = measure_limits(config, device)
    RunFolder(config.out, inputs.fixed_settings(compute_dtype(config, device)))
    if config.steps is None:
        config = replace(config, steps=config.last_step(inputs.training_count), epochs=None)
    return plan_memory(config, inputs, World(0, planned_ranks(), device, launched_as_rank()), limits)


def estimate_memory(config: TrainingConfig) -> dict[str, float]:
    plan = dry_run(config)
    phases = plan.phases.values()
    sizes = {use: max(phase.get(use, 0) for phase in phases) for uses in phases for use in uses}
    sizes["gradients and Adam moments"] = sizes.pop("gradients") + sizes.pop("Adam moments")
    sizes |= {"total": plan.peak, "free now": plan.limits.device}
    return {use: size / GIB for use, size in sizes.items()}
