"""Picks the fastest decoder that gives a model's own logits."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from posttrain.models.decoding.decoder import Caller, Decoder, Span
from posttrain.models.decoding.deepseek_v4 import CompressedDecoder
from posttrain.models.decoding.fast_modules import has_fast_modules
from posttrain.models.decoding.general import CachedDecoder, UncachedDecoder
from posttrain.models.decoding.paged import PagedDecoder
from posttrain.models.deepseek_v4 import is_deepseek_v4
from posttrain.models.routing import probe_routing

_log = logging.getLogger(__name__)

# Where two rows stop in each pass: unequal lengths, with a chunk beside a single token and then single tokens.
_CHUNKED_STOPS = [(6, 3), (11, 4), (12, 5)]
_SINGLE_STOPS = [(10, 3), (11, 4), (12, 5)]
_TOKENS = 12


class _MisleadingCache(DynamicCache):
    """Keeps nothing and claims a long past. It changes the logits of a model that takes positions from its cache."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return 100_000

    get_query_offset = get_seq_length


def choose_decoder(model: Any, keep_routing: bool = False) -> tuple[Decoder, int]:
    """The decoder, and the number of logits. Takes five or six short forward passes for most models."""
    vocab_size = model.get_input_embeddings().weight.shape[0]
    token_ids = (torch.arange(2 * _TOKENS).view(2, _TOKENS) * 37 + 11) % min(vocab_size, 1000)
    plain = partial(Caller(model).logits, token_ids.to(model.device), torch.arange(_TOKENS, device=model.device))
    expected = plain()
    if expected.isnan().any():
        raise ValueError(f"{type(model).__name__} gives logits that are not numbers")
    if keep_routing:
        probe_routing(model, plain)
    kind = model.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else model.dtype
    if coarse := dtype.itemsize < 4:
        tolerance = max(3 * _rounding_noise(model, plain, expected, torch.finfo(dtype).eps), 2e-2)
    else:
        tolerance = 5e-4 if expected.is_cpu else 1e-2  # a GPU may use TF32

    def verified(decoder: Decoder) -> Decoder:
        errors = []
        for step, stops in enumerate(schedule := _CHUNKED_STOPS if decoder.chunks else _SINGLE_STOPS):
            starts = schedule[step - 1] if step else (0, 0)
            logits = decoder.forward([Span(row, token_ids[row].tolist(), starts[row], stops[row]) for row in (0, 1)])
            errors.append(_distance(logits, expected[[0, 1], [stop - 1 for stop in stops]]))
        if isinstance(decoder, CachedDecoder):  # a row that leaves its batch takes another way through the model
            logits = decoder.forward([Span(1, token_ids[1].tolist(), stops[1], stops[1] + 1)])
            errors.append(_distance(logits, expected[1:, stops[1]]).expand(2))
        decoder.release()
        # In 16 bits, rounding alone can send a token to another expert, so one bad step proves nothing.
        error = float(torch.stack(errors).quantile(0.5 if coarse else 1.0, 0, interpolation="higher").max())
        if not error <= tolerance:
            raise NotImplementedError(f"the logits differ by {error:.2%}")
        return decoder

    def paged(fast: bool) -> Decoder:
        decoder = PagedDecoder(model, fast=fast)
        decoder.probe_cache = _MisleadingCache(config=model.config)
        verified(decoder)
        decoder.probe_cache = None
        return decoder

    def cached(pads: bool, chunks: bool) -> Callable[[], Decoder]:
        return lambda: verified(CachedDecoder(model, pads=pads, chunks=chunks))

    makers: list[Callable[[], Decoder]] = [partial(paged, True)] if has_fast_modules(model) else []
    makers += [partial(paged, False), *(cached(pads, chunks) for pads in (True, False) for chunks in (True, False))]
    if is_deepseek_v4(model):
        makers.insert(0, lambda: verified(CompressedDecoder(model)))
    for make in makers:
        try:
            return make(), expected.shape[-1]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model can object to a call that it was not written for in any way
            level = logging.INFO if isinstance(error, NotImplementedError) else logging.WARNING
            _log.log(level, "%s needs a more general decoder: %r", type(model).__name__, error)
    _log.warning("%s has no cache that can be used, so each token takes a whole forward pass", type(model).__name__)
    return UncachedDecoder(model), expected.shape[-1]


def _rounding_noise(model: Any, plain: Callable[[], Tensor], expected: Tensor, step: float) -> float:
    """How far the logits move when the embeddings move in their last bit. It differs widely between models."""

    def nudge(_: Any, __: Any, output: Tensor) -> Tensor:
        signs = torch.arange(output.shape[-1], device=output.device) % 3 - 1
        return (output * (1 + step * signs)).to(output.dtype)

    with model.get_input_embeddings().register_forward_hook(nudge):
        return float(_distance(plain().flatten(0, 1), expected.flatten(0, 1)).median())


def _distance(logits: Tensor, expected: Tensor) -> Tensor:
    """For each row, relative to the spread of its logits. Tokens that both ban do not count."""
    usable = (expected > torch.finfo(expected.dtype).min).float()
    logits, expected = (side.float().where(usable > 0, 0) for side in (logits, expected))

    def spread(values: Tensor) -> Tensor:
        return ((values - values.sum(1, keepdim=True) / usable.sum(1, keepdim=True)) * usable).norm(dim=1)

    return spread(logits - expected) / spread(expected).clamp(min=1e-20)
