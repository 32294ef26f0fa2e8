"""llama.cpp's /completion route.

Its streams leave out every token that ends inside a UTF-8 character, and sampling those again would make them rarer.
A whole answer does list every id, so a request runs as a chain of short answers over the server's prompt cache. Each
has a seed of its own, so an interrupted request draws the same noise as an unbroken one.
"""

import json
import math
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Any

import numpy as np

from posttrain.rollout.request import Request
from posttrain.rollout.servers.engine import Burst, ServerEngine, derived_seed
from posttrain.rollout.servers.http import Connection, ServerError
from posttrain.rollout.servers.replicas import Abilities

_FEW_CANDIDATES = 64
_WHOLE_VOCABULARY = 1 << 24
_NEUTRAL: dict[str, Any] = {  # what is left unset comes from the server's command line or the model file
    "samplers": ["temperature", "top_k", "top_p"],
    "top_k": 0,
    "top_p": 1.0,
    "min_keep": 0,
    "dynatemp_range": 0.0,
    "mirostat": 0,
    "ignore_eos": False,  # true would ban the end token instead of sampling past it
    "logit_bias": [],
    "stop": [],
    "backend_sampling": False,
    "cache_prompt": True,
    # The default parser fails the whole answer if its text starts or ends inside a character. This one reads nothing.
    "chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}),
    "return_tokens": True,
    "response_fields": ["tokens", "tokens_predicted", "completion_probabilities"],
}


class LlamaCppEngine(ServerEngine):
    """Samples on `llama-server`, `segment_tokens` at a time. Set `max_in_flight` to the server's number of slots."""

    _default_in_flight = 4

    def __init__(self, urls: str | Sequence[str], *, segment_tokens: int = 16, **options: Any) -> None:
        if options.get("keep_support") or options.get("keep_routing"):
            raise ValueError("keep_support and keep_routing need LocalEngine, vLLM or SGLang; not llama.cpp")
        super().__init__(urls, **options)
        if segment_tokens < 1:
            raise ValueError(f"segment_tokens must be at least 1, got {segment_tokens}")
        self._segment_tokens = segment_tokens

    async def _inspect(self, connection: Connection) -> Abilities:
        properties = await connection.json("/props")
        return Abilities(properties["default_generation_settings"]["n_ctx"], model=properties.get("model_path"))

    async def _sample(
        self, connection: Connection, request: Request, generated: list[int]
    ) -> AsyncGenerator[Burst, None]:
        while (left := request.max_new_tokens - len(generated)) > 0:
            context = [*request.prompt_ids, *generated]
            body = _NEUTRAL | {
                "prompt": context,
                "n_predict": min(left, self._segment_tokens),
                "seed": derived_seed(request, len(generated)),
                "temperature": request.temperature,
                "top_k": request.top_k or 0,
                "top_p": request.top_p,
                "n_probs": 1,
                "post_sampling_probs": request.temperature > 0,
            }
            answer = await connection.json("/completion", body)
            token_ids = answer["tokens"]
            if not token_ids or len(token_ids) != answer["tokens_predicted"]:
                raise ServerError(f"{connection.url} sent other tokens than it counted")
            sampled = []
            for place, logprob in enumerate(_reported(token_ids, answer.get("completion_probabilities", []))):
                if logprob is None:
                    logprob = await _score(connection, request, context + token_ids[:place], token_ids[place])
                sampled.append((token_ids[place], logprob))
                if token_ids[place] in request.stop_ids:
                    break
            generated += token_ids
            yield Burst(sampled)


def _reported(token_ids: list[int], entries: list[dict[str, Any]]) -> list[float | None]:
    """Each token's log-probability, or None if the server left it out or it is unclear which token an entry is for."""

    def places(positions: Iterable[int], wanted: Iterable[dict[str, Any]]) -> list[int | None]:
        remaining = iter(positions)
        return [next((place for place in remaining if token_ids[place] == entry["id"]), None) for entry in wanted]

    earliest = places(range(len(token_ids)), entries)
    latest = places(reversed(range(len(token_ids))), reversed(entries))[::-1]
    logprobs: list[float | None] = [None] * len(token_ids)
    for entry, first, last in zip(entries, earliest, latest, strict=True):
        if first is not None and first == last:
            logprobs[first] = math.log(entry["prob"]) if entry.get("prob") else entry.get("logprob")
    return logprobs


async def _score(connection: Connection, request: Request, context: list[int], token_id: int) -> float:
    """A sampled token's log-probability, worked out from the model's own distribution after `context`."""
    # The server shows that distribution only next to a token of whole characters, so one is forced.
    letter = (await connection.json("/tokenize", {"content": "a"}))["tokens"][-1]
    body = _NEUTRAL | {"prompt": context, "n_predict": 1, "temperature": 0.0, "logit_bias": [[letter, 1e9]]}

    async def likeliest(count: int) -> dict[int, float]:
        answer = await connection.json("/completion", body | {"n_probs": count, "post_sampling_probs": False})
        return {top["id"]: top["logprob"] for top in answer["completion_probabilities"][0]["top_logprobs"]}

    unchanged = not request.temperature or (request.temperature, request.top_k, request.top_p) == (1, None, 1)
    candidates = await likeliest(_FEW_CANDIDATES if unchanged else request.top_k or _WHOLE_VOCABULARY)
    if token_id not in candidates:
        candidates = await likeliest(_WHOLE_VOCABULARY)
    if unchanged:
        return candidates[token_id]
    scaled = np.sort(list(candidates.values()))[::-1] / request.temperature
    own, kept = candidates[token_id] / request.temperature, scaled[: request.top_k]
    totals = np.logaddexp.accumulate(kept)
    last = min(int(np.searchsorted(totals, totals[-1] + math.log(request.top_p))), len(kept) - 1)
    # The token was sampled, so it was kept, even if rounding now puts it just past the cut.
    return float(own - (totals[last] if own >= kept[last] else np.logaddexp(totals[last], own)))
