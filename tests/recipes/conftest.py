import pytest

from posttrain.recipes import DistillConfig, GRPOConfig, SFTConfig, add_tokens
from posttrain.training.run import Run
from tests.saved_models import save_tiny

PROMPTS = [
    {"prompt": "one two"},
    {"prompt": [{"role": "user", "content": "Three?"}], "teacher": "a"},
    {"prompt": "four, and a longer one", "teacher": {"a": 0.25, "b": 2.0}},
    {"prompt": "5", "teacher": "b"},
    {"prompt": "six 6"},
]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {
        "student": save_tiny(root / "student", seed=0, tie_word_embeddings=True, initializer_range=0.1),
        "moe": save_tiny(root / "moe", "qwen3_moe", seed=5),
        "a": save_tiny(root / "a", seed=1, vocab_size=160),
        "b": save_tiny(root / "b", "granitemoe", seed=2, hidden_size=32),
    }


@pytest.fixture
def config(models, tmp_path):
    """Makes the config of a small run, into a named folder."""

    def make(out="run", **changes):
        settings = {"student": models["student"], "teachers": {name: models[name] for name in "ab"}, "prompts": PROMPTS}
        settings |= {"steps": 3, "batch_size": 4, "max_new_tokens": 12, "lr": 1e-3, "dtype": "float32", "device": "cpu"}
        return DistillConfig(out=tmp_path / out, **settings | changes)

    return make


@pytest.fixture(scope="session")
def v4_model(tmp_path_factory):
    """With the control tokens of DeepSeek-V4's format."""
    root = tmp_path_factory.mktemp("v4")
    return add_tokens(save_tiny(root / "plain", initializer_range=0.1, max_position_embeddings=4096), root / "model")


def vowels(completion):
    return sum(letter in "aeiouAEIOU" for letter in completion) / 3


@pytest.fixture
def grpo_config(models, tmp_path):
    def make(out="run", **changes):
        settings = {"student": models["student"], "prompts": PROMPTS, "rewards": [vowels], "device": "cpu"}
        settings |= {"steps": 3, "batch_size": 6, "group_size": 3, "max_new_tokens": 12, "lr": 1e-3}
        return GRPOConfig(out=tmp_path / out, **settings | changes)

    return make


def conversation(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


CONVERSATIONS = [
    {"messages": conversation("Hi", "Hello!")},
    {"messages": [{"role": "system", "content": "Be brief"}, *conversation("1+1?", "2", "And <end> 2+2?", "4")]},
    {"prompt": "one two", "completion": " three"},
    {"prompt": conversation("a", "b", "c"), "completion": "d"},
    {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}]},
]


@pytest.fixture
def sft_config(models, tmp_path):
    def make(out="run", **changes):
        settings = {"student": models["student"], "data": CONVERSATIONS, "device": "cpu"}
        return SFTConfig(out=tmp_path / out, **settings | {"steps": 3, "batch_size": 4, "lr": 1e-3} | changes)

    return make


@pytest.fixture
def seen(monkeypatch):
    """Every batch of samples that a run trains on."""
    batches, distribute = [], Run.distribute_steps

    def watched(run, samples, *arguments, **options):
        batches.extend([] if run._is_evaluating else [samples])
        return distribute(run, samples, *arguments, **options)

    monkeypatch.setattr(Run, "distribute_steps", watched)
    return batches
