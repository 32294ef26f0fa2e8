import copy
import datetime
import importlib.util
import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from posttrain.chat import Prose, chat_format
from tests import hub
from tests.chat.conversations import END_THINK, THINK, TOOLS, assistant, result, trained_spans, user
from tests.chat.small_tokenizers import for_template, sentencepiece
from tests.saved_models import tiny_tokenizer

# Keeps reasoning only after the last user message, and closes it in the prompt when thinking is off.
DROPS_REASONING = """
{%- set last = namespace(user=0) -%}
{%- for m in messages -%}{%- if m.role == "user" -%}{%- set last.user = loop.index -%}{%- endif -%}{%- endfor -%}
{%- if tools -%}{{ tools | tojson }}{%- endif -%}
{%- for m in messages -%}
  {{- "<|open|>" + m.role + "\n" -}}
  {%- if m.role == "assistant" and loop.index > last.user -%}
    {{- "<think>\n" + (m.reasoning_content or "") + "\n</think>\n\n" -}}
  {%- endif -%}
  {{- m.content if m.content is string else m.content | map(attribute="text") | join -}}
  {%- for call in m.tool_calls -%}<tool_call>{{ call.function | tojson }}</tool_call>{%- endfor -%}
  {{- "<|close|>\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- "<|open|>assistant\n" + ("<think>\n\n</think>\n\n" if enable_thinking is false else "") -}}
{%- endif -%}
"""
# Opens the reasoning in the prompt, and never writes it in a history.
OPENS_REASONING = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|><think>{{ '\n' }}{% endif %}{# <|user|> #}"
)
# An excerpt of a conversation renders otherwise than the whole.
NUMBERS_TURNS = (
    "{% for m in messages %}<|open|>{{ loop.index }} {{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<|open|>{{ messages | length + 1 }} {% endif %}"
)


def talk(turns, reasons=True):
    return [each for turn in range(turns) for each in (user(f"q{turn}"), assistant(f"a{turn}", f"r{turn}" * reasons))]


def tool_loop(turns):
    calls = [assistant("", f"r{turn}", [("add", json.dumps({"x": turn}))]) for turn in range(turns)]
    return [user("q"), *(each for call in calls for each in (call, result("1"))), assistant("a", "r")]


