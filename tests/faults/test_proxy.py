"""A conversation continues after each fault."""

import os
import random
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from squeezr_addons.compression import markers
from squeezr_addons.conversation import references
from squeezr_addons.store.store import Store
from tests.support.caller import RetryingClient, request_next_read
from tests.support.chat import make_source_lines
from tests.support.model import get_result_texts, is_extension_of, make_error_response, sign_request
from tests.support.proxy import build_clean_environment
from tests.support.tools import ROOT
from tests.support.upstream import MockResponse, reset_connection


def group_by_conversation(requests):
    groups = {}
    for request in requests:
        groups.setdefault(request["messages"][0]["content"], []).append(request)
    return groups.values()


def is_append_only(model):
    return not model.rejected_requests and all(
        all(map(is_extension_of, requests[1:], requests)) for requests in group_by_conversation(model.requests)
    )


@pytest.mark.real_client
def test_rewrites_and_originals_survive_200_kills(home, model, upstream):
    model.script = request_next_read
    environment = build_clean_environment(home, SQUEEZR_ANTHROPIC_UPSTREAM=upstream.url)
    options = {"env": environment, "cwd": ROOT, "stdout": subprocess.PIPE, "start_new_session": True}
    respawner = subprocess.Popen([sys.executable, "-m", "tests.support.respawn"], **options)

    def kill_proxy_at_intervals():
        rng = random.Random(1)
        for _ in range(200):
            pid = int(respawner.stdout.readline())
            seen_count = len(model.requests)
            deadline = time.monotonic() + (5 if rng.random() < 0.7 else 0)
            while len(model.requests) == seen_count and time.monotonic() < deadline:
                time.sleep(0.001)
            time.sleep(rng.random() * 0.03)
            os.kill(pid, signal.SIGKILL)

    with ThreadPoolExecutor() as pool:
        kill_future = pool.submit(kill_proxy_at_intervals)
        conversation_count = 0
        try:
            while not kill_future.done():
                conversation_count = conversation_count + 1
                client = RetryingClient(f"http://127.0.0.1:{environment['SQUEEZR_PORT']}", f"task{conversation_count}")
                for _ in range(12):
                    client.run_step()
        finally:
            os.killpg(respawner.pid, signal.SIGKILL)
        kill_future.result()
    assert is_append_only(model)
    ids = set(re.findall(r"; id (\d+)\]", str([requests[-1] for requests in group_by_conversation(model.requests)])))
    assert len(ids) >= 5 * conversation_count
    assert all(map(Store(home).originals.get_text, ids))


def test_upstream_errors_are_forwarded_and_retries_are_identical(proxy, model, upstream):
    def iter_truncated_stream(received):
        yield b"event: ping\ndata: {}\n\n"
        reset_connection(received)

    model.script = request_next_read
    client = RetryingClient(proxy.url, "task")
    faults = [
        (lambda _: make_error_response(429, "slow down"), 429),
        (lambda _: make_error_response(529, "overloaded"), 529),
        (reset_connection, 502),
    ]
    faults.append(
        (
            lambda received: MockResponse(
                iter_truncated_stream(received), headers={"content-type": "text/event-stream"}
            ),
            None,
        )
    )
    for fault, status in faults:
        client.run_step()
        upstream.handle_request = fault
        request_count = len(upstream.requests)
        assert getattr(client.post_request(), "status_code", None) == status
        upstream.handle_request = model.handle_request
        client.run_step()
        failed, retried = upstream.requests[request_count:]
        assert failed.body == retried.body
        assert "@@ line" in get_result_texts(retried.json)[-1] + get_result_texts(retried.json)[0]
    assert is_append_only(model)


def test_concurrent_conversations_share_no_text(proxy, model):
    def run_conversation(number):
        client = RetryingClient(proxy.url, f"task{number}x")
        for _ in range(5):
            client.run_step()

    model.script = request_next_read
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(run_conversation, range(32)))
    assert len(model.requests) == 32 * 5
    assert is_append_only(model)
    originals = Store(proxy.home).originals
    for *_, last_request in group_by_conversation(model.requests):
        original_texts = [
            originals.get_text(original_id) for original_id in re.findall(r"; id (\d+)\]", str(last_request))
        ]
        assert len(original_texts) == 3
        assert len(set(re.findall(r"task\d+x", str([last_request, original_texts])))) == 1


def test_stored_rewrites_survive_rule_changes(chat, monkeypatch):
    for name in "aab":
        chat.read_file(f"{name}.py", make_source_lines(60, name))
    monkeypatch.setattr(markers, "LINE_NUMBER_INTERVAL", 7)
    monkeypatch.setattr(
        references, "format_marker", lambda fact, original_id: f"[squeezr: new style; id {original_id}]"
    )
    chat.restart_engine()
    assert "@@ line 7\n" in chat.read_file("c.py", make_source_lines(60, "c"))
    assert "new style" in chat.read_file("d.py", make_source_lines(60, "b"))
    assert sign_request(chat.sent[-1])[1]
    assert all(map(is_extension_of, chat.sent[1:], chat.sent))
