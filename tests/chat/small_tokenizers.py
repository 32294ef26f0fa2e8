"""Small tokenizers of each common kind, with merges that reach across the seams of a conversation."""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from posttrain.chat import add_special_tokens
from tests.chat.conversations import SPELLINGS


def byte_level(template=None, special=(), added=(), eos="<eos>"):
    merges = [("Ċ", "Ċ"), ("t", "h"), ("th", "e"), ("Ġ", "<"), ("<", "/"), (">", "Ċ"), ("Ċ", "a"), ("Ġ", "Ġ")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(list(special))
    core.add_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", eos_token=eos, chat_template=template)


def sentencepiece(template=None, special=()):
    """As Llama 2's: it puts a space before a text, and strips one when it decodes."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    core.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", chat_template=template)


def like_deepseek(template=None):
    """Only its two ends are special; the other control tokens are merely added."""
    return byte_level(template, SPELLINGS[:2], SPELLINGS[2:], eos=SPELLINGS[1])


def extended(tokenizer):
    add_special_tokens(tokenizer)
    return tokenizer


def for_template(template):
    """With the tokens that the template spells. As in Qwen's, those for reasoning and calls are not special."""
    special = re.findall(r"<[|\uff5c][\w▁/]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]", template)
    added = re.findall(r"</?(?:think|tool_call|tool_response)>|</assistant>", template)
    return byte_level(template, sorted(set(special)), sorted(set(added)))
