"""MCP's JSON-RPC layer: messages that keep their raw bytes, protocol versions, and the interfaces to both peers.

MCP has two kinds of protocol version. A handshake version starts a session with `initialize`. In the stateless
version, each request carries an envelope in `_meta`: the client's protocol version, capabilities and identity.
"""

import asyncio
import codecs
import itertools
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

from squeezr_addons import __version__, rawjson
from squeezr_addons.rawjson import Edit, Fragment, Json

MAX_MESSAGE_BYTES = 32 << 20
TOO_LARGE_TEXT = "larger than the limit of 32 MB"

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
UNSUPPORTED_VERSION = -32022

HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSION = "2026-07-28"

SESSION_HEADER = "mcp-session-id"
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_INFO_KEY = "io.modelcontextprotocol/clientInfo"
SERVER_INFO_KEY = "io.modelcontextprotocol/serverInfo"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"

_ENVELOPE_KEYS = (VERSION_KEY, CAPABILITIES_KEY, CLIENT_INFO_KEY)
_GATEWAY_INFO = {"name": "squeezr", "version": __version__}


class RpcError(Exception):
    """Fails one request with a JSON-RPC error response."""

    def __init__(self, text: str, code: int = INTERNAL_ERROR, data: Json = None) -> None:
        super().__init__(text)
        self.code = code
        self.data = data

    def to_response(self) -> "Message":
        error: dict[str, Json] = {"code": self.code, "message": str(self)}
        if self.data:
            error["data"] = self.data
        return build_message(id=None, error=error)


class Message:
    """An immutable JSON-RPC message. `fields` holds the raw bytes of each top-level member."""

    def __init__(self, fields: dict[str, Fragment]) -> None:
        self.fields = fields
        self.method: str = rawjson.decode_json(fields.get("method", b'""'))
        self.id: Json = rawjson.decode_json(fields.get("id", b"null"))

    @property
    def is_request(self) -> bool:
        return bool(self.method) and self.id is not None

    @cached_property
    def params(self) -> dict[str, Json]:
        return self._decode_object("params")

    @cached_property
    def result(self) -> dict[str, Json]:
        return self._decode_object("result")

    @cached_property
    def error(self) -> dict[str, Json]:
        return self._decode_object("error")

    @property
    def meta(self) -> dict[str, Json]:
        return as_object(self.params.get("_meta"))

    @property
    def is_stateless(self) -> bool:
        """True if the message carries the stateless protocol's envelope."""
        return VERSION_KEY in self.meta

    @property
    def ttl_ms(self) -> int:
        """How long the server allows this result to be cached; 0 if it gives no TTL."""
        ttl_ms = self.result.get("ttlMs")
        return ttl_ms if isinstance(ttl_ms, int) else 0

    def with_edits(self, *edits: Edit) -> "Message":
        edited = rawjson.apply_edits(rawjson.join_object(self.fields), edits)
        return Message(rawjson.split_object(edited))

    def with_id(self, request_id: Json) -> "Message":
        return Message(self.fields | {"id": rawjson.encode_json(request_id)})

    def encode_line(self) -> bytes:
        """Return the message as one line of JSON, ending in a newline."""
        # A raw line break in JSON can only be white space.
        return rawjson.join_object(self.fields).replace(b"\n", b" ").replace(b"\r", b" ") + b"\n"

    def _decode_object(self, name: str) -> dict[str, Json]:
        return as_object(rawjson.decode_json(self.fields.get(name, b"{}")))


type Emit = Callable[[Message], None]
"""Sends one message to the client."""


def as_object(value: Json) -> dict[str, Json]:
    return value if isinstance(value, dict) else {}


def as_list(value: Json) -> list[Json]:
    return value if isinstance(value, list) else []


def parse_message(raw: Fragment) -> Message:
    """Return the message in `raw`. Raise `RpcError` if it is not valid JSON-RPC."""
    try:
        message = Message(rawjson.split_object(raw))
        has_payload = bool(message.method or message.error) or bytes(message.fields.get("result", b"")).startswith(b"{")
        rawjson.check_depth(message.params or message.result, 1)
    except (ValueError, RecursionError, rawjson.TooDeepError) as error:
        raise RpcError(f"not a JSON-RPC message: {error}", PARSE_ERROR) from None
    if not (has_payload and isinstance(message.method, str) and isinstance(message.id, str | int | None)):
        raise RpcError("not a JSON-RPC message: expected a method, a result or an error", INVALID_REQUEST)
    return message


