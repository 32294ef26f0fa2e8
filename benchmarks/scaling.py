"""Each public function and command at a usual size and at ten times that, and start-up: python -m benchmarks.scaling

Linear work takes about ten times as long. Models are tiny, so that our own overhead is what shows.
"""

import contextlib
import csv
import gc
import io
import json
import os
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import harness
from benchmarks.sandbox import own_edge
from posttrain import agents, chat, cli, data, losses, quant, rewards, rollout, sandbox
from posttrain.models.backbone import Backbone
from posttrain.teachers import TeacherPool
from tests.agents.scripts import bash, play
from tests.rewards.scripted import ScriptedEngine, byte_tokenizer
from tests.saved_models import save_tiny
from tests.tiny_models import tiny_model

CPU = torch.device("cpu")
CASES = {}


def case(name, unit, size):
    """Registers `prepare(size, folder)`, which returns the function to time."""
    return lambda prepare: CASES.setdefault(name, (unit, size, prepare))[2]


def turns(count):
    pair = [{"role": "user", "content": "Why is it so? " * 5}, {"role": "assistant", "content": "Because. " * 9}]
    return pair * count


def samples(count, length=60, shared=20):
    chance = random.Random(0)
    prompts = [[chance.randrange(5, 90) for _ in range(shared)] for _ in range(count // 8 + 1)]
    tails = ([chance.randrange(5, 90) for _ in range(chance.randrange(1, length))] for _ in range(count))
    return [data.Sample.from_completion(f"{n:08}", prompts[n // 8], tail) for n, tail in enumerate(tails)]


def hidden_and_head(tokens):
    return torch.randn(tokens, 64, requires_grad=True), losses.Head(torch.randn(3000, 64, requires_grad=True))


@case("fused_kl", "tokens", 3000)
def _(size, folder):
    hidden, head = hidden_and_head(size)
    return lambda: losses.fused_kl(hidden, head, [losses.Target(hidden.flip(0), head)]).loss.backward()


@case("fused_log_probs", "tokens", 3000)
def _(size, folder):
    return lambda: losses.fused_log_probs(*hidden_and_head(size), torch.arange(size) % 3000).sum().backward()


@case("fused_grpo, with its advantages", "sequences of 3", 1000)
def _(size, folder):
    inputs, old = (*hidden_and_head(3 * size), torch.arange(3 * size) % 3000), torch.full((3 * size,), -20.0)
    values, groups = torch.rand(size).tolist(), [each // 8 for each in range(size)]
    return lambda: losses.fused_grpo(*inputs, [3] * size, losses.group_advantages(values, groups), old).loss.backward()


@case("quantize, to_fp8, dequantize", "rows of 1056", 1000)
def _(size, folder):
    return lambda values=torch.randn(size, 1056): quant.quantize(values).to_fp8().dequantize(torch.float32)  # noqa: B008


@case("enable_qat, export_mxfp4", "layers", 4)
def _(size, folder):
    model = tiny_model("qwen3_moe", num_hidden_layers=size)
    return lambda: (quant.enable_qat(model), quant.export_mxfp4(model, folder / "model"))


@case("pack", "samples", 100_000)
def _(size, folder):
    return partial(data.pack, np.random.default_rng(0).integers(1, 3000, size), 4096)


@case("Store, Plan, Loader", "samples", 3000)
def _(size, folder):
    def run(made=samples(size)):  # noqa: B008
        (store := data.Store(folder)).write(made)
        return [
            len(each.lengths)
            for batch in data.Loader(store, data.Plan(store.metadata(), 512, batch_size=64))
            for each in batch
        ]

    return run


@case("Backbone, with shared prompts", "samples in one pass", 80)
def _(size, folder):
    backbone, made = Backbone(tiny_model("llama")), samples(size)
    return lambda: backbone(made).sum().backward()


@case("TeacherPool.score", "samples", 200)
def _(size, folder):
    return partial(TeacherPool({name: save_tiny(folder / name) for name in "ab"}, device=CPU).score, samples(size))


def generating(folder, engine, requests):
    def run():
        with rollout.RolloutClient(engine, folder) as client:
            client.generate(requests)
        return rollout.describe_wal(folder)

    return run


@case("LocalEngine", "requests", 100)
def _(size, folder):
    requests = [rollout.Request(each.id, each.token_ids, 16) for each in samples(size)]
    return generating(folder, rollout.LocalEngine(tiny_model("llama")), requests)


@case("LocalEngine, MoE, with support and routing", "new tokens", 150)
def _(size, folder):
    model = tiny_model("qwen3_moe", max_position_embeddings=4096)
    engine = rollout.LocalEngine(model, keep_support=20, keep_routing=True)
    return generating(folder, engine, [rollout.Request(str(n), [5, 6], size, top_k=20) for n in range(4)])


@case("RolloutClient and its log", "requests", 2000)
def _(size, folder):
    engine = ScriptedEngine(lambda *_: "word " * 8, burst=8)
    return generating(folder, engine, [rollout.Request(str(n), [5, 6], 40) for n in range(size)])


@case("render", "turns", 2000)
def _(size, folder):
    return partial(chat.render, turns(size))


@case("StreamParser", "pieces", 20_000)
def _(size, folder):
    def run():
        parser = chat.StreamParser("high")
        for piece in ["a<b "] * size + ["</think>"]:
            parser.feed(piece)
        parser.finish()

    return run


@case("sequences", "turns", 200)
def _(size, folder):
    return partial(chat.chat_format(byte_tokenizer()).sequences, turns(size), effort="none")


def scoring(reward, size):
    numbers = random.sample(range(10**9), size)  # new ones each time, since verdicts are cached
    attempts = [rewards.Attempt(str(n), "", "?", rf"\boxed{{{n}/2}}", row={"answer": f"{n}/2"}) for n in numbers]
    return partial(rewards.Scorer({"reward": reward}).score, attempts)


case("Scorer, exact_match", "attempts", 2000)(lambda size, _: scoring(rewards.exact_match, size))
case("Scorer, math", "attempts", 50)(lambda size, _: scoring(rewards.math, size))


def command(recipe, folder, rows, *flags):
    model = save_tiny(folder / "model")
    with (folder / "rows.csv").open("w", newline="") as file:
        question = [json.dumps([{"role": "user", "content": f"Row {n}?"}]) for n in range(rows)]
        csv.writer(file).writerows([["prompt", "completion", "answer"], *([each, "Yes.", "Yes."] for each in question)])
    (folder / "reward.py").write_text("def varied(token_ids): return token_ids[0]")
    sampling = ["--prompts", folder / "rows.csv", "--max-new-tokens", 8]
    own = {
        "sft": ["--data", folder / "rows.csv"],
        "grpo": [*sampling, "--reward", f"{folder}/reward.py:varied"],
        "distill": [*sampling, "--teacher", f"a={model}"],
    }
    words = [recipe, "--model", model, "--out", folder / "run", "--device", "cpu", *own[recipe], *flags]
    return partial(cli.main, list(map(str, words)))


for name in ("sft", "grpo", "distill"):
    case(f"{name} --dry-run", "rows", 3000)(lambda n, at, name=name: command(name, at, n, "--dry-run"))
    case(f"{name} --steps", "steps", 10)(
        lambda n, at, name=name: command(name, at, 50, "--steps", n, "--batch-size", 8)
    )
    case(f"{name} --batch-size", "samples", 200)(
        lambda n, at, name=name: command(name, at, n, "--steps", 1, "--batch-size", n)
    )


@case("Sandbox: exec, fast-forward, read_log", "commands", 100)
def _(size, folder):
    def run():
        for _ in range(2):
            with sandbox.Sandbox.open(folder.name) as box:
                for _ in range(size):
                    box.exec("true")
        return list(sandbox.read_log(folder.name))

    return run


@case("Sandbox: write_file, read_file, fork", "MiB", 10)
def _(size, folder):
    def run(content=os.urandom(size << 20)):  # noqa: B008
        with sandbox.Sandbox.open() as box:
            box.write_file("file", content)
            with box.fork() as copy:
                assert copy.read_file("file") == content

    return run


@case("Sandbox: an agent's episode", "turns", 20)
def _(size, folder):
    task = agents.Task("t", [{"role": "user", "content": "Go."}], "high", window=1 << 20)
    return partial(play, folder, *[bash("echo hi")] * size, tasks=[task], max_turns=size)


def seconds(prepare, size):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        run = prepare(size, Path(folder))
        gc.collect()
        gc.freeze()  # a full collection of all that torch imported would swamp a short case
        try:
            return harness.timed(run, CPU)[1]
        finally:
            gc.unfreeze()


def start_up():
    programs = {"posttrain --help": ["-m", "posttrain", "--help"]}
    for module in (
        "torch",
        *(f"posttrain.{each}" for each in ("chat", "sandbox", "rollout", "rewards", "quant", "teachers")),
    ):
        programs[f"import {module}"] = ["-c", f"import {module}"]
    for name, arguments in programs.items():
        run = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
        yield {"program": name, "seconds": min(harness.timed(run, CPU)[1] for _ in range(2))}


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose names hold one of these")
    options = parser.parse_args()
    report, rows = harness.Report(options), []
    with contextlib.ExitStack() as stack:
        has_sandboxes = not os.geteuid() and stack.enter_context(own_edge())
        for name, (unit, size, prepare) in CASES.items():
            if any(part in name for part in options.only) and (has_sandboxes or not name.startswith("Sandbox")):
                _, usual, large = (seconds(prepare, each) for each in (size, size, 10 * size))
                rows.append(
                    {"case": name, "size": f"{size} {unit}", "ms": usual * 1e3, "ten times takes": large / usual}
                )
    report.table("Ten times the size", rows)
    if options.only == [""]:
        report.table("Start-up", list(start_up()))


if __name__ == "__main__":
    main()
