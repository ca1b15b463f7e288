"""Stored rewrites under each change that a client or a provider can make to a history."""

import json
import random

import pytest

from squeezr_addons.compression.text_scan import DeadlineExceededError
from squeezr_addons.config.schema import Settings, StoreSettings
from squeezr_addons.protocols import anthropic
from squeezr_addons.protocols.models import BlockKind
from squeezr_addons.services import resolve_policy
from squeezr_addons.store.tables import Overrides
from tests.support.chat import make_policy, make_source_lines, make_tool, number_lines
from tests.support.model import get_result_texts, is_extension_of, make_text_block, make_tool_call, sign_request

FILE_LINES = make_source_lines(60)
READ = ("Read", {"file_path": "/src/a.py"}, number_lines(FILE_LINES))
LONG_DESCRIPTION = "Runs a command.\n\n" + "Here is one more example of its use. " * 40


def send_duplicate_read(chat):
    first = chat.read_file("/src/a.py", FILE_LINES)
    second = chat.read_file("/src/a.py", FILE_LINES)
    assert first.startswith("@@ line 1\n")
    assert second.startswith("[squeezr: lines 1-60 are lines 1-60 “")
    return [first, second]


def remove_thinking(messages):
    for message in messages:
        if message["role"] == "assistant":
            message["content"] = [block for block in message["content"] if block["type"] != "thinking"]


@pytest.mark.parametrize(
    "options", [{"bypass": True}, {"disabled": True}, {"dry_run": True}, {"skip_tools": ("read",)}]
)
def test_paused_policy_applies_stored_rewrites_and_adds_none(chat, options):
    rewritten_texts = send_duplicate_read(chat)
    chat.restart_engine()
    chat.policy = make_policy(**options)
    assert chat.read_file("/src/b.py", make_source_lines(30, "other")) == number_lines(make_source_lines(30, "other"))
    chat.policy = make_policy()
    chat.add_user_turn()
    assert get_result_texts(chat.send_request()) == [*rewritten_texts, number_lines(make_source_lines(30, "other"))]
    assert sign_request(chat.sent[-1])[1]


def test_cache_markers_list_content_and_dropped_thinking_keep_the_history(chat):
    rewritten_texts = send_duplicate_read(chat)
    chat.policy = make_policy(bypass=True)
    chat.messages[0]["content"] = [make_text_block("Fix the bug.") | {"cache_control": {"type": "ephemeral"}}]
    result = chat.messages[2]["content"][0]
    result |= {"content": [make_text_block(result["content"])], "cache_control": {"type": "ephemeral"}}
    remove_thinking(chat.messages)
    sent = chat.send_request()
    assert get_result_texts(sent) == rewritten_texts
    assert chat.turn.history.stored_block_count == len(chat.turn.history.blocks)
    assert sent["messages"][2]["content"][0]["cache_control"] == {"type": "ephemeral"}


def test_changed_model_system_prompt_or_tools_keep_the_history(chat):
    chat.policy = make_policy()
    chat.fields["tools"] = [make_tool("Read"), make_tool("Bash", LONG_DESCRIPTION)]
    rewritten_texts = send_duplicate_read(chat)
    compressed_tool = chat.sent[-1]["tools"][1]
    assert len(compressed_tool["description"]) < len(LONG_DESCRIPTION) / 2
    chat.add_user_turn()
    chat.policy = make_policy(mode="lossless")
    chat.fields |= {
        "model": "other",
        "system": "New.",
        "tools": [make_tool("Late", LONG_DESCRIPTION), make_tool("Bash", LONG_DESCRIPTION)],
    }
    chat.add_user_turn()
    chat.restart_engine()
    chat.policy = make_policy()
    sent = chat.send_request()
    assert get_result_texts(sent) == rewritten_texts
    assert sent["tools"][:2] == [make_tool("Late", LONG_DESCRIPTION), compressed_tool]
    assert [definition["name"] for definition in sent["tools"]] == ["Late", "Bash", "squeezr_expand"]


def test_conversations_with_same_first_request_keep_own_definitions(chat):
    chat.fields["tools"] = [make_tool("Bash", LONG_DESCRIPTION)]
    other = chat.fork_conversation()
    chat.policy = make_policy()
    other.policy = make_policy(subscription=True)
    chat.add_tool_call(*READ)
    other.add_tool_call(*READ)
    chat.restart_engine()
    other.engine = chat.engine
    chat.policy, other.policy = other.policy, chat.policy
    assert is_extension_of(chat.send_request(), chat.sent[0])
    assert len(chat.sent[0]["tools"]) == 2
    assert is_extension_of(other.send_request(), other.sent[0])
    assert other.sent[0]["tools"] == [make_tool("Bash", LONG_DESCRIPTION)]


