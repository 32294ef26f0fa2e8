"""The limits of an agent's episode."""

from dataclasses import dataclass

from posttrain.rewards.workspace import SandboxConfig
from posttrain.sandbox.spec import check_seconds


@dataclass(frozen=True, kw_only=True)
class AgentConfig(SandboxConfig):
    """An agent's limits, and its sandbox."""

    max_turns: int = 16
    """The most replies in an episode."""
    max_calls_per_turn: int = 16
    """Further calls in one reply are answered with an error and not run."""
    command_timeout: float = 60.0
    """Seconds for each call of a tool."""
    max_output_tokens: int = 1024
    """The most tokens of a tool's result. A longer one loses its middle."""
    concurrency: int = 128
    """The most episodes under way at once, and so the most sandboxes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_seconds("command_timeout", self.command_timeout)
        for name, least in {"max_turns": 1, "max_calls_per_turn": 1, "max_output_tokens": 64, "concurrency": 1}.items():
            if type(value := getattr(self, name)) is not int or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
