import gc
import re
from dataclasses import replace

import pytest
import torch

from benchmarks.random_models import QWEN3_8B, QWEN3_30B_A3B
from posttrain.data import Sample, SampleSlice
from posttrain.memory import GIB
from posttrain.models.decoding.decoder import SamplingPatch, Span
from posttrain.models.decoding.paged import PagedDecoder
from posttrain.models.loading.checkpoint import Checkpoint
from posttrain.recipes import DistillConfig, SFTConfig, distill, distillation, dry_run
from posttrain.teachers import TeacherPool
from posttrain.training.distributed import World
from posttrain.training.memory_plan import Limits, plan_memory
from posttrain.training.optimizer import Optimizer
from posttrain.training.policy import Policy
from tests.ranks import on_ranks
from tests.recipes.real_size import one_gpu_of, save_hollow
from tests.recipes.support import assert_same_run, column


def reference_job(folder, student, **changes):
    """512 prompts of 500 tokens a step, with replies of up to 16k, on cards of 80 GB."""
    teachers = {"teacher": save_hollow(folder / "teacher", QWEN3_8B)}
    settings = {"prompts": [{"prompt": "x" * 500}], "batch_size": 512, "max_new_tokens": 16384}
    settings |= {"device": "cuda", "device_memory_gb": 79.1}
    student = save_hollow(folder / "student", student)
    return DistillConfig(student=student, teachers=teachers, out=folder / "run", **settings | changes)


