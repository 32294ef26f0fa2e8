"""Draws the student's replies to a run's prompts, in one turn or as agents."""

import zlib
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from posttrain.agents import Episode, Task, run_agents
from posttrain.rollout import Request, Rollout, RolloutClient
from posttrain.training.prompt_inputs import Prompt, PromptInputs
from posttrain.training.prompts import deal
from posttrain.training.run import Run
from posttrain.training.sampling_config import SamplingConfig
from posttrain.training.student_engine import StudentEngine

T = TypeVar("T")


class Job(NamedTuple):
    id: str  # it also decides the seed
    group: str  # shared by the jobs that one dealing of a prompt gives
    number: int  # among the inputs' items
    prompt: Prompt


class Completion(NamedTuple):
    job: Job
    turns: list[Rollout]
    episode: Episode | None


class StudentSampler:
    """`top_k` and `top_p` cut the distribution, and the engine then keeps the support."""

    def __init__(
        self,
        run: Run,
        config: SamplingConfig,
        inputs: PromptInputs[Any],
        top_k: int | None = None,
        top_p: float = 1.0,
        keep_routing: bool = False,
    ) -> None:
        self._run, self._config, self._inputs, self._top_k, self._top_p = run, config, inputs, top_k, top_p
        self._engine = StudentEngine(run, config, keep_support=top_k, keep_routing=keep_routing)

    def dealt(self, after_step: int, per_step: int) -> list[Job]:
        """A job for each prompt of the `steps_per_rollout` steps that follow."""
        dealing = deal(self._inputs.training_count, self._config.seed, after_step * per_step)
        return [self._job(*each) for each in islice(dealing, self._config.steps_per_rollout * per_step)]

    def held_out(self) -> tuple[str, list[Job]]:
        """A name for their log, and the same jobs every time, so that a change in a result is the student's."""
        numbers = self._inputs.held_out
        jobs = [self._job(f"held-out-seed{self._config.seed}-{index}", number) for index, number in enumerate(numbers)]
        # Named for its content, since held-out prompts may change between starts.
        content = zlib.crc32(b"".join(job.prompt.token_ids.tobytes() + b"|" for job in jobs))
        return f"eval{content:08x}", jobs

    def sample(
        self,
        step: int,
        log: str,
        groups: Sequence[Sequence[Job]],
        finish: Callable[[RolloutClient, list[Completion]], list[T]],
    ) -> list[T]:
        """What `finish` makes of this rank's share. A group stays on one rank. `step` is the log's last."""
        if not groups:
            return []

        def work(client: RolloutClient, own: Sequence[Sequence[Job]]) -> list[T]:
            size = self._inputs.vocabulary.size  # a server may once have sampled a head's padding row into this log
            client.release([id for id in client.request_ids() if max(client.logged(id).token_ids, default=0) >= size])
            return finish(client, self._complete(client, [job for group in own for job in group]))

        with self._engine.current() as engine:
            return self._run.logs.share(step, log, engine, groups, work)

    def request(self, job: Job) -> Request:
        return Request(
            job.id,
            job.prompt.token_ids.tolist(),
            job.prompt.new_tokens,
            self._config.temperature,
            stop_ids=self._inputs.end_ids,
            top_p=self._top_p,
            top_k=self._top_k,
        )

    def _job(self, name: str, number: int) -> Job:
        return Job(name, name, number, self._inputs.items[number])

    def _complete(self, client: RolloutClient, jobs: Sequence[Job]) -> list[Completion]:
        plain, agents = ([job for job in jobs if job.prompt.is_agent == each] for each in (False, True))
        rollouts = client.generate(map(self.request, plain))
        completions = [Completion(job, [rollout], None) for job, rollout in zip(plain, rollouts, strict=True)]
        if agents:
            tasks = [self._task(job) for job in agents]
            episodes = run_agents(client, self._inputs.chat, tasks, self._inputs.agents)
            completions += [Completion(job, each.turns, each) for job, each in zip(agents, episodes, strict=True)]
        return completions

    def _task(self, job: Job) -> Task:
        row = job.prompt.row
        assert not isinstance(row.prompt, str)
        return Task(job.id, row.prompt, row.effort, job.prompt.longest, self.request(job), row.columns)
