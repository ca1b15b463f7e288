"""Checks the host, origin and size of each request, and limits the number of connections."""

import sys
from contextlib import suppress

from mitmproxy import addonmanager, connection, ctx, http
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers.http import HttpStream
from mitmproxy.proxy.mode_specs import ReverseMode

from squeezr_addons.addons.context import (
    CONTROL_PATH_PREFIX,
    get_flow_context,
    is_reverse_mode,
    reject_request,
    reject_request_immediately,
)
from squeezr_addons.loopback import get_rejection_reason
from squeezr_addons.protocols.registry import find_api
from squeezr_addons.services import Services

MAX_BODY_BYTES = 64 << 20
BODY_TOO_LARGE_MESSAGE = "the request is larger than the limit of 64 MB"

_MAX_CONTENT_LENGTH_DIGITS = 18
# The highest soft limit that every version of macOS accepts.
_MAX_DESCRIPTORS = 10_240
_RESERVED_DESCRIPTORS = 64
# One for the client, and one for its upstream.
_DESCRIPTORS_PER_CONNECTION = 2


class Cors:
    """Allows the origins in `proxy.cors_origins` to call the model APIs, but not `/squeezr/*`."""

    def __init__(self, services: Services) -> None:
        self._services = services

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        request = flow.request
        origin = request.headers.get("origin")
        if not origin or request.path.startswith(CONTROL_PATH_PREFIX):
            return
        if not self._is_allowed_origin(origin) or not is_reverse_mode(flow):
            return
        get_flow_context(flow).cors_origin = origin
        requested_method = request.headers.get("access-control-request-method")
        if request.method == "OPTIONS" and requested_method:
            preflight_headers = {
                "access-control-allow-methods": requested_method,
                "access-control-allow-headers": request.headers.get("access-control-request-headers", ""),
                "access-control-allow-private-network": "true",
            }
            flow.response = http.Response.make(204, headers=preflight_headers)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        origin = get_flow_context(flow).cors_origin
        if flow.response and origin:
            flow.response.headers["access-control-allow-origin"] = origin
            flow.response.headers.setdefault("access-control-expose-headers", "*")
            flow.response.headers.add("vary", "origin")

    def _is_allowed_origin(self, origin: str) -> bool:
        allowed_origins = self._services.settings.get_settings().proxy.cors_origins
        return any(origin.lower() == allowed.lower().rstrip("/") for allowed in allowed_origins)


class AccessControl:
    """Rejects requests that exceed `MAX_BODY_BYTES` or do not come from a program on this host."""

    def __init__(self, services: Services) -> None:
        self._intercepted_hosts = {host.lower() for host in services.settings.get_settings().proxy.intercept_hosts}
        self._flow_ids_to_kill: set[str] = set()

    def load(self, loader: addonmanager.Loader) -> None:
        HttpStream.check_body_size = _check_buffered_body_size  # type: ignore[method-assign,assignment]

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        request = flow.request
        context = get_flow_context(flow)
        is_reverse = is_reverse_mode(flow)
        is_intercepted = request.scheme == "https" and request.host.lower() in self._intercepted_hosts
        context.is_routed = is_reverse or is_intercepted
        has_size_limit = is_reverse or (is_intercepted and find_api(request.path) is not None)
        if has_size_limit and _get_content_length(request) > MAX_BODY_BYTES:
            request.headers.pop("expect", None)
            self._reject_before_body(flow, 413, BODY_TOO_LARGE_MESSAGE)
        elif is_reverse:
            _reject_nonlocal_request(flow, context.cors_origin)
        elif request.port == flow.client_conn.sockname[1]:
            reject_request(flow, 403, "this port is a proxy, for HTTPS_PROXY; it has no pages and is no base URL")

    def request(self, flow: http.HTTPFlow) -> None:
        if flow.id in self._flow_ids_to_kill:
            self._kill_flow(flow)
        elif len(flow.request.raw_content or b"") > MAX_BODY_BYTES:
            reject_request(flow, 413, BODY_TOO_LARGE_MESSAGE)

    def error(self, flow: http.HTTPFlow) -> None:
        assert flow.error
        request = flow.request
        if flow.response is None and flow.client_conn.connected and not get_flow_context(flow).is_rejected:
            if "body_size_limit" in flow.error.msg:
                self._reject_before_body(flow, 413, BODY_TOO_LARGE_MESSAGE)
            elif request.raw_content is not None:
                self._reject_before_body(flow, 502, f"no answer from {request.host}:{request.port}: {flow.error.msg}")
        if flow.id in self._flow_ids_to_kill:
            self._kill_flow(flow)

    def _reject_before_body(self, flow: http.HTTPFlow, status: int, reason: str) -> None:
        if flow.client_conn.tls:  # only mitmproxy can write to a TLS connection, and its error page gives the reason
            reject_request(flow, status, reason)
            return
        reject_request_immediately(flow, status, reason)
        self._flow_ids_to_kill.add(flow.id)

    def _kill_flow(self, flow: http.HTTPFlow) -> None:
        self._flow_ids_to_kill.discard(flow.id)
        if flow.killable:
            flow.kill()


