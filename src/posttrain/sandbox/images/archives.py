"""Reads OCI layouts and `docker save` archives, as folders or tar files, and checks them against their digests."""

import gzip
import hashlib
import io
import json
import lzma
import platform
import re
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from posttrain.sandbox.images.layers import StrictHeader, tar_entries
from posttrain.sandbox.images.upper import Entry

_MAX_JSON, _MAX_MANIFESTS, _MAX_PLAIN_BYTES = 16 << 20, 4096, 256 << 30
_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
_NAME_KEYS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


@dataclass(frozen=True)
class Manifest:
    tags: list[str]
    config: str  # this and the layers are paths in the archive
    layers: list[str]

    def has_tag(self, tag: str) -> bool:
        return any(f"/{name}".endswith(f"/{tag}") for name in self.tags)


class _Hashed(io.RawIOBase):
    def __init__(self, source: IO[bytes]) -> None:
        self._source, self._hash = source, hashlib.sha256()

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        """A reader around this one closes it when it is dropped, and the rest is still to be hashed."""

    def readinto(self, buffer: Any) -> int:
        chunk = self._source.read(len(buffer))
        self._hash.update(chunk)
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def check(self, expected: str | None, name: str) -> None:
        while self.read(1 << 20):
            pass
        if expected not in (None, self._hash.hexdigest()):
            raise ValueError(f"{name} does not match its digest sha256:{expected}")


class Archive:
    def __init__(self, path: Path, tar: tarfile.TarFile | None) -> None:
        self._path, self._tar = path, tar
        self._members = {member.name.removeprefix("./"): member for member in tar or ()}

    def choose(self, tag: str | None) -> tuple[Manifest, dict[str, Any]]:
        """The one image with this tag, or the only one, with its configuration."""
        found = list(self._manifests())
        matching = [image for image in found if tag is None or image.has_tag(tag)]
        if len({image.config for image in matching}) != 1:
            tags = sorted({name for image in found for name in image.tags})
            raise ValueError(f"{len(matching)} images for linux/{_ARCHITECTURE} match; choose a tag from {tags}")
        config = self._json(matching[0].config)
        if not _runs_here(config):
            raise ValueError(f"the image is for {config['os']}/{config['architecture']}, not linux/{_ARCHITECTURE}")
        if len(config["rootfs"]["diff_ids"]) != len(matching[0].layers):
            raise ValueError("the image's manifest and configuration list different numbers of layers")
        return matching[0], config

    def entries(self, name: str, diff_id: str) -> Iterator[Entry]:
        """A layer's entries. The digests of its packed and plain bytes are checked after the last."""
        with self._open(name) as file:
            packed = _Hashed(file)
            plain = _Hashed(decompressed(io.BufferedReader(packed, 1 << 20)))
            yield from tar_entries(cast(IO[bytes], plain))
            plain.check(_hex(diff_id), f"layer {name}")
            packed.check(_digest_in(name), f"layer {name}")

    def _manifests(self) -> Iterator[Manifest]:
        # Docker 25 and later write both files, and the index may list platforms that were left out of the archive.
        if self._has("manifest.json"):
            for image in self._json("manifest.json"):
                yield Manifest(image.get("RepoTags") or [], image["Config"], image["Layers"])
            return
        if not self._has("index.json"):
            raise ValueError("it has neither an OCI layout's index.json nor the manifest.json of `docker save`")
        pending: list[tuple[str, list[str]]] = [("index.json", [])]
        for name, tags in pending:
            if "manifests" not in (document := self._json(name)):
                yield Manifest(tags, _blob(document["config"]), [_blob(layer) for layer in document["layers"] or ()])
            for child in document.get("manifests") or ():
                if _runs_here(child.get("platform") or {}):
                    notes = child.get("annotations") or {}
                    pending.append((_blob(child), tags + [notes[key] for key in _NAME_KEYS if key in notes]))
            if len(pending) > _MAX_MANIFESTS:
                raise ValueError(f"it has more than {_MAX_MANIFESTS} manifests")

    def _json(self, name: str) -> Any:
        with self._open(name) as file:
            if len(text := file.read(_MAX_JSON + 1)) > _MAX_JSON:
                raise ValueError(f"{name} is larger than {_MAX_JSON >> 20} MiB")
        _Hashed(io.BytesIO(text)).check(_digest_in(name), name)
        try:
            return json.loads(text)
        except ValueError as error:
            raise ValueError(f"{name} is no valid JSON: {error}") from error

    def _has(self, name: str) -> bool:
        return name.removeprefix("./") in self._members if self._tar else (self._path / name).is_file()

    def _open(self, name: str) -> IO[bytes]:
        if not self._has(name):
            raise ValueError(f"{name} is missing")
        if self._tar:
            return cast(IO[bytes], self._tar.extractfile(self._members[name.removeprefix("./")]))
        if not (path := (self._path / name).resolve()).is_relative_to(self._path.resolve()):
            raise ValueError(f"{name} lies outside the image's folder")
        return path.open("rb")


