import pytest

from posttrain.recipes import DistillConfig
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
