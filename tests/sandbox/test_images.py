"""Stored images, as the kernel mounts them, against what umoci unpacks and what a sandbox left behind."""

import os
import random
import shutil
import socket
import struct
import tarfile

import pytest

from posttrain.sandbox.images import ImageStore
from posttrain.sandbox.images.upper import upper_entries
from posttrain.sandbox.substrates.mounts import opened
from tests.sandbox.layouts import entry, layout, listing, mounted, require_root, tar, tool

CAPABILITY = struct.pack("<5I", 0x2000001, 1 << 10, 0, 0, 0)
ATTRIBUTES = {"SCHILY.xattr.user.note": "é", "SCHILY.xattr.security.capability": CAPABILITY.decode()}


def base():
    return tar(
        entry("./"),
        entry("./usr/bin/tool", b"#!tool", mode=0o4755, uid=7, gid=100_000, mtime=1_700_000_000.5),
        entry("usr/bin/twin", hard="./usr/bin/tool"),
        entry("usr/bin/server", b"x" * 10_000, pax_headers=ATTRIBUTES),
        entry("bin", link="usr/bin"),
        entry("absolute", link="/usr"),
        entry("tmp", mode=0o1777),
        entry("home/user", mode=0o700, uid=1000, gid=1000),
        entry("etc/old", b"old"),
        entry("etc/sub/older", b"older"),
        entry("etc/empty", b""),
        entry("pipe", kind=tarfile.FIFOTYPE),
    )


CHANGES = {
    "whiteouts": lambda: [tar(entry("etc/.wh.old", b""), entry("etc/.wh.sub", b""), entry(".wh.bin", b""))],
    "whiteout of nothing": lambda: [tar(entry("new"), entry("new/.wh.ghost", b""))],
    "opaque folder": lambda: [tar(entry("etc"), entry("etc/.wh..wh..opq", b""), entry("etc/new", b"new"))],
    "opaque mark last": lambda: [tar(entry("etc/sub"), entry("etc/sub/new", b"new"), entry("etc/.wh..wh..opq", b""))],
    "opaque root": lambda: [tar(entry(".wh..wh..opq", b""), entry("etc"), entry("etc/new", b"new"))],
    "above an opaque folder": lambda: [tar(entry("etc/.wh..wh..opq", b"")), tar(entry("etc/sub/new", b"new"))],
    "deleted and made again": lambda: [tar(entry(".wh.etc", b""), entry("etc"), entry("etc/new", b"new"))],
    "made again a layer later": lambda: [tar(entry(".wh.home", b"")), tar(entry("home/user/new", b"new"))],
    "file and folder swap": lambda: [tar(entry("etc/sub", b"file"), entry("etc/old")), tar(entry("etc/sub"))],
    "implied folders keep their owner": lambda: [tar(entry("tmp/new", b"new"), entry("home/user/new", b"new"))],
    "through lower links": lambda: [tar(entry("bin/new", b"new"), entry("absolute/bin/newer", b"newer"))],
    "whiteouts under a new file": lambda: [tar(entry("etc", b"file"), entry("etc/.wh.old", b""))],
    "folder over a link": lambda: [tar(entry("bin"), entry("bin/new", b"new"))],
    "hard link to a lower file": lambda: [tar(entry("again", hard="bin/server"))],
    "written twice": lambda: [tar(entry("a", b"first"), entry("b", hard="a"), entry("a", b"second"))],
    "the same layer twice": lambda: [tar(entry("a", b"1")), tar(entry("a", b"2")), tar(), tar(entry("a", b"1")), tar()],
    "odd names": lambda: [tar(*(entry(name, b"x") for name in ["-", "!a", " b ", "é\n", "\udcff", "n" * 255]))],
    "a wide folder": lambda: [
        tar(*(entry(f"wide/{'n' * (i % 90)}{i}", b"%d" % i) for i in range(700))),
        tar(*(entry(f"wide/.wh.{'n' * (i % 90)}{i}", b"") for i in range(0, 700, 3))),
    ],
    "zeros": lambda: [tar(entry("zeros", bytes(3 << 20) + b"end"), entry("only", bytes(1 << 20)))],
}


@pytest.mark.parametrize("case", CHANGES)
def test_an_image_mounts_as_umoci_unpacks_it(tmp_path, case):
    require_root()
    source = layout(tmp_path / "oci", base(), *CHANGES[case]())
    image = ImageStore(tmp_path / "store").import_(source, "image")
    tool("umoci", "raw", "unpack", "--image", f"{source}:latest", tmp_path / "expected")
    for layer in image.layers:
        tool("fsck.erofs", layer.path)
    with mounted(image, tmp_path) as root:
        assert listing(root) == listing(tmp_path / "expected")


