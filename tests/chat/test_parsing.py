import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from posttrain.chat import StreamParser, parse, render
from tests.chat.conversations import (
    DSML,
    END,
    END_THINK,
    NEAR_MISSES,
    SPELLINGS,
    THINK,
    USER,
    as_parsed,
    assistant,
    efforts,
    plain,
    replies,
    user,
)


def written(message, effort="high"):
    return render([user("q"), message], effort=effort).removeprefix(render([user("q")], effort=effort))


def block(body):
    return f'{END_THINK}\n\n<{DSML}tool_calls>\n<{DSML}invoke name="f">\n{body}\n</{DSML}invoke>\n</{DSML}tool_calls>'


def parameter(value, string="false", name="a"):
    return f'<{DSML}parameter name="{name}" string="{string}">{value}</{DSML}parameter>'


def streamed(chunks, effort):
    """The message, checked against its deltas, or the error."""
    parser = StreamParser(effort)
    try:
        deltas = [delta for chunk in chunks for delta in parser.feed(chunk)] + parser.finish()
    except ValueError as error:
        return str(error)
    fields = {(kind, None): parser.message[kind] for kind in ("content", "reasoning_content")}
    for index, call in enumerate(parser.message["tool_calls"]):
        fields |= {(kind, index): text for kind, text in call["function"].items()}
    assert {key: "".join(each.text for each in deltas if (each.kind, each.call) == key) for key in fields} == fields
    return parser.message


def assert_every_split_agrees(text, effort):
    whole = streamed([text], effort)
    assert streamed(text, effort) == whole
    assert all(streamed([text[:cut], text[cut:]], effort) == whole for cut in range(len(text)))
    return whole


@given(replies(plain), efforts, st.booleans())
def test_a_reply_parses_back_however_it_is_split(message, effort, ended):
    text = written(message, effort) if ended else written(message, effort).removesuffix(END)
    assert assert_every_split_agrees(text, effort) == parse(text, effort) == as_parsed(message, effort)


@settings(max_examples=80)
@given(st.integers(0, 230), st.integers(0, 12), st.sampled_from(["", *NEAR_MISSES, *SPELLINGS]))
def test_a_damaged_reply_gives_one_outcome_however_it_is_split(start, length, inserted):
    text = written(assistant("c", "r", [("f", {"a>": "x", "b": [1]})]))
    assert_every_split_agrees(text[:start] + inserted + text[start + length :], "high")


def test_a_reply_cut_off_inside_its_calls_is_malformed():
    text = block(parameter("1") + "\n" + parameter("x", "true", "b"))
    for cut in range(text.index(DSML) + len(DSML), len(text)):
        with pytest.raises(ValueError, match="malformed"):
            parse(text[:cut])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("no end of reasoning", "reasoning is not closed"),
        (block("").removeprefix(END_THINK), "reasoning is not closed"),
        (f"{THINK}r{END_THINK}a", "reasoning is not closed"),
        (f"r{END_THINK}a{END_THINK}", "content holds"),
        (f"r{END_THINK}a{USER}more", "content holds"),
        (f"r{END_THINK}a{END}more", "follows the end token"),
        (f"r{END_THINK}a{END}{END}", "follows the end token"),
        (block("").replace("\n\n<", "\n<", 1), "without a blank line"),
        (block("") + "more", "text follows them"),
        (f"{END_THINK}\n\n<{DSML}tool_calls>\n</{DSML}tool_calls>", "expected the block tag"),
        (block(parameter('1, "admin": true')), "not one JSON value"),
        (block(parameter("NaN")), "not one JSON value"),
        (block(parameter("1e999")), "not one JSON value"),
        (block(parameter('["\\ud800"]')), "not one JSON value"),
        (block(parameter('{"b": 1, "b": 2}')), "repeats a key"),
        pytest.param(block(parameter("[" * 100_000)), "nested too deeply", id="nested"),
        (block(parameter("1", "yes")), "expected a parameter tag"),
        (block(parameter("1") + "\n" + parameter("2")), "repeats the argument 'a'"),
        (block(parameter("x" + parameter("1", name="b"), "true")), "is not closed"),
    ],
)
def test_malformed_replies_are_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)


def test_a_call_without_arguments_may_lack_its_empty_line():
    assert parse(block("").replace('">\n\n', '">\n')) == parse(block("")) == as_parsed(assistant("", calls=[("f", {})]))


def test_non_think_has_no_reasoning():
    with pytest.raises(ValueError, match="content holds"):
        parse(f"r{END_THINK}a", "none")


def test_a_value_may_spell_other_control_tokens():
    message = assistant("", calls=[("write", {"text": f"{THINK}{USER}{END_THINK}", "list": [THINK]})])
    assert assert_every_split_agrees(written(message), "high") == as_parsed(message)


def test_a_value_streams_as_it_comes_but_never_part_of_its_closing_tag():
    parser, (head, _) = StreamParser(), block(parameter("abc", "true")).split("abc")
    parser.feed(head)
    assert [[each.text for each in parser.feed(chunk)] for chunk in ("ab", "c</", DSML[:3])] == [["ab"], ["c"], []]


def test_a_parser_that_has_failed_stays_so():
    parser = StreamParser("none")
    for step in (lambda: parser.feed(USER), lambda: parser.feed("a"), parser.finish):
        with pytest.raises(ValueError, match="content holds"):
            step()
