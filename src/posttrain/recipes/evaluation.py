"""Accuracy: of any models side by side, and of a run's student and teachers on its held-out prompts."""

import gc
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from transformers import TrainerState

from posttrain import rollout
from posttrain.agents import DEFAULT_TOOLS, AnyTool
from posttrain.disk import write_atomically
from posttrain.memory import GIB, free_bytes, return_cached_memory
from posttrain.models.loading.model import load_model
from posttrain.recipes.configs import EvalConfig
from posttrain.rewards.accuracy import Outcome, as_metrics, summarize
from posttrain.training import Job, Prompts, Rewards, Rollouts, Run, SamplingConfig, Stopped, Trajectory, read_prompts
from posttrain.training.config import support_width
from posttrain.training.distributed import StopSignal, World, join_world
from posttrain.training.jobs import group_jobs, play_each
from posttrain.training.metrics import say
from posttrain.training.policy import compute_dtype
from posttrain.training.record import command, versions, without_secrets
from posttrain.training.replies import FOLDER, Reply, Speller, write_replies
from posttrain.training.run_folder import RunFolder, remove
from posttrain.training.token_logs import TokenLogs
from posttrain.training.tokenized import is_main

__all__ = ["accuracy", "evaluate", "held_out_accuracy", "read", "teachers_accuracy"]

_CACHE_SHARE = 0.85  # of what the weights leave; the rest is for a pass's activations and logits


def evaluate(config: EvalConfig, *, tools: Sequence[AnyTool] = DEFAULT_TOOLS) -> dict[str, dict[str, Any]]:
    inputs, results = read(config, tools), dict[str, Any]()
    first = next(iter(inputs.values()))[0]
    # A token log is named for all that decides its tokens, so a folder may be used again with any settings.
    folder = RunFolder(config.out, {"recipe": config.RECIPE, "rows_version": first.settings["rows_version"]})
    with join_world(config.device) as world, folder.claimed(world), StopSignal(world) as stop:
        folder.about = {"command": command(), "versions": versions(), "models": list(inputs)}
        if date := next((prompts.date for prompts, _ in inputs.values() if prompts.date), None):
            folder.choices["date"] = date.isoformat()
        world.on_main(folder.write_record)
        world.on_main(remove, folder.path / FOLDER)
        for index, (name, (prompts, rewards)) in enumerate(inputs.items(), 1):
            logs = TokenLogs(folder.logs, prompts, world, stop)
            if world.is_main:
                say(f"{name} answers {len(prompts.items):,} prompts with {config.samples} samples each")
            try:
                trajectories = _sample(config, logs, rewards)
            except Stopped:
                raise Stopped(f"stopped while {name} was answering; the same command resumes the evaluation") from None
            gc.collect()  # the next model needs this one's memory
            return_cached_memory(world.device)
            stem = re.sub(r"[^\w.]+", "-", name)[-80:].strip("-.")
            _keep_replies(folder.path, logs, f"{index}-{stem}", trajectories)
            results[name] = accuracy(world, rewards, trajectories, config.pass_threshold)
            if results[name]["reward"] is None:
                error = world.gather([trajectory.error for trajectory in trajectories[:1]])[0]
                raise ValueError(f"every reward failed for {name}: {error}. The same command scores its replies again")
            world.on_main(write_atomically, folder.path / "results.json", json.dumps(results, indent=2) + "\n")
    return results


def read(config: EvalConfig, tools: Sequence[AnyTool] = DEFAULT_TOOLS) -> dict[str, tuple[Prompts, Rewards]]:
    """By model. All are read before any is loaded, so that a mistake in the last costs no time."""
    shared = {setting.name for setting in fields(SamplingConfig)} & {setting.name for setting in fields(config)}
    settings, inputs = {name: getattr(config, name) for name in shared}, {}
    for model in config.models:
        name = without_secrets(str(model))
        if is_main() and len(config.models) > 1:  # each has a template and a context of its own
            say(f"for {name}:")
        sampling = SamplingConfig(student=model, **settings)
        prompts = read_prompts(sampling, tools=tools, rewarded=True, held_out_split=True, rewards=config.rewards)
        rewards = Rewards(prompts, config.rewards, config.reward_weights, timeout=config.reward_timeout)
        inputs[name] = prompts, rewards
    if is_main() and len({len(prompts.items) for prompts, _ in inputs.values()}) > 1:
        say("warning: the models skip different rows; with --overlong truncate, all are scored on the same prompts")
    return inputs


def accuracy(
    world: World, rewards: Rewards, trajectories: Sequence[Trajectory], threshold: float | None = None
) -> dict[str, Any]:
    """Of all ranks' scored trajectories. Empty if there are none."""
    outcomes = [Outcome(*values) for values in world.gather(rewards.outcomes(trajectories, threshold))]
    return summarize(outcomes) if outcomes else {}


