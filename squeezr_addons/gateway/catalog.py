"""The tools and prompts that the gateway lists: those of all servers under unique names, and its built-in tools."""

import asyncio
import logging
import re
import textwrap
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import msgspec
import xxhash

from squeezr_addons import rawjson
from squeezr_addons.compression.lossy.query_selection import Ranker
from squeezr_addons.compression.markers import format_count
from squeezr_addons.config.schema import GatewaySettings
from squeezr_addons.conversation.expand import EXPAND_TOOL
from squeezr_addons.gateway.jsonrpc import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    Emit,
    McpClient,
    Message,
    RpcError,
    as_list,
    as_object,
    build_gateway_request,
    build_message,
    build_tool_response,
    get_raw_items,
)
from squeezr_addons.gateway.upstream import Upstream
from squeezr_addons.rawjson import Fragment, Json

SEARCH_TOOL_NAME = "search_tools"
CALL_TOOL_NAME = "call_tool"
RELEASE_TOOL_NAME = "release_capabilities"
BUILTIN_TOOL_NAMES = (EXPAND_TOOL.name, SEARCH_TOOL_NAME, CALL_TOOL_NAME, RELEASE_TOOL_NAME)

# The model APIs' limit on a tool name.
_MAX_NAME_LENGTH = 64
_MAX_PAGES = 1000
_MAX_SEARCH_RESULTS = 5
_MAX_EXTRA_NAMES = 15
_MAX_INDEX_CHARACTERS = 1200
_READ_ONLY_ANNOTATIONS = {"readOnlyHint": True, "destructiveHint": False, "openWorldHint": False}
_STRING_SCHEMA = {"type": "string"}

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class CatalogEntry:
    """One tool or prompt of one server."""

    name: str
    """The name that the client sees. It differs from `upstream_name` if that collides with another name."""
    upstream: Upstream
    raw_definition: Fragment
    definition: dict[str, Json]

    @property
    def upstream_name(self) -> str:
        return str(self.definition["name"])

    @property
    def is_read_only(self) -> bool:
        return as_object(self.definition.get("annotations")).get("readOnlyHint") is True

    def encode_definition(self) -> Fragment:
        """Return the raw definition, with the name that the client sees."""
        if self.name == self.upstream_name:
            return self.raw_definition
        return rawjson.apply_edits(self.raw_definition, [(("name",), rawjson.encode_json(self.name))])

    def restore_upstream_name(self, request: Message, *path: str) -> Message:
        """Return `request` with `upstream_name` at the JSON path `path`."""
        if self.name == self.upstream_name:
            return request
        return request.with_edits((path, rawjson.encode_json(self.upstream_name)))


