"""Loads model folders with vLLM's own classes and loader, on a CPU and without its compiled kernels.

A program, since it patches vLLM and needs other packages than the tests. For each folder it writes FOLDER.vllm with
the parameters that vLLM then holds, in which NaN stands for what was not filled, or FOLDER.error.
"""

# ruff: noqa: E402 (vLLM reads its settings as it is imported)
import os
import sys
import tempfile
import traceback
from pathlib import Path
from unittest.mock import MagicMock

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
os.environ |= {"VLLM_CACHE_ROOT": (scratch := tempfile.TemporaryDirectory()).name, "VLLM_NO_USAGE_STATS": "1"}

sys.modules["torchvision._meta_registrations"] = MagicMock()  # for compiled operators, which need CUDA

import torch
from safetensors.torch import save_file
from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_w4a4_mxfp4
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype


def stub_hardware():
    """Only what chooses a kernel. Parameters, names and loaders stay vLLM's."""
    current_platform.__class__.check_and_update_config = MagicMock()
    registry._run_in_subprocess = lambda function: function()
    for name in vars(mxfp4):
        if name.startswith("select_") and name.endswith("backend"):
            setattr(mxfp4, name, lambda *_, **__: (mxfp4.Mxfp4MoeBackend.EMULATION, MagicMock()))
    compressed_tensors_w4a4_mxfp4.init_mxfp4_linear_kernel = MagicMock()
    torch.cuda.Event = torch.cuda.Stream = MagicMock


def load(folder):
    settings = ModelConfig(
        str(folder), dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True, language_model_only=True
    )
    options = LoadConfig(use_tqdm_on_load=False)
    config = VllmConfig(model_config=settings, load_config=options)
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        init_distributed_environment(1, 0, f"file://{scratch.name}/meeting", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        model = initialize_model(config)
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan if parameter.is_floating_point() else 0)
        DefaultModelLoader(options).load_weights(model, settings)
    return {name: parameter.data.clone().contiguous() for name, parameter in model.named_parameters()}


if __name__ == "__main__":
    stub_hardware()
    for folder in map(Path, sys.argv[1:]):
        try:
            save_file(load(folder), f"{folder}.vllm")
        except Exception:
            Path(f"{folder}.error").write_text(traceback.format_exc())
