"""Every chat template that TRL ships, against what plain `apply_chat_template` writes.

Each text in a conversation is a word of its own, in capitals, so a search shows whether it reached the tokens.
"""

import datetime
import importlib.util
import json
import os
import re
from pathlib import Path

import pytest

from posttrain.chat import chat_format
from tests.chat.conversations import trained_spans
from tests.chat.small_tokenizers import for_template

TRL = importlib.util.find_spec("trl")
TEMPLATES = {path.stem: path for path in Path(TRL.origin).parent.glob("chat_templates/*.jinja")} if TRL else {}
SAMPLE = ["deepseek_r1_distill", "gemma4", "glm4moe", "gptoss", "idefics3", "llama3_2", "mistral_nemo", "qwen3"]
NAMES = sorted(TEMPLATES) if os.environ.get("POSTTRAIN_FULL_SWEEPS") == "1" else SAMPLE
WORD = re.compile(r"ZQ[A-Z]+")
OPEN_REASONING, CLOSING = re.compile(r"(<think>|<\|channel>thought)\s*\Z"), re.compile(r"</think>|<channel\|>")
NAMES_THE_PART = r"messages\[\d\]|tools\[\d\]|refuses these messages"

PARAMETERS = {"type": "object", "properties": {"ZQKEY": {"type": "string", "description": "ZQABOUT"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"{name}HELP", "parameters": PARAMETERS}}
    for name in ("ZQTIDE", "ZQMOON")
]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def reply(content, reasoning=None, calls=()):
    message = said("assistant", content)
    if reasoning:
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    if calls:
        message["tool_calls"] = [
            {"id": f"call0000{place}", "type": "function", "function": {"name": name, "arguments": {"ZQKEY": value}}}
            for place, (name, value) in enumerate(calls)
        ]
    return message


def result(content, place=0):
    return said("tool", content, tool_call_id=f"call0000{place}", name=TOOLS[place]["function"]["name"])


ASK, ANSWER, CALL = said("user", "ZQASK"), reply("ZQANSWER"), [("ZQTIDE", "ZQPIER")]
AGAIN = [said("user", "ZQAGAIN"), reply("ZQLAST")]
AWKWARD = " \n \"ZQONE\" <b>é&汉</b>\t\\ 'ZQTWO'\n\n"
CASES = {
    "two turns": [ASK, ANSWER, *AGAIN],
    "system": [said("system", "ZQRULE"), ASK, ANSWER, *AGAIN],
    "late system": [ASK, ANSWER, said("system", "ZQRULE"), *AGAIN],
    "two users": [ASK, *AGAIN],
    "awkward text": [said("user", AWKWARD), reply(AWKWARD.replace("ZQ", "ZQA"))],
    "reasoning": [ASK, reply("ZQANSWER", "ZQWHY"), AGAIN[0], reply("ZQLAST", "ZQHOW")],
    "call": [ASK, reply("", None, CALL), result("ZQRESULT"), ANSWER, *AGAIN],
    "awkward call": [ASK, reply("", None, [("ZQTIDE", AWKWARD)]), result(AWKWARD.replace("ZQ", "ZQR")), ANSWER],
    "reasoned call": [ASK, reply("", "ZQWHY", CALL), result("ZQRESULT"), reply("ZQANSWER", "ZQHOW")],
    "text beside a call": [ASK, reply("ZQBESIDE", None, CALL), result("ZQRESULT"), ANSWER],
    "two calls": [ASK, reply("", None, [*CALL, ("ZQMOON", "ZQBAY")]), result("ZQRESULT"), result("ZQFULL", 1), ANSWER],
}
# The tokens that the models' generation configs stop on, after an answer and after a call.
ENDS = {
    "cohere2": ("<|END_OF_TURN_TOKEN|>", None),
    "gemma3": ("<end_of_turn>", None),
    "gemma4": ("<turn|>", "<|tool_response>"),
    "glm4moe": ("<|user|>", "<|observation|>"),
    "glm5": ("<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|call|>"),
    "laguna": ("</assistant>", "</assistant>"),
    "llama3_1_v2": ("<|eot_id|>", None),
    "llama3_2": ("<|eot_id|>", "<|eot_id|>"),
    "phi3": ("<|end|>", None),
    "phi4_mini": ("<|end|>", None),
    "qwen3": ("<|im_end|>", "<|im_end|>"),
}


def words(value):
    return set(WORD.findall(json.dumps(value)))


def load(name):
    if name not in TEMPLATES:
        pytest.skip(f"needs a release of trl with the template {name}")
    tokenizer = for_template(TEMPLATES[name].read_text("utf-8"))
    return tokenizer, chat_format(tokenizer, "template")


class Oracle:
    def __init__(self, tokenizer, tools, **arguments):
        self.tokenizer, self.arguments, self.as_parts = tokenizer, {"tools": tools, **arguments}, False
        self.as_parts = "ZQASK" not in self.text([ASK], True)

    def text(self, messages, for_reply):
        """Empty if the template refuses."""
        if self.as_parts:
            messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=for_reply, **self.arguments
            )
        except Exception:
            return ""

    def writes_all(self, messages, place):
        """Whether the reply follows its prompt, and the two hold all that is new since the reply before."""
        prompt, whole = self.text(messages[:place], True), self.text(messages[: place + 1], False)
        start = max((at + 1 for at in range(place) if messages[at]["role"] == "assistant"), default=0)
        written = whole[len(prompt) :] if whole.startswith(prompt) else whole
        read = words([messages[start:place], self.arguments["tools"]])
        is_silenced = "thinking" in messages[place] and not whole.startswith(prompt)
        return bool(prompt) and read <= words(prompt) and words(messages[place]) <= words(written) and not is_silenced


