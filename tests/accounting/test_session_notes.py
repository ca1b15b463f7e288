from pathlib import Path

from squeezr_addons.accounting.models import Origin
from squeezr_addons.accounting.session_notes import describe_last_session
from squeezr_addons.compression import text_scan
from tests.support.metered import HOUR, MeteredChat
from tests.support.model import make_text_block

PROJECT_DIRECTORY = Path("/home/dev/shop")


def test_note_has_task_last_exchange_edited_files_and_failure(home):
    chat = MeteredChat(home)
    chat.add_tool_call("Edit", {"file_path": "/home/dev/shop/cart.py", "new_string": "x"}, "Edited.")
    chat.restart_engine()
    chat.add_user_turn("Now the tests.")
    chat.messages.append({"role": "system", "content": "The date has changed."})
    chat.add_tool_call("Write", {"file_path": "/home/dev/shop/test_cart.py", "content": "x"}, "Written.")
    chat.add_tool_call("Bash", {"command": "pytest"}, "Exit code 1\nFAILED test_total", is_error=True)
    chat.add_response(make_text_block("One test still fails."))
    chat.advance_clock(3 * HOUR)
    assert describe_last_session(chat.store, PROJECT_DIRECTORY / "src") == (
        "Last conversation in shop, 3 hours ago.\nBegan with: Fix the bug.\nLast request: Now the tests.\n"
        "Last response: One test still fails.\nEdited, latest first: test_cart.py, cart.py\n"
        "The last tool call failed: Exit code 1 FAILED test_total"
    )
    assert describe_last_session(chat.store, Path("/home/dev/other")) is None


def test_note_is_limited_to_about_200_tokens():
    chat = MeteredChat()
    long_text = "Please look into the rounding of the invoice totals. " * 200
    chat.add_user_turn(long_text)
    for index in range(30):
        chat.add_tool_call("Edit", {"file_path": f"/home/dev/shop/billing/part_{index}.py"}, "Edited.")
    chat.add_response(make_text_block(long_text))
    assert 100 < text_scan.count_tokens(describe_last_session(chat.store, PROJECT_DIRECTORY)) < 220


def test_note_ignores_subagents_and_auxiliary_requests():
    chat = MeteredChat()
    chat.add_response(make_text_block("Fixed."))
    expected = describe_last_session(chat.store, PROJECT_DIRECTORY)
    auxiliary_chat = chat.fork_conversation()
    subagent = chat.fork_conversation(1)
    auxiliary_chat.messages.append({"role": "user", "content": "[Suggest the next prompt]"})
    auxiliary_chat.add_response(make_text_block("Run the tests"))
    subagent.origin = Origin(project=str(PROJECT_DIRECTORY), is_subagent=True)
    subagent.add_response(make_text_block("Found it."))
    assert describe_last_session(chat.store, PROJECT_DIRECTORY) == expected


def test_request_without_route_uses_working_directory_from_prompt():
    chat = MeteredChat()
    chat.origin = Origin()
    chat.fields["system"] = "You write code.\nWorking directory: /home/dev/shop\n"
    chat.run_small_calls(2)
    assert list(chat.get_summary().by_project) == ["shop"]
    assert "Fix the bug." in describe_last_session(chat.store, PROJECT_DIRECTORY)