def parse_batch(raw: bytes) -> list[Message]:
    """Return the messages in `raw`: one message, or a batch, which protocol version 2025-03-26 allows."""
    raw = raw.removeprefix(codecs.BOM_UTF8).lstrip()
    try:
        elements = rawjson.split_array(raw) if raw.startswith(b"[") else []
    except (ValueError, RecursionError):
        elements = []
    return [parse_message(element) for element in elements or [raw]]


def build_message(**fields: Json) -> Message:
    return Message({name: rawjson.encode_json(value) for name, value in {"jsonrpc": "2.0", **fields}.items()})


def build_tool_response(text: str, *, is_error: bool = False) -> Message:
    return build_message(result={"content": [{"type": "text", "text": text}], "isError": is_error})


def get_raw_items(response: Message, key: str) -> list[Fragment]:
    """Return the raw elements of the array `result[key]` in `response`, or none if it is not an array."""
    if not as_list(response.result.get(key)):
        return []
    return rawjson.split_array(rawjson.split_object(response.fields["result"])[key])


class McpClient:
    """The client of one session, as the upstream servers see it."""

    def __init__(self, emit: Emit) -> None:
        self.emit = emit
        """Sends the messages that belong to no request."""
        self.first_request = build_message()
        """The client's `initialize` request, or its first stateless request."""
        self._request_ids = itertools.count(1)
        self._pending_responses: dict[Json, asyncio.Future[Message]] = {}

    @property
    def name(self) -> str:
        return str(self.info.get("name") or "unknown")[:60]

    @property
    def info(self) -> dict[str, Json]:
        return as_object(self.first_request.params.get("clientInfo") or self.first_request.meta.get(CLIENT_INFO_KEY))

    def get_capabilities(self, request: Message) -> dict[str, Json]:
        return as_object(request.meta.get(CAPABILITIES_KEY) or self.first_request.params.get("capabilities"))

    async def send_request(self, request: Message, emit: Emit | None) -> Message:
        """Send `request` to the client and return its response.

        The request gets a new id, since the ids of different servers can collide.
        """
        emit = emit or self.emit
        request_id = f"squeezr-{next(self._request_ids)}"
        future = asyncio.Future[Message]()
        self._pending_responses[request_id] = future
        emit(request.with_id(request_id))
        try:
            return await future
        except asyncio.CancelledError:
            emit(build_message(method="notifications/cancelled", params={"requestId": request_id}))
            raise
        finally:
            del self._pending_responses[request_id]

    def handle_response(self, response: Message) -> None:
        future = self._pending_responses.get(response.id)
        if future and not future.done():
            future.set_result(response)


def build_gateway_request(method: str, client_request: Message, **params: Json) -> Message:
    """Return a request that the gateway originates, with the envelope of `client_request` if that has one."""
    envelope = {key: client_request.meta[key] for key in _ENVELOPE_KEYS if key in client_request.meta}
    if envelope:
        params["_meta"] = envelope
    return build_message(method=method, params=params)


def add_envelope(message: Message, client: McpClient) -> Message:
    """Return `message` as a stateless request of `client`."""
    if message.is_stateless:
        return message
    envelope = {
        VERSION_KEY: STATELESS_VERSION,
        CAPABILITIES_KEY: client.get_capabilities(message),
        CLIENT_INFO_KEY: client.info or _GATEWAY_INFO,
    }
    edits = [(("params", "_meta", key), rawjson.encode_json(value)) for key, value in envelope.items()]
    return message.with_edits(*edits)


def remove_envelope(message: Message) -> Message:
    if not message.is_stateless:
        return message
    deletions = [(("params", "_meta", key), None) for key in _ENVELOPE_KEYS if key in message.meta]
    return message.with_edits(*deletions)


