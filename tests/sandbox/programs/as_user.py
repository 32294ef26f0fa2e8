"""Runs Python as an ordinary user, in FOLDER: as_user FOLDER [--subordinate-ids] [--in-namespace] ARGUMENTS

Root's own folders may hold Python and this checkout. A private mount namespace opens a way to them.
"""

import os
import shutil
import sys
from pathlib import Path

from posttrain.sandbox.guest.agent import linux
from posttrain.sandbox.substrates.rootless import enter_user_namespace

USER = 4242
_PRIVATE = 1 << 18


def open_ways(paths):
    linux.call("unshare", linux.NEWNS)
    linux.mount("", "/", flags=linux.RECURSIVE | _PRIVATE)
    held = {path: os.open(path, os.O_PATH) for path in sorted(paths)}
    for path, descriptor in held.items():
        if closed := [above for above in path.parents if above.exists() and not above.stat().st_mode & 1]:
            linux.mount("way", str(closed[-1]), "tmpfs", 0, "mode=755")
        if not path.exists():
            path.mkdir(parents=True)
            linux.mount(f"/proc/self/fd/{descriptor}", str(path), flags=linux.BIND)


if __name__ == "__main__":
    folder, *arguments = sys.argv[1:]
    os.umask(0o022)
    shutil.chown(folder, USER, USER)
    needed = folder, sys.base_prefix, sys.prefix, Path.cwd(), Path(shutil.which("runc")).parents[1]
    open_ways({Path(path).resolve() for path in needed})
    if arguments[0] == "--subordinate-ids":
        ids = "tester:200000:65536"
        for name, line in {"passwd": f"tester:x:{USER}:{USER}::/:/bin/sh", "subuid": ids, "subgid": ids}.items():
            Path(folder, name).write_text(line + "\n")
            linux.mount(f"{folder}/{name}", f"/etc/{name}", flags=linux.BIND)
        del arguments[0]
    os.chdir(Path.cwd())
    os.setgroups([])
    os.setresgid(USER, USER, USER)
    os.setresuid(USER, USER, USER)
    linux.prctl(linux.SET_DUMPABLE, 1)
    os.environ.update(HOME=folder, TMPDIR=folder, PYTHONDONTWRITEBYTECODE="1")
    if arguments[0] == "--in-namespace":
        enter_user_namespace()
        del arguments[0]
    os.execv(sys.executable, [sys.executable, *arguments])
