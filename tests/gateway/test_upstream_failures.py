import json
import signal
import subprocess

import psutil
import pytest

from squeezr_addons.config.schema import McpServerSettings
from tests.support.gateway import SCRIPTED_SERVER_COMMAND, get_response_text, make_scripted_server
from tests.support.proxy import SQUEEZR, build_clean_environment, find_free_port, wait_until
from tests.support.upstream import MockResponse, Upstream


def wait_for_exit(pids):
    def has_exited(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(has_exited, pids)))


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ({"action": "exit"}, "exited with status 3"),
        ({"action": "truncate"}, "sent a response that is not JSON-RPC"),
        ({"action": "raw", "result": "7"}, "sent a response that is not JSON-RPC"),
        ({"action": "huge"}, "sent a response larger than the limit of 32 MB"),
    ],
)
def test_server_fault_fails_only_that_call(open_gateway, arguments, expected_error):
    gateway = open_gateway(make_scripted_server("one"), make_scripted_server("two"))
    response = gateway.call_tool("only_one", **arguments)
    assert response["result"]["isError"]
    assert f"the server 'one' {expected_error}" in get_response_text(response)
    assert gateway.call_tool_for_text("only_two") == "1"
    assert gateway.call_tool_for_text("only_one").isdecimal()


def test_oversized_response_does_not_fail_other_calls(open_gateway):
    gateway = open_gateway()
    gateway.list_tools()
    request_ids = [
        gateway.start_request("tools/call", name="do", arguments={"action": action}) for action in ("huge", "log")
    ]
    assert ["isError" in gateway.wait_for_response(request_id)["result"] for request_id in request_ids] == [True, False]


def test_timeout_error_quotes_invalid_output(open_gateway):
    gateway = open_gateway(timeout_seconds=2)
    text = gateway.call_tool_for_text("do", action="ignore", output="<html>\x1b[31m")
    assert "no response in 2 seconds, and printed what is not JSON-RPC: '<html>\\x1b[31m'" in text
    assert gateway.call_tool_for_text("do") == "2"


def test_hung_server_is_killed_with_its_children_and_restarted(open_gateway):
    gateway = open_gateway(timeout_seconds=2)
    pids = json.loads(gateway.call_tool_for_text("do", action="spawn"))
    assert "sent no response in 2 seconds" in gateway.call_tool_for_text("do", action="hang")
    assert wait_for_exit(pids)
    assert gateway.call_tool_for_text("do") == "1"


def test_server_exit_is_detected_while_a_child_holds_the_pipe(open_gateway):
    gateway = open_gateway()
    pids = json.loads(gateway.call_tool_for_text("do", action="spawn"))
    assert "exited with status 3" in gateway.call_tool_for_text("do", action="exit")
    gateway.close_session()
    assert wait_for_exit(pids)


def test_startup_timeout_is_not_repeated(open_gateway):
    gateway = open_gateway(McpServerSettings("mute", "sleep", ("600",)), make_scripted_server(), timeout_seconds=3)
    assert gateway.call_tool_for_text("do") == "1"
    assert "'mute' sent no response at startup, and is not retried" in gateway.call_tool("theirs")["error"]["message"]


def test_startup_failure_does_not_affect_other_servers(open_gateway):
    missing_server = McpServerSettings("missing", "no-such-program")
    unreachable_server = McpServerSettings("closed", url=f"http://127.0.0.1:{find_free_port()}")
    gateway = open_gateway(missing_server, unreachable_server, make_scripted_server())
    assert gateway.call_tool_for_text("do") == "1"
    message = gateway.call_tool("theirs")["error"]["message"]
    assert "'missing' cannot be started" in message
    assert "'closed' cannot be reached" in message
    assert "no-such-program" in open_gateway(missing_server).initialize_response["error"]["message"]


@pytest.mark.parametrize(
    ("build_body", "status", "content_type", "expected_error"),
    [
        (lambda: b"<html>Bad gateway</html>", 502, "text/html", "answered HTTP 502 with no JSON-RPC response"),
        (lambda: b"x" * 50_000_000, 200, "application/json", "larger than the limit of 32 MB"),
        (lambda: b"data: " + b"x" * 50_000_000, 200, "text/event-stream", "a stream that cannot be read"),
    ],
)
def test_invalid_http_response_is_reported(open_gateway, build_body, status, content_type, expected_error):
    with Upstream(lambda request: MockResponse(build_body(), status, headers={"content-type": content_type})) as server:
        assert (
            expected_error
            in open_gateway(McpServerSettings("web", url=server.url)).initialize_response["error"]["message"]
        )


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_child_processes_exit_with_the_gateway(home, signal_number):
    command = [SQUEEZR, "mcp", "wrap", "--", *SCRIPTED_SERVER_COMMAND]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=build_clean_environment(home), bufsize=0) as gateway:

        def call_tool(action):
            params = {"name": "do", "arguments": {"action": action}}
            gateway.stdin.write(json.dumps({"id": action, "method": "tools/call", "params": params}).encode() + b"\n")
            return json.loads(gateway.stdout.readline())

        pids = json.loads(get_response_text(call_tool("spawn")))
        assert call_tool("hang")["params"]["data"] == "frozen"
        gateway.send_signal(signal_number)
        assert wait_for_exit([*pids, gateway.pid])


def test_invalid_client_lines_are_rejected_and_valid_ones_handled(home):
    ping = b'{"jsonrpc":"2.0","id":%d,"method":"ping"%b}'
    nested_params = b',"params":{"a":' + b"[" * 5000 + b"]" * 5000 + b"}"
    oversized_field = b',"x":"' + b"x" * (33 << 20) + b'"'
    lines = [b"junk", b"", ping % (1, nested_params), ping % (2, oversized_field), b"[%b]" % (ping % (3, b""))]
    command = [SQUEEZR, "mcp", "wrap", *SCRIPTED_SERVER_COMMAND]
    process = subprocess.run(command, input=b"\r\n".join(lines), capture_output=True, env=build_clean_environment(home))
    responses = [json.loads(line) for line in process.stdout.splitlines()]
    assert [(response["id"], response.get("error", {}).get("code")) for response in responses] == [
        (None, -32700),
        (1, -32700),
        (2, -32600),
        (3, None),
    ]
    assert (process.returncode, process.stderr) == (0, b"")
