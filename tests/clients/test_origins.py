"""Routes by origin, and the tools and result formats of the clients that use them."""

import json
from pathlib import Path

import pytest

from squeezr_addons.clients import cline, copilot, pi, qwen
from squeezr_addons.clients.base import Invocation, LaunchConfig
from squeezr_addons.clients.origins import build_proxy_urls, build_upstreams
from squeezr_addons.compression.tool_calls import classify_call, classify_call_or_script
from squeezr_addons.compression.wrappers import unwrap_output

ROUTE_URL = "http://127.0.0.1:8080/r/ab"


@pytest.fixture
def prepare_launch(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))

    def prepare_launch(client, *arguments, **environment):
        invocation = Invocation([client.program, *arguments], environment, tmp_path)
        return client.redirect_invocation(invocation, LaunchConfig(ROUTE_URL, tmp_path, tmp_path))

    return prepare_launch


def test_each_origin_is_one_upstream():
    urls = ["https://A.test:443/v1", "https://a.test/v2", "http://a.test", "https://a.test:8/", "http://[::1]:9/v1"]
    expected = ["https://a.test", "http://a.test", "https://a.test:8", "http://[::1]:9"]
    assert list(build_upstreams(urls).values()) == expected


@pytest.mark.parametrize(
    "url", ["", "$GATEWAY_URL", "https://user:secret@a.test", "https://${HOST}/v1", "ftp://a.test"]
)
def test_unusable_url_has_no_upstream(url):
    assert build_upstreams([url]) == {}


def test_proxy_is_not_its_own_upstream(tmp_path):
    upstreams = build_upstreams(["http://localhost:8080/v1", "http://localhost:11434/v1"])
    proxy_urls = build_proxy_urls(upstreams, LaunchConfig(ROUTE_URL, tmp_path, tmp_path))
    assert proxy_urls == {"http://localhost:11434": f"{ROUTE_URL}-local"}


def test_copilot_without_own_provider_runs_directly(prepare_launch, capsys):
    invocation = prepare_launch(copilot.CLIENT, "-p", "Go.")
    assert invocation.command == ["copilot", "-p", "Go."]
    assert invocation.environment == {}
    assert "COPILOT_PROVIDER_BASE_URL" in capsys.readouterr().err


@pytest.mark.parametrize("client", [cline.CLIENT, pi.CLIENT, qwen.CLIENT], ids=lambda client: client.key)
def test_subcommand_is_unchanged(prepare_launch, client):
    invocation = prepare_launch(client, "mcp", "list")
    assert invocation.command == [client.program, "mcp", "list"]
    assert invocation.environment == {}


def test_qwen_keeps_mcp_servers_of_user(prepare_launch):
    config = json.dumps({"mcpServers": {"own": {"command": "own"}}})
    _, prompt, option = prepare_launch(qwen.CLIENT, "--mcp-config", config, "Go.").command
    assert prompt == "Go."
    assert list(json.loads(Path(option.partition("=")[2]).read_text())["mcpServers"]) == ["own", "squeezr"]


def test_cline_keeps_mcp_servers_of_user(prepare_launch, tmp_path):
    path = tmp_path / "own.json"
    path.write_text(json.dumps({"mcpServers": {"own": {"command": "own"}}}), encoding="utf-8-sig")
    merged_path = prepare_launch(cline.CLIENT, CLINE_MCP_SETTINGS_PATH=str(path)).environment["CLINE_MCP_SETTINGS_PATH"]
    assert list(json.loads(Path(merged_path).read_text())["mcpServers"]) == ["own", "squeezr"]


@pytest.mark.parametrize(
    ("tool", "arguments", "expected_files"),
    [
        ("view", {"path": "a.py"}, ["a.py"]),
        ("read_file", {"file_path": "a.py"}, ["a.py"]),
        ("read", {"path": "a.py"}, ["a.py"]),
        ("read_files", {"files": [{"path": "a.py", "start_line": 3}]}, ["a.py"]),
        ("read_files", {"files": [{"path": "build.log"}, "AGENTS.md"]}, ["build.log", "AGENTS.md"]),
        ("run_commands", {"commands": ["pytest", "cat a.py"]}, ["a.py"]),
        ("run_commands", {"commands": [{"command": "cat", "args": ["a b.py"]}]}, ["a b.py"]),
        ("run_shell_command", {"command": "cat a.py"}, ["a.py"]),
    ],
)
def test_file_read_is_exact(tool, arguments, expected_files):
    call = classify_call(tool, arguments)
    assert call.is_exact
    assert call.output_type.files == expected_files


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("create", {"path": "a.py", "file_text": "x"}),
        ("edit", {"path": "a.py", "edits": [{"oldText": "x", "newText": "y"}]}),
        ("write_file", {"file_path": "a.py", "content": "x"}),
        ("editor", {"path": "a.py", "new_text": "x"}),
    ],
)
def test_edit_names_its_file(tool, arguments):
    assert classify_call(tool, arguments).edited_paths == ["a.py"]


def test_qwen_deferred_read_is_exact():
    arguments = {"name": "mcp__files__read_text_file", "arguments": {"path": "a.py"}}
    assert classify_call_or_script("tool_call", arguments).is_exact


def test_cline_search_is_classified():
    assert classify_call("search_codebase", {"queries": ["total"]}).output_type.has_search_results


def test_cline_result_is_unwrapped_again_after_rewrite():
    entry = {"query": "make", "result": 'a "b"\n', "error": "Command exited with code 3", "success": False}
    unwrapped = unwrap_output(json.dumps([entry], separators=(",", ":")))
    assert unwrapped.body == 'a "b"\n'
    rewritten = unwrap_output(unwrapped.wrap_body("short"))
    assert rewritten.body == "short"
    assert rewritten.exit_code == unwrapped.exit_code == 3


@pytest.mark.parametrize("text", ['[{"query":"a","result":"b","success":true},{"query":"c"}]', '[{"query":1}]'])
def test_other_json_is_not_unwrapped(text):
    assert unwrap_output(text).body == text


def test_qwen_shell_result_is_unwrapped():
    header = "Directory: (root)\nOutput (stdout and stderr combined): "
    footer = "\nExecution Error: (none)\nExit Code: 3\nSignal: (none)\nProcess Group PGID: (none)"
    unwrapped = unwrap_output(f"{header}a\nb{footer}")
    assert unwrapped.body == "a\nb"
    assert unwrapped.exit_code == 3
