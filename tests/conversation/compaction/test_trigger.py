"""When a history is compacted."""

import json

import pytest

from squeezr_addons.conversation.compaction import compactor
from squeezr_addons.store.database import StoreError
from tests.support.compaction import CompactingChat, get_indexes, make_compaction_policy
from tests.support.model import is_extension_of, make_text_block, make_tool_call


@pytest.fixture
def chat(home):
    chat = CompactingChat(home)
    chat.add_reads()
    return chat


def is_compacted_after_pause(chat):
    chat.clock.now += 7200
    return bool(get_indexes(chat.send_request()))


def test_expired_cache_starts_a_compaction_that_stays_across_restart_and_bypass(chat):
    compacted = chat.compact_after_pause()
    compaction = chat.turn.history.new_compaction
    assert compaction.reason == "cache expired"
    assert compaction.tokens_after < compaction.tokens_before - 30_000
    assert '"thinking"' not in json.dumps(compacted)
    chat.add_reads(1, "later")
    chat.restart_engine()
    chat.policy = make_compaction_policy(bypass=True, mode="lossless")
    chat.add_reads(1, "last")
    assert is_extension_of(chat.send_request(), compacted)
    assert json.dumps(chat.sent[-1]).count('"signature"') == 2


def test_live_cache_is_compacted_once_the_reads_have_cost_as_much(chat):
    assert not get_indexes(chat.start_turn())
    for number in range(60):
        chat.add_tool_call("Bash", {"command": f"true {number}"}, "ok")
    assert get_indexes(chat.start_turn())
    assert chat.turn.history.new_compaction.reason == "read cost"


@pytest.mark.parametrize("is_system_cached", [True, False])
def test_system_prompt_counts_as_a_write_only_without_a_cache_marker(is_system_cached):
    chat = CompactingChat()
    chat.fields["system"][0]["text"] = "You write code. " * 15_000
    if not is_system_cached:
        del chat.fields["system"][0]["cache_control"]
    chat.add_reads()
    for number in range(25):
        chat.add_tool_call("Bash", {"command": f"true {number}"}, "ok")
    assert bool(get_indexes(chat.start_turn())) == is_system_cached


def test_small_history_is_never_compacted():
    chat = CompactingChat()
    chat.add_reads(7)
    assert not get_indexes(chat.start_turn(pause_seconds=7200))


def test_thinking_counts_as_removable_by_the_providers_usage():
    chat = CompactingChat()
    chat.output_tokens = 4000
    chat.add_reads(10, line_count=5)
    assert '"thinking"' not in json.dumps(chat.compact_after_pause())
    assert chat.turn.history.new_compaction.thinking_tokens == pytest.approx(44_000, rel=0.05)


def test_turn_in_progress_with_signed_thinking_is_not_compacted(chat):
    chat.start_turn()
    chat.add_reads(1, "current")
    assert not is_compacted_after_pause(chat)


def test_earlier_turns_without_thinking_are_compacted_during_a_turn():
    chat = CompactingChat(thinking=False)
    chat.add_reads()
    chat.start_turn()
    chat.add_reads(4, "current")
    assert is_compacted_after_pause(chat)
    assert json.dumps(chat.sent[-1]).count("/current") == 4


@pytest.mark.parametrize(
    "prompt",
    [
        "[Request interrupted by user]",
        "<turn_aborted>\nThe user interrupted.",
        "Write a detailed summary of the conversation so far.",
        "This is a side question: what is the port?",
        "Go on. squeezr:no-compact",
    ],
)
def test_interrupt_auxiliary_prompt_and_opt_out_start_no_compaction(chat, prompt):
    chat.add_user_turn(prompt)
    assert not is_compacted_after_pause(chat)


def test_request_that_marks_the_last_response_is_auxiliary(chat):
    chat.add_user_turn()
    chat.marked_message = -2
    assert not is_compacted_after_pause(chat)


def test_auxiliary_request_reuses_a_compaction(chat):
    compacted = chat.compact_after_pause()
    assert is_extension_of(chat.start_turn("Summarize this conversation."), compacted)


def test_trailing_system_message_does_not_hide_a_turn_start(chat):
    chat.add_user_turn()
    chat.messages.append({"role": "system", "content": "The date has changed."})
    assert is_compacted_after_pause(chat)


@pytest.mark.parametrize(
    "options", [{"mode": "lossless"}, {"compress_conversation": False}, {"dry_run": True}, {"bypass": True}]
)
def test_settings_turn_compaction_off(chat, options):
    chat.policy = make_compaction_policy(**options)
    chat.add_user_turn()
    assert not is_compacted_after_pause(chat)


def test_subscription_is_compacted_with_its_tools_and_system_unchanged():
    chat = CompactingChat(subscription=True, ttl="1h")
    chat.add_reads()
    request = chat.compact_after_pause()
    assert request["tools"] == chat.fields["tools"]
    assert request["system"] == chat.fields["system"]


def test_no_compaction_without_an_expand_tool():
    chat = CompactingChat(subscription=True)
    chat.fields["tools"].pop()
    chat.add_reads()
    assert not get_indexes(chat.start_turn(pause_seconds=7200))


@pytest.mark.parametrize("fault", ["unknown block", "open call", "server edit"])
def test_history_that_cannot_be_interpreted_is_not_compacted(chat, fault):
    if fault == "unknown block":
        chat.messages[2]["content"].append({"type": "hologram"})
    elif fault == "open call":
        chat.messages[1]["content"].append(make_tool_call("unanswered", "Bash", command="ls"))
    else:
        chat.fields["context_management"] = {"edits": [{"type": "clear_tool_uses_20250919"}]}
    chat.messages += [
        {"role": "assistant", "content": [make_text_block("Done.")]},
        {"role": "user", "content": "Next."},
    ]
    chat.send_request()
    chat.messages += [{"role": "assistant", "content": [make_text_block("Yes.")]}, {"role": "user", "content": "More."}]
    assert not is_compacted_after_pause(chat)


def test_history_that_never_passed_through_the_proxy_is_compacted_at_a_turn_start():
    chat = CompactingChat()
    chat.add_reads()
    for number in range(60):
        chat.add_tool_call("Bash", {"command": f"true {number}"}, "ok")
    chat.add_user_turn()
    resumed = CompactingChat()
    resumed.messages = chat.messages
    assert get_indexes(resumed.send_request())


@pytest.mark.parametrize("fault", ["bug", "timeout", "store"])
def test_failure_sends_the_request_without_the_compaction(chat, monkeypatch, fault):
    def raise_error(*_):
        raise StoreError("the disk is full") if fault == "store" else KeyError("bug")

    chat.add_user_turn()
    before = chat.sent[-1]
    if fault == "timeout":
        monkeypatch.setattr(compactor, "_TIMEOUT_SECONDS", -1)
    elif fault == "bug":
        monkeypatch.setattr(compactor, "format_index", raise_error)
    else:
        monkeypatch.setattr(chat.engine.store.originals, "put_texts", raise_error)
    assert not is_compacted_after_pause(chat)
    assert is_extension_of(chat.sent[-1], before)


def test_fork_from_before_a_compaction_is_not_affected(chat):
    chat.add_user_turn()
    before = chat.sent[-1]
    fork = chat.fork_conversation()
    assert is_compacted_after_pause(chat)
    fork.messages[-1]["content"] = "This is a side question: what is the port?"
    assert is_extension_of(fork.send_request(), before)
