"""A run: its steps, their gradients and updates, and all that lets it stop and resume."""

import json
import math
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from posttrain.data import Plan, Sample, Store
from posttrain.losses import Head, fused_log_probs, release_workspace
from posttrain.memory import GIB, keeping_freed_memory, peak_bytes, return_cached_memory
from posttrain.teachers import TeacherPool
from posttrain.training.checkpoints import Checkpoints, Start, find_start, read_label, save_models
from posttrain.training.config import Halted, Stopped, TrainingConfig
from posttrain.training.dataset import Dataset
from posttrain.training.distributed import StopSignal, World, join_world
from posttrain.training.memory_plan import Limits, MemoryPlan, measure_limits, plan_memory
from posttrain.training.metrics import MetricsLog, say
from posttrain.training.optimizer import MakeOptimizer, Optimizer
from posttrain.training.policy import Policy, trained
from posttrain.training.run_folder import RunFolder

T = TypeVar("T")
Metrics = Mapping[str, Tensor | float]
LossFunction = Callable[[Tensor, Head, Sequence[Sample]], tuple[Tensor, Metrics]]

_GAP_TOKENS = 32


@dataclass(frozen=True, eq=False)
class Batch:
    """The samples of one optimizer step."""

    micro_batches: list[list[Sample]]  # this rank's. Every rank has as many, so the last may be empty
    metadata: list[dict[str, Any]]  # of all ranks' samples
    tokens: int  # on all ranks, with the prompts
    trained_tokens: int  # on all ranks

    @property
    def samples(self) -> list[Sample]:
        """This rank's."""
        return [sample for samples in self.micro_batches for sample in samples]


@contextmanager
def open_run(config: TrainingConfig, dataset: Dataset[Any], optimizer: MakeOptimizer | None = None) -> Iterator["Run"]:
    """Join the other ranks, claim `config.out`, plan the memory, and load the student as of its last checkpoint.

    The end of the block saves a checkpoint and the model. SIGTERM, `Halted` and a loss that is not finite leave it with
    the last whole step saved. `optimizer(named_parameters)` makes a torch optimizer in place of the config's.
    """
    with join_world(config.device) as world:
        settings = config.fixed_settings(world.device.type) | dataset.settings
        folder = RunFolder(config.out, settings | ({"optimizer": "custom"} if optimizer else {}))
        with folder.claimed(world):
            start = find_start(config, folder, world)
            limits = Limits(*world.min(astuple(measure_limits(config, world.device))))
            memory = plan_memory(config, dataset, world, replace(limits, disk=math.inf) if start.is_saved else limits)
            run = Run(dataset, folder, world, memory, start, optimizer)
            with run.supervised():
                yield run
            world.barrier()
            if world.is_main:
                shutil.rmtree(folder.samples, ignore_errors=True)
            if not start.is_saved:
                save_models(folder, run.step, run.policy, dataset, run.config, world)


