"""Finds the code in the manual.

A line `<!-- not run: REASON -->` before a block leaves it out. A comment that opens with `<!-- setup` holds Python that
runs first and that readers do not see.
"""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(
    r"(?P<skip><!-- not run: .+ -->\n+)?^```(?P<language>\w*)\n(?P<code>(?s:.*?))^```$"
    r"|^<!-- setup\n(?P<setup>(?s:.*?))^-->$",
    re.MULTILINE,
)


class Block(NamedTuple):
    language: str
    line: int
    code: str


def blocks(page):
    text = page.read_text(encoding="utf-8")
    for match in _BLOCK.finditer(text):
        group = "code" if match["setup"] is None else "setup"
        if not match["skip"]:
            language = match["language"] if group == "code" else "python"
            yield Block(language, text.count("\n", 0, match.start(group)), match[group])


def commands(code):
    """The `posttrain` commands of a shell block, as their arguments."""
    lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())
    return [words[1:] for words in lines if words[:1] == ["posttrain"]]


def anchors(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)
    }
