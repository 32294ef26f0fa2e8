"""The strict parser of replies. There is one, which streams; parsing a whole text is a stream of one piece."""

import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, NoReturn

from posttrain.chat.controls import CONTROLS, DSML, END, END_THINK, THINK, Control, split_controls, thinks
from posttrain.chat.messages import assistant_message, from_json, to_json

_STARTS = frozenset(control[:length] for control in CONTROLS for length in range(1, len(control)))
_LONGEST_START = max(map(len, _STARTS))
_OPENS_CALLS, _CLOSES_VALUE = "\n\n<", "</"

# The DSML token cuts a block of calls into tags. Each ends in "<" or "</", which says what may follow.
_INVOKE = re.compile(r'invoke name="([^"\n]+)">\n(<|\n?</)')
_PARAMETER = re.compile(r'parameter name="([^"\n]*)" string="(true|false)"')
_CLOSING_TAGS = {
    ("block", "tool_calls>\n<"): "invoke",
    ("parameter end", "parameter>\n<"): "parameter",
    ("parameter end", "parameter>\n</"): "invoke end",
    ("invoke end", "invoke>\n<"): "invoke",
    ("invoke end", "invoke>\n</"): "block end",
}


class Delta(NamedTuple):
    """Joined in order, the texts of one kind and call give that field of the message."""

    kind: Literal["reasoning_content", "content", "name", "arguments"]
    text: str
    call: int | None = None  # the place in tool_calls, for a name or arguments


def parse(completion_text: str, effort: str = "high") -> dict[str, Any]:
    """The message in what a model wrote after a prompt of that effort, with or without the end token."""
    parser = StreamParser(effort)
    parser.feed(completion_text)
    parser.finish()
    return parser.message


