"""Decoding at long context with Qwen3-8B's shape, and its attention kernel alone: python -m benchmarks.decoding PART"""

import random
import time
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F

from benchmarks import harness
from benchmarks.random_models import QWEN3_8B, random_model, toy
from benchmarks.real_replies import logprob_gap
from posttrain.memory import GIB
from posttrain.models.attention.variant import Variant
from posttrain.models.decoding import transfers
from posttrain.models.decoding.attention import lay_out
from posttrain.models.decoding.decoder import Span
from posttrain.models.decoding.pages import PAGE, PagePool, pages_for
from posttrain.rollout import LocalEngine, Request
from tests.losses.oracle import relative_error

# Sequences, the tokens in each, and options. The first has the target of 80%. The largest caches take 39 GiB.
ENGINE_CASES = [
    (64, 4096, {}),
    (64, 4096, {"draft_tokens": 3}),
    (64, 4096, {"fp8_kv_cache": True, "fp8_weights": True}),
    (1, 16384, {}),
    (16, 16384, {}),
    (256, 1024, {}),
]
TOY_ENGINE_CASES = [(2, 8, {"draft_tokens": 1, "fp8_kv_cache": True})]
# Sequences, the tokens in each, the new ones among those, and options.
ATTENTION_CASES = [
    (64, 4096, 1, {}),
    (64, 4096, 1, {"fp8": True}),
    (18, 16384, 1, {}),
    (1, 16384, 1, {}),
    (256, 1024, 1, {}),
    (64, 4096, 1, {"group_size": 8}),
    (8, 512, 512, {}),
    (1, 16384, 4096, {}),
]
TOY_ATTENTION_CASES = [(2, 70, 1, {"fp8": True, "group_size": 2}), (1, 8, 4, {})]
PREFILL_TOKENS = 4096
_LARGEST_GAP, _LARGEST_FP8_GAP, _LARGEST_ERROR = 0.25, 1.0, 0.02


def cache_bytes(shape, tokens, fp8=False):
    head = shape["head_dim"] + 4 if fp8 else 2 * shape["head_dim"]
    return tokens * shape["num_hidden_layers"] * 2 * shape["num_key_value_heads"] * head


def share_of_bandwidth(bytes_a_second, device):
    """Of the limit that the memory's clock and bus set."""
    memory = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    if not hasattr(memory, "memory_clock_rate"):
        return None
    return bytes_a_second / (2 * memory.memory_clock_rate * 1e3 * memory.memory_bus_width / 8)


@contextmanager
def timing_waits():
    """Gives a list, which gets the seconds of each wait for the device."""
    waits, fence = [], transfers.fence

    def timed_wait(wait):
        start = time.perf_counter()
        wait()
        waits.append(time.perf_counter() - start)

    with patch.object(transfers, "fence", lambda device: partial(timed_wait, fence(device))):
        yield waits


