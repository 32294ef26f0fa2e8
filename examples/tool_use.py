"""Teaches SmolLM2-135M-Instruct to call Python by SFT, and improves it by GRPO in sandboxes, with a kill on the way.

    python examples/tool_use.py --out runs/tool-use

The demonstrations cover three of the five kinds of question, and half of them give the answer without the tool.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
from dataclasses import replace
from itertools import count
from pathlib import Path

from posttrain import recipes
from posttrain.agents import Tool, tool_schemas

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(__file__).with_name("tool_use.jinja")  # the model's own has no tools
KINDS = {"What is {} times {}?": "*", "Add {} and {}.": "+", "What is the remainder of {} divided by {}?": "%"}
KINDS |= {"Multiply {} by {}.": "*", "What is {} minus {}?": "-"}


async def run_python(sandbox, timeout, code=""):
    result = await sandbox.exec(["python", "-c", code], timeout)
    return (result.stdout + result.stderr).decode(errors="replace").strip().rpartition("\n")[2]


PYTHON = Tool("python", "Runs code.", {"type": "object", "properties": {"code": {"type": "string"}}}, run_python)


def problem(numbers, kind):
    expression, prompt = KINDS[kind].join(map(str, numbers)), [{"role": "user", "content": kind.format(*numbers)}]
    return {"prompt": prompt, "answer": str(eval(expression)), "code": f"print({expression})"}


def demonstration(row, chance):
    call = {"role": "assistant", "tool_calls": [{"name": "python", "arguments": {"code": row["code"]}}]}
    steps = [call, {"role": "tool", "content": row["answer"]}] if chance.random() < 0.5 else []
    messages = [*row["prompt"], *steps, {"role": "assistant", "content": row["answer"]}]
    return {"messages": messages, "tools": tool_schemas([PYTHON])}


def answer(completion, answer):  # whether the reply ends with the right number
    return float(completion.replace(",", "").rstrip(". ").split()[-1:] == [answer])


def grpo_until_killed(config, calls):  # just after a command has run, with other episodes under way
    numbers = count(1)

    async def run_or_die(*arguments, **code):
        result = await run_python(*arguments, **code)
        if next(numbers) == calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    recipes.grpo(config, tools=[replace(PYTHON, run=run_or_die)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="bfloat16", help="float32 is faster on a CPU without bfloat16 instructions")
    options = parser.parse_args()
    out, chance, kinds = options.out, random.Random(options.seed), list(KINDS)
    pairs = [(1000 + number // 900, 100 + number % 900) for number in chance.sample(range(9000 * 900), 900)]
    held_out = [problem(pair, kinds[place % 5]) for place, pair in enumerate(pairs[:100])]
    prompts = [problem(pair, chance.choice(kinds)) for pair in pairs[100:500]]
    data = [demonstration(problem(pair, chance.choice(kinds[:3])), chance) for pair in pairs[500:]]
    shared = {"seed": options.seed, "dtype": options.dtype, "chat_template": TEMPLATE}

    settings = {"steps": 50, "lr": 1e-3, "lr_schedule": "cosine", "lora_rank": 16} | shared
    taught = recipes.sft(recipes.SFTConfig(student=MODEL, data=data, out=out / "sft", **settings))

    shared |= {"rewards": [answer], "max_new_tokens": 48, "max_length": 192}
    settings = {"steps": 12, "lr": 2e-4, "lora_rank": 16, "group_size": 4, "checkpoint_every": 4} | shared
    config = recipes.GRPOConfig(student=taught, prompts=prompts, out=out / "grpo", agent_turns=2, **settings)
    if not config.out.exists():
        process = multiprocessing.get_context("spawn").Process(target=grpo_until_killed, args=(config, 100))
        process.start()
        process.join()
        print(f"the first start of GRPO ended with {process.exitcode}")
    models = {"untrained": MODEL, "sft": taught, "grpo": recipes.grpo(config, tools=[PYTHON])}

    results = {}
    for name, turns in {"with the tool": 2, "without": 0}.items():
        settings = {"prompts": held_out, "out": out / f"eval-{turns}-turns", "agent_turns": turns} | shared
        config = recipes.EvalConfig(models=list(models.values()), **settings)
        scores = recipes.evaluate(config, tools=[PYTHON]) if turns else recipes.evaluate(config)
        results[name] = {stage: scores[str(model)]["pass@1"] for stage, model in models.items()}
        print(name, results[name])
    (out / "results.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
