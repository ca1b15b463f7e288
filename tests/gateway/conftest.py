import pytest

from tests.support.gateway import GatewayClient


@pytest.fixture
def open_gateway(home):
    """Return a function that opens a `GatewayClient`. Each client is closed after the test."""
    clients = []

    def open_client(*servers, **settings):
        client = GatewayClient(home, *servers, **settings)
        clients.append(client)
        return client

    yield open_client
    for client in clients:
        client.close()
