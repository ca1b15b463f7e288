"""The gateway's Streamable HTTP server. It serves every path of one loopback port, by default to one OS account."""

import asyncio
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager

import uvicorn
from mcp.shared.inbound import ERROR_CODE_HTTP_STATUS, InboundLadderRejection, classify_inbound_request
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from squeezr_addons.errors import SqueezrError
from squeezr_addons.gateway.jsonrpc import (
    CLIENT_INFO_KEY,
    INVALID_PARAMS,
    INVALID_REQUEST,
    MAX_MESSAGE_BYTES,
    SESSION_HEADER,
    TOO_LARGE_TEXT,
    BackgroundTasks,
    Message,
    RpcError,
    as_object,
    parse_batch,
)
from squeezr_addons.gateway.services import GatewayServices
from squeezr_addons.gateway.session import Session
from squeezr_addons.loopback import get_rejection_reason, is_own_account
from squeezr_addons.store.store import run_cleanup_loop

type Outbox = asyncio.Queue[Message | None]
"""Messages for the client. None ends the stream."""

MAX_SESSIONS = 32
IDLE_TIMEOUT_SECONDS = 1800

_MAX_UNREAD_MESSAGES = 256
_HEARTBEAT_SECONDS = 15
_OTHER_ACCOUNT_MESSAGE = (
    "this gateway serves only the account that runs it, unless other_accounts is set under [gateway]"
)


