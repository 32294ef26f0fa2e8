"""The form in which servers hold the student, and the refusal of a server that holds another.

A server builds its model once. Weights of another form may then be skipped or cast without an error.
"""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple, cast

import torch
from transformers.utils import cached_file

from posttrain.disk import read_json
from posttrain.export.weights import SourceWeights, is_untied
from posttrain.models.loading.quantization import QUANTIZATION_KEYS, config_sections
from posttrain.quant.layouts import native_layout
from posttrain.rollout.servers.replicas import Abilities
from posttrain.training.config import SamplingConfig
from posttrain.training.run import Run

START = PurePath("serving", "start")  # in the run's folder: the model to start servers on, where the source will not do

_MXFP4_METHODS = ("compressed-tensors", "mxfp4", "gpt_oss_mxfp4", "deepseek_v4_fp8")  # as vLLM names them
_DTYPES = ("float32", "bfloat16", "float16")
# Entries of a config that decide the weights' shapes, or what is computed with them.
_STRUCTURE = re.compile(
    r".*_(size|dim|heads|layers|experts|rank|per_tok|theta|eps)|n_(embd|head|layer)|model_type|tie_word_embeddings"
)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


class Form(NamedTuple):
    packed: bool  # in MXFP4, as QAT exports it
    dtype: str


class ServedModel:
    """`reason` says why servers cannot be started on the student's source, if so. They then need `start`."""

    def __init__(self, run: Run) -> None:
        self._run, self._source = run, run.policy.spec
        self._config = cast(SamplingConfig, run.config)
        self.start, self.reason = run.folder.path / START, self._why_source_cannot_serve()
        # SGLang skips most architectures' experts in the compressed-tensors layout, and reports success.
        packed = self._is_released_packed() or (self._config.qat and self._config.engine == "vllm" and self.reason)
        self.start_form = Form(bool(packed), _name(run.policy.dtype))
        # Here, since servers are admitted in the engine's thread, and perhaps while the student trains.
        is_compared = self._config.qat and self._config.servers
        self._packed_config = self.weights(Form(True, self.start_form.dtype)).config_entries() if is_compared else {}

    @property
    def advice(self) -> str:
        return (
            f"start the servers on {self.start}: they cannot take this student's updates otherwise, since {self.reason}"
        )

    def folder(self) -> Path:
        """To start servers on. For a source on the hub, it is in the hub's cache."""
        if self.reason:
            return self.start.absolute()
        weights = self._source.weights
        return Path(cached_file(weights.local_files, "config.json", **weights.hub_options) or "").parent

    def has_start(self) -> bool:
        """An earlier start with the other engine may have left another form."""
        path = self.start / "config.json"
        return path.exists() and bool(_declared_quantization(read_json(path))) == self.start_form.packed

    def weights(self, form: Form) -> SourceWeights:
        layout = native_layout(self._source.config) if form.packed else "dense"
        return SourceWeights(self._run.policy.model, self._source, getattr(torch, form.dtype), layout)

    def form_of(self, server: Abilities) -> Form:
        """What it must be sent, if it can take the student at all."""
        may_pack = self._config.qat and self._config.engine != "sglang"
        packed = self.start_form.packed or (may_pack and server.quantization in _MXFP4_METHODS)
        return Form(packed, server.dtype if server.dtype in _DTYPES else self.start_form.dtype)

    def admit(self, url: str, server: Abilities) -> None:
        """Raises ValueError for a server that someone else has started on another model."""
        if self.reason and server.model and PurePath(server.model).parts[-2:] != START.parts:
            raise ValueError(self.advice)
        stored_as = self._run.policy.dtype if self.reason else self._source.config.dtype
        if server.dtype == "auto" and stored_as in (None, torch.float32):
            dtype = self.start_form.dtype
            raise ValueError(f"SGLang serves a float32 checkpoint in float16; start it with --dtype {dtype}")
        config = _read_config(server.model)
        if server.model and not config:
            self._run.warn(f"{url} holds {server.model}, which cannot be read here to compare it with the student")
        if difference := self._other_structure(config, server) or self._other_quantization(config, server):
            right = self.start if self.reason else self._source.weights.address
            raise ValueError(f"{url} holds {server.model or 'another model'}, {difference}; start it on {right}")

    def _why_source_cannot_serve(self) -> str | None:
        source = self._source.weights
        if source.encoded and not self._is_released_packed():
            return "its source is quantized"
        if source.resized_from is not None:
            return "its adapter changed the size of the vocabulary"
        if is_untied(self._run.policy.model):
            return "its embedding and head are no longer tied"
        if not self._config.starts_servers:
            return None
        if self._config.qat and self._config.engine == "vllm" and not self._is_released_packed():
            return "it samples from packed weights"
        return "its source is at a URL" if "://" in source.source else None

    def _is_released_packed(self) -> bool:
        """gpt-oss's layout packs all experts and nothing else, so every checkpoint in it has the same form."""
        is_gpt_oss = self._config.qat and native_layout(self._source.config) == "gpt-oss"
        return is_gpt_oss and any(key.endswith("_blocks") for key in self._source.weights.stored)

    def _other_structure(self, config: Mapping[str, Any], server: Abilities) -> str | None:
        own = _structure(self._source.config.to_dict()) | _structure(self._source.config_json())
        if is_untied(self._run.policy.model):
            own["tie_word_embeddings"] = False
        served = _structure(config) | _structure(server.config)
        differences = (
            f"whose {key} is {served[key]}, where the student's is {own[key]}"
            for key in sorted(own.keys() & served.keys(), key=lambda key: (key != "model_type", key))
            if served[key] != own[key]
        )
        return next(differences, None)

    def _other_quantization(self, config: Mapping[str, Any], server: Abilities) -> str | None:
        form, declared = self.form_of(server), _declared_quantization(config)
        method = server.quantization or declared.get("quant_method")
        if not form.packed:
            return f"which is quantized ({method}), where the student is not" if method or declared else None
        own = self._packed_config["quantization_config"]
        if server.quantization not in (None, own["quant_method"], *_MXFP4_METHODS):
            return f"which is quantized ({method}), but not in MXFP4"
        if config and _packing(declared) != _packing(own):
            return "in which not the same weights are in MXFP4 as in the student"
        return None


def _read_config(model: str | None) -> dict[str, Any]:
    """Neither server tells its model's config, only a folder or a name on the hub. Empty if that is out of reach."""
    if not model or not (Path(model).is_dir() or _HUB_NAME.fullmatch(model)):
        return {}
    try:
        path = cached_file(model, "config.json")
    except OSError:
        return {}
    return read_json(Path(path)) if path else {}


def _structure(config: Mapping[str, Any]) -> dict[str, Any]:
    """Of the text side. A wrapper's own entries go before those of the model inside it."""
    text = config.get("text_config") or config
    entries = {**(text.get("rope_parameters") or {}), **text, **config}
    return {
        key: value
        for key, value in entries.items()
        if _STRUCTURE.fullmatch(key) and isinstance(value, int | float | str)
    }


def _declared_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    declarations = (section.get(key) for section in config_sections(dict(config)) for key in QUANTIZATION_KEYS)
    return next((declared for declared in declarations if isinstance(declared, dict)), {})


def _packing(declared: Mapping[str, Any]) -> tuple[Any, ...]:
    return declared.get("quant_method"), declared.get("format"), set(declared.get("ignore") or ())


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
