"""OpenAI's Chat Completions API, and Ollama's native APIs, whose chat requests have the same format."""

from collections.abc import Iterator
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
    Usage,
    compute_identity,
    require_type,
)
from squeezr_addons.protocols.parser import ItemList, split_body
from squeezr_addons.protocols.usage import parse_chat_usage, parse_ollama_usage
from squeezr_addons.rawjson import Json

# Where OpenRouter and LiteLLM put the signed reasoning of another API.
_REASONING_KEYS = ("reasoning_details", "thinking_blocks")


def parse_request(body: bytes) -> Request:
    fields, items = split_body(body, "messages", _parse_message)
    parameters = models.parse_parameters(fields, "messages", "tools")
    messages = require_type(items, ItemList)
    tools = ItemList(models.get_list_field(fields, "tools"), _parse_tool)

    def render_body(changes: RequestChanges) -> bytes:
        new_fields = fields | {"messages": rawjson.join_array(messages.render_items(changes.blocks, _encode_index))}
        if changes.cache_ttl_seconds:
            models.set_openai_long_ttl(new_fields)
        definitions = tools.render_items(changes.preamble)
        if changes.added_tool:
            tool = changes.added_tool
            function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
            definitions.append(rawjson.encode_json({"type": "function", "function": function}))
        if definitions:
            new_fields["tools"] = rawjson.join_array(definitions)
        return rawjson.join_object(new_fields)

    return Request(
        model=require_type(parameters.get("model", ""), str),  # Azure names the model in the path
        preamble=tools.blocks,
        blocks=models.pair_results_with_calls(messages.blocks),  # call ids are optional in Ollama
        render=render_body,
        can_add_tool=bool(tools.blocks) and parameters.get("tool_choice") in (None, "auto"),
        context_window=require_type((parameters.get("options") or {}).get("num_ctx") or 0, int),
        cache_ttl_options=models.get_openai_ttl_options(parameters),
    )


def parse_ollama_generate_request(body: bytes) -> Request:
    """Parse a request to `/api/generate`. It has one prompt and no history, so it is recorded but never rewritten."""
    parameters = models.parse_parameters(rawjson.split_object(body), "images")
    blocks = []
    if parameters.get("prompt"):
        blocks.append(Block(BlockKind.OTHER, compute_identity(parameters["prompt"])))
    return Request(model=require_type(parameters["model"], str), preamble=[], blocks=blocks, render=lambda _: body)


def _parse_message(message: Json) -> Iterator[Block]:
    has_bound_reasoning = _has_bound_reasoning(message)
    for block in _parse_message_by_role(message):
        yield replace(block, is_unknown=True) if has_bound_reasoning else block


def _has_bound_reasoning(message: Json) -> bool:
    """Return True if a gateway added reasoning to `message` whose signature may cover the earlier messages."""
    lists = (message.get(key) for key in _REASONING_KEYS)
    parts = (part for parts in lists if isinstance(parts, list) for part in parts if isinstance(part, dict))
    # Gemini's signatures do not cover the history.
    return any(
        (part.get("signature") or part.get("data")) and "gemini" not in str(part.get("format")) for part in parts
    )


def _parse_message_by_role(message: Json) -> Iterator[Block]:
    if message["role"] in ("tool", "function"):
        parts = list(models.iter_content_parts(message.get("content"), ("content",)))
        yield models.build_result_block(message.get("tool_call_id") or "", parts, message.get("tool_name") or "")
        return
    yield from models.parse_message_content(message["role"], message.get("content"))
    for index, call in enumerate(message.get("tool_calls") or []):
        function = call.get("function") or call["custom"]
        arguments = function.get("arguments", function.get("input"))
        block = models.build_call_block(call.get("id"), function["name"], arguments)
        yield replace(block, part_path=("tool_calls", index))
    legacy_call = message.get("function_call")
    if legacy_call:
        block = models.build_call_block(None, legacy_call["name"], legacy_call.get("arguments"))
        yield replace(block, is_unknown=True)  # an index has no encoding in this format


