"""Policy, approval, cache and circuit breaker, with a scripted server that runs nothing."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from squeezr_addons.cli.main import app
from squeezr_addons.config.schema import GatewaySettings
from squeezr_addons.errors import SqueezrError
from squeezr_addons.gateway.jsonrpc import CAPABILITIES_KEY, VERSION_KEY, build_tool_response
from squeezr_addons.gateway.services import CircuitBreaker, ResponseCache
from tests.support.gateway import get_response_text, make_scripted_server

DROP_ARGUMENTS = {"sql": "DROP TABLE users"}
ELICITATION_CAPABILITY = {"elicitation": {}}
APPROVAL_RESULT = {"action": "accept", "content": {"approve": True}}


def run_approve_command(*arguments):
    return CliRunner().invoke(app, ["approve", *arguments], catch_exceptions=False).output


def test_blocked_call_is_not_sent_upstream(open_gateway):
    gateway = open_gateway(cache_tools=("*",))
    assert "'rm -rf' blocks this call" in gateway.call_tool_for_text("run_command", command="rm -r -f x")
    assert (
        "blocks this address" in gateway.send_request("resources/read", uri="http://169.254.1.1/")["error"]["message"]
    )
    assert gateway.call_tool_for_text("do") == "1"


@pytest.mark.parametrize(
    ("elicitation_result", "expected_text"),
    [
        ({"action": "decline"}, "they said no"),
        ({"action": "accept", "content": {"approve": False}}, "they said no"),
        ({"action": "cancel"}, "nobody answered"),
        (None, "nobody answered"),
    ],
)
def test_call_runs_only_if_approved_even_when_cached(open_gateway, elicitation_result, expected_text):
    gateway = open_gateway(capabilities=ELICITATION_CAPABILITY, approval_seconds=0.2, cache_tools=("do",))
    gateway.on_server_request = lambda request: "DROP TABLE users" in request["params"]["message"] and APPROVAL_RESULT
    assert gateway.call_tool_for_text("do", **DROP_ARGUMENTS) == "1"
    gateway.on_server_request = lambda request: elicitation_result
    assert expected_text in gateway.call_tool_for_text("do", **DROP_ARGUMENTS)
    assert gateway.call_tool_for_text("do") == "2"


def test_approve_command_releases_a_pending_call(open_gateway):
    gateway = open_gateway()
    for options, expected_text in (((), "1"), (("--deny",), "they said no")):
        request_id = gateway.start_request("tools/call", name="do", arguments=DROP_ARGUMENTS)
        (call_id,) = gateway.wait_until(gateway.services.approval_queue.list_pending_calls)
        assert "DROP TABLE users" in run_approve_command()
        run_approve_command(call_id, *options)
        assert expected_text in get_response_text(gateway.wait_for_response(request_id))
    assert run_approve_command() == "No call is waiting.\n"
    with pytest.raises(SqueezrError, match="no pending call"):
        run_approve_command("../squeezr")


def test_late_approval_applies_once_to_the_same_call(open_gateway):
    gateway = open_gateway(approval_seconds=0)
    assert "nobody answered" in gateway.call_tool_for_text("do", **DROP_ARGUMENTS)
    run_approve_command(*gateway.services.approval_queue.list_pending_calls())
    assert "nobody answered" in gateway.call_tool_for_text("do", sql="DROP TABLE others")
    assert gateway.call_tool_for_text("do", **DROP_ARGUMENTS) == "1"
    assert "nobody answered" in gateway.call_tool_for_text("do", **DROP_ARGUMENTS)


def test_stateless_approval_is_bound_to_its_call(open_gateway):
    gateway = open_gateway()
    meta = {VERSION_KEY: "2026-07-28", CAPABILITIES_KEY: ELICITATION_CAPABILITY}

    def call_tool(arguments, state=None):
        retry_params = {"requestState": state, "inputResponses": {"squeezr_approval": APPROVAL_RESULT}} if state else {}
        return gateway.send_request("tools/call", name="do", arguments=arguments, _meta=meta, **retry_params)["result"]

    assert (
        call_tool({"sql": "DROP TABLE others"}, call_tool(DROP_ARGUMENTS)["requestState"])["resultType"]
        == "input_required"
    )
    state = call_tool(DROP_ARGUMENTS)["requestState"]
    assert call_tool(DROP_ARGUMENTS, state)["content"][0]["text"] == "1"
    assert call_tool(DROP_ARGUMENTS, state)["resultType"] == "input_required"
    assert "requestState" not in "".join(json.loads(gateway.call_tool_for_text("do", action="history")))


def test_response_is_cached_only_if_the_server_gives_a_ttl(open_gateway):
    gateway = open_gateway()
    assert [gateway.call_tool_for_text("read_state") for _ in range(2)] == ["1", "2"]
    assert [gateway.call_tool_for_text("read_state", extra={"ttlMs": 60_000}) for _ in range(2)] == ["3", "3"]
    assert [gateway.call_tool_for_text("do", extra={"ttlMs": 60_000}) for _ in range(2)] == ["4", "5"]
    for uri, expected_distinct_count in (("one://0", 2), ("one://cacheable", 1)):
        reads = [gateway.send_request("resources/read", uri=uri)["result"] for _ in range(2)]
        assert len({read["contents"][0]["text"] for read in reads}) == expected_distinct_count
    assert reads[1]["ttlMs"] < 60_000


def test_configured_tool_is_cached_until_any_server_mutates(open_gateway):
    gateway = open_gateway(make_scripted_server("one"), make_scripted_server("two"), cache_tools=("one__read_state",))
    assert [
        gateway.call_tool_for_text("one__read_state", a=1, b=2),
        gateway.call_tool_for_text("one__read_state", b=2, a=1),
    ] == ["1", "1"]
    gateway.call_tool_for_text("two__do")
    assert gateway.call_tool_for_text("one__read_state", a=1, b=2) == "2"
    for _ in range(2):
        gateway.call_tool_for_text("one__read_state", action="fail", error="no")
    assert gateway.call_tool_for_text("one__read_state") == "5"


def test_cache_expires_evicts_and_skips_reads_during_a_mutation():
    now = [0]
    fetched_keys = []
    cache = ResponseCache(GatewaySettings(cache_entries=2, cache_seconds=10), lambda: now[0])

    def read_keys(keys, during_fetch=lambda: None):
        async def fetch_response():
            fetched_keys.append(key)
            during_fetch()
            return build_tool_response(key)

        fetched_keys.clear()
        for key in keys:
            asyncio.run(cache.get_or_fetch_response(key, fetch_response, use_configured_ttl=True))
        return "".join(fetched_keys)

    assert read_keys("abacab") == "abcb"
    now[0] = 10
    assert read_keys("bb") == "b"
    assert read_keys("dd", cache.invalidate_all_responses) == "dd"
    with cache.track_mutation():
        assert read_keys("ee") == "ee"


@pytest.mark.parametrize("arguments", [{"action": "fail", "error": "no such table"}, {"action": "truncate"}])
def test_breaker_trips_blocks_and_resets(open_gateway, arguments):
    gateway = open_gateway(breaker_seconds=600)
    assert ["loop breaker" in gateway.call_tool_for_text("do", **arguments) for _ in range(3)] == [False, False, True]
    assert "this call was not sent" in gateway.call_tool_for_text("do", **arguments)
    assert gateway.call_tool_for_text("do") == "4"
    assert "loop breaker" not in gateway.call_tool_for_text("do", **arguments)


def test_breaker_counts_similar_errors_and_resets_after_its_timeout():
    now = [0]
    breaker = CircuitBreaker(GatewaySettings(), lambda: now[0])
    error_text = "the build of package alpha stopped since its lock file is held by another running process with number"
    assert not any(breaker.record_failure("t", b"a", f"cannot find {name}") for name in ("x", "y", "z"))
    assert [bool(breaker.record_failure("t", b"a", f"{error_text} {number}")) for number in range(3)] == [
        False,
        False,
        True,
    ]
    breaker.record_success("reader", is_mutating=False)
    assert breaker.get_rejection_message(b"a")
    assert not breaker.get_rejection_message(b"b")
    now[0] = 15
    assert not breaker.get_rejection_message(b"a")
    assert not breaker.record_failure("t", b"a", error_text)
