"""math-verify in a warm process, since one answer can keep it in a C loop for hours or take all memory.

Run as a program, this file is that process. It reads a JSON line [gold, answer, seconds] and writes a verdict, the
reason that there is none, or null if the comparison ran out of time or memory.
"""

import atexit
import json
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

CPU_SECONDS = 5.0  # not wall time, so that a busy machine gives the same verdicts
_MEMORY_BYTES = 4 << 30
_PLAIN_ANSWER = "2"


class _Checker:
    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)
        atexit.register(self.stop)

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, gold: str, answer: str) -> bool | str | None:
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._process = subprocess.Popen(
                        [sys.executable, "-P", __file__],
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        start_new_session=True,
                    )
                assert self._process.stdin and self._process.stdout
                self._process.stdin.write(json.dumps([gold, answer, CPU_SECONDS]).encode() + b"\n")
                self._process.stdin.flush()
                if not (line := self._process.stdout.readline()):
                    raise RuntimeError("the process that runs math-verify has ended")
                return json.loads(line)
            except BaseException:  # or the next question would get this one's verdict
                self.stop()
                raise

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(ProcessLookupError, BrokenPipeError), process:
                os.killpg(process.pid, signal.SIGKILL)


_checker = _Checker()


@lru_cache(maxsize=4096)  # a group's answers are often the same
def equivalent(gold: str, answer: str) -> bool:
    """Both are LaTeX without delimiters. Raises ValueError where there is no verdict.

    An answer that exhausts the limits is wrong. Were it masked, a model that is unsure would do best to write one.
    """
    verdict = _checker.ask(gold, answer)
    if verdict is None:
        if answer == _PLAIN_ANSWER:
            raise ValueError(f"math-verify runs out of time or memory on the gold answer {gold[:200]!r}")
        equivalent(gold, _PLAIN_ANSWER)  # raises if the gold answer is to blame
    if isinstance(verdict, str):
        raise ValueError(verdict)
    return bool(verdict)


def _compare(gold: str, answer: str) -> bool | str:
    from math_verify import LatexExtractionConfig, parse, verify  # type: ignore[import-untyped]

    config = LatexExtractionConfig(boxed_match_priority=0)  # the other kind of extraction evaluates its text
    # Its units include t, s and ab, which are variables as often. `tidy` has taken units off already.
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))

    def read(latex: str) -> list[Any]:
        return parse(f"\\boxed{{{latex}}}", [config], "no_fallback", "first_match", parsing_timeout=0) if latex else []

    if not (wanted := read(gold)):
        return f"the gold answer {gold[:200]!r} cannot be read as LaTeX"
    given = read(answer)
    if not verify(wanted, given, timeout_seconds=None):
        return False
    return "%" in gold + answer or not _are_small_and_differ(wanted[0], given[0])


def _are_small_and_differ(gold: Any, answer: Any) -> bool:
    """math-verify rounds to a number of decimal places, so to it all small numbers are equal."""
    try:
        size, gap = abs(gold.evalf(30)), abs(gold.evalf(30) - answer.evalf(30))
        return bool(0 < size < 1e-3 and gap > size / 1000)
    except (ArithmeticError, AttributeError, NotImplementedError, TypeError, ValueError):  # they are not both numbers
        return False


def _serve() -> None:
    logging.disable()  # math-verify warns that its own time limits are off
    verdicts = os.dup(1)
    os.dup2(2, 1)  # whatever a library prints
    _compare("\\frac{1}{2} + x", "x + 0.5")  # loads the parser and the simplifier once, for every fork
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    while child := os.fork():
        ending = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if ending == 0:
            return
        os.write(verdicts, b'"math-verify was killed"\n' if ending in (-signal.SIGKILL, -signal.SIGTERM) else b"null\n")
    for line in sys.stdin:
        gold, answer, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal has no handler, so it ends this fork even in C
        verdict = _compare(gold, answer)
        signal.setitimer(signal.ITIMER_PROF, 0)
        with suppress(BrokenPipeError):  # the trainer was killed
            os.write(verdicts, json.dumps(verdict).encode() + b"\n")


if __name__ == "__main__":
    _serve()
