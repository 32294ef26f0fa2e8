"""What surrounds any recipe's loop: going on from a checkpoint, the optimizer step, metrics, and the final model."""

import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posttrain.data import LoadedBatch, Loader, Plan, Sample, Store
from posttrain.losses import Head, release_workspace
from posttrain.memory import GIB, keeping_freed_memory, peak_bytes, return_cached_memory
from posttrain.training.checkpoints import Checkpoints
from posttrain.training.config import TrainingConfig
from posttrain.training.errors import Halted, Stopped
from posttrain.training.export import export, export_names
from posttrain.training.inputs import Inputs
from posttrain.training.memory_plan import Limits, MemoryPlan, measure_limits, plan_memory
from posttrain.training.model_folder import holds, read_label, replacing_model
from posttrain.training.optimizer import Optimizer, learning_rate
from posttrain.training.progress import say, show_progress
from posttrain.training.resuming import Start, find_start, saved_dtype
from posttrain.training.rollouts import RolloutLogs
from posttrain.training.run_folder import RunFolder
from posttrain.training.stopping import StopSignal
from posttrain.training.student import Student, compute_dtype
from posttrain.training.trackers import Log, tracker
from posttrain.training.world import World, join_world

Evaluation = Callable[[], dict[str, float]]  # its metrics' names begin with "eval_"


@contextmanager
def open_run(config: TrainingConfig, inputs: Inputs[Any]) -> Iterator["Run"]:
    """Join the other ranks, claim the folder, and load the student as of the last checkpoint."""
    with join_world(config.device) as world:
        folder = RunFolder(config.out, inputs.fixed_settings(compute_dtype(config, world.device)))
        folder.choices |= inputs.choices
        with folder.claimed(world):
            start = find_start(config, folder, world)
            limits = Limits(*world.min(astuple(measure_limits(config, world.device))))
            memory = plan_memory(config, inputs, world, replace(limits, disk=math.inf) if start.is_saved else limits)
            student = Student(inputs.student, memory.settings, world)
            yield Run(inputs, folder, student, world, memory, start)


