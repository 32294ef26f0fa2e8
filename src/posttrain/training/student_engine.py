"""The engine that samples from the student, here or on servers."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from posttrain import rollout
from posttrain.memory import GIB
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

    @contextmanager
    def current(self) -> Iterator[EngineSource]:
        """With the student's present weights. All ranks enter it together."""
        run = self._run
        if self._config.engine != "local":
            if run.step != self._version:
                self._engine, self._version = update_servers(run, self._config, self._engine, self._kept), run.step
            # Servers do their own balancing, and must get each update once, so one rank speaks to them.
            yield EngineSource(lambda: nullcontext(self._engine), 1)
            return
        with run.student.sampler() as model:
            cache_gb, vocab_size = run.memory.choices.kv_cache / GIB, run.inputs.vocabulary.size
            self._engine = self._engine or rollout.LocalEngine(model, vocab_size, memory_gb=cache_gb, **self._kept)
            self._engine.weights_changed(run.step)
            yield EngineSource(lambda: nullcontext(self._engine), run.world.size)
        counts = self._engine.statistics
        run.gauges |= {"graphs_captured": counts.graphs_captured, "graph_failures": counts.graph_failures}
