"""What surrounds any recipe's loop: going on from a checkpoint, the optimizer step, metrics, and the final model."""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posttrain.data import LoadedBatch, Loader, Plan, Sample, Store
from posttrain.losses import Head, release_workspace
from posttrain.memory import keeping_freed_memory
from posttrain.training.checkpoints import Checkpoints
from posttrain.training.config import TrainingConfig
from posttrain.training.errors import Halted, Stopped
from posttrain.training.export import export, export_names
from posttrain.training.files import publishing
from posttrain.training.inputs import Inputs
from posttrain.training.optimizer import Optimizer, learning_rate
from posttrain.training.progress import say, show_progress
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
            yield Run(config, inputs, folder, Student(inputs.student, config, world), world)


class Run:
    """`step` counts the optimizer steps that are in the weights. All ranks call each method together."""

    def __init__(
        self, config: TrainingConfig, inputs: Inputs[Any], folder: RunFolder, student: Student, world: World
    ) -> None:
        self.config, self.inputs, self.folder, self.student, self.world = config, inputs, folder, student, world
        self._checkpoints = Checkpoints(folder.path / "checkpoints", world, config.keep_checkpoints)
        self.step = self._saved_step = self._checkpoints.latest()
        if not world.agrees(f"{self.step} {config.steps} {config.checkpoint_every}"):
            raise ValueError(f"the ranks differ in their steps or checkpoints; all must share the folder {folder.path}")
        if self.step > config.steps:
            raise ValueError(
                f"the run in {folder.path} has done {self.step} steps, more than the {config.steps} asked for"
            )
        self._horizon = folder.choices.setdefault("horizon", config.steps)
        self._optimizer = Optimizer(student.trained_parameters(), config, self.step)
        if self.step:
            self._checkpoints.load(self.step, self._optimizer.tensors())
        with world.together():
            if world.leads and self.step:
                folder.begin(self.step)
        self.stop = StopSignal(world)
        self.logs = RolloutLogs(folder.path / "wal", world, self.stop)
        self._samples = folder.path / "samples"
        self._seconds: dict[str, float] = {}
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
                raise Stopped(f"stopped after step {self.step}; the same command continues the run") from None
            except Halted:
                self._save()
                raise
            except FloatingPointError as error:
                self._save()
                raise FloatingPointError(
                    f"step {self.step + 1}: {error}; the weights were left as they were"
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
            config.micro_batch_tokens,
            batch_size=config.batch_size,
            world_size=world.size,
            seed=None,
            allow_overlong=True,
            share_prompts=grouped and self.student.backbone.shares,
        )
        return Loader(store, plan, world.rank)

    def passes(self, micro_batches: Iterable[Sequence[Sample]]) -> list[list[Sample]]:
        """Groups that each take one forward pass. Every rank gets as many, so some may be empty."""
        split, limit = self.student.backbone.split, self.config.micro_batch_tokens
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

    def update(self, metrics: Mapping[str, float]) -> None:
        """End a step: apply the gradients that have been gathered, evaluate if it is time, and record."""
        lr = learning_rate(self.config, self.step + 1, self._horizon)
        with self.timed("update"):
            grad_norm = self._optimizer.step(metrics["loss"], lr)
        self.step += 1
        row = {"step": self.step, **metrics, "lr": lr, "grad_norm": grad_norm, "seconds": sum(self._seconds.values())}
        row, self._initial = row | self._seconds | self._initial, {}
        try:
            if self._evaluation_is_due():
                row |= self._evaluate()
        except Stopped:
            self._record(row)
            raise
        self._record(row)

    def warn(self, message: str) -> None:
        if self.world.leads:
            say(f"warning: {message}")

    def save_model(self) -> Path:
        self.world.wait()
        if self.world.leads:
            shutil.rmtree(self._samples, ignore_errors=True)
        for name in export_names(self.config):
            with publishing(self.folder.path / name, self.world) as unfinished:
                export(name, unfinished, self.student, self.inputs, self.config, self.world)
        return self.folder.path / "model"

    def _begin(self, stack: ExitStack) -> None:
        config, folder = self.config, self.folder
        folder.begin(self.step)
        if self.step:
            say(f"continuing the run in {folder.path} after step {self.step}")
        self._tracked = stack.enter_context(tracker(config.report_to, folder.path, folder.choices["id"], self.step + 1))
        self._shown = stack.enter_context(show_progress(self.step, config.steps))

    def _evaluation_is_due(self) -> bool:
        config = self.config
        return bool(self.inputs.held_out) and (self.step % config.eval_every == 0 or self.step == config.steps)

    def _owes_evaluation(self) -> bool:
        """Whether an earlier start was stopped between its last step and that step's evaluation."""
        if not self.step or not self._evaluation_is_due():
            return False
        done = self.world.leads and any(name.startswith("eval_") for name in self.folder.logged(self.step))
        return not self.world.max(done)

    def _record(self, metrics: Mapping[str, float]) -> None:
        with self.world.together():
            if self.world.leads:
                for report in (self.folder.log, self._tracked, self._shown):
                    report(metrics)
        if self.step % self.config.checkpoint_every == 0:
            self._save()

    def _amend(self, metrics: Mapping[str, float]) -> None:
        """Add to what an earlier start recorded for the last step."""
        with self.world.together():
            if self.world.leads:
                self.folder.amend(self.step, metrics)
                self._tracked({"step": self.step, **metrics})

    def _save(self) -> None:
        if self.step > self._saved_step:
            self._checkpoints.save(self.step, self._optimizer.tensors())
            self._saved_step = self.step
        self.logs.release(self.step)
