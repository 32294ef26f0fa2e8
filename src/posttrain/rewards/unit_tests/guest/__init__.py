"""Programs that are sent into a sandbox as source. They need only the standard library of Python 3.8 or later."""
