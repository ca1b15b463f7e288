"""Anthropic's API through the real proxy."""

import gzip
import http.client
import json
import threading
import uuid

import psutil
import pytest

from squeezr_addons.store.store import Store
from squeezr_addons.store.tables import Route
from tests.support.chat import make_source_lines, make_tool, number_lines
from tests.support.model import (
    Model,
    encode_stream,
    get_result_texts,
    make_error_response,
    make_text_block,
    make_tool_call,
)
from tests.support.proxy import BIN, CLAUDE_HEADERS, Proxy, find_free_port, wait_until
from tests.support.tools import ROOT
from tests.support.upstream import MockResponse, Upstream

READ_OUTPUT = number_lines(make_source_lines(40))


@pytest.fixture(scope="module")
def upstream_and_proxy(tmp_path_factory):
    home = tmp_path_factory.mktemp("messages") / "home"
    with Upstream(None) as server, Proxy(home, SQUEEZR_ANTHROPIC_UPSTREAM=server.url) as running_proxy:
        yield server, running_proxy


@pytest.fixture
def upstream(upstream_and_proxy, model):
    server, _ = upstream_and_proxy
    server.handle_request = model.handle_request
    server.requests = []
    return server


@pytest.fixture
def proxy(upstream_and_proxy, upstream):
    _, running_proxy = upstream_and_proxy
    return running_proxy


def build_read_request(**fields):
    call_id = f"toolu_{uuid.uuid4().hex}"
    messages = [
        {"role": "user", "content": "Fix it."},
        {"role": "assistant", "content": [make_tool_call(call_id, "Read", file_path="a.py")]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": READ_OUTPUT}]},
    ]
    return {"model": "claude-sonnet-4-6", "tools": [make_tool("Read")], "messages": messages} | fields


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    "login_headers", [{}, {"authorization": "Bearer sk-ant-oat01-dummy", "anthropic-beta": "oauth-1"}]
)
def test_result_is_compressed_and_headers_are_forwarded(proxy, upstream, is_streamed, login_headers):
    response = proxy.post_request(build_read_request(stream=is_streamed), "/v1/messages?beta=true", **login_headers)
    received = upstream.requests[0]
    assert response.status_code == 200
    assert "Done." in response.text
    assert get_result_texts(received.json)[0].startswith("@@ line 1\n")
    assert received.path == "/v1/messages?beta=true"
    assert received.headers["host"] == upstream.url.removeprefix("http://")
    assert (CLAUDE_HEADERS | login_headers).items() <= received.headers.items()
    assert not any(
        b"-dummy" in path.read_bytes() for path in [proxy.log_path, *proxy.home.rglob("*")] if path.is_file()
    )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", b'{ "model": "m",\n "messages": [{"role": "user", "content": "h\\u00e9"}] }'),
        ("/v1/messages", b'{"model": "m", "messages": [{"role": "user"'),
        ("/v1/messages", b'{"model": "m", "messages": "hello"}'),
        ("/v1/messages", b'{"model": "m", "messages": [{"role": "user", "content": [7]}], "tools": 3}'),
        ("/v1/messages", b'{"model": "m", "messages": []}'),
        ("/v1/messages", b"\xff\xfe"),
        ("/v1/messages/count_tokens", json.dumps(build_read_request()).encode()),
        ("/v1/messages/batches", json.dumps(build_read_request()).encode()),
    ],
    ids=range(8),
)
def test_request_without_rewrites_is_forwarded_byte_for_byte(proxy, upstream, path, body):
    upstream.handle_request = lambda _: MockResponse(b"judged", 422, {"retry-after": "7"})
    response = proxy.post_request(body, path)
    assert upstream.requests[0].body == body
    assert (response.status_code, response.content, response.headers["retry-after"]) == (422, b"judged", "7")


