"""Records which experts a transformers MoE model chooses, and makes it choose them again.

A MoE layer is a module with a child `experts` that is called with each token's experts. Replay answers the router's
own `topk` with the given choice, so the model computes and normalises the gate weights in its own way.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.module_tracker import ModuleTracker

from posttrain.internals import CHECKPOINT_FUNCTIONS, active_checkpoints, own_buffers, own_modules
from posttrain.patching import Forward, Kind, patched
from posttrain.prefetch import to_device


class MoELayer(NamedTuple):
    name: str
    experts: nn.Module
    router: nn.Module  # or the MoE layer itself, if it has none
    chooser: nn.Module  # the choice is made during its forward
    parents: tuple[nn.Module, ...]  # from the model down to the MoE layer; any of them may checkpoint it
    size: int  # the number of experts; 0 where they do not say
    hashed: bool  # the token id alone decides


def has_routing(model: nn.Module) -> bool:
    """Whether the model has MoE layers."""
    return bool(moe_layers(model))


def routed_depths(model: nn.Module) -> list[int]:
    """For each MoE layer, the index of the decoder layer that holds it."""
    return [int(re.findall(r"\.(\d+)\b", f".{layer.name}")[0]) for layer in _required_layers(model)]


class Recorder:
    """Made once for a model, to record any number of its forward passes."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = _required_layers(model)

    def __call__(self, forward: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        """The result of one forward pass, and its routing: int16 [tokens, MoE layers, experts per token].

        Nothing waits for the device, so it can be part of a CUDA graph.
        """
        seen: list[Tensor] = []

        def note(layer: MoELayer, _: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            seen.append(_chosen(layer, arguments, options))

        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(layer.experts.register_forward_pre_hook(partial(note, layer), with_kwargs=True))
            result = forward()
        if len(seen) != len(self._layers) or len({chosen.shape for chosen in seen}) > 1:
            raise ValueError(
                "routing is recorded only where each MoE layer runs once, on all tokens, with as many experts for each"
            )
        return result, torch.stack(seen, 1).to(torch.int16)


def probe_routing(model: nn.Module, forward: Callable[[], Tensor]) -> tuple[int, int]:
    """MoE layers and experts per token, from two passes. Raises ValueError unless they can be recorded and replayed."""
    recorder = Recorder(model)
    try:
        _, routing = recorder(forward)
        with replay_routing(model, routing.roll(1, 0)):
            forward()
    except ValueError as error:
        raise ValueError(f"{error}. grpo trains such a model with --no-replay-routing") from error
    return routing.shape[1], routing.shape[2]


@contextmanager
def replay_routing(model: nn.Module, routing: Tensor) -> Iterator[None]:
    """In one forward pass, send the tokens to the experts in `routing` [tokens, MoE layers, experts per token].

    The tokens are the pass's, flattened, padding included. Where a token's entry for a layer holds -1, the router
    chooses. A layer that turns out not to follow raises ValueError. A checkpointed layer keeps this routing for its
    recomputation, whenever that happens; a call of `checkpoint` that is your own needs `checkpoint_contexts`.
    """
    layers = _required_layers(model)
    _check(routing, layers)
    routing = to_device(routing, next(model.parameters()).device)
    with _Region(dict(zip(layers, routing.unbind(1), strict=True))):
        yield


def checkpoint_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """The `context_fn` for `torch.utils.checkpoint`, with which a recomputation gets the routing of its own pass."""
    region = _Region({})
    return region, region


class _Region:
    """A block of `replay_routing`, or what one checkpoint covers. Entering it forces the layers in `routing`.

    A checkpoint's is empty at first. The layers that are forced while it runs add themselves, for its recomputation.
    """

    def __init__(self, routing: dict[MoELayer, Tensor]) -> None:
        self._routing, self._outer, self._checkpoints_outside = routing, _REGION.get(), active_checkpoints()
        self._exits: list[ExitStack] = []

    def __enter__(self) -> None:
        self._checkpoints_inside = active_checkpoints()
        with ExitStack() as stack:
            stack.callback(_REGION.reset, _REGION.set(self))
            for layer, wanted in self._routing.items():
                force = _Force(layer, wanted, self)
                stack.enter_context(patched(layer.chooser, Kind.ROUTING, force.run))
                stack.enter_context(layer.experts.register_forward_pre_hook(force.confirm, with_kwargs=True))
                _adopt_checkpoints(layer, stack)
            self._exits.append(stack.pop_all())

    def __exit__(self, *_: object) -> None:
        self._exits.pop().close()

    def hand_down(self, layer: MoELayer) -> None:
        """Give the layer's routing to each checkpoint between this region and the caller."""
        region, checkpoints = _REGION.get() or self, active_checkpoints()
        while checkpoints == region._checkpoints_inside:
            if region is self:
                return
            region._routing[layer] = self._routing[layer]
            region, checkpoints = region._outer or self, region._checkpoints_outside
        raise ValueError(
            f"{layer.name} runs in a checkpoint that would recompute it without its routing; call it with "
            "use_reentrant=False and context_fn=posttrain.models.routing.checkpoint_contexts"
        )


_REGION: ContextVar[_Region | None] = ContextVar("routing_region", default=None)


def _adopt_checkpoints(layer: MoELayer, undo: ExitStack) -> None:
    """transformers and torch's `checkpoint_wrapper` call `checkpoint` themselves, perhaps in the reentrant mode."""
    for attributes, name in product(map(vars, layer.parents), CHECKPOINT_FUNCTIONS):
        if (own := attributes.get(name)) and getattr(own, "func", None) is not _checkpoint_as_region:
            undo.callback(attributes.update, {name: own})
            attributes[name] = partial(_checkpoint_as_region, own)


def _checkpoint_as_region(checkpoint: Forward, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    region = _Region({})

    def run(*args: Any, **kwargs: Any) -> Any:
        with region:
            return function(*args, **kwargs)

    return checkpoint(run, *args, **kwargs)


class _Force(TorchFunctionMode):
    """Active from the start of a layer's chooser until its experts are called."""

    def __init__(self, layer: MoELayer, wanted: Tensor, region: _Region) -> None:
        super().__init__()
        self._layer, self._wanted, self._region = layer, wanted, region
        self._scope, self._choosing, self._is_for_backward = ExitStack(), False, ModuleTracker().is_bw
        self._given: Tensor | None = None

    def run(self, _: nn.Module, forward: Forward, /, *arguments: Any, **options: Any) -> Any:
        if ModuleTracker().is_bw and not self._is_for_backward:  # recomputes an earlier pass, which was not forced
            return forward(*arguments, **options)
        self._region.hand_down(self._layer)
        with self._scope:
            self._scope.enter_context(self)
            self._choosing, self._checkpoints = True, active_checkpoints()
            return forward(*arguments, **options)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.masked_fill, Tensor.masked_fill) and len(args) > 1 and self._scores_experts(args[1]):
            # Routing by groups hides the other groups' scores, which some models then use as gate weights.
            wanted, known = self._on(args[1].device)
            mask = args[1].reshape(len(wanted), -1)
            mask = mask.scatter(1, wanted.clamp(min=0), False).where(known, mask)
            args = (args[0], mask.view_as(args[1]), *args[2:])
        result = func(*args, **kwargs)
        if func not in (torch.topk, Tensor.topk) or not self._scores_experts(scores := (*args, kwargs.get("input"))[0]):
            return result
        if result.indices.shape != (*scores.shape[:-1], self._wanted.shape[1]):
            return result
        if active_checkpoints() != self._checkpoints:
            raise ValueError(
                f"a checkpoint inside {self._layer.name} would recompute it without its routing; "
                "checkpoint the call of that module, or its decoder layer"
            )
        wanted, known = self._on(scores.device)
        self._given = wanted.where(known, result.indices.reshape_as(wanted)).view_as(result.indices)
        return torch.return_types.topk((scores.gather(-1, self._given), self._given))

    def confirm(self, _: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if not self._choosing:
            return
        self._scope.close()
        layer, given, self._given, self._choosing = self._layer, self._given, None, False
        chosen = _chosen(layer, arguments, options)
        if chosen.shape != self._wanted.shape:
            raise ValueError(
                f"routing has {len(self._wanted)} tokens with {self._wanted.shape[1]} experts each, "
                f"but {layer.name} routes {len(chosen)} tokens to {chosen.shape[1]}"
            )
        # Comparing addresses spares a wait for the device.
        follows = given is not None and (given.data_ptr() == chosen.data_ptr() or given.view_as(chosen).equal(chosen))
        if not (follows or layer.hashed):
            raise ValueError(f"routing cannot be replayed: {layer.name} does not choose by a top-k over its experts")

    def _scores_experts(self, values: object) -> bool:
        count = self._layer.size
        return (
            isinstance(values, Tensor) and values.shape[-1:] == (count,) and values.numel() == len(self._wanted) * count
        )

    def _on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        wanted = self._wanted.to(device, torch.long, memory_format=torch.contiguous_format)
        return wanted, (wanted >= 0).all(1, keepdim=True)


def moe_layers(model: nn.Module) -> list[MoELayer]:
    layers = []
    for name, block in model.named_modules():
        if (experts := own_modules(block).get("experts")) is None:
            continue
        router = own_modules(block).get("router") or own_modules(block).get("gate") or block
        # Some decoder layers hold their experts themselves, and their checkpoint would not include a wrapper.
        chooser = router if hasattr(block, "gradient_checkpointing") else block
        counts = (vars(part).get(key) for part in experts.modules() for key in ("total_experts", "num_experts"))
        hashed = any("tid2eid" in own_buffers(part) for part in router.modules())
        path = name.split(".")
        parents = tuple(model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1))
        layers.append(MoELayer(name, experts, router, chooser, parents, next(filter(None, counts), 0), hashed))
    return layers


def _required_layers(model: nn.Module) -> list[MoELayer]:
    if not (layers := moe_layers(model)):
        raise ValueError(f"{type(model).__name__} has no MoE layers, so it has no routing to record or replay")
    return layers


def chosen_experts(arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
    """[tokens, experts per token], from the arguments of a layer's experts."""
    for value in (*arguments, *options.values()):
        if isinstance(value, Tensor) and value.ndim > 1 and value.dtype in (torch.int32, torch.int64):
            return value.flatten(0, -2)
    return None


def _chosen(layer: MoELayer, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    if layer.size and (chosen := chosen_experts(arguments, options)) is not None:
        return chosen
    raise ValueError(f"routing cannot be recorded or replayed: {layer.name} does not hand its experts their indices")


def _check(routing: Tensor, layers: Sequence[MoELayer]) -> None:
    """On CUDA, an index past the experts would end the process."""
    if routing.ndim != 3 or routing.shape[1] != len(layers) or routing.is_floating_point():
        raise ValueError(
            f"routing must hold integers [tokens, {len(layers)} MoE layers, experts per token], "
            f"got {routing.dtype} {list(routing.shape)}"
        )
    for layer, largest in zip(layers, routing.amax((0, 2)).tolist() if routing.numel() else (), strict=False):
        if largest >= layer.size > 0:
            raise ValueError(f"routing names expert {largest}, but {layer.name} has {layer.size}")
