"""The one way to change what a module's `forward` does.

A module has at most one patch of each kind, and they nest in the order of `Kind`, whatever order they came in.
Copies and pickles of the module have patches of their own. Other people's wrappers of `forward` keep working.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from posttrain.internals import own_parameters

Forward = Callable[..., Any]
Patch = Callable[..., Any]  # called as patch(module, forward, *args, **kwargs), where `forward` is all inside it


class Kind(IntEnum):
    """From the outermost to the innermost."""

    TRACE = auto()
    ROUTING = auto()
    CHECKPOINT = auto()  # a recomputation repeats all that follows
    INDEXER = auto()
    EXPERT_PARALLEL = auto()  # all that follows sees only this rank's experts
    QAT = auto()  # rounds the masters, so it comes before their cast
    AUTOCAST = auto()
    FASTER = auto()  # computes what the class does in another way, so it is left out over someone else's wrapper
    ATTENTION = auto()  # takes the place of the class's, in calls that bring a layout of their tokens


def patch(module: nn.Module, kind: Kind, function: Patch) -> None:
    """It takes the place of any earlier patch of its kind."""
    attributes = vars(module)
    chain = attributes.get("_patches")
    patches = {} if chain is None else chain.patches
    if chain is None or not chain.is_outermost():
        # All patches move outside someone else's wrapper, which then calls an empty chain.
        if chain is not None:
            chain.link({})
        chain = attributes["_patches"] = _Chain(module, attributes.get("forward"))
    chain.link(patches | {kind: function})
    attributes["forward"] = partial(_call_chain, chain)


def unpatch(module: nn.Module, *kinds: Kind) -> None:
    """After its last patch is gone, the module is as it was before the first."""
    attributes = vars(module)
    if (chain := attributes.get("_patches")) is None:
        return
    chain.link({kind: function for kind, function in chain.patches.items() if kind not in kinds})
    if not chain.patches and chain.is_outermost():
        del attributes["forward"], attributes["_patches"]
        if chain.wrapper is not None:
            attributes["forward"] = chain.wrapper


def find_patch(module: nn.Module, kind: Kind) -> Any:
    """None if there is none."""
    chain = vars(module).get("_patches")
    return None if chain is None else chain.patches.get(kind)


def computes_as_its_class(module: nn.Module) -> bool:
    """Whether no patch or wrapper changes its results."""
    if "forward" not in vars(module):
        return True
    chain = vars(module).get("_patches")
    return chain is not None and chain.is_outermost() and chain.wrapper is None and [*chain.patches] == [Kind.FASTER]


@contextmanager
def patched(module: nn.Module, kind: Kind, function: Patch) -> Iterator[None]:
    earlier = find_patch(module, kind)
    try:
        patch(module, kind, function)
        yield
    finally:
        if earlier is None:
            unpatch(module, kind)
        else:
            patch(module, kind, earlier)


@contextmanager
def using_parameters(module: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """For a patch that has the module compute with other weights. Every back end of transformers finds them."""
    parameters = own_parameters(module)
    own = {name: parameters[name] for name in tensors}
    try:
        parameters.update(tensors)
        yield
    finally:
        parameters.update(own)


@contextmanager
def without_training(modules: Iterable[nn.Module]) -> Iterator[None]:
    """No dropout and no autograd. Not inference mode: a tensor that a module keeps from it could never train."""
    training = [vars(module) for module in modules if module.training]
    try:
        for attributes in training:
            attributes["training"] = False
        with torch.no_grad():
            yield
    finally:
        for attributes in training:
            attributes["training"] = True


class FastForwards:
    """`Kind.FASTER` for one decoding step: inside a `with` block, the modules call these functions directly.

    They are for modules that compute as their class does. One that is patched or wrapped later is left alone.
    """

    def __init__(self, forwards: Sequence[tuple[nn.Module, Forward]]) -> None:
        self._forwards = [(vars(module), forward, vars(module).get("forward")) for module, forward in forwards]

    def __enter__(self) -> None:
        try:
            for attributes, forward, own in self._forwards:
                if attributes.get("forward") is own:
                    attributes["forward"] = forward
        except BaseException:  # KeyboardInterrupt
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for attributes, forward, own in self._forwards:
            if attributes.get("forward") is forward:
                del attributes["forward"]
                if own is not None:
                    attributes["forward"] = own


class _Chain:
    """A module's patches, around the `wrapper` that it had before them, or else around its class's `forward`."""

    def __init__(self, module: nn.Module, wrapper: Forward | None) -> None:
        self.module, self.wrapper = module, wrapper

    def link(self, patches: dict[Kind, Patch]) -> None:
        forward = self.wrapper or partial(_class_forward, self.module)
        for kind in sorted(patches, reverse=True):
            if kind is not Kind.FASTER or self.wrapper is None:
                forward = partial(patches[kind], self.module, forward)
        self.patches, self.forward = patches, forward

    def is_outermost(self) -> bool:
        forward = vars(self.module).get("forward")
        return isinstance(forward, partial) and forward.func is _call_chain and forward.args[0] is self


def _call_chain(chain: _Chain, /, *args: Any, **kwargs: Any) -> Any:
    return chain.forward(*args, **kwargs)


def _class_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Looked up in each call, since sharding and packing change a module's class."""
    return type(module).forward(module, *args, **kwargs)
