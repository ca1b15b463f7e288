"""The stages of one tool call: policy, circuit breaker, approval, cache, upstream server, and result compression."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

from squeezr_addons import rawjson
from squeezr_addons.compression.markers import MARKER_PREFIX
from squeezr_addons.conversation.expand import EXPAND_TOOL
from squeezr_addons.gateway.catalog import (
    BUILTIN_TOOL_NAMES,
    CALL_TOOL_NAME,
    RELEASE_TOOL_NAME,
    SEARCH_TOOL_NAME,
    Catalog,
    CatalogEntry,
    LazyTools,
    unwrap_tool_call,
)
from squeezr_addons.gateway.jsonrpc import (
    INVALID_PARAMS,
    Emit,
    McpClient,
    Message,
    RpcError,
    as_list,
    as_object,
    build_message,
    build_tool_response,
    get_raw_items,
)
from squeezr_addons.gateway.services import CircuitBreaker, GatewayServices
from squeezr_addons.gateway.upstream import ServerError
from squeezr_addons.lru_cache import LruCache
from squeezr_addons.rawjson import Fragment, Json

_APPROVAL_INPUT_KEY = "squeezr_approval"
_APPROVAL_POLL_SECONDS = 0.1
_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Run this call"}},
    "required": ["approve"],
}
# The params with which a stateless client retries a request after an `input_required` result.
_RETRY_KEYS = frozenset({"inputResponses", "requestState"})

logger = logging.getLogger(__name__)


class CallHandler:
    """Handles the `tools/list`, `tools/call` and `resources/read` requests of one session."""

    def __init__(self, services: GatewayServices, client: McpClient, tools: Catalog) -> None:
        self._services = services
        self._client = client
        self._tools = tools
        self._lazy_tools = LazyTools(services.config, tools, client, services.ranker)
        self._approver = Approver(services, client)
        self._breaker = CircuitBreaker(services.config)

    async def list_tools(self, request: Message) -> Message:
        await self._tools.refresh_entries(request)
        return self._tools.build_list_response(self._lazy_tools.list_definitions())

    async def call_tool(self, request: Message, emit: Emit) -> Message:
        """Return the response to `request`, from a built-in tool or an upstream server."""
        name = request.params.get("name")
        if name == EXPAND_TOOL.name:
            arguments = as_object(request.params.get("arguments"))
            text = await asyncio.to_thread(self._services.result_compressor.expand_original, arguments)
            return self._track_response(name, build_tool_response(text), {})
        if name in BUILTIN_TOOL_NAMES and self._tools.is_stale:
            await self._tools.refresh_entries(request)
        if name in (SEARCH_TOOL_NAME, RELEASE_TOOL_NAME) and self._lazy_tools.is_active:
            response = await self._lazy_tools.handle_call(request, emit)
            return self._track_response(name, response, {})
        if name == CALL_TOOL_NAME and self._lazy_tools.is_active:
            return await self.call_tool(unwrap_tool_call(request), emit)
        entry = await self._tools.find_entry(name, request)
        if not entry:
            server_errors = "".join(f"; {error}" for error in self._tools.errors_by_server.values())
            raise RpcError(f"no server has the tool {name!r}{server_errors}", INVALID_PARAMS)
        return await self._call_upstream_tool(entry, request, emit)

    async def read_resource(self, request: Message, fetch_response: Callable[[], Awaitable[Message]]) -> Message:
        """Return the cached response to `request`, or that of `fetch_response`. Raise `RpcError` for a blocked URI."""
        uri = request.params["uri"]
        rule_match = self._services.call_policy.check_call("read", {"resource": uri})
        if rule_match:
            raise RpcError(f"not read: the rule {rule_match.rule!r} blocks this address", INVALID_PARAMS)
        if _is_retry(request):
            return await fetch_response()
        return await self._services.cache.get_or_fetch_response((self._client, uri), fetch_response)

    async def _call_upstream_tool(self, entry: CatalogEntry, request: Message, emit: Emit) -> Message:
        arguments = as_object(request.params.get("arguments"))
        call_key = _build_call_key(entry, request)
        rule_match = self._services.call_policy.check_call(entry.upstream_name, arguments)
        if rule_match and rule_match.is_blocked:
            text = f"{MARKER_PREFIX}not run: the gateway's rule {rule_match.rule!r} blocks this call]"
            return build_tool_response(text, is_error=True)
        rejection_message = self._breaker.get_rejection_message(call_key)
        if rejection_message:
            return build_tool_response(rejection_message, is_error=True)
        if rule_match:
            outcome = await self._approver.request_approval(request, call_key, rule_match.rule, emit)
            if not outcome.method:
                return outcome
            request = outcome

        response = await self._fetch_response(entry, request, call_key, emit)
        if rule_match:
            self._approver.record_continuation(call_key, response)
        notice = self._update_breaker(entry, call_key, response)
        compressor = self._services.result_compressor
        response, saved_tokens = await compressor.compress_result(response, entry, arguments, self._client.name)
        if notice:
            response = _append_notice(response, notice)
        return self._track_response(entry.name, response, saved_tokens)

    def _track_response(self, tool_name: str, response: Message, saved_tokens: dict[str, int]) -> Message:
        """Queue the usage record of `response`, and return `response`."""
        self._services.usage_tracker.track_response(self._client.name, tool_name, response, saved_tokens)
        return response

    async def _fetch_response(self, entry: CatalogEntry, request: Message, call_key: bytes, emit: Emit) -> Message:
        """Return the response from the cache or the server. A tool that may mutate invalidates the cache."""

        async def send_upstream() -> Message:
            upstream_request = entry.restore_upstream_name(request, "params", "name")
            headers = _build_argument_headers(entry, request)
            try:
                return await entry.upstream.send_request(upstream_request, emit, headers)
            except ServerError as error:
                return build_tool_response(f"{MARKER_PREFIX}{error}]", is_error=True)

        cache = self._services.cache
        if self._is_mutating(entry):
            with cache.track_mutation():
                return await send_upstream()
        if _is_retry(request) or "task" in request.params:
            return await send_upstream()
        cache_key = (self._client, call_key)
        return await cache.get_or_fetch_response(
            cache_key, send_upstream, use_configured_ttl=self._is_cache_configured(entry)
        )

    def _is_cache_configured(self, entry: CatalogEntry) -> bool:
        """Return True if the `cache_tools` setting matches `entry`, with or without its server's name."""
        qualified_name = f"{entry.upstream.name}__{entry.upstream_name}"
        return self._services.cache.matches_cache_tools(entry.upstream_name, qualified_name)

    def _is_mutating(self, entry: CatalogEntry) -> bool:
        return not (entry.is_read_only or self._is_cache_configured(entry))

    def _update_breaker(self, entry: CatalogEntry, call_key: bytes, response: Message) -> str:
        """Record `response` in the circuit breaker. Return a notice for the model if it trips, and otherwise ""."""
        if response.error or response.result.get("isError"):
            texts = [str(as_object(block).get("text", "")) for block in as_list(response.result.get("content"))]
            error_text = "\n".join(texts) or str(response.error.get("message", ""))
            return self._breaker.record_failure(entry.name, call_key, error_text)
        if response.result.get("resultType") != "input_required":
            self._breaker.record_success(entry.name, is_mutating=self._is_mutating(entry))
        return ""


