"""A model's own chat template in token ids."""

import itertools
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from posttrain.chat.codec import Codec
from posttrain.chat.controls import TASKS, Control, any_of, or_high
from posttrain.chat.interface import NOTHING_TO_TRAIN, Reply, TrainingSequence, check_text_prompt
from posttrain.chat.messages import Message, Messages, Tools, check_conversation, is_trained, reasoning_of, text_part
from posttrain.chat.prose import Prose
from posttrain.chat.template_reading import ReplyReader
from posttrain.chat.template_replies import ReplyFinder
from posttrain.chat.template_text import TemplateText


class TemplateFormat:
    """See `ChatFormat`. Without a template, it still takes prompts that are text."""

    def __init__(self, tokenizer: Any, prose: Prose | None = None, arguments: Mapping[str, Any] | None = None) -> None:
        self._codec, self._prose, self._eos = Codec(tokenizer), prose or Prose(), tokenizer.eos_token
        self._text = TemplateText(tokenizer, self._codec, arguments or {})
        self._reader = ReplyReader(self._text, self._codec)

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(self._codec.ids[each] for each in self._ends)

    def prompt(self, prompt: str | Messages, tools: Tools | None = None, effort: str | None = None) -> list[int]:
        if isinstance(prompt, str):
            check_text_prompt(tools)
            or_high(effort)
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
        if effort in ("high", "max") and not self._text.writes_reasoning and any(map(reasoning_of, messages)):
            self._text.refuse_to_drop("reasoning")
        finder = ReplyFinder(self._text, self._text.options(tools, effort), self._ending, "".join(self._ends[:1]))
        sequences: list[TrainingSequence] = []
        seen: list[str] = []
        appendable = False
        for step in finder.steps(messages, replies):
            lead, reply = self._text.pieces(step.lead), self._text.pieces(step.reply)
            lead_ids = self._following(seen, lead) if step.continues and appendable else None
            if not step.continues:
                seen = []
            seen += lead
            if lead_ids is None:
                sequences.append(TrainingSequence([], []))
            sequences[-1].extend(self._codec.encode(seen) if lead_ids is None else lead_ids, False)
            # If a token would reach from the prompt into the reply, later prompts have other ids than the model wrote.
            appendable = (reply_ids := self._following(seen, reply)) is not None
            sequences[-1].extend(self._apart(reply) if reply_ids is None else reply_ids, True)
            seen += reply
        return sequences

    def completion(self, text: str) -> list[int]:
        return self._codec.plain(text)

    def reply(self, token_ids: Sequence[int], effort: str | None = None) -> Reply:
        or_high(effort)
        ids = list(map(int, token_ids))
        if ids and self._codec.controls.get(ids[-1]) in self._closers:  # more than the template shows may end a reply
            ids.pop()
        if not set(self.stop_ids).isdisjoint(ids):
            raise ValueError("malformed reply: text follows the end token")
        while ids and self._codec.controls.get(ids[-1]) in self._after_reply:
            ids.pop()
        return self._reader.read(ids, effort)

    def tool_results(self, messages: Messages, effort: str | None = None) -> list[int]:
        raise ValueError("tool results can be appended only in the deepseek-v4 format, not with a model's own template")

    @cached_property
    def _after_reply(self) -> list[str]:
        """The special tokens that the template puts right after a reply's content."""
        after = self._text.probe({"role": "assistant", "content": self._text.secret}).partition(self._text.secret)[2]
        return list(itertools.takewhile(self._codec.special.__contains__, self._text.pieces(after.lstrip())))

    @cached_property
    def _closers(self) -> set[str]:
        """The special tokens that can end a reply: all but those around its reasoning."""
        return self._codec.special - set(self._text.pieces("".join(self._text.reasoning_tags)))

    @cached_property
    def _ends(self) -> list[str]:
        """The tokenizer's own end token and, if the template closes a reply with another, first that one."""
        other = [] if self._eos in self._after_reply else [each for each in self._after_reply if each in self._closers]
        return [each for each in (*other[:1], self._eos) if each in self._codec.ids]

    @cached_property
    def _ending(self) -> re.Pattern[str]:
        """Some templates end a call with a token of its own."""
        return re.compile(rf"{any_of(self._ends).pattern}|{any_of(self._codec.special).pattern}(?=\s*\Z)")

    def _prepared(self, messages: Messages, effort: str | None) -> list[Message]:
        check_conversation(messages)
        if effort == "none":
            messages = list(map(self._text.without_reasoning, messages))
        if any(str(each.get("task")) in TASKS for each in messages) and "task" not in self._text.source:
            self._text.refuse_to_drop("Quick Instruction")
        prepared = self._text.disguise(messages)
        if effort == "max":  # a new system message would displace the template's default one, or be refused
            first, lead = prepared[0].get("content") or "", self._prose.think_max_paragraph
            content = [text_part(lead), *first] if isinstance(first, list) else f"{lead}{first}"
            prepared[0] = {**prepared[0], "content": content}
        return prepared

    def _following(self, before: list[str], pieces: list[str]) -> list[int] | None:
        """The ids of `pieces` after those of `before`, or None if a token would span the two."""
        # No token reaches across a control token, so what lies before the last has no bearing.
        before = before[next((at for at in reversed(range(len(before))) if isinstance(before[at], Control)), 0) :]
        known, joined = self._codec.encode(before), self._codec.encode(before + pieces)
        return joined[len(known) :] if joined[: len(known)] == known else None

    def _apart(self, pieces: list[str]) -> list[int]:
        return self._codec.encode_after(self._ends[0], pieces) if self._ends else self._codec.encode(pieces)
