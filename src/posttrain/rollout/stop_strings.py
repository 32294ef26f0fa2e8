"""Finds stop strings in a completion's text, one token at a time."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from posttrain.rollout.request import Request

_CHARACTER_BYTES = 4


class StopStrings:
    """Looks at a window of the latest tokens and keeps nothing else, so a resumed request finds the same matches."""

    def __init__(self, request: Request, generated: Sequence[int], tokenizer: Any) -> None:
        self._strings, self._tokenizer = request.stop_strings, tokenizer
        # A token is at least one byte.
        self._window = max(len(text.encode(errors="surrogatepass")) for text in self._strings)
        lead_in = request.prompt_ids[-_CHARACTER_BYTES:]
        self._completion_start = len(lead_in)
        self._ids = [*lead_in, *generated]

    def completed_by(self, token_id: int) -> bool:
        """Add a token, and say whether the completion now holds a stop string."""
        self._ids.append(token_id)
        start = max(self._completion_start, len(self._ids) - self._window)
        # Decoders strip a leading space and garble text that starts inside a character, so begin a little earlier.
        for lead in range(start - 1, max(start - 1 - _CHARACTER_BYTES, -1), -1):
            text = self._decode(self._ids[lead:])
            if not text.startswith("\ufffd"):
                break
        if not self._holds_stop(text):
            return False
        before = commonprefix([text, self._decode(self._ids[lead:start])])  # noqa: RUF071 (text, not paths)
        return self._holds_stop(text[len(before) :])

    def _holds_stop(self, text: str) -> bool:
        return any(string in text for string in self._strings)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)
