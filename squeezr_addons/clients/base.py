"""`Client`, which describes one coding agent, and the functions that its implementations share.

The hook and every launch load the client modules, while only setup needs `squeezr_addons.edits`. The functions
that plan changes therefore import that package themselves.
"""

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from squeezr_addons.config.loader import validate_values
from squeezr_addons.config.schema import Url, is_loopback
from squeezr_addons.errors import SqueezrError
from squeezr_addons.rawjson import Json, decode_json
from squeezr_addons.store.tables import RouteTable
from squeezr_addons.system import HostEnvironment

if TYPE_CHECKING:
    from squeezr_addons.edits.journal import AnyEdit

ROUTE_PATH_PATTERN = re.compile(r"/r/([^/?-]*)(?:-([^/?]*))?/?(.*)")
"""Matches a routed path. The groups are the route's id, the provider name if there is one, and the remaining path."""

MCP_SERVER_NAME = "squeezr"
AUTOSTART_SERVER_NAME = "squeezr_autostart"
AUTOSTART_TIMEOUT_SECONDS = 90
EXPAND_TOOL_NAME = "squeezr_expand"
AGENT_RULES = (
    "Squeezr shortens command output. For a command with long output, such as tests, a build or a log, run",
    "`set -o pipefail; COMMAND 2>&1 | squeezr compress --command 'COMMAND'`.",
    "Do not do this to read a file, or when another program reads the output.",
    "A line `[squeezr: ...; id N]` marks text that was left out. The tool `squeezr_expand` returns it.",
)

# The rest of a line inside a JSON string. It excludes network paths, to which Windows would authenticate.
_DIRECTORY_PATTERN = re.compile(rb'(?:/(?![/\\])|[A-Za-z]:)(?:[^"\\<]|\\[\\/u]){0,1000}')

type Changes = list[AnyEdit]

type OutputCompressor = Callable[[str, Json, str, bool], str]
"""Takes a tool's name, its arguments, its output and whether it failed, and returns the compressed output."""


@dataclass(frozen=True, slots=True)
class Invocation:
    command: list[str]
    environment: Mapping[str, str]
    working_directory: Path


@dataclass(frozen=True, slots=True)
class LaunchConfig:
    """What connects one `squeezr run -- CLIENT` to the proxy."""

    base_url: str
    """The URL of the launch's route."""
    home: Path
    temp_directory: Path
    """A private directory that exists until the launch ends."""
    cloud_variables: Mapping[str, str] = field(default_factory=dict)
    """The variables that redirect the client's clouds. An empty one must be unset."""

    def get_provider_url(self, provider: str) -> str:
        """Return the route's URL for `provider`, so that the proxy need not infer the provider from requests."""
        return f"{self.base_url}-{provider}"


@dataclass(frozen=True, slots=True)
class InstallTarget:
    """Where `setup`, `init` and `mcp install` make their changes."""

    host_environment: HostEnvironment
    home: Path
    project: Path | None = None
    """None means all of the user's projects."""

    def create_invocation(self, program: str) -> Invocation:
        """Return the invocation of `program` outside any project."""
        return Invocation([program], self.host_environment.environment, self.home)


def _accept_headers(_: Mapping[str, str]) -> bool:
    return True


def _get_no_arguments(_: list[str]) -> list[str]:
    return []


def _find_no_upstreams(_: Invocation) -> dict[str, str]:
    return {}


def _keep_invocation(invocation: Invocation, _: LaunchConfig) -> Invocation:
    return invocation


def _get_no_directories(_: HostEnvironment) -> list[Path]:
    return []


def _plan_no_changes(_: InstallTarget) -> Changes:
    return []


