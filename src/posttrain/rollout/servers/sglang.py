"""SGLang's native /generate route."""

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing

import numpy as np

from posttrain.rollout.request import Request
from posttrain.rollout.servers.engine import Burst, ReloadingEngine, derived_seed
from posttrain.rollout.servers.http import Connection, ServerError
from posttrain.rollout.servers.replicas import Abilities


class SGLangEngine(ReloadingEngine):
    """Samples on SGLang servers. The options are those of `ServerEngine`."""

    async def _inspect(self, connection: Connection) -> Abilities:
        info = await connection.json("/server_info")
        self._fields.check_server(connection.url, info)
        return Abilities(
            # A little under the model's context: a request that is resumed near its end must still fit as an input.
            info["max_req_input_len"],
            logprobs_after_truncation=bool(self._fields.support),
            model=info.get("model_path"),
            dtype=info.get("dtype"),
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
                if self._folder is not None and meta["weight_version"] != self._label:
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

    async def _loaded_label(self, connection: Connection) -> str:
        return (await connection.json("/model_info"))["weight_version"]
