"""Lets code that runs under torch's checkpointing run the same way when the backward pass repeats it.

Only the caller of `checkpoint` has a public way to do so, and that may be transformers, a wrapper or the user.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from posttrain.internals import saved_tensor_hooks

Context = Callable[[], AbstractContextManager[object]]


def around_recomputation(context: Context) -> None:
    """Every checkpoint that this is called inside will run its recomputation inside `context()`."""
    for pack, _ in saved_tensor_hooks():
        if getattr(pack, "__qualname__", "").startswith("_checkpoint_hook."):
            region = inspect.getclosurevars(pack).nonlocals["frame"]
            region.recompute_fn = partial(_inside, context, region.recompute_fn)
    # A reentrant checkpoint makes its first run without gradients.
    caller = None if torch.is_grad_enabled() else inspect.currentframe()
    while caller and (caller := caller.f_back):
        if caller.f_code is CheckpointFunction.forward.__code__:
            region = caller.f_locals["ctx"]
            region.run_function = partial(_inside, context, region.run_function)


def _inside(context: Context, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with context():
        return function(*arguments, **options)
