"""From a random model to one merged student, on CPU: SFT, GRPO for each specialist, then on-policy distillation.

    python examples/pipeline.py --out runs/pipeline

The demonstrations are sloppy: they ramble before they answer, and mostly just repeat the digits. GRPO makes each
specialist right, and a length penalty makes it brief.
"""

import argparse
import json
import random
import string
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from posttrain.chat import add_special_tokens, chat_format
from posttrain.recipes import DistillConfig, GRPOConfig, SFTConfig, distill, grpo, sft
from posttrain.rollout import LocalEngine, Request, RolloutClient

TASKS = {"reverse": lambda digits: digits[::-1], "sort": lambda digits: "".join(sorted(digits))}
WINDOW = 40
SHARED = {"effort": "high", "effort_windows": {"high": WINDOW}, "device": "cpu", "checkpoint_every": 1000}


def save_base(folder):
    """A random two-layer model over single characters, with the tokens of DeepSeek-V4's format."""
    letters = ["<end>", *string.ascii_lowercase, *string.digits, " ", "."]
    core = Tokenizer(models.WordLevel({letter: index for index, letter in enumerate(letters)}))
    core.pre_tokenizer, core.decoder = pre_tokenizers.FixedLength(1), decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    add_special_tokens(tokenizer)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(
        vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, initializer_range=0.08, **shape
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def problems(task, numbers):
    return [
        {"prompt": [{"role": "user", "content": f"{task} {digits}"}], "answer": TASKS[task](digits), "teacher": task}
        for digits in numbers
    ]


def demonstration(row, chance):
    answer = row["answer"] if chance.random() < 0.4 else row["prompt"][0]["content"].split()[1]
    reply = {"role": "assistant", "reasoning_content": "." * chance.randint(0, 16), "content": answer}
    return {"messages": [*row["prompt"], reply]}


def measure(folder, rows, log):
    """The share of sampled answers that are right, and their mean length in tokens."""
    chat = chat_format(AutoTokenizer.from_pretrained(folder))
    prompts = [chat.prompt(row["prompt"], effort="high") for row in rows]
    requests = [Request(str(n), ids, WINDOW - len(ids), stop_ids=chat.stop_ids) for n, ids in enumerate(prompts)]
    with RolloutClient(LocalEngine(AutoModelForCausalLM.from_pretrained(folder)), log) as client:
        rollouts = client.generate(requests)

    def answer(rollout):
        try:
            return chat.reply(rollout.token_ids, "high").message["content"]
        except ValueError:
            return None

    right = sum(answer(rollout) == row["answer"] for rollout, row in zip(rollouts, rows, strict=True))
    return {"accuracy": right / len(rows), "tokens": sum(len(reply.token_ids) for reply in rollouts) / len(rows)}


def plot(out, runs):
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, key, title in zip(figure.subplots(1, 2), ("reward", "length_mean"), ("Reward", "Tokens"), strict=True):
        for name in runs:
            rows = map(json.loads, (out / name / "metrics.jsonl").read_text().splitlines())
            axes.plot(*zip(*((row["step"], row[key]) for row in rows), strict=True), label=name)
        axes.set(title=title, xlabel="GRPO step", ylim=(0, None))
    axes.legend()
    figure.savefig(out / "grpo.png", dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    out, chance, shared = options.out, random.Random(options.seed), SHARED | {"seed": options.seed}
    numbers = [f"{number:04}" for number in chance.sample(range(10_000), 4_200)]
    training, held_out = ({task: problems(task, part) for task in TASKS} for part in (numbers[200:], numbers[:200]))
    everything = [row for rows in training.values() for row in rows]
    torch.manual_seed(options.seed)
    save_base(out / "base")

    data = [demonstration(row, chance) for row in everything]
    schedule = {"lr": 4e-3, "lr_schedule": "cosine", "lr_warmup_steps": 20, "batch_size": 48}
    trained = {"sft": sft(SFTConfig(student=out / "base", data=data, out=out / "sft", steps=600, **schedule, **shared))}

    specialists = {"reverse": ("reverse", 0.0), "sort": ("sort", 0.0), "sort-brief": ("sort", 1.0)}
    for name, (task, penalty) in specialists.items():
        settings = {"rewards": ["exact_match"], "effort_length_penalties": {"high": penalty}, "batch_size": 64}
        config = GRPOConfig(
            student=trained["sft"], prompts=training[task], out=out / name, steps=100, lr=3e-4, **settings, **shared
        )
        trained[name] = grpo(config)
    plot(out, specialists)

    teachers = {"reverse": trained["reverse"], "sort": trained["sort-brief"]}
    settings = {"steps": 100, "batch_size": 48, "lr": 1e-3, "lr_schedule": "cosine"}
    trained["merged"] = distill(
        DistillConfig(
            student=trained["sft"], teachers=teachers, prompts=everything, out=out / "merged", **settings, **shared
        )
    )

    results = {
        name: {task: measure(folder, rows, out / "held-out" / f"{name}-{task}") for task, rows in held_out.items()}
        for name, folder in trained.items()
    }
    (out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    for name, by_task in results.items():
        cells = (f"{task} {got['accuracy']:4.0%} in {got['tokens']:4.1f} tokens" for task, got in by_task.items())
        print(f"{name:12}", *cells, sep="   ")


if __name__ == "__main__":
    main()
