"""Request dispatch for one client, which has its own connections to the upstream servers."""

import asyncio
import logging
from collections.abc import Sequence

from squeezr_addons.gateway.call_handler import CallHandler
from squeezr_addons.gateway.catalog import BUILTIN_TOOL_NAMES, Catalog
from squeezr_addons.gateway.jsonrpc import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    STATELESS_VERSION,
    UNSUPPORTED_VERSION,
    VERSION_KEY,
    BackgroundTasks,
    Emit,
    McpClient,
    Message,
    RpcError,
    add_stateless_fields,
    as_object,
    build_message,
    merge_initialize_responses,
)
from squeezr_addons.gateway.resources import LIST_RESULT_KEYS, ResourceRouter, relay_subscription
from squeezr_addons.gateway.services import GatewayServices
from squeezr_addons.gateway.upstream import Upstream
from squeezr_addons.rawjson import Json

logger = logging.getLogger(__name__)


class Session:
    def __init__(self, services: GatewayServices, emit: Emit) -> None:
        self.client = McpClient(emit)
        self._services = services
        config = services.config
        self._upstreams = [Upstream(server, self.client, config, self._invalidate_caches) for server in config.servers]
        self._tools = Catalog("tools", self._upstreams, BUILTIN_TOOL_NAMES)
        self._prompts = Catalog("prompts", self._upstreams)
        self._resources = ResourceRouter(self._upstreams)
        self._call_handler = CallHandler(services, self.client, self._tools)
        self._tasks = BackgroundTasks()
        self._request_tasks: dict[Json, asyncio.Task[None]] = {}

    def handle_message(self, message: Message, emit: Emit) -> asyncio.Task[None] | None:
        """Handle one message from the client.

        For a request, return the task that passes the response to `emit` unless it is cancelled. Otherwise return None.
        """
        if message.is_request:
            task = self._tasks.start_task(self._handle_request(message, emit))
            self._request_tasks[message.id] = task
            task.add_done_callback(lambda _: self._request_tasks.pop(message.id, None))
            return task
        if not message.method:
            self.client.handle_response(message)
        elif message.method == "notifications/cancelled":
            request_id = message.params.get("requestId")
            if isinstance(request_id, str | int) and request_id in self._request_tasks:
                self._request_tasks[request_id].cancel()
        elif message.method != "notifications/initialized":
            for upstream in self._upstreams:
                upstream.send_notification(message)
        return None

    async def close(self, grace_seconds: float = 0) -> None:
        """Give running requests `grace_seconds` to finish, then write the usage records and stop the servers."""
        await self._tasks.stop_tasks(grace_seconds)
        flush_future = self._services.usage_tracker.flush_pending_writes()
        await asyncio.gather(flush_future, *(upstream.close() for upstream in self._upstreams))

    async def _handle_request(self, request: Message, emit: Emit) -> None:
        try:
            response = await self._route_request(request, emit)
            response = add_stateless_fields(response, request)
        except RpcError as error:
            response = error.to_response()
        except Exception as error:
            # Without a response, the client would wait indefinitely.
            logger.exception("%s failed in the gateway", request.method)
            response = RpcError(f"the gateway failed: {error}").to_response()
        emit(response.with_id(request.id))

    async def _route_request(self, request: Message, emit: Emit) -> Message:
        if request.is_stateless:
            _check_stateless_version(request)
            if not self.client.first_request.method:
                self.client.first_request = request
        match request.method:
            case "initialize":
                return await self._handle_initialize(request)
            case "server/discover":
                return await self._handle_discover(request)
            case "ping":
                return build_message(result={})
            case "tools/call":
                return await self._call_handler.call_tool(request, emit)
            case "tools/list":
                return await self._call_handler.list_tools(request)
            case "prompts/list":
                return await self._list_prompts(request)
            case "prompts/get":
                return await self._forward_prompt_request(request, request.params.get("name"), ("params", "name"), emit)
            case "completion/complete" if "name" in as_object(request.params.get("ref")):
                name = request.params["ref"]["name"]
                return await self._forward_prompt_request(request, name, ("params", "ref", "name"), emit)
        return await self._route_by_capability(request, emit)

    async def _route_by_capability(self, request: Message, emit: Emit) -> Message:
        """Send `request` to the servers that have the capability which its method starts with."""
        uninitialized = [upstream for upstream in self._upstreams if not upstream.initialize_response.result]
        initialized = await self._connect_upstreams(uninitialized)
        capability = request.method.partition("/")[0]
        candidates = [upstream for upstream in initialized if upstream.has_capability(capability)]
        if request.method == "subscriptions/listen":
            stateless_upstreams = [upstream for upstream in initialized if upstream.is_stateless]
            return await relay_subscription(request, stateless_upstreams, emit)
        if request.method == "logging/setLevel":
            await asyncio.gather(*(upstream.send_request(request) for upstream in candidates), return_exceptions=True)
            return build_message(result={})
        if len(self._upstreams) > 1 and request.method in LIST_RESULT_KEYS:
            return await self._resources.list_page(request, candidates)

        reference = as_object(request.params.get("ref")) or request.params
        uri = reference.get("uri")
        if isinstance(uri, str):
            candidates = self._resources.find_upstreams(uri)
            if request.method == "resources/read":
                return await self._call_handler.read_resource(
                    request, lambda: _request_first_success(request, candidates or initialized, emit)
                )
        return await _request_first_success(request, candidates or self._upstreams, emit)

    async def _handle_initialize(self, request: Message) -> Message:
        if self.client.first_request.method:
            # A server that responded to the client's `server/discover` is bound to the stateless protocol.
            await asyncio.gather(*(upstream.close() for upstream in self._upstreams if upstream.is_stateless))
        self.client.first_request = request
        initialized = await self._connect_upstreams(self._upstreams)
        return self._build_initialize_response(request, initialized)

    async def _handle_discover(self, request: Message) -> Message:
        """Return the merged `server/discover` response if every server is stateless. Otherwise raise `RpcError`.

        The error makes the client fall back to `initialize`, the only way to use all features of a handshake server.
        """
        if request.is_stateless and not self._services.needs_handshake:
            probes = [upstream.probe_stateless_support(request) for upstream in self._upstreams]
            if all(await asyncio.gather(*probes)):
                return self._build_initialize_response(request, self._upstreams)
            self._services.needs_handshake = True
        raise RpcError("a server behind this gateway needs `initialize`", METHOD_NOT_FOUND)

    def _build_initialize_response(self, request: Message, upstreams: Sequence[Upstream]) -> Message:
        responses = [upstream.initialize_response for upstream in upstreams]
        return merge_initialize_responses(request, responses, announce_tools=self._services.config.announce_tools)

    async def _connect_upstreams(self, upstreams: Sequence[Upstream]) -> list[Upstream]:
        """Connect `upstreams`, and return every server that was ever initialized. Raise `RpcError` if none was."""
        outcomes = await asyncio.gather(
            *(upstream.ensure_connected() for upstream in upstreams), return_exceptions=True
        )
        error_text = "; ".join(str(outcome) for outcome in outcomes if isinstance(outcome, Exception))
        initialized = [upstream for upstream in self._upstreams if upstream.initialize_response.result]
        if not initialized:
            raise RpcError(error_text)
        if error_text:
            logger.warning("%s", error_text)
        return initialized

    async def _list_prompts(self, request: Message) -> Message:
        await self._prompts.refresh_entries(request)
        definitions = [entry.encode_definition() for entry in self._prompts.entries.values()]
        return self._prompts.build_list_response(definitions)

    async def _forward_prompt_request(
        self, request: Message, name: Json, name_path: tuple[str, ...], emit: Emit
    ) -> Message:
        """Send `request` to the server that has the prompt `name`. `name_path` is the name's JSON path in `request`."""
        entry = await self._prompts.find_entry(name, request)
        if not entry:
            raise RpcError(f"no server has the prompt {name!r}", INVALID_PARAMS)
        return await entry.upstream.send_request(entry.restore_upstream_name(request, *name_path), emit)

    def _invalidate_caches(self, notification: Message) -> None:
        """Invalidate the response cache and the affected catalog, if `notification` reports a change."""
        if not notification.method.endswith(("/list_changed", "/updated")):
            return
        self._services.cache.invalidate_all_responses()
        if "/tools/" in notification.method:
            self._tools.is_stale = True
        if "/prompts/" in notification.method:
            self._prompts.is_stale = True


def _check_stateless_version(request: Message) -> None:
    version = request.meta[VERSION_KEY]
    if version != STATELESS_VERSION:
        data = {"supported": [STATELESS_VERSION], "requested": str(version)}
        raise RpcError("Unsupported protocol version", UNSUPPORTED_VERSION, data)


async def _request_first_success(request: Message, upstreams: Sequence[Upstream], emit: Emit) -> Message:
    """Send `request` to each of `upstreams` in turn. Return the first success, or else the first error response."""
    error_responses = []
    for upstream in upstreams:
        try:
            response = await upstream.send_request(request, emit)
        except RpcError as error:
            response = error.to_response()
        if not response.error:
            return response
        error_responses.append(response)
    return error_responses[0]
