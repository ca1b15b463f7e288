"""The `CacheBarrier` addon, which keeps the history that the provider has already seen unchanged."""

import logging
from collections.abc import Callable

from mitmproxy import http

from squeezr_addons.addons.context import get_flow_context
from squeezr_addons.addons.request_pipeline import RequestStage
from squeezr_addons.conversation.rewrite_states import REJECTION_STATUSES
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.protocols.bodies import EventReader
from squeezr_addons.protocols.clouds import EVENT_STREAM_CONTENT_TYPE, EventStreamReader
from squeezr_addons.protocols.models import Api, Request, Usage
from squeezr_addons.rawjson import Json
from squeezr_addons.services import Services

logger = logging.getLogger(__name__)


class CacheBarrier(RequestStage):
    """The first stage: finds where the new content of a request starts, and keeps the stored rewrites before it.

    It also streams every response unchanged, and records from it what the provider has accepted. No option disables
    it: stored rewrites are applied even in bypass mode.
    """

    def __init__(self, services: Services) -> None:
        self._services = services

    def process_turn(self, turn: Turn) -> None:
        self._services.engine.place_cache_barrier(turn)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        response = flow.response
        assert response
        if response.raw_content is not None:  # Squeezr generated this response
            return
        context = get_flow_context(flow)
        if context.turn and response.status_code in REJECTION_STATUSES:
            return  # buffered, since `RejectionRetry` reads the error and may replace it
        response.stream = self._observe_response(flow) or True

    def response(self, flow: http.HTTPFlow) -> None:
        assert flow.response
        context = get_flow_context(flow)
        if context.turn and context.response is None:  # the response was buffered
            observe_chunk = self._observe_response(flow)
            assert observe_chunk
            observe_chunk(flow.response.raw_content or b"")
            observe_chunk(b"")
        self.error(flow)

    def error(self, flow: http.HTTPFlow) -> None:
        turn = get_flow_context(flow).turn
        if turn:
            turn.release_request()

    def _observe_response(self, flow: http.HTTPFlow) -> Callable[[bytes], bytes] | None:
        """Return the callback that records each chunk of `flow.response`, or None if `flow` is no model call."""
        assert flow.response
        context = get_flow_context(flow)
        if not (context.api and context.request):
            return None
        observer = ResponseObserver(self._services, context.api, context.request, context.turn)
        observer.record_status(flow.response.status_code)
        context.response = observer.response
        return _create_stream_callback(flow.response.headers, observer)


class ResponseObserver:
    """Records one model response in the rewrite log, before the client receives it."""

    def __init__(self, services: Services, api: Api, request: Request, turn: Turn | None) -> None:
        self._threads = services.engine.threads
        self._request = request
        self._is_completion_pending = False
        self.turn = turn
        self.response = api.create_response()
        self.is_parseable = True

    def record_status(self, status: int) -> None:
        self._is_completion_pending = status < 300

    def record_events(self, decode_events: Callable[[], list[Json]]) -> None:
        """Record the blocks that the events from `decode_events` complete. After any error, stop parsing."""
        try:
            if self.is_parseable:
                for event in decode_events():
                    self.response.read_event(event)
            if self.turn:
                new_blocks = self.response.blocks[len(self.turn.response_blocks) :]
                if new_blocks:
                    self.turn.record_response_blocks(new_blocks)
        except Exception as error:  # if it propagated, mitmproxy would drop the chunk
            logger.warning("cannot parse a response (%s); it is forwarded unchanged", type(error).__name__)
            self.stop_parsing()

    def stop_parsing(self) -> None:
        """Ignore the rest of the response. Its usage is then unknown, since the counts so far may be partial."""
        self.is_parseable = False
        if not self.response.is_complete:
            self.response.usage = Usage()

    def record_completion(self) -> None:
        """Record the end of a successful response. Further calls do nothing."""
        if not self._is_completion_pending:
            return
        response = self.response if self.is_parseable else None
        if self.turn:
            self.turn.record_completion(response)
        elif response and response.id and self._request.is_stateful:  # a warm-up request, which has no input
            self._threads.save_thread(self._threads.get_thread(self._request), self._request, response)
        self._is_completion_pending = False


def _create_stream_callback(headers: http.Headers, observer: ResponseObserver) -> Callable[[bytes], bytes]:
    """Return a `Response.stream` callback that passes each chunk to `observer` and returns it unchanged."""
    content_type = headers.get("content-type", "")
    reader: EventReader | EventStreamReader
    if content_type.lower().startswith(EVENT_STREAM_CONTENT_TYPE):
        reader = EventStreamReader()
    else:
        reader = EventReader(content_type, headers.get("content-encoding", ""))
    content_length = headers.get("content-length", "")
    remaining_bytes = int(content_length) if content_length.isdecimal() else -1

    def observe_chunk(chunk: bytes) -> bytes:
        nonlocal remaining_bytes
        remaining_bytes -= len(chunk)
        # With a Content-Length, the client has the whole body before mitmproxy passes the final empty chunk.
        is_last_chunk = not chunk or remaining_bytes == 0
        if chunk:
            observer.record_events(lambda: reader.feed_chunk(chunk))
        if is_last_chunk:
            observer.record_events(lambda: reader.feed_chunk(b""))
        if is_last_chunk or observer.response.is_complete or not observer.is_parseable:
            observer.record_completion()
        return chunk

    return observe_chunk
