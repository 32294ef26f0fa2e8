"""The model in training: its FP32 masters, and the copy that samples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from posttrain.data import Sample
from posttrain.losses import Head
from posttrain.memory import allocate, return_cached_memory
from posttrain.models.backbone import Backbone
from posttrain.models.description import Description
from posttrain.models.head import linear_part, output_layer, probe_head
from posttrain.models.loading import load_model
from posttrain.models.lora import add_lora
from posttrain.models.skeleton import placeholder, put
from posttrain.prefetch import to_device
from posttrain.quant import enable_qat, packed_copy, refresh_packed
from posttrain.quant.indexer import attach_indexer, indexer_loss
from posttrain.quant.selection import is_experts
from posttrain.training.config import TrainingConfig
from posttrain.training.sharding import Root, follow_autocast, recompute_in_backward, sharder, whole
from posttrain.training.world import World

T = TypeVar("T")


def compute_dtype(config: TrainingConfig, device: torch.device) -> torch.dtype:
    return getattr(torch, config.dtype or ("bfloat16" if device.type == "cuda" else "float32"))


def trained(samples: Sequence[Sample], device: torch.device, field: str | None = None) -> Tensor:
    """The samples' trained tokens, or a field's values at them, in the order of the backbone's hidden states."""
    values = [(sample.fields[field] if field else sample.token_ids)[sample.loss_mask] for sample in samples]
    return to_device(torch.cat(values or [torch.zeros(0, dtype=torch.float32 if field else torch.int32)]), device)


def adapt(model: Any, config: TrainingConfig) -> Any:
    """Give a model the adapters or the quantizers that the config asks for. Returns peft's wrapper, if there is one."""
    if config.qat:
        experts = any(map(is_experts, model.modules()))
        if not experts and not config.qat_linears:
            raise ValueError("qat found no MoE experts in the student; name linear layers with qat_linears")
        enable_qat(
            model, experts=experts, linears=config.qat_linears or False, compute="fp8" if config.fp8 else "dequantized"
        )
        if _has_indexer(model):
            attach_indexer(model, loss="sparse")
    return add_lora(model, config.lora_rank, config.lora_targets, config.seed) if config.lora_rank else None


class Student:
    """Dropout is off, so that the model that trains is the model that sampled. All ranks call each method together."""

    def __init__(self, description: Description, config: TrainingConfig, world: World) -> None:
        self.description, self._config, self._world = description, config, world
        self.dtype = compute_dtype(config, world.device)
        # Sharded weights arrive in the compute dtype; whole ones are cast as they are used.
        self._casts = not world.distributed and self.dtype != torch.float32
        self._sampler: Any = None
        shard = sharder(world, self.dtype)

        def take_in(module: nn.Module) -> None:
            if not config.lora_rank:
                for parameter in module.parameters():
                    parameter.requires_grad_(parameter.is_floating_point())
            if config.gradient_checkpointing and not isinstance(module, Root):
                recompute_in_backward(module)
            shard(module)

        self.model, self.peft_model = self._load(torch.float32, world.device, take_in)
        self._root = Root(self.model)
        take_in(self._root)
        self._trains_indexer = config.qat and _has_indexer(self.model)
        self.backbone: Backbone = self.evaluate(partial(Backbone, self.model, world.device))
        found = self.evaluate(partial(probe_head, self.model, world.device))
        self._scale, self._softcap = found.scale, found.softcap

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def head(self) -> Head:
        """Only inside `backward` or `evaluate`."""
        return replace(linear_part(output_layer(self.model)), scale=self._scale, softcap=self._softcap)

    def evaluate(self, function: Callable[[], T]) -> T:
        """Call a function that uses the model, without gradients."""
        results = []
        with torch.no_grad():
            self._run(lambda: results.append(function()))
        if self._world.distributed:
            self._root.reshard()  # type: ignore[operator]
        return results[0]

    def backward(self, samples: Sequence[Sample], loss_of: Callable[[Tensor, Head], Tensor], step_tokens: int) -> None:
        """One forward and backward pass over a group from `backbone.split`, which may be empty.

        `loss_of(hidden, head)` is this group's part of the step's loss. `step_tokens` counts all ranks, with prompts.
        """

        def loss() -> Tensor:
            total = loss_of(self.backbone(samples), self.head())
            if self._trains_indexer:
                lengths = torch.tensor([len(sample) - 1 for sample in samples] or [0])
                real = torch.arange(max(1, int(lengths.max()))) < lengths[:, None]
                total = total + indexer_loss(self.model, real) * (int(lengths.sum()) / step_tokens)
            return total * self._world.size  # FSDP2 averages over ranks

        self._run(loss).backward()

    @contextmanager
    def sampler(self) -> Iterator[Any]:
        """An unsharded model with the current weights, in the compute dtype, and packed under QAT.

        It is the same object each time, and outside this block its weights take no memory.
        """
        config, device = self._config, self._world.device
        if not (config.qat or self._world.distributed or self.dtype != torch.float32):
            yield self.model
            return
        return_cached_memory(device)
        if self._sampler is None:
            self._sampler = packed_copy(self.model, self.dtype) if config.qat else self._load(self.dtype, device)[0]
            for name, buffer in self._sampler.named_buffers():  # a view would keep its base's memory
                owner, _, attribute = name.rpartition(".")
                put(self._sampler.get_submodule(owner), attribute, buffer.data)
        weights = {tensor: name for name, tensor in self._sampler.state_dict(keep_vars=True).items()}
        try:
            for tensor in weights:
                tensor.data = allocate(tensor.shape, tensor.dtype, device, returnable=True)
            if config.qat:
                refresh_packed(self._sampler, self.model)
            else:
                masters = self.model.state_dict()
                for tensor, name in weights.items():
                    tensor.data.copy_(whole(masters[name].to(tensor.dtype)))
            yield self._sampler
        finally:
            for tensor in weights:
                tensor.data = placeholder(tensor, device)
            return_cached_memory(device)

    def _run(self, function: Callable[[], T]) -> T:
        with torch.autocast(self._world.device.type, self.dtype if self._casts else None, enabled=self._casts):
            return self._root(function)

    def _load(
        self, dtype: torch.dtype, device: torch.device, on_layer: Callable[[nn.Module], None] = lambda layer: None
    ) -> tuple[Any, Any]:
        wrappers = []

        def prepare(bare: Any) -> None:
            if self._casts and dtype == torch.float32:
                for experts in filter(is_experts, bare.modules()):
                    follow_autocast(experts)
            wrappers.append(adapt(bare, self._config))

        model = load_model(self.description, dtype, device, prepare=prepare, on_layer=on_layer)
        return model, wrappers[0]


def _has_indexer(model: Any) -> bool:
    return "compressed_sparse_attention" in (getattr(model.config, "layer_types", None) or ())
