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
from posttrain.sandbox.results import CallResult, Entry, ExecResult, Status, TerminalOutput
from posttrain.sandbox.sdk.host import Difference, forget, list_sandboxes, read_log, replay, status, stop_edge
from posttrain.sandbox.sdk.sandbox import AsyncSandbox, AsyncTerminal, Sandbox, Terminal
from posttrain.sandbox.spec import Limits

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
