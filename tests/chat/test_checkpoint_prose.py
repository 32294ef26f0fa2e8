"""A DeepSeek-V4 checkpoint's own instructions. The encoders here have the published ones' layout, in other words."""

import pytest
from transformers import AutoTokenizer

from posttrain.chat import Prose, add_special_tokens, chat_format, render
from tests.chat.conversations import DSML, THINK, TOOLS, user
from tests.chat.small_tokenizers import like_deepseek

ENCODER = '''
raise SystemExit("this file must never run")
closing: str = "{content}" + eos_token
TOOLS_TEMPLATE = """Call with <{dsml_token}tool_calls> and {{braces}}, after {thinking_start_token}.

{tool_schemas}
"""
'''
FIRST_RELEASE = 'REASONING_EFFORT_MAX = (\n    "Think "\n    "hard.\\n\\n"\n)\n'
LATER_RELEASE = 'REASONING_EFFORT_PROMPTS: Dict[str, str] = {"low": "", "high": "Think.", "max": "Think hard.\\n\\n"}\n'
PROSE = Prose(f"Call with <{DSML}tool_calls> and {{braces}}, after {THINK}.\n\n{{tool_schemas}}\n", "Think hard.")


def add_encoder(folder, source):
    (folder / "encoding").mkdir()
    (folder / "encoding/encoding_dsv4.py").write_text(source, "utf-8")


def published(folder, encoder):
    like_deepseek().save_pretrained(folder)
    if encoder:
        add_encoder(folder, encoder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("release", [FIRST_RELEASE, LATER_RELEASE])
def test_the_instructions_are_read_from_the_encoder_as_data(tmp_path, release):
    tokenizer, expected = published(tmp_path, ENCODER + release), render([user("q")], TOOLS, "max", prose=PROSE)
    assert chat_format(tokenizer).prompt([user("q")], TOOLS, "max") == tokenizer.encode(expected)
    add_special_tokens(tokenizer)
    options = {"reasoning_effort": "max", "add_generation_prompt": True, "tokenize": False}
    assert tokenizer.apply_chat_template([user("q")], TOOLS, **options) == expected


@pytest.mark.parametrize("encoder", [None, "def (", "TOOLS_TEMPLATE = make()", 'TOOLS_TEMPLATE = "{dsml_token.upper}"'])
def test_without_them_only_the_rows_that_need_them_are_refused(tmp_path, encoder):
    chat = chat_format(tokenizer := published(tmp_path, encoder))
    assert chat.prompt([user("q")]) == tokenizer.encode(render([user("q")]))
    for tools, effort, passage in (TOOLS, "high", "tool instructions"), (None, "max", "Think Max instruction"):
        with pytest.raises(ValueError, match=rf"cannot read the {passage} .* encoding/encoding_dsv4\.py"):
            chat.prompt([user("q")], tools, effort)
    expected = tokenizer.encode(render([user("q")], TOOLS, prose=PROSE))
    assert chat_format(tokenizer, prose=PROSE).prompt([user("q")], TOOLS) == expected
