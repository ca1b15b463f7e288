import os
import socket
import subprocess
import threading

import httpx2
import pytest

from squeezr_addons.cli import setup_commands
from squeezr_addons.edits.operations import read_settings
from squeezr_addons.errors import SqueezrError
from squeezr_addons.service import autostart, control
from squeezr_addons.service.listener import has_holder
from squeezr_addons.service.runtime import Installation, find_running_proxy, is_port_free, read_log_tail
from squeezr_addons.setup import environment
from squeezr_addons.system import HostEnvironment
from tests.support.proxy import CLAUDE_HEADERS, find_free_port, wait_until

REQUEST_BODY = {"model": "claude-sonnet-4-5", "messages": [{"role": "user", "content": "Hello"}]}


def fetch_upstream_path(upstream, base_url):
    httpx2.post(f"{base_url}/v1/messages", json=REQUEST_BODY, headers=CLAUDE_HEADERS, trust_env=False, verify=False)
    return upstream.requests.pop().path


def set_platform(platform, monkeypatch):
    monkeypatch.setattr(setup_commands, "HostEnvironment", lambda: HostEnvironment(platform))


def test_setup_and_uninstall_round_trip_on_linux(user_environment, upstream, monkeypatch):
    user_environment.install_clients()
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{upstream.url}/gateway")
    before = user_environment.take_snapshot()
    assert "~/.codex/config.toml" in user_environment.run_squeezr("setup", "--dry-run").output
    user_environment.run_squeezr("setup", input="n\n", expected_exit_code=1)
    assert user_environment.take_snapshot() == before

    user_environment.run_squeezr("setup", "--yes")
    url = user_environment.run_in_shell("echo $ANTHROPIC_BASE_URL")
    pid = find_running_proxy(user_environment.home).pid
    assert url.startswith(f"http://127.0.0.1:{user_environment.port}/r/")
    assert fetch_upstream_path(upstream, url) == "/gateway/v1/messages"
    assert (
        user_environment.run_in_shell("echo $ANTHROPIC_BASE_URL", ANTHROPIC_BASE_URL="https://other.example")
        == "https://other.example"
    )
    assert user_environment.run_in_shell("alias gemini").endswith("squeezr run -- gemini'")
    assert "HTTPS_PROXY" not in user_environment.run_in_shell("env")
    assert (
        "ANTHROPIC_BASE_URL"
        not in (user_environment.user_directory / ".config/environment.d/90-squeezr.conf").read_text()
    )
    assert "ANTHROPIC_BASE_URL" in user_environment.run_squeezr_json("doctor", expected_exit_code=1)["this shell"][0]

    assert "No setting needs to change" in user_environment.run_squeezr("setup", "--yes").output
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
    monkeypatch.setenv("CODEX_CA_CERTIFICATE", user_environment.run_in_shell("echo $CODEX_CA_CERTIFICATE"))
    assert "No setting needs to change" in user_environment.run_squeezr("setup", "--yes").output
    assert find_running_proxy(user_environment.home).pid == pid
    assert not any(user_environment.run_squeezr_json("doctor").values())
    claude, codex, *_ = user_environment.run_squeezr_json("discover")
    assert claude["connected_by"] == ["base URL", "MCP"]
    assert claude["requests"] == 1
    assert codex["requests"] == 0

    port = find_free_port()
    user_environment.run_squeezr("ports", "--http", str(port))
    new_url = user_environment.run_in_shell("echo $ANTHROPIC_BASE_URL")
    assert fetch_upstream_path(upstream, new_url) == "/gateway/v1/messages"
    assert f":{port}/" in new_url
    assert is_port_free(user_environment.port)
    assert f":{port}/" in read_settings(user_environment.user_directory / ".codex/config.toml")["openai_base_url"]
    (user_environment.home / "squeezr.toml").unlink()

    user_environment.run_squeezr("init", "--yes", "--global")
    user_environment.run_squeezr("init", "--yes")
    control.stop_proxy(user_environment.home, force=True)
    assert "squeezr start" in user_environment.run_squeezr_json("status", expected_exit_code=3)["problems"][0]
    assert not is_port_free(port)
    user_environment.run_squeezr("uninstall", "--yes")
    assert is_port_free(port)
    assert user_environment.take_snapshot() == before


@pytest.mark.real_client
@pytest.mark.parametrize(("platform", "trust_program"), [("darwin", "security"), ("win32", "certutil")])
def test_setup_and_uninstall_round_trip_on_macos_and_windows(
    user_environment, upstream, monkeypatch, platform, trust_program
):
    set_platform(platform, monkeypatch)
    user_environment.install_clients()
    (user_environment.state_directory / "NO_PROXY").write_text("corp.example")
    monkeypatch.setenv("NO_PROXY", "corp.example")
    monkeypatch.setenv("SQUEEZR_ANTHROPIC_UPSTREAM", upstream.url)
    before = user_environment.take_snapshot()
    user_environment.run_squeezr("setup", "--yes", "--system-proxy")
    assert (
        fetch_upstream_path(upstream, (user_environment.state_directory / "ANTHROPIC_BASE_URL").read_text())
        == "/v1/messages"
    )
    assert (
        user_environment.state_directory / "HTTPS_PROXY"
    ).read_text() == f"http://127.0.0.1:{os.environ['SQUEEZR_MITM_PORT']}"
    assert (user_environment.state_directory / "NO_PROXY").read_text() == "corp.example,127.0.0.1,localhost"
    if platform == "win32":
        assert "function gemini {" in next(user_environment.user_directory.glob("Documents/*/*.ps1")).read_text()
    user_environment.run_squeezr("uninstall", "--yes")
    assert user_environment.take_snapshot() == before
    assert len([call for call in user_environment.read_system_calls() if call[0] == trust_program]) == 2


