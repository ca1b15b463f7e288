"""Gemini's generateContent and streamGenerateContent, with or without the Code Assist (Google login) envelope."""

from collections.abc import Iterator
from dataclasses import replace
from http import HTTPStatus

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
    ToolDefinition,
    Usage,
    compute_identity,
    require_type,
)
from squeezr_addons.protocols.parser import ItemList, split_body
from squeezr_addons.protocols.usage import parse_gemini_usage
from squeezr_addons.rawjson import Fragment, Json, Path

# The API accepts each key in camel case and in snake case.
_CALL_KEYS = ("functionCall", "function_call")
_RESPONSE_KEYS = ("functionResponse", "function_response")
_DECLARATIONS_KEYS = ("functionDeclarations", "function_declarations")
_ERROR_STATUSES = {400: "INVALID_ARGUMENT", 403: "PERMISSION_DENIED", 404: "NOT_FOUND", 502: "UNAVAILABLE"}


def parse_request(body: bytes) -> Request:
    envelope, items = split_body(body, "contents", _parse_content)
    fields = envelope
    has_envelope = "contents" not in envelope
    if has_envelope:
        fields, items = split_body(bytes(envelope["request"]), "contents", _parse_content)
    parameters = models.parse_parameters(envelope | fields, "request", "contents", "tools")
    contents = require_type(items, ItemList)
    tools = ItemList(models.get_list_field(fields, "tools"), _parse_tool)

    def render_body(changes: RequestChanges) -> bytes:
        new_fields = fields | {"contents": rawjson.join_array(contents.render_items(changes.blocks, _encode_index))}
        definitions = tools.render_items(changes.preamble)
        if changes.added_tool:
            definitions = _add_tool(definitions, changes.added_tool)
        if definitions:
            new_fields["tools"] = rawjson.join_array(definitions)
        new_body = rawjson.join_object(new_fields)
        if has_envelope:
            return rawjson.join_object(envelope | {"request": new_body})
        return new_body

    tool_config = str(parameters.get("toolConfig") or parameters.get("tool_config")).upper()
    return Request(
        model=require_type(parameters.get("model", ""), str).removeprefix("models/"),
        preamble=tools.blocks,
        blocks=models.pair_results_with_calls(contents.blocks),
        render=render_body,
        can_add_tool=any(tool.kind is BlockKind.TOOL for tool in tools.blocks) and "'ANY'" not in tool_config,
    )


def _find_key(value: Json, keys: tuple[str, ...]) -> str:
    """Return the first of `keys` that is set in `value`, or an empty string."""
    return next((key for key in keys if value.get(key)), "")


