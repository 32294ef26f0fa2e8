"""Every part of a conversation reaches the token ids, or the row is refused with the part named."""

import pytest

from posttrain.chat import chat_format
from tests.chat.conversations import TOOLS, assistant, result, trained_spans, user
from tests.chat.small_tokenizers import for_template
from tests.chat.test_template_format import DROPS_REASONING

CALLS = "{{ m.tool_calls | tojson if m.tool_calls }}"
AWKWARD = ' \n"Naïve" <b>汉字 & co</b>\t\\ done.\n'


def template(content="{{ m.content }}", calls=CALLS, tools="{{ tools | tojson if tools }}", loop="messages"):
    body = f"{tools}{{% for m in {loop} %}}<|open|>{content}{calls}<eos>{{% endfor %}}"
    return for_template(body + "{{ '<|open|>' if add_generation_prompt }}")


def system(content):
    return {"role": "system", "content": content}


def both(tokenizer, messages, tools=None):
    """As the prompt of distill and grpo, and as a conversation of sft."""
    chat = chat_format(tokenizer)
    return lambda: chat.prompt(messages, tools), lambda: chat.sequences([*messages, assistant("ok")], tools)


@pytest.mark.parametrize(
    ("tokenizer", "messages", "part"),
    [
        (template(loop="messages if m.role != 'system'"), [system("yes"), user("yes")], r"content of messages\[0\]"),
        (template(loop="messages[-2:]"), [user("a"), user("a"), user("a")], r"content of messages\[0\]"),
        (template("{{ m.content[:20] }}"), [user("a question that is cut short")], r"content of messages\[0\]"),
        (template("{{ m.content.split('###')[-1] }}"), [user("intro ### rest")], r"content of messages\[0\]"),
        (
            template("{{ m.content if not m.tool_calls }}"),
            [user("f"), assistant("f", calls=[("f", {})], weight=0), result("1")],
            r"content of messages\[1\] \(assistant: 'f'\)",
        ),
        (
            template(calls="{{ m.tool_calls[0] | tojson if m.tool_calls }}"),
            [user("q"), assistant("", calls=[("f", {"x": 1}), ("f", {"x": 1})]), result("1")],
            r"tool calls of messages\[1\]",
        ),
        (
            template(
                calls="{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | list }}{% endfor %}"
            ),
            [user("q"), assistant("", calls=[("f", {"x": "q"})]), result("1")],
            r"tool calls of messages\[1\]",
        ),
        (template(), [system("s") | {"tools": TOOLS}, user("q")], r"tools of messages\[0\]"),
        (template(), [user("q"), assistant("a", tool_plan="Look."), user("q")], r"tool_plan of messages\[1\]"),
        (template(), [user("q"), assistant("a", "why"), user("q")], r"reasoning of messages\[1\].*effort 'none'"),
        (template(), [user("q"), {"role": "assistent", "content": "a"}, user("q")], "no role 'assistent'"),
        (template("{{ m.content[0].text }}"), [user([{"type": "image"}])], "type 'image'"),
        (template(), [user([{"type": "text", "content": "q"}])], 'needs a "text"'),
    ],
)
def test_a_part_that_would_vanish_is_named(tokenizer, messages, part):
    for use in both(tokenizer, messages):
        with pytest.raises(ValueError, match=part):
            use()


@pytest.mark.parametrize(
    ("written", "part"),
    [
        ("{{ tools[0] | tojson if tools }}", r"tools\[1\] \(its name 'add'\)"),
        ("{% for t in tools or [] %}{{ t.function.name }}{% endfor %}", r"tools\[0\] \(its description 'Adds.'\)"),
    ],
)
def test_a_tool_that_would_vanish_is_named(written, part):
    for use in both(template(tools=written), [user("Adds.")], TOOLS * 2):
        with pytest.raises(ValueError, match=part):
            use()


