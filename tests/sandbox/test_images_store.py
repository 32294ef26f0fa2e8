import hashlib
import json
import os
import random
import subprocess
import sys
import time

import pytest

from posttrain.sandbox.images import PYTHON, Image, ImageStore
from posttrain.sandbox.images.store import MAX_LAYERS
from tests.programs import require_program
from tests.sandbox.layouts import entry, layout, mounted, tar

IMPORT = "import sys; from posttrain.sandbox.images import ImageStore; ImageStore(sys.argv[1]).import_(*sys.argv[2:])"


def stored(store):
    """The layers' digests, each checked against its bytes."""
    paths = list(store.folder.glob("layers/*"))
    assert all(hashlib.sha256(path.read_bytes()).hexdigest() == path.stem for path in paths)
    return {path.stem for path in paths}


def large_layout(folder):
    return layout(folder, *(tar(entry(f"{n}", random.Random(n).randbytes(1 << 20))) for n in range(3)), pack=bytes)


def test_images_share_layers_and_a_known_layer_is_not_read_again(tmp_path):
    store, shared = ImageStore(tmp_path / "store"), tar(entry("shared", b"shared"))
    one = store.import_(layout(tmp_path / "one", shared, tar(entry("a", b"1"))), "org/one:1.0")
    source = layout(tmp_path / "two", shared, tar(entry("a", b"2")), pack=bytes)
    (source / "blobs/sha256" / hashlib.sha256(shared).hexdigest()).unlink()
    two = store.import_(source, "two")
    assert one.layers[0] == two.layers[0]
    assert len(stored(store)) == 3
    assert store.names() == ["org/one:1.0", "two"]
    moved = ImageStore(store.folder.rename(tmp_path / "moved"))
    assert [layer.digest for layer in moved.get("org/one:1.0").layers] == [layer.digest for layer in one.layers]


def test_concurrent_imports_agree_and_replace_no_layer(tmp_path):
    source, folder = large_layout(tmp_path / "oci"), tmp_path / "store"
    importers = [subprocess.Popen([sys.executable, "-c", IMPORT, folder, source, name]) for name in "aabc"]
    assert [importer.wait() for importer in importers] == [0] * 4
    store = ImageStore(folder)
    assert store.get("a").layers == store.get("b").layers == store.get("c").layers
    assert len(stored(store)) == 3
    files = [layer.path.stat().st_ino for layer in store.get("a").layers]
    for note in folder.glob("built/*"):
        note.unlink()
    assert [layer.path.stat().st_ino for layer in store.import_(source, "d").layers] == files


@pytest.mark.parametrize("syncs", [1, 2, 4, 13])
def test_a_killed_import_leaves_no_image_and_the_next_one_cleans_up(tmp_path, syncs):
    source, store = large_layout(tmp_path / "oci"), ImageStore(tmp_path / "store")
    dying = f"import os; left = [0] * {syncs - 1}; os.fsync = lambda _: left.pop() if left else os._exit(137)\n{IMPORT}"
    assert subprocess.run([sys.executable, "-c", dying, store.folder, source, "image"]).returncode == 137
    assert store.names() == []
    for path in store.folder.glob("incoming/*"):
        os.utime(path, (0, time.time() - 25 * 3600))
    assert {layer.digest for layer in store.import_(source, "image").layers} == stored(store)
    assert list(store.folder.glob("incoming/*")) == []


def test_a_lost_layer_is_named_and_an_import_brings_it_back(tmp_path):
    source, store = large_layout(tmp_path / "oci"), ImageStore(tmp_path / "store")
    (image := store.import_(source, "image")).layers[1].path.unlink()
    with pytest.raises(ValueError, match=f"lost its layer {image.layers[1].digest}"):
        store.get("image")
    assert store.import_(source, "image") == store.get("image") == image


def test_the_format_is_fixed_and_a_later_one_is_refused(tmp_path):
    store = ImageStore(tmp_path / "store")
    store.import_(layout(tmp_path / "oci", tar(entry("a/b", b"c"), entry("d", link="a"))), "image")
    assert json.loads((store.folder / "images/image.json").read_text()) == {
        "format": 1,
        "layers": ["70a1be3ba392141c1c033e26fbbb043220a8c8da20960d1d6102429e699c4d78"],
        "env": {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
        "workdir": "/",
    }
    (store.folder / "store.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match="has format 2"):
        ImageStore(store.folder)


@pytest.mark.parametrize("name", ["", "default", "../up", ".hidden", "a%b", "a b", "a\n", "n" * 241, None])
def test_a_bad_name_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="an image's name"):
        ImageStore(tmp_path / "store").import_(layout(tmp_path / "oci", tar()), name)


def test_an_unknown_image_and_one_too_deep_are_refused(tmp_path):
    store = ImageStore(tmp_path / "store")
    with pytest.raises(ValueError, match="no image 'absent'"):
        store.get("absent")
    with pytest.raises(ValueError, match=f"at most {MAX_LAYERS} layers"):
        store.import_(layout(tmp_path / "oci", *[tar()] * (MAX_LAYERS + 1)), "deep")


@pytest.fixture(scope="module")
def host_store(tmp_path_factory):
    require_program("busybox")
    return ImageStore(tmp_path_factory.mktemp("store"))


def inside(root, *command):
    done = subprocess.run([require_program("chroot"), root, *command], env={"PATH": "/bin"}, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def test_the_default_image_has_busybox_and_a_whole_python(host_store, tmp_path):
    image = Image("whole", (*host_store.default().layers, host_store.toolkit()))
    modules = "asyncio, ctypes, decimal, hashlib, json, sqlite3, ssl, subprocess, sys, sysconfig, unittest, zlib"
    script = f"import {modules}; sysconfig.get_paths(); subprocess.run([sys.executable, '-c', 'print(6 * 7)'])"
    with mounted(image, tmp_path) as root:
        assert inside(root, "/bin/sh", "-c", "echo b a | awk '{print $2}'; id -un") == "a\nroot\n"
        assert inside(root, "/usr/bin/env", "python", "-c", script) == "42\n"
        assert not list((root.parent / "upper").iterdir())  # no bytecode had to be written


def test_the_toolkit_needs_nothing_from_the_image_and_holds_nothing_private(host_store, tmp_path):
    with mounted(Image("bare", (host_store.toolkit(),)), tmp_path) as root:
        listed = "import pkgutil; print(*(module.name for module in pkgutil.iter_modules()))"
        modules = set(inside(root, PYTHON, "-c", listed).split())
        assert "json" in modules
        assert {name for name in modules - sys.stdlib_module_names if not name.startswith("_sysconfigdata")} == set()
        assert [path.name for path in root.iterdir()] == [".posttrain"]
        assert [path for name in ("*-packages", "*customize*", "*.pth", "*.pem") for path in root.rglob(name)] == []
    assert ImageStore(host_store.folder).toolkit() == host_store.toolkit()
