"""What a run raises when it ends early. Loads no torch, so that the command line can catch it."""


class Stopped(Exception):
    """The run was asked to stop. Its progress is saved; the same command continues it."""


class Halted(ValueError):
    """The run cannot learn as it is set up. Its last whole step is saved."""