class Approver:
    """Asks the user to approve a call: by elicitation if the client supports it, and otherwise by `squeezr approve`."""

    def __init__(self, services: GatewayServices, client: McpClient) -> None:
        self._services = services
        self._client = client
        self._call_ids_by_state: LruCache[str, str] = LruCache(256)
        self._continuations: LruCache[tuple[bytes, str], bool] = LruCache(256)

    async def request_approval(self, request: Message, call_key: bytes, rule: str, emit: Emit) -> Message:
        """Return the request to send upstream if the user approves it, and otherwise the response for the client."""
        call_id = self._services.store.originals.compute_id(call_key.decode())
        request_state = str(request.params.get("requestState"))
        if _is_retry(request) and self._continuations.pop((call_key, request_state)):
            return request

        description = f"{call_key.decode()} matches the rule {rule!r}"
        is_approved = self._services.approval_queue.pop_decision(call_id)
        if self._call_ids_by_state.pop(request_state) == call_id:
            # A stateless client is retrying with the user's response to the elicitation.
            is_approved = _parse_decision(as_object(request.params.get("inputResponses")).get(_APPROVAL_INPUT_KEY))
            deletions = [(("params", key), None) for key in request.params.keys() & _RETRY_KEYS]
            request = request.with_edits(*deletions)
        elif is_approved is None:
            if not self._supports_elicitation(request):
                is_approved = await self._poll_approval_queue(call_id, description)
                return _apply_decision(request, is_approved, rule)
            if request.is_stateless:
                return self._build_input_required_response(call_id, description)
            is_approved = await self._elicit_decision(description, emit)
        if is_approved is None:
            self._services.approval_queue.add_call(call_id, description)
        return _apply_decision(request, is_approved, rule)

    def record_continuation(self, call_key: bytes, response: Message) -> None:
        """Extend the approval of `call_key` to its retry, if `response` is the server's own request for input."""
        if response.result.get("resultType") == "input_required":
            self._continuations.put((call_key, str(response.result.get("requestState"))), True)

    def _supports_elicitation(self, request: Message) -> bool:
        modes = self._client.get_capabilities(request).get("elicitation")
        return isinstance(modes, dict) and ("form" in modes or not modes)

    def _build_input_required_response(self, call_id: str, description: str) -> Message:
        """Return the response that makes a stateless client elicit approval, and bind its state to `call_id`."""
        request_state = secrets.token_urlsafe()
        self._call_ids_by_state.put(request_state, call_id)
        result = {
            "resultType": "input_required",
            "inputRequests": {_APPROVAL_INPUT_KEY: _build_elicitation(description)},
            "requestState": request_state,
        }
        return build_message(result=result)

    async def _elicit_decision(self, description: str, emit: Emit) -> bool | None:
        """Return the user's decision from the client, or None if there is none within `approval_seconds`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._services.config.approval_seconds):
                response = await self._client.send_request(build_message(**_build_elicitation(description)), emit)
                return _parse_decision(response.result)
        return None

    async def _poll_approval_queue(self, call_id: str, description: str) -> bool | None:
        """Return the user's decision from `squeezr approve`, or None if there is none within `approval_seconds`."""
        self._services.approval_queue.add_call(call_id, description)
        logger.warning("a call waits for `squeezr approve %s`", call_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._services.config.approval_seconds):
                while True:
                    is_approved = self._services.approval_queue.pop_decision(call_id)
                    if is_approved is not None:
                        return is_approved
                    await asyncio.sleep(_APPROVAL_POLL_SECONDS)
        return None


