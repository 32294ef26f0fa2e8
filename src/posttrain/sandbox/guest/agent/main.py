"""Starts the agent from a plain folder, where its package has no name yet."""

import sys

if __name__ == "__main__":
    package = sys.modules["_agent"] = type(sys)("_agent")
    package.__path__ = [__file__.rpartition("/")[0]]
    __import__("_agent.server").server.main(dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True)))
