import pytest
import torch

from posttrain.chat import QuickTask, chat_format, quick_example, quick_instructions, quick_prompts, render
from posttrain.rollout import LocalEngine, Request
from tests.chat.conversations import (
    ASSISTANT,
    BEGIN,
    END,
    END_THINK,
    THINK,
    TOOLS,
    USER,
    assistant,
    trained_spans,
    user,
)
from tests.chat.small_tokenizers import byte_level, like_deepseek
from tests.tiny_models import tiny_model

TOKENIZER = like_deepseek()
CHAT = chat_format(TOKENIZER)
MESSAGES = [user("Is it true? " * 15 + "See https://a.org/x."), assistant("Yes.", "Hm.")]


def token(name):
    return f"<\uff5c{name}\uff5c>"


def engine_for(architecture, device="cpu"):
    return LocalEngine(tiny_model(architecture, vocab_size=len(TOKENIZER)).to(device))


def test_each_task_has_its_place():
    stem = f"{BEGIN}{USER}q"
    prompts = quick_prompts(CHAT, [user("q"), assistant("a", "r")], urls=["u", "v"])
    assert {task: TOKENIZER.decode(ids) for task, ids in prompts.items()} == {
        QuickTask("action"): stem + ASSISTANT + THINK + token("action"),
        **{QuickTask(name): stem + token(name) for name in ("query", "authority", "domain")},
        **{QuickTask("read_url", url): stem + token("extracted_url") + url + token("read_url") for url in "uv"},
        QuickTask("title"): f"{stem}{ASSISTANT}{THINK}r{END_THINK}a{END}{token('title')}",
    }
    assert [task.name for task in quick_prompts(CHAT, [user("q")])] == ["action", "query", "authority", "domain"]


def test_urls_are_found_in_the_last_user_message():
    text = "(https://a.org/x), [b](http://b.org/Y_(z)) or https://c.org/?q=1&r=2. 看https://d.cn/路径。again https://a.org/x"
    found = [task.url for task in quick_prompts(CHAT, [user("http://old"), assistant("a"), user(text)], ["read_url"])]
    assert found == ["https://a.org/x", "http://b.org/Y_(z)", "https://c.org/?q=1&r=2", "https://d.cn/路径"]


@pytest.mark.parametrize(("tools", "effort"), [(None, "high"), (None, "none"), (TOOLS, "max")])
def test_an_example_trains_the_answer_alone_after_the_prompt_of_its_task(tools, effort):
    messages = [user("before"), assistant("earlier", "r"), *MESSAGES]
    for task, prompt in quick_prompts(CHAT, messages, tools=tools, effort=effort).items():
        example = quick_example(messages, task.name, "Search", task.url)
        assert trained_spans(CHAT.sequences(example, tools, effort)) == [(prompt, TOKENIZER.encode("Search" + END))]
        assert render(example[:-1], tools, effort) == TOKENIZER.decode(prompt)


@pytest.mark.parametrize("architecture", ["llama", "deepseek_v4", "lfm2"])
def test_answers_equal_separate_runs_and_share_one_prefill(architecture, hardware):
    engine = engine_for(architecture, hardware)
    answers = quick_instructions(engine, CHAT, MESSAGES, max_new_tokens=4)
    prompts = quick_prompts(CHAT, MESSAGES)
    assert len(answers) == 6
    for answer, (task, ids) in zip(answers, prompts.items(), strict=True):
        with torch.no_grad():
            logits = engine.model(torch.tensor([ids + answer.token_ids[:-1]], device=hardware), use_cache=False).logits
        assert (answer.task, answer.url) == task
        assert answer.token_ids == logits[0, len(ids) - 1 :].argmax(-1).tolist()
        assert answer.finished or len(answer.token_ids) == 4
    assert engine.statistics.computed_tokens < 1.5 * max(map(len, prompts.values()))
    assert not engine.pending


def test_an_answer_ends_at_the_end_token():
    engine = engine_for("llama")
    [cut] = quick_instructions(engine, CHAT, MESSAGES, ["query"], max_new_tokens=3)
    head = engine.model.get_output_embeddings().weight.data
    head[CHAT.stop_ids[0]] = head[cut.token_ids[2]] * 1.001
    [ended] = quick_instructions(engine, CHAT, MESSAGES, ["query"])
    assert (cut.finished, ended.finished) == (False, True)
    assert ended.token_ids == [*cut.token_ids[:2], *CHAT.stop_ids]
    assert ended.text == TOKENIZER.decode(cut.token_ids[:2])


def test_bad_calls_are_refused_and_leave_the_engine_as_it_was():
    engine = engine_for("llama")
    for chat, messages, tasks, cause in [
        (CHAT, MESSAGES, ["sing"], "task must be one of"),
        (CHAT, MESSAGES, "query", "must be lists"),
        (CHAT, MESSAGES[:1], ["title"], "needs a message with the role 'assistant'"),
        (CHAT, [user("q"), assistant("x" * 600)], None, "does not fit"),
        (chat_format(byte_level()), MESSAGES, None, "needs the deepseek-v4 format"),
    ]:
        with pytest.raises(ValueError, match=cause):
            quick_instructions(engine, chat, messages, tasks)
        assert not engine.pending
    engine.submit(Request("other", [1]))
    with pytest.raises(ValueError, match="under way"):
        quick_instructions(engine, CHAT, MESSAGES)
    assert engine.pending == 1
