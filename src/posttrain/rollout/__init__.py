"""Rollouts that survive interruption."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from posttrain.rollout.client import Preempted, RolloutClient
from posttrain.rollout.engine import Engine, Tokens
from posttrain.rollout.request import Request, Rollout, TokenEvent
from posttrain.rollout.wal import WalBusy, WalDamaged, WriteAheadLog, describe_wal, read_wal, salvage_wal

if TYPE_CHECKING:
    from posttrain.rollout.local import LocalEngine
    from posttrain.rollout.samples import to_sample
    from posttrain.rollout.servers import LlamaCppEngine, ServerError, SGLangEngine, VLLMEngine

__all__ = [
    "Engine",
    "LlamaCppEngine",
    "LocalEngine",
    "Preempted",
    "Request",
    "Rollout",
    "RolloutClient",
    "SGLangEngine",
    "ServerError",
    "TokenEvent",
    "Tokens",
    "VLLMEngine",
    "WalBusy",
    "WalDamaged",
    "WriteAheadLog",
    "describe_wal",
    "read_wal",
    "salvage_wal",
    "to_sample",
]


def __getattr__(name: str) -> Any:
    if name in __all__:  # what loads torch, transformers or aiohttp
        module = {"LocalEngine": "local", "to_sample": "samples"}.get(name, "servers")
        return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