class Run:
    """`step` counts the optimizer steps that are in the weights. All ranks call each method together."""

    def __init__(
        self, inputs: Inputs[Any], folder: RunFolder, student: Student, world: World, memory: MemoryPlan, start: Start
    ) -> None:
        self.inputs, self.folder, self.student, self.world, self.memory = inputs, folder, student, world, memory
        self.config = config = memory.settings
        self.gauges = {"planned_memory_gb": memory.peak / GIB}  # they go into every row of the metrics
        self._checkpoints = Checkpoints(folder.path / "checkpoints", world, config.keep_checkpoints)
        self.step = self._saved_step = start.step
        self._start = start
        self._horizon = folder.choices.setdefault("horizon", config.steps)
        self._optimizer = Optimizer(student.trained_parameters(), config, self.step)
        if self.step and start.has_checkpoint:
            with self._optimizer.tensors() as tensors:
                self._checkpoints.load(self.step, tensors)
        with world.together():
            if world.leads and self.step:
                folder.begin(self.step)
        self.stop = StopSignal(world)
        self.logs = RolloutLogs(folder.path / "wal", world, self.stop, bool(getattr(config, "agent_turns", 0)))
        self._samples = folder.path / "samples"
        self._seconds: dict[str, float] = {}
        self._watched: list[tuple[Sequence[Sample], Tensor, Callable[[Sample], str]]] = []
        self._initial: dict[str, float] = {}
        self._evaluate: Evaluation = dict
        self._tracked: Log = lambda metrics: None
        self._shown: Log = lambda metrics: None

    def has_work(self) -> bool:
        return self.step < self.config.steps or self._owes_evaluation()

    @contextmanager
    def training(self, evaluate: Evaluation) -> Iterator[None]:
        """Around the loop. SIGTERM, or a loss that is not finite, leaves it with the last whole step saved."""
        self._evaluate = evaluate
        with ExitStack() as stack:
            if self.world.device.type == "cpu":
                stack.enter_context(keeping_freed_memory())
            stack.callback(release_workspace)
            stack.enter_context(self.stop)
            with self.world.together():
                if self.world.leads:
                    self._begin(stack)
            try:
                if self._owes_evaluation():
                    self._amend(evaluate())
                if not self.step and self._evaluation_is_due():
                    self._initial = {f"initial_{name}": value for name, value in evaluate().items()}
                yield
                self._save()
                self.stop.check()  # a signal during the last step must not be lost
            except Stopped:
                self._save()
                held = read_label(self.folder.path / "model").get("step", self.step)
                older = f", and model/ still holds step {held}" * (held != self.step)
                raise Stopped(f"stopped after step {self.step}{older}; the same command resumes the run") from None
            except Halted:
                if self.step > self._saved_step or not self.step:
                    self._checkpoint(prune=False)  # the last steps may be the ones that went wrong
                raise
            except FloatingPointError as error:
                self._save()
                culprits = self.world.gather(self._culprits()[:1])
                raise FloatingPointError(
                    f"step {self.step + 1}: {error}{''.join(f', first in {name}' for name in culprits[:1])}; "
                    "the weights were left as they were"
                ) from error

    @contextmanager
    def timed(self, phase: str, steps: int = 1) -> Iterator[None]:
        """Counts towards the seconds of each step until the phase is timed again. `steps` share the time."""
        start = time.perf_counter()
        yield
        if self.world.device.type == "cuda":
            torch.cuda.synchronize(self.world.device)
        self._seconds[f"seconds_{phase}"] = (time.perf_counter() - start) / steps

    def share_out(self, samples: Sequence[Sample], grouped: bool = False) -> Loader:
        """Pool all ranks' samples, cut them into steps in the order of their ids, and balance each over the ranks.

        If `grouped`, the samples of a group begin alike for the `prompt_length` tokens that their metadata gives.
        """
        world, config = self.world, self.config
        (count,) = world.sum([len(samples)])  # once all ranks are here, none reads the last batch any more
        with world.together():
            if world.leads:
                shutil.rmtree(self._samples, ignore_errors=True)
        with world.together():
            store = Store(self._samples)
            store.write(samples, durable=False)  # the token logs are what survives a crash
        with world.together():
            metadata = store.metadata(["prompt_length"] * grouped).sort_by("id")
            if len(metadata) != count:
                raise ValueError(
                    f"rank {world.rank} sees {len(metadata)} of {count:.0f} samples; "
                    f"all ranks must share the folder {self.folder.path}"
                )
        plan = Plan(
            metadata,
            self.memory.choices.micro_batch_tokens,
            batch_size=config.batch_size,
            world_size=world.size,
            seed=None,
            allow_overlong=True,
            interleaved_sets=self.memory.interleaved_sets,
            share_prompts=grouped and self.student.backbone.shares,
        )
        return Loader(store, plan, world.rank)

    def passes(self, micro_batches: Iterable[Sequence[Sample]]) -> list[list[Sample]]:
        """Groups that each take one forward pass. Every rank gets as many, so some may be empty."""
        split, limit = self.student.backbone.split, self.memory.choices.micro_batch_tokens
        groups = [[batch[index] for index in group] for batch in micro_batches for group in split(batch, limit)]
        return groups + [[] for _ in range(self.world.max(len(groups)) - len(groups))]

    def backward(
        self,
        passes: Sequence[Sequence[Sample]],
        loss_of: Callable[[Sequence[Sample], Tensor, Head], Tensor],
        batch: LoadedBatch,
    ) -> None:
        """Gather a step's gradients. `loss_of(samples, hidden, head)` is one pass's part of the step's loss."""
        for samples in passes:
            self.stop.check()
            self.student.backward(samples, partial(loss_of, samples), batch.plan.tokens)

    def watch(self, samples: Sequence[Sample], losses: Tensor, describe: Callable[[Sample], str]) -> None:
        """Note the losses at the samples' trained tokens, so that an error can say where one was not finite."""
        self._watched.append((samples, losses.detach(), describe))

    def total(self, passes: Sequence[list[Sample]], measure: Callable[[list[Sample]], float]) -> float:
        """This rank's sum of a measure that runs the student, without gradients."""
        total = 0.0
        for samples in passes:
            self.stop.check()
            total += self.student.evaluate(partial(measure, samples))
        return total

    def remaining(self, loader: Loader, after_step: int) -> Iterator[LoadedBatch]:
        """Of a loader whose first batch follows `after_step`, those that this run has yet to train on."""
        return islice(loader, self.step - after_step, self.config.steps - after_step)

    def update(self, metrics: Mapping[str, float], checkpoint: bool = True) -> None:
        """End a step: apply the gradients that have been gathered, evaluate if it is time, and record.

        Without `checkpoint`, one that is due waits for a later step.
        """
        lr = learning_rate(self.config, self.step + 1, self._horizon)
        with self.timed("update"):
            grad_norm = self._optimizer.step(metrics["loss"], lr)
        self.step += 1
        self._watched.clear()
        row = {"step": self.step, **metrics, "lr": lr, "grad_norm": grad_norm, "seconds": sum(self._seconds.values())}
        self.gauges["peak_memory_gb"] = self.world.max(peak_bytes(self.world.device)) / GIB
        row, self._initial = row | self._seconds | self.gauges | self._initial, {}
        try:
            if self._evaluation_is_due():
                row |= self._evaluate()
        except Stopped:
            self._record(row)
            raise
        self._record(row)
        every = self.config.checkpoint_every
        if checkpoint and self.step // every > self._saved_step // every:
            self._save()

    def warn(self, message: str) -> None:
        if self.world.leads:
            say(f"warning: {message}")

    def save_model(self) -> Path:
        self.world.wait()
        if self.world.leads:
            shutil.rmtree(self._samples, ignore_errors=True)
        dtype = saved_dtype(self.config, self.world.device)
        for name in export_names(self.config) if self._start.has_checkpoint else ():
            folder = self.folder.path / name
            if self.world.max(not holds(folder, self.step, dtype)):
                with replacing_model(folder, self.step, dtype, self.world) as unfinished:
                    export(name, unfinished, self.student, self.inputs, self.config, self.world)
        return self.folder.path / "model"

    def _begin(self, stack: ExitStack) -> None:
        config, folder = self.config, self.folder
        folder.begin(self.step)
        say(f"memory plan: {self.memory.summary()}")
        if self.step:
            say(f"resuming the run in {folder.path} after step {self.step}")
        self._tracked = stack.enter_context(tracker(config.report_to, folder.path, folder.choices["id"], self.step + 1))
        self._shown = stack.enter_context(show_progress(self.step, config.steps))

    def _evaluation_is_due(self) -> bool:
        config = self.config
        return bool(self.inputs.held_out) and (self.step % config.eval_every == 0 or self.step == config.steps)

    def _owes_evaluation(self) -> bool:
        """Whether an earlier start was stopped between its last step and that step's evaluation."""
        if not (self.step and self._start.has_checkpoint and self._evaluation_is_due()):
            return False
        done = self.world.leads and any(name.startswith("eval_") for name in self.folder.logged(self.step))
        return not self.world.max(done)

    def _record(self, metrics: Mapping[str, float]) -> None:
        with self.world.together():
            if self.world.leads:
                for report in (self.folder.log, self._tracked, self._shown):
                    report(metrics)

    def _amend(self, metrics: Mapping[str, float]) -> None:
        """Add to what an earlier start recorded for the last step."""
        with self.world.together():
            if self.world.leads:
                self.folder.amend(self.step, metrics)
                self._tracked({"step": self.step, **metrics})

    def _culprits(self) -> list[str]:
        return [
            describe(sample)
            for samples, losses, describe in self._watched
            for sample, own in zip(samples, losses.split([sample.trained_tokens for sample in samples]), strict=False)
            if not own.isfinite().all()
        ]

    def _save(self) -> None:
        if self.step > self._saved_step:
            self._checkpoint(prune=True)
        self.logs.release(self.step)

    def _checkpoint(self, prune: bool) -> None:
        return_cached_memory(self.world.device)
        with self._optimizer.tensors() as tensors:
            self._checkpoints.save(self.step, tensors, prune)
        self._saved_step = self.step
