"""Runs with a max_staleness. The engine's own label on each token says how old a reply is."""

import json
import os
import random
import shutil
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch

from posttrain.recipes import distill, dry_run, grpo
from posttrain.rollout import LocalEngine, Tokens
from posttrain.training import Halted, Rollouts, Stopped, Trajectory, open_run, read_prompts
from posttrain.training.policy import Policy
from posttrain.training.run import Run
from tests.ranks import PROCESSES, on_ranks
from tests.recipes.conftest import PROMPTS, vowels
from tests.recipes.support import assert_same_run, column, signal_at, trained_logits
from tests.rollout.toy import ToyEngine
from tests.saved_models import TOKENS, edit_json, save_tiny
from tests.teachers.support import load

END = 2


@pytest.fixture(scope="module")
def tailed(tmp_path_factory):
    """Settings with a student that has a dozen end tokens, so that its lengths are about geometric."""
    shape = {"eos_token_id": [END, *range(40, 51)], "num_hidden_layers": 1}
    student = save_tiny(tmp_path_factory.mktemp("tailed") / "model", **shape)
    return {"student": student, "max_new_tokens": 32, "steps": 7, "max_staleness": 2}


def record_training(patch):
    """Each rank appends what it trains to a file beside the run, which outlasts a kill."""
    forward_backward = Run.forward_backward

    def recorded(run, batch, loss_fn):
        with Path(f"{run.out}.trained").open("a") as file:
            rows = [(run.step, item.id, item.policy_version, item.token_ids.tolist()) for item in batch.samples]
            file.write("".join(json.dumps(row) + "\n" for row in rows))
        return forward_backward(run, batch, loss_fn)

    patch.setattr(Run, "forward_backward", recorded)


@pytest.fixture(autouse=True)
def _recording(monkeypatch):
    record_training(monkeypatch)


def trained(config):
    """By id: the step, the oldest weights and the tokens. A step that was done again must have had the same ids."""
    found = {}
    for line in Path(f"{config.out}.trained").read_text().splitlines():
        step, id, version, token_ids = json.loads(line)
        assert found.get(id, (step,))[0] == step
        found[id] = step, version, token_ids
    return found


def assert_once_and_in_time(config, group_size=1):
    """Returns how old each sampled reply was."""
    replies, groups = trained(config), config.steps * config.batch_size // group_size
    assert sorted(int(id[:12]) for id in replies) == sorted([*range(groups)] * group_size)
    assert sorted(step for step, *_ in replies.values()) == sorted([*range(config.steps)] * config.batch_size)
    assert len({(id[:12], step) for id, (step, *_) in replies.items()}) == groups
    ages = [step - version for step, version, _ in replies.values() if version is not None]
    assert 0 <= min(ages) <= max(ages) <= config.max_staleness
    return ages


def test_long_replies_resume_under_newer_weights_and_all_are_trained_once(config, tailed, monkeypatch):
    submit, step, resumed, sampled = LocalEngine.submit, LocalEngine.step, [], []

    def watched(engine, request, generated):
        resumed.extend([len(request.prompt_ids) + len(generated)] * bool(generated))
        submit(engine, request, generated)

    monkeypatch.setattr(LocalEngine, "submit", watched)
    monkeypatch.setattr(LocalEngine, "step", lambda engine: sampled.append(step(engine)) or sampled[-1])
    distill(run := config(**tailed | {"steps": 9}, checkpoint_every=2, keep_checkpoints=1))
    ages = assert_once_and_in_time(run)
    versions = {(id, tokens.policy_version) for tokens in sampled for id in tokens.request_ids}
    assert len(versions) > len(trained(run))
    assert sum(len(tokens.token_ids) for tokens in sampled) == sum(column(run, "tokens"))
    assert sum(column(run, "reprefilled_tokens")) == sum(resumed) > 0
    assert (fmean(column(run, "staleness_mean")), max(column(run, "staleness_max"))) == (pytest.approx(fmean(ages)), 2)
    assert (column(run, "carried")[0], column(run, "carried")[-1]) == (8, 0)
    assert not any((run.out / "wal").iterdir()) and len([*(run.out / "carried").iterdir()]) <= 3


def test_with_weights_that_stay_it_trains_the_replies_of_an_on_policy_run(config, tailed):
    distill(carried := config("carried", **tailed, lr=0))
    distill(on_policy := config("on-policy", **tailed | {"max_staleness": 0}, lr=0))
    ours, theirs = ({id: tokens for id, (*_, tokens) in trained(run).items()} for run in (carried, on_policy))
    assert ours == theirs
    assert not (on_policy.out / "carried").exists() and not any(column(on_policy, "carried"))


