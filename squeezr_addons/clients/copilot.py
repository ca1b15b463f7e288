"""GitHub Copilot CLI with the user's own provider. Requests to GitHub's models are not redirected."""

import json
import sys

from squeezr_addons.clients.base import (
    EXPAND_TOOL_NAME,
    MCP_SERVER_NAME,
    Client,
    Invocation,
    LaunchConfig,
    get_mcp_server_config,
)
from squeezr_addons.clients.origins import build_proxy_urls, build_upstreams, split_origin

_BASE_URL_VARIABLE = "COPILOT_PROVIDER_BASE_URL"


def _get_base_url(invocation: Invocation) -> str:
    return invocation.environment.get(_BASE_URL_VARIABLE, "").strip()


def _find_upstreams(invocation: Invocation) -> dict[str, str]:
    return build_upstreams([_get_base_url(invocation)])


def _redirect_invocation(invocation: Invocation, launch_config: LaunchConfig) -> Invocation:
    origin, path = split_origin(_get_base_url(invocation))
    if not origin:
        sys.stderr.write(f"squeezr: copilot runs without the proxy, because {_BASE_URL_VARIABLE} is not an HTTP URL\n")
        return invocation
    proxy_urls = build_proxy_urls(_find_upstreams(invocation), launch_config)
    environment = {**invocation.environment, _BASE_URL_VARIABLE: proxy_urls.get(origin, origin) + path}
    program, *arguments = invocation.command
    server_config = get_mcp_server_config(launch_config.home, expand_only=True) | {"tools": ["*"]}
    # If the server starts slowly, Copilot abandons its `server/discover` request and then sends `initialize`.
    server_config["args"].append("--handshake-only")
    options = [
        f"--additional-mcp-config={json.dumps({'mcpServers': {MCP_SERVER_NAME: server_config}})}",
        f"--allow-tool={MCP_SERVER_NAME}({EXPAND_TOOL_NAME})",
    ]
    if arguments and not arguments[0].startswith("-"):  # a subcommand, such as `copilot mcp list`
        options = []
    return Invocation([program, *options, *arguments], environment, invocation.working_directory)


CLIENT = Client(
    key="copilot",
    name="Copilot CLI",
    programs=("copilot",),
    find_upstreams=_find_upstreams,
    redirect_invocation=_redirect_invocation,
    get_resume_arguments=lambda _: ["--continue"],
)
