"""Sandboxes for agent rollouts, with a trajectory log that never runs a command twice. It loads no torch."""

from posttrain.sandbox.errors import (
    Diverged,
    IsolationUnavailable,
    NoRoom,
    OutcomeUnknown,
    SandboxClosed,
    SandboxError,
    SandboxLost,
)
from posttrain.sandbox.results import CallResult, ExecResult, TerminalOutput
from posttrain.sandbox.sdk.blocking import Sandbox, Terminal
from posttrain.sandbox.sdk.host import forget, list_sandboxes, read_log, status, stop_edge
from posttrain.sandbox.sdk.replay import Difference, replay
from posttrain.sandbox.sdk.sandbox import AsyncSandbox, AsyncTerminal
from posttrain.sandbox.spec import Limits
from posttrain.sandbox.views import Entry, Status

__all__ = [
    "AsyncSandbox",
    "AsyncTerminal",
    "CallResult",
    "Difference",
    "Diverged",
    "Entry",
    "ExecResult",
    "IsolationUnavailable",
    "Limits",
    "NoRoom",
    "OutcomeUnknown",
    "Sandbox",
    "SandboxClosed",
    "SandboxError",
    "SandboxLost",
    "Status",
    "Terminal",
    "TerminalOutput",
    "forget",
    "list_sandboxes",
    "read_log",
    "replay",
    "status",
    "stop_edge",
]
