"""Refreshes the prompt cache of idle conversations, if `keep_warm.enabled` is set. API keys only."""

import asyncio
import logging
from dataclasses import dataclass, field
from itertools import chain

from mitmproxy import ctx, http

from squeezr_addons.accounting.keepalive import KeepaliveEntry, KeepaliveScheduler
from squeezr_addons.accounting.models import Record
from squeezr_addons.addons.context import get_flow_context
from squeezr_addons.addons.upstream_proxy import UpstreamProxy
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.errors import SqueezrError
from squeezr_addons.protocols import anthropic
from squeezr_addons.protocols.bodies import BodyTooLargeError, EventReader
from squeezr_addons.protocols.models import Usage
from squeezr_addons.protocols.registry import PARSE_ERRORS, find_api, is_subscription
from squeezr_addons.services import Services
from squeezr_addons.tls.context import create_client_context

_POLL_INTERVAL_SECONDS = 2
_TIMEOUT_SECONDS = 30
# These describe one message or connection, so a keepalive request does not copy them.
_EXCLUDED_HEADERS = (
    "content-length",
    "content-encoding",
    "accept-encoding",
    "transfer-encoding",
    "connection",
    "expect",
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _ForwardedRequest:
    """A request as it was sent upstream, and the proxy that it went through. Both contain credentials."""

    request: http.Request = field(repr=False)
    proxy: UpstreamProxy | None = field(repr=False)


class CacheKeepalive:
    def __init__(self, services: Services, upstream_proxy: UpstreamProxy | None) -> None:
        self._services = services
        self._upstream_proxy = upstream_proxy
        self._scheduler: KeepaliveScheduler[_ForwardedRequest] = KeepaliveScheduler(services.store, services.recorder)
        self._poll_task: asyncio.Task[None] | None = None

    def request(self, flow: http.HTTPFlow) -> None:
        if not self._scheduler:
            return
        turn = get_flow_context(flow).turn
        if turn and turn.history.conversation_key:
            self._scheduler.remove_entry(_get_agent_key(flow, turn))

    def done(self) -> None:
        if self._poll_task:
            self._poll_task.cancel()

    def schedule_keepalive(self, flow: http.HTTPFlow, turn: Turn, record: Record) -> None:
        """Schedule keepalives for the call in `flow`, if it is a successful Messages API call with an API key."""
        if not turn.policy.settings.keep_warm.enabled or find_api(flow.request.path) is not anthropic.API:
            return
        headers = flow.request.headers
        if "x-api-key" in headers and not is_subscription(headers) and record.status == 200:
            proxy = self._upstream_proxy if flow.server_conn.via else None
            forwarded = _ForwardedRequest(flow.request.copy(), proxy)
            self._scheduler.add_entry(_get_agent_key(flow, turn), forwarded, turn, record)
        if self._scheduler and (self._poll_task is None or self._poll_task.done()):
            self._poll_task = asyncio.create_task(self._poll_scheduler())

    async def send_due_keepalives(self) -> None:
        due_entries = self._scheduler.claim_due_entries(self._services.settings.get_settings())
        await asyncio.gather(*map(self._refresh_entry, due_entries))

    async def _poll_scheduler(self) -> None:
        while self._scheduler:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            try:
                await self.send_due_keepalives()
            except SqueezrError as error:
                logger.error("%s. Cache keepalives are suspended until this is fixed.", error)

    async def _refresh_entry(self, entry: KeepaliveEntry[_ForwardedRequest]) -> None:
        usage = await asyncio.to_thread(_send_keepalive, entry.request, ctx.options.ssl_verify_upstream_trusted_ca)
        self._scheduler.record_response(entry, usage)


def _get_agent_key(flow: http.HTTPFlow, turn: Turn) -> object:
    """Return the scheduler key of the agent that sent `flow`.

    An agent has one live conversation, so a new request replaces the entry for a compacted, cleared or rewound one.
    """
    headers = flow.request.headers
    route = get_flow_context(flow).route
    launch_id = route.id if route.project else ""  # all terminals share a route that `setup` created
    session_id = launch_id or headers.get("x-claude-code-session-id")
    if session_id:
        return session_id, headers.get("x-claude-code-agent-id"), turn.request.model
    return turn.history.prefix_hashes[0], turn.request.model


def _send_keepalive(forwarded: _ForwardedRequest, ca_bundle_path: str | None) -> Usage | None:
    """Resend `forwarded` as a keepalive. Return the usage that the provider billed, or None if it is unknown."""
    import httpx2

    request = forwarded.request
    proxy = None
    if forwarded.proxy:
        authorization = forwarded.proxy.authorization
        proxy_headers = {"proxy-authorization": authorization} if authorization else None
        proxy = httpx2.Proxy(forwarded.proxy.origin, headers=proxy_headers)
    headers = [
        (name, value) for name, value in request.headers.fields if name.decode().lower() not in _EXCLUDED_HEADERS
    ]
    try:
        body = anthropic.build_keepalive_body(request.content or b"")
        if body is None:
            return Usage()
        verify = create_client_context(ca_bundle_path) if ca_bundle_path else True
        with (
            httpx2.Client(proxy=proxy, verify=verify, trust_env=False, timeout=_TIMEOUT_SECONDS) as client,
            client.stream("POST", request.url, content=body, headers=headers) as response,
        ):
            if response.status_code != 200:
                logger.warning("a cache keepalive returned status %d, so that cache will expire", response.status_code)
                return Usage()
            reader = EventReader("application/json", response.headers.get("content-encoding", ""))
            events = [event for chunk in chain(response.iter_raw(), [b""]) for event in reader.feed_chunk(chunk)]
        model_response = anthropic.API.create_response()
        for event in events:
            model_response.read_event(event)
    except (httpx2.HTTPError, OSError, BodyTooLargeError, *PARSE_ERRORS) as error:
        logger.warning("a cache keepalive failed (%s), so that cache will expire", type(error).__name__)
        if isinstance(error, httpx2.ConnectError | OSError):  # the request was never sent
            return Usage()
        return None
    return model_response.usage if model_response.usage.prompt_tokens else None