def change_at_random(root, rng, steps):
    for _ in range(steps):
        folders = sorted(root / name for name, seen in listing(root).items() if seen["mode"][0] == "d")
        path = rng.choice([root, *folders]) / rng.choice("abcd")
        if path.is_dir() and not path.is_symlink():
            if rng.random() < 0.5:
                continue
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
        if (action := rng.choice(["folder", "folder", "file", "file", "link", "delete"])) == "folder":
            path.mkdir(rng.choice([0o755, 0o700, 0o1777]))
        elif action == "file":
            path.write_bytes(rng.randbytes(rng.choice([0, 1, 4095, 4096, 4097])))
            os.utime(path, (0, rng.randrange(2**31)))
        elif action == "link":
            path.symlink_to("nowhere")
        if action != "delete":
            os.lchown(path, rng.choice([0, 5, 70_000]), rng.choice([0, 9]))


@pytest.mark.parametrize("seed", range(3))
def test_layers_that_umoci_packs_from_random_changes(tmp_path, seed):
    require_root()
    rng, name, bundle = random.Random(seed), f"{tmp_path}/oci:latest", tmp_path / "bundle"
    tool("umoci", "init", "--layout", tmp_path / "oci")
    tool("umoci", "new", "--image", name)
    tool("umoci", "unpack", "--image", name, bundle)
    for _ in range(4):
        change_at_random(bundle / "rootfs", rng, 25)
        tool("umoci", "repack", "--refresh-bundle", "--image", name, bundle)
    with mounted(ImageStore(tmp_path / "store").import_(tmp_path / "oci", "image"), tmp_path) as root:
        assert listing(root) == listing(bundle / "rootfs")


@pytest.mark.parametrize("seed", range(3))
def test_commits_of_random_changes(tmp_path, seed):
    rng, store = random.Random(seed), ImageStore(tmp_path / "store")
    image, expected = store.import_(layout(tmp_path / "oci", base()), "image"), None
    for _ in range(5):
        with mounted(image, tmp_path) as root:
            assert expected in (None, listing(root))
            change_at_random(root, rng, 25)
            expected = listing(root)
            image = store.commit(upper_entries(str(root.parent / "upper")), image, "image")
    assert len(store.get("image").layers) == 6


def test_a_commit_keeps_links_attributes_and_odd_names_and_follows_no_link(tmp_path):
    store = ImageStore(tmp_path / "store")
    parent = store.import_(layout(tmp_path / "oci", base(), config={"Env": ["A=b"], "WorkingDir": "/w"}), "parent")
    (secret := tmp_path / "secret").write_text("the host's own")
    with mounted(parent, tmp_path) as root:
        shutil.rmtree(root / "etc")
        (root / "etc").mkdir()
        (root / ".wh.usr").write_text("a plain file")
        (root / "twin").hardlink_to(root / ".wh.usr")
        os.setxattr(root / "twin", "user.bytes", b"\xff\0")
        os.utime(root / "twin", ns=(0, -1_500_000_001))
        (root / "file").symlink_to(secret)
        (root / "folder").symlink_to(tmp_path)
        expected = listing(root)
        with socket.socket(socket.AF_UNIX) as listener, opened(root) as descriptor:
            listener.bind(f"/proc/self/fd/{descriptor}/socket")
        child = store.commit(upper_entries(str(root.parent / "upper")), parent, "child")
    assert (child.env["A"], child.workdir, child.layers[:1]) == ("b", "/w", parent.layers)
    assert secret.read_bytes() not in child.layers[1].path.read_bytes()
    with mounted(store.get("child"), tmp_path) as root:
        assert listing(root) == expected


def test_links_in_a_layer_stay_inside_the_image(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("kept")
    links = [entry("up", link="../../../../../.." + str(outside)), entry("there", link=str(outside))]
    writes = [entry("up/one", b"1"), entry("there/two", b"2"), entry("there/.wh.kept", b"")]
    source = layout(tmp_path / "oci", tar(*links, *writes, entry(f"{outside}/three", b"3")))
    image = ImageStore(tmp_path / "store").import_(source, "image")
    assert list(listing(outside)) == ["kept"]
    with mounted(image, tmp_path) as root:
        assert list(listing(root / str(outside)[1:])) == ["one", "three", "two"]


def test_an_image_gets_no_device_no_overlay_attribute_and_no_toolkit_of_its_own(tmp_path):
    forged = {"SCHILY.xattr.trusted.overlay.opaque": "y", "SCHILY.xattr.trusted.overlay.redirect": "/home"}
    upper = tar(
        entry("etc", pax_headers=forged),
        entry("disk", kind=tarfile.BLKTYPE, devmajor=8),
        entry("sly", link="/.posttrain"),
        entry("sly/bin/python3", b"forged"),
    )
    image = ImageStore(tmp_path / "store").import_(layout(tmp_path / "oci", base(), upper), "image")
    with mounted(image, tmp_path) as root:
        assert {"etc/old", "disk", ".posttrain"} & set(listing(root)) == {"etc/old"}
