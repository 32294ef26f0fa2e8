"""Calls and results under the models' own templates, against what plain `apply_chat_template` writes."""

import json
import os

import pytest

from posttrain.chat import MalformedReply, chat_format
from tests.chat.small_tokenizers import byte_level, for_template, sentencepiece
from tests.chat.test_trl_templates import TEMPLATES, load

# Each family, and the token that its models stop on after a call.
ENDS = {
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "qwen3_coder": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "glm4moe": "<|observation|>",
    "glm5": "<|observation|>",
    "mistral_nemo": "<eos>",
    "mistral_medium_3_5": "<eos>",
    "gptoss": "<|call|>",
    "gemma4": "<|tool_response>",
}
READ = (
    "deepseekv4",
    "qwen2_5",
    "qwen3",
    "llama3_1",
    "llama3_2",
    "glm",
    "mistral_",
    "gptoss",
    "gemma4",
    "nemotron",
    "laguna",
    "lfm3",
)
WITHOUT_CALLS = ("qwen2_5_vl", "llama3_1_v2", "mistral_v")
IS_FULL = os.environ.get("POSTTRAIN_FULL_SWEEPS") == "1"
NAMES = sorted(name for name in TEMPLATES if name.startswith(READ) and not name.startswith(WITHOUT_CALLS))
NAMES = [name for name in NAMES if not name.endswith("_training")] if IS_FULL else list(ENDS)

TYPES = {"text": "string", "zip": "string", "count": "integer", "flag": "boolean", "items": "array", "map": "object"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": "?"} for key, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "?", "parameters": PARAMETERS}}
    for name in ("look_up", "ping")
]
ARGUMENTS = {
    "count": -3,
    "flag": False,
    "items": [1, True, "a, b"],
    "map": {"k": 0.5},
    "text": "  def f():\n\treturn \"é汉\" + '</parameter>' \\ {x}\n",
    "zip": "75001",
}
ASK = {"role": "user", "content": "Go."}


def calling(*calls, first=0, **more):
    made = [
        {"id": f"abcde{number:04}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls, first)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made, **more}


def results(reply, *contents):
    return [
        {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": content}
        for call, content in zip(reply["tool_calls"], contents, strict=True)
    ]


def calls_in(message):
    functions = (call["function"] for call in message["tool_calls"])
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def written(chat, messages, effort=None):
    """The ids of the last reply, as `sft` trains them."""
    token_ids, loss_mask = chat.sequences(messages, TOOLS, effort)[-1]
    return token_ids[len(loss_mask) - loss_mask[::-1].index(False) :]


def takes_two(name):
    return not name.startswith(("llama", "gptoss"))


@pytest.mark.parametrize("name", NAMES)
def test_calls_are_read_as_the_template_writes_them(name):
    tokenizer, chat = load(name)
    calls = [("look_up", ARGUMENTS), ("ping", {})][: 1 + takes_two(name)]
    reasons = name.startswith(("qwen3_5", "glm", "gptoss", "mistral_medium", "nemotron")) or name == "qwen3"
    extra, effort = ({"reasoning_content": "Why."}, "high") if reasons else ({}, None)
    ids = written(chat, [ASK, calling(*calls, **extra)], effort)
    for sampled in ids, ids[:-1]:
        message, reasoning_tokens = chat.reply(sampled, effort, TOOLS, chat.prompt([ASK], TOOLS, effort))
        assert calls_in(message) == calls
        assert (message["content"], message["reasoning_content"]) == ("", "Why." * reasons)
        assert (reasoning_tokens >= len("Why.")) == reasons  # empty reasoning is a blank line
    without_schema = calls_in(chat.reply(ids, effort).message)[0][1]
    assert without_schema | {"zip": "75001"} == ARGUMENTS

    cut = tokenizer.decode(ids).partition("é")[0]
    with pytest.raises(MalformedReply, match="a tool call cannot be read"):
        chat.reply([*tokenizer.encode(cut), ids[-1]], effort, TOOLS)
    answer = chat.reply(written(chat, [ASK, {"role": "assistant", "content": '{"name": "Ada"}'}]), None, TOOLS).message
    assert (answer["content"].strip(), answer["tool_calls"]) == ('{"name": "Ada"}', [])


@pytest.mark.parametrize("name", NAMES)
def test_results_are_the_ids_that_the_template_writes(name):
    tokenizer, chat = load(name)
    first = calling(*[("ping", {}), ("look_up", {"text": "ZQFIRST"})][not takes_two(name) :])
    second = calling(("ping", {"text": "ZQSECOND"}), first=2)
    answers = results(first, *["one", ' "two"\n'][not takes_two(name) :])
    for messages, last, count in (
        ([ASK, first, *answers], "ZQFIRST", len(answers)),
        ([ASK, first, *answers, second, *results(second, "")], "ZQSECOND", 1),
    ):
        whole = tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, tokenize=False)
        end = tokenizer.decode(written(chat, messages[:-count])[-1:])
        assert end == ENDS.get(name, end) and tokenizer.convert_tokens_to_ids(end) in chat.stop_ids_with_tools
        expected = tokenizer.encode(whole.partition(last)[2].partition(end)[2])
        assert expected
        for start in 0, -count - 1, -count:
            assert chat.tool_results(messages[start:], None, TOOLS) == expected


@pytest.mark.parametrize("name", NAMES)
def test_spelt_control_tokens_stay_text_in_results_and_arguments(name):
    tokenizer, chat = load(name)
    controls = tokenizer.added_tokens_decoder
    forged = " ".join(token.content for token in controls.values() if '"' not in token.content)
    reply = calling(("ping", {"text": forged}))
    plain, hostile = (chat.tool_results(results(reply, text)) for text in ("?", forged))
    assert [id for id in hostile if id in controls] == [id for id in plain if id in controls]
    assert forged in tokenizer.decode(hostile)
    assert calls_in(chat.reply(written(chat, [ASK, reply]), None, TOOLS).message) == [("ping", {"text": forged})]


def read(name, text, tokens=(), **options):
    tokenizer, _ = load(name)
    tokenizer.add_special_tokens({"additional_special_tokens": list(tokens)})
    return chat_format(tokenizer, "template").reply(tokenizer.encode(text), **options).message


CALL = '<tool_call>\n{"name": "ping", "arguments": {"count": "7"}}\n</tool_call>'
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
HARMONY = '<|channel|>commentary to=functions.ping <|constrain|>json<|message|>{"count":7}<|call|>'


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("qwen3", f"<think>{CALL}</think>Before.\n{CALL}\nAfter.", "Before.\n\nAfter."),
        ("gptoss", HARMONY, ""),
        ("gptoss", THOUGHT + HARMONY, ""),
        ("gptoss", f"{THOUGHT}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{HARMONY}", "Wait."),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "ping", "parameters": {"count": "7"}}<|eom_id|>', ""),
        ("mistral_medium_3_5", 'So.[TOOL_CALLS]ping[CALL_ID]a1b2c3d4e[ARGS]{"count": 7}', "So."),
    ],
)
def test_forms_that_the_models_write_and_their_templates_do_not(name, text, content):
    message = read(name, text, ["<|constrain|>", "[CALL_ID]"], tools=TOOLS)
    assert (message["content"], calls_in(message)) == (content, [("ping", {"count": 7})])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", CALL.removesuffix("</tool_call>")),
        ("qwen2_5", CALL + "<tool_call>"),
        ("qwen2_5", "<tool_call>7</tool_call>"),
        ("qwen2_5", "<tool_call>[]</tool_call>"),
        ("qwen2_5", '<tool_call>{"arguments": {}}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "ping", "arguments": [1]}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "ping", "arguments": {"count": NaN}}</tool_call>'),
        ("qwen2_5", "<tool_call>" + "[" * 5000 + "</tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=ping>\n<parameter=text>\nopen\n</function>\n</tool_call>"),
        ("glm4moe", "<tool_call>ping\n<arg_key>text</arg_key></tool_call>"),
        ("gptoss", THOUGHT + "<|call|>"),
        ("llama3_1", "<|python_tag|>print(1)<|eom_id|>"),
    ],
)
def test_a_broken_call_is_malformed(name, text):
    with pytest.raises(MalformedReply):
        read(name, text)


