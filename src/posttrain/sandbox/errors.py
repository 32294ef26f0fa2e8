"""What goes wrong with a sandbox itself, and how that is stored and sent. Whatever its commands do is a result."""

from typing import Any


class SandboxError(RuntimeError):
    """The sandbox failed, not the command."""


class IsolationUnavailable(SandboxError):
    """This host cannot isolate the substrate, so nothing was run."""


class SandboxLost(SandboxError):
    """The sandbox died or stopped answering. A command that was under way may or may not have taken effect."""


class OutcomeUnknown(SandboxLost):
    """The operation may or may not have taken effect. It is never tried again."""


class SandboxClosed(SandboxError):
    """The sandbox was closed, and its log holds nothing at this position."""


class NoRoom(SandboxError):
    """The host has too little free memory for another sandbox. Nothing was created, so it is safe to try again."""


class Diverged(SandboxError, ValueError):
    """The log holds something else at this position. Nothing was run."""


# Each comes before its base classes.
_KINDS = {
    kind.__name__: kind
    for kind in (OutcomeUnknown, SandboxLost, SandboxClosed, NoRoom, Diverged, IsolationUnavailable, SandboxError)
} | {"ValueError": ValueError}


def encode_error(error: Exception) -> dict[str, Any]:
    for name, kind in _KINDS.items():
        if isinstance(error, kind):
            return {"error": name, "message": str(error)}
    if isinstance(error, OSError):
        path = None if error.filename is None else str(error.filename)
        return {"error": "OSError", "message": error.strerror or str(error), "errno": error.errno, "path": path}
    return {"error": "SandboxError", "message": f"{type(error).__name__}: {error}"}


def decode_error(fields: dict[str, Any]) -> Exception:
    if fields["error"] != "OSError":
        return _KINDS[fields["error"]](fields["message"])
    if fields["errno"] is None:
        return OSError(fields["message"])
    return OSError(fields["errno"], fields["message"], fields["path"])  # the number picks the subclass
