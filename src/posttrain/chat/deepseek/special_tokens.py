"""Teaches another model's tokenizer, and its embeddings, the tokens of DeepSeek-V4's format."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from posttrain.chat.codec import Codec
from posttrain.chat.controls import BEGIN, CONTROLS, DSML, END, END_THINK, THINK, missing_controls
from posttrain.chat.deepseek.prose import Prose, prose_of, template_with


def add_special_tokens(tokenizer: Any, model: Any = None, *, prose: Prose | None = None) -> list[str]:
    """Changes both in place, and returns the tokens that were new. Call it before wrapping or sharding the model.

    The format's end token becomes the end token of both, and the format becomes the tokenizer's chat template.
    """
    from tokenizers import AddedToken

    known, added, like = tokenizer.get_vocab(), missing_controls(tokenizer), _likes(tokenizer)
    template = template_with(prose or prose_of(tokenizer))  # first, since new tokens would look like DeepSeek's own
    # Decoding that skips special tokens must leave what the parser needs.
    tokens = [AddedToken(name, special=name not in (THINK, END_THINK, DSML), normalized=False) for name in added]
    tokenizer.add_tokens(tokens)
    tokenizer.eos_token, tokenizer.chat_template = str(END), template
    if model is not None:
        rows = model.get_input_embeddings().weight.shape[0]
        ids = {control: tokenizer.convert_tokens_to_ids(str(control)) for control in CONTROLS}
        new = {index: like[control] for control, index in ids.items() if control not in known or index >= rows}
        _add_rows(model, new, trained=min([rows, *new]))
        for config in (model.config.get_text_config(), getattr(model, "generation_config", None)):
            if config is not None:
                config.eos_token_id = ids[END]
    return added


def _likes(tokenizer: Any) -> dict[str, list[int]]:
    """A new token starts out like those that say the same in words, and the two ends like the model's own."""
    codec, ends = Codec(tokenizer), {BEGIN: tokenizer.bos_token_id, END: tokenizer.eos_token_id}
    likes: dict[str, list[int]] = {}
    for place, control in enumerate(CONTROLS):
        ids = []
        with suppress(ValueError):  # a toy vocabulary may have no letters
            ids = codec.encode([" ".join(re.findall("[A-Za-z]+", control.replace("/", "end ")))])
        ids = [index for index in ids if index != tokenizer.unk_token_id] or [place]
        likes[control] = ids if ends.get(control) is None else [ends[control]]
    return likes


def _add_rows(model: Any, like: Mapping[int, list[int]], trained: int) -> None:
    """Each new row lies halfway between the mean row and its likes: distinct, and with a logit that never leads."""
    import torch

    if (size := max(like, default=-1) + 1) > model.get_input_embeddings().weight.shape[0]:
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(size, mean_resizing=False)
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    tables: set[Any] = {getattr(layer, name, None) for layer in layers for name in ("weight", "bias")} - {None}
    with torch.no_grad():
        for table in tables:
            mean = table[:trained].mean(0, dtype=torch.float32)
            for index, others in like.items():
                others = [other for other in others if other < trained]
                table[index] = (mean + table[others].mean(0, dtype=torch.float32)) / 2 if others else mean
