"""Determines the upstream, API, project and settings of each request.

A request goes where it would have gone without the proxy. Its content can never name an upstream.
"""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from mitmproxy import http
from mitmproxy.net.http import url
from mitmproxy.proxy.mode_specs import ReverseMode
from msgspec.structs import asdict, replace

from squeezr_addons.addons.clouds import detect_cloud, resolve_cloud_url
from squeezr_addons.addons.context import (
    CONTROL_PATH_PREFIX,
    FlowContext,
    NoUpstreamError,
    get_client_headers,
    get_flow_context,
    is_reverse_mode,
    reject_request,
)
from squeezr_addons.addons.lifecycle import PLACEHOLDER_ADDRESS
from squeezr_addons.addons.request_pipeline import decode_request_body
from squeezr_addons.clients.base import ROUTE_PATH_PATTERN
from squeezr_addons.clients.registry import CLIENTS_BY_NAME, find_client_by_headers
from squeezr_addons.config.schema import Settings, UpstreamSettings
from squeezr_addons.errors import SqueezrError
from squeezr_addons.protocols import registry
from squeezr_addons.protocols.bodies import BodyTooLargeError
from squeezr_addons.protocols.clouds import has_aws_signature
from squeezr_addons.services import Services
from squeezr_addons.store.tables import Route

PUBLIC_UPSTREAMS: dict[str, str] = {name: base_url for name, base_url in asdict(UpstreamSettings()).items() if base_url}

_PROVIDER_BY_HOST = {urlsplit(base_url).hostname: provider for provider, base_url in PUBLIC_UPSTREAMS.items()}
_CODEX_BACKEND_PATH = "/backend-api/codex"


@dataclass(frozen=True, slots=True)
class Destination:
    base_url: str
    path: str
    """The path and query, relative to `base_url`."""
    is_local: bool = False
    """The upstream is the user's own model server."""


class Routing:
    """Sets each request's upstream, and the route, settings and API in its context."""

    def __init__(self, services: Services) -> None:
        self._services = services

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        request = flow.request
        context = get_flow_context(flow)
        is_reverse = is_reverse_mode(flow)
        if flow.response or (is_reverse and request.path.startswith(CONTROL_PATH_PREFIX)):
            return
        if not context.is_routed:
            request.stream = True
            return
        try:
            destination = self._find_destination(flow, context)
        except SqueezrError as error:
            status = 404 if isinstance(error, NoUpstreamError) else 500
            reject_request(flow, status, str(error))
            return
        if destination:
            _set_destination(request, destination)
            context.is_local = destination.is_local
        # An AWS signature covers the body, and is replaced only on the way to a cloud.
        if request.method == "POST" and (context.cloud or not has_aws_signature(get_client_headers(flow))):
            context.api = registry.find_api(request.path)
        if not context.api and not is_reverse:  # for example, an upload to an intercepted host
            request.stream = True

    def _find_destination(self, flow: http.HTTPFlow, context: FlowContext) -> Destination | None:
        request = flow.request
        mode = flow.client_conn.proxy_mode
        if not isinstance(mode, ReverseMode):
            load_flow_settings(self._services, context)
            return resolve_intercepted_destination(request.host, request.path, context.settings)
        headers = get_client_headers(flow)
        provider_name = self._load_route(request, context)
        load_flow_settings(self._services, context)
        route = context.route
        upstreams = context.settings.upstreams
        has_route_upstream = any(route.upstreams.values())
        if provider_name in route.clouds:
            context.cloud = provider_name
        elif mode.address == PLACEHOLDER_ADDRESS and not has_route_upstream and not provider_name:
            is_known = bool(route.id) or _has_dummy_keys(headers, context.settings)
            context.cloud = detect_cloud(request.path, headers, upstreams, has_known_provider=is_known)
        if context.cloud:
            endpoint = route.clouds.get(context.cloud)
            return Destination(*resolve_cloud_url(context.cloud, endpoint, request.path, headers, upstreams))
        if mode.address != PLACEHOLDER_ADDRESS and not has_route_upstream:
            # Stock mitmdump was started with its own reverse target.
            return Destination(f"{mode.scheme}://{url.hostport(mode.scheme, *mode.address)}", request.path)
        return resolve_destination(request.path, headers, context.route, provider_name, context.settings)

    def _load_route(self, request: http.Request, context: FlowContext) -> str:
        """Set `context.route` from the path's route prefix and strip it. Return the provider that it names, if any."""
        match = ROUTE_PATH_PATTERN.fullmatch(request.path)
        if not match:
            return ""
        route = self._services.store.routes.get_route(match[1])
        if route is None:
            raise NoUpstreamError("this route is unknown or has expired; launch the client through Squeezr again")
        context.route = route
        request.path = f"/{match[3]}"
        return match[2] or ""


