"""Sends a rejected HTTP request again without its new compaction or our cache TTL, before the client sees anything.

mitmproxy cannot send a second request in one flow, or stream a response from another source. So the retry uses a
client of its own, with mitmproxy's TLS settings and the flow's upstream proxy, and its response is buffered.
"""

import asyncio
import logging
import ssl
from collections.abc import Iterable
from dataclasses import replace

from mitmproxy import ctx, http

from squeezr_addons import rawjson
from squeezr_addons.addons.clouds import replace_aws_signature
from squeezr_addons.addons.context import get_flow_context, make_json_response
from squeezr_addons.addons.request_pipeline import decode_request_body
from squeezr_addons.addons.upstream_proxy import UpstreamProxy
from squeezr_addons.conversation.rewrite_states import REJECTION_STATUSES, Rejection
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.errors import SqueezrError
from squeezr_addons.loopback import is_own_account
from squeezr_addons.protocols import anthropic
from squeezr_addons.protocols.bodies import BodyTooLargeError, decode_content
from squeezr_addons.protocols.models import get_error_message
from squeezr_addons.protocols.registry import find_api
from squeezr_addons.tls.context import create_client_context

_CONNECT_TIMEOUT_SECONDS = 30
_READ_TIMEOUT_SECONDS = 3600
_MAX_ERROR_BYTES = 1 << 20
_HOP_BY_HOP_HEADERS = (b"connection", b"keep-alive", b"transfer-encoding", b"te", b"proxy-authorization")

logger = logging.getLogger(__name__)


class RejectionRetry:
    """Must run before `CacheBarrier`, which records the response that the client gets."""

    def __init__(self, upstream_proxy: UpstreamProxy | None) -> None:
        self._upstream_proxy = upstream_proxy

    async def response(self, flow: http.HTTPFlow) -> None:
        context = get_flow_context(flow)
        turn = context.turn
        if turn is None or flow.response is None or flow.response.status_code not in REJECTION_STATUSES:
            return
        rejection = Rejection(flow.response.status_code, _read_error_message(flow))
        retry_response = await self._retry_request(flow, turn, rejection)
        if retry_response is None:
            turn.record_rejection(rejection)
            return
        if context.cors_origin:
            for name in ("access-control-allow-origin", "access-control-expose-headers", "vary"):
                retry_response.headers[name] = flow.response.headers[name]
        retry_response.http_version = flow.response.http_version
        flow.response = retry_response

    async def _retry_request(self, flow: http.HTTPFlow, turn: Turn, rejection: Rejection) -> http.Response | None:
        """Return the first response to a retry that is no rejection, or None if there is none."""
        while await asyncio.to_thread(turn.prepare_retry, rejection):
            flow.request.content = await asyncio.to_thread(turn.render_body) or decode_request_body(flow)
            try:
                await replace_aws_signature(flow)
            except SqueezrError as error:
                logger.warning("a rejected request cannot be retried: %s", error)
                return None
            response = await _send_request(flow.request, await self._find_proxy(flow))
            if response.status_code not in REJECTION_STATUSES:
                return response
        return None

    async def _find_proxy(self, flow: http.HTTPFlow) -> UpstreamProxy | None:
        """Return the upstream proxy that `flow` went through. As there, only this OS account gets its credentials."""
        proxy = self._upstream_proxy
        if proxy is None or not flow.server_conn.via:
            return None
        client = flow.client_conn
        if proxy.authorization and not await asyncio.to_thread(
            is_own_account, client.peername[:2], client.sockname[:2]
        ):
            return replace(proxy, authorization="")
        return proxy


def _read_error_message(flow: http.HTTPFlow) -> str:
    """Return the message of the error in `flow.response`, or "" if it has none in the API's format."""
    assert flow.response
    content_encoding = flow.response.headers.get("content-encoding", "")
    try:
        event = rawjson.decode_json(
            decode_content(flow.response.raw_content or b"", content_encoding, _MAX_ERROR_BYTES)
        )
    except (ValueError, RecursionError, BodyTooLargeError):
        return ""
    if isinstance(event, list) and event:  # Gemini wraps the error of a streaming call in an array
        event = event[0]
    if not isinstance(event, dict):
        return ""
    return get_error_message(event) or str(event.get("detail") or event.get("message") or "")


async def _send_request(request: http.Request, upstream_proxy: UpstreamProxy | None) -> http.Response:
    """Return the upstream's response to `request` with its body still encoded, or a 502 if the connection fails."""
    import httpx2  # slow to import, and rarely needed

    proxy = None
    if upstream_proxy:
        authorization = upstream_proxy.authorization
        proxy = httpx2.Proxy(
            upstream_proxy.origin,
            headers={"proxy-authorization": authorization} if authorization else None,
            ssl_context=await asyncio.to_thread(_create_ssl_context) if upstream_proxy.scheme == "https" else None,
        )
    timeout = httpx2.Timeout(_READ_TIMEOUT_SECONDS, connect=_CONNECT_TIMEOUT_SECONDS)
    # Unlike a client, a transport adds no headers of its own.
    upstream_request = httpx2.Request(
        request.method,
        request.url,
        headers=_remove_hop_by_hop_headers(request.headers.fields),
        content=request.raw_content,
        extensions={"timeout": timeout.as_dict()},
    )
    try:
        ssl_context = await asyncio.to_thread(_create_ssl_context)
        async with httpx2.AsyncHTTPTransport(verify=ssl_context, proxy=proxy, trust_env=False) as transport:
            upstream_response = await transport.handle_async_request(upstream_request)
            body = b"".join([chunk async for chunk in upstream_response.aiter_raw()])
    except (httpx2.HTTPError, OSError) as error:
        reason = f"Squeezr: no answer from {request.host}:{request.port} to a retry ({type(error).__name__})"
        logger.warning("%s", reason)
        return make_json_response(502, (find_api(request.path) or anthropic.API).build_error_body(502, reason))
    response = http.Response.make(upstream_response.status_code)
    response.headers = http.Headers(_remove_hop_by_hop_headers(upstream_response.headers.raw))
    response.headers["content-length"] = str(len(body))
    response.raw_content = body
    return response


def _create_ssl_context() -> ssl.SSLContext:
    """Return a context that trusts what mitmproxy trusts for its upstream connections."""
    options = ctx.options
    context = create_client_context(options.ssl_verify_upstream_trusted_ca, options.ssl_verify_upstream_trusted_confdir)
    if options.ssl_insecure:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _remove_hop_by_hop_headers(fields: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in fields if name.lower() not in _HOP_BY_HOP_HEADERS]
