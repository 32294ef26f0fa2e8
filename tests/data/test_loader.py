import json
import threading
import time
import weakref

import pyarrow as pa
import pytest
import torch

from posttrain.data import Loader, Plan, Store
from posttrain.losses import Head, Target, fused_kl
from tests.data.samples import assert_same, random_samples, with_fields

BYTES_PER_TOKEN = 4 + 1 + 4 + 6 + 8


@pytest.fixture
def stored(tmp_path):
    store, samples = Store(tmp_path), list(with_fields(random_samples(torch.randint(1, 40, (60,)).tolist())))
    with store.writer(shard_bytes=8000, durable=False) as writer:
        for sample in samples:
            writer.append(sample)
    return store, {sample.id: sample for sample in samples}


def ids(loader):
    return [[sample.id for micro in batch for sample in micro.samples] for batch in loader]


@pytest.mark.parametrize("budget_bytes", [1, 6000, 1 << 30])
def test_ranks_load_every_sample_once_with_right_packed_tensors(stored, hardware, budget_bytes):
    store, samples = stored
    plan, seen = Plan(store.metadata(), 48, batch_size=29, world_size=3), []
    for rank in range(3):
        for batch in Loader(store, plan, rank, device=hardware, budget_bytes=budget_bytes):
            trained = sum(samples[id].trained_tokens for id in batch.plan.samples()["id"].to_pylist())
            for micro, planned in zip(batch, batch.plan.micro_batches(rank), strict=True):
                expected = [samples[id] for id in planned["id"].to_pylist()]
                assert_same(micro.samples, expected)
                assert micro.token_ids.tolist() == [id for each in expected for id in each.token_ids.tolist()]
                assert micro.fields["hidden"].tolist() == [
                    h for each in expected for h in each.fields["hidden"].tolist()
                ]
                assert micro.position_ids.tolist() == [at for each in expected for at in range(len(each))]
                assert micro.cu_seqlens.tolist() == [sum(map(len, expected[:n])) for n in range(len(expected) + 1)]
                assert micro.trained_indices.tolist() == [at for at, on in enumerate(micro.loss_mask.tolist()) if on]
                assert micro.batch_trained_tokens == trained
                assert micro.token_ids.device.type == micro.position_ids.device.type == hardware.type
                assert not expected or micro.samples[0].token_ids.data_ptr() == micro.token_ids.data_ptr()
                seen += [each.id for each in expected]
    assert sorted(seen) == sorted(samples)


def test_resuming_repeats_an_unfinished_mini_batch_and_no_other(stored):
    store, _ = stored
    plan = Plan(store.metadata(), 48, batch_size=10)
    expected, loader = ids(Loader(store, plan)), Loader(store, plan)
    for batch in loader:
        micro_batches = iter(batch)
        next(micro_batches)
        if batch.index == 2:
            during = loader.state_dict()
            list(micro_batches)
            break
    for state, start in [(during, 2), (loader.state_dict(), 3)]:
        resumed = Loader(store, Plan(store.metadata(), 48, batch_size=10))
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert ids(resumed) == expected[start:]
        assert ids(resumed) == expected
    wider = Loader(store, Plan(store.metadata(), 99, batch_size=10, world_size=2), 1)
    wider.load_state_dict(during)
    assert [batch.index for batch in wider] == [2, 3, 4, 5]
    with pytest.raises(ValueError, match="another plan"):
        Loader(store, Plan(store.metadata(), 48, batch_size=10, seed=1)).load_state_dict(during)
    with pytest.raises(ValueError, match="version"):
        loader.load_state_dict(during | {"version": 2})


def test_consumed_shards_can_be_shed_while_loading(stored):
    store, samples = stored
    plan, seen = Plan(store.metadata(), 48, batch_size=10, seed=None), []
    for batch in Loader(store, plan):
        seen += [sample.id for micro in batch for sample in micro.samples]
        store.drop(plan.samples(stop=batch.index + 1))
        assert len(store.metadata()) < 60 - len(seen) + 12
    assert sorted(seen) == sorted(samples)
    assert ids(Loader(store, Plan(store.metadata(), 48))) == []


