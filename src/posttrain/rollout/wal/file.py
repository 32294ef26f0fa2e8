"""The log file on disk: one writer, whole appends, grouped syncs and atomic replacement."""

import contextlib
import fcntl
import io
import os
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path

from posttrain.disk import sync_path
from posttrain.rollout.wal.framing import FILE_HEADER, SYNCED, Kind, Record, frame

LOG_NAME = "tokens.wal"

_held_locks: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


class WalBusy(RuntimeError):
    """Another writer has the log open."""


def _drop_inherited_locks() -> None:
    # A forked worker that outlives a killed trainer would otherwise keep its successor out.
    for lock in list(_held_locks):
        lock.close()


os.register_at_fork(after_in_child=_drop_inherited_locks)


def lock_folder(folder: Path) -> io.FileIO:
    """Become the only writer, until the result is closed or the process ends."""
    lock = io.FileIO(folder / "lock", "a")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise WalBusy(f"another writer has the log in {folder} open; give each client its own folder") from None
    _held_locks.add(lock)
    return lock


class LogFile:
    """Call `keep` before anything else. A thread syncs every `sync_interval` seconds; `sync` is safe in any thread."""

    def __init__(self, folder: Path, sync_interval: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / LOG_NAME
        self.size = 0
        self._spare = self.path.with_suffix(".new")
        with contextlib.ExitStack() as stack:
            stack.enter_context(lock_folder(folder))
            self._spare.unlink(missing_ok=True)
            self.path.touch()
            self._file = stack.enter_context(io.FileIO(self.path, "r+"))
            sync_path(folder)
            sync_path(folder.parent)
            self._opened = stack.pop_all()
        self._unsynced = False
        self._failure: OSError | None = None
        # Taken in this order. An append takes only the second, so it never waits for the disk.
        self._syncing, self._writing = threading.Lock(), threading.Lock()
        self._closing = threading.Event()
        self._syncer = threading.Thread(target=self._sync_every, args=(sync_interval,), name="wal-sync", daemon=True)
        self._syncer.start()

    def keep(self, size: int) -> None:
        """Cut the file to its first `size` bytes, durably, and append from there. It needs no free space."""
        with self._syncing, self._writing:
            self._file.truncate(size)
            self.size = size or _write(self._file, FILE_HEADER, 0)
            self._fsync()
            self._unsynced = False

    def append(self, records: Iterable[Record]) -> None:
        """Hand the records to the operating system in one write. If that fails, none of them stays."""
        with self._writing:
            self._append(records)
            self._unsynced = True

    def sync(self) -> None:
        """Return once all that was appended is on the disk."""
        with self._syncing:
            with self._writing:
                self._check()
                if not self._unsynced:
                    return
                size, self._unsynced = self.size, False
            try:
                self._fsync()
            except BaseException:
                self._unsynced = True
                raise
            # The mark only helps to tell damage from a torn tail, so a full disk may go without it.
            with self._writing, contextlib.suppress(OSError):
                self._append([(Kind.SYNCED, SYNCED.pack(size))])

    def replace(self, records: Iterable[Record]) -> None:
        """Swap in a file of these records. A crash or a full disk leaves the old file or the new one, whole."""
        with self._syncing, self._writing:
            self._check()
            try:
                with io.FileIO(self._spare, "w") as spare:
                    size = _write(spare, FILE_HEADER, 0)
                    for kind, payload in records:
                        size = _write(spare, frame(kind, payload, size), size)
                    size = _write(spare, frame(Kind.SYNCED, SYNCED.pack(size), size), size)
                    os.fsync(spare.fileno())
                # Should the swap be cut short, nothing may go on writing to a file that has lost its name.
                self._failure = OSError("its compaction was interrupted")
                self._spare.replace(self.path)
            finally:
                self._spare.unlink(missing_ok=True)
            self._file.close()
            self._file = io.FileIO(self.path, "r+")
            sync_path(self.path.parent)
            self.size, self._unsynced, self._failure = size, False, None

    def close(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        self._syncer.join()
        with self._opened, self._file:
            self.sync()

    def _append(self, records: Iterable[Record]) -> None:
        self._check()
        end, frames = self.size, []
        for kind, payload in records:
            frames.append(frame(kind, payload, end))
            end += len(frames[-1])
        try:
            self.size = _write(self._file, b"".join(frames), self.size)
        except BaseException:
            try:
                self._file.truncate(self.size)
            except OSError as error:
                self._failure = error
            raise

    def _fsync(self) -> None:
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            # Linux may drop the pages that it failed to write, so a second try could succeed without them.
            self._failure = error
            raise

    def _check(self) -> None:
        if self._failure is not None:
            raise OSError(f"{self.path} must be opened again: {self._failure}") from self._failure

    def _sync_every(self, seconds: float) -> None:
        with contextlib.suppress(OSError):  # kept in _failure, for the next append to raise
            while not self._closing.wait(seconds):
                self.sync()


def _write(file: io.FileIO, data: bytes, offset: int) -> int:
    """Write all of `data` at `offset`, and return where it ends."""
    while data:
        written = os.pwrite(file.fileno(), data, offset)
        data, offset = data[written:], offset + written
    return offset
