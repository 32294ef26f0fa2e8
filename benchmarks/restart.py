"""How soon a run on many rows reaches its first step, at first and on a restart: python -m benchmarks.restart

The model is tiny, with SmolLM2's tokenizer and template, so the time and the memory are those of the rows.
"""

import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks import harness
from posttrain.recipes import GRPOConfig, SFTConfig, rl, supervised
from posttrain.training import Run
from tests import hub

TEXT = "a baker sells loaves each morning and keeps half of the rest for her three friends who pay twice"


def write_rows(path, count):
    """In GSM8K's shape."""
    chance, words = random.Random(0), TEXT.split()
    with path.open("w") as file:
        for number in range(count):
            question, steps = (" ".join(chance.choices(words, k=40)) for _ in range(2))
            print(json.dumps({"question": f"{question} {number}?", "answer": f"{steps}\n#### {number}"}), file=file)
    return path


def save_model(folder):
    tokenizer = AutoTokenizer.from_pretrained(hub.download(hub.INSTRUCT))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def until_the_first_step(config):
    """With the imports done, but for those that loading a model brings."""
    results, optim_step, began = {}, Run.optim_step, time.perf_counter()

    def timed_step(*arguments, **options):
        results.update({"seconds": time.perf_counter() - began, "peak MiB": harness.process_mib("VmHWM")})
        results["CPU seconds"] = sum(os.times()[:4]) - cpu
        return optim_step(*arguments, **options)

    Run.optim_step, cpu = timed_step, sum(os.times()[:4])
    {"grpo": rl.grpo, "sft": supervised.sft}[config.RECIPE](config)
    return results


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", help="by default 10,000 and a million, or with --quick 50,000")
    parser.add_argument("--recipe", choices=["grpo", "sft"], default="grpo")
    options = parser.parse_args()
    report, rows = harness.Report(options), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["POSTTRAIN_CACHE"] = str(folder / "cache")
        settings = {"student": save_model(folder / "model"), "steps": 1, "batch_size": 8, "device": str(options.device)}
        for count in options.rows or [10_000, 50_000 if options.quick else 1_000_000]:
            path, out = write_rows(folder / f"{count}.jsonl", count), folder / f"run-{count}"
            if options.recipe == "sft":
                config = SFTConfig(data=path, out=out, **settings)
            else:
                config = GRPOConfig(prompts=path, out=out, rewards=["math"], max_new_tokens=8, **settings)
            for steps, start in enumerate(["first", "restart"], 1):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    results = fresh.submit(until_the_first_step, replace(config, steps=steps)).result()
                rows.append({"rows": count, "start": start} | results)
    report.table(f"{options.recipe}, from the end of the imports to the first step's gradients", rows)


if __name__ == "__main__":
    main()
