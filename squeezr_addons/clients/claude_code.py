"""Claude Code. A variable sets its base URL, and a PostToolUse hook can replace a tool's output."""

import json
import os
import re
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from squeezr_addons.clients.base import (
    AUTOSTART_SERVER_NAME,
    AUTOSTART_TIMEOUT_SECONDS,
    Changes,
    Client,
    InstallTarget,
    Invocation,
    LaunchConfig,
    OutputCompressor,
    create_mcp_registration,
    find_console_script,
    get_autostart_command,
    get_mcp_server_config,
)
from squeezr_addons.clients.clouds import (
    CLOUDS,
    FOUNDRY_RESOURCE_VARIABLE,
    CloudLaunchError,
    is_cloud_variable,
    list_enabled_clouds,
)
from squeezr_addons.clients.settings import (
    find_end_of_options,
    list_option_values,
    parse_json,
    read_json,
    read_plain_json,
    read_text,
)
from squeezr_addons.errors import SqueezrError
from squeezr_addons.rawjson import Json, get_nested_value
from squeezr_addons.system import HostEnvironment, find_repository_root, iter_project_directories, write_private_file

BASE_URL_VARIABLE = "ANTHROPIC_BASE_URL"
TOOL_SEARCH_VARIABLE = "ENABLE_TOOL_SEARCH"
"""Some versions disable tool search when a base URL is set, unless this variable is set too."""
EXPAND_TOOL = "mcp__squeezr__squeezr_expand"

_CONFIG_DIRECTORY_VARIABLE = "CLAUDE_CONFIG_DIR"
_MANAGED_DIRECTORY = Path(
    {"darwin": "/Library/Application Support/ClaudeCode", "win32": "C:/Program Files/ClaudeCode"}.get(
        sys.platform, "/etc/claude-code"
    )
)
_HOOK_TIMEOUT_SECONDS = 30
_HOOK_OUTPUT_FIELDS = {"Bash": ("stdout", "stderr"), "PowerShell": ("stdout", "stderr"), "Grep": ("content",)}
# If one of these fields is set, Claude Code shows the model something other than the output.
_HOOK_NON_TEXT_FIELDS = ("isImage", "persistedOutputPath", "backgroundTaskId", "interrupted")

_BASE_URL_NOTICE = """\
Claude Code treats any base URL, including Squeezr's, as another provider. Unless you already use one:
- A conversation that used the proxy resumes through it. Without it, `claude -c -p` is refused,
  and `claude --resume` asks first.
- After one turn with an API key, the project's auto-memory is off for subscription logins,
  until you run /provider-memory in Claude Code and choose Allow.
The hook has neither effect, but saves much less, since it only compresses command output:
`squeezr init --global --only claude`."""
_BASE_URL_REMEDY = (
    "if it refuses to resume a conversation that used the proxy, run `squeezr run -- claude --continue`, or"
    ' `claude --resume` and choose "Continue here". If a project\'s auto-memory is off, run /provider-memory in'
    " Claude Code and choose Allow."
)

# The `--settings` file may be a pipe, which can be read only once.
_read_text_cached = cache(read_text)


def _is_own_request(headers: Mapping[str, str]) -> bool:
    """Return False for Qwen Code, which sends `claude-cli/` with its own version number and no session id.

    Early 2.x versions of Claude Code send no session id either.
    """
    return "x-claude-code-session-id" in headers or headers["user-agent"].startswith("claude-cli/2.")


def _is_headless(command: list[str]) -> bool:
    options = command[: find_end_of_options(command)]
    return "-p" in options or "--print" in options


def _get_resume_arguments(command: list[str]) -> list[str]:
    return ["--continue", "-p", "PROMPT"] if _is_headless(command) else ["--continue"]


