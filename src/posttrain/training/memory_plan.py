"""Chooses the settings that make a job fit its memory, or refuses it with what would."""

import math
import os
import shutil
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product, takewhile
from pathlib import Path
from typing import Any

import torch

from posttrain.memory import GIB, free_bytes, total_bytes
from posttrain.teachers import TeacherConfig
from posttrain.training.config import TrainingConfig
from posttrain.training.dataset import Dataset
from posttrain.training.distributed import World, choose_device, launched_as_rank, planned_ranks
from posttrain.training.footprint import measure_footprint
from posttrain.training.memory_use import Choices, Job, Uses
from posttrain.training.policy import compute_dtype, layout_of
from posttrain.training.run_folder import RunFolder

# Tokens in a micro-batch: fewer than the first leave the device idle, and more than the second gain nothing.
_MICRO_BATCH = {"cpu": (4096, 4096), "cuda": (8192, 32768)}
# Held back for CUDA's context, NCCL and cuBLAS, and as a share for the gaps between allocations.
_CUDA_CONTEXT, _GAPS = 1.5 * GIB, 0.04
# Samples of many lengths leave more gaps, so training takes no more than this share for the sake of speed alone.
_COMFORTABLE = 0.9
_FEW_SEQUENCES = 4
_LAYOUT_FLAGS = ("context_parallel", "expert_parallel", "replicas")
_MEMORY_FLAGS = (
    "micro_batch_tokens",
    "gradient_checkpointing",
    "offload_optimizer",
    "kv_cache_gb",
    "teacher_memory_gb",
    "reference_memory_gb",
    "resident_heads",
    "teacher_cache_gb",
)


@dataclass(frozen=True)
class Limits:
    """In bytes. `host` is one rank's share of its machine."""

    device: float
    host: float = math.inf
    disk: float = math.inf