class Catalog:
    """The merged list of all servers' tools or prompts. `kind` is "tools" or "prompts"."""

    def __init__(self, kind: str, upstreams: Sequence[Upstream], reserved_names: Collection[str] = ()) -> None:
        self.entries: dict[str, CatalogEntry] = {}
        self.errors_by_server: dict[str, str] = {}
        self.is_stale = True
        self._kind = kind
        self._upstreams = upstreams
        self._reserved_names = reserved_names
        self._definitions_by_server: dict[str, list[Fragment]] = {}
        self._last_pages: dict[str, Message] = {}

    async def refresh_entries(self, client_request: Message) -> None:
        """Reload `entries`. A server that fails keeps its last list, so that other servers' names do not change."""
        self.is_stale = False
        await asyncio.gather(*(self._load_definitions(upstream, client_request) for upstream in self._upstreams))
        definitions = [
            (upstream, raw, rawjson.decode_json(raw))
            for upstream in self._upstreams
            for raw in self._definitions_by_server.get(upstream.name, ())
        ]
        name_counts = Counter(self._reserved_names)
        name_counts.update(definition["name"] for _, _, definition in definitions)
        self.entries = {}
        for upstream, raw, definition in definitions:
            name = definition["name"]
            if name_counts[name] > 1:
                name = qualify_name(upstream.name, name)
            while name != definition["name"] and (name in name_counts or name in self.entries):
                name = qualify_name(upstream.name, name)
            self.entries[name] = CatalogEntry(name, upstream, raw, definition)

    async def find_entry(self, name: Json, client_request: Message) -> CatalogEntry | None:
        """Return the entry for `name`, refreshing the catalog first if it is stale or lacks the name."""
        if not isinstance(name, str):
            return None
        if self.is_stale or name not in self.entries:
            await self.refresh_entries(client_request)
        if name not in self.entries and len(self._upstreams) == 1:
            # A single server may have unlisted entries, and otherwise returns its own error.
            return CatalogEntry(name, self._upstreams[0], b"{}", {"name": name})
        return self.entries.get(name)

    def build_list_response(self, definitions: Sequence[Fragment]) -> Message:
        return merge_pages(list(self._last_pages.values()), self._kind, definitions)

    async def _load_definitions(self, upstream: Upstream, client_request: Message) -> None:
        self.errors_by_server.pop(upstream.name, None)
        try:
            await upstream.ensure_connected()
            definitions = []
            if upstream.has_capability(self._kind):
                definitions = await self._fetch_all_pages(upstream, client_request)
            self._definitions_by_server[upstream.name] = definitions
        except RpcError as error:
            logger.warning("%s", error)
            self.errors_by_server[upstream.name] = str(error)

    async def _fetch_all_pages(self, upstream: Upstream, client_request: Message) -> list[Fragment]:
        """Return the raw definitions that `upstream` lists, except those without a name."""
        kind = self._kind
        definitions: list[Fragment] = []
        params: dict[str, Json] = {}
        for _ in range(_MAX_PAGES):
            page = await upstream.send_request(build_gateway_request(f"{kind}/list", client_request, **params))
            if page.error and page.error.get("code") != METHOD_NOT_FOUND:
                raise RpcError(f"the server {upstream.name!r} cannot list its {kind}: {page.error.get('message')}")
            self._last_pages[upstream.name] = page
            for raw, definition in zip(get_raw_items(page, kind), as_list(page.result.get(kind)), strict=True):
                if isinstance(as_object(definition).get("name"), str):
                    definitions.append(raw)
            cursor = page.result.get("nextCursor")
            if not cursor:
                return definitions
            params = {"cursor": cursor}
        raise RpcError(f"the server {upstream.name!r} lists more than {_MAX_PAGES} pages of {kind}")


def merge_pages(responses: Sequence[Message], key: str, items: Sequence[Fragment], cursor: Json = None) -> Message:
    """Return one list response with `items` under `key`, the other fields of `responses`, and their minimum TTL."""
    pages = [response for response in responses if not response.error]
    fields: dict[str, Fragment] = {}
    for page in pages:
        fields |= rawjson.split_object(page.fields["result"])
    fields.pop("nextCursor", None)
    fields[key] = rawjson.join_array(items)
    if cursor:
        fields["nextCursor"] = rawjson.encode_json(cursor)
    if len(pages) > 1 and "resultType" in fields:
        fields.pop("_meta", None)
        fields["ttlMs"] = b"%d" % min(page.ttl_ms for page in pages)
        fields["cacheScope"] = b'"private"'
    return Message(build_message().fields | {"result": rawjson.join_object(fields)})


def qualify_name(server_name: str, name: str) -> str:
    """Return `name` prefixed with `server_name`. A result that is too long is truncated and ends in a hash."""
    prefix = re.sub(r"[^A-Za-z0-9_-]", "_", server_name)
    qualified_name = f"{prefix}__{name}"
    if len(qualified_name) <= _MAX_NAME_LENGTH:
        return qualified_name
    suffix = f"_{xxhash.xxh32_hexdigest(rawjson.encode_json(qualified_name))}"
    return qualified_name[: _MAX_NAME_LENGTH - len(suffix)] + suffix


