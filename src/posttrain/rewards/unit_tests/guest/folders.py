"""The tests keep the working folder, and the code gets a copy. Files that the tests name are copied to and fro."""

# ruff: noqa: PTH100, PTH101, PTH102, PTH103, PTH106, PTH108, PTH109, PTH112, PTH113  (paths cross as text)
# ruff: noqa: PTH114, PTH115, PTH116, PTH118, PTH119, PTH120, PTH123, PTH208, PTH211

from __future__ import annotations

import json
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from typing import Any

HOME = "/.unit-tests"
CODE_FOLDER, CODE_TEMP, TESTS_TEMP = f"{HOME}/code-work", f"{HOME}/code-temp", f"{HOME}/tests-temp"
CODE_USER = 61234  # the sandboxes' SECOND_USER; it owns nothing in any usual image
_COPIED_BYTES = 64 << 20
_TEST_FILE = re.compile(r"(.*/)?(tests?/.*|conftest\.py|pytest\.ini|test_[^/]*\.py|[^/]*_test\.py)")
_REMOVED, _FOLDER = 0, 1


def is_inside(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder + "/")


def is_test_file(name: str) -> bool:
    """By its path in the working folder."""
    return bool(_TEST_FILE.fullmatch(name))


def list_test_files() -> None:
    print(json.dumps([path[2:] for path in _walk(".") if is_test_file(path[2:]) and not os.path.isdir(path)]))


def become_code_user() -> None:
    """For good: nothing in a sandbox can gain privileges."""
    os.setgroups([])
    os.setgid(CODE_USER)
    os.setuid(CODE_USER)


def lay_out() -> None:
    """Prepares both folders, once the code and the test files are in the working folder."""
    job, root = json.load(sys.stdin), os.getcwd()
    hidden = {os.path.join(root, name) for name in job["hidden"]}
    if not job["is_agent"]:  # an agent has seen the tests that came with the image
        sources = (path for path in _walk(root, job["libraries"]) if path.endswith(".py") and os.path.isfile(path))
        hidden |= {path for path in sources if is_test_file(os.path.relpath(path))} - {os.path.abspath(job["solution"])}
    _copy_for_code(root, hidden, job["libraries"])
    os.mkdir(TESTS_TEMP, 0o700)
    os.mkdir(CODE_TEMP)
    os.chown(CODE_TEMP, CODE_USER, CODE_USER)
    for path in hidden:
        os.chmod(path, 0o600)
    for folder in (root, *job["libraries"]):  # either may lie under /root
        while folder != "/":
            if (mode := os.stat(folder).st_mode) & 0o005 != 0o005:
                os.chmod(folder, mode | 0o005)
            folder = os.path.dirname(folder)
    for path in (os.path.join(root, name) for name in job["changed"]):
        # Through a link, the tests could be made to read their own files as the code's output.
        if os.path.islink(path):
            target = os.path.realpath(path)
            if not is_inside(target, root) or any(is_inside(secret, target) for secret in hidden):
                os.unlink(path)
        elif os.path.basename(path) == "conftest.py" and os.path.isfile(path):
            os.unlink(path)


def laid_out_at() -> int:
    """By the clock of the files' times. Ask before the tests start."""
    return os.stat(TESTS_TEMP).st_ctime_ns


def _copy_for_code(root: str, hidden: set[str], libraries: list[str]) -> None:
    """And lets none but root write the original. Past a total size, files are linked, and so are only to be read."""
    room = _COPIED_BYTES
    for path in _walk(root, libraries):
        copy, status = CODE_FOLDER + path[len(root) :], os.lstat(path)
        if path in hidden:
            continue
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(path), copy)
            continue
        if status.st_mode & 0o022:
            os.chmod(path, status.st_mode & ~0o022)
        if stat.S_ISDIR(status.st_mode) and path not in libraries:
            os.mkdir(copy)
        elif stat.S_ISREG(status.st_mode) and (status.st_size <= room or path.endswith(".py")):
            room -= status.st_size
            shutil.copy(path, copy)
        else:
            os.symlink(path, copy)
        os.lchown(copy, CODE_USER, CODE_USER)


def _walk(path: str, not_into: Any = ()) -> Iterator[str]:
    """A folder comes before what it holds. No link is followed."""
    if os.path.lexists(path):
        yield path
    if os.path.isdir(path) and not os.path.islink(path) and path not in not_into:
        for name in sorted(set(os.listdir(path)) - {"__pycache__"}):
            yield from _walk(os.path.join(path, name), not_into)


class Mirror:
    """Keeps the files at and under some paths the same as the other process's copies of them."""

    def __init__(self) -> None:
        self.named: set[str] = set()
        self._known: dict[str, str | int] = {}

    def may_send(self, path: str) -> bool:
        return True

    def may_receive(self, path: str) -> bool:
        return True

    def changes(self) -> dict[str, str | int]:
        now: dict[str, str | int] = {}
        for path in filter(self.may_send, (path for named in self.named for path in _walk(named))):
            if os.path.isdir(path):
                now[path] = _FOLDER
            elif os.path.isfile(path):
                with open(path, "rb") as file:
                    now[path] = file.read().hex()
        changes = {path: content for path, content in now.items() if content != self._known.get(path)}
        changes.update(dict.fromkeys(self._known.keys() - now.keys(), _REMOVED))
        self._known = now
        return changes

    def apply(self, changes: dict[str, Any]) -> None:
        for path, content in sorted(changes.items()):
            if not self.may_receive(path):
                continue
            if content == _REMOVED:
                self._known.pop(path, None)
                if os.path.isfile(path):
                    os.unlink(path)
                continue
            self._known[path] = content
            os.makedirs(path if content == _FOLDER else os.path.dirname(path), exist_ok=True)
            if content != _FOLDER:
                if os.path.islink(path):
                    os.unlink(path)
                with open(path, "wb") as file:
                    file.write(bytes.fromhex(content))
        for path in sorted(changes, reverse=True):
            if changes[path] == _REMOVED and self.may_receive(path) and os.path.isdir(path) and not os.listdir(path):
                os.rmdir(path)