def test_unusual_json_values_are_preserved_next_to_a_rewrite(proxy, upstream):
    upstream.handle_request = lambda _: MockResponse(b"{}")
    unusual_json = b'{"type":"new","a":"\\ud83d \\\\ud83d \\uD83D\\uDE00","n":[' + b"9" * 5000 + b",1e400,1.10,-0]}"
    request = build_read_request(metadata="ODD")
    request["messages"][2]["content"][0] |= {"content": READ_OUTPUT + " \ud83d", "extra": "ODD"}
    request["messages"][2]["content"].append("ODD")
    proxy.post_request(json.dumps(request).encode().replace(b'"ODD"', unusual_json))
    body = upstream.requests[0].body
    assert body.count(unusual_json) == 3
    assert b"@@ line 1" in body
    assert b'factor=280) \\ud83d"' in body


def test_stream_is_unbuffered_and_client_disconnect_cancels_it(proxy, upstream):
    cancelled = threading.Event()

    def generate_events(received):
        yield b"event: ping\ndata: {}\n\n"
        if not received.connection.recv(1):
            cancelled.set()

    upstream.handle_request = lambda received: MockResponse(
        generate_events(received), headers={"content-type": "text/event-stream"}
    )
    with proxy.http.stream("POST", "/v1/messages", json=build_read_request(), headers=CLAUDE_HEADERS) as response:
        assert next(response.iter_bytes()) == b"event: ping\ndata: {}\n\n"
    assert cancelled.wait(30)


@pytest.mark.parametrize("encoding", ["gzip", "junk"])
def test_encoded_stream_is_forwarded_byte_for_byte(proxy, upstream, encoding):
    body = gzip.compress(b"".join(encode_stream({"content": [make_text_block("Hi")], "stop_reason": "end_turn"})))
    sent = body if encoding == "gzip" else body[::-1]
    headers = {"content-type": "text/event-stream", "content-encoding": "gzip"}
    upstream.handle_request = lambda _: MockResponse([sent[:40], sent[40:]], headers=headers)
    with proxy.http.stream("POST", "/v1/messages", json=build_read_request(), headers=CLAUDE_HEADERS) as response:
        assert b"".join(response.iter_raw()) == sent


@pytest.mark.parametrize(("status", "is_withdrawn"), [(400, True), (413, False), (429, False), (529, False)])
def test_retry_omits_rewrites_only_if_they_may_be_the_cause(proxy, upstream, status, is_withdrawn):
    upstream.handle_request = lambda _: make_error_response(status, "no")
    request = build_read_request()
    assert [proxy.post_request(request).status_code for _ in range(2)] == [status, status]
    assert [get_result_texts(received.json) == [READ_OUTPUT] for received in upstream.requests] == [False, is_withdrawn]


@pytest.mark.parametrize("depth", [300, 100_000])
def test_deep_nesting_is_rejected(proxy, upstream, depth):
    body = json.dumps(build_read_request()).encode().replace(b'"a.py"', b"[" * depth + b"]" * depth)
    response = proxy.post_request(body)
    assert response.status_code == 400
    assert not upstream.requests
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert "256 levels" in response.text


