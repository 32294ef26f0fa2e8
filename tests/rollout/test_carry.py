import asyncio
import random
import runpy
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from posttrain.rollout import Request, RolloutClient, Tokens, WriteAheadLog, read_wal
from posttrain.rollout.carry import CarryOver, Progress
from tests.rollout.toy import ToyEngine, assert_unbroken, some_requests, unbroken

LENGTHS = {
    "long-tailed": lambda chance: chance.lognormvariate(3.5, 1),
    "uniform": lambda chance: chance.uniform(64, 256),
    "cut off": lambda chance: 256,
    "one token": lambda chance: 1,
    "two kinds": lambda chance: chance.choice([2, 2, 2, 2, 2, 250]),
}


def lengths_of(kind, count, seed=0):
    chance = random.Random(seed)
    return [min(256, max(1, round(LENGTHS[kind](chance)))) for _ in range(count)]


def schedule(lengths, batch, max_staleness):
    """Each step's replies, the step that first sampled each, and the passes of an engine that runs all at once."""
    carry, steps, first_steps, sampled, passes = CarryOver(batch, max_staleness, 256), [], {}, {}, []

    def sample(limits):
        reached = {number: min(lengths[number], limit or 256) for number, limit in limits.items()}
        passes.append(max(tokens - sampled.get(number, 0) for number, tokens in reached.items()))
        first_steps.update({number: len(steps) for number in limits if number not in sampled})
        sampled.update(reached)
        return {number: Progress(tokens, tokens == lengths[number]) for number, tokens in reached.items()}

    for step in range(-(-len(lengths) // batch)):
        steps.append(carry.take(step, len(lengths), sample))
        assert all(sampled[number] == lengths[number] for number in steps[-1])
    return steps, first_steps, sum(passes)


@pytest.mark.parametrize("kind", LENGTHS)
def test_every_reply_is_taken_once_and_in_time(kind):
    for seed in range(150):
        chance = random.Random(seed)
        batch, max_staleness, total = chance.randint(1, 9), chance.randint(0, 5), chance.randint(1, 120)
        steps, first_steps, _ = schedule(lengths_of(kind, total, seed), batch, max_staleness)
        assert sorted(number for numbers in steps for number in numbers) == list(range(total))
        assert all(len(numbers) == batch for numbers in steps[:-1])
        assert max(step - first_steps[n] for step, numbers in enumerate(steps) for n in numbers) <= max_staleness


def test_replies_that_end_in_any_order_are_taken_in_time():
    for seed in range(300):
        chance = random.Random(seed)
        batch, max_staleness, steps = chance.randint(1, 5), chance.randint(1, 4), chance.randint(1, 15)
        carry, taken = CarryOver(batch, max_staleness, 256), []
        for step in range(steps):
            carry.start(step, steps * batch)
            while not carry.is_ready(step, steps * batch):
                unfinished = [number for number, progress in carry.progress.items() if not progress.ended]
                carry.update({chance.choice(unfinished[-chance.randint(1, 4) :]): Progress(1, True)})
            first_steps = dict(carry.first_steps)
            taken += carry.remove_batch()
            assert all(step - first_steps[number] <= max_staleness for number in taken[-batch:])
        assert sorted(taken) == list(range(steps * batch))


def test_a_long_tail_takes_far_fewer_passes_and_is_trained_in_full():
    lengths = lengths_of("long-tailed", 16 * 60)
    on_policy = sum(max(lengths[start : start + 16]) for start in range(0, len(lengths), 16))
    drawn_together = sum(max(lengths[start : start + 48]) for start in range(0, len(lengths), 48))
    steps, _, passes = schedule(lengths, 16, 2)
    assert schedule(lengths, 16, 0)[2] == on_policy
    assert passes < min(on_policy / 2.5, drawn_together / 1.2)
    so_far = [lengths[number] for numbers in steps[:30] for number in numbers]
    assert fmean(so_far) == pytest.approx(fmean(lengths[: len(so_far)]), rel=0.05)


@pytest.mark.parametrize("burst", [1, 3])
def test_a_paused_request_resumes_with_the_same_tokens(tmp_path, burst):
    requests, engine = some_requests(12), ToyEngine(burst)
    pause_at = {request.id: place for place, request in enumerate(requests[:-1])}
    with RolloutClient(engine, tmp_path) as client:
        paused = client.generate(requests, pause_at=pause_at)
        assert client.generate(requests, pause_at=pause_at) == paused and not engine.running
        for rollout, (token_ids, reason) in zip(paused, map(unbroken, requests), strict=True):
            kept = token_ids[: pause_at.get(rollout.request_id)]
            assert (rollout.token_ids, rollout.finish_reason) == (kept, reason if kept == token_ids else None)
        assert {rollout.finish_reason is None for rollout in paused} == {False, True}
        rollouts = client.generate(requests)
        with pytest.raises(ValueError, match="pause_at"):
            client.generate(requests, pause_at={"r0": -1})
    assert_unbroken(rollouts, requests)
    assert engine.sampled == sum(len(rollout.token_ids) for rollout in rollouts)


def test_one_call_that_pauses_a_request_does_not_pause_another(tmp_path):
    requests = [Request("a", [1], 300)]

    async def both(client):
        return await asyncio.gather(client.agenerate(requests, pause_at={"a": 200}), client.agenerate(requests))

    with RolloutClient(ToyEngine(), tmp_path) as client:
        (paused,), whole = asyncio.run(both(client))
    assert len(paused.token_ids) == 200
    assert_unbroken(whole, requests)


def test_requests_are_copied_to_another_log_as_they_are(tmp_path):
    experts, prompt = np.array([[1, 2], [3, 4], [5, 6]], np.int16), {"experts": np.array([[7, 8]], np.int16)}
    with WriteAheadLog(tmp_path / "old") as log:
        log.begin([Request(id, [1, 2]) for id in ("left", "paused", "stopped", "waiting")])
        tokens = Tokens(
            ["left", "paused", "stopped"], [4, 5, 6], [-1, -2, -3], 7, {"experts": experts}, {"paused": prompt}
        )
        log.append(tokens, stopped=["stopped"])
    with WriteAheadLog(tmp_path / "new") as log:
        log.begin([Request("own", [3]), Request("other", [3])])
        for _ in range(2):
            log.copy_from(tmp_path / "old", lambda id: id != "left")
    old, new = read_wal(tmp_path / "old"), read_wal(tmp_path / "new")
    assert list(new) == ["own", "other", "paused", "stopped", "waiting"]
    assert all(new[id] == old[id] for id in list(new)[2:])
    assert new["paused"].fields["experts"].tolist() == [[3, 4]]
    assert new["paused"].prompt_fields["experts"].tolist() == [[7, 8]] and not new["other"].prompt_fields


def test_the_example_shows_which_ways_of_saving_time_shorten_replies(tmp_path):
    example, means = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "length_bias.py")), {}
    requests = [Request(str(number), [1], 400, stop_ids=[example["STOP"]]) for number in range(310)]
    often_regenerated = partial(example["interrupted"], chance=0.03, resumes=False)  # as there are only 7 batches
    for name, policy in (example["POLICIES"] | {"regenerated": often_regenerated}).items():
        with RolloutClient(example["CoinEngine"](), tmp_path / name) as client:
            means[name] = fmean(policy(client, iter(requests)))
    assert means["carried over"] == means["resumed from the log"] == means["never interrupted"]
    assert max(means["regenerated"], means["slowest dropped"]) < 0.9 * means["never interrupted"]