def measure_engine(model, shape, sequences, context, options, timed_steps):
    """Prefills all sequences, and then times steps in which all of them decode."""
    device, chance, options = model.device, random.Random(0), {"draft_tokens": 0} | options
    fp8_cache, fp8_weights = options.get("fp8_kv_cache"), options.get("fp8_weights")
    # The first sequence decodes while the others are prefilled. A few more steps capture the graphs.
    new_tokens = -(-sequences * context // PREFILL_TOKENS) + (5 + timed_steps) * (1 + options["draft_tokens"])
    prompts = [chance.choices(range(shape["vocab_size"]), k=context) for _ in range(sequences)]
    requests = [Request(str(index), prompt, new_tokens) for index, prompt in enumerate(prompts)]
    budget = cache_bytes(shape, (sequences * pages_for(context + new_tokens) + 1) * PAGE, fp8_cache)
    engine = LocalEngine(
        model, memory_gb=budget / GIB, max_batch_size=sequences, prefill_tokens=PREFILL_TOKENS, **options
    )
    steps = []

    def prefill():
        while not (steps and requests[-1].id in steps[-1].request_ids):
            steps.append(engine.step())

    def decode(count):
        steps.extend(engine.step() for _ in range(count))

    for request in requests:
        engine.submit(request)
    prefill_seconds = harness.timed(prefill, device)[1]
    decode(3)
    # No synchronization, which would count the pass that runs ahead: each step waits for one pass.
    with timing_waits() as waits:
        start = time.perf_counter()
        decode(timed_steps)
        seconds = (time.perf_counter() - start) / timed_steps
    engine.close()

    pairs = (zip(step.request_ids, step.token_ids, step.logprobs, strict=True) for step in steps)
    _, token_ids, logprobs = zip(
        *(item for items in pairs for item in items if item[0] == requests[-1].id), strict=True
    )
    gap = logprob_gap(model, requests[-1], list(token_ids), logprobs)
    layers = sum(weight.nbytes for weight in model.model.layers.parameters()) / (2 if fp8_weights else 1)
    read = layers + model.lm_head.weight.nbytes + cache_bytes(shape, sequences * context, fp8_cache)
    largest_gap = _LARGEST_FP8_GAP if fp8_cache or fp8_weights else _LARGEST_GAP
    faults = ["the engine and a plain forward pass disagree"] * (not gap < largest_gap)
    faults += ["no CUDA graph was captured"] * (device.type == "cuda" and not engine.statistics.graphs_captured)
    return {
        "sequences": sequences,
        "context": context,
        "options": " ".join(f"{name}={value}" for name, value in options.items() if value) or None,
        "prefill tokens / s": sequences * context / prefill_seconds,
        "ms a step": seconds * 1e3,
        "host ms": (seconds - sum(waits) / timed_steps) * 1e3,
        "tokens / s": sum(len(step.token_ids) for step in steps[-timed_steps:]) / timed_steps / seconds,
        "GB / s of weights and cache": read / seconds / 1e9,
        "share of the bandwidth's limit": share_of_bandwidth(read / seconds, device),
        "cache GiB": budget / GIB,
        "logprob_gap": gap,
        "decoder": engine.decoder,
        "graphs_captured": engine.statistics.graphs_captured,
        "graph_failures": engine.statistics.graph_failures,
        "failure": "; ".join(faults) or None,
    }


def measure_attention(shape, sequences, context, new, device, fp8=False, group_size=1):
    """One layer's attention, with the write of the new keys and values. A group shares all that is not new."""
    heads, key_heads, size = (shape[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    pool = PagePool([(key_heads, size)] * 2, torch.bfloat16, device, fp8)
    pool.expected = sequences * pages_for(context)
    for row in range(sequences):
        if row % group_size:
            pool.fork(row - 1, row, context - new)
        pool.extend(row, context)
        if not row % group_size:
            pool.write(0, pool.send(pool.slots(row, context)), *normal(2, context, key_heads, size))
    batch, last = lay_out(pool, [Span(row, [0] * context, context - new, context) for row in range(sequences)])
    query = normal(sequences * new, heads, size)
    attend = partial(batch.attend, 0, query, *normal(2, sequences * new, key_heads, size), Variant(size**-0.5))

    output, slots = attend()[last[-1]], pool.send(pool.slots(sequences - 1, context))
    states = [plane[slots].transpose(0, 1).double() for plane in pool.read(0)]
    exact = F.scaled_dot_product_attention(query[last[-1]].view(key_heads, -1, size).double(), *states)
    error = relative_error(output, exact.flatten(0, 1))

    wrap = harness.in_cuda_graph if device.type == "cuda" else partial
    (result,) = harness.race({"posttrain": partial(wrap, attend)}, device, seconds=0.5, rounds=25).values()
    row = {"sequences": sequences, "context": context, "new": new, "fp8": fp8, "group": group_size, "error": error}
    if failure := result.failure or (None if error < _LARGEST_ERROR else "the output is wrong"):
        return row | {"failure": failure}
    rate = (pool.used - pool.spare_pages) * pool.page_bytes / result.seconds
    flops = 4 * sequences * new * (context - new / 2) * heads * size / result.seconds
    speed = {"ms": result.seconds * 1e3, "GB / s": rate / 1e9, "TFLOP / s": flops / 1e12}
    return row | speed | {"share of the bandwidth's limit": share_of_bandwidth(rate, device)}


def main():
    parser = harness.parser(__doc__, toy=True)
    parser.add_argument("part", choices=["engine", "attention"])
    options = parser.parse_args()
    device, report = options.device, harness.Report(options)
    shape = toy(QWEN3_8B) if options.toy else QWEN3_8B
    if options.part == "attention":
        title = "Paged attention, {num_attention_heads} heads and {num_key_value_heads} key heads of {head_dim}, bf16"
        for *sizes, variant in TOY_ATTENTION_CASES if options.toy else ATTENTION_CASES:
            report.row(title.format(**shape), measure_attention(shape, *sizes, device, **variant))
        return
    model, title = random_model(shape, device), "LocalEngine, {num_hidden_layers} layers of width {hidden_size}, bf16"
    if not options.toy:
        measure_engine(model, shape, 1, 600, {}, timed_steps=1)  # so that no case pays for a first call
    for case in TOY_ENGINE_CASES if options.toy else ENGINE_CASES:
        report.row(title.format(**shape), measure_engine(model, shape, *case, timed_steps=1 if options.toy else 32))


if __name__ == "__main__":
    main()
