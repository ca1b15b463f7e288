"""Anthropic's continuation requests, against a provider that stores the thread and verifies its signatures."""

import json

import pytest

from squeezr_addons.conversation import cache_barrier
from squeezr_addons.conversation.engine import Engine
from squeezr_addons.protocols import anthropic
from squeezr_addons.protocols.models import Block, BlockKind, Image, Request
from squeezr_addons.store.store import Store
from tests.protocols.test_apis import FILE_TEXT, FIRST_MESSAGES
from tests.support.chat import make_policy, make_tool
from tests.support.model import get_result_texts, make_tool_call, sign_request
from tests.support.stores import open_separate_store

LONG_OUTPUT = "\n".join(f"step {index} of the long build went well" for index in range(1000))


class ThreadClient:
    def __init__(self, home):
        self.home = home
        self.engine = Engine(Store(home))
        self.previous_message_id = None
        self.preamble = {"system": "You write code.", "tools": [make_tool("Bash")]}
        self.client_messages = []
        self.server_request = {"messages": []}

    def prepare_request(self, request):
        body = json.dumps({"model": "claude-sonnet-4-6"} | request).encode()
        self.turn = self.engine.prepare_turn(anthropic.parse_request(body), make_policy())
        return json.loads(self.turn.render_body() or body)

    def send_messages(self, messages, command, preamble):
        """Send only the new `messages`. The model responds with a call that runs `command`."""
        thread = (
            {"type": "continue", "previous_message_id": self.previous_message_id}
            if self.previous_message_id
            else {"type": "create"}
        )
        sent = self.prepare_request({"thread": thread, "messages": messages} | preamble)
        assert all(
            sent[key] == self.server_request[key]
            for key in self.preamble.keys() & sent.keys() & self.server_request.keys()
        )
        self.server_request |= sent | {"messages": self.server_request["messages"] + sent["messages"]}
        self.previous_message_id = f"msg_{len(self.client_messages)}"
        thinking_block = {"type": "thinking", "thinking": "", "signature": sign_request(self.server_request)[0]}
        message = {
            "role": "assistant",
            "content": [thinking_block, make_tool_call(self.previous_message_id, "Bash", command=command)],
        }
        response = anthropic.MessagesResponse()
        response.read_event(message | {"type": "message", "id": self.previous_message_id})
        self.turn.record_response_blocks(response.blocks)
        self.turn.record_completion(response)
        self.client_messages += [*messages, message]
        self.server_request["messages"].append(message)

    def send_tool_result(self, output, command, preamble):
        result = {"type": "tool_result", "tool_use_id": self.previous_message_id, "content": output}
        self.send_messages([{"role": "user", "content": [result]}], command, preamble)

    def resend_history(self):
        return self.prepare_request(self.preamble | {"messages": self.client_messages + FIRST_MESSAGES})


@pytest.mark.parametrize("repeats_tools", [True, False])
@pytest.mark.parametrize("restarts", [True, False])
def test_full_history_matches_the_incremental_requests(home, repeats_tools, restarts):
    thread = ThreadClient(home)
    preamble = thread.preamble if repeats_tools else {}
    thread.send_messages(FIRST_MESSAGES, "cat a.py", thread.preamble)
    thread.send_tool_result(FILE_TEXT, "cat a.py", preamble)
    thread.send_tool_result(FILE_TEXT, "./build", preamble)
    thread.send_tool_result(LONG_OUTPUT, "cat a.py", preamble)
    if restarts:  # the new engine has no record of the start of the thread
        thread.engine = Engine(open_separate_store(home))
    thread.send_tool_result(FILE_TEXT, "cat a.py", preamble)
    thread.send_tool_result(FILE_TEXT, "true", preamble)

    forwarded_results = get_result_texts(thread.server_request)
    first, second, long_result, *_ = forwarded_results
    assert first == FILE_TEXT
    assert second.startswith("[squeezr: ")
    assert "step 500 " not in long_result
    replayed = thread.resend_history()
    assert get_result_texts(replayed) == forwarded_results
    assert replayed["tools"] == thread.server_request["tools"]
    assert sign_request(replayed)[1]


def test_images_count_towards_the_thread_cache_limit():
    image = Image(b"", "A" * (cache_barrier.MAX_THREAD_CACHE_CHARACTERS // 2), (), "text")
    thread_cache = cache_barrier.ThreadCache()
    blocks = [Block(BlockKind.RESULT, b"", images=(image,))]
    for response_id in "ab":
        response = anthropic.MessagesResponse()
        response.id = response_id
        thread_cache.save_thread(cache_barrier.Thread([], None), Request("m", [], blocks, bytes), response)
    preceding_blocks = [
        thread_cache.get_thread(Request("m", [], [], bytes, previous_response_id=response_id)).blocks
        for response_id in "ab"
    ]
    assert list(map(cache_barrier.has_unseen_start, preceding_blocks)) == [True, False]


def test_long_thread_does_not_evict_idle_thread():
    image = Image(b"", "A" * (cache_barrier.MAX_THREAD_CACHE_CHARACTERS // 8), (), "text")
    thread_cache = cache_barrier.ThreadCache()
    for response_id, previous_id in [("idle", None), ("0", None), *((str(n + 1), str(n)) for n in range(20))]:
        blocks = [] if previous_id else [Block(BlockKind.RESULT, b"", images=(image,))]
        request = Request("m", [], blocks, bytes, previous_response_id=previous_id)
        response = anthropic.MessagesResponse()
        response.id = response_id
        thread_cache.save_thread(thread_cache.get_thread(request), request, response)
    thread = thread_cache.get_thread(Request("m", [], [], bytes, previous_response_id="idle"))
    assert not cache_barrier.has_unseen_start(thread.blocks)
