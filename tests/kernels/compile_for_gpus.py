"""Compiles every kernel for real GPUs, on a machine that need not have one.

A scenario calls public functions on CPU tensors. Each launch that it causes goes through Triton's own argument
handling, so the signature and specialisations are those of a real launch, and is then compiled instead of run.

    python -m tests.kernels.compile_for_gpus tests.losses.kernel_launches 90
"""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

SHARED_MEMORY_LIMIT = {80: 163 << 10, 90: 227 << 10, 100: 227 << 10}
TENSOR_MEMORY_COLUMNS = 512  # from sm_100 on


def compile_launches(scenario, capability):
    os.environ.pop("TRITON_INTERPRET", None)
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    compiled = {}
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        # An annotation of int or float overrides the value, and the launch itself would then fail on a None.
        for name, value in (dict(zip(self.arg_names, args, strict=False)) | options).items():
            assert value is not None or kernel.src.signature.get(name, "constexpr") == "constexpr", name
        compiled[kernel.hash] = f"{self.fn.__module__}.{self.fn.__name__}", kernel

    triton.JITFunction.run = compile_only
    # The backend lets CPU tensors through to Triton only under this setting; Triton itself must not see it.
    triton.knobs.runtime.interpret = False
    os.environ.update(POSTTRAIN_BACKEND="triton", TRITON_INTERPRET="1")
    importlib.import_module(scenario).launch_all()

    for name, kernel in compiled.values():
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name], text=True
            )
        yield {
            "kernel": name,
            "registers": int(re.search(r"REG:(\d+)", usage)[1]),
            "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
            "shared": kernel.metadata.shared,
            "tensor_memory": kernel.metadata.tmem_size or 0,
            "vector_loads": len(re.findall(r"ld\.global[\w.:]*\.v4\.|cp\.async", kernel.asm["ptx"])),
        }


if __name__ == "__main__":
    print(json.dumps(list(compile_launches(sys.argv[1], int(sys.argv[2])))))
