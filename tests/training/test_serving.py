"""Servers get weights in the form that they were started on, or are told what to start on."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from posttrain.quant import export_mxfp4, fake_quantize
from posttrain.recipes import GRPOConfig, grpo
from tests.rollout.conftest import serve  # noqa: F401
from tests.rollout.fake_servers import FakeSGLang, FakeVLLM
from tests.saved_models import load_as_published, save_tiny
from tests.training.test_export import read_json, shapes, tensors


@pytest.fixture
def run_on(serve, tmp_path):  # noqa: F811
    """One step with a server that was started with these settings. Gives the folder that it got, and the server."""

    def run(kind, settings, source, **options):
        server = serve(kind)
        server.settings = settings
        options |= {"engine": "vllm" if kind is FakeVLLM else "sglang", "servers": [server.url], "max_new_tokens": 3}
        options |= {"prompts": [{"prompt": "a"}], "rewards": [lambda id: int(id[-1])], "group_size": 2, "batch_size": 2}
        grpo(GRPOConfig(student=source, out=tmp_path / "run", steps=1, replay_routing=False, device="cpu", **options))
        folder = tmp_path / "run" / "serving" / "step-000000"
        assert server.weights == str(folder)
        return folder, server

    return run


def test_a_wrapper_is_sent_as_it_was_released_and_its_padding_is_ruled_out(run_on, tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3_5")
    folder, server = run_on(FakeVLLM, {"model": str(source)}, source, lora_rank=2, save_dtype="bfloat16")
    torch.testing.assert_close(tensors(folder), tensors(source), atol=0, rtol=0)
    assert list(map(int, server.generations()[0]["logit_bias"])) == list(
        range(len(AutoTokenizer.from_pretrained(source)), 128)
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(FakeVLLM, {}), (FakeSGLang, {"dtype": "float32"}), (FakeVLLM, {"quantization": "compressed-tensors"})],
)
def test_qat_sends_packed_weights_only_to_a_packed_server(kind, settings, run_on, tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3_moe")
    folder, _ = run_on(kind, settings, source, qat=True)
    key = "model.layers.1.mlp.experts.2.up_proj.weight"
    if "quantization" in settings:
        assert f"{key}_packed" in shapes(folder)
    else:
        assert shapes(folder) == shapes(source)
        assert torch.equal(tensors(folder)[key], fake_quantize(tensors(source)[key]))


def test_a_student_that_no_longer_has_its_sources_form_gets_a_model_to_start_on(run_on, tmp_path):
    source, start = save_tiny(tmp_path / "source", tie_word_embeddings=True), tmp_path / "run" / "serving" / "start"
    options = {"lora_rank": 2, "lora_targets": ["lm_head"]}
    with pytest.raises(ValueError, match=f"start the servers on {start}.*no longer tied"):
        run_on(FakeVLLM, {"model": str(source)}, source, **options)
    assert not read_json(start / "config.json")["tie_word_embeddings"]
    folder, _ = run_on(FakeVLLM, {"model": str(start)}, source, **options)
    assert shapes(folder) == shapes(start)


def test_gpt_oss_as_released_serves_with_qat_and_not_without(run_on, tmp_path):
    source = save_tiny(tmp_path / "source", "gpt_oss")
    model = load_as_published(source)
    (source / "model.safetensors").unlink()
    export_mxfp4(model, source)
    settings = {"model_path": str(source), "dtype": "float32"}
    with pytest.raises(ValueError, match="since its source is quantized"):
        run_on(FakeSGLang, settings, source)
    (tmp_path / "run").rename(tmp_path / "refused")
    assert shapes(run_on(FakeSGLang, settings, source, qat=True)[0]) == shapes(source)


def test_sglang_may_not_choose_float16(run_on, tmp_path):
    with pytest.raises(ValueError, match="start it with --dtype float32"):
        run_on(FakeSGLang, {"dtype": "auto"}, save_tiny(tmp_path / "source"))


@pytest.mark.parametrize(
    ("kind", "key"),
    [(FakeVLLM, "model"), (FakeSGLang, "model_path")],
)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mistral"}, "whose model_type is mistral, where the student's is llama"),
        ({"num_hidden_layers": 7}, "whose num_hidden_layers is 7"),
        ({"rope_parameters": None, "rope_theta": 5.0}, "whose rope_theta is 5.0"),
        ({"tie_word_embeddings": True}, "whose tie_word_embeddings is True"),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantized \(awq\)"),
    ],
)
def test_a_server_on_another_model_is_refused_before_it_gets_weights(kind, key, changes, message, run_on, tmp_path):
    source, other = save_tiny(tmp_path / "source", tie_word_embeddings=False), tmp_path / "other"
    other.mkdir()
    (other / "config.json").write_text(json.dumps(read_json(source / "config.json") | changes))
    with pytest.raises(ValueError, match=f"holds {other}, .*{message}.*; start it on {source}"):
        run_on(kind, {key: str(other), "dtype": "float32"}, source)
    assert not (tmp_path / "run" / "serving").exists()


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (FakeVLLM, {"quantization": "fp8"}, r"quantized \(fp8\)"),
        (FakeVLLM, {"quantization": "compressed-tensors"}, "where the student is not"),
        (FakeVLLM, {"hf_overrides": {"num_hidden_layers": 1}}, "num_hidden_layers is 1"),
        (FakeSGLang, {"json_model_override_args": '{"vocab_size": 9}'}, "vocab_size is 9"),
        (FakeSGLang, {"model_type": "qwen3", "model_path": "/on/another/machine"}, "model_type is qwen3"),
    ],
)
def test_what_a_server_says_of_itself_counts_too(kind, settings, message, run_on, tmp_path):
    with pytest.raises(ValueError, match=message):
        run_on(kind, settings, save_tiny(tmp_path / "source"))


@pytest.mark.sweep
def test_a_packed_server_must_pack_the_same_weights(run_on, tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3_moe")
    settings = {"quantization": "compressed-tensors", "model": str(tmp_path / "first" / "model-mxfp4")}
    run_on(FakeVLLM, {}, source, qat=True)
    (tmp_path / "run").rename(tmp_path / "first")
    with pytest.raises(ValueError, match="not the same weights are in MXFP4"):
        run_on(FakeVLLM, settings, source, qat=True, qat_linears=["o_proj"])
    shutil.rmtree(tmp_path / "run")
    assert shapes(run_on(FakeVLLM, settings, source, qat=True)[0]) == shapes(Path(settings["model"]))


def test_weights_travel_in_the_servers_dtype_which_all_must_share(run_on, serve, tmp_path):  # noqa: F811
    source = save_tiny(tmp_path / "source")
    folder, server = run_on(FakeVLLM, {"dtype": "torch.bfloat16"}, source)
    assert {tensor.dtype for tensor in tensors(folder).values()} == {torch.bfloat16}
    options = {
        "student": source,
        "out": tmp_path / "two",
        "engine": "vllm",
        "prompts": [{"prompt": "a"}],
        "device": "cpu",
    }
    options |= {"rewards": [lambda id: 0], "max_new_tokens": 3}
    with pytest.raises(ValueError, match="start all alike"):
        grpo(GRPOConfig(servers=[server.url, serve(FakeVLLM).url], **options))
