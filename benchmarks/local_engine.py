"""LocalEngine with the WAL on, beside transformers' generate and generate_batch: python -m benchmarks.local_engine"""

import math
import random
import tempfile
from functools import partial

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, LlamaConfig

from benchmarks import harness
from posttrain.rollout import LocalEngine, Request, RolloutClient

SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}

# lengths, requests, prompt tokens, new tokens (the most, where mixed); the first two are the headline
CASES = {
    "cpu": [
        ("mixed", 24, 48, 64),
        ("equal", 8, 32, 64),
        ("equal", 32, 16, 16),
        ("equal", 1, 32, 32),
        ("groups", 16, 200, 16),
    ],
    "cuda": [
        ("mixed", 256, 256, 256),
        ("equal", 64, 128, 128),
        ("equal", 8, 64, 64),
        ("mixed", 1024, 256, 256),
        ("groups", 256, 1024, 128),
    ],
}

# Plain sampling, as LocalEngine does it. Nothing ends a row but its budget, so all contenders do the same work.
SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "pad_token_id": 0}


def workload(lengths, count, prompt_tokens, new_tokens, vocab_size):
    """Prompts share nothing, except in groups, where eight are the same.

    Mixed completions are geometric with a mean of a third of the limit, and cut there.
    """
    generator, requests = random.Random(0), []
    for index in range(count):
        size, budget = prompt_tokens, new_tokens
        if lengths == "mixed":
            size = generator.randint(max(prompt_tokens // 6, 1), prompt_tokens)
            budget = min(math.ceil(generator.expovariate(3 / new_tokens)), new_tokens)
        if lengths != "groups" or index % 8 == 0:
            prompt_ids = [generator.randrange(1, vocab_size) for _ in range(size)]
        requests.append(Request(str(index), prompt_ids, budget))
    return requests


def ours(model, requests):
    engine = LocalEngine(model)

    def run():
        with tempfile.TemporaryDirectory() as folder, RolloutClient(engine, folder) as client:
            return sum(len(rollout.token_ids) for rollout in client.generate(requests))

    return run


def generate(model, requests, batch_size):
    """Batches are sorted by prompt length. Each runs to its longest completion, which nobody knows beforehand."""
    requests, tokens = sorted(requests, key=lambda request: len(request.prompt_ids)), 0
    for start in range(0, len(requests), batch_size):
        batch = requests[start : start + batch_size]
        width, most = len(batch[-1].prompt_ids), max(request.max_new_tokens for request in batch)
        rows = [[0] * (width - len(request.prompt_ids)) + list(request.prompt_ids) for request in batch]
        input_ids = torch.tensor(rows, device=model.device)
        output = model.generate(input_ids, attention_mask=(input_ids != 0).long(), max_new_tokens=most, **SAMPLING)
        tokens += sum(min(output.shape[1] - width, request.max_new_tokens) for request in batch)
    return tokens


def generate_batch(model, requests):
    """It takes one budget for all, so mixed lengths go to the manager that it wraps."""
    longest = max(len(request.prompt_ids) + request.max_new_tokens for request in requests)
    options = {
        "generation_config": GenerationConfig(eos_token_id=-1, max_new_tokens=requests[0].max_new_tokens, **SAMPLING)
    }
    if model.device.type == "cpu":  # by default it claims most of the machine's memory
        blocks = len(requests) * (longest // 256 + 2)
        options["continuous_batching_config"] = ContinuousBatchingConfig(num_blocks=blocks, max_batch_tokens=512)
    if len({request.max_new_tokens for request in requests}) == 1:
        results = model.generate_batch(
            [list(request.prompt_ids) for request in requests], progress_bar=False, **options
        ).values()
    else:
        with model.continuous_batching_context_manager(**options) as manager:
            for request in requests:
                manager.add_request(list(request.prompt_ids), request.id, request.max_new_tokens)
            results = [manager.get_result(timeout=120) for _ in requests]
    if not all(result and result.error is None for result in results):
        raise RuntimeError("a request failed")
    return sum(len(result.generated_tokens) for result in results)


def contenders(model, requests, lengths):
    # Where no row ends early, nothing beats one batch.
    sizes = {math.ceil(len(requests) / parts) for parts in ((1, 2, 4) if lengths == "mixed" else (1,))}
    return {
        "posttrain": partial(ours, model, requests),
        **{f"generate, batch {size}": partial(partial, generate, model, requests, size) for size in sorted(sizes)},
        "generate_batch": partial(partial, generate_batch, model, requests),
    }


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--case", nargs=4, action="append", metavar=("mixed|equal|groups", "REQUESTS", "PROMPT", "NEW"))
    parser.add_argument("--layers", type=int, default=SMOLLM2_135M["num_hidden_layers"])
    parser.add_argument("--only", nargs="+", default=[""], help="beside posttrain, contenders whose names start so")
    options = parser.parse_args()
    device, report = options.device, harness.Report(options)
    torch.manual_seed(0)
    config = LlamaConfig(**SMOLLM2_135M | {"num_hidden_layers": options.layers}, eos_token_id=None)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()
    generate(model, workload("equal", 2, 4, 2, config.vocab_size), 2)  # slow contenders are timed on their first call

    for lengths, *sizes in options.case or CASES[device.type][: 2 if options.quick else None]:
        requests = workload(lengths, *map(int, sizes), config.vocab_size)
        everyone = contenders(model, requests, lengths)
        chosen = {name: each for name, each in everyone.items() if name.startswith(("posttrain", *options.only))}
        results = harness.race(chosen, device, score=int, seconds=1.0 if device.type == "cuda" else 10.0)
        title = "{} lengths, {} requests, up to {} prompt and {} new tokens".format(lengths, *sizes)
        report.race(
            f"{title} (SmolLM2-135M's shape, {options.layers} layers, {dtype})",
            results,
            tokens=lambda result: result.score,
            **{"tokens / s": lambda result: result.score / result.seconds},
        )


if __name__ == "__main__":
    main()
