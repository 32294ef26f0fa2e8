"""MXFP4 from training to deployment."""

from posttrain.quant.e4m3 import FP8Tensor
from posttrain.quant.export import export_mxfp4
from posttrain.quant.fp8.linear import fp8_linear
from posttrain.quant.fp8.report import Headroom, HeadroomReport, fp8_headroom
from posttrain.quant.inference import pack_model, packed_copy, refresh_packed
from posttrain.quant.matmul import packed_grouped_linear, packed_linear
from posttrain.quant.mxfp4 import MXFP4Tensor, ScaleRule, fake_quantize, quantize
from posttrain.quant.packed import PackedExperts, PackedLinear
from posttrain.quant.qat import disable_qat, enable_qat
from posttrain.quant.weights import headroom_report

__all__ = [
    "FP8Tensor",
    "Headroom",
    "HeadroomReport",
    "MXFP4Tensor",
    "PackedExperts",
    "PackedLinear",
    "ScaleRule",
    "disable_qat",
    "enable_qat",
    "export_mxfp4",
    "fake_quantize",
    "fp8_headroom",
    "fp8_linear",
    "headroom_report",
    "pack_model",
    "packed_copy",
    "packed_grouped_linear",
    "packed_linear",
    "quantize",
    "refresh_packed",
]