def held_out_accuracy(run: Run, rewards: Rewards, trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """The student's, as metrics."""
    summary = accuracy(run.world, rewards, trajectories)
    others = {name: summary[name] for name in ("reward", "length_mean", "truncated_share", "failed_rewards")}
    return as_metrics(summary) | {name: value for name, value in others.items() if value is not None}


def teachers_accuracy(run: Run, rollouts: Rollouts, rewards: Rewards) -> dict[str, float]:
    """Each teacher's, on the held-out prompts that give it weight."""
    if not run.memory.teachers_can_sample:
        run.warn("a teacher does not fit the device beside the student; `posttrain eval` can score the teachers")
        return {}
    metrics: dict[str, float] = {}
    for name in sorted(run.dataset.teachers):
        if summary := accuracy(run.world, rewards, rollouts.held_out(teacher=name, rewards=rewards)):
            metrics |= {f"teacher/{name}/{metric}": value for metric, value in as_metrics(summary).items()}
    return metrics


def _sample(config: EvalConfig, logs: TokenLogs, rewards: Rewards) -> list[Trajectory]:
    """This rank's. They are scored again at each start, so that a reward may be mended."""
    prompts, world, width = logs.prompts, logs.world, support_width(config.top_k, config.top_p)

    def play_and_score(client: rollout.RolloutClient, jobs: Sequence[Job]) -> list[Trajectory]:
        ended, console = dict[str, Trajectory](), Console(stderr=True)
        with Progress(console=console, transient=True, disable=not (world.is_main and console.is_terminal)) as bar:
            task = bar.add_task("sampling", total=len(jobs))

            def on_end(trajectory: Trajectory) -> None:
                ended[trajectory.job.id] = trajectory
                bar.advance(task)

            play_each(prompts, client, jobs, on_end)
        trajectories = [ended[job.id] for job in jobs]
        scores = rewards.score(trajectories, client.generate, TrainerState())
        for trajectory, score in zip(trajectories, scores, strict=True):
            trajectory.reward, trajectory.rewards, trajectory.error = score
        return trajectories

    groups, size = {}, max(2, config.samples)  # numbered even if there is one, so that more samples keep the first
    for number in range(len(prompts.items)):
        id = f"seed{config.seed}-prompt{number:07}"
        groups[number] = group_jobs(prompts, id, number, size, width, config.top_p)[: config.samples]
    settings = prompts.config.fixed_settings(world.device.type) | prompts.settings
    settings |= {"rewards": None, "top_k": width, "top_p": config.top_p}
    settings |= {"fp8_kv_cache": config.fp8_kv_cache, "fp8_weights": config.fp8_sampler}
    # The digest of a model covers only a sample of its weights, which two fine-tunes of a few layers may share.
    settings["files"] = world.gather([[checkpoint.fingerprint for checkpoint in prompts.student.checkpoints]])[0]
    log = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()[:16]
    engine: Any = _LazyEngine(partial(_load_engine, config, prompts, world))
    return logs.play(log, engine, world.size, groups, play_and_score)


class _LazyEngine:
    """Is made at the first request that the token log cannot answer, so a finished model is not loaded again."""

    def __init__(self, make: Callable[[], rollout.Engine]) -> None:
        self._make = cache(make)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._make(), name)

    def close(self) -> None:
        if self._make.cache_info().currsize:
            self._make().close()


def _load_engine(config: EvalConfig, prompts: Prompts, world: World) -> rollout.Engine:
    fp8: dict[str, Any] = {"fp8_kv_cache": config.fp8_kv_cache, "fp8_weights": config.fp8_sampler}
    with torch.accelerator.device_index(world.device.index):  # an agent's first request comes on another thread
        model = load_model(prompts.student, compute_dtype(prompts.config, world.device), world.device)
        return rollout.LocalEngine(model, prompts.vocabulary.size, memory_gb=_cache_gb(config, model), **fp8)


def _cache_gb(config: EvalConfig, model: Any) -> float | None:
    """None leaves it to the engine, which takes half of the host's free memory."""
    if config.kv_cache_gb or not (config.device_memory_gb or model.device.type == "cuda"):
        return config.kv_cache_gb
    weights = model.get_memory_footprint() / GIB
    room = config.device_memory_gb - weights if config.device_memory_gb else free_bytes(model.device) / GIB
    if room <= 0:
        raise ValueError(f"the model's weights take {weights:.3g} GiB, which is all of device_memory_gb or more")
    return room * _CACHE_SHARE


def _keep_replies(path: Path, logs: TokenLogs, stem: str, trajectories: Sequence[Trajectory]) -> None:
    speller, replies = Speller(logs.prompts.tokenizer), []
    for trajectory in trajectories:
        job, error = trajectory.job, trajectory.error and without_secrets(trajectory.error)
        reply = speller.reply(
            job.id,
            trajectory.turns[0].request.prompt_ids,
            trajectory.response_ids,
            place=without_secrets(job.prompt.place),
            group=job.group,
            reward=trajectory.reward,
            rewards=trajectory.rewards,
            truncated=trajectory.turns[-1].finish_reason == "length",
            error=error,
        )
        replies.append(vars(reply))
    gathered = sorted(logs.world.gather(replies), key=lambda reply: reply["id"])
    logs.world.on_main(write_replies, path, stem, (Reply(**reply) for reply in gathered))
