"""The engine: each step is one forward pass over whatever the scheduler picks."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from posttrain.memory import GIB, free_bytes
from posttrain.models.architecture import context_length
from posttrain.models.decoding.decoder import Decoder, SamplingPatch, Span
from posttrain.models.decoding.graphs import GraphCounts
from posttrain.models.decoding.probe import choose_decoder
from posttrain.models.routing import Recorder
from posttrain.rollout.engine import Tokens
from posttrain.rollout.identity import ModelIdentity
from posttrain.rollout.local import snapshots
from posttrain.rollout.local.sampler import Drawn, Sampler, support_bound
from posttrain.rollout.local.scheduler import Limits, Row, Scheduler
from posttrain.rollout.local.weights import WeightChangeCheck, fingerprint
from posttrain.rollout.request import Request

# Rows in a pass, and prompt tokens in a pass.
CPU_DEFAULTS = 64, 512
GPU_DEFAULTS = 256, 4096

# An engine that has lost its caches this often since its last token will never finish a prefill.
_MOST_RESTARTS = 32


@dataclass
class Statistics(GraphCounts):
    """Totals since the engine was made."""

    passes: int = 0
    computed_tokens: int = 0  # run through the model, in prefill or in decoding
    sampled_tokens: int = 0
    shared_tokens: int = 0  # taken from another row's cache
    restored_tokens: int = 0  # read from a suspended cache
    evictions: int = 0


class _Shift:
    """All that is derived from the weights or holds memory. It ends when the engine is idle or the weights change."""

    def __init__(self, model: Any, sampler: Sampler, limits: Limits, setting: Hashable) -> None:
        self.limits, self.sampler = limits, sampler
        self.patch, self.weight_check = SamplingPatch(model), WeightChangeCheck(model)
        self.identity = cache(lambda: f"{fingerprint(model)} {setting}")
        self._model, self._is_first_pass, self._writes_own_weights = model, True, False

    def accept_own_writes(self) -> None:
        """After a pass. What a model does to its weights as it runs, as peft does to adapted experts, is no update.

        A model that left them alone in its first pass is not asked again.
        """
        if (self._is_first_pass or self._writes_own_weights) and self.weight_check.changed():
            self.weight_check, self._writes_own_weights = WeightChangeCheck(self._model), True
        self._is_first_pass = False


class LocalEngine:
    """Continuous batching for a transformers causal model, which is left as it was between steps.

    Ids from `vocab_size` up are never sampled. `memory_gb` bounds the caches (default: half of what is free when work
    begins), `max_batch_size` the rows in a pass and `prefill_tokens` the prompt tokens in a pass. `max_context`
    replaces the config's limit on a prompt and its completion. Nothing is read from the generation config.

    `keep_support=K` adds the field "support", the up to K ids that each token was drawn from. `keep_routing` adds
    "routing", the experts of a MoE model at the position before each token, the prompt's tokens included.
    """

    def __init__(
        self,
        model: Any,
        vocab_size: int | None = None,
        *,
        memory_gb: float | None = None,
        max_batch_size: int | None = None,
        prefill_tokens: int | None = None,
        max_context: int | None = None,
        cuda_graphs: bool = True,
        policy_version: int = 0,
        keep_support: int | None = None,
        keep_routing: bool = False,
    ) -> None:
        counts = {"vocab_size": vocab_size, "max_batch_size": max_batch_size, "prefill_tokens": prefill_tokens}
        for name, value in (counts | {"max_context": max_context, "keep_support": keep_support}).items():
            if value is not None and not (type(value) is int and value > 0):
                raise ValueError(f"{name} must be a positive integer, got {value!r}")
        if memory_gb is not None and not 0 < memory_gb < math.inf:
            raise ValueError(f"memory_gb must be positive and finite, got {memory_gb!r}")
        if not hasattr(model, "get_input_embeddings") or model.config.is_encoder_decoder:
            raise ValueError(f"expected a transformers causal language model, got {type(model).__name__}")
        self.model, self.policy_version, self.statistics = model, policy_version, Statistics()
        self.max_context = max_context or context_length(model.config)
        self._vocab_size, self._memory_gb, self._cuda_graphs = vocab_size, memory_gb, cuda_graphs
        self._max_batch_size, self._prefill_tokens = max_batch_size, prefill_tokens
        self._keep_support, self._keep_routing = keep_support, keep_routing
        self._scheduler = Scheduler()
        self._shift: _Shift | None = None
        self._saved: Path | None = None
        self._restarts = 0  # since the last token
        self._probe()
        self._budget = self._measure_budget()

    @property
    def decoder(self) -> str:
        """How this model is run: "paged", "cached" or "uncached", from fastest to slowest."""
        return self._decoder.name

    @property
    def pending(self) -> int:
        """The number of requests that are queued or running."""
        return len(self._scheduler)

    def identity(self) -> ModelIdentity:
        return ModelIdentity.of(self.model, self.policy_version)

    def check(self, request: Request) -> None:
        name, prompt = f"request {request.id!r}", request.prompt_ids
        self._check_ids(name, prompt)
        self._check_support(request)
        length = len(prompt) + request.max_new_tokens
        sizes = f"{len(prompt)} prompt tokens and up to {request.max_new_tokens} new ones"
        if self.max_context and length > self.max_context:
            raise ValueError(f"{name} does not fit the model's context of {self.max_context} tokens: it has {sizes}")
        if (needed := self._decoder.bytes_for([length])) > self._budget:
            raise ValueError(
                f"{name} needs {needed / GIB:.3g} GB of cache for {sizes}, but memory_gb is {self._budget / GIB:.3g}"
            )

    def submit(self, request: Request, generated: Sequence[int] = ()) -> None:
        self.check(request)
        if request.id in self._scheduler:
            raise ValueError(f"request {request.id!r} is already under way")
        self._check_ids(f"request {request.id!r}", generated)
        if not (row := Row.start(request, generated)).finished:
            self._scheduler.add(row)

    def step(self) -> Tokens:
        if not self._scheduler:
            return Tokens([], [], [], self.policy_version)
        try:
            shift = self._current_shift() or self._begin_shift()
            with shift.patch.applied():
                self._make_batch(shift)
                rows, drawn = self._advance(shift)
            shift.accept_own_writes()
        except BaseException:
            # A pass that broke off leaves caches half written. The tokens are all that is needed to resume.
            self._end_shift()
            raise
        if rows:
            self._restarts = 0
        tokens = self._report(rows, drawn)
        del shift  # so that its buffers are free by the time the last request ends
        for row, token in zip(rows, drawn.token_ids, strict=True):
            row.tokens.append(token)
            if row.finished:
                self.cancel(row.request.id)
        self.statistics.sampled_tokens += len(rows)
        return tokens

    def cancel(self, request_id: str) -> None:
        if row := self._scheduler.remove(request_id):
            self._decoder.drop(row)
            if not self._scheduler:
                self._end_shift()

    def weights_changed(self, version: int) -> None:
        """Label later tokens with `version`. Requests under way resume from caches recomputed with the new weights."""
        self.policy_version = version
        self._end_shift()

    def suspend(self, folder: Path) -> None:
        try:
            if shift := self._current_shift():
                rows = [row for row in self._scheduler.running.values() if row.cached]
                snapshots.save(Path(folder), rows, self._decoder, shift.identity)
        finally:
            self.close()

    def restore(self, folder: Path) -> None:
        """Files are read when their requests start to run, so they must stay until then."""
        self._saved = Path(folder)

    def close(self) -> None:
        self._scheduler = Scheduler()
        self._end_shift()

    def _check_ids(self, name: str, token_ids: Sequence[int]) -> None:
        if len(token_ids) and not 0 <= min(token_ids) <= max(token_ids) < self._input_size:
            raise ValueError(f"{name} has a token id outside the model's range of 0 to {self._input_size - 1}")

    def _check_support(self, request: Request) -> None:
        bound, cuts_nothing = support_bound(request, self._output_size), request.top_p == 1
        if self._keep_support and bound > self._keep_support and not (cuts_nothing and bound == self._output_size):
            raise ValueError(
                f"request {request.id!r} may be drawn from up to {bound} tokens (top_k={request.top_k}, "
                f"top_p={request.top_p}), but keep_support is {self._keep_support}; give it a top_k within that"
            )

    def _setting(self) -> tuple[Any, ...]:
        """What a decoder is made for: the device, the dtypes and the size of the vocabulary."""
        device = self.model.device
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        return device, self.model.dtype, autocast, self.model.get_input_embeddings().weight.shape[0]

    def _probe(self) -> None:
        with SamplingPatch(self.model).applied():
            decoder, logits = choose_decoder(self.model, self._cuda_graphs, self._keep_routing, self.statistics)
        if (self._vocab_size or 0) > logits:
            raise ValueError(f"vocab_size is {self._vocab_size}, but the model gives {logits} logits")
        self._decoder: Decoder = decoder
        self._probed, self._output_size = self._setting(), self._vocab_size or logits
        self._input_size = self._probed[-1]

    def _measure_budget(self) -> int:
        return int(self._memory_gb * GIB) if self._memory_gb else free_bytes(self.model.device) // 2

    def _current_shift(self) -> _Shift | None:
        if self._shift and self._shift.weight_check.changed():
            self._end_shift()
        return self._shift

    def _begin_shift(self) -> _Shift:
        if self._restarts >= _MOST_RESTARTS:
            self._restarts = 0
            raise RuntimeError(
                f"the engine has stopped advancing: it lost its caches {_MOST_RESTARTS} times without sampling a "
                "token, because the model's weights change before a prompt is prefilled"
            )
        if self._setting() != self._probed:
            self._probe()
        decoder, self._budget = self._decoder, self._measure_budget()
        rows, tokens = CPU_DEFAULTS if self.model.device.type == "cpu" else GPU_DEFAULTS
        rows, tokens = self._max_batch_size or rows, self._prefill_tokens or tokens
        limits = Limits(rows, tokens, self._budget, decoder.bytes_for, decoder.crops, decoder.chunks)
        setting = decoder.name, *self._probed[1:], *["routing"] * self._keep_routing
        sampler = Sampler(self._output_size, self.model.device, self._keep_support)
        decoder.call.recorder = Recorder(self.model) if self._keep_routing else None
        self._shift = _Shift(self.model, sampler, limits, setting)
        return self._shift

    def _end_shift(self) -> None:
        was_working = self._shift is not None
        self._restarts = self._restarts + was_working if self._scheduler else 0
        for row in reversed(list(self._scheduler.running.values())):
            self._scheduler.requeue(row)
        self._decoder.release()
        self._shift = self._decoder.call.recorder = None
        if was_working and self._decoder.call.device.type == "cuda":
            # Or torch would cut other tensors from the pool's block, and one that lasts would pin all of it.
            torch.cuda.empty_cache()

    def _make_batch(self, shift: _Shift) -> None:
        scheduler, decoder, limits = self._scheduler, self._decoder, shift.limits
        for row in scheduler.evict(limits):
            decoder.drop(row)
            self.statistics.evictions += 1
        if not (admitted := scheduler.admit(limits)):
            return
        upcoming = itertools.islice(
            itertools.chain(scheduler.running.values(), scheduler.waiting.values()), limits.rows
        )
        if decoder.reserve([row.final_length for row in upcoming], limits.budget):
            admitted = list(scheduler.running.values())
            for row in admitted:
                self.statistics.evictions += bool(row.cached)
                row.forget_cache()
        if self._saved:
            for row in admitted:
                row.cached = snapshots.load(self._saved, row, decoder, shift.identity)
                self.statistics.restored_tokens += row.cached
        scheduler.find_sources(admitted, limits)
        self._fork()

    def _fork(self) -> list[tuple[Row, Row]]:
        forks = self._scheduler.take_forks()
        for source, row in forks:
            self._decoder.fork(source, row, row.cached)
            if source.routing is not None:
                row.keep_routing(0, source.routing[: row.cached])
            self.statistics.shared_tokens += row.cached
        return forks

    def _advance(self, shift: _Shift) -> tuple[list[Row], Drawn]:
        """One pass. Returns the rows that reached their last token, and the next of each."""
        work = self._scheduler.plan(shift.limits)
        logits = self._decoder.forward([Span(row, row.tokens, row.cached, stop) for row, stop in work])
        self.statistics.passes += 1
        places = {}
        for place, (row, stop) in enumerate(work):
            self.statistics.computed_tokens += stop - row.cached
            if self._keep_routing:
                row.keep_routing(row.cached, self._decoder.routing[place])
            row.cached = stop
            if stop == len(row.tokens):
                places[row] = place
        places |= {row: places[source] for source, row in self._fork() if row.cached == len(row.tokens)}
        if not (rows := list(places)):
            return [], Drawn([], [], None)
        if (chosen := list(places.values())) != list(range(len(work))):
            logits = logits[chosen]
        requests, seeds = [row.request for row in rows], [row.seed for row in rows]
        return rows, shift.sampler(logits, requests, seeds, [len(row.tokens) for row in rows])

    def _report(self, rows: Sequence[Row], drawn: Drawn) -> Tokens:
        fields = {} if drawn.support is None else {"support": drawn.support}
        routed = [(row.request, row.routing[: row.cached]) for row in rows if row.routing is not None]
        if routed:
            fields["routing"] = np.stack([routing[-1] for _, routing in routed])
        prompts = {
            request.id: {"routing": routing[:-1].copy()}
            for request, routing in routed
            if len(routing) == len(request.prompt_ids)
        }
        request_ids = [row.request.id for row in rows]
        return Tokens(request_ids, drawn.token_ids, drawn.logprobs, self.policy_version, fields, prompts)
