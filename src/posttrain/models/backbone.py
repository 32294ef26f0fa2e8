"""Runs samples through a model and keeps the hidden states that predict their trained tokens."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from posttrain.data import PackedBatch, Sample, SampleSlice, whole_sample
from posttrain.data.micro_batches import UNRELATED, Cutter, bundle_prefixes
from posttrain.data.packing import Integers, check_count, members
from posttrain.internals import supports_attention_backend
from posttrain.models.attention.interface import packed_hidden_states, probe_packing
from posttrain.models.attention.packed import Segments, take_rows
from posttrain.models.attention.variant import has_only_variants
from posttrain.models.deepseek_v4 import is_deepseek_v4
from posttrain.models.head import last_hidden_states
from posttrain.models.routing import has_routing, replay_routing
from posttrain.parallel.collectives import fetch_rows, gather_integers
from posttrain.parallel.context import Split, pool_samples, rows_by_owner
from posttrain.patching import without_training
from posttrain.prefetch import to_device

# Fewer tokens are quicker to compute again than to attend across.
_LEAST_SHARED = 8
_PROBE_TOKENS = 16
_RANDOM = re.compile("drop|jitter|noise")


class Backbone:
    """Making one runs exactly one forward pass, to learn whether samples can lie end to end (`packs`).

    Where they cannot, samples of about the same length are padded to share a forward pass.
    With `replays_routing`, a sample's field "routing" ([L, MoE layers, k]; -1 leaves it free) chooses the experts.
    After a pass, `paths` has for each of its samples the places of its tokens among those that the model saw.
    """

    def __init__(self, model: Any, device: torch.device | None = None, *, replays_routing: bool = True) -> None:
        self._model, self._device = model, torch.device(device or model.device)
        self._replays = replays_routing and has_routing(model)
        self._vocab_size = model.get_input_embeddings().weight.shape[0]
        self._context: dist.ProcessGroup | None = None
        self.paths: list[Integers] = []
        self.packs, self._shares = probe_packing(model, self._device)
        # LongRoPE changes every position's frequencies once the longest sample of a pass exceeds this length.
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        is_longrope = rope.get("rope_type") == "longrope"
        self.split_length: int | None = rope["original_max_position_embeddings"] + 1 if is_longrope else None

    def split_over(self, group: dist.ProcessGroup) -> None:
        """From now on these ranks make each pass together, and each gets the states of its own samples or slices.

        It runs exactly one forward pass, on a sample that is whole on one rank and on its copy, dealt token by token.
        """
        refusal = f"--context-parallel cannot split {type(self._model).__name__}"
        if not self.packs:
            raise ValueError(f"{refusal}: not all its layers are attention that takes a packed row")
        places, segments = np.arange(_PROBE_TOKENS), Segments([_PROBE_TOKENS] * 2, self._device)
        segments.split = split = Split(np.append(0 * places, places % group.size()), group, self._device)
        token_ids = ((torch.arange(_PROBE_TOKENS) * 37 + 11) % self._vocab_size).repeat(2)
        with without_training(self._model.modules()):
            hidden = split.fetch(self._hidden_states(token_ids, segments), [np.arange(segments.tokens)] * split.size)
        whole, dealt = hidden.float().chunk(2)
        # Not the worst token, which rounding may have sent to another expert.
        error = float(((whole - dealt).norm(dim=-1) / whole.norm(dim=-1)).median())
        if not error <= (2e-2 if hidden.dtype.itemsize < 4 or torch.is_autocast_enabled(self._device.type) else 1e-4):
            raise ValueError(
                f"{refusal}: its tokens meet outside attention (a split changes its states by {error:.1%})"
            )
        self._context = group

    @property
    def shares(self) -> bool:
        """Whether a pass computes a common prefix once. Under dropout, each sample needs its own."""
        return self._shares and not any(module.training and _is_random(module) for module in self._model.modules())

    def __call__(self, samples: Sequence[Sample] | PackedBatch, passes: int | None = None) -> Tensor:
        """[trained tokens, H], sample after sample.

        It runs `passes` forward passes, by default `self.passes(samples)`. Any beyond those run on one token and give
        gradients of zero, so that ranks which share a sharded model can keep in step.
        """
        samples = _as_samples(samples)
        groups = self.split(samples)
        least = max(1, len(groups))
        check_count("passes", passes := least if passes is None else passes, least)
        if passes == 1:
            return self.forward(samples)
        pieces: dict[int, Tensor] = {}
        for group in groups:
            chosen = [samples[index] for index in group]
            pieces |= zip(group, self.forward(chosen).split([sample.trained_tokens for sample in chosen]), strict=True)
        idle = [self.forward([]) for _ in range(passes - len(groups))]
        return torch.cat([*(pieces[index] for index in range(len(samples))), *idle])

    def forward(self, samples: Sequence[Sample] | PackedBatch) -> Tensor:
        """What a call gives, in exactly one forward pass over the micro-batch as it is, also if it is empty."""
        given = _as_samples(samples)
        slices = [] if self._context is None else pool_samples(given, self._context, self._device)
        samples = [sample.whole for sample in slices] or given
        _check_tokens(samples, self._vocab_size)
        self._check_routings(given)
        if self.split_length and len({len(sample) > self.split_length for sample in samples}) > 1:
            raise ValueError(
                f"samples {min(samples, key=len).id!r} and {max(samples, key=len).id!r} cannot share a forward pass: "
                f"LongRoPE gives samples of more than {self.split_length} tokens other frequencies. "
                "Plan(..., split_length=backbone.split_length) keeps them apart, unless they are of one whole group"
            )
        # A sample's last token predicts nothing, so it is left out.
        samples = [sample for sample in samples if len(sample) > 1]
        run = samples or [Sample.from_completion("idle", [0, 0], [])]
        if self._context is not None:
            slices = [own for own in slices if len(own.whole) > 1]
            hidden = self._packed_in_slices(slices or [SampleSlice.even(run[0], 0, 1)], self._context)
        else:
            hidden = self._packed(run) if self.packs else self._padded(run)
        if not samples:
            self.paths = [self.paths[0][:0]]
        return hidden

    def passes(self, samples: Sequence[Sample] | PackedBatch) -> int:
        """How many forward passes a call needs. Even no samples take one."""
        return max(1, len(self.split(samples)))

    def split(self, samples: Sequence[Sample] | PackedBatch, max_tokens: int | None = None) -> list[list[int]]:
        """Micro-batches of ascending indices, each of which takes exactly one forward pass.

        One computes at most `max_tokens` tokens: padding counts, and a common prefix counts once. A sample longer than
        that is alone. Samples with a common prefix stay together as far as they fit.
        """
        samples = list(map(whole_sample, _as_samples(samples)))
        self._check_routings(samples)
        lengths = np.array([len(sample) for sample in samples], np.int64)
        capacity = max(1, len(lengths) * int(lengths.max(initial=0))) if max_tokens is None else max_tokens
        check_count("max_tokens", capacity)
        is_long = lengths > (self.split_length or np.inf)
        groups = []
        for chosen in filter(len, members(is_long.astype(np.int64))):
            bundles = None
            if lengths[chosen].sum() > capacity:
                order, shared = self._tree([samples[index] for index in chosen])
                chosen = chosen[order]
                bundles = bundle_prefixes(lengths[chosen], [count or UNRELATED for count in shared], capacity)
            cutter = Cutter(lengths[chosen], capacity, bundles=bundles, padded=not self.packs)
            groups += [sorted(chosen[micro_batch].tolist()) for micro_batch in cutter.micro_batches()]
        return groups

    def tokens(self, samples: Sequence[Sample] | PackedBatch) -> int:
        """What a micro-batch from `split` counts against its limit."""
        samples = list(map(whole_sample, _as_samples(samples)))
        if not self.packs:
            return len(samples) * max(map(len, samples), default=0)
        return sum(map(len, samples)) - sum(self._tree(samples)[1])

    def _tree(self, samples: Sequence[Sample]) -> tuple[Integers, list[int]]:
        if len(samples) > 1 and self.shares:
            token_ids = [ids[:-1] for ids in _on_host([sample.token_ids for sample in samples], torch.int32)]
            order, shared = common_prefixes(token_ids, [self._routing(sample) for sample in samples])
            if any(shared):
                return np.array(order), shared
        return np.arange(len(samples)), [0] * len(samples)

    def _packed(self, samples: Sequence[Sample]) -> Tensor:
        order, shared = self._tree(samples)
        ordered = [samples[index] for index in order]
        segments = Segments([len(sample) - 1 for sample in ordered], self._device, shared)
        inputs = torch.cat([sample.token_ids[start:-1] for sample, start in zip(ordered, shared, strict=True)])
        routings = [routing[start:-1] for routing, start in zip(self._routings(ordered), shared, strict=False)]
        with self._replaying(torch.cat(routings) if routings else None):
            hidden = self._hidden_states(inputs, segments)
        if any(shared) and not segments.was_seen:  # since the probe, the model was compiled or given other attention
            self._shares = False
            return self._packed(samples)
        masks = _on_host([sample.loss_mask for sample in samples], torch.bool)
        self.paths = [segments.paths[place] for place in order.argsort()]
        kept = np.concatenate([path[mask[1:]] for path, mask in zip(self.paths, masks, strict=True)])
        return take_rows(hidden, to_device(torch.from_numpy(kept), hidden.device))

    def _packed_in_slices(self, slices: Sequence[SampleSlice], group: dist.ProcessGroup) -> Tensor:
        samples, routings = [own.whole for own in slices], self._routings_of_slices(slices, group)
        # No rank holds two samples' routings whole, to tell how far they agree.
        order, shared = self._tree(samples) if routings is None else (np.arange(len(samples)), [0] * len(samples))
        segments = Segments([len(samples[index]) - 1 for index in order], self._device, shared)
        segments.split = split = Split.balanced(segments.tokens, group, self._device)
        inputs = torch.cat([samples[index].token_ids[start:-1] for index, start in zip(order, shared, strict=True)])
        owners = np.concatenate([own.owners for own in slices]).astype(np.int64)
        if routings is not None:
            tokens = np.delete(np.arange(len(owners)), np.cumsum(list(map(len, samples))) - 1)  # by place
            wanted = [tokens[places[places < segments.tokens]] for places in split.places_of]
            routings = fetch_rows(routings, group, owners, rows_by_owner(owners), wanted)
            routings = pad(routings, (0, 0, 0, 0, 0, len(split.places) - len(routings)), value=-1)
        with self._replaying(routings):
            hidden = self._hidden_states(inputs, segments)
        paths = [segments.paths[place] for place in order.argsort()]
        self.paths = [split.rows[path[split.owners[path] == split.rank]] for path in paths]
        masks = [sample.loss_mask.numpy() for sample in samples]
        kept = np.concatenate([path[mask[1:]] for path, mask in zip(paths, masks, strict=True)])
        return split.fetch(hidden, [kept[own] for own in members(owners[np.concatenate(masks)], split.size)])

    def _routings_of_slices(self, slices: Sequence[SampleSlice], group: dist.ProcessGroup) -> Tensor | None:
        """Of this rank's tokens, slice after slice; or None, if no rank has any."""
        if not self._replays:
            return None
        own = self._routings(slices)
        shapes = gather_integers(torch.tensor(own[0].shape[1:] if own else ()), group, self._device)
        if not (shape := max(shapes, key=len).tolist()):
            return None
        routings = torch.cat(own) if own else torch.full((sum(map(len, slices)), *shape), -1, dtype=torch.int32)
        return to_device(routings, self._device)

    def _hidden_states(self, token_ids: Tensor, segments: Segments) -> Tensor:
        """Of the row's tokens, or of those that this rank has of it."""
        token_ids = to_device(token_ids, self._device).long()
        if segments.split is not None:
            token_ids = segments.split.own(token_ids, token_ids.new_zeros(()))
        return packed_hidden_states(self._model, token_ids, segments)

    def _padded(self, samples: Sequence[Sample]) -> Tensor:
        """Padding on the right needs no mask: no real token can see it."""
        inputs = pad_sequence([sample.token_ids[:-1] for sample in samples], batch_first=True)
        mask = pad_sequence([sample.loss_mask[1:] for sample in samples], batch_first=True).flatten()
        kept, routings = mask.nonzero().squeeze(1), [routing[:-1] for routing in self._routings(samples)]
        with self._replaying(pad_sequence(routings, True, -1).flatten(0, 1) if routings else None):
            hidden = last_hidden_states(self._model, to_device(inputs, self._device).long(), use_cache=False)
        self.paths = [index * inputs.shape[1] + np.arange(len(sample) - 1) for index, sample in enumerate(samples)]
        return hidden.flatten(0, 1).index_select(0, to_device(kept, hidden.device))

    def _check_routings(self, samples: Sequence[Sample]) -> None:
        given = [(sample.id, routing) for sample in samples if (routing := self._routing(sample)) is not None]
        for id, routing in given:
            if routing.ndim != 3 or routing.is_floating_point() or routing.shape[1:] != given[0][1].shape[1:]:
                raise ValueError(
                    f"sample {id!r}: routing must be integers [L, MoE layers, k], alike in all samples; "
                    f"got {routing.dtype} {list(routing.shape)}"
                )

    def _routing(self, sample: Sample) -> Tensor | None:
        return sample.fields.get("routing") if self._replays else None

    def _routings(self, samples: Sequence[Sample]) -> list[Tensor]:
        """One for each sample, in a signed dtype; or none, if no sample has any."""
        routings = [self._routing(sample) for sample in samples]
        if (like := next((routing for routing in routings if routing is not None), None)) is None:
            return []
        free = torch.full((), -1, dtype=torch.int32, device=like.device)
        return [
            free.expand(len(sample), *like.shape[1:]) if routing is None else routing.int()
            for sample, routing in zip(samples, routings, strict=True)
        ]

    def _replaying(self, routing: Tensor | None) -> AbstractContextManager[object]:
        return nullcontext() if routing is None else replay_routing(self._model, routing)