class LazyTools:
    """The built-in tools, which replace the servers' tools in the list when there are more than `lazy_above`.

    A changed tool list invalidates a client's prompt cache, and some clients ignore the change. So the list stays
    constant: `search_tools` returns definitions in its result, and `call_tool` calls them.
    """

    def __init__(self, config: GatewaySettings, catalog: Catalog, client: McpClient, ranker: Ranker) -> None:
        self._config = config
        self._catalog = catalog
        self._client = client
        self._ranker = ranker
        self._loaded_names: dict[str, None] = {}
        """An ordered set of the tools whose definitions a search has returned."""
        self._tool_index = ""

    @property
    def is_active(self) -> bool:
        """True if listing is lazy. It stays True once a lazy list was sent, since the client may still use that."""
        return bool(self._tool_index) or len(self._catalog.entries) > self._config.lazy_above

    @property
    def _should_announce(self) -> bool:
        # In the stateless protocol, a list must not depend on the caller.
        return self._config.announce_tools and not self._client.first_request.is_stateless

    def list_definitions(self) -> list[Fragment]:
        """Return the raw tool definitions for a `tools/list` response."""
        expand_definition = _encode_builtin_tool(EXPAND_TOOL.name, EXPAND_TOOL.description, EXPAND_TOOL.schema)
        entries = self._catalog.entries
        if not self.is_active:
            return [*(entry.encode_definition() for entry in entries.values()), expand_definition]
        if not self._tool_index:
            self._tool_index = _build_tool_index(list(entries.values()))
        definitions: list[Fragment] = [expand_definition, *_encode_lazy_tools(self._tool_index)]
        if self._should_announce:
            definitions += [entries[name].encode_definition() for name in self._loaded_names if name in entries]
        return definitions

    async def handle_call(self, request: Message, emit: Emit) -> Message:
        """Return the response to a call of `search_tools` or `release_capabilities`."""
        arguments = as_object(request.params.get("arguments"))
        previous_loaded_count = len(self._loaded_names)
        if request.params["name"] == RELEASE_TOOL_NAME:
            text = self._release_tools(str(arguments.get("domain") or ""))
        else:
            text = await self._search_tools(str(arguments.get("query") or ""))
        if self._should_announce and len(self._loaded_names) != previous_loaded_count:
            emit(build_message(method="notifications/tools/list_changed"))
        return build_tool_response(text)

    async def _search_tools(self, query: str) -> str:
        """Return the definitions of the tools that `query` names exactly, or else of those that match it best."""
        entries = list(self._catalog.entries.values())
        words = set(re.findall(r"[\w./-]+", query))
        exact_matches = [entry for entry in entries if entry.name in words]
        if exact_matches and len(exact_matches) == len(words):
            return self._load_tools(exact_matches)

        search_texts = [_build_search_text(entry) for entry in entries]
        scores = await asyncio.to_thread(self._ranker.score_chunks, search_texts, query)
        ranked_indexes = sorted(range(len(entries)), key=lambda index: -scores[index])
        matches = [entries[index] for index in ranked_indexes if scores[index] > 0]
        if not matches:
            return f"No tool matches. The tools are: {', '.join(self._catalog.entries)}"

        best_matches = matches[:_MAX_SEARCH_RESULTS]
        other_matches = matches[_MAX_SEARCH_RESULTS : _MAX_SEARCH_RESULTS + _MAX_EXTRA_NAMES]
        new_matches = [entry for entry in best_matches if entry.name not in self._loaded_names]
        names_by_title = {
            "Shown earlier": [entry.name for entry in best_matches if entry.name in self._loaded_names],
            "Less likely": [entry.name for entry in other_matches],
        }
        sections = []
        if new_matches:
            sections.append(self._load_tools(new_matches))
        for title, names in names_by_title.items():
            if names:
                sections.append(f"{title} (an exact name shows its schema): {', '.join(names)}")
        return "\n".join(sections)

    def _load_tools(self, entries: list[CatalogEntry]) -> str:
        """Mark `entries` as loaded, and return their definitions, one per line."""
        self._loaded_names |= dict.fromkeys(entry.name for entry in entries)
        return "\n".join(msgspec.json.format(entry.encode_definition(), indent=-1).decode() for entry in entries)

    def _release_tools(self, domain: str) -> str:
        """Unload the tool or server named `domain`, or all tools if it is empty, and return a summary."""
        entries = self._catalog.entries
        names = [
            name
            for name in self._loaded_names
            if name not in entries or domain in ("", name, entries[name].upstream.name)
        ]
        for name in names:
            del self._loaded_names[name]
        return f"Released {format_count(len(names), 'tool')}; {len(self._loaded_names)} still loaded."


