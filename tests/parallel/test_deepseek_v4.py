import pytest

from tests.parallel.test_layouts import compare
from tests.saved_models import save_tiny


@pytest.mark.sweep
def test_students_teachers_references_and_the_sampler_in_split_runs(config, grpo_config, tmp_path):
    student, teacher = (save_tiny(tmp_path / f"v4 {seed}", "deepseek_v4", seed) for seed in (1, 2))
    settings = {"student": student, "steps": 1, "max_new_tokens": 30, "context_parallel": 2}
    settings |= {"gradient_checkpointing": True}
    runs = [
        config("qat", **settings, teachers={"a": teacher, "b": student}, teacher_memory_gb=0, qat=True),
        grpo_config("lora", **settings, lora_rank=2, beta=0.1),
    ]
    compare(2, runs)
