"""What the real proxy does when the provider rejects a new compaction or the long TTL, or a request is attested."""

import gzip
import json
import uuid

import pytest

from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.conversation.models import ATTESTATION
from squeezr_addons.store.store import Store
from tests.addons.test_websocket import RESPONSES, WebSocketSession
from tests.support.chat import make_source_lines, make_tool
from tests.support.compaction import EXPAND_TOOL, MARKER, get_indexes, list_marker_ttls
from tests.support.model import Model, make_error_response, make_text_block, make_tool_call
from tests.support.proxy import Proxy, wait_until
from tests.support.upstream import reset_connection

INDEX_MARKER = "[squeezr: index of"
UNRELATED_ERROR = "max_tokens: 999999 > 128000"


def make_reads(count=60):
    """Return enough calls and results for a compaction to pay."""
    messages = []
    for _ in range(count):
        name = f"file{uuid.uuid4().hex[:8]}"
        result = {"type": "tool_result", "tool_use_id": name, "content": "\n".join(make_source_lines(80, name))}
        messages += [
            {"role": "assistant", "content": [make_tool_call(name, "Bash", command=f"cat {name}.py")]},
            {"role": "user", "content": [result]},
        ]
    return messages


def make_turn_start():
    return [{"role": "assistant", "content": [make_text_block("Done.")]}, {"role": "user", "content": "Next."}]


def build_long_request(**fields):
    messages = [{"role": "user", "content": "Fix it."}, *make_reads(), *make_turn_start()]
    tools = [make_tool("Bash"), make_tool(EXPAND_TOOL)]
    return {"model": "claude-sonnet-4-6", "max_tokens": 100, "tools": tools, "messages": messages} | fields


def continue_request(request, content):
    """Return a later request of the conversation, for which another compaction would pay."""
    response = [{"role": "assistant", "content": content}, {"role": "user", "content": "More."}]
    return request | {"messages": [*request["messages"], *response, *make_reads(), *make_turn_start()]}


def install_model(proxy, find_error):
    """Make the upstream a model that answers with `find_error(request)` if that is not None."""
    model = Model(lambda request: find_error(request) or [make_text_block("Done.")])
    proxy.upstream.handle_request = model.handle_request
    return model


def list_compacted_flags(model):
    return [bool(get_indexes(request)) for request in model.requests]


@pytest.mark.parametrize("status", [400, 413])
def test_rejected_compaction_is_retried_without_and_not_repeated(shared_proxy, status):
    model = install_model(shared_proxy, lambda request: get_indexes(request) and make_error_response(status, "no"))
    request = build_long_request()
    response = shared_proxy.post_request(request)
    assert response.status_code == 200
    first, second = shared_proxy.upstream.requests
    assert second.json == request
    assert second.path == first.path
    for name in first.headers.keys() | second.headers.keys():
        assert name in ("content-length", "connection") or second.headers[name] == first.headers[name]
    assert shared_proxy.post_request(continue_request(request, response.json()["content"])).status_code == 200
    assert list_compacted_flags(model) == [True, False, False]


def test_retry_keeps_the_content_encoding_and_the_event_stream(shared_proxy):
    model = Model(lambda request: make_error_response(400, "no") if get_indexes(request) else [make_text_block("Hi")])

    def handle_request(received):
        received.body = gzip.decompress(received.body)
        return model.handle_request(received)

    shared_proxy.upstream.handle_request = handle_request
    body = gzip.compress(json.dumps(build_long_request(stream=True)).encode())
    response = shared_proxy.post_request(body, **{"content-encoding": "gzip"})
    assert response.headers["content-type"] == "text/event-stream"
    assert response.text.endswith('{"type": "message_stop"}\n\n')


@pytest.mark.parametrize("message", [UNRELATED_ERROR, "no"])
def test_compaction_is_kept_if_the_retry_fails_too(shared_proxy, message):
    model = install_model(
        shared_proxy, lambda request: request["max_tokens"] > 100 and make_error_response(400, message)
    )
    request = build_long_request()
    assert shared_proxy.post_request(request | {"max_tokens": 999999}).json()["error"]["message"] == message
    assert shared_proxy.post_request(request).status_code == 200
    assert list_compacted_flags(model) == [True, False, True]
    assert model.requests[2]["messages"] == model.requests[0]["messages"]


