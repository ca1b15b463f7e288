"""Cline, as a CLI or in any build of VS Code, and its fork Roo Code. Only the CLI can be launched.

The CLI is a Bun executable, which preloads a script that redirects its model requests. Its providers file, in which
it saves keys and refreshed tokens, stays in use.
"""

import json
import re
from pathlib import Path

from squeezr_addons.clients.base import (
    EXPAND_TOOL_NAME,
    MCP_SERVER_NAME,
    Changes,
    Client,
    InstallTarget,
    Invocation,
    LaunchConfig,
    create_mcp_registration,
    create_rules_block,
    create_rules_file,
    get_mcp_server_config,
)
from squeezr_addons.clients.origins import PUBLIC_ORIGINS, build_upstreams, iter_base_urls, write_fetch_script
from squeezr_addons.clients.settings import get_last_option, merge_settings, read_json
from squeezr_addons.rawjson import get_nested_value
from squeezr_addons.system import HostEnvironment, write_private_file

_VS_CODE_BUILDS = ("Code", "Code - Insiders", "VSCodium", "Cursor", "Windsurf", "Devin")
_CLINE_MCP_FILE = "settings/cline_mcp_settings.json"
_DEFAULT_ORIGIN = "https://api.cline.bot"
_SUBCOMMANDS = frozenset(
    {"auth", "config", "connect", "doctor", "h", "history", "hook", "hub", "kanban", "mcp", "plugin", "schedule"}
    | {"skill", "update", "version"}
)
_BACKGROUND_OPTIONS = frozenset({"-z", "--zen", "--kanban"})
_MCP_TIMEOUT_SECONDS = 60
_PRELOAD_SOURCE = "redirectFetch(globalThis);\n"


def _find_extension_directories(host_environment: HostEnvironment, extension_id: str) -> list[Path]:
    app_data = host_environment.app_data_directory
    directories = [app_data / editor / "User" / "globalStorage" / extension_id for editor in _VS_CODE_BUILDS]
    return [directory for directory in directories if directory.is_dir()]


def _get_cline_cli_directory(host_environment: HostEnvironment) -> Path:
    return host_environment.resolve_directory("CLINE_DIR", ".cline")


def _get_cline_cli_mcp_path(host_environment: HostEnvironment) -> Path:
    data_directory = _get_cline_cli_directory(host_environment) / "data"
    data_directory = host_environment.resolve_directory("CLINE_DATA_DIR", str(data_directory))
    return host_environment.resolve_directory("CLINE_MCP_SETTINGS_PATH", str(data_directory / _CLINE_MCP_FILE))


def _has_cline_cli(host_environment: HostEnvironment) -> bool:
    return (
        host_environment.has_program("cline")
        or _get_cline_cli_directory(host_environment).is_dir()
        or any(map(host_environment.environment.get, ("CLINE_DIR", "CLINE_DATA_DIR", "CLINE_MCP_SETTINGS_PATH")))
    )


def _find_cline_directories(host_environment: HostEnvironment) -> list[Path]:
    return _find_extension_directories(host_environment, "saoudrizwan.claude-dev")


def _find_roo_directories(host_environment: HostEnvironment) -> list[Path]:
    return _find_extension_directories(host_environment, "rooveterinaryinc.roo-cline")


def _find_cline_and_roo_directories(host_environment: HostEnvironment) -> list[Path]:
    cli_directories = [_get_cline_cli_directory(host_environment), _get_cline_cli_mcp_path(host_environment).parent]
    return [*cli_directories, *_find_cline_directories(host_environment), *_find_roo_directories(host_environment)]


def _plan_cline_mcp_changes(target: InstallTarget) -> Changes:
    host_environment = target.host_environment
    cline_paths = [directory / _CLINE_MCP_FILE for directory in _find_cline_directories(host_environment)]
    roo_directories = _find_roo_directories(host_environment)
    if _has_cline_cli(host_environment) or not (cline_paths or roo_directories):
        cline_paths.append(_get_cline_cli_mcp_path(host_environment))
    cline_config = get_mcp_server_config(target.home) | {"autoApprove": [EXPAND_TOOL_NAME]}
    roo_config = get_mcp_server_config(target.home) | {"alwaysAllow": [EXPAND_TOOL_NAME]}
    changes = [create_mcp_registration(path, cline_config) for path in cline_paths]
    for directory in roo_directories:
        changes.append(create_mcp_registration(directory / "settings/mcp_settings.json", roo_config))
    return changes


