"""Regenerating interrupted replies shortens them, as does dropping a batch's slowest. Resuming or carrying does not.

The model stops with chance 0.02 at each token. Usage: python examples/length_bias.py [--samples N] [--plot FILE]
"""

import argparse
import itertools
import math
import tempfile
from dataclasses import replace
from functools import partial

import matplotlib.pyplot as plt
import numpy as np

from posttrain.rollout import Request, RolloutClient, Tokens
from posttrain.rollout.carry import CarryOver, Progress

STOP, GO_ON = 0, 1
BUDGET, BATCH, STOP_CHANCE, INTERRUPTION_CHANCE = 400, 50, 0.02, 0.01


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


def interrupted(client, requests, chance, resumes):
    rng = np.random.default_rng(0)
    while pending := list(itertools.islice(requests, BATCH)):
        pause = 0
        while pending:
            pause = pause * resumes + (rng.geometric(chance) if chance else BUDGET)
            replies = client.generate(pending, pause_at={request.id: pause for request in pending})
            yield from (len(reply.token_ids) for reply in replies if reply.finish_reason)
            pending = [reply.request for reply in replies if not reply.finish_reason]
            pending = pending if resumes else [replace(request, id=request.id + "'") for request in pending]


def slowest_dropped(client, requests):
    """Starts a quarter more than a step needs, and keeps those that end first."""
    while started := list(itertools.islice(requests, BATCH * 5 // 4)):
        ends = (event.position + 1 for event in client.stream(started) if event.finish_reason)
        yield from itertools.islice(ends, BATCH)


def carried_over(client, requests):
    def sample(limits):
        pause_at = {requests[number].id: limit for number, limit in limits.items() if limit}
        replies = zip(limits, client.generate([requests[number] for number in limits], pause_at=pause_at), strict=True)
        return {number: Progress(len(reply.token_ids), bool(reply.finish_reason)) for number, reply in replies}

    requests, carry = list(requests), CarryOver(BATCH, max_staleness=2, budget=BUDGET)
    for step in range(math.ceil(len(requests) / BATCH)):
        yield from (len(client.logged(requests[n].id).token_ids) for n in carry.take(step, len(requests), sample))


POLICIES = {
    "never interrupted": partial(interrupted, chance=0, resumes=True),
    "resumed from the log": partial(interrupted, chance=INTERRUPTION_CHANCE, resumes=True),
    "carried over": carried_over,
    "regenerated": partial(interrupted, chance=INTERRUPTION_CHANCE, resumes=False),
    "slowest dropped": slowest_dropped,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--plot", default="length-bias.png")
    options, (figure, axes) = parser.parse_args(), plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for (name, policy), color in zip(POLICIES.items(), ["0.75", "C0", "C2", "C3", "C1"], strict=True):
        requests = (Request(f"{name} {n}", [GO_ON], BUDGET, stop_ids=[STOP]) for n in range(options.samples))
        with tempfile.TemporaryDirectory() as wal_dir, RolloutClient(CoinEngine(), wal_dir) as client:
            lengths = np.array(list(policy(client, requests)))
        print(f"{name}: mean {lengths.mean():.1f}, of {len(lengths)} with a standard deviation of {lengths.std():.1f}")
        label = f"{name}: mean {lengths.mean():.1f}"
        axes.ecdf(lengths, complementary=True, label=label, color=color, linewidth=5 if color == "0.75" else 1.5)
    axes.set(xlabel="length in tokens", ylabel="share of answers that are longer", xlim=(0, 200))
    axes.legend(frameon=False)
    figure.savefig(options.plot, dpi=100)
