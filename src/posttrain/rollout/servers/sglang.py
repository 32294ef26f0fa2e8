"""SGLang's native /generate route."""

import base64
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import numpy as np

from posttrain.rollout.request import Request
from posttrain.rollout.servers.engine import Burst, derived_seed
from posttrain.rollout.servers.http import Connection, Refused, ServerError
from posttrain.rollout.servers.reloading import ReloadingEngine
from posttrain.rollout.servers.replicas import Abilities

_DTYPES = {"half": "float16", "float": "float32"}  # its other names for them


class SGLangEngine(ReloadingEngine):
    """Samples on SGLang servers. The options are those of `ServerEngine`."""

    async def _inspect(self, connection: Connection) -> Abilities:
        info = await connection.json("/server_info")
        self._fields.check_server(connection.url, info)
        model_type = (await connection.json("/model_info")).get("model_type")
        overrides = json.loads(info.get("json_model_override_args") or "{}")
        return Abilities(
            # A little under the model's context: a request that is resumed near its end must still fit as an input.
            info["max_req_input_len"],
            logprobs_after_truncation=bool(self._fields.support),
            model=info.get("model_path"),
            quantization=info.get("quantization"),
            dtype=_DTYPES.get(info.get("dtype"), info.get("dtype")),
            config=overrides | ({"model_type": model_type} if model_type else {}),
            workers=info.get("tp_size", 1),
            # Its workers join a group by their tensor-parallel rank alone.
            takes_broadcasts=info.get("dp_size", 1) == info.get("pp_size", 1) == 1,
        )

    async def _sample(
        self, connection: Connection, request: Request, generated: list[int]
    ) -> AsyncGenerator[Burst, None]:
        sampling = {
            "max_new_tokens": request.max_new_tokens - len(generated),
            "sampling_seed": derived_seed(request, 0),  # its noise is keyed by position, so a resume keeps the seed
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k or -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "min_new_tokens": 0,
            "stop_token_ids": list(request.stop_ids),
            "ignore_eos": not request.stop_ids,  # it would switch off the stop ids too
            **self._without_padding,
        }
        body = {
            "input_ids": [*request.prompt_ids, *generated],
            "sampling_params": sampling,
            "return_logprob": True,
            "logprob_start_len": -1,
            "stream": True,
        }
        if masked := self._fields.wants_support(request):
            body["return_sampling_mask"] = True
        if self._fields.routing:
            body["return_routed_experts"] = True
        received = 0
        async with aclosing(connection.events("/generate", body)) as events:
            async for event in events:
                meta = event["meta_info"]
                reason = meta.get("finish_reason") or {}
                # An abort can repeat the last id. A matched string, where none was sent, reports NaN logits.
                if reason.get("type") == "abort" or isinstance(reason.get("matched"), str):
                    raise connection.fault(reason.get("status_code"), str(reason))
                if self._has_updated and meta["weight_version"] != self._label:
                    raise ServerError(f"{connection.url} now has the weights {meta['weight_version']!r}")
                count, entries = meta["completion_tokens"], meta["output_token_logprobs"]
                # The whole output so far, unless the server streams increments.
                new = slice(received, count) if len(entries) >= count else slice(None)
                if received + len(entries := entries[new]) != count:
                    raise ServerError(f"{connection.url} sent other tokens than it counted")
                received, logprobs, masks, experts = count, [entry[0] for entry in entries], None, None
                if masked and "output_token_sampling_mask" in meta:  # the usual log-probabilities ignore the mask
                    masks = meta["output_token_sampling_mask"][new]
                    logprobs = meta["output_token_sampling_logprobs"][new]
                    if len(logprobs) != len(entries):
                        raise ServerError(f"{connection.url} sent other sampling masks than it counted")
                if self._fields.routing and meta.get("routed_experts"):
                    positions = len(request.prompt_ids) + len(generated) + count - 1
                    experts = self._experts(meta["routed_experts"], positions)
                yield Burst(list(zip((entry[1] for entry in entries), logprobs, strict=True)), masks, experts)

    def _experts(self, encoded: str, positions: int) -> np.ndarray:
        """They come without their shape. Those that do not fit it stay flat, and are refused for that."""
        flat, depth = np.frombuffer(base64.b64decode(encoded), "<i4"), self._fields.depth
        return flat if len(flat) % (positions * depth) else flat.reshape(positions, depth, -1)

    async def _load(self, connection: Connection, folder: str, label: str) -> None:
        body = {"model_path": folder, "weight_version": label, "abort_all_requests": True, "flush_cache": True}
        if not (answer := await connection.json("/update_weights_from_disk", body))["success"]:
            raise ValueError(f"{connection.url} could not load {folder}: {answer['message']}")
        with suppress(Refused):  # a broadcast that failed leaves it paused; a proxy may lack the route for that
            await connection.post("/continue_generation")

    async def _loaded_label(self, connection: Connection) -> str:
        return (await connection.json("/model_info"))["weight_version"]

    async def _sleep(self, connection: Connection) -> None:
        await _pause(connection)
        await connection.post("/release_memory_occupation")

    async def _make_ready(self, connection: Connection) -> None:
        if self._is_asleep:
            await connection.post("/resume_memory_occupation", {"tags": ["weights"]})
        else:
            await _pause(connection)

    async def _begin_update(self, connection: Connection) -> None:
        await connection.post("/begin_weight_update")

    async def _end_update(self, connection: Connection) -> None:
        await connection.post("/end_weight_update")

    async def _resume(self, connection: Connection, label: str) -> None:
        await connection.post("/update_weight_version", {"new_version": label})
        if self._is_asleep:
            await connection.post("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})
        await connection.post("/continue_generation")


async def _pause(connection: Connection) -> None:
    await connection.post("/pause_generation", {"mode": "abort"})
    await connection.post("/flush_cache?timeout=60")  # it waits until the scheduler has dropped those requests
