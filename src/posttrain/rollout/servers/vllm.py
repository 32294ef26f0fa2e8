"""vLLM's OpenAI-style completions, with token ids in and out."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from posttrain.rollout.request import Request
from posttrain.rollout.servers.engine import Sampled, derived_seed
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
        self._logprobs_mode = logprobs_mode

    async def _inspect(self, connection: Connection) -> Abilities:
        context = (await connection.json("/v1/models"))["data"][0]["max_model_len"]
        try:
            info = await connection.json("/server_info?config_format=json")
            mode = info["vllm_config"]["model_config"]["logprobs_mode"]
        except Refused:
            mode = self._logprobs_mode
        if mode not in ("raw_logprobs", "processed_logprobs"):
            raise ValueError(f"{connection.url} reports {mode}; start it with --logprobs-mode processed_logprobs")
        return Abilities(context, mode == "processed_logprobs", mode == "processed_logprobs")

    async def _sample(
        self, connection: Connection, request: Request, generated: list[int]
    ) -> AsyncGenerator[Sampled, None]:
        body = {
            "prompt": [*request.prompt_ids, *generated],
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
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "cache_salt": self._label,  # the prefix cache outlives a reload
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        received = 0
        async with aclosing(connection.events("/v1/completions", body)) as events:
            async for event in events:
                for choice in event["choices"]:
                    token_ids = choice["token_ids"]
                    logprobs = choice["logprobs"]["token_logprobs"] if token_ids else []
                    received += len(token_ids)
                    if received != event["usage"]["completion_tokens"] or len(logprobs) != len(token_ids):
                        raise ServerError(f"{connection.url} sent other tokens than it counted")
                    yield list(zip(token_ids, logprobs, strict=True))

    async def _load(self, connection: Connection, folder: str, label: str) -> None:
        await connection.json("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}})
        await connection.json("/update_weight_version", {"new_version": label})

    async def _loaded_label(self, connection: Connection) -> str:
        try:
            return (await connection.json("/weight_info"))["weight_version"]
        except Refused as error:
            raise ValueError(f"weight updates need a server started with VLLM_SERVER_DEV_MODE=1: {error}") from error