@pytest.mark.parametrize(
    "tokenizer",
    [
        template("{{ m.content | trim }}"),
        template("{{ m.content | tojson }}"),
        template("{{ m.content | tojson(ensure_ascii=True) }}"),
        template("{{ m.content | e | upper | indent }}"),
        template("{{ m.content.replace('done', '') }}"),
        template(calls="{{ m.tool_calls | tojson(sort_keys=True, indent=2) if m.tool_calls }}"),
        template(loop="messages[1:]", tools="{{ tools }}{{ messages[0].content }}"),
    ],
)
def test_trimming_escaping_and_reordering_lose_nothing(tokenizer):
    arguments = {"z": AWKWARD, "a": [1.5, True, None, {"deep": ""}]}
    messages = [system(AWKWARD), user(AWKWARD, id=7), assistant(" ", calls=[("add", arguments)]), result(AWKWARD)]
    prompt, sequences = (use() for use in both(tokenizer, messages, TOOLS))
    assert prompt == tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True, return_dict=False)
    assert trained_spans(sequences)[-1][0] == prompt


def test_a_name_may_be_written_as_part_of_the_id():
    chat = chat_format(template(calls="{% for c in m.tool_calls %}{{ c.id }}{{ c.function.arguments }}{% endfor %}"))
    message = assistant("", calls=[("add", {"x": 1})])
    with pytest.raises(ValueError, match=r"tool calls of messages\[1\]"):
        chat.sequences([user("q"), message])
    message["tool_calls"][0]["id"] = "functions.add:0"
    assert len(chat.sequences([user("q"), message])) == 1


def test_a_verdict_on_one_row_is_not_taken_for_another_of_its_shape():
    chat = chat_format(template(tools="{{ tools | tojson if '/bare' not in messages[0].content }}"))
    chat.prompt([user("q")], TOOLS)
    with pytest.raises(ValueError, match=r"tools\[0\]"):
        chat.prompt([user("/bare")], TOOLS)


def test_a_shape_is_probed_once(monkeypatch):
    chat, renderings = chat_format(tokenizer := template()), []
    chat.sequences([user("q"), assistant("a")], TOOLS)
    apply = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda *given, **more: renderings.append(1) or apply(*given, **more)
    )
    chat.sequences([user("another", id=3), assistant("row")], [{"type": "function", "function": {"name": "g"}}])
    assert len(renderings) == 2  # the prompt, and the whole


@pytest.mark.parametrize(
    "message", [assistant("a", "why"), assistant("<think>why</think>a"), assistant("why</think>a")]
)
def test_dropping_reasoning_takes_a_choice(message):
    # As Qwen3.5's small models: it does not think by default.
    source = DROPS_REASONING.replace("enable_thinking is false", "not enable_thinking")
    source = source.replace(
        '(m.reasoning_content or "")', '(m.reasoning_content or m.content.rpartition("</think>")[0])'
    )
    tokenizer = for_template(source.replace("{{- m.content if", '{{- m.content.split("</think>")[-1] if'))

    def trained(effort=None, **arguments):
        chat = chat_format(tokenizer, template_arguments=arguments)
        return tokenizer.decode(trained_spans(chat.sequences([user("q"), message], effort=effort))[0][1])

    with pytest.raises(ValueError, match=r"would drop the reasoning of messages\[1\].*'none'.*'high'"):
        trained()
    assert trained("none") == trained(enable_thinking=False) == "a<|close|>"
    assert "why\n</think>\n\na" in trained("high")


def test_earlier_reasoning_is_for_a_reasoning_template_to_drop():
    chat = chat_format(for_template(DROPS_REASONING))
    assert chat.prompt([user("q"), assistant("a", "why"), user("Q")]) == chat.prompt(
        [user("q"), assistant("a"), user("Q")]
    )


@pytest.mark.parametrize(
    "reads",
    [
        "{{ '[THINK]' + m.reasoning + '[/THINK]' if m.reasoning }}{{ m.content }}",
        "{{ m.content if m.content is string }}{% for p in m.content if p is mapping %}"
        "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}",
    ],
)
def test_reasoning_is_given_where_the_template_reads_it(reads):
    chat = chat_format(tokenizer := template(reads))
    parts = [{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "a"}]
    for message in assistant("a", "why"), assistant("a", thinking="why"), assistant(parts):
        [(_, ids)] = trained_spans(chat.sequences([user("q"), message]))
        assert tokenizer.decode(ids) == "[THINK]why[/THINK]a<eos>"
