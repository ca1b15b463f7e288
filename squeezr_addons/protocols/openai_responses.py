"""OpenAI's Responses API. A WebSocket `response.create` frame has the same format as an HTTP request body."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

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
from squeezr_addons.protocols.openai_chat import build_error_body
from squeezr_addons.protocols.parser import ItemList, split_body
from squeezr_addons.protocols.usage import parse_responses_usage
from squeezr_addons.rawjson import Fragment, Json

REQUEST_FRAME_TYPE = "response.create"
FINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed", "error")

_SCRIPT_HEADERS = ("Script completed\n", "Script failed\n", "Script running", "Script terminated\n")
_MODEL_ITEM_TYPES = ("item_reference", "program", "mcp_approval_request")
# The items that a model makes and that are valid without their `id`.
_OPTIONAL_ID_TYPES = ("message", "web_search_call", "tool_search_call", "apply_patch_call")
_SQUEEZR_NAMESPACE = "mcp__squeezr"
_EXPAND_TOOL_NAME = f"{_SQUEEZR_NAMESPACE}__squeezr_expand"
NAMESPACED_EXPAND_TOOL = f"{_SQUEEZR_NAMESPACE}.squeezr_expand"
"""The `Block.name` of a block that offers the expand tool in a namespace."""
REMOVED_EXPAND_TOOL = f"{_SQUEEZR_NAMESPACE} removed"
"""The `Block.name` of a block that takes that offer back."""
SCRIPT_TOOL_NAME = "exec"
"""The tool through which a model in Codex's code mode calls all other tools."""
_COMPACTION_TRIGGER = "compaction_trigger"
# Items that stay valid when the calls and the reasoning around them are removed.
_INDEPENDENT_ITEM_TYPE = re.compile(
    r"\w+_call(?:_output)?|tool_search_output|mcp_\w+|compaction|configuration_update|current_time_reminder|agent_message"
)
# Matches the developer message in which Codex lists our MCP server among its deferred tools.
_DEFERRED_NAMESPACE_PATTERN = re.compile(
    rf"<tools>\n(?:Added d|D)eferred tool namespaces:\n(?:- .*\n)*?- {_SQUEEZR_NAMESPACE}[:\n]"
)
_REMOVED_NAMESPACE_PATTERN = re.compile(
    rf"<tools>\n(?:.*\n)*?Removed deferred tool namespaces:\n(?:- .*\n)*?- {_SQUEEZR_NAMESPACE}[:\n]"
)


def parse_request(body: bytes) -> Request:
    fields, parsed_items = split_body(body, "input", _parse_item)
    parameters = models.parse_parameters(fields, "input", "tools")
    raw_input = models.get_list_field(fields, "input")
    is_string_input = bytes(memoryview(raw_input)[:1]) == b'"'
    if is_string_input:
        raw_input = b'[{"role":"user","content":%b}]' % bytes(raw_input)
    items = parsed_items or ItemList(raw_input, _parse_item)
    tools = ItemList(models.get_list_field(fields, "tools"), _parse_tool)

    def extend_transcript(transcript: Transcript) -> Transcript:
        return Transcript((*transcript.items, *map(bytes, items.raw_items)))

    def build_whole_request(transcript: Transcript) -> Request:
        whole_fields = fields | {"input": rawjson.join_array(extend_transcript(transcript).items)}
        del whole_fields["previous_response_id"]
        return parse_request(rawjson.join_object(whole_fields))

    def render_body(changes: RequestChanges) -> bytes:
        def remove_item_id(raw_item: Fragment, blocks: Sequence[Block], start: int) -> Fragment:
            """The API refuses an item with an id unless the reasoning that came with it is present."""
            if start >= changes.compacted_block_count or not blocks[0].has_item_id:
                return raw_item
            return rawjson.join_object({key: raw for key, raw in rawjson.split_object(raw_item).items() if key != "id"})

        new_fields = dict(fields)
        if any(changes.blocks) and not is_string_input:
            edit_item = remove_item_id if changes.compacted_block_count else None
            new_fields["input"] = rawjson.join_array(items.render_items(changes.blocks, _encode_index, edit_item))
        if changes.cache_ttl_seconds:
            models.set_openai_long_ttl(new_fields)
        definitions = tools.render_items(changes.preamble)
        if changes.added_tool:
            tool = changes.added_tool
            function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
            definitions.append(rawjson.encode_json({"type": "function", **function, "strict": False}))
        if definitions:
            new_fields["tools"] = rawjson.join_array(definitions)
        return rawjson.join_object(new_fields)

    server_conversation = parameters.get("conversation")
    previous_id = parameters.get("previous_response_id") or server_conversation
    has_truncation = parameters.get("truncation") == "auto" or parameters.get("context_management")
    return Request(
        model=require_type(parameters.get("model", ""), str),
        preamble=tools.blocks,
        blocks=items.blocks,
        render=render_body,
        can_add_tool=bool(tools.blocks) and parameters.get("tool_choice") in (None, "auto"),
        can_truncate_history=bool(has_truncation or server_conversation),
        previous_response_id=str(previous_id) if previous_id else None,
        is_stateful=parameters.get("type") == REQUEST_FRAME_TYPE or parameters.get("store") is not False,
        json_tools=tuple(tool.name for tool in tools.blocks if tool.arguments),
        has_server_edits=bool(has_truncation or server_conversation),
        is_auxiliary=_is_auxiliary(parameters, items.blocks),
        cache_ttl_options=models.get_openai_ttl_options(parameters),
        extend_transcript=extend_transcript,
        build_whole_request=build_whole_request,
    )


