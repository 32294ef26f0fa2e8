"""Calls a Python function: the request is JSON on stdin, and the value goes as JSON to descriptor 3.

An image's own Python runs this file's text, so it keeps to what every Python 3 understands.
"""

import json
import os
import sys

FILE = "<function>"
decode, encode = json.JSONDecoder().raw_decode, json.JSONEncoder().encode


def main(request: bytes, value_fd: int) -> int:
    source, name, args, kwargs = decode(request.decode())[0]
    os.set_inheritable(value_fd, False)
    caller = os.getpid()
    module = sys.modules["__function__"] = type(sys)("__function__")
    try:
        exec(compile(source, FILE, "exec", dont_inherit=True), vars(module))
        if name not in vars(module):
            raise NameError("the source defines no function " + repr(name))
        value = getattr(module, name)(*args, **kwargs)
        if hasattr(value, "__await__"):
            import asyncio

            value = asyncio.new_event_loop().run_until_complete(value)
        if os.getpid() == caller:
            unwritten = encode(value).encode()
            while unwritten:
                unwritten = unwritten[os.write(value_fd, unwritten) :]
        return 0
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return (stop.code or 0) & 255
        print(stop.code, file=sys.stderr)
    except BaseException as error:
        import linecache
        import traceback

        linecache.cache[FILE] = (len(source), None, source.splitlines(True), FILE)
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    return 1


def run(request: bytes, value_fd: int = 3) -> int:
    """Leaves nothing for the interpreter's shutdown, which would wait for the function's threads."""
    code = main(request, value_fd)
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:
            if stream is not None:
                stream.flush()
        except (OSError, ValueError):
            continue
    return code


if __name__ == "__main__":
    os._exit(run(sys.stdin.buffer.read()))
