"""Lays a conversation out in DeepSeek-V4's format, as pieces that become text or token ids."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from posttrain.chat.controls import (
    ASSISTANT,
    BEGIN,
    DSML,
    END,
    END_THINK,
    EXTRACTED_URL,
    REMINDER,
    TASKS,
    THINK,
    USER,
    split_controls,
    thinks,
)
from posttrain.chat.deepseek.prose import SCHEMAS, AnyProse, Prose
from posttrain.chat.messages import (
    RARE_KEYS,
    REASONING_KEYS,
    Message,
    Messages,
    Tools,
    arguments_of,
    check_conversation,
    function_of,
    in_message,
    is_data,
    is_trained,
    objects,
    reasoning_of,
    standardized,
    text_of,
    to_json,
)

_ROLES = {"system": [], "developer": [USER], "latest_reminder": [REMINDER]}
_ONLY_FOR: dict[str, tuple[str, ...]] = {"tools": ("system", "developer"), "tool_calls": ("assistant",)}
_ONLY_FOR |= dict.fromkeys(REASONING_KEYS, ("assistant",)) | dict.fromkeys(RARE_KEYS, ())


@dataclass
class Exchange:
    """A reply, and all that lies between it and the reply before."""

    context: list[str] = field(default_factory=list)
    asked: bool = False  # the context has a user turn
    task: list[str] = field(default_factory=list)  # what opens the reply, if it answers a Quick Instruction
    remembers_from: int = 0  # the first exchange whose reasoning this reply sees
    reasoning: str = ""
    answer: list[str] = field(default_factory=list)  # with the end token; empty for the reply that is still to come
    trained: bool = False

    def prompt(self, thinking: bool) -> list[str]:
        return [*self.context, *(self.task or [ASSISTANT, THINK if thinking else END_THINK])]

    def reply(self, thinking: bool) -> list[str]:
        return [self.reasoning, END_THINK, *self.answer] if thinking and not self.task else self.answer


def render(messages: Messages, tools: Tools | None = None, effort: str = "high", *, prose: Prose | None = None) -> str:
    """The conversation as text. If it ends with a user turn or a task, the text ends where the reply begins.

    Text cannot tell a control token from its spelling in a message. For token ids, use `chat_format`.
    """
    exchanges = lay_out(messages, tools, effort, prose or Prose())
    return "".join(pieces_of(exchanges, effort, for_reply=exchanges[-1].asked or bool(exchanges[-1].task)))


def pieces_of(exchanges: Sequence[Exchange], effort: str, for_reply: bool) -> Iterator[str]:
    *finished, last = exchanges
    for index, exchange in enumerate(finished):
        thinking = thinks(effort) and index >= last.remembers_from
        yield from exchange.prompt(thinking)
        yield from exchange.reply(thinking)
    yield from last.prompt(thinks(effort)) if for_reply else last.context


def lay_out(
    messages: Messages, tools: Tools | None, effort: str, prose: AnyProse, start: bool = True
) -> list[Exchange]:
    """One exchange for each reply, and one for the reply to come. Without `start`, earlier turns are taken as given."""
    thinking, exchanges = thinks(effort), [Exchange()]
    check_conversation(messages := standardized(messages, _ROLES.__contains__))
    if start:
        exchanges[0].context += [BEGIN, *split_controls(prose.think_max_paragraph if effort == "max" else "")]
    if tools and messages[0].get("role") != "system":
        exchanges[0].context += _tools(tools, prose)
    elif tools and messages[0].get("tools"):
        raise ValueError("tools are given twice: as an argument and in the system message")
    elif tools:
        messages = [{**messages[0], "tools": tools}, *messages[1:]]
    interleaved, last_asked = bool(tools), 0
    call_order: dict[str, int] = {}
    for fused, turn in itertools.groupby(enumerate(messages), lambda pair: pair[1].get("role") in ("user", "tool")):
        for place, (index, message) in enumerate(_in_call_order(list(turn), call_order)):
            with in_message(index):
                exchange, role = exchanges[-1], message.get("role")
                if role == "assistant":
                    call_order = _add_reply(exchange, message)
                    exchanges.append(exchange := Exchange())
                elif fused:
                    exchange.context += ["\n\n" if place else USER, _user_text(message)]
                elif isinstance(role, str) and role in _ROLES:
                    exchange.context += [*_ROLES[role], text_of(message), *_tools(message.get("tools"), prose)]
                else:
                    raise ValueError(f"role must be user, assistant, tool, {', '.join(_ROLES)}, got {role!r}")
                _check_extras(message)
                if fused or role == "developer":
                    exchange.asked, last_asked = True, len(exchanges) - 1
                interleaved |= bool(message.get("tools"))
                exchange.remembers_from = 0 if interleaved or not thinking else last_asked
                exchange.task = task_pieces(message, thinking)
    return exchanges


def _check_extras(message: Message) -> None:
    """Keys that would change what the model is told, where the format has no place for them."""
    for key, roles in _ONLY_FOR.items():
        if message.get(key) and message["role"] not in roles:
            raise ValueError(f"a {message['role']} message cannot have {key}")


def _in_call_order(turn: list[tuple[int, Message]], order: dict[str, int]) -> list[tuple[int, Message]]:
    results = [pair for pair in turn if pair[1].get("role") == "tool"]
    ordered = iter(sorted(results, key=lambda pair: order.get(str(pair[1].get("tool_call_id")), 0)))
    return [next(ordered) if pair[1].get("role") == "tool" else pair for pair in turn]


def _user_text(message: Message) -> str:
    if message["role"] == "user":
        return text_of(message)
    content = message.get("content")
    result = to_json(content) if is_data(content) else text_of(message)
    # The tags are ordinary text, so a result could close itself and go on as the user. In JSON, \/ still means /.
    result = result.replace("</tool_result", "<\\/tool_result")
    return f"<tool_result>{result}</tool_result>"


def _tools(tools: Tools | None, prose: AnyProse) -> list[str]:
    if not tools:
        return []
    before, after = prose.tools.split(SCHEMAS)
    schemas = "\n".join(to_json(dict(function_of(tool))) for tool in objects("tools", tools))
    return ["\n\n", *split_controls(before), schemas, *split_controls(after)]


def _add_reply(exchange: Exchange, message: Message) -> dict[str, int]:
    """Returns the place of each call by its id."""
    calls = message.get("tool_calls", [])
    exchange.reasoning, exchange.trained = reasoning_of(message), is_trained(message)
    exchange.answer = [text_of(message)]
    if calls:
        invokes = [piece for call in calls for piece in _invoke(call["function"])]
        exchange.answer += ["\n\n<", DSML, "tool_calls>\n", *invokes, "</", DSML, "tool_calls>"]
    exchange.answer.append(END)
    return {str(call["id"]): place for place, call in enumerate(calls) if call.get("id") is not None}


def _invoke(function: Message) -> list[str]:
    lines = []
    for key, value in arguments_of(function).items():
        string, text = ("true", value) if isinstance(value, str) else ("false", to_json(value))
        lines += ["<", DSML, f'parameter name={_quoted(key)} string="{string}">{text}</', DSML, "parameter>\n"]
    return ["<", DSML, f"invoke name={_quoted(function['name'])}>\n", *(lines or ["\n"]), "</", DSML, "invoke>\n"]


def _quoted(name: object) -> str:
    if not isinstance(name, str) or '"' in name or "\n" in name:
        raise ValueError(f"the name of a tool or an argument must be text without quotes or newlines, got {name!r}")
    return f'"{name}"'


def task_roles(task: object) -> tuple[str, ...]:
    """The roles of the messages that the task can be about."""
    if not isinstance(task, str) or task not in TASKS:
        raise ValueError(f"task must be one of {', '.join(TASKS)}, got {task!r}")
    return ("assistant",) if task == "title" else ("user", "developer")


def task_pieces(message: Message, thinking: bool) -> list[str]:
    if (task := message.get("task")) is None:
        return []
    if message["role"] not in (roles := task_roles(task)):
        raise ValueError(f"the task {task!r} belongs on a message with the role {roles[0]!r}")
    if task == "read_url":
        if not (url := text_of(message, "url")):
            raise ValueError("the task 'read_url' needs a url")
        return [EXTRACTED_URL, url, TASKS[task]]
    return [ASSISTANT, THINK if thinking else END_THINK, TASKS[task]] if task == "action" else [TASKS[task]]
