"""Loops that none of our recipes has."""

from dataclasses import replace

import pytest
import torch

from posttrain.data import Sample
from posttrain.recipes import grpo
from posttrain.rollout import LocalEngine
from posttrain.training import (
    Halted,
    Rewards,
    Rollouts,
    SamplingConfig,
    TrainingConfig,
    open_run,
    read_examples,
    read_prompts,
    reward_metrics,
)
from tests.ranks import on_ranks
from tests.recipes.conftest import CONVERSATIONS, PROMPTS, vowels
from tests.recipes.support import assert_follows_plain_loop, assert_same_run, column, trained_logits


@pytest.fixture
def own_config(models, tmp_path):
    def make(out="run", **changes):
        return TrainingConfig(student=models["a"], out=tmp_path / out, device="cpu", steps=3, lr=1e-3, **changes)

    return make


def opened(config, optimizer=None):
    return open_run(config, read_examples(config, CONVERSATIONS), optimizer)


def own_samples(step):
    return [Sample.from_completion(f"{step}-{n}", [5 + n, 6], [7 + step] * n) for n in (1, 2, 3)]


def three_losses(rank, config, stop=None):
    """The first rank has all samples. The second loss leaves the head out, and the third has no gradient."""
    with opened(config) as run:

        def likelihood(hidden, head, samples):
            return -run.log_probs(hidden, head, samples).sum(), {}

        for step in run.steps(lambda: {"done": torch.tensor(run.step)}):
            if step == stop:
                break
            samples = own_samples(step) if rank == 0 else []
            batches = run.distribute(samples), run.distribute(samples[:1])
            if step == 1:
                with run.timed("once"):
                    pass
            run.forward_backward(batches[0], likelihood)
            run.forward_backward(batches[1], lambda hidden, head, samples: (hidden[:, 0].sum(), {"share": 0.1}))
            run.forward_backward(batches[1], lambda hidden, head, samples: (0.0, {}))
            run.optim_step({"mine": torch.tensor(0.5)})


def test_several_losses_in_a_step_on_samples_of_ones_own(own_config):
    three_losses(0, whole := own_config("whole"))

    def loss_of(model, samples):
        logits = torch.cat([trained_logits(model, sample) for sample in samples])
        tokens = torch.cat([sample.token_ids[sample.loss_mask] for sample in samples]).long()
        hidden = model.model(samples[0].token_ids[None].long()).last_hidden_state
        return torch.nn.functional.cross_entropy(logits, tokens, reduction="sum") + hidden[0, 1, 0]

    assert_follows_plain_loop(whole, whole.student, map(own_samples, range(3)), loss_of)
    assert (column(whole, "mine"), column(whole, "share")) == ([0.5] * 3, [0.1] * 3)
    assert (column(whole, "initial_eval_done"), column(whole, "eval_done")) == ([0, None, None], [None, None, 3])
    assert [seconds is not None for seconds in column(whole, "seconds_once")] == [False, True, False]
    for stop in (0, 2, None):
        three_losses(0, left := own_config("left"), stop)
    assert_same_run(whole, left)
    on_ranks(2, three_losses, sharded := own_config("sharded"))
    assert_same_run(whole, sharded, exact=False)


def train(run, loss_fn=lambda hidden, head, samples: (hidden.sum(), {}), evaluate=None, optim_steps=1):
    for step in run.steps(evaluate):
        run.forward_backward(run.distribute(own_samples(step)), loss_fn)
        for _ in range(optim_steps):
            run.optim_step()


def test_an_evaluation_may_halt_the_run(own_config):
    def evaluate():
        if run.step == 2:
            raise Halted("good enough")
        return {}

    with pytest.raises(Halted), opened(config := own_config(eval_every=1)) as run:
        train(run, evaluate=evaluate)
    with opened(config) as run:
        assert [row["step"] for row in run.logged_metrics()] == [1, 2] and run.step == 2


def sgd(named_parameters, *others):
    return torch.optim.SGD([*dict(named_parameters).values(), *others], 0.1)


def keeps_a_list(named_parameters):
    optimizer = sgd(named_parameters)
    optimizer.state[named_parameters[0][1]]["history"] = []
    return optimizer


@pytest.mark.parametrize(
    ("options", "optimizer", "message"),
    [
        ({"optim_steps": 0}, None, r"must call run\.optim_step"),
        ({"optim_steps": 2}, None, "only once"),
        ({"loss_fn": lambda hidden, head, samples: hidden.sum()}, None, "must return a pair"),
        ({"loss_fn": lambda hidden, head, samples: (hidden, {})}, None, "summed to one number"),
        ({}, lambda named: sgd(named, torch.nn.Parameter(torch.ones(1))), "not the student's"),
        ({}, keeps_a_list, "got a list"),
    ],
)
def test_a_mistake_in_the_loop_is_named(own_config, options, optimizer, message):
    with pytest.raises(ValueError, match=message), opened(own_config(), optimizer) as run:
        train(run, **options)


def test_another_optimizer_or_config_is_refused(own_config):
    with opened(config := own_config(), sgd) as run:
        train(run)
    with pytest.raises(ValueError, match="was SGD, not Adam"), opened(config, torch.optim.Adam):
        pass
    examples = read_examples(config, CONVERSATIONS)
    with pytest.raises(ValueError, match="read with other settings"), open_run(replace(config, seed=1), examples):
        pass


def test_replies_from_a_nucleus_mix_with_samples_of_ones_own(models, tmp_path):
    config = SamplingConfig(student=models["a"], prompts=PROMPTS, out=tmp_path, device="cpu", steps=1, max_new_tokens=4)
    prompts = read_prompts(config, reference=models["a"], rewarded=True)
    rewards = Rewards(prompts, [vowels])
    with open_run(config, prompts) as run:
        rollouts = Rollouts(run, rewards=rewards, top_p=0.5)
        for step in run.steps():
            replies = [trajectory.sample() for trajectory in rollouts.generate(step)]
            scored = run.teacher_log_probs("reference", [run.distribute(replies)])
            for reply in replies:
                torch.testing.assert_close(
                    scored[reply.id], reply.fields["logprobs"][reply.loss_mask], atol=1e-4, rtol=0
                )
            batch = run.distribute([*replies, *own_samples(10)])
            rewards.check(run, batch)
            run.forward_backward(batch, lambda hidden, head, samples: (hidden.sum(), {}))
            run.optim_step(reward_metrics(batch.metadata))
    assert column(config, "reward") == pytest.approx([sum(reply.reward for reply in replies) / len(replies)])


def test_an_engine_must_say_which_tokens_it_drew_from(grpo_config):
    with pytest.raises(ValueError, match="keep_support=5"):
        grpo(grpo_config(top_k=5), engine=lambda model: LocalEngine(model, 101))