def may_split(model: Any) -> bool:
    """As far as its class and its config tell. `Backbone.split_over` has the last word."""
    is_plain = supports_attention_backend(model) and has_only_variants(model.config.get_text_config())
    return is_plain or is_deepseek_v4(model)


def common_prefixes(token_ids: Sequence[np.ndarray], routings: Sequence[Tensor | None]) -> tuple[list[int], list[int]]:
    """An order, and in that order how many positions each sample takes over from the one before it.

    In sorted order, a sample's longest common prefix with any earlier one is that with its neighbour.
    A routing is [positions, ...], and None is -1 throughout. Positions are shared only as far as routings agree.
    """
    order = sorted(range(len(token_ids)), key=lambda index: token_ids[index].tobytes())
    shared = [0] * min(1, len(order))
    for before, index in pairwise(order):
        count = min(len(token_ids[before]), len(token_ids[index]))
        count = _first(token_ids[before][:count] != token_ids[index][:count])
        given = [own[:count].cpu().numpy() for own in (routings[before], routings[index]) if own is not None]
        if count and given:
            count = _first((given[0] != (given[1] if len(given) > 1 else -1)).reshape(count, -1).any(1))
        shared.append(count if count >= _LEAST_SHARED else 0)
    return order, shared


def _first(differs: np.ndarray) -> int:
    return int(differs.argmax()) if differs.any() else len(differs)


