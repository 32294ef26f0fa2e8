"""Finds the chat template that a user names."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from posttrain.models.loading.checkpoint import explained

# It needs no control token but the model's own end token.
_PLAIN = (
    "{{- bos_token or '' -}}"
    "{%- for message in messages -%}"
    "{{- message.role | capitalize ~ ':\\n' ~ message.content -}}"
    "{{- (eos_token if message.role == 'assistant' else '') ~ '\\n\\n' -}}"
    "{%- endfor -%}"
    "{{- 'Assistant:\\n' if add_generation_prompt else '' -}}"
)


def load_template(source: str | Path) -> Any:
    """From "plain", a Jinja file, Jinja text, or a model whose tokenizer has one."""
    if source == "plain":
        return _PLAIN
    if isinstance(source, str) and ("{{" in source or "{%" in source):
        return source
    with explained("a chat template", source):
        if (path := Path(source).expanduser()).is_file():
            template = path.read_text(encoding="utf-8-sig")
            if "messages" not in template or path.suffix == ".json":
                raise ValueError("expected a Jinja template that writes out `messages`, or the model that has it")
        else:
            template = AutoTokenizer.from_pretrained(str(path), trust_remote_code=False).chat_template
        if not template:
            raise ValueError("its tokenizer has none")
        return template
