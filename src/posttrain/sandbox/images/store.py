"""Images as lists of content-addressed EROFS layers, in a folder that many processes and hosts may share.

Every file is written under a temporary name and then linked or renamed into place, and a layer never changes. So
there are no locks, and a killed import leaves nothing half done.
"""

import hashlib
import json
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from posttrain.disk import sync_path
from posttrain.sandbox.images import host
from posttrain.sandbox.images.archives import open_archive
from posttrain.sandbox.images.erofs import Reader
from posttrain.sandbox.images.layers import write_layer
from posttrain.sandbox.images.upper import Entry
from posttrain.sandbox.spec import Spec

FORMAT = 1
DEFAULT = "default"
MAX_LAYERS = 127
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ABANDONED_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Layer:
    digest: str  # the file's SHA-256, in hex
    path: Path


@dataclass(frozen=True)
class Image:
    name: str
    layers: tuple[Layer, ...]  # lowest first; a sandbox adds the toolkit
    env: Mapping[str, str] = field(default_factory=dict)
    workdir: str = "/"


class ImageStore:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()
        self._from_host: dict[str, Layer] = {}
        self._building = threading.Lock()
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        known = self._read(self.folder / "store.json")
        for name in ("layers", "images", "built", "incoming") if known is None else ():
            (self.folder / name).mkdir(exist_ok=True)
        if known is None:
            self._write(self.folder / "store.json")

    def toolkit(self) -> Layer:
        """busybox and Python under /.posttrain, which work in any image."""
        return self._host_layer("toolkit", host.toolkit_entries)

    def default(self) -> Image:
        return Image(DEFAULT, (self._host_layer("skeleton", host.skeleton_entries),), {"PATH": _PATH}, "/root")

    def get(self, name: str | None) -> Image:
        if name is None or name == DEFAULT:
            return self.default()
        if (record := self._read(self._record(name))) is None:
            raise ValueError(f"no image {name!r} in {self.folder}: add it with `posttrain sandbox import`")
        layers = tuple(map(self.layer, record["layers"]))
        if missing := [layer.digest for layer in layers if not layer.path.exists()]:
            raise ValueError(f"image {name!r} has lost its layer {missing[0]}: import it again")
        return Image(name, layers, record["env"], record["workdir"])

    def names(self) -> list[str]:
        return sorted(path.stem.replace("%", "/") for path in (self.folder / "images").glob("*.json"))

    def layer(self, digest: str) -> Layer:
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise ValueError(f"{digest!r} is no layer digest")
        return Layer(digest, self.folder / "layers" / f"{digest}.erofs")

    def import_(self, path: str | os.PathLike[str], name: str, tag: str | None = None) -> Image:
        """Add an OCI layout or a `docker save` archive, as a folder or a tar file. `tag` picks one of several."""
        self._record(name)
        layers: list[Layer] = []
        with open_archive(Path(path), self.folder / "incoming") as archive:
            manifest, config = archive.choose(tag)
            _check_depth(len(manifest.layers))
            for blob, diff_id in zip(manifest.layers, config["rootfs"]["diff_ids"], strict=True):
                recipe = repr(([layer.digest for layer in layers], diff_id))
                layers.append(self._built(recipe, archive.entries(blob, diff_id), layers, "oci"))
            settings = config.get("config") or {}
            env = {"PATH": _PATH} | dict(pair.partition("=")[::2] for pair in settings.get("Env") or ())
            workdir = "/" + (settings.get("WorkingDir") or "").lstrip("/")
            Spec(env=env, workdir=workdir)  # refuses what no command could be started with
        return self._name(Image(name, _without_repeats(layers), env, workdir))

    def commit(self, changes: Iterable[Entry], parent: Image, name: str) -> Image:
        """`parent` with the entries of an overlayfs upper folder as one more layer."""
        self._record(name)
        _check_depth(len(parent.layers) + 1)
        layer = self._add(changes, parent.layers, "upper")
        return self._name(replace(parent, name=name, layers=_without_repeats([*parent.layers, layer])))

    def _host_layer(self, kind: str, entries: Callable[[], Iterator[Entry]]) -> Layer:
        with self._building:
            if kind not in self._from_host:
                self._from_host[kind] = self._built(kind + host.fingerprint(), entries(), (), "toolkit")
            return self._from_host[kind]

    def _built(self, recipe: str, entries: Iterator[Entry], below: Sequence[Layer], kind: str) -> Layer:
        """The layer that this recipe gave before, or else a new one. Only then are the entries read."""
        note = self.folder / "built" / f"{hashlib.sha256(recipe.encode()).hexdigest()}.json"
        if (record := self._read(note)) is None or not (layer := self.layer(record["layer"])).path.exists():
            layer = self._add(entries, below, kind)
            self._write(note, layer=layer.digest)
        return layer

    def _add(self, entries: Iterable[Entry], below: Sequence[Layer], kind: str) -> Layer:
        with ExitStack() as stack, self._incoming() as (path, file):
            write_layer(file, entries, [Reader(stack.enter_context(lower.path.open("rb"))) for lower in below], kind)
            file.seek(0)
            layer = self.layer(hashlib.file_digest(file, "sha256").hexdigest())  # type: ignore[call-overload]
            os.fsync(file.fileno())
            # Not a rename: replacing a file that another host has mounted would cut that host off from it.
            with suppress(FileExistsError):
                os.link(path, layer.path)
        sync_path(layer.path.parent)
        return layer

    def _name(self, image: Image) -> Image:
        digests = [layer.digest for layer in image.layers]
        self._write(self._record(image.name), layers=digests, env=dict(image.env), workdir=image.workdir)
        for path in (self.folder / "incoming").iterdir():  # what killed imports left
            with suppress(FileNotFoundError, PermissionError):
                if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()
        return image

    def _record(self, name: str) -> Path:
        if (
            name == DEFAULT
            or not isinstance(name, str)
            or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:/@+-]{0,239}", name)
        ):
            raise ValueError(
                f"an image's name has up to 240 letters, digits and _.:/@+-, starts with a letter or digit, "
                f"and is not {DEFAULT!r}; got {name!r}"
            )
        return self.folder / "images" / f"{name.replace('/', '%')}.json"

    def _read(self, path: Path) -> dict[str, Any] | None:
        try:
            record = json.loads(path.read_bytes())
        except FileNotFoundError:
            return None
        if record.get("format") != FORMAT:
            raise ValueError(f"{path} has format {record.get('format')}, and this version of posttrain reads {FORMAT}")
        return record

    def _write(self, destination: Path, **record: Any) -> None:
        with self._incoming() as (path, file):
            file.write(json.dumps({"format": FORMAT, **record}).encode())
            file.flush()
            os.fsync(file.fileno())
            path.replace(destination)
        sync_path(destination.parent)

    @contextmanager
    def _incoming(self) -> Iterator[tuple[Path, IO[bytes]]]:
        path = self.folder / "incoming" / uuid.uuid4().hex
        try:
            with path.open("x+b") as file:
                yield path, file
        finally:
            path.unlink(missing_ok=True)


def _check_depth(layers: int) -> None:
    if layers > MAX_LAYERS:
        raise ValueError(f"an image has at most {MAX_LAYERS} layers, and this one would have {layers}")


def _without_repeats(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """overlayfs refuses the same folder twice, and the upper copy of a layer hides all that the lower one holds."""
    return tuple(reversed(dict.fromkeys(reversed(layers))))
