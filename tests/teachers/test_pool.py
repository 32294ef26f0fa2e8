import gc
import shutil
import threading
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from posttrain.data import Sample
from posttrain.memory import GIB
from posttrain.models.loading.meta_model import WeightGroup
from posttrain.teachers import TeacherConfig, TeacherError, TeacherPool
from tests.losses.oracle import relative_error
from tests.saved_models import TOKENS, save_tiny, tiny_tokenizer
from tests.teachers.support import STREAMED, VOCAB, Student, assert_same_logits, load, make_samples
from tests.tiny_models import ARCHITECTURES

MIXED = [
    "a",
    {"a": 0.5, "b": 2.0},
    "c",
    {"b": 1.0, "c": 1.0, "d": 0.3},
    "d",
    "a",
    {"a": 1.0, "b": 0.0},
    {"c": 1, "d": 1},
]


def open_pool(folders, device="cpu", dtype=torch.float32, **config):
    return TeacherPool(folders, TeacherConfig(**config), device=device, dtype=dtype, vocab_size=VOCAB)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_streamed_teacher_gives_its_own_logits(tmp_path, hardware, architecture):
    folder = save_tiny(tmp_path, architecture, shard_size="100KB")
    samples = make_samples(["t"] * 5)
    pool = open_pool({"t": folder}, hardware, **STREAMED)
    assert pool.resident_bytes == 0
    pool.score(samples)
    # In transformers 5.17, only eager attention applies Gemma 2's softcap.
    assert_same_logits(pool, "t", load(folder, attn_implementation="eager"), samples)


def test_streaming_changes_no_bit_and_reads_each_weight_once_a_wave(folders):
    samples, size = make_samples(["a"] * 6), sum(each.nbytes for each in load(folders["a"]).model.parameters())
    resident = open_pool({"a": folders["a"]}, dtype=torch.bfloat16, batch_tokens=30)
    resident.score(samples)
    assert resident.counters.bytes_read == 0
    for wave_tokens, waves in [(1000, 1), (1, None)]:
        pool = open_pool({"a": folders["a"]}, dtype=torch.bfloat16, **STREAMED, wave_tokens=wave_tokens)
        pool.score(samples)
        assert pool.counters.bytes_read == size if waves else pool.counters.bytes_read >= 3 * size
        for sample in samples:
            assert torch.equal(pool.hidden_states("a", sample), resident.hidden_states("a", sample))


def test_a_group_shares_its_prompt_while_streaming_and_its_routing_is_ignored(tmp_path):
    folder, prompt = save_tiny(tmp_path, "qwen3_moe"), list(range(3, 23))
    routing = {"routing": torch.tensor([0, 1]).expand(24, 2, 2)}
    samples = [Sample.from_completion(f"s{n}", prompt, [n, 5, 6, 7], fields=routing) for n in range(8)]
    # Whole, the samples would take 8 passes and 3 waves.
    resident = open_pool({"t": folder}, batch_tokens=36)
    streamed = open_pool({"t": folder}, memory_gb=0, batch_tokens=36, wave_tokens=72)
    for pool in (resident, streamed):
        pool.score(samples)
    assert streamed.counters.bytes_read < (folder / "model.safetensors").stat().st_size
    assert all(torch.equal(streamed.hidden_states("t", each), resident.hidden_states("t", each)) for each in samples)
    assert_same_logits(streamed, "t", load(folder), samples)


@pytest.mark.parametrize(
    "config",
    [{}, STREAMED, {"memory_gb": 0.001}, {"resident_heads": 1}, {"resident_heads": 2, "memory_gb": 0, "cache_gb": 0}],
    ids=str,
)
def test_loss_and_gradients_under_any_budget(folders, hardware, config):
    samples = make_samples(MIXED)
    student, pool = Student(samples, hardware), open_pool(folders, hardware, **config)
    exact_loss, exact_gradients = student.train_plainly({name: load(each) for name, each in folders.items()}, samples)
    for batches in (lambda: pool.micro_batches(samples, 40), lambda: [samples[5:], samples[:5]]):
        pool.score(samples)
        loss, gradients = student.train(pool, batches())
        assert loss == pytest.approx(exact_loss, rel=1e-5)
        assert relative_error(gradients, exact_gradients) < 1e-5
        assert pool.counters.cache_memory_bytes == pool.counters.cache_disk_bytes == 0
    assert pool.counters.most_heads_held <= config.get("resident_heads", 4)
    assert pool.counters.tokens_scored == 2 * sum(s.trained_tokens for s in samples for w in s.teachers.values() if w)
    assert not [thread for thread in threading.enumerate() if thread.name == "posttrain-prefetch"]


