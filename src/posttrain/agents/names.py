"""Names for sandboxes that last exactly as long as the token log.

A name has to be new in a new run, or the run would be served an old one's results, and the same after a resumption.
So its random part is kept in the token log, as the seed of a request for no tokens.
"""

import re
import secrets
from collections.abc import Sequence
from os import PathLike

from posttrain.rollout import Request, RolloutClient, read_wal
from posttrain.sandbox import forget

_SUFFIX = "/sandbox"


def sandbox_names(client: RolloutClient, task_ids: Sequence[str]) -> list[str]:
    """They are on the disk when this returns."""
    logged = set(client.request_ids())
    markers = [
        client.logged(id).request if id in logged else Request(id, [0], 0, seed=secrets.randbits(63))
        for id in (task_id + _SUFFIX for task_id in task_ids)
    ]
    client.generate(markers)
    return list(map(_name, markers))


def forget_sandboxes(wal_dir: str | PathLike[str]) -> None:
    """Deletes the sandboxes and trajectory logs of a token log's episodes. Call it just before deleting that log."""
    for id, rollout in read_wal(wal_dir).items():
        if id.endswith(_SUFFIX) and rollout.request.max_new_tokens == 0:
            forget(_name(rollout.request))


def _name(marker: Request) -> str:
    readable = re.sub(r"[^\w.-]", "-", marker.id.removesuffix(_SUFFIX)[:100], flags=re.ASCII)
    return f"agent-{readable}-{marker.seed:016x}"