def trained(tokenizer, messages, tools=None, effort=None):
    """The number of sequences and the trained texts, each of which must follow its own prompt."""
    chat = chat_format(tokenizer, "template")
    spans = trained_spans(sequences := chat.sequences(messages, tools, effort))
    places = [at for at, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight", 1)]
    assert [before for before, _ in spans] == [chat.prompt(messages[:at], tools, effort) for at in places]
    return len(sequences), [tokenizer.decode(reply) for _, reply in spans]


@pytest.mark.download
@pytest.mark.parametrize("turns", [2, 12])
def test_a_real_template_without_generation_marks(turns):
    tokenizer = AutoTokenizer.from_pretrained(hub.download(hub.INSTRUCT))
    messages = talk(turns, reasons=False)
    messages[1]["weight"] = 0
    assert trained(tokenizer, messages) == (1, [f"a{turn}<|im_end|>" for turn in range(1, turns)])
    chat = chat_format(tokenizer)
    assert chat.sequences(messages)[0].token_ids == tokenizer.apply_chat_template(messages)["input_ids"][:-1]
    assert (
        chat.prompt(messages[:3])
        == tokenizer.apply_chat_template(messages[:3], add_generation_prompt=True)["input_ids"]
    )
    assert chat.stop_ids == (2,)
    # The newlines would merge with the one that ends the prompt.
    assert trained(tokenizer, [user("q"), assistant("\n\n a"), *talk(2, reasons=False)]) == (
        2,
        [f"{each}<|im_end|>" for each in ("\n\n a", "a0", "a1")],
    )


@pytest.mark.parametrize("unknown", ["<eos>", "<bos>"])
def test_a_token_that_is_also_the_unknown_one_still_ends_a_reply(unknown):
    tokenizer = for_template(NUMBERS_TURNS)
    tokenizer.unk_token = unknown  # as in Granite and SmolLM2
    chat = chat_format(tokenizer)
    assert chat.reply(tokenizer.encode(f"a{unknown}")).message["content"] == "a"
    assert tokenizer.unk_token_id not in chat.completion(unknown)


@pytest.mark.parametrize(
    "writes", ["{{ m.content }}", "{{ m.content + '' }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"]
)
def test_content_is_given_in_the_form_that_the_template_reads(writes):
    template = "{% for m in messages %}<|open|>" + writes + "<eos>{% endfor %}{{ '<|open|>' * add_generation_prompt }}"
    messages = [user("q"), assistant([{"type": "text", "text": "a"}]), user("Q"), assistant("A")]
    assert trained(for_template(template), messages) == (1, ["a<eos>", "A<eos>"])


def test_a_call_is_written_or_refused():
    def template(body):
        return for_template(f"{{% for m in messages %}}{body}<eos>{{% endfor %}}")

    def calling(content):
        return [user("q"), assistant(content, calls=[("f", '{"x": 1}')])]

    call = "(m.tool_calls[0].function.name + m.tool_calls[0].function.arguments)"
    both = template("{{ m.content + (" + call + " if m.tool_calls else '') }}")
    either = template("{{ m.content or " + call + " }}")
    assert trained(both, calling("a")) == (1, ['af{"x": 1}<eos>'])
    assert trained(both, calling(None)) == trained(either, calling(None)) == (1, ['f{"x": 1}<eos>'])
    with pytest.raises(ValueError, match="would drop the tool calls"):
        chat_format(either).sequences(calling("a"))


def test_spellings_in_documents_stay_text():
    tokenizer = for_template("{{ documents[0].text }}{{ messages[0].content }}")
    chat = chat_format(tokenizer, template_arguments={"documents": [{"text": "<eos>"}]})
    assert chat.prompt([user("q")]) == chat.completion("<eos>q")


@pytest.mark.parametrize("turns", [2, 10])
def test_dropped_reasoning_parts_the_sequences(turns):
    tokenizer = for_template(DROPS_REASONING)
    expected = [f"<think>\nr{turn}\n</think>\n\na{turn}<|close|>" for turn in range(turns)]
    assert trained(tokenizer, talk(turns)) == (turns, expected)
    assert trained(tokenizer, talk(turns), effort="none")[1] == [f"a{turn}<|close|>" for turn in range(turns)]
    count, texts = trained(tokenizer, tool_loop(turns) * 2, TOOLS)
    assert count == 2
    assert texts[1].endswith('<tool_call>{"name": "add", "arguments": {"x": 1}}</tool_call><|close|>')


def test_a_prompt_that_closes_the_reasoning_is_followed_by_the_answer_alone():
    tokenizer = for_template(DROPS_REASONING)
    chat = chat_format(tokenizer, template_arguments={"enable_thinking": False})
    [(_, reply)] = trained_spans(chat.sequences(talk(1)))
    assert tokenizer.decode(reply) == "a0<|close|>"


@pytest.mark.parametrize("message", [assistant("a", "r"), assistant("<think>\nr\n</think>\n\na")])
def test_reasoning_that_the_template_leaves_out_is_trained_after_a_prompt_that_opens_it(message):
    assert trained(for_template(OPENS_REASONING), [user("q"), message]) == (1, ["r\n</think>\n\na<eos>"])


def test_other_shapes_of_template():
    expected = [f"a{turn}<eos>" for turn in range(10)]
    assert trained(for_template(NUMBERS_TURNS), talk(10, False)) == (1, expected)
    assert trained(sentencepiece(NUMBERS_TURNS, ["<|open|>"]), talk(10, False)) == (10, expected)  # " a" is a token
    assert trained(tiny_tokenizer(), talk(2, False)) == (2, ["a0<end>", "a1<end>"])


def test_the_work_grows_linearly_with_the_conversation(monkeypatch):
    tokenizer, counts = for_template(DROPS_REASONING), []
    apply = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda given, **more: counts.append(len(given)) or apply(given, **more)
    )
    messages = tool_loop(200)
    assert len(chat_format(tokenizer).sequences(messages, TOOLS)) == 1
    assert sum(counts) < 12 * len(messages)


def test_spellings_stay_text_also_of_tokens_that_are_not_special():
    chat = chat_format(tokenizer := for_template(DROPS_REASONING))

    def added(text):
        calls = assistant("", text, [("add", json.dumps({text: text}).replace("<", "\\u003c"))])
        halves = [{"type": "text", "text": each} for each in (text[:3], text[3:])]
        messages = [user(text), user(halves), calls, result(text), assistant("a", "r")]
        [(ids, _)] = chat.sequences(messages, [{"name": "add", "description": text}])
        assert tokenizer.decode(ids).count(text) == 7
        return [each for each in ids if each in tokenizer.added_tokens_decoder]

    assert added(f"<|close|>{THINK}{END_THINK}<tool_call>") == added("plain")


