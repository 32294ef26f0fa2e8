"""Where a distillation run's samples come from: the student, and in the warm-up the teachers or the rows."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from posttrain.data import Sample
from posttrain.memory import GIB
from posttrain.recipes.distill_config import DistillConfig
from posttrain.recipes.distill_inputs import DistillInputs
from posttrain.rollout import Engine, LocalEngine, Request, RolloutClient
from posttrain.teachers import TeacherPool
from posttrain.training.progress import say
from posttrain.training.rollouts import EngineSource
from posttrain.training.run import Run
from posttrain.training.sampling import Completion, Job, StudentSampler


class SampleSource:
    """Each method returns this rank's share."""

    def __init__(self, run: Run, config: DistillConfig, inputs: DistillInputs, pool: TeacherPool) -> None:
        self._run, self._config, self._inputs, self._pool = run, config, inputs, pool
        self._student = StudentSampler(run, config, inputs)
        self._teacher_engines: dict[str, Engine] = {}
        if config.teacher_warmup_steps and config.teacher_memory_gb is not None:  # else the memory plan made room
            unanswered = (each for each in inputs.items[: inputs.training_count] if each.completion_ids is None)
            for name in sorted({name for prompt in unanswered for name in prompt.teachers}):
                if not pool.fits(name):
                    raise ValueError(
                        f"the warm-up would sample from teacher {name!r}, which does not fit in teacher_memory_gb; "
                        "raise that, or give each row a completion"
                    )

    def training(self, after_step: int) -> list[Sample]:
        """The rollout batch for the `steps_per_rollout` steps that follow `after_step`."""
        config = self._config
        jobs, last_step = self._student.dealt(after_step, config.batch_size), after_step + config.steps_per_rollout
        warm = max(0, config.teacher_warmup_steps - after_step) * config.batch_size
        return self._warm_up(last_step, jobs[:warm]) + self._from_student(last_step, "student", jobs[warm:])

    def held_out(self) -> list[Sample]:
        return self._from_student(self._run.step, *self._student.held_out())

    def _from_student(self, step: int, log: str, jobs: Sequence[Job]) -> list[Sample]:
        def finish(_: RolloutClient, completions: list[Completion]) -> list[Sample]:
            # The teachers can score whatever was sampled before a sandbox failed.
            if errors := [each.episode.error for each in completions if each.episode and each.episode.error]:
                say(f"warning: {len(errors)} episodes were cut short, the first by: {errors[0]}")
            return [self._inputs.sample(job.id, job.number, turns) for job, turns, _ in completions]

        return self._student.sample(step, log, [[job] for job in jobs], finish)

    def _warm_up(self, step: int, jobs: Sequence[Job]) -> list[Sample]:
        given, requests, world = [], dict[str, list[Request]](), self._run.world
        for job in jobs:
            prompt = self._inputs.items[job.number]
            if prompt.completion_ids is not None:
                given.append((job.id, prompt.completion_ids.tolist()))
            else:
                (teacher,) = random.Random(job.id).choices(list(prompt.teachers), list(prompt.teachers.values()))
                prompt_ids = prompt.teacher_ids.get(teacher, prompt.token_ids).tolist()
                requests.setdefault(teacher, []).append(replace(self._student.request(job), prompt_ids=prompt_ids))
        answers = given[world.rank :: world.size]
        for index, teacher in enumerate(sorted(self._config.teachers)):
            if teacher in requests:
                engine = EngineSource(partial(self._teacher, teacher), world.size)
                log = f"teacher{index}"
                rollouts = self._run.logs.share(step, log, engine, requests[teacher], RolloutClient.generate)
                answers += [(rollout.request_id, rollout.token_ids) for rollout in rollouts]
        numbers = {job.id: job.number for job in jobs}
        return [self._inputs.given_sample(name, numbers[name], ids) for name, ids in answers]

    @contextmanager
    def _teacher(self, name: str) -> Iterator[Engine]:
        with self._pool.whole(name) as model:
            vocab_size, cache_gb = self._inputs.vocabulary.size, self._run.memory.choices.kv_cache / GIB
            engine = self._teacher_engines.get(name) or LocalEngine(model, vocab_size, memory_gb=cache_gb)
            if self._pool.is_resident(name):
                self._teacher_engines[name] = engine
            yield engine
