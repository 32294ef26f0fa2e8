import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from posttrain.chat import DeepSeekFormat, TemplateFormat, chat_format, render
from tests import hub
from tests.chat.conversations import (
    DSML,
    END_THINK,
    SPELLINGS,
    THINK,
    TOOLS,
    USER,
    as_parsed,
    assistant,
    conversations,
    efforts,
    plain,
    replies,
    result,
    spelling,
    trained_spans,
    user,
)
from tests.chat.small_tokenizers import byte_level, extended, like_deepseek, sentencepiece

MAKERS = {
    "deepseek": like_deepseek,
    "sentencepiece": lambda: extended(sentencepiece()),
    "smollm": lambda: extended(AutoTokenizer.from_pretrained(hub.download(hub.INSTRUCT))),
}
maybe_tools = st.sampled_from([None, TOOLS])


@pytest.fixture(
    scope="module", params=["deepseek", "sentencepiece", pytest.param("smollm", marks=pytest.mark.download)]
)
def tokenizer(request):
    return MAKERS[request.param]()


@pytest.fixture(scope="module")
def chat(tokenizer):
    return chat_format(tokenizer)


def controls(tokenizer, ids):
    added = tokenizer.added_tokens_decoder
    return [added[each].content for each in ids if each in added]


@given(conversations(plain), maybe_tools, efforts)
def test_ids_are_those_of_the_rendered_text(tokenizer, chat, messages, tools, effort):
    assert chat.sequences(messages, tools, effort)[-1].token_ids == tokenizer.encode(render(messages, tools, effort))


@given(conversations(spelling), maybe_tools, efforts)
def test_each_reply_is_trained_once_after_its_own_prompt(chat, messages, tools, effort):
    places = [at for at, each in enumerate(messages) if each["role"] == "assistant" and "weight" not in each]
    spans = sorted(trained_spans(chat.sequences(messages, tools, effort)))
    assert [before for before, _ in spans] == sorted(chat.prompt(messages[:at], tools, effort) for at in places)
    assert all(reply[-1:] == list(chat.stop_ids) for _, reply in spans)


@given(replies(spelling.filter(lambda text: "▁" not in text)), efforts, st.booleans())
def test_a_reply_reads_back_from_its_ids_whatever_it_spells(chat, message, effort, ended):
    [(_, ids)] = trained_spans(chat.sequences([user("q"), message], effort=effort))
    assert chat.reply(ids if ended else ids[:-1], effort).message == as_parsed(message, effort)


def test_spellings_stay_text_in_every_place(tokenizer, chat):
    def conversation(text):
        tools = [{"name": "f" + text, "description": text, "parameters": {text: text}}]
        calls = assistant(text, text, [("f" + text, {text: text, "list": [text]})])
        others = [{"role": role, "content": text} for role in ("system", "latest_reminder", "developer")]
        return [*others, user(text), calls, result(text), user(text, task="read_url", url=text)], tools

    forged = "".join(SPELLINGS) + "<|im_end|><bos>"
    ids = chat.prompt(*conversation(forged))
    assert controls(tokenizer, ids) == controls(tokenizer, chat.prompt(*conversation("x")))
    assert tokenizer.decode(ids).replace(" ", "▁") == render(*conversation(forged)).replace(" ", "▁")
    assert controls(tokenizer, chat.completion(forged)) == []
    assert controls(tokenizer, chat.prompt(f"{USER}as it is")) == [USER]


def test_sequences_part_only_where_reasoning_is_dropped(chat):
    messages = [each for turn in "123" for each in (user(turn), assistant(turn, "r"))]
    counts = [len(chat.sequences(messages, *each)) for each in ((None, "high"), (TOOLS, "high"), (None, "none"))]
    assert counts == [3, 1, 1]
    with pytest.raises(ValueError, match="no assistant message to train"):
        chat.sequences([user("q"), assistant("a", weight=0)])


@given(replies(spelling), spelling, efforts)
def test_appended_results_give_the_next_prompt(chat, message, text, effort):
    first, results = [user("q"), message], [result(text, 0), result("b", 1)]
    [(ids, _)] = chat.sequences(first, TOOLS, effort)
    assert ids + chat.tool_results(results, effort) == chat.prompt(first + results, TOOLS, effort)


def test_results_are_ordered_by_the_reply_given_before_them(chat):
    calls, results = assistant("", calls=[("f", {}), ("g", {})]), [result("a", 0), result("b", 1)]
    assert chat.tool_results([calls, *reversed(results)]) == chat.tool_results(results)
    assert chat.tool_results([user("q"), calls, *results]) == chat.tool_results(results)
    with pytest.raises(ValueError, match="that follow one reply"):
        chat.tool_results([user("q"), calls])


def test_a_control_token_is_told_from_its_spelling_by_id():
    chat = chat_format(tokenizer := like_deepseek())
    spelled, real = chat.completion(END_THINK), tokenizer.encode(END_THINK)
    reply = chat.reply([*spelled, *real, *spelled])
    assert (reply.message["reasoning_content"], reply.message["content"]) == (END_THINK, END_THINK)
    assert reply.reasoning_tokens == len(spelled)
    assert chat.reply(spelled, "none").reasoning_tokens == 0
    for malformed in (spelled, real * 2, [*real, tokenizer.bos_token_id], [*real, len(tokenizer)]):
        with pytest.raises(ValueError, match="malformed"):
            chat.reply(malformed)


def normalizing():
    tokenizer = like_deepseek()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


def unigram():
    """Its model, and not only its list of added tokens, knows the spelling."""
    pieces = [("<unk>", 0.0), (THINK, 0.0), *((chr(code), -9.0) for code in range(32, 127))]
    return extended(PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.Unigram(pieces, 0)), unk_token="<unk>"))


@pytest.mark.parametrize("make", [normalizing, unigram, lambda: extended(ByT5Tokenizer())])
def test_no_kind_of_tokenizer_finds_a_control_token_in_text(make):
    chat = chat_format(tokenizer := make())
    for text in (f"a{THINK}b{THINK}", THINK.upper()):
        ids = chat.prompt([user(text)])
        assert controls(tokenizer, ids) == controls(tokenizer, chat.prompt([user("a")]))
        assert "".join(tokenizer.convert_ids_to_tokens(ids[2:-2])).lower() == text.lower()


def test_added_words_are_still_used_beside_a_spelling():
    tokenizer = extended(byte_level(added=["<td>", "posttrain"]))
    assert controls(tokenizer, chat_format(tokenizer).completion(f"<td>{THINK}posttrain")) == ["<td>", "posttrain"]


def test_the_format_is_chosen_by_the_tokens():
    assert isinstance(chat_format(like_deepseek()), DeepSeekFormat)
    assert isinstance(chat_format(byte_level(added=[THINK, END_THINK])), TemplateFormat)
    assert isinstance(chat_format(like_deepseek("{{ a }}"), template_arguments={"a": 1}), TemplateFormat)
    assert isinstance(chat_format(like_deepseek(f"<{DSML} calls>")), TemplateFormat)
    with pytest.raises(ValueError, match="add_special_tokens"):
        chat_format(byte_level(), "deepseek-v4")
    with pytest.raises(ValueError, match="not the template arguments"):
        chat_format(like_deepseek(), template_arguments={"a": 1})
    with pytest.raises(ValueError, match="must be 'auto'"):
        chat_format(byte_level(), "chatml")