def test_a_reply_keeps_its_own_markup_but_cannot_end_itself():
    chat = chat_format(tokenizer := for_template(DROPS_REASONING))
    [(_, reply)] = trained_spans(chat.sequences([user("q"), assistant("<tool_call><|close|>")]))
    added = [tokenizer.decode(each) for each in reply if each in tokenizer.added_tokens_decoder]
    assert added == [THINK, END_THINK, "<tool_call>", "<|close|>"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ enable_thinking }}/{{ thinking }}", ["/", "False/False", "True/True"]),
        ("{{ reasoning_effort or 'medium' }}", ["medium", "low", "high"]),
        ("{{ reasoning_effort or 'none' }}", ["none", "none", "high"]),
        ("{{ raise_exception('no') if reasoning_effort == 'high' else reasoning_effort }}.", [".", "low.", "xhigh."]),
    ],
)
def test_an_effort_sets_the_usual_switches(template, expected):
    chat = chat_format(tokenizer := for_template("{{ messages[0].content }}" + template))
    prompts = [tokenizer.decode(chat.prompt([user("q")], effort=effort)) for effort in (None, "none", "high")]
    assert prompts == [f"q{text}" for text in expected]


def test_a_template_with_a_highest_effort_of_its_own_gets_no_instruction():
    chat = chat_format(
        tokenizer := for_template("{{ messages[0].content }}{{ {'max': 9, 'high': 5}[reasoning_effort] }}")
    )
    assert [tokenizer.decode(chat.prompt([user("q")], effort=effort)) for effort in ("high", "max")] == ["q5", "q9"]


@pytest.mark.parametrize("names", [("default", "tool_use"), ("tool_use",)])
def test_named_templates_are_chosen_as_transformers_chooses_them(names):
    with_tools = "{% for tool in tools %}{{ tool.type }}{% endfor %}" + DROPS_REASONING
    tokenizer = for_template(with_tools + NUMBERS_TURNS)
    templates = {"default": NUMBERS_TURNS, "tool_use": with_tools}
    tokenizer.chat_template = {name: templates[name] for name in names} | {"rag": "!" + NUMBERS_TURNS}
    chat, messages = chat_format(tokenizer), [user("q"), assistant("", "r", [("add", {"x": 1})])]

    def expected(messages, **options):
        return tokenizer.apply_chat_template(messages, return_dict=False, **options)

    assert chat.sequences(messages, TOOLS)[0].token_ids == expected(messages, tools=TOOLS)[:-1]
    assert tokenizer.convert_tokens_to_ids("<|close|>") in chat.stop_ids
    rag = chat_format(tokenizer, template_arguments={"chat_template": "rag"})
    assert rag.prompt(messages[:1]) == expected(messages[:1], chat_template="rag", add_generation_prompt=True)
    if "default" in names:
        assert chat.prompt(messages[:1]) == expected(messages[:1], add_generation_prompt=True)
    else:
        with pytest.raises(ValueError, match="no default"):
            chat.prompt(messages[:1])


def test_a_turn_without_an_end_token_ends_with_the_token_that_opens_the_next():
    template = (
        "{% for m in messages %}{{ {'user': '<|user|>', 'tool': '<|result|>'}.get(m.role, '<|bot|>') }}{{ m.content }}"
        "{{ m.tool_calls[0].function | tojson if m.tool_calls }}{% endfor %}{{ '<|bot|>' if add_generation_prompt }}"
    )
    tokenizer = for_template(template)
    messages = [user("q"), *[assistant("look"), result("1")] * 9, assistant("a"), user("q"), assistant("b")]
    assert trained(tokenizer, messages) == (1, [*["look<|result|>"] * 9, "a<|user|>", "b<|user|>"])
    assert chat_format(tokenizer).reply(tokenizer.encode("a<|user|>")).message["content"] == "a"


@pytest.mark.parametrize(
    ("turn", "ending", "reply"),
    [
        ("{{ m.role }}: {{ m.content }};", "assistant:", " {}"),
        ("### {{ m.role }} ###{{ m.content }}|", "### assistant ###", "{}"),
        ("<{{ m.role[0] }}>{{ m.content }}</{{ m.role[0] }}>", "{{ '<a>' if add_generation_prompt }}", "{}</a>"),
    ],
)
def test_the_header_of_another_reply_is_never_trained(turn, ending, reply):
    tokenizer = for_template(f"{{% for m in messages %}}{turn}{{% endfor %}}{ending}")
    _, replies = trained(tokenizer, [user("q"), assistant("a"), user("q"), assistant("b")])
    assert replies == [reply.format(text) + tokenizer.eos_token for text in "ab"]


def test_history_that_depends_on_the_reply_is_never_trained():
    template = (
        "{{ 'Long.' if messages[-1].content == 'long' }}"
        "{% for m in messages %}<|open|>{{ m.content }}<eos>{% endfor %}{{ '<|open|>' if add_generation_prompt }}"
    )
    with pytest.raises(ValueError, match=r"rewrites what precedes messages\[1\]"):
        chat_format(for_template(template)).sequences([user("q"), assistant("long")])


