"""Sends metrics to TensorBoard or to Weights & Biases."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

Log = Callable[[Mapping[str, float]], None]


def check_tracker(name: str | None) -> None:
    if name is not None and find_spec(name) is None:
        raise ValueError(f"report_to is {name}, which is not installed; install posttrain with its {name} extra")


@contextmanager
def tracker(name: str | None, folder: Path, run_id: str, first_step: int) -> Iterator[Log]:
    """A run that goes on stays one run in the tracker."""
    if name == "tensorboard":
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(str(folder / "tensorboard"), purge_step=first_step) as writer:

            def log(metrics: Mapping[str, float]) -> None:
                for key, value in metrics.items():
                    writer.add_scalar(key, value, metrics["step"])
                writer.flush()

            yield log
    elif name == "wandb":
        import wandb

        with wandb.init(id=run_id, name=folder.name, dir=folder, resume="allow") as run:
            run.define_metric("*", step_metric="step")
            yield lambda metrics: run.log(dict(metrics))
    else:
        yield lambda metrics: None
