"""Chooses between the Triton kernels and their torch counterparts."""

import os

import torch


def use_triton(device: torch.device) -> bool:
    """Triton on CUDA and torch elsewhere, unless POSTTRAIN_BACKEND says otherwise."""
    choice = os.environ.get("POSTTRAIN_BACKEND", "")
    if choice not in ("", "triton", "torch"):
        raise ValueError(f"POSTTRAIN_BACKEND must be 'triton' or 'torch', got {choice!r}")
    if choice == "triton" and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(f"POSTTRAIN_BACKEND=triton needs CUDA tensors or TRITON_INTERPRET=1, got {device} tensors")
    return choice == "triton" if choice else device.type == "cuda"