def trace_a_step(config, plan, world, meter):
    """Each phase with the plan's choices and the longest samples. Training has two micro-batches."""
    choices, inputs, longest = plan.choices, distillation.read(config), plan.job.footprint.longest
    wave = min(choices.wave_tokens, plan.job.rollout_tokens)
    config = replace(plan.settings, dtype="bfloat16")
    with meter.phase("loading"):
        student = Policy(inputs.student, config, world)
    optimizer = Optimizer(student.trained_parameters(), config, horizon=1)
    optimizer.step(1.0, 1)  # it makes its state in its first step
    options = {
        "device": world.device,
        "dtype": student.dtype,
        "group": world.group,
        "context": student.context,
        "experts": student.experts_mesh,
        "vocab_size": inputs.vocabulary.size,
    }

    def micro_batch(token):
        whole, rest = divmod(choices.micro_batch_tokens, longest)
        lengths = [longest] * whole + [rest] * (rest > 1)
        samples = [
            Sample.from_completion(f"{token}-{n}", [token, n], [5] * (size - 2)) for n, size in enumerate(lengths)
        ]
        return (
            [SampleSlice.even(sample, 0, config.context_parallel) for sample in samples] if student.context else samples
        )

    def roll_out():
        with student.sampler():  # making it takes meta tensors, which the meter would count
            gc.collect()
        with meter.phase("rollout"), student.sampler() as model, SamplingPatch(model).applied():
            decoder = PagedDecoder(model)
            decoder.reserve([longest] * (config.batch_size // world.size), int(choices.kv_cache))
            decoder.forward([Span(0, [5] * longest, longest - 4096, longest)])
            decoder.forward([Span(0, [5] * longest, longest - 4096, longest)])
            decoder.release()

    with TeacherPool(inputs.teachers, plan.teacher_config, **options) as pool:
        if plan.job.has_sampler:
            roll_out()
        batches = [micro_batch(token) for token in range(max(3, wave // choices.micro_batch_tokens))]
        with meter.phase("scoring"):
            pool.score(sample for samples in batches for sample in samples)
        with meter.phase("training"):
            pool.expect(batches[:3])
            for samples in batches[:2]:
                student.backward(samples, lambda hidden, head, samples=samples: pool.kl(hidden, head, samples).loss, 1)
        pool.clear()
        with meter.phase("update"):
            optimizer.step(1.0, 1)


@pytest.mark.parametrize(
    ("student", "ranks", "qat"),
    [
        pytest.param(QWEN3_8B, 8, False, id="8B"),
        pytest.param(QWEN3_30B_A3B, 16, True, id="30B", marks=pytest.mark.sweep),
    ],
)
def test_the_reference_job_fits_as_planned(tmp_path, monkeypatch, request, student, ranks, qat):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    plan = dry_run(config := reference_job(tmp_path, student, qat=qat))
    request.getfixturevalue("fake_cuda")
    with one_gpu_of(ranks, monkeypatch) as (world, meter):
        trace_a_step(config, plan, world, meter)
    assert plan.choices.kv_cache >= 45 * GIB
    assert max(meter.peaks.values()) <= plan.usable
    for phase, uses in plan.phases.items():
        assert sum(uses.values()) == pytest.approx(meter.peaks[phase], rel=0.15), phase


@pytest.mark.sweep
def test_deepseek_v4_flash_fits_at_its_longest_effort(tmp_path, monkeypatch, request):
    """The student and its teacher have 284B parameters each, which is transformers' default for that architecture."""
    monkeypatch.setenv("WORLD_SIZE", "128")
    model = save_hollow(tmp_path / "flash", {"model_type": "deepseek_v4"})
    config = reference_job(tmp_path, QWEN3_8B, max_new_tokens=393_216 - 500, batch_size=16, qat=True)
    config = replace(config, student=model, teachers={"teacher": model}, engine="vllm", servers=["http://URL"])
    with pytest.raises(ValueError, match=r"would fit with --context-parallel \d+ --expert-parallel \d+"):
        dry_run(config)
    plan = dry_run(config := replace(config, context_parallel=32, expert_parallel=64))
    assert plan.job.footprint.longest == 393_216 and plan.job.footprint.student.whole.total > 280e9
    request.getfixturevalue("fake_cuda")
    with one_gpu_of(128, monkeypatch) as (world, meter):
        trace_a_step(config, plan, world, meter)
    assert max(meter.peaks.values()) <= plan.peak <= plan.usable
    assert plan.peak == pytest.approx(max(meter.peaks.values()), rel=0.15)
    for phase, uses in plan.phases.items():  # scoring is planned by its largest tensor, which here is an outlier
        assert sum(uses.values()) >= 0.85 * meter.peaks[phase], phase


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    return reference_job(tmp_path, QWEN3_8B)


def test_a_small_job_keeps_everything_on_the_device_and_flags_override_the_plan(job):
    choices = dry_run(small := replace(job, batch_size=8, max_new_tokens=512)).choices
    assert not (choices.gradient_checkpointing or choices.offload_optimizer or choices.offload_teachers)
    flags = {"gradient_checkpointing": True, "offload_optimizer": True, "micro_batch_tokens": 100}
    choices = dry_run(replace(small, kv_cache_gb=2, teacher_memory_gb=3, **flags)).choices
    assert {name: getattr(choices, name) for name in flags} == flags
    assert (choices.kv_cache, choices.teacher_budget) == (2 * GIB, 3 * GIB)


def test_each_remedy_in_a_refusal_makes_the_job_fit(job, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    job = replace(job, device_memory_gb=40, gradient_checkpointing=False)
    with pytest.raises(ValueError, match=r"does not fit.* training needs .*activations") as refusal:
        dry_run(job)
    assert "without --gradient-checkpointing" in str(refusal.value)
    assert dry_run(replace(job, gradient_checkpointing=None)).fits
    length, memory = re.search(r"fit .*up to ([\d,]+) tokens \(.* with (\d+) GiB", str(refusal.value)).groups()
    new_tokens = int(length.replace(",", "")) - 500
    assert dry_run(replace(job, max_new_tokens=new_tokens)).fits
    assert dry_run(replace(job, device_memory_gb=int(memory))).fits
    with pytest.raises(ValueError, match="does not fit"):
        dry_run(replace(job, max_new_tokens=new_tokens + 1))
    monkeypatch.setenv("WORLD_SIZE", "1")
    with pytest.raises(ValueError, match="It would fit on 2 ranks"):
        dry_run(replace(job, device_memory_gb=79.1, gradient_checkpointing=None))


def test_no_micro_batch_exceeds_what_was_counted_and_a_warm_up_takes_no_cache_from_later_steps(job, tmp_path):
    data = [{"prompt": "x", "completion": "y" * length} for length in [4400] * 9 + [100] * 7]
    plan = dry_run(
        SFTConfig(
            **{name: getattr(job, name) for name in ("student", "out", "device", "device_memory_gb")},
            data=data,
            batch_size=16,
        )
    )
    assert not plan.choices.gradient_checkpointing and plan.capacity < 2 * 4400
    large = replace(job, teachers={"large": save_hollow(tmp_path / "large", QWEN3_8B | {"num_hidden_layers": 99})})
    assert dry_run(replace(large, teacher_warmup_steps=1)).choices.kv_cache == dry_run(job).choices.kv_cache
    with pytest.raises(ValueError, match="kv_cache_gb must hold the longest sample"):
        dry_run(replace(job, kv_cache_gb=1))


def test_the_host_and_the_disk_are_checked_too(job):
    inputs, world = distillation.read(job), World(0, 8, torch.device("cuda"), True)
    plan = plan_memory(job, inputs, world, Limits(79.1 * GIB, host=10 * GIB))
    assert not plan.choices.offload_optimizer and plan.choices.teacher_cache < 2 * GIB
    with pytest.raises(ValueError, match=r"needs host memory of .* It would fit .*of host memory for each rank"):
        plan_memory(job, inputs, world, Limits(79.1 * GIB, host=2 * GIB))
    with pytest.raises(ValueError, match=r"more disk than the 200 GiB .*checkpoints 275.*--keep-checkpoints"):
        plan_memory(job, inputs, world, Limits(79.1 * GIB, disk=200 * GIB))


def test_a_start_that_cannot_fit_reads_no_weights_and_writes_nothing(job, monkeypatch):
    monkeypatch.delenv("WORLD_SIZE")
    monkeypatch.setattr(Checkpoint, "read", None)
    with pytest.raises(ValueError, match="does not fit"):
        distill(replace(job, device="cpu", device_memory_gb=None))
    assert not list(job.out.iterdir())


def sharded_run(rank, config):
    seen, backward = [], Policy.backward

    def watch(student, *arguments):
        sampler = sum(tensor.untyped_storage().nbytes() > 4 for tensor in student._sampler.parameters())
        seen.append((type(next(student.model.parameters())).__name__, sampler))
        backward(student, *arguments)

    pytest.MonkeyPatch().setattr(Policy, "backward", watch)
    distill(replace(config, steps=2))
    distill(config)
    return set(seen)


def test_one_rank_shards_and_with_everything_offloaded_gives_the_same_run(config):
    distill(plain := config("plain"))
    lean = config(offload_optimizer=True, gradient_checkpointing=True, teacher_memory_gb=0, kv_cache_gb=1e-4)
    assert on_ranks(1, sharded_run, lean) == [{("DTensor", 0)}]  # and the sampler's weights are gone while it trains
    assert_same_run(plain, lean, exact=False)
    assert all(0 < planned < 2 for planned in column(lean, "planned_memory_gb"))
