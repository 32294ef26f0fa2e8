"""DeepSeek-V4's format in token ids."""

import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any

from posttrain.chat.codec import Codec
from posttrain.chat.controls import END, END_THINK, missing_controls, or_high, thinks
from posttrain.chat.deepseek.parsing import StreamParser
from posttrain.chat.deepseek.prose import AnyProse, prose_of
from posttrain.chat.deepseek.rendering import lay_out, pieces_of, task_pieces
from posttrain.chat.interface import (
    NOTHING_TO_TRAIN,
    MalformedReply,
    Reply,
    TrainingSequence,
    check_text_prompt,
    text_sequence,
)
from posttrain.chat.messages import Message, Messages, Tools


class DeepSeekFormat:
    """See `ChatFormat`."""

    def __init__(self, tokenizer: Any, prose: AnyProse | None = None) -> None:
        if missing := missing_controls(tokenizer):
            raise ValueError(
                f"the tokenizer lacks {len(missing)} control tokens of the deepseek-v4 format, such as {missing[0]}; "
                "posttrain.chat.add_special_tokens adds them"
            )
        self._codec, self._prose = Codec(tokenizer), prose or prose_of(tokenizer)
        self.stop_ids: tuple[int, ...] = (self._codec.ids[END],)
        self.stop_ids_with_tools = self.stop_ids

    def prompt(self, prompt: str | Messages, tools: Tools | None = None, effort: str | None = None) -> list[int]:
        effort = or_high(effort)
        if isinstance(prompt, str):
            check_text_prompt(tools)
            return self._codec.raw(prompt)
        return self._codec.encode(pieces_of(lay_out(prompt, tools, effort, self._prose), effort, for_reply=True))

    def sequences(
        self, messages: Messages, tools: Tools | None = None, effort: str | None = None
    ) -> list[TrainingSequence]:
        effort = or_high(effort)
        exchanges = lay_out(messages, tools, effort, self._prose)

        @cache
        def encoded(index: int, thinking: bool) -> tuple[list[int], list[int]]:
            prompt, reply = exchanges[index].prompt(thinking), exchanges[index].reply(thinking)
            prompt_ids = self._codec.encode_after(END, prompt) if index else self._codec.encode(prompt)
            return prompt_ids, self._codec.encode_after(prompt[-1], reply)

        # Replies that see the same earlier reasoning share a sequence, which ends with the last of them.
        ends = {exchange.remembers_from: index for index, exchange in enumerate(exchanges) if exchange.trained}
        if not ends:
            raise ValueError(NOTHING_TO_TRAIN)
        sequences: dict[int, TrainingSequence] = {}
        earlier: list[int] = []  # the exchanges before `first`, without their reasoning
        for start, first in itertools.pairwise([0, *sorted(ends)]):
            earlier += itertools.chain(*(ids for index in range(start, first) for ids in encoded(index, False)))
            sequence = sequences[ends[first]] = TrainingSequence(earlier.copy(), [False] * len(earlier))
            for index in range(first, ends[first] + 1):
                prompt_ids, reply_ids = encoded(index, thinks(effort))
                sequence.extend(prompt_ids, False)
                sequence.extend(reply_ids, exchanges[index].trained and exchanges[index].remembers_from == first)
        return [sequences[last] for last in sorted(sequences)]

    def text_sequence(self, prompt: str, completion: str, end_id: int | None) -> TrainingSequence:
        return text_sequence(self._codec, prompt, completion, end_id, self.stop_ids)

    def completion(self, text: str) -> list[int]:
        return self._codec.plain(text)

    def reply(
        self,
        token_ids: Sequence[int],
        effort: str | None = None,
        tools: Tools | None = None,
        prompt_ids: Sequence[int] | None = None,
    ) -> Reply:
        effort, ids = or_high(effort), list(map(int, token_ids))
        parser, closing = StreamParser(effort), self._codec.ids[END_THINK]
        reasoning_tokens = [*ids, closing].index(closing) if thinks(effort) else 0
        try:
            parser.feed_pieces(self._codec.decode(ids))
            parser.finish()
        except ValueError as error:
            raise MalformedReply(str(error), reasoning_tokens) from None
        return Reply(parser.message, reasoning_tokens)

    def tool_results(self, messages: Messages, effort: str | None = None, tools: Tools | None = None) -> list[int]:
        """Results keep their order, unless the reply that made the calls is given before them."""
        effort = or_high(effort)
        replies = [place for place, message in enumerate(messages) if message.get("role") == "assistant"]
        *_, last = lay_out(messages[max(replies, default=0) :], None, effort, self._prose, start=False)
        if not last.asked:
            raise ValueError("expected the tool or user messages that follow one reply")
        return self._codec.encode_after(END, last.prompt(thinks(effort)))

    def history(self, messages: Messages, tools: Tools | None = None, effort: str | None = None) -> list[int]:
        """The prompt without the tokens that open the reply."""
        effort = or_high(effort)
        return self._codec.encode(pieces_of(lay_out(messages, tools, effort, self._prose), effort, for_reply=False))

    def task_ids(self, message: Message, effort: str | None = None) -> list[int]:
        """The ids that ask for the message's Quick Instruction, after the history that ends with that message."""
        return self._codec.encode(task_pieces(message, thinks(or_high(effort))))

    def answer(self, token_ids: Sequence[int]) -> str:
        """The text that answers a Quick Instruction, up to the first control token."""
        text_ids = itertools.takewhile(lambda token: token not in self._codec.controls, token_ids)
        return "".join(self._codec.decode(list(text_ids)))
