"""A model's own chat template in token ids."""

import bisect
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from posttrain.chat.codec import Codec
from posttrain.chat.controls import EFFORTS, END_THINK, THINK, Control, any_of, thinks
from posttrain.chat.interface import NOTHING_TO_TRAIN, Reply, TrainingSequence, check_text_prompt
from posttrain.chat.messages import Message, Messages, Tools, assistant_message, is_trained, objects
from posttrain.chat.prose import Prose
from posttrain.chat.template_replies import ReplyFinder, opens_reasoning
from posttrain.chat.template_text import TemplateText


class TemplateFormat:
    """See `ChatFormat`. Without a template, it still takes prompts that are text."""

    def __init__(self, tokenizer: Any, prose: Prose | None = None, arguments: Mapping[str, Any] | None = None) -> None:
        self._codec, self._prose, self._eos = Codec(tokenizer), prose or Prose(), tokenizer.eos_token
        self._text = TemplateText(tokenizer, self._codec, arguments or {})

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(self._codec.ids[each] for each in self._ends)

    def prompt(self, prompt: str | Messages, tools: Tools | None = None, effort: str | None = None) -> list[int]:
        if isinstance(prompt, str):
            check_text_prompt(tools)
            thinks("high" if effort is None else effort)
            return self._codec.raw(prompt)
        text = self._text.render(self._prepared(prompt, effort), self._text.options(tools, effort), for_reply=True)
        return self._codec.encode(self._text.pieces(text))

    def sequences(
        self, messages: Messages, tools: Tools | None = None, effort: str | None = None
    ) -> list[TrainingSequence]:
        messages = self._prepared(messages, effort)
        if not (replies := [place for place, message in enumerate(messages) if is_trained(message)]):
            raise ValueError(NOTHING_TO_TRAIN)
        if replies[0] == 0:
            raise ValueError('the first message is a reply to nothing; give it "weight": 0')
        if "tool_calls" not in self._text.source and any(message.get("tool_calls") for message in messages):
            raise ValueError("the model's chat template would drop the tool calls; the deepseek-v4 format has them")
        finder = ReplyFinder(self._text, self._text.options(tools, effort), self._ending, "".join(self._ends[:1]))
        sequences: list[TrainingSequence] = []
        before: list[str] = []
        for step in finder.steps(messages, replies):
            if not step.continues:
                sequences.append(TrainingSequence([], []))
                before = []
            for text, trained in ((step.lead, False), (step.reply, True)):
                pieces = self._text.pieces(text)
                sequences[-1].extend(self._following(before, pieces), trained)
                before = _from_last_control(before + pieces)
        return sequences

    def completion(self, text: str) -> list[int]:
        return self._codec.encode([str.__str__(text)])

    def reply(self, token_ids: Sequence[int], effort: str | None = None) -> Reply:
        """Reasoning is what lies between <think> and </think>. Calls, in the model's own markup, stay in the content."""
        thinks("high" if effort is None else effort)
        ids = list(map(int, token_ids))
        if ids and (last := self._codec.controls.get(ids[-1])) in self._codec.special and last != END_THINK:
            ids.pop()  # a model may know more end tokens than its template shows
        if not set(self.stop_ids).isdisjoint(ids):
            raise ValueError("malformed reply: text follows the end token")
        opened = self._count_until(ids, THINK) if self._decode(ids[:8]).lstrip().startswith(THINK) else None
        if opened is None and not self._opens_reasoning[effort]:
            return Reply(assistant_message(self._decode(ids), ""), 0)
        if (closed := self._count_until(ids, END_THINK)) is None:
            raise ValueError(f"malformed reply: the reasoning is not closed by {END_THINK} before the reply ends")
        head, _, tail = self._decode(ids[:closed]).rpartition(END_THINK)
        reasoning = head if opened is None else head.partition(THINK)[2]
        message = assistant_message((tail + self._decode(ids[closed:])).lstrip("\n"), reasoning.strip("\n"))
        return Reply(message, max(closed - (opened or 0) - len(self._codec.encode(self._text.pieces(END_THINK))), 0))

    def tool_results(self, messages: Messages, effort: str | None = None) -> list[int]:
        raise ValueError("tool results can be appended only in the deepseek-v4 format, not with a model's own template")

    @cached_property
    def _ends(self) -> list[str]:
        """The special token that the template puts after a reply, and the tokenizer's own end token."""
        after = self._text.probe({"role": "assistant", "content": self._text.secret}).partition(self._text.secret)[2]
        closing = any_of(self._codec.special).match(after.lstrip())
        return list(dict.fromkeys(each for each in (closing and closing[0], self._eos) if each in self._codec.ids))

    @cached_property
    def _ending(self) -> re.Pattern[str]:
        """Some templates end a call with a token of its own."""
        return re.compile(rf"{any_of(self._ends).pattern}|{any_of(self._codec.special).pattern}(?=\s*\Z)")

    @cached_property
    def _opens_reasoning(self) -> dict[str | None, bool]:
        return {effort: opens_reasoning(self._text.probe(effort=effort)) for effort in (None, *EFFORTS)}

    def _prepared(self, messages: Messages, effort: str | None) -> list[Message]:
        if not objects("messages", messages):
            raise ValueError("there are no messages")
        if effort == "max":  # a new system message would displace the template's default one, or be refused
            content, paragraph = messages[0].get("content") or "", self._prose.think_max_paragraph
            content = (
                paragraph + content if isinstance(content, str) else [{"type": "text", "text": paragraph}, *content]
            )
            messages = [{**messages[0], "content": content}, *messages[1:]]
        return self._text.disguise(messages)

    def _following(self, before: list[str], pieces: list[str]) -> list[int]:
        """The ids of `pieces` after those of `before`, which stay as they are even where the two would merge."""
        known, joined = self._codec.encode(before), self._codec.encode(before + pieces)
        if joined[: len(known)] == known:
            return joined[len(known) :]
        return self._codec.encode_after(self._ends[0], pieces) if self._ends else self._codec.encode(pieces)

    def _count_until(self, ids: list[int], tag: str) -> int | None:
        """How many ids it takes to reach the end of the tag: the token if there is one, or else its spelling."""
        if tag in self._codec.ids:
            return ids.index(self._codec.ids[tag]) + 1 if self._codec.ids[tag] in ids else None
        count = bisect.bisect(range(len(ids) + 1), False, key=lambda count: tag in self._decode(ids[:count]))
        return count if count <= len(ids) else None

    def _decode(self, ids: list[int]) -> str:
        return "".join(self._codec.decode(ids))


def _from_last_control(pieces: list[str]) -> list[str]:
    """No token reaches across a control token, so what lies before it has no bearing on what follows."""
    return pieces[max((place for place, piece in enumerate(pieces) if isinstance(piece, Control)), default=0) :]
