"""No decision, failure or text of one conversation changes another, however alike they are."""

import gc
import json
import logging
import threading
import time
import weakref

import pytest

from squeezr_addons.addons.request_pipeline import _log_parse_error
from squeezr_addons.compression.text_scan import Deadline
from squeezr_addons.conversation.call_usage import load_model_calls
from squeezr_addons.conversation.rewrite_states import Change, Rejection, find_possible_causes
from squeezr_addons.protocols import anthropic, openai_responses
from tests.conversation.test_rewrite_log import LONG_DESCRIPTION, READ
from tests.support.chat import Chat, extract_original_id, make_policy, make_tool
from tests.support.compaction import EXPAND_TOOL, CompactingChat, list_marker_ttls
from tests.support.model import get_result_texts, is_extension_of, make_text_block, make_tool_call, sign_request

UNRELATED_ERROR = Rejection(400, "max_tokens: 999999 > 128000, which is the maximum allowed")


def add_call(chat, call_id, name, arguments, output, *content, **result_fields):
    chat.add_response(*content, make_tool_call(call_id, name, **arguments))
    result = {"type": "tool_result", "tool_use_id": call_id, "content": output, **result_fields}
    chat.messages.append({"role": "user", "content": [result]})


def add_repeated_read(chat):
    """Add a result that gets a back-reference when it is sent."""
    chat.add_tool_call(*READ)
    chat.add_tool_call(*READ)


@pytest.fixture
def set_store_writable(monkeypatch):
    monkeypatch.setattr("squeezr_addons.store.database.is_writable_directory", lambda _: False)
    return lambda chat, is_writable: chat.engine.store.database.fetch_rows(f"PRAGMA query_only = {not is_writable}")


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("call_ids", ["ab", "aa"])
def test_conversations_with_the_same_first_response_keep_their_tools(chat, thinking, call_ids):
    chat.thinking = thinking
    other = chat.fork_conversation()
    chat.fields["tools"].append(make_tool(EXPAND_TOOL))
    for conversation, call_id in zip((chat, other), call_ids, strict=True):
        add_call(conversation, call_id, *READ, make_text_block("I will read it."))
    for conversation in (chat, other, chat, other):
        conversation.add_user_turn()
        assert is_extension_of(conversation.send_request(), conversation.sent[0])


def test_identical_histories_with_other_thinking_share_no_entry(chat):
    other = chat.fork_conversation()
    other.policy = make_policy(disabled=True)
    for conversation in (chat, other):
        for _ in range(2):
            add_call(conversation, "call_0", *READ)
    assert get_result_texts(chat.send_request())[-1].startswith("[squeezr:")
    assert get_result_texts(other.send_request()) == [READ[2], READ[2]]


def test_conversations_with_the_same_first_request_keep_their_usage():
    chat = CompactingChat()
    other = chat.fork_conversation()
    other.output_tokens = 9000
    for conversation in (chat, other):
        conversation.add_user_turn()
    for conversation in (chat, other):
        conversation.send_request()
        [call] = load_model_calls(conversation.turn.history, chat.engine.store.turns)
        assert call.usage.output_tokens == conversation.output_tokens


def test_conversations_with_the_same_first_request_keep_their_ttl():
    chat = CompactingChat(ttl="1h")
    other = CompactingChat(engine=chat.engine, ttl="client")
    for conversation in (chat, other):
        conversation.add_user_turn()
    assert set(list_marker_ttls(chat.send_request())) == {"1h"}


@pytest.mark.parametrize("is_answered_first", [False, True])
def test_rejected_fork_keeps_the_rewrites_of_another_request(chat, is_answered_first):
    add_repeated_read(chat)
    sent = chat.send_request()
    fork = chat.fork_conversation()
    fork.messages[-1]["content"].append(make_text_block("A side question."))
    chat.engine.store.retention.increment_generation()  # the two requests get separate copies of the entry
    fork.send_request()
    if is_answered_first:
        chat.turn.record_completion()
    fork.turn.record_rejection()
    chat.restart_engine()
    assert chat.send_request() == sent


