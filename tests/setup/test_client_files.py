"""Where each client's files are, and what setup and init write there."""

import json
import plistlib
from xml.etree import ElementTree

import pytest

from squeezr_addons.clients import cline, editors
from squeezr_addons.clients.base import InstallTarget
from squeezr_addons.clients.hooks import handle_hook_message
from squeezr_addons.clients.registry import find_client_by_headers
from squeezr_addons.config.loader import SettingsCache
from squeezr_addons.edits.journal import Journal
from squeezr_addons.edits.operations import AddItem, read_settings
from squeezr_addons.hook import encode_hook_message
from squeezr_addons.service.autostart import get_service_manager
from squeezr_addons.store.store import Store
from squeezr_addons.system import HostEnvironment


def test_init_replaces_earlier_hook_by_one_for_powershell_without_shell(user_environment):
    path = user_environment.user_directory / ".claude/settings.json"
    old_entry = {"matcher": "Bash|Grep", "hooks": [{"type": "command", "command": "squeezr-hook claude home"}]}
    old_edit = AddItem(str(path), ("hooks", "PostToolUse"), old_entry, "squeezr-hook")
    Journal(user_environment.home).sync_edits("init claude", [old_edit])
    assert "add squeezr-hook" in user_environment.run_squeezr("init", "-y", "--global", "--only", "claude").output
    (entry,) = read_settings(path)["hooks"]["PostToolUse"]
    assert entry["matcher"] == "Bash|PowerShell|Grep"
    assert entry["hooks"][0]["command"].endswith("squeezr-hook")
    assert entry["hooks"][0]["args"] == ["claude", str(user_environment.home)]


def test_hook_compresses_powershell_output(home, tmp_path):
    response = {"stdout": "waiting for the test database\n" * 200, "stderr": "", "interrupted": False}
    event = {"tool_name": "PowerShell", "tool_input": {"command": "./check.ps1"}, "tool_response": response}
    message = encode_hook_message("claude", str(tmp_path), {}, json.dumps(event).encode())
    output = json.loads(handle_hook_message(message, SettingsCache(home), Store(home)))["hookSpecificOutput"]
    assert output["updatedToolOutput"]["stdout"].count("waiting") < 5


def test_devin_is_detected_and_configured(user_environment):
    directory = user_environment.user_directory / ".config/devin"
    directory.mkdir(parents=True)
    assert [row["tool"] for row in user_environment.run_squeezr_json("discover") if row["installed"]] == [
        "Devin Desktop"
    ]
    user_environment.run_squeezr("init", "--yes", "--global")
    user_environment.run_squeezr("init", "--yes", "--only", "devin")
    assert "squeezr" in read_settings(directory / "mcp_config.json")["mcpServers"]
    assert "squeezr compress" in (directory / "AGENTS.md").read_text()
    assert (user_environment.project / ".devin/rules/squeezr.md").exists()


def test_devin_and_its_extensions_are_found_on_windows(user_environment, tmp_path):
    host_environment = HostEnvironment("win32", {"APPDATA": str(tmp_path), "PATH": ""})
    (tmp_path / "Devin/User/globalStorage/saoudrizwan.claude-dev").mkdir(parents=True)
    assert cline.CLIENT.is_installed(host_environment)
    assert editors.DEVIN.get_config_directories(host_environment) == [tmp_path / "devin"]


@pytest.mark.parametrize(("directory_name", "options"), [("project", []), (".codex", ["--global"])])
def test_codex_rules_follow_override_file(user_environment, directory_name, options):
    directory = user_environment.user_directory / directory_name
    user_environment.run_squeezr("init", "--yes", "--only", "codex", *options)
    (directory / "AGENTS.override.md").write_text("Be brief.\n")
    (problem,) = user_environment.run_squeezr_json("doctor", expected_exit_code=1)["service, hooks and MCP"]
    assert "AGENTS.override.md" in problem
    user_environment.run_squeezr("init", "--yes", "--only", "codex", *options)
    assert "squeezr compress" in (directory / "AGENTS.override.md").read_text()
    assert not (directory / "AGENTS.md").exists()
    user_environment.run_squeezr("doctor")


@pytest.mark.parametrize(
    ("variables", "expected_path"),
    [
        ({"CLINE_DIR": "/a"}, "/a/data/settings/cline_mcp_settings.json"),
        ({"CLINE_DIR": "/a", "CLINE_DATA_DIR": "/b"}, "/b/settings/cline_mcp_settings.json"),
        ({"CLINE_DATA_DIR": "/b", "CLINE_MCP_SETTINGS_PATH": "/c/mcp.json"}, "/c/mcp.json"),
    ],
)
def test_cline_variables_select_mcp_file(user_environment, variables, expected_path):
    target = InstallTarget(HostEnvironment("linux", variables), user_environment.home)
    assert [edit.target for edit in cline.CLIENT.plan_mcp_changes(target)] == [expected_path]


def test_launchd_job_is_not_throttled(home):
    agent, _ = get_service_manager(HostEnvironment("darwin"), home).changes
    assert plistlib.loads(agent.text.encode())["ProcessType"] == "Interactive"


def test_windows_task_has_normal_priority(home):
    task, _ = get_service_manager(HostEnvironment("win32"), home).changes
    assert ElementTree.fromstring(task.text).findtext("{*}Settings/{*}Priority") == "4"


@pytest.mark.parametrize(
    ("version", "headers", "is_claude_code"),
    [("0.35.1", {}, False), ("2.0.14", {}, True), ("3.0.0", {"x-claude-code-session-id": "1"}, True)],
)
def test_qwen_code_is_not_identified_as_claude_code(version, headers, is_claude_code):
    client = find_client_by_headers({"user-agent": f"claude-cli/{version} (external, cli)", **headers})
    assert (client is not None and client.key == "claude") == is_claude_code
