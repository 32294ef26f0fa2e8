import gc
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from posttrain.data import Sample
from posttrain.memory import GIB
from posttrain.models.decoding.model import Borrowed, Span
from posttrain.models.decoding.paged import PagedDecoder
from posttrain.recipes import DistillConfig
from posttrain.recipes.distill_inputs import DistillInputs
from posttrain.recipes.sizing import dry_run
from posttrain.training.frozen import open_frozen
from posttrain.training.optimizer import Optimizer
from posttrain.training.student import Student
from tests.recipes.real_size import QWEN3_8B, QWEN3_30B, one_gpu_of, save_hollow


def reference_job(folder, student, **changes):
    """512 prompts of 500 tokens a step, with replies of up to 16k, on cards of 80 GB."""
    teachers = {"teacher": save_hollow(folder / "teacher", QWEN3_8B)}
    settings = {"prompts": [{"prompt": "x" * 500}], "batch_size": 512, "max_new_tokens": 16384}
    settings |= {"device": "cuda", "device_memory_gb": 79.1}
    student = save_hollow(folder / "student", student)
    return DistillConfig(student=student, teachers=teachers, out=folder / "run", **settings | changes)


def trace_a_step(config, plan, world, meter):
    """Each phase with the plan's choices and the longest samples. Training has two micro-batches."""
    choices, inputs, longest = plan.choices, DistillInputs(config), plan.job.footprint.longest
    config = replace(plan.settings, dtype="bfloat16")
    student = Student(inputs.student, config, world)
    optimizer = Optimizer(student.trained_parameters(), config)
    folder = SimpleNamespace(path=config.out)
    run = SimpleNamespace(config=config, inputs=inputs, folder=folder, student=student, world=world, memory=plan)

    def micro_batch(token):
        whole, rest = divmod(choices.micro_batch_tokens, longest)
        lengths = [longest] * whole + [rest] * (rest > 1)
        return [Sample.from_completion(f"{token}-{n}", [token, n], [5] * (size - 2)) for n, size in enumerate(lengths)]

    with open_frozen(run) as pool:
        with student.sampler():  # making it takes meta tensors, which the meter would count
            gc.collect()
        with meter.phase("rollout"), student.sampler() as model, Borrowed(model).sampling():
            decoder = PagedDecoder(model)
            decoder.reserve([longest] * (config.batch_size // world.size), int(choices.kv_cache))
            decoder.forward([Span(0, [5] * longest, longest - 4096, longest)])
            decoder.release()
        batches = [micro_batch(token) for token in range(choices.wave_tokens // choices.micro_batch_tokens)]
        with meter.phase("scoring"):
            pool.score(sample for samples in batches for sample in samples)
        with meter.phase("training"):
            pool.expect(batches[:3])
            for samples in batches[:2]:
                student.backward(samples, lambda hidden, head, samples=samples: pool.kl(hidden, head, samples).loss, 1)
        pool.clear()
        with meter.phase("update"):
            optimizer.step(1.0, 1e-5)


IN_FULL_SWEEPS = pytest.mark.skipif(not os.environ.get("POSTTRAIN_FULL_SWEEPS"), reason="takes half a minute")


@pytest.mark.parametrize(
    ("student", "ranks", "qat"),
    [pytest.param(QWEN3_8B, 8, False, id="8B"), pytest.param(QWEN3_30B, 16, True, id="30B", marks=IN_FULL_SWEEPS)],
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