def _find_upstreams(invocation: Invocation) -> dict[str, str]:
    state = _load_state(invocation)
    option_settings, _ = _extract_settings_option(invocation)
    user_settings = [settings for _, settings in _load_settings_files(invocation, "user")]
    # The `env` of its settings overrides that of its state, and both override the shell's variables.
    user_url = _get_base_url(option_settings, *user_settings, state, {"env": dict(invocation.environment)}) or ""
    for path, project_settings in _load_settings_files(invocation, "local", "project"):
        url = _get_base_url(option_settings, project_settings)
        if url is None:
            continue
        if url != user_url and not _is_project_trusted(invocation, state):
            # The proxy would send the API key to that URL before Claude Code has asked whether to trust the project.
            raise SqueezrError(
                f"{path} sets {BASE_URL_VARIABLE} to {url!r}, which Claude Code obeys only in a trusted folder."
                " Trust it in `claude` first, or export that same value, or add `--setting-sources user` to ignore it"
            )
        return {"anthropic": url}
    return {"anthropic": user_url}


def _find_cloud_variables(invocation: Invocation) -> dict[str, str]:
    """Return the variables that Claude Code runs with. Raise CloudLaunchError if its cloud cannot be redirected."""
    state = _load_state(invocation)
    option_settings, _ = _extract_settings_option(invocation)
    managed_layers = _load_managed_settings()
    project_layers = [settings for _, settings in _load_settings_files(invocation, "local", "project")]
    user_layers = [settings for _, settings in _load_settings_files(invocation, "user")]
    user_layers += [state, {"env": dict(invocation.environment)}]
    layers = [*managed_layers, option_settings, *project_layers, *user_layers]
    variables = _merge_variables(layers)
    user_variables = _merge_variables([*managed_layers, option_settings, *user_layers])
    clouds = list_enabled_clouds(variables)
    if not clouds and not list_enabled_clouds(user_variables):
        return variables
    # An AWS config file can name a command, which must not run before the user has trusted the project.
    for name in filter(is_cloud_variable, variables):
        if variables[name] != user_variables.get(name) and not _is_project_trusted(invocation, state):
            raise CloudLaunchError(f"the project's settings set {name}, and the project is not trusted yet")
    managed_variables = _merge_variables(managed_layers)
    for name in (*(cloud.base_url_variable for cloud in CLOUDS), FOUNDRY_RESOURCE_VARIABLE):
        if managed_variables.get(name):
            raise CloudLaunchError(f"its managed settings set {name}")
    for settings in managed_layers:
        allowed_providers = get_nested_value(settings, "allowedProviders")
        if isinstance(allowed_providers, list):
            raise CloudLaunchError("its managed settings restrict the endpoints with allowedProviders")
    has_credential_export = any(get_nested_value(settings, "awsCredentialExport") for settings in layers)
    if has_credential_export and any(cloud.needs_signature(variables) for cloud in clouds):
        raise CloudLaunchError("Squeezr cannot sign with awsCredentialExport; use a profile's credential_process")
    return variables


def _load_managed_settings() -> list[Json]:
    """Return the contents of the administrator's settings files, highest precedence first."""
    paths = [
        _MANAGED_DIRECTORY / "managed-settings.json",
        *sorted(_MANAGED_DIRECTORY.glob("managed-settings.d/*.json")),
    ]
    return [read_json(path) for path in reversed(paths) if os.access(path, os.R_OK)]


def _merge_variables(layers: list[Json]) -> dict[str, str]:
    """Return the `env` tables of `layers`, which are in order of falling precedence, as one."""
    variables: dict[str, str] = {}
    for layer in reversed(layers):
        table = get_nested_value(layer, "env")
        if isinstance(table, dict):
            variables |= {name: str(value) for name, value in table.items() if value is not None}
    return variables


def _get_base_url(*layers: Json) -> str | None:
    """Return the base URL of the first layer that sets one. An empty URL counts, and means Anthropic's API."""
    for layer in layers:
        url = get_nested_value(layer, "env", BASE_URL_VARIABLE)
        if url is not None:
            return str(url)
    return None


def _load_settings_files(invocation: Invocation, *sources: str) -> list[tuple[Path, Json]]:
    """Return the path and contents of each settings file of `sources`, highest precedence first."""
    directory = invocation.working_directory
    local_directories = [directory]
    root = find_repository_root(directory)
    if root and root != Path.home():
        local_directories.insert(0, root)
    config_directory = Path(invocation.environment.get(_CONFIG_DIRECTORY_VARIABLE) or "~/.claude").expanduser()
    paths_by_source = {
        "local": [path / ".claude" / "settings.local.json" for path in local_directories],
        "project": [directory / ".claude" / "settings.json"],
        "user": [config_directory / "settings.json"],
    }
    source_options = list_option_values(invocation.command, "--setting-sources")
    paths = []
    for source in sources:
        if not source_options or source in source_options[-1]:
            paths += paths_by_source[source]
    return [(path, read_json(path)) for path in paths if path.is_file()]


