import json
from copy import deepcopy

import pytest
import torch

from posttrain.rollout import LocalEngine, Request, RolloutClient
from tests.tiny_models import tiny_model

REQUESTS = [Request("a", [3, 4, 5], 4)]


def generate(model, folder, **options):
    with RolloutClient(LocalEngine(model, **options), folder) as client:
        return client.generate(REQUESTS)[0].token_ids


def moved(model, by, name=""):
    """A copy whose weights have moved by this share of their size."""
    model = deepcopy(model)
    model.config.name_or_path = name
    for weight in model.parameters():
        weight.data += by * weight.std().detach() * torch.randn_like(weight)
    return model


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (lambda model: tiny_model("llama"), "nothing in common"),
        (lambda model: tiny_model("gpt2"), "were llama 2 64, and are now gpt2"),
        (lambda model: moved(model, 0.002, "a-specialist"), "this is a-specialist"),
    ],
)
def test_a_log_refuses_another_model_until_it_is_empty(tmp_path, other, reason):
    tokens = generate(model := tiny_model("llama"), tmp_path)
    with pytest.raises(ValueError, match=f"sampled from another model: .*{reason}"):
        generate(second := other(model), tmp_path)
    assert generate(model, tmp_path) == tokens
    with RolloutClient(LocalEngine(second), tmp_path) as client:
        client.release(["a"])
        assert client.generate(REQUESTS)[0].token_ids == generate(second, tmp_path / "own")


def test_later_weights_of_the_same_model_resume(tmp_path):
    tokens = generate(model := tiny_model("llama"), tmp_path)
    model = moved(model, 0.3)
    assert generate(model, tmp_path) == tokens
    assert generate(moved(model, 0, "a-copy").bfloat16(), tmp_path) == tokens
    assert generate(moved(model, 0.3, "checkpoint-2"), tmp_path, policy_version=1) == tokens


def test_a_log_without_a_record_of_its_model_opens_and_a_newer_record_is_refused(tmp_path):
    tokens = generate(tiny_model("llama"), tmp_path)
    (record := tmp_path / "model.json").unlink()
    model = tiny_model("llama")
    assert generate(model, tmp_path) == tokens
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 2}))
    with pytest.raises(ValueError, match="has format 2"):
        generate(model, tmp_path)
