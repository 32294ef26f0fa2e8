"""System programs that some tests need."""

import os
import shutil

import pytest


def require_program(name):
    """Its path. Without it the test skips; in CI, which installs it, the test fails."""
    if (path := shutil.which(name)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name} on PATH")
    return path
