"""Fits a text into a number of tokens."""

from collections.abc import Callable, Sequence

_CHARACTERS_PER_TOKEN = 32  # more than any text averages; it only spares tokenizing megabytes


def shorten(text: str, max_tokens: int, encode: Callable[[str], Sequence[int]]) -> str:
    """Keeps both ends, which say what was begun and how it came out. If nothing fits, only the note is left."""
    kept = min(len(text), max_tokens * _CHARACTERS_PER_TOKEN)
    while True:
        head, tail = text[: kept // 2], text[len(text) - (kept - kept // 2) :]
        shown = text if kept == len(text) else f"{head}\n[{len(text) - kept} characters left out]\n{tail}"
        if (tokens := len(encode(shown))) <= max_tokens or kept == 0:
            return shown
        kept = int(kept * 0.97 * max_tokens / tokens)
