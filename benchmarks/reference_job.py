"""Counts for the reference job, and the ESTIMATE of its step that follows: python -m benchmarks.reference_job

The job distils one 8B teacher into Qwen3-8B on eight H100s: 512 prompts of 500 tokens a step, with replies uniform in
4k to 16k tokens. The counts come from the real code and need no GPU. The seconds are arithmetic, never measured.

Drafts are assumed to be accepted as on a small model's short replies. The seconds leave out communication between
ranks, waiting for the slowest rank, the optimizer, and moving weights to the sampler and from the host.
"""

import os
import random
import statistics
import tempfile
import time
from bisect import bisect_right
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import harness, no_gpu
from benchmarks.backbone import TOKENS as LAYER_TOKENS
from benchmarks.backbone import layer_traffic
from benchmarks.fused_kl import bytes_moved
from benchmarks.random_models import QWEN3_8B, random_model, toy
from posttrain.memory import GIB
from posttrain.models.decoding import fp8
from posttrain.models.decoding.pages import PAGE, PagePool, pages_for
from posttrain.recipes import DistillConfig, dry_run
from posttrain.rollout import Request
from posttrain.rollout.carry import CarryOver, Progress
from posttrain.rollout.local.device_loop import drafts_for
from posttrain.rollout.local.engine import DRAFT_TOKENS, GPU_DEFAULTS
from posttrain.rollout.local.scheduler import Limits, Row, Scheduler
from tests.recipes.real_size import save_hollow

RANKS, REPLIES, PROMPT, SHORTEST, LONGEST = 8, 64, 500, 4096, 16384  # replies of one rank in a step

# Assumed, for an H100: 80% of its bandwidth, and the usual rates of cuBLAS and of fused attention.
BYTES_A_SECOND, MATMUL_FLOPS, FP8_MATMUL_FLOPS, ATTENTION_FLOPS = 0.8 * 3.35e12, 650e12, 1100e12, 350e12
KERNEL_SECONDS = 2e-6  # that each kernel of a graph takes, however little it does
# By the number of drafts: `benchmarks.real_replies acceptance` at temperature 1, for replies without a group.
TOKENS_A_PASS = [1.0, 1.22, 1.30, 1.33]

_LAYERS, _WIDTH, _VOCAB = (QWEN3_8B[name] for name in ("num_hidden_layers", "hidden_size", "vocab_size"))
_KEYS = QWEN3_8B["num_key_value_heads"], QWEN3_8B["head_dim"]
_LAYER_WEIGHTS = _LAYERS * _WIDTH * (2 * _WIDTH + 2 * _KEYS[0] * _KEYS[1] + 3 * QWEN3_8B["intermediate_size"])
_HEAD_WEIGHTS = _WIDTH * _VOCAB
_PAIR_FLOPS = 4 * _WIDTH * _LAYERS  # of one query and one key
_KL_TOKENS = 8192


class Setting(NamedTuple):
    max_staleness: int = 0
    draft_tokens: int = DRAFT_TOKENS
    fp8_kv_cache: bool = False
    fp8_sampler: bool = False


SETTINGS = [
    Setting(draft_tokens=0),
    Setting(),
    Setting(fp8_kv_cache=True),
    Setting(2, draft_tokens=0),
    Setting(2),  # distill's defaults
    Setting(2, draft_tokens=0, fp8_kv_cache=True),
    Setting(2, fp8_kv_cache=True),
    Setting(2, fp8_kv_cache=True, fp8_sampler=True),
]


def requests_of(count, prompt_tokens, new_tokens):
    chance = random.Random(0)
    return [Request(str(index), chance.choices(range(300), k=prompt_tokens), new_tokens) for index in range(count)]


def meta_model(layers):
    with torch.device("meta"):
        config = AutoConfig.for_model(**QWEN3_8B | {"num_hidden_layers": layers})
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@cache
def count_kernels(fp8_kv_cache=False, fp8_weights=False):
    """Of a decoding pass, from models of one and of two layers. A norm is one kernel, as on a GPU."""
    totals, options = [], {"fp8_kv_cache": fp8_kv_cache, "fp8_weights": fp8_weights, "cuda_graphs": False}
    for model in map(meta_model, (1, 2)):
        with (
            patch.object(torch, "rms_norm", lambda states, *_: states.clone()),
            patch.object(fp8, "has_fp8_matmul", lambda _: True),
            no_gpu.Transfers(counts := Counter()),
            no_gpu.Kernels(counts),
            no_gpu.idle_engine(model, counts, memory_gb=1, **options) as engine,
        ):
            engine.submit(*requests_of(1, 4, 32))
            for _ in range(3):
                counts.clear()
                engine.step()
        totals.append(counts["other launches"])
    return totals[0] + (_LAYERS - 1) * (totals[1] - totals[0])


