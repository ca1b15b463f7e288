"""The APIs other than Anthropic's, through the real proxy."""

import json
import uuid

import pytest

from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.store.store import Store
from tests.protocols.test_apis import FILE_TEXT, build_tool_exchange, make_cat_call_and_output
from tests.support.dialects import DIALECTS, PROMPT_TOKENS, make_sse_response
from tests.support.model import make_text_block
from tests.support.provider import zstd
from tests.support.proxy import wait_until
from tests.support.upstream import MockResponse

RESPONSES = DIALECTS["responses"]
CHAT = DIALECTS["chat"]


def build_reread_conversation():
    """Return the messages of two consecutive requests of a unique conversation. Each adds a read of the same file."""
    first = [
        {"role": "user", "content": str(uuid.uuid4())},
        *build_tool_exchange(make_cat_call_and_output(str(uuid.uuid4()))),
    ]
    return first, first + build_tool_exchange(make_cat_call_and_output(str(uuid.uuid4())))


def post_request(proxy, dialect, request, **headers):
    return proxy.http.post(dialect.path, json=request, headers=dialect.headers | headers)


@pytest.mark.parametrize("name", DIALECTS)
def test_each_api_is_routed_compressed_and_recorded(shared_proxy, name):
    dialect = DIALECTS[name]
    for messages in build_reread_conversation():
        response = post_request(shared_proxy, dialect, dialect.build_request(messages) | {"model": f"model-{name}"})
    provider = {"chat": "openai", "responses": "openai", "ollama": "local"}.get(name, name.replace("-", "_"))
    assert shared_proxy.upstream.requests[-1].path == f"/{provider}{dialect.path}"
    assert "Done." in response.text
    assert dialect.get_results(shared_proxy.provider.requests[-1])[1].startswith("[squeezr: ")
    statistics = UsageStatistics(Store(shared_proxy.home))
    (record,) = wait_until(
        lambda: [
            record
            for record in statistics.list_recent_records()
            if record.model == f"model-{name}" and record.tokens_saved
        ]
    )
    assert record.usage.prompt_tokens == PROMPT_TOKENS


def test_zstd_body_is_compressed_and_corrupt_body_is_forwarded(shared_proxy):
    headers = RESPONSES.headers | {"content-encoding": "zstd"}
    for messages in build_reread_conversation():
        body = zstd.compress(json.dumps(RESPONSES.build_request(messages)).encode())
        shared_proxy.http.post(RESPONSES.path, content=body, headers=headers)
    assert RESPONSES.get_results(shared_proxy.provider.requests[-1])[1].startswith("[squeezr: ")
    shared_proxy.upstream.handle_request = lambda _: MockResponse(b"the provider's verdict", 400)
    for corrupt_body in (body[:-9], b"not zstd"):
        response = shared_proxy.http.post(RESPONSES.path, content=corrupt_body, headers=headers)
        assert (response.content, shared_proxy.upstream.requests[-1].body) == (b"the provider's verdict", corrupt_body)


def test_full_local_context_window_disables_back_references(shared_proxy):
    for messages in build_reread_conversation():
        post_request(
            shared_proxy,
            CHAT,
            CHAT.build_request(messages) | {"options": {"num_ctx": 2048}},
            authorization="Bearer ollama",
        )
    assert shared_proxy.upstream.requests[-1].path.startswith("/local/")
    assert CHAT.get_results(shared_proxy.provider.requests[-1]) == [FILE_TEXT] * 2


def test_result_with_an_output_schema_is_unchanged(shared_proxy):
    for messages in build_reread_conversation():
        request = RESPONSES.build_request(messages)
        request["tools"][1]["output_schema"] = {"type": "object"}
        post_request(shared_proxy, RESPONSES, request)
    assert RESPONSES.get_results(shared_proxy.provider.requests[-1]) == [FILE_TEXT] * 2


def test_unknown_and_malformed_events_reach_the_client(shared_proxy):
    mock_response = make_sse_response(
        [{"type": "response.novel"}, "{broken", *RESPONSES.build_events([make_text_block("Done.")], "r")]
    )
    shared_proxy.provider.script = lambda *_: mock_response
    assert post_request(
        shared_proxy, RESPONSES, RESPONSES.build_request(build_reread_conversation()[0])
    ).content == b"".join(mock_response.body)


def test_cors_allows_only_listed_origins_and_no_control_paths(shared_proxy):
    preflight_headers = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    allowed_origin = {"origin": "http://app.test:3000"}
    preflight = shared_proxy.http.options(CHAT.path, headers=preflight_headers | allowed_origin)
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (204, "authorization")
    response = post_request(shared_proxy, CHAT, CHAT.build_request(build_reread_conversation()[0]), **allowed_origin)
    assert {response.headers["access-control-allow-origin"] for response in (preflight, response)} == {
        allowed_origin["origin"]
    }
    rejected_responses = [
        shared_proxy.http.options(CHAT.path, headers=preflight_headers | {"origin": "http://app.test:3001"}),
        shared_proxy.http.get("/squeezr/health", headers=allowed_origin),
    ]
    for response in rejected_responses:
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers
    assert len(shared_proxy.upstream.requests) == 1