@pytest.mark.parametrize("size", [(64 << 20) + 1, 1 << 40])
def test_oversized_content_length_is_rejected_before_the_body(proxy, size):
    with proxy.open_connection() as connection:
        connection.sendall(b"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % size)
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert response.status == 413
        assert json.load(response)["error"]["type"] == "request_too_large"


def test_oversized_body_is_not_forwarded(proxy, upstream):
    for body in (b" " * (65 << 20), iter([b" " * (1 << 20)] * 65)):
        assert proxy.http.post("/v1/messages", content=body).json()["error"]["type"] == "request_too_large"
    assert not upstream.requests


@pytest.mark.parametrize("headers", [{"host": "example.com"}, {"origin": "https://example.com"}, {"origin": "null"}])
def test_foreign_host_or_origin_is_rejected(proxy, upstream, headers):
    assert proxy.post_request(build_read_request(), **headers).status_code == 403
    assert not upstream.requests


def test_request_cannot_name_its_upstream(proxy, upstream):
    with Upstream(Model().handle_request) as other_upstream, proxy.open_connection() as connection:
        host = other_upstream.url.removeprefix("http://")
        connection.sendall(f"GET {other_upstream.url}/v1/messages/x HTTP/1.1\r\nhost: {host}\r\n\r\n".encode())
        http.client.HTTPResponse(connection).begin()
        assert not other_upstream.requests


def test_route_has_its_own_upstream_project_and_mode(proxy, upstream, tmp_path):
    (tmp_path / ".squeezr.toml").write_text("[compression]\nskip_tools = ['Read']")
    routes = Store(proxy.home).routes
    with Upstream(Model().handle_request) as gateway:
        for options in ({}, {"project": str(tmp_path)}, {"variables": {"SQUEEZR_DISABLED": "1"}}):
            route = routes.add_route(Route(upstreams={"anthropic": f"{gateway.url}/team/"}, **options))
            proxy.post_request(build_read_request(), f"/r/{route.id}/v1/messages")
    assert [get_result_texts(received.json) == [READ_OUTPUT] for received in gateway.requests] == [False, True, True]
    assert gateway.requests[0].path == "/team/v1/messages"
    assert proxy.post_request(build_read_request(), "/r/unknown/v1/messages").status_code == 404
    assert not upstream.requests


def test_unreachable_upstream_returns_502_in_the_api_format(proxy):
    port = find_free_port()
    route = Store(proxy.home).routes.add_route(Route(upstreams={"anthropic": f"http://127.0.0.1:{port}"}))
    response = proxy.post_request(build_read_request(), f"/r/{route.id}/v1/messages")
    assert response.status_code == 502
    assert response.json()["error"]["type"] == "api_error"
    assert f"127.0.0.1:{port}" in response.text
    assert "Connect call failed" in response.text


def get_listen_addresses(proxy):
    connections = psutil.Process(proxy.process.pid).net_connections()
    return [
        connection.laddr.ip
        for connection in connections
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == proxy.port
    ]


@pytest.mark.parametrize("program", ["mitmdump", "mitmweb"])
def test_bundle_loads_in_stock_mitmproxy(home, upstream, program):
    port = find_free_port()
    command = [BIN / program, "-s", ROOT / "squeezr_addons/bundle.py", "--listen-port", str(port)]
    if program == "mitmweb":
        command += ["--no-web-open-browser", "--web-port", str(find_free_port())]
    with Proxy(home, command, SQUEEZR_ANTHROPIC_UPSTREAM=upstream.url, SQUEEZR_PORT=str(port)) as stock_proxy:
        wait_until(
            lambda: (
                get_listen_addresses(stock_proxy)
                and all(address == "127.0.0.1" for address in get_listen_addresses(stock_proxy))
            )
        )
        assert stock_proxy.post_request(build_read_request()).status_code == 200
    assert get_result_texts(upstream.requests[0].json)[0].startswith("@@ line 1\n")


def test_tools_of_a_blocked_mcp_server_are_removed(home, upstream):
    home.mkdir()
    (home / "squeezr.toml").write_text("[compression]\nmcp_block_servers = ['github']")
    tools = [make_tool(name) for name in ("Read", "mcp__github__search", "mcp__docs__search")]
    request = {"model": "claude-sonnet-4-6", "tools": tools, "messages": [{"role": "user", "content": "Fix it."}]}
    with Proxy(home, SQUEEZR_ANTHROPIC_UPSTREAM=upstream.url) as filtering_proxy:
        assert filtering_proxy.post_request(request).status_code == 200
    forwarded_names = [tool["name"] for tool in upstream.requests[-1].json["tools"]]
    assert forwarded_names == ["Read", "mcp__docs__search", "squeezr_expand"]
