"""Tiny models on disk, with a tokenizer, as users would have them."""

import json
import string

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.tiny_models import tiny_model

TOKENS = [
    "<unk>",
    "<s>",
    "<end>",
    "<user>",
    "<bot>",
    *string.ascii_letters,
    *string.digits,
    *string.punctuation,
    " ",
    "\n",
]
TEMPLATE = (
    "{% for message in messages %}{{ '<user>' if message.role == 'user' else message.role + ':' }}"
    "{{ message.content }}<end>{% endfor %}<bot>{% if enable_thinking %}?{% endif %}"
)


def tiny_tokenizer(tokens=TOKENS, template=TEMPLATE, eos="<end>"):
    """One token per character. It is smaller than the tiny models' heads, whose last rows are so padding."""
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.FixedLength(1), decoders.Fuse()
    core.add_special_tokens(TOKENS[:5])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, pad_token=eos, chat_template=template)


def save_tiny(folder, architecture="llama", seed=0, tokenizer=None, shard_size="1GB", **overrides):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = tiny_model(architecture, **overrides)
    model.save_pretrained(folder, max_shard_size=shard_size)
    if architecture == "qwen3_vl_moe":  # its experts are published as [experts, in, out], which transformers forgets
        for path in folder.glob("*.safetensors"):
            tensors = {key: value.mT if ".experts." in key else value for key, value in load_file(path).items()}
            save_file({key: value.contiguous() for key, value in tensors.items()}, path, {"format": "pt"})
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return folder


def load_as_published(folder, **options):
    """With the class that the config names, which must find all that it needs and nothing else."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model.eval()


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))