@pytest.fixture
def live_parts(monkeypatch):
    """Follows the tensors that really exist. `.peak` is their most bytes; `.most_heads` their most heads."""

    class Tracker:
        def __init__(self):
            self.live, self.peak, self.most_heads = [], 0, 0

    tracker, build = Tracker(), WeightGroup.build

    def tracked(part, data):
        tensors = build(part, data)
        is_head = any("lm_head" in name for name in part.templates)
        tracker.live += [(weakref.ref(each.untyped_storage()), each.nbytes, is_head) for each in tensors]
        alive = [(size, head) for storage, size, head in tracker.live if storage() is not None]
        tracker.peak = max(tracker.peak, sum(size for size, _ in alive))
        tracker.most_heads = max(tracker.most_heads, sum(head for _, head in alive))
        return tensors

    monkeypatch.setattr(WeightGroup, "build", tracked)
    gc.disable()  # freeing must not wait for the collector
    yield tracker
    gc.enable()


def test_one_head_at_a_time_and_each_loaded_once(folders, live_parts):
    samples = make_samples("abcd" * 3)
    pool = open_pool(folders, resident_heads=1)
    live_parts.most_heads = 0
    pool.score(samples)
    Student(samples).train(pool, pool.micro_batches(samples, 30))
    assert pool.counters.head_loads == 4
    assert live_parts.most_heads == 1


def test_a_teacher_four_times_the_budget_stays_within_it(tmp_path, live_parts):
    folder = save_tiny(tmp_path, num_hidden_layers=16)
    budget = (folder / "model.safetensors").stat().st_size / 4
    samples, pool = make_samples(["t"] * 4), open_pool({"t": folder}, memory_gb=budget / GIB, batch_tokens=30)
    pool.score(samples)
    assert 0 < live_parts.peak <= budget
    assert_same_logits(pool, "t", load(folder), samples)


def test_a_tied_head_is_held_once_and_loads_without_its_body(folders):
    model = load(folders["b"])
    assert open_pool({"b": folders["b"]}).resident_bytes == sum(each.nbytes for each in model.parameters())
    pool = open_pool({"b": folders["b"]}, **STREAMED)
    assert torch.equal(pool.head("b").weight, model.lm_head.weight)
    assert pool.counters.bytes_read == model.lm_head.weight.nbytes


def test_unused_teachers_are_not_read_and_equal_samples_are_scored_once(folders):
    (sample,) = make_samples(["a"])
    samples, pool = [sample, replace(sample, id="twin")], open_pool(folders, **STREAMED)
    pool.score(samples)
    assert pool.counters.tokens_scored == sample.trained_tokens
    assert pool.counters.cache_memory_bytes == sample.trained_tokens * 64 * 4
    assert pool.counters.bytes_read < (folders["a"] / "model.safetensors").stat().st_size
    student = Student(samples)
    student.train(pool, [[each] for each in samples])
    with pytest.raises(ValueError, match="has not scored"):
        student.train(pool, [[sample]])


def test_other_tokens_under_the_same_id_are_never_served(folders):
    (sample,), pool = make_samples(["a"]), open_pool(folders)
    pool.score([sample])
    for other in (
        replace(sample, token_ids=sample.token_ids.flip(0)),
        replace(sample, loss_mask=sample.loss_mask.roll(-1)),
    ):
        with pytest.raises(ValueError, match="has not scored"):
            pool.hidden_states("a", other)


def test_tokens_that_change_after_they_were_announced_are_never_served(folders):
    samples, pool = make_samples(["a"]), open_pool(folders)
    pool.score(samples)
    samples[0].token_ids.numpy()[1] += 1
    with pytest.raises(ValueError, match="has not scored"):
        Student(samples).train(pool, pool.micro_batches(samples, 100))


def test_samples_without_teachers_or_without_trained_tokens(folders):
    samples, pool = [*make_samples([{}]), Sample.from_completion("empty", [3, 4], [])], open_pool(folders)
    pool.score(samples)
    student = Student(samples)
    loss, _ = student.train(pool, [[each] for each in samples])
    even = [replace(each, teachers=dict.fromkeys(folders, 0.25)) for each in samples]
    assert loss == pytest.approx(student.train_plainly({n: load(f) for n, f in folders.items()}, even)[0], rel=1e-5)


