"""Engines that sample on vLLM, SGLang or llama.cpp servers."""

from posttrain.rollout.servers.http import ServerError
from posttrain.rollout.servers.llama_cpp import LlamaCppEngine
from posttrain.rollout.servers.sglang import SGLangEngine
from posttrain.rollout.servers.vllm import VLLMEngine

__all__ = ["LlamaCppEngine", "SGLangEngine", "ServerError", "VLLMEngine"]
