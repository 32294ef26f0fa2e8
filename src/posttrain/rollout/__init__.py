"""Rollouts that survive interruption."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from posttrain.rollout.client import Preempted, RolloutClient
from posttrain.rollout.engine import Engine, Tokens
from posttrain.rollout.request import Request, Rollout, TokenEvent
from posttrain.rollout.wal import WalBusy, WalDamaged, WriteAheadLog, describe_wal, read_wal, salvage_wal

if TYPE_CHECKING:
    from posttrain.rollout.local import LocalEngine

__all__ = [
    "Engine",
    "LocalEngine",
    "Preempted",
    "Request",
    "Rollout",
    "RolloutClient",
    "TokenEvent",
    "Tokens",
    "WalBusy",
    "WalDamaged",
    "WriteAheadLog",
    "describe_wal",
    "read_wal",
    "salvage_wal",
]


def __getattr__(name: str) -> Any:
    if name == "LocalEngine":  # it loads torch and transformers
        return import_module("posttrain.rollout.local").LocalEngine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
