"""What surrounds any recipe's loop: going on from a checkpoint, the optimizer step, metrics, and the final model."""

import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from posttrain.data import Loader, Plan, Sample, Store
from posttrain.training.checkpoints import Checkpoints
from posttrain.training.config import TrainingConfig
from posttrain.training.errors import Stopped
from posttrain.training.files import publishing
from posttrain.training.optimizer import Optimizer, learning_rate
from posttrain.training.progress import say, show_progress
from posttrain.training.rollouts import RolloutLogs
from posttrain.training.run_folder import RunFolder
from posttrain.training.stopping import StopSignal
from posttrain.training.student import Student
from posttrain.training.trackers import Log, tracker
from posttrain.training.world import World


class Run:
    """`step` counts the optimizer steps that are in the weights. All ranks call each method together."""

    def __init__(self, config: TrainingConfig, folder: RunFolder, student: Student, world: World) -> None:
        self._config, self._folder, self._student, self._world = config, folder, student, world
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
        self._tracked: Log = lambda metrics: None
        self._shown: Log = lambda metrics: None

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around the loop. SIGTERM, or a loss that is not finite, leaves it with the last whole step saved."""
        with ExitStack() as stack:
            stack.enter_context(self.stop)
            with self._world.together():
                if self._world.leads:
                    self._begin(stack)
            try:
                yield
                self._save()
                self.stop.check()  # a signal during the last step must not be lost
            except Stopped:
                self._save()
                raise Stopped(f"stopped after step {self.step}; the same command continues the run") from None
            except FloatingPointError as error:
                self._save()
                raise FloatingPointError(
                    f"step {self.step + 1}: {error}; the weights were left as they were"
                ) from error

    def share_out(self, samples: Sequence[Sample]) -> tuple[list[Sample], Loader]:
        """Pool all ranks' samples, cut them into steps in the order of their ids, and balance each over the ranks.

        Returns this rank's samples, and its loader.
        """
        world, config = self._world, self._config
        (count,) = world.sum([len(samples)])  # once all ranks are here, none reads the last batch any more
        with world.together():
            if world.leads:
                shutil.rmtree(self._samples, ignore_errors=True)
        with world.together():
            store = Store(self._samples)
            store.write(samples, durable=False)  # the token logs are what survives a crash
        with world.together():
            metadata = store.metadata().sort_by("id")
            if len(metadata) != count:
                raise ValueError(
                    f"rank {world.rank} sees {len(metadata)} of {count:.0f} samples; "
                    f"all ranks must share the folder {self._folder.path}"
                )
        plan = Plan(
            metadata,
            config.micro_batch_tokens,
            batch_size=config.batch_size,
            world_size=world.size,
            seed=None,
            allow_overlong=True,
        )
        return [sample for batch in plan for sample in store.read(batch.samples(world.rank))], Loader(
            store, plan, world.rank
        )

    def passes(self, micro_batches: Sequence[Sequence[Sample]]) -> list[list[Sample]]:
        """Groups that each take one forward pass. Every rank gets as many, so some may be empty."""
        split, limit = self._student.backbone.split, self._config.micro_batch_tokens
        groups = [[batch[index] for index in group] for batch in micro_batches for group in split(batch, limit)]
        return groups + [[] for _ in range(self._world.max(len(groups)) - len(groups))]

    def update(self, loss: float) -> dict[str, float]:
        """Take the optimizer step, on the gradients that have been gathered."""
        lr = learning_rate(self._config, self.step + 1, self._horizon)
        grad_norm = self._optimizer.step(loss, lr)
        self.step += 1
        return {"step": self.step, "loss": loss, "lr": lr, "grad_norm": grad_norm}

    def record(self, metrics: Mapping[str, float]) -> None:
        """Must follow every `update`, before anything that can raise Stopped."""
        with self._world.together():
            if self._world.leads:
                for report in (self._folder.log, self._tracked, self._shown):
                    report(metrics)
        if self.step % self._config.checkpoint_every == 0:
            self._save()

    def has_recorded(self, prefix: str) -> bool:
        """Whether the last step has a metric whose name begins so."""
        found = self._world.leads and any(name.startswith(prefix) for name in self._folder.logged(self.step))
        return bool(self._world.max(found))

    def amend(self, metrics: Mapping[str, float]) -> None:
        """Add to what an earlier start recorded for the last step."""
        with self._world.together():
            if self._world.leads:
                self._folder.amend(self.step, metrics)
                self._tracked({"step": self.step, **metrics})

    def save_model(self, tokenizer: Any, end_ids: Collection[int]) -> Path:
        root = self._folder.path
        self._world.wait()
        if self._world.leads:
            shutil.rmtree(self._samples, ignore_errors=True)
        for name in ["model", "model-mxfp4"] if self._config.qat else ["model"]:
            with ExitStack() as stack:
                partial = stack.enter_context(publishing(root / name, self._world))
                adapter = (
                    stack.enter_context(publishing(root / "adapter", self._world)) if self._config.lora_rank else None
                )
                self._student.save(partial, end_ids, packed=name != "model", adapter=adapter)
                if self._world.leads:
                    for each in filter(None, (partial, adapter)):
                        tokenizer.save_pretrained(each)
        return root / "model"

    def _begin(self, stack: ExitStack) -> None:
        config, folder = self._config, self._folder
        folder.begin(self.step)
        if self.step:
            say(f"continuing the run in {folder.path} after step {self.step}")
        self._tracked = stack.enter_context(tracker(config.report_to, folder.path, folder.choices["id"], self.step + 1))
        self._shown = stack.enter_context(show_progress(self.step, config.steps))

    def _save(self) -> None:
        if self.step > self._saved_step:
            self._checkpoints.save(self.step, self._optimizer.tensors())
            self._saved_step = self.step
        self.logs.release(self.step)
