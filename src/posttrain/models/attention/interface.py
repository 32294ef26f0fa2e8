"""Runs a transformers model on a packed row, and finds out whether it can be.

The model gets an attention implementation that is its own `sdpa` or `eager` in every call but ours. In ours, the
place of the mask is taken by the row's boundaries. They travel down with each layer's arguments, so they are still
there when a checkpointed layer runs again in the backward pass.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from posttrain import internals
from posttrain.models import deepseek_v4
from posttrain.models.attention.packed import Segments, packed_attention
from posttrain.models.attention.split import split_attention
from posttrain.models.attention.variant import VARIANT_KEYWORDS, Variant, exact_implementation, has_only_variants
from posttrain.models.head import last_hidden_states, own_hook
from posttrain.patching import without_training

_NAMES = {"sdpa": "posttrain_sdpa", "eager": "posttrain_eager"}
# The further keywords do not change an attention call's result.
_UNDERSTOOD = VARIANT_KEYWORDS | {
    "position_ids",
    "is_causal",
    "return_dict",
    "output_hidden_states",
    "output_router_logits",
}
_PROBE_TOKENS = 16


class _PackedMask:
    def __init__(self, segments: Segments, window: int | None) -> None:
        self.segments, self.window = segments, window


@dataclass
class _Probe:
    """The probe's masks are real ones, so that a model which does more with them than pass them on still runs."""

    segments: Segments
    masks: list[tuple[Tensor, _PackedMask]] = field(default_factory=list)
    understood: list[bool] = field(default_factory=list)  # for each attention call


_ROW: ContextVar[Segments | _Probe | None] = ContextVar("packed_row", default=None)


def packed_hidden_states(model: Any, token_ids: Tensor, segments: Segments) -> Tensor:
    """[T, H], for a model that `probe_packing` has passed."""
    positions, split = segments.positions, segments.split
    if deepseek_v4.is_deepseek_v4(model):
        layout = (None, None) if split is None else (split.places_of, split.group)
        return deepseek_v4.hidden_states(model, token_ids, segments, *layout)
    if split is not None:  # its padding has the last position, by which some models choose their frequencies
        positions = split.own(positions, positions.max())
    return _forward(model, token_ids, positions, segments)


def probe_packing(model: Any, device: torch.device) -> tuple[bool, bool]:
    """Whether samples can share a row, and in it a prefix, from exactly one pass. If not, the model is left as it was.

    The row is [B, A, B], and the two B must agree. A's embeddings are NaN, so a leak shows however faint it is and
    however coarse the dtype. The comparison is for what bypasses them: a use of the ids, or of the place in the row.
    Then comes B's second half once more, as a branch from the first half, and it must agree too.
    """
    if deepseek_v4.is_deepseek_v4(model):
        return (packs := deepseek_v4.probe(model, device)), packs and deepseek_v4.can_share_prefixes(model)
    config, vocab_size = model.config.get_text_config(), model.get_input_embeddings().weight.shape[0]
    other, same = (torch.arange(2 * _PROBE_TOKENS, device=device) * 37 + 11).remainder(vocab_size).chunk(2)
    own = exact_implementation(config)
    is_ours = own in _NAMES or own in _NAMES.values()
    fork = _PROBE_TOKENS // 2 if is_ours else _PROBE_TOKENS
    # Other layers can reach further than a short probe, or refuse a packed row.
    if not (internals.supports_attention_backend(model) and has_only_variants(config)):
        with without_training(model.modules()):  # callers that offload the layers count on the pass
            last_hidden_states(model, same[None], use_cache=False)
        return False, False

    def poison(_: nn.Module, __: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(1, torch.arange(_PROBE_TOKENS, 2 * _PROBE_TOKENS, device=device), torch.nan)

    probe, packs = _Probe(Segments([_PROBE_TOKENS] * 4, device, [0, 0, 0, fork])), False
    try:
        with without_training(model.modules()), own_hook(model.get_input_embeddings().register_forward_hook, poison):
            hidden = _forward(model, torch.cat([same, other, same, same[fork:]]), probe.segments.positions, probe)
        coarse = hidden.dtype.itemsize < 4 or torch.is_autocast_enabled(device.type)
        first = torch.cat([hidden[:_PROBE_TOKENS], hidden[fork:_PROBE_TOKENS]]).float()
        error = (first - hidden[2 * _PROBE_TOKENS :]).norm(dim=-1) / first.norm(dim=-1)
        agrees = (error <= (2e-2 if coarse else 1e-4)).tolist()
        packs = all(agrees[:_PROBE_TOKENS]) and (not is_ours or (bool(probe.understood) and all(probe.understood)))
    finally:
        if not packs:
            internals.set_attention_implementation(config, own)
    return packs, packs and is_ours and all(agrees)


def _forward(model: Any, token_ids: Tensor, positions: Tensor, row: Segments | _Probe) -> Tensor:
    # Flash and flex attention find the boundaries from the positions themselves, and are left alone.
    config = model.config.get_text_config()
    if (own := exact_implementation(config)) in _NAMES:
        internals.set_attention_implementation(config, _NAMES[own])
    inputs: dict[str, Any] = {"position_ids": positions[None], "use_cache": False}
    if getattr(config, "num_kv_shared_layers", 0):  # given a count of logits, even 0, Gemma would slice their masks
        inputs["logits_to_keep"] = slice(None)
    token = _ROW.set(row)
    try:
        return last_hidden_states(model, token_ids[None], **inputs).squeeze(0)
    finally:
        _ROW.reset(token)


def _mask(own: str, **options: Any) -> Any:
    # A compiled graph cannot read a context variable. Under compilation, transformers' dense mask does the work.
    row, window = None if torch.compiler.is_compiling() else _ROW.get(), options.get("local_size")
    if isinstance(row, Segments):
        row.was_seen = True
        return _PackedMask(row, window)
    mask = AttentionMaskInterface()[own](**options)
    if row is not None and isinstance(mask, Tensor) and not options.get("use_vmap"):  # vmap serves custom patterns
        is_sliding = window == getattr(options["config"], "sliding_window", None)
        if (window is None or is_sliding) and "allow_is_bidirectional_skip" not in options:
            row.masks.append((mask, _PackedMask(row.segments, window)))
    return mask


def _attention(
    own: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if not torch.compiler.is_compiling() and isinstance(probe := _ROW.get(), _Probe):
        packed = next((packed for mask, packed in probe.masks if mask is attention_mask), None)
        given = [name for name, option in options.items() if option is not None and option is not False]
        in_line = query.shape[2] == key.shape[2] == probe.segments.tokens
        probe.understood.append(packed is not None and in_line and set(given) <= _UNDERSTOOD)
        attention_mask = packed if probe.understood[-1] else attention_mask
    if not isinstance(attention_mask, _PackedMask):
        return _own_attention(own, module)(module, query, key, value, attention_mask, **options)
    variant = Variant.of_call(query, attention_mask.window, options)
    attend = packed_attention if attention_mask.segments.split is None else split_attention
    return attend(query, key, value, attention_mask.segments, variant), None


def _own_attention(own: str, module: nn.Module) -> Callable[..., Any]:
    if own != "eager":
        return AttentionInterface()[own]
    # Each architecture keeps its eager attention beside its attention class.
    files = (sys.modules[kind.__module__] for kind in type(module).__mro__)
    return next(file.eager_attention_forward for file in files if hasattr(file, "eager_attention_forward"))


for _own, _name in _NAMES.items():
    AttentionInterface.register(_name, partial(_attention, _own))
    AttentionMaskInterface.register(_name, partial(_mask, _own))
