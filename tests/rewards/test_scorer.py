import asyncio
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from posttrain.rewards import Attempt, Scorer, exact_match, load_reward, math


def attempts(*completions, prompt="p", **row):
    return [Attempt(f"a{i}", "g", prompt, text, token_ids=[i], row=row) for i, text in enumerate(completions)]


def test_parameters_come_from_fields_then_columns_then_defaults():
    seen = []

    def reward(completion, id, answer, row, hint="default", *, token_ids):
        seen.append((completion, id, answer, row["completion"], hint, token_ids))
        return 1

    Scorer({"r": reward}).score(attempts("sampled", answer=7, completion="gold", hint=None))
    assert seen == [("sampled", "a0", 7, "gold", "default", [0])]


def test_weights_and_the_rows_choice():
    scorer = Scorer({"one": lambda: 1, "size": lambda completion: len(completion), "bad": lambda: None}, {"bad": 0})
    picks = [None, "", "size", {"one": 0.5, "size": -2, "bad": None}, '{"one": 3}', {"one": 1, "bad": 1}]
    scores = scorer.score([attempts("abc", reward=pick)[0] for pick in picks])
    assert scores.totals == [4, 4, 3, -5.5, 3, None]
    assert scores.by_name == {"one": [1, 1, None, 1, 1, 1], "size": [3, 3, 3, 3, None, None], "bad": [None] * 6}
    assert len(scores.errors) == 3
    assert scorer.score([]).totals == []


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"solution": "1"}, "'match' needs the column 'answer', but the row has only 'solution'"),
        ({"answer": None}, "needs the column 'answer'"),
        ({"reward": "mtach"}, "unknown reward 'mtach'"),
        ({"reward": 0.5}, "must be a name"),
        ({"reward": {"free": "1"}}, "finite number"),
        ({"reward": {"free": 0}}, "no reward"),
    ],
)
def test_rows_are_checked_before_training(row, message):
    scorer = Scorer({"match": exact_match, "free": lambda completion, **rest: 1})
    scorer.check({"answer": 0})
    scorer.check({"reward": "free"})
    with pytest.raises(ValueError, match=message):
        scorer.check(row)


@pytest.mark.parametrize("value", [None, float("nan"), float("inf"), 10**400, "1", [1], 1j, torch.ones(2)], ids=type)
def test_what_is_no_finite_number_masks_its_attempt(value):
    scores = Scorer({"r": lambda completion: value if completion == "bad" else 0}).score(attempts("bad", "good"))
    assert scores.totals == [None, 0]
    assert len(scores.errors) == 1 and "'r' failed on a0" in scores.errors[0]


def test_numbers_of_every_kind_count():
    values = [True, np.bool_(True), np.float32(1), torch.tensor(1.0), 1]
    assert Scorer({"r": lambda token_ids: values[token_ids[0]]}).score(attempts(*"abcde")).totals == [1.0] * 5


def raises():
    raise KeyError("x")


async def raises_later():
    raise KeyError("x")


async def exits_later():
    sys.exit(0)


async def sleeps_later():
    await asyncio.sleep(60)


def hides_the_timeout():
    try:
        time.sleep(60)
    except BaseException:
        return 0


def spins():
    while True:
        pass


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (raises, "KeyError"),
        (raises_later, "KeyError"),
        (lambda: sys.exit(0), "SystemExit"),
        (exits_later, "SystemExit"),
        (sleeps_later, "no result within"),
        (spins, "no result within"),
        (hides_the_timeout, "no result within"),
        (lambda: re.match("(a+)+b", "a" * 60), "no result within"),
    ],
)
def test_a_failure_is_none_and_is_named(function, reason):
    handler = signal.getsignal(signal.SIGALRM)
    timeout = 0.05 if "within" in reason else 60
    scores = Scorer({"r": function}, timeout=timeout).score(attempts("a"))
    assert scores.totals == [None] and reason in scores.errors[0]
    assert signal.getsignal(signal.SIGALRM) == handler and signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_time_limits_hold_outside_the_main_thread():
    release = threading.Event()
    scorer = Scorer({"r": lambda completion: completion == "fast" or release.wait()}, timeout=0.5)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(scorer.score, attempts("slow", "fast")).result().totals == [None, 1]
    release.set()


def test_ctrl_c_is_not_a_failed_reward():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    try:
        with pytest.raises(KeyboardInterrupt):
            Scorer({"r": lambda: signal.raise_signal(signal.SIGINT)}).score(attempts("a"))
    finally:
        signal.signal(signal.SIGINT, before)


def test_async_rewards_run_together_on_one_lasting_loop():
    barrier, loops, running = asyncio.Barrier(3), set(), []

    class Reward:
        async def __call__(self, completion, scale):
            loops.add(asyncio.get_running_loop())
            running.append(completion)
            await barrier.wait()
            widest = len(running)
            await barrier.wait()
            running.remove(completion)
            return widest * scale

    scorer = Scorer({"r": partial(Reward(), scale=2)}, concurrency=3, timeout=30)

    async def in_a_notebook():
        return scorer.score(attempts(*"abcdef"))

    assert scorer.score(attempts(*"abcdef")).totals == asyncio.run(in_a_notebook()).totals == [6] * 6
    assert len(loops) == 1


def test_loading(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "reward_neighbour.py").write_text("SCALE = 3")
    (tmp_path / "math.py").write_text(
        "from __future__ import annotations\nimport dataclasses, math\nfrom reward_neighbour import SCALE\n"
        "@dataclasses.dataclass\nclass Unused:\n    x: int\n"
        "def root(completion): return SCALE * math.sqrt(len(completion))\ndef other(): pass"
    )
    root = load_reward(f"{tmp_path}/math.py:root")
    assert root("abcd") == 6 and load_reward(f"{tmp_path}/math.py:other").__globals__ is root.__globals__
    assert load_reward("math") is load_reward("posttrain.rewards:math") is math
    for spec, message in [
        ("maths", "exact_match, math"),
        ("nowhere.py:f", "FileNotFoundError"),
        ("no_such_module:f", "ModuleNotFoundError"),
        (f"{tmp_path}/math.py:missing", "missing"),
        (f"{tmp_path}/math.py:SCALE", "not a function"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_reward(spec)


def test_no_package_hides_the_reward_of_its_name():
    program = (
        "import posttrain.rewards.math.units, posttrain.rewards.unit_tests.guest.values\n"
        "from posttrain.rewards import math, unit_tests\n"
        "assert callable(math) and callable(unit_tests)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