@dataclass(frozen=True, slots=True, kw_only=True)
class Client:
    """Everything that is specific to one coding agent. The default of a field means that it lacks the feature."""

    key: str
    """Identifies the client in `--only`, `--skip`, hook commands and the journal."""
    name: str
    programs: tuple[str, ...]
    aliases: tuple[str, ...] = ()
    """Alternatives to `key` in `--only` and `--skip`."""

    # Requests
    user_agents: tuple[str, ...] = ()
    """The prefixes of its User-Agent header."""
    is_own_request: Callable[[Mapping[str, str]], bool] = _accept_headers
    """Returns False for the headers of another program that imitates its User-Agent."""
    subagent_header: str = ""
    """The header that marks a subagent's request."""
    headless_user_agent: str = ""
    """A part of the user agent that marks a run without a user."""
    auxiliary_header: tuple[str, re.Pattern[str]] | None = None
    """A header, and the pattern of its values on requests that the client makes for purposes of its own."""
    working_directory_label: bytes = b""
    """The text that precedes the working directory in its request bodies."""
    can_handle_unknown_tool: bool = False
    """Whether it continues after the model calls a tool that the proxy added."""

    # Launch
    find_upstreams: Callable[[Invocation], dict[str, str]] = _find_no_upstreams
    """Returns the base URLs that it would use without Squeezr, by provider. An empty URL is the provider's default."""
    redirect_invocation: Callable[[Invocation, LaunchConfig], Invocation] = _keep_invocation
    """Returns an invocation that sends its requests to the proxy."""
    find_cloud_variables: Callable[[Invocation], dict[str, str]] | None = None
    """Returns its variables, including those of its settings, if they can select Bedrock, Vertex AI or Foundry."""
    get_resume_arguments: Callable[[list[str]], list[str]] = _get_no_arguments
    """Returns the arguments that continue the conversation which the given command has just ended."""
    base_url_notice: str = ""
    """The persistent effects that a base URL has on it. The user sees this before its first use of the proxy."""
    base_url_remedy: str = ""
    """How to reverse those effects."""

    # Setup
    get_config_directories: Callable[[HostEnvironment], list[Path]] = _get_no_directories
    """Returns directories whose existence shows that it is installed, even without a program on PATH."""
    plan_mcp_changes: Callable[[InstallTarget], Changes] = _plan_no_changes
    plan_compression_changes: Callable[[InstallTarget], Changes] = _plan_no_changes
    """Returns the changes that install a hook or rules."""
    plan_base_url_changes: Callable[[InstallTarget, str], Changes | str] | None = None
    """Returns the changes that set its base URL, or the name of the variable to set. If None, setup adds an alias."""
    plan_autostart_changes: Callable[[InstallTarget], Changes] = _plan_no_changes
    """Returns the changes that make it start the proxy, which accompany the base URL."""
    project_note: str = ""
    """Printed after `init`."""
    global_note: str = ""
    """Printed after `init --global`."""

    # Post-tool hook
    handle_hook_event: Callable[[Json, OutputCompressor], Json] | None = None
    """Returns the response to an event, or None to leave the tool's output unchanged."""
    hook_base_url_variable: str = ""
    """The variable in the hook's environment that shows whether its requests go through the proxy."""

    @property
    def program(self) -> str:
        return self.programs[0]

    @property
    def can_use_proxy(self) -> bool:
        return self.redirect_invocation is not _keep_invocation

    @property
    def can_use_mcp(self) -> bool:
        return self.plan_mcp_changes is not _plan_no_changes

    def find_working_directory(self, body: bytes) -> str | None:
        """Return the working directory that the request `body` states. Raises ValueError for an invalid escape."""
        if not self.working_directory_label:
            return None
        label_index = body.find(self.working_directory_label)
        if label_index < 0:
            return None
        match = _DIRECTORY_PATTERN.match(body, label_index + len(self.working_directory_label))
        if not match:
            return None
        return str(decode_json(b'"%b"' % match[0]))

    def is_installed(self, host_environment: HostEnvironment) -> bool:
        if any(host_environment.has_program(program) for program in self.programs):
            return True
        return any(directory.is_dir() for directory in self.get_config_directories(host_environment))