def _is_auxiliary(parameters: Json, blocks: Sequence[Block]) -> bool:
    """Return True for a warm-up, a request for a summary, and any other that Codex does not label as a turn."""
    if _get_request_kind(parameters.get("client_metadata")) not in (None, "turn"):
        return True
    return parameters.get("generate") is False or any(block.name == _COMPACTION_TRIGGER for block in blocks[-1:])


def _get_request_kind(client_metadata: Json) -> Json:
    """Return Codex's `request_kind`, or None. It is usually inside a string that holds the turn's metadata as JSON."""
    if not isinstance(client_metadata, dict):
        return None
    turn_metadata = client_metadata.get("x-codex-turn-metadata")
    if isinstance(turn_metadata, str):
        with suppress(ValueError):
            turn_metadata = rawjson.decode_json(turn_metadata)
    return (turn_metadata if isinstance(turn_metadata, dict) else client_metadata).get("request_kind")


def _encode_index(item: Json, block: Block, rewrite: BlockRewrite) -> Json:
    is_script = rewrite.tool == SCRIPT_TOOL_NAME
    call_type = "custom_tool_call" if is_script else "function_call"
    if block.kind is BlockKind.RESULT:
        return {"type": f"{call_type}_output", "call_id": block.call_id, "output": rewrite.texts[0]}
    call = {"type": call_type, "call_id": block.call_id, "name": rewrite.tool}
    arguments = rawjson.encode_json({"id": rewrite.index_id}).decode()
    if is_script:
        return call | {"input": f"text(await tools.{_EXPAND_TOOL_NAME}({arguments}));"}
    if rewrite.tool == NAMESPACED_EXPAND_TOOL:
        call |= {"namespace": _SQUEEZR_NAMESPACE, "name": "squeezr_expand"}
    return call | {"arguments": arguments}


def _parse_item(item: Json) -> Iterator[Block]:
    for block in _parse_item_by_type(item):
        if models.is_programmatic_call(item):
            block = replace(block, is_programmatic=True)
        is_id_optional = block.kind is BlockKind.CALL or item.get("type", "message") in _OPTIONAL_ID_TYPES
        if "id" in item and block.is_from_model and is_id_optional:
            block = replace(block, has_item_id=True)
        yield block


def _parse_item_by_type(item: Json) -> Iterator[Block]:
    default_type = "message" if "role" in item else "item_reference"
    item_type = item.get("type") or default_type
    match item_type:
        case "message":
            yield from _parse_message(item)
        case "function_call" | "custom_tool_call":
            name = "__".join(filter(None, (item.get("namespace"), item["name"])))
            arguments = item["arguments"] if item_type == "function_call" else {"input": item["input"]}
            yield models.build_call_block(item["call_id"], name, arguments)
        case "local_shell_call":
            yield models.build_call_block(item.get("call_id"), "shell", {"command": item["action"]["command"]})
        case "shell_call":
            yield models.build_call_block(item["call_id"], "shell", {"command": "\n".join(item["action"]["commands"])})
        case "function_call_output" | "custom_tool_call_output" | "local_shell_call_output":
            yield from _parse_call_output(item.get("call_id") or item.get("id") or "", item["output"])
        case "shell_call_output":
            yield _parse_shell_output(item["call_id"], item["output"])
        case "additional_tools":
            # The identity excludes the tool list, which can change while the history stays the same.
            yield Block(BlockKind.OTHER, compute_identity(item_type))
        case "reasoning":
            # From GPT-6.2 on, it is bound to the preceding items.
            content = require_type(item.get("encrypted_content") or "", str)
            if content or item.get("id"):
                identity = compute_identity(content or item["id"])
                yield Block(BlockKind.THINKING, identity, is_from_model=True, signature_length=len(content))
        case _:
            is_from_model = item_type.endswith("_call") or item_type in _MODEL_ITEM_TYPES
            # The identity excludes the other fields, which clients trim before they resend the item.
            identity = compute_identity(item_type, item.get("call_id") or item.get("encrypted_content"))
            yield Block(
                BlockKind.OTHER,
                identity,
                is_from_model,
                name=item_type,
                is_context_boundary=item_type == "compaction",
                is_unknown=not _INDEPENDENT_ITEM_TYPE.fullmatch(item_type),
            )


