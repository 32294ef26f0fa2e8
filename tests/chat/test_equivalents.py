import json

import pytest

from posttrain.chat import chat_format, render
from tests.chat.conversations import assistant, result, trained_spans, user
from tests.chat.small_tokenizers import byte_level, for_template, like_deepseek
from tests.chat.test_template_format import DROPS_REASONING

ADD, MULTIPLY = ({"name": name, "arguments": {"x": 1}} for name in ("add", "multiply"))
CALLS = [(call["name"], call["arguments"]) for call in (ADD, MULTIPLY)]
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
        ([user("q"), assistant("", tool_calls=[ADD])], [user("q"), assistant("", calls=CALLS[:1])]),
        (
            [user("q"), assistant("a", loss=False), user("Q"), assistant("A", loss=True)],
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
        (turn("function_call", '{"name": "add", "args": {"x": 1}}'), "this one has 'args'"),
        (assistant("a", "why", thinking="how"), "different reasoning"),
        (assistant("a", loss="no"), "loss must be true or false"),
        (user("q", reasoning="why"), "cannot have reasoning"),
    ],
)
def test_what_has_no_equivalent_is_refused(message, cause):
    with pytest.raises(ValueError, match=rf"messages\[1\]: .*{cause}"):
        render([user("q"), message])


def test_a_role_that_the_model_has_a_token_for_is_kept():
    messages = [{"role": "developer", "content": "d"}, user("q"), turn("gpt", "a"), turn("observation", "1")]
    tokenizer = byte_level(ANY_ROLE, [f"<|{role}|>" for role in ("system", "user", "assistant", "observation")])
    [(prompt, _)] = trained_spans(chat_format(tokenizer).sequences([*messages, assistant("b")]))[1:]
    assert (
        tokenizer.decode(prompt).replace("<eos>", "")
        == "<|system|>d<|user|>q<|assistant|>a<|observation|>1<|assistant|>"
    )