class _BaseUrl(Struct):
    url: Url


def validate_base_url(url: str, source: str) -> None:
    """Raise an error that names `source` unless `url` is a valid base URL."""
    validate_values({"url": url}, _BaseUrl, source)


def resolve_upstreams(
    client: Client, invocation: Invocation, routes: RouteTable, *ports: int, allow_missing_route: bool = False
) -> dict[str, str]:
    """Return the base URLs that `client` would use without Squeezr, by provider.

    After setup or in a nested launch, a base URL already points to the proxy on one of `ports`, and is replaced by
    its route's upstream. If that route no longer exists, its upstream is unknown, and SqueezrError is raised unless
    `allow_missing_route` is set.
    """
    from urllib.parse import urlsplit

    upstreams = {}
    for provider, url in client.find_upstreams(invocation).items():
        if url:
            validate_base_url(url, f"the {provider} base URL of {client.name}")
        upstreams[provider] = url
        url_parts = urlsplit(url)
        if not is_loopback(url_parts.hostname or ""):
            continue
        match = ROUTE_PATH_PATTERN.fullmatch(url_parts.path)
        route = routes.get_route(match[1]) if match else None
        if match and route:
            upstreams[provider] = route.upstreams.get(match[2] or provider, "")
        elif url_parts.port in ports:
            if match and not allow_missing_route:
                raise SqueezrError(
                    f"the {provider} base URL of {client.name} is a route that Squeezr no longer has, so its"
                    f" upstream is unknown. Run `squeezr setup` again, or remove {url} from its settings"
                )
            upstreams[provider] = ""
    return upstreams


def get_mcp_server_config(home: Path, *, expand_only: bool = False) -> Json:
    """Return the `command`, `args` and `env` that start Squeezr's MCP server for `home`."""
    arguments = ["-P", "-m", "squeezr_addons", "mcp", "stdio"]
    if expand_only:
        arguments.append("--expand-only")
    return {"command": sys.executable, "args": arguments, "env": {"SQUEEZR_HOME": str(home)}}


def get_autostart_command(home: Path, role: Literal["mcp", "hook"], *base_url_variable: str) -> Json:
    """Return the `command` and `args` that run `service.on_demand` for `home`."""
    arguments = ["-P", "-m", "squeezr_addons.service.on_demand", str(home), role, *base_url_variable]
    return {"command": sys.executable, "args": arguments}


def create_mcp_registration(
    path: Path, server_config: Json, table_keys: tuple[str, ...] = ("mcpServers",), server_name: str = MCP_SERVER_NAME
) -> "AnyEdit":
    """Return the edit that adds `server_config` to the table at `table_keys` in the settings file `path`."""
    from squeezr_addons.edits.operations import SetKey

    return SetKey(str(path), (*table_keys, server_name), server_config, marker="squeezr_addons")


def create_rules_block(path: Path) -> "AnyEdit":
    """Return the edit that appends `AGENT_RULES` to the user's file `path`."""
    from squeezr_addons.edits.operations import AddTextBlock

    return AddTextBlock(str(path), "squeezr", AGENT_RULES)


def create_rules_file(path: Path, *front_matter: str) -> "AnyEdit":
    """Return the edit that creates `path` with `AGENT_RULES`, after the YAML lines `front_matter`."""
    from squeezr_addons.edits.operations import CreateFile

    lines = list(AGENT_RULES)
    if front_matter:
        lines = ["---", *front_matter, "---", *lines]
    return CreateFile(str(path), "".join(f"{line}\n" for line in lines))


def find_console_script(name: str) -> Path:
    """Return the absolute path of Squeezr's command `name`, which may not be on the client's PATH."""
    import importlib.metadata

    for file in importlib.metadata.files("squeezr") or ():
        if file.name in (name, f"{name}.exe"):
            return Path(file.locate()).resolve()
    raise SqueezrError(f"the command {name} is missing; install Squeezr again")
