"""On-policy distillation in a loop of your own. It resumes after a kill, and shards under torchrun.

python examples/train_opd.py HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-360M-Instruct --out runs/own
"""

import argparse
from functools import partial
from pathlib import Path

import torch

from posttrain.training import Rollouts, SamplingConfig, open_run, read_prompts


def reverse_kl(pool, tokens, hidden, head, samples):
    """One micro-batch's part of the mean KL over the step's `tokens`, on all ranks."""
    weight = torch.full((len(hidden),), 1 / tokens, device=hidden.device)
    output = pool.kl(hidden, head, samples, weight)
    return output.loss, {"entropy": output.entropy / tokens}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student")
    parser.add_argument("teachers", nargs="+", help="each has an equal weight")
    parser.add_argument("--out", required=True, help="a folder for the run")
    parser.add_argument("--prompts", default=Path(__file__).with_name("topics.jsonl"))
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--qat", action="store_true", help="train a MoE student's experts for MXFP4")
    settings = vars(parser.parse_args())
    teachers = {f"teacher {index}": source for index, source in enumerate(settings.pop("teachers"))}

    config = SamplingConfig(**settings)
    prompts = read_prompts(config, teachers=teachers)
    with open_run(config, prompts) as run:
        rollouts = Rollouts(run)
        for step in run.steps():
            batch = run.distribute([trajectory.sample() for trajectory in rollouts.generate(step)], sliced=True)
            run.teachers.score(batch.samples)
            run.forward_backward(batch, partial(reverse_kl, run.teachers, batch.trained_tokens))
            run.optim_step()


if __name__ == "__main__":
    main()
