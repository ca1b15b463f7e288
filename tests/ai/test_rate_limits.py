"""The response cache, deadline, circuit breaker, rate limits and governor."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from squeezr_addons.ai import rate_limits
from squeezr_addons.compression.lossy.excerpt import RuleContext
from tests.support.ai import build_backend_response
from tests.support.ai_samples import generate_log
from tests.support.proxy import wait_until
from tests.support.upstream import MockResponse, Upstream

LOGS = [generate_log(seed)[0] for seed in range(40)]
LONG_LOGS = [generate_log(seed, 100)[0] for seed in range(40)]


@pytest.fixture
def release_event(backend):
    """An event that blocks the backend's responses until it is set."""
    event = threading.Event()
    backend.set_responses(lambda request: event.wait(60) and "[2]")
    yield event
    event.set()


def collect_reasons(harness, texts):
    return [harness.compress_text(text).reason for text in texts]


def test_responses_and_rejections_are_cached_by_content(harness, backend):
    backend.set_responses("[2]", "junk")
    first = harness.compress_text(LOGS[0])
    assert harness.compress_text(LOGS[1]).reason == "rejected"
    harness.reopen_store()
    assert harness.compress_text(LOGS[0]) == ("cached", first.rewrite)
    assert harness.compress_text(LOGS[1]).reason == "rejected before"
    assert len(backend.requests) == 3


def test_cache_is_bounded_purged_and_optional(harness):
    harness.update_settings("cache", max_entries=2)
    assert collect_reasons(harness, [*LOGS[:3], LOGS[1], LOGS[0]]) == ["accepted"] * 3 + ["cached", "accepted"]
    harness.store.retention.purge_conversations()
    assert harness.compress_text(LOGS[0]).reason == "accepted"
    harness.update_settings("cache", enabled=False)
    assert harness.compress_text(LOGS[0]).reason == "accepted"


@pytest.mark.parametrize(
    "response",
    [
        MockResponse(b"{}", 500),
        MockResponse(b"<html>"),
        MockResponse(b"[]"),
        MockResponse(b'{"message": 1}'),
        MockResponse(b" " * (2 << 20)),
    ],
    ids=["500", "HTML", "array", "other shape", "huge"],
)
def test_three_failures_open_breaker_for_one_minute(harness, backend, response):
    backend.set_responses(response)
    assert collect_reasons(harness, LOGS[:4]) == ["backend failed"] * 3 + ["breaker open"]
    harness.reopen_store()
    harness.now += 59
    assert (harness.compress_text(LOGS[0]).reason, harness.status.breaker, len(backend.requests)) == (
        "breaker open",
        "open",
        3,
    )
    harness.now += 1
    assert harness.status.breaker == "half-open"
    assert collect_reasons(harness, LOGS[:2]) == ["backend failed", "breaker open"]
    harness.now += 60
    backend.set_responses("[2]")
    assert (harness.compress_text(LOGS[0]).reason, harness.status.breaker) == ("accepted", "closed")


def test_breaker_counts_only_consecutive_failures(harness, backend):
    failure = MockResponse(b"", 503)
    backend.set_responses(failure, failure, "[2]", failure, failure, "[2]")
    assert collect_reasons(harness, LOGS[:6]) == ["backend failed", "backend failed", "accepted"] * 2


def test_connection_error_names_backend_url(harness):
    with Upstream(None) as stopped_server:
        harness.update_settings("local", upstream_url=stopped_server.url)
    assert harness.compress_text(LOGS[0]) == ("backend failed", None)
    assert stopped_server.url in harness.status.last_error


def test_missing_model_error_suggests_pull_command(harness, backend):
    backend.set_responses(MockResponse(b"{}", 404))
    harness.update_settings("local", compression_model="zest-0.8b")
    harness.compress_text(LOGS[0])
    assert "ollama pull zest-0.8b" in harness.status.last_error


def test_clock_set_back_does_not_keep_breaker_open(harness, backend):
    backend.set_responses(*[MockResponse(b"", 500)] * 3, "[2]")
    collect_reasons(harness, LOGS[:3])
    harness.now -= 86_400
    assert harness.compress_text(LOGS[0]).reason == "accepted"


