"""vLLM's OpenAI-style completions with token ids in and out, or its token route, which streams more than tokens."""

import base64
import io
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Any

import numpy as np

from posttrain.rollout.request import Request
from posttrain.rollout.servers.engine import Burst, derived_seed
from posttrain.rollout.servers.http import Connection, Refused, ServerError
from posttrain.rollout.servers.reloading import ReloadingEngine
from posttrain.rollout.servers.replicas import Abilities


class VLLMEngine(ReloadingEngine):
    """Samples on `vllm serve`. The options are those of `ServerEngine`.

    With VLLM_SERVER_DEV_MODE=1 a server takes weight updates and tells its `--logprobs-mode`. For one without,
    `logprobs_mode` says what it was started with.
    """

    def __init__(self, urls: str | Sequence[str], *, logprobs_mode: str = "raw_logprobs", **options: Any) -> None:
        super().__init__(urls, **options)
        # A server that sends sampling masks has to be in this mode.
        self._logprobs_mode = "processed_logprobs" if self._fields.support else logprobs_mode

    def check(self, request: Request) -> None:
        if self._fields.support and not request.truncates:
            raise ValueError(f"request {request.id!r}: with keep_support, vLLM needs a top_k and a temperature above 0")
        super().check(request)

    async def _inspect(self, connection: Connection) -> Abilities:
        card = (await connection.json("/v1/models"))["data"][0]
        try:
            config = (await connection.json("/server_info?config_format=json"))["vllm_config"]
        except Refused:
            config = {"model_config": {"logprobs_mode": self._logprobs_mode}}
        settings, parallel = config["model_config"], config.get("parallel_config", {})
        self._fields.check_server(connection.url, config.get("aux_output_config", {}))
        if (mode := settings["logprobs_mode"]) not in ("raw_logprobs", "processed_logprobs"):
            raise ValueError(f"{connection.url} reports {mode}; start it with --logprobs-mode processed_logprobs")
        return Abilities(
            card["max_model_len"],
            logprobs_after_temperature=mode == "processed_logprobs",
            logprobs_after_truncation=mode == "processed_logprobs",
            needs_top_k=settings.get("return_sampling_mask", False),
            model=card.get("root"),
            quantization=settings.get("quantization"),
            dtype=settings.get("dtype", "").removeprefix("torch.") or None,
            config=overrides if isinstance(overrides := settings.get("hf_overrides"), dict) else {},
            workers=parallel.get("world_size", 1) * parallel.get("data_parallel_size", 1),
            takes_broadcasts=(config.get("weight_transfer_config") or {}).get("backend") == "nccl",
        )

    async def _sample(
        self, connection: Connection, request: Request, generated: list[int]
    ) -> AsyncGenerator[Burst, None]:
        sampling = {
            "max_tokens": request.max_new_tokens - len(generated),
            # One of vLLM's model runners keys its noise by position, and the other starts a generator from the seed.
            "seed": derived_seed(request, len(generated)),
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k or 0,
            # What is left unset comes from the checkpoint's generation config.
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stop_token_ids": list(request.stop_ids),
            "ignore_eos": True,
            "logprobs": 0,
            **self._without_padding,
        }
        body: dict[str, Any] = {
            "cache_salt": f"{self._label}-{self.policy_version}",  # the prefix cache outlives a reload
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        prompt, received = [*request.prompt_ids, *generated], 0
        if self._fields.support or self._fields.routing:
            route = "/inference/v1/generate"
            body |= {"token_ids": prompt, "sampling_params": sampling}
        else:
            route = "/v1/completions"
            body |= sampling | {"prompt": prompt, "return_token_ids": True, "return_tokens_as_token_ids": True}
        async with aclosing(connection.events(route, body)) as events:
            async for event in events:
                for choice in event["choices"]:
                    token_ids = choice["token_ids"] or []
                    logprobs = _logprobs(choice["logprobs"]) if token_ids else []
                    received += len(token_ids)
                    if received != event["usage"]["completion_tokens"] or len(logprobs) != len(token_ids):
                        raise ServerError(f"{connection.url} sent other tokens than it counted")
                    experts = _array(choice["routed_experts"]) if choice.get("routed_experts") else None
                    yield Burst(list(zip(token_ids, logprobs, strict=True)), choice.get("sampling_mask"), experts)

    async def _load(self, connection: Connection, folder: str, label: str) -> None:
        await connection.json("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}})
        with suppress(Refused):  # a broadcast that failed leaves it paused; a proxy may lack the route for that
            await connection.post("/resume")
        await connection.json("/update_weight_version", {"new_version": label})

    async def _loaded_label(self, connection: Connection) -> str:
        try:
            return (await connection.json("/weight_info"))["weight_version"]
        except Refused as error:
            raise ValueError(f"weight updates need a server started with VLLM_SERVER_DEV_MODE=1: {error}") from error

    async def _sleep(self, connection: Connection) -> None:
        await connection.post("/sleep?level=2")  # level 1 would copy the weights to the host, only to be overwritten

    async def _make_ready(self, connection: Connection) -> None:
        await connection.post("/wake_up?tags=weights" if self._is_asleep else "/pause?mode=abort")

    async def _begin_update(self, connection: Connection) -> None:
        await connection.post("/start_weight_update")

    async def _end_update(self, connection: Connection) -> None:
        await connection.post("/finish_weight_update")

    async def _resume(self, connection: Connection, label: str) -> None:
        await connection.post("/update_weight_version", {"new_version": label})
        await connection.post("/wake_up?tags=kv_cache" if self._is_asleep else "/resume")


def _logprobs(reported: dict[str, Any]) -> list[float]:
    """Each route has its own form."""
    return [item["logprob"] for item in reported["content"]] if "content" in reported else reported["token_logprobs"]


def _array(encoded: str) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
