"""The engine that samples from the student, here or on servers."""

import os
import shutil
from contextlib import nullcontext
from typing import Any

from posttrain import rollout
from posttrain.training.files import publishing
from posttrain.training.rollouts import EngineSource
from posttrain.training.run import Run
from posttrain.training.sampling_config import SamplingConfig


class StudentEngine:
    def __init__(self, run: Run, config: SamplingConfig, keep_support: int | None, keep_routing: bool) -> None:
        self._run, self._config = run, config
        self._kept: dict[str, Any] = {"keep_support": keep_support, "keep_routing": keep_routing}
        self._engine: Any = None
        self._version: int | None = None

    def current(self) -> EngineSource:
        """With the student's present weights. All ranks call it together."""
        run, is_local = self._run, self._config.engine == "local"
        if run.step != self._version:
            if is_local:
                model = run.student.sampler()
                self._engine = self._engine or rollout.LocalEngine(model, run.inputs.vocabulary.size, **self._kept)
                self._engine.weights_changed(run.step)
            else:
                self._update_servers()
            self._version = run.step
        # Servers do their own balancing, and must get each update once, so one rank speaks to them.
        return EngineSource(lambda: nullcontext(self._engine), run.world.size if is_local else 1)

    def _update_servers(self) -> None:
        run, config = self._run, self._config
        folder = run.folder.path / "serving" / f"step-{run.step:06}"
        with publishing(folder, run.world) as partial:
            run.student.save(partial, run.inputs.end_ids, packed=config.qat)
        with run.world.together():
            if run.world.leads:
                kind = rollout.VLLMEngine if config.engine == "vllm" else rollout.SGLangEngine
                key = os.environ.get("POSTTRAIN_API_KEY")
                self._engine = self._engine or kind(config.servers, api_key=key, model=run.student.model, **self._kept)
                self._engine.update_weights(folder, run.step)
                for older in set(folder.parent.iterdir()) - {folder}:
                    shutil.rmtree(older)
