"""The gateway's connection to one upstream MCP server.

`Connection` is one run of the server: it matches responses to requests and enforces timeouts. `Upstream` starts a
connection on demand, initializes it in the server's protocol version, and replaces it when it is lost.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from squeezr_addons import rawjson
from squeezr_addons.config.schema import GatewaySettings, McpServerSettings
from squeezr_addons.gateway.jsonrpc import (
    STATELESS_VERSION,
    SUBSCRIPTION_KEY,
    BackgroundTasks,
    Emit,
    McpClient,
    Message,
    RpcError,
    Transport,
    add_envelope,
    as_list,
    as_object,
    build_gateway_request,
    build_initialize_request,
    build_message,
    parse_message,
    remove_envelope,
)
from squeezr_addons.gateway.stdio_transport import StdioTransport, recover_message_id
from squeezr_addons.rawjson import Edit, Json

# Clients time out a start or a list after about 30 seconds. One unresponsive server of several must not use them all.
_STARTUP_TIMEOUT_SECONDS = 20
_PROBE_TIMEOUT_SECONDS = 5
_RESTART_BACKOFF_SECONDS = 60
_MAX_INPUT_ROUNDS = 10

logger = logging.getLogger(__name__)


class ServerError(RpcError):
    """The server sent no usable response."""


class ServerTimeoutError(ServerError):
    """The server sent neither a response nor progress within the timeout."""


@dataclass(slots=True)
class _PendingRequest:
    request: Message
    emit: Emit | None
    response: asyncio.Future[Message | str]
    """The response, or the reason why there will be none."""
    has_progress: bool = False
    invalid_output: bytes = b""


class Connection:
    """One run of one server.

    `on_server_message` receives each server-initiated message, with the `Emit` of a pending request if there is one.
    """

    def __init__(self, server: McpServerSettings, on_server_message: Callable[[Message, Emit | None], None]) -> None:
        self.close_reason = ""
        self.headers: dict[str, str] = {}
        self.server_request_count = 0
        """The server's requests that await the client's response. Timeouts are suspended while there are any."""
        self._name = server.name
        self._on_server_message = on_server_message
        self._request_ids = itertools.count(1)
        self._pending_requests: dict[Json, _PendingRequest] = {}
        self._close_task: asyncio.Task[None] | None = None
        self._transport = _create_transport(server, self)

    @property
    def is_busy(self) -> bool:
        return any(pending.request.method != "subscriptions/listen" for pending in self._pending_requests.values())

    async def open_connection(self) -> None:
        try:
            await self._transport.open_connection()
        except (OSError, ValueError) as error:
            self.on_connection_lost(f"cannot be started: {error}")

    async def send_request(
        self, request: Message, timeout_seconds: float | None, emit: Emit | None = None, headers: Mapping[str, str] = {}
    ) -> Message:
        """Send `request` under a new id and return the response. Raise `ServerError` if there is none."""
        if self.close_reason:
            raise ServerError(f"the server {self._name!r} {self.close_reason}")
        request_id = next(self._request_ids)
        pending = _PendingRequest(request, emit, asyncio.get_running_loop().create_future())
        self._pending_requests[request_id] = pending
        if request.is_stateless and "progressToken" in request.meta:
            # Stateless clients can share a connection, so their progress tokens could collide.
            request = request.with_edits((("params", "_meta", "progressToken"), b"%d" % request_id))
        self._transport.send_message(request.with_id(request_id), {**self.headers, **headers})
        try:
            response = await self._wait_for_response(pending, timeout_seconds)
        finally:
            del self._pending_requests[request_id]
            if not pending.response.done():
                self._transport.cancel_request(request_id)
                self.send_message(build_message(method="notifications/cancelled", params={"requestId": request_id}))
        if isinstance(response, str):
            raise ServerError(f"the server {self._name!r} {response}")
        return response

    def send_message(self, message: Message) -> None:
        if not self.close_reason:
            self._transport.send_message(message, self.headers)

    async def close(self) -> None:
        self.on_connection_lost("was stopped")
        assert self._close_task
        await asyncio.shield(self._close_task)

    def on_data_received(self, raw: bytes) -> None:
        try:
            message = parse_message(raw)
        except RpcError:
            self._handle_invalid_output(raw)
            return
        if message.method:
            self._route_message(message)
        elif message.id is None:
            self.on_request_failed(None, f"could not read a request: {message.error.get('message')}")
        else:
            pending = self._pending_requests.get(message.id)
            if pending and not pending.response.done():
                pending.response.set_result(message)

    def on_request_failed(self, request_id: object, reason: str) -> None:
        for pending_id, pending in self._pending_requests.items():
            if request_id in (None, pending_id) and not pending.response.done():
                pending.response.set_result(reason)

    def on_connection_lost(self, reason: str) -> None:
        if not self.close_reason:
            self.close_reason = reason
            self.on_request_failed(None, reason)
            self._close_task = asyncio.create_task(self._transport.close())

    async def _wait_for_response(self, pending: _PendingRequest, timeout_seconds: float | None) -> Message | str:
        """Return the outcome of `pending`. Progress, or an open request to the client, restarts the timeout."""
        while True:
            done, _ = await asyncio.wait([pending.response], timeout=timeout_seconds)
            if done:
                return pending.response.result()
            if not (pending.has_progress or self.server_request_count):
                reason = f"the server {self._name!r} sent no response in {timeout_seconds:g} seconds"
                if pending.invalid_output:
                    reason += f", and printed what is not JSON-RPC: {_format_excerpt(pending.invalid_output)}"
                raise ServerTimeoutError(reason)
            pending.has_progress = self.server_request_count > 0

    def _handle_invalid_output(self, raw: bytes) -> None:
        """Log `raw`, and fail a request only if `raw` is its malformed response: many servers log to stdout."""
        excerpt = _format_excerpt(raw)
        logger.warning("the server %r printed what is not JSON-RPC: %s", self._name, excerpt)
        if b'"jsonrpc"' in raw:
            request_id = recover_message_id(raw)
            if request_id:
                self.on_request_failed(request_id, f"sent a response that is not JSON-RPC: {excerpt}")
        for pending in self._pending_requests.values():
            pending.invalid_output = raw[:200]

    def _route_message(self, message: Message) -> None:
        """Deliver a server-initiated request or notification."""
        subscription_id = message.meta.get(SUBSCRIPTION_KEY)
        if message.method == "notifications/progress":
            self._route_progress(message)
        elif isinstance(subscription_id, int):
            pending = self._pending_requests.get(subscription_id)
            if pending and pending.emit:
                pending.emit(message)
        else:
            self._on_server_message(message, self._find_latest_emit())

    def _find_latest_emit(self) -> Emit | None:
        """Return the `Emit` of the newest request that awaits its response, other than a subscription."""
        for pending in reversed(self._pending_requests.values()):
            if pending.request.method != "subscriptions/listen" and pending.emit and not pending.response.done():
                return pending.emit
        return None

    def _route_progress(self, message: Message) -> None:
        for request_id, pending in self._pending_requests.items():
            client_token = pending.request.meta.get("progressToken")
            sent_token = request_id if pending.request.is_stateless else client_token
            if pending.emit and message.params.get("progressToken") == sent_token:
                pending.has_progress = True
                pending.emit(message.with_edits((("params", "progressToken"), rawjson.encode_json(client_token))))
                return
        self._on_server_message(message, None)


class Upstream:
    """One server, as one client uses it."""

    def __init__(
        self,
        server: McpServerSettings,
        client: McpClient,
        config: GatewaySettings,
        on_notification: Callable[[Message], None],
    ) -> None:
        self.name = server.name
        self.server = server
        self.on_notification = on_notification
        self.initialize_response = build_message()
        """The server's response to `initialize` or `server/discover`."""
        self.is_stateless = False
        self._client = client
        self._timeout_seconds = config.timeout_seconds
        self._startup_timeout_seconds = config.timeout_seconds
        if len(config.servers) > 1:
            self._startup_timeout_seconds = min(config.timeout_seconds, _STARTUP_TIMEOUT_SECONDS)
        self._last_startup_timeout_time = -float(_RESTART_BACKOFF_SECONDS)
        self._connection: Connection | None = None
        self._is_initialized = False
        self._startup_lock = asyncio.Lock()
        self._tasks = BackgroundTasks()
        self._server_request_tasks: dict[Json, asyncio.Task[None]] = {}

    def has_capability(self, capability: str) -> bool:
        return capability in as_object(self.initialize_response.result.get("capabilities"))

    async def probe_stateless_support(self, request: Message) -> bool:
        """Return True if the server supports the stateless protocol, starting it if necessary."""
        async with self._startup_lock:
            if not (self._is_initialized and self._is_connected()):
                self._is_initialized = await self._send_discover(request)
            return self.is_stateless

    async def ensure_connected(self) -> Connection:
        """Return the initialized connection, starting or restarting the server if necessary."""
        async with self._startup_lock:
            if not (self._is_initialized and self._is_connected()):
                await self._initialize_server()
                self._is_initialized = True
            assert self._connection
            return self._connection

    async def send_request(
        self, request: Message, emit: Emit | None = None, headers: Mapping[str, str] = {}
    ) -> Message:
        """Send `request` in the server's protocol version and return the response. Raise `ServerError` on failure."""
        connection = await self.ensure_connected()
        try:
            if not self.is_stateless:
                request = remove_envelope(request)
            elif not request.is_stateless:
                request = add_envelope(request, self._client)
                return await self._request_with_input_rounds(connection, request, emit, headers)
            return await connection.send_request(request, self._get_timeout(request.method), emit, headers)
        except ServerTimeoutError:
            await self._close_unresponsive_connection(connection)
            raise

    def send_notification(self, notification: Message) -> None:
        if self._connection and self._is_initialized and not self.is_stateless:
            self._connection.send_message(notification)

    async def close(self) -> None:
        self._is_initialized = False
        self.is_stateless = False
        await self._tasks.stop_tasks()
        if self._connection:
            await self._connection.close()

    def _get_timeout(self, method: str) -> float | None:
        if method in ("subscriptions/listen", "tasks/result"):
            return None
        if method.endswith("/list"):
            return self._startup_timeout_seconds
        return self._timeout_seconds

    def _is_connected(self) -> bool:
        return self._connection is not None and not self._connection.close_reason

    async def _open_connection(self) -> Connection:
        if not self._is_connected():
            await self.close()
            self._connection = Connection(self.server, self._handle_server_message)
            await self._connection.open_connection()
        assert self._connection
        return self._connection

    async def _initialize_server(self) -> None:
        """Initialize the server in the client's kind of protocol version, or else in the other kind."""
        if time.monotonic() - self._last_startup_timeout_time < _RESTART_BACKOFF_SECONDS:
            raise ServerError(f"the server {self.name!r} sent no response at startup, and is not retried for a minute")
        first_request = self._client.first_request
        if first_request.is_stateless and await self._send_discover(first_request):
            return
        connection = await self._open_connection()
        request = build_initialize_request(self._client)
        try:
            response = await connection.send_request(request, self._startup_timeout_seconds)
        except (ServerError, asyncio.CancelledError) as error:
            if isinstance(error, ServerTimeoutError):
                self._last_startup_timeout_time = time.monotonic()
            connection.on_connection_lost("did not start")
            raise
        if not response.error:
            self.initialize_response = response
            connection.headers["mcp-protocol-version"] = str(response.result.get("protocolVersion"))
            connection.send_message(build_message(method="notifications/initialized"))
            return
        # The failed `initialize` may have bound the server to the handshake protocol.
        await connection.close()
        if not await self._send_discover(first_request, self._startup_timeout_seconds):
            await self.close()
            raise ServerError(f"the server {self.name!r} refused to start: {response.error.get('message')}")

    async def _send_discover(self, client_request: Message, timeout_seconds: float = _PROBE_TIMEOUT_SECONDS) -> bool:
        """Send `server/discover`, and return True if the server supports the stateless protocol."""
        connection = await self._open_connection()
        with suppress(ServerError):
            probe = add_envelope(build_gateway_request("server/discover", client_request), self._client)
            response = await connection.send_request(probe, min(self._timeout_seconds, timeout_seconds))
            if STATELESS_VERSION in as_list(response.result.get("supportedVersions")):
                self.initialize_response = response
                self.is_stateless = True
        return self.is_stateless

    async def _request_with_input_rounds(
        self, connection: Connection, request: Message, emit: Emit | None, headers: Mapping[str, str]
    ) -> Message:
        """Return a stateless server's final response to the `request` of a handshake client.

        The server asks for input with an `input_required` result, while the client expects requests. So each input
        request is sent to the client, and `request` is retried with the responses.
        """
        attempt = request
        for _ in range(_MAX_INPUT_ROUNDS):
            response = await connection.send_request(attempt, self._timeout_seconds, emit, headers)
            if response.result.get("resultType") != "input_required":
                return response
            result = rawjson.split_object(response.fields["result"])
            input_responses = {}
            for key, raw_request in rawjson.split_object(result.get("inputRequests", b"{}")).items():
                input_request = Message(build_message().fields | rawjson.split_object(raw_request))
                input_response = await self._client.send_request(input_request, emit)
                if input_response.error:
                    return input_response
                input_responses[key] = input_response.fields["result"]
            edits: list[Edit] = [(("params", "inputResponses"), rawjson.join_object(input_responses))]
            if "requestState" in result:
                edits.append((("params", "requestState"), result["requestState"]))
            attempt = request.with_edits(*edits)
        raise ServerError(f"the server {self.name!r} still asks for input after {_MAX_INPUT_ROUNDS} rounds")

    async def _close_unresponsive_connection(self, connection: Connection) -> None:
        """Close `connection` if it has no other pending request and does not respond to a probe."""
        if connection.is_busy:
            return
        if self.is_stateless:
            probe = add_envelope(build_message(method="server/discover"), self._client)
        else:
            probe = build_message(method="ping")
        try:
            await connection.send_request(probe, min(self._timeout_seconds, _PROBE_TIMEOUT_SECONDS))
        except ServerError:
            await connection.close()

    def _handle_server_message(self, message: Message, emit: Emit | None) -> None:
        assert self._connection
        if message.method == "ping":
            self._connection.send_message(build_message(id=message.id, result={}))
        elif message.is_request:
            task = self._tasks.start_task(self._forward_server_request(self._connection, message, emit))
            self._server_request_tasks[message.id] = task
        elif message.method == "notifications/cancelled":
            request_id = message.params.get("requestId")
            if isinstance(request_id, str | int) and request_id in self._server_request_tasks:
                self._server_request_tasks[request_id].cancel()
        else:
            self.on_notification(message)
            if not self._client.first_request.is_stateless:
                (emit or self._client.emit)(message)
            elif emit and message.method == "notifications/message":
                emit(message)

    async def _forward_server_request(self, connection: Connection, request: Message, emit: Emit | None) -> None:
        """Send the server's `request` to the client, and the client's response to the server."""
        # Only a request that arrives during a call (`emit` is set) can block that call and suspend its timeout.
        if emit:
            connection.server_request_count += 1
        try:
            response = await self._client.send_request(request, emit)
            connection.send_message(response.with_id(request.id))
        finally:
            if emit:
                connection.server_request_count -= 1
            self._server_request_tasks.pop(request.id, None)


def _create_transport(server: McpServerSettings, connection: Connection) -> Transport:
    if server.command:
        return StdioTransport(server, connection)
    from squeezr_addons.gateway.http_transport import HttpTransport

    return HttpTransport(server, connection)


def _format_excerpt(raw: bytes) -> str:
    return repr(raw[:100].decode(errors="replace").strip())
