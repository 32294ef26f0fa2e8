"""Direct preference optimization, on rows with a prompt, a chosen and a rejected completion.

python examples/dpo.py HuggingFaceTB/SmolLM2-135M-Instruct --out runs/dpo
"""

import argparse
from functools import partial
from pathlib import Path

import torch

from posttrain.training import TrainingConfig, open_run, read_examples

BETA = 0.1


def dpo(run, reference, pairs, hidden, head, samples):
    """One micro-batch's part of the mean over the step's `pairs`. It holds both samples of each of its pairs."""
    log_probs = run.log_probs(hidden, head, samples).split([sample.trained_tokens for sample in samples])
    margins = {}
    for sample, own in zip(samples, log_probs, strict=True):
        sign = 1 if sample.metadata["completion"] == 0 else -1  # chosen, or rejected
        margins[sample.group] = margins.get(sample.group, 0) + sign * BETA * (own - reference[sample.id]).sum()
    margins = torch.stack(list(margins.values()))
    loss = -torch.nn.functional.logsigmoid(margins).sum() / pairs
    return loss, {"margin": margins.sum() / pairs, "accuracy": (margins > 0).sum() / pairs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student")
    parser.add_argument("--out", required=True, help="a folder for the run")
    parser.add_argument("--data", default=Path(__file__).with_name("preferences.jsonl"))
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=8, help="samples, so twice the pairs")
    parser.add_argument("--lr", type=float, default=5e-6)
    settings = vars(parser.parse_args())
    data = settings.pop("data")

    config = TrainingConfig(**settings)
    examples = read_examples(config, data, completions=["chosen", "rejected"], teachers={"reference": config.student})
    with open_run(config, examples) as run:
        for step in run.steps():
            batch = run.distribute(examples.samples(step, run.world), whole_groups=True)
            reference = run.teacher_log_probs("reference", [batch])
            run.forward_backward(batch, partial(dpo, run, reference, len(batch.metadata) // 2))
            run.optim_step()


if __name__ == "__main__":
    main()
