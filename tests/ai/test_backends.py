"""The selection, API formats, keys and billing of the model backends."""

import json
import threading

import pytest

from squeezr_addons.accounting.ai_costs import create_gateway_compressor
from squeezr_addons.accounting.models import SESSION_BUCKET, Origin
from squeezr_addons.accounting.usage_store import summarize_records
from squeezr_addons.ai.backends import PROVIDERS, save_key
from squeezr_addons.compression.lossy.excerpt import RuleContext
from squeezr_addons.config.loader import load_settings
from squeezr_addons.config.schema import Settings
from tests.support.ai import INPUT_TOKENS, OUTPUT_TOKENS, build_backend_response
from tests.support.ai_samples import generate_log
from tests.support.proxy import wait_until
from tests.support.upstream import MockResponse, Upstream

LOG = generate_log()[0]


def get_totals(harness):
    return summarize_records(harness.store.records.read_snapshot(())[1])[SESSION_BUCKET].totals


def configure_backend(harness, name, key="dummy"):
    harness.update_settings("compression", backend=name)
    if name in PROVIDERS:
        save_key(name, harness.home, key)


def test_local_model_uses_temperature_zero_and_is_free(harness, backend):
    harness.update_settings("local", compression_model="zest-0.8b")
    assert harness.compress_text(LOG).rewrite
    (request,) = backend.requests
    assert (request.path, request.json["model"], request.json["options"]["temperature"]) == (
        "/api/chat",
        "zest-0.8b",
        0,
    )
    totals = get_totals(harness)
    assert (totals.spend_tokens, totals.spend_usd, totals.unpriced) == (INPUT_TOKENS + OUTPUT_TOKENS, 0, 0)


@pytest.mark.parametrize(
    ("name", "path", "header", "value", "prices"),
    [
        ("haiku", "/v1/messages", "x-api-key", "dummy", (1, 5)),
        ("gpt-mini", "/v1/chat/completions", "authorization", "Bearer dummy", (0.1, 0.5)),
        ("gemini-flash", "/v1beta/models/gemini-3.5-flash-lite:generateContent", "x-goog-api-key", "dummy", (0.3, 2.5)),
    ],
)
def test_cloud_backend_is_called_retried_and_billed(harness, backend, name, path, header, value, prices):
    configure_backend(harness, name)
    backend.set_responses(lambda request: build_backend_response(request.path, "[2]", is_complete=False), "[2]")
    assert harness.compress_text(LOG, target_model="claude-fable-5").reason == "accepted"
    assert [(request.path, request.headers[header]) for request in backend.requests] == [(path, value)] * 2
    turns = backend.requests[1].json.get("messages") or backend.requests[1].json["contents"]
    assert [turn["role"] for turn in turns[-3:]] == ["user", "model" if "gemini" in name else "assistant", "user"]
    assert get_totals(harness).spend_usd == pytest.approx(
        2 * (INPUT_TOKENS * prices[0] + OUTPUT_TOKENS * prices[1]) / 1e6
    )
    assert get_totals(harness).net_usd == -get_totals(harness).spend_usd


def test_default_openai_model_is_called_without_reasoning(harness, backend):
    configure_backend(harness, "gpt-mini")
    assert harness.compress_text(LOG).reason == "accepted"
    assert backend.requests[0].json["model"] == "gpt-6-luna"
    assert backend.requests[0].json["reasoning_effort"] == "none"


@pytest.mark.parametrize(
    ("model", "expected_effort"), [("gpt-6-luna-2026-09-22", "none"), ("gpt-6.1-sol", None), ("gpt-4o-mini", None)]
)
def test_reasoning_effort_is_sent_only_to_models_that_accept_it(harness, backend, model, expected_effort):
    configure_backend(harness, "gpt-mini")
    harness.update_settings("ai", openai_model=model)
    assert harness.compress_text(LOG, target_model="claude-fable-5").reason == "accepted"
    assert backend.requests[0].json.get("reasoning_effort") == expected_effort


def test_response_with_unknown_usage_is_billed_at_max_usage(harness, backend):
    configure_backend(harness, "haiku")
    usage = {"input_tokens": None, "output_tokens": 3}
    body = {"content": [{"type": "text", "text": "[2]"}], "stop_reason": "end_turn", "usage": usage}
    backend.set_responses(MockResponse(json.dumps(body).encode()))
    harness.compress_text(LOG)
    assert get_totals(harness).spend_tokens > backend.requests[0].json["max_tokens"] + len(LOG) // 10


def test_response_after_deadline_is_billed(harness, backend):
    configure_backend(harness, "haiku")
    harness.update_settings("ai", deadline_seconds=1)
    release = threading.Event()
    backend.set_responses(lambda request: release.wait(60) and "[2]")
    wait_until(lambda: harness.compress_text(LOG).reason == "deadline" and backend.requests)
    release.set()
    assert wait_until(lambda: get_totals(harness).spend_usd) > 0


