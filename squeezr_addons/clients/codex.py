"""Codex, whose CLI and desktop app share config.toml.

It ignores OPENAI_BASE_URL, so a launch overrides its config on the command line. None of its hooks can replace a
tool's output cleanly, so `init` installs rules.
"""

import json
import re
import tomllib
from pathlib import Path

from squeezr_addons.clients.base import (
    AUTOSTART_SERVER_NAME,
    AUTOSTART_TIMEOUT_SECONDS,
    Changes,
    Client,
    InstallTarget,
    Invocation,
    LaunchConfig,
    create_mcp_registration,
    create_rules_block,
    get_autostart_command,
    get_mcp_server_config,
)
from squeezr_addons.clients.settings import (
    get_last_option,
    iter_option_values,
    list_option_values,
    merge_settings,
    read_toml,
)
from squeezr_addons.errors import SqueezrError
from squeezr_addons.rawjson import Json, get_nested_value
from squeezr_addons.system import HostEnvironment

_SYSTEM_CONFIG_PATH = Path("/etc/codex/config.toml")
_LOCAL_SERVER_URLS = {"ollama": "http://localhost:11434/v1", "lmstudio": "http://localhost:1234/v1"}
_LOCAL_URL_VARIABLE = "CODEX_OSS_BASE_URL"


def _load_config(invocation: Invocation) -> Json:
    """Return the effective config, without the project's own file, which cannot select the provider."""
    config_directory = Path(invocation.environment.get("CODEX_HOME") or "~/.codex").expanduser()
    profile = get_last_option(invocation.command, "-p", "--profile")
    paths = [_SYSTEM_CONFIG_PATH]
    if "--ignore-user-config" not in invocation.command:
        paths.append(config_directory / "config.toml")
    if profile:
        paths.append(config_directory / f"{profile}.config.toml")
    config = merge_settings(*(read_toml(path) for path in paths if path.is_file()))
    overrides = [_parse_override(value) for value in list_option_values(invocation.command, "-c", "--config")]
    profile_config = get_nested_value(config, "profiles", profile or config.get("profile")) or {}
    return merge_settings(config, profile_config, *overrides)


def _parse_override(assignment: str) -> Json:
    """Return the nested table for an `assignment` such as `a.b=1`."""
    dotted_key, _, text = assignment.partition("=")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except ValueError:  # Codex treats a value that is not TOML as a string
        value = text.strip().strip("'\"")
    for key in reversed(dotted_key.strip().split(".")):
        value = {key: value}
    return value


def _get_base_url_setting(invocation: Invocation) -> tuple[str, str]:
    """Return the name and value of the config key or variable that has the selected provider's base URL."""
    config = _load_config(invocation)
    provider = config.get("model_provider", "openai")
    if "--oss" in invocation.command:
        provider = get_last_option(invocation.command, "--local-provider") or config.get("oss_provider", "ollama")
    if provider == "openai":
        return "openai_base_url", str(config.get("openai_base_url", ""))
    if provider in _LOCAL_SERVER_URLS:
        return _LOCAL_URL_VARIABLE, invocation.environment.get(_LOCAL_URL_VARIABLE) or _LOCAL_SERVER_URLS[provider]
    provider_config = get_nested_value(config, "model_providers", provider)
    if not isinstance(provider_config, dict):
        raise SqueezrError(f"Codex's provider {provider!r} has no base URL in config.toml that Squeezr could replace")
    return f"model_providers.{provider}.base_url", str(provider_config.get("base_url", ""))


def _find_upstreams(invocation: Invocation) -> dict[str, str]:
    setting_name, url = _get_base_url_setting(invocation)
    if setting_name == _LOCAL_URL_VARIABLE:
        return {"local": url}
    return {"openai": url}


