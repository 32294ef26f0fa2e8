"""Sampling with long-tailed replies, on-policy and carried over: python -m benchmarks.carry_over [--learning]"""

import itertools
import json
import math
import random
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import harness
from posttrain.recipes import DistillConfig, distill
from posttrain.rollout import LocalEngine, Request, RolloutClient
from posttrain.rollout.carry import CarryOver, Progress
from posttrain.training import read_metrics
from tests import hub

EXAMPLES = Path(__file__).parents[1] / "examples"
BATCH = 16
# Log-normal lengths with a deviation of 1 in the logarithm, cut off where 1 reply in 50 is.
BUDGET_OVER_MEDIAN = 8


def requests_of(tokenizer, count, median):
    """Each has its length as its budget, so that every contender samples the same number of tokens."""
    chance, lines = random.Random(0), (EXAMPLES / "topics.jsonl").read_text(encoding="utf-8").splitlines()
    for number, line in zip(range(count), itertools.cycle(lines), strict=False):
        length = min(math.ceil(median * chance.lognormvariate(0, 1)), BUDGET_OVER_MEDIAN * median)
        prompt = tokenizer.apply_chat_template(json.loads(line)["prompt"], add_generation_prompt=True)["input_ids"]
        yield Request(str(number), prompt, length)


def sample_steps(engine, requests, max_staleness, budget):
    """The lengths that each step trains. The weights count as new at every step, so no cache outlives one."""
    carry, steps = CarryOver(BATCH, max_staleness, budget), []
    with tempfile.TemporaryDirectory() as folder, RolloutClient(engine, folder) as client:

        def sample(limits):
            pause_at = {str(number): limit for number, limit in limits.items() if limit}
            turns = client.generate((requests[number] for number in limits), pause_at=pause_at)
            return {int(turn.request_id): Progress(len(turn.token_ids), bool(turn.finish_reason)) for turn in turns}

        for step in range(len(requests) // BATCH):
            engine.weights_changed(step)
            numbers = carry.take(step, len(requests), sample)
            steps.append([len(client.logged(str(number)).token_ids) for number in numbers])
    return steps


def speed(report, options):
    model = AutoModelForCausalLM.from_pretrained(hub.INSTRUCT, dtype=torch.float32).to(options.device)
    requests = list(requests_of(AutoTokenizer.from_pretrained(hub.INSTRUCT), options.steps * BATCH, options.median))
    title = f"Sampling, SmolLM2-135M, {options.steps} steps of {BATCH} log-normal replies with median {options.median}"
    for max_staleness in options.max_staleness:
        engine, budget = LocalEngine(model), BUDGET_OVER_MEDIAN * options.median
        steps, seconds = harness.timed(partial(sample_steps, engine, requests, max_staleness, budget), options.device)
        tokens, counts = sum(map(sum, steps)), engine.statistics
        row = {"max_staleness": max_staleness, "tokens/s": tokens / seconds, "passes": counts.passes}
        row["prefilled tokens"] = counts.computed_tokens - counts.sampled_tokens + len(requests)
        row["mean trained length"] = tokens / len(requests)
        row["in the first half"] = fmean(length for lengths in steps[: len(steps) // 2] for length in lengths)
        report.row(title, row)


def learning(report, options):
    """The same prompts and seeds, and so about the same trained tokens."""
    settings = {"student": hub.INSTRUCT, "teachers": {"base": hub.BASE}, "device": str(options.device)}
    settings |= {"prompts": EXAMPLES / "topics.jsonl", "eval_prompts": EXAMPLES / "topics-held-out.jsonl"}
    settings |= {"steps": 18, "batch_size": 4, "max_new_tokens": 32, "lr": 5e-5, "lr_schedule": "cosine"}
    for seed, max_staleness in itertools.product(range(2), options.max_staleness):
        with tempfile.TemporaryDirectory() as out:
            distill(DistillConfig(out=out, seed=seed, max_staleness=max_staleness, lr_warmup_steps=3, **settings))
            steps = read_metrics(Path(out))
        row = {"seed": seed, "max_staleness": max_staleness, "trained tokens": sum(step["tokens"] for step in steps)}
        row |= {"held-out KL before": steps[0]["initial_eval_kl/base"], "after": steps[-1]["eval_kl/base"]}
        report.row("Distilling SmolLM2-135M into its instruct model", row)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--learning", action="store_true", help="compare the held-out KL of real runs instead")
    parser.add_argument("--max-staleness", type=int, nargs="+", default=[0, 2, 4])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--median", type=int, default=24)
    options = parser.parse_args()
    (learning if options.learning else speed)(harness.Report(options), options)


if __name__ == "__main__":
    main()
