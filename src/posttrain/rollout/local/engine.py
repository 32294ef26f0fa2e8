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

from posttrain.addresses import Arena
from posttrain.memory import GIB, free_bytes
from posttrain.models.architecture import context_length
from posttrain.models.decoding.decoder import Decoder, SamplingPatch, Span
from posttrain.models.decoding.fp8 import fp8_forwards, roundable_linears
from posttrain.models.decoding.graphs import Graphs
from posttrain.models.decoding.paged import PagedDecoder
from posttrain.models.decoding.probe import choose_decoder
from posttrain.models.routing import Recorder
from posttrain.rollout.engine import Tokens
from posttrain.rollout.identity import ModelIdentity
from posttrain.rollout.local import snapshots
from posttrain.rollout.local.device_loop import DeviceLoop, PassCounts, Sampled, WeightsChanged
from posttrain.rollout.local.sampler import Drawn, Sampler, support_bound
from posttrain.rollout.local.scheduler import Limits, Row, Scheduler
from posttrain.rollout.local.weights import WeightChangeCheck, fingerprint
from posttrain.rollout.request import Request

# Rows in a pass, and prompt tokens in a pass.
CPU_DEFAULTS = 64, 512
GPU_DEFAULTS = 256, 4096

# An engine that has lost its caches this often since its last token will never finish a prefill.
_MOST_RESTARTS = 32

# A row's last token and three drafts, times four query heads for each key head, fill the attention kernel's least tile.
DRAFT_TOKENS = 3

_NOTHING = Sampled([], Drawn([], [], None))


@dataclass
class Statistics(PassCounts):
    """Totals since the engine was made."""

    sampled_tokens: int = 0
    shared_tokens: int = 0  # taken from another row's cache
    restored_tokens: int = 0  # read from a suspended cache
    evictions: int = 0


class _Shift:
    """All that is derived from the weights or holds memory. It ends when the engine is idle or the weights change."""

    def __init__(
        self,
        model: Any,
        patch: SamplingPatch,
        sampler: Sampler,
        loop: DeviceLoop | None,
        limits: Limits,
        setting: Hashable,
    ) -> None:
        self.patch, self.sampler, self.loop, self.limits = patch, sampler, loop, limits
        self.identity = cache(lambda: f"{fingerprint(model)} {setting}")
        self.weight_check = WeightChangeCheck(model)
        self._model, self._is_first_pass, self._writes_own_weights = model, True, False

    def weights_changed(self) -> bool:
        """Before a pass. The values are left to a loop that reads them with its results, which spares a wait."""
        if self.loop and self.loop.weight_check:
            return self.weight_check.marks_changed()
        return self.weight_check.changed()

    def accept_own_writes(self) -> None:
        """After a pass. What a model does to its weights as it runs, as peft does to adapted experts, is no update.

        A model that left them alone in its first pass is not asked again.
        """
        if (self._is_first_pass or self._writes_own_weights) and self.weight_check.changed():
            self.weight_check, self._writes_own_weights = WeightChangeCheck(self._model), True
        elif self._is_first_pass and self.loop:
            self.loop.weight_check = self.weight_check
        self._is_first_pass = False


