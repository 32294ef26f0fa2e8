"""On-policy distillation: the student samples, its teachers score, and the fused KL trains."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from posttrain.data import LoadedBatch, Sample
from posttrain.losses import Head, release_workspace
from posttrain.memory import GIB, free_bytes
from posttrain.recipes.distill_checks import held_out_kl, logprob_gaps, unreachable_end_tokens
from posttrain.recipes.distill_config import DistillConfig
from posttrain.recipes.distill_inputs import Inputs
from posttrain.recipes.distill_samples import SampleSource
from posttrain.teachers import TeacherConfig, TeacherPool
from posttrain.training.errors import Stopped
from posttrain.training.progress import say
from posttrain.training.rollouts import StudentEngine
from posttrain.training.run import Run
from posttrain.training.run_folder import RunFolder
from posttrain.training.student import Student, compute_dtype
from posttrain.training.world import World, join_world


def distill(config: DistillConfig) -> Path:
    inputs = Inputs(config)
    with join_world(config.device) as world:
        folder = RunFolder(config.out, inputs.fixed_settings(compute_dtype(config, world.device)))
        with folder.claimed(world):
            student = Student(inputs.student, config, world)
            run = Run(config, folder, student, world)
            if run.step < config.steps or _owes_evaluation(config, run):
                with _open_teachers(config, inputs, student, folder, world) as pool:
                    _Distillation(config, inputs, student, pool, run, folder.path, world).train()
                release_workspace()
            return run.save_model(inputs.tokenizer, inputs.end_ids)


def _evaluation_is_due(config: DistillConfig, step: int) -> bool:
    return config.eval_prompts is not None and (step % config.eval_every == 0 or step == config.steps)


def _owes_evaluation(config: DistillConfig, run: Run) -> bool:
    """Whether an earlier start was stopped between its last step and that step's evaluation."""
    return run.step > 0 and _evaluation_is_due(config, run.step) and not run.has_recorded("eval_kl/")


def _open_teachers(
    config: DistillConfig, inputs: Inputs, student: Student, folder: RunFolder, world: World
) -> TeacherPool:
    # The weights and their moments are in place. Their gradients and the copy that samples are still to come.
    parameters = sum(each.numel() for each in student.trained_parameters().values())
    to_come = parameters * (4 / world.size + student.dtype.itemsize)
    left = max(0.0, free_bytes(world.device) - to_come) / (world.size if world.device.type == "cpu" else 1)
    chosen = folder.choices.setdefault("teacher_memory_gb", left / 2 / GIB)
    settings = TeacherConfig(
        memory_gb=chosen if config.teacher_memory_gb is None else config.teacher_memory_gb,
        resident_heads=config.resident_heads,
        cache_gb=config.teacher_cache_gb,
        cache_dir=folder.path,
        batch_tokens=config.micro_batch_tokens,
    )
    return TeacherPool(
        inputs.teachers,
        settings,
        device=world.device,
        dtype=student.dtype,
        vocab_size=inputs.vocabulary.size,
        group=world.group,
        view=inputs.seen_by,
    )


class _Distillation:
    def __init__(
        self,
        config: DistillConfig,
        inputs: Inputs,
        student: Student,
        pool: TeacherPool,
        run: Run,
        folder: Path,
        world: World,
    ) -> None:
        self.config, self.inputs, self.student = config, inputs, student
        self.pool, self.run, self.world = pool, run, world
        engine = StudentEngine(student, config, world, folder, inputs.vocabulary.size, inputs.end_ids)
        self.source = SampleSource(config, inputs, engine, pool, run.logs, world)

    def train(self) -> None:
        config, run, pool = self.config, self.run, self.pool
        if not run.step and not config.teacher_warmup_steps:
            for warning in unreachable_end_tokens(self.inputs, self.student):
                if self.world.leads:
                    say(warning)
        with run.training():
            if _owes_evaluation(config, run):
                run.amend(self._evaluate())
            initial = {} if run.step else {f"initial_{name}": kl for name, kl in self._evaluate().items()}
            while run.step < config.steps:
                done = run.step % config.steps_per_rollout  # by an earlier start, whose samples the log still holds
                shared: dict[str, float] = {}
                with self._timed(shared, "seconds_rollout", share=1 / config.steps_per_rollout):
                    samples, loader = run.share_out(self.source.training(run.step - done, version=run.step))
                with self._timed(shared, "seconds_teachers", share=1 / config.steps_per_rollout):
                    pool.score(samples)
                for batch in islice(loader, done, done + config.steps - run.step):
                    seconds = dict(shared)
                    with self._timed(seconds, "seconds_train"):
                        metrics = self._gather_gradients(batch)
                    with self._timed(seconds, "seconds_update"):
                        metrics = run.update(metrics["loss"]) | metrics
                    self._record(metrics | {"seconds": sum(seconds.values())} | seconds | initial)
                    initial = {}
                pool.clear()

    def _gather_gradients(self, batch: LoadedBatch) -> dict[str, float]:
        """Forward and backward passes for one step. The loss is a mean over all of its tokens, on all ranks."""
        config, tokens = self.config, batch.trained_tokens
        direction = "forward" if self.run.step < config.teacher_warmup_steps else config.kl_direction
        groups = self.run.passes([micro_batch.samples for micro_batch in batch])
        sums = torch.zeros(2, dtype=torch.float64, device=self.world.device)
        gaps: list[Tensor] = []

        def loss_of(group: Sequence[Sample], hidden: Tensor, head: Head) -> Tensor:
            weight = hidden.new_full((len(hidden),), 1 / tokens, dtype=torch.float32)
            output = self.pool.kl(hidden, head, group, weight, direction, config.kl_temperature)
            sums.add_(torch.stack([output.per_token.sum(), output.entropy.sum()]))
            if not gaps:
                gaps.append(logprob_gaps(hidden, head, group, config.temperature, self.inputs.vocabulary.size))
            return output.loss

        self.pool.expect(groups)
        for group in groups:
            self.run.stop.check()
            self.student.backward(group, partial(loss_of, group), batch.plan.tokens)

        truncated = sum(sample.metadata["truncated"] for group in groups for sample in group)
        kl, entropy, truncated, gap, gap_count = self.world.sum(
            [*sums.tolist(), truncated, float(gaps[0].sum()), len(gaps[0])]
        )
        lengths = batch.plan.samples()["trained_tokens"].to_pylist()
        return {
            "loss": kl / tokens,
            "tokens": tokens,
            "entropy": entropy / tokens,
            "length_mean": tokens / len(lengths),
            "length_max": max(lengths),
            "truncated": int(truncated),
            "truncated_share": truncated / len(lengths),
            **({"logprob_gap": gap / gap_count} if gap_count else {}),
        }

    def _record(self, metrics: dict[str, float]) -> None:
        try:
            if _evaluation_is_due(self.config, self.run.step):
                metrics |= self._evaluate()
        except Stopped:
            self.run.record(metrics)
            raise
        self.run.record(metrics)

    def _evaluate(self) -> dict[str, float]:
        if self.config.eval_prompts is None:
            return {}
        return held_out_kl(
            self.source.held_out(self.run.step), self.config, self.student, self.pool, self.run, self.world
        )

    @contextmanager
    def _timed(self, seconds: dict[str, float], name: str, share: float = 1.0) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.world.device.type == "cuda":
            torch.cuda.synchronize(self.world.device)
        seconds[name] = (time.perf_counter() - start) * share
