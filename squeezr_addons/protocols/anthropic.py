"""Anthropic's Messages API."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from squeezr_addons import rawjson
from squeezr_addons.protocols import models
from squeezr_addons.protocols.models import (
    Api,
    Block,
    BlockKind,
    BlockRewrite,
    ModelResponse,
    Request,
    RequestChanges,
    Transcript,
    Usage,
    compute_identity,
    require_type,
)
from squeezr_addons.protocols.parser import ItemList, ItemParser, split_body
from squeezr_addons.protocols.usage import parse_anthropic_usage
from squeezr_addons.rawjson import Edit, Fragment, Json, Path

_CACHE_TTL_SECONDS = {"5m": 300, "1h": 3600}
_TTL_NAMES = {seconds: name for name, seconds in _CACHE_TTL_SECONDS.items()}
_MAX_CACHE_MARKERS = 4
_INHERITED_KEYS = ("system", "tools")
# Blocks that stay valid when the calls and the thinking around them are removed.
_INDEPENDENT_BLOCK_TYPE = re.compile(
    r"image|document|search_result|container_upload|compaction|thinking|tool_addition|tool_removal|mcp_tool_listing"
    r"|\w+_tool_(?:use|result)"
)
_ATTESTATION_TOKEN = re.compile(r"x-anthropic-billing-header:[^\n]*\bcch=")
# On Vertex AI, Claude Code leaves the token's placeholder in every request. A constant attests no body.
_VERTEX_ATTESTATION_TOKEN = re.compile(r"x-anthropic-billing-header:[^\n]*\bcch=(?!00000;)")
_UNKNOWN_TTL_SECONDS = 24 * 3600
_FORCED_TOOL_CHOICES = ("any", "tool")
_TOOL_CHANGE_TYPES = ("tool_addition", "tool_removal")
_SEPARATELY_BILLED_TYPES = ("compaction", "advisor_message")
_DELTA_KEYS = ("text", "partial_json", "signature", "content", "encrypted_content")
_ERROR_TYPES = {
    400: "invalid_request_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}


def parse_request(body: bytes) -> Request:
    fields, items = split_body(body, "messages", _parse_message)
    parameters = models.parse_parameters(fields, "messages", "tools")
    messages = require_type(items, ItemList)
    tools = ItemList(models.get_list_field(fields, "tools"), _parse_tool)
    is_system_list = isinstance(parameters.get("system"), list)
    system_array = fields["system"] if is_system_list else rawjson.encode_json([parameters.get("system")])
    system = ItemList(system_array, _parse_system_part)

    preamble = tools.blocks + system.blocks
    marker_indexes = [index for index, block in enumerate(messages.blocks) if block.cache_marker_ttls]
    marked_blocks = preamble + [messages.blocks[index] for index in marker_indexes]
    marker_ttls = [ttl for block in marked_blocks for ttl in block.cache_marker_ttls]
    marker_ttls += _list_cache_ttls(parameters)

    def extend_transcript(transcript: Transcript) -> Transcript:
        inherited_fields = {key: bytes(fields[key]) for key in _INHERITED_KEYS if key in fields}
        return Transcript(
            (*transcript.items, *map(bytes, messages.raw_items)), {**transcript.fields, **inherited_fields}
        )

    def build_whole_request(transcript: Transcript) -> Request:
        # The markers of all earlier requests together would exceed the limit.
        whole_items = [*(_set_cache_markers(item, None) for item in transcript.items), *messages.raw_items]
        whole_fields = {"messages": rawjson.join_array(whole_items), "thread": b'{"type":"create"}'}
        return parse_request(rawjson.join_object({**transcript.fields, **fields, **whole_fields}))

    def render_body(changes: RequestChanges) -> bytes:
        ttl_name = _TTL_NAMES.get(changes.cache_ttl_seconds)
        has_free_marker = 0 < len(marker_ttls) < _MAX_CACHE_MARKERS and len(set(marker_ttls)) == 1
        breakpoint_index = changes.breakpoint_index if has_free_marker else None

        def set_ttl(raw_item: Fragment, blocks: Sequence[Block], start: int) -> Fragment:
            return _set_cache_markers(raw_item, ttl_name) if ttl_name and blocks[0].cache_marker_ttls else raw_item

        def edit_message(raw_item: Fragment, blocks: Sequence[Block], start: int) -> Fragment:
            if breakpoint_index is not None and start <= breakpoint_index < start + len(blocks):
                marker_ttl = ttl_name or _TTL_NAMES.get(marker_ttls[0])
                raw_item = _add_cache_marker(raw_item, blocks[breakpoint_index - start].call_id, marker_ttl)
            return set_ttl(raw_item, blocks, start)

        edit_item = edit_message if ttl_name or breakpoint_index is not None else None
        edited_indexes = marker_indexes if breakpoint_index is None else [*marker_indexes, breakpoint_index]
        raw_messages = messages.render_items(changes.blocks, _encode_index, edit_item, edited_indexes)
        new_fields = fields | {"messages": rawjson.join_array(raw_messages)}
        if ttl_name and parameters.get("cache_control"):
            new_fields["cache_control"] = rawjson.encode_json(parameters["cache_control"] | {"ttl": ttl_name})
        definitions = tools.render_items(changes.preamble, edit_item=set_ttl)
        if changes.added_tool:
            tool = changes.added_tool
            definition = {"name": tool.name, "description": tool.description, "input_schema": tool.schema}
            definitions.append(rawjson.encode_json(definition))
        if definitions:
            new_fields["tools"] = rawjson.join_array(definitions)
        system_rewrites = changes.preamble[len(tools.blocks) :]
        if any(system_rewrites) or (ttl_name and is_system_list):
            system_parts = system.render_items(system_rewrites, edit_item=set_ttl)
            new_fields["system"] = rawjson.join_array(system_parts) if is_system_list else system_parts[0]
        return rawjson.join_object(new_fields)

    has_client_tools = any(tool.kind is BlockKind.TOOL for tool in tools.blocks)
    context_edits = (parameters.get("context_management") or {}).get("edits") or []
    thread = parameters.get("thread") or {}
    is_continuation = thread.get("type") == "continue"
    has_server_edits = any(not edit["type"].startswith("clear_thinking") for edit in context_edits)
    short_ttl = _CACHE_TTL_SECONDS["5m"]
    # A thread's continuation inherits markers that we cannot change with the others.
    can_set_ttl = not thread and set(marker_ttls) == {short_ttl}
    # Bedrock and Vertex AI take the model from the path, and the version from the body.
    model = parameters.get("model", "") if "anthropic_version" in parameters else parameters["model"]
    is_vertex = str(parameters.get("anthropic_version")).startswith("vertex-")
    attestation_token = _VERTEX_ATTESTATION_TOKEN if is_vertex else _ATTESTATION_TOKEN
    return Request(
        model=require_type(model, str),
        preamble=preamble,
        blocks=messages.blocks,
        render=render_body,
        can_add_tool=has_client_tools and (parameters.get("tool_choice") or {}).get("type") not in _FORCED_TOOL_CHOICES,
        can_truncate_history=has_server_edits,
        cache_ttl_seconds=max([short_ttl if thread else 0, *marker_ttls]),
        previous_response_id=require_type(thread["previous_message_id"], str) if is_continuation else None,
        is_stateful=bool(thread),
        has_inherited_tools=is_continuation and "tools" not in fields,
        has_server_edits=has_server_edits or "compaction" in parameters,
        is_auxiliary=not parameters.get("cache_control") and _has_uncached_prompt(messages.blocks),
        has_attestation=any(attestation_token.match(text) for block in system.blocks for text in block.texts),
        cache_ttl_options=(short_ttl, _CACHE_TTL_SECONDS["1h"]) if can_set_ttl else None,
        extend_transcript=extend_transcript,
        build_whole_request=build_whole_request,
    )


def _has_uncached_prompt(blocks: Sequence[Block]) -> bool:
    """Return True if the last cache marker is on the last response, as when a client will not continue a request."""
    for block in reversed(blocks):
        if block.cache_ttl_seconds or block.is_from_model:
            return block.is_from_model and block.cache_ttl_seconds > 0
    return False


def _encode_index(part: Json, block: Block, rewrite: BlockRewrite) -> Json:
    marker = {"cache_control": part["cache_control"]} if "cache_control" in part else {}
    if block.kind is BlockKind.RESULT:
        return {"type": "tool_result", "tool_use_id": block.call_id, "content": rewrite.texts[0], **marker}
    return {"type": "tool_use", "id": block.call_id, "name": rewrite.tool, "input": {"id": rewrite.index_id}, **marker}


def _set_cache_markers(raw_item: Fragment, ttl_name: str | None) -> Fragment:
    """Return `raw_item` with `ttl_name` in each cache marker on it and its content. None removes the markers."""
    if bytes(memoryview(raw_item)[:1]) != b"{" or b'"cache_control"' not in bytes(raw_item):
        return raw_item
    fields = rawjson.split_object(raw_item)
    marker = rawjson.decode_json(fields.pop("cache_control", b"null"))
    if marker and ttl_name:
        fields["cache_control"] = rawjson.encode_json(marker | {"ttl": ttl_name})
    if bytes(memoryview(fields.get("content", b""))[:1]) == b"[":
        parts = rawjson.split_array(fields["content"])
        fields["content"] = rawjson.join_array(_set_cache_markers(part, ttl_name) for part in parts)
    return rawjson.join_object(fields)


def _add_cache_marker(raw_message: Fragment, call_id: str, ttl_name: str | None) -> Fragment:
    """Return `raw_message` with a cache marker on the result of `call_id`."""
    marker = {"type": "ephemeral"} if ttl_name == "5m" else {"type": "ephemeral", "ttl": ttl_name}
    for index, part in enumerate(rawjson.decode_json(raw_message)["content"]):
        if part.get("tool_use_id") == call_id and ttl_name:
            return rawjson.apply_edits(
                raw_message, [(("content", index, "cache_control"), rawjson.encode_json(marker))]
            )
    return raw_message


def _list_cache_ttls(item: Json) -> list[int]:
    """Return the TTL in seconds of each cache marker on `item` and its content."""
    if not isinstance(item, dict):
        return []
    ttls = []
    marker = item.get("cache_control")
    if marker:
        ttls.append(_CACHE_TTL_SECONDS.get(marker.get("ttl") or "5m", _UNKNOWN_TTL_SECONDS))
    content = item.get("content")
    if isinstance(content, list):
        ttls += [ttl for part in content for ttl in _list_cache_ttls(part)]
    return ttls


def _add_cache_ttl(item_parser: ItemParser) -> ItemParser:
    """Wrap `item_parser` so that each block gets the cache TTL of its item."""

    def parse_item(item: Json) -> Iterator[Block]:
        ttls = tuple(_list_cache_ttls(item))
        for index, block in enumerate(item_parser(item)):
            block.cache_ttl_seconds = max(ttls, default=0)
            block.cache_marker_ttls = () if index else ttls
            yield block

    return parse_item


def _iter_content_blocks(content: Json, path: Path) -> Iterator[tuple[Json, Path, Path]]:
    """Yield each content block in `content` with its path and the path of its text."""
    if isinstance(content, str):
        yield {"type": "text", "text": content}, path, path
    elif content is not None:
        for index, content_block in enumerate(require_type(content, list)):
            yield models.strip_cache_markers(content_block), (*path, index), (*path, index, "text")


@_add_cache_ttl
def _parse_message(message: Json) -> Iterator[Block]:
    for content_block, path, text_path in _iter_content_blocks(message["content"], ("content",)):
        block = _parse_block(message["role"], content_block, path, text_path)
        if message.get("clear_at") not in (None, "never"):  # the server drops it, so nothing may depend on its text
            block.kind = BlockKind.OTHER
        block.part_path = path
        yield block


def _parse_block(role: str, content_block: Json, path: Path = (), text_path: Path = ()) -> Block:
    is_from_model = role == "assistant"
    block_type = content_block.get("type")
    match block_type:
        case "text":
            text = require_type(content_block["text"], str)
            return Block(
                BlockKind.ASSISTANT_TEXT if is_from_model else BlockKind.PROMPT,
                compute_identity(role, text),
                is_from_model,
                texts=(text,),
                paths=(text_path,),
                is_instruction=role == "system",
            )
        case "thinking" | "redacted_thinking":
            signature = content_block.get("signature") or content_block.get("data")
            if signature:
                return Block(
                    BlockKind.THINKING, compute_identity(signature), is_from_model, signature_length=len(signature)
                )
        case "tool_use":
            return _parse_tool_use(content_block, is_from_model)
        case "tool_result":
            return _parse_tool_result(content_block, path)
    return Block(
        BlockKind.OTHER,
        compute_identity(role, content_block),
        is_from_model,
        referenced_tools=_get_changed_tools(content_block),
        is_context_boundary=block_type == "compaction",
        is_unknown=not _INDEPENDENT_BLOCK_TYPE.fullmatch(str(block_type)),
    )


def _get_changed_tools(content_block: Json) -> tuple[str, ...]:
    """Return the names of the tools that `content_block` adds or removes by reference."""
    names = []
    for change in (content_block, *(content_block.get("tool_changes") or ())):
        if change.get("type") in _TOOL_CHANGE_TYPES and change["tool"].get("type") == "tool_reference":
            names.append(require_type(change["tool"]["name"], str))
    return tuple(names)


def _parse_tool_use(tool_use: Json, is_from_model: bool) -> Block:
    call_id = require_type(tool_use["id"], str)
    name = require_type(tool_use["name"], str)
    arguments = require_type(tool_use["input"], dict)
    return Block(
        BlockKind.CALL,
        compute_identity(call_id, name, arguments),
        is_from_model,
        call_id=call_id,
        name=name,
        arguments=arguments,
        is_programmatic=models.is_programmatic_call(tool_use),
    )


def _parse_tool_result(result: Json, path: Path) -> Block:
    entries = list(_iter_content_blocks(result.get("content"), (*path, "content")))
    parts = [part for part, _, _ in entries]
    text_entries = [(part, text_path) for part, _, text_path in entries if part.get("type") == "text"]
    success_edits: list[Edit] = []
    if result.get("is_error"):
        success_edits.append(((*path, "is_error"), b"false"))
    if result.get("status") == "failed":
        success_edits.append(((*path, "status"), b'"completed"'))
    is_error = bool(success_edits)
    images = models.extract_images([(part, part_path) for part, part_path, _ in entries])
    return Block(
        BlockKind.RESULT,
        compute_identity(result["tool_use_id"], is_error, parts),
        texts=tuple(require_type(part["text"], str) for part, _ in text_entries),
        paths=tuple(text_path for _, text_path in text_entries),
        call_id=require_type(result["tool_use_id"], str),
        images=images,
        has_opaque_content=len(text_entries) + len(images) < len(parts) or result.get("status") == "running",
        referenced_tools=tuple(str(part.get("tool_name")) for part in parts if part.get("type") == "tool_reference"),
        is_error=is_error,
        success_edits=tuple(success_edits),
    )


@_add_cache_ttl
def _parse_tool(tool: Json) -> Iterator[Block]:
    identity = compute_identity(models.strip_cache_markers(tool))
    name = require_type(tool.get("name", ""), str)
    if "input_schema" not in tool:  # a tool that the provider defines
        yield Block(BlockKind.OTHER, identity, name=name)
        return
    block = Block(BlockKind.TOOL, identity, name=name)
    if tool.get("defer_loading"):  # it costs nothing until a tool search references it, so it is never removed
        block.referenced_tools = (name,)
    else:
        block.definition_length = len(rawjson.encode_json(tool))
    description = tool.get("description")
    if isinstance(description, str):
        block.texts = (description,)
        block.paths = (("description",),)
    yield block


@_add_cache_ttl
def _parse_system_part(part: Json) -> Iterator[Block]:
    if isinstance(part, str):
        yield Block(BlockKind.SYSTEM, compute_identity("system", part), texts=(part,), paths=((),))
    elif part is not None:
        text = require_type(part["text"], str)
        yield Block(BlockKind.SYSTEM, compute_identity("system", text), texts=(text,), paths=(("text",),))


class MessagesResponse(ModelResponse):
    def __init__(self) -> None:
        super().__init__()
        self._open_blocks: dict[int, tuple[Json, dict[str, list[str]]]] = {}
        """By index, each unfinished content block and its deltas by key."""
        self._usage_fields: dict[str, Json] = {}
        self._has_delta = False
        self._content: list[Json] = []
        self.items = [{"role": "assistant", "content": self._content}]

    def read_event(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                if event["delta"].get("citation"):
                    content_block, _ = self._open_blocks[event["index"]]
                    content_block["citations"] = [*(content_block.get("citations") or ()), event["delta"]["citation"]]
                for key in _DELTA_KEYS:
                    if event["delta"].get(key):
                        _, deltas = self._open_blocks[event["index"]]
                        deltas.setdefault(key, []).append(event["delta"][key])
            case "content_block_start":
                self._open_blocks[event["index"]] = (event["content_block"], {})
            case "content_block_stop":
                self._finish_block(*self._open_blocks.pop(event["index"]))
            case "message_start":
                self.read_event(event["message"] | {"type": "message"})
            case "message":
                self.id = str(event.get("id") or "")
                self._update_usage(event)
                for content_block in event.get("content") or []:
                    self._finish_block(content_block, {})
            case "message_delta":
                if not self._has_delta:  # the count in `message_start` covers only the first tokens
                    self._usage_fields.pop("output_tokens", None)
                self._has_delta = True
                self._update_usage(event)
            case "error":
                self.error = str(event["error"]["message"])

    def _finish_block(self, content_block: Json, deltas: dict[str, list[str]]) -> None:
        arguments_json = "".join(deltas.pop("partial_json", []))
        if arguments_json:
            with suppress(ValueError):  # truncated by `max_tokens`; the usage event must still be read
                content_block["input"] = rawjson.decode_json(arguments_json)
        content_block |= {key: (content_block.get(key) or "") + "".join(chunks) for key, chunks in deltas.items()}
        self._content.append(content_block)
        self.blocks.append(_parse_block("assistant", content_block))

    def _update_usage(self, event: Json) -> None:
        new_fields = event.get("usage")
        if isinstance(new_fields, dict):
            self._usage_fields |= {key: value for key, value in new_fields.items() if value is not None}
        self.price_tiers = [str(self._usage_fields.get(key)) for key in ("speed", "inference_geo")]
        applied_edits = (event.get("context_management") or {}).get("applied_edits")
        if applied_edits:
            self.cleared_result_count = sum(int(edit.get("cleared_tool_uses") or 0) for edit in applied_edits)
        usage = parse_anthropic_usage(self._usage_fields)
        side_usage = _parse_side_usage(self._usage_fields.get("iterations", []))
        self.usage = usage if usage and side_usage is not None else Usage()
        self.side_usage = side_usage or []


def _parse_side_usage(iterations: Json) -> list[tuple[str, Usage]] | None:
    """Return the model and usage of each separately billed iteration, or None if a usage is unknown."""
    if not isinstance(iterations, list) or not all(isinstance(iteration, dict) for iteration in iterations):
        return None
    side_usage = []
    for iteration in iterations:
        if iteration.get("type") in _SEPARATELY_BILLED_TYPES:
            usage = parse_anthropic_usage(iteration)
            if usage is None:
                return None
            side_usage.append((str(iteration.get("model") or ""), usage))
    return side_usage


def build_error_body(status: int, message: str) -> Json:
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}}


def build_keepalive_body(body: bytes) -> bytes | None:
    """Return `body` changed to read its prompt cache and generate no output.

    Return None if `body` has a parameter that requires output tokens: changing it would invalidate the cache.
    """
    fields = rawjson.split_object(body)

    def get_nested_value(field_name: str, key: str) -> object:
        return (rawjson.decode_json(fields.get(field_name, b"null")) or {}).get(key)

    if (
        get_nested_value("thinking", "type") == "enabled"
        or get_nested_value("tool_choice", "type") in _FORCED_TOOL_CHOICES
        or get_nested_value("output_config", "format")
        or "thread" in fields
        or "compaction" in fields
    ):
        return None
    return rawjson.join_object(fields | {"max_tokens": b"0", "stream": b"false"})


API = Api("anthropic", lambda path: path.endswith("/v1/messages"), parse_request, MessagesResponse, build_error_body)
