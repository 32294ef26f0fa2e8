"""The toolkit (busybox and Python) and the default image's skeleton, gathered from the host by allow-list."""

import importlib.util
import io
import marshal
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path

from posttrain.sandbox.errors import IsolationUnavailable
from posttrain.sandbox.images.layers import TOOLKIT
from posttrain.sandbox.images.upper import Entry

BUSYBOX, PYTHON = f"{TOOLKIT}/bin/busybox", f"{TOOLKIT}/bin/python3"
_VERSION = f"python{sysconfig.get_python_version()}"
_MODULES = sys.stdlib_module_names - {"idlelib", "tkinter", "_tkinter", "turtle", "turtledemo", "lib2to3", "ensurepip"}
_UNCHECKED_PYC = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
_ETC = {
    "passwd": "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "hosts": "127.0.0.1 localhost\n::1 localhost\n",
}


def static_busybox() -> Path:
    if (path := shutil.which("busybox")) is None or _libraries([Path(path)]):
        raise IsolationUnavailable("needs a statically linked busybox on PATH: apt-get install busybox-static")
    return Path(path)


def fingerprint() -> str:
    """Changes when the programs that the toolkit copies do, or this recipe."""
    files = [Path(sys.executable).resolve(), Path(shutil.which("busybox") or static_busybox())]
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return repr((sys.version, stamps, Path(__file__).read_text()))


def file_entry(name: str, content: bytes, mode: int = 0o644) -> Entry:
    info = tarfile.TarInfo(name)
    info.size, info.mode = len(content), mode
    return info, io.BytesIO(content)


def toolkit_entries() -> Iterator[Entry]:
    yield file_entry(BUSYBOX, static_busybox().read_bytes(), 0o755)
    yield from (_link(f"{TOOLKIT}/bin/{applet}", "busybox") for applet in _applets())
    python, library = Path(sys.executable).resolve(), f"{TOOLKIT}/{sys.platlibdir}/{_VERSION}"
    yield file_entry(f"{TOOLKIT}/libexec/python3", python.read_bytes(), 0o755)
    yield from _standard_library(library)
    folder = Path(sysconfig.get_path("platstdlib", vars={"platbase": sys.base_exec_prefix})) / "lib-dynload"
    extensions = sorted(path for path in folder.glob("*.so") if path.name.split(".")[0] in _MODULES)
    yield _folder(f"{library}/lib-dynload")
    yield from (file_entry(f"{library}/lib-dynload/{path.name}", path.read_bytes()) for path in extensions)
    libraries = _libraries([python, *extensions])
    # glibc loads this one by itself when a thread exits early.
    libraries |= {path.name: path for path in libraries["libc.so.6"].parent.glob("libgcc_s.so.1")}
    yield from (file_entry(f"{TOOLKIT}/lib/{name}", path.read_bytes(), 0o755) for name, path in libraries.items())
    # Python brings its own loader and C library, since an image may have others or none.
    loader = next(name for name in libraries if name.startswith("ld-"))
    command = f"{TOOLKIT}/lib/{loader} --library-path {TOOLKIT}/lib --argv0 {PYTHON} {TOOLKIT}/libexec/python3"
    yield file_entry(PYTHON, f'#!{BUSYBOX} sh\nexec {command} "$@"\n'.encode(), 0o755)


def skeleton_entries() -> Iterator[Entry]:
    """The default image: the usual folders, and links to the toolkit."""
    yield from (_folder(name) for name in ("dev", "proc", "sys", "run", "home", "usr/local/bin"))
    yield from (_folder("tmp", 0o1777), _folder("var/tmp", 0o1777), _folder("root", 0o700))
    yield from (file_entry(f"etc/{name}", text.encode()) for name, text in _ETC.items())
    yield from (_link("bin", "usr/bin"), _link("sbin", "usr/bin"), _link("usr/sbin", "bin"))
    yield from (_link(f"usr/bin/{name}", BUSYBOX) for name in ("busybox", *_applets()))
    yield from (_link(f"usr/bin/{name}", PYTHON) for name in ("python", "python3"))


def unpack(entries: Iterable[Entry], root: Path) -> None:
    """Write this module's own entries into a folder. Not for an archive's, whose paths it would trust."""
    for info, content in entries:
        path = root / info.name.lstrip("/")
        for parent in reversed(path.parents[: info.name.lstrip("/").count("/")]):
            parent.mkdir(exist_ok=True)
            parent.chmod(0o755)
        if info.issym():
            path.symlink_to(info.linkname)
            continue
        if content is None:
            path.mkdir(exist_ok=True)
        else:
            path.write_bytes(content.read())
        path.chmod(info.mode)


def _standard_library(destination: str) -> Iterator[Entry]:
    """Sources, with bytecode because a read-only layer cannot cache any."""
    library = Path(sysconfig.get_path("stdlib"))
    for top in sorted(library.iterdir()):
        if top.name.removesuffix(".py") not in _MODULES and not top.match("_sysconfigdata*.py"):
            continue
        for path in sorted(top.rglob("*.py")) if top.is_dir() else [top]:
            if {"test", "tests"}.isdisjoint((relative := path.relative_to(library)).parts):
                yield file_entry(f"{destination}/{relative}", path.read_bytes())
                code = SourceFileLoader(path.stem, str(path)).get_code(path.stem)
                cached = relative.parent / "__pycache__" / f"{path.stem}.{sys.implementation.cache_tag}.pyc"
                yield file_entry(f"{destination}/{cached}", _UNCHECKED_PYC + marshal.dumps(code))


def _libraries(programs: list[Path]) -> dict[str, Path]:
    env = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}  # and no LD_PRELOAD
    listing = subprocess.run(["ldd", *programs], env=env, capture_output=True, text=True).stdout
    return {Path(path).name: Path(path) for path in sorted(re.findall(r"(?:=> |\t)(/.*) \(0x", listing))}


def _applets() -> list[str]:
    return [
        name for name in subprocess.check_output([static_busybox(), "--list"], text=True).split() if name != "busybox"
    ]


def _folder(name: str, mode: int = 0o755) -> Entry:
    info = tarfile.TarInfo(name)
    info.type, info.mode = tarfile.DIRTYPE, mode
    return info, None


def _link(name: str, target: str) -> Entry:
    info = tarfile.TarInfo(name)
    info.type, info.linkname = tarfile.SYMTYPE, target
    return info, None