@pytest.mark.parametrize("weights", [{"z": 1.0}, {"a": -1.0}])
def test_bad_weights_name_the_sample(folders, weights):
    with pytest.raises(ValueError, match="sample 's0'"):
        open_pool({"a": folders["a"]}).score(make_samples([weights]))


@pytest.mark.parametrize(("prompt", "message"), [([], "first token"), ([128], "outside"), ([-1], "outside")])
def test_tokens_that_cannot_be_scored_name_the_sample(folders, prompt, message):
    samples = [*make_samples(["a"]), Sample.from_completion("bad", prompt, [3, 4])]
    with pytest.raises(ValueError, match=f"sample 'bad'.*{message}"):
        open_pool({"a": folders["a"]}, **STREAMED).score(samples)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


DAMAGE = {
    "no such folder": shutil.rmtree,
    "model.safetensors is truncated": lambda folder: truncate(folder / "model.safetensors"),
    "not a safetensors file": lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"),
    "pickles are never loaded": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "no config.json": lambda folder: (folder / "config.json").unlink(),
    "no tokenizer files": lambda folder: [each.unlink() for each in folder.glob("tokenizer*")],
    "lacks model.norm.weight": lambda folder: edit_weights(folder, lambda each: each.pop("model.norm.weight")),
    "the config says": lambda folder: edit_weights(folder, lambda each: each.update({"lm_head.weight": torch.ones(2)})),
    "not finite": lambda folder: edit_weights(folder, lambda each: each["model.norm.weight"].fill_(torch.nan)),
    "id 5 is 'a' for the student and 'b'": lambda folder: tiny_tokenizer(
        [*TOKENS[:5], "b", "a", *TOKENS[7:]]
    ).save_pretrained(folder),
    "a head of 64 rows": lambda folder: save_tiny(folder, vocab_size=64),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_teacher_is_refused_on_opening(folders, tmp_path, message):
    folder = shutil.copytree(folders["a"], tmp_path / "bad")
    DAMAGE[message](folder)
    with pytest.raises(ValueError, match=message):
        TeacherPool({"good": folders["a"], "bad": folder}, TeacherConfig(**STREAMED), tokenizer=tiny_tokenizer())


def test_a_missing_shard_is_named(folders, tmp_path):
    folder = shutil.copytree(folders["c"], tmp_path / "bad")
    shard = min(folder.glob("model-*"))
    shard.unlink()
    with pytest.raises(ValueError, match=shard.name):
        open_pool({"c": folder})


def test_weights_that_change_under_a_run_are_not_mixed_in(folders, tmp_path):
    folder = shutil.copytree(folders["a"], tmp_path / "live")
    samples, pool = make_samples(["live"]), open_pool({"live": folder}, **STREAMED)
    pool.score(samples)
    edit_weights(folder, lambda each: each["lm_head.weight"].mul_(2))
    with pytest.raises(TeacherError, match=r"teacher 'live'.*has changed"):
        Student(samples).train(pool, [samples])
    with pytest.raises(TeacherError, match=r"teacher 'live'.*has changed"):
        pool.score(make_samples(["live"], seed=1))


def test_a_background_error_reaches_the_caller_and_the_pool_recovers(folders, tmp_path):
    folder = shutil.copytree(folders["a"], tmp_path / "flaky")
    samples, pool = make_samples(["flaky"] * 3), open_pool({"flaky": folder}, **STREAMED)
    pool.score(samples)
    folder.rename(tmp_path / "away")
    with pytest.raises(TeacherError, match="teacher 'flaky'"):
        Student(samples).train(pool, pool.micro_batches(samples, 100))
    (tmp_path / "away").rename(folder)
    assert Student(samples).train(pool, pool.micro_batches(samples, 100))[0] > 0


def test_an_offloading_pool_holds_no_weights_while_idle_and_loads_each_head_once(folders):
    samples, student = make_samples(MIXED), Student(make_samples(MIXED))
    losses = []
    for offload in (False, True):
        pool = open_pool(folders, memory_gb=1, offload=offload)
        pool.score(samples)
        losses.append(student.train(pool, pool.micro_batches(samples, 30))[0])
    assert losses[0] == losses[1]
    assert (pool.resident_bytes, pool.counters.head_loads) == (0, len(folders))