@pytest.mark.parametrize("should_restart", [False, True])
def test_incremental_request_matches_later_full_request(chat, should_restart):
    def send_turn(messages, previous_response_id, response_id, content):
        body = json.dumps(chat.fields | {"messages": messages}).encode()
        request = anthropic.parse_request(body)
        request.previous_response_id = previous_response_id
        request.is_stateful = True
        turn = chat.engine.prepare_turn(request, chat.policy)
        response = anthropic.MessagesResponse()
        response.read_event({"type": "message", "id": response_id, "content": content})
        turn.record_response_blocks(response.blocks)
        turn.record_completion(response)
        chat.messages += [*messages, {"role": "assistant", "content": content}]
        return json.loads(turn.render_body() or body)

    def make_result_messages(call_id):
        return [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": READ[2]}]}]

    first_messages = chat.messages
    chat.messages = []
    incremental_requests = [send_turn(first_messages, None, "r1", [make_tool_call("c1", "Read", **READ[1])])]
    incremental_requests.append(
        send_turn(make_result_messages("c1"), "r1", "r2", [make_tool_call("c2", "Read", **READ[1])])
    )
    if should_restart:
        chat.restart_engine()
    incremental_requests.append(send_turn(make_result_messages("c2"), "r2", "r3", [make_text_block("Done.")]))
    assert get_result_texts(incremental_requests[2])[0].startswith("1\t" if should_restart else "[squeezr: lines 1-60")
    chat.messages.append({"role": "user", "content": "More."})
    full_request = chat.send_request()
    assert get_result_texts(full_request) == get_result_texts(incremental_requests[1]) + get_result_texts(
        incremental_requests[2]
    )
    assert full_request["tools"] == incremental_requests[0]["tools"] == incremental_requests[2]["tools"]


def test_unproxied_history_is_unchanged_and_can_be_referenced(chat):
    chat.thinking = False
    chat.add_tool_call(*READ, proxied=False)
    chat.add_tool_call(*READ, proxied=False)
    sent = chat.send_request()
    assert get_result_texts(sent)[0] == READ[2]
    assert sent["tools"] == chat.fields["tools"]
    assert get_result_texts(sent)[1].startswith("[squeezr: lines 1-60 are lines 1-60 “")


def test_rewrites_survive_client_edits_while_targets_exist(chat):
    rewritten_texts = send_duplicate_read(chat)
    chat.add_user_turn()
    chat.messages[0]["content"] = "A summary of what came before."
    chat.policy = make_policy(bypass=True)
    assert get_result_texts(chat.send_request()) == rewritten_texts

    chat.policy = make_policy()
    chat.messages[2]["content"][0]["content"] = "<masked>"
    assert get_result_texts(chat.send_request()) == ["<masked>", rewritten_texts[0]]


@pytest.mark.parametrize("was_forwarded", [False, True])
def test_history_is_sent_raw_after_unproxied_turn(chat, was_forwarded):
    send_duplicate_read(chat)
    proxied_fork = chat.fork_conversation()
    chat.add_user_turn()
    if was_forwarded:  # the proxy crashed before the response
        chat.send_request()
    remove_thinking(chat.messages)
    chat.add_tool_call("Read", {"file_path": "/src/b.py"}, number_lines(make_source_lines(30, "b")), proxied=False)
    sent = chat.send_request()
    assert get_result_texts(sent)[:2] == [READ[2], READ[2]]
    assert get_result_texts(sent)[2].startswith("@@ line 1")
    assert sign_request(sent)[1]

    chat.add_user_turn()
    remove_thinking(chat.messages)
    chat.restart_engine()
    assert get_result_texts(chat.send_request()) == get_result_texts(sent)
    assert is_extension_of(proxied_fork.send_request(), chat.sent[3])


def test_rejection_withdraws_only_new_rewrites(chat):
    first = chat.read_file("/src/a.py", FILE_LINES)
    assert chat.read_file("/src/a.py", FILE_LINES) != READ[2]
    chat.send_request()  # a retry, as after a 529
    chat.turn.record_rejection()
    assert get_result_texts(chat.send_request()) == [first, READ[2]]
    chat.add_user_turn()
    chat.restart_engine()
    assert get_result_texts(chat.send_request()) == [first, READ[2]]
    assert sign_request(chat.sent[-1])[1]


def test_rejected_first_request_is_retried_unchanged(chat):
    assert chat.send_request() != chat.build_request()
    chat.turn.record_rejection()
    chat.add_user_turn()
    assert chat.sent[-1]["tools"] == chat.send_request()["tools"] == chat.fields["tools"]


@pytest.mark.parametrize(
    ("edit", "has_reference"), [("clear_tool_uses_20250919", False), ("clear_thinking_20251015", True)]
)
def test_no_reference_into_history_that_server_may_truncate(chat, edit, has_reference):
    chat.fields["context_management"] = {"edits": [{"type": edit}]}
    chat.read_file("/src/a.py", FILE_LINES)
    assert ("[squeezr:" in chat.read_file("/src/a.py", FILE_LINES)) == has_reference


def test_no_reference_across_compaction_block(chat):
    first = chat.read_file("/src/a.py", FILE_LINES)
    chat.add_response({"type": "compaction", "content": "Summary."}, make_text_block("Done."))
    chat.messages.append({"role": "user", "content": "Go on."})
    assert chat.read_file("/src/a.py", FILE_LINES) == first
    assert "earlier read" in chat.read_file("/src/a.py", FILE_LINES)


def test_read_after_failed_edit_is_verbatim(chat):
    chat.read_file("/src/a.py", FILE_LINES)
    chat.add_tool_call("Edit", {"file_path": "/src/a.py", "new_string": "x"}, "String not found.", is_error=True)
    assert chat.read_file("/src/a.py", FILE_LINES) == READ[2]
    assert chat.read_file("/src/b.py", FILE_LINES).startswith("[squeezr:")


@pytest.mark.parametrize("part", [slice(0, 60), slice(10, 30)])
def test_reread_of_referenced_lines_is_verbatim(chat, part):
    send_duplicate_read(chat)
    assert chat.read_file("/src/a.py", FILE_LINES[part], part.start + 1) == number_lines(
        FILE_LINES[part], part.start + 1
    )


def test_format_1_revision_applies_only_to_descendant_requests(chat):
    chat.thinking = False
    rewritten_texts = send_duplicate_read(chat)
    before = chat.fork_conversation()
    chat.add_user_turn("Fold.")
    chat.send_request()
    history = chat.turn.history
    revisions = {
        prefix_hash.hex(): {"texts": ["stub"]}
        for prefix_hash, block in zip(history.prefix_hashes, history.blocks, strict=True)
        if block.kind is BlockKind.RESULT
    }
    body = json.dumps({"revisions": revisions}).encode()
    sql = "UPDATE entries SET body = ? WHERE place = ?"
    chat.engine.store.database.execute_statement(sql, body, history.last_prefix_hash)
    chat.restart_engine()
    chat.add_user_turn()
    chat.restart_engine()
    assert chat.read_file("/src/a.py", FILE_LINES) == rewritten_texts[0]
    assert get_result_texts(chat.sent[-1])[:2] == ["stub", "stub"]
    before.add_user_turn("Another way.")
    assert get_result_texts(before.send_request()) == rewritten_texts


@pytest.mark.parametrize(
    ("exception_type", "expected_reason"), [(ZeroDivisionError, "rule failed"), (DeadlineExceededError, "time limit")]
)
def test_exception_in_rule_leaves_block_unchanged_permanently(chat, monkeypatch, exception_type, expected_reason):
    def raise_exception(*_):
        raise exception_type

    with monkeypatch.context() as patch:
        patch.setattr("squeezr_addons.compression.markers.format_sparse_lines", raise_exception)
        assert chat.read_file("/src/a.py", FILE_LINES) == READ[2]
    chat.restart_engine()
    assert get_result_texts(chat.send_request()) == [READ[2]]
    assert chat.turn.history.states[-1].entry.reason == expected_reason


def test_subscription_request_changes_only_in_results(chat):
    chat.policy = make_policy(subscription=True)
    chat.fields["tools"] = [make_tool("Bash", LONG_DESCRIPTION), make_tool("mcp__s__squeezr_expand")]
    send_duplicate_read(chat)
    assert all(sent | {"messages": []} == chat.fields | {"messages": []} for sent in chat.sent)


def test_unwritable_store_prevents_only_new_rewrites(chat, monkeypatch):
    monkeypatch.setattr("squeezr_addons.store.database.is_writable_directory", lambda _: False)
    rewritten_texts = send_duplicate_read(chat)
    chat.engine.store.database.fetch_rows("PRAGMA query_only = ON")
    raw = [chat.read_file(f"/src/{name}.py", make_source_lines(30, name)) for name in "bc"]
    assert raw == [number_lines(make_source_lines(30, name)) for name in "bc"]
    chat.engine.store.database.fetch_rows("PRAGMA query_only = OFF")
    chat.add_user_turn()
    chat.restart_engine()
    assert get_result_texts(chat.send_request()) == rewritten_texts + raw
    assert sign_request(chat.sent[-1])[1]


def test_full_store_keeps_stored_rewrites_and_adds_none(chat):
    rewritten_texts = send_duplicate_read(chat)
    chat.engine.store.originals.put_texts({"1": random.Random(0).randbytes(2_000_000).hex()})
    policy = resolve_policy(Settings(store=StoreSettings(max_mb=1)), Overrides(), {}, chat.engine.store)
    chat.policy = make_policy(is_store_full=policy.is_store_full)
    chat.read_file("/src/b.py", make_source_lines(30, "b"))
    assert get_result_texts(chat.sent[-1]) == [*rewritten_texts, number_lines(make_source_lines(30, "b"))]
