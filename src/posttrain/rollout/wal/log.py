"""The log as its writer and its readers see it."""

import errno
import math
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Self

from posttrain.disk import sync_path
from posttrain.rollout.engine import Tokens
from posttrain.rollout.request import Request, Rollout
from posttrain.rollout.wal.contents import Contents
from posttrain.rollout.wal.file import LOG_NAME, LogFile, lock_folder
from posttrain.rollout.wal.framing import FILE_HEADER, FORMAT_VERSION, Record, WalDamaged, replay

Folder = str | os.PathLike[str]

# The file is rewritten once it exceeds twice the live data plus this, so rewriting costs O(1) for each byte logged.
_COMPACTION_SLACK = 1 << 14


class WriteAheadLog:
    """Requests and their tokens, kept across crashes. Calls come from one thread at a time, except for `sync`.

    Whatever a method has added when it returns survives the death of the process. It survives that of the machine
    after `sync`, which a thread also calls every `sync_interval` seconds.
    """

    def __init__(self, folder: Folder, sync_interval: float = 1.0) -> None:
        if not 0 < sync_interval < math.inf:
            raise ValueError(f"sync_interval must be a positive number of seconds, got {sync_interval}")
        self._file = LogFile(Path(folder).absolute(), sync_interval)
        self._loaded: Contents | None = None
        try:
            self._load()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._load().handles

    def request_ids(self) -> list[str]:
        """The live requests, oldest first."""
        return list(self._load().handles)

    def is_finished(self, request_id: str) -> bool:
        return request_id in self and self._load().finish_reason(request_id) is not None

    def all_finished(self) -> bool:
        return all(map(self.is_finished, reversed(self._load().handles)))

    def rollout(self, request_id: str) -> Rollout:
        """What is logged of a request so far."""
        return self._load().rollout(request_id)

    def begin(self, requests: Iterable[Request]) -> None:
        """Add those that are new. If any differs from the logged request of its id, add none."""
        contents = self._load()
        new: dict[str, Request] = {}
        for request in requests:
            logged = request.id in contents.handles
            known = contents.request(request.id) if logged else new.setdefault(request.id, request)
            if known != request:
                raise ValueError(
                    f"request {request.id!r} is already in the log with another "
                    f"{' and '.join(request.differences(known))}; use a new id, or release the old request"
                )
        if new:
            self._commit(contents.begin_records(list(new.values())))

    def append(self, tokens: Tokens, stopped: Iterable[str] = ()) -> None:
        """Add one step's tokens, and say which requests they stop. Both are logged, or neither."""
        contents = self._load()
        # Prompts come first: without its tokens such a record does no harm, and the next attempt replaces it.
        self._commit([*contents.prompt_records(tokens.prompt_fields), contents.tokens_record(tokens, stopped)])

    def copy_from(self, folder: Folder, is_wanted: Callable[[str], bool]) -> None:
        """Add the requests of another log that are wanted, by id, and not here yet. Unfinished ones can resume here."""
        source, contents = _read(folder), self._load()
        if new := [id for id in source.handles if id not in contents.handles and is_wanted(id)]:
            self._commit(list(contents.copy_records(source, new)))

    def release(self, request_ids: Iterable[str]) -> None:
        """Forget requests and reclaim their space. Unknown ids are ignored, so that a release can be repeated."""
        if isinstance(request_ids, str):
            raise ValueError(f"release takes a list of ids, got the string {request_ids!r}")
        contents = self._load()
        known = {request_id for request_id in request_ids if request_id in contents.handles}
        if not known:
            return
        if len(known) == len(contents.handles):
            self._loaded = None
            self._file.keep(len(FILE_HEADER))
            self._loaded = Contents()
            return
        self._commit([contents.release_record(known)])
        if self._file.size > 2 * contents.compacted_size() + _COMPACTION_SLACK:
            try:
                self._file.replace(contents.compacted())
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # the release holds, and the next one tries again
                    raise

    def sync(self) -> None:
        self._file.sync()

    def close(self) -> None:
        self._file.close()

    def _load(self) -> Contents:
        if self._loaded is None or self._loaded.half_sorted:
            self._file.sync()  # so that the syncing thread has no mark to add meanwhile
            contents, data = Contents(), self._file.path.read_bytes()
            self._file.keep(replay(data, self._file.path, contents.apply))
            self._loaded = contents
        return self._loaded

    def _commit(self, records: Sequence[Record]) -> None:
        # After an exception in here, KeyboardInterrupt included, memory may differ from the file and is read anew.
        contents, self._loaded = self._load(), None
        self._file.append(records)
        for kind, payload in records:
            contents.apply(kind, memoryview(payload))
        self._loaded = contents


