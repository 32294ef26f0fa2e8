"""The pool of the models that score a run's samples: its teachers, or its reference."""

from collections.abc import Callable

from posttrain.data import Sample
from posttrain.memory import GIB
from posttrain.teachers import TeacherConfig, TeacherPool
from posttrain.training.run import Run


def open_frozen(run: Run, view: Callable[[str, Sample], Sample] | None = None) -> TeacherPool:
    choices, sizes = run.memory.choices, run.memory.job.footprint.teachers
    assert sizes is not None
    takes_turns = choices.offload_teachers and choices.teacher_heads < sizes.heads
    settings = TeacherConfig(
        memory_gb=min(choices.teacher_budget, sizes.resident + 2 * sizes.largest_part * sizes.heads) / GIB,
        offload=choices.offload_teachers,
        resident_heads=choices.teacher_heads if takes_turns else getattr(run.config, "resident_heads", None),
        cache_gb=choices.teacher_cache / GIB,
        cache_dir=run.folder.path,
        batch_tokens=choices.micro_batch_tokens,
        wave_tokens=choices.wave_tokens,
    )
    return TeacherPool(
        run.inputs.frozen,
        settings,
        device=run.world.device,
        dtype=run.student.dtype,
        vocab_size=run.inputs.vocabulary.size,
        group=run.world.group,
        view=view,
    )
