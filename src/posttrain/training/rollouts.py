"""Samples the student's replies on a token log for each rollout batch, which is kept until a checkpoint covers it."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from posttrain import rollout
from posttrain.agents import Task, run_agents
from posttrain.disk import json_checksum, read_json, write_atomically
from posttrain.memory import GIB
from posttrain.models.routing import has_routing
from posttrain.rollout import Engine, Preempted, Request, RolloutClient, WalBusy, WalDamaged
from posttrain.training.config import SamplingConfig, support_width
from posttrain.training.metrics import say
from posttrain.training.prompts import Job, Prompts, Trajectory
from posttrain.training.rewards import Rewards, trainer_state
from posttrain.training.run import Run
from posttrain.training.serving import update_servers

Play = Callable[[RolloutClient, Sequence[Job]], list[Trajectory]]

_STUDENT = "student"  # the name of the logs that are trained on
_SAVED_FORMAT = 1
_GRAPH_COUNTS = ("graphs_captured", "graph_failures")


class Rollouts:
    """All ranks call each method together, and each gets its share of the trajectories. A group stays on one rank.

    Args:
        engine: by default the one that the config names. A function is given a model with the student's weights, and
            makes an engine of it. An engine with `update_weights` gets the weights as a folder, as servers do.
        play: `play(client, jobs)` gives the jobs' trajectories, in place of one reply or the agent loop. It is run
            again after a kill, and the log then answers the same requests with the same tokens.
        group_size: how often each prompt is sampled.
        top_k, top_p: cut the distribution. The samples then have the field "support".
        keep_routing: give a mixture of experts' samples the field "routing", which training replays.
    """

    def __init__(
        self,
        run: Run,
        *,
        engine: Engine | Callable[[Any], Engine] | None = None,
        play: Play | None = None,
        rewards: Rewards | None = None,
        group_size: int = 1,
        top_k: int | None = None,
        top_p: float = 1.0,
        keep_routing: bool = False,
    ) -> None:
        if not isinstance(run.dataset, Prompts):
            raise ValueError("rollouts need a run that was opened on the result of read_prompts")
        self._run, self._prompts, self._config = run, run.dataset, cast(SamplingConfig, run.config)
        if self._config.batch_size % group_size:
            raise ValueError(f"batch_size ({self._config.batch_size}) must be a multiple of group_size ({group_size})")
        self._play, self._rewards, self._group_size = play or self.play, rewards, group_size
        self._top_k, self._top_p = support_width(top_k, top_p), top_p
        keep_routing = keep_routing and has_routing(run.policy.model)
        self._kept: dict[str, Any] = {"keep_support": self._top_k, "keep_routing": keep_routing}
        is_made = hasattr(engine, "submit") and not isinstance(engine, type)
        self._engine: Any = engine if is_made else None
        self._make_engine: Any = None if is_made else engine or self._local_engine
        self._has_servers = hasattr(self._engine, "update_weights") or (not engine and self._config.engine != "local")
        self._served_step: int | None = None  # whose weights the servers have
        self._sampled_until = 0  # the last step of the latest rollout batch
        self._teacher_engines: dict[str, Engine] = {}

    def are_due(self, step: int) -> bool:
        """Whether `generate` has yet to be called, since this start, for the rollout batch that `step` is in."""
        return step >= self._sampled_until

    def jobs(self, step: int) -> list[Job]:
        """Those of all ranks, for the `steps_per_rollout` steps of the rollout batch that `step` is in."""
        steps, per_step = self._config.steps_per_rollout, self._config.batch_size // self._group_size
        drawn = self._prompts.shuffled((step - step % steps) * per_step, steps * per_step)
        return [job for id, number in drawn for job in self._group(id, number, self._group_size)]

    def generate(self, step: int, jobs: Sequence[Job] | None = None) -> list[Trajectory]:
        """For `jobs(step)`, or some of them. With `rewards`, each is scored once, however often the run resumes."""
        self._sampled_until, steps = self._last_step(step), self._config.steps_per_rollout
        with self._run.timed("rollout", steps):
            return self._from_student(step - step % steps, _STUDENT, self.jobs(step) if jobs is None else jobs)

    def held_out(self) -> list[Trajectory]:
        """With the same seeds every time, so that a change in a result is the student's."""
        ids = (f"held-out-seed{self._config.seed}-{index}" for index in range(len(self._prompts.held_out)))
        jobs = [self._group(id, number, 1)[0] for id, number in zip(ids, self._prompts.held_out, strict=True)]
        # The log is named for its content, since held-out prompts may change between starts.
        content = zlib.crc32(b"".join(self._prompts.items[job.number].token_ids.tobytes() + b"|" for job in jobs))
        return self._from_student(self._run.step, f"eval{content:08x}", jobs)

    def from_teacher(self, step: int, teacher: str, jobs: Sequence[Job]) -> list[Trajectory]:
        """One reply each from that teacher, which reads its own prompt and must fit on the device whole."""

        def play(client: RolloutClient, own: Sequence[Job]) -> list[Trajectory]:
            prompts = (job.prompt.teacher_ids.get(teacher, job.prompt.token_ids).tolist() for job in own)
            requests = [replace(job.request, prompt_ids=ids) for job, ids in zip(own, prompts, strict=True)]
            return [Trajectory(job, [turn]) for job, turn in zip(own, client.generate(requests), strict=True)]

        if not jobs:
            return []
        run, log = self._run, f"teacher{sorted(self._prompts.teachers).index(teacher)}"
        with run.timed("rollout", self._config.steps_per_rollout), run.teachers.full_model(teacher) as model:
            engine = self._teacher_engines.get(teacher) or self._local_engine(model, is_teacher=True)
            if run.teachers.is_resident(teacher):
                self._teacher_engines[teacher] = engine
            return self._play_logged(self._last_step(step), log, engine, run.world.size, jobs, play)

    def play(self, client: RolloutClient, jobs: Sequence[Job]) -> list[Trajectory]:
        """The default: one reply, or for an agent's prompt an episode in a sandbox."""
        plain, agents = ([job for job in jobs if job.prompt.is_agent == is_agent] for is_agent in (False, True))
        turns = client.generate(job.request for job in plain)
        trajectories = [Trajectory(job, [turn]) for job, turn in zip(plain, turns, strict=True)]
        if agents:
            prompts = self._prompts
            episodes = run_agents(client, prompts.chat, list(map(_task, agents)), prompts.agents, prompts.tools)
            for job, episode in zip(agents, episodes, strict=True):
                trajectories.append(Trajectory(job, episode.turns, episode))
            if not self._rewards and (errors := [episode.error for episode in episodes if episode.error]):
                say(f"warning: {len(errors)} episodes were cut short, the first by: {errors[0]}")
        return trajectories

    def save(self, step: int, name: str, values: Mapping[str, Any]) -> None:
        """Keep this rank's values, as JSON, beside the tokens of the rollout batch that `step` is in.

        It is for what a resumed run could not compute the same again. A rank may call it alone.
        """
        if not values:  # ranks with no keys would write the same file
            return
        text = json.dumps({"format": _SAVED_FORMAT, "crc32": json_checksum(values), "values": values})
        if not (folders := self._logs(self._last_step(step), _STUDENT)):
            raise ValueError(f"step {step} has no token log to save {name!r} beside; call generate first")
        write_atomically(folders[0] / f"{name}-{json_checksum(sorted(values)):08x}.json", text)

    def saved(self, step: int, name: str) -> dict[str, Any]:
        """What all ranks gave to `save`."""
        folders = self._logs(self._last_step(step), _STUDENT)
        paths = [path for folder in folders for path in folder.glob(f"{name}-????????.json")]
        return {key: value for path in sorted(paths) for key, value in read_saved(path).items()}

    def _last_step(self, step: int) -> int:
        steps = self._config.steps_per_rollout
        return step - step % steps + steps

    def _logs(self, last_step: int, name: str) -> list[Path]:
        folders = self._run.folder.logs.glob(f"step-{last_step:06}-{name}-of-*")
        return [folder for folder in folders if folder.name.rpartition("-")[2].isdigit()]

    def _group(self, id: str, number: int, size: int) -> list[Job]:
        prompt, config = self._prompts.posed(number, id), self._config
        ids, stop_ids = prompt.token_ids.tolist(), self._prompts.end_ids
        cuts: dict[str, Any] = {"top_k": self._top_k, "top_p": self._top_p}
        request = Request(id, ids, prompt.new_tokens, config.temperature, stop_ids=stop_ids, **cuts)
        requests = [request] if size == 1 else [replace(request, id=f"{id}-{index:04}") for index in range(size)]
        return [Job(request, id, number, prompt) for request in requests]

    def _play_and_score(self, step: int, saves: bool, client: RolloutClient, jobs: Sequence[Job]) -> list[Trajectory]:
        trajectories = self._play(client, jobs)
        turns = (turn for trajectory in trajectories for turn in trajectory.turns if turn.token_ids)
        if self._top_k and any(turn.request.truncates and "support" not in turn.fields for turn in turns):
            raise ValueError(
                "training must know which tokens top_k and top_p left, and the engine did not say; "
                f"make it with keep_support={self._top_k}, and remove {self._run.folder.logs}"
            )
        if self._rewards is None:
            return trajectories
        keys = [sample_key(trajectory.job.id, trajectory.response_ids) for trajectory in trajectories]
        known = self.saved(step, "rewards") if saves else {}
        if not all(key in known for key in keys):
            state = trainer_state(self._run, step, self._config.batch_size // self._group_size)
            scores = self._rewards.score(trajectories, client.generate, state)
            known = dict(zip(keys, scores, strict=True)) | known
            if saves and any(reward is not None for reward, *_ in scores):  # a reward that was down may be mended
                self.save(step, "rewards", {key: known[key] for key in keys})
        for trajectory, key in zip(trajectories, keys, strict=True):
            trajectory.reward, trajectory.rewards, trajectory.error = known[key]
        return trajectories

    def _local_engine(self, model: Any, is_teacher: bool = False) -> Engine:
        plan, kept = self._run.memory, {} if is_teacher else self._kept
        cache = plan.job.warm_up_cache(plan.choices) if is_teacher else plan.choices.kv_cache
        return rollout.LocalEngine(model, self._prompts.vocabulary.size, memory_gb=cache / GIB, **kept)

    def _from_student(self, step: int, log: str, jobs: Sequence[Job]) -> list[Trajectory]:
        if not jobs:
            return []
        run, is_trained = self._run, log == _STUDENT
        last_step, play = self._last_step(step) if is_trained else step, partial(self._play_and_score, step, is_trained)
        if self._has_servers:
            if run.step != self._served_step:
                self._engine, self._served_step = update_servers(run, self._config, self._engine, self._kept), run.step
            # Servers do their own balancing, and must get each update once, so one rank speaks to them.
            return self._play_logged(last_step, log, self._engine, 1, jobs, play)
        with run.policy.sampler() as model:
            engine = self._engine = self._engine or self._make_engine(model)
            if hasattr(engine, "weights_changed"):
                engine.weights_changed(run.step)
            trajectories = self._play_logged(last_step, log, engine, run.world.size, jobs, play)
        counts = getattr(engine, "statistics", None)
        run.gauges |= {name: getattr(counts, name) for name in _GRAPH_COUNTS if hasattr(counts, name)}
        return trajectories

    def _play_logged(
        self, last_step: int, log: str, engine: Engine, ranks: int, jobs: Sequence[Job], play: Play
    ) -> list[Trajectory]:
        """A log is named for the last step that needs it and for its parts, one to each of the first `ranks` ranks.

        One that was begun keeps its parts, so that another number of ranks finds every logged token.
        """
        world, groups = self._run.world, dict[str, list[Job]]()
        for job in jobs:
            groups.setdefault(job.group, []).append(job)
        (folder,) = self._logs(last_step, log) or [self._run.folder.logs / f"step-{last_step:06}-{log}-of-{ranks}"]
        parts, trajectories = int(folder.name.rpartition("-")[2]), []
        with world.barrier_after(), suppress(Preempted):
            for part in range(world.rank, min(parts, len(groups)), ranks) if world.rank < ranks else ():
                with self._client(engine, folder / f"part-{part}") as client:
                    trajectories += play(client, [job for group in [*groups.values()][part::parts] for job in group])
        self._run.stop.check()
        return trajectories

    @contextmanager
    def _client(self, engine: Engine, folder: Path) -> Iterator[RolloutClient]:
        try:
            with (
                # The run's record already knows its models.
                RolloutClient(engine, folder, tokenizer=self._prompts.tokenizer, same_model=False) as client,
                self._run.stop.interrupting(client.preempt),
            ):
                size = self._prompts.vocabulary.size  # a server may once have sampled a head's padding row
                client.release([id for id in client.request_ids() if max([0, *client.logged(id).token_ids]) >= size])
                yield client
        except WalDamaged as error:
            raise ValueError(f"{error} Or remove {folder} to sample its rollouts again.") from error
        except WalBusy as error:  # a rank of a killed run may have outlived the first one
            raise OSError(str(error)) from error


def sample_key(id: str, token_ids: Sequence[int] | np.ndarray) -> str:
    """With its tokens, since a sample whose log was removed is drawn again."""
    return f"{id}/{zlib.crc32(np.asarray(token_ids, '<i4').tobytes()):08x}"


def read_saved(path: Path) -> dict[str, Any]:
    try:
        record = read_json(path)
        version = record["format"]
        is_sound = version != _SAVED_FORMAT or record["crc32"] == json_checksum(record["values"])
    except (ValueError, KeyError, TypeError):
        is_sound = False
    if not is_sound:
        say(f"warning: {path} is damaged, and the run resumes without it")
        return {}
    if version != _SAVED_FORMAT:
        raise ValueError(f"{path} has format {version}, and this release reads {_SAVED_FORMAT}")
    return record["values"]


def _task(job: Job) -> Task:
    row = job.prompt.row
    assert not isinstance(row.prompt, str)
    return Task(job.id, row.prompt, row.effort, job.prompt.longest, job.request, row.columns)
