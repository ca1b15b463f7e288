"""Records written by a real proxy process."""

import json
import threading

import pytest
from websockets.sync.client import connect
from websockets.sync.server import serve

from squeezr_addons.accounting.models import Period
from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.store.store import Store
from tests.support.chat import make_source_lines, make_tool, number_lines
from tests.support.model import make_tool_call
from tests.support.proxy import Proxy, wait_until


def test_proxy_records_calls_with_their_changes_and_errors(proxy, home):
    text = number_lines(make_source_lines(200))
    messages = [
        {"role": "user", "content": "Read it."},
        {"role": "assistant", "content": [make_tool_call("toolu_1", "Read", file_path="/a.py")]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": text}]},
    ]
    request = {"model": "claude-sonnet-4-6", "tools": [make_tool("Read")], "messages": messages, "stream": True}
    assert proxy.post_request(request).status_code == 200
    stale_thinking = {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "stale"}]}
    assert proxy.post_request(request | {"messages": [messages[0], stale_thinking, messages[0]]}).status_code == 400

    statistics = UsageStatistics(Store(home))
    rejected_record, accepted_record = wait_until(
        lambda: len(records := statistics.list_recent_records()) == 2 and records
    )
    assert rejected_record.status == 400
    assert rejected_record.has_binding_error is True
    assert rejected_record.tokens_saved == 0
    (change,) = statistics.list_new_changes(accepted_record)
    assert change.received == text
    assert "@@ line" in change.sent
    totals = statistics.get_summary(Period("session")).totals
    assert totals.requests == 2
    assert totals.failed == 1
    assert totals.binding_errors == 1
    assert totals.shortened == 1
    assert totals.tokens_saved > 0
    assert totals.net_usd > 0


def test_response_that_follows_a_steer_is_recorded(home):
    def encode_event(event_type, **usage):
        return json.dumps({"type": event_type, "response": {"id": "resp_1", "output": [], "usage": usage}})

    def handle_connection(connection):
        connection.recv()
        connection.recv()
        quota = {"primary": {"used_percent": 25, "window_minutes": 300}}
        connection.send(json.dumps({"type": "codex.rate_limits", "rate_limits": quota}))
        connection.send(encode_event("response.incomplete", input_tokens=10_000, output_tokens=0))
        connection.send(encode_event("response.created"))
        connection.send(encode_event("response.completed", input_tokens=50_000, output_tokens=0))
        for _ in connection:
            pass

    with serve(handle_connection, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        upstream_url = f"http://127.0.0.1:{server.socket.getsockname()[1]}"
        with (
            Proxy(home, SQUEEZR_OPENAI_UPSTREAM=upstream_url) as proxy,
            connect(f"ws://127.0.0.1:{proxy.port}/v1/responses", proxy=None) as client,
        ):
            client.send(
                json.dumps(
                    {"type": "response.create", "model": "gpt-5.5", "input": [{"role": "user", "content": "Hi."}]}
                )
            )
            client.send(json.dumps({"type": "response.steer"}))
            statistics = UsageStatistics(Store(home))
            wait_until(lambda: len(statistics.list_recent_records()) == 2)
    totals = statistics.get_summary(Period("all")).totals
    assert totals.cost_usd == pytest.approx(0.3)
    assert totals.conversations == 1
    assert [window.used_pct for _, _, window in statistics.list_quota_windows()] == [25]