@pytest.mark.parametrize("form", ["%d %b %Y", "%A, %B %-d at %H:%M, 100%% %Y年", ""])
@pytest.mark.parametrize("start", ["\n", "  {% if true %} {% endif %}"])
def test_a_template_writes_the_given_date_as_todays(form, start):
    def prompt(today, **options):
        template = f"{start}{{% macro day() %}}{{{{ {today} }}}}{{% endmacro %}}{{{{ day() + messages[0].content }}}}"
        return chat_format(for_template(template), **options).prompt([user("q")])

    date = datetime.date(2024, 2, 9)
    assert prompt(f"strftime_now('{form}')", date=date) == prompt(f"'{date.strftime(form)}'")


def test_a_format_can_be_copied_for_another_process():
    chat = chat_format(for_template(DROPS_REASONING), template_arguments={"enable_thinking": False})
    assert chat.sequences(talk(1)) == copy.deepcopy(chat).sequences(talk(1))


def test_think_max_goes_before_the_first_message():
    chat = chat_format(for_template(DROPS_REASONING), prose=Prose(think_max="Think."))
    assert chat.prompt([user("q")], effort="max") == chat.prompt([user("Think.\n\nq")], effort="high")


@pytest.mark.parametrize(
    ("template", "text", "reasoning", "content", "count"),
    [
        (DROPS_REASONING, "<think>\nrs\n</think>\n\nx<|close|>", "rs", "x", 4),
        (DROPS_REASONING, "x<tool_response>", "", "x<tool_response>", 0),
        (OPENS_REASONING, "rs</think>x<eos>", "rs", "x", 2),
        (NUMBERS_TURNS, "<think>rs</think>x<bos>", "rs", "x", 2),
        (NUMBERS_TURNS, "", "", "", 0),
    ],
)
def test_a_reply_is_read(template, text, reasoning, content, count):
    tokenizer = for_template(template)
    message, reasoning_tokens = chat_format(tokenizer).reply(tokenizer.encode(text))
    assert (message["reasoning_content"], message["content"], reasoning_tokens) == (reasoning, content, count)


def test_a_spelled_tag_does_not_close_the_reasoning():
    chat = chat_format(tokenizer := for_template(DROPS_REASONING))
    with pytest.raises(ValueError, match="reasoning is not closed"):
        chat.reply([*tokenizer.encode(THINK), *chat.completion(f"r{END_THINK}a")])
    with pytest.raises(ValueError, match="follows the end token"):
        chat.reply(tokenizer.encode("a<|close|>b"))


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda chat: chat.prompt([user("q")], TOOLS), "no place for tools"),
        (lambda chat: chat.prompt("text", TOOLS), "tools need a prompt that is a list"),
        (lambda chat: chat.sequences(tool_loop(1)), "would drop the tool calls"),
        (lambda chat: chat.prompt(tool_loop(1)[:-1]), "would drop the tool calls"),
        (lambda chat: chat.prompt([{"role": "user", "text": "q"}]), "needs content"),
        (lambda chat: chat.prompt([user([{"type": "image_url"}])]), "only text is supported"),
        (lambda chat: chat.sequences(talk(1), effort="high"), "would drop the reasoning"),
        (lambda chat: chat.sequences([user("q", task="query"), assistant("a")]), "would drop the Quick Instruction"),
        (lambda chat: chat.sequences([user("q")]), "no assistant message to train"),
        (lambda chat: chat.sequences([assistant("a")]), "reply to nothing"),
        (lambda chat: chat.tool_results([result("1")]), "writes no tool calls"),
    ],
)
def test_what_a_template_cannot_do_is_refused(use, cause):
    with pytest.raises(ValueError, match=cause):
        use(chat_format(tiny_tokenizer()))


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "gptoss", "glm4moe", "deepseek_r1_distill", "nemotron_3_nano", "mistral_large_4"]
)
def test_the_templates_of_reasoning_models_as_trl_ships_them(name):
    trl = importlib.util.find_spec("trl")
    if not trl or not (path := Path(trl.origin).parent / f"chat_templates/{name}.jinja").exists():
        pytest.skip(f"needs a release of trl with the template {name}")
    chat = chat_format(tokenizer := for_template(path.read_text("utf-8")))
    messages = [each | {"thinking": each.get("reasoning_content")} for each in talk(10)]
    for effort in ("high", "none"):
        read = [
            chat.reply(tokenizer.encode(each), effort).message for each in trained(tokenizer, messages, None, effort)[1]
        ]
        expected = [(f"r{turn}" if effort == "high" else "", f"a{turn}") for turn in range(10)]
        assert [(each["reasoning_content"], each["content"]) for each in read] == expected