def test_last_of_two_rejected_requests_withdraws_the_rewrite(chat):
    add_repeated_read(chat)
    fork = chat.fork_conversation()
    chat.send_request()
    fork.send_request()
    chat.turn.record_rejection()
    fork.turn.record_rejection()
    assert get_result_texts(chat.send_request())[-1] == READ[2]


def test_compaction_that_another_request_holds_is_not_retried_without():
    chat = CompactingChat()
    chat.add_reads()
    sent = chat.compact_after_pause()
    fork = chat.fork_conversation()
    fork.send_request()
    assert not fork.turn.prepare_retry(Rejection())
    assert chat.send_request() == sent


def test_unrelated_rejection_withdraws_nothing(chat):
    chat.policy = make_policy()
    chat.fields["tools"] = [make_tool("Bash", LONG_DESCRIPTION)]
    for _ in range(3):
        sent = chat.send_request()
        assert sent != chat.build_request()
        chat.turn.record_rejection(UNRELATED_ERROR)
        assert chat.send_request() == sent
        chat.add_tool_call(*READ)


def test_rejected_first_request_changes_no_other_session(chat):
    other = chat.fork_conversation()
    other.policy = make_policy(mode="lossless", session_id="other")
    sent = chat.send_request()
    chat.turn.record_rejection()
    assert other.send_request() == sent
    chat.add_user_turn()
    assert chat.sent[-1]["tools"] == chat.fields["tools"]
    assert chat.fork_conversation(1).send_request() == sent


@pytest.mark.parametrize(
    ("status", "message", "expected"),
    [
        (400, "", ~Change.NONE),
        (400, "messages.4.content.0.tool_result.content: invalid metadata", ~Change.NONE),
        (400, "Unsupported parameter: 'temperature' is not supported with this model.", Change.NONE),
        (400, "Your credit balance is too low to access the Anthropic API.", Change.NONE),
        (400, "API key not valid. Please pass a valid API key.", Change.NONE),
        (400, "prompt is too long: 210000 tokens > 200000 maximum", Change.NONE),
        (413, "", Change.NONE),
        (400, "messages.1.content.0: Invalid `signature` in `thinking` block", Change.DEFINITIONS | Change.COMPACTION),
        (400, "Unknown parameter: 'prompt_cache_options'.", Change.LONG_TTL | Change.COMPACTION),
    ],
)
def test_possible_causes_follow_from_the_error(status, message, expected):
    assert find_possible_causes(Rejection(status, message), is_enlarged=False) == expected


def test_long_outage_of_the_store_drops_no_write_and_keeps_no_request(chat, set_store_writable):
    add_repeated_read(chat)
    chat.add_user_turn()
    set_store_writable(chat, False)
    chat.add_user_turn()
    sent = chat.sent[-1]
    for number in range(200):
        other = Chat(first_prompt=f"Task {number}.", engine=chat.engine)
        other.add_user_turn()
    history_reference = weakref.ref(other.turn.history)
    del other
    gc.collect()
    assert history_reference() is None
    set_store_writable(chat, True)
    assert is_extension_of(chat.send_request(), sent)
    assert sign_request(chat.sent[-1])[1]


@pytest.mark.parametrize(("writable_request_count", "expected_ttl"), [(0, ""), (1, "1h")])
def test_ttl_does_not_change_while_the_store_is_unwritable(
    home, set_store_writable, writable_request_count, expected_ttl
):
    chat = CompactingChat(home, ttl="1h")
    chat.engine.store.retention.get_current_day()
    for number in range(5):
        set_store_writable(chat, number < writable_request_count or number == 4)
        chat.add_user_turn()
    assert {ttl for request in chat.sent for ttl in list_marker_ttls(request)} == {expected_ttl}


