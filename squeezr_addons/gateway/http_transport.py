"""The transport to an MCP server over Streamable HTTP."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress

import httpx2
from mcp.shared.inbound import NAME_BEARING_METHODS, encode_header_value

from squeezr_addons.config.schema import McpServerSettings, is_loopback
from squeezr_addons.gateway.jsonrpc import (
    MAX_MESSAGE_BYTES,
    SESSION_HEADER,
    TOO_LARGE_TEXT,
    VERSION_KEY,
    BackgroundTasks,
    Message,
    RpcError,
    TransportListener,
    parse_message,
)

_CONNECT_TIMEOUT_SECONDS = 10
_CLOSE_TIMEOUT_SECONDS = 1
_RECONNECT_DELAY_SECONDS = 1


class HttpTransport:
    def __init__(self, server: McpServerSettings, listener: TransportListener) -> None:
        self._url = os.path.expandvars(server.url)
        self._listener = listener
        headers = {name: os.path.expandvars(value) for name, value in server.headers.items()}
        self._client = httpx2.AsyncClient(
            headers={"accept": "application/json, text/event-stream", "content-type": "application/json"} | headers,
            timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS),
            limits=httpx2.Limits(max_connections=None),
            # A proxy from the environment cannot reach this host's loopback ports.
            trust_env=not is_loopback(httpx2.URL(self._url).host),
        )
        self._tasks = BackgroundTasks()
        self._post_tasks: dict[int, asyncio.Task[None]] = {}
        self._initialized_task: asyncio.Task[None] | None = None
        """The POST of `notifications/initialized`, which later messages must not overtake."""

    async def open_connection(self) -> None:
        """Do nothing: each message is its own HTTP request."""

    def send_message(self, message: Message, headers: Mapping[str, str]) -> None:
        post_headers = {**headers, **_build_routing_headers(message)}
        task = self._tasks.start_task(self._post_message(message, post_headers, self._initialized_task))
        if message.is_request:
            self._post_tasks[message.id] = task
            task.add_done_callback(lambda _: self._post_tasks.pop(message.id, None))
        elif message.method == "notifications/initialized":
            self._initialized_task = task
            self._tasks.start_task(self._listen_for_events(headers, task))

    def cancel_request(self, request_id: int) -> None:
        task = self._post_tasks.get(request_id)
        if task:
            task.cancel()

    async def close(self) -> None:
        await self._tasks.stop_tasks()
        if SESSION_HEADER in self._client.headers:
            with suppress(httpx2.HTTPError):
                await self._client.delete(self._url, timeout=_CLOSE_TIMEOUT_SECONDS)
        await self._client.aclose()

    async def _post_message(
        self, message: Message, headers: Mapping[str, str], prerequisite: asyncio.Task[None] | None
    ) -> None:
        """POST `message` once `prerequisite` is done, and pass the response or the failure to the listener."""
        if prerequisite and not prerequisite.done():
            await asyncio.wait([prerequisite])
        body = message.encode_line()
        try:
            async with self._client.stream("POST", self._url, content=body, headers=headers) as response:
                if response.status_code == 404 and SESSION_HEADER in self._client.headers:
                    self._listener.on_connection_lost("ended the session")
                    return
                if SESSION_HEADER in response.headers:
                    self._client.headers[SESSION_HEADER] = response.headers[SESSION_HEADER]
                await self._read_response(response, message)
            # The listener ignores this failure if the request already has its response.
            reason = f"answered HTTP {response.status_code} with no JSON-RPC response"
        except RpcError as error:
            reason = str(error)
        except httpx2.SSEError as error:
            reason = f"sent a stream that cannot be read: {error}"
        except httpx2.LocalProtocolError:
            reason = "has a header in its settings that HTTP does not allow"
        except httpx2.ConnectError as error:
            self._listener.on_connection_lost(f"cannot be reached: {error}")
            return
        except httpx2.HTTPError as error:
            reason = f"broke off: {str(error) or type(error).__name__}"
        if message.is_request:
            self._listener.on_request_failed(message.id, reason)

    async def _listen_for_events(self, headers: Mapping[str, str], prerequisite: asyncio.Task[None]) -> None:
        """Read the GET stream of server-initiated messages once `prerequisite` is done, reconnecting when it ends."""
        await asyncio.wait([prerequisite])
        while True:
            with suppress(httpx2.HTTPError):
                async with self._client.stream("GET", self._url, headers=headers) as response:
                    if not _is_event_stream(response):
                        return
                    await self._read_events(response)
            await asyncio.sleep(_RECONNECT_DELAY_SECONDS)

    async def _read_response(self, response: httpx2.Response, request: Message) -> None:
        if _is_event_stream(response):
            await self._read_events(response)
            return
        body = bytearray()
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > MAX_MESSAGE_BYTES:
                raise RpcError(f"sent a response {TOO_LARGE_TEXT}")
        if request.is_request:
            with suppress(RpcError):
                # An HTTP-level error may carry no id.
                message = parse_message(bytes(body)).with_id(request.id)
                self._listener.on_data_received(message.encode_line())

    async def _read_events(self, response: httpx2.Response) -> None:
        async for event in httpx2.EventSource(response, max_event_size=MAX_MESSAGE_BYTES):
            if event.data:
                self._listener.on_data_received(event.data.encode())


def _is_event_stream(response: httpx2.Response) -> bool:
    return bool(response.headers.get("content-type", "").startswith("text/event-stream"))


def _build_routing_headers(message: Message) -> dict[str, str]:
    """Return the `mcp-*` headers that the stateless protocol requires for `message`."""
    if not message.is_stateless:
        return {}
    headers = {"mcp-protocol-version": message.meta[VERSION_KEY], "mcp-method": message.method}
    name = message.params.get(NAME_BEARING_METHODS.get(message.method, "taskId"))
    if name:
        headers["mcp-name"] = name
    return {header: encode_header_value(str(value)) for header, value in headers.items()}