class Run:
    """Made by `open_run`. `step` counts the optimizer steps in the weights. All ranks call each method together."""

    def __init__(
        self,
        dataset: Dataset[Any],
        folder: RunFolder,
        world: World,
        memory: MemoryPlan,
        start: Start,
        optimizer: MakeOptimizer | None,
    ) -> None:
        self.dataset, self.folder, self.world, self.memory = dataset, folder, world, memory
        self.config = config = memory.settings
        self.out, self.stop = folder.path, StopSignal(world)
        self.step = self.first_step = self._saved_step = self._changed_step = start.step
        self.gauges = {"planned_memory_gb": memory.peak / GIB}  # they go into every row of the metrics
        self.policy = Policy(dataset.student, config, world)
        folder.choices |= {"date": dataset.date.isoformat()} if dataset.date else {}
        horizon = folder.choices.setdefault("horizon", config.steps)
        self._optimizer = Optimizer(self.policy.trained_parameters(), config, horizon, optimizer)
        self._checkpoints, self._has_weights = Checkpoints(folder, world, config.keep_checkpoints), start.has_checkpoint
        if self.step and self._has_weights:
            self._checkpoints.load(self.step, self._optimizer)
        self._log, self._stack = MetricsLog(folder.path, world.is_main), ExitStack()
        self._evaluate: Callable[[], Mapping[str, float]] | None = None
        self._is_evaluating = False
        self._seconds: dict[str, tuple[int, float]] = {}  # by phase: the step at which it was timed, and its time
        self._sums: Counter[str] = Counter()  # of this step's micro-batches, on all ranks
        self._row: dict[str, float] = {}  # what else is known of this step
        self._losses: list[tuple[Sequence[Sample], Tensor, Metrics]] = []

    @cached_property
    def teachers(self) -> TeacherPool:
        """The dataset's teachers, or its reference."""
        settings = replace(self.memory.teacher_config, cache_dir=self.out)
        options = {"device": self.world.device, "dtype": self.policy.dtype, "group": self.world.group}
        view, vocab_size = getattr(self.dataset, "seen_by", None), self.dataset.vocabulary.size
        pool = TeacherPool(self.dataset.teachers, settings, vocab_size=vocab_size, view=view, **options)  # type: ignore[arg-type]
        return self._stack.enter_context(pool)

    def steps(self, evaluate: Callable[[], Mapping[str, float]] | None = None) -> Iterator[int]:
        """Gives `step` until the run has had `config.steps`. Each round of the loop must call `optim_step`.

        If there are held-out rows, `evaluate()` is called before the first step, every `eval_every` and after the last.
        """
        config, world, self._evaluate = self.config, self.world, evaluate
        is_logged = self.step and world.max(any(name.startswith("eval_") for name in self._log.row(self.step)))
        owes_evaluation = self._has_weights and self._evaluation_is_due() and not is_logged
        has_work = self.step < config.steps or owes_evaluation
        if has_work and self.dataset.teachers:
            _ = self.teachers  # opening the pool checks them all, before anything is written
        with world.barrier_after():
            if world.is_main:
                self.folder.write_record()
            self._log.keep_until(self.step)
        if not has_work:
            return
        if world.device.type == "cpu":
            self._stack.enter_context(keeping_freed_memory())
        self._stack.callback(release_workspace)
        self._stack.enter_context(self.stop)
        with world.barrier_after():
            if world.is_main:
                say(f"memory plan: {self.memory.summary()}")
            if world.is_main and self.step:
                say(f"resuming the run in {self.out} after step {self.step}")
            self._stack.enter_context(self._log.reporting(config, self.folder.choices["id"], self.step))
        if owes_evaluation and self.step:  # an earlier start was stopped between this step and its evaluation
            evaluation = self._evaluation()
            with world.barrier_after():
                self._log.amend(self.step, evaluation)
        elif owes_evaluation:
            self._row = {f"initial_{name}": value for name, value in self._evaluation().items()}
        while (step := self.step) < config.steps:
            yield step
            if self.step == step:
                raise ValueError("each round of the loop over run.steps() must call run.optim_step()")

    def distribute(self, samples: Sequence[Sample], *, whole_groups: bool = False) -> Batch:
        """Pool all ranks' samples as one step's, and balance them over the ranks in micro-batches.

        With `whole_groups`, each group is in one micro-batch, for a loss that compares its samples.
        """
        batches = self.distribute_steps(samples, None, whole_groups=whole_groups)
        return batches[0] if batches else Batch([[]], [], 0, 0)

    def distribute_steps(
        self, samples: Sequence[Sample], batch_size: int | None, *, whole_groups: bool = False
    ) -> list[Batch]:
        """`distribute` for several steps of `batch_size` samples, taken in the order of their ids."""
        world, backbone, began = self.world, self.policy.backbone, time.perf_counter()
        folder = self.folder.samples / ("held-out" if self._is_evaluating else "training")
        # Once all ranks are here, none reads the last batch any more.
        count, replies = world.sum([len(samples), sum("prompt_length" in sample.metadata for sample in samples)])
        with world.barrier_after():
            if world.is_main:
                shutil.rmtree(folder, ignore_errors=True)
        with world.barrier_after():
            store = Store(folder)
            store.write(samples, durable=False)  # the token logs are what survives a crash
        with world.barrier_after():
            metadata = store.metadata(["prompt_length"] * bool(replies)).sort_by("id")
            if len(metadata) != count:
                raise ValueError(
                    f"rank {world.rank} sees {len(metadata)} of {count:.0f} samples; "
                    f"all ranks must share the folder {self.out}"
                )
        # The replies to one prompt begin alike, unless a server routed the prompt anew for each.
        is_rerouted = getattr(self.config, "servers", ()) and world.max(any("routing" in one.fields for one in samples))
        has_prompts = replies == count and len(metadata["group"].unique()) < count
        plan = Plan(
            metadata,
            self.memory.capacity,
            batch_size=batch_size,
            world_size=world.size,
            seed=None,
            allow_overlong=True,
            interleaved_sets=self.memory.interleaved_sets,
            share_prompts=has_prompts and backbone.shares and not is_rerouted,
            whole_groups=whole_groups,
            padded=not backbone.packs,
            split_length=backbone.split_length,
        )
        batches = []
        for step in plan:
            # A sample of one token keeps its place in the step, and costs no pass.
            own = (
                [sample for sample in store.read(rows) if len(sample) > 1] for rows in step.micro_batches(world.rank)
            )
            micro_batches = list(filter(None, own))
            micro_batches += [[] for _ in range(world.max(len(micro_batches)) - len(micro_batches))]
            all_ranks = [json.loads(text or "{}") for text in step.samples()["metadata"].to_pylist()]
            batches.append(Batch(micro_batches, all_ranks, step.tokens, step.trained_tokens))
        self._add_seconds("data", (time.perf_counter() - began) / max(1, len(batches)))
        return batches

    def forward_backward(self, batch: Batch, loss_fn: LossFunction) -> dict[str, float]:
        """Add the batch's gradients. Returns its loss and metrics, summed over all ranks' micro-batches.

        `loss_fn(hidden, head, samples)` gives a micro-batch's part of the step's loss, and its part of any metrics.
        `hidden` is [trained tokens, H]: the states that predict the samples' trained tokens, sample after sample. A
        metric is a number or a tensor; one with a value for each token tells in which row a loss is not finite.
        """
        gaps: list[float] = []

        def micro_batch_loss(samples: Sequence[Sample], hidden: Tensor, head: Head) -> Tensor:
            loss, metrics = loss_fn(hidden, head, samples)
            metrics = {name: torch.as_tensor(value).detach() for name, value in metrics.items()}
            self._losses.append((samples, loss.detach(), metrics))
            if not gaps and "logprob_gap" not in metrics:
                gaps.extend(self._logprob_gaps(hidden, head, samples))
            return loss

        first = len(self._losses)
        with self.timed("train"):
            for samples in batch.micro_batches:
                self.stop.check()
                self.policy.backward(samples, partial(micro_batch_loss, samples), batch.tokens)
            sums = self._sum([{"loss": loss, **metrics} for _, loss, metrics in self._losses[first:]])
            if gaps := self.world.gather(gaps):
                self._row["logprob_gap"] = sum(gaps) / len(gaps)
        self._sums.update({"loss": 0.0, "tokens": batch.trained_tokens} | sums)
        self._row |= _length_metrics(batch.metadata)
        return sums

    def forward(self, batch: Batch, function: Callable[[Tensor, Head, Sequence[Sample]], T]) -> list[T]:
        """`function(hidden, head, samples)` of each of this rank's micro-batches, without gradients."""
        results = []
        for samples in batch.micro_batches:
            self.stop.check()
            results += self.policy.forward(samples, function)
        return results

    def measure(self, batch: Batch, loss_fn: LossFunction) -> dict[str, float]:
        """What `forward_backward` returns, without gradients and without a place in the step's metrics."""
        return self._sum([{"loss": loss, **metrics} for loss, metrics in self.forward(batch, loss_fn)])

    def teacher_log_probs(self, teacher: str, batches: Sequence[Batch], **options: Any) -> dict[str, Tensor]:
        """By id, for this rank's samples: that frozen model's log-probabilities of their trained tokens.

        The options go to `fused_log_probs`. A sample with the field "support" is scored within it.
        """
        pool, device, log_probs = self.teachers, self.world.device, dict[Sample, Tensor]()
        with self.timed(teacher, len(batches)), torch.no_grad():
            micro_batches = [samples for batch in batches for samples in batch.micro_batches if samples]
            pool.score(replace(sample, teachers={teacher: 1.0}) for samples in micro_batches for sample in samples)
            head = pool.head(teacher)
            for samples in micro_batches:
                states = [pool.hidden_states(teacher, replace(one, teachers={teacher: 1.0})) for one in samples]
                values = self.log_probs(torch.cat(states).to(device), head, samples, **options)
                log_probs |= dict(zip(samples, values.split([one.trained_tokens for one in samples]), strict=True))
            pool.clear()
        broken = [self._place(sample) for sample, values in log_probs.items() if not values.isfinite().all()]
        if broken := self.world.gather(broken[:1]):
            raise FloatingPointError(f"the log-probabilities of {teacher!r} are not finite for {broken[0]}")
        return {sample.id: values for sample, values in log_probs.items()}

    def log_probs(self, hidden: Tensor, head: Head, samples: Sequence[Sample], **options: Any) -> Tensor:
        """Of the samples' trained tokens, under the distribution that the run samples from. It is differentiable."""
        return fused_log_probs(hidden, head, trained(samples, hidden.device), **self.distribution(samples) | options)

    def distribution(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """The arguments that make a fused loss score the distribution that the samples were drawn from."""
        support = trained(samples, self.world.device, "support") if "support" in samples[0].fields else None
        temperature = getattr(self.config, "temperature", 1.0) or 1.0
        return {"temperature": temperature, "support": support, "vocab_size": self.dataset.vocabulary.size}

    def optim_step(self, metrics: Mapping[str, float] | None = None, *, checkpoint: bool = True) -> None:
        """End a step: apply the gradients, evaluate if it is time, and record `metrics` with those gathered so far.

        Without `checkpoint`, one that is due waits for a later step.
        """
        row = {"loss": 0.0, "tokens": 0, **self._sums, **self._row, **(metrics or {})}
        with self.timed("update"):
            lr, grad_norm = self._optimizer.step(row["loss"], self.step + 1)
        self.step += 1
        self._changed_step = self.step if grad_norm else self._changed_step
        self._sums, self._row, self._losses = Counter(), {}, []
        seconds = {f"seconds_{phase}": spent for phase, (_, spent) in self._seconds.items()}
        self.gauges["peak_memory_gb"] = self.world.max(peak_bytes(self.world.device)) / GIB
        row = {"step": self.step, **row, "lr": lr, "grad_norm": grad_norm, "seconds": sum(seconds.values())}
        row |= seconds | self.gauges
        try:
            row |= self._evaluation() if self._evaluation_is_due() else {}
        except Stopped:
            self._record(row)
            raise
        self._record(row)
        every = self.config.checkpoint_every
        if checkpoint and self.step // every > self._saved_step // every:
            self.save_checkpoint()

    def save_checkpoint(self, prune: bool = True) -> None:
        """Of the last whole step, unless it has one. The token logs that it covers are deleted."""
        if self.step > self._saved_step or (not prune and not self.step):
            return_cached_memory(self.world.device)
            self._checkpoints.save(self.step, self._optimizer, prune)
            self._saved_step = self.step
        self.folder.delete_logs(self.world, lambda last_step: last_step <= self.step)

    @contextmanager
    def timed(self, phase: str, steps: int = 1) -> Iterator[None]:
        """Counts towards the seconds of each step until a later step times the phase again. `steps` share the time."""
        start = time.perf_counter()
        yield
        if self.world.device.type == "cuda":
            torch.cuda.synchronize(self.world.device)
        self._add_seconds(phase, (time.perf_counter() - start) / max(1, steps))

    def warn(self, message: str) -> None:
        if self.world.is_main:
            say(f"warning: {message}")

    @contextmanager
    def supervised(self) -> Iterator[None]:
        """Saves the last whole step when the block ends, unless it ends on an error that may have reached one rank."""
        with self._stack:
            try:
                yield
                self.save_checkpoint()
                self.stop.check()  # a signal during the last step must not be lost
            except Stopped:
                self.save_checkpoint()
                held = read_label(self.out / "model").get("step", self.step)
                older = f", and model/ still holds step {held}" * (held != self.step)
                raise Stopped(f"stopped after step {self.step}{older}; the same command resumes the run") from None
            except Halted as halt:
                self._halt(self.step - halt.wasted_steps)
                raise
            except FloatingPointError as error:
                self.save_checkpoint()
                where = "".join(f", first in {name}" for name in self.world.gather(self._culprits()[:1])[:1])
                message = f"step {self.step + 1}: {error}{where}; the weights were left as they were"
                raise FloatingPointError(message) from error

    def _add_seconds(self, phase: str, seconds: float) -> None:
        if not self._is_evaluating:
            step, earlier = self._seconds.get(phase, (None, 0.0))
            self._seconds[phase] = self.step, seconds + earlier * (step == self.step)

    def _sum(self, parts: Sequence[Metrics]) -> dict[str, float]:
        """Waits once for the device. Ranks may have different names, or none."""
        named = [(name, torch.as_tensor(value)) for metrics in parts for name, value in metrics.items()]
        totals = [value.sum(dtype=torch.float64).to(self.world.device) for _, value in named]
        values, sums = torch.stack(totals).tolist() if totals else [], dict[str, float]()
        for name, value in self.world.gather([(name, value) for (name, _), value in zip(named, values, strict=True)]):
            sums[name] = sums.get(name, 0.0) + value
        return sums

    @torch.no_grad()
    def _logprob_gaps(self, hidden: Tensor, head: Head, samples: Sequence[Sample]) -> list[float]:
        """|sampler's - trainer's| log-probability, for a few evenly spaced tokens that the student sampled."""
        if "logprobs" not in samples[0].fields or not getattr(self.config, "temperature", 0):
            return []
        host, options = torch.device("cpu"), self.distribution(samples)
        token_ids, sampled = trained(samples, host), trained(samples, host, "logprobs")
        chosen = (sampled.isfinite() & (token_ids < options["vocab_size"])).nonzero().squeeze(1)
        chosen = chosen[:: max(1, -(-len(chosen) // _GAP_TOKENS))]
        rows = chosen.to(hidden.device)
        options |= {} if options["support"] is None else {"support": options["support"][rows]}
        own = fused_log_probs(hidden[rows], head, token_ids[chosen].to(hidden.device), **options)
        return (own.cpu() - sampled[chosen]).abs().tolist()

    def _evaluation_is_due(self) -> bool:
        is_time = self.step % self.config.eval_every == 0 or self.step == self.config.steps
        return is_time and self._evaluate is not None and bool(self.dataset.held_out)

    def _evaluation(self) -> dict[str, float]:
        assert self._evaluate is not None
        self._is_evaluating = True
        try:
            return {f"eval_{name}": value for name, value in self._evaluate().items()}
        finally:
            self._is_evaluating = False

    def _record(self, row: Mapping[str, float]) -> None:
        with self.world.barrier_after():
            self._log.append(row)

    def _place(self, sample: Sample) -> str:
        number = sample.metadata.get("number")
        return f"sample {sample.id!r}" if number is None else self.dataset.items[number].place

    def _culprits(self) -> list[str]:
        """The rows whose loss is not finite, with their teachers."""
        culprits = []
        for samples, loss, metrics in self._losses:
            counts = [sample.trained_tokens for sample in samples]
            per_token = [
                value for value in metrics.values() if isinstance(value, Tensor) and value.shape == (sum(counts),)
            ]
            broken = torch.stack([~value.isfinite().cpu() for value in per_token]).any(0) if per_token else None
            if broken is not None and broken.any():
                sample = next(one for one, flags in zip(samples, broken.split(counts), strict=True) if flags.any())
                teachers = sample.teachers and self.teachers.not_finite.get(sample.id, sample.teachers)
                scored = f", scored by teacher {', '.join(map(repr, teachers))}" if teachers else ""
                culprits.append(self._place(sample) + scored)
            elif not loss.isfinite():
                culprits.append(f"the micro-batch of {', '.join(dict.fromkeys(map(self._place, samples[:5])))}")
        return culprits

    def _halt(self, step: int) -> None:
        """With a mended reward the next batch is scored afresh. The weights then move, so later ones are drawn anew."""
        is_intact = self._changed_step <= step  # or else the weights of that step are gone
        self.step = step = max(self._saved_step, step * is_intact)
        if is_intact:
            self.save_checkpoint(prune=False)
        ahead = getattr(self.config, "steps_per_rollout", 1)
        self.folder.delete_logs(self.world, lambda last_step: last_step > step + ahead)
        with self.world.barrier_after():
            self._log.keep_until(step)
            for path in self.folder.logs.glob("*/rewards-*.json") if self.world.is_main else ():
                path.unlink()


def _length_metrics(samples: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Of sampled replies."""
    if not (replies := [sample for sample in samples if {"length", "truncated"} <= sample.keys()]):
        return {}
    lengths, truncated = [reply["length"] for reply in replies], sum(reply["truncated"] for reply in replies)
    shares = {"truncated": truncated, "truncated_share": truncated / len(replies)}
    return {"length_mean": sum(lengths) / len(lengths), "length_max": max(lengths), **shares}
