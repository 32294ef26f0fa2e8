"""Decoding at long context with Qwen3-8B's shape, and its attention kernel alone: python -m benchmarks.decoding PART"""

import random
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks import harness
from benchmarks.random_models import QWEN3_8B, random_model, toy
from posttrain.memory import GIB
from posttrain.models.decoding.pages import PAGE, pages_for
from posttrain.rollout import LocalEngine, Request
from posttrain_kernels.decode import paged_attention
from tests.losses.oracle import relative_error

# Sequences, and the tokens in each. The largest caches take 39 GiB.
ENGINE_CASES = [(1, 1024), (16, 16384), (256, 1024), (1, 16384), (32, 4096)]
ATTENTION_CASES = [(18, 16384), (37, 8192), (1, 16384), (256, 1024), (256, 4096)]
TOY_CASES = [(2, 8)]
PREFILL_TOKENS = 4096
_LARGEST_GAP, _LARGEST_ERROR = 0.25, 0.02


def cache_bytes(shape, tokens):
    return tokens * shape["num_hidden_layers"] * 2 * shape["num_key_value_heads"] * shape["head_dim"] * 2


@torch.no_grad()
def logprob_gap(model, request, token_ids, logprobs):
    """The mean distance from the log-probabilities of one plain forward pass."""
    inputs = torch.tensor([[*request.prompt_ids, *token_ids[:-1]]], device=model.device)
    logits = model(inputs, use_cache=False, logits_to_keep=len(token_ids)).logits[0]
    expected = logits.float().log_softmax(1)[range(len(token_ids)), token_ids].cpu()
    return float((expected - torch.tensor(logprobs)).abs().mean())


def measure_engine(model, shape, sequences, context, timed_steps):
    """Prefills all sequences, and then times steps in which all of them decode."""
    device, chance = model.device, random.Random(0)
    # The first sequence decodes while the others are prefilled. Two more steps capture a graph.
    new_tokens = -(-sequences * context // PREFILL_TOKENS) + 2 + timed_steps
    prompts = [chance.choices(range(shape["vocab_size"]), k=context) for _ in range(sequences)]
    requests = [Request(str(index), prompt, new_tokens + 1) for index, prompt in enumerate(prompts)]
    budget = cache_bytes(shape, (sequences * pages_for(context + new_tokens + 1) + 1) * PAGE)
    engine = LocalEngine(model, memory_gb=budget / GIB, max_batch_size=sequences, prefill_tokens=PREFILL_TOKENS)
    token_ids, logprobs = [], []

    def step():
        tokens = engine.step()
        if (last := requests[-1].id) in tokens.request_ids:
            token_ids.append(tokens.token_ids[place := tokens.request_ids.index(last)])
            logprobs.append(tokens.logprobs[place])

    def advance_to(count):
        while len(token_ids) < count:
            step()

    def run():
        for request in requests:
            engine.submit(request)
        return [harness.timed(partial(advance_to, count), device)[1] for count in (1, 3, 3 + timed_steps)]

    (prefill_seconds, _, decode_seconds), _, peak_mib = harness.measure(run, device)
    engine.close()
    seconds, gap = decode_seconds / timed_steps, logprob_gap(model, requests[-1], token_ids, logprobs)
    weights = sum(weight.nbytes for weight in model.parameters()) - model.get_input_embeddings().weight.nbytes
    faults = ["the engine and a plain forward pass disagree"] * (not gap < _LARGEST_GAP)
    faults += ["no CUDA graph was captured"] * (device.type == "cuda" and not engine.statistics.graphs_captured)
    return {
        "sequences": sequences,
        "context": context,
        "prefill tokens / s": sequences * context / prefill_seconds,
        "ms a step": seconds * 1e3,
        "tokens / s": sequences / seconds,
        "GB / s of weights and cache": (weights + cache_bytes(shape, sequences * context)) / seconds / 1e9,
        "cache GiB": budget / GIB,
        "peak GiB beyond the weights": peak_mib and peak_mib / 1024,
        "logprob_gap": gap,
        "decoder": engine.decoder,
        "graphs_captured": engine.statistics.graphs_captured,
        "graph_failures": engine.statistics.graph_failures,
        "failure": "; ".join(faults) or None,
    }


def measure_attention(shape, sequences, context, device):
    """One layer's attention over scattered pages, beside a copy of its keys, which moves as many bytes."""
    heads, key_heads, size = (shape[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    normal, pages = partial(torch.randn, dtype=torch.bfloat16, device=device), sequences * pages_for(context)
    query, (keys, values) = normal(sequences, heads, size), normal(2, pages * PAGE, key_heads, size)
    table, rows = torch.randperm(pages, device=device).view(sequences, -1), torch.arange(sequences, device=device)
    positions = torch.full_like(rows, context - 1)
    attend = partial(paged_attention, query, keys, values, table, rows, positions, PAGE, scale=size**-0.5)

    last = [plane.unflatten(0, (pages, PAGE))[table[-1]].flatten(0, 1)[:context] for plane in (keys, values)]
    last = [plane.transpose(0, 1).double() for plane in last]
    exact = F.scaled_dot_product_attention(query[-1].view(key_heads, -1, size).double(), *last).flatten(0, 1)
    error = relative_error(attend()[-1], exact)

    wrap = harness.in_cuda_graph if device.type == "cuda" else partial
    contenders = {"posttrain": partial(wrap, attend), "copy": partial(wrap, torch.empty_like(keys).copy_, keys)}
    ours, copy = harness.race(contenders, device, seconds=0.5, rounds=25).values()
    row = {"sequences": sequences, "context": context, "error": error}
    if failure := ours.failure or copy.failure or (None if error < _LARGEST_ERROR else "the output is wrong"):
        return row | {"failure": failure}
    speed = {"ms": ours.seconds * 1e3, "GB / s": 2 * keys.nbytes / ours.seconds / 1e9}
    return row | speed | {"share of copy bandwidth": copy.seconds / ours.seconds}


def main():
    parser = harness.parser(__doc__, toy=True)
    parser.add_argument("part", choices=["engine", "attention"])
    options = parser.parse_args()
    device, report = options.device, harness.Report(options)
    shape = toy(QWEN3_8B) if options.toy else QWEN3_8B
    if options.part == "attention":
        title = "Decode attention, {num_attention_heads} heads and {num_key_value_heads} key heads of {head_dim}, bf16"
        for case in TOY_CASES if options.toy else ATTENTION_CASES:
            report.row(title.format(**shape), measure_attention(shape, *case, device))
        return
    model, title = random_model(shape, device), "LocalEngine, {num_hidden_layers} layers of width {hidden_size}, bf16"
    measure_engine(model, shape, 1, 600, timed_steps=1)  # so that no case pays for a first call
    for case in TOY_CASES if options.toy else ENGINE_CASES:
        report.row(title.format(**shape), measure_engine(model, shape, *case, timed_steps=2 if options.toy else 32))


if __name__ == "__main__":
    main()
