"""What a model's layers keep for the backward pass and cache for decoding, from passes on the meta device."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import AttentionInterface

from posttrain import internals
from posttrain.internals import TorchDispatchMode, tree_leaves
from posttrain.models import deepseek_v4
from posttrain.models.architecture import context_length
from posttrain.models.attention.packed import Segments
from posttrain.models.attention.variant import has_only_variants
from posttrain.models.decoding.deepseek_v4 import cache_bytes
from posttrain.models.head import last_hidden_states
from posttrain.patching import Forward, Kind, patched

_log = logging.getLogger(__name__)

_IMPLEMENTATION = "posttrain_meta"
_PROBE_TOKENS = 256  # a multiple of the usual chunk sizes and compression rates
# For a model that cannot run without values: what a Llama layer keeps for a token, in units of the model's width.
_USUAL_WIDTHS = 28


class Growth(NamedTuple):
    """Bytes as a function of a micro-batch's size."""

    fixed: float
    per_token: float
    per_pair: float  # of tokens in one sample, for attention that writes out its scores

    def at(self, tokens: float, longest: int) -> float:
        return self.fixed + tokens * (self.per_token + longest * self.per_pair)


class Activations(NamedTuple):
    all_layers: Growth  # kept for the backward pass
    layer_inputs: Growth  # the same under gradient checkpointing
    one_layer: Growth  # the most that one layer keeps
    one_tensor: Growth  # the largest tensor in that
    kv_cache: Growth


def measure_activations(model: Any, layers: Sequence[nn.Module], expands_kv: bool) -> Activations:
    """Of a model on the meta device, in its compute dtype. With `expands_kv`, attention keeps keys for every head."""
    step = min(_PROBE_TOKENS, (context_length(model.config) or 3 * _PROBE_TOKENS) // 3)
    lengths, state = [step, 2 * step, 3 * step], model.get_input_embeddings().weight[0].nbytes
    widths = len(layers) * _USUAL_WIDTHS, len(layers), _USUAL_WIDTHS, 4, 2 * len(layers)
    usual = [Growth(0, count * state, 0) for count in widths]
    try:
        passes = [_trace(model, layers, length, expands_kv) for length in lengths]
    except Exception as error:  # a layer may branch on its values in any way
        _log.info("%s does not run on the meta device, so its activations are guessed: %r", type(model).__name__, error)
        return Activations(*usual)
    fits = np.polynomial.polynomial.polyfit(lengths, passes, 2).T.round(3).clip(0).tolist()
    if deepseek_v4.is_deepseek_v4(model):
        for kept in fits[:2]:  # the probes are too short for the indexer to choose
            kept[1] += deepseek_v4.selection_bytes(model.config)
        fits[-1] = [*cache_bytes(model.config, model.get_input_embeddings().weight.dtype), 0]
    return Activations(*(Growth(*fit) if any(fit) else guess for fit, guess in zip(fits, usual, strict=True)))


class _Layer(NamedTuple):
    output: Any
    saved: list[int]
    kv_cache: int


def _trace(model: Any, layers: Sequence[nn.Module], length: int, expands_kv: bool) -> list[int]:
    """The fields of `Activations` in bytes, for one sample. Only the first layer of each kind runs."""
    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or [None] * len(layers)
    weights = {tensor.untyped_storage() for tensor in model.state_dict().values()}
    kinds: dict[object, _Layer] = {}
    calls: list[tuple[int, _Layer]] = []
    cached: list[int] = []

    def attend(_: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any) -> tuple[Tensor, None]:
        cached.append(key.nbytes + value.nbytes)
        if expands_kv:
            key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
        return _FusedAttention.apply(query, key, value), None

    def run_layer(kind: object, _: nn.Module, forward: Forward, /, *arguments: Any, **options: Any) -> Any:
        if kind not in kinds:
            saved: set[torch.UntypedStorage] = set()
            cached.clear()
            with saved_tensors_hooks(lambda tensor: saved.add(tensor.untyped_storage()), lambda packed: packed):
                output = forward(*arguments, **options)
            kinds[kind] = _Layer(output, [storage.nbytes() for storage in saved - weights], sum(cached))
        calls.append((tree_leaves((arguments, options))[0].nbytes, kinds[kind]))
        return kinds[kind].output

    AttentionInterface.register(_IMPLEMENTATION, attend)
    with ExitStack() as undo, torch.enable_grad(), _WithoutValues():
        if _has_fused_attention(model, config):
            undo.enter_context(internals.using_attention(config, _IMPLEMENTATION))
        for layer, layer_type in zip(layers, layer_types, strict=True):
            kind = layer_type, *((name, weight.shape) for name, weight in layer.named_parameters())
            undo.enter_context(patched(layer, Kind.TRACE, partial(run_layer, kind)))
        token_ids = torch.zeros(length, dtype=torch.long, device="meta")
        if deepseek_v4.is_deepseek_v4(model):
            deepseek_v4.hidden_states(model, token_ids, Segments([length], token_ids.device))
        else:
            last_hidden_states(model, token_ids[None], use_cache=False)
    kept = [sum(layer.saved) for _, layer in calls]
    largest = max(size for layer in kinds.values() for size in layer.saved)
    return [sum(kept), sum(size for size, _ in calls), max(kept), largest, sum(layer.kv_cache for _, layer in calls)]


def _has_fused_attention(model: Any, config: Any) -> bool:
    """SDPA keeps no scores, and neither does the packed attention that stands in for full and sliding layers."""
    if internals.attention_implementation(config) == "sdpa":
        return internals.uses_attention_interface(model)
    return internals.supports_attention_backend(model) and has_only_variants(config)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = query.new_empty(len(query), query.shape[2], query.shape[1], value.shape[3])
        ctx.save_for_backward(query, key, value, output)
        return output


class _WithoutValues(TorchDispatchMode):
    """Answers the calls that meta tensors refuse although the sizes of their results are known."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is internals.ITEM_OP and args[0].is_meta:
            return False if args[0].dtype == torch.bool else 0
        if function is internals.GROUPED_MM_OP:  # its meta kernel takes only bfloat16
            return args[0].new_empty(len(args[0]), args[1].shape[-1])
        return function(*args, **kwargs or {})
