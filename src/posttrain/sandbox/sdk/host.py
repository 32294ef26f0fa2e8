"""Inspecting, replaying and tidying up sandboxes by name, without a handle. `edge` is as for `Sandbox.open`."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from posttrain.sandbox.errors import SandboxError
from posttrain.sandbox.home import home_path, images_path, make_home
from posttrain.sandbox.images import ImageStore
from posttrain.sandbox.link import Blocking, Link, LocalLink, ask, finish
from posttrain.sandbox.results import Entry, Status
from posttrain.sandbox.sdk.cursor import Cursor, check_name, edge_kind, link_to
from posttrain.sandbox.sdk.sandbox import Sandbox
from posttrain.sandbox.spec import Spec

_OUTSIDE_THE_SANDBOX = ("snapshot", "commit")  # a second commit would replace the user's image


def status(name: str, *, edge: str | None = None) -> Status:
    """Raises ValueError if no log has this name."""
    return Status.from_wire(finish(ask(_link(name, edge), "status", name=name)))


def list_sandboxes(prefix: str = "", *, ended: bool = False, edge: str | None = None) -> list[Status]:
    """The live sandboxes whose names start with `prefix`, oldest first; with `ended`, all that have a log."""
    found = [fields for link in _links(edge) for fields in finish(ask(link, "statuses", prefix=prefix, ended=ended))]
    return sorted(map(Status.from_wire, found), key=lambda known: known.opened)


def read_log(name: str, *, edge: str | None = None) -> Iterator[Entry]:
    """The operations so far, read one at a time. It runs nothing and waits for nothing."""
    link, known = _link(name, edge), status(name, edge=edge)
    return (
        Entry.from_wire(finish(ask(link, "entry", name=name, trajectory=known.trajectory, position=position)))
        for position in range(known.operations)
    )


def close(name: str, *, edge: str | None = None) -> None:
    finish(ask(_link(name, edge), "close", name=name))


def forget(name: str, *, edge: str | None = None, trajectory: int | None = None) -> None:
    """Destroy a sandbox if it lives and delete its log, so that the name opens a new one. The name may be unknown.

    With `trajectory` from a `Status`, it spares a later sandbox of the same name.
    """
    finish(ask(_link(name, edge), "forget", name=name, trajectory=trajectory))


def stop_edge(*, edge: str | None = None) -> None:
    """Destroy every sandbox, which then counts as lost, and end the edge. The logs stay."""
    if edge_kind(edge) == "ray":
        from posttrain.sandbox.cluster import stop_ray_edges

        return stop_ray_edges()
    finish(ask(LocalLink(Blocking(), home_path()), "stop"))


def check_image(spec: Spec) -> None:
    """Raises ValueError if the edge would not find this sandbox's image."""
    if spec.image is None and spec.substrate != "vm":
        return
    if edge_kind(None) == "ray":
        _try_on_a_node(spec.substrate, spec.image)
    elif spec.substrate != "vm":
        ImageStore(images_path(make_home(home_path()))).get(spec.image)
    elif spec.image is None or not Path(spec.image).is_file():
        raise ValueError(f"the image of a vm is the path of a disk image, and {spec.image!r} is no file")


@cache
def _try_on_a_node(substrate: str, image: str | None) -> None:
    """The nodes have image stores of their own."""
    Sandbox.open(substrate=substrate, image=image).forget()


def _link(name: str, edge: str | None) -> Link:
    return link_to(check_name(name), edge, Blocking())


def _links(edge: str | None) -> Sequence[Link]:
    if edge_kind(edge) == "local":
        return [LocalLink(Blocking(), home_path())]
    from posttrain.sandbox.cluster import all_ray_links

    return all_ray_links()


@dataclass(frozen=True)
class Difference:
    name: str  # of the log that holds the entry: for a fork, that may be an ancestor's
    recorded: Entry
    result: Any  # what the operation returned or raised this time


def replay(name: str, *, edge: str | None = None) -> list[Difference]:
    """The operations whose results differ. A fork's history starts with that of its parent, up to the snapshot."""
    known = status(name, edge=edge)
    history = _lineage(known, known.operations, edge)
    fresh = finish(Cursor.open(Blocking(), None, known.spec.to_json(), edge=edge, near=name))
    differences = []
    try:
        for owner, count in history:
            for entry in itertools.islice(read_log(owner, edge=edge), count):
                if entry.running or entry.operation in _OUTSIDE_THE_SANDBOX:
                    continue
                try:
                    result = finish(fresh.perform(entry.operation, **entry.arguments))
                except (SandboxError, OSError, ValueError) as error:
                    result = error
                if _comparable(result) != _comparable(entry.result):
                    differences.append(Difference(owner, entry, result))
    finally:
        finish(fresh.ask("forget"))
    return differences


def _lineage(known: Status, count: int, edge: str | None) -> list[tuple[str, int]]:
    lineage = [(known.name, count)]
    while known.origin is not None:
        parent, trajectory, position = known.origin
        known = status(parent, edge=edge)
        if known.trajectory != trajectory:
            raise ValueError(f"{lineage[-1][0]!r} was forked from an earlier {parent!r}, whose log has been forgotten")
        lineage.append((parent, position))
    return lineage[::-1]


def _comparable(result: Any) -> Any:
    return (type(result), str(result)) if isinstance(result, Exception) else repr(result)  # NaN equals itself here
