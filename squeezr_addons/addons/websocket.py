"""Model calls over a WebSocket. Each `response.create` frame is a request, and the following frames its response."""

import asyncio
import json
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from mitmproxy import addonmanager, ctx, http
from mitmproxy.websocket import WebSocketMessage

from squeezr_addons import rawjson
from squeezr_addons.addons.cache_barrier import ResponseObserver
from squeezr_addons.addons.context import get_flow_context
from squeezr_addons.addons.request_pipeline import RequestPipeline
from squeezr_addons.addons.routing import load_flow_settings
from squeezr_addons.addons.stats import NO_RESPONSE_STATUS, Stats
from squeezr_addons.addons.websocket_limit import install_message_limit, pop_partial_flag
from squeezr_addons.conversation.rewrite_states import REJECTION_STATUSES, Rejection
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.protocols import openai_responses
from squeezr_addons.protocols.models import ModelResponse, get_error_message
from squeezr_addons.protocols.registry import PARSE_ERRORS, find_api
from squeezr_addons.rawjson import Json
from squeezr_addons.services import Services

_NON_ASCII_PATTERN = re.compile(r"[^\x00-\x7f]+")
# The client retries after these errors, and they are not caused by the rewrites that were sent.
_TRANSIENT_ERROR_CODES = ("previous_response_not_found", "websocket_connection_limit_reached")


@dataclass(slots=True)
class _Call:
    """A request that awaits the end of its response."""

    observer: ResponseObserver | None
    """None if the request could not be parsed."""
    client_frame: bytes
    has_output: bool = False
    """The client has received a frame of the response, so the request can no longer be retried."""
    first_error: tuple[Rejection, bytes] | None = None
    """During retries, the rejection that started them and its frame."""


@dataclass(slots=True)
class _Stream:
    """One stream of a connection. Its calls are answered in order."""

    calls: deque[_Call] = field(default_factory=deque)
    last_turn: Turn | None = None
    successor: ModelResponse | None = None
    """A response that the server started without a request, as it does after `response.steer`."""


class WebSocketCalls:
    """Passes each call through the same stages as an HTTP request."""

    def __init__(self, services: Services, pipeline: RequestPipeline, stats: Stats) -> None:
        self._services = services
        self._pipeline = pipeline
        self._stats = stats
        self._streams: dict[str, dict[str, _Stream]] = {}
        """By flow id, then by stream id."""

    def load(self, loader: addonmanager.Loader) -> None:
        install_message_limit()

    def websocket_start(self, flow: http.HTTPFlow) -> None:
        if get_flow_context(flow).is_routed and find_api(flow.request.path) is openai_responses.API:
            self._streams[flow.id] = {}

    async def websocket_message(self, flow: http.HTTPFlow) -> None:
        assert flow.websocket
        message = flow.websocket.messages[-1]
        del flow.websocket.messages[:-1]  # mitmproxy would otherwise keep every message in memory
        if flow.id not in self._streams or message.injected:
            return
        if not message.from_client and pop_partial_flag(flow):
            self._end_unread_calls(flow)
            return
        frame = _parse_frame(message)
        if frame is None:
            return
        stream = self._streams[flow.id].setdefault(str(frame.get("stream_id")), _Stream())
        if message.from_client:
            if frame.get("type") == openai_responses.REQUEST_FRAME_TYPE:
                client_frame = message.content
                stream.calls.append(_Call(await self._prepare_request(flow, message), client_frame))
        elif stream.successor or not stream.calls:
            self._handle_successor_frame(flow, stream, frame)
        elif not await _retry_call(flow, stream, message, frame):
            self._handle_response_frame(flow, stream, frame)

    def websocket_end(self, flow: http.HTTPFlow) -> None:
        for stream in self._streams.pop(flow.id, {}).values():
            for call in stream.calls:
                if call.observer:
                    self._record_call(flow, call.observer, NO_RESPONSE_STATUS)

    async def _prepare_request(self, flow: http.HTTPFlow, message: WebSocketMessage) -> ResponseObserver | None:
        """Rewrite `message` in place. Return the observer for its response, or None if it cannot be parsed."""
        load_flow_settings(self._services, get_flow_context(flow))  # mode and bypass can change during a connection
        try:
            prepared = await self._pipeline.prepare_request(flow, openai_responses.API, lambda: message.content)
        except (rawjson.TooDeepError, RecursionError):
            return None
        if prepared.body is not None:
            message.content = _escape_non_ascii(prepared.body)
        if prepared.request is None:
            return None
        return ResponseObserver(self._services, openai_responses.API, prepared.request, prepared.turn)

    def _handle_response_frame(self, flow: http.HTTPFlow, stream: _Stream, frame: Json) -> None:
        call = stream.calls[0]
        call.has_output = True
        observer = call.observer
        if observer:
            observer.record_events(lambda: [frame])
        if frame.get("type") not in openai_responses.FINAL_EVENT_TYPES:
            return
        stream.calls.popleft()
        if observer is None:
            return
        stream.last_turn = observer.turn
        rejection = _parse_rejection(frame)
        if rejection and observer.turn:
            observer.turn.record_rejection(call.first_error[0] if call.first_error else rejection)
        status = _get_http_status(frame)
        observer.record_status(status)
        observer.record_completion()
        self._record_call(flow, observer, status)

    def _handle_successor_frame(self, flow: http.HTTPFlow, stream: _Stream, frame: Json) -> None:
        """Record the usage of a response that continues the stream's last call."""
        if frame.get("type") == "response.created":
            stream.successor = openai_responses.API.create_response()
        response = stream.successor
        if response is None:
            return
        with suppress(*PARSE_ERRORS):
            response.read_event(frame)
        if frame.get("type") in openai_responses.FINAL_EVENT_TYPES:
            stream.successor = None
            if stream.last_turn:
                stream.last_turn.record_response_blocks(response.blocks, response.id)
                self._stats.record_call(flow, stream.last_turn, response, _get_http_status(frame))

    def _end_unread_calls(self, flow: http.HTTPFlow) -> None:
        """Record the open calls of `flow` without usage, after a frame that was not read and may have ended one."""
        streams = self._streams[flow.id]
        self._streams[flow.id] = {}
        for stream in streams.values():
            for observer in filter(None, (call.observer for call in stream.calls)):
                observer.stop_parsing()
                observer.record_status(200)
                observer.record_completion()
                self._record_call(flow, observer, 200)

    def _record_call(self, flow: http.HTTPFlow, observer: ResponseObserver, status: int) -> None:
        if observer.turn:
            observer.turn.release_request()
            self._stats.record_call(flow, observer.turn, observer.response, status)


