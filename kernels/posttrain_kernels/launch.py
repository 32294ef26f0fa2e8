"""The one place where kernels start."""

from contextlib import nullcontext
from typing import Any

import torch


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    """Run `kernel` on the current stream of `device`; by itself, Triton would use the current device."""
    options.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns that its own default will change
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[grid](*args, **options)