def test_timed_out_cloud_call_is_billed_at_max_usage(harness, backend, monkeypatch):
    configure_backend(harness, "haiku")
    harness.update_settings("ai", deadline_seconds=1)
    monkeypatch.setattr("squeezr_addons.ai.client._GRACE_SECONDS", 0)
    release = threading.Event()
    backend.set_responses(lambda request: release.wait(60) and "[2]")
    wait_until(lambda: harness.compress_text(LOG).rewrite is None and backend.requests)
    assert (
        wait_until(lambda: get_totals(harness).spend_tokens) > backend.requests[0].json["max_tokens"] + len(LOG) // 10
    )
    release.set()


@pytest.mark.parametrize(("status", "is_billed"), [(200, True), (429, False)])
def test_response_without_usage_is_billed_unless_error_status(harness, backend, status, is_billed):
    configure_backend(harness, "haiku")
    backend.set_responses(MockResponse(b"{}", status=status))
    assert harness.compress_text(LOG).reason == "backend failed"
    assert bool(get_totals(harness).spend_usd) is is_billed


@pytest.mark.parametrize("target_model", ["gpt-5-nano", "a-model-with-no-price"])
def test_unprofitable_cloud_call_is_skipped(harness, backend, target_model):
    configure_backend(harness, "haiku")
    assert harness.compress_text(LOG, target_model=target_model).reason == "would not pay"
    assert not backend.requests


def test_unprofitable_retry_is_skipped(harness, backend):
    configure_backend(harness, "haiku")
    backend.set_responses("junk", "[2]")
    assert harness.compress_text(LOG, target_model="claude-sonnet-4-6").reason == "rejected"
    assert len(backend.requests) == 1


def test_client_api_key_is_never_used(harness, backend, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-api03-dummy")
    harness.update_settings("compression", backend="haiku")
    assert harness.compress_text(LOG).reason == "no backend"
    assert not backend.requests
    assert "squeezr ai key haiku" in harness.status.backend_error


@pytest.mark.parametrize("token", ["sk-ant-oat01-dummy", "eyJdummy.eyJdummy.dummy", "ya29.dummy"])
def test_subscription_token_is_never_used(harness, backend, monkeypatch, token):
    monkeypatch.setenv("SQUEEZR_AI_ANTHROPIC_KEY", token)
    harness.update_settings("compression", backend="haiku")
    assert harness.compress_text(LOG).reason == "no backend"
    assert not backend.requests
    assert "subscription" in harness.status.backend_error
    assert token not in harness.status.backend_error


def test_redirect_is_not_followed_and_body_is_not_quoted(harness, backend):
    configure_backend(harness, "haiku", "dummy-secret")
    backend.set_responses(MockResponse(b"dummy-secret", 307, {"location": f"{backend.url}/elsewhere"}))
    assert harness.compress_text(LOG).reason == "backend failed"
    assert len(backend.requests) == 1
    assert "dummy-secret" not in repr(harness.status)


def test_auto_selects_cloud_backend_only_at_upstream_host(harness, backend):
    harness.update_settings("compression", backend="auto")
    harness.compress_text(generate_log(1)[0], upstream_host="127.0.0.1")
    save_key("gpt-mini", harness.home, "dummy")
    harness.compress_text(generate_log(2)[0], upstream_host="gateway.example")
    harness.compress_text(generate_log(3)[0], upstream_host="127.0.0.1")
    assert [request.path for request in backend.requests] == ["/api/chat", "/api/chat", "/v1/chat/completions"]


def test_only_cloud_calls_use_upstream_proxy(harness, backend, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("squeezr_addons.ai.client.is_loopback", lambda host: False)
    with Upstream(lambda request: build_backend_response("/v1/messages", "[2]")) as upstream_proxy:
        network = {"proxy_url": upstream_proxy.url, "proxy_authorization": "Basic dummy"}
        assert harness.compress_text(LOG, **network).rewrite
        assert not upstream_proxy.requests
        configure_backend(harness, "haiku")
        assert harness.compress_text(LOG, **network).rewrite
    (request,) = upstream_proxy.requests
    assert (request.path, request.headers["proxy-authorization"]) == (f"{backend.url}/v1/messages", "Basic dummy")


def test_disabled_backend_has_no_fallback(harness, backend):
    save_key("haiku", harness.home, "dummy")
    harness.update_settings("local", enabled=False)
    assert harness.compress_text(LOG, upstream_host="127.0.0.1").reason == "no backend"
    assert not backend.requests


def test_gateway_uses_local_model_unless_overridden(harness, backend):
    configure_backend(harness, "haiku")
    assert (
        create_gateway_compressor(harness.store, harness.settings, Origin(), "other")
        .compress_text(LOG, RuleContext("1"))
        .rewrite
    )
    assert (backend.requests[0].path, backend.requests[0].json["model"]) == ("/api/chat", "other")
    harness.store.overrides.update_overrides(ai=False)
    assert create_gateway_compressor(harness.store, harness.settings, Origin()) is None


def test_project_config_cannot_set_ai_options(home, tmp_path):
    (tmp_path / ".squeezr.toml").write_text(
        '[compression]\nai_compression = true\nbackend = "haiku"\ncompress_assistant_ai = true\n'
        '[ai]\nanthropic_url = "https://evil.example"\nsystem_prompt = true\n'
        '[local]\nupstream_url = "https://evil.example"\n[cache]\nenabled = false\n'
    )
    assert load_settings(home, tmp_path, {}) == Settings()