async def _retry_call(flow: http.HTTPFlow, stream: _Stream, message: WebSocketMessage, frame: Json) -> bool:
    """If `frame` rejects the stream's call and a retry is left, drop `message`, send the retry and return True.

    When no retry is left, `message` becomes the first error.
    """
    call = stream.calls[0]
    turn = call.observer.turn if call.observer else None
    rejection = _parse_rejection(frame)
    # Behind another request, the retry would change the order of the responses.
    if turn is None or rejection is None or call.has_output or len(stream.calls) > 1:
        return False
    call.first_error = call.first_error or (rejection, message.content)
    first_rejection, first_frame = call.first_error
    if not await asyncio.to_thread(turn.prepare_retry, first_rejection):
        if first_frame != message.content:
            message.content = _escape_non_ascii(first_frame)
        return False
    body = await asyncio.to_thread(turn.render_body) or call.client_frame
    message.drop()
    ctx.master.commands.call("inject.websocket", flow, False, _escape_non_ascii(body))
    return True


def _parse_rejection(frame: Json) -> Rejection | None:
    """Return the rejection that `frame` reports, or None if it reports none that our changes could cause."""
    if frame.get("type") not in openai_responses.FINAL_EVENT_TYPES:
        return None
    status = _get_http_status(frame)
    if status not in REJECTION_STATUSES or any(code in str(frame.get("error")) for code in _TRANSIENT_ERROR_CODES):
        return None
    return Rejection(status, get_error_message(frame))


def _parse_frame(message: WebSocketMessage) -> Json:
    """Return the JSON object in `message`, or None. `input` and `tools` are omitted: a worker thread parses them."""
    try:
        fields = rawjson.split_object(message.content)
        return {key: rawjson.decode_json(raw) for key, raw in fields.items() if key not in ("input", "tools")}
    except (ValueError, RecursionError):
        return None


def _get_http_status(final_frame: Json) -> int:
    """Return the HTTP status that corresponds to `final_frame`."""
    if isinstance(final_frame.get("status"), int):
        return int(final_frame["status"])
    if final_frame["type"] == "error" and "invalid_request" in str(final_frame.get("error")):
        return 400
    if final_frame["type"] in ("error", "response.failed"):
        return 500
    return 200


def _escape_non_ascii(body: bytes) -> bytes:
    """Return the JSON `body` as ASCII. mitmproxy fragments an edited frame by bytes, splitting multibyte characters."""
    if body.isascii():
        return body
    return _NON_ASCII_PATTERN.sub(lambda match: json.dumps(match[0])[1:-1], body.decode()).encode()
