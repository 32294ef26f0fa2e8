"""What goes wrong with a sandbox itself. Whatever its commands do is a result, never one of these."""


class SandboxError(RuntimeError):
    """The sandbox failed, not the command."""


class IsolationUnavailable(SandboxError):
    """This host cannot isolate the substrate, so nothing was run."""


class SandboxLost(SandboxError):
    """The sandbox died or stopped answering. A command that was under way may or may not have taken effect."""
