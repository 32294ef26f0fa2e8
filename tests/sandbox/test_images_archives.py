"""Every packaging of an image gives the same layers, and a damaged one gives a ValueError and no image."""

import gzip
import json
import os
import random
import tarfile
from contextlib import suppress

import pytest

from posttrain.sandbox.images import ImageStore, erofs
from tests.sandbox.layouts import blob, digest, entry, index, layout, manifest, tar, tool

SETTINGS = {"Env": ["PATH=/opt/bin", "A=b=c"], "WorkingDir": "/work"}


def layers():
    first = tar(entry("etc/a", random.Random(0).randbytes(50_000)), entry("etc/b", b"b"))
    second = tar(entry("etc/.wh.b", b""), entry("c", b"c"))
    # Cut to two blocks of padding, as Go writes them: skopeo's zstd:chunked drops any more, and breaks the digest.
    return [layer[: -(-len(layer.rstrip(b"\0")) // 512) * 512 + 1024] for layer in (first, second)]


def copy(source, destination, *options):
    tool("skopeo", "--insecure-policy", "copy", *options, f"oci:{source}:latest", destination)


def packed(folder, path, mode="w"):
    with tarfile.open(path, mode) as archive:
        archive.add(folder, ".")


def old_docker_save(source, path):
    """Docker up to 24: a folder for each layer, and a link where a layer repeats."""
    config = next(data for one in source.glob("blobs/*/*") if b"diff_ids" in (data := one.read_bytes()))
    name = f"{digest(config)[7:]}.json"
    listed = json.dumps([{"Config": name, "RepoTags": None, "Layers": ["1/layer.tar", "2/layer.tar"]}]).encode()
    files = [entry("0/layer.tar", layers()[0]), entry("1/layer.tar", link="../0/layer.tar")]
    path.write_bytes(
        tar(*files, entry("2/layer.tar", layers()[1]), entry(name, config), entry("manifest.json", listed))
    )


def new_docker_save(source, path):
    """Docker 25 and later: an OCI layout, with the old manifest beside it."""
    image = next(json.loads(data) for one in source.glob("blobs/*/*") if b'"layers": [' in (data := one.read_bytes()))
    config, *blobs = (f"blobs/{one['digest'].replace(':', '/')}" for one in [image["config"], *image["layers"]])
    (source / "manifest.json").write_text(json.dumps([{"Config": config, "RepoTags": ["a:b"], "Layers": blobs}]))
    packed(source, path)


PACKAGINGS = {
    "oci archive": lambda source, path: copy(source, f"oci-archive:{path}"),
    "docker archive": lambda source, path: copy(source, f"docker-archive:{path}:name:tag"),
    "zstd": lambda source, path: copy(source, f"oci:{path}:x", "--dest-compress-format", "zstd"),
    "zstd in chunks": lambda source, path: copy(source, f"oci:{path}:x", "--dest-compress-format", "zstd:chunked"),
    "plain": lambda source, path: layout(path, *layers(), pack=bytes, config=SETTINGS),
    "gzipped archive": lambda source, path: packed(source, path, "w:gz"),
    "old docker save": old_docker_save,
    "new docker save": new_docker_save,
}


@pytest.mark.parametrize("packaging", PACKAGINGS)
def test_every_packaging_gives_the_same_image(tmp_path, packaging):
    source = layout(tmp_path / "oci", *layers(), config=SETTINGS)
    expected = ImageStore(tmp_path / "one").import_(source, "image")
    PACKAGINGS[packaging](source, path := tmp_path / "other")
    if packaging.startswith("zstd"):
        assert any(one.read_bytes().startswith(b"\x28\xb5\x2f\xfd") for one in path.glob("blobs/*/*"))
    image = ImageStore(tmp_path / "two").import_(path, "image")
    assert [layer.digest for layer in image.layers] == [layer.digest for layer in expected.layers]
    assert (image.env, image.workdir) == ({"PATH": "/opt/bin", "A": "b=c"}, "/work")


def test_a_tag_and_the_platform_pick_the_image(tmp_path):
    source, store = tmp_path / "oci", ImageStore(tmp_path / "store")

    def image(workdir, architecture="amd64"):
        described = manifest(source, layers(), config={"WorkingDir": workdir}, architecture=architecture)
        return {**described, "platform": {"os": "linux", "architecture": architecture}}

    absent = {"digest": digest(b""), "platform": {"os": "unknown", "architecture": "unknown"}}
    many = blob(source, {"manifests": [image("/s390x", "s390x"), image("/two"), absent]}, "index")
    index(source, one=image("/one"), **{"example.org/library/two:1": many})
    assert [store.import_(source, "image", tag).workdir for tag in ("one", "two:1")] == ["/one", "/two"]
    for tag in (None, "three"):
        with pytest.raises(ValueError, match=r"choose a tag from \['example.org/library/two:1', 'one'\]"):
            store.import_(source, "image", tag)


def refused(tmp_path, source, message):
    store = ImageStore(tmp_path / "store")
    with pytest.raises(ValueError, match=message):
        store.import_(source, "image")
    assert store.names() == list((store.folder / "incoming").iterdir()) == []


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: tar(entry("../escape", b"x")), "outside the image's root"),
        (lambda: tar(entry("a/../../escape", b"x")), "outside the image's root"),
        (lambda: tar(entry("a", hard="../../etc/passwd")), "outside the image's root"),
        (lambda: tar(entry("a", hard="/etc/passwd")), "must point to a file in the image"),
        (lambda: tar(entry("a"), entry("a/b", hard="a")), "must point to a file in the image"),
        (lambda: tar(entry("a", link="a"), entry("a/b", b"x")), "too many levels"),
        (lambda: tar(entry("a", b"x"), entry("a/b", b"x")), "is no folder"),
        (lambda: tar(entry("n" * 256, b"x")), "names of 255 bytes"),
        (lambda: tar(entry("n/" * 3000, b"x")), "at most 4095 bytes"),
        (lambda: tar(entry("a", b"x", uid=1 << 32)), "out of range"),
        (lambda: tar(entry("a", b"x", pax_headers={"mtime": "1e999999"})), "out of range"),
        (lambda: tar(entry("a", b"x", pax_headers={"comment": "x" * (2 << 20)})), "header states a size"),
        (lambda: entry("a", b"", size=erofs.MAX_BYTES)[0].tobuf(), "at most 64 GiB"),
        (lambda: tar(entry("a", b"x" * 5000))[:2000], "unexpected end"),
        (lambda: tar(entry("a", b"x"))[:1024] + b"?" * 1024, "no valid tar archive"),
    ],
)
def test_a_bad_layer_is_refused(tmp_path, layer, message):
    refused(tmp_path, layout(tmp_path / "oci", layer()), message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "s390x"}, "is for linux/s390x"),
        ({"rootfs": {"diff_ids": [digest(b""), digest(b"")]}}, "does not match its digest"),
        ({"rootfs": {"diff_ids": ["sha256:../../x", "md5:0"]}}, "no SHA-256 digest"),
        ({"rootfs": {"diff_ids": []}}, "different numbers of layers"),
        ({"rootfs": None}, "malformed"),
        ({"config": {"Env": [1]}}, "malformed"),
        ({"config": {"Env": ["A=\0"]}}, "NUL"),
        ({"pack": lambda layer: gzip.compress(layer)[:-20]}, "cannot import"),
        ({"pack": lambda layer: b"\x28\xb5\x2f\xfd" + layer}, "cannot import"),
    ],
)
def test_a_bad_description_is_refused(tmp_path, options, message):
    refused(tmp_path, layout(tmp_path / "oci", *layers(), **options), message)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_any_changed_or_missing_blob_is_noticed(tmp_path, pack):
    source, rng = layout(tmp_path / "oci", *layers(), pack=pack), random.Random(0)
    for number, path in enumerate(sorted(source.glob("blobs/*/*"))):
        original = path.read_bytes()
        for at in (4, len(original) - 1, *rng.sample(range(len(original)), 4)):
            path.write_bytes(original[:at] + bytes([original[at] ^ 1]) + original[at + 1 :])
            refused(tmp_path / str(number), source, "cannot import")
        path.unlink()
        refused(tmp_path / str(number), source, "is missing")
        path.write_bytes(original)


