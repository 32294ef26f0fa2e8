"""The folder of a run: what it was started with, and its metrics."""

import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from posttrain.disk import sync_path
from posttrain.training import metrics_file
from posttrain.training.files import UNFINISHED, read_json, write_atomically
from posttrain.training.progress import say
from posttrain.training.world import World

_FORMAT = 1
_RECORD = "run.json"


def stored_choices(path: str | Path) -> dict[str, Any]:
    """What the run in this folder decided at its first start; nothing for a new run."""
    return RunFolder(path, {}).choices if (Path(path).expanduser() / _RECORD).is_file() else {}


class RunFolder:
    """Making one only reads. It refuses a folder that holds anything but a run with the same `settings`.

    `choices` are what the run decided for itself at its first start, such as budgets taken from free memory.
    """

    def __init__(self, path: str | Path, settings: Mapping[str, Any]) -> None:
        self.path = Path(path).expanduser()
        self._settings = json.loads(json.dumps(settings, default=str))
        self.choices: dict[str, Any] = {"id": uuid.uuid4().hex}
        if (self.path / _RECORD).is_file():
            self._read_record()
        elif self.path.exists() and (
            not self.path.is_dir() or {each.name for each in self.path.iterdir()} - {_RECORD + UNFINISHED}
        ):
            raise ValueError(f"{self.path} holds something that is not a run; choose a new or empty folder")

    @contextmanager
    def claimed(self, world: World) -> Iterator[None]:
        """Make the folder, and keep other runs out of it."""
        if not world.agrees(json.dumps(self._settings, sort_keys=True)):
            raise ValueError("the ranks were given different settings, models or prompts")
        with ExitStack() as stack:
            with world.together():
                if world.leads:
                    self._lock(stack)
            yield

    def begin(self, step: int) -> None:
        """Record the run, and drop the metrics of the steps after `step`, which will be done again."""
        record = {"format": _FORMAT, "settings": self._settings, "choices": self.choices}
        write_atomically(self.path / _RECORD, json.dumps(record, indent=2) + "\n")
        if (metrics := self.path / metrics_file.NAME).exists() and metrics_file.is_damaged(self.path):
            copy = shutil.copy(metrics, f"{metrics}.damaged")
            say(f"warning: dropped the damaged lines of {metrics}; {copy} has the file as it was")
        self._write_rows([row for row in self._rows() if row["step"] <= step])

    def logged(self, step: int) -> dict[str, float]:
        return next((row for row in self._rows() if row["step"] == step), {})

    def amend(self, step: int, metrics: Mapping[str, float]) -> None:
        self._write_rows([{**row, **metrics} if row["step"] == step else row for row in self._rows()])

    def log(self, metrics: Mapping[str, float]) -> None:
        with (self.path / metrics_file.NAME).open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")
        sync_path(self.path / metrics_file.NAME)

    def _rows(self) -> list[dict[str, Any]]:
        return metrics_file.read_metrics(self.path) if (self.path / metrics_file.NAME).exists() else []

    def _write_rows(self, rows: list[dict[str, Any]]) -> None:
        write_atomically(self.path / metrics_file.NAME, "".join(json.dumps(row) + "\n" for row in rows))

    def _lock(self, stack: ExitStack) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise ValueError(f"another run is using {self.path}") from error
        except OSError as error:
            raise ValueError(f"cannot write to {self.path}: {error.strerror}") from error

    def _read_record(self) -> None:
        try:
            record = read_json(self.path / _RECORD)
            version, settings, self.choices = record["format"], dict(record["settings"]), dict(record["choices"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{self.path / _RECORD} is not the record of a run; choose a new or empty folder"
            ) from error
        if version != _FORMAT:
            raise ValueError(f"the run in {self.path} has format {version}, and this release reads {_FORMAT}")
        if (recipe := settings.get("recipe", "distill")) != self._settings.get("recipe", recipe):
            raise ValueError(f"{self.path} holds a run of {recipe}; choose a new or empty folder")
        changes = [
            f"{name} was {settings[name]} and is now {value}"
            for name, value in self._settings.items()
            if settings.get(name, value) != value
        ]
        if changes:
            raise ValueError(f"the run in {self.path} has other settings: {'; '.join(changes)}")
