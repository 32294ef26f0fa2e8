"""Fails unless the image's own Python can compile the tests on stdin, and finds the modules in the arguments."""

import sys
from importlib.util import find_spec

if __name__ == "__main__":
    compile(sys.stdin.buffer.read(), "<tests>", "exec", dont_inherit=True)
    sys.path.insert(0, "")
    for name in sys.argv[1:]:
        if name not in sys.modules and find_spec(name) is None:
            sys.exit(f"the tests import {name}, which the image does not have")
