"""The `Stats` addon, which records the usage and savings of each model call after its response."""

import logging
from collections.abc import Callable, Iterator, Mapping

from mitmproxy import http

from squeezr_addons.accounting.conversations import index_old_records
from squeezr_addons.accounting.models import Origin, Record
from squeezr_addons.accounting.usage_store import QuotaWindow, truncate_name
from squeezr_addons.addons.context import (
    call_after_response,
    discard_flow_context,
    get_client_headers,
    get_flow_context,
    is_mitmweb,
)
from squeezr_addons.clients.registry import find_client_by_headers, is_subagent_request
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.protocols.models import ModelResponse
from squeezr_addons.rawjson import Json
from squeezr_addons.services import Services
from squeezr_addons.store.database import StoreError

type RecordListener = Callable[[http.HTTPFlow, Turn, Record], None]

NO_RESPONSE_STATUS = 502
"""The status recorded for a call whose connection ended without a response."""

_SESSION_HEADERS = ("x-claude-code-session-id", "session-id", "x-opencode-session-id")
_ANTHROPIC_WINDOW_MINUTES = {"5h": 300, "7d": 10_080}
_MAX_QUOTA_VALUE = 1e10
_CODEX_WINDOWS = ("primary", "secondary")
_WINDOW_NAMES = {300: "5-hour", 10_080: "weekly"}

logger = logging.getLogger(__name__)


class Stats:
    """The last stage of a model call. It runs after the response is written, so it adds no latency."""

    def __init__(self, services: Services, on_record: RecordListener) -> None:
        """`on_record` is called with the record of each HTTP call. It is not called for WebSocket calls."""
        self._recorder = services.recorder
        self._store = services.store
        self._on_record = on_record

    def running(self) -> None:
        try:
            self._recorder.usage_store.start_session()
            index_old_records(self._store)
        except StoreError as error:
            logger.error("%s", error)

    def response(self, flow: http.HTTPFlow) -> None:
        context = get_flow_context(flow)
        if context.turn:
            status = flow.response.status_code if flow.response else NO_RESPONSE_STATUS
            self.record_call(flow, context.turn, context.response or ModelResponse(), status)
            if not is_mitmweb():  # mitmweb displays the bodies
                call_after_response(lambda: _release_bodies(flow))
        discard_flow_context(flow)

    error = response

    def record_call(self, flow: http.HTTPFlow, turn: Turn, response: ModelResponse, status: int) -> None:
        """Schedule the record of one HTTP or WebSocket call."""
        origin = get_request_origin(flow)
        # A WebSocket's headers are from its handshake, and so are out of date.
        headers = flow.response.headers if flow.response and flow.websocket is None else {}

        def write_record() -> None:
            quota = parse_quota(headers, response.rate_limits)
            record = self._recorder.record_call(turn, response, origin, status, quota)
            if flow.websocket is None:
                self._on_record(flow, turn, record)

        call_after_response(write_record)


def get_request_origin(flow: http.HTTPFlow) -> Origin:
    """Return the client, project and route that `flow` is attributed to."""
    headers = get_client_headers(flow)
    route = get_flow_context(flow).route
    client = find_client_by_headers(headers)
    detected_client_name = client.name if client else ""
    session = next((headers[name] for name in _SESSION_HEADERS if name in headers), "")
    return Origin(
        client=route.client or detected_client_name,
        project=route.project or "",
        route=route.id,
        is_subagent=is_subagent_request(headers),
        session=truncate_name(session),
    )


def parse_quota(headers: Mapping[str, str], rate_limits: Json = None) -> dict[str, QuotaWindow]:
    """Return the plan usage in response `headers` and in Codex's `rate_limits` event, by window name."""
    windows = {}
    for raw_minutes, raw_usage, percent_factor, raw_reset in _iter_quota_fields(headers, rate_limits):
        minutes = _parse_number(raw_minutes)
        usage = _parse_number(raw_usage)
        if minutes and usage is not None:
            name = _WINDOW_NAMES.get(round(minutes), f"{minutes / 60:g}-hour")
            windows[name] = QuotaWindow(usage * percent_factor, _parse_number(raw_reset))
    return windows


def _iter_quota_fields(headers: Mapping[str, str], rate_limits: Json) -> Iterator[tuple[Json, Json, int, Json]]:
    """Yield each window's length in minutes, its usage, the factor that makes that a percentage, and its reset time."""
    for name, minutes in _ANTHROPIC_WINDOW_MINUTES.items():
        prefix = f"anthropic-ratelimit-unified-{name}"
        yield minutes, headers.get(f"{prefix}-utilization"), 100, headers.get(f"{prefix}-reset")
    for name in _CODEX_WINDOWS:
        prefix = f"x-codex-{name}"
        used_percent = headers.get(f"{prefix}-used-percent")
        yield headers.get(f"{prefix}-window-minutes"), used_percent, 1, headers.get(f"{prefix}-reset-at")
        window = rate_limits.get(name) if isinstance(rate_limits, dict) else None
        if isinstance(window, dict):
            yield window.get("window_minutes"), window.get("used_percent"), 1, window.get("reset_at")


def _parse_number(value: Json) -> float | None:
    """Return `value` as a number from 0 to `_MAX_QUOTA_VALUE`, or None if it is not one."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number <= _MAX_QUOTA_VALUE else None


def _release_bodies(flow: http.HTTPFlow) -> None:
    """Drop the bodies of `flow`. It is part of a reference cycle, so they would stay until garbage collection."""
    flow.request.raw_content = None
    if flow.response:
        flow.response.stream = True
