import pytest
import torch
from safetensors.torch import load_file, save_file

from posttrain.models.loading.meta_model import MetaModel
from posttrain.models.loading.spec import ModelSpec
from posttrain.models.own_experts import read_own_experts
from posttrain.quant import export_mxfp4
from tests.saved_models import edit_json, save_tiny, tiny_tokenizer
from tests.tiny_models import tiny_model


def in_mxfp4(folder, architecture, layout):
    export_mxfp4(tiny_model(architecture), folder, layout=layout)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def in_fp8(folder, architecture):
    """Each expert's matrix has a scale of its own."""
    tensors = load_file(save_tiny(folder, architecture) / "model.safetensors")
    for key, weight in list(tensors.items()):
        if ".experts." in key and not key.endswith("bias"):
            tensors[key] = weight.to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = torch.rand(*weight.shape[:-2], 1, 1)
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", lambda config: config.update(quantization_config={"quant_method": "fp8"}))
    return folder


SOURCES = {
    "one by one": lambda folder: save_tiny(folder, "mixtral"),
    "stacks with biases": lambda folder: save_tiny(folder, "gpt_oss"),
    "transposed stacks": lambda folder: save_tiny(folder, "qwen3_vl_moe"),
    "after a dense layer": lambda folder: save_tiny(folder, "deepseek_v3", shard_size="50KB"),
    "MXFP4 stacks": lambda folder: in_mxfp4(folder, "gpt_oss", "gpt-oss"),
    "MXFP4 one by one": lambda folder: in_mxfp4(folder, "deepseek_v4", "deepseek-v4"),
    "FP8 stacks": lambda folder: in_fp8(folder, "gpt_oss"),
    "FP8 one by one": lambda folder: in_fp8(folder, "qwen3_moe"),
}


def read_layers(spec, *share):
    meta_model, tensors, total = MetaModel(spec.weights, spec.config, torch.float32, torch.device("cpu")), {}, 0
    if share:
        read_own_experts(meta_model, *share)
    for layer in meta_model.layers:
        data, count = layer.checkpoint.read(layer.sources)
        tensors, total = tensors | dict(zip(layer.templates, layer.build(data), strict=True)), total + count
    return tensors, total


@pytest.mark.parametrize("name", SOURCES)
def test_a_rank_reads_its_own_experts_and_no_others(name, tmp_path):
    folder = SOURCES[name](tmp_path / "model")
    for spec in [ModelSpec(folder), *[ModelSpec(folder, keep_mxfp4=False)] * ("MXFP4" in name)]:
        whole, all_bytes = read_layers(spec)
        _, half_bytes = read_layers(spec, 1, 2)
        own, own_bytes = read_layers(spec, 2, 4)
        assert all_bytes - half_bytes == 2 * (half_bytes - own_bytes) > 0
        assert all(own[key].equal(values[2:3] if ".experts." in key else values) for key, values in whole.items())
