"""Finds what the assistant wrote in a template's text, by rendering conversations with and without each reply."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from posttrain.chat.messages import Message, Messages, reasoning_of, text_of
from posttrain.chat.template_text import TemplateText

# Up to this many replies, rendering every prefix whole is the cheaper way.
_FEW = 8


class Step(NamedTuple):
    lead: str  # a whole prompt, or what lies between the reply before and this one
    reply: str  # with its end token
    continues: bool


class ReplyFinder:
    def __init__(self, text: TemplateText, options: Mapping[str, Any], ending: re.Pattern[str], end: str) -> None:
        """`ending` matches the token that ends a reply. `end` is put after a reply that has none."""
        self._text, self._options, self._ending, self._end = text, options, ending, end

    def steps(self, messages: Messages, replies: Sequence[int]) -> Iterator[Step]:
        """One for each of the places in `replies`.

        Rendering every prefix takes quadratic time. So each step is first taken on an excerpt of the conversation, and
        a run of steps that continue each other is kept if it adds up to the text of the whole.
        """
        if len(replies) <= _FEW:
            yield from self._exact(messages, replies)
            return
        opening = messages[: [each.get("role") for each in messages].index("assistant", 1)]
        runs: list[tuple[list[int], list[Step]]] = [([replies[0]], [])]
        for before, place in itertools.pairwise(replies):
            excerpt = [*opening, *messages[before : place + 1]]
            try:
                _, step = self._exact(excerpt, [len(opening), len(excerpt) - 1])
            except ValueError:  # the whole conversation will show whether the fault is the excerpt's
                step = Step("", "", False)
            if step.continues:
                runs[-1][1].append(step)
            else:
                runs.append(([], []))
            runs[-1][0].append(place)
        for places, later in runs:
            steps = [*self._exact(messages, places[:1]), *later]
            prompt = "".join(step.lead + step.reply for step in steps[:-1]) + steps[-1].lead
            adds_up = not later or (prompt, steps[-1].reply) == self._split(messages[: places[-1] + 1])
            yield from steps if adds_up else self._exact(messages, places)

    def _exact(self, messages: Messages, replies: Sequence[int]) -> Iterator[Step]:
        seen = ""
        for place in replies:
            prompt, reply = self._split(messages[: place + 1])
            continues = bool(seen) and prompt.startswith(seen)
            yield Step(prompt[len(seen) :] if continues else prompt, reply, continues)
            seen = prompt + reply

    def _split(self, messages: Messages) -> tuple[str, str]:
        """The prompt for the last message, and that message as the model would write it."""
        prompt = self._text.render(messages[:-1], self._options, for_reply=True)
        if prompt.rstrip().endswith(self._text.reasoning_tags[1]):  # it has closed the reasoning already
            messages = [*messages[:-1], self._text.without_reasoning(messages[-1])]
        whole = self._text.render(messages, self._options, for_reply=False)
        if whole.startswith(prompt):
            reply = whole[len(prompt) :]
        else:  # the template writes a prompt in one way and a history in another
            other = [*messages[:-1], self._text.in_accepted_form({"role": "assistant", "content": self._text.secret})]
            before, found, _ = self._text.render(other, self._options, for_reply=False).partition(self._text.secret)
            if not found:
                raise ValueError("the chat template does not write the assistant's messages")
            reply = whole[len(os.path.commonprefix([whole, before])) :]  # noqa: RUF071
            if self._text.opens_reasoning(prompt):
                reply = _with_reasoning(messages[-1], reply, *self._text.reasoning_tags)
        ending = self._ending.search(reply)
        return prompt, reply[: ending.end()] if ending else reply + self._end


def _with_reasoning(message: Message, reply: str, opening: str, closing: str) -> str:
    """The prompt has opened the reasoning, which the template may have left out of the reply."""
    if closing in reply:
        return reply.lstrip().removeprefix(opening).lstrip("\n")
    reasoning, closed, _ = text_of(message).rpartition(closing)
    if closed:
        return reasoning.lstrip().removeprefix(opening).lstrip("\n") + closing + reply
    return f"{reasoning_of(message)}\n{closing}\n\n{reply}"