def test_texts_of_one_request_share_deadline(harness, backend, release_event):
    harness.update_settings("ai", deadline_seconds=0.5)
    compressor = harness.create_compressor()
    assert [compressor.compress_text(text, RuleContext("1")) for text in LOGS[:5]] == [("deadline", None)] * 5
    assert len(backend.requests) <= 1


def test_slow_response_stops_at_deadline(harness, backend, release_event):
    def iter_delayed_chunks():
        while not release_event.wait(0.02):
            yield b" "

    backend.set_responses(MockResponse(iter_delayed_chunks()))
    harness.update_settings("ai", deadline_seconds=0.5)
    started_at = time.monotonic()
    assert harness.compress_text(LOGS[0]).reason == "deadline"
    assert time.monotonic() - started_at < 20  # far below the call's own limit, however busy the machine is


def test_concurrent_local_call_is_refused_without_queueing(harness, backend, release_event):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(harness.compress_text, LOGS[0])
        wait_until(lambda: backend.requests)
        assert harness.compress_text(LOGS[1]).reason == "busy"
        release_event.set()
    assert (first.result().reason, harness.compress_text(LOGS[1]).reason) == ("accepted", "accepted")


def test_local_slot_of_dead_process_expires(harness):
    with rate_limits.edit_limiter_state(harness.store) as state:
        state.local_call = harness.now, 40
    assert harness.compress_text(LOGS[0]).reason == "busy"
    harness.now += 40
    assert harness.compress_text(LOGS[0]).reason == "accepted"


def test_local_model_has_no_rate_limit(harness):
    assert set(collect_reasons(harness, LOGS[:25])) == {"accepted"}


def test_cloud_rate_limit_survives_restart(harness, backend, monkeypatch):
    monkeypatch.setenv("SQUEEZR_AI_OPENAI_KEY", "dummy")
    harness.update_settings("compression", backend="gpt-mini")
    backend.set_responses("junk", "[2]")  # a retry is a call too
    assert collect_reasons(harness, LOGS[:20]) == ["accepted"] * 19 + ["rate limit"]
    harness.reopen_store()
    harness.now += 299
    assert (harness.compress_text(LOGS[20]).reason, len(backend.requests), harness.status.cloud_calls) == (
        "rate limit",
        20,
        20,
    )
    harness.now += 1
    assert harness.compress_text(LOGS[20]).reason == "accepted"


def test_rejections_raise_min_length_then_pause(harness, backend):
    backend.set_responses(lambda request: build_backend_response(request.path, "junk"))
    collect_reasons(harness, LONG_LOGS[:6])
    assert (harness.status.governor, harness.status.min_length) == ("raised", 2000)
    assert harness.compress_text(LOGS[0][:1900]).reason == "governor"
    assert collect_reasons(harness, LONG_LOGS[6:19]) == ["rejected"] * 12 + ["governor"]
    assert harness.status.governor == "paused"
    harness.now += 1800
    assert (harness.status.governor, harness.status.min_length) == ("raised", 4000)
    harness.now += 3600
    assert (harness.status.governor, harness.status.min_length) == ("normal", 1000)


def test_expands_raise_min_length_and_good_window_lowers_it(harness):
    collect_reasons(harness, LOGS[:5])
    for text in (LOGS[0], LOGS[0], "not a model's form"):
        rate_limits.record_ai_expand(harness.store, harness.store.originals.compute_id(text))
    assert harness.status.min_length == 1000
    rate_limits.record_ai_expand(harness.store, harness.store.originals.compute_id(LOGS[1]))
    assert harness.status.min_length == 2000
    collect_reasons(harness, LOGS[5:25])
    assert harness.status.min_length == 1000


def test_store_failure_does_not_raise(harness):
    compressor = harness.create_compressor()
    harness.store.database.execute_statement("DROP TABLE meta")
    assert compressor.compress_text(LOGS[0], RuleContext("1")) == ("failed", None)
