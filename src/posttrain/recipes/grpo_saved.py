"""What GRPO saves beside a rollout batch's tokens, because a resumed run could not compute the same again."""

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from posttrain.training.files import write_atomically
from posttrain.training.progress import say

LOG = "student"  # the name of the token logs that are trained on
REWARDS, LOG_PROBS = "rewards", "log-probs"

_FORMAT = 1


def sample_key(id: str, token_ids: Sequence[int] | np.ndarray) -> str:
    """With its tokens, since a sample whose log was removed is drawn again."""
    return f"{id}/{zlib.crc32(np.asarray(token_ids, '<i4').tobytes()):08x}"


class SavedValues:
    """Values by `sample_key`, in the folder of the batch that ends with `last_step`. They are deleted with it."""

    def __init__(self, run_folder: Path, last_step: int, kind: str) -> None:
        self._folder, self._kind = next(run_folder.glob(f"wal/step-{last_step:06}-{LOG}-of-*")), kind

    def save(self, values: Mapping[str, Any]) -> None:
        """Each rank saves its own."""
        text = json.dumps({"format": _FORMAT, "crc32": _checksum(values), "values": values})
        write_atomically(self._folder / f"{self._kind}-{_checksum(sorted(values)):08x}.json", text)

    def load(self) -> dict[str, Any]:
        """All ranks' values."""
        return {
            key: value
            for path in sorted(self._folder.glob(f"{self._kind}-*.json"))
            for key, value in _read(path).items()
        }


def forget_rewards(run_folder: Path) -> None:
    for path in run_folder.glob(f"wal/*/{REWARDS}-*.json"):
        path.unlink()


def _read(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        version = record["format"]
        is_sound = version != _FORMAT or record["crc32"] == _checksum(record["values"])
    except (ValueError, KeyError, TypeError, RecursionError):
        is_sound = False
    if not is_sound:
        say(f"warning: {path} is damaged, and the run resumes without it")
        return {}
    if version != _FORMAT:
        raise ValueError(f"{path} has format {version}, and this release reads {_FORMAT}")
    return record["values"]


def _checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value).encode())
