"""LoRA adapters: a stored one as one more part of a skeleton, and new ones to train."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from posttrain.models.checkpoint import Checkpoint
from posttrain.models.errors import explained
from posttrain.models.head import output_layer
from posttrain.models.skeleton import Part, Skeleton, placeholder, put
from posttrain.models.weight_rules import Rule


class Adapter:
    """Wraps the skeleton's model in place, so it has to come before `Skeleton.finish`."""

    def __init__(self, checkpoint: Checkpoint, skeleton: Skeleton, device: torch.device) -> None:
        self._device = device
        # A tensor that replaces one of the base's takes its dtype. LoRA's own stay in float32, as peft keeps them.
        dtypes = {f"base_model.model.{name}": each.dtype for name, each in skeleton.model.state_dict().items()}
        templates = {
            name: torch.empty(
                each.shape, dtype=dtypes.get(name.replace(".base_layer", ""), torch.float32), device="meta"
            )
            for name, each in checkpoint.tensors.items()
        }
        self.part = Part(checkpoint, [Rule((name,), (name,), list) for name in templates], templates)
        base = set(_tensors(skeleton.model))
        with explained("an adapter", checkpoint.source, RuntimeError, TypeError):
            self._wrapped = _wrap(skeleton.model, checkpoint.adapter_config)
            before = _tensors(skeleton.model)
            self.attach(templates.values())
            self._slots = {slot for slot, tensor in _tensors(skeleton.model).items() if tensor is not before.get(slot)}
            if before.keys() - base - self._slots:
                raise ValueError("it lacks tensors for some of the modules that its config targets")
        skeleton.overridden = self._slots
        head = set(output_layer(skeleton.model).modules())
        self.changes_head = any(module in head for module, _ in self._slots)

    def attach(self, tensors: Iterable[Tensor]) -> None:
        state = dict(zip(self.part.templates, tensors, strict=True))
        if (
            unexpected := _peft()
            .set_peft_model_state_dict(self._wrapped, state, low_cpu_mem_usage=True)
            .unexpected_keys
        ):
            raise ValueError(f"the base model has no place for {unexpected[0]}")

    def detach(self) -> None:
        for module, attribute in self._slots:
            put(module, attribute, placeholder(getattr(module, attribute), self._device))


def add_lora(model: Any, rank: int, targets: Sequence[str], seed: int) -> Any:
    """In place, with alpha equal to twice the rank. Returns peft's wrapper, which can save and merge the adapters."""
    peft = _peft()
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(targets) or "all-linear")
    with torch.random.fork_rng([]):  # peft draws on the CPU
        torch.default_generator.manual_seed(seed)
        return peft.get_peft_model(model, config)


def _peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise ValueError("adapters need peft; install posttrain with its lora extra") from error
    return peft


def _wrap(model: Any, settings: dict[str, Any]) -> Any:
    peft = _peft()
    if settings.get("peft_type") != "LORA" or settings.get("alora_invocation_tokens"):
        raise ValueError("only plain LoRA adapters and DoRA are supported; merge it into its base first")
    if settings.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        raise ValueError(f"its {settings['init_lora_weights']} initialisation changed the base; merge it first")
    config = peft.PeftConfig.from_peft_type(**settings | {"init_lora_weights": False, "base_model_name_or_path": None})
    with torch.device("meta"):
        return peft.PeftModel(model, config, low_cpu_mem_usage=True).eval()


def _tensors(model: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    return {(module, name): each for module in model.modules() for name, each in module.named_parameters(recurse=False)}
