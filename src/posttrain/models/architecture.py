"""What a config stands for: transformers' class on the meta device, a wrapper's text side, and the context length."""

import re
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedModel

from posttrain import internals
from posttrain.models.attention.variant import has_softcap

_WRAPPER_PREFIXES = re.compile(r"^((model|language_model|text_model)\\?\.)+")


def source_model(config: Any, dtype: torch.dtype) -> Any:
    """All that a checkpoint with this config is for, towers included."""
    return _on_meta(config, dtype, [AutoModelForMultimodalLM, AutoModelForCausalLM])


def text_model(config: Any, dtype: torch.dtype) -> Any:
    """The causal language model. Where that is a multimodal wrapper's own class, it is left without its towers."""
    model = _on_meta(config, dtype, [AutoModelForCausalLM, AutoModelForMultimodalLM])
    if is_multimodal(model.config):
        if getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all"):
            raise ValueError(f"{config.model_type} reads its prompt in both directions, so it is not a causal model")
        _remove_towers(model)
    return model


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def context_length(config: Any) -> int | None:
    """The most tokens in one sample, or None if the config states no limit."""
    text = config.get_text_config(decoder=True)
    rope = getattr(text, "rope_parameters", None) or {}
    for settings in (rope, *rope.values()):
        # Past this point LongRoPE changes the frequencies of every token in the batch, the cached ones excepted.
        if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
            return settings["original_max_position_embeddings"]
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if not limit or limit < 0:
        return None
    if rope.get("rope_type") == "yarn":  # often switched on without raising the stated limit
        return max(limit, int(rope.get("original_max_position_embeddings", limit) * (rope.get("factor") or 1)))
    return limit


def plain_name(name: str) -> str:
    """A module's or a tensor's name, the same in a wrapper's class as in that of its text side."""
    return _WRAPPER_PREFIXES.sub("", name)


def _on_meta(config: Any, dtype: torch.dtype, families: list[Any]) -> Any:
    family = next((family for family in families if internals.auto_class_takes(family, config)), None)
    if family is None or (family is AutoModelForMultimodalLM and config.is_encoder_decoder):
        raise ValueError(f"{config.model_type} is not a causal language model")
    # Some releases of transformers choose SDPA for such a model, and silently drop the cap.
    options = {"attn_implementation": "eager"} if has_softcap(config.get_text_config()) else {}
    with torch.device("meta"):
        model = family.from_config(deepcopy(config), dtype=dtype, trust_remote_code=False, **options)
    for pattern, kept in internals.dtype_plan(model, dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(kept)
    return model.eval().requires_grad_(False)


def _remove_towers(model: Any) -> None:
    """They stay as plain attributes on the meta device: a model may look at one, and fails if it uses one for text."""
    decoder = model.get_decoder()
    needed = {decoder, model.get_input_embeddings(), model.get_output_embeddings()}
    wrappers = [module for module in model.modules() if module is not decoder and decoder in module.modules()]
    for wrapper in wrappers:
        for name, child in list(wrapper.named_children()):
            if needed.isdisjoint(child.modules()) and list(child.parameters()) and not _embeds_tokens(child):
                vars(wrapper)[name] = internals.own_modules(wrapper).pop(name)
    names = model.state_dict().keys()
    model.all_tied_weights_keys = {name: to for name, to in model.all_tied_weights_keys.items() if name in names}


def _embeds_tokens(module: nn.Module) -> bool:
    """As in Gemma 3n, which looks up some token ids in tables beside the text model's."""
    return not isinstance(module, PreTrainedModel) and any(isinstance(part, nn.Embedding) for part in module.children())
