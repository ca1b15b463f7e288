"""The list of supported clients, lookups in it, and the generic client for any other program."""

from collections.abc import Mapping
from typing import Literal

from squeezr_addons.clients import aider, claude_code, cline, codex, copilot, editors, gemini, opencode, pi, qwen
from squeezr_addons.clients.base import Client, Invocation, LaunchConfig
from squeezr_addons.clients.settings import get_first_variable, read_dotenv
from squeezr_addons.compression.shell import get_program_name
from squeezr_addons.errors import SqueezrError
from squeezr_addons.system import HostEnvironment, iter_project_directories

CLIENTS = (
    claude_code.CLIENT,
    codex.CLIENT,
    gemini.CLIENT,
    opencode.CLIENT,
    editors.CURSOR,
    editors.DEVIN,
    editors.WINDSURF,
    cline.CLIENT,
    editors.KIRO,
    aider.CLIENT,
    copilot.CLIENT,
    qwen.CLIENT,
    pi.CLIENT,
)
CLIENTS_BY_KEY = {client.key: client for client in CLIENTS}
CLIENTS_BY_NAME = {client.name: client for client in CLIENTS}

_PROXY_CLIENTS = tuple(client for client in CLIENTS if client.can_use_proxy)
_MCP_CLIENTS = tuple(client for client in CLIENTS if client.can_use_mcp)
_SUBAGENT_HEADERS = tuple(client.subagent_header for client in CLIENTS if client.subagent_header)

_SDK_VARIABLES = {
    "anthropic": ("ANTHROPIC_BASE_URL",),
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "gemini": ("GOOGLE_GEMINI_BASE_URL",),
    "local": ("OLLAMA_HOST",),
}
_OLLAMA_PORT = 11434


def find_client_by_headers(headers: Mapping[str, str]) -> Client | None:
    user_agent = headers.get("user-agent", "")
    for client in _PROXY_CLIENTS:
        if user_agent.startswith(client.user_agents) and client.is_own_request(headers):
            return client
    return None


def get_workload(headers: Mapping[str, str]) -> Literal["interactive", "headless", "subagent"]:
    if is_subagent_request(headers):
        return "subagent"
    client = find_client_by_headers(headers)
    is_headless = client and client.headless_user_agent and client.headless_user_agent in headers["user-agent"]
    return "headless" if is_headless else "interactive"


def is_auxiliary_request(headers: Mapping[str, str]) -> bool:
    """Return True if `headers` say that the client made the request for itself, as it does for a summary."""
    rules = [client.auxiliary_header for client in _PROXY_CLIENTS if client.auxiliary_header]
    return any(pattern.search(headers.get(name, "")) for name, pattern in rules)


def is_subagent_request(headers: Mapping[str, str]) -> bool:
    return any(name in headers for name in _SUBAGENT_HEADERS)


def find_client_by_program(program: str) -> Client | None:
    """Return the client that `program`, a name or a path, starts, if that client can use the proxy."""
    name = get_program_name(program).removesuffix(".cmd")
    return next((client for client in _PROXY_CLIENTS if client.program == name), None)


def select_clients(only: str | None, skip: str | None, host_environment: HostEnvironment | None) -> list[Client]:
    """Return the MCP clients that `only` names, or else all that `skip` does not name.

    In the second case, if `host_environment` is given, clients that are not installed are omitted.
    """
    if only is not None and skip is not None:
        raise SqueezrError("--only and --skip cannot be used together")
    if only is not None:
        return _parse_client_names(only)
    clients = list(_MCP_CLIENTS)
    if skip is not None:
        skipped_clients = _parse_client_names(skip)
        clients = [client for client in clients if client not in skipped_clients]
    if host_environment is not None:
        clients = [client for client in clients if client.is_installed(host_environment)]
    return clients


def _parse_client_names(text: str) -> list[Client]:
    """Return the clients that `text` lists by key or alias, separated by commas or spaces."""
    clients_by_alias = {name: client for client in _MCP_CLIENTS for name in (client.key, *client.aliases)}
    names = text.lower().replace(",", " ").split() or [text]
    for name in names:
        if name not in clients_by_alias:
            raise SqueezrError(f"there is no tool {name!r}; the names are {', '.join(clients_by_alias)}")
    return list(dict.fromkeys(clients_by_alias[name] for name in names))


def create_generic_client(program: str) -> Client:
    """Return a client for an unknown `program`, which gets the variables that the providers' SDKs read."""
    return Client(
        key=program,
        name=program,
        programs=(program,),
        find_upstreams=_find_sdk_upstreams,
        redirect_invocation=_redirect_sdk_invocation,
    )


def _load_dotenv(invocation: Invocation) -> dict[str, str]:
    for directory in iter_project_directories(invocation.working_directory):
        path = directory / ".env"
        if path.is_file():
            return read_dotenv(path)
    return {}


def _select_sdk_variables(invocation: Invocation) -> dict[str, tuple[str, ...]]:
    """Return the variables that a launch sets, by provider.

    A provider whose base URL is only in a .env file is omitted. The variable would override that URL, and the
    API key for it would go to another host.
    """
    dotenv_variables = _load_dotenv(invocation)
    return {
        provider: names
        for provider, names in _SDK_VARIABLES.items()
        if get_first_variable(invocation.environment, *names) or not get_first_variable(dotenv_variables, *names)
    }


def _find_sdk_upstreams(invocation: Invocation) -> dict[str, str]:
    from urllib.parse import urlsplit

    urls = {}
    for provider, names in _select_sdk_variables(invocation).items():
        urls[provider] = get_first_variable(invocation.environment, *names)
    ollama_host = urls.get("local")
    if ollama_host and "://" not in ollama_host:
        if not urlsplit(f"//{ollama_host}").port:
            ollama_host += f":{_OLLAMA_PORT}"
        urls["local"] = f"http://{ollama_host}"
    return urls


def _redirect_sdk_invocation(invocation: Invocation, launch_config: LaunchConfig) -> Invocation:
    environment = dict(invocation.environment)
    for provider, names in _select_sdk_variables(invocation).items():
        environment |= dict.fromkeys(names, launch_config.get_provider_url(provider))
    return Invocation(invocation.command, environment, invocation.working_directory)