class LocalEngine:
    """Continuous batching for a transformers causal model, which is left as it was between steps.

    Ids from `vocab_size` up are never sampled. `memory_gb` bounds the caches (default: half of what is free when work
    begins), `max_batch_size` the rows in a pass and `prefill_tokens` the prompt tokens in a pass. `max_context`
    replaces the config's limit on a prompt and its completion. Nothing is read from the generation config.

    `keep_support=K` adds the field "support", the up to K ids that each token was drawn from. `keep_routing` adds
    "routing", the experts of a MoE model at the position before each token, the prompt's tokens included.

    `fp8_kv_cache` keeps keys and values in FP8, and `fp8_weights` multiplies by FP8 copies of the linear layers. Both
    change the distribution a little. On a GPU a pass verifies up to `draft_tokens` guesses a row, which does not.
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
        fp8_kv_cache: bool = False,
        fp8_weights: bool = False,
        draft_tokens: int = DRAFT_TOKENS,
    ) -> None:
        counts = {"vocab_size": vocab_size, "max_batch_size": max_batch_size, "prefill_tokens": prefill_tokens}
        for name, value in (counts | {"max_context": max_context, "keep_support": keep_support}).items():
            if value is not None and not (type(value) is int and value > 0):
                raise ValueError(f"{name} must be a positive integer, got {value!r}")
        if type(draft_tokens) is not int or not 0 <= draft_tokens <= 15:
            raise ValueError(f"draft_tokens must be an integer from 0 to 15, got {draft_tokens!r}")
        if memory_gb is not None and not 0 < memory_gb < math.inf:
            raise ValueError(f"memory_gb must be positive and finite, got {memory_gb!r}")
        if not hasattr(model, "get_input_embeddings") or model.config.is_encoder_decoder:
            raise ValueError(f"expected a transformers causal language model, got {type(model).__name__}")
        self.model, self.policy_version, self.statistics = model, policy_version, Statistics()
        self.max_context = max_context or context_length(model.config)
        self._vocab_size, self._memory_gb, self._cuda_graphs = vocab_size, memory_gb, cuda_graphs
        self._max_batch_size, self._prefill_tokens = max_batch_size, prefill_tokens
        self._keep_support, self._keep_routing = keep_support, keep_routing
        self._fp8_kv_cache, self._fp8_weights, self._draft_tokens = fp8_kv_cache, fp8_weights, draft_tokens
        self._scheduler = Scheduler()
        self._rows_changed = False  # since the batch was made
        self._shift: _Shift | None = None
        self._saved: Path | None = None
        self._restarts = 0  # since the last token
        self._budget = 0
        self._probe()
        self._measure_budget()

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
            self._rows_changed = True

    def step(self) -> Tokens:
        if self._shift and self._shift.weights_changed():
            self._end_shift()
        try:
            sampled = self._advance(self._shift or self._begin_shift()) if self._scheduler else _NOTHING
        except WeightsChanged:
            self._end_shift()
            sampled = _NOTHING
        except BaseException:
            # A pass that broke off leaves caches half written. The tokens are all that is needed to resume.
            self._end_shift()
            raise
        return self._take(sampled)

    def cancel(self, request_id: str) -> None:
        if row := self._scheduler.remove(request_id):
            row.is_removed = self._rows_changed = True
            self._decoder.drop(row)
            if not self._scheduler:
                self._end_shift()

    def weights_changed(self, version: int) -> None:
        """Label later tokens with `version`. Requests under way resume from caches recomputed with the new weights."""
        self.policy_version = version
        self._end_shift()

    def suspend(self, folder: Path) -> None:
        try:
            if (shift := self._shift) and not shift.weight_check.changed():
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
        device = self.model.device
        if self._fp8_weights:
            roundable_linears(self.model)
        with SamplingPatch(self.model).applied():
            decoder, logits = choose_decoder(self.model, self._keep_routing)
        if self._fp8_kv_cache:
            if not isinstance(decoder, PagedDecoder):
                raise ValueError(f"fp8_kv_cache needs the paged decoder, and this model takes the {decoder.name} one")
            decoder.use_fp8_cache()
        if (self._vocab_size or 0) > logits:
            raise ValueError(f"vocab_size is {self._vocab_size}, but the model gives {logits} logits")
        self._decoder: Decoder = decoder
        self._graphs = Graphs(device, self._cuda_graphs and device.type == "cuda", self.statistics)
        self._fp8_arena = Arena(device)
        self._probed, self._output_size = self._setting(), self._vocab_size or logits
        self._input_size = self._probed[-1]

    def _measure_budget(self) -> None:
        """A small change is ignored, since a cache of another size needs other graphs."""
        budget = int(self._memory_gb * GIB) if self._memory_gb else free_bytes(self.model.device) // 2
        if not math.isclose(budget, self._budget, rel_tol=0.1):
            self._budget = budget

    def _begin_shift(self) -> _Shift:
        if self._restarts >= _MOST_RESTARTS:
            self._restarts = 0
            raise RuntimeError(
                f"the engine has stopped advancing: it lost its caches {_MOST_RESTARTS} times without sampling a "
                "token, because the model's weights change before a prompt is prefilled"
            )
        if self._setting() != self._probed:
            self._probe()
        decoder = self._decoder
        patch = SamplingPatch(self.model, fp8_forwards(self.model, self._fp8_arena) if self._fp8_weights else ())
        self._measure_budget()
        rows, tokens = CPU_DEFAULTS if self.model.device.type == "cpu" else GPU_DEFAULTS
        rows, tokens = self._max_batch_size or rows, self._prefill_tokens or tokens
        limits = Limits(rows, tokens, self._budget, decoder.bytes_for, decoder.crops, decoder.chunks)
        options = {"routing": self._keep_routing, "fp8 cache": self._fp8_kv_cache, "fp8 weights": self._fp8_weights}
        setting = decoder.name, *self._probed[1:], *(name for name, is_on in options.items() if is_on)
        sampler = Sampler(self._output_size, self.model.device, self._keep_support)
        decoder.call.recorder = Recorder(self.model) if self._keep_routing else None
        loop = None
        if isinstance(decoder, PagedDecoder) and decoder.pool.uses_kernels:
            loop = DeviceLoop(decoder, self._graphs, patch, sampler, self._draft_tokens, self.statistics)
        self._shift = _Shift(self.model, patch, sampler, loop, limits, setting)
        return self._shift

    def _end_shift(self) -> None:
        was_working = self._shift is not None
        self._restarts = self._restarts + was_working if self._scheduler else 0
        for row in reversed(list(self._scheduler.running.values())):
            self._scheduler.requeue(row)
        self._decoder.release()
        self._shift = self._decoder.call.recorder = None
        if was_working and self._decoder.call.device.type == "cuda":
            # Or torch would cut other tensors from the large blocks, and one that lasts would pin a whole one.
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

    def _fork(self) -> None:
        for source, row in self._scheduler.take_forks():
            self._decoder.fork(source, row, row.cached)
            if source.routing is not None:
                row.keep_routing(0, source.routing[: row.cached])
            self.statistics.shared_tokens += row.cached

    def _advance(self, shift: _Shift) -> Sampled:
        loop, sampled = shift.loop, _NOTHING
        if loop and loop.is_decoding:
            sampled = loop.collect(may_go_on=not self._rows_changed)
        else:
            self._make_batch(shift)
            rows, self._rows_changed = list(self._scheduler.running.values()), False
            if loop and all(row.cached == len(row.tokens) - 1 and not row.source for row in rows):
                loop.start_decoding(rows)
            else:
                sampled = self._run_pass(shift)
        shift.accept_own_writes()
        return sampled

    def _run_pass(self, shift: _Shift) -> Sampled:
        """Gives the next token of each row that reaches its last, and of that row's twins."""
        work = self._scheduler.plan(shift.limits)
        spans = [Span(row, row.tokens, row.cached, stop) for row, stop in work]
        places = {row: place for place, (row, stop) in enumerate(work) if stop == len(row.tokens)}
        twins = (row for row in self._scheduler.running.values() if row.shared == len(row.tokens))
        places |= {row: places[row.source] for row in twins if row.source in places}
        rows, chosen = list(places), list(places.values())
        if shift.loop:
            drawn, routing = shift.loop.run(spans, rows, chosen)
        else:
            with shift.patch.applied():
                logits, routing, drawn = self._decoder.forward(spans), self._decoder.routing, _NOTHING.drawn
            if rows:
                logits = logits if chosen == list(range(len(work))) else logits[chosen]
                requests, seeds = [row.request for row in rows], [row.seed for row in rows]
                drawn = shift.sampler(logits, requests, seeds, [len(row.tokens) for row in rows])
        self.statistics.passes += 1
        for place, (row, stop) in enumerate(work):
            self.statistics.computed_tokens += stop - row.cached
            if self._keep_routing:
                row.keep_routing(row.cached, routing[place])
            row.cached = stop
        self._fork()
        return Sampled(rows, drawn)

    def _take(self, sampled: Sampled) -> Tokens:
        """Give the rows their tokens, up to the one that ends each."""
        rows, (token_ids, logprobs, support), routing = sampled
        taken, routes, prompt_fields = [], [], {}
        for place, (row, token) in enumerate(zip(rows, token_ids, strict=True)):
            if row.is_removed:
                continue
            taken.append(place)
            row.cached = length = len(row.tokens)
            if routing is not None:
                row.keep_routing(length - 1, routing[place, None])
            if row.routing is not None:
                routes.append(row.routing[length - 1])
                if length == len(row.request.prompt_ids):
                    prompt_fields[row.request.id] = {"routing": row.routing[: length - 1].copy()}
            row.tokens.append(token)
            if token in row.stop_ids or length + 1 == row.final_length:
                self.cancel(row.request.id)
        if len(taken) < len(rows):
            token_ids, logprobs = [token_ids[place] for place in taken], [logprobs[place] for place in taken]
        fields = {} if support is None or not taken else {"support": support[taken]}
        if routes:
            fields["routing"] = np.stack(routes)
        if taken:
            self._restarts = 0
        self.statistics.sampled_tokens += len(taken)
        request_ids = [rows[place].request.id for place in taken]
        return Tokens(request_ids, token_ids, logprobs, self.policy_version, fields, prompt_fields)