class ConnectionLimit:
    """Keeps the connections within the file descriptor limit. Past it, the longest idle connection is closed.

    If none is idle, the new connection is closed, so that its client fails at once.
    """

    def __init__(self) -> None:
        descriptor_count = _raise_descriptor_limit() - _RESERVED_DESCRIPTORS
        self._max_connections = max(1, descriptor_count // _DESCRIPTORS_PER_CONNECTION)
        self._client_ids: set[str] = set()
        self._idle_clients: dict[str, connection.Client] = {}
        """The connections that are between two requests, by id, longest idle first."""

    async def client_connected(self, client: connection.Client) -> None:
        is_full = len(self._client_ids) >= self._max_connections
        if is_full and not self._idle_clients:
            client.error = f"all {self._max_connections} connections are in use"
            return
        self._client_ids.add(client.id)
        if is_full:
            idle_client = next(iter(self._idle_clients.values()))
            self.client_disconnected(idle_client)
            handler = ctx.master.addons.get("proxyserver").connections.get(idle_client.id)
            if handler:
                await handler.on_timeout()

    def client_disconnected(self, client: connection.Client) -> None:
        self._client_ids.discard(client.id)
        self._idle_clients.pop(client.id, None)

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        self._idle_clients.pop(flow.client_conn.id, None)

    def response(self, flow: http.HTTPFlow) -> None:
        if flow.websocket is None and flow.client_conn.id in self._client_ids:
            self._idle_clients[flow.client_conn.id] = flow.client_conn


def _raise_descriptor_limit() -> int:
    """Raise this process's soft limit on open files as far as is allowed and useful, and return it."""
    if sys.platform == "win32":
        return _MAX_DESCRIPTORS
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY:
        return _MAX_DESCRIPTORS
    new_limit = _MAX_DESCRIPTORS if hard_limit == resource.RLIM_INFINITY else min(hard_limit, _MAX_DESCRIPTORS)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, new_limit), hard_limit))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


_check_body_size = HttpStream.check_body_size


def _check_buffered_body_size(stream: HttpStream, request: bool) -> CommandGenerator[bool]:
    """Apply mitmproxy's `body_size_limit` only to bodies that are held in memory. Return True if it is exceeded.

    mitmproxy also applies it to the declared length of a streamed body, and has no option to exempt those.
    """
    if request:
        is_buffered = bool(stream.request_body_buf) or isinstance(stream.context.client.proxy_mode, ReverseMode)
    else:
        is_buffered = bool(stream.response_body_buf)
    if not is_buffered:
        return False
    return (yield from _check_body_size(stream, request))


def _get_content_length(request: http.Request) -> int:
    """Return the declared body size, or 0 if it is absent or invalid."""
    value = request.headers.get("content-length", "")
    if not value.isdecimal():
        return 0
    return int(value[:_MAX_CONTENT_LENGTH_DIGITS])


def _reject_nonlocal_request(flow: http.HTTPFlow, cors_origin: str) -> None:
    """Reject `flow` unless it comes from a local program. With a `cors_origin`, only its host is checked."""
    request = flow.request
    headers = {} if cors_origin else request.headers
    is_control_path = request.path.startswith(CONTROL_PATH_PREFIX)
    reason = get_rejection_reason(request.host_header or "", headers, allow_navigation=is_control_path)
    if reason:
        reject_request(flow, 403, reason)
