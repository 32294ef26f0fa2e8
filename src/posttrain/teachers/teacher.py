"""One teacher: its weightless model, and the forward passes that put the weights in place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn

from posttrain.losses import Head
from posttrain.models.adapter import Adapter
from posttrain.models.backbone import Backbone
from posttrain.models.description import Description
from posttrain.models.head import linear_part, output_layer, probe_head
from posttrain.models.skeleton import Part, Skeleton
from posttrain.teachers.lockstep import run_in_lockstep
from posttrain.teachers.weights import PartStream


class Teacher:
    """Made from headers alone. It runs after `keep` and `probe`."""

    backbone: Backbone

    def __init__(self, description: Description, dtype: torch.dtype, device: torch.device) -> None:
        self.description, self._device = description, device
        self.fingerprint = "+".join(checkpoint.fingerprint for checkpoint in description.checkpoints)
        self.skeleton = skeleton = Skeleton(description.weights, description.config, dtype, device)
        self._adapter = adapter = (
            None if description.adapter is None else Adapter(description.adapter, skeleton, device)
        )
        skeleton.finish()
        # Held for the whole of a pass.
        self._constant = [skeleton.frame] if adapter is None else [adapter.part, skeleton.frame]
        self.body_parts = [*self._constant, skeleton.embedding, *skeleton.layers]
        self.head_parts = [adapter.part, skeleton.head] if adapter and adapter.changes_head else [skeleton.head]
        self.vocab_size = len(output_layer(skeleton.model).weight)
        self._resident: set[Part] = set()
        self._scale = 1.0
        self._softcap: float | None = None
        if adapter is not None:
            adapter.detach()

    def keep(self, resident: Mapping[object, Sequence[Tensor]]) -> None:
        """Attach for good those of its parts whose keys are in `resident`."""
        for part in dict.fromkeys([*self.body_parts, *self.head_parts]):
            if part.key in resident or not part.templates:
                self._attach(part, resident.get(part.key, []))
                self._resident.add(part)

    def missing(self, parts: Sequence[Part]) -> list[Part]:
        return [part for part in parts if part not in self._resident]

    def pass_parts(self, with_head: bool = False) -> list[Part]:
        """What `run` takes from its stream, in order."""
        return self.missing([*self.body_parts, self.skeleton.head] if with_head else self.body_parts)

    def run(self, passes: Sequence[Callable[[], None]], stream: PartStream, with_head: bool = False) -> None:
        """Call functions that each make one forward pass."""
        skeleton = self.skeleton
        gated: list[tuple[nn.Module | None, Part]] = list(zip(skeleton.layer_modules, skeleton.layers, strict=True))
        if with_head:
            gated.append((output_layer(skeleton.model), skeleton.head))
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False), ExitStack() as held:
            for part in self.missing(self._constant):
                held.enter_context(self._loaded(part, stream))
            start = self._loaded(skeleton.embedding, stream) if self.missing([skeleton.embedding]) else nullcontext()
            stages = [(module, self._loaded(part, stream)) for module, part in gated if part not in self._resident]
            run_in_lockstep(passes, [(None, start), *stages])

    def probe(self, stream: PartStream) -> None:
        """Check the head against the model's own logits, and learn how the model takes batches."""

        def head() -> None:
            found = probe_head(self.skeleton.model, self._device)
            self._scale, self._softcap = found.scale, found.softcap

        def backbone() -> None:
            self.backbone = Backbone(self.skeleton.model, self._device, replays_routing=False)

        self.run([head, backbone], stream, with_head=True)

    def head(self, stream: PartStream) -> Head:
        """Takes `missing(head_parts)` from the stream, and leaves it to the caller to release them."""
        parts = self.missing(self.head_parts)
        try:
            for part in parts:
                self._attach(part, stream.take())
            with torch.no_grad():
                return replace(linear_part(output_layer(self.skeleton.model)), scale=self._scale, softcap=self._softcap)
        finally:
            for part in parts:
                self._detach(part)

    @contextmanager
    def whole(self, stream: PartStream) -> Iterator[nn.Module]:
        with ExitStack() as held:
            for part in self.pass_parts(with_head=True):
                held.enter_context(self._loaded(part, stream))
            yield self.skeleton.model

    @contextmanager
    def _loaded(self, part: Part, stream: PartStream) -> Iterator[None]:
        self._attach(part, stream.take())
        try:
            yield
        finally:
            self._detach(part)
            stream.release(part)

    def _attach(self, part: Part, tensors: Sequence[Tensor]) -> None:
        if self._adapter is not None and part is self._adapter.part:
            self._adapter.attach(tensors)
        else:
            self.skeleton.attach(part, tensors)

    def _detach(self, part: Part) -> None:
        if self._adapter is not None and part is self._adapter.part:
            self._adapter.detach()
        else:
            self.skeleton.detach(part)
