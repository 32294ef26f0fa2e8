"""Sends the student's weights to the servers that sample from it, in the form that they were started on.

A server builds its model once. Weights of another form may then be skipped or cast without an error.
"""

import os
import shutil
from pathlib import Path, PurePath
from typing import Any

import torch

from posttrain import rollout
from posttrain.export import is_untied
from posttrain.quant.layouts import native_layout
from posttrain.training.checkpoints import export
from posttrain.training.config import SamplingConfig
from posttrain.training.run import Run
from posttrain.training.run_folder import publishing

_START = ("serving", "start")  # in the run's folder: the model to start servers on, where the source will not do
_MXFP4_METHODS = ("compressed-tensors", "mxfp4", "gpt_oss_mxfp4", "deepseek_v4_fp8")  # as vLLM names them


def update_servers(run: Run, config: SamplingConfig, engine: Any, kept: dict[str, Any]) -> Any:
    """All ranks call it together. The first gets the engine, which is made if `engine` is None."""
    start, reason = run.folder.path.joinpath(*_START), _why_source_cannot_serve(run, config)
    # SGLang skips most architectures' experts in the compressed-tensors layout, and reports success.
    packed = config.qat and (_is_packed_like_export(run) or (config.engine == "vllm" and reason is not None))
    if reason and run.world.max(not start.exists()):
        _save(run, start, packed)
    with run.world.barrier_after():
        if run.world.is_main:
            engine = engine or _connect(run, config, kept, start if reason else None, reason)
            if config.qat and not packed and hasattr(engine, "abilities"):  # the user's own engine may have none
                packed = engine.abilities().quantization in _MXFP4_METHODS

    folder = start.with_name(f"step-{run.step:06}")
    _save(run, folder, bool(run.world.max(packed)))
    with run.world.barrier_after():
        if run.world.is_main:
            engine.update_weights(folder, run.step)
            for older in set(folder.parent.iterdir()) - {folder, start}:
                shutil.rmtree(older)
    return engine


def _why_source_cannot_serve(run: Run, config: SamplingConfig) -> str | None:
    source = run.policy.spec.weights
    if source.encoded and not (config.qat and _is_packed_like_export(run)):
        return "its source is quantized"
    if source.resized_from is not None:
        return "its adapter changed the size of the vocabulary"
    return "its embedding and head are no longer tied" if is_untied(run.policy.model) else None


def _is_packed_like_export(run: Run) -> bool:
    """gpt-oss's layout packs all experts and nothing else, so every checkpoint in it has the same form."""
    source = run.policy.spec
    return native_layout(source.config) == "gpt-oss" and any(key.endswith("_blocks") for key in source.weights.stored)


def _connect(run: Run, config: SamplingConfig, kept: dict[str, Any], start: Path | None, reason: str | None) -> Any:
    source = run.policy.spec
    kind = rollout.VLLMEngine if config.engine == "vllm" else rollout.SGLangEngine
    padding_ids = range(run.dataset.vocabulary.size, source.config.get_text_config().vocab_size)
    key = os.environ.get("POSTTRAIN_API_KEY")
    engine = kind(config.servers, api_key=key, model=run.policy.model, padding_ids=padding_ids, **kept)
    advice = f"start the servers on {start}: they cannot take this student's updates otherwise, since {reason}"
    try:
        server = engine.abilities()
        if start and server.model and PurePath(server.model).parts[-2:] != _START:
            raise ValueError(advice)
        if server.dtype == "auto" and (run.policy.dtype if start else source.config.dtype) in (None, torch.float32):
            dtype = str(run.policy.dtype).removeprefix("torch.")
            raise ValueError(f"SGLang serves a float32 checkpoint in float16; start it with --dtype {dtype}")
    except (OSError, ValueError) as error:
        engine.close()
        if start and isinstance(error, OSError):
            raise OSError(f"{error}; {advice}") from error
        raise
    return engine


def _save(run: Run, folder: Path, packed: bool) -> None:
    with publishing(folder, run.world) as new:
        export("model-mxfp4" if packed else "model", new, run.policy, run.dataset, run.policy.dtype, run.world)
