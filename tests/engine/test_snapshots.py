import copy
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open

from posttrain.rollout import Preempted, RolloutClient
from posttrain.rollout.local import LocalEngine, snapshots
from posttrain.rollout.local.weights import digest
from posttrain.rollout.request import Request
from tests.engine.driving import Transcript, assert_sampled_from, prompt
from tests.tiny_models import tiny_model

REQUEST = Request("../a\n\ud800", prompt(70), 6)


def suspended(model, folder):
    engine = LocalEngine(model)
    transcript = Transcript().submit(engine, [REQUEST]).step(engine, 3)
    engine.suspend(folder)
    assert not engine.pending
    return transcript


def resume(engine, folder, transcript, request=REQUEST):
    """How many tokens were restored. The rest of the sample must be right either way."""
    before = engine.statistics.restored_tokens
    engine.restore(folder)
    transcript = copy.deepcopy(transcript).submit(engine, [request]).finish(engine)
    assert_sampled_from(engine.model, [request], transcript, start=3)
    return engine.statistics.restored_tokens - before


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text", "deepseek_v4"])
def test_another_copy_of_the_model_goes_on_without_a_prefill(architecture, tmp_path):
    model = tiny_model(architecture)
    transcript = suspended(model, tmp_path / "caches")
    (path,) = (tmp_path / "caches").iterdir()
    with safe_open(path, "pt") as file:
        assert file.metadata()["format"] == snapshots.FORMAT
    engine = LocalEngine(copy.deepcopy(model))
    assert resume(engine, tmp_path / "caches", transcript) == 72
    assert engine.statistics.computed_tokens == 3


def test_a_preempted_client_hands_its_caches_to_the_next(tmp_path):
    model, requests = tiny_model("llama"), [Request(name, prompt(70), 6) for name in "ab"]
    with RolloutClient(LocalEngine(model), tmp_path / "unbroken") as client:
        expected = [rollout.token_ids for rollout in client.generate(requests)]
    with RolloutClient(LocalEngine(model), tmp_path / "broken") as client, pytest.raises(Preempted):
        for event in client.stream(requests):
            if event.position == 2:
                client.preempt()
    with RolloutClient(engine := LocalEngine(model), tmp_path / "broken") as client:
        assert [rollout.token_ids for rollout in client.generate(requests)] == expected
    assert engine.statistics.computed_tokens == engine.statistics.sampled_tokens == 6


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_damaged_cache_means_a_prefill(architecture, tmp_path):
    model = tiny_model(architecture)
    transcript, engine = suspended(model, tmp_path), LocalEngine(model)
    (path,) = tmp_path.iterdir()
    data = path.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    for place in [*range(0, header - 8, header // 8), *range(header, len(data), len(data) // 4), len(data) - 1]:
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        assert resume(engine, tmp_path, transcript) == 0, place
    for length in (0, 5, header, len(data) - 1):
        path.write_bytes(data[:length])
        assert resume(engine, tmp_path, transcript) == 0
    path.unlink()
    assert resume(engine, tmp_path, transcript) == 0


def test_a_cache_of_other_weights_settings_or_tokens_means_a_prefill(tmp_path):
    model = tiny_model("llama")
    transcript, engine = suspended(model, tmp_path), LocalEngine(model)
    assert resume(engine, tmp_path, transcript, replace(REQUEST, prompt_ids=prompt(70, 1))) == 0

    other = tiny_model("llama", rms_norm_eps=0.1)
    other.load_state_dict(model.state_dict())
    assert resume(LocalEngine(other), tmp_path, transcript) == 0

    assert resume(engine, tmp_path, transcript) == 72
    model.model.layers[0].mlp.up_proj.weight.data[50, 7] += 1e-3
    assert resume(engine, tmp_path, transcript) == 0


def test_a_cache_is_not_saved_under_weights_that_came_after_it(tmp_path):
    engine = LocalEngine(tiny_model("llama"))
    transcript = Transcript().submit(engine, [REQUEST]).step(engine, 3)
    engine.model.model.layers[0].self_attn.k_proj.weight.data.neg_()
    engine.suspend(tmp_path)
    assert resume(engine, tmp_path, transcript) == 0


def test_a_cache_that_cannot_be_saved_means_a_prefill(tmp_path, caplog):
    model = tiny_model("llama")
    (tmp_path / "file").touch()
    transcript = suspended(model, tmp_path / "file" / "caches")
    assert "cannot save caches" in caplog.text
    assert resume(LocalEngine(model), tmp_path / "file" / "caches", transcript) == 0


def test_the_digest_sees_single_bits_swaps_and_signs():
    tensor = torch.randn(3, 4099).bfloat16().repeat(2, 1)
    nudged, swapped = tensor.clone(), tensor.clone()
    nudged.view(torch.int16)[1, 9] ^= 1
    swapped[0, :4], swapped[0, 4:8] = tensor[0, 4:8], tensor[0, :4]
    variants = [tensor, nudged, swapped, -tensor, tensor.roll(1, 0), tensor.view(torch.float16), tensor[1:]]
    assert len({digest("", [("w", each)]) for each in variants}) == len(variants)
    assert digest("", [("w", tensor[1:])]) == digest("", [("w", tensor[1:].clone())])
