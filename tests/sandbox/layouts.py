"""Images written by hand, and the means to mount stored ones and compare them with a folder."""

import gzip
import hashlib
import io
import json
import os
import stat
import subprocess
import tarfile
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from posttrain.sandbox.substrates import mounts
from tests.programs import require_program

MANIFEST = "application/vnd.oci.image.manifest.v1+json"


def entry(name, content=None, *, link=None, hard=None, kind=None, **fields):
    """A file if it has content, else a link, an entry of the given kind, or a folder."""
    info = tarfile.TarInfo(name)
    info.mode = 0o755
    if content is not None:
        info.size = len(content)
    elif link or hard:
        info.type, info.linkname = tarfile.SYMTYPE if link else tarfile.LNKTYPE, link or hard
    else:
        info.type = kind or tarfile.DIRTYPE
    for key, value in fields.items():
        setattr(info, key, value)
    return info, io.BytesIO(content or b"")


def tar(*entries):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for info, content in entries:
            archive.addfile(info, content)
    return buffer.getvalue()


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def blob(folder, data, media_type):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    (folder / "blobs" / digest(data).replace(":", "/")).write_bytes(data)
    return {"mediaType": media_type, "digest": digest(data), "size": len(data)}


def manifest(folder, layers, pack=gzip.compress, **overrides):
    rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in layers]}
    config = {"os": "linux", "architecture": "amd64", "rootfs": rootfs, "config": {}, **overrides}
    document = {
        "schemaVersion": 2,
        "config": blob(folder, config, "application/vnd.oci.image.config.v1+json"),
        "layers": [blob(folder, pack(layer), "application/vnd.oci.image.layer.v1.tar+gzip") for layer in layers],
    }
    return blob(folder, document, MANIFEST)


def index(folder, **tagged):
    listed = [{**one, "annotations": {"org.opencontainers.image.ref.name": tag}} for tag, one in tagged.items()]
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": listed}))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return folder


def layout(folder, *layers, **options):
    """An OCI layout with one image, tagged `latest`."""
    return index(folder, latest=manifest(folder, layers, **options))


def tool(name, *arguments):
    subprocess.run([require_program(name), *map(str, arguments)], check=True, capture_output=True)


def require_root():
    if os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root, to mount layers")


@contextmanager
def mounted(image, scratch):
    """The image as the kernel shows it. Changes go to the folder `upper` beside it."""
    require_root()
    folder = Path(tempfile.mkdtemp(dir=scratch))
    with ExitStack() as stack:
        lowers = [folder / str(number) for number in range(len(image.layers))]
        for layer, target in zip(image.layers, lowers, strict=True):
            target.mkdir()
            mounts.mount_layer(layer.path, target)
            stack.callback(mounts.detach, target)
        (folder / "root").mkdir()
        mounts.mount_overlay(lowers, folder, folder / "root")
        stack.callback(mounts.detach, folder / "root")
        yield folder / "root"


def listing(root):
    """All that a process can see of each path. Hard links show as the first name of their file."""
    found, first_names = {}, {}
    for path in sorted(Path(parent, name) for parent, folders, files in os.walk(root) for name in folders + files):
        status, name = path.lstat(), str(path.relative_to(root))
        found[name] = {"mode": stat.filemode(status.st_mode), "owner": (status.st_uid, status.st_gid)}
        found[name] |= {key: os.getxattr(path, key, follow_symlinks=False) for key in _attributes(path)}
        if path.is_symlink():
            found[name]["target"] = os.readlink(path)  # noqa: PTH115
        elif path.is_file():
            first = first_names.setdefault((status.st_dev, status.st_ino), name)
            found[name] |= {"content": path.read_bytes(), "time": status.st_mtime_ns, "file": first}
    return found


def _attributes(path):
    return os.listxattr(path, follow_symlinks=False)
