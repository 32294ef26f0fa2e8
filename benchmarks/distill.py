"""Whole steps of `posttrain distill` beside TRL's DistillationTrainer, on CPU: python -m benchmarks.distill"""

import json
from pathlib import Path

from benchmarks import harness, whole_runs
from posttrain.recipes import DistillConfig
from tests import hub


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    options = parser.parse_args()
    lines = (Path(__file__).parents[1] / "examples" / "prompts.jsonl").read_text(encoding="utf-8").splitlines()
    config = DistillConfig(
        student=hub.INSTRUCT,
        teachers={"large": hub.LARGE},
        prompts=[{"prompt": json.loads(line)["prompt"], "teacher": "large"} for line in lines] * options.batch_size,
        out="",
        steps=4,
        batch_size=options.batch_size,
        max_new_tokens=options.max_new_tokens,
        device="cpu",
    )
    rows = []
    for name, run in {"posttrain": whole_runs.ours, "TRL": whole_runs.trl}.items():
        outcome = whole_runs.in_a_fresh_process(run, config)
        cells = outcome and {"tokens/s": outcome.tokens_per_second, "peak MiB": outcome.peak_mib, **outcome.phases}
        rows.append({"contender": name, **(cells or {"failure": "absent"})})
    title = f"SmolLM2-135M from -360M, fp32, batch {options.batch_size}, up to {options.max_new_tokens} new tokens"
    harness.Report(options).table(title, rows)


if __name__ == "__main__":
    main()
