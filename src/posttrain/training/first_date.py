"""The date that a chat template writes as today's. It is that of the run's first start, so that the run can resume."""

import datetime
import os
from pathlib import Path

import torch.distributed as dist

from posttrain.training.run_folder import stored_choices


def first_date(out: str | Path) -> datetime.date:
    if not (choices := stored_choices(out)):
        return datetime.date.fromisoformat(_agreed(f"posttrain/date/{out}", datetime.date.today().isoformat()))
    if "date" in choices:
        return datetime.date.fromisoformat(choices["date"])
    # A run without a date could only be started again on its first day, so its record was last written on that day.
    return datetime.date.fromtimestamp(Path(out, "run.json").expanduser().stat().st_mtime)


def _agreed(key: str, own: str) -> str:
    """The value of the first rank to get here, since midnight or a time zone may lie between two. No rank waits."""
    if dist.is_initialized() and dist.group.WORLD is not None:
        store = dist.group.WORLD.get_group_store()
    elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun's, before the ranks have joined
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    else:
        return own
    return store.compare_set(key, "", own).decode()