@contextmanager
def open_archive(path: Path, scratch: Path) -> Iterator[Archive]:
    """Whatever is wrong with the archive, now or while it is read, is a ValueError that names it."""
    if not (path.is_file() or path.is_dir()):
        raise ValueError(f"cannot import {path}: no such file or folder")
    try:
        with ExitStack() as stack:
            yield Archive(path, None if path.is_dir() else stack.enter_context(_open_tar(path, scratch)))
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"cannot import {path}: malformed manifest or configuration ({error!r})") from error
    except (ValueError, EOFError, OSError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # the host's fault, such as a full disk; decompressors set none
            raise
        raise ValueError(f"cannot import {path}: {error}") from error


@contextmanager
def _open_tar(path: Path, scratch: Path) -> Iterator[tarfile.TarFile]:
    with path.open("rb") as file, tempfile.TemporaryFile(dir=scratch) as copy:
        # Members are read out of order, and a compressed stream would start over for each.
        if (plain := decompressed(file)) is not file:
            while chunk := plain.read(1 << 20):
                if copy.tell() > _MAX_PLAIN_BYTES:
                    raise ValueError(f"a compressed archive may hold {_MAX_PLAIN_BYTES >> 30} GiB at most")
                copy.write(chunk)
            copy.seek(0)
            plain = copy
        with tarfile.open(fileobj=plain, mode="r:", tarinfo=StrictHeader) as tar:
            yield tar


def _runs_here(described: dict[str, Any]) -> bool:
    return (described.get("os") or "linux", described.get("architecture") or _ARCHITECTURE) == ("linux", _ARCHITECTURE)


def _hex(digest: str) -> str:
    if not re.fullmatch("sha256:[0-9a-f]{64}", digest):
        raise ValueError(f"{digest[:100]!r} is no SHA-256 digest")
    return digest.removeprefix("sha256:")


def _blob(descriptor: dict[str, Any]) -> str:
    return f"blobs/sha256/{_hex(descriptor['digest'])}"


def _digest_in(name: str) -> str | None:
    """The digest that a file's name promises. The old `docker save` names only its configuration so."""
    match = re.fullmatch(r"blobs/sha256/([0-9a-f]{64})|([0-9a-f]{64})\.json", name)
    return match and (match[1] or match[2])


def decompressed(packed: io.BufferedReader) -> IO[bytes]:
    """Layers and kernel modules come plain or in any of three compressions, which their first bytes tell apart."""
    start = packed.peek(6)
    if start.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=packed))
    if start.startswith(b"\xfd7zXZ\0"):
        return cast(IO[bytes], lzma.LZMAFile(packed))
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow  # slow to import, and only zstd needs it

        return cast(IO[bytes], pyarrow.CompressedInputStream(packed, "zstd"))
    return packed
