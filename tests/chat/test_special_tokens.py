import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from posttrain.chat import DeepSeekFormat, Prose, add_special_tokens, chat_format, parse, render
from tests import hub
from tests.chat.conversations import (
    END,
    SPELLINGS,
    THINK,
    TOOLS,
    as_parsed,
    assistant,
    conversations,
    efforts,
    spelling,
    trained_spans,
    user,
)
from tests.chat.small_tokenizers import byte_level
from tests.tiny_models import tiny_model

PROSE = Prose(tools="{{ a }} {% b %} \"'\\\r\n\t🙂 {tool_schemas}\n", think_max="{# Think. #}")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    add_special_tokens(tokenizer := byte_level("{{ messages }}"), prose=PROSE)
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return AutoTokenizer.from_pretrained(folder)


def test_a_saved_tokenizer_has_the_format_and_its_prose(saved):
    chat = chat_format(saved)
    assert isinstance(chat, DeepSeekFormat)
    assert chat.stop_ids == (saved.eos_token_id,)
    assert saved.decode(chat.prompt([user("q")], TOOLS, "max")) == render([user("q")], TOOLS, "max", prose=PROSE)


@given(conversations(spelling), st.sampled_from([None, TOOLS]), efforts)
def test_plain_transformers_renders_the_same_text(saved, messages, tools, effort):
    for conversation, for_reply in ((messages, False), ([*messages, user("q")], True)):
        text = saved.apply_chat_template(
            conversation, tools=tools, reasoning_effort=effort, add_generation_prompt=for_reply, tokenize=False
        )
        assert text == render(conversation, tools, effort, prose=PROSE)


def test_a_reply_decoded_without_special_tokens_still_parses(saved):
    message = assistant("a", "r", [("f", {"x": 1})])
    [(_, reply)] = trained_spans(chat_format(saved).sequences([user("q"), message]))
    assert parse(saved.decode(reply, skip_special_tokens=True)) == as_parsed(message)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("spare", [0, 5, 40])
def test_new_rows_are_distinct_and_leave_the_model_as_it_was(tmp_path, tied, spare):
    tokenizer = byte_level(added=[THINK])
    size, ids = len(tokenizer), torch.arange(40)[None]
    model = tiny_model("llama", vocab_size=size + spare, tie_word_embeddings=tied)
    before = model(ids).logits[..., :size]
    assert add_special_tokens(tokenizer, model) == [each for each in SPELLINGS if each != THINK]
    weight = model.get_input_embeddings().weight.clone()
    assert add_special_tokens(tokenizer, model) == []

    model.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(model.get_input_embeddings().weight, weight)
    assert len(weight) == max(size + spare, len(tokenizer))
    assert (model.get_output_embeddings().weight is model.get_input_embeddings().weight) == tied
    assert model.generation_config.eos_token_id == model.config.eos_token_id == tokenizer.convert_tokens_to_ids(END)
    assert len(weight[size : len(tokenizer)].unique(dim=0)) == len(tokenizer) - size
    after = model(ids).logits
    torch.testing.assert_close(after[..., :size], before)
    assert (after[..., size : len(tokenizer)].amax(-1) < before.amax(-1)).all()


def test_a_vocabulary_without_letters_is_extended():
    core = Tokenizer(models.WordLevel({str(number): number for number in range(20)}))
    tokenizer, model = PreTrainedTokenizerFast(tokenizer_object=core), tiny_model("llama", vocab_size=20)
    add_special_tokens(tokenizer, model)
    assert len(model.get_input_embeddings().weight.unique(dim=0)) == len(tokenizer) == 35


@pytest.mark.download
def test_a_real_model_gives_the_new_tokens_almost_no_probability():
    folder = hub.download(hub.INSTRUCT)
    tokenizer, model = (
        AutoTokenizer.from_pretrained(folder),
        AutoModelForCausalLM.from_pretrained(folder, dtype="float32"),
    )
    size = len(tokenizer)
    add_special_tokens(tokenizer, model)
    with torch.no_grad():
        probabilities = model(**tokenizer("The user did not think of a title.", return_tensors="pt")).logits.softmax(-1)
    assert probabilities[..., size:].sum(-1).max() < 1e-3
