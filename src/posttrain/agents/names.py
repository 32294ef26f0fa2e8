"""Names for sandboxes that last exactly as long as the token log.

A name has to be new in a new run, or the run would be served an old one's results, and the same after a resumption.
So its random part is kept in the token log, as the seed of a request for no tokens.
"""

import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path

from posttrain.rollout import Request, RolloutClient, WalDamaged, read_wal
from posttrain.rollout.wal.log import LOG_NAME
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
    """Deletes the sandboxes, trajectory logs and snapshots of the episodes in the token logs at or under a folder.

    Call it just before deleting that folder, on each host that ran episodes. A second call does no harm.
    """
    for log in Path(wal_dir).rglob(LOG_NAME):
        with suppress(WalDamaged):  # a log that is about to be deleted must not stop a run
            for id, rollout in read_wal(log.parent).items():
                if id.endswith(_SUFFIX) and rollout.request.max_new_tokens == 0:
                    forget(_name(rollout.request))


def _name(marker: Request) -> str:
    readable = re.sub(r"[^\w.-]", "-", marker.id.removesuffix(_SUFFIX)[:100], flags=re.ASCII)
    return f"agent-{readable}-{marker.seed:016x}"
