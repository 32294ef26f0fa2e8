"""A file of measurements, one on each line, which keeps all that was appended before a crash. It loads no torch."""

import json


def append(path, entry):
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(entry) + "\n")


def append_row(path, table, row):
    append(path, {"table": table, "row": row})


def read(path, start=0):
    """From a byte on: the rows by table under "tables", and the other entries beside that."""
    content = {"tables": {}}
    for line in path.read_bytes()[start:].split(b"\n")[:-1]:  # a kill may have cut the last one short
        entry = json.loads(line)
        if "table" in entry:
            content["tables"].setdefault(entry["table"], []).append(entry["row"])
        else:
            content |= entry
    return content


def columns(rows):
    return list(dict.fromkeys(key for row in rows for key, value in row.items() if value is not None))


def cell(value):
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}"
    return "" if value is None else str(value)
