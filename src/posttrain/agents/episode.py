"""What an agent is asked, within which limits, and what it did."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from posttrain.columns import Row
from posttrain.rewards.functions import Attempt, Message
from posttrain.rewards.workspace import SandboxConfig, Workspace
from posttrain.rollout import Request, Rollout
from posttrain.sandbox.spec import check_seconds

if TYPE_CHECKING:
    from posttrain.data import Sample

FinishReason = Literal["stop", "length", "max_turns", "malformed", "error", "paused"]


class ToolFailed(Exception):
    """An episode cannot go on, through no fault of the model."""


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


@dataclass(frozen=True)
class Task:
    id: str
    messages: Sequence[Message]
    effort: str | None = None
    window: int = 8192  # the most tokens of the whole episode: prompt, replies and results
    # Each turn's settings, `max_new_tokens` among them; its id and prompt are not used. None: plain sampling.
    request: Request | None = None
    row: Row = field(default_factory=dict)  # its "files", "setup", "image" and "workdir" make the sandbox


@dataclass
class Episode:
    task: Task = field(repr=False)
    sandbox: str  # its name, for `posttrain sandbox log`; none is opened unless a tool is called
    messages: list[
        Message
    ]  # the task's, with an environment's observation; then each reply that could be read, and its results
    turns: list[Rollout] = field(default_factory=list)  # each one's prompt extends the turn before, token for token
    reasoning_tokens: int = 0
    finish_reason: FinishReason = "error"
    error: str | None = None  # what went wrong through no fault of the model; such an episode is not to be trained
    workspace: Workspace | None = None  # None after an error, and where no tool needs a sandbox
    environment: Any = field(default=None, repr=False)  # its instance, as the episode left it
    reward: float | None = None  # what that instance's `get_reward` gave

    @property
    def completion(self) -> str:
        """The final answer; empty unless the model itself ended the episode."""
        return self.messages[-1]["content"] if self.finish_reason == "stop" else ""

    def attempt(self, group: str) -> Attempt:
        """What rewards are given. After an error there is nothing to score, so this raises ValueError."""
        if self.error is not None:
            raise ValueError(f"episode {self.task.id!r} cannot be scored: {self.error}")
        replies = self.messages[len(self.task.messages) :]
        return Attempt(
            self.task.id,
            group,
            self.messages[: len(self.task.messages)],
            self.completion,
            "\n\n".join(filter(None, (reply.get("reasoning_content") for reply in replies))),
            [token for turn in self.turns for token in turn.token_ids],
            self.reasoning_tokens,
            self.finish_reason,
            self.task.effort,
            self.task.row,
            self.messages,
            self.workspace,
            environment_instance=self.environment,
            environment_reward=self.reward,
        )

    def sample(self, **rest: Any) -> "Sample":
        """One sequence that trains the sampled tokens alone, or none after an error. `rest` goes to `Sample`."""
        from posttrain.rollout.samples import to_sample

        sample = to_sample(self.task.id, self.turns, **rest)
        if self.error is not None:
            sample.loss_mask.zero_()
        return sample
