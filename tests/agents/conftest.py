from tests.sandbox.conftest import edge  # noqa: F401