def unwrap_tool_call(request: Message) -> Message:
    """Return the `tools/call` request that the `call_tool` `request` wraps."""
    arguments = as_object(request.params.get("arguments"))
    if not isinstance(arguments.get("name"), str) or not isinstance(arguments.get("arguments"), dict | None):
        raise RpcError(f"{CALL_TOOL_NAME} takes `name`, a string, and `arguments`, an object", INVALID_PARAMS)
    raw_params = rawjson.split_object(request.fields["params"])
    raw_arguments = rawjson.split_object(raw_params["arguments"])
    inner_arguments = raw_arguments["arguments"] if arguments.get("arguments") else b"{}"
    return request.with_edits((("params", "name"), raw_arguments["name"]), (("params", "arguments"), inner_arguments))


def _build_tool_index(entries: list[CatalogEntry]) -> str:
    """Return each server's name with some of its tool names, which tells the model what it can search for."""
    names_by_server: dict[str, list[str]] = {}
    for entry in entries:
        names_by_server.setdefault(entry.upstream.name, []).append(entry.name)
    max_width = max(10, _MAX_INDEX_CHARACTERS // len(names_by_server))
    summaries = []
    for server_name, names in names_by_server.items():
        sample = textwrap.shorten(", ".join(names), max_width, placeholder=" …")
        summaries.append(f"{server_name}, {format_count(len(names), 'tool')} ({sample})")
    return "; ".join(summaries)


def _build_search_text(entry: CatalogEntry) -> str:
    properties = as_object(as_object(entry.definition.get("inputSchema")).get("properties"))
    name = re.sub(r"[_.-]", " ", entry.name)
    description = str(entry.definition.get("description", ""))[:600]
    return f"{name}. {name}: {description} {entry.upstream.name} {' '.join(properties)}"


def _encode_lazy_tools(tool_index: str) -> list[bytes]:
    return [
        _encode_builtin_tool(
            SEARCH_TOOL_NAME,
            f"Find tools and their input schemas, by task or exact name. Available: {tool_index}",
            _build_input_schema(query=_STRING_SCHEMA),
        ),
        _encode_builtin_tool(
            CALL_TOOL_NAME,
            f"Run a tool that {SEARCH_TOOL_NAME} found.",
            _build_input_schema(name=_STRING_SCHEMA, arguments={"type": "object"}),
            is_read_only=False,
        ),
        _encode_builtin_tool(
            RELEASE_TOOL_NAME,
            "Unload found tools: one tool, one server's, or with no domain all.",
            {"type": "object", "properties": {"domain": _STRING_SCHEMA}},
        ),
    ]


def _build_input_schema(**properties: Json) -> dict[str, Json]:
    """Return an object schema in which only the first of `properties` is required."""
    return {"type": "object", "properties": properties, "required": list(properties)[:1]}


def _encode_builtin_tool(name: str, description: str, schema: dict[str, Json], *, is_read_only: bool = True) -> bytes:
    definition: dict[str, Json] = {
        "name": name,
        "description": description,
        "inputSchema": schema,
        # Claude Code would otherwise hide the tool behind its own tool search.
        "_meta": {"anthropic/alwaysLoad": True},
    }
    if is_read_only:
        definition["annotations"] = _READ_ONLY_ANNOTATIONS
    return rawjson.encode_json(definition)
