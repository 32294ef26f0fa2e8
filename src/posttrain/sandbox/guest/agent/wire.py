"""Frames between host and agent: a header, then a payload.

The agent trusts the host, whose payloads are marshalled tuples. The host trusts nothing, and gets only plain bytes.
"""

import struct

HEADER = struct.Struct("<BQI")  # kind, job, length of the payload
ENDING = struct.Struct("<B??")  # exit code, timed out, truncated
LENGTH = struct.Struct("<I")
CHUNK = 1 << 16  # the longest payload that the agent sends
MARSHAL_VERSION = 4

# From the host. HELLO, PAUSE and INPUT are answered by ACK; RUN, ISOLATE, SHELL and TERMINAL by output, then EXIT.
HELLO, PAUSE, RESUME, RUN, ISOLATE, SHELL, TERMINAL, INPUT, CREDIT, RESIZE, KILL = range(11)
# From the agent. VALUE is what a Python function returned.
STDOUT, STDERR, VALUE, ACK, EXIT = range(5)

# What a RUN or ISOLATE request starts.
PROGRAM, SCRIPT, TOOL, PYTHON = range(4)
