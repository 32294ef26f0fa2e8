"""What a run raises when it has been asked to stop. Loads no torch, so that the command line can catch it."""


class Stopped(Exception):
    """The run was asked to stop. Its progress is saved; the same command continues it."""
