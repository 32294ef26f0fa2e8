"""What a log holds, for people."""

from collections import Counter

from posttrain.rollout.wal.contents import Contents
from posttrain.rollout.wal.framing import FORMAT_VERSION, WalDamaged, format_version, replay
from posttrain.rollout.wal.log import Folder, log_path


def describe_wal(folder: Folder, limit: int | None = 50) -> str:
    """Totals, and a table of up to `limit` requests with the unfinished ones first.

    It changes nothing, and works while a writer has the log open. Of a damaged log it shows the part before the damage.
    """
    path, contents = log_path(folder), Contents()
    data = path.read_bytes()
    lines = [f"{path}: {len(data):,} bytes"]
    try:
        lines = [f"{path}: format version {format_version(data, path) or FORMAT_VERSION}, {len(data):,} bytes"]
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
