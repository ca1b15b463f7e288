"""Passes credentials through every path that writes a file, then searches all files of the home directory."""

import json
import subprocess
import sys
from contextlib import closing

from typer.testing import CliRunner

from squeezr_addons.accounting.conversations import label_call
from squeezr_addons.accounting.session_notes import SessionNote, save_session_note
from squeezr_addons.cli.main import app
from squeezr_addons.protocols import anthropic
from squeezr_addons.store.store import Store
from tests.support.chat import make_source_lines, make_tool
from tests.support.compaction import CompactingChat, get_index_id, get_indexes
from tests.support.credentials import build_credentials
from tests.support.gateway import GatewayClient
from tests.support.stored_data import read_stored_bytes
from tests.test_hook import REPETITIVE_OUTPUT, handle_event, make_event

CREDENTIALS = build_credentials()
ALL_CREDENTIALS_TEXT = "\n".join(credential.text for credential in CREDENTIALS)
FRAGMENT_LENGTH = 10
LOGGING_SCRIPT = """import logging, pathlib, sys
from squeezr_addons.service.runtime import configure_file_logging
configure_file_logging(pathlib.Path(sys.argv[1]), file_only=True)
logging.getLogger("squeezr_addons").error("a rule failed", exc_info=ValueError(sys.stdin.read()))
"""


def find_stored_kinds(home):
    """Return the kinds of credential whose start or end is in a file of `home`."""
    data = read_stored_bytes(home)
    return [
        kind
        for kind, _, secret in CREDENTIALS
        if secret[:FRAGMENT_LENGTH].encode() in data or secret[-FRAGMENT_LENGTH:].encode() in data
    ]


def test_search_finds_credentials_that_are_stored(home):
    Store(home).originals.put_texts({"1": ALL_CREDENTIALS_TEXT})
    assert len(find_stored_kinds(home)) == len(CREDENTIALS) >= 20


def test_tool_calls_and_compaction_store_no_credential(home):
    chat = CompactingChat(home)
    for kind, text, _ in CREDENTIALS:
        output = f"{text}\n{REPETITIVE_OUTPUT[-600:]}\n{text}"
        assert chat.run_command(f"./print '{kind}'", output) == output
    chat.add_reads()
    request = chat.compact_after_pause()
    index_id = get_index_id(get_indexes(request)[0])
    assert "credential masked" in chat.expand_original(index_id, lines="1")
    assert find_stored_kinds(home) == []


def test_commands_that_back_references_and_indexes_quote_store_no_credential(home):
    chat = CompactingChat(home, context_notes=True)
    for number, credential in enumerate(CREDENTIALS):
        output = "\n".join(make_source_lines(20, f"row{number}"))
        chat.add_tool_call("Bash", {"command": f"./send {credential.text}"}, output)
        assert "[squeezr: " in chat.run_command(f"./show {number}", output)
    chat.add_reads()
    chat.compact_after_pause()
    assert find_stored_kinds(home) == []


def test_option_values_are_masked_in_any_command_layout(home):
    secret = "f3Kq9ZxV7bN2mR8t" + "Y4wL6pD1sH5jC0aE"
    quoted_command = f'curl -u "bob:{secret}" https://a.test'
    calls = [
        ("shell", {"command": ["curl", "-s", "-u", f"bob:{secret}", "https://a.test"]}),
        ("shell", {"command": ["deploy", "--auth-token", secret]}),
        ("shell", {"command": ["mysql", "--password", secret]}),
        ("shell", {"command": ["bash", "-lc", quoted_command]}),
        ("shell", {"command": ["bash", "-lc", f"deploy --token \\\n  {secret}"]}),
        ("exec", {"input": f"text((await tools.exec_command({{cmd: {json.dumps(quoted_command)}}})).output);"}),
        ("Bash", {"command": f"curl -s \\\n  -u bob:{secret} \\\n  https://a.test"}),
        ("Bash", {"command": f"deploy --token \\\n  {secret}"}),
        ("Bash", {"command": f"deploy --api-key  {secret}"}),
        ("Bash", {"command": f"mysql --password '{secret}'"}),
        ("squeezr_expand", {"id": "1", "pattern": [f"api_key={secret}"]}),
    ]
    chat = CompactingChat(home)
    for tool, arguments in calls:
        assert secret[:FRAGMENT_LENGTH] not in repr(label_call(tool, arguments))
        chat.add_tool_call(tool, arguments, "ok")
    chat.add_reads()
    chat.compact_after_pause()
    data = read_stored_bytes(home)
    assert b"--auth-token" in data
    assert secret[:FRAGMENT_LENGTH].encode() not in data


