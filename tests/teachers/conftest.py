import pytest

from tests.saved_models import save_tiny


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Four teachers that differ in width, padding, tying, sharding and what they do to their logits."""
    root = tmp_path_factory.mktemp("teachers")
    return {
        "a": save_tiny(root / "a", seed=1),
        "b": save_tiny(root / "b", seed=2, hidden_size=32, vocab_size=160, tie_word_embeddings=True),
        "c": save_tiny(root / "c", "granitemoe", seed=3, shard_size="40KB"),
        "d": save_tiny(root / "d", "gemma3_text", seed=4, final_logit_softcapping=2.0),
    }
