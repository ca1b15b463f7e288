"""The Responses API over a WebSocket, through the real proxy."""

import json
import uuid

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.protocols.openai_responses import FINAL_EVENT_TYPES
from squeezr_addons.store.store import Store
from tests.protocols.test_apis import FILE_TEXT, make_cat_call_and_output
from tests.support.dialects import DIALECTS, PROMPT_TOKENS
from tests.support.provider import DROP_CONNECTION
from tests.support.proxy import wait_until

RESPONSES = DIALECTS["responses"]


class WebSocketSession:
    """Sends a warm-up request and then only new items, as Codex does. The model reads the same file in every turn."""

    def __init__(self, proxy):
        self.proxy = proxy
        self.items = []
        self.model = str(uuid.uuid4())
        proxy.provider.script = self.request_read
        self.open_connection()
        self.send_items([], generate=False)
        self.send_items([{"role": "user", "content": self.model + "日本語🙂" * 3000}])

    def request_read(self, *_):
        return [make_cat_call_and_output(str(uuid.uuid4()))[0]]

    def open_connection(self):
        url = f"ws://127.0.0.1:{self.proxy.port}/v1/responses"
        self.socket = connect(url, additional_headers=RESPONSES.headers, proxy=None).__enter__()
        self.previous_response_id = None

    def send_items(self, items, **fields):
        frame = {
            "type": "response.create",
            "model": self.model,
            "store": False,
            "previous_response_id": self.previous_response_id,
        }
        self.items += items
        self.socket.send(json.dumps(frame | {"input": items} | fields, ensure_ascii=False))
        while (event := json.loads(self.socket.recv(60)))["type"] not in FINAL_EVENT_TYPES:
            pass
        if event["type"] == "response.completed":
            self.previous_response_id = event["response"]["id"]
            self.items = self.items + event["response"]["output"]
        return event

    def send_tool_result(self):
        return self.send_items(
            [{"type": "function_call_output", "call_id": self.items[-1]["call_id"], "output": FILE_TEXT}]
        )

    def resend_history(self):
        self.socket.close()
        self.open_connection()
        self.proxy.provider.script = self.request_read
        items = self.items
        self.items = []
        self.send_items(items)

    def get_forwarded_results(self):
        return RESPONSES.get_results(self.proxy.provider.requests[-1])

    def wait_for_records(self, count):
        def find_records():
            recent_records = UsageStatistics(Store(self.proxy.home)).list_recent_records()
            matches = [record for record in recent_records if record.model == self.model]
            return len(matches) == count and matches

        return wait_until(find_records)


@pytest.fixture
def session(shared_proxy):
    session = WebSocketSession(shared_proxy)
    yield session
    session.socket.close()


def test_incremental_requests_are_compressed_and_match_the_full_history(shared_proxy, session):
    session.send_tool_result()
    session.send_tool_result()
    first, second = session.get_forwarded_results()
    assert first == FILE_TEXT
    assert second.startswith("[squeezr: ")
    session.resend_history()
    assert session.get_forwarded_results() == [first, second]
    assert shared_proxy.provider.requests[-1]["input"][0] == session.items[0]
    assert all(record.usage.prompt_tokens == PROMPT_TOKENS for record in session.wait_for_records(4))


def test_disconnect_during_a_turn_keeps_the_rewrite_log_consistent(shared_proxy, session):
    session.send_tool_result()
    shared_proxy.provider.script = lambda *_: DROP_CONNECTION
    with pytest.raises(ConnectionClosed):
        session.send_tool_result()
    forwarded_results = session.get_forwarded_results()
    assert session.wait_for_records(3)[0].status == 502
    session.resend_history()
    assert session.get_forwarded_results() == forwarded_results
    assert forwarded_results[1].startswith("[squeezr: ")


@pytest.mark.parametrize(("code", "is_withdrawn"), [("invalid_value", True), ("previous_response_not_found", False)])
def test_only_a_non_transient_error_withdraws_rewrites(shared_proxy, session, code, is_withdrawn):
    session.send_tool_result()
    error = {"type": "error", "status": 400, "error": {"type": "invalid_request_error", "code": code, "message": "no"}}
    shared_proxy.provider.script = lambda *_: error
    assert session.send_tool_result() == error
    session.resend_history()
    assert (session.get_forwarded_results()[1] == FILE_TEXT) is is_withdrawn


def test_continuation_of_an_unknown_response_is_unchanged(shared_proxy, session):
    session.previous_response_id = "resp_elsewhere"
    session.send_tool_result()
    assert json.loads(shared_proxy.provider.frames[-1])["input"][0]["output"] == FILE_TEXT


@pytest.mark.parametrize("text", ["not JSON, é", '{"type": "novel.event", "input": "é"}'])
def test_unknown_frame_is_forwarded_in_both_directions(session, text):
    session.socket.send(text)
    assert json.loads(session.socket.recv(60)) == {"type": "echo", "text": text}
    assert session.send_tool_result()["type"] == "response.completed"