def count_transfers():
    """The most in any step of a second rollout, in which rows join and leave. Its first step is apart."""
    requests = [replace(request, max_new_tokens=8 + int(request.id) % 3) for request in requests_of(64, 120, 1)]
    (_, (_, *steps)), _ = no_gpu.count_steps(meta_model(1), [requests] * 2, memory_gb=1)
    return {name: max(step[name] for step in steps) for name in ("uploads", "waits", "graph launches", "captures")}


def time_the_host(sequences=64, context=4096, steps=300):
    """Of steady steps, with as many weights to watch as the 8B. CUDA's own calls are not in it."""
    model = random_model(toy(QWEN3_8B) | {"num_hidden_layers": _LAYERS}, torch.device("cpu"))
    # With four tokens to draw from, a pass accepts about as many drafts as on real replies.
    with no_gpu.without_the_model(), no_gpu.idle_engine(model, vocab_size=4, memory_gb=4) as engine:
        for request in requests_of(sequences, context, 8 * steps):
            engine.submit(request)
        while engine.statistics.drafted_tokens == 0:
            engine.step()
        times, before = [], engine.statistics.sampled_tokens
        for _ in range(steps):
            start = time.perf_counter()
            engine.step()
            times.append(time.perf_counter() - start)
    tokens = (engine.statistics.sampled_tokens - before) / steps
    return {"sequences": sequences, "tokens a step": tokens, "host ms a step": statistics.median(times) * 1e3}


def planned_cache(fp8_sampler):
    """The bytes that the memory plan gives the KV cache on a card of 80 GB."""
    with tempfile.TemporaryDirectory() as name, patch.dict(os.environ, WORLD_SIZE=str(RANKS)):
        model = save_hollow(Path(name, "model"), QWEN3_8B)
        sizes = {"batch_size": RANKS * REPLIES, "max_new_tokens": LONGEST, "device_memory_gb": 79.1}
        config = DistillConfig(
            student=model,
            teachers={"teacher": model},
            prompts=[{"prompt": "x" * PROMPT}],
            out=Path(name, "run"),
            device="cuda",
            fp8_sampler=fp8_sampler,
            **sizes,
        )
        return dry_run(config).choices.kv_cache


class Rank:
    """One rank's rollouts through the real scheduler. Passes in which no row joins or leaves are taken together."""

    def __init__(self, setting, cache_bytes):
        pool = PagePool([_KEYS] * 2 * _LAYERS, torch.bfloat16, torch.device("cpu"), setting.fp8_kv_cache)
        self._setting, self._token_bytes = setting, pool.page_bytes / PAGE
        bytes_for = lambda lengths: pool.page_bytes * (sum(map(pages_for, lengths)) + 1)  # noqa: E731
        self._limits = Limits(*GPU_DEFAULTS, int(cache_bytes), bytes_for, crops=True, chunks=True)
        self._sampled, self.totals = Counter(), Counter()

    def sample(self, pauses):
        """As `CarryOver.take` calls it."""
        scheduler, lengths = (
            Scheduler(),
            {number: random.Random(number).randint(SHORTEST, LONGEST) for number in pauses},
        )
        for number, pause in pauses.items():
            request = Request(str(number), [number] * PROMPT, pause or LONGEST)
            scheduler.add(Row.start(request, [0] * self._sampled[number]))
        ends = {row: min(row.final_length, PROMPT + lengths[int(name)]) for name, row in scheduler.waiting.items()}
        while scheduler:
            self.totals["evictions"] += len(scheduler.evict(self._limits))
            scheduler.admit(self._limits)
            rows = list(scheduler.running.values())
            if all(row.cached == len(row.tokens) - 1 for row in rows):
                self._decode(rows, ends)
            else:
                self._prefill(scheduler.plan(self._limits))
            for row in rows:
                if len(row.tokens) >= ends[row]:
                    scheduler.remove(row.request.id)
                    self._sampled[int(row.request.id)] = ends[row] - PROMPT
        return {number: Progress(self._sampled[number], self._sampled[number] == lengths[number]) for number in pauses}

    def _prefill(self, work):
        tokens = sum(stop - row.cached for row, stop in work)
        pairs = sum((stop**2 - row.cached**2) / 2 for row, stop in work if stop - row.cached > 1)
        self._count(1, tokens, len(work), sum(stop for _, stop in work))
        self.totals.update(prefilled=sum(stop - row.cached for row, stop in work if stop - row.cached > 1))
        self.totals["seconds"] += pairs * _PAIR_FLOPS / ATTENTION_FLOPS
        for row, stop in work:
            row.cached = stop
            row.tokens += [0] * (stop == len(row.tokens))

    def _decode(self, rows, ends):
        lengths, limits = [len(row.tokens) for row in rows], self._limits
        weight_bytes = 2 * (_LAYER_WEIGHTS + 2 * _HEAD_WEIGHTS)
        drafts = drafts_for(len(rows), self._setting.draft_tokens, limits.bytes_for(lengths), weight_bytes, False)
        until_an_end = range(min(ends[row] - len(row.tokens) for row in rows))
        gain = bisect_right(until_an_end, limits.budget, key=lambda more: limits.bytes_for([n + more for n in lengths]))
        tokens = len(rows) * (1 + drafts)
        self._count(gain / TOKENS_A_PASS[drafts], tokens, tokens, sum(lengths) + len(rows) * gain / 2)
        for row in rows:
            row.tokens += [0] * gain
            row.cached += gain

    def _count(self, passes, tokens, draws, keys):
        """A matmul takes the longer of reading its weights and multiplying by them."""
        size, flops = (1, FP8_MATMUL_FLOPS) if self._setting.fp8_sampler else (2, MATMUL_FLOPS)
        seconds = _LAYER_WEIGHTS * max(size / BYTES_A_SECOND, 2 * tokens / flops)
        seconds += _HEAD_WEIGHTS * max(2 / BYTES_A_SECOND, 2 * draws / MATMUL_FLOPS)
        cache_bytes = passes * keys * self._token_bytes
        self.totals.update(
            passes=passes, cache_bytes=cache_bytes, seconds=passes * seconds + cache_bytes / BYTES_A_SECOND
        )


