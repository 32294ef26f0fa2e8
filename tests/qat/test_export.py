import json
import os
from copy import deepcopy
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from posttrain.models.packed_loading import load_mxfp4
from posttrain.quant import PackedExperts, enable_qat, export_mxfp4, packed_copy, shards
from tests.qat.oracle import assert_close, assert_equal, dense_state, logits, rounded_model
from tests.tiny_models import MOE_ARCHITECTURES, tiny_model


def from_pretrained(folder, dtype=torch.float32):
    """With transformers alone."""
    config = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    if config.get("quant_method") == "compressed-tensors" and not (find_spec("compressed_tensors") or os.getenv("CI")):
        pytest.skip("transformers needs compressed-tensors to read this layout")
    options = {"quantization_config": Mxfp4Config(dequantize=True)} if config.get("quant_method") == "mxfp4" else {}
    if config.get("quant_method") == "fp8":
        edit_config(folder, lambda config: config["quantization_config"].update(dequantize=True))  # also on a GPU
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def exported(architecture, folder, linears=False, **options):
    """Exports a model with QAT on, and returns a plain model with the weights that it should have stored."""
    plain = tiny_model(architecture)
    model = deepcopy(plain)
    names = enable_qat(model, linears=linears)
    export_mxfp4(model, folder, **options)
    assert getattr(model.config, "quantization_config", None) is None
    return rounded_model(plain, names)


def widened(state):
    return {name: tensor.float() for name, tensor in state.items()}


@pytest.mark.parametrize("architecture", ["qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3", "deepseek_v4"])
def test_transformers_loads_the_weights_of_training(architecture, tmp_path):
    expected = exported(architecture, tmp_path)
    assert_equal(widened(from_pretrained(tmp_path).state_dict()), widened(expected.state_dict()))


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "gpt_oss", "deepseek_v4"])
def test_transformers_loads_linear_layers_too(architecture, tmp_path):
    expected = exported(architecture, tmp_path, linears=True, dtype=torch.bfloat16, max_shard_bytes=20_000)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    loaded = from_pretrained(tmp_path, torch.bfloat16)
    if architecture in ("llama", "qwen3_moe"):
        logits(loaded)  # compressed-tensors decodes linear layers on their first use
    state = loaded.state_dict()
    for name, weight in expected.state_dict().items():
        assert_equal(state[name].bfloat16(), weight.bfloat16())


def test_transformers_fails_on_packed_granite_and_loads_it_dense(tmp_path):
    expected = exported("granitemoe", tmp_path, layout="dense")
    assert_equal(from_pretrained(tmp_path).state_dict(), expected.state_dict())
    exported("granitemoe", tmp_path)
    with pytest.raises(ValueError, match="cannot read these experts"):
        from_pretrained(tmp_path)


