"""Parses each model call, runs the request stages on it and renders the new body, in one worker-thread call."""

import asyncio
import logging
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from mitmproxy import http

from squeezr_addons import rawjson
from squeezr_addons.addons.access_control import BODY_TOO_LARGE_MESSAGE, MAX_BODY_BYTES
from squeezr_addons.addons.context import get_client_headers, get_flow_context, is_mitmweb, reject_request
from squeezr_addons.clients.registry import find_client_by_headers, get_workload, is_auxiliary_request
from squeezr_addons.config.schema import Settings
from squeezr_addons.conversation.models import Policy
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.protocols.bodies import BodyTooLargeError, decode_content
from squeezr_addons.protocols.clouds import VERTEX_API
from squeezr_addons.protocols.models import Api, Request
from squeezr_addons.protocols.pasted_files import convert_pasted_output
from squeezr_addons.protocols.registry import is_malformed_input, is_subscription
from squeezr_addons.services import Services, resolve_policy

_MAX_WORKER_THREADS = 64
_MIN_BYTES_PER_TOKEN = 3
_SESSION_HEADERS = ("x-claude-code-session-id", "x-claude-code-agent-id", "session-id", "session_id")

logger = logging.getLogger(__name__)


class RequestStage(ABC):
    """An addon that takes part in preparing each model call. These methods run on a worker thread."""

    def adjust_policy(self, flow: http.HTTPFlow, request: Request, policy: Policy) -> Policy:
        """Return `policy` with this stage's options applied. Called once per request."""
        return policy

    @abstractmethod
    def process_turn(self, turn: Turn) -> None:
        """Make this stage's decisions for `turn`. The engine stores them once the last stage has run."""


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    request: Request | None = None
    """None if the body cannot be parsed. It is then forwarded for the provider to validate."""
    turn: Turn | None = None
    body: bytes | None = None
    """None to forward the original bytes."""


def create_worker_pool() -> Executor:
    """Return the threads that keep compression off the event loop, where it would stall other clients' streams."""
    return ThreadPoolExecutor(_MAX_WORKER_THREADS, "squeezr")


class RequestPipeline:
    def __init__(self, services: Services, workers: Executor, stages: Sequence[RequestStage]) -> None:
        self._engine = services.engine
        self._workers = workers
        self._stages = stages

    async def request(self, flow: http.HTTPFlow) -> None:
        context = get_flow_context(flow)
        if flow.response or context.api is None:
            return
        if is_mitmweb():  # lets mitmweb show the original request
            flow.backup()
        try:
            prepared = await self.prepare_request(flow, context.api, lambda: decode_request_body(flow))
        except BodyTooLargeError:
            reject_request(flow, 413, BODY_TOO_LARGE_MESSAGE)
        except (rawjson.TooDeepError, RecursionError):
            reject_request(flow, 400, str(rawjson.TooDeepError()))
        else:
            context.request = prepared.request
            context.turn = prepared.turn
            if prepared.body is not None:
                flow.request.content = prepared.body

    async def prepare_request(self, flow: http.HTTPFlow, api: Api, read_body: Callable[[], bytes]) -> PreparedRequest:
        """Prepare the HTTP body or WebSocket frame that `read_body` returns. `read_body` runs on the worker too."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._workers, self._run_stages, flow, api, read_body)

    def _run_stages(self, flow: http.HTTPFlow, api: Api, read_body: Callable[[], bytes]) -> PreparedRequest:
        try:
            body = read_body()
            request = api.parse_request(body)
        except (BodyTooLargeError, rawjson.TooDeepError, RecursionError):
            raise
        except Exception as error:
            _log_parse_error(api, error)
            return PreparedRequest()
        context = get_flow_context(flow)
        headers = get_client_headers(flow)
        client = find_client_by_headers(headers)
        can_handle_unknown_tool = bool(client and client.can_handle_unknown_tool)
        request.model = request.model or api.parse_model_from_path(flow.request.path)
        if not (can_handle_unknown_tool or request.can_add_tool):
            request.blocks = convert_pasted_output(request.blocks)
        if flow.websocket is None:  # a WebSocket's headers describe only its first call, which is a warm-up
            request.is_auxiliary |= is_auxiliary_request(headers) or flow.request.path.endswith("/compact")
        if context.is_local:
            _apply_local_server_limits(request, len(body), context.settings)
        upstream = f"{flow.request.host}:{flow.request.port}"
        if context.cloud:  # a cloud supports the long cache TTL for some models only
            upstream += f" ({request.model})"
        policy = replace(
            resolve_policy(context.settings, context.overrides, context.route.variables, self._engine.store),
            # Vertex AI bills per token, although its access tokens look like those of a Gemini login.
            subscription=api is not VERTEX_API and is_subscription(headers),
            can_handle_unknown_tool=can_handle_unknown_tool,
            upstream=upstream,
            workload=get_workload(headers),
            session_id=" ".join([context.route.id, *(headers.get(name, "") for name in _SESSION_HEADERS)]),
        )
        for stage in self._stages:
            policy = stage.adjust_policy(flow, request, policy)
        turn = self._engine.prepare_turn(request, policy, [stage.process_turn for stage in self._stages])
        if turn is None:
            return PreparedRequest(request)
        return PreparedRequest(request, turn, turn.render_body())


def _log_parse_error(api: Api, error: Exception) -> None:
    if not is_malformed_input(error):
        logger.error("the %s parser failed, so a request is forwarded without its rewrites", api.name, exc_info=error)
        return
    # The error's message may quote the body.
    frame = traceback.extract_tb(error.__traceback__)[-1]
    location = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    logger.warning("a malformed %s request (%s) is forwarded unchanged", api.name, location)


def decode_request_body(flow: http.HTTPFlow) -> bytes:
    """Return the client's request body, decoding it on the first call. Use it instead of the unbounded `content`.

    Raise BodyTooLargeError above MAX_BODY_BYTES, and ValueError if the body does not match its content-encoding.
    """
    context = get_flow_context(flow)
    if context.decoded_body is None:
        content_encoding = flow.request.headers.get("content-encoding", "")
        context.decoded_body = decode_content(flow.request.raw_content or b"", content_encoding, MAX_BODY_BYTES)
    return context.decoded_body


def _apply_local_server_limits(request: Request, body_size: int, settings: Settings) -> None:
    """Update `request` for a local server, which has no paid cache and drops old messages when its window is full."""
    context_window = request.context_window or settings.local.context_tokens
    if body_size > context_window * _MIN_BYTES_PER_TOKEN:
        request.can_truncate_history = True
    request.cache_ttl_seconds = 0
    request.cache_ttl_options = None
