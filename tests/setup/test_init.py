import pytest

from squeezr_addons.edits.operations import read_settings
from squeezr_addons.errors import SqueezrError


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


def test_init_configures_each_client_and_remove_reverts(user_environment):
    user_environment.install_clients()
    before = user_environment.take_snapshot()
    user_environment.run_squeezr("init", "--yes")
    assert list_files(user_environment.project) == {
        *(".claude/settings.local.json", ".opencode/plugins/squeezr.js", "opencode.json"),
        *(".codex/config.toml", "AGENTS.md", ".gemini/settings.json", "GEMINI.md"),
        *(".cursor/mcp.json", ".cursor/rules/squeezr.mdc", ".windsurf/rules/squeezr.md", ".clinerules/squeezr.md"),
        *(".kiro/settings/mcp.json", ".kiro/steering/squeezr.md"),
    }
    claude = read_settings(user_environment.project / ".claude/settings.local.json")
    assert list(claude["hooks"]) == ["PostToolUse"]
    assert claude["permissions"] == {"allow": ["mcp__squeezr__squeezr_expand"]}
    assert "No setting needs to change" in user_environment.run_squeezr("init", "--yes").output
    user_environment.run_squeezr("init", "--yes", "--remove")
    (user_environment.home / "changes.lock").unlink(missing_ok=True)
    user_environment.home.rmdir()
    assert user_environment.take_snapshot() == before


def test_init_selects_clients_by_name_alias_and_skip(user_environment):
    user_environment.write_files({".cursor/mcp.json": b"{}", ".kiro/x": b""})
    user_environment.run_squeezr("init", "--yes", "--skip", "kiro-cli")
    assert {name.partition("/")[0] for name in list_files(user_environment.project)} == {".cursor"}
    user_environment.run_squeezr("init", "--yes", "--only", "Claude-Code, roo")
    assert {name.partition("/")[0] for name in list_files(user_environment.project)} == {
        ".cursor",
        ".claude",
        ".clinerules",
    }
    for arguments, expected_message in [
        (["--only=x", "--skip=y"], "together"),
        (["--only=vim"], "'vim'"),
        (["--only="], "''"),
    ]:
        with pytest.raises(SqueezrError, match=expected_message):
            user_environment.run_squeezr("init", "--yes", *arguments)


def test_mcp_uninstall_keeps_server_required_by_hook(user_environment):
    user_environment.install_clients()
    user_environment.run_squeezr("mcp", "install", "--yes")
    user_environment.run_squeezr("init", "--yes", "--global", "--only", "claude")
    assert read_settings(user_environment.user_directory / ".codex/config.toml")["mcp_servers"].keys() == {
        "other",
        "squeezr",
    }
    user_environment.run_squeezr("mcp", "uninstall")
    assert read_settings(user_environment.user_directory / ".codex/config.toml")["mcp_servers"].keys() == {"other"}
    assert read_settings(user_environment.user_directory / ".claude.json")["mcpServers"].keys() == {"other", "squeezr"}


def test_doctor_detects_missing_hook(user_environment):
    user_environment.run_squeezr("init", "--yes", "--only", "claude")
    (user_environment.project / ".claude/settings.local.json").write_text("{}")
    assert (
        "`squeezr init` fixes"
        in user_environment.run_squeezr_json("doctor", expected_exit_code=1)["service, hooks and MCP"][0]
    )