@dataclass(frozen=True)
class MemoryPlan:
    job: Job
    limits: Limits
    choices: Choices

    @property
    def settings(self) -> TrainingConfig:
        """The job's, with what the plan chose for the student and its optimizer."""
        chosen = ("micro_batch_tokens", "gradient_checkpointing", "offload_optimizer")
        return replace(self.job.config, **{name: getattr(self.choices, name) for name in chosen})

    @cached_property
    def capacity(self) -> int:
        """Of a micro-batch. A rank's share may exceed the mean, so it stops there if twice as much would not fit."""
        job, footprint = self.job, self.job.footprint
        ample = replace(job, footprint=replace(footprint, typical=2 * footprint.typical))
        return min(self.choices.micro_batch_tokens, (ample if replace(self, job=ample).fits else job).step_tokens)

    @property
    def teacher_config(self) -> TeacherConfig:
        choices, sizes = self.choices, self.job.footprint.teachers
        if sizes is None:
            raise ValueError("the run has no teachers: name them when the rows are read")
        take_turns = choices.offload_teachers and choices.teacher_heads < sizes.heads
        return TeacherConfig(
            memory_gb=min(choices.teacher_budget, sizes.resident + 2 * sizes.largest_part * sizes.heads) / GIB,
            offload=choices.offload_teachers,
            resident_heads=choices.teacher_heads if take_turns else _flag(self.job.config, "resident_heads"),
            cache_gb=choices.teacher_cache / GIB,
            batch_tokens=min(choices.micro_batch_tokens, self.capacity * self.job.steps_per_rollout),
            wave_tokens=choices.wave_tokens,
        )

    @property
    def phases(self) -> dict[str, Uses]:
        return self.job.phases(self.choices)

    @property
    def peak(self) -> float:
        return max(sum(uses.values()) for uses in self.phases.values())

    @property
    def usable(self) -> float:
        return self.limits.device * (1 - _GAPS) - _CUDA_CONTEXT * self.job.on_gpu

    @property
    def host(self) -> Uses:
        return self.job.host(self.choices)

    @property
    def disk(self) -> Uses:
        config = self.job.config
        # The oldest checkpoint is deleted only once the newest is whole.
        checkpoints = min(config.keep_checkpoints + 1, math.ceil(config.steps / config.checkpoint_every))
        return self.job.disk(self.choices, checkpoints + bool(config.keep_best))

    @property
    def fits(self) -> bool:
        return self.peak <= self.usable and sum(self.host.values()) <= self.limits.host

    @property
    def teachers_can_sample(self) -> bool:
        """Whether the largest teacher fits whole, with the KV cache of `job.warm_up_cache`, as in a warm-up."""
        footprint, teachers = self.job.footprint, self.job.footprint.teachers
        if teachers is None or self.choices.teacher_budget < teachers.largest:
            return False
        sampling = replace(footprint, teachers=replace(teachers, sample_themselves=True))
        return replace(self, job=replace(self.job, footprint=sampling)).fits

    @property
    def interleaved_sets(self) -> int:
        """How many sets of teachers can take turns on a rank without their heads being loaded again."""
        teachers, held = self.job.footprint.teachers, self.choices.teacher_heads
        if teachers is None or held >= teachers.heads:
            return self.job.config.batch_size * self.job.steps_per_rollout
        return max(1, held // teachers.per_sample)

    def with_choices(self, **choices: Any) -> "MemoryPlan":
        return replace(self, choices=replace(self.choices, **choices))

    def summary(self) -> str:
        choices, job, teachers = self.choices, self.job, self.job.footprint.teachers
        parts = [
            f"micro-batches of {choices.micro_batch_tokens:,} tokens",
            f"gradient checkpointing {'on' if choices.gradient_checkpointing else 'off'}",
            *[f"a KV cache of {_gib(self.phases.get('rollout', {}).get('KV cache', 0))}"] * job.has_sampler,
            *["teachers offloaded" if job.offloads_teachers(choices) else "teachers resident"] * bool(teachers),
            *["optimizer state offloaded"] * choices.offload_optimizer,
        ]
        summary = f"{_gib(self.peak)} of {_gib(self.limits.device)} at the peak, with {', '.join(parts)}"
        if job.has_sampler and choices.kv_cache < min(job.kv_cache(), job.kv_cache(_FEW_SEQUENCES)):
            summary += (
                f". That cache holds only {int(choices.kv_cache // job.kv_cache(1))} of the longest samples, so "
                "sampling will be slow; separate servers, or --qat for a mixture of experts, would leave it more room"
            )
        return summary

    def table(self) -> str:
        job, phases = self.job, self.phases
        uses = dict.fromkeys(use for phase in phases.values() for use, size in phase.items() if size)
        table = {use: [phase.get(use, 0) for phase in phases.values()] for use in uses}
        table["total"] = [sum(phase.values()) for phase in phases.values()]
        lines = [
            f"GiB on each of {job.ranks} {job.device.type} ranks, in {str(job.dtype).removeprefix('torch.')}, "
            f"for samples of up to {job.footprint.longest:,} tokens:",
            "".join(f"{name:>10}" for name in phases),
            *("".join(f"{size / GIB:10.2f}" for size in sizes) + f"  {use}" for use, sizes in table.items()),
            f"Plan: {self.summary()}.",
            *[f"Host memory of a rank: {_listed(self.host)}."] * job.on_gpu,
            f"Disk: {_listed(self.disk)}.",
        ]
        if math.isinf(self.limits.host):
            lines.append("This plan is for another machine, so this one's memory and disk were not checked.")
        return "\n".join(lines)


def plan_memory(config: TrainingConfig, dataset: Dataset[Any], world: World, limits: Limits) -> MemoryPlan:
    """Raises ValueError if the job cannot fit."""
    layout_of(config, world.size)
    dtype = compute_dtype(config, world.device)
    footprint = measure_footprint(config, dataset, dtype, on_gpu=world.device.type == "cuda")

    def leanest() -> MemoryPlan:
        longest, typical = dataset.longest_samples()
        sized = replace(footprint, longest=longest, typical=typical)
        return _leanest(Job(config, sized, world.device, dtype, world.size, world.distributed), limits)

    def fits() -> bool:
        plan = leanest()
        return plan.fits and (not plan.job.has_sampler or plan.choices.kv_cache >= plan.job.kv_cache(1))

    dataset.fit_replies(world.device.type, fits)
    plan = leanest()
    teachers = footprint.teachers
    if teachers and teachers.sample_themselves and plan.choices.teacher_budget < teachers.largest:
        raise ValueError(
            "the warm-up would sample from a teacher that does not fit in teacher_memory_gb; "
            "raise that, or give each row a completion"
        )
    if plan.job.has_sampler and plan.choices.kv_cache < plan.job.kv_cache(1):
        raise ValueError(f"kv_cache_gb must hold the longest sample, which takes {_gib(plan.job.kv_cache(1))}")
    if not plan.fits:
        raise ValueError(_refusal(plan))
    plan = _use_what_is_left(plan)
    if sum(plan.disk.values()) > limits.disk:
        fewer = ", or lower --keep-checkpoints or --checkpoint-every" * (config.steps > 1)
        raise ValueError(
            f"the run needs more disk than the {_gib(limits.disk)} that {config.out} has: {_listed(plan.disk)}. "
            f"Give --out a folder with more room, or train adapters with --lora-rank{fewer}"
        )
    return plan


def dry_run(dataset: Dataset[Any]) -> MemoryPlan:
    """Every check of a start that needs no weights. A device that this machine lacks stands for another machine."""
    config = dataset.config
    given, lacks_gpu = (config.device_memory_gb or 0) * GIB, config.device == "cuda" and not torch.cuda.is_available()
    if given and (lacks_gpu or given > 1.1 * total_bytes(choose_device(config.device))):
        device, limits = torch.device(config.device or "cuda"), Limits(given)
    else:
        device = choose_device(config.device)
        limits = measure_limits(config, device)
    RunFolder(config.out, config.fixed_settings(device.type) | dataset.settings)
    return plan_memory(config, dataset, World(0, planned_ranks(), device, launched_as_rank()), limits)


def measure_limits(config: TrainingConfig, device: torch.device) -> Limits:
    """What this rank may use now."""
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    host = free_bytes(torch.device("cpu")) / local_ranks + Job.python_bytes(device)  # which it has taken already
    given, out = config.device_memory_gb, Path(config.out).expanduser().absolute()
    # Newer checkpoints and a newer model take the place of these.
    replaced = sum(path.stat().st_size for path in out.glob("checkpoints/*[0-9]/*.safetensors"))
    disk = shutil.disk_usage(next(folder for folder in (out, *out.parents) if folder.exists())).free + replaced
    return Limits(given * GIB if given else free_bytes(device) if device.type == "cuda" else host, host, disk)


def _flag(config: TrainingConfig, *names: str) -> Any:
    """The value of whichever of these settings the recipe has."""
    return next((getattr(config, name) for name in names if hasattr(config, name)), None)


def _leanest(job: Job, limits: Limits) -> MemoryPlan:
    """The choices that need the least, as far as the flags leave them open. They may still not fit."""
    config, teachers = job.config, job.footprint.teachers
    budget, kv_cache = _flag(config, "teacher_memory_gb", "reference_memory_gb"), _flag(config, "kv_cache_gb")
    choices = Choices(
        gradient_checkpointing=config.gradient_checkpointing is not False,
        micro_batch_tokens=config.micro_batch_tokens or job.footprint.longest,
        kv_cache=job.kv_cache(1) if kv_cache is None else kv_cache * GIB,
        offload_optimizer=False,
        offload_teachers=False,
        teacher_budget=math.inf if budget is None else budget * GIB,
        teacher_heads=min(_flag(config, "resident_heads") or 1, teachers.heads) if teachers else 0,
        wave_tokens=job.footprint.longest,
        teacher_cache=(_flag(config, "teacher_cache_gb") or 0) * GIB,
    )
    # On a CPU, the host's memory is the device's.
    optimizer = {False, job.on_gpu} if config.offload_optimizer is None else {config.offload_optimizer}
    plans = [
        MemoryPlan(job, limits, replace(choices, offload_optimizer=moments, offload_teachers=weights))
        for moments, weights in product(optimizer, {False, bool(teachers)})
    ]

    def need(plan: MemoryPlan) -> tuple[bool, float]:
        return not plan.fits, sum(sum(uses.values()) for uses in plan.phases.values())

    return min(plans, key=need)


def _use_what_is_left(plan: MemoryPlan) -> MemoryPlan:
    """Spends memory on speed, first where that gains most."""
    job, config, teachers = plan.job, plan.job.config, plan.job.footprint.teachers
    ranks = config.context_parallel  # that share a micro-batch
    efficient, ample = (ranks * tokens for tokens in _MICRO_BATCH[job.device.type])
    sizes = [size for size in (1 << power for power in range(8, 31)) if size > job.footprint.longest]

    def attempt(choice: str, values: Sequence[Any], *flags: str, share: float = 1.0) -> None:
        """Takes the last of the values that fits, unless a flag has decided."""
        nonlocal plan
        for value in reversed(values) if _flag(config, *flags) is None else ():
            better = plan.with_choices(**{choice: value})
            if better.fits and sum(better.phases["training"].values()) <= share * plan.usable:
                plan = better
                return

    def room_for_cache() -> float:
        without_cache = plan.with_choices(kv_cache=0).phases.get("rollout", plan.phases["update"])
        return plan.usable - sum(without_cache.values()) - 1

    if job.samples_here:  # the cache decides how many sequences decode together, and rollouts take most of a step
        attempt("kv_cache", [min(job.kv_cache(), room_for_cache())], "kv_cache_gb")
    attempt("micro_batch_tokens", [size for size in sizes if size <= efficient], "micro_batch_tokens")
    if teachers:
        budget = plan.choices.teacher_budget
        heads = teachers.heads if budget >= teachers.resident else min(teachers.heads, budget // teachers.loading_head)
        attempt("teacher_heads", range(1, int(heads) + 1), "resident_heads")
        attempt("wave_tokens", [size for size in sizes if size <= ranks * TeacherConfig.wave_tokens])
    attempt("offload_optimizer", [False], "offload_optimizer")
    attempt("offload_teachers", [False])
    attempt("gradient_checkpointing", [False], "gradient_checkpointing", share=_COMFORTABLE)
    larger = [size for size in sizes if plan.choices.micro_batch_tokens < size <= ample]
    attempt("micro_batch_tokens", larger, "micro_batch_tokens", share=_COMFORTABLE)
    if teachers:
        spare = min(plan.limits.host - sum(plan.host.values()), math.inf if job.on_gpu else plan.usable - plan.peak)
        attempt("teacher_cache", [min(spare / 2, 2 * job.teacher_states(job.rollout_tokens))], "teacher_cache_gb")
    # A judge's prompts, and decoders that are not paged, need more than was counted. A server on a CPU would take it.
    if job.has_sampler and (job.on_gpu or not job.shares_with_server):
        attempt("kv_cache", [room_for_cache()], "kv_cache_gb")
    return plan


def _refusal(plan: MemoryPlan) -> str:
    job, limits = plan.job, plan.limits
    if plan.peak > plan.usable:
        phase, uses = max(plan.phases.items(), key=lambda item: sum(item[1].values()))
        need = f"{phase} needs {_listed(uses)}, and {_gib(max(0, plan.usable))} of {_gib(limits.device)} are usable"
    else:
        need = f"it needs host memory of {_listed(plan.host)}, and has {_gib(limits.host)}"
    remedies = "; or ".join(_remedies(plan))
    return (
        f"the job does not fit, with {job.ranks} rank(s) and samples of up to {job.footprint.longest:,} tokens: "
        f"{need}. It would fit {remedies}"
    )


def _remedies(plan: MemoryPlan) -> Iterator[str]:
    job, config, footprint = plan.job, plan.job.config, plan.job.footprint

    def fits(**changes: Any) -> bool:
        return _leanest(replace(job, **changes), plan.limits).fits

    def cut(length: int) -> Any:
        return replace(footprint, longest=length, typical=min(length, footprint.typical))

    given = [name for name in _MEMORY_FLAGS if _flag(config, name) is not None]
    for names in [*([name] for name in given), given]:
        if names and fits(config=replace(config, **dict.fromkeys(names))):  # type: ignore[arg-type]
            yield "without " + " and ".join(f"--{name.replace('_', '-')}" for name in names)
            break
    if flags := _fitting_layout(job, plan.limits):
        yield f"with {flags}"
    doubled = [job.ranks << power for power in range(1, 11)]
    each = "" if job.on_gpu else " with this much memory each"
    if ranks := next((ranks for ranks in doubled if fits(ranks=ranks, sharded=True)), None):
        yield f"on {ranks} ranks{each}"
    for fewer in () if flags else takewhile(lambda count: count != ranks, doubled):
        if flags := _fitting_layout(replace(job, ranks=fewer, sharded=True), plan.limits):
            yield f"on {fewer} ranks{each}, with {flags}"
            break
    # Lengths count from 1, so the number that fit is also the longest of them.
    if length := bisect_left(range(1, footprint.longest), True, key=lambda length: not fits(footprint=cut(length))):
        flag = "--max-length" if not hasattr(config, "prompts") else "--max-new-tokens, or --effort-window"
        yield f"with samples of up to {length:,} tokens ({flag})"
    separate: Any = {"engine": "vllm", "servers": ["URL"], "server_tensor_parallel": 1, "server_args": ""}
    if job.has_sampler and fits(config=replace(config, **separate)):
        yield "with servers on other GPUs (--engine vllm, with --server or --server-gpus)"
    if plan.peak > plan.usable:
        yield f"with {_gib((plan.peak + _CUDA_CONTEXT * job.on_gpu) / (1 - _GAPS) * 1.005)} for each rank"
    else:
        yield f"with {_gib(sum(plan.host.values()))} of host memory for each rank"


def _fitting_layout(job: Job, limits: Limits) -> str:
    """The flags of the layout that fits with the fewest changes and then the smallest groups; or nothing."""
    footprint, own = job.footprint, [getattr(job.config, name) for name in _LAYOUT_FLAGS]
    divisors = [count for count in range(1, job.ranks + 1) if job.ranks % count == 0]
    contexts = divisors if footprint.splits else [1]
    experts = [count for count in divisors if (footprint.student.experts or 1) % count == 0]
    replicas = [count for count in divisors if count <= job.config.replicas]

    def changes(counts: Sequence[int]) -> dict[str, Any]:
        return {name: count for name, count, old in zip(_LAYOUT_FLAGS, counts, own, strict=True) if count != old}

    layouts = [counts for counts in product(contexts, experts, replicas) if job.ranks % (counts[1] * counts[2]) == 0]
    for counts in sorted(layouts, key=lambda counts: (len(changes(counts)), counts[0] + counts[1] - counts[2])):
        config = replace(job.config, **changes(counts))
        if _leanest(replace(job, config=config, footprint=footprint.with_expert_ranks(counts[1])), limits).fits:
            return " ".join(f"--{name.replace('_', '-')} {count}" for name, count in changes(counts).items())
    return ""


def _gib(size: float, unit: str = " GiB") -> str:
    return (f"{size / GIB:.3g}" if size < 100 * GIB else f"{size / GIB:,.0f}") + unit


def _listed(uses: Uses) -> str:
    total = sum(uses.values())
    large = sorted((use for use in uses if uses[use] > total / 50), key=lambda use: -uses[use])
    parts = ", ".join(f"{use} {_gib(uses[use], '')}" for use in large)
    return f"{_gib(total)} ({parts})"
