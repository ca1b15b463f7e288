"""OpenCode. A launch adds a config layer that overrides the user's files, and a plugin can replace a tool's output."""

import json
import re
from pathlib import Path

from squeezr_addons.clients.base import (
    Changes,
    Client,
    InstallTarget,
    Invocation,
    LaunchConfig,
    OutputCompressor,
    create_mcp_registration,
    find_console_script,
    get_mcp_server_config,
)
from squeezr_addons.clients.settings import (
    merge_settings,
    parse_json,
    read_json,
)
from squeezr_addons.rawjson import Json, get_nested_value
from squeezr_addons.system import HostEnvironment, iter_project_directories

_INLINE_CONFIG_VARIABLE = "OPENCODE_CONFIG_CONTENT"
_CONFIG_FILE_NAMES = ("opencode.json", "opencode.jsonc")
_BUILT_IN_PROVIDERS = {"anthropic": "ANTHROPIC_BASE_URL", "openai": "OPENAI_BASE_URL", "google": ""}
"""The base URL variable of each provider that needs no config."""
_PROVIDER_NAMES = {"google": "gemini", "ollama": "local"}
"""Squeezr's name for a provider, by OpenCode's name, where they differ."""
_VARIABLE_PATTERN = re.compile(r"\{env:([^}]+)\}")
_PLAIN_URL_PATTERN = re.compile(r"https?://[^\s{}?#@]+")


def _parse_inline_config(invocation: Invocation) -> Json:
    return parse_json(invocation.environment.get(_INLINE_CONFIG_VARIABLE, ""), _INLINE_CONFIG_VARIABLE)


def _load_config(invocation: Invocation) -> Json:
    environment = invocation.environment
    project_directories = []
    if not environment.get("OPENCODE_DISABLE_PROJECT_CONFIG"):
        project_directories = list(iter_project_directories(invocation.working_directory))
    directories = project_directories[::-1]
    directories += [directory / ".opencode" for directory in (*project_directories, Path.home())]
    if environment.get("OPENCODE_CONFIG_DIR"):
        directories.append(Path(environment["OPENCODE_CONFIG_DIR"]))

    global_directory = Path(environment.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "opencode"
    paths = [global_directory / name for name in ("config.json", *_CONFIG_FILE_NAMES)]
    paths.append(Path(environment.get("OPENCODE_CONFIG", "")))
    paths += [directory / name for directory in directories for name in _CONFIG_FILE_NAMES]
    return merge_settings(*(read_json(path) for path in paths if path.is_file()), _parse_inline_config(invocation))


def _find_base_urls(invocation: Invocation) -> dict[str, str]:
    """Return the base URLs by OpenCode's provider name. A provider whose URL cannot be determined is not proxied."""
    environment = invocation.environment
    config = _load_config(invocation)
    urls = {}
    for name in _BUILT_IN_PROVIDERS | (config.get("provider") or {}):
        table = get_nested_value(config, "provider", name)
        template = str(get_nested_value(table, "options", "baseURL") or get_nested_value(table, "api") or "")
        url = _VARIABLE_PATTERN.sub(lambda match: environment.get(match[1], ""), template)
        if not url and name in _BUILT_IN_PROVIDERS:
            urls[name] = environment.get(_BUILT_IN_PROVIDERS[name], "")
        elif _PLAIN_URL_PATTERN.fullmatch(url) and re.fullmatch(r"[\w.-]+", name, re.ASCII):
            urls[name] = url
    return urls


def _find_upstreams(invocation: Invocation) -> dict[str, str]:
    return {_PROVIDER_NAMES.get(name, name): url for name, url in _find_base_urls(invocation).items()}


def _redirect_invocation(invocation: Invocation, launch_config: LaunchConfig) -> Invocation:
    providers = {}
    for name in _find_base_urls(invocation):
        providers[name] = {"options": {"baseURL": launch_config.get_provider_url(_PROVIDER_NAMES.get(name, name))}}
    mcp_entry = _build_mcp_entry(get_mcp_server_config(launch_config.home, expand_only=True))
    config = merge_settings(_parse_inline_config(invocation), {"provider": providers, "mcp": {"squeezr": mcp_entry}})
    environment = {**invocation.environment, _INLINE_CONFIG_VARIABLE: json.dumps(config)}
    return Invocation(invocation.command, environment, invocation.working_directory)


def _build_mcp_entry(server_config: Json) -> Json:
    """Return `server_config` in OpenCode's format."""
    command = [server_config["command"], *server_config["args"]]
    return {"type": "local", "command": command, "environment": server_config["env"]}


def _get_config_directory(host_environment: HostEnvironment) -> Path:
    return host_environment.config_directory / "opencode"


def _plan_mcp_changes(target: InstallTarget) -> Changes:
    directory = target.project or _get_config_directory(target.host_environment)
    path = directory / "opencode.jsonc"
    if not path.exists():
        path = directory / "opencode.json"
    return [create_mcp_registration(path, _build_mcp_entry(get_mcp_server_config(target.home)), ("mcp",))]


def _plan_plugin_changes(target: InstallTarget) -> Changes:
    from squeezr_addons.edits.operations import CreateFile

    directory = target.project / ".opencode" if target.project else _get_config_directory(target.host_environment)
    command = json.dumps([str(find_console_script("squeezr-hook")), "opencode", str(target.home)])
    template = Path(__file__).with_name("opencode_plugin.js").read_text(encoding="utf-8")
    return [CreateFile(str(directory / "plugins" / "squeezr.js"), template.replace("HOOK_COMMAND", command))]


def _handle_hook_event(event: Json, compress_output: OutputCompressor) -> Json:
    output = compress_output(event["tool"], event["args"], event["output"], bool(event.get("exit")))
    if output == event["output"]:
        return None
    return {"output": output}


CLIENT = Client(
    key="opencode",
    name="OpenCode",
    programs=("opencode",),
    user_agents=("opencode/",),
    can_handle_unknown_tool=True,
    find_upstreams=_find_upstreams,
    redirect_invocation=_redirect_invocation,
    get_resume_arguments=lambda _: ["--continue"],
    get_config_directories=lambda host_environment: [_get_config_directory(host_environment)],
    plan_mcp_changes=_plan_mcp_changes,
    plan_compression_changes=_plan_plugin_changes,
    handle_hook_event=_handle_hook_event,
)