def test_part_of_a_group_that_engines_join_is_stored_dense(tmp_path):
    expected = exported("llama", tmp_path, ["q_proj", "gate_proj", "up_proj", "layers.1.*.k_proj", "layers.1.*.v_proj"])
    stored = load_file(tmp_path / "model.safetensors")
    packed = {key.removeprefix("model.layers.").partition("_proj")[0] for key in stored if key.endswith("_packed")}
    assert packed == {*(f"{n}.mlp.{m}" for n in "01" for m in ("gate", "up")), *(f"1.self_attn.{m}" for m in "qkv")}
    assert_equal(dense_state(load_mxfp4(tmp_path, torch.float32)), expected.state_dict())


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        (
            "qwen3_moe",
            {
                "model.layers.1.mlp.experts.3.up_proj.weight_packed": (torch.uint8, [32, 32]),
                "model.layers.1.mlp.experts.3.down_proj.weight_scale": (torch.uint8, [64, 1]),
            },
        ),
        ("mixtral", {"model.layers.0.block_sparse_moe.experts.0.w3.weight_packed": (torch.uint8, [96, 32])}),
        (
            "granitemoe",
            {
                "model.layers.0.block_sparse_moe.experts.0.down_proj.weight_packed": (torch.uint8, [64, 48]),
                "model.layers.0.block_sparse_moe.router.layer.weight": (torch.float32, [4, 64]),
            },
        ),
        (
            "gpt_oss",
            {
                "model.layers.0.mlp.experts.gate_up_proj_blocks": (torch.uint8, [4, 128, 2, 16]),
                "model.layers.0.mlp.experts.gate_up_proj_scales": (torch.uint8, [4, 128, 2]),
            },
        ),
        (
            "deepseek_v4",
            {
                "layers.0.ffn.experts.1.w1.weight": (torch.int8, [32, 32]),
                "layers.0.ffn.experts.1.w1.scale": (torch.float8_e8m0fnu, [32, 2]),
                "layers.1.attn.kv_norm.weight": (torch.float32, [32]),
                "layers.1.attn.compressor.norm.weight": (torch.float32, [32]),
                "embed.weight": (torch.float32, [128, 64]),
                "hc_head_base": (torch.float32, [2]),
            },
        ),
    ],
)
def test_stored_names_and_size(architecture, expected, tmp_path):
    model = exported(architecture, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert {name: (stored[name].dtype, list(stored[name].shape)) for name in expected} == expected
    count = sum(weight.numel() for name, weight in model.named_parameters() if name.endswith("_proj"))
    assert sum(tensor.nbytes for tensor in stored.values() if tensor.itemsize == 1) * 8 == count * 4.25


@pytest.mark.parametrize(
    ("architecture", "linears"), [("qwen3_moe", False), *((each, True) for each in MOE_ARCHITECTURES)]
)
def test_loads_back_packed_and_exports_the_same_again(architecture, linears, tmp_path, hardware):
    expected = exported(architecture, tmp_path / "first", linears).to(hardware)
    loaded = load_mxfp4(tmp_path / "first", torch.float32, hardware)
    assert isinstance(next(each for name, each in loaded.named_modules() if name.endswith(".experts")), PackedExperts)
    assert_equal(dense_state(loaded), expected.state_dict())
    assert_close(logits(loaded), logits(expected))
    export_mxfp4(loaded, tmp_path / "second")
    first, second = (load_file(tmp_path / name / "model.safetensors") for name in ("first", "second"))
    assert_equal(widened(second), widened(first))


def test_a_model_that_was_loaded_dequantized_exports_like_any_other(tmp_path):
    expected = exported("deepseek_v4", tmp_path / "first")
    model = from_pretrained(tmp_path / "first")
    model.generation_config.eos_token_id = [5, 6]
    export_mxfp4(torch.compile(model), tmp_path / "second")
    loaded = load_mxfp4(tmp_path / "second", torch.float32)
    assert_equal(dense_state(loaded), expected.state_dict())
    assert loaded.generation_config.eos_token_id == [5, 6]


@pytest.mark.parametrize("scale_dtype", [torch.float8_e8m0fnu, torch.float32])
def test_deepseek_linear_layers_in_block_fp8_are_dequantized(scale_dtype, tmp_path):
    exported("deepseek_v4", tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    data, scales = torch.randn(128, 32).to(torch.float8_e4m3fn), 2.0 ** torch.randint(-4, 0, (3, 2))
    stored |= {"layers.1.attn.wq_b.weight": data, "layers.1.attn.wq_b.scale": scales.to(scale_dtype)}
    stored |= {name.replace("layers.0", "mtp.0"): each.clone() for name, each in stored.items() if "layers.0" in name}
    save_file(stored, tmp_path / "model.safetensors")
    edit_config(tmp_path, lambda config: config["quantization_config"].update(weight_block_size=[48, 16]))
    weight = load_mxfp4(tmp_path, torch.float32).model.layers[1].self_attn.q_b_proj.weight
    assert_equal(weight.data, data.float() * torch.kron(scales, torch.ones(48, 16))[:128])


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("2.up_proj.weight_packed", None, "lacks .*2.up_proj.weight_packed"),
        ("2.up_proj.weight_scale", None, "lacks .*2.up_proj.weight_scale"),
        ("2.up_proj.weight_scale", torch.ones(32, 2), "must hold bytes"),
        ("2.up_proj.weight_packed", torch.ones(16, 32, dtype=torch.uint8), "differ in shape"),
    ],
)
def test_a_damaged_checkpoint_is_refused(key, tensor, message, tmp_path):
    exported("qwen3_moe", tmp_path)
    stored = load_file(tmp_path / "model.safetensors") | {f"model.layers.1.mlp.experts.{key}": tensor}
    save_file({name: each for name, each in stored.items() if each is not None}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load_mxfp4(tmp_path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"quant_method": "gptq"}, "quantized as gptq"),
        ({"quant_method": "fp8"}, "quantized as fp8"),
        ({"quant_method": "mxfp4"}, r"lacks .*experts"),
        ({"config_groups": {"all": {"format": "nvfp4-pack-quantized"}}}, "nvfp4"),
        ({"transform_config": {"config_groups": {}}}, "transforms"),
    ],
)
def test_other_quantizations_are_refused(entries, message, tmp_path):
    exported("qwen3_moe", tmp_path)
    edit_config(tmp_path, lambda config: config["quantization_config"].update(entries))
    with pytest.raises(ValueError, match=message):
        load_mxfp4(tmp_path)


def test_replaces_an_earlier_export_but_no_other_weights(tmp_path, monkeypatch):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path / "masters")
    with pytest.raises(ValueError, match="holds other weights"):
        export_mxfp4(model, tmp_path / "masters")
    with pytest.raises(ValueError, match="not an MXFP4 checkpoint"):
        load_mxfp4(tmp_path / "masters")

    folder = tmp_path / "export"
    exported("qwen3_moe", folder, max_shard_bytes=20_000)
    (folder / "tokenizer.json").write_text("{}")
    export_mxfp4(packed_copy(model), folder)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert files.keys() == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}

    def full_disk(*_):
        raise OSError("no space left")

    monkeypatch.setattr(shards, "save_file", full_disk)
    with pytest.raises(OSError, match="no space"):
        exported("qwen3_moe", folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == files


def test_what_no_reader_would_load_is_refused(tmp_path):
    partly = tiny_model("mixtral")
    enable_qat(partly, experts="layers.0.*")
    extended = tiny_model("mixtral")
    extended.value_head = torch.nn.Linear(64, 1)
    for model, options, message in [
        (partly, {}, "layers.1.mlp.experts is not quantized"),
        (extended, {}, "differ in value_head.bias"),
        (tiny_model("llama"), {}, "nothing to quantize"),
        (tiny_model("mixtral"), {"layout": "gpt-oss"}, "layout must be"),
        (tiny_model("mixtral"), {"dtype": torch.int8}, "dtype must be"),
        (torch.nn.Linear(32, 32), {}, "takes a transformers model"),
    ]:
        with pytest.raises(ValueError, match=message):
            export_mxfp4(model, tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_unmerged_adapters_are_refused(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_model("mixtral"), peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="merge them first"):
        export_mxfp4(model, tmp_path)
