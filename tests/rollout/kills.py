"""Kills sampling processes at random points, and counts what that did to their tokens."""

import multiprocessing
import random
import signal
import time
from collections import Counter

import torch

from posttrain.rollout import LocalEngine, Request, RolloutClient, read_wal

_BATCH, _BUDGET = 8, 48


def batch(number, vocab_size):
    rng = random.Random(number)
    return [
        Request(
            f"{number}/{i}",
            rng.choices(range(vocab_size), k=rng.randint(1, 60)),
            _BUDGET,
            temperature=rng.choice([0.7, 1.0]),
            top_p=rng.choice([0.9, 1.0]),
            stop_ids=rng.sample(range(vocab_size), 3),
        )
        for i in range(_BATCH)
    ]


def work(engine, folder, requests, pipe):
    torch.set_num_threads(1)  # a forked child cannot use its parent's thread pool
    with RolloutClient(engine, folder, sync_interval=0.005) as client:
        earlier = set(client.request_ids()) - {request.id for request in requests}
        for event in client.stream(requests):
            pipe.send(event)
            client.release(earlier)  # with other requests live, so that the log is compacted now and then


def run_worker(engine, folder, requests, events_before_kill, delay):
    """The events that the worker acknowledged, and whether it was killed before it finished."""
    context = multiprocessing.get_context("fork")  # torch stays imported, so a worker starts in milliseconds
    reader, writer = context.Pipe(duplex=False)
    worker = context.Process(target=work, args=(engine, folder, requests, writer), daemon=True)
    worker.start()
    writer.close()
    events = []
    try:
        while True:
            if len(events) == events_before_kill:
                time.sleep(delay)
                worker.kill()
            events.append(reader.recv())
    except EOFError:
        worker.join()
    assert worker.exitcode in (0, -signal.SIGKILL), "the worker failed by itself"
    return events, worker.exitcode != 0


def kill_campaign(model, folder, kills, seed=0):
    """Counts kills and tokens, and the tokens that were lost, doubled, or different from an unbroken run."""
    rng, engine, number = random.Random(seed), LocalEngine(model), 0
    counts = Counter(dict.fromkeys(["kills", "acknowledged", "lost", "doubled", "different"], 0))
    RolloutClient(engine, folder / "killed").close()
    while counts["kills"] < kills:
        requests, acknowledged, killed = batch(number, model.config.vocab_size), {}, True
        with RolloutClient(engine, folder / "unbroken") as client:  # first, so that workers inherit its lazy imports
            unbroken = client.generate(requests)
        while killed:
            # One kill in five comes before the first token: in start-up, recovery or prefill.
            after = None if counts["kills"] == kills else 0 if rng.random() < 0.2 else rng.randint(1, 60)
            events, killed = run_worker(engine, folder / "killed", requests, after, rng.expovariate(200))
            for event in events:
                counts["doubled"] += (event.request_id, event.position) in acknowledged
                acknowledged[event.request_id, event.position] = event.token_id
            logged = read_wal(folder / "killed")
            tokens = {(id, place): token for id, each in logged.items() for place, token in enumerate(each.token_ids)}
            counts["lost"] += len(acknowledged.items() - tokens.items())
            counts["kills"] += killed
        counts["acknowledged"] += len(acknowledged)
        for expected in unbroken:
            found = logged[expected.request_id].token_ids
            counts["different"] += len(set(enumerate(expected.token_ids)) ^ set(enumerate(found)))
        number += 1
    return dict(counts)
