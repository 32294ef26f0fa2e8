"""Exports in vLLM's own loader. POSTTRAIN_VLLM names a folder that install_vllm.sh has filled."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers.core_model_loading import dot_natural_key

from posttrain.quant import MXFP4Tensor, fake_quantize
from posttrain.quant.selection import input_dim, is_experts, weight_names
from posttrain.training.checkpoints import export, export_names
from tests.saved_models import save_tiny
from tests.training.test_export import ALONE, changed_student

pytestmark = pytest.mark.skipif(not os.getenv("POSTTRAIN_VLLM"), reason="POSTTRAIN_VLLM is not set")

MOES = ["qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_vl_moe", "mixtral", "phimoe", "minimax_m2"]
MOES += ["olmoe", "glm4_moe", "gpt_oss", "deepseek_v2", "deepseek_v3", "deepseek_v4", "granitemoe", "granitemoehybrid"]
MOES += ["nemotron_h", "gemma4"]
WITH_LINEARS = ["llama", "phi3", "lfm2", "gemma3", "mistral3", "qwen3_5", "qwen3_moe", "qwen3_next", "deepseek_v3"]
WITH_LINEARS += ["deepseek_v4", "granitemoehybrid", "nemotron_h", "llama4"]
CASES = {kind: (kind, {"qat": True}) for kind in MOES}
CASES |= {f"{kind}-linears": (kind, {"qat": True, "qat_linears": ["*_proj*"]}) for kind in WITH_LINEARS}
CASES |= {f"{kind}-lora": (kind, {"lora_rank": 2}) for kind in ("qwen3_5_moe", "llama4")}
CASES |= {f"{kind}-untied": (kind, {"lora_rank": 2, "lora_targets": ["lm_head"]}) for kind in ("gemma3", "granitemoe")}

# What vLLM needs of a released config, and a tiny one lacks.
AS_RELEASED = {
    "deepseek_v3": {"topk_method": "noaux_tc"},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}}
    | {"head_dim": 512, "index_head_dim": 128, "partial_rotary_factor": 0.125},
    "lfm2": {"conv_dim": 64, "block_dim": 64},
    "minimax_m2": {"rotary_dim": 16, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen3_vl_moe": {"norm_topk_prob": True},
}
CACHE_SCALES = re.compile(r"\.([qkv]|prob)_(scale|zero_point)$")  # vLLM has defaults for them


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """By case, the student and the folder that vLLM was given. One process loads them all, since it starts slowly."""
    cases = {}
    for case, (kind, settings) in CASES.items():
        root = tmp_path_factory.mktemp(case)
        source = save_tiny(root / "source", kind, **AS_RELEASED.get(kind, {}))
        student, inputs, config = changed_student(source, save_dtype="bfloat16", **settings)
        folder = root / export_names(config)[config.qat]
        folder.mkdir()
        export(folder.name, folder, student, inputs, student.dtype, ALONE)
        cases[case] = student.model, folder
    command = [sys.executable, "-P", Path(__file__).with_name("vllm_loader.py"), *(path for _, path in cases.values())]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": os.environ["POSTTRAIN_VLLM"]}, check=True)
    return cases


def held_experts(parameters):
    """Each layer's first and second stack of matrices, as [expert, out, in]."""
    for name in sorted(parameters, key=dot_natural_key):
        if name.endswith(".w13_weight_scale"):
            for stem in (name.removesuffix("_scale"), name.replace("w13_weight_scale", "w2_weight")):
                codes = parameters[stem if stem in parameters else f"{stem}_packed"]
                yield MXFP4Tensor(codes, parameters[f"{stem}_scale"]).dequantize(torch.float32)


def trained_experts(model):
    for module in filter(is_experts, model.modules()):
        for name in weight_names(module):
            yield fake_quantize(getattr(module, name).detach().movedim(input_dim(module), -1).contiguous())


@pytest.mark.parametrize("case", CASES)
def test_vllm_fills_every_weight(case, loaded):
    model, folder = loaded[case]
    error = Path(f"{folder}.error")
    assert not error.exists(), error.read_text()
    parameters = {name: tensor for name, tensor in load_file(f"{folder}.vllm").items() if not CACHE_SCALES.search(name)}
    assert not [name for name, tensor in parameters.items() if tensor.float().isnan().any()]
    assert not [name for name, tensor in parameters.items() if name.endswith("weight_scale") and not tensor.all()]
    if folder.name == "model-mxfp4":
        for held, trained in zip(held_experts(parameters), trained_experts(model), strict=True):
            assert torch.equal(held, trained)
    if case.endswith("untied"):
        (head,) = (tensor for name, tensor in parameters.items() if name.endswith("lm_head.weight"))
        torch.testing.assert_close(head, model.lm_head(torch.eye(head.shape[1])).T.bfloat16())