def _log_path(folder: Folder) -> Path:
    path = Path(folder) / LOG_NAME
    if not path.is_file():
        raise ValueError(f"{folder} holds no rollout log: it has no {LOG_NAME}")
    return path


def _read(folder: Folder) -> Contents:
    path, contents = _log_path(folder), Contents()
    replay(path.read_bytes(), path, contents.apply)
    return contents


def read_wal(folder: Folder) -> dict[str, Rollout]:
    """Every live request by its id. It changes nothing, and works while a writer has the log open."""
    contents = _read(folder)
    return {request_id: contents.rollout(request_id) for request_id in contents.handles}


def describe_wal(folder: Folder, limit: int | None = 50) -> str:
    """Totals, and a table of up to `limit` requests with the unfinished ones first.

    It changes nothing, and works while a writer has the log open. Of a damaged log it shows the part before the damage.
    """
    path, contents = _log_path(folder), Contents()
    data = path.read_bytes()
    version = f"format version {FORMAT_VERSION}, " if data.startswith(FILE_HEADER) else ""
    lines = [f"{path}: {version}{len(data):,} bytes"]
    try:
        if torn := len(data) - replay(data, path, contents.apply):
            lines.append(f"The last {torn:,} bytes are an incomplete write, which the next writer drops.")
    except WalDamaged as damage:
        lines.append(str(damage))

    states = {request_id: contents.finish_reason(request_id) or "unfinished" for request_id in contents.handles}
    counts = Counter(states.values())
    tokens = sum(len(contents.columns(request_id)[0]) for request_id in states)
    lines.append(
        f"{len(states):,} requests ({counts['unfinished']:,} unfinished, {counts['stop']:,} stop, "
        f"{counts['length']:,} length), {tokens:,} tokens"
    )
    shown = sorted(states, key=lambda request_id: states[request_id] != "unfinished")[:limit]
    if shown:
        lines += ["", f"{'state':<10}  {'prompt':>7}  {'tokens':>7}  {'budget':>7}  {'versions':>11}  id"]
    for request_id in shown:
        request, versions = contents.request(request_id), contents.columns(request_id)[2]
        ends = sorted({versions.min(), versions.max()}) if len(versions) else []
        lines.append(
            f"{states[request_id]:<10}  {len(request.prompt_ids):>7}  {len(versions):>7}  {request.max_new_tokens:>7}  "
            f"{'-'.join(map(str, ends)):>11}  {request_id!r}"  # repr keeps control characters off the terminal
        )
    if len(shown) < len(states):
        lines.append(f"... and {len(states) - len(shown):,} more")
    return "\n".join(lines)


def salvage_wal(folder: Folder) -> Path | None:
    """Cut a damaged log at the damage, and return the path of a copy of all of it. A sound log gives None."""
    path = _log_path(folder)
    with lock_folder(path.parent):
        try:
            replay(path.read_bytes(), path, lambda *_: None)
        except WalDamaged as damage:
            copy = shutil.copyfile(path, path.with_suffix(f".damaged-{time.time_ns()}"))
            sync_path(copy)
            sync_path(path.parent)
            os.truncate(path, damage.offset)
            return copy
    return None
