"""Responses and WebSocket messages above the size limit, through the real proxy."""

import gzip
import json
import uuid

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.addons.access_control import MAX_BODY_BYTES
from squeezr_addons.store.store import Store
from tests.support.dialects import DIALECTS, PROMPT_TOKENS
from tests.support.model import encode_stream, make_text_block
from tests.support.proxy import CLAUDE_HEADERS, wait_until
from tests.support.upstream import MockResponse

RESPONSES = DIALECTS["responses"]


def wait_for_records(proxy, model, count):
    """Return the `count` records of `model`, newest first."""

    def find_records():
        records = UsageStatistics(Store(proxy.home)).list_recent_records()
        matches = [record for record in records if record.model == model]
        return len(matches) == count and matches

    return wait_until(find_records)


def open_websocket(proxy):
    url = f"ws://127.0.0.1:{proxy.port}/v1/responses"
    return connect(url, additional_headers=RESPONSES.headers, proxy=None, max_size=None)


def test_oversized_response_is_forwarded_with_unknown_usage(shared_proxy):
    model = str(uuid.uuid4())
    message = {"content": [make_text_block("Done.")], "stop_reason": "end_turn"}
    first_event, *later_events = encode_stream(message | {"usage": {"input_tokens": 1000, "output_tokens": 1}})
    body = gzip.compress(first_event + b" " * MAX_BODY_BYTES + b"\n" + b"".join(later_events), compresslevel=1)
    headers = {"content-type": "text/event-stream", "content-encoding": "gzip"}
    shared_proxy.upstream.handle_request = lambda _: MockResponse(body, headers=headers)
    request = {"model": model, "messages": [{"role": "user", "content": "Hi."}]}
    with shared_proxy.http.stream("POST", "/v1/messages", json=request, headers=CLAUDE_HEADERS) as response:
        assert b"".join(response.iter_raw()) == body
    (record,) = wait_for_records(shared_proxy, model, 1)
    assert record.status == 200
    assert record.is_estimated


def test_oversized_client_message_closes_the_connection(shared_proxy):
    with open_websocket(shared_proxy) as socket:
        socket.send(" " * (MAX_BODY_BYTES + 1))
        with pytest.raises(ConnectionClosed, match=r"1009.*limit of 64 MB"):
            socket.recv(60)
    assert shared_proxy.provider.frames == []


def test_oversized_server_message_is_forwarded_and_the_next_call_is_recorded(shared_proxy):
    model = str(uuid.uuid4())
    request = json.dumps({"type": "response.create", "model": model, "input": [{"role": "user", "content": "Hi."}]})
    default_script = shared_proxy.provider.script
    large_frame = {"type": "response.completed", "response": {"padding": " " * (MAX_BODY_BYTES + (4 << 20))}}
    with open_websocket(shared_proxy) as socket:
        shared_proxy.provider.script = lambda *_: large_frame
        socket.send(request)
        is_unchanged = socket.recv(60) == json.dumps(large_frame)
        assert is_unchanged
        shared_proxy.provider.script = default_script
        socket.send(request)
        last_record, first_record = wait_for_records(shared_proxy, model, 2)
    assert first_record.status == 200
    assert first_record.is_estimated
    assert last_record.usage.prompt_tokens == PROMPT_TOKENS