def test_unrelated_error_does_not_stop_later_compactions(shared_proxy):
    errors = [make_error_response(400, "Your credit balance is too low")]
    model = install_model(shared_proxy, lambda _: errors and errors.pop())
    request = build_long_request()
    content = shared_proxy.post_request(request).json()["content"]
    assert shared_proxy.post_request(continue_request(request, content)).status_code == 200
    assert list_compacted_flags(model) == [True, False, True]


def test_connection_error_in_a_retry_gives_502_and_keeps_the_compaction(shared_proxy):
    handlers = [Model().handle_request, reset_connection, lambda _: make_error_response(400, "no")]
    shared_proxy.upstream.handle_request = lambda received: handlers.pop()(received)
    request = build_long_request()
    assert [shared_proxy.post_request(request).status_code for _ in range(2)] == [502, 200]
    assert get_indexes(shared_proxy.upstream.requests[-1].json)


def test_rejected_ttl_is_retried_with_the_clients_and_remembered(home, upstream, model):
    home.mkdir()
    (home / "squeezr.toml").write_text('[prompt_cache]\nttl = "1h"\n')
    error = make_error_response(400, "cache_control.ttl: Extra inputs are not permitted")
    model.script = lambda request: error if "1h" in list_marker_ttls(request) else [make_text_block("Done.")]
    with Proxy(home, SQUEEZR_ANTHROPIC_UPSTREAM=upstream.url) as proxy:
        assert proxy.post_request(build_long_request(cache_control=MARKER)).status_code == 200
        assert proxy.post_request(build_long_request(cache_control=MARKER)).status_code == 200
    assert [set(list_marker_ttls(request)) for request in model.requests] == [{"1h"}, {""}, {""}]
    assert list_compacted_flags(model) == [True, True, True]


@pytest.mark.parametrize("is_always_rejected", [False, True])
def test_rejected_compaction_is_retried_on_the_websocket(shared_proxy, is_always_rejected):
    def reject_request(_, request):
        is_compacted = INDEX_MARKER in json.dumps(request)
        if not (is_compacted or is_always_rejected):
            return [make_text_block("Done.")]
        return {"type": "error", "status": 400, "error": {"message": "first" if is_compacted else "second"}}

    session = WebSocketSession(shared_proxy)
    session.send_tool_result()
    shared_proxy.provider.script = reject_request
    session.previous_response_id = None
    request = RESPONSES.build_request(build_long_request()["messages"], ("Bash", EXPAND_TOOL))
    shared_proxy.provider.frames.clear()
    with session.socket:
        event = session.send_items(request["input"], tools=request["tools"])
        assert [INDEX_MARKER in frame for frame in shared_proxy.provider.frames] == [True, False]
        if is_always_rejected:
            assert event["error"]["message"] == "first"
        else:
            assert event["type"] == "response.completed"
        session.previous_response_id = None
        session.send_items(request["input"], tools=request["tools"])
        assert (INDEX_MARKER in shared_proxy.provider.frames[2]) is is_always_rejected


def test_attested_request_is_forwarded_byte_for_byte_and_recorded(shared_proxy):
    model = install_model(shared_proxy, lambda _: None)
    request = build_long_request(model=str(uuid.uuid4()))
    shared_proxy.post_request(request)
    assert list_compacted_flags(model) == [True]
    system = [make_text_block("x-anthropic-billing-header: cc_version=2.1.358; cc_entrypoint=cli; cch=3fa91;")]
    body = json.dumps(request | {"system": system}, indent=1).encode()
    assert shared_proxy.post_request(body).status_code == 200
    assert shared_proxy.upstream.requests[-1].body == body

    def find_attested_record():
        records = UsageStatistics(Store(shared_proxy.home)).list_recent_records()
        return next((record for record in records if ATTESTATION in record.skip_reasons), None)

    assert wait_until(find_attested_record).model == request["model"]
