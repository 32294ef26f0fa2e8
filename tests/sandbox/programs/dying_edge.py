"""An edge that dies before or after the Nth call of a method: python -m ... METHOD before|after N"""

import inspect
import itertools
import os
import sys

from posttrain.sandbox.edge import server
from posttrain.sandbox.edge.log import Log
from posttrain.sandbox.home import claim, home_path, make_home


def main(name, when, fatal):
    original, calls = getattr(Log, name), itertools.count(1)

    def passing(moment):
        if moment == when and next(calls) == int(fatal):
            os._exit(137)

    def dying(*arguments):
        passing("before")
        original(*arguments)
        passing("after")

    async def dying_coroutine(*arguments):
        passing("before")
        result = await original(*arguments)
        passing("after")
        return result

    setattr(Log, name, dying_coroutine if inspect.iscoroutinefunction(original) else dying)
    lock, listener = claim(make_home(home_path()))
    print("listening", flush=True)
    server.main(str(home_path()), str(lock.fileno()), str(listener.detach()))


if __name__ == "__main__":
    main(*sys.argv[1:])
