"""Distillation on rollouts of your own: a reply that runs long is interrupted, and told to come to its end.

python examples/custom_rollout.py HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-360M-Instruct --out runs/end
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from posttrain.training import Rollouts, SamplingConfig, Trajectory, open_run, read_prompts

NUDGE = " In short:"


def play(nudge_ids, client, jobs):
    """After a kill this runs again. The token log answers the same requests with the same tokens."""
    budget = (jobs[0].request.max_new_tokens - len(nudge_ids)) // 2
    drafts = client.generate(replace(job.request, max_new_tokens=budget) for job in jobs)
    # The next prompt extends the last turn's ids. Nothing is encoded twice, and the nudge is not trained.
    requests = {
        job.id: replace(
            draft.request, id=f"{job.id}-end", prompt_ids=[*draft.request.prompt_ids, *draft.token_ids, *nudge_ids]
        )
        for job, draft in zip(jobs, drafts, strict=True)
        if draft.finish_reason == "length"
    }
    endings = dict(zip(requests, client.generate(requests.values()), strict=True))
    return [
        Trajectory(job, [draft, endings[job.id]] if job.id in endings else [draft])
        for job, draft in zip(jobs, drafts, strict=True)
    ]


def reverse_kl(pool, tokens, hidden, head, samples):
    output = pool.kl(hidden, head, samples, torch.full((len(hidden),), 1 / tokens, device=hidden.device))
    return output.loss, {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student")
    parser.add_argument("teacher")
    parser.add_argument("--out", required=True, help="a folder for the run")
    parser.add_argument("--prompts", default=Path(__file__).with_name("topics.jsonl"))
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=64, help="for both turns and the nudge together")
    parser.add_argument("--lr", type=float, default=2e-5)
    settings = vars(parser.parse_args())
    teachers = {"teacher": settings.pop("teacher")}

    config = SamplingConfig(**settings)
    prompts = read_prompts(config, teachers=teachers)
    with open_run(config, prompts) as run:
        rollouts = Rollouts(run, play=partial(play, prompts.chat.completion(NUDGE)))
        for step in run.steps():
            trajectories = rollouts.generate(step)
            batch = run.distribute([trajectory.sample(turns=len(trajectory.turns)) for trajectory in trajectories])
            run.teachers.score(batch.samples)
            run.forward_backward(batch, partial(reverse_kl, run.teachers, batch.trained_tokens))
            run.optim_step({"nudged": sum(sample["turns"] > 1 for sample in batch.metadata)})


if __name__ == "__main__":
    main()