@pytest.mark.parametrize(("gateway", "expected"), [("", "true"), ("https://corp.example", "")])
def test_setup_preserves_tool_search_default(user_environment, monkeypatch, no_proxy_process, gateway, expected):
    user_environment.install_clients()
    monkeypatch.setenv("ANTHROPIC_BASE_URL", gateway)
    user_environment.run_squeezr("setup", "--yes")
    assert user_environment.run_in_shell("echo $ENABLE_TOOL_SEARCH") == expected
    assert user_environment.run_in_shell("echo $ENABLE_TOOL_SEARCH", ENABLE_TOOL_SEARCH="false") == "false"
    assert user_environment.run_in_shell("echo $ENABLE_TOOL_SEARCH", ANTHROPIC_BASE_URL="https://other.example") == ""


def test_user_tool_search_value_is_not_reported_as_changed(user_environment, no_proxy_process):
    user_environment.install_clients()
    user_environment.run_squeezr("setup", "--yes")
    shell = dict(
        line.partition("=")[::2]
        for line in user_environment.run_in_shell("env", ENABLE_TOOL_SEARCH="auto").splitlines()
    )
    assert Installation(user_environment.home).find_changed_variables(shell) == []


def test_setup_adds_aliases_without_service_manager(user_environment, monkeypatch):
    user_environment.install_clients()
    user_environment.write_files({".bashrc": b"alias codex='codex --search'\n"})
    monkeypatch.setenv("SYSTEM_FAILS", "systemctl")
    before = user_environment.take_snapshot()
    assert "Nothing here can start the proxy" in user_environment.run_squeezr("setup", "--yes").output
    assert user_environment.run_in_shell("alias claude").endswith("squeezr run -- claude'")
    assert user_environment.run_in_shell("alias codex") == "alias codex='codex --search'"
    assert not any(b"127.0.0.1" in (data or b"") for _, data in user_environment.take_snapshot().values())
    for arguments in (["setup", "--yes", "--system-proxy"], ["desktop", "start"]):
        with pytest.raises(SqueezrError, match="systemd"):
            user_environment.run_squeezr(*arguments)
    user_environment.run_squeezr("uninstall", "--yes")
    assert user_environment.take_snapshot() == before


def test_setup_changes_no_client_if_proxy_does_not_start(user_environment, upstream, monkeypatch):
    user_environment.install_clients()
    before = user_environment.take_snapshot()
    with monkeypatch.context() as patch:
        patch.setenv("SQUEEZR_PORT", upstream.url.rpartition(":")[2])
        assert "is held by" in user_environment.run_squeezr_json("status", expected_exit_code=3)["problems"][0]
        with pytest.raises(SqueezrError, match="is held by"):
            user_environment.run_squeezr("setup", "--yes")
    monkeypatch.setattr(autostart, "_LOGIN_ARGUMENTS", ("-c", "pass"))
    monkeypatch.setattr(control, "START_TIMEOUT_SECONDS", 0)
    with pytest.raises(SqueezrError, match="no client was changed"):
        user_environment.run_squeezr("setup", "--yes")
    assert user_environment.take_snapshot_outside_home() == before


def test_https_proxy_is_not_set_if_ca_is_untrusted(user_environment, monkeypatch, no_proxy_process):
    user_environment.install_clients()
    monkeypatch.setenv("SYSTEM_FAILS", "sudo")
    assert (
        "sudo: not available"
        in user_environment.run_squeezr("setup", "--yes", "--system-proxy", expected_exit_code=1).output
    )
    assert "HTTPS_PROXY" not in user_environment.run_in_shell("env")


def test_setup_keeps_base_urls_as_upstreams_and_skips_invalid_file(user_environment, no_proxy_process):
    codex = b'model_provider = "corp"\n[model_providers.corp]\nbase_url = "https://corp.example/v1"\n'
    claude = b'{"env": {"ANTHROPIC_BASE_URL": "https://corp.example/claude"}}'
    user_environment.write_files(
        {".codex/config.toml": codex, ".claude/settings.json": claude, ".cursor/mcp.json": b"{oops"}
    )
    before = user_environment.take_snapshot()
    for _ in range(2):
        output = user_environment.run_squeezr("setup", "--yes", expected_exit_code=1).output
        assert "go on to https://corp.example/v1" in output
        assert "go on to https://corp.example/claude" in output
        assert ".cursor/mcp.json is left as it is: cannot be parsed" in output
    config = read_settings(user_environment.user_directory / ".codex/config.toml")
    assert config["model_provider"] == "corp"
    assert "/r/" in config["model_providers"]["corp"]["base_url"]
    assert (
        "/r/" in read_settings(user_environment.user_directory / ".claude/settings.json")["env"]["ANTHROPIC_BASE_URL"]
    )
    user_environment.run_squeezr("uninstall", "--yes")
    assert user_environment.take_snapshot() == before


