"""The files beside a saved model's weights: the source's own, changed only where training made them untrue."""

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from transformers import GenerationConfig

from posttrain.models.loading.quantization import QUANTIZATION_FILES, config_sections
from posttrain.models.loading.spec import ModelSpec

# Copies of the weights in other formats would still hold the untrained model.
_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".h5", ".msgpack", ".npz", ".ot"}
_WEIGHTS |= {".gguf", ".onnx", ".onnx_data", ".tflite", ".mlmodel", ".nemo"}
_DATA = {".jsonl", ".parquet", ".arrow", ".csv", ".zip", ".tar", ".gz"}  # no part of a model, and perhaps private
_RUN_FILES = {"posttrain.json", "run.json", "metrics.jsonl"}


def fetch_side_files(source: ModelSpec) -> list[PurePosixPath]:
    """All but weights, data sets, hidden files, and subfolders that hold another model or a run."""
    paths = [PurePosixPath(name) for name in source.weights.file_names()]
    foreign = {path.parent for path in paths if _is_weights(path) or path.name in _RUN_FILES} - {PurePosixPath()}
    wanted = [path for path in paths if path.parent not in foreign and not _is_left_out(path)]
    return [path for path in wanted if source.weights.has(str(path))]  # asking downloads it from the hub


def copy_side_files(source: ModelSpec, folder: Path) -> None:
    for path in fetch_side_files(source):
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_bytes(source.weights.read_bytes(str(path)) or b"")


def save_tokenizer_if_changed(tokenizer: Any, source: ModelSpec, folder: Path) -> None:
    """Otherwise the source's files stay: saving rewrites them in a form that older libraries may not read."""
    base = _base_tokenizer(source)
    same_template = base is not None and tokenizer.chat_template == base.chat_template
    same_tokens = base is not None and (tokenizer.eos_token, len(tokenizer)) == (base.eos_token, len(base))
    if same_template and same_tokens and source.adapter is None:
        return
    # `save_pretrained` does not replace these files, and loaders would prefer them to what it writes.
    stale = ["special_tokens_map.json", "added_tokens.json"]
    if not same_tokens:
        stale.append("tekken.json")
    if not same_template:
        stale.append("chat_template.json")
        shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    for name in stale:
        (folder / name).unlink(missing_ok=True)
    tokenizer.save_pretrained(folder)


def write_config(
    source: ModelSpec, folder: Path, trained: Any, dtype: torch.dtype, untied: bool, entries: Mapping[str, Any]
) -> None:
    """`trained` is the model's config, and `entries` declare a quantization."""
    config, name = source.config_json(), str(dtype).removeprefix("torch.")
    config.pop("transformers_weights", None)  # it names a file of the source's weights
    for section in config_sections(config):
        section.update({key: name for key in ("dtype", "torch_dtype") if section.get(key)})
    text = config.get("text_config", config)
    for key in ("vocab_size", "vocab_size_per_layer_input", "eos_token_id"):  # adding tokens changes these
        value = getattr(trained.get_text_config(), key, None)
        if value != getattr(source.config.get_text_config(), key, None):
            text[key] = value
            config.update({key: value} if key in config else {})
    if untied:
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    _write_json(folder / "config.json", config | {"dtype": name, **entries})


def write_generation_config(source: ModelSpec, folder: Path, end_ids: int | Sequence[int]) -> None:
    """As JSON, since transformers loads contradictory sampling settings but will not save them."""
    found = (checkpoint.read_json("generation_config.json") for checkpoint in source.checkpoints)
    settings = next(filter(None, found), None) or GenerationConfig.from_model_config(source.config).to_diff_dict()
    if _as_set(settings.get("eos_token_id")) != _as_set(end_ids):
        settings["eos_token_id"] = end_ids
    _write_json(folder / "generation_config.json", settings)


def _is_weights(path: PurePosixPath) -> bool:
    return PurePosixPath(path.name.removesuffix(".index.json")).suffix in _WEIGHTS


def _is_left_out(path: PurePosixPath) -> bool:
    is_hidden = any(part.startswith(".") for part in path.parts)
    return is_hidden or _is_weights(path) or path.suffix in _DATA or path.name in (*_RUN_FILES, *QUANTIZATION_FILES)


def _base_tokenizer(source: ModelSpec) -> Any:
    """The one that the side files hold. An adapter's base may have none."""
    base = copy(source)
    base.adapter = None
    with suppress(ValueError):
        return base.load_tokenizer()


def _as_set(ids: int | Sequence[int] | None) -> set[int]:
    return {ids} if isinstance(ids, int) else set(ids or ())


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
