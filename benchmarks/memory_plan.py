"""The memory plan beside the measured peak of whole runs on a CPU: python -m benchmarks.memory_plan"""

from dataclasses import replace

from benchmarks import harness, recipes, whole_runs
from posttrain.training import read_metrics
from tests import hub

# A recipe, samples per step, the most tokens of a reply, and further settings.
CASES = {
    "distill 135M from 360M": ("distill", 4, 32, {}),
    "distill 135M, 16 samples": ("distill", 16, 64, {}),
    "sft 135M, 1k tokens": ("sft", 3, 1024, {}),
    "sft 360M": ("sft", 2, 128, {"student": hub.LARGE}),
    "sft 135M in 3.6 GiB": ("sft", 3, 1024, {"device_memory_gb": 3.6}),
    "grpo 135M, LoRA": ("grpo", 8, 32, {"lora_rank": 8}),
}


def planned_and_measured(config):
    import posttrain.recipes

    getattr(posttrain.recipes, config.RECIPE)(config)
    return read_metrics(config.out)[-1]["planned_memory_gb"], harness.process_mib("VmHWM") / 1024


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--case", choices=CASES, action="append")
    options = parser.parse_args()
    report, rows = harness.Report(options), []
    for name in options.case or CASES:
        recipe, batch_size, tokens, settings = CASES[name]
        config = replace(recipes.configure(recipe, batch_size, tokens, steps=2), **settings)
        planned, measured = whole_runs.in_a_fresh_process(planned_and_measured, config)
        rows.append({"run": name, "planned GiB": planned, "measured GiB": measured, "ratio": planned / measured})
    report.table("Peak resident memory of two steps, with the checkpoint and the export", rows)


if __name__ == "__main__":
    main()