def build_initialize_request(client: McpClient) -> Message:
    """Return the `initialize` request that `client` sent, or a substitute if the client is stateless."""
    if client.first_request.method == "initialize":
        return client.first_request
    # A stateless client accepts no requests from servers, so no capabilities are declared.
    params = {"protocolVersion": HANDSHAKE_VERSIONS[-1], "capabilities": {}, "clientInfo": client.info or _GATEWAY_INFO}
    return build_message(method="initialize", params=params)


def add_stateless_fields(response: Message, request: Message) -> Message:
    """Return `response` with the result fields that a stateless client requires, if `request` is stateless."""
    if not request.is_stateless or response.error or "resultType" in response.result:
        return response
    fields: dict[str, Json] = {"resultType": "complete"}
    if request.method.endswith(("/list", "/read", "/discover")):
        fields |= {"ttlMs": 0, "cacheScope": "private"}
    edits = [(("result", key), rawjson.encode_json(value)) for key, value in fields.items()]
    return response.with_edits(*edits)


def merge_initialize_responses(request: Message, responses: Sequence[Message], *, announce_tools: bool) -> Message:
    """Return one response to the `initialize` or `server/discover` `request`, merged from the servers' `responses`.

    A single server keeps its own `serverInfo`.
    """
    results = [response.result for response in responses]
    tool_capabilities = {"listChanged": True} if announce_tools else {}
    merged = merge_objects([*results, {"capabilities": {"tools": tool_capabilities}}])
    instructions = [str(result["instructions"]) for result in results if result.get("instructions")]
    if instructions:
        merged["instructions"] = "\n\n".join(dict.fromkeys(instructions))

    if request.is_stateless:
        if len(results) != 1:
            merged |= {"_meta": {SERVER_INFO_KEY: _GATEWAY_INFO}, "ttlMs": 0, "cacheScope": "private"}
        merged["supportedVersions"] = [STATELESS_VERSION]
    else:
        merged["protocolVersion"] = _negotiate_version(request, results)
        if len(results) != 1 or "serverInfo" not in merged:
            merged["serverInfo"] = _GATEWAY_INFO
    return build_message(result=merged)


def _negotiate_version(request: Message, results: Sequence[dict[str, Json]]) -> Json:
    """Return the newest handshake version in `results`, so that one old server does not disable others' features."""
    versions = [result["protocolVersion"] for result in results if result.get("protocolVersion") in HANDSHAKE_VERSIONS]
    if versions:
        return max(versions)
    requested_version = request.params.get("protocolVersion")
    return requested_version if requested_version in HANDSHAKE_VERSIONS else HANDSHAKE_VERSIONS[-1]


def merge_objects(objects: Sequence[dict[str, Json]]) -> dict[str, Json]:
    """Return the deep merge of `objects`. Lists are united; of scalars, the first truthy value wins."""
    merged: dict[str, Json] = {}
    for json_object in objects:
        for key, value in json_object.items():
            if isinstance(value, dict):
                merged[key] = merge_objects([as_object(merged.get(key)), value])
            elif isinstance(value, list):
                existing_items = as_list(merged.get(key))
                merged[key] = [*existing_items, *(item for item in value if item not in existing_items)]
            else:
                merged[key] = merged.get(key) or value
    return merged


class TransportListener(Protocol):
    """Receives the events of a `Transport`."""

    def on_data_received(self, raw: bytes) -> None: ...

    def on_request_failed(self, request_id: object, reason: str) -> None:
        """Report that the request `request_id` will get no response. None means every pending request."""

    def on_connection_lost(self, reason: str) -> None: ...


class Transport(Protocol):
    """Carries messages to one upstream server, over stdio or HTTP."""

    async def open_connection(self) -> None: ...

    def send_message(self, message: Message, headers: Mapping[str, str]) -> None: ...

    def cancel_request(self, request_id: int) -> None: ...

    async def close(self) -> None: ...


class BackgroundTasks:
    """A set of tasks that their owner stops when it closes."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def stop_tasks(self, grace_seconds: float = 0) -> None:
        """Wait up to `grace_seconds` for the tasks, then cancel those that are still running."""
        if self._tasks and grace_seconds:
            await asyncio.wait(self._tasks, timeout=grace_seconds)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
