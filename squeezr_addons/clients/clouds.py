"""The variables with which Claude Code and Anthropic's SDKs select a cloud and its endpoint."""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

from squeezr_addons.clients.base import ROUTE_PATH_PATTERN, Invocation, LaunchConfig, validate_base_url
from squeezr_addons.clients.settings import read_dotenv
from squeezr_addons.config.schema import is_loopback
from squeezr_addons.errors import SqueezrError
from squeezr_addons.store.tables import CloudEndpoint, RouteTable
from squeezr_addons.system import iter_project_directories

FOUNDRY_RESOURCE_VARIABLE = "ANTHROPIC_FOUNDRY_RESOURCE"

_TRUE_VALUES = ("1", "true", "yes", "on")
_HOST_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]{0,62}")
_SMALL_MODEL_REGION_VARIABLE = "ANTHROPIC_SMALL_FAST_MODEL_AWS_REGION"
_AWS_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_ENDPOINT_URL")


class CloudLaunchError(SqueezrError):
    """The client's requests to its cloud cannot go through the proxy, so it has to connect directly."""


@dataclass(frozen=True, slots=True)
class Cloud:
    key: str
    """The name in a route's URL and in `[upstreams]`."""
    base_url_variable: str
    is_aws: bool = False

    @property
    def switch_variable(self) -> str:
        return f"CLAUDE_CODE_USE_{self.key.upper()}"

    @property
    def upstream_variable(self) -> str:
        return f"SQUEEZR_{self.key.upper()}_UPSTREAM"

    def needs_signature(self, variables: Mapping[str, str]) -> bool:
        is_unsigned = _is_enabled(variables, f"CLAUDE_CODE_SKIP_{self.key.upper()}_AUTH")
        return self.is_aws and not is_unsigned and not variables.get("AWS_BEARER_TOKEN_BEDROCK")


CLOUDS = (
    Cloud("bedrock", "ANTHROPIC_BEDROCK_BASE_URL", is_aws=True),
    Cloud("mantle", "ANTHROPIC_BEDROCK_MANTLE_BASE_URL", is_aws=True),
    Cloud("vertex", "ANTHROPIC_VERTEX_BASE_URL"),
    Cloud("foundry", "ANTHROPIC_FOUNDRY_BASE_URL"),
)


def list_enabled_clouds(variables: Mapping[str, str]) -> list[Cloud]:
    """Return the clouds whose Claude Code switch is on in `variables`."""
    return [cloud for cloud in CLOUDS if _is_enabled(variables, cloud.switch_variable)]


def list_sdk_clouds(invocation: Invocation) -> list[Cloud]:
    """Return the clouds that an unknown program may use: those with a switch, base URL or upstream in its environment.

    A cloud whose base URL is only in a .env file is omitted, since a redirect would send its key to another host.
    """
    variables = invocation.environment
    clouds = []
    for cloud in CLOUDS:
        is_selected = _is_enabled(variables, cloud.switch_variable) or variables.get(cloud.upstream_variable)
        if variables.get(cloud.base_url_variable) or (is_selected and not _has_dotenv_base_url(cloud, invocation)):
            clouds.append(cloud)
    return clouds


def _has_dotenv_base_url(cloud: Cloud, invocation: Invocation) -> bool:
    paths = [directory / ".env" for directory in iter_project_directories(invocation.working_directory)]
    return any(read_dotenv(path).get(cloud.base_url_variable) for path in paths if path.is_file())


def is_cloud_variable(name: str) -> bool:
    """Return True if the variable `name` can change a cloud's endpoint or credentials."""
    prefixes = ("AWS_", "CLAUDE_CODE_USE_", "ANTHROPIC_BEDROCK_", "ANTHROPIC_VERTEX_BASE_", "ANTHROPIC_FOUNDRY_")
    return name.startswith(prefixes)


def resolve_endpoint(
    cloud: Cloud, variables: Mapping[str, str], routes: RouteTable, port: int, find_profile_region: Callable[[], str]
) -> CloudEndpoint:
    """Return the endpoint of `cloud` that a client with `variables` would use. Raise CloudLaunchError if unknown.

    A base URL that already points to the proxy on `port`, as in a nested launch, is replaced by its route's endpoint,
    except that a region or resource in `variables` has priority over the route's.
    """
    from urllib.parse import urlsplit

    base_url = variables.get(cloud.base_url_variable, "")
    location = ""
    if base_url:
        validate_base_url(base_url, cloud.base_url_variable)
        url_parts = urlsplit(base_url)
        if not is_loopback(url_parts.hostname or ""):
            return CloudEndpoint(base_url)
        match = ROUTE_PATH_PATTERN.fullmatch(url_parts.path)
        route = routes.get_route(match[1]) if match else None
        if route and cloud.key in route.clouds:
            outer_endpoint = route.clouds[cloud.key]
            if outer_endpoint.base_url:
                return outer_endpoint
            location = outer_endpoint.location
        elif url_parts.port != port:
            return CloudEndpoint(base_url)
        elif match:
            raise SqueezrError(f"{cloud.base_url_variable} is a route that Squeezr no longer has; unset it")
    if cloud.is_aws:
        location = _find_aws_region(cloud, variables, lambda: find_profile_region() or location)
    elif cloud.key == "foundry":
        location = variables.get(FOUNDRY_RESOURCE_VARIABLE) or location
    if location and not _HOST_LABEL.fullmatch(location):
        raise CloudLaunchError(f"expected the name of a region or resource for {cloud.key}, got {location!r}")
    return CloudEndpoint(location=location)


def _find_aws_region(cloud: Cloud, variables: Mapping[str, str], find_profile_region: Callable[[], str]) -> str:
    """Return the region for unsigned requests. A signed request names its own."""
    endpoint_variables = [name for name in _AWS_ENDPOINT_VARIABLES if variables.get(name)]
    if _is_enabled(variables, "AWS_USE_FIPS_ENDPOINT"):
        endpoint_variables.append("AWS_USE_FIPS_ENDPOINT")
    if endpoint_variables:
        raise CloudLaunchError(
            f"{endpoint_variables[0]} may change its endpoint; set {cloud.base_url_variable} to that endpoint"
        )
    region = variables.get("AWS_REGION") or variables.get("AWS_DEFAULT_REGION") or find_profile_region()
    if cloud.needs_signature(variables) or variables.get(cloud.upstream_variable):
        return region
    if not region:
        raise CloudLaunchError("its AWS region is unknown; set AWS_REGION")
    if (variables.get(_SMALL_MODEL_REGION_VARIABLE) or region) != region:
        raise CloudLaunchError(f"{_SMALL_MODEL_REGION_VARIABLE} is a second region, and an unsigned request names none")
    return region


def build_redirect_variables(cloud_keys: Container[str], launch_config: LaunchConfig) -> dict[str, str]:
    """Return the variables that redirect `cloud_keys` to the launch's route. An empty one must be unset."""
    variables = {}
    for cloud in CLOUDS:
        if cloud.key in cloud_keys:
            variables[cloud.base_url_variable] = launch_config.get_provider_url(cloud.key)
    if "foundry" in cloud_keys:  # the SDK rejects a resource together with a base URL
        variables[FOUNDRY_RESOURCE_VARIABLE] = ""
    return variables


def _is_enabled(variables: Mapping[str, str], name: str) -> bool:
    return variables.get(name, "").strip().lower() in _TRUE_VALUES