class StreamParser:
    """`feed` and `finish` return what has become certain, and raise ValueError once the reply is malformed.

    Run a call only after `finish`, which sets `message`: until then the reply may still prove malformed.
    """

    message: dict[str, Any]

    def __init__(self, effort: str = "high") -> None:
        self._state = "reasoning_content" if thinks(effort) else "content"
        self._unread = ""  # may be the start of a control token
        self._held = ""  # may be the start of a tag
        self._tag: list[str] = []  # a tag or a JSON value, so far
        self._names: list[str] = []
        self._keys: set[str] = set()
        self._deltas: list[Delta] = []
        self._error: str | None = None

    def feed(self, text: str) -> list[Delta]:
        if not isinstance(text, str):
            raise ValueError(f"expected text, got {type(text).__name__}")
        pieces, self._unread = split_controls(self._unread + text), ""
        if pieces and not isinstance(last := pieces[-1], Control):
            starts = range(max(len(last) - _LONGEST_START, 0), len(last))
            cut = next((start for start in starts if last[start:] in _STARTS), len(last))
            pieces[-1], self._unread = last[:cut], last[cut:]
        return self.feed_pieces(pieces, spelled=True)

    def feed_pieces(self, pieces: Iterable[str], spelled: bool = False) -> list[Delta]:
        """Takes text and control tokens that are already told apart, by their ids or, if `spelled`, by a guess."""
        if self._error:
            raise ValueError(self._error)
        known = len(self._deltas)
        for piece in filter(None, pieces):
            # Code that a model writes may well hold these, and inside a value they can mean nothing else.
            quoted = piece not in (DSML, END) if spelled else piece in (THINK, END_THINK)
            if not isinstance(piece, Control) or (quoted and self._state in ("string", "json")):
                self._text(piece)
            else:
                self._control(piece)
        return self._deltas[known:]

    def finish(self) -> list[Delta]:
        rest, self._unread = self._unread, ""
        deltas = self.feed_pieces([rest])
        if self._state != "ended":
            deltas += self.feed_pieces([END])
        fields: dict[tuple[str, int | None], list[str]] = {}
        for delta in self._deltas:
            fields.setdefault((delta.kind, delta.call), []).append(delta.text)
        content, reasoning = ("".join(fields.get((kind, None), ())) for kind in ("content", "reasoning_content"))
        calls = [(name, "".join(fields["arguments", call])) for call, name in enumerate(self._names)]
        self.message = assistant_message(content, reasoning, calls)
        return deltas

    def _text(self, text: str) -> None:
        match self._state:
            case "reasoning_content":
                self._emit("reasoning_content", text)
            case "content":
                self._emit("content", self._hold(text, _OPENS_CALLS))
            case "string":
                self._emit("arguments", to_json(self._hold(text, _CLOSES_VALUE))[1:-1])
            case "ended":
                self._fail("text follows the end token")
            case "parameter":
                self._parameter(text)
            case _:
                self._tag.append(text)

    def _parameter(self, text: str) -> None:
        """A name may hold ">", but no quote, so the tag ends at the first ">" after its fourth quote."""
        start = 0
        while (stop := text.find(">", start)) >= 0:
            self._tag.append(text[start:stop])
            start = stop + 1
            if "".join(self._tag[-2:]).endswith('"') and (tag := "".join(self._tag)).count('"') > 2:
                if not (match := _PARAMETER.fullmatch(tag)):
                    self._fail(f"expected a parameter tag, got {tag!r:.80}")
                self._begin_value(match[1], match[2] == "true")
                self._text(text[start:])
                return
            self._tag.append(">")
        if start < len(text):
            self._tag.append(text[start:])

    def _begin_value(self, key: str, string: bool) -> None:
        if key in self._keys:
            self._fail(f"the call to {self._names[-1]!r} repeats the argument {key!r}")
        self._emit("arguments", (", " if self._keys else "") + to_json(key) + (': "' if string else ": "))
        self._keys.add(key)
        self._state, self._tag = "string" if string else "json", []

    def _control(self, control: str) -> None:
        state, held, tag = self._state, self._held, "".join(self._tag)
        self._held, self._tag = "", []
        if state == "reasoning_content":
            if control != END_THINK:
                self._fail(f"the reasoning is not closed by {END_THINK} before {_described(control)}")
            self._state = "content"
        elif control == END and (state == "content" or (state, tag) == ("block end", "tool_calls>")):
            self._emit("content", held)
            self._state = "ended"
        elif state == "ended":
            self._fail(f"{control} follows the end token")
        elif state == "content":
            if control != DSML or held != _OPENS_CALLS:
                self._fail(f"the content holds {control}" + " without a blank line and '<' before" * (control == DSML))
            self._state = "block"
        elif control != DSML:
            self._fail(f"the tool calls are not closed, or text follows them, before {_described(control)}")
        else:
            self._state = self._after_tag(state, held or tag)

    def _after_tag(self, state: str, tag: str) -> str:
        if state in ("string", "json"):
            if not tag.endswith(_CLOSES_VALUE):
                self._fail(f"an argument of {self._names[-1]!r} is not closed")
            self._emit("arguments", '"' if state == "string" else self._json(tag.removesuffix(_CLOSES_VALUE)))
            return "parameter end"
        if state == "invoke" and (match := _INVOKE.fullmatch(tag)):
            self._names.append(match[1])
            self._keys = set()
            self._emit("name", match[1])
            self._emit("arguments", "{")
            return "parameter" if match[2] == "<" else "invoke end"
        if (state, tag) not in _CLOSING_TAGS:
            self._fail(f"expected the {state} tag of the tool calls, got {tag!r:.80}")
        if state == "invoke end":
            self._emit("arguments", "}")
        return _CLOSING_TAGS[state, tag]

    def _json(self, text: str) -> str:
        try:
            value = to_json(from_json(text))
            value.encode()  # an escape can spell half a character
        except ValueError as error:
            self._fail(f'an argument of {self._names[-1]!r} has string="false" but is not one JSON value: {error}')
        return value

    def _hold(self, text: str, ending: str) -> str:
        """Keeps back the longest tail that `ending` starts with, and returns the rest."""
        text = self._held + text
        length = next(length for length in range(len(ending), -1, -1) if text.endswith(ending[:length]))
        self._held = ending[:length]
        return text[: len(text) - length]

    def _emit(self, kind: Any, text: str) -> None:
        if text:
            self._deltas.append(Delta(kind, text, len(self._names) - 1 if self._names else None))

    def _fail(self, reason: str) -> NoReturn:
        self._error = f"malformed reply: {reason}"
        raise ValueError(self._error)


def _described(control: str) -> str:
    return "the reply ends" if control == END else control