async def serve_http(services: GatewayServices, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve on 127.0.0.1:`port` until shutdown. `on_ready` receives the URL once the port is listening."""
    # asyncio sets TCP_NODELAY only on sockets that were created with IPPROTO_TCP.
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(("127.0.0.1", port))
            listener.listen()
        except OSError as error:
            raise SqueezrError(f"cannot listen on 127.0.0.1:{port}: {error.strerror}; try --port") from None
        sessions = HttpSessionManager(services)
        config = uvicorn.Config(
            GatewayApp(sessions),
            http=H11Protocol if services.config.other_accounts else _AccountCheckProtocol,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=3600,
        )
        background_tasks = BackgroundTasks()
        background_tasks.start_task(run_cleanup_loop(services.store.retention, services.settings))
        background_tasks.start_task(sessions.expire_idle_sessions())
        on_ready(f"http://127.0.0.1:{port}/mcp")
        await _UvicornServer(config, sessions).serve([listener])
        await background_tasks.stop_tasks()


class HttpSession:
    """A `Session` with its id, its activity, and the outbox of its GET stream."""

    def __init__(self, services: GatewayServices, session_id: str) -> None:
        self.session_id = session_id
        self.outbox: Outbox = asyncio.Queue()
        self.session = Session(services, self._enqueue_message)
        self.active_request_count = 0
        self.last_used_time = time.monotonic()

    @property
    def is_idle(self) -> bool:
        return self.active_request_count == 0

    @contextmanager
    def track_request(self) -> Iterator[None]:
        self.active_request_count += 1
        try:
            yield
        finally:
            self.active_request_count -= 1
            self.last_used_time = time.monotonic()

    def _enqueue_message(self, message: Message) -> None:
        # The client may never open its GET stream, so the oldest message is dropped.
        if self.outbox.qsize() >= _MAX_UNREAD_MESSAGES:
            self.outbox.get_nowait()
        self.outbox.put_nowait(message)


class HttpSessionManager:
    """The open sessions. Each has its own upstream servers, so that no client sees another's state."""

    def __init__(self, services: GatewayServices) -> None:
        self._services = services
        self._sessions: dict[str, HttpSession] = {}

    def get_session(self, session_id: str) -> HttpSession | None:
        return self._sessions.get(session_id)

    async def create_session(self, session_id: str = "") -> HttpSession:
        """Return a new session. At `MAX_SESSIONS`, close the least recently used idle one, or raise `RpcError`."""
        idle_sessions = [session for session in self._sessions.values() if session.is_idle]
        is_full = len(self._sessions) >= MAX_SESSIONS
        if is_full and not idle_sessions:
            raise RpcError(f"the gateway already serves its limit of {MAX_SESSIONS} clients")
        new_session = HttpSession(self._services, session_id or secrets.token_urlsafe())
        self._sessions[new_session.session_id] = new_session
        if is_full:
            await self.close_session(min(idle_sessions, key=lambda session: session.last_used_time))
        return new_session

    async def get_implicit_session(self, message: Message) -> HttpSession:
        """Return the session for a `message` without a session header. Such messages are grouped by client name."""
        client_name = as_object(message.meta.get(CLIENT_INFO_KEY)).get("name")
        # No header value can contain a newline, so no client can send this id.
        session_id = f"\n{message.is_stateless} {client_name}"
        return self._sessions.get(session_id) or await self.create_session(session_id)

    async def close_probe_session(self, session: HttpSession) -> None:
        """Close `session` if its `server/discover` was rejected.

        The client then opens another session with `initialize`, and this one's servers would keep running.
        """
        if self._services.needs_handshake and session.is_idle:
            await self.close_session(session)

    async def close_session(self, session: HttpSession) -> None:
        self._sessions.pop(session.session_id, None)
        await session.session.close()
        for _ in range(session.active_request_count):
            session.outbox.put_nowait(None)

    async def expire_idle_sessions(self) -> None:
        """Periodically close the sessions that were idle for `IDLE_TIMEOUT_SECONDS`. Runs until cancelled."""
        while True:
            await asyncio.sleep(IDLE_TIMEOUT_SECONDS / 10)
            for session in list(self._sessions.values()):
                if session.is_idle and time.monotonic() - session.last_used_time > IDLE_TIMEOUT_SECONDS:
                    await self.close_session(session)

    async def close_all_sessions(self) -> None:
        await asyncio.gather(*map(self.close_session, list(self._sessions.values())))


class _HttpError(Exception):
    def __init__(self, status_code: int, reason: str) -> None:
        super().__init__(reason)
        self.status_code = status_code


class GatewayApp:
    """The ASGI app."""

    def __init__(self, sessions: HttpSessionManager) -> None:
        self._sessions = sessions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._handle_request(Request(scope, receive), send)
        except RpcError as error:
            response = _build_json_response(error.to_response(), ERROR_CODE_HTTP_STATUS.get(error.code, 503))
            await response(scope, receive, send)
        except _HttpError as error:
            response = _build_error_response(error.status_code, str(error))
            await response(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _handle_request(self, request: Request, send: Send) -> None:
        rejection_reason = get_rejection_reason(request.headers.get("host", ""), request.headers)
        if rejection_reason:
            raise _HttpError(403, rejection_reason)
        if request.url.path.startswith("/.well-known/"):
            raise _HttpError(404, "this gateway needs no sign-in")
        if request.method == "POST":
            await self._handle_post(request, send)
            return
        if request.method not in ("GET", "DELETE") or SESSION_HEADER not in request.headers:
            raise _HttpError(405, "this is an MCP server; POST a JSON-RPC message to it")
        session = self._require_session(request)
        if request.method == "DELETE":
            await self._sessions.close_session(session)
            await Response(status_code=200)(request.scope, request.receive, send)
            return
        with session.track_request():
            response = _build_sse_response(_generate_sse_events(session.outbox), {})
            await response(request.scope, request.receive, send)

    async def _handle_post(self, request: Request, send: Send) -> None:
        messages = parse_batch(await _read_body(request))
        first_message = messages[0]
        rejection = _validate_stateless_request(first_message, request)
        if rejection:
            await _build_json_response(rejection, 400)(request.scope, request.receive, send)
            return

        session = await self._select_session(request, first_message)
        outbox: Outbox = asyncio.Queue()
        tasks = []
        for message in messages:
            task = session.session.handle_message(message, outbox.put_nowait)
            if task:
                tasks.append(task)
        if not tasks:
            await Response(status_code=202)(request.scope, request.receive, send)
            return

        asyncio.gather(*tasks, return_exceptions=True).add_done_callback(lambda _: outbox.put_nowait(None))
        headers = {SESSION_HEADER: session.session_id} if first_message.method == "initialize" else {}
        with session.track_request():
            await _send_response(request, send, outbox, headers, first_message, is_single_request=len(tasks) == 1)
        if first_message.is_stateless:
            # A stateless client cancels a request by disconnecting.
            tasks[0].cancel()
        if first_message.method == "server/discover":
            await self._sessions.close_probe_session(session)

    async def _select_session(self, request: Request, message: Message) -> HttpSession:
        if message.method == "initialize":
            return await self._sessions.create_session()
        if SESSION_HEADER in request.headers:
            return self._require_session(request)
        return await self._sessions.get_implicit_session(message)

    def _require_session(self, request: Request) -> HttpSession:
        session = self._sessions.get_session(request.headers[SESSION_HEADER])
        if not session:
            raise _HttpError(404, "this session has ended; send `initialize` again")
        return session


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_MESSAGE_BYTES:
            raise _HttpError(413, f"the request is {TOO_LARGE_TEXT}")
    return bytes(body)


def _validate_stateless_request(message: Message, request: Request) -> Message | None:
    """Return an error response if `message` is a stateless request with an invalid envelope or invalid headers."""
    if not (message.is_stateless and message.is_request):
        return None
    outcome = classify_inbound_request({"method": message.method, "params": message.params}, headers=request.headers)
    if not isinstance(outcome, InboundLadderRejection):
        return None
    return RpcError(outcome.message, outcome.code, outcome.data).to_response().with_id(message.id)


async def _send_response(
    request: Request,
    send: Send,
    outbox: Outbox,
    headers: dict[str, str],
    rpc_request: Message,
    *,
    is_single_request: bool,
) -> None:
    """Send plain JSON if the first message in `outbox` is the response to a single request, and otherwise SSE."""
    message_future = asyncio.ensure_future(outbox.get())
    disconnect_future = asyncio.ensure_future(request.receive())
    done, _ = await asyncio.wait(
        [message_future, disconnect_future], timeout=_HEARTBEAT_SECONDS, return_when=asyncio.FIRST_COMPLETED
    )
    message_future.cancel()
    disconnect_future.cancel()
    if message_future not in done:
        response = _build_sse_response(_generate_sse_events(outbox), headers)
    else:
        message = message_future.result()
        if is_single_request and message and not message.method:
            response = _build_json_response(message, _get_http_status(rpc_request, message), headers)
        else:
            response = _build_sse_response(_generate_sse_events(outbox, message), headers)
    await response(request.scope, request.receive, send)


def _get_http_status(rpc_request: Message, rpc_response: Message) -> int:
    """Return the HTTP status for `rpc_response`. Only the stateless protocol maps error codes to statuses."""
    code = rpc_response.error.get("code", 0)
    if rpc_request.is_stateless and isinstance(code, int) and code not in (INVALID_PARAMS, INVALID_REQUEST):
        return ERROR_CODE_HTTP_STATUS.get(code, 200)
    return 200


async def _generate_sse_events(outbox: Outbox, *dequeued_messages: Message | None) -> AsyncIterator[bytes]:
    """Yield an event for `dequeued_messages` and then for each message in `outbox`, with heartbeats while idle."""
    backlog = list(dequeued_messages)
    while True:
        try:
            async with asyncio.timeout(_HEARTBEAT_SECONDS):
                message = backlog.pop() if backlog else await outbox.get()
        except TimeoutError:
            yield b": waiting\n\n"
            continue
        if message is None:
            return
        yield b"event: message\ndata: %b\n" % message.encode_line()


def _build_json_response(message: Message, status_code: int, headers: dict[str, str] | None = None) -> Response:
    return Response(message.encode_line(), status_code, headers, "application/json")


def _build_error_response(status_code: int, reason: str) -> Response:
    return _build_json_response(RpcError(reason, INVALID_REQUEST).to_response(), status_code)


def _build_sse_response(events: AsyncIterator[bytes], headers: dict[str, str]) -> Response:
    return StreamingResponse(events, headers=headers | {"cache-control": "no-store"}, media_type="text/event-stream")


class _UvicornServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, sessions: HttpSessionManager) -> None:
        super().__init__(config)
        self._sessions = sessions

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # The sessions' open streams would block the shutdown.
        await self._sessions.close_all_sessions()
        await super().shutdown(sockets)


class _AccountCheckMiddleware:
    """Rejects the requests of one connection unless its peer runs under the gateway's OS account.

    Every account on a host can reach a loopback port, and clients are configured with only a URL. So the operating
    system authenticates them instead of a password.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._is_authorized = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._is_authorized and scope["client"]:
            self._is_authorized = await asyncio.to_thread(is_own_account, scope["client"], scope["server"])
        if self._is_authorized:
            await self._app(scope, receive, send)
        else:
            await _build_error_response(403, _OTHER_ACCOUNT_MESSAGE)(scope, receive, send)


class _AccountCheckProtocol(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app = _AccountCheckMiddleware(self.app)
