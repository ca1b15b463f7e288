"""The proxy's ports with other programs, other accounts, many connections and large bodies."""

import asyncio
import json
import os
import sys
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import httpx2
import pytest
from mitmproxy.test import tflow

from squeezr_addons import loopback
from squeezr_addons.addons.upstream_proxy import ProxyChaining, UpstreamProxy
from squeezr_addons.service.runtime import fetch_health, find_running_proxy, get_control_token, is_port_free
from tests.support.proxy import BIN, SQUEEZR, Proxy, find_free_port, wait_until
from tests.test_hook import make_event, run_hook

BIND_AUDIT_SCRIPT = """import os, sys
def log_bind(event, arguments):
    if event == "socket.bind" and isinstance(arguments[1], tuple):
        with open(os.environ["BINDS"], "a") as file:
            print(arguments[1][0], file=file)
sys.addaudithook(log_bind)
"""
LARGE_BODY_BYTES = 300 << 20


def start_server(stack, port, handle_request):
    """Serve `handle_request` on loopback `port` until `stack` is closed."""
    methods = dict.fromkeys(("do_GET", "do_POST", "do_CONNECT"), handle_request) | {"log_message": lambda *_: None}
    server = stack.enter_context(HTTPServer(("127.0.0.1", port), type("Handler", (BaseHTTPRequestHandler,), methods)))
    Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    stack.callback(server.shutdown)


def test_program_that_takes_over_the_port_receives_no_token(proxy, home):
    wait_until(lambda: find_running_proxy(home))
    token = get_control_token(home)
    health_body = json.dumps(fetch_health(proxy.port, challenge="earlier")).encode()
    proxy.__exit__()
    request_heads = []

    def replay_health(handler):
        request_heads.append(f"{handler.requestline} {handler.headers}")
        handler.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(health_body), health_body))

    with ExitStack() as stack:
        wait_until(lambda: is_port_free(proxy.port))
        start_server(stack, proxy.port, replay_health)
        assert find_running_proxy(home) is None
        assert b"hookSpecificOutput" in run_hook(home, json.dumps(make_event()).encode()).stdout
        assert f"port {proxy.port} is held by" in proxy.run_cli("restart").stderr
    assert all(head.startswith("GET /squeezr/health") for head in request_heads)
    assert token not in "".join(request_heads)


@pytest.mark.parametrize(("uid", "expected_header"), [(os.getuid(), "Basic dummy"), (os.getuid() + 1, None)])
def test_only_our_account_uses_the_upstream_proxy_credentials(monkeypatch, uid, expected_header):
    monkeypatch.setattr(loopback, "get_peer_uid", lambda *_: uid)
    addon = ProxyChaining(UpstreamProxy("http", "127.0.0.1", 1, "Basic dummy"))
    flow = tflow.tflow()
    asyncio.run(addon.client_connected(flow.client_conn))
    addon.http_connect_upstream(flow)
    assert flow.request.headers.get("proxy-authorization") == expected_header


def test_stock_mitmdump_binds_only_loopback(home, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BIND_AUDIT_SCRIPT)
    port = str(find_free_port())
    bundle_path = os.path.join(os.path.dirname(loopback.__file__), "bundle.py")
    command = [BIN / "mitmdump", "-s", bundle_path, "--listen-port", port]
    with Proxy(home, command, SQUEEZR_PORT=port, PYTHONPATH=str(tmp_path), BINDS=str(tmp_path / "binds")):
        wait_until(lambda: find_running_proxy(home))
    assert set((tmp_path / "binds").read_text().split()) - {"::1"} == {"127.0.0.1"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the limit with prlimit")
def test_descriptor_limit_is_raised_and_idle_connections_are_closed(home, upstream):
    import resource

    command = ["sh", "-c", f'ulimit -Sn 100; ulimit -Hn 128; exec "{SQUEEZR}" run']
    with Proxy(home, command, SQUEEZR_ANTHROPIC_UPSTREAM=upstream.url) as proxy, ExitStack() as stack:
        assert resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE) == (128, 128)
        for _ in range(100):
            connection = stack.enter_context(closing(HTTPConnection("127.0.0.1", proxy.port, timeout=30)))
            body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hi."}]})
            connection.request("POST", "/v1/messages", body, {"x-api-key": "sk-ant-api03-dummy"})
            response = connection.getresponse()
            response.read()
            assert response.status == 200
    assert "Too many open files" not in (home / "squeezr.log").read_text()


def test_large_download_is_streamed_through_the_intercepting_port(proxy):
    def send_large_body(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % LARGE_BODY_BYTES)
        for _ in range(LARGE_BODY_BYTES >> 20):
            handler.wfile.write(bytes(1 << 20))

    port = find_free_port()
    intercepting_url = f"http://127.0.0.1:{proxy.environment['SQUEEZR_MITM_PORT']}"
    with ExitStack() as stack:
        start_server(stack, port, send_large_body)
        with httpx2.stream("GET", f"http://127.0.0.1:{port}/file", proxy=intercepting_url, trust_env=False) as response:
            assert response.status_code == 200
            assert sum(map(len, response.iter_raw())) == LARGE_BODY_BYTES
