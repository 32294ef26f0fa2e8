"""Quick Instruction: short side tasks that a model answers from the cache of the conversation itself."""

import itertools
import re
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from posttrain.chat.controls import TASKS
from posttrain.chat.deepseek.format import DeepSeekFormat
from posttrain.chat.deepseek.rendering import task_roles
from posttrain.chat.interface import ChatFormat
from posttrain.chat.messages import Message, Messages, Tools, is_trained, objects, reasoning_of, text_of

if TYPE_CHECKING:
    from posttrain.rollout import LocalEngine

# Brackets count only in pairs, and punctuation at the end belongs to the sentence.
_URL_PART = r"[^\s<>\"`()\[\]\u3000-\u303f\uff00-\uffef]"
_URL = re.compile(rf"https?://(?:{_URL_PART}|\({_URL_PART}*\)|\[{_URL_PART}*\])+(?<![.,;:!?'*])")


class QuickTask(NamedTuple):
    name: str
    url: str | None = None  # for read_url


class QuickAnswer(NamedTuple):
    task: str
    url: str | None
    text: str
    token_ids: list[int]
    finished: bool  # false if max_new_tokens cut it short


def quick_instructions(
    engine: "LocalEngine",
    chat: ChatFormat,
    messages: Messages,
    tasks: Sequence[str] | None = None,
    *,
    urls: Sequence[str] | None = None,
    tools: Tools | None = None,
    effort: str | None = None,
    max_new_tokens: int = 32,
) -> list[QuickAnswer]:
    """Greedy answers, in the order of `tasks`. The engine prefills the conversation once and decodes all together.

    The tasks and `urls` are those of `quick_prompts`. The engine must be idle, and is left so.
    """
    from posttrain.rollout import Request  # here, so that rendering and parsing load nothing but Python

    if engine.pending:
        raise ValueError("the engine has requests under way; send `quick_prompts` through their client instead")
    chat, call = _with_tasks(chat), uuid.uuid4().hex
    prompts = quick_prompts(chat, messages, tasks, urls=urls, tools=tools, effort=effort)
    sampled: dict[str, list[int]] = {f"{task.name} {place} {call}": [] for place, task in enumerate(prompts)}
    try:
        for name, prompt_ids in zip(sampled, prompts.values(), strict=True):
            engine.submit(Request(name, prompt_ids, max_new_tokens, temperature=0.0, stop_ids=chat.stop_ids))
        while engine.pending:
            step = engine.step()
            for name, token in zip(step.request_ids, step.token_ids, strict=True):
                sampled[name].append(token)
    finally:
        for name in sampled:
            engine.cancel(name)
    return [
        QuickAnswer(*task, chat.answer(ids), ids, not set(ids[-1:]).isdisjoint(chat.stop_ids))
        for task, ids in zip(prompts, sampled.values(), strict=True)
    ]


def quick_prompts(
    chat: ChatFormat,
    messages: Messages,
    tasks: Sequence[str] | None = None,
    *,
    urls: Sequence[str] | None = None,
    tools: Tools | None = None,
    effort: str | None = None,
) -> dict[QuickTask, list[int]]:
    """The prompt of each task. The title is about the last reply, and the others about the last user message.

    By default: every task, but a title only if the conversation ends with a reply. read_url is asked once for each of
    `urls`, which default to those in the last user message.
    """
    chat, messages = _with_tasks(chat), objects("messages", messages)
    if isinstance(tasks, str) or isinstance(urls, str):
        raise ValueError("tasks and urls must be lists, not text")
    if tasks is None:
        tasks = [name for name in TASKS if name != "title" or (messages and messages[-1].get("role") == "assistant")]
    prompts, stems = {}, {}
    for name in tasks:
        place = _subject(messages, name)
        if place not in stems:  # every task begins with a control token, so the ids before it are the same for all
            stems[place] = chat.history(messages[: place + 1], tools, effort)
        found = [None] if name != "read_url" else _URL.findall(text_of(messages[place])) if urls is None else urls
        for url in dict.fromkeys(found):  # each prompt is a copy of the conversation
            asking = {**messages[place], "task": name, "url": url}
            prompts[QuickTask(name, url)] = stems[place] + chat.task_ids(asking, effort)
    return prompts


def quick_example(messages: Messages, task: str, answer: str, url: str | None = None) -> list[dict[str, Any]]:
    """The conversation that teaches `answer` to a task, for `sequences` or `render`. Nothing else in it is trained."""
    *earlier, last = messages[: _subject(objects("messages", messages), task) + 1]
    asking: Message = {**last, "task": task} | ({} if url is None else {"url": url})
    untrained = [{**turn, "weight": 0} if turn.get("role") == "assistant" else {**turn} for turn in (*earlier, asking)]
    return [*untrained, {"role": "assistant", "content": answer}]


def check_answers(messages: Messages) -> None:
    """A task is answered at once, so the format has no place for reasoning there."""
    for index, (asking, answer) in enumerate(itertools.pairwise(messages), 1):
        if str(asking.get("task")) in TASKS and is_trained(answer) and reasoning_of(answer).strip():
            raise ValueError(f"messages[{index}] answers a Quick Instruction, which would drop its reasoning")


def _subject(messages: Messages, task: str) -> int:
    """The place of the message that the task is about."""
    roles = task_roles(task)
    if not (places := [place for place, message in enumerate(messages) if message.get("role") in roles]):
        raise ValueError(f"the task {task!r} needs a message with the role {roles[0]!r}")
    return places[-1]


def _with_tasks(chat: ChatFormat) -> DeepSeekFormat:
    if not isinstance(chat, DeepSeekFormat):
        raise ValueError("Quick Instruction needs the deepseek-v4 format, not a model's own template")
    return chat