def _add_tool(raw_tools: list[Fragment], tool: ToolDefinition) -> list[Fragment]:
    """Return `raw_tools` with `tool` in the first function list, because some models accept only one such list."""
    for index, raw_tool in enumerate(raw_tools):
        fields = rawjson.split_object(raw_tool)
        key = _find_key(fields, _DECLARATIONS_KEYS)
        if key:
            function = {"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.schema}
            declarations = rawjson.join_array([*rawjson.split_array(fields[key]), rawjson.encode_json(function)])
            return [*raw_tools[:index], rawjson.join_object(fields | {key: declarations}), *raw_tools[index + 1 :]]
    return raw_tools


def _parse_content(content: Json) -> Iterator[Block]:
    role = "assistant" if content.get("role") == "model" else "user"
    for index, part in enumerate(require_type(content.get("parts") or [], list)):
        yield from _parse_part(role, part, ("parts", index))


def _parse_part(role: str, part: Json, path: Path) -> Iterator[Block]:
    call_key = _find_key(part, _CALL_KEYS)
    response_key = _find_key(part, _RESPONSE_KEYS)
    if call_key:
        # Clients generate an id for a call that had none, so the identity excludes the id.
        call = part[call_key]
        block = models.build_call_block(None, call["name"], call.get("args"))
        yield replace(block, call_id=require_type(call.get("id") or block.call_id, str), part_path=path)
    elif response_key:
        block = _parse_function_response(part[response_key], (*path, response_key, "response"))
        has_media = bool(part[response_key].get("parts"))
        yield replace(block, part_path=path, has_opaque_content=block.has_opaque_content or has_media)
    elif "text" in part:
        if not part.get("thought"):
            yield from models.parse_message_part(role, require_type(part["text"], str), (*path, "text"))
    else:
        other_fields = {key: value for key, value in part.items() if not key.startswith("thought")}
        if other_fields:
            yield from models.parse_message_part(role, other_fields)


def _parse_function_response(function_response: Json, path: Path) -> Block:
    response = require_type(function_response.get("response") or {}, dict)
    parts = [(value, (*path, key)) for key, value in response.items()]
    block = models.build_result_block(function_response.get("id") or "", parts, function_response["name"])
    block.is_error = bool(response.get("error"))
    error_path = (*path, "error")
    if block.name.endswith("squeezr_expand") and block.paths == (error_path,):
        # The original that replaces the error goes under `output`, and `error` is removed.
        block.paths = ((*path, "output"),)
        block.success_edits = ((error_path, None),)
    return block


def _encode_index(part: Json, block: Block, rewrite: BlockRewrite) -> Json:
    is_call = block.kind is BlockKind.CALL
    key = _find_key(part, _CALL_KEYS if is_call else _RESPONSE_KEYS)
    fields = {"id": part[key]["id"]} if "id" in part[key] else {}
    content = {"args": {"id": rewrite.index_id}} if is_call else {"response": {"output": rewrite.texts[0]}}
    return {key: {**fields, "name": rewrite.tool, **content}}


def _parse_tool(tool: Json) -> Iterator[Block]:
    key = _find_key(tool, _DECLARATIONS_KEYS)
    if not key:
        yield Block(BlockKind.OTHER, compute_identity(tool))
        return
    for index, function in enumerate(tool[key]):
        yield replace(models.build_tool_block(function, (key, index)), part_path=(key, index))


class GeminiResponse(ModelResponse):
    def __init__(self) -> None:
        super().__init__()
        self._text_chunks: list[str] = []

    def read_event(self, event: Json) -> None:
        chunks = event if isinstance(event, list) else [event]  # a stream without `alt=sse` is an array
        for chunk in chunks:
            self._read_chunk(chunk.get("response", chunk))

    def _read_chunk(self, chunk: Json) -> None:
        self.id = str(chunk.get("responseId") or self.id)
        self.error = models.get_error_message(chunk) or self.error
        usage = chunk.get("usageMetadata")
        if isinstance(usage, dict) and ("promptTokenCount" in usage or "candidatesTokenCount" in usage):
            self.usage = parse_gemini_usage(usage) or Usage()
        for candidate in (chunk.get("candidates") or [])[:1]:
            for block in _parse_content((candidate.get("content") or {}) | {"role": "model"}):
                if block.kind is BlockKind.ASSISTANT_TEXT:
                    self._text_chunks += block.texts
                else:
                    self._flush_text()
                    self.blocks.append(block)
            if candidate.get("finishReason"):
                self._flush_text()

    def _flush_text(self) -> None:
        self.blocks += models.parse_message_part("assistant", "".join(self._text_chunks))
        self._text_chunks = []


def build_error_body(status: int, message: str) -> Json:
    status_name = _ERROR_STATUSES.get(status, HTTPStatus(status).name)
    return {"error": {"code": status, "message": message, "status": status_name}}


def _parse_model_from_path(path: str) -> str:
    return path.partition("/models/")[2].partition(":")[0]


def _matches_path(path: str) -> bool:
    return path.endswith((":generateContent", ":streamGenerateContent"))


API = Api("gemini", _matches_path, parse_request, GeminiResponse, build_error_body, _parse_model_from_path)
