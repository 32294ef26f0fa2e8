"""Runs many forward passes of one model layer by layer, so that each layer is loaded once for all of them.

Each pass is the model's own forward function, in a coroutine that pauses in front of a layer that is not there yet.
Nothing is assumed about what flows from one layer to the next.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from queue import SimpleQueue

import torch
from torch import nn


def run_in_lockstep(
    passes: Sequence[Callable[[], None]], stages: Sequence[tuple[nn.Module | None, AbstractContextManager[None]]]
) -> None:
    """Each stage is a module, and a context inside which it can run. A first stage without one runs from the start."""
    if len(stages) == 1:  # no pass will wait
        with stages[0][1]:
            for forward in passes:
                forward()
        return

    def wait_for(stage: int, module: nn.Module, _: object) -> None:
        if stage < current:
            raise ValueError(f"the model calls a {type(module).__name__} out of order, so it has to fit in memory")
        while current < stage:
            running.pause()

    coroutines = [_coroutine(forward) for forward in passes]
    with ExitStack() as cleanup:
        for coroutine in coroutines:
            cleanup.callback(coroutine.close)  # unwinds a pass that another one's error left waiting
        for stage, (module, _) in enumerate(stages):
            if module is not None:
                cleanup.enter_context(module.register_forward_pre_hook(partial(wait_for, stage), prepend=True))
        for stage, (_, loaded) in enumerate(stages):
            current = stage
            with loaded:
                for running in coroutines:
                    running.resume()


def _coroutine(function: Callable[[], None]) -> "_Greenlet | _Thread":
    try:
        return _Greenlet(function)
    except ImportError:
        return _Thread(function)


class _Greenlet:
    """`resume` runs the function until it calls `pause` or ends, and raises what it raises."""

    def __init__(self, function: Callable[[], None]) -> None:
        from greenlet import greenlet

        self._greenlet = greenlet(function)

    def resume(self) -> None:
        if not self._greenlet.dead:
            self._greenlet.switch()

    def pause(self) -> None:
        self._greenlet.parent.switch()

    def close(self) -> None:
        self._greenlet.throw()


class _Thread:
    """The same where greenlet is not installed. It takes more memory: cuBLAS keeps a workspace for every thread."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._may_run: SimpleQueue[bool] = SimpleQueue()
        self._stopped: SimpleQueue[BaseException | None] = SimpleQueue()
        self._ended = False
        # A new thread would start with gradients on, and on the first GPU's default stream.
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        arguments = function, torch.is_grad_enabled(), stream
        self._thread = threading.Thread(target=self._run, args=arguments, name="posttrain-lockstep", daemon=True)
        self._thread.start()

    def resume(self) -> None:
        if not self._ended:
            self._may_run.put(True)
            if error := self._stopped.get():
                raise error

    def pause(self) -> None:
        self._stopped.put(None)
        self._wait()

    def close(self) -> None:
        self._may_run.put(False)
        self._thread.join()

    def _wait(self) -> None:
        if not self._may_run.get():
            raise GeneratorExit

    def _run(self, function: Callable[[], None], grad_enabled: bool, stream: torch.cuda.Stream | None) -> None:
        failure = None
        try:
            self._wait()
            torch.set_grad_enabled(grad_enabled)
            if stream is not None:
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            function()
        except BaseException as error:
            failure = error
        self._ended = True
        self._stopped.put(failure)