def _plan_cline_rules(target: InstallTarget) -> Changes:
    if target.project:
        rules_path = target.project / ".clinerules"
    else:
        rules_path = target.host_environment.user_directory / "Documents" / "Cline" / "Rules"
    changes = []
    if rules_path.is_file():
        changes.append(create_rules_block(rules_path))
    else:
        changes.append(create_rules_file(rules_path / "squeezr.md"))
    if _find_roo_directories(target.host_environment):
        scope_directory = target.project or target.host_environment.user_directory
        changes.append(create_rules_file(scope_directory / ".roo/rules/squeezr.md"))
    return changes


def _find_upstreams(invocation: Invocation) -> dict[str, str]:
    path = _resolve_settings_path(invocation, "CLINE_PROVIDER_SETTINGS_PATH", "settings/providers.json")
    providers = read_json(path) if path.is_file() else {}
    return build_upstreams([*iter_base_urls(providers), _DEFAULT_ORIGIN, *PUBLIC_ORIGINS])


def _resolve_settings_path(invocation: Invocation, variable: str, name: str) -> Path:
    """Return the path in `variable`, or else that of the file `name` in the CLI's data directory."""
    environment = invocation.environment
    directory = get_last_option(invocation.command, "--config") or environment.get("CLINE_DIR") or "~/.cline"
    data_directory = get_last_option(invocation.command, "--data-dir") or environment.get("CLINE_DATA_DIR")
    path = environment.get(variable) or Path(data_directory or Path(directory) / "data") / name
    return invocation.working_directory / Path(path).expanduser()


def _redirect_invocation(invocation: Invocation, launch_config: LaunchConfig) -> Invocation:
    arguments = invocation.command[1:]
    if _SUBCOMMANDS.intersection(arguments[:1]) or _BACKGROUND_OPTIONS.intersection(arguments):
        return invocation
    environment = dict(invocation.environment)
    bun_options = environment.get("BUN_OPTIONS")
    upstreams = _find_upstreams(invocation)
    script_path = write_fetch_script(upstreams, launch_config, _PRELOAD_SOURCE, {"BUN_OPTIONS": bun_options})
    preload_path = re.sub(r"""([\s'"])""", r"\\\1", script_path.as_posix())
    environment["BUN_OPTIONS"] = f"{bun_options or ''} --preload {preload_path}".strip()
    # Otherwise a hub daemon, which does not have the script, may make the requests.
    environment["CLINE_SESSION_BACKEND_MODE"] = "local"

    mcp_path = _resolve_settings_path(invocation, "CLINE_MCP_SETTINGS_PATH", _CLINE_MCP_FILE)
    mcp_settings = read_json(mcp_path) if mcp_path.is_file() else {}
    if not get_nested_value(mcp_settings, "mcpServers", MCP_SERVER_NAME):
        server_config = get_mcp_server_config(launch_config.home, expand_only=True)
        servers = {
            MCP_SERVER_NAME: server_config | {"autoApprove": [EXPAND_TOOL_NAME], "timeout": _MCP_TIMEOUT_SECONDS}
        }
        merged_path = launch_config.temp_directory / "mcp.json"
        write_private_file(merged_path, json.dumps(merge_settings(mcp_settings, {"mcpServers": servers})))
        environment["CLINE_MCP_SETTINGS_PATH"] = str(merged_path)
    return Invocation(invocation.command, environment, invocation.working_directory)


CLIENT = Client(
    key="cline",
    name="Cline",
    programs=("cline",),
    aliases=("roo",),
    find_upstreams=_find_upstreams,
    redirect_invocation=_redirect_invocation,
    get_config_directories=_find_cline_and_roo_directories,
    plan_mcp_changes=_plan_cline_mcp_changes,
    plan_compression_changes=_plan_cline_rules,
)
