"""Runs one proxy through errors on every API, then checks every file that it wrote and every host that it contacted."""

import json
import sys
from types import SimpleNamespace

import pytest
from websockets.sync.client import connect

from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.ai.backends import PROVIDERS
from squeezr_addons.clients.claude_code import EXPAND_TOOL
from squeezr_addons.store.store import Store
from tests.protocols.test_apis import build_tool_exchange, make_cat_call_and_output
from tests.support import fake_clock_proxy
from tests.support.ai import ScriptedBackend
from tests.support.ai_samples import generate_log
from tests.support.chat import make_tool
from tests.support.dialects import DIALECTS, make_json_response
from tests.support.model import make_text_block, make_tool_call
from tests.support.provider import Provider
from tests.support.proxy import CLAUDE_HEADERS, Proxy, find_free_port, wait_until
from tests.support.stored_data import read_stored_bytes
from tests.support.upstream import MockResponse, Upstream, reset_connection

SECRET = "dummy"
"""A substring of every credential in these tests."""

AUDIT_HOOK_SCRIPT = """import os, sys
def log_connection(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        with open(os.environ["CONNECTIONS"], "a") as file:
            print(arguments[1][0] if event == "socket.connect" else arguments[0], file=file)
sys.addaudithook(log_connection)
"""
FAKE_CLAUDE_SCRIPT = f"""#!{sys.executable}
import os, urllib.request
url, headers = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", {{"x-api-key": os.environ["ANTHROPIC_API_KEY"]}}
body = b'{{"model": "m", "messages": [{{"role": "user", "content": "Hi."}}]}}'
print(urllib.request.urlopen(urllib.request.Request(url, body, headers)).status)
"""
KEEPALIVE_DELAY_SECONDS = 286


def build_messages_request(messages):
    fields = {"model": "claude-opus-4-6", "max_tokens": 9, "cache_control": {"type": "ephemeral"}}
    return fields | {"tools": [make_tool("Bash"), make_tool(EXPAND_TOOL)], "messages": messages}


def iter_credential_cases():
    """Yield a path, headers and a request builder for each way of sending a credential."""
    gemini = DIALECTS["gemini"]
    responses = DIALECTS["responses"]
    chatgpt = {"authorization": "Bearer eyJ.dummy", "chatgpt-account-id": "dummy", "cookie": "session=dummy"}
    yield "/v1/messages", CLAUDE_HEADERS, build_messages_request
    yield "/v1/messages", {"authorization": "Bearer sk-ant-oat01-dummy"}, build_messages_request
    yield f"{gemini.path}?key=AIza-dummy", {}, gemini.build_request
    yield responses.path, chatgpt, responses.build_request
    for dialect in DIALECTS.values():
        yield dialect.path, dialect.headers or {"authorization": "Bearer dummy"}, dialect.build_request


def build_success_response(received):
    if not received.path.startswith("/v1/messages"):
        return Provider().handle_request(received)
    usage = {"input_tokens": 3, "cache_read_input_tokens": 50_000, "output_tokens": 9}
    return make_json_response(
        {"type": "message", "content": [make_text_block("Done.")], "stop_reason": "end_turn", "usage": usage}
    )


def create_echoing_handler(status, content_type="application/json"):
    """Return a handler whose error quotes the request's credentials, as providers do with a rejected key."""

    def handle_request(received):
        body = {"type": "error", "error": {"type": "denied", "message": f"{received.path} {received.headers}"}}
        return MockResponse(json.dumps(body).encode(), status, {"content-type": content_type})

    return handle_request


def build_first_turn(number, *tool_uses):
    return [{"role": "user", "content": f"Task {number}."}, *build_tool_exchange(*tool_uses)]


def call_every_api(proxy, upstream):
    handlers_by_status = {
        200: build_success_response,
        400: create_echoing_handler(400),
        401: create_echoing_handler(401),
        201: create_echoing_handler(201, "text/event-stream"),
        502: reset_connection,
    }
    for number, (path, headers, request) in enumerate(iter_credential_cases()):
        body = request(build_first_turn(number, make_cat_call_and_output("a")))
        for status, upstream.handle_request in handlers_by_status.items():
            assert proxy.http.post(path, json=body, headers=headers).status_code == status
        upstream.handle_request = create_echoing_handler(400)
        assert proxy.http.post(path, content=b'{"cut', headers=headers).status_code == 400
        assert proxy.http.post(path, json=body, headers=headers | {"origin": "http://app.test"}).status_code == 403
        assert proxy.http.post(f"/r/00{path}", json=body, headers=headers).is_error
    upstream.handle_request = build_success_response
    responses = DIALECTS["responses"]
    url = f"ws://127.0.0.1:{proxy.port}{responses.path}"
    with connect(url, additional_headers=responses.headers, proxy=None) as websocket:
        websocket.send(
            json.dumps(
                responses.build_request(build_first_turn("socket", make_cat_call_and_output("a")))
                | {"type": "response.create"}
            )
        )
        assert websocket.recv(60)


