"""Describes the image's Python before any of the code is there. It fails if that Python cannot run the tests."""

import json
import os
import sys
from importlib.util import find_spec

if __name__ == "__main__":
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit("the tests need Python 3.8 or later")
    compile(sys.stdin.buffer.read(), "<tests>", "exec", dont_inherit=True)
    pytest_version = __import__("importlib.metadata").metadata.version("pytest") if find_spec("pytest") else "0"
    sys.path.insert(0, "")
    for name in sys.argv[1:]:
        if name not in sys.modules and find_spec(name) is None:
            sys.exit("the tests import " + name + ", which the image does not have")
    ids = "/proc/self/uid_map"
    with open(ids if os.path.exists(ids) else os.devnull) as ranges:  # noqa: PTH110, PTH123
        is_alone = ranges.read().split()[2:] == ["1"]
    found = {
        "has_one_user": is_alone,
        "executable": sys.executable,
        "version": sys.version_info[:2],
        "has_pytest": int(pytest_version.split(".")[0]) >= 7,
        "libraries": sorted({sys.prefix, sys.base_prefix}),
        "workdir": os.getcwd(),  # noqa: PTH109
        "entries": os.listdir(),  # noqa: PTH208
    }
    print(json.dumps(found))
