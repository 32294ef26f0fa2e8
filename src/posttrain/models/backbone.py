"""Runs samples through a model and keeps the hidden states that predict their trained tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from posttrain.data import PackedBatch, Sample, pack
from posttrain.data.packing import check_count, members
from posttrain.models.head import last_hidden_states
from posttrain.models.packed_forward import packed_hidden_states, probe_packing
from posttrain.prefetch import to_device

# A bucket's padding may reach this share of its tokens, and a few more: a pass costs more than so few tokens do.
_PADDING_SHARE = 0.2
_FREE_PADDING = 64


class Backbone:
    """Making one runs exactly one forward pass, to learn whether samples can share a row (`packs`).

    Where they cannot, each sample has its own row, and samples of about the same length share a forward pass.
    """

    def __init__(self, model: Any, device: torch.device | None = None) -> None:
        self._model, self._device = model, torch.device(device or model.device)
        self._vocab_size = model.get_input_embeddings().weight.shape[0]
        self.packs = probe_packing(model, self._device)
        # LongRoPE changes every position's frequencies once the longest sample of a pass exceeds this length.
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        self._rope_switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0

    def __call__(self, samples: Sequence[Sample] | PackedBatch, passes: int | None = None) -> Tensor:
        """[trained tokens, H], sample after sample.

        It runs `passes` forward passes, by default `self.passes(samples)`. Any beyond those run on one token and give
        gradients of zero, so that ranks which share a sharded model can keep in step.
        """
        samples = _as_samples(samples)
        _check_tokens(samples, self._vocab_size)
        groups = self.split(samples)
        least = max(1, len(groups))
        check_count("passes", passes := least if passes is None else passes, least)
        groups += [[]] * (passes - len(groups))
        outputs = [self._forward([samples[index] for index in group]) for group in groups]
        if len(outputs) == 1:
            return outputs[0]
        pieces: dict[int, Tensor] = {}
        for group, output in zip(groups, outputs, strict=True):
            counts = [samples[index].trained_tokens for index in group]
            pieces |= dict(zip(group, output.split(counts), strict=True))
        idle = [output for group, output in zip(groups, outputs, strict=True) if not group]
        return torch.cat([*(pieces[index] for index in range(len(samples))), *idle])

    def passes(self, samples: Sequence[Sample] | PackedBatch) -> int:
        """How many forward passes a call needs. Even no samples take one."""
        return max(1, len(self.split(samples)))

    def split(self, samples: Sequence[Sample] | PackedBatch, max_tokens: int | None = None) -> list[list[int]]:
        """Groups of ascending indices, each of which takes exactly one forward pass.

        A group has at most `max_tokens` tokens, padding included. A sample longer than that has a group to itself.
        """
        lengths = np.array([len(sample) for sample in _as_samples(samples)], np.int64)
        if max_tokens is None:
            max_tokens = max(1, len(lengths) * int(lengths.max(initial=0)))
        check_count("max_tokens", max_tokens)
        is_long = (lengths - 1 > self._rope_switch) & (self._rope_switch > 0)
        groups = []
        for chosen in members(is_long.astype(np.int64)):
            sizes = lengths[chosen]
            labels = pack(sizes.clip(max=max_tokens), max_tokens) if self.packs else _buckets(sizes, max_tokens)
            groups += [chosen[group].tolist() for group in members(labels)]
        return groups

    def _forward(self, samples: Sequence[Sample]) -> Tensor:
        # A sample's last token predicts nothing, so it is left out.
        token_ids = [sample.token_ids[:-1] for sample in samples if len(sample) > 1]
        scored = [sample.loss_mask[1:] for sample in samples if len(sample) > 1]
        if not token_ids:
            token_ids, scored = [torch.zeros(1, dtype=torch.long)], [torch.zeros(1, dtype=torch.bool)]
        if self.packs:
            inputs, mask = torch.cat(token_ids), torch.cat(scored)
        else:  # padding on the right needs no mask: no real token can see it
            inputs, mask = pad_sequence(token_ids, batch_first=True), pad_sequence(scored, batch_first=True).flatten()
        inputs, kept = to_device(inputs, self._device).long(), to_device(mask.nonzero().squeeze(1), self._device)
        if self.packs:
            hidden = packed_hidden_states(self._model, inputs, [len(each) for each in token_ids])
        else:
            hidden = last_hidden_states(self._model, inputs, use_cache=False).flatten(0, 1)
        return hidden.index_select(0, kept)


def _as_samples(samples: Sequence[Sample] | PackedBatch) -> Sequence[Sample]:
    return samples.samples if isinstance(samples, PackedBatch) else samples


def _check_tokens(samples: Sequence[Sample], vocab_size: int) -> None:
    """On CUDA, an id past the embedding would end the process. Good samples are checked all at once."""

    def problem(chosen: Sequence[Sample]) -> str | None:
        token_ids = torch.cat([each.token_ids for each in chosen]).long()
        if ((token_ids < 0) | (token_ids >= vocab_size)).any():
            return f"it has a token id outside the model's vocabulary of {vocab_size}"
        if torch.cat([each.loss_mask[:1] for each in chosen]).any():
            return "its first token is marked as trained, but nothing comes before it to predict it"
        return None

    if samples and problem(samples):
        bad = next(each for each in samples if problem([each]))
        raise ValueError(f"sample {bad.id!r}: {problem([bad])}")


def _buckets(lengths: np.ndarray, max_tokens: int) -> np.ndarray:
    """Longest first, each bucket as large as its padding allows. A bucket, taken alone, stays one bucket."""
    labels, order = np.zeros(len(lengths), np.int64), np.argsort(-lengths, kind="stable")
    bucket, width, padded, real = -1, 0, 0, 0
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        padded, real = padded + width, real + length
        if bucket < 0 or padded > min(max_tokens, real * (1 + _PADDING_SHARE) + _FREE_PADDING):
            bucket, width, padded, real = bucket + 1, length, length, length
        labels[index] = bucket
    return labels
