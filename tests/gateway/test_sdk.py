"""The official SDK's client and server, in both kinds of protocol version, on each side of the real command."""

import asyncio

import httpx2
import pytest
from mcp import Client, StdioServerParameters, types

from squeezr_addons.config.schema import McpServerSettings
from squeezr_addons.gateway import jsonrpc, upstream
from tests.support.gateway import SDK_SERVER_COMMAND, make_scripted_server, run_http_gateway, run_http_server
from tests.support.proxy import SQUEEZR, build_clean_environment, find_free_port

INITIALIZE_REQUEST = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": "2025-06-18"}}


@pytest.fixture(scope="module")
def sdk_url():
    port = find_free_port()
    with run_http_server([*SDK_SERVER_COMMAND, str(port)], port) as url:
        yield url


@pytest.fixture(scope="module")
def url(tmp_path_factory, sdk_url):
    with run_http_gateway(
        tmp_path_factory.mktemp("sdk") / "home", McpServerSettings("sdk", url=sdk_url)
    ) as gateway_url:
        yield gateway_url


async def exercise_gateway(server, mode):
    elicitation_messages = []
    steps = []

    async def handle_elicitation(_context, params):
        elicitation_messages.append(params.message)
        return types.ElicitResult(
            action="accept", content={"name": "Ada"} if "Who" in params.message else {"approve": True}
        )

    async def record_progress(completed, total, _message):
        steps.append((completed, total))

    async with Client(server, mode=mode, elicitation_callback=handle_elicitation) as client:
        assert [tool.name for tool in (await client.list_tools()).tools][-1] == "squeezr_expand"
        assert (await client.call_tool("greet_user", {"sql": "DROP TABLE t"})).content[0].text == "Hello, Ada"
        assert [message[:4] for message in elicitation_messages] == ["Sque", "Who?"]
        assert (await client.call_tool("echo_region", {"region": "süd"})).structured_content == {"result": "süd"}
        assert (await client.read_resource("note://a")).contents[0].text == "note a"
        orders = (await client.call_tool("list_orders", {"query": "neighbour"})).structured_content
        assert 317 in [order["id"] for order in orders["result"]]
        assert len(orders["result"]) < 150
        expanded = await client.call_tool("squeezr_expand", {"id": orders["_squeezr"][-16:-1]})
        assert '"id":200' in expanded.content[0].text
        await client.call_tool("report_progress", progress_callback=record_progress)
        assert steps == [(1, 2)]
        if client.protocol_version == "2026-07-28":
            async with client.listen(tools_list_changed=True) as changes:
                assert changes.honored.tools_list_changed
                await client.call_tool("report_progress")
                assert type(await anext(changes)).__name__ == "ToolsListChanged"
        return client.protocol_version


def run_with_timeout(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 90))


@pytest.mark.parametrize(("mode", "expected_version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
def test_sdk_client_works_over_http(url, mode, expected_version):
    assert run_with_timeout(exercise_gateway(url, mode)) == expected_version


def test_sdk_client_works_over_stdio(home):
    server_parameters = StdioServerParameters(
        command=SQUEEZR, args=["mcp", "wrap", "--", *SDK_SERVER_COMMAND], env=build_clean_environment(home)
    )
    assert run_with_timeout(exercise_gateway(server_parameters, "auto")) == "2026-07-28"


def test_one_handshake_server_makes_the_client_fall_back(home, sdk_url):
    with run_http_gateway(home, McpServerSettings("sdk", url=sdk_url), make_scripted_server()) as gateway_url:
        assert run_with_timeout(exercise_gateway(gateway_url, "auto")) == "2025-11-25"


def test_stateless_server_serves_a_handshake_client(open_gateway, sdk_url, monkeypatch):
    # The SDK's server accepts a handshake, so it is sent an invalid one.
    monkeypatch.setattr(
        upstream, "build_initialize_request", lambda client: jsonrpc.build_message(method="initialize", params={})
    )
    gateway = open_gateway(McpServerSettings("sdk", url=sdk_url), capabilities={"elicitation": {"form": {}}})
    gateway.on_server_request = lambda request: {"action": "accept", "content": {"name": "Ada"}}
    assert gateway.initialize_response["result"]["protocolVersion"] == "2025-11-25"
    assert gateway.call_tool_for_text("greet_user") == "Hello, Ada"


@pytest.mark.parametrize(
    "headers",
    [{"host": "site.test"}, {"origin": "http://site.test"}, {"origin": "null"}, {"sec-fetch-site": "cross-site"}],
)
def test_cross_site_requests_are_rejected(url, headers):
    assert httpx2.post(url, json=INITIALIZE_REQUEST, headers=headers).status_code == 403


def test_http_sessions_and_invalid_requests_get_expected_statuses(url):
    with httpx2.Client() as http:
        initialize_request = INITIALIZE_REQUEST | {
            "params": INITIALIZE_REQUEST["params"] | {"capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
        }
        session_headers = {
            "mcp-session-id": http.post(url.removesuffix("/mcp"), json=initialize_request).headers["mcp-session-id"]
        }
        notification_response = http.post(
            url, json={"jsonrpc": "2.0", "method": "notifications/initialized"}, headers=session_headers
        )
        assert (notification_response.status_code, notification_response.content) == (202, b"")
        call_request = {
            "jsonrpc": "2.0",
            "id": 2,
            "method": "tools/call",
            "params": {"name": "echo_region", "arguments": {"region": "a"}},
        }
        for headers in (session_headers, {}):
            assert http.post(url, json=call_request, headers=headers).json()["result"]["content"][0]["text"] == "a"
        assert http.post(url, content=b"{").json()["error"]["code"] == -32700
        assert http.post(url, content=b" " * (33 << 20)).status_code == 413
        assert http.get(url).status_code == 405
        assert http.delete(url, headers=session_headers).status_code == 200
        assert http.post(url, json=call_request, headers=session_headers).status_code == 404
