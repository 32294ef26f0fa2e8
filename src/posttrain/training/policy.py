"""The student in training: its fp32 masters under FSDP2 or autocast, and the copy that samples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from posttrain.addresses import Arena
from posttrain.data import Sample
from posttrain.losses import Head
from posttrain.memory import return_cached_memory
from posttrain.models.backbone import Backbone
from posttrain.models.experts_load import ExpertsLoad, check_balancing
from posttrain.models.head import linear_part, output_layer, probe_head
from posttrain.models.loading.meta_model import MetaModel, placeholder, put
from posttrain.models.loading.model import load_model
from posttrain.models.loading.spec import ModelSpec
from posttrain.models.lora import add_lora
from posttrain.models.own_experts import read_own_experts
from posttrain.models.training import autocast_experts, checkpoint_layer
from posttrain.parallel.experts import why_indivisible
from posttrain.parallel.layout import Layout
from posttrain.parallel.mesh import Mesh, fill_gradients_at
from posttrain.prefetch import to_device
from posttrain.quant import enable_qat, packed_copy, refresh_packed
from posttrain.quant.indexer import attach_indexer, indexer_loss
from posttrain.quant.selection import is_experts
from posttrain.training.config import TrainingConfig
from posttrain.training.distributed import World, full_tensor

T = TypeVar("T")


def compute_dtype(config: TrainingConfig, device: torch.device) -> torch.dtype:
    return getattr(torch, config.compute_dtype(device.type))


def layout_of(config: TrainingConfig, ranks: int) -> Layout:
    return Layout(ranks, config.context_parallel, config.expert_parallel, config.replicas)


def trained(samples: Sequence[Sample], device: torch.device, field: str | None = None) -> Tensor:
    """The samples' trained tokens, or a field's values at them, in the order of the backbone's hidden states."""
    if lacking := [sample.id for sample in samples if field and field not in sample.fields]:
        raise ValueError(f"sample {lacking[0]!r} has no field {field!r}")
    values = [(sample.fields[field] if field else sample.token_ids)[sample.loss_mask] for sample in samples]
    return to_device(torch.cat(values or [torch.zeros(0, dtype=torch.float32 if field else torch.int32)]), device)


def adapt(model: Any, config: TrainingConfig) -> Any:
    """Give a model the adapters or the quantizers that the config asks for. Returns peft's wrapper, if there is one."""
    if config.expert_parallel > 1 and (reason := why_indivisible(model, config.expert_parallel)):
        raise ValueError(reason)
    if config.load_balancing:
        check_balancing(model, has_adapters=bool(config.lora_rank))
    if config.qat:
        experts = any(map(is_experts, model.modules()))
        if not experts and not config.qat_linears:
            raise ValueError("qat found no MoE experts in the student; name linear layers with qat_linears")
        compute: Any = "fp8" if config.fp8 else "dequantized"
        enable_qat(model, experts=experts, linears=config.qat_linears or False, compute=compute)
        if _has_indexer(model):
            attach_indexer(model, loss="sparse")
    return add_lora(model, config.lora_rank, config.lora_targets, config.seed) if config.lora_rank else None


def choose_trained(model: nn.Module, part: nn.Module, config: TrainingConfig) -> None:
    """Say which of a part's parameters get gradients. A tied one is frozen by either of its names."""
    frozen = {
        parameter
        for name, parameter in (model.named_parameters(remove_duplicate=False) if config.freeze else ())
        if any(_matches(name, pattern) for pattern in config.freeze)
    }
    for parameter in part.parameters():
        wanted = parameter.requires_grad if config.lora_rank else parameter.is_floating_point()
        parameter.requires_grad_(wanted and parameter not in frozen)
    if part is model:
        names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
        for pattern in config.freeze:
            if not any(_matches(name, pattern) for name in names):
                raise ValueError(f"freeze has {pattern!r}, which matches no parameter; they have names like {names[1]}")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise ValueError("freeze leaves nothing to train")