@pytest.mark.parametrize("thinking", [True, False])
def test_expand_calls_with_the_same_id_get_their_own_original(home, thinking):
    first = Chat(home, "First task.", thinking=thinking)
    second = Chat(home, "Second task.", engine=first.engine, thinking=thinking)
    for chat, name in ((first, "alpha"), (second, "beta")):
        chat.policy = make_policy()
        output = "\n".join(f"step {index} of the {name} build went well" for index in range(1000))
        arguments = {"id": extract_original_id(chat.run_command("./build", output))}
        add_call(chat, "functions.squeezr_expand:1", "squeezr_expand", arguments, "No such tool", is_error=True)
        assert f"step 5 of the {name} build" in get_result_texts(chat.send_request())[-1]
        chat.add_user_turn()
    first.messages[0]["content"] = "A summary, by which the client has changed the history."
    assert "step 5 of the alpha build" in get_result_texts(first.send_request())[-1]


def test_other_threads_do_not_count_towards_a_deadline():
    def run_busy_loop():
        while time.thread_time() < 0.1:
            pass

    deadline = Deadline(0.05)
    thread = threading.Thread(target=run_busy_loop)
    thread.start()
    thread.join()
    deadline.raise_if_expired()


def test_parser_bug_is_logged_with_its_traceback(caplog, monkeypatch):
    def log_parse_error(messages):
        caplog.clear()
        try:
            anthropic.parse_request(json.dumps({"model": "m", "messages": messages}).encode())
        except Exception as error:
            _log_parse_error(anthropic.API, error)
        [record] = caplog.records
        return record.levelno, bool(record.exc_info)

    for messages in ("text", [5], [{"role": "user"}], [{"role": "user", "content": [None]}]):
        assert log_parse_error(messages) == (logging.WARNING, False)
    monkeypatch.setattr(anthropic, "_parse_block", lambda role, *_: role.no_such_attribute)
    assert log_parse_error([{"role": "user", "content": "A new text."}]) == (logging.ERROR, True)


@pytest.mark.parametrize("request_kind", ["turn", "compaction", "prewarm"])
def test_request_kind_of_a_frame_marks_it_as_auxiliary(request_kind):
    turn_metadata = {"request_kind": request_kind}
    for metadata in (turn_metadata, {"x-codex-turn-metadata": json.dumps(turn_metadata)}):
        request = openai_responses.parse_request(json.dumps({"input": [], "client_metadata": metadata}).encode())
        assert request.is_auxiliary is (request_kind != "turn")


def test_history_is_sent_raw_after_an_attested_request(chat):
    add_repeated_read(chat)
    chat.add_user_turn()
    for message in chat.messages[1::2]:
        del message["content"][0]  # the client drops the thinking that the provider refuses
    chat.fields["system"] = "x-anthropic-billing-header: cc_version=2.1.358; cch=3fa91;"
    chat.add_user_turn()
    assert chat.turn.render_body() is None
    chat.fields["system"] = "You write code."
    assert chat.send_request() == chat.build_request()


def test_response_that_starts_another_conversations_response_shares_no_later_entry(chat):
    other = chat.fork_conversation()
    third = chat.fork_conversation()
    add_call(third, "call_0", *READ, make_text_block("Done."))
    third.send_request()
    for conversation in (chat, other):
        conversation.add_user_turn()
        conversation.send_request()
    assert chat.turn.history.last_prefix_hash != other.turn.history.last_prefix_hash


def test_expand_tool_is_gone_once_its_namespace_is_removed(chat):
    items = []
    for heading, can_expand in (("Deferred", True), ("Removed deferred", False), ("Added deferred", True)):
        items.append({"role": "developer", "content": f"<tools>\n{heading} tool namespaces:\n- mcp__squeezr\n</tools>"})
        request = openai_responses.parse_request(json.dumps({"input": items}).encode())
        assert chat.engine.prepare_turn(request, chat.policy).can_expand() is can_expand
