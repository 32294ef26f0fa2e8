"""Sent into a sandbox as source: records, collects and applies changes. One is [mode, base64], or None if removed."""

import base64
import json
import os
import shutil
import stat
import sys
from pathlib import Path
from typing import Any

_BEFORE = Path("/tmp/.posttrain-files.json")


def record() -> None:
    _BEFORE.write_text(json.dumps(_listing()))


def collect(max_bytes: int) -> dict[str, Any] | None:
    """None if the changes are too large."""
    try:
        before = dict(json.loads(_BEFORE.read_text()))
    except (OSError, TypeError, ValueError):  # the agent tidied it away, so every file counts as changed
        before = {}
    now = _listing()
    changes: dict[str, Any] = dict.fromkeys(sorted(before.keys() - now.keys()))
    changed = [name for name in sorted(now) if now[name] != before.get(name)]
    if sum(len(name) + 32 for name in [*changes, *changed]) + sum(now[name][1] for name in changed) > max_bytes:
        return None
    for name in changed:
        mode, content = now[name][0], b""
        if stat.S_ISLNK(mode):
            content = os.fsencode(Path(name).readlink())
        elif stat.S_ISREG(mode):
            content = Path(name).read_bytes()
        changes[name] = [mode, base64.b64encode(content).decode()]
    return changes


def apply(changes: dict[str, Any]) -> None:
    """Whatever `changes` holds, nothing is written outside the working folder."""
    root = Path.cwd()
    for name in sorted(changes):
        path = root / name
        if path.name == ".." or path.parent.resolve() != path.parent or not path.parent.is_dir():
            continue
        if root not in path.parents:
            continue
        mode, content = changes[name] or (0, "")
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
        elif not stat.S_ISDIR(mode):
            shutil.rmtree(path)
        if stat.S_ISDIR(mode):
            path.mkdir(exist_ok=True)
        elif stat.S_ISLNK(mode):
            path.symlink_to(os.fsdecode(base64.b64decode(content)))
        elif stat.S_ISREG(mode):
            path.write_bytes(base64.b64decode(content))
            path.chmod(mode & 0o777)


def _listing() -> dict[str, list[int]]:
    listing = {}
    for folder, folders, files in os.walk("."):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (Path(folder, name) for name in folders + files):
            info = path.lstat()
            if stat.S_ISDIR(info.st_mode):
                listing[str(path)] = [stat.S_IFDIR, 0]
            elif path.absolute() != _BEFORE and (stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode)):
                listing[str(path)] = [info.st_mode, info.st_size, info.st_ctime_ns, info.st_mtime_ns]
    return listing


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.load(sys.stdin))))