def _matches(name: str, pattern: str) -> bool:
    """Whether the pattern covers whole parts of the name, anywhere in it."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


class Policy:
    """Dropout is off, so that the model that trains is the model that sampled. All ranks call each method together."""

    def __init__(self, spec: ModelSpec, config: TrainingConfig, world: World) -> None:
        self.spec, self._config, self._world = spec, config, world
        self.dtype = compute_dtype(config, world.device)
        # Sharded weights arrive in the compute dtype; others are cast as they are used.
        self._casts = not world.distributed and self.dtype != torch.float32
        self._sampler: Any = None
        self._sampler_arena = Arena(world.device)
        self.layout = layout_of(config, world.size)
        mesh = Mesh(self.layout, world.device, self.dtype) if world.distributed else None
        self.context = mesh.context if mesh else None  # the ranks that split this one's micro-batches with it
        self.experts_mesh: Any = mesh.experts if mesh else None

        def prepare_layer(model: nn.Module, layer: nn.Module) -> None:
            choose_trained(model, layer, config)
            if config.gradient_checkpointing:
                checkpoint_layer(layer)
            if mesh:
                mesh.shard_layer(layer)

        def regroup(meta_model: MetaModel) -> None:
            is_divided = self.experts_mesh is not None and not why_indivisible(meta_model.model, config.expert_parallel)
            if is_divided and spec.adapter is None:  # an adapter is merged into whole weights
                read_own_experts(meta_model, self.experts_mesh.get_local_rank("expert"), config.expert_parallel)

        self.model, self.peft_model = self._load(torch.float32, prepare_layer, regroup=regroup)
        choose_trained(self.model, self.model, config)
        self._root = _Root(self.model)
        if mesh:
            mesh.shard_root(self._root)
        if self.layout != Layout(world.size):  # one may load for longer than the mesh's own groups would wait
            world.barrier()
        self.experts_load = ExpertsLoad(self.model, config.load_balancing, self.context)
        self._trains_indexer = config.qat and _has_indexer(self.model)
        self.backbone: Backbone = self._without_gradients(partial(Backbone, self.model, world.device))
        found = self._without_gradients(partial(probe_head, self.model, world.device))
        self._scale, self._softcap = found.scale, found.softcap
        if self.context is not None:
            self._without_gradients(partial(self.backbone.split_over, self.context))

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def forward(self, samples: Sequence[Sample], function: Callable[[Tensor, Head, Sequence[Sample]], T]) -> list[T]:
        """Without gradients: `[function(hidden, head, samples)]`, or nothing for an empty micro-batch."""

        def call() -> list[T]:
            hidden = self.backbone.forward(samples)
            return [function(hidden, self._head(), samples)] if samples else []

        return self._without_gradients(call)

    def backward(
        self, samples: Sequence[Sample], loss_of: Callable[[Tensor, Head], Tensor], step_tokens: int, last: bool = True
    ) -> None:
        """One forward and backward pass over a micro-batch. An empty one only keeps this rank in step with the others.

        `loss_of(hidden, head)` is its part of the step's loss. `step_tokens` counts all ranks, with prompts. Replicas
        exchange their gradients only in the `last` of a batch's passes.
        """

        def loss() -> Tensor:
            with self.experts_load.watching():
                hidden, head = self.backbone.forward(samples), self._head()
            balance = self.experts_load.count(self.backbone.paths, step_tokens)
            if self._world.distributed:  # a loss need not use the head
                embedding = set(self.model.get_input_embeddings().parameters())
                fill_gradients_at(hidden, set(output_layer(self.model).parameters()) - embedding)
            total = loss_of(hidden, head) if samples else torch.zeros(())
            if self._world.distributed or not total.requires_grad:  # other ranks' backward passes wait for this one's
                used = [hidden] if total.requires_grad else [hidden, head.weight, head.bias]
                total = sum((tensor[:0].sum().float() for tensor in used if tensor is not None), total)
            if balance is not None:
                total = total + balance
            if self._trains_indexer:
                lengths = torch.tensor([len(sample) - 1 for sample in samples] or [0])
                real = torch.arange(max(1, int(lengths.max()))) < lengths[:, None]
                total = total + indexer_loss(self.model, None if self.backbone.packs else real, "sum") / step_tokens
            return total

        if self.layout.replicas > 1:
            self._root.set_requires_all_reduce(last)  # type: ignore[operator]
        self._run(loss).backward()

    @contextmanager
    def sampler(self) -> Iterator[Any]:
        """An unsharded model with the current weights, in the compute dtype, and packed under QAT.

        It is the same object each time, at the same addresses, and outside this block its weights take no memory.
        """
        config, device = self._config, self._world.device
        if not (config.qat or self._world.distributed or self.dtype != torch.float32):
            yield self.model
            return
        return_cached_memory(device)
        if self._sampler is None:
            self._sampler = packed_copy(self.model, self.dtype) if config.qat else self._load(self.dtype)[0]
            for name, buffer in self._sampler.named_buffers():  # a view would keep its base's memory
                owner, _, attribute = name.rpartition(".")
                put(self._sampler.get_submodule(owner), attribute, buffer.data)
        weights = {tensor: name for name, tensor in self._sampler.state_dict(keep_vars=True).items()}
        try:
            blanks = self._sampler_arena.allocate([(tensor.shape, tensor.dtype) for tensor in weights])
            for tensor in weights:
                tensor.data = blanks.pop(0)  # no reference stays here, or the memory would outlast the block
            if config.qat:
                refresh_packed(self._sampler, self.model)
            else:
                masters = self.model.state_dict()
                for tensor, name in weights.items():
                    tensor.data.copy_(full_tensor(masters[name].to(tensor.dtype)))
            yield self._sampler
        finally:
            for tensor in weights:
                tensor.data = placeholder(tensor, device)
            return_cached_memory(device)

    def _head(self) -> Head:
        return replace(linear_part(output_layer(self.model)), scale=self._scale, softcap=self._softcap)

    def _without_gradients(self, function: Callable[[], T]) -> T:
        with torch.no_grad():
            result = self._run(function)
        if self._world.distributed:
            self._root.reshard()  # type: ignore[operator]
        return result

    def _run(self, function: Callable[[], T]) -> T:
        with torch.autocast(self._world.device.type, self.dtype if self._casts else None, enabled=self._casts):
            return self._root(function)

    def _load(
        self, dtype: torch.dtype, on_layer: Callable[..., None] = lambda model, layer: None, **options: Any
    ) -> tuple[Any, Any]:
        """The model, and peft's wrapper of it."""
        models, wrappers = [], []

        def prepare(bare: Any) -> None:
            if self._casts and dtype == torch.float32:
                for experts in filter(is_experts, bare.modules()):
                    autocast_experts(experts)
            models.append(bare)
            wrappers.append(adapt(bare, self._config))

        model = load_model(
            self.spec,
            dtype,
            self._world.device,
            prepare=prepare,
            on_layer=lambda layer: on_layer(models[0], layer),
            **options,
        )
        return model, wrappers[0]


def _has_indexer(model: Any) -> bool:
    return "compressed_sparse_attention" in (getattr(model.config, "layer_types", None) or ())


class _Root(nn.Module):
    """Its forward pass is any function. Under FSDP2 the embedding and the head are whole while that runs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], T]) -> T:
        return function()
