"""Runs many forward passes of one model layer by layer, so that each layer is loaded once for all of them.

Each pass is the model's own forward function, in a greenlet that pauses in front of a layer that is not there yet.
Nothing is assumed about what flows from one layer to the next.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial

from greenlet import getcurrent, greenlet
from torch import nn


def run_in_lockstep(
    passes: Sequence[Callable[[], None]], stages: Sequence[tuple[nn.Module | None, AbstractContextManager[None]]]
) -> None:
    """Each stage is a module, and a context inside which it can run. A first stage without one runs from the start."""
    driver, current = getcurrent(), 0

    def wait_for(stage: int, module: nn.Module, _: object) -> None:
        if stage < current:
            raise ValueError(f"the model calls a {type(module).__name__} out of order, so it has to fit in memory")
        while current < stage:
            driver.switch()

    runners = [greenlet(each) for each in passes]
    with ExitStack() as cleanup:
        for runner in runners:
            cleanup.callback(runner.throw)  # unwinds a pass that another one's error left waiting
        for stage, (module, _) in enumerate(stages):
            if module is not None:
                cleanup.enter_context(module.register_forward_pre_hook(partial(wait_for, stage), prepend=True))
        for stage, (_, loaded) in enumerate(stages):
            current = stage
            with loaded:
                for runner in runners:
                    if not runner.dead:
                        runner.switch()