def test_desktop_start_changes_no_shell_profile(user_environment, no_proxy_process):
    user_environment.install_clients()
    before = user_environment.take_snapshot()
    user_environment.run_squeezr("desktop", "start")
    assert user_environment.run_squeezr_json("desktop", "status", expected_exit_code=3) == {
        "running": False,
        "pointed": ["Claude Code", "Codex"],
    }
    assert (
        "ANTHROPIC_BASE_URL=" in (user_environment.user_directory / ".config/environment.d/90-squeezr.conf").read_text()
    )
    assert user_environment.run_in_shell("echo $ANTHROPIC_BASE_URL") == ""
    user_environment.run_squeezr("desktop", "stop")
    assert user_environment.take_snapshot_outside_home() == before


def test_uninstall_confirms_data_deletion_and_keeps_user_files(user_environment):
    user_environment.run_squeezr("bypass", "--on")
    (user_environment.home / "notes.txt").write_text("mine")
    user_environment.run_squeezr("uninstall", input="n\n")
    user_environment.run_squeezr("uninstall", "--yes", "--keep-data")
    assert (user_environment.home / "squeezr.db").exists()
    assert "still holds notes.txt" in user_environment.run_squeezr("uninstall", input="y\n").output
    assert os.listdir(user_environment.home) == ["notes.txt"]


def test_setup_aliases_claude_code_on_cloud(user_environment, no_proxy_process):
    user_environment.add_program("claude")
    user_environment.write_files({".claude/settings.json": b'{"env": {"CLAUDE_CODE_USE_VERTEX": "1"}}'})
    assert "uses a cloud" in user_environment.run_squeezr("setup", "--yes").output
    assert "squeezr run -- claude" in user_environment.run_in_shell("alias claude")
    assert user_environment.run_in_shell("echo $ANTHROPIC_BASE_URL") == ""


@pytest.mark.parametrize("gateway", ["", "https://corp.example"])
def test_shell_gets_base_url_only_if_squeezr_has_the_port(user_environment, monkeypatch, no_proxy_process, gateway):
    user_environment.install_clients()
    monkeypatch.setenv("ANTHROPIC_BASE_URL", gateway)
    user_environment.run_squeezr("setup", "--yes")
    url = Installation(user_environment.home).variables["ANTHROPIC_BASE_URL"]
    with socket.create_server(("127.0.0.1", user_environment.port)) as server:
        threading.Thread(target=lambda: server.accept()[0].close(), daemon=True).start()
        assert user_environment.run_in_shell("echo $ANTHROPIC_BASE_URL", ANTHROPIC_BASE_URL=url) == gateway
    assert user_environment.run_in_shell("echo $ANTHROPIC_BASE_URL") == url
    assert not is_port_free(user_environment.port)


def test_login_service_holds_port_if_proxy_cannot_start(user_environment, no_proxy_process):
    user_environment.install_clients()
    user_environment.run_squeezr("setup", "--yes")
    (user_environment.home / "squeezr.toml").write_text("[proxy")
    subprocess.run(["systemctl", "--user", "start", "squeezr.service"], check=True)
    wait_until(lambda: has_holder(user_environment.home, user_environment.port))
    wait_until(lambda: "squeezr.toml" in "".join(read_log_tail(user_environment.home, 5)))
    assert not is_port_free(user_environment.port)


def test_shell_runs_client_directly_after_squeezr_is_removed(user_environment, monkeypatch, no_proxy_process):
    user_environment.add_program("gemini", "echo direct")
    user_environment.add_program("it's squeezr", 'echo "$@"')
    script_path = user_environment.bin_directory / "it's squeezr"
    monkeypatch.setattr(environment, "find_console_script", lambda _: script_path)
    user_environment.run_squeezr("setup", "--yes")
    assert user_environment.run_in_shell("gemini") == "run -- gemini"
    script_path.unlink()
    assert user_environment.run_in_shell("gemini") == "direct"


@pytest.mark.real_client
def test_held_port_can_become_intercepting_port(user_environment):
    user_environment.install_clients()
    user_environment.run_squeezr("setup", "--yes")
    ports = user_environment.run_squeezr_json("ports")
    assert f"Port {ports['port']} stays reserved" in user_environment.run_squeezr("stop").output
    user_environment.run_squeezr("ports", "--http", str(ports["mitm_port"]), "--mitm", str(ports["port"]))
    assert user_environment.run_squeezr_json("ports") == {"port": ports["mitm_port"], "mitm_port": ports["port"]}
