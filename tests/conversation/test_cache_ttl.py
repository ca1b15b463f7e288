"""The automatic choice of the prompt cache's TTL."""

import json

import pytest

from squeezr_addons.conversation.cache_ttl import record_ttl_rejection
from squeezr_addons.conversation.engine import Engine
from squeezr_addons.protocols import openai_responses
from squeezr_addons.store.store import Store
from tests.support.compaction import MARKER, CompactingChat, list_marker_ttls, make_compaction_policy
from tests.support.metered import FakeClock


def get_ttl(request):
    """Return the TTL that all of the cache markers have, or "" for the default."""
    [ttl] = set(list_marker_ttls(request))
    return ttl


def run_conversation(engine, name, pauses, **options):
    """Return the TTL of the first request, and of the request after each pause."""
    chat = CompactingChat(engine=engine, first_prompt=name, **{"ttl": "auto"} | options)
    chat.output_tokens = 500
    requests = [chat.send_request(), *(chat.start_turn(pause_seconds=seconds) for seconds in pauses)]
    return [get_ttl(request) for request in requests]


@pytest.fixture
def engine():
    return Engine(Store(None, FakeClock()))


def test_conversation_without_pauses_keeps_the_clients_ttl(engine):
    assert run_conversation(engine, "a", [10, 200, 7200, 10]) == [""] * 5


def test_ttl_is_lengthened_at_an_expiry_and_then_stays(engine):
    assert run_conversation(engine, "a", [10, 900, 10, 900]) == ["", "", "1h", "1h", "1h"]


def test_large_premium_waits_until_pauses_are_regular():
    chat = CompactingChat(ttl="auto", compress_conversation=False)
    chat.add_reads(5)
    assert [get_ttl(chat.start_turn(pause_seconds=900)) for _ in range(4)] == ["", "", "1h", "1h"]


def test_short_conversation_does_not_pay_the_premium_after_two_pauses():
    chat = CompactingChat(ttl="auto")
    chat.fields["system"][0]["text"] = "You write code. " * 5000
    chat.send_request()
    assert [get_ttl(chat.start_turn(pause_seconds=900)) for _ in range(3)] == ["", "", "1h"]


def test_user_who_always_pauses_starts_with_the_long_ttl_except_in_other_workloads(engine):
    for number in range(12):
        run_conversation(engine, f"task {number}", [900, 900, 10])
    assert run_conversation(engine, "next", []) == ["1h"]
    assert run_conversation(engine, "child", [], workload="subagent") == [""]
    assert run_conversation(engine, "job", [], workload="headless") == [""]


def test_user_who_rarely_pauses_keeps_the_default_after_one_pause(engine):
    for number in range(30):
        run_conversation(engine, f"task {number}", [10])
    assert run_conversation(engine, "next", [900]) == ["", ""]


def test_live_cache_is_never_lengthened():
    chat = CompactingChat(ttl="client")
    chat.add_reads()
    chat.policy = make_compaction_policy(ttl="1h")
    for number in range(60):
        chat.add_tool_call("Bash", {"command": f"true {number}"}, "ok")
    assert get_ttl(chat.start_turn()) == ""
    assert chat.turn.history.new_compaction
    assert get_ttl(chat.start_turn(pause_seconds=400)) == "1h"


def test_ttl_is_reduced_at_a_compaction_when_not_cost_effective(engine):
    for number in range(10):
        run_conversation(engine, f"task {number}", [10])
    chat = CompactingChat(engine=engine, ttl="1h")
    chat.add_reads()
    chat.policy = make_compaction_policy(ttl="auto")
    for number in range(90):
        chat.add_tool_call("Bash", {"command": f"true {number}"}, "ok")
    assert get_ttl(chat.sent[-1]) == "1h"
    assert get_ttl(chat.start_turn()) == ""


def test_long_ttl_survives_a_restart_and_covers_every_marker(home):
    chat = CompactingChat(home, ttl="1h")
    chat.fields["tools"][-1]["cache_control"] = MARKER
    chat.fields["cache_control"] = MARKER
    chat.add_reads(1)
    chat.restart_engine()
    chat.policy = make_compaction_policy(ttl="auto")
    assert list_marker_ttls(chat.start_turn()) == ["1h"] * 4


@pytest.mark.parametrize(
    "options", [{"ttl": "client"}, {"ttl": "1h", "subscription": True}, {"ttl": "1h", "bypass": True}]
)
def test_clients_ttl_is_kept(engine, options):
    assert run_conversation(engine, "a", [900] * 4, **options) == [""] * 5


def test_upstream_that_rejected_the_ttl_is_remembered(engine):
    record_ttl_rejection(engine.store, "gateway.example:443")
    assert run_conversation(engine, "a", [], ttl="1h", upstream="gateway.example:443") == [""]
    assert run_conversation(engine, "b", [], ttl="1h", upstream="api.example:443") == ["1h"]


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ("gpt-6.3-astra", {}, {"mode": "implicit", "ttl": "12h"}),
        ("gpt-5.5", {}, {"mode": "implicit"}),
        ("gpt-6.3-astra", {"subscription": True, "edit_subscription_requests": True}, {"mode": "implicit"}),
    ],
)
def test_openai_gets_twelve_hours_with_an_api_key_and_a_model_that_takes_it(engine, model, options, expected):
    body = json.dumps({"model": model, "input": "Hello.", "prompt_cache_options": {"mode": "implicit"}}).encode()
    turn = engine.prepare_turn(openai_responses.parse_request(body), make_compaction_policy(ttl="1h", **options))
    assert json.loads(turn.render_body() or body)["prompt_cache_options"] == expected