def _parse_message(message: Json) -> Iterator[Block]:
    for block in models.parse_message_content(message["role"], message["content"]):
        if message["role"] == "developer" and any(map(_DEFERRED_NAMESPACE_PATTERN.match, block.texts)):
            block = replace(block, name=NAMESPACED_EXPAND_TOOL)
        elif message["role"] == "developer" and any(map(_REMOVED_NAMESPACE_PATTERN.match, block.texts)):
            block = replace(block, name=REMOVED_EXPAND_TOOL)
        yield block


def _parse_call_output(call_id: str, output: Json) -> Iterator[Block]:
    """Yield the result block for `output`, or one for each text that a Codex script printed."""
    parts = list(models.iter_content_parts(output, ("output",)))
    header = parts[0][0] if len(parts) >= 2 else None
    if not (isinstance(header, str) and header.startswith(_SCRIPT_HEADERS)):
        yield models.build_result_block(call_id, parts)
        return
    is_error = header.startswith("Script failed")
    # A script that stopped early printed only some of its texts, so the total is unknown.
    part_count = len(parts) - 1 if header.startswith("Script completed") else 0
    for index, part in enumerate(parts[1:]):
        block = models.build_result_block(call_id, [part])
        yield replace(block, is_error=is_error, script_part=(index, part_count), header="" if index else header)


def _parse_shell_output(call_id: str, outputs: Json) -> Block:
    parts = [(output["stdout"], ("output", index, "stdout")) for index, output in enumerate(outputs)]
    is_error = any((output.get("outcome") or {}).get("exit_code") != 0 for output in outputs)
    stderr = "".join(str(output.get("stderr") or "") for output in outputs)
    return replace(models.build_result_block(call_id, parts), is_error=is_error, header=stderr)


def _parse_tool(tool: Json) -> Iterator[Block]:
    if tool.get("type") == "function":
        yield replace(models.build_tool_block(tool), arguments=tool.get("output_schema") or {})
    elif tool.get("name") == _SQUEEZR_NAMESPACE:
        yield Block(BlockKind.OTHER, compute_identity(tool), name=NAMESPACED_EXPAND_TOOL)
    else:
        yield Block(BlockKind.OTHER, compute_identity(tool))


class ResponsesApiResponse(ModelResponse):
    def read_event(self, event: Json) -> None:
        if event.get("type") == "codex.rate_limits":
            self.rate_limits = event.get("rate_limits")
            return
        event_type = event.get("type")
        if event_type in FINAL_EVENT_TYPES:
            self.is_complete = True
        if event_type == "response.output_item.done":
            self._add_item(event["item"])
        elif event_type == "error" or "type" not in event or "response" in event:
            self._read_response(event.get("response", event))

    def _add_item(self, item: Json) -> None:
        self.items.append(item)
        self.blocks += _parse_item(item)

    def _read_response(self, response: Json) -> None:
        self.id = str(response.get("id") or self.id)
        self.error = models.get_error_message(response) or str(response.get("message") or self.error)
        if not self.blocks and response.get("status") != "in_progress":
            for item in response.get("output") or []:
                self._add_item(item)
        self.price_tiers = [str(response.get("service_tier"))]
        usage = response.get("usage")
        if usage:
            self.usage = parse_responses_usage(usage) or Usage()


API = Api(
    "openai-responses",
    lambda path: path.endswith(("/responses", "/responses/compact")),
    parse_request,
    ResponsesApiResponse,
    build_error_body,
)
