"""A dry run: every check that needs no weights, and an estimate of the memory that each rank will take."""

from typing import Any

import torch

from posttrain.losses.workspace import default_budget
from posttrain.memory import GIB, free_bytes
from posttrain.models.skeleton import Skeleton
from posttrain.recipes.distill_inputs import DistillInputs
from posttrain.recipes.grpo_inputs import GRPOInputs
from posttrain.recipes.sft_inputs import SFTInputs
from posttrain.teachers.teacher import Teacher
from posttrain.training.config import TrainingConfig
from posttrain.training.run_folder import RunFolder
from posttrain.training.sampling_config import SamplingConfig
from posttrain.training.student import adapt, compute_dtype
from posttrain.training.world import choose_device, planned_ranks

# Values kept for the backward pass per token and layer, in units of the model's width: a gated MLP of about 3.5 widths.
_SAVED_WIDTHS = 24
_INPUTS: dict[str, Any] = {"distill": DistillInputs, "sft": SFTInputs, "grpo": GRPOInputs}


def estimate_memory(config: TrainingConfig) -> dict[str, float]:
    """GiB by use, then "total" and "free now". Nothing is written."""
    inputs, device, ranks = _INPUTS[config.RECIPE](config), choose_device(config.device), planned_ranks()
    dtype, meta = compute_dtype(config, device), torch.device("meta")
    RunFolder(config.out, inputs.fixed_settings(dtype))
    skeleton = Skeleton(inputs.student.weights, inputs.student.config, torch.float32, meta)
    model, size = skeleton.model, dtype.itemsize
    adapt(model, config)
    weights = sum(each.numel() for each in model.parameters())
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad) if config.lora_rank else weights

    text, layers = model.config.get_text_config(), len(skeleton.layers)
    longest = max(item.longest for item in inputs.items)
    samples = -(-config.batch_size // ranks)
    tokens = max(longest, min(config.micro_batch_tokens, samples * longest))
    saved = layers + _SAVED_WIDTHS if config.gradient_checkpointing else layers * _SAVED_WIDTHS
    heads = getattr(text, "num_attention_heads", 1)
    key_width = (getattr(text, "num_key_value_heads", None) or heads) * (
        getattr(text, "head_dim", None) or text.hidden_size // heads
    )

    teachers = [Teacher(description, dtype, meta) for description in inputs.frozen.values()]
    teacher_bytes = sum(
        {part.key: part.nbytes for each in teachers for part in each.body_parts + each.head_parts}.values()
    )
    sizes = {
        "master weights": 4 * weights / ranks,
        "gradients and Adam moments": 12 * trained / ranks,
        "activations": tokens * text.hidden_size * saved * size,
        "loss workspace and the head's gradient": default_budget(device) + skeleton.head.nbytes,
    }
    if ranks > 1:
        sizes["gathered weights"] = (
            (skeleton.embedding.nbytes + skeleton.head.nbytes + 2 * skeleton.layers[0].nbytes) / 2 * size
        )
    if isinstance(config, SamplingConfig) and config.engine == "local":
        sizes["sampler's weights"] = size * weights if ranks > 1 or size < 4 or config.qat else 0
        sizes["sampler's cache"] = samples * config.steps_per_rollout * longest * layers * 2 * key_width * size
    if teachers:
        name, setting = (
            ("teachers", "teacher_memory_gb") if config.RECIPE == "distill" else ("reference", "reference_memory_gb")
        )
        given = getattr(config, setting)
        budget = max(0, free_bytes(device) - sum(sizes.values())) / 2 if given is None else given * GIB
        sizes[name if teacher_bytes <= budget else f"{name}, streamed"] = min(teacher_bytes, budget)
    sizes |= {"total": sum(sizes.values()), "free now": free_bytes(device)}
    return {name: count / GIB for name, count in sizes.items()}