def _build_elicitation(description: str) -> dict[str, Json]:
    params = {"message": f"Squeezr: {description}", "requestedSchema": _APPROVAL_SCHEMA}
    return {"method": "elicitation/create", "params": params}


def _parse_decision(elicitation_result: Json) -> bool | None:
    """Return whether the user approved, or None if they made no decision."""
    match elicitation_result:
        case {"action": "accept", "content": {"approve": True}}:
            return True
        case {"action": "accept" | "decline"}:
            return False
    return None


def _apply_decision(request: Message, is_approved: bool | None, rule: str) -> Message:
    """Return `request` if it is approved, and otherwise an error result for the model."""
    if is_approved:
        return request
    reason = "they said no"
    if is_approved is None:
        # The call id is not shown to the model: only the user may use it, and `squeezr approve` lists it.
        reason = "nobody answered. The user can allow it once with `squeezr approve`"
    text = f"{MARKER_PREFIX}not run: the rule {rule!r} needs a person's approval, and {reason}]"
    return build_tool_response(text, is_error=True)


def _build_call_key(entry: CatalogEntry, request: Message) -> bytes:
    """Return a human-readable key that identifies the call, with exact numbers and arguments sorted by name."""
    raw_arguments: dict[str, Fragment] = {}
    if as_object(request.params.get("arguments")):
        raw_params = rawjson.split_object(request.fields["params"])
        raw_arguments = rawjson.split_object(raw_params["arguments"])
    return b"%b of %b with %b" % (
        rawjson.encode_json(entry.upstream_name),
        rawjson.encode_json(entry.upstream.name),
        rawjson.join_object(dict(sorted(raw_arguments.items()))),
    )


def _is_retry(request: Message) -> bool:
    return not _RETRY_KEYS.isdisjoint(request.params)


def _build_argument_headers(entry: CatalogEntry, request: Message) -> dict[str, str]:
    """Return the headers for the arguments that a stateless HTTP server's schema marks with `x-mcp-header`."""
    if not (entry.upstream.server.url and entry.upstream.is_stateless):
        return {}
    from mcp.shared.inbound import mcp_param_headers, x_mcp_header_map

    header_map = x_mcp_header_map(entry.definition.get("inputSchema"))
    return mcp_param_headers(header_map, as_object(request.params.get("arguments")))


def _append_notice(response: Message, notice: str) -> Message:
    """Return `response` with `notice` added to its error message, or as a last text block."""
    if response.error:
        error_message = f"{response.error.get('message')}\n{notice}"
        return response.with_edits((("error", "message"), rawjson.encode_json(error_message)))
    blocks = [*get_raw_items(response, "content"), rawjson.encode_json({"type": "text", "text": notice})]
    return response.with_edits((("result", "content"), rawjson.join_array(blocks)))
