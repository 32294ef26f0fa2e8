"""The teacher pool's memory, and what streaming costs a step, on CPU: python -m benchmarks.teachers"""

import random
import shutil
import string
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import harness, whole_runs
from posttrain.data import Sample
from posttrain.memory import GIB
from posttrain.recipes import DistillConfig
from posttrain.teachers import TeacherConfig, TeacherPool
from tests.saved_models import TOKENS, tiny_tokenizer
from tests.tiny_models import tiny_model

CPU = torch.device("cpu")
VOCAB = 8192
# 54 million parameters, stored in bf16; and a student of 17 million.
TEACHER = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 16, "num_attention_heads": 8}
STUDENT = TEACHER | {"num_hidden_layers": 3}


def save(folder, shape):
    tiny_model("llama", vocab_size=VOCAB, initializer_range=0.02, **shape).bfloat16().save_pretrained(folder)
    tiny_tokenizer([*TOKENS, *(f"<{index}>" for index in range(VOCAB - len(TOKENS)))]).save_pretrained(folder)
    return folder


def run_config(student, teachers, batch_size, new_tokens, budget):
    """Every step has the same number of samples for each teacher."""
    names = list(teachers)
    texts = ("".join(random.choices(string.ascii_letters, k=32)) for _ in range(batch_size))
    prompts = [{"prompt": text, "teacher": names[index % len(names)]} for index, text in enumerate(texts)]
    sizes = {"steps": 3, "batch_size": batch_size, "max_new_tokens": new_tokens, "teacher_memory_gb": budget}
    return DistillConfig(student=student, teachers=teachers, prompts=prompts, out="", device="cpu", **sizes)


def peak_memory(student, teachers, budget):
    for label, run, count in [
        ("posttrain", whole_runs.ours, 4),
        ("posttrain", whole_runs.ours, 16),
        ("TRL", whole_runs.trl, 16),
    ]:
        config = run_config(student, dict(list(teachers.items())[:count]), 16, 16, budget)
        outcome = whole_runs.in_a_fresh_process(run, replace(config, steps=2))
        yield {
            "contender": label,
            "teachers": count,
            **({"peak MiB": outcome.peak_mib} if outcome else {"failure": "absent"}),
        }


def step_times(student, teachers, budget, batch_sizes):
    twelve = dict(list(teachers.items())[:12])
    for batch_size in batch_sizes:
        resident, streamed = (
            whole_runs.in_a_fresh_process(whole_runs.ours, run_config(student, twelve, batch_size, 64, each))
            for each in (100.0, budget)
        )
        yield {
            "batch": batch_size,
            "resident s": resident.seconds,
            "streamed s": streamed.seconds,
            "ratio": streamed.seconds / resident.seconds,
            "of which teachers, resident": resident.phases["seconds_teachers"],
            "streamed": streamed.phases["seconds_teachers"],
        }


def oversized(folder, size):
    samples = [Sample.from_completion(str(index), [5], torch.randint(VOCAB, (63,)).tolist()) for index in range(16)]
    results = []
    for budget in (2 * size, size / 4):
        pool = TeacherPool({"t": folder}, TeacherConfig(memory_gb=budget, batch_tokens=256), device=CPU)
        _, seconds, peak = harness.measure(partial(pool.score, samples), CPU)
        results.append(torch.cat([pool.hidden_states("t", sample) for sample in samples]))
        yield {
            "budget MiB": budget * 1024,
            "resident + peak MiB": pool.resident_bytes / harness.MIB + peak,
            "seconds": seconds,
            "same bits": torch.equal(results[0], results[-1]),
            "cache bytes / token": pool.counters.peak_cache_bytes // len(results[0]),
            "logits would take": 4 * VOCAB,
        }


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[48, 144])
    options = parser.parse_args()
    report = harness.Report(options)
    random.seed(0)
    with tempfile.TemporaryDirectory() as root:
        student, first = save(Path(root, "student"), STUDENT), save(Path(root, "teacher"), TEACHER)
        teachers = {f"t{index:02}": shutil.copytree(first, Path(root, str(index))) for index in range(16)}
        size = 2 * (first / "model.safetensors").stat().st_size / GIB
        report.table(f"A teacher of {size * 1024:.0f} MiB, alone", list(oversized(first, size)))
        report.table("Peak memory of a run, with the budget of one teacher", list(peak_memory(student, teachers, size)))
        times = step_times(student, teachers, size, options.batch_sizes[-1:] if options.quick else options.batch_sizes)
        report.table("A step with 12 teachers; 32 prompt and 64 new tokens", list(times))


if __name__ == "__main__":
    main()