def _is_random(module: nn.Module) -> bool:
    """Whether it draws random numbers in training. Many models keep a rate as a plain number, or in their config."""
    if type(module).__module__ == nn.Dropout.__module__:
        return bool(module.p)
    settings = vars(module) | getattr(getattr(module, "config", None), "__dict__", {})
    return any(isinstance(value, float) and value > 0 and _RANDOM.search(name) for name, value in settings.items())


def _on_host(tensors: list[Tensor], dtype: torch.dtype) -> list[np.ndarray]:
    """With one transfer for all of them."""
    pieces = torch.cat(tensors).to("cpu", dtype).split([len(tensor) for tensor in tensors])
    return [piece.numpy() for piece in pieces]


def _as_samples(samples: Sequence[Sample] | PackedBatch) -> Sequence[Sample]:
    return samples.samples if isinstance(samples, PackedBatch) else samples


def _check_tokens(samples: Sequence[Sample], vocab_size: int) -> None:
    """On CUDA, an id past the embedding would end the process. Good samples are checked all at once."""

    def problem(chosen: Sequence[Sample]) -> str | None:
        token_ids = torch.cat([sample.token_ids for sample in chosen]).long()
        if ((token_ids < 0) | (token_ids >= vocab_size)).any():
            return f"it has a token id outside the model's vocabulary of {vocab_size}"
        if torch.cat([sample.loss_mask[:1] for sample in chosen]).any():
            return "its first token is marked as trained, but nothing comes before it to predict it"
        return None

    if samples and problem(samples):
        bad = next(sample for sample in samples if problem([sample]))
        raise ValueError(f"sample {bad.id!r}: {problem([bad])}")
