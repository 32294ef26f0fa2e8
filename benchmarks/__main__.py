"""Runs every benchmark, each in its own process, and goes on past a failure: python -m benchmarks

With --gpu-check it runs the GPU tests first, keeps to the headline cases, stays offline and ends within 8 minutes.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

GPU_CHECK_SECONDS = 460
GPU_BENCHMARKS = ["fused_kl", "log_probs", "mxfp4", "indexer", "qat", "local_engine", "quick"]
HOST_BENCHMARKS = ["recipes", "teachers", "wal", "kills", "data", "sandbox", "images", "scaling"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for the JSON files")
    parser.add_argument("--gpu-check", action="store_true")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    # name: (arguments of python -m, share of the time limit)
    jobs = {
        name: ([f"benchmarks.{name}", "--json", options.out / f"{name}.json"], 1)
        for name in GPU_BENCHMARKS + HOST_BENCHMARKS
    }
    if options.gpu_check:
        if not torch.cuda.is_available():
            sys.exit("gpu-check needs a CUDA device, and torch sees none")
        os.environ["HF_HUB_OFFLINE"] = "1"
        tests = [
            "pytest",
            "-q",
            "-m",
            "gpu",
            "--continue-on-collection-errors",
            "--junitxml",
            options.out / "tests.xml",
        ]
        on_gpu = {name: ([*jobs[name][0], "--quick"], 1) for name in GPU_BENCHMARKS}
        jobs = {"tests": (tests, len(on_gpu)), **on_gpu}

    deadline, summary = time.monotonic() + GPU_CHECK_SECONDS, {}
    for name, (arguments, share) in jobs.items():
        start = time.monotonic()
        shares_left = sum(each for job, (_, each) in jobs.items() if job not in summary)
        limit = (deadline - start) * share / shares_left if options.gpu_check else None
        try:
            outcome = (
                "failed" if subprocess.run([sys.executable, "-m", *arguments], timeout=limit).returncode else "passed"
            )
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        summary[name] = {"outcome": outcome, "seconds": round(time.monotonic() - start, 1)}
        (options.out / "summary.json").write_text(json.dumps(summary, indent=1))
    print(json.dumps(summary, indent=1))
    sys.exit(any(job["outcome"] != "passed" for job in summary.values()))


if __name__ == "__main__":
    main()