def check(tokenizer, chat, oracle, messages):
    tools, places = oracle.arguments["tools"], [at for at, turn in enumerate(messages) if turn["role"] == "assistant"]
    try:
        spans = trained_spans(chat.sequences(messages, tools))
    except ValueError as error:
        assert not all(oracle.writes_all(messages, place) for place in places), error
        assert re.search(NAMES_THE_PART, str(error))
        return
    assert words([messages, tools]) <= words([tokenizer.decode(before + ids) for before, ids in spans])
    for place, (before, ids) in zip(places, spans, strict=True):
        prompt, whole = oracle.text(messages[:place], True), oracle.text(messages[: place + 1], False)
        trained, end = tokenizer.decode(ids[:-1]), tokenizer.decode(ids[-1:])
        assert before == tokenizer.encode(prompt)
        assert words(trained) == words(messages[place])
        assert [token for token in ids if token in chat.stop_ids] == ids[-1:]
        # Where a template rewrites the history, the same reply to a first question shows how it begins.
        first, alone = oracle.text([ASK], True), oracle.text([ASK, messages[place]], False)
        if whole.startswith(prompt):
            assert (whole[len(prompt) :] + end).startswith(trained + end)
        elif alone.startswith(first) and not OPEN_REASONING.search(prompt):
            assert (alone[len(first) :] + end).startswith(trained + end)
        else:  # the prompt opens or closes reasoning, which the template leaves out of a history
            assert CLOSING.split(trained)[-1].strip() in whole
            assert len(CLOSING.findall(trained)) == bool(OPEN_REASONING.search(prompt))


@pytest.mark.parametrize("name", NAMES)
def test_a_reply_is_trained_as_the_template_writes_it_or_the_row_is_refused(name):
    tokenizer, _ = load(name)
    for arguments in [{}, {"enable_thinking": True}] if "enable_thinking" in tokenizer.chat_template else [{}]:
        chat = chat_format(tokenizer, "template", template_arguments=arguments, date=datetime.date.today())
        for case, messages in CASES.items():
            check(tokenizer, chat, Oracle(tokenizer, TOOLS if "call" in case else None, **arguments), messages)


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_is_refused_just_where_the_template_drops_a_part(name):
    tokenizer, chat = load(name)
    for case, messages in CASES.items():
        if "reason" not in case:
            tools = TOOLS if "call" in case else None
            expected = Oracle(tokenizer, tools).text(messages[:-1], True)
            if words([messages[:-1], tools]) <= words(expected):
                assert chat.prompt(messages[:-1], tools) == tokenizer.encode(expected), case
            else:
                with pytest.raises(ValueError, match=NAMES_THE_PART):
                    chat.prompt(messages[:-1], tools)


@pytest.mark.parametrize("name", NAMES)
def test_other_spellings_give_what_their_equivalents_give(name):
    tokenizer, chat = load(name)

    def outcome(messages, tools=None):
        try:
            texts = [tokenizer.decode(ids) for ids, _ in chat.sequences(messages, tools)]
        except ValueError:
            return None
        assert words([messages, tools]) <= words(texts)
        return [re.sub(r"c(all0000|0000100)0", "", text) for text in texts]  # a call's id is made up

    system = outcome([said("system", "ZQRULE"), ASK, ANSWER])
    developer = outcome([said("developer", "ZQRULE"), ASK, ANSWER])
    assert developer == system or (developer and "developer" in tokenizer.chat_template)
    assert bool(outcome([said("system", "ZQRULE"), said("developer", "ZQMORE"), ASK, ANSWER])) == bool(system)
    turns = {"Human": "ZQASK", "function_call": '{"name": "ZQTIDE", "arguments": {"ZQKEY": "ZQPIER"}}'}
    turns |= {"observation": "ZQRESULT", "gpt": "ZQANSWER"}
    sharegpt = [{"from": speaker, "value": text} for speaker, text in turns.items()]
    assert outcome(sharegpt, TOOLS) == outcome(CASES["call"][:4], TOOLS)
    assert bool(outcome(sharegpt, [tool["function"] for tool in TOOLS])) == bool(outcome(sharegpt, TOOLS))
    in_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CASES["system"]]
    assert bool(outcome(in_parts)) == bool(outcome(CASES["system"]))
    with pytest.raises(ValueError, match=r"messages\[1\]: .* no role 'asistant'"):
        chat.sequences([ASK, said("asistant", "ZQANSWER"), *AGAIN])


@pytest.mark.parametrize("name", ENDS)
def test_a_reply_ends_on_the_token_that_the_model_stops_on(name):
    tokenizer, chat = load(name)
    answer, call = ENDS[name]
    messages, tools, expected = (CASES["call"], TOOLS, [call]) if call else (CASES["two turns"], None, [])
    ends = [tokenizer.decode(ids[-1:]) for _, ids in trained_spans(chat.sequences(messages, tools))]
    assert ends == [*expected, answer, answer]
