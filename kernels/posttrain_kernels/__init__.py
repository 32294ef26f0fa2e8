"""Triton kernels and their launchers. `posttrain` checks the inputs and is the interface to call."""
