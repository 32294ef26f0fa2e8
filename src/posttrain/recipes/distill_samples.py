"""Where a distillation run's samples come from: the student, and in the warm-up the teachers or the rows."""

import itertools
import math
import random
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from posttrain.data import Sample
from posttrain.recipes.distill_config import DistillConfig
from posttrain.recipes.distill_inputs import Inputs
from posttrain.rollout import Engine, LocalEngine, Request
from posttrain.teachers import TeacherPool
from posttrain.training.prompts import deal
from posttrain.training.rollouts import EngineSource, RolloutLogs, StudentEngine
from posttrain.training.world import World


class SampleSource:
    """Each method returns this rank's share. `version` is the number of steps in the student's weights."""

    def __init__(
        self,
        config: DistillConfig,
        inputs: Inputs,
        engine: StudentEngine,
        pool: TeacherPool,
        logs: RolloutLogs,
        world: World,
    ) -> None:
        self._config, self._inputs, self._engine = config, inputs, engine
        self._pool, self._logs, self._world = pool, logs, world
        self._teacher_engines: dict[str, Engine] = {}
        if config.teacher_warmup_steps:
            unanswered = (each for each in inputs.prompts[: inputs.training_count] if each.completion_ids is None)
            for name in sorted({name for prompt in unanswered for name in prompt.teachers}):
                if not pool.fits(name):
                    raise ValueError(
                        f"the warm-up would sample from teacher {name!r}, which does not fit in teacher_memory_gb; "
                        "raise that, or give each row a completion"
                    )

    def training(self, after_step: int, version: int) -> list[Sample]:
        """The rollout batch for the `steps_per_rollout` steps that follow `after_step`."""
        config, inputs = self._config, self._inputs
        first, last_step = after_step * config.batch_size, after_step + config.steps_per_rollout
        dealt = list(
            itertools.islice(
                deal(inputs.training_count, config.seed, first), config.steps_per_rollout * config.batch_size
            )
        )
        warm = max(0, config.teacher_warmup_steps * config.batch_size - first)
        samples = self._warm_up(last_step, dict(dealt[:warm]))
        return samples + self._from_student(last_step, "student", dict(dealt[warm:]), version)

    def held_out(self, version: int) -> list[Sample]:
        """The same seeds every time, so that a change in the result is a change in the student."""
        numbers = range(self._inputs.training_count, len(self._inputs.prompts))
        prompts = {f"held-out-seed{self._config.seed}-{index}": number for index, number in enumerate(numbers)}
        # Named for its content, since held-out prompts may change between starts.
        content = zlib.crc32(b"".join(self._inputs.prompts[number].token_ids.tobytes() + b"|" for number in numbers))
        return self._from_student(version, f"eval{content:08x}", prompts, version)

    def _from_student(self, step: int, log: str, prompts: Mapping[str, int], version: int) -> list[Sample]:
        if not prompts:
            return []
        requests = [self._request(name, number) for name, number in prompts.items()]
        rollouts = self._logs.generate(step, log, self._engine.at_version(version), requests)
        return [
            self._inputs.sample(each.request_id, prompts[each.request_id], each.token_ids, each.logprobs)
            for each in rollouts
        ]

    def _warm_up(self, step: int, prompts: Mapping[str, int]) -> list[Sample]:
        given, requests = [], dict[str, list[Request]]()
        for name, number in prompts.items():
            prompt = self._inputs.prompts[number]
            if prompt.completion_ids is not None:
                given.append((name, prompt.completion_ids.tolist()))
            else:
                (teacher,) = random.Random(name).choices(list(prompt.teachers), list(prompt.teachers.values()))
                requests.setdefault(teacher, []).append(self._request(name, number, teacher))
        answers = given[self._world.rank :: self._world.size]
        for index, teacher in enumerate(sorted(self._config.teachers)):
            if teacher in requests:
                engine = EngineSource(partial(self._teacher, teacher), self._world.size)
                rollouts = self._logs.generate(step, f"teacher{index}", engine, requests[teacher])
                answers += [(rollout.request_id, rollout.token_ids) for rollout in rollouts]
        return [self._inputs.sample(name, prompts[name], ids, [math.nan] * len(ids)) for name, ids in answers]

    @contextmanager
    def _teacher(self, name: str) -> Iterator[Engine]:
        with self._pool.whole(name) as model:
            engine = self._teacher_engines.get(name) or LocalEngine(model, self._inputs.vocabulary.size)
            if self._pool.is_resident(name):
                self._teacher_engines[name] = engine
            yield engine

    def _request(self, name: str, number: int, teacher: str = "") -> Request:
        prompt, config = self._inputs.prompts[number], self._config
        prompt_ids = prompt.teacher_ids.get(teacher, prompt.token_ids).tolist()
        return Request(name, prompt_ids, config.max_new_tokens, config.temperature, stop_ids=self._inputs.end_ids)