def test_memory_stays_within_the_budget_even_inside_one_mini_batch(stored, monkeypatch):
    store, _ = stored
    gather, live, held = store.gather, [], []

    def watched(*arguments, **options):
        tensors = gather(*arguments, **options)
        live.append((weakref.ref(tensors["token_ids"].untyped_storage()), len(tensors["token_ids"])))
        held.append(sum(tokens for storage, tokens in live if storage() is not None) * BYTES_PER_TOKEN)
        return tensors

    monkeypatch.setattr(store, "gather", watched)
    (batch,) = map(len, map(list, Loader(store, Plan(store.metadata(), 48), budget_bytes=1)))
    assert batch == len(live) and all(storage() is None for storage, _ in live)
    held.clear()
    row = 48 * BYTES_PER_TOKEN
    ids(Loader(store, Plan(store.metadata(), 48), budget_bytes=3 * row))
    assert row < max(held) <= 3 * row + row  # the loop's variable still holds the last micro-batch


def test_depth_follows_the_ratio_of_loading_to_computing(stored, monkeypatch):
    store, _ = stored
    clock, gather, seconds = threading.local(), store.gather, {"load": 4.5, "compute": 1.0}

    def spend(kind):
        clock.now = time.perf_counter() + seconds[kind]

    monkeypatch.setattr(time, "perf_counter", lambda: getattr(clock, "now", 0.0))
    monkeypatch.setattr(store, "gather", lambda *rest, **options: spend("load") or gather(*rest, **options))
    loader, depths = Loader(store, Plan(store.metadata(), 999, batch_size=3)), []
    for batch in loader:
        depths.append(loader.depth)
        seconds["compute"] = 1.0 if batch.index < 10 else 10.0
        for _ in batch:
            spend("compute")
    assert (depths[0], depths[9], depths[-1]) == (1, 5, 1)


def test_a_mini_batch_can_be_iterated_again_and_late_and_no_thread_stays(stored):
    store, _ = stored
    before, loader = set(threading.enumerate()), Loader(store, Plan(store.metadata(), 48, batch_size=20))
    expected = ids(loader)
    assert ids(list(loader)) == expected
    assert ids([next(iter(loader))] * 2) == expected[:1] * 2
    begun = [(next(micro_batches), micro_batches) for micro_batches in map(iter, loader)]
    assert ids([first, *rest] for first, rest in begun) == expected
    assert set(threading.enumerate()) <= before


def test_fields_that_not_all_samples_have_are_named(stored):
    store, _ = stored
    store.write(random_samples([4], "other", fields={"logprobs": torch.zeros(4)}))
    plan = Plan(store.metadata(), 48)
    with pytest.raises(ValueError, match="'hidden' is missing in sample 'other0'"):
        ids(Loader(store, plan))
    loaded = {tuple(micro.fields) for batch in Loader(store, plan, fields=["logprobs"]) for micro in batch}
    assert loaded == {("logprobs",)}


@pytest.mark.parametrize("rank", [None, -1, 2])
def test_a_rank_outside_the_plan_is_refused(stored, rank):
    with pytest.raises(ValueError, match="rank"):
        Loader(stored[0], Plan(stored[0].metadata(), 48, world_size=2), rank)


def test_a_million_tokens_reach_the_loss(tmp_path):
    store, (sample,) = Store(tmp_path), with_fields(random_samples([1 << 20], vocab_size=8))
    store.write([sample], durable=False)
    ((micro,),) = map(list, Loader(store, Plan(store.metadata(), 1 << 20)))
    table, student, teacher = torch.randn(8, 3), torch.randn(8, 3), torch.randn(8, 3)
    at = micro.trained_indices - 1
    target = Target(micro.fields["hidden"][at].float(), Head(teacher))
    loss = fused_kl(table[micro.token_ids[at]], Head(student), [target]).loss
    ours = (table[sample.token_ids] @ student.T).double().log_softmax(-1)
    theirs = (sample.fields["hidden"].float() @ teacher.T).double().log_softmax(-1)
    expected = (ours.exp() * (ours - theirs)).sum(-1)[:-1][sample.loss_mask[1:]].mean()
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)


def test_a_table_that_is_not_a_stores_is_refused(tmp_path):
    store, table = Store(tmp_path), pa.table({"id": ["a"], "length": [3]})
    for use in (store.read, store.drop, lambda rows: Loader(store, Plan(rows, 8))):
        with pytest.raises(ValueError, match=r"lacks the columns .*'shard'"):
            use(table)
