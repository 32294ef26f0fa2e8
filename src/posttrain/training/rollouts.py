"""A run's sampling: a token log for each rollout batch, kept until a checkpoint covers it."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from posttrain.agents import forget_sandboxes
from posttrain.rollout import Engine, Preempted, RolloutClient, WalBusy, WalDamaged
from posttrain.sandbox import SandboxError
from posttrain.training.stopping import StopSignal
from posttrain.training.world import World

J = TypeVar("J")
T = TypeVar("T")


class EngineSource(NamedTuple):
    open: Callable[[], AbstractContextManager[Engine]]
    ranks: int  # how many of the first ranks have the engine


class RolloutLogs:
    """Each folder is named for the last step that needs it and for its number of parts, one to a rank at first.

    A batch that was begun keeps its parts, so that another number of ranks finds every logged token.
    """

    def __init__(self, folder: Path, world: World, stop: StopSignal, has_agents: bool) -> None:
        self._folder, self._world, self._stop, self._has_agents = folder, world, stop, has_agents

    def share(
        self,
        step: int,
        name: str,
        engine: EngineSource,
        jobs: Sequence[J],
        work: Callable[[RolloutClient, Sequence[J]], list[T]],
    ) -> list[T]:
        """The results of `work` on this rank's share. All ranks pass the same jobs, and raise Stopped together."""
        prefix = f"step-{step:06}-{name}-of-"
        begun = [
            int(count) for path in self._folder.glob(f"{prefix}*") if (count := path.name[len(prefix) :]).isdigit()
        ]
        parts = begun[0] if begun else engine.ranks
        results: list[T] = []
        own = range(self._world.rank, min(parts, len(jobs)), engine.ranks) if self._world.rank < engine.ranks else ()
        with self._world.together(), suppress(Preempted):
            for part in own:
                with self._client(self._folder / f"{prefix}{parts}" / f"part-{part}", engine) as client:
                    results += work(client, jobs[part::parts])
        self._stop.check()
        return results

    def release(self, step: int) -> None:
        """Delete the token logs that no step after `step` needs, and their episodes' trajectory logs."""
        self._delete(lambda last_step: last_step <= step)

    def discard_after(self, step: int) -> None:
        """Delete the logs that end after `step`, so that their rollouts are sampled again."""
        self._delete(lambda last_step: last_step > step)

    def _delete(self, is_chosen: Callable[[int], bool]) -> None:
        covered = [path for path in self._folder.glob("step-*") if is_chosen(int(path.name.split("-")[1]))]
        with self._world.together():  # the token logs hold the sandboxes' names, so they go last
            if self._has_agents and os.environ.get("LOCAL_RANK", "0") == "0":  # each machine has an edge of its own
                try:
                    for path in covered:
                        forget_sandboxes(path)
                except SandboxError as error:
                    raise OSError(str(error)) from error
        if self._world.leads:
            for path in covered:
                shutil.rmtree(path)

    @contextmanager
    def _client(self, folder: Path, engine: EngineSource) -> Iterator[RolloutClient]:
        try:
            with (
                engine.open() as opened,
                RolloutClient(opened, folder, same_model=False) as client,  # the run's record knows its models
                self._stop.interrupting(client.preempt),
            ):
                yield client
        except WalDamaged as error:
            raise ValueError(f"{error} Or remove {folder} to sample its rollouts again.") from error
        except WalBusy as error:  # a rank of a killed run may have outlived the first one
            raise OSError(str(error)) from error