def _load_state(invocation: Invocation) -> Json:
    path = Path(invocation.environment.get(_CONFIG_DIRECTORY_VARIABLE) or "~").expanduser() / ".claude.json"
    return read_plain_json(path) if path.is_file() else {}


def _is_project_trusted(invocation: Invocation, state: Json) -> bool:
    """Return True if Claude Code applies the project's settings without asking: it is headless, or has asked before."""
    if _is_headless(invocation.command):
        return True
    return any(
        get_nested_value(state, "projects", directory.as_posix(), "hasTrustDialogAccepted")
        for directory in iter_project_directories(invocation.working_directory)
    )


def _redirect_invocation(invocation: Invocation, launch_config: LaunchConfig) -> Invocation:
    settings, arguments = _extract_settings_option(invocation)
    settings["env"] = (settings.get("env") or {}) | {BASE_URL_VARIABLE: launch_config.base_url}
    settings["env"] |= launch_config.cloud_variables
    permissions = settings.setdefault("permissions", {})
    permissions["allow"] = [*permissions.get("allow", []), EXPAND_TOOL]

    # These are passed as files, because the user's settings can contain API keys and a command line is public.
    settings_path = launch_config.temp_directory / "settings.json"
    write_private_file(settings_path, json.dumps(settings))
    mcp_config_path = launch_config.temp_directory / "mcp.json"
    server_config = get_mcp_server_config(launch_config.home, expand_only=True)
    write_private_file(mcp_config_path, json.dumps({"mcpServers": {"squeezr": server_config}}))

    # --mcp-config consumes every argument up to the next option, so another option has to follow it.
    options = ["--mcp-config", str(mcp_config_path), "--settings", str(settings_path)]
    environment = {**invocation.environment, BASE_URL_VARIABLE: launch_config.base_url}
    if not launch_config.cloud_variables and not _find_upstreams(invocation)["anthropic"]:
        environment.setdefault(TOOL_SEARCH_VARIABLE, "true")
    return Invocation([invocation.command[0], *options, *arguments], environment, invocation.working_directory)


def _extract_settings_option(invocation: Invocation) -> tuple[Json, list[str]]:
    """Return the settings given with `--settings`, and the other arguments.

    Claude Code uses only one such option, so a launch has to merge its settings with the user's.
    """
    settings: Json = {}
    other_arguments: list[str] = []
    arguments = iter(invocation.command[1:])
    for argument in arguments:
        option, separator, value = argument.partition("=")
        if option != "--settings":
            other_arguments.append(argument)
            if argument == "--":
                other_arguments.extend(arguments)
            continue
        if not separator:
            value = next(arguments, "")
        if value.lstrip().startswith("{"):
            settings = parse_json(value, "--settings")
        else:
            path = invocation.working_directory / value
            settings = parse_json(_read_text_cached(path), str(path))
    return settings, other_arguments


def _get_config_directory(host_environment: HostEnvironment) -> Path:
    return host_environment.resolve_directory(_CONFIG_DIRECTORY_VARIABLE, ".claude")


def _get_settings_path(target: InstallTarget) -> Path:
    if target.project:
        return target.project / ".claude" / "settings.local.json"
    return _get_config_directory(target.host_environment) / "settings.json"


def _get_state_path(target: InstallTarget) -> Path:
    return target.host_environment.resolve_directory(_CONFIG_DIRECTORY_VARIABLE, "") / ".claude.json"


def _plan_mcp_changes(target: InstallTarget) -> Changes:
    from squeezr_addons.edits.operations import AddItem

    state_path = _get_state_path(target)
    table_keys: tuple[str, ...] = ("mcpServers",)
    if target.project:
        # The entry has this machine's paths, so it goes into the user's state and not the shared .mcp.json.
        root = find_repository_root(target.project) or target.project
        table_keys = ("projects", root.as_posix(), "mcpServers")
    return [
        create_mcp_registration(state_path, {"type": "stdio"} | get_mcp_server_config(target.home), table_keys),
        AddItem(str(_get_settings_path(target)), ("permissions", "allow"), EXPAND_TOOL),
    ]


