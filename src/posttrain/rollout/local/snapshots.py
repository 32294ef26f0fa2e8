"""Caches of suspended rows, one safetensors file for each. They only save time: whatever is amiss means a prefill."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from posttrain.models.decoding.decoder import Decoder
from posttrain.rollout.local.scheduler import Row
from posttrain.rollout.local.weights import digest

FORMAT = "posttrain-kv/1"

_FAULTS = (OSError, SafetensorError, RuntimeError, ValueError, TypeError, KeyError, MemoryError)
_log = logging.getLogger(__name__)


def save(folder: Path, rows: Iterable[Row], decoder: Decoder, identity: Callable[[], str]) -> None:
    """`identity` names all that a cache depends on besides its tokens."""
    for row in rows:
        path = _path(folder, row)
        try:
            tensors, layout = decoder.export(row, row.cached)
            if not tensors:
                continue
            tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
            tensors["token_ids"] = torch.tensor(row.tokens[: row.cached])
            if row.routing is not None:
                tensors["routing"] = torch.from_numpy(row.routing[: row.cached])
            metadata = {"format": FORMAT, "identity": identity(), "layout": json.dumps(layout)}
            folder.mkdir(parents=True, exist_ok=True)
            save_file(tensors, path, metadata | {"checksum": _checksum(metadata, tensors)})
        except _FAULTS as error:
            _log.warning("cannot save caches in %s, so they will be recomputed: %s", folder, error)
            with contextlib.suppress(OSError):
                path.unlink()
            return


def load(folder: Path, row: Row, decoder: Decoder, identity: Callable[[], str]) -> int:
    """Give the decoder the row's saved cache, if one fits, and return how many tokens it covers."""
    path = _path(folder, row)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT or metadata["identity"] != identity():
                raise ValueError("it belongs to other weights or another format")
            # Copies, because the file may be rewritten while a tensor that maps it is in use.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if metadata["checksum"] != _checksum(metadata, tensors):
            raise ValueError("it is damaged")
        token_ids = tensors.pop("token_ids").tolist()
        if token_ids != row.tokens[:-1][: len(token_ids)]:
            raise ValueError("it holds other tokens")
        if "routing" in tensors:
            row.keep_routing(0, tensors.pop("routing").numpy())
        decoder.load(row, len(token_ids), tensors, json.loads(metadata["layout"]))
    except FileNotFoundError:
        return 0
    except _FAULTS as error:
        _log.info("recomputing the cache in %s: %s", path, error)
        decoder.drop(row)
        return 0
    return len(token_ids)


def _path(folder: Path, row: Row) -> Path:
    return folder / f"{hashlib.sha256(row.request.id.encode(errors='surrogatepass')).hexdigest()}.safetensors"


def _checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    return digest(metadata["layout"], sorted(tensors.items()))
