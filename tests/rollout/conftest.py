import pytest


@pytest.fixture
def serve():
    servers = []

    def start(kind, faults=()):
        servers.append(kind(faults))
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