def _plan_hook_changes(target: InstallTarget) -> Changes:
    from squeezr_addons.edits.operations import AddItem

    # With `args`, no shell runs the command, so its quoting cannot differ between bash and PowerShell.
    command = str(find_console_script("squeezr-hook"))
    hook = {
        "type": "command",
        "command": command,
        "args": ["claude", str(target.home)],
        "timeout": _HOOK_TIMEOUT_SECONDS,
    }
    entry = {"matcher": "|".join(_HOOK_OUTPUT_FIELDS), "hooks": [hook]}
    return [AddItem(str(_get_settings_path(target)), ("hooks", "PostToolUse"), entry, marker="squeezr-hook")]


def _plan_base_url_changes(target: InstallTarget, url: str) -> Changes | str:
    """Return the change that replaces a base URL in its settings, or the variable to set if they have none.

    The settings override the shell, so a URL added there would receive a key that a shell set for another provider.
    """
    from squeezr_addons.edits.operations import SetKey, read_settings

    path = _get_settings_path(target)
    keys = ("env", BASE_URL_VARIABLE)
    if get_nested_value(read_settings(path), *keys):
        return [SetKey(str(path), keys, url)]
    return BASE_URL_VARIABLE


def _plan_autostart_changes(target: InstallTarget) -> Changes:
    from squeezr_addons.edits.operations import AddItem

    server_config = {"type": "stdio"} | get_autostart_command(target.home, "mcp", BASE_URL_VARIABLE)
    hook = {"type": "command", "timeout": AUTOSTART_TIMEOUT_SECONDS}
    hook |= get_autostart_command(target.home, "hook", BASE_URL_VARIABLE)
    hook_keys = ("hooks", "UserPromptSubmit")
    return [
        create_mcp_registration(_get_state_path(target), server_config, server_name=AUTOSTART_SERVER_NAME),
        AddItem(str(_get_settings_path(target)), hook_keys, {"hooks": [hook]}, "squeezr_addons.service.on_demand"),
    ]


def _handle_hook_event(event: Json, compress_output: OutputCompressor) -> Json:
    tool_name = event["tool_name"]
    response = event.get("tool_response")
    if not isinstance(response, dict) or any(response.get(field) for field in _HOOK_NON_TEXT_FIELDS):
        return None
    updated_response = dict(response)
    for field in _HOOK_OUTPUT_FIELDS.get(tool_name, ()):
        if response.get(field):
            updated_response[field] = compress_output(tool_name, event["tool_input"], response[field], False)
    if updated_response == response:
        return None
    return {"hookSpecificOutput": {"hookEventName": "PostToolUse", "updatedToolOutput": updated_response}}


CLIENT = Client(
    key="claude",
    name="Claude Code",
    programs=("claude",),
    aliases=("claude-code",),
    user_agents=("claude-cli/",),
    is_own_request=_is_own_request,
    subagent_header="x-claude-code-agent-id",
    headless_user_agent="sdk-",
    auxiliary_header=("x-claude-code-request-class", re.compile("compaction|auxiliary")),
    working_directory_label=b"Primary working directory: ",
    can_handle_unknown_tool=True,
    find_upstreams=_find_upstreams,
    redirect_invocation=_redirect_invocation,
    find_cloud_variables=_find_cloud_variables,
    get_resume_arguments=_get_resume_arguments,
    base_url_notice=_BASE_URL_NOTICE,
    base_url_remedy=_BASE_URL_REMEDY,
    get_config_directories=lambda host_environment: [_get_config_directory(host_environment)],
    plan_mcp_changes=_plan_mcp_changes,
    plan_compression_changes=_plan_hook_changes,
    plan_base_url_changes=_plan_base_url_changes,
    plan_autostart_changes=_plan_autostart_changes,
    handle_hook_event=_handle_hook_event,
    hook_base_url_variable=BASE_URL_VARIABLE,
)
