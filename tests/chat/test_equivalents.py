import json

import pytest

from posttrain.chat import chat_format, render
from tests.chat.conversations import assistant, result, trained_spans, user
from tests.chat.small_tokenizers import byte_level, for_template, like_deepseek
from tests.chat.test_template_format import DROPS_REASONING

ADD, MULTIPLY = ({"name": name, "arguments": {"x": 1}} for name in ("add", "multiply"))
CALLS = [(call["name"], call["arguments"]) for call in (ADD, MULTIPLY)]
ANSWERED = [user("q"), assistant("a")]
ANY_ROLE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<eos>{% endfor %}"
    "{{ '<|assistant|>' * add_generation_prompt }}"
)


def turn(speaker, value):
    return {"from": speaker, "value": value}


@pytest.mark.parametrize("tokenizer", [like_deepseek(), for_template(DROPS_REASONING)], ids=["deepseek", "template"])
@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ([turn(" Human", "q"), turn("GPT", "a")], [user("q"), assistant("a")]),
        ([{"role": "USER", "content": ["q"]}, {"role": "model", "content": "a"}], [user("q"), assistant("a")]),
        ([user([{"type": "input_text", "text": "q"}]), assistant(None, refusal="No.")], [user("q"), assistant("No.")]),
        (
            [user("q"), turn("function_call", json.dumps([ADD, MULTIPLY])), turn("observation", "1"), turn("gpt", "a")],
            [user("q"), assistant("", calls=CALLS), result("1"), assistant("a")],
        ),
        (
            [user("q"), turn("gpt", "Wait."), turn("tool_call", ADD), turn("tool_call", json.dumps(MULTIPLY))],
            [user("q"), assistant("Wait.", calls=CALLS)],
        ),
        (
            [user("q"), turn("function_call", f"<think>\nwhy\n</think>\n\n{json.dumps(ADD)}")],
            [user("q"), assistant("", "why", CALLS[:1])],
        ),
        (
            [user("q"), assistant(None, function_call=ADD), {"role": "function", "content": "1"}, assistant("a")],
            [user("q"), assistant("", calls=CALLS[:1]), result("1"), assistant("a")],
        ),
        ([user("q"), {"role": "gpt", "value": "a"}], [user("q"), assistant("a")]),
        ([{"role": "system", "content": None}, *ANSWERED], [{"role": "system", "content": ""}, *ANSWERED]),
        ([user("q"), assistant("a", reasoning_details=[{"text": "why"}])], [user("q"), assistant("a", "why")]),
        ([user("q"), assistant("a", "why", thinking_blocks=[{"thinking": "why"}])], [user("q"), assistant("a", "why")]),
        *(
            ([user("q"), calling], [user("q"), assistant("", calls=CALLS[:1])])
            for calling in (
                turn("Function-Call", json.dumps(ADD)),
                assistant(None, function_call=json.dumps(ADD)),
                assistant("", tool_calls=json.dumps([ADD])),
                assistant("", tool_calls=[{"name": "add", "args": {"x": 1}, "type": "tool_call"}]),
                assistant("", tool_calls=[{"function": {"name": "add", "parameters": {"x": 1}, "arguments": None}}]),
            )
        ),
        ([user("q"), assistant("", tool_calls=[ADD])], [user("q"), assistant("", calls=CALLS[:1])]),
        (
            [user("q"), assistant("a", loss=False), user("Q"), assistant("A", loss=True)],
            [user("q"), assistant("a", weight=0), user("Q"), assistant("A")],
        ),
        (
            [user("q"), assistant("a", train=False), user("Q"), assistant("A", training=True)],
            [user("q"), assistant("a", weight=0), user("Q"), assistant("A")],
        ),
    ],
)
def test_an_equivalent_gives_the_same_tokens(tokenizer, given, meant):
    chat = chat_format(tokenizer)
    assert chat.sequences(given) == chat.sequences(meant)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (turn("function_call", "add(1)"), "must be a call or a list of calls in JSON"),
        (turn("function_call", "[]"), "must be a call or a list of calls"),
        (turn("function_call", '{"name": "add", "with": {"x": 1}}'), "this one has 'with'"),
        (assistant("", tool_calls=[{"name": "add", "with": {"x": 1}}]), "this one has 'with'"),
        ({"role": "model", "parts": [{"text": "a"}]}, "needs content.*parts"),
        ({"role": "system", "text": "s"}, "needs content.*text"),
        (user("q", images=[b"PNG"]), "'images'; only text"),
        (assistant("a", audio={"transcript": "b"}), "'audio'; only text"),
        (assistant("a", weight=0.5), "weight must be 0 or 1"),
        (assistant("a", "why", thinking="how"), "different reasoning"),
        (assistant("a", loss="no"), "loss must be true or false"),
    ],
)
def test_what_has_no_equivalent_is_refused(message, cause):
    for use in render, chat_format(for_template(DROPS_REASONING)).sequences:
        with pytest.raises(ValueError, match=rf"messages\[1\]: .*{cause}"):
            use([user("q"), message])


@pytest.mark.parametrize("value", [{"sum": "é"}, [{"sum": 2}], [], 2.5, False])
def test_a_result_that_is_data_is_given_as_json_where_only_text_is_read(value):
    def conversation(content):
        return [user("q"), assistant("", calls=CALLS[:1]), result(content), assistant("a")]

    only_text = ANY_ROLE.replace("m.content", "m.content + (m.tool_calls | tojson if m.tool_calls else '')")
    for tokenizer in like_deepseek(), byte_level(only_text):
        chat = chat_format(tokenizer)
        assert chat.sequences(conversation(value)) == chat.sequences(
            conversation(json.dumps(value, ensure_ascii=False))
        )


def test_a_user_cannot_have_reasoning():
    with pytest.raises(ValueError, match=r"messages\[0\]: .*cannot have reasoning"):
        render([user("q", reasoning="why")])


def test_a_role_that_the_model_has_a_token_for_is_kept():
    messages = [{"role": "developer", "content": "d"}, user("q"), turn("gpt", "a"), turn("observation", "1")]
    tokenizer = byte_level(ANY_ROLE, [f"<|{role}|>" for role in ("system", "user", "assistant", "observation")])
    [(prompt, _)] = trained_spans(chat_format(tokenizer).sequences([*messages, assistant("b")]))[1:]
    assert (
        tokenizer.decode(prompt).replace("<eos>", "")
        == "<|system|>d<|user|>q<|assistant|>a<|observation|>1<|assistant|>"
    )
