"""The pool of the models that score a run's samples: its teachers, or its reference."""

from collections.abc import Callable
from dataclasses import replace

from posttrain.data import Sample
from posttrain.memory import GIB, free_bytes
from posttrain.teachers import TeacherConfig, TeacherPool
from posttrain.training.run import Run


def open_frozen(run: Run, settings: TeacherConfig, view: Callable[[str, Sample], Sample] | None = None) -> TeacherPool:
    """Without a budget in `settings`, it takes half of what training leaves free at the run's first start."""
    student, world = run.student, run.world
    # The weights and their moments are in place. Their gradients and the copy that samples are still to come.
    parameters = sum(each.numel() for each in student.trained_parameters().values())
    to_come = parameters * (4 / world.size + student.dtype.itemsize)
    left = max(0.0, free_bytes(world.device) - to_come) / (world.size if world.device.type == "cpu" else 1)
    chosen = run.folder.choices.setdefault("teacher_memory_gb", left / 2 / GIB)
    settings = replace(
        settings,
        memory_gb=chosen if settings.memory_gb is None else settings.memory_gb,
        cache_dir=run.folder.path,
        batch_tokens=run.config.micro_batch_tokens,
    )
    return TeacherPool(
        run.inputs.frozen,
        settings,
        device=world.device,
        dtype=student.dtype,
        vocab_size=run.inputs.vocabulary.size,
        group=world.group,
        view=view,
    )
