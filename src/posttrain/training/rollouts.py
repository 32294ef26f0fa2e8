"""A run's sampling: a token log for each rollout batch, kept until a checkpoint covers it."""

import os
import shutil
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from posttrain import rollout
from posttrain.rollout import Engine, LocalEngine, Preempted, Request, Rollout, RolloutClient, WalBusy, WalDamaged
from posttrain.training.config import TrainingConfig
from posttrain.training.files import publishing
from posttrain.training.stopping import StopSignal
from posttrain.training.student import Student
from posttrain.training.world import World


class EngineSource(NamedTuple):
    open: Callable[[], AbstractContextManager[Engine]]
    ranks: int  # how many of the first ranks have the engine


class RolloutLogs:
    """Each folder is named for the last step that needs it and for its number of parts, one to a rank at first.

    A batch that was begun keeps its parts, so that another number of ranks finds every logged token.
    """

    def __init__(self, folder: Path, world: World, stop: StopSignal) -> None:
        self._folder, self._world, self._stop = folder, world, stop

    def generate(self, step: int, name: str, engine: EngineSource, requests: Sequence[Request]) -> list[Rollout]:
        """This rank's share of the rollouts. All ranks pass the same requests, and raise Stopped together."""
        prefix = f"step-{step:06}-{name}-of-"
        begun = [
            int(count) for path in self._folder.glob(f"{prefix}*") if (count := path.name[len(prefix) :]).isdigit()
        ]
        parts = begun[0] if begun else engine.ranks
        rollouts: list[Rollout] = []
        own = (
            range(self._world.rank, min(parts, len(requests)), engine.ranks) if self._world.rank < engine.ranks else ()
        )
        with self._world.together(), suppress(Preempted):
            for part in own:
                rollouts += self._sample(
                    self._folder / f"{prefix}{parts}" / f"part-{part}", engine, requests[part::parts]
                )
        self._stop.check()
        return rollouts

    def release(self, step: int) -> None:
        """Delete the logs that no step after `step` needs."""
        if self._world.leads:
            for path in self._folder.glob("step-*"):
                if int(path.name.split("-")[1]) <= step:
                    shutil.rmtree(path)

    def _sample(self, folder: Path, engine: EngineSource, requests: Sequence[Request]) -> list[Rollout]:
        try:
            with (
                engine.open() as opened,
                RolloutClient(opened, folder) as client,
                self._stop.interrupting(client.preempt),
            ):
                return client.generate(requests)
        except WalDamaged as error:
            raise ValueError(f"{error} Or remove {folder} to sample its rollouts again.") from error
        except WalBusy as error:  # a rank of a killed run may have outlived the first one
            raise OSError(str(error)) from error


class StudentEngine:
    """The engine that samples from the student, here or on servers."""

    def __init__(
        self,
        student: Student,
        config: TrainingConfig,
        world: World,
        folder: Path,
        vocab_size: int,
        end_ids: Collection[int],
    ) -> None:
        self._student, self._config, self._world, self._folder = student, config, world, folder
        self._vocab_size, self._end_ids = vocab_size, end_ids
        self._engine: Any = None
        self._version: int | None = None

    def at_version(self, version: int) -> EngineSource:
        """With the student's present weights, which are those after `version` steps. All ranks call it together."""
        if version != self._version:
            if self._config.engine == "local":
                model = self._student.sampler()
                self._engine = self._engine or LocalEngine(model, self._vocab_size)
                self._engine.weights_changed(version)
            else:
                self._update_servers(version)
            self._version = version
        # Servers do their own balancing, and must get each update once, so one rank speaks to them.
        return EngineSource(
            lambda: nullcontext(self._engine), self._world.size if self._config.engine == "local" else 1
        )

    def _update_servers(self, version: int) -> None:
        folder = self._folder / "serving" / f"step-{version:06}"
        with publishing(folder, self._world) as partial:
            self._student.save(partial, self._end_ids, packed=self._config.qat)
        with self._world.together():
            if self._world.leads:
                kind = rollout.VLLMEngine if self._config.engine == "vllm" else rollout.SGLangEngine
                self._engine = self._engine or kind(self._config.servers, api_key=os.environ.get("POSTTRAIN_API_KEY"))
                self._engine.update_weights(folder, version)
                for older in set(folder.parent.iterdir()) - {folder}:
                    shutil.rmtree(older)
