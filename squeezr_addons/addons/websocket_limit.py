"""Bounds the memory that a WebSocket message takes. mitmproxy buffers each one whole, after decompression.

It has no option or hook for that, so two of its classes are replaced. It reads 64 KB at a time, which deflate expands
to at most 66 MB, so the size is checked after each read.
"""

from collections.abc import Generator
from typing import Any

from mitmproxy import http
from mitmproxy.proxy import events
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers import websocket
from wsproto import ConnectionType
from wsproto.events import BytesMessage, CloseConnection, Event, Message, TextMessage
from wsproto.frame_protocol import CloseReason

from squeezr_addons.addons.access_control import BODY_TOO_LARGE_MESSAGE, MAX_BODY_BYTES

_PARTIAL_MESSAGE_KEY = "squeezr_partial_message"


def install_message_limit() -> None:
    websocket.WebsocketConnection = _MeasuredConnection  # type: ignore[misc,assignment]
    websocket.WebsocketLayer = _BoundedLayer  # type: ignore[misc]


def pop_partial_flag(flow: http.HTTPFlow) -> bool:
    """Return True, once, if the server's current message is only the end of one whose start was already forwarded."""
    return bool(flow.metadata.pop(_PARTIAL_MESSAGE_KEY, False))


class _MeasuredConnection(websocket.WebsocketConnection):
    """Counts the bytes of the incoming message. A client's message above MAX_BODY_BYTES closes the connection."""

    def __init__(self, connection_type: ConnectionType, *arguments: Any, **options: Any) -> None:
        super().__init__(connection_type, *arguments, **options)
        self._is_from_client = connection_type is ConnectionType.SERVER
        self.message_bytes = 0
        self.is_text = False

    def events(self) -> Generator[Event, None, None]:
        for event in super().events():
            if isinstance(event, Message):
                self.is_text = isinstance(event.data, str)
                self.message_bytes += len(event.data.encode() if self.is_text else event.data)
                if self._is_from_client and self.message_bytes > MAX_BODY_BYTES:
                    yield CloseConnection(CloseReason.MESSAGE_TOO_BIG, f"Squeezr: {BODY_TOO_LARGE_MESSAGE}")
                    return
                if event.message_finished:
                    self.message_bytes = 0
            yield event


class _BoundedLayer(websocket.WebsocketLayer):
    """Forwards a server's message in fragments once it exceeds MAX_BODY_BYTES."""

    server_ws: _MeasuredConnection

    def relay_messages(self, event: events.Event) -> CommandGenerator[None]:
        yield from super().relay_messages(event)
        server = self.server_ws
        if server.message_bytes <= MAX_BODY_BYTES or not self.flow.live:
            return
        self.flow.metadata[_PARTIAL_MESSAGE_KEY] = True
        fragments = server.frame_buf
        server.frame_buf = [b""]
        for data in filter(None, fragments):
            fragment: Event
            if server.is_text:
                fragment = TextMessage(data.decode(), message_finished=False)
            else:
                fragment = BytesMessage(data, message_finished=False)
            yield self.client_ws.send2(fragment)
