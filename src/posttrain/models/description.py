"""All that can be known about a model before its weights are read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from posttrain.models.checkpoint import Checkpoint
from posttrain.models.context import context_length
from posttrain.models.errors import explained

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


class Description:
    """A model in a folder, on the hub or at an fsspec URL. For a LoRA adapter, `weights` are its base's."""

    def __init__(self, source: str | Path, storage_options: Mapping[str, Any] | None = None) -> None:
        self.source = str(source)
        self.weights = Checkpoint(source, storage_options)
        self.adapter: Checkpoint | None = None
        if (adapter_config := self.weights.adapter_config) is not None:
            with explained("the base of an adapter", source):
                if not (base := adapter_config.get("base_model_name_or_path")):
                    raise ValueError("adapter_config.json has no base_model_name_or_path")
                if (revision := adapter_config.get("revision")) not in (None, "main") and not Path(base).is_dir():
                    raise ValueError(
                        f"it was trained on revision {revision} of {base}; "
                        "download that to a folder, and name the folder in adapter_config.json"
                    )
                self.adapter, self.weights = self.weights, Checkpoint(base, storage_options)
        with explained("a model", source):
            if not self.weights.has("config.json"):
                raise ValueError("there is no config.json")
            self.config: Any = AutoConfig.from_pretrained(self.weights.local_files, trust_remote_code=False)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [self.weights] if self.adapter is None else [self.adapter, self.weights]

    def content_digest(self) -> str:
        return "+".join(checkpoint.content_digest()[:16] for checkpoint in self.checkpoints)

    @property
    def context_length(self) -> int | None:
        return context_length(self.config)

    def load_tokenizer(self) -> Any:
        with explained("a tokenizer", self.source):
            for checkpoint in self.checkpoints:
                # Without its files, transformers would make up a tokenizer that holds only the special tokens.
                if any(map(checkpoint.has, _TOKENIZER_FILES)):
                    return AutoTokenizer.from_pretrained(checkpoint.local_files, trust_remote_code=False)
            raise ValueError("there are no tokenizer files; save the tokenizer beside the model")

    def end_ids(self, tokenizer: Any) -> set[int]:
        """Every token that ends a reply, by the tokenizer, the config or the generation config."""
        found = [tokenizer.eos_token_id, getattr(self.config.get_text_config(), "eos_token_id", None)]
        with explained("a generation config", self.source):
            found += [(each.read_json("generation_config.json") or {}).get("eos_token_id") for each in self.checkpoints]
        return {each for ids in found for each in (ids if isinstance(ids, list) else [ids]) if each is not None}


def describe_student(source: str | Path) -> Description:
    """Of a model that is to be trained."""
    model = Description(source)
    if getattr(model.config, "quantization_config", None) or model.adapter:
        raise ValueError(f"the student {model.source} is quantized or an adapter; give a model with whole weights")
    return model
