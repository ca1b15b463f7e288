"""The per-flow state that the addons share, and the responses that Squeezr generates itself."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from mitmproxy import ctx, http
from mitmproxy.net.http import http1
from mitmproxy.proxy.mode_specs import ReverseMode

from squeezr_addons import rawjson
from squeezr_addons.config.schema import Settings
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.errors import SqueezrError
from squeezr_addons.protocols import anthropic
from squeezr_addons.protocols.clouds import API_BY_CLOUD, BEDROCK_API
from squeezr_addons.protocols.models import Api, ModelResponse, Request
from squeezr_addons.protocols.registry import find_api
from squeezr_addons.rawjson import Json
from squeezr_addons.store.tables import Overrides, Route

CONTROL_PATH_PREFIX = "/squeezr/"

_AFTER_RESPONSE_DELAY_SECONDS = 0.001
_AWS_ERROR_TYPES = {
    400: "ValidationException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    413: "ValidationException",
}


class NoUpstreamError(SqueezrError):
    pass


@dataclass(slots=True)
class FlowContext:
    route: Route = field(default_factory=Route)
    settings: Settings = field(default_factory=Settings)
    """The configured settings. `resolve_policy` applies `overrides` to them."""
    overrides: Overrides = field(default_factory=Overrides)
    api: Api | None = None
    """The API of a model call, and None for any other request."""
    is_routed: bool = False
    """The request is for a model provider, and not merely passing through the intercepting proxy."""
    is_local: bool = False
    """The upstream is the user's own model server."""
    cloud: str = ""
    """The cloud that a request to the base URL listener is for, if any."""
    cors_origin: str = ""
    """The request's origin, if `proxy.cors_origins` lists it."""
    client_headers: dict[str, str] | None = None
    """The result of `get_client_headers`."""
    decoded_body: bytes | None = None
    """The client's request body, once `decode_request_body` has decoded it."""
    request: Request | None = None
    turn: Turn | None = None
    response: ModelResponse | None = None
    is_rejected: bool = False
    """Squeezr has responded with an error, so the request is not forwarded."""


# Not stored in `flow.metadata`, which mitmweb must be able to copy and serialize.
_contexts: WeakKeyDictionary[http.HTTPFlow, FlowContext] = WeakKeyDictionary()


def get_flow_context(flow: http.HTTPFlow) -> FlowContext:
    """Return the context of `flow`, creating it on first use."""
    context = _contexts.get(flow)
    if context is None:
        context = FlowContext()
        _contexts[flow] = context
    return context


def get_client_headers(flow: http.HTTPFlow) -> Mapping[str, str]:
    """Return the request's headers by lower-case name, as they were at the first call.

    mitmproxy's own mapping scans all headers for each lookup, and a model call needs about 50 lookups.
    """
    context = get_flow_context(flow)
    if context.client_headers is None:
        headers: dict[str, str] = {}
        for raw_name, raw_value in flow.request.headers.fields:
            name = raw_name.lower().decode(errors="surrogateescape")
            value = raw_value.decode(errors="surrogateescape")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        context.client_headers = headers
    return context.client_headers


def discard_flow_context(flow: http.HTTPFlow) -> None:
    if flow.websocket is None:  # a WebSocket's model calls follow its HTTP response
        _contexts.pop(flow, None)


def is_reverse_mode(flow: http.HTTPFlow) -> bool:
    """Return True if `flow` arrived on the base URL listener, and False for the intercepting proxy."""
    return isinstance(flow.client_conn.proxy_mode, ReverseMode)


def is_mitmweb() -> bool:
    return bool(ctx.master.addons.get("view"))


def call_after_response(callback: Callable[[], object]) -> None:
    """Schedule `callback` for after the response has been written.

    mitmproxy writes the last bytes a few event loop iterations after the `response` hook, so `call_soon` is too early.
    """
    asyncio.get_running_loop().call_later(_AFTER_RESPONSE_DELAY_SECONDS, callback)


def make_json_response(status: int, body: Json) -> http.Response:
    return http.Response.make(status, rawjson.encode_json(body), {"content-type": "application/json"})


def reject_request(flow: http.HTTPFlow, status: int, reason: str) -> None:
    """Set `flow.response` to an error in the format of the API that was called."""
    context = get_flow_context(flow)
    api = API_BY_CLOUD.get(context.cloud) or find_api(flow.request.path) or anthropic.API
    flow.response = make_json_response(status, api.build_error_body(status, f"Squeezr: {reason}"))
    if api is BEDROCK_API:
        flow.response.headers["x-amzn-errortype"] = _AWS_ERROR_TYPES.get(status, "InternalServerException")
    context.is_rejected = True


def reject_request_immediately(flow: http.HTTPFlow, status: int, reason: str) -> None:
    """Write an error directly to the client, where mitmproxy would wait for the body or send its own HTML page.

    The caller must then kill `flow`, so that nothing more is written.
    """
    reject_request(flow, status, reason)
    assert flow.response
    flow.response.headers["connection"] = "close"
    handler = ctx.master.addons.get("proxyserver").connections.get(flow.client_conn.id)
    transport = handler and handler.transports.get(flow.client_conn)
    if transport and transport.writer and not flow.request.is_http2:
        transport.writer.write(http1.assemble_response(flow.response))
