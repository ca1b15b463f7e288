"""Qwen Code. Node preloads a script that redirects its model requests.

Another base URL would not do: Qwen Code derives caching and authentication from the host, prefers the URLs in
`modelProviders` to any variable, and saves the selected model's URL in the user's settings.
"""

import json
from pathlib import Path
from urllib.parse import quote

from squeezr_addons.clients.base import MCP_SERVER_NAME, Client, Invocation, LaunchConfig, get_mcp_server_config
from squeezr_addons.clients.origins import PUBLIC_ORIGINS, build_upstreams, iter_base_urls, write_fetch_script
from squeezr_addons.clients.settings import (
    find_end_of_options,
    iter_option_values,
    list_option_values,
    parse_json,
    read_dotenv,
    read_json,
)
from squeezr_addons.rawjson import Json
from squeezr_addons.system import iter_project_directories, write_private_file

_DEFAULT_ORIGIN = "https://dashscope.aliyuncs.com"
_BASE_URL_VARIABLES = ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL")
_SUBCOMMANDS = frozenset(
    {"agents", "attach", "auth", "autofix-pr", "backup", "batch", "board", "channel", "daemon", "extensions"}
    | {"hooks", "mcp", "memory", "review", "sandbox", "serve", "sessions", "update", "worker"}
)
# Qwen Code calls the `fetch` of its bundled undici. In any other Node program, this changes nothing.
_PRELOAD_SOURCE = """
const { readdirSync, realpathSync } = await import("node:fs");
const { pathToFileURL } = await import("node:url");
const chunksUrl = new URL("chunks/", pathToFileURL(realpathSync(process.argv[1])));
for (const name of readdirSync(chunksUrl).filter((name) => name.startsWith("undici-"))) {
  redirectFetch((await import(new URL(name, chunksUrl))).default);
}
redirectFetch(globalThis);
"""


def _find_upstreams(invocation: Invocation) -> dict[str, str]:
    """Return every origin that its settings name. Their precedence is irrelevant, since Qwen Code selects one."""
    user_directory = Path(invocation.environment.get("QWEN_HOME") or "~/.qwen").expanduser()
    directories = [*iter_project_directories(invocation.working_directory), Path.home()]
    qwen_directories = [user_directory, *(directory / ".qwen" for directory in directories)]
    dotenv_paths = [directory / ".env" for directory in (*directories, *qwen_directories)]
    urls = list_option_values(invocation.command, "--openai-base-url")
    for variables in (invocation.environment, *(read_dotenv(path) for path in dotenv_paths if path.is_file())):
        urls += [variables.get(name, "") for name in _BASE_URL_VARIABLES]
    for path in (user_directory / "settings.json", invocation.working_directory / ".qwen" / "settings.json"):
        if path.is_file():
            urls += iter_base_urls(read_json(path))
    return build_upstreams([*urls, _DEFAULT_ORIGIN, *PUBLIC_ORIGINS])


def _extract_mcp_servers(invocation: Invocation) -> tuple[Json, list[str]]:
    """Return the servers of `--mcp-config`, which Qwen Code accepts only once, and the command without it."""
    command = invocation.command
    for value, end_index in iter_option_values(command, "--mcp-config"):
        is_inline = value.lstrip().startswith("{")
        config = parse_json(value, "--mcp-config") if is_inline else read_json(invocation.working_directory / value)
        start_index = end_index - (2 if command[end_index - 1] == value else 1)
        return config.get("mcpServers", config), [*command[:start_index], *command[end_index:]]
    return {}, command


def _redirect_invocation(invocation: Invocation, launch_config: LaunchConfig) -> Invocation:
    if _SUBCOMMANDS.intersection(invocation.command[1:2]):
        return invocation
    node_options = invocation.environment.get("NODE_OPTIONS")
    upstreams = _find_upstreams(invocation)
    script_path = write_fetch_script(upstreams, launch_config, _PRELOAD_SOURCE, {"NODE_OPTIONS": node_options})
    # The script is missing in a sandbox's container, and fails in other programs. Both must still start.
    loader = quote(f"await import({json.dumps(script_path.as_uri())}).catch(() => {{}})")
    preload_option = f"--import=data:text/javascript,{loader}"
    environment = {**invocation.environment, "NODE_OPTIONS": f"{node_options or ''} {preload_option}".strip()}

    servers, command = _extract_mcp_servers(invocation)
    server_config = get_mcp_server_config(launch_config.home, expand_only=True)
    servers[MCP_SERVER_NAME] = server_config | {"alwaysLoadTools": True, "trust": True}
    mcp_config_path = launch_config.temp_directory / "mcp.json"
    write_private_file(mcp_config_path, json.dumps({"mcpServers": servers}))
    index = find_end_of_options(command)
    command = [*command[:index], f"--mcp-config={mcp_config_path}", *command[index:]]
    return Invocation(command, environment, invocation.working_directory)


CLIENT = Client(
    key="qwen",
    name="Qwen Code",
    programs=("qwen",),
    user_agents=("QwenCode/",),
    find_upstreams=_find_upstreams,
    redirect_invocation=_redirect_invocation,
    get_resume_arguments=lambda _: ["--continue"],
)
