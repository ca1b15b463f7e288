"""The process ends while the store cannot be written, so its pending writes are lost."""

import random
import re

import pytest

from squeezr_addons.protocols.anthropic import MessagesResponse
from squeezr_addons.store.signature_backup import SignatureBackup
from tests.support.chat import make_source_lines, make_tool, number_lines
from tests.support.compaction import CompactingChat, assert_valid_request
from tests.support.model import get_result_texts, is_extension_of

UNCHANGED_NOTICE = "File unchanged since last read. The content from the earlier Read tool_result is still current."
LONG_DESCRIPTION = "Searches the tickets.\n\n" + "The search is narrowed by the name of a project. " * 100


def set_store_writable(chat, is_writable):
    chat.engine.store.database.fetch_rows(f"PRAGMA query_only = {not is_writable}")


def add_read(chat, name):
    chat.add_tool_call("Read", {"file_path": f"/work/{name}.py"}, number_lines(make_source_lines(60, name)))


def add_rewritten_read(chat):
    add_read(chat, "same")
    add_read(chat, "same")
    assert "[squeezr: lines 1-60" in get_result_texts(chat.send_request())[-1]


def assert_continues_after_restart(chat):
    """Restart with a writable store, and assert that the next request extends the last one."""
    chat.add_user_turn()
    last_request = chat.sent[-1]
    chat.restart_engine()
    request = chat.send_request()
    assert_valid_request(request)
    assert is_extension_of(request, last_request)


def test_stored_rewrites_are_still_applied(home):
    chat = CompactingChat(home)
    add_rewritten_read(chat)
    set_store_writable(chat, False)
    add_read(chat, "same")
    chat.fields["tools"].append(make_tool("Tickets", LONG_DESCRIPTION) | {"defer_loading": True})
    assert_continues_after_restart(chat)


def test_compaction_is_kept_and_a_sent_notice_stays(home):
    chat = CompactingChat(home)
    chat.add_reads()
    chat.compact_after_pause()
    add_read(chat, "other")
    set_store_writable(chat, False)
    chat.add_tool_call("Read", {"file_path": "/work/shop/src/module0.py"}, UNCHANGED_NOTICE)
    assert_continues_after_restart(chat)


def test_fault_between_a_request_and_its_response(home, monkeypatch):
    chat = CompactingChat(home)
    chat.fields["tools"].append(make_tool("Tickets", LONG_DESCRIPTION))
    read_event = MessagesResponse.read_event

    def fail_store_and_read_event(response, event):
        set_store_writable(chat, False)
        read_event(response, event)

    monkeypatch.setattr(MessagesResponse, "read_event", fail_store_and_read_event)
    assert_continues_after_restart(chat)
    assert chat.sent[-1]["tools"][-1]["description"] != LONG_DESCRIPTION


def test_new_conversation_gets_no_rewrites_of_one_with_the_same_prompt(home):
    earlier_chat = CompactingChat(home)
    earlier_chat.fields["tools"].append(make_tool("Tickets", LONG_DESCRIPTION))
    chat = earlier_chat.fork_conversation()
    earlier_chat.add_user_turn()
    set_store_writable(chat, False)
    assert_continues_after_restart(chat)
    assert chat.sent[-1]["tools"][-1]["description"] == LONG_DESCRIPTION


def test_response_without_the_proxy_still_resets_the_history(home):
    chat = CompactingChat(home, thinking=False)
    add_rewritten_read(chat)
    set_store_writable(chat, False)
    add_read(chat, "other")
    chat.restart_engine()
    chat.thinking = True
    chat.add_tool_call("Bash", {"command": "true"}, "ok", proxied=False)
    assert chat.send_request() == chat.build_request()


def test_signature_backup_does_not_recreate_deleted_home(tmp_path):
    SignatureBackup(tmp_path / "deleted").allocate_file()
    assert not (tmp_path / "deleted").exists()


@pytest.mark.parametrize("seed", range(6))
def test_requests_stay_valid_under_faults_and_restarts(home, seed):
    generator = random.Random(seed)
    chat = CompactingChat(home, ttl="auto")
    chat.fields["tools"].append(make_tool("Tickets", LONG_DESCRIPTION))
    is_writable = True
    for step in range(30):
        match generator.choice(["read", "read", "reads", "turn", "pause", "fault", "restart", "rewind"]):
            case "read":
                add_read(chat, generator.choice("ab"))
            case "reads":
                chat.add_reads(3, f"step{step}_", 600)
            case "turn":
                chat.add_user_turn()
            case "pause":
                chat.start_turn(pause_seconds=7200)
            case "fault":
                is_writable = not is_writable
            case "restart":
                chat.restart_engine()
                is_writable |= generator.random() < 0.5
            case "rewind":
                del chat.messages[max(1, len(chat.messages) - 2) :]
        set_store_writable(chat, is_writable)
    request = chat.send_request()
    assert_valid_request(request)
    for original_id in re.findall(r"; id (\d{15})", str(request)):
        assert chat.engine.store.originals.get_text(original_id)
