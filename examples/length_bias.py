"""Shows that regenerating interrupted rollouts shortens them, and that resuming from the log does not.

The model stops with chance 0.02 at each token, and the client is interrupted with chance 0.01 at each step.
Usage: python examples/length_bias.py [--samples N] [--plot FILE]
"""

import argparse
import itertools
import math
import tempfile

import matplotlib.pyplot as plt
import numpy as np

from posttrain.rollout import Request, RolloutClient, Tokens

STOP, GO_ON = 0, 1
BUDGET, BATCH = 400, 50
STOP_CHANCE, INTERRUPTION_CHANCE = 0.02, 0.01
POLICIES = UNBROKEN, RESUMED, REGENERATED = "never interrupted", "resumed from the log", "regenerated"


class CoinEngine:
    """The smallest engine: each token is a coin toss, with noise keyed by the seed and the position."""

    def __init__(self):
        self.tosses = {}

    def submit(self, request, generated):
        stops = np.random.default_rng(request.effective_seed).random(BUDGET) < STOP_CHANCE
        self.tosses[request.id] = iter(np.where(stops, STOP, GO_ON)[len(generated) :].tolist())

    def step(self):
        token_ids = [next(tosses) for tosses in self.tosses.values()]
        logprobs = [math.log(STOP_CHANCE if token == STOP else 1 - STOP_CHANCE) for token in token_ids]
        return Tokens(list(self.tosses), token_ids, logprobs, policy_version=0)

    def cancel(self, request_id):
        del self.tosses[request_id]

    def ignore(self, *_):
        pass

    check = suspend = restore = close = ignore


def sample_batch(policy, new_request, rng):
    pending, lengths = [new_request() for _ in range(BATCH)], []
    with tempfile.TemporaryDirectory() as wal_dir:
        while pending:
            steps = BUDGET if policy == UNBROKEN else rng.geometric(INTERRUPTION_CHANCE)
            with RolloutClient(CoinEngine(), wal_dir) as client:
                start = len(client.logged(pending[0].id).token_ids) if pending[0].id in client.request_ids() else 0
                for event in client.stream(pending):
                    if event.position + 1 - start >= steps:
                        break
                rollouts = [client.logged(request.id) for request in pending]
            lengths += [len(rollout.token_ids) for rollout in rollouts if rollout.finish_reason]
            unfinished = [rollout.request for rollout in rollouts if not rollout.finish_reason]
            pending = [new_request() for _ in unfinished] if policy == REGENERATED else unfinished
    return lengths


def experiment(samples):
    """The lengths under each policy. No two requests share a seed, so the three samples are independent."""
    rng, ids = np.random.default_rng(0), itertools.count()

    def new_request():
        return Request(str(next(ids)), [GO_ON], BUDGET, stop_ids=[STOP])

    batches = range(-(-samples // BATCH))
    return {policy: np.concatenate([sample_batch(policy, new_request, rng) for _ in batches]) for policy in POLICIES}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--plot", default="length-bias.png")
    options = parser.parse_args()

    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    styles = [{"color": "0.75", "linewidth": 5}, {"color": "tab:blue"}, {"color": "tab:red"}]
    for (policy, lengths), style in zip(experiment(options.samples).items(), styles, strict=True):
        label = f"{policy}: mean {lengths.mean():.1f}"
        print(f"{label}, of {len(lengths)} samples with a standard deviation of {lengths.std():.1f}")
        axes.ecdf(lengths, complementary=True, label=label, **style)
    axes.set(xlabel="length in tokens", ylabel="share of answers that are longer", xlim=(0, 200))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
