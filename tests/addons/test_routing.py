import pytest

from squeezr_addons.addons.context import NoUpstreamError
from squeezr_addons.addons.routing import resolve_destination, resolve_intercepted_destination
from squeezr_addons.addons.upstream_proxy import find_upstream_proxy
from squeezr_addons.config.schema import LocalModelSettings, ProxySettings, Settings, UpstreamSettings
from squeezr_addons.errors import SqueezrError
from squeezr_addons.protocols.registry import is_subscription
from squeezr_addons.store.tables import Route

CHATGPT_HEADERS = {"authorization": "Bearer eyJ.x.y", "chatgpt-account-id": "a"}
GATEWAY_SETTINGS = Settings(upstreams=UpstreamSettings(openai="https://gateway.test/v1"))


def make_bearer_headers(key):
    return {"authorization": f"Bearer {key}"}


def resolve_url(path, headers, provider_name="", settings=None, **upstreams):
    destination = resolve_destination(path, headers, Route(upstreams=upstreams), provider_name, settings or Settings())
    return destination.base_url + destination.path


@pytest.mark.parametrize(
    ("path", "headers", "expected"),
    [
        ("/v1/chat/completions", make_bearer_headers("sk-proj-1"), "https://api.openai.com/v1/chat/completions"),
        ("/responses", make_bearer_headers("sk-1T3BlbkFJ2"), "https://api.openai.com/v1/responses"),
        ("/v1/models", make_bearer_headers("sk-svcacct-1"), "https://api.openai.com/v1/models"),
        ("/v1/responses", CHATGPT_HEADERS, "https://chatgpt.com/backend-api/codex/responses"),
        (
            "/v1/models?client_version=1",
            CHATGPT_HEADERS,
            "https://chatgpt.com/backend-api/codex/models?client_version=1",
        ),
        ("/messages", {"x-api-key": "sk-ant-1"}, "https://api.anthropic.com/v1/messages"),
        ("/v1/chat/completions", make_bearer_headers("sk-ant-1"), "https://api.anthropic.com/v1/chat/completions"),
        ("/api/hello", {}, "https://api.anthropic.com/api/hello"),
        (
            "/v1/models/g:countTokens?key=AIza1",
            {},
            "https://generativelanguage.googleapis.com/v1/models/g:countTokens?key=AIza1",
        ),
        (
            "/v1internal:countTokens",
            make_bearer_headers("ya29.x"),
            "https://cloudcode-pa.googleapis.com/v1internal:countTokens",
        ),
        ("/api/chat", {}, "http://localhost:11434/api/chat"),
        ("/v1/chat/completions", make_bearer_headers("Ollama"), "http://localhost:11434/v1/chat/completions"),
        ("/v1/chat/completions", {}, "http://localhost:11434/v1/chat/completions"),
        ("/v1/messages", {"x-api-key": "ollama"}, "http://localhost:11434/v1/messages"),
    ],
)
def test_request_is_routed_to_its_provider(path, headers, expected):
    assert resolve_url(path, headers) == expected


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/v1/chat/completions", make_bearer_headers("sk-or-v1-1")),
        ("/v1/chat/completions", make_bearer_headers("gsk_1")),
        ("/v1/chat/completions", {"api-key": "0123abcd"}),
        ("/v1/messages", make_bearer_headers("sk-proj-1") | {"anthropic-version": "2023-06-01"}),
        ("/v1/chat/completions", make_bearer_headers("sk-0123456789abcdef0123456789abcdef")),
        ("/v1beta/models/g:generateContent", {"x-goog-api-key": "sk-1234"}),
        ("/v1beta/models/g:generateContent?alt=sse&key=sk-1234", {}),
        ("/anything", make_bearer_headers("token")),
    ],
)
def test_key_never_reaches_another_provider(path, headers):
    with pytest.raises(NoUpstreamError):
        resolve_url(path, headers)


def test_configured_gateway_receives_any_key_except_a_chatgpt_login():
    assert (
        resolve_url("/v1/responses", make_bearer_headers("gsk_1"), settings=GATEWAY_SETTINGS)
        == "https://gateway.test/v1/responses"
    )
    assert resolve_url("/v1/responses", CHATGPT_HEADERS, settings=GATEWAY_SETTINGS).startswith("https://chatgpt.com/")
    assert (
        resolve_intercepted_destination("api.openai.com", "/v1/responses", GATEWAY_SETTINGS).base_url
        == "https://gateway.test/v1"
    )
    assert resolve_intercepted_destination("chatgpt.com", "/", GATEWAY_SETTINGS) is None


def test_route_provider_overrides_detection():
    upstreams = {"openai": "https://a.test/api/v4", "anthropic": "", "groq": "https://b.test/openai/v1"}
    assert (
        resolve_url("/chat/completions", make_bearer_headers("sk-ant-1"), "openai", **upstreams)
        == "https://a.test/api/v4/chat/completions"
    )
    assert (
        resolve_url("/chat/completions", make_bearer_headers("ollama"), "groq", **upstreams)
        == "https://b.test/openai/v1/chat/completions"
    )
    assert (
        resolve_url("/v1/messages", make_bearer_headers("novel"), "anthropic", **upstreams)
        == "https://api.anthropic.com/v1/messages"
    )
    with pytest.raises(NoUpstreamError):
        resolve_url("/v1/messages", {}, "gemini", **upstreams)


def test_local_request_is_rejected_when_local_models_are_disabled():
    with pytest.raises(NoUpstreamError, match="enabled is false"):
        resolve_url(
            "/v1/chat/completions",
            make_bearer_headers("ollama"),
            settings=Settings(local=LocalModelSettings(enabled=False)),
        )


def test_login_tokens_are_subscriptions():
    assert all(
        map(is_subscription, [CHATGPT_HEADERS, make_bearer_headers("ya29.x"), make_bearer_headers("sk-ant-oat01-x")])
    )
    assert not is_subscription(make_bearer_headers("sk-proj-1"))


def test_upstream_proxy_is_never_squeezr_itself(monkeypatch):
    for name in ("https_proxy", "all_proxy", "ALL_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTPS_PROXY", "http://localhost:8081")
    assert find_upstream_proxy(ProxySettings()) is None
    assert find_upstream_proxy(ProxySettings(company_proxy="http://corp.test:3128")).origin == "http://corp.test:3128"
    monkeypatch.setenv("HTTPS_PROXY", "socks5://me:secret@corp.test")
    with pytest.raises(SqueezrError, match="http:// or https://") as raised:
        find_upstream_proxy(ProxySettings())
    assert "secret" not in str(raised.value)