def launch_client(proxy, directory):
    key = {"ANTHROPIC_API_KEY": "sk-ant-api03-dummy"}
    command = "run", "--", str(directory / "claude"), "--settings", json.dumps({"env": key})
    assert proxy.run_cli(*command, env=proxy.environment | key, cwd=directory).stdout == "200\n"
    unreachable_upstream = {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{find_free_port()}"}
    assert "502" in proxy.run_cli(*command, env=proxy.environment | key | unreachable_upstream, cwd=directory).stderr


def call_every_cloud_backend(proxy, backend):
    urls = "".join(f'{provider}_url = "{backend.url}"\n' for provider in PROVIDERS.values())
    for number, name in enumerate(PROVIDERS):
        compression = f'[compression]\nmode = "aggressive"\nai_compression = true\nbackend = "{name}"\n'
        (proxy.home / "squeezr.toml").write_text(f"{compression}[ai]\ndeadline_seconds = 50\n{urls}")
        for variant, response in enumerate((create_echoing_handler(401), "[2]")):
            backend.set_responses(response)
            backend.requests.clear()
            tool_use = (
                make_tool_call(f"{name}{variant}", "Bash", command="docker logs job"),
                generate_log(2 * number + variant, 100)[0],
            )
            proxy.post_request(build_messages_request(build_first_turn(name, tool_use)))
            assert SECRET in str(backend.requests[0].headers)


def trigger_keepalive(proxy, upstream):
    (proxy.home / "squeezr.toml").write_text("[keep_warm]\nenabled = true\n")
    statistics = UsageStatistics(Store(proxy.home))
    upstream.handle_request = build_success_response
    proxy.post_request(
        build_messages_request(build_first_turn("warm", make_cat_call_and_output("warm")))
        | {"model": "claude-sonnet-4-6"}
    )
    wait_until(lambda: any(record.model == "claude-sonnet-4-6" for record in statistics.list_recent_records()))
    upstream.handle_request = create_echoing_handler(401)
    fake_clock_proxy.advance_proxy_clock(proxy)
    wait_until(lambda: "keepalive returned status 401" in (proxy.home / "squeezr.log").read_text())
    assert SECRET in upstream.requests[-1].headers["x-api-key"]


@pytest.fixture(scope="module")
def recorded_session(tmp_path_factory):
    root = tmp_path_factory.mktemp("written")
    programs = tmp_path_factory.mktemp("programs")
    (programs / "sitecustomize.py").write_text(AUDIT_HOOK_SCRIPT)
    (programs / "claude").write_text(FAKE_CLAUDE_SCRIPT)
    (programs / "claude").chmod(0o755)
    (root / "tmp").mkdir()
    with Upstream(build_success_response) as upstream, ScriptedBackend() as backend:
        names = ("ANTHROPIC", "OPENAI", "GEMINI", "CHATGPT", "CODE_ASSIST", "LOCAL")
        variables = {f"SQUEEZR_{name}_UPSTREAM": upstream.url for name in names}
        variables |= {f"SQUEEZR_AI_{provider.upper()}_KEY": "key-dummy" for provider in PROVIDERS.values()}
        variables |= {"TMPDIR": str(root / "tmp"), "PYTHONPATH": str(programs), "CONNECTIONS": str(root / "hosts")}
        with Proxy(
            root / "home", fake_clock_proxy.build_fake_clock_command(KEEPALIVE_DELAY_SECONDS), **variables
        ) as proxy:
            call_every_api(proxy, upstream)
            launch_client(proxy, programs)
            call_every_cloud_backend(proxy, backend)
            trigger_keepalive(proxy, upstream)
    return SimpleNamespace(root=root, home=proxy.home)


def test_no_file_contains_credentials(recorded_session):
    files = [path for path in recorded_session.root.rglob("*") if path.is_file()]
    assert {"squeezr.db", "squeezr.log", "proxy.log"} <= {path.name for path in files}
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    assert SECRET.encode() not in read_stored_bytes(recorded_session.home)
    assert SECRET not in repr(UsageStatistics(Store(recorded_session.home)).list_recent_records(1000))


def test_proxy_connects_only_to_loopback(recorded_session):
    assert set((recorded_session.root / "hosts").read_text().split()) == {"127.0.0.1"}
