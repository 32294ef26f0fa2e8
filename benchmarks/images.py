"""From an image at rest to a container's first result: mounting EROFS layers, beside unpacking the same layers."""

import gzip
import hashlib
import io
import json
import os
import shutil
import subprocess
import sysconfig
import tarfile
import tempfile
from pathlib import Path

import torch

from benchmarks import harness
from benchmarks.sandbox import first_result, own_edge
from posttrain.sandbox import stop_edge
from posttrain.sandbox.home import home_path, images_path
from posttrain.sandbox.images import ImageStore, host

COMMAND = ["/bin/sh", "-c", "python3 -c 'import json' && echo hi"]


def package_entries(mib):
    """Real files, of the sizes that an image of Python packages has: the installed ones, up to a budget."""
    root, left = Path(sysconfig.get_path("purelib")), mib * harness.MIB
    for path in sorted(root.rglob("*")):
        if path.is_file() and (size := path.stat().st_size) < 20 * harness.MIB:
            if (left := left - size) < 0:
                return
            yield host.file_entry(f"opt/packages/{path.relative_to(root)}", path.read_bytes())


def save_image(folder, mib):
    """As `docker save` writes it, with each layer both plain and gzipped. Returns the layers and their file count."""
    folder.mkdir()
    layers, digests, files = [], [], 0
    for number, entries in enumerate([[*host.skeleton_entries(), *host.toolkit_entries()], package_entries(mib)]):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
            for info, content in entries:
                info.name = info.name.lstrip("/")
                archive.addfile(info, content)
                files += 1
        layers.append(folder / f"{number}.tar")
        layers[-1].write_bytes(buffer.getbuffer())
        layers[-1].with_suffix(".tgz").write_bytes(gzip.compress(buffer.getbuffer(), 1))
        digests.append(f"sha256:{hashlib.sha256(buffer.getbuffer()).hexdigest()}")
    (folder / "config").write_text(json.dumps({"rootfs": {"diff_ids": digests}}))
    listed = [{"Config": "config", "Layers": [layer.with_suffix(".tgz").name for layer in layers]}]
    (folder / "manifest.json").write_text(json.dumps(listed))
    return layers, files


def mounting():
    """On a warm edge that has never run the image."""
    stop_edge()
    first_result()
    return first_result("image", COMMAND)


def unpacking(layers, scratch):
    """GNU tar, then a bare `runc run`. Deleting the files afterwards is not timed."""
    subprocess.run(["runc", "spec"], cwd=(template := Path(tempfile.mkdtemp(dir=scratch))), check=True)
    config = json.loads((template / "config.json").read_text())
    config["process"] |= {"args": COMMAND, "terminal": False}

    def start():
        (root := (bundle := Path(tempfile.mkdtemp(dir=scratch))) / "rootfs").mkdir()
        (bundle / "config.json").write_text(json.dumps(config))
        for layer in layers:
            subprocess.run(["tar", "-xf", layer, "-C", root], check=True)
        command = ["runc", "--root", bundle / "state", "run", f"unpacked-{bundle.name}"]
        assert subprocess.check_output(command, cwd=bundle, stdin=subprocess.DEVNULL) == b"hi\n"

    return start


def compare(report, scratch, mib, rounds):
    layers, files = save_image(scratch / "saved", mib)
    store, cpu = ImageStore(images_path(home_path())), torch.device("cpu")
    image, seconds = harness.timed(lambda: store.import_(scratch / "saved", "image"), cpu)
    plain_mib = sum(layer.stat().st_size for layer in layers) / harness.MIB
    peers = {
        "tar, runc run": unpacking(layers, scratch),
        "tar.gz, runc run": unpacking([layer.with_suffix(".tgz") for layer in layers], scratch),
    }
    results = {name: harness.Measurement() for name in ("posttrain", *peers)}
    for _ in range(rounds):
        results["posttrain"].times.append(mounting())
        for name, start in peers.items():
            results[name].times.append(harness.timed(start, cpu)[1])
        os.sync()  # or our next log write would wait for the trees that were unpacked
    title = f"First result from an image of {plain_mib:.0f} MiB in {files} files, all in the page cache"
    report.race(title, results)
    stored_mib = sum(layer.path.stat().st_size for layer in (*image.layers, store.toolkit())) / harness.MIB
    report.table(f"Importing {plain_mib:.0f} MiB from gzip, once", [{"seconds": seconds, "MiB stored": stored_mib}])


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--package-mib", type=int, nargs="+", help="of files on top of the default image")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    report = harness.Report(options)
    if os.geteuid() or not all(map(shutil.which, ["runc", "busybox"])):
        return report.table("Images", [{"failure": "needs root, runc and busybox: see `posttrain sandbox doctor`"}])
    for mib in options.package_mib or ([300] if options.quick else [0, 300]):
        with own_edge() as scratch:
            compare(report, scratch, mib, options.rounds)


if __name__ == "__main__":
    main()
