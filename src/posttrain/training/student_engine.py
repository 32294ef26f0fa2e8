"""The engine that samples from the student, here or on servers."""

from contextlib import nullcontext
from typing import Any

from posttrain import rollout
from posttrain.training.rollouts import EngineSource
from posttrain.training.run import Run
from posttrain.training.sampling_config import SamplingConfig
from posttrain.training.serving import update_servers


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
                self._engine = update_servers(run, self._config, self._engine, self._kept)
            self._version = run.step
        # Servers do their own balancing, and must get each update once, so one rank speaks to them.
        return EngineSource(lambda: nullcontext(self._engine), run.world.size if is_local else 1)