def test_it_goes_with_warm_up_evaluations_steps_per_rollout_and_more_steps(config, tailed):
    options = {"max_staleness": 3, "steps_per_rollout": 2, "teacher_warmup_steps": 1, "batch_size": 2}
    for steps in (7, 13):  # the first ends inside a rollout batch
        distill(run := config(**tailed | options | {"steps": steps}, eval_prompts=PROMPTS[:1], eval_every=3))
        assert_once_and_in_time(run)
    assert max(filter(None, column(run, "staleness_max"))) == 3


@pytest.mark.parametrize(("place", "call"), [((LocalEngine, "step"), 25), ((Policy, "backward"), 2)])
def test_sigterm_and_another_cache_size_change_nothing(config, tailed, monkeypatch, place, call):
    distill(whole := config("whole", **tailed))
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_at(patch, [place], call, signal.SIGTERM)
        distill(config(**tailed))
    distill(stopped := config(**tailed, kv_cache_gb=7e-5))
    assert trained(stopped) == trained(whole)
    assert_same_run(whole, stopped)


def run_until(config, call):
    torch.set_num_threads(1)
    record_training(patch := pytest.MonkeyPatch())
    places = [(LocalEngine, "step"), (Policy, "backward"), (os, "fsync"), (Path, "rename"), (Path, "replace")]
    signal_at(patch, places, call, signal.SIGKILL)
    distill(config)


def in_a_process(*arguments):
    (process := PROCESSES.Process(target=run_until, args=arguments)).start()
    process.join()
    return process.exitcode


@pytest.mark.sweep
def test_killed_again_and_again_it_trains_the_same_replies_in_the_same_steps(config, tailed):
    whole, killed = (config(name, **tailed, checkpoint_every=2) for name in ("whole", "killed"))
    assert in_a_process(whole, 0) == 0
    moments, kills = random.Random(0), 0
    while code := in_a_process(killed, moments.randint(5, 35 + 3 * kills)):
        assert code == -signal.SIGKILL
        kills += 1
    assert kills >= 5
    assert trained(killed) == trained(whole)
    assert_same_run(whole, killed)


def train_on_a_rank(rank, config, stops):
    record_training(patch := pytest.MonkeyPatch())
    if not stops:
        distill(config)
        return
    signal_at(patch, [(Run, "optim_step")] * (rank == 1), stops, signal.SIGTERM)
    with pytest.raises(Stopped):
        distill(config)


@pytest.mark.sweep
def test_the_number_of_ranks_may_change_while_replies_are_carried(config, tailed):
    whole, moving = (config(name, **tailed | {"steps": 9}) for name in ("whole", "moving"))
    distill(whole)
    on_ranks(2, train_on_a_rank, moving, 1)
    on_ranks(3, train_on_a_rank, moving, 3)
    distill(moving)
    assert trained(moving) == trained(whole)
    assert_same_run(whole, moving, exact=False)


def test_lost_tokens_or_a_lost_checkpoint_lose_no_prompt(config, tailed, monkeypatch):
    run = config(**tailed | {"steps": 9}, checkpoint_every=2, keep_checkpoints=3)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_at(patch, [(Run, "optim_step")], 6, signal.SIGTERM)
        distill(run)
    for lost in ("wal", "checkpoints/step-000006"):
        shutil.rmtree(run.out / lost)
    record = run.out / "carried" / "step-000005.json"
    text = record.read_text()
    record.write_text(text.replace('"started": ', '"started": 1'))
    with pytest.raises(ValueError, match=r"step-000005\.json is damaged"):
        distill(run)
    record.write_text(text)
    distill(run)
    assert_once_and_in_time(run)


def test_grpo_carries_whole_groups_and_takes_its_ratio_to_the_sampler(grpo_config, tailed, seen):
    options = {"max_staleness": 1, "steps": 4, "batch_size": 4, "group_size": 2, "lr": 3e-3, "delta": float("inf")}
    options |= {"rewards": [lambda id: int(id[-1])], "clip_low": 1.0, "clip_high": 100.0}
    grpo(first := grpo_config("first", **tailed | options | {"steps": 1}))
    seen.clear()
    grpo(run := grpo_config(**tailed | options | {"steps": 2}))
    assert_once_and_in_time(run, group_size=2)
    assert column(run, "tokens")[0] == column(first, "tokens")[0]
    model, losses = load(first.out / "model"), []
    for sample in seen[1]:
        log_probs = trained_logits(model, sample, len(TOKENS)).log_softmax(-1)
        own = log_probs.gather(1, sample.token_ids[sample.loss_mask].long()[:, None]).squeeze(1)
        ratio = (own - sample.fields["logprobs"][sample.loss_mask]).exp()
        losses.append(-sample.metadata["advantage"] * ratio.mean().item())
    assert abs(fmean(losses)) > 1e-3
    assert column(run, "loss")[1] == pytest.approx(fmean(losses), rel=1e-3)


