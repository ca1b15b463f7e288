"""Content that must reach the provider unchanged, even if other parts of the request are rewritten."""

import json

from squeezr_addons.protocols import gemini
from tests.protocols.test_apis import FIRST_MESSAGES, build_tool_exchange, make_cat_call_and_output
from tests.support.chat import make_policy, make_source_lines, number_lines
from tests.support.dialects import DIALECTS
from tests.support.model import get_result_texts, make_text_block

FILE_LINES = make_source_lines(60)
TEXT = number_lines(FILE_LINES)


def get_non_result_messages(request):
    return [message for message in request["messages"] if "tool_use_id': 'toolu_" not in str(message["content"][:1])]


def test_signed_server_and_unknown_blocks_are_unchanged(chat):
    chat.policy = make_policy(mode="critical")
    chat.read_file("a.py", FILE_LINES)
    chat.add_response(
        {"type": "redacted_thinking", "data": "c2VhbGVk" * 500},
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_fetch", "input": {"url": "https://example.com"}},
        {"type": "web_fetch_tool_result", "tool_use_id": "srvtoolu_1", "content": {"type": "text", "text": TEXT}},
        {"type": "mcp_tool_result", "tool_use_id": "mcptoolu_1", "content": [make_text_block(TEXT)]},
        {"type": "not_invented_yet", "text": TEXT},
        make_text_block(TEXT),
    )
    chat.messages.append({"role": "user", "content": [{"type": "nor_is_this", "content": TEXT}]})
    assert chat.read_file("b.py", make_source_lines(60, "b")) != number_lines(make_source_lines(60, "b"))
    assert get_non_result_messages(chat.sent[-1]) == get_non_result_messages(chat.build_request())
    assert chat.has_valid_signatures


def test_gemini_calls_keep_signatures(chat):
    dialect = DIALECTS["gemini"]
    for uses in (
        build_tool_exchange(make_cat_call_and_output("a")),
        build_tool_exchange(make_cat_call_and_output("a")) + build_tool_exchange(make_cat_call_and_output("b")),
    ):
        request = dialect.build_request(FIRST_MESSAGES + uses)
        turn = chat.engine.prepare_turn(gemini.parse_request(json.dumps(request).encode()), make_policy())
    sent = json.loads(turn.render_body())
    assert dialect.get_results(sent)[-1].startswith("[squeezr: ")
    assert sent["contents"][1::2] == request["contents"][1::2]
    assert "thoughtSignature" in str(sent["contents"][3])


def test_system_message_keeps_position_and_role(chat):
    chat.policy = make_policy()
    for text in ("The date has changed.", "Plan mode is on."):
        chat.add_tool_call("Read", {"file_path": "a.py"}, TEXT)
        chat.messages.append({"role": "system", "content": text})
    chat.send_request()
    chat.restart_engine()
    sent, request = chat.send_request(), chat.build_request()
    assert get_result_texts(sent)[-1].startswith("[squeezr: ")
    assert sent["system"] == request["system"]
    assert [message["role"] for message in sent["messages"]] == [message["role"] for message in request["messages"]]
    assert get_non_result_messages(sent) == get_non_result_messages(request)