def count_rollouts(setting, cache_bytes, steps):
    """For each step of a run, its first and its last included."""
    rank, carry = Rank(setting, cache_bytes), CarryOver(REPLIES, setting.max_staleness, LONGEST)
    for step in range(steps):
        carry.take(step, steps * REPLIES, rank.sample)
    return {name: total / steps for name, total in rank.totals.items()}


def estimate_training(layer_bytes, kl_bytes):
    """Seconds of the teacher's forward pass, of the student's passes with recomputation, and of the loss."""
    lengths = range(PROMPT + SHORTEST, PROMPT + LONGEST + 1)
    tokens, pairs = REPLIES * statistics.fmean(lengths), REPLIES * statistics.fmean(n * n / 2 for n in lengths)
    matmuls, attention = 2 * _LAYER_WEIGHTS * tokens / MATMUL_FLOPS, pairs * _PAIR_FLOPS / ATTENTION_FLOPS
    elementwise = layer_bytes * _LAYERS * tokens / LAYER_TOKENS / BYTES_A_SECOND
    loss = (8 * _HEAD_WEIGHTS / MATMUL_FLOPS + kl_bytes / _KL_TOKENS / BYTES_A_SECOND) * (tokens - REPLIES * PROMPT)
    return {
        "teacher": matmuls + attention + elementwise / 4,
        "student": 4 * matmuls + 4.5 * attention + elementwise,
        "loss": loss,
    }


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=["host"], help="only the host's part of a decoding step")
    options = parser.parse_args()
    report = harness.Report(options)
    report.table("A decoding step", [time_the_host() | count_transfers()])
    if options.only:
        return
    layer_bytes, kl_bytes = layer_traffic()["bytes"], sum(bytes_moved(_KL_TOKENS, _WIDTH, _VOCAB).values())
    sizes = {"elementwise GB of a layer": layer_bytes / 1e9, f"GB of the KL for {_KL_TOKENS} tokens": kl_bytes / 1e9}
    report.table("Training", [sizes])

    caches = {fp8_sampler: planned_cache(fp8_sampler) for fp8_sampler in (False, True)}
    training = estimate_training(layer_bytes, kl_bytes)
    counts, estimates = [], []
    for setting in SETTINGS:
        cache_bytes, kernels = caches[setting.fp8_sampler], count_kernels(setting.fp8_kv_cache, setting.fp8_sampler)
        step = count_rollouts(setting, cache_bytes, steps=4 if options.quick else 12)
        counted = {"cache GiB": cache_bytes / GIB, "passes": step["passes"], "kernels a pass": kernels}
        counted |= {"evictions": step["evictions"], "tokens prefilled": step["prefilled"]}
        counts.append(setting._asdict() | counted | {"TB read": step["cache_bytes"] / 1e12})
        seconds = {"rollout": step["seconds"] + step["passes"] * kernels * KERNEL_SECONDS} | training
        estimates.append(setting._asdict() | seconds | {"in all": sum(seconds.values())})
    report.table("One rank's rollouts in a step, by the real scheduler and plan; drafts' acceptance is assumed", counts)
    report.table(
        "ESTIMATE of a step's seconds on eight H100s, not measured and without communication; the goal is 260",
        estimates,
    )


if __name__ == "__main__":
    main()
