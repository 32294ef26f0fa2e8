"""Whole steps of distill, grpo and sft beside TRL's trainers, on CPU in fp32: python -m benchmarks.recipes"""

import json
import random
from dataclasses import replace
from pathlib import Path

from benchmarks import harness, whole_runs
from posttrain.recipes import DistillConfig, GRPOConfig, SFTConfig
from tests import hub

ROOT = Path(__file__).parents[1]
# A recipe, samples per step, and the most tokens of a reply.
HEADLINE = [("distill", 8, 64), ("grpo", 8, 64), ("sft", 8, 256)]
LARGER = [("distill", 16, 256), ("grpo", 16, 128), ("sft", 4, 1024)]


def varied(completions, **_):
    """Differs within nearly every group, so that no sample can be skipped for want of an advantage."""
    return [random.Random(str(each)).random() for each in completions]


def conversations(count, tokens):
    """Answers of a quarter of `tokens` up to all of them, in words that are one token each."""
    chance, words = (
        random.Random(0),
        ["the", "sea", "is", "warm", "and", "we", "can", "see", "a", "small", "boat", "on", "it", "in", "summer"],
    )
    lines = (ROOT / "examples" / "conversations.jsonl").read_text(encoding="utf-8").splitlines()
    for _ in range(count):
        answer = " ".join(chance.choices(words, k=chance.randint(tokens // 4, tokens)))
        yield {"messages": [json.loads(chance.choice(lines))["messages"][0], {"role": "assistant", "content": answer}]}


def configure(recipe, batch_size, tokens, steps):
    shared = {"student": hub.INSTRUCT, "out": "", "steps": steps, "batch_size": batch_size, "device": "cpu"}
    if recipe == "sft":
        return SFTConfig(data=list(conversations(steps * batch_size, tokens)), **shared)
    lines = (ROOT / "examples" / "prompts.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [{"prompt": json.loads(line)["prompt"], "teacher": "large"} for line in lines] * batch_size
    if recipe == "grpo":
        return GRPOConfig(prompts=rows, rewards=[varied], max_new_tokens=tokens, **shared)
    return DistillConfig(prompts=rows, teachers={"large": hub.LARGE}, max_new_tokens=tokens, **shared)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--case", nargs=3, action="append", metavar=("RECIPE", "BATCH", "TOKENS"))
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--without-peer", action="store_true")
    parser.add_argument("--max-staleness", type=int, help="for distill, in place of its default")
    options = parser.parse_args()
    report = harness.Report(options)
    contenders = {"posttrain": whole_runs.ours} | ({} if options.without_peer else {"TRL": whole_runs.trl})
    for recipe, batch_size, tokens in options.case or HEADLINE + LARGER * (not options.quick):
        config, rows = configure(recipe, int(batch_size), int(tokens), options.steps), []
        if recipe == "distill" and options.max_staleness is not None:
            config = replace(config, max_staleness=options.max_staleness)
        for name, run in contenders.items():
            outcome = whole_runs.in_a_fresh_process(run, config)
            cells = outcome and {"tokens/s": outcome.tokens_per_second, "peak MiB": outcome.peak_mib, **outcome.phases}
            rows.append({"contender": name, **(cells or {"failure": "absent"})})
        report.table(f"{recipe}, SmolLM2-135M, batch {batch_size}, up to {tokens} tokens", rows)


if __name__ == "__main__":
    main()