def _encode_index(part: Json, block: Block, rewrite: BlockRewrite) -> Json:
    if block.kind is BlockKind.RESULT:
        names = {key: rewrite.tool for key in ("tool_name", "name") if key in part}
        return part | names | {"content": rewrite.texts[0]}
    arguments: Json = {"id": rewrite.index_id}
    # Ollama's own API has the arguments as an object.
    if not isinstance(part.get("function", {}).get("arguments"), dict):
        arguments = rawjson.encode_json(arguments).decode()
    fields = {"id": part["id"]} if "id" in part else {}
    return {**fields, "type": "function", "function": {"name": rewrite.tool, "arguments": arguments}}


def _parse_tool(tool: Json) -> Iterator[Block]:
    if "function" in tool:
        yield models.build_tool_block(tool["function"], ("function",))
    else:
        yield Block(BlockKind.OTHER, compute_identity(models.strip_cache_markers(tool)))


class ChatResponse(ModelResponse):
    def __init__(self) -> None:
        super().__init__()
        self._text_chunks: list[str] = []
        self._call_chunks: dict[object, dict[str, list[str]]] = {}
        """By call index, the chunks received for each field of the call."""

    def read_event(self, event: Json) -> None:
        self.id = str(event.get("id") or self.id)
        self.error = models.get_error_message(event) or self.error
        if event.get("usage"):
            self.usage = parse_chat_usage(event["usage"]) or Usage()
        for choice in event.get("choices") or []:
            if not choice.get("index"):
                self._add_delta(choice.get("delta") or choice.get("message") or {})
                if choice.get("finish_reason"):
                    self._finish_message()

    def _add_delta(self, delta: Json) -> None:
        if isinstance(delta.get("content"), str):
            self._text_chunks.append(delta["content"])
        for call in delta.get("tool_calls") or []:
            chunks_by_key = self._call_chunks.setdefault(call.get("index", len(self._call_chunks)), {})
            call_fields = {"id": call.get("id")} | (call.get("function") or call.get("custom") or {})
            for key, value in call_fields.items():
                if value:
                    chunk = value if isinstance(value, str) else rawjson.encode_json(value).decode()
                    chunks_by_key.setdefault(key, []).append(chunk)

    def _finish_message(self) -> None:
        self.blocks += models.parse_message_part("assistant", "".join(self._text_chunks))
        for chunks_by_key in self._call_chunks.values():
            call_id = next(iter(chunks_by_key.get("id", [])), None)
            arguments = "".join(chunks_by_key.get("arguments") or chunks_by_key.get("input") or [])
            self.blocks.append(models.build_call_block(call_id, chunks_by_key["name"][0], arguments))
        self._text_chunks = []
        self._call_chunks = {}


class OllamaResponse(ChatResponse):
    def read_event(self, event: Json) -> None:
        self.error = models.get_error_message(event) or self.error
        self._add_delta(event.get("message") or {"content": event.get("response")})
        if event.get("done"):
            self._finish_message()
            self.usage = parse_ollama_usage(event) or Usage()


def build_error_body(status: int, message: str) -> Json:
    error_type = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": error_type, "param": None, "code": None}}


def build_ollama_error_body(status: int, message: str) -> Json:
    return {"error": message}


API = Api("openai-chat", lambda path: path.endswith("/chat/completions"), parse_request, ChatResponse, build_error_body)
OLLAMA_CHAT_API = Api(
    "ollama", lambda path: path.endswith("/api/chat"), parse_request, OllamaResponse, build_ollama_error_body
)
OLLAMA_GENERATE_API = Api(
    "ollama-generate",
    lambda path: path.endswith("/api/generate"),
    parse_ollama_generate_request,
    OllamaResponse,
    build_ollama_error_body,
)
