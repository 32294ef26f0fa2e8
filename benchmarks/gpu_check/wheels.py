"""Gathers the peers and optional packages for an offline GPU machine: python -m benchmarks.gpu_check.wheels"""

import argparse
import importlib.metadata
import subprocess
import sys
import zipfile
from pathlib import Path

from benchmarks.gpu_check import ROOT

FOLDER = ROOT / ".wheels"

# With what they need beyond torch, transformers and the like, which must stay the machine's own.
PACKAGES = {
    "optional": [
        *("greenlet", "ml_dtypes"),
        *("tyro", "docstring-parser", "typeguard"),
        *("math-verify", "latex2sympy2_extended", "antlr4-python3-runtime"),
    ],
    "peers": ["liger-kernel", "torchao", "trl", "datasets", "dill", "multiprocess", "xxhash"],
}
_GLIBC_MINORS = (17, 24, 27, 28)  # pip matches each exactly


def gather(folder, python_version, machine):
    """A package that is installed here is taken in that version."""
    target = ["--python-version", python_version, "--implementation", "cp", f"--platform=manylinux2014_{machine}"]
    target += [f"--platform=manylinux_2_{minor}_{machine}" for minor in _GLIBC_MINORS]
    for group, names in PACKAGES.items():
        for old in (folder / group).glob("*.whl"):
            old.unlink()
        requirements = [f"{name}=={version}" if (version := _installed(name)) else name for name in names]
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder / group, *target]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, *requirements], check=True)


def unpack(folder, destination):
    """The folders from which to import each group. What is installed already is left out."""
    for group in PACKAGES:
        for wheel in (folder / group).glob("*.whl"):
            if not _installed(wheel.name.split("-")[0]):
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall(destination / group)
    return [destination / group for group in PACKAGES]


def _installed(name):
    try:
        return importlib.metadata.version(name).split("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=FOLDER)
    parser.add_argument("--python-version", default="3.12", help="of the GPU machine")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"], help="its processor")
    options = parser.parse_args()
    gather(options.out, options.python_version, options.machine)
    sizes = [wheel.stat().st_size for wheel in options.out.glob("*/*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB, in {options.out}")


if __name__ == "__main__":
    main()
