import asyncio
import os
import socket

import httpx2
import pytest

from squeezr_addons import loopback
from squeezr_addons.config.schema import GatewaySettings
from squeezr_addons.gateway.http_server import serve_http
from squeezr_addons.gateway.services import GatewayServices
from tests.support.gateway import make_scripted_server
from tests.support.proxy import find_free_port


def test_peer_account_is_known_only_for_an_open_connection():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as client:
            server_socket, _ = listener.accept()
            addresses = client.getsockname(), client.getpeername()
            assert loopback.get_peer_uid(*addresses) == os.getuid()
            assert loopback.is_own_process_socket(*addresses)
        with server_socket:
            assert not loopback.is_own_account(*addresses)
            assert not loopback.is_own_process_socket(*addresses)


@pytest.mark.parametrize(
    ("uid", "other_accounts", "expected_status"),
    [(os.getuid(), False, 405), (os.getuid() + 1, False, 403), (None, False, 405), (os.getuid() + 1, True, 405)],
)
def test_http_server_accepts_only_its_own_account(home, monkeypatch, uid, other_accounts, expected_status):
    monkeypatch.setattr(loopback, "get_peer_uid", lambda *_: uid)
    services = GatewayServices(
        GatewaySettings(servers=(make_scripted_server(),), ranking="lexical", other_accounts=other_accounts), home
    )

    async def send_get_request():
        url = asyncio.Future()
        server_task = asyncio.create_task(serve_http(services, find_free_port(), url.set_result))
        async with httpx2.AsyncClient(trust_env=False, timeout=60) as client:
            response = await client.get(await url)
        server_task.cancel()
        return response

    response = asyncio.run(send_get_request())
    assert response.status_code == expected_status
    assert ("other_accounts" in response.text) == (expected_status == 403)
