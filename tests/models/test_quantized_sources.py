"""Quantized checkpoints, written here by the definitions of their formats."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from posttrain.models.loading.model import load_model
from posttrain.models.loading.spec import ModelSpec, student_spec
from posttrain.quant import enable_qat, export_mxfp4
from posttrain.recipes import SFTConfig, sft
from posttrain.teachers import TeacherConfig, TeacherPool
from tests.qat.oracle import rounded_model
from tests.saved_models import edit_json, load_as_published, save_tiny
from tests.teachers.support import STREAMED, assert_same_logits, make_samples, plain_logits
from tests.tiny_models import tiny_model

CPU = torch.device("cpu")
BLOCKS = {"quant_method": "fp8", "weight_block_size": [24, 40]}  # they divide no side, so the last ones are partial
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", **weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def quantize_fp8(folder, block, ending=".weight_scale_inv", shaped=lambda scales: scales):
    """Rewrites the projections in FP8, block by block. Returns a plain model with the values that they stand for."""
    path, extra = folder / "model.safetensors", {}
    dense = load_file(path)
    for key, weight in dense.items():
        if key.removesuffix(".weight").endswith("_proj"):
            rows, columns = (range(0, size, side) for size, side in zip(weight.shape[-2:], block, strict=True))
            codes = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
            scales = torch.rand(*weight.shape[:-2], len(rows), len(columns)) / 100 + 0.002
            for i, row in enumerate(rows):
                for j, column in enumerate(columns):
                    place = (..., slice(row, row + block[0]), slice(column, column + block[1]))
                    codes[place] = (weight[place] / scales[..., i, j, None, None]).to(codes.dtype)
                    weight[place] = codes[place].float() * scales[..., i, j, None, None]
            stem = key.removesuffix(".weight")
            extra |= {key: codes, stem + ending: shaped(scales), f"{stem}.input_scale": torch.ones(())}
    save_file(dense, path, {"format": "pt"})
    expected = load_as_published(folder)
    save_file(dense | extra, path, {"format": "pt"})
    return expected


def assert_loads_as(folder, expected):
    student = student_spec(folder)
    loaded = load_model(student, torch.float32, CPU)
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert "quant" not in json.dumps(student.config_json()) + loaded.config.to_json_string().replace(str(folder), "")


WHOLE = (1000, 1000)
FP8 = {
    "blocks": ("qwen3_moe", (24, 40), ".weight_scale_inv", torch.clone, {"quantization_config": BLOCKS}),
    "fused experts": ("gpt_oss", (24, 40), "_scale_inv", torch.clone, {"quantization_config": BLOCKS}),
    "one scale": ("llama", WHOLE, ".weight_scale_inv", torch.squeeze, {"quantization_config": {"quant_method": "fp8"}}),
    "rows": ("llama", (1, 1000), ".weight_scale", torch.clone, {"compression_config": compressed(strategy="channel")}),
    "groups": ("llama", (1, 16), ".weight_scale", torch.clone, {"quantization_config": compressed(group_size=16)}),
    "modelopt": ("llama", WHOLE, ".weight_scale", torch.squeeze, None),
}


@pytest.mark.parametrize("kind", FP8)
def test_fp8_weights_are_read_with_their_scales(kind, tmp_path):
    architecture, block, ending, shaped, entries = FP8[kind]
    expected = quantize_fp8(save_tiny(tmp_path, architecture), block, ending, shaped)
    if entries is None:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(MODELOPT))
    edit_json(tmp_path / "config.json", lambda config: config.update(entries or {}))
    assert_loads_as(tmp_path, expected)


@pytest.mark.parametrize("shaped", [torch.clone, torch.flatten])
def test_scales_by_row_of_a_matrix_with_as_many_rows_as_blocks(shaped, tmp_path):
    expected = quantize_fp8(save_tiny(tmp_path, intermediate_size=2), (1, 1000), ".weight_scale", shaped)
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config={"quant_method": "fp8"}))
    assert_loads_as(tmp_path, expected)


def test_fp8_that_a_wrappers_text_config_declares(tmp_path):
    expected = quantize_fp8(save_tiny(tmp_path, "mistral3"), (24, 40))
    edit_json(tmp_path / "config.json", lambda config: config["text_config"].update(quantization_config=BLOCKS))
    data = [{"prompt": "Low tide", "completion": " at six"}]
    saved = sft(SFTConfig(student=tmp_path, data=data, out=tmp_path / "run", steps=1, lr=0))
    # The tower is not loaded but copied, in bfloat16.
    torch.testing.assert_close(load_as_published(saved).state_dict(), expected.state_dict(), rtol=2**-8, atol=0)


def test_a_teacher_whose_config_still_says_mxfp4_after_it_was_dequantized(tmp_path):
    expected = load_as_published(save_tiny(tmp_path, "gpt_oss"))
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))
    torch.testing.assert_close(load_model(ModelSpec(tmp_path), torch.float32, CPU).state_dict(), expected.state_dict())


def test_a_streamed_teacher_in_fp8(tmp_path):
    expected = quantize_fp8(save_tiny(tmp_path, "deepseek_v3"), (24, 40))
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=BLOCKS))
    pool, samples = TeacherPool({"t": tmp_path}, TeacherConfig(**STREAMED), device="cpu"), make_samples([{}] * 2)
    pool.score(samples)
    assert_same_logits(pool, "t", expected, samples)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss", "deepseek_v4", "granitemoe"])
def test_an_mxfp4_student_is_dequantized(architecture, tmp_path):
    model = tiny_model(architecture)
    plain = tiny_model(architecture)
    plain.load_state_dict(model.state_dict())
    expected = rounded_model(plain, enable_qat(model, linears=True))
    export_mxfp4(model, tmp_path)
    assert_loads_as(tmp_path, expected)


@pytest.mark.parametrize("architecture", ["llama4", "qwen3_vl_moe"])
def test_experts_that_a_quantizer_stored_one_by_one(architecture, tmp_path):
    path = save_tiny(tmp_path, architecture) / "model.safetensors"
    expected, stored = load_as_published(tmp_path), load_file(path)
    for key in [key for key in stored if key.endswith(".experts.down_proj")]:
        stem = key.removesuffix("down_proj")
        gates, ups = stored.pop(f"{stem}gate_up_proj").chunk(2, dim=2)  # both are published as [experts, in, out]
        for name, stack in (("gate_proj", gates), ("up_proj", ups), ("down_proj", stored.pop(key))):
            stored |= {f"{stem}{index}.{name}.weight": matrix.T.contiguous() for index, matrix in enumerate(stack)}
    save_file(stored, path)
    (sample,) = make_samples([{}])
    loaded = load_model(student_spec(tmp_path), torch.float32, CPU)
    torch.testing.assert_close(plain_logits(loaded, sample), plain_logits(expected, sample))
    data = [{"prompt": "Low tide", "completion": " at six"}]
    saved = sft(SFTConfig(student=tmp_path, data=data, out=tmp_path / "run", steps=1, lr=0))
    torch.testing.assert_close(load_file(saved / "model.safetensors"), stored, rtol=0, atol=0)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("declared", "tensors", "message"),
    [
        (None, {f"{UP}.weight": torch.zeros(96, 64, dtype=torch.float8_e4m3fn)}, "no declared quantization explains"),
        (None, {f"{UP}.weight": torch.zeros(96, 64, dtype=torch.int8)}, "stored as torch.int8"),
        (None, {f"{UP}.weight_scale": torch.ones(())}, "up_proj.weight_scale looks like a scale"),
        (BLOCKS, {f"{UP}.weight_scale_inv": torch.ones(4, 2)}, "looks like a scale"),
        (BLOCKS, {f"{UP}.weight": torch.zeros(96, 64, dtype=torch.float8_e4m3fn)}, "lacks its scales"),
        (
            BLOCKS,
            {f"{UP}.weight": torch.zeros(96, 64, dtype=torch.float8_e5m2), f"{UP}.scale": torch.ones(3, 2)},
            "fits no declared block",
        ),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, {}, r"quantized as modelopt \(NVFP4\)"),
        ({"group_size": 64, "bits": 4}, {}, "quantized as an unnamed kind"),
    ],
)
def test_what_is_not_explained_is_refused(declared, tensors, message, tmp_path):
    path = save_tiny(tmp_path) / "model.safetensors"
    save_file(load_file(path) | tensors, path)
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=declared))
    with pytest.raises(ValueError, match=message):
        load_model(ModelSpec(tmp_path), torch.float32, CPU)
