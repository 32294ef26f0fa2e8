"""Against DeepSeek's own vectors, which also supply the wording of the tool instructions."""

import json
import re
from pathlib import Path

import pytest

from posttrain.chat import Prose, add_special_tokens, chat_format, parse, render
from tests.chat.conversations import ASSISTANT, END, END_THINK, THINK, USER
from tests.chat.small_tokenizers import like_deepseek

FOLDER = Path(__file__).parents[3] / "shared/data/deepseek-v4-encoding"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason=f"DeepSeek's test vectors are not in {FOLDER}")


def vector(number):
    given = json.loads((FOLDER / f"test_input_{number}.json").read_bytes())
    messages, tools = (given["messages"], given["tools"]) if isinstance(given, dict) else (given, None)
    return messages, tools, "none" if number == 4 else "high", (FOLDER / f"test_output_{number}.txt").read_bytes()


@pytest.fixture(scope="module")
def prose():
    block = vector(1)[-1].decode().split(USER)[0].split("\n\n", 1)[1]
    return Prose(tools=re.sub(r'^\{"name".*\}$', "{tool_schemas}", block, flags=re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_text_and_ids_match_byte_for_byte(number, prose):
    messages, tools, effort, expected = vector(number)
    assert render(messages, tools, effort, prose=prose).encode() == expected
    tokenizer = like_deepseek()
    ids, _ = chat_format(tokenizer, prose=prose).sequences(messages, tools, effort)[-1]
    assert ids == tokenizer.encode(expected.decode())


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_the_saved_template_matches(number, prose):
    messages, tools, effort, expected = vector(number)
    for call in (call for message in messages for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    add_special_tokens(tokenizer := like_deepseek(), prose=prose)
    text = tokenizer.apply_chat_template(messages, tools=tools, reasoning_effort=effort, tokenize=False)
    assert text.encode() == expected


@pytest.mark.parametrize("number", [1, 3])
def test_the_replies_parse_back(number):
    messages, _, _, expected = vector(number)
    written = re.findall(f"{ASSISTANT}{THINK}(.*?{END_THINK}.*?{END})", expected.decode(), re.DOTALL)
    for text, message in zip(written, [each for each in messages if each["role"] == "assistant"], strict=True):
        parsed = parse(text)
        assert (parsed["content"], parsed["reasoning_content"]) == (
            message.get("content", ""),
            message["reasoning_content"],
        )
        assert [call["function"] for call in parsed["tool_calls"]] == [
            call["function"] for call in message.get("tool_calls", [])
        ]
