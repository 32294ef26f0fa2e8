"""What a reward is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from posttrain.rewards.workspace import Workspace

Message = Mapping[str, Any]
Row = Mapping[str, Any]


@dataclass(frozen=True)
class Attempt:
    """One answer to one prompt. A reward's parameters are filled from these fields, and then from the row."""

    id: str
    group: str  # shared by the attempts at one prompt
    prompt: str | Sequence[Message]
    completion: str  # the answer's text, without reasoning; an agent's last reply
    reasoning: str = ""
    token_ids: Sequence[int] = ()  # what was sampled, without the prompt
    reasoning_tokens: int = 0
    finish_reason: str | None = "stop"
    effort: str | None = None
    row: Row = field(default_factory=dict)
    messages: Sequence[Message] = ()  # an agent's whole conversation
    workspace: "Workspace | None" = None  # an agent's final files
    best_position: int | None = None  # for a labelled judging row, the label that `judging_task` returned
    raw_completion: str | None = None  # all that was sampled, decoded without special tokens
    parsed_message: Message | None = None  # what a tokenizer's own `response_template` makes of it

    @property
    def replies(self) -> list[Message]:
        """The messages that follow the prompt."""
        if self.messages:
            return list(self.messages[1 if isinstance(self.prompt, str) else len(self.prompt) :])
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return [{"role": "assistant", "content": self.completion, **reasoning}]