def _redirect_invocation(invocation: Invocation, launch_config: LaunchConfig) -> Invocation:
    server_config = get_mcp_server_config(launch_config.home, expand_only=True)
    overrides = {f"mcp_servers.squeezr.{key}": server_config[key] for key in ("command", "args")}
    for name, value in server_config["env"].items():
        overrides[f"mcp_servers.squeezr.env.{name}"] = value
    # Codex would otherwise start its first turn without waiting for the server.
    overrides["mcp_servers.squeezr.required"] = True
    overrides["mcp_servers.squeezr.startup_timeout_sec"] = 60

    environment = dict(invocation.environment)
    setting_name, _ = _get_base_url_setting(invocation)
    if setting_name == _LOCAL_URL_VARIABLE:
        environment[setting_name] = launch_config.base_url
    else:
        overrides[setting_name] = launch_config.base_url

    options = []
    for key, value in overrides.items():
        options += ["-c", f"{key}={json.dumps(value, ensure_ascii=False)}"]
    # Overrides after a subcommand replace those before it, so these go directly after the user's last override.
    command = invocation.command
    index = max((end for _, end in iter_option_values(command, "-c", "--config")), default=1)
    return Invocation([*command[:index], *options, *command[index:]], environment, invocation.working_directory)


def _get_resume_arguments(command: list[str]) -> list[str]:
    return ["exec", "resume", "--last", "PROMPT"] if "exec" in command else ["resume", "--last"]


def _get_config_directory(host_environment: HostEnvironment) -> Path:
    return host_environment.resolve_directory("CODEX_HOME", ".codex")


def _get_config_path(target: InstallTarget) -> Path:
    if target.project:
        return target.project / ".codex" / "config.toml"
    return _get_config_directory(target.host_environment) / "config.toml"


def _plan_mcp_changes(target: InstallTarget) -> Changes:
    return [create_mcp_registration(_get_config_path(target), get_mcp_server_config(target.home), ("mcp_servers",))]


def _plan_rule_changes(target: InstallTarget) -> Changes:
    directory = target.project or _get_config_directory(target.host_environment)
    override_path = directory / "AGENTS.override.md"
    # Codex reads only one of the two files. It skips an empty override in its own directory, but not in a project.
    if override_path.is_file() and (target.project or override_path.read_bytes().strip()):
        return [create_rules_block(override_path)]
    return [create_rules_block(directory / "AGENTS.md")]


def _plan_base_url_changes(target: InstallTarget, url: str) -> Changes:
    """Return the change that sets the selected provider's base URL.

    The provider keeps its name, because Codex lists conversations by provider.
    """
    from squeezr_addons.edits.operations import SetKey

    setting_name, _ = _get_base_url_setting(target.create_invocation("codex"))
    if setting_name == _LOCAL_URL_VARIABLE:
        raise SqueezrError("its local provider takes no base URL from config.toml; use `squeezr run -- codex`")
    return [SetKey(str(_get_config_path(target)), tuple(setting_name.split(".")), url)]


def _plan_autostart_changes(target: InstallTarget) -> Changes:
    options = {"required": True, "startup_timeout_sec": AUTOSTART_TIMEOUT_SECONDS}
    server_config = get_autostart_command(target.home, "mcp") | options
    return [create_mcp_registration(_get_config_path(target), server_config, ("mcp_servers",), AUTOSTART_SERVER_NAME)]


CLIENT = Client(
    key="codex",
    name="Codex",
    programs=("codex",),
    user_agents=("codex_", "codex-", "Codex"),
    subagent_header="x-openai-subagent",
    headless_user_agent="codex_exec",
    auxiliary_header=("x-codex-turn-metadata", re.compile(r'"request_kind": ?"(?!turn")')),
    working_directory_label=b"<cwd>",
    can_handle_unknown_tool=True,
    find_upstreams=_find_upstreams,
    redirect_invocation=_redirect_invocation,
    get_resume_arguments=_get_resume_arguments,
    get_config_directories=lambda host_environment: [_get_config_directory(host_environment)],
    plan_mcp_changes=_plan_mcp_changes,
    plan_compression_changes=_plan_rule_changes,
    plan_base_url_changes=_plan_base_url_changes,
    plan_autostart_changes=_plan_autostart_changes,
    project_note="Codex reads a project's .codex/config.toml only once you trust the project.",
)
