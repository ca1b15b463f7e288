"""Pi. An extension for one launch redirects its model requests and registers the MCP server."""

import json
from pathlib import Path

from squeezr_addons.clients.base import MCP_SERVER_NAME, Client, Invocation, LaunchConfig, get_mcp_server_config
from squeezr_addons.clients.origins import PUBLIC_ORIGINS, build_upstreams, iter_base_urls, write_fetch_script
from squeezr_addons.clients.settings import read_json

_SUBCOMMANDS = frozenset({"auth", "config", "install", "list", "mcp", "remove", "uninstall", "update"})
_EXTENSION_SOURCE = """
export default function (pi) {
  redirectFetch(globalThis);
  pi.registerMcpServer?.(%s, %s);
}
"""


def _find_upstreams(invocation: Invocation) -> dict[str, str]:
    path = Path(invocation.environment.get("PI_CODING_AGENT_DIR") or "~/.pi/agent").expanduser() / "models.json"
    models = read_json(path) if path.is_file() else {}
    return build_upstreams([*iter_base_urls(models), *PUBLIC_ORIGINS])


def _redirect_invocation(invocation: Invocation, launch_config: LaunchConfig) -> Invocation:
    program, *arguments = invocation.command
    if _SUBCOMMANDS.intersection(arguments[:1]):
        return invocation
    server_config = get_mcp_server_config(launch_config.home, expand_only=True) | {"exposure": "direct"}
    source = _EXTENSION_SOURCE % (json.dumps(MCP_SERVER_NAME), json.dumps(server_config))
    script_path = write_fetch_script(_find_upstreams(invocation), launch_config, source, {})
    command = [program, "--extension", str(script_path), *arguments]
    return Invocation(command, invocation.environment, invocation.working_directory)


CLIENT = Client(
    key="pi",
    name="Pi",
    programs=("pi",),
    user_agents=("pi/",),
    find_upstreams=_find_upstreams,
    redirect_invocation=_redirect_invocation,
    get_resume_arguments=lambda _: ["--continue"],
)
