"""Runs transformers' DeepSeek-V4 on a `Layout`, in place of its masks.

The layout travels down with each layer's arguments, so it is still there when a checkpointed layer runs again. A call
without one is the model's own.
"""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from posttrain.data.packing import Integers
from posttrain.internals import own_modules
from posttrain.models.deepseek_v4.attend import ACCELERATOR_BLOCK_VALUES, CPU_BLOCK_VALUES, has_values
from posttrain.models.deepseek_v4.hyper_connection import hyper_connection
from posttrain.models.deepseek_v4.layer import attention_output
from posttrain.models.deepseek_v4.layout import Layout, row_layout
from posttrain.models.head import last_hidden_states
from posttrain.patching import FastForwards, Forward, Kind, computes_as_its_class, find_patch, patch, without_training
from posttrain.quant.indexer.deepseek_v4 import selector_of

_log = logging.getLogger(__name__)

_MOST_PROBE_TOKENS = 512  # the model's own attention is dense
_PROBED_TENSORS = 4  # in a layer: a hyper-connection's three, and attention's output
_HEADS_WITHOUT_TIES = 16  # an index score is exactly 0 where the ReLU of every head is
_BYTES_PER_BLOCK_VALUE = 24  # the backward pass holds six fp32 tensors of a block's size


class Segments(Protocol):
    paths: list[Integers]  # for each sample, the place in the row of each of its positions
    was_seen: bool


def is_deepseek_v4(model: Any) -> bool:
    return model.config.get_text_config().model_type == "deepseek_v4"


def hidden_states(
    model: Any,
    token_ids: Tensor,
    segments: Segments,
    places: Sequence[Integers] | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """[T, H] for the tokens of a packed row. Compression starts afresh in each sample.

    With a `group`, each of its ranks holds its `places` of the row, and `token_ids` are this rank's. All call this
    together, and all take the backward pass or none. A place that is not in the row is padding.
    """
    places = [np.arange(len(token_ids))] if places is None else places
    layout = row_layout(segments.paths, places, group, token_ids.device)
    accept_layouts(model)
    segments.was_seen = True
    return last_hidden_states(model, token_ids[None], use_cache=False, **layout_inputs(layout)).squeeze(0)


def accept_layouts(model: nn.Module) -> None:
    """In place and for good. The model's other calls stay as they are."""
    for module in model.modules():
        if "attn_hc" in own_modules(module) and find_patch(module, Kind.ATTENTION) is None:
            patch(module, Kind.ATTENTION, _layer)
            patch(module.get_submodule("self_attn"), Kind.ATTENTION, _attention)


def layout_inputs(layout: Layout) -> dict[str, Any]:
    """Keywords for a model that accepts layouts."""
    # Given a dictionary of masks, it builds none. Its own balancing loss would take that for a padding mask.
    unmasked = {"attention_mask": {"sliding_attention": None}, "output_router_logits": False}
    return {"layout": layout, "position_ids": layout.positions[None], **unmasked}


def probe(model: Any, device: torch.device) -> bool:
    """Whether our layers give what the model's own do, from exactly one pass in which each layer runs both."""
    config, vocab_size = model.config.get_text_config(), model.get_input_embeddings().weight.shape[0]
    # Most tokens come after the first compressed entry, and after the window has begun to slide.
    places = np.arange(min(_MOST_PROBE_TOKENS, 4 * max(config.sliding_window, *config.compress_rates.values())))
    layout = row_layout([places], [places], None, device)
    errors: list[Tensor] = []
    layout.errors = errors
    accept_layouts(model)
    with without_training(model.modules()):
        token_ids = (layout.positions[None] * 37 + 11) % vocab_size
        hidden = last_hidden_states(model, token_ids, use_cache=False, layout=layout)
    if not has_values(hidden):
        return True
    coarse = hidden.dtype.itemsize < 4 or torch.is_autocast_enabled(device.type)
    tolerance = 5e-2 if coarse else 1e-4 if hidden.is_cpu else 1e-2  # a GPU may use TF32
    if len(errors) == _PROBED_TENSORS * config.num_hidden_layers and all(float(error) <= tolerance for error in errors):
        return True
    _log.warning("this DeepSeek-V4's layers are not those we know, so its memory grows with the square of a sample")
    return False


def can_share_prefixes(model: nn.Module) -> bool:
    """Not if the indexer often meets ties. How `torch.topk` breaks one depends on the sample that the prefix is in."""
    indexers = [indexer for module in model.modules() if (indexer := own_modules(module).get("indexer"))]
    return all(indexer.num_heads >= _HEADS_WITHOUT_TIES or selector_of(indexer) for indexer in indexers)


def extra_bytes(config: Any, tokens: int, dtype: torch.dtype, device: torch.device) -> int:
    """What one layer takes on a rank beside its own tokens' activations, in a row of `tokens` over all ranks."""
    rate = min((config.compress_rates[kind] for kind in config.layer_types if kind != "sliding_attention"), default=0)
    # The table of entries, its gradient in fp32, and the copies of both that travel.
    table = tokens // rate * (config.head_dim + config.index_head_dim) * (3 * dtype.itemsize + 8) if rate else 0
    return table + _BYTES_PER_BLOCK_VALUE * (CPU_BLOCK_VALUES if device.type == "cpu" else ACCELERATOR_BLOCK_VALUES)


def selection_bytes(config: Any) -> int:
    """For each token: the indexers' choices, which even checkpointed layers keep for the backward pass."""
    return torch.int32.itemsize * config.index_topk * list(config.layer_types).count("compressed_sparse_attention")


def _layer(layer: Any, forward: Forward, /, streams: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if (layout := kwargs.get("layout")) is None:
        return forward(streams, *args, **kwargs)
    if layout.errors is not None:
        ours, own = hyper_connection(layer.attn_hc, streams), type(layer.attn_hc).forward(layer.attn_hc, streams)
        layout.errors += map(_typical_error, ours, own)
    connections = filter(computes_as_its_class, (layer.attn_hc, layer.ffn_hc))
    with FastForwards([(module, partial(hyper_connection, module)) for module in connections]):
        return forward(streams, *args, **kwargs)


def _attention(
    attention: Any,
    forward: Forward,
    /,
    hidden_states: Tensor,
    *args: Any,
    layout: Layout | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    if layout is None:
        return forward(hidden_states, *args, **kwargs)
    rope = kwargs["position_embeddings"][attention.rope_layer_type]
    ours = attention_output(attention, hidden_states, rope, layout)
    if layout.errors is None:
        return ours, None
    own, weights = forward(hidden_states, *args, **kwargs)
    layout.errors.append(_typical_error(ours, own))
    return own, weights


def _typical_error(ours: Tensor, own: Tensor) -> Tensor:
    """The median over tokens, since rounding alone can make the indexer choose another key for one."""
    ours, own = ours.flatten(2).float(), own.flatten(2).float()
    return ((ours - own).norm(dim=2) / own.norm(dim=2).clamp_min(1e-20)).median()
