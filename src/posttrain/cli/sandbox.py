"""`posttrain sandbox ...`"""

import sys
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from time import time
from typing import Annotated, Any, Literal

import tyro

from posttrain import sandbox
from posttrain.sandbox import doctor
from posttrain.sandbox.home import home_path, images_path, make_home
from posttrain.sandbox.images import ImageStore
from posttrain.sandbox.sdk import host
from posttrain.sandbox.spec import MIB
from posttrain.sandbox.wire import brief, describe_action

Name = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="NAME", help="The sandbox.")]
ImageName = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="NAME")]
Archive = Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="PATH")]
Prefix = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="PREFIX")]
EdgeKind = Annotated[
    Literal["local", "ray"] | None, tyro.conf.arg(help="The default is $POSTTRAIN_SANDBOX_EDGE, or local.")
]
_CONTEXT = 20  # characters shown before the first that differs


def _doctor() -> None:
    """Say which substrates work on this host, and how to install what the others lack."""
    findings = doctor.diagnose()
    print(doctor.report(findings))
    if not doctor.usable(findings):
        sys.exit(1)


def _import(archive: Archive, name: ImageName, tag: str | None = None) -> None:
    """Add an image.

    Args:
        archive: An OCI layout or the output of `docker save`.
        name: What `Sandbox.open(image=...)` will call it.
        tag: Which image to take, if there are several.
    """
    print(f"{name}: {len(_images().import_(archive, name, tag).layers)} layers")


def _list_images() -> None:
    """List the images."""
    store = _images()
    for image in map(store.get, store.names()):
        size = sum(layer.path.stat().st_size for layer in image.layers)
        print(f"{len(image.layers):>3} layers  {size / MIB:>9,.1f} MiB  {image.name}")


def _list(prefix: Prefix = "", all: bool = False, edge: EdgeKind = None) -> None:
    """List the live sandboxes.

    Args:
        prefix: Only those whose names start so.
        all: Also those that have ended and still have a log.
    """
    print(f"{'state':<8} {'substrate':<9} {'opened':<19} {'operations':>10} {'MiB':>7}  name")
    for known in sandbox.list_sandboxes(prefix, ended=all, edge=edge):
        memory = "" if known.memory_bytes is None else f"{known.memory_bytes / MIB:,.1f}"
        print(
            f"{known.state:<8} {known.spec.substrate:<9} {_time(known.opened)} {known.operations:>10} {memory:>7}  "
            f"{known.name}"
        )


def _log(name: Name, full: bool = False, edge: EdgeKind = None) -> None:
    """Show a sandbox's operations: who asked, when, and what came of it.

    Args:
        full: Do not shorten commands and output.
    """
    known, show = sandbox.status(name, edge=edge), repr if full else brief
    origin = f", forked from {known.origin[0]}@{known.origin[2]}" if known.origin else ""
    print(f"{name}: {known.spec.substrate}, image {known.spec.image or 'default'}, on {known.host}{origin}")
    print(f"opened {_time(known.opened)} by {known.who}")
    for entry in sandbox.read_log(name, edge=edge):
        took = "" if entry.finished is None else f", took {entry.finished - entry.asked:.3f} s"
        print(f"\n{entry.position:>4}  {describe_action(entry.operation, entry.arguments, show)}")
        print(f"      asked {_time(entry.asked)} by {entry.who}{took}")
        fields = {field: value for field, value in _fields(entry.result).items() if value not in (None, b"")}
        said = ", ".join(f"{field}={show(value)}" for field, value in fields.items() if value is not False)
        print(f"      {'running' if entry.running else said or 'done'}")
    if known.ended is not None:
        print(f"\n{known.state} {_time(known.ended)}: {known.reason}")


def _replay(name: Name, edge: EdgeKind = None) -> None:
    """Run a sandbox's operations in a fresh one, and show where the results differ. Exits with 1 if any does."""
    differences = sandbox.replay(name, edge=edge)
    for difference in differences:
        entry = difference.recorded
        print(f"{difference.name}@{entry.position}  {describe_action(entry.operation, entry.arguments)}")
        recorded, replayed = _fields(entry.result), _fields(difference.result)
        for field in recorded | replayed:
            if (then := recorded.get(field)) != (now := replayed.get(field)):
                start = _first_difference(then, now)
                if start:
                    field, then, now = f"{field}[{start}:]", recorded[field][start:], replayed[field][start:]
                print(f"    {field}\n      recorded {brief(then)}\n      replayed {brief(now)}")
    print(f"operations that differ: {len(differences)}")
    if differences:
        sys.exit(1)


def _close(name: Name, edge: EdgeKind = None) -> None:
    """Destroy a sandbox. Its log stays."""
    host.close(name, edge=edge)


def _forget(name: Name, edge: EdgeKind = None) -> None:
    """Destroy a sandbox and delete its log, so that its name opens a new one."""
    sandbox.forget(name, edge=edge)


def _prune(days: float, prefix: Prefix = "", edge: EdgeKind = None) -> None:
    """Delete the logs of sandboxes that have ended. A program that uses their names again runs its commands again.

    Args:
        days: Only those that ended at least this long ago.
        prefix: Only those whose names start so.
    """
    if not days >= 0:
        raise ValueError(f"--days cannot be {days}")
    found = sandbox.list_sandboxes(prefix, ended=True, edge=edge)
    old = [known for known in found if known.ended is not None and known.ended <= time() - days * 86400]
    for known in old:
        host.forget(known.name, edge=edge, trajectory=known.trajectory)
    print(f"logs deleted: {len(old)}")


def _stop(edge: EdgeKind = None) -> None:
    """Destroy every sandbox and end the edge. The logs stay."""
    sandbox.stop_edge(edge=edge)


def _images() -> ImageStore:
    return ImageStore(images_path(make_home(home_path())))


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).isoformat(" ", "seconds")


def _fields(result: Any) -> dict[str, Any]:
    if isinstance(result, Exception):
        return {"error": type(result).__name__, "message": str(result)}
    return vars(result) if isinstance(result, sandbox.ExecResult | sandbox.TerminalOutput) else {"value": result}


def _first_difference(first: Any, second: Any) -> int:
    if not isinstance(first, bytes) or not isinstance(second, bytes):
        return 0
    pairs = enumerate(zip(first, second, strict=False))
    return max(0, next((index for index, (a, b) in pairs if a != b), min(len(first), len(second))) - _CONTEXT)


def run_sandbox(arguments: Sequence[str]) -> None:
    commands: dict[str, Callable[..., None]] = {
        "doctor": _doctor,
        "import": _import,
        "images": _list_images,
        "list": _list,
        "log": _log,
        "replay": _replay,
        "close": _close,
        "forget": _forget,
        "prune": _prune,
        "stop": _stop,
    }
    try:
        tyro.extras.subcommand_cli_from_dict(
            commands,
            prog="posttrain sandbox",
            description="Sandboxes for agent rollouts.",
            args=arguments,
            config=(tyro.conf.DisallowNone, tyro.conf.FlagCreatePairsOff),
        )
    except sandbox.SandboxError as error:
        sys.exit(f"posttrain: {error}")
