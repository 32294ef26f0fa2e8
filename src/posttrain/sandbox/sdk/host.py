"""Looking at and tidying up sandboxes by name, without a handle. `edge` is as for `Sandbox.open`."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from posttrain.sandbox.home import home_path, images_path, make_home
from posttrain.sandbox.images import ImageStore
from posttrain.sandbox.sdk.blocking import Sandbox
from posttrain.sandbox.sdk.cursor import check_name
from posttrain.sandbox.sdk.link import Link, LocalLink, ask, edge_kind, link_to
from posttrain.sandbox.sdk.waiting import Blocking, finish
from posttrain.sandbox.spec import Spec
from posttrain.sandbox.views import Entry, Status


def status(name: str, *, edge: str | None = None) -> Status:
    """Raises ValueError if no log has this name."""
    return Status.from_wire(finish(ask(_link(name, edge), "status", name=name)))


def list_sandboxes(prefix: str = "", *, ended: bool = False, edge: str | None = None) -> list[Status]:
    """The live sandboxes whose names start with `prefix`, oldest first; with `ended`, all that have a log."""
    found = [each for link in _links(edge) for each in finish(ask(link, "statuses", prefix=prefix, ended=ended))]
    return sorted(map(Status.from_wire, found), key=lambda each: each.opened)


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
        from posttrain.sandbox.cluster.client import stop_ray_edges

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
    from posttrain.sandbox.cluster.client import all_ray_links

    return all_ray_links()
