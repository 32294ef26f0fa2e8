"""What a recipe needs from a chat format."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from posttrain.chat.codec import Codec
from posttrain.chat.messages import Messages, Tools

NOTHING_TO_TRAIN = "the conversation has no assistant message to train on"


class Reply(NamedTuple):
    message: dict[str, Any]
    reasoning_tokens: int  # between the think tokens, which do not count


class MalformedReply(ValueError):
    def __init__(self, cause: str, reasoning_tokens: int) -> None:
        super().__init__(cause, reasoning_tokens)
        self.reasoning_tokens = reasoning_tokens

    def __str__(self) -> str:
        return f"malformed reply: {self.args[0].removeprefix('malformed reply: ')}"


class TrainingSequence(NamedTuple):
    token_ids: list[int]
    loss_mask: list[bool]  # true at the tokens that the assistant wrote

    def extend(self, token_ids: Sequence[int], trained: bool) -> None:
        self.token_ids.extend(token_ids)
        self.loss_mask.extend([trained] * len(token_ids))


class ChatFormat(Protocol):
    """Conversations to token ids and back. An effort of None is "high", or a template's own default."""

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end a reply."""

    @property
    def stop_ids_with_tools(self) -> tuple[int, ...]:
        """Those of a reply that may call tools. Raises ValueError if the format has no calls that can be read."""

    def prompt(self, prompt: str | Messages, tools: Tools | None = None, effort: str | None = None) -> list[int]:
        """Ready for a reply. Text is used as it is, control tokens included."""

    def sequences(
        self, messages: Messages, tools: Tools | None = None, effort: str | None = None
    ) -> list[TrainingSequence]:
        """Each reply is trained once, with its end token, after the very ids that `prompt` gives for it."""

    def text_sequence(self, prompt: str, completion: str, end_id: int | None) -> TrainingSequence:
        """The tokens of the two texts together, and `end_id` unless the completion ends itself."""

    def completion(self, text: str) -> list[int]:
        """Plain text, in which the spelling of a control token stays text."""

    def reply(
        self,
        token_ids: Sequence[int],
        effort: str | None = None,
        tools: Tools | None = None,
        prompt_ids: Sequence[int] | None = None,
    ) -> Reply:
        """Reads sampled ids, with or without the end token. Raises ValueError if they are malformed.

        `tools` give the types of arguments that a format writes unquoted. An empty list leaves a template's calls in
        the content. `prompt_ids` show whether the prompt has opened the reasoning; by default the effort decides.
        """

    def tool_results(self, messages: Messages, effort: str | None = None, tools: Tools | None = None) -> list[int]:
        """The ids from after a reply's end token to the start of the next reply.

        `messages` are the results of its calls, alone or at the end of the conversation.
        """


def check_text_prompt(tools: Tools | None) -> None:
    if tools:
        raise ValueError("tools need a prompt that is a list of messages; text is used as it is")


def text_sequence(
    codec: Codec, prompt: str, completion: str, end_id: int | None, stop_ids: Sequence[int]
) -> TrainingSequence:
    """A token that reaches from the prompt into the completion is trained. Blank space after the end is not."""
    ids = codec.raw(prompt + completion)
    start = max(1, len(os.path.commonprefix([ids, codec.raw(prompt)])))  # noqa: RUF071
    filled = codec.raw(prompt + completion.rstrip()) if completion[-1:].isspace() else ids
    if len(filled) > start and filled[-1] in (end_id, *stop_ids):
        stop = len(filled)
    else:
        ids += [] if end_id is None else [end_id]
        stop = len(ids)
    return TrainingSequence(ids, [start <= place < stop for place in range(len(ids))])
