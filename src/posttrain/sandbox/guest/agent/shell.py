"""The persistent shell. It reads scripts on stdin, and reports each exit code on a descriptor that they never see."""

from . import trees, wire
from .jobs import Process

_STATUS = 255  # a kind of output that stays in the agent
_LONGEST_STATUS = 1 << 20
# `command` keeps a syntax error from ending the shell. The outer redirection keeps `set -x` from showing the report.
_STEP = b"""command eval '%s' </dev/null 9>&-
{ command printf '%%d\\n' "$?"; export -p; command printf '\\0'; } >&9 2>/dev/null
"""


class Shell(Process):
    """When it ends, by `exit` or a timeout, the next one starts with its folder and exported variables."""

    exported = status = b""
    running = False

    def start(self, arguments: list[str], env: dict[str, str], oom_score: int) -> None:
        self.spawn_piped(arguments, env, [wire.STDOUT, wire.STDERR, _STATUS], oom_score)
        self.feed(b"exec 9>&3 3>&-\n", False)
        if self.exported:
            self.feed(b"{ command eval '%s'; cd \"$PWD\"; } 2>/dev/null\n" % _quoted(self.exported), False)

    def run(self, script: bytes) -> None:
        """A timeout kills the shell too, as it may be what loops. Background jobs of earlier scripts stay."""
        self.spared, self.running = frozenset(trees.processes() - {self.pid}), True
        self.feed(_STEP % _quoted(script), False)

    def emit(self, kind: int, data: bytes) -> None:
        if kind != _STATUS:
            return super().emit(kind, data)
        self.status = (self.status + data)[-_LONGEST_STATUS:]
        if self.status.endswith(b"\0"):
            code, _, exported = self.status[:-1].partition(b"\n")
            self.status = b""
            if self.running and code.isdigit() and len(code) <= 3:
                self.exported = exported
                self.report(int(code))
                self.disown()

    def report(self, code: int) -> None:
        self.running = False
        super().report(code)

    def written(self) -> None:
        pass


def _quoted(text: bytes) -> bytes:
    return text.replace(b"'", b"'\\''")