def test_a_layer_with_random_damage_is_refused_or_sound(tmp_path):
    rng, store = random.Random(0), ImageStore(tmp_path / "store")
    noted = entry("é", b"x", pax_headers={"SCHILY.xattr.user.a": "b", "mtime": "1.5", "uid": "12", "size": "1"})
    original = tar(noted, entry("l" * 120, link="t" * 120), entry("h", hard="é"))
    places = [at for at, byte in enumerate(original) if byte]
    for _ in range(60):
        damaged = bytearray(original)
        damaged[rng.choice(places)] = rng.choice(b"\0-9/.=\n\xff")
        with suppress(ValueError):
            store.import_(layout(tmp_path / "oci", bytes(damaged)), "image")
    stored = list(store.folder.glob("layers/*"))
    assert stored
    for path in stored:
        tool("fsck.erofs", path)


def test_what_is_no_image_is_refused(tmp_path):
    (tmp_path / "text").write_text("hello")
    (tmp_path / "export.tar").write_bytes(layers()[0])
    os.mkfifo(tmp_path / "pipe")
    refused(tmp_path, tmp_path / "absent", "no such file")
    refused(tmp_path, tmp_path / "pipe", "no such file")
    refused(tmp_path, tmp_path / "text", "cannot import")
    refused(tmp_path, tmp_path / "export.tar", "neither an OCI layout")


def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path):
    (tmp_path / "private.tar").write_bytes(private := layers()[0])
    (source := tmp_path / "saved").mkdir()
    (source / "config").write_text(json.dumps({"rootfs": {"diff_ids": [digest(private)]}}))
    (source / "link").symlink_to(tmp_path / "private.tar")
    for name in ("../private.tar", str(tmp_path / "private.tar"), "link"):
        (source / "manifest.json").write_text(json.dumps([{"Config": "config", "Layers": [name]}]))
        refused(tmp_path, source, "outside the image's folder")
