"""Teaches SmolLM2-135M-Instruct to judge answers to sums, and compares its verdicts with a verifier's.

    python examples/train_judge.py --out runs/judge

The judge is not told the right answer. It is measured on sums that it was not trained on, in either order.
"""

import argparse
import itertools
import json
import random
from pathlib import Path
from statistics import fmean

from transformers import AutoModelForCausalLM, AutoTokenizer

from posttrain.chat import chat_format
from posttrain.recipes import SFTConfig, sft
from posttrain.rewards import exact_match, judging_messages, parse_verdict, verdict_line
from posttrain.rollout import LocalEngine, Request, RolloutClient

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def case(pair, chance):
    """Two responses, each of which is right half of the time."""
    first, second = chance.sample(pair, 2)
    answer = first + second
    responses = [str(answer + chance.choice([0] * 6 + [-3, -2, -1, 1, 2, 3])) for _ in range(2)]
    messages = judging_messages(f"What is {first} + {second}?", responses, "Correctness.", "Grade these.")
    right = [exact_match(response, str(answer)) == 1 for response in responses]
    return {"messages": messages, "sum": f"{first} + {second} = {answer}", "responses": responses, "right": right}


def demonstration(case):
    lines = [case["sum"]]
    for number, (response, is_right) in enumerate(zip(case["responses"], case["right"], strict=True), 1):
        lines.append(f"Response {number} is {response}, {'right' if is_right else 'wrong'}")
    lines.append(verdict_line(case["responses"], [9 if is_right else 1 for is_right in case["right"]]))
    return {"messages": [*case["messages"], {"role": "assistant", "content": "\n".join(lines)}]}


def measure(model, cases, log, dtype):
    """At the temperature of `Judge`. A score above 5 says that a response is right."""
    chat = chat_format(AutoTokenizer.from_pretrained(model))
    prompts = [chat.prompt(case["messages"]) for case in cases]
    requests = [Request(str(number), ids, 64, 0.7, stop_ids=chat.stop_ids) for number, ids in enumerate(prompts)]
    with RolloutClient(LocalEngine(AutoModelForCausalLM.from_pretrained(model, dtype=dtype)), log) as client:
        judgements = client.generate(requests)
    valid, agreements = 0, []
    for case, judgement in zip(cases, judgements, strict=True):
        try:
            scores = parse_verdict(chat.reply(judgement.token_ids).message["content"], case["responses"])
        except ValueError:
            continue
        if judgement.finish_reason == "stop":
            valid += 1
            agreements += [(score > 5) == is_right for score, is_right in zip(scores, case["right"], strict=True)]
    return {"valid": valid / len(cases), "agreement": fmean(agreements) if agreements else None}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--dtype", default="bfloat16", help="float32 is faster on a CPU without bfloat16 instructions")
    options = parser.parse_args()
    out, chance = options.out, random.Random(options.seed)
    pairs = chance.sample(list(itertools.combinations(range(2, 22), 2)), 190)
    held_out = [case(pair, chance) for pair in pairs[:50] * 2]
    data = [demonstration(case(pair, chance)) for pair in pairs[50:] * 8]

    settings = {"batch_size": 4, "lr": 1e-3, "lr_warmup_steps": 5, "lr_schedule": "cosine", "lora_rank": 16}
    settings |= {"steps": options.steps, "seed": options.seed, "dtype": options.dtype}
    judge = sft(SFTConfig(student=MODEL, data=data, out=out / "sft", **settings))

    results = {"right_responses": fmean(is_right for case in held_out for is_right in case["right"])}
    for name, model in {"trained": judge, "untrained": MODEL}.items():
        results[name] = measure(model, held_out, out / f"held-out-{name}-{options.steps}", options.dtype)
        print(name, results[name])
    (out / "results.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