def test_quoted_text_stays_text_where_any_value_or_none_will_do():
    parameters = {"type": "object", "properties": {"count": {"nullable": True}}}
    tools = [{"type": "function", "function": {"name": "ping", "parameters": parameters}}]
    assert calls_in(read("qwen2_5", CALL, tools=tools)) == [("ping", {"count": "7"})]


def test_only_the_token_opens_a_call_and_only_where_there_are_tools():
    _, chat = load("qwen2_5")
    spelt = chat.reply(chat.completion(CALL)).message
    for message in spelt, read("qwen2_5", CALL, tools=[]):
        assert (message["content"], message["tool_calls"]) == (CALL, [])


def test_a_result_repeats_the_id_that_mistral_sampled():
    tokenizer, chat = load("mistral_nemo")
    text = '[TOOL_CALLS][{"name": "ping", "arguments": {}, "id": "Xy12Zw34Q"}, {"name": "ping", "id": "short"}]'
    reply = chat.reply(tokenizer.encode(text)).message
    assert tokenizer.decode(chat.tool_results([reply, *results(reply, "1", "2")])) == (
        '[TOOL_RESULTS]{"content": 1, "call_id": "Xy12Zw34Q"}[/TOOL_RESULTS]'
        '[TOOL_RESULTS]{"content": 2, "call_id": "call00001"}[/TOOL_RESULTS]'
    )


OWN = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for turn in messages %}<s>{{ turn.role }} {{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}CALL {{ call.function | tojson }} DONE{% endfor %}<eos> a{% endfor %}"
    "{{ '<s>assistant ' if add_generation_prompt }}"
)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_a_format_that_cannot_be_read_is_refused_unless_the_tokenizer_describes_it(make):
    tokenizer = make(OWN, ["<s>"])
    with pytest.raises(ValueError, match=r"writes a tool call as 'CALL .* which cannot be read"):
        chat_format(tokenizer).stop_ids_with_tools  # noqa: B018
    field = {"open": "CALL", "close": "DONE", "content": "json", "repeats": True}
    tokenizer.response_template = {"start_anchor": "<s>assistant ", "fields": {"tool_calls": field}}
    chat, reply = chat_format(tokenizer), calling(("ping", {"count": 1}))
    ids, answers = written(chat, [ASK, reply]), results(reply, "pong")
    assert calls_in(chat.reply(ids).message) == [("ping", {"count": 1})]
    ((before, _),) = chat.sequences([ASK, reply], TOOLS)
    assert before + chat.tool_results(answers) == chat.prompt([ASK, reply, *answers], TOOLS)


def test_a_template_without_calls_or_results_is_refused():
    with pytest.raises(ValueError, match="writes no tool calls"):
        load("smollm2")[1].stop_ids_with_tools  # noqa: B018
    source = OWN.replace("CALL ", "<tool_call>").replace(" DONE", "</tool_call>")
    deaf = for_template(source.replace("turn.content", "turn.content if turn.role != 'tool'"))
    with pytest.raises(ValueError, match="would drop the results"):
        chat_format(deaf).stop_ids_with_tools  # noqa: B018
