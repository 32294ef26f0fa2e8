"""The same distillation by posttrain and by TRL, each in a fresh process so that its peak memory is its own."""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness


class Outcome(NamedTuple):
    """Medians over the steps after the first, and the process's peak resident memory less that of its imports."""

    seconds: float
    tokens_per_second: float
    peak_mib: float
    phases: dict


def in_a_fresh_process(run, config):
    """None if the peer is not installed."""
    with tempfile.TemporaryDirectory() as out, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(run, replace(config, out=Path(out))).result()
        except ImportError:
            return None


def ours(config):
    from posttrain.recipes.distill_loop import distill
    from posttrain.training.metrics_file import read_metrics

    before = harness.process_mib("VmRSS")
    distill(config)
    return _outcome(read_metrics(config.out)[1:], before)


def trl(config):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import DistillationConfig, DistillationTrainer

    before, rows, clock = harness.process_mib("VmRSS"), [], []

    class Timer(TrainerCallback):
        def on_step_end(self, *_, **__):
            clock.append(time.perf_counter())

        def on_log(self, *_, logs, **__):
            if len(clock) > 1 and "completions/mean_length" in logs:
                rows.append(
                    {"seconds": clock[-1] - clock[-2], "tokens": logs["completions/mean_length"] * config.batch_size}
                )

    settings = DistillationConfig(
        output_dir=str(config.out),
        max_steps=config.steps,
        per_device_train_batch_size=config.batch_size,
        max_completion_length=config.max_new_tokens,
        learning_rate=config.lr,
        beta=1.0,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        teacher_model_init_kwargs={name: {"dtype": "float32"} for name in config.teachers},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    prompts = Dataset.from_list([{"prompt": row["prompt"], "teacher_id": row["teacher"]} for row in config.prompts])
    teachers = {name: str(source) for name, source in config.teachers.items()}
    DistillationTrainer(str(config.student), teachers, settings, prompts, callbacks=[Timer()]).train()
    return _outcome(rows, before)


def _outcome(rows, before):
    phases = {name: statistics.median(row[name] for row in rows) for name in rows[0] if name.startswith("seconds")}
    speed = statistics.median(row["tokens"] / row["seconds"] for row in rows)
    return Outcome(phases.pop("seconds"), speed, harness.process_mib("VmHWM") - before, phases)
