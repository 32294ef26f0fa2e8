"""Reads a reply that was sampled after a model's own template."""

import bisect
from functools import cached_property

from posttrain.chat.codec import Codec
from posttrain.chat.controls import EFFORTS, Control
from posttrain.chat.interface import Reply
from posttrain.chat.messages import assistant_message
from posttrain.chat.template_text import TemplateText


class ReplyReader:
    """Tells reasoning from content. Calls stay in the content, in the model's own markup."""

    def __init__(self, text: TemplateText, codec: Codec) -> None:
        self._text, self._codec = text, codec

    def read(self, ids: list[int], effort: str | None) -> Reply:
        """`ids` come without the end token."""
        opening, closing = self._text.reasoning_tags
        head = ids[: len(opening) + 8]
        start = self._find(head, opening) if self._decode(head).lstrip().startswith(opening) else None
        if start is None and not self._prompt_opens[effort]:
            return Reply(assistant_message(self._decode(ids).removeprefix(self._text.before_content(effort)), ""), 0)
        if (end := self._find(ids, closing)) is None:
            raise ValueError(f"malformed reply: the reasoning is not closed by {closing} before the reply ends")
        reasoning, _, rest = self._decode(ids[: end.stop]).rpartition(closing)
        if start is not None:
            reasoning = reasoning.partition(opening)[2]
        message = assistant_message((rest + self._decode(ids[end.stop :])).lstrip("\n"), reasoning.strip("\n"))
        return Reply(message, max(end.start - (0 if start is None else start.stop), 0))

    @cached_property
    def _prompt_opens(self) -> dict[str | None, bool]:
        return {effort: self._text.opens_reasoning(self._text.probe(effort=effort)) for effort in (None, *EFFORTS)}

    def _find(self, ids: list[int], tag: str) -> range | None:
        """The places of the tag's first tokens: by id if it has control tokens, and else by its spelling."""
        pieces = self._text.pieces(tag)
        if any(isinstance(piece, Control) for piece in pieces):
            wanted = self._codec.encode(pieces)
            places = (at for at, each in enumerate(ids) if each == wanted[0] and ids[at : at + len(wanted)] == wanted)
            return next((range(at, at + len(wanted)) for at in places), None)
        stop = bisect.bisect(range(len(ids) + 1), False, key=lambda count: tag in self._decode(ids[:count]))
        starts = (at for at in reversed(range(stop)) if tag in self._decode(ids[at:stop]))
        return range(next(starts), stop) if stop <= len(ids) else None

    def _decode(self, ids: list[int]) -> str:
        return "".join(self._codec.decode(ids))