def test_definitions_skills_and_expand_arguments_store_no_credential(home):
    chat = CompactingChat(home, mcp_block_servers=("vault",))
    paragraph = "Deploy only from the main branch, and check the dashboard afterwards. " * 5
    text = f"{paragraph}\n\n{paragraph}\n\n{paragraph}\n\n{ALL_CREDENTIALS_TEXT}"
    chat.fields["system"].append({"type": "text", "text": text})
    chat.fields["tools"][:0] = [make_tool("Workflow", text), make_tool("mcp__vault__read", text)]
    chat.add_user_turn(f"Base directory for this skill: /skills/deploy\n\n{text}")
    chat.send_tool_result(
        "squeezr_expand", {"id": CREDENTIALS[0].text, "pattern": ALL_CREDENTIALS_TEXT}, "No such tool"
    )
    assert find_stored_kinds(home) == []


def test_resume_notes_store_no_credential(home):
    store = Store(home)
    for kind, text, _ in CREDENTIALS:
        for padding in (0, 110, 150):
            body = {"model": "m", "messages": [{"role": "user", "content": f"Use {'-' * padding} {text}"}]}
            blocks = anthropic.parse_request(json.dumps(body).encode()).blocks
            save_session_note(store, f"/{kind}/{padding}", SessionNote().apply_blocks(blocks))
    assert b"Use " in read_stored_bytes(home)
    assert find_stored_kinds(home) == []


def test_hook_and_compress_command_store_no_credential(home):
    assert handle_event(home, make_event()) is not None
    for credential in CREDENTIALS:
        assert handle_event(home, make_event(f"{REPETITIVE_OUTPUT}\n{credential.text}")) is None
    output = f"{REPETITIVE_OUTPUT}\n{ALL_CREDENTIALS_TEXT}"
    assert CliRunner().invoke(app, ["compress"], input=output).stdout == output
    assert find_stored_kinds(home) == []


def test_gateway_stores_no_credential(home):
    rows = [{"id": number, "name": f"customer {number}", "active": True} for number in range(400)]
    with closing(GatewayClient(home, approval_seconds=0, absolute_max=2000)) as gateway:

        def call_tool(text, **fields):
            return gateway.call_tool_for_text("do", response={"content": [{"type": "text", "text": text}], **fields})

        assert call_tool(json.dumps(rows)) != json.dumps(rows)
        for credential in CREDENTIALS:
            text = json.dumps([*rows, {"note": credential.text}])
            assert call_tool(text) == text
        call_tool("ok", structuredContent={"rows": rows * 3, "note": ALL_CREDENTIALS_TEXT})
        gateway.call_tool_for_text("do", sql="DROP TABLE users", note=ALL_CREDENTIALS_TEXT)
        assert gateway.services.approval_queue.list_pending_calls()
    assert find_stored_kinds(home) == []


def test_log_stores_no_credential(home):
    subprocess.run([sys.executable, "-c", LOGGING_SCRIPT, home], input=ALL_CREDENTIALS_TEXT, text=True, check=True)
    assert "ValueError" in (home / "squeezr.log").read_text()
    assert find_stored_kinds(home) == []
