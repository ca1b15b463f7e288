import json
import os
import subprocess

import pytest

from squeezr_addons.accounting.models import Period
from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.clients import hooks
from squeezr_addons.config.loader import SettingsCache
from squeezr_addons.hook import encode_hook_message
from squeezr_addons.mcp_server import EXPAND_MCP_TOOL, ToolContext
from squeezr_addons.service.runtime import find_running_proxy
from squeezr_addons.store.store import Store
from squeezr_addons.store.tables import Route
from tests.support.chat import extract_original_id, make_source_lines
from tests.support.proxy import BIN, wait_until

REPETITIVE_OUTPUT = "waiting for the test database\n" * 200 + "FAILED test_total"


def make_event(stdout=REPETITIVE_OUTPUT, command="npm test", **response):
    response = {"stdout": stdout, "stderr": "", "interrupted": False} | response
    return {"tool_name": "Bash", "tool_input": {"command": command}, "tool_response": response}


def handle_event(home, event, client="claude", **variables):
    message = encode_hook_message(client, str(home), variables, json.dumps(event).encode())
    return json.loads(hooks.handle_hook_message(message, SettingsCache(home), Store(home)) or "null")


def get_updated_stdout(response):
    return response["hookSpecificOutput"]["updatedToolOutput"]["stdout"]


def run_hook(home, data, **variables):
    command = [BIN / "squeezr-hook", "claude", home]
    return subprocess.run(command, input=data, capture_output=True, env=os.environ | variables, check=True)


def test_response_has_compressed_output_and_no_permission_decision(home):
    response = handle_event(home, make_event())
    compressed = get_updated_stdout(response)
    assert response == {
        "hookSpecificOutput": {
            "hookEventName": "PostToolUse",
            "updatedToolOutput": make_event(compressed)["tool_response"],
        }
    }
    assert len(compressed) < 200
    assert compressed.endswith("FAILED test_total")
    assert Store(home).originals.get_text(extract_original_id(compressed)) == REPETITIVE_OUTPUT
    assert UsageStatistics(Store(home)).get_summary(Period()).by_client["Claude Code"].tokens_saved > 1000
    assert handle_event(home, make_event(compressed)) is None


def test_expand_is_subtracted_from_saving(home):
    original_id = extract_original_id(get_updated_stdout(handle_event(home, make_event())))
    assert REPETITIVE_OUTPUT in EXPAND_MCP_TOOL.handler(ToolContext(home, Store(home), home), {"id": original_id})
    totals = UsageStatistics(Store(home)).get_summary(Period()).totals
    assert totals.expands == 1
    assert totals.tokens_saved < 0


def test_repeated_read_gets_no_back_reference(home):
    read_event = make_event("\n".join(make_source_lines(80)), "cat totals.py")
    assert [handle_event(home, read_event), handle_event(home, read_event)] == [None, None]


def test_subagent_output_gets_no_lossy_compression(home):
    log = "\n".join(
        f"2027-01-02 10:00:{index % 60:02} INFO served /items/{index * 7} in {index % 9} ms" for index in range(400)
    )
    assert "/items/1400 " not in get_updated_stdout(handle_event(home, make_event(log)))
    assert handle_event(home, make_event(log) | {"agent_id": "a1"}) is None


@pytest.mark.parametrize(
    "event",
    [
        make_event(isImage=True),
        make_event(persistedOutputPath="/tmp/out"),
        make_event(command="./check # squeezr:skip"),
    ],
)
def test_image_persisted_or_skipped_output_is_unchanged(home, event):
    assert handle_event(home, event) is None


def test_hook_is_inactive_when_disabled_bypassed_or_proxied(home):
    url = f"http://127.0.0.1:8080/r/{Store(home).routes.add_route(Route()).id}"
    assert handle_event(home, make_event(), ANTHROPIC_BASE_URL=url) is None
    assert handle_event(home, make_event(), SQUEEZR_DISABLED="1") is None
    Store(home).overrides.update_overrides(bypass=True)
    assert handle_event(home, make_event()) is None


def test_hook_after_uninstall_stores_nothing(home):
    assert run_hook(home, json.dumps(make_event()).encode()).stdout == b""
    assert not home.exists()


def test_hook_output_is_same_with_and_without_proxy(proxy, home):
    wait_until(lambda: find_running_proxy(home) and (home / "token").exists())
    data = json.dumps(make_event()).encode()
    proxied_result = run_hook(home, data, PYTHONPROFILEIMPORTTIME="1")
    assert b"msgspec" not in proxied_result.stderr
    assert "[squeezr: " in get_updated_stdout(json.loads(proxied_result.stdout))
    assert proxy.http.post("/squeezr/hook", content=data).status_code == 401
    assert run_hook(home, b'{"tool_name": [').stdout == b""
    proxy.__exit__()
    assert run_hook(home, data).stdout == proxied_result.stdout
