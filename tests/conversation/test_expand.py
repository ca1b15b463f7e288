import pytest

from squeezr_addons.conversation import expand
from tests.support.chat import extract_original_id, make_policy, make_source_lines, make_tool, number_lines
from tests.support.model import get_result_texts, make_tool_call

FILE_LINES = make_source_lines(60)


@pytest.fixture
def original_id(chat):
    chat.read_file("a.py", FILE_LINES, 101)
    return extract_original_id(chat.read_file("a.py", FILE_LINES, 101))


def call_expand(chat, **arguments):
    return expand.build_expand_result(chat.engine.store.originals, arguments)


def test_expand_returns_whole_text_range_or_pattern_matches(chat, original_id):
    heading = f"[squeezr: original {original_id}]\n"
    assert call_expand(chat, id=int(original_id)) == heading + number_lines(FILE_LINES, 101)
    assert call_expand(chat, id=original_id, lines="110-112") == heading + number_lines(FILE_LINES[9:12], 110)
    assert call_expand(chat, id=original_id, pattern=r"total_7\b") == heading + number_lines(FILE_LINES[6:7], 107)


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ({"id": "12"}, "nothing is stored"),
        ({"lines": "ten"}, "expected a range"),
        ({"lines": "1-2"}, "no such line among lines 101-160"),
        ({"pattern": "("}, "not a regular expression"),
        ({"page": 2}, "page must be from 1 to 1"),
    ],
)
def test_invalid_arguments_return_the_reason(chat, original_id, arguments, expected_error):
    assert expected_error in call_expand(chat, **{"id": original_id} | arguments)


@pytest.mark.parametrize("text", ["\n".join(make_source_lines(2000)), "x" * 60_000])
def test_pages_concatenate_to_the_original(chat, text):
    chat.engine.store.originals.put_texts({"1": text})
    page_count = len(expand.split_pages(text))
    pages = [call_expand(chat, id="1", page=page).split("\n", 1) for page in range(1, page_count + 1)]
    assert pages[1][0] == f"[squeezr: original 1, page 2 of {page_count}]"
    assert "".join(body for _, body in pages) == text


def test_failed_expand_call_gets_original_under_bypass(chat, original_id):
    chat.policy = make_policy(bypass=True)
    sent_text = chat.send_tool_result("squeezr_expand", {"id": original_id}, "No such tool available", is_error=True)
    assert sent_text == call_expand(chat, id=original_id)
    assert chat.sent[-1]["messages"][-1]["content"][0]["is_error"] is False


def test_dropped_arguments_are_recovered_from_the_response(chat, original_id):
    chat.add_response(make_tool_call("c1", "squeezr_expand", id=original_id))
    chat.restart_engine()
    chat.messages[-1]["content"][-1] = make_tool_call("c1", "invalid", tool="squeezr_expand", error="unavailable")
    chat.messages.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Bad."}]})
    assert get_result_texts(chat.send_request())[-1] == call_expand(chat, id=original_id)


def test_expand_result_is_not_compressed(chat, original_id):
    text = call_expand(chat, id=original_id)
    assert chat.send_tool_result("mcp__squeezr__squeezr_expand", {"id": original_id}, text) == text
    assert chat.run_command(f"squeezr expand {original_id}", "\n".join(FILE_LINES)) == "\n".join(FILE_LINES)


@pytest.mark.parametrize(
    ("tools", "options", "is_added"),
    [
        ([make_tool("Read")], {}, True),
        ([make_tool("Read")], {"can_handle_unknown_tool": False}, False),
        ([make_tool("Read")], {"subscription": True}, False),
        ([make_tool("Read")], {"subscription": True, "edit_subscription_requests": True}, True),
        ([make_tool("mcp__squeezr__squeezr_expand")], {}, False),
        ([{"type": "web_search_20250305", "name": "web_search"}], {}, False),
        ([], {}, False),
    ],
)
def test_expand_tool_is_added_only_when_allowed(chat, tools, options, is_added):
    chat.fields["tools"] = tools
    chat.policy = make_policy(**options)
    added_names = [definition["name"] for definition in chat.send_request()["tools"][len(tools) :]]
    assert added_names == (["squeezr_expand"] if is_added else [])


REFUSAL = "No. The tool use was rejected (nothing ran). To go on, the user said:\n"
USER_MESSAGE = "\n".join(f"src/package/module/file_{n}.py" for n in range(9))


def test_user_refusal_message_is_kept(chat, original_id):
    assert chat.run_command("make", REFUSAL + USER_MESSAGE, is_error=True) == REFUSAL + USER_MESSAGE
    sent_text = chat.send_tool_result("squeezr_expand", {"id": original_id}, REFUSAL + USER_MESSAGE, is_error=True)
    assert sent_text == f"{call_expand(chat, id=original_id)}\n\nthe user said:\n{USER_MESSAGE}"
