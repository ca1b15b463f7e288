"""Gemini CLI.

It accepts no MCP server for a single launch, so the proxy adds the expand tool to its requests. Its hook can replace
a tool's output only by turning it into an error, so `init` installs rules.
"""

from pathlib import Path

from squeezr_addons.clients.base import (
    Changes,
    Client,
    InstallTarget,
    Invocation,
    LaunchConfig,
    create_mcp_registration,
    create_rules_block,
    get_mcp_server_config,
)
from squeezr_addons.clients.settings import merge_settings, read_dotenv, read_json
from squeezr_addons.errors import SqueezrError
from squeezr_addons.rawjson import get_nested_value
from squeezr_addons.system import HostEnvironment

_BASE_URL_VARIABLES = {"gemini": "GOOGLE_GEMINI_BASE_URL", "code_assist": "CODE_ASSIST_ENDPOINT"}
_AUTH_TYPE_VARIABLES = ("GOOGLE_GENAI_USE_GCA", "GOOGLE_GENAI_USE_VERTEXAI")


def _get_home_directory(invocation: Invocation) -> Path:
    return Path(invocation.environment.get("GEMINI_CLI_HOME") or "~").expanduser()


def _load_dotenv(invocation: Invocation) -> tuple[Path | None, dict[str, str]]:
    """Return the path and variables of the nearest .env file, which is the only one that Gemini CLI loads."""
    working_directory = invocation.working_directory
    for directory in (working_directory, *working_directory.parents, _get_home_directory(invocation)):
        for path in (directory / ".gemini" / ".env", directory / ".env"):
            if path.is_file():
                return path, read_dotenv(path)
    return None, {}


def _find_upstreams(invocation: Invocation) -> dict[str, str]:
    path, dotenv_variables = _load_dotenv(invocation)
    for name in _BASE_URL_VARIABLES.values():
        if dotenv_variables.get(name) and name not in invocation.environment:
            # Either guess could send the API key to a host that Gemini CLI would not have sent it to.
            raise SqueezrError(
                f"{path} sets {name}, which Gemini CLI obeys only in a trusted folder."
                " Export that variable (empty for Google's own API), and launch again"
            )
    return {provider: invocation.environment.get(name, "") for provider, name in _BASE_URL_VARIABLES.items()}


def _redirect_invocation(invocation: Invocation, launch_config: LaunchConfig) -> Invocation:
    environment = dict(invocation.environment)
    for provider, name in _BASE_URL_VARIABLES.items():
        environment[name] = launch_config.get_provider_url(provider)
    if _is_api_key_auth_implied(invocation):
        # With a base URL, it would select an authentication type that it then rejects.
        environment["GEMINI_CLI_AUTH_OVERRIDE"] = "gemini-api-key"
        # A relaunch would lose that override.
        environment["GEMINI_CLI_NO_RELAUNCH"] = "true"
    return Invocation(invocation.command, environment, invocation.working_directory)


def _is_api_key_auth_implied(invocation: Invocation) -> bool:
    """Return True if GEMINI_API_KEY is set and no variable or setting selects an authentication type."""
    directories = (_get_home_directory(invocation), invocation.working_directory)
    paths = [directory / ".gemini" / "settings.json" for directory in directories]
    settings = merge_settings(*(read_json(path) for path in paths if path.is_file()))
    _, dotenv_variables = _load_dotenv(invocation)
    environment = {**dotenv_variables, **invocation.environment}
    if any(environment.get(name) == "true" for name in _AUTH_TYPE_VARIABLES):
        return False
    if get_nested_value(settings, "security", "auth", "selectedType"):
        return False
    return bool(environment.get("GEMINI_API_KEY"))


def _get_config_directory(host_environment: HostEnvironment) -> Path:
    return host_environment.resolve_directory("GEMINI_CLI_HOME", "") / ".gemini"


def _plan_mcp_changes(target: InstallTarget) -> Changes:
    directory = target.project / ".gemini" if target.project else _get_config_directory(target.host_environment)
    return [create_mcp_registration(directory / "settings.json", get_mcp_server_config(target.home))]


def _plan_rule_changes(target: InstallTarget) -> Changes:
    directory = target.project or _get_config_directory(target.host_environment)
    return [create_rules_block(directory / "GEMINI.md")]


CLIENT = Client(
    key="gemini",
    name="Gemini CLI",
    programs=("gemini",),
    aliases=("gemini-cli",),
    user_agents=("GeminiCLI",),
    can_handle_unknown_tool=True,
    find_upstreams=_find_upstreams,
    redirect_invocation=_redirect_invocation,
    get_resume_arguments=lambda _: ["--resume", "latest"],
    get_config_directories=lambda host_environment: [_get_config_directory(host_environment)],
    plan_mcp_changes=_plan_mcp_changes,
    plan_compression_changes=_plan_rule_changes,
)