class ProjectDetection:
    """Finds the project of a request that has no route, or whose route serves all projects, as those of setup do.

    Clients send their working directory to the model. Trusting it is safe, because a project's settings file can
    only tune compression.
    """

    def __init__(self, services: Services) -> None:
        self._services = services

    async def request(self, flow: http.HTTPFlow) -> None:
        context = get_flow_context(flow)
        if flow.response or not context.api or context.route.project:
            return
        with suppress(BodyTooLargeError, ValueError):  # the request pipeline reports these
            if "content-encoding" in flow.request.headers:
                await asyncio.to_thread(decode_request_body, flow)  # the flow caches the result
            self._detect_project(flow, decode_request_body(flow))

    def websocket_message(self, flow: http.HTTPFlow) -> None:
        assert flow.websocket
        message = flow.websocket.messages[-1]
        if message.from_client:
            self._detect_project(flow, message.content)

    def _detect_project(self, flow: http.HTTPFlow, body: bytes) -> None:
        context = get_flow_context(flow)
        route = context.route
        client = CLIENTS_BY_NAME.get(route.client) or find_client_by_headers(get_client_headers(flow))
        if route.project or client is None:
            return
        try:
            directory = client.find_working_directory(body)
        except ValueError:  # the directory has an invalid escape
            return
        if directory and os.path.isdir(directory):
            context.route = replace(route, project=directory)
            context.settings = self._services.settings.get_settings(Path(directory), route.variables)


def load_flow_settings(services: Services, context: FlowContext) -> None:
    """Store in `context` the settings for its route, and the current runtime overrides."""
    route = context.route
    context.overrides = services.store.overrides.get_overrides()
    context.settings = services.settings.get_settings(Path(route.project) if route.project else None, route.variables)


def resolve_destination(
    path: str, headers: Mapping[str, str], route: Route, provider_name: str, settings: Settings
) -> Destination:
    """Return the destination of a request to the base URL listener, or raise NoUpstreamError.

    `provider_name` is the provider named in the route's URL, or an empty string.
    """
    route_provider = _get_route_provider(route, provider_name)
    provider = route_provider or registry.detect_provider(path, headers)
    if provider is None:
        raise NoUpstreamError(f"cannot tell which provider {path.partition('?')[0]} is meant for")
    keys = registry.get_api_keys(headers)
    is_local = _has_dummy_keys(headers, settings) or provider == "local"
    route_upstream = route.upstreams.get(provider)
    if route_upstream:
        if provider == "openai":
            path = _strip_duplicate_version(route_upstream, path)
        return Destination(route_upstream, path, is_local)
    if provider == "openai" and registry.is_chatgpt_login(headers):
        return Destination(settings.upstreams.chatgpt, _CODEX_BACKEND_PATH + path.removeprefix("/v1"))

    base_url = getattr(settings.upstreams, provider, "")
    path = _add_version_prefix(provider, path)
    # Unless a route names the provider, the request may be for any server that implements this API.
    is_ambiguous = not route_provider and base_url == PUBLIC_UPSTREAMS.get(provider)
    if is_local or (is_ambiguous and provider == "openai" and not keys):
        if not settings.local.enabled:
            raise NoUpstreamError("this request is meant for a local model server, and [local] enabled is false")
        local_url = settings.local.upstream_url
        return Destination(local_url, _strip_duplicate_version(local_url, path), is_local=True)
    query_keys = parse_qs(path.partition("?")[2]).get("key", [])
    if is_ambiguous and not all(registry.is_key_issued_by(provider, key) for key in (*keys, *query_keys)):
        raise NoUpstreamError(
            f"this key is not one of {urlsplit(base_url).hostname}'s, so it was not sent there. Launch the client"
            f" with `squeezr run --`, or set SQUEEZR_{provider.upper()}_UPSTREAM to the service that it belongs to"
        )
    return Destination(base_url, _strip_duplicate_version(base_url, path))


def resolve_intercepted_destination(host: str, path: str, settings: Settings) -> Destination | None:
    """Return the configured replacement for the provider at `host`, or None to connect to `host` itself."""
    provider = _PROVIDER_BY_HOST.get(host.lower())
    if not provider:
        return None
    base_url = getattr(settings.upstreams, provider)
    if base_url == PUBLIC_UPSTREAMS[provider]:
        return None
    return Destination(base_url, _strip_duplicate_version(base_url, path))


def _has_dummy_keys(headers: Mapping[str, str], settings: Settings) -> bool:
    keys = registry.get_api_keys(headers)
    return bool(keys) and all(key.lower() in map(str.lower, settings.local.dummy_keys) for key in keys)


def _get_route_provider(route: Route, provider_name: str) -> str:
    """Return `provider_name` if given, else the only provider of `route`, else an empty string."""
    if provider_name:
        if provider_name not in route.upstreams:
            raise NoUpstreamError(f"this route has no provider {provider_name!r}")
        return provider_name
    if len(route.upstreams) == 1:
        return next(iter(route.upstreams))
    return ""


def _add_version_prefix(provider: str, path: str) -> str:
    """Return `path` with the API version, which some clients expect to be part of the base URL."""
    if provider == "gemini" and path.startswith("/models"):
        return f"/v1beta{path}"
    if path.startswith(("/messages", "/models")) or (provider == "openai" and not path.startswith("/v1/")):
        return f"/v1{path}"
    return path


def _strip_duplicate_version(base_url: str, path: str) -> str:
    """Return `path` without its leading `/v1` if `base_url` ends with it."""
    if base_url.rstrip("/").endswith("/v1") and path.startswith("/v1/"):
        return path.removeprefix("/v1")
    return path


def _set_destination(request: http.Request, destination: Destination) -> None:
    base = urlsplit(destination.base_url)
    request.scheme = base.scheme
    request.host = base.hostname or ""
    request.port = base.port or url.default_port(base.scheme) or 0
    request.path = base.path.rstrip("/") + destination.path
    request.authority = ""
    request.host_header = base.netloc