def test_a_halted_run_resumes_with_every_group(grpo_config, tailed):
    def fails_later(completions, trainer_state, **_):
        return 1 / 0 if trainer_state.global_step >= 2 else list(map(vowels, completions))

    options = tailed | {"batch_size": 4, "group_size": 2, "beta": 0.1, "reward_patience": 3}
    with pytest.raises(Halted):
        grpo(grpo_config(**options, rewards={"r": fails_later}))
    grpo(run := grpo_config(**options, rewards={"r": vowels}))
    assert_once_and_in_time(run, group_size=2)
    assert column(run, "failed_rewards") == [0] * 7


def test_a_users_own_play_is_sampled_ahead_and_played_once(config, tailed):
    played, ids = [], []

    def play(client, jobs):
        played.extend(job.id for job in jobs)
        turns = client.generate(replace(job.request, id=f"draft of {job.id}") for job in jobs)
        return [Trajectory(job, [turn]) for job, turn in zip(jobs, turns, strict=True)]

    settings = config(**tailed | {"steps": 4})
    with open_run(settings, read_prompts(settings)) as run:
        rollouts = Rollouts(run, play=play)
        for step in run.steps():
            if step == 1:
                with pytest.raises(ValueError, match="carried over to step 2"):
                    rollouts.generate(step, rollouts.jobs(step))
                with pytest.raises(ValueError, match="generate was not called"):
                    rollouts.generate(step + 1)
            ids += [trajectory.job.id for trajectory in rollouts.generate(step)]
            assert len(played) == (12 if step < 3 else 16)
            run.optim_step()
    assert ids == played


class Server(ToyEngine):
    """Every fifth reply is long. A token is the version of the weights, plus 10."""

    def update_weights(self, folder, version):
        assert not self.running
        self.policy_version = version

    def check(self, request):
        pass

    def step(self):
        time.sleep(0.02 if threading.current_thread().name == "sampling-ahead" else 0)  # so that some is left
        ids, token_ids = list(self.running), []
        for id, (request, generated) in list(self.running.items()):
            length = 30 if id[:12].isdigit() and int(id[:12]) % 5 == 0 else 3
            generated.append(END if len(generated) + 1 == length else 10 + self.policy_version)
            token_ids.append(generated[-1])
            if token_ids[-1] == END or len(generated) == request.max_new_tokens:
                del self.running[id]
        self.sampled += len(ids)
        return Tokens(ids, token_ids, [-1.0] * len(ids), self.policy_version)


def test_servers_sample_on_while_the_trainer_works(config, tailed, monkeypatch):
    server, backward, meanwhile = Server(), Policy.backward, []

    def slow_backward(*arguments):
        if not meanwhile:
            before, deadline = server.sampled, time.monotonic() + 20
            while server.sampled == before and time.monotonic() < deadline:
                time.sleep(0.001)
            meanwhile.append(server.sampled - before)
        return backward(*arguments)

    run = config(**tailed, eval_prompts=PROMPTS[:1], eval_every=2)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Policy, "backward", slow_backward)
        signal_at(patch, [(Run, "optim_step")], 3, signal.SIGTERM)
        distill(run, engine=server)
    assert meanwhile[0] > 0 and not server.running
    distill(run, engine=server)
    assert_once_and_in_time(run)
    assert trained(run)[min(trained(run))][0] > 0  # the first step did not wait for the first reply
    assert sum(column(run, "tokens")) == 6 * 30 + 22 * 3


def test_distill_carries_long_replies_by_default_and_an_older_run_stays_on_policy(config, tailed):
    options = {"student": tailed["student"], "max_new_tokens": 64, "batch_size": 2, "steps": 2}
    distill(new := config("new", **options))
    assert column(new, "staleness_max") == [0, 1]
    for changes in ({"max_new_tokens": 63}, {"steps_per_rollout": 2}):
        assert dry_run(config(**options | changes)).settings.max_staleness == 0

    distill(old := config("old", **options, max_staleness=0))
    edit_json(old.out / "run.json", lambda record: (record["settings"].pop("max_staleness"), record.update(format=2)))
    distill(old := config("old", **options | {"steps": 4}))
    assert all(step == version for step, version, _ in trained(old).values()) and len(trained(old)) == 8
