"""Sends the student's weights to the servers that sample from it."""

import os
import shutil
from typing import Any

from posttrain import rollout
from posttrain.training.export import export
from posttrain.training.files import publishing
from posttrain.training.run import Run
from posttrain.training.sampling_config import SamplingConfig


def update_servers(run: Run, config: SamplingConfig, engine: Any, kept: dict[str, Any]) -> Any:
    """All ranks call it together. The first gets the engine, which is made if `engine` is None."""
    folder = run.folder.path / "serving" / f"step-{run.step:06}"
    with publishing(folder, run.world) as partial:
        export("model-mxfp4" if config.qat else "model", partial, run.student, run.inputs, config, run.world)
    with run.world.together():
        if run.world.leads:
            kind = rollout.VLLMEngine if config.engine == "vllm" else rollout.SGLangEngine
            key = os.environ.get("POSTTRAIN_API_KEY")
            engine = engine or kind(config.servers, api_key=key, model=run.student.model, **kept)
            engine.update_weights(folder, run.step)
            for older in set(folder.parent.iterdir()) - {folder}:
                shutil.rmtree(older)
    return engine
