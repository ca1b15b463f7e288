"""Cursor, Devin Desktop, Kiro and Windsurf. Squeezr installs only its MCP server and rules for them."""

from pathlib import Path

from squeezr_addons.clients.base import (
    EXPAND_TOOL_NAME,
    Changes,
    Client,
    InstallTarget,
    create_mcp_registration,
    create_rules_block,
    create_rules_file,
    get_mcp_server_config,
)
from squeezr_addons.system import HostEnvironment


def _get_scope_directory(target: InstallTarget) -> Path:
    """Return the project's directory, or the user's for a global installation."""
    return target.project or target.host_environment.user_directory


# Cursor. Its hooks cannot replace a command's output.


def _plan_cursor_mcp_changes(target: InstallTarget) -> Changes:
    path = _get_scope_directory(target) / ".cursor/mcp.json"
    return [create_mcp_registration(path, get_mcp_server_config(target.home))]


def _plan_cursor_rules(target: InstallTarget) -> Changes:
    if not target.project:
        return []
    return [create_rules_file(target.project / ".cursor/rules/squeezr.mdc", "alwaysApply: true")]


CURSOR = Client(
    key="cursor",
    name="Cursor",
    programs=("cursor", "cursor-agent"),
    get_config_directories=lambda host_environment: [host_environment.user_directory / ".cursor"],
    plan_mcp_changes=_plan_cursor_mcp_changes,
    plan_compression_changes=_plan_cursor_rules,
    global_note="Cursor has no file for global rules, so it needs `squeezr init` in each project.",
)


# Devin Desktop, the successor of Windsurf. It has one list of MCP servers for all projects.


def _get_devin_directory(host_environment: HostEnvironment) -> Path:
    if host_environment.platform == "win32":
        return host_environment.app_data_directory / "devin"
    return host_environment.config_directory / "devin"


def _plan_devin_mcp_changes(target: InstallTarget) -> Changes:
    path = _get_devin_directory(target.host_environment) / "mcp_config.json"
    return [create_mcp_registration(path, get_mcp_server_config(target.home))]


def _plan_devin_rules(target: InstallTarget) -> Changes:
    if target.project:
        return [create_rules_file(target.project / ".devin/rules/squeezr.md", "trigger: always_on")]
    return [create_rules_block(_get_devin_directory(target.host_environment) / "AGENTS.md")]


DEVIN = Client(
    key="devin",
    name="Devin Desktop",
    programs=("devin",),
    get_config_directories=lambda host_environment: [_get_devin_directory(host_environment)],
    plan_mcp_changes=_plan_devin_mcp_changes,
    plan_compression_changes=_plan_devin_rules,
)


# Kiro, as an editor or a CLI.


def _plan_kiro_mcp_changes(target: InstallTarget) -> Changes:
    server_config = get_mcp_server_config(target.home) | {"autoApprove": [EXPAND_TOOL_NAME]}
    return [create_mcp_registration(_get_scope_directory(target) / ".kiro/settings/mcp.json", server_config)]


def _plan_kiro_rules(target: InstallTarget) -> Changes:
    return [create_rules_file(_get_scope_directory(target) / ".kiro/steering/squeezr.md", "inclusion: always")]


KIRO = Client(
    key="kiro",
    name="Kiro",
    programs=("kiro", "kiro-cli"),
    aliases=("kiro-cli",),
    get_config_directories=lambda host_environment: [host_environment.user_directory / ".kiro"],
    plan_mcp_changes=_plan_kiro_mcp_changes,
    plan_compression_changes=_plan_kiro_rules,
)


# Windsurf. It has one list of MCP servers for all projects.


def _get_windsurf_directory(host_environment: HostEnvironment) -> Path:
    return host_environment.user_directory / ".codeium" / "windsurf"


def _plan_windsurf_mcp_changes(target: InstallTarget) -> Changes:
    path = _get_windsurf_directory(target.host_environment) / "mcp_config.json"
    return [create_mcp_registration(path, get_mcp_server_config(target.home))]


def _plan_windsurf_rules(target: InstallTarget) -> Changes:
    if target.project:
        return [create_rules_file(target.project / ".windsurf/rules/squeezr.md", "trigger: always_on")]
    return [create_rules_block(_get_windsurf_directory(target.host_environment) / "memories/global_rules.md")]


WINDSURF = Client(
    key="windsurf",
    name="Windsurf",
    programs=("windsurf",),
    get_config_directories=lambda host_environment: [_get_windsurf_directory(host_environment)],
    plan_mcp_changes=_plan_windsurf_mcp_changes,
    plan_compression_changes=_plan_windsurf_rules,
)
