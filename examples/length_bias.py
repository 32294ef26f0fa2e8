"""Shows that regenerating interrupted rollouts shortens them, and that resuming from the log does not.

The model stops with chance 0.02 at each token, and the client is interrupted with chance 0.01 at each step.
Usage: python examples/length_bias.py [--samples N] [--plot FILE]
"""

import argparse
import itertools
import tempfile

import matplotlib.pyplot as plt
import numpy as np
from transformers import LlamaConfig, LlamaForCausalLM

from posttrain.rollout import LocalEngine, Request, RolloutClient

VOCAB_SIZE, BUDGET, BATCH = 50, 400, 50
INTERRUPTION_CHANCE = 0.01
POLICIES = UNBROKEN, RESUMED, REGENERATED = "never interrupted", "resumed from the log", "regenerated"


def uniform_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB_SIZE, **sizes)).eval()
    model.lm_head.weight.data.zero_()
    return model


def sample_batch(engine, policy, new_request, rng):
    pending, lengths = [new_request() for _ in range(BATCH)], []
    with tempfile.TemporaryDirectory() as wal_dir:
        while pending:
            steps = BUDGET if policy == UNBROKEN else rng.geometric(INTERRUPTION_CHANCE)
            with RolloutClient(engine, wal_dir) as client:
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
    engine, rng, ids = LocalEngine(uniform_model()), np.random.default_rng(0), itertools.count()

    def new_request():
        return Request(str(next(ids)), [1], BUDGET, stop_ids=[0])

    batches = range(-(-samples // BATCH))
    return {
        policy: np.concatenate([sample_batch(engine, policy, new_request, rng) for _ in batches]) for policy in POLICIES
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5000)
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
