import pytest

from tests.sandbox.edges import require_containers, temporary_home


@pytest.fixture(scope="module")
def edge(tmp_path_factory):
    """The home of an edge that a module's tests share."""
    require_containers()
    with temporary_home(tmp_path_factory.mktemp("edge"), tmp_path_factory) as home:
        yield home


@pytest.fixture
def own_edge(tmp_path, tmp_path_factory):
    """A home in which no edge has run yet. Its path is too long for a socket's address."""
    with temporary_home(tmp_path / ("deep-" * 25), tmp_path_factory) as home:
        yield home
