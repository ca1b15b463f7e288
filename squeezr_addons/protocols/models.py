"""API-neutral request and response types, and the block constructors that the API modules share."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Protocol

from squeezr_addons import rawjson
from squeezr_addons.rawjson import Edit, Fragment, Json, Path

_TEXT_TYPES = ("text", "input_text", "output_text")
# The types, or in Gemini the keys, of message parts that depend on no other part.
_MEDIA_PART_TYPES = frozenset(
    [
        "input_image",
        "input_file",
        "input_audio",
        "input_video_reference",
        "image_url",
        "file",
        "refusal",
        "inlineData",
        "inline_data",
        "fileData",
        "file_data",
        "executableCode",
        "executable_code",
        "codeExecutionResult",
        "code_execution_result",
    ]
)
OPENAI_CACHE_TTL_OPTIONS = (1800, 12 * 3600)
_CACHE_MARKER_KEYS = ("cache_control", "prompt_cache_breakpoint")


class SchemaError(TypeError):
    """A JSON value does not have the type that the API requires."""


class BlockKind(Enum):
    PROMPT = auto()  # user text, including what the client adds to it
    ASSISTANT_TEXT = auto()
    THINKING = auto()  # only thinking whose signature covers the preceding blocks
    CALL = auto()
    RESULT = auto()
    TOOL = auto()  # a tool definition; its text is the description
    SYSTEM = auto()
    OTHER = auto()


@dataclass(frozen=True, slots=True)
class Image:
    identity: bytes
    url: str
    """A `data:` URL."""
    path: Path
    text_type: str
    """The `type` of a text part that replaces the image."""


@dataclass(slots=True, eq=False)
class Block:
    """One unit of a request's content. Blocks are shared between requests, so never mutate one."""

    kind: BlockKind
    identity: bytes
    """A hash that is equal for blocks that the provider treats as equal, however their JSON is written."""
    is_from_model: bool = False
    texts: tuple[str, ...] = ()
    paths: tuple[Path, ...] = ()
    """The JSON path of each text, relative to the list item that contains the block."""
    call_id: str = ""
    name: str = ""
    arguments: Mapping[str, Json] = field(default_factory=dict)
    """Set on a result only if the history has no call for it and the result itself names the command."""
    script_part: tuple[int, int] = (0, 0)
    """For a script that printed several texts: the index of this text and the number of texts."""
    images: tuple[Image, ...] = ()
    referenced_tools: tuple[str, ...] = ()
    """The names of the tools that a request with this block must define."""
    is_error: bool = False
    success_edits: tuple[Edit, ...] = ()
    """The edits that turn an error result into a successful one."""
    is_context_boundary: bool = False
    """The server discards all preceding blocks."""
    is_instruction: bool = False
    """A system or developer message in the message list."""
    is_programmatic: bool = False
    """A call made by code that the model runs at the provider. Only that code reads the result, not the model."""
    cache_ttl_seconds: int = 0
    """The TTL that the block's cache marker requests, or 0 without a marker."""
    cache_marker_ttls: tuple[int, ...] = ()
    """On the first block of a list item: the TTL of each cache marker in the item."""
    part_path: Path = ()
    """The JSON path of the whole block in its list item. Empty if the block is the whole item."""
    header: str = ""
    """Text of a result that is no part of `texts`, such as a script's status."""
    signature_length: int = 0
    definition_length: int = 0
    """The JSON length of a tool definition, or 0 if the provider loads it only on demand."""
    has_item_id: bool = False
    """The item has a server-side id, which ties it to the reasoning item ahead of it."""
    has_opaque_content: bool = False
    """A result that has more than text and inline images, or that is not final."""
    is_unknown: bool = False
    """The parser does not know the block's type, so nothing is known about what it depends on."""

    @property
    def image_bytes(self) -> int:
        if not self.images:
            return 0
        return sum(len(image.url) for image in self.images)


class BlockRewrite(Protocol):
    """The members of a stored rewrite that rendering needs."""

    @property
    def texts(self) -> Sequence[str]: ...

    @property
    def is_expand_result(self) -> bool: ...

    @property
    def images(self) -> Sequence[str]: ...

    @property
    def is_removed(self) -> bool: ...

    @property
    def index_id(self) -> str: ...

    @property
    def tool(self) -> str: ...


@dataclass(frozen=True, slots=True)
class ToolDefinition:
    name: str
    description: str
    schema: Json


@dataclass(slots=True)
class RequestChanges:
    """One rewrite for each of a request's `blocks` and `preamble`. None leaves the block unchanged."""

    blocks: Sequence[BlockRewrite | None]
    preamble: Sequence[BlockRewrite | None]
    added_tool: ToolDefinition | None = None
    cache_ttl_seconds: int = 0
    """The TTL that replaces the client's, or 0 to keep the client's."""
    compacted_block_count: int = 0
    """The number of leading blocks from which all thinking is removed."""
    breakpoint_index: int | None = None
    """The index of a block that gets a cache breakpoint, if the API's limit allows."""

    def __bool__(self) -> bool:
        return any(self.blocks) or any(self.preamble) or self.added_tool is not None or self.cache_ttl_seconds > 0


@dataclass(frozen=True, slots=True)
class Transcript:
    """The JSON of a history that the server holds, from which a request can carry that history whole."""

    items: tuple[bytes, ...] = ()
    fields: Mapping[str, bytes] = field(default_factory=dict)
    """The request fields that a continuation may omit."""


@dataclass(slots=True)
class Request:
    model: str
    preamble: list[Block]
    """Tool definitions, then system blocks."""
    blocks: list[Block]
    render: Callable[[RequestChanges], bytes]
    """Returns the request body with the given changes applied."""
    can_add_tool: bool = False
    """Another tool can be defined without changing the purpose of the request."""
    can_truncate_history: bool = False
    """The server may drop old turns."""
    previous_response_id: str | None = None
    """The response that this request continues, if the request contains only the new turn."""
    is_stateful: bool = False
    """A later request may continue from the response to this one."""
    has_inherited_tools: bool = False
    """The request omits its tools and uses those of the request that it continues."""
    cache_ttl_seconds: int | None = None
    """The longest cache TTL requested. 0 if there is no paid caching, and None if the request does not say."""
    context_window: int = 0
    """The context size in tokens requested from a local server, or 0 if unspecified."""
    json_tools: tuple[str, ...] = ()
    """The names of the tools whose results the provider parses as JSON."""
    has_server_edits: bool = False
    """The request asks the server to edit the history, so what the model sees is unknown."""
    is_auxiliary: bool = False
    """The client made the request for a purpose of its own, such as a summary or a title."""
    has_attestation: bool = False
    """The request carries a token with which the client attests its body, so no byte of it may change."""
    cache_ttl_options: tuple[int, int] | None = None
    """The API's default TTL and its long TTL, if the request has the default and can be given the long one."""
    extend_transcript: Callable[[Transcript], Transcript] | None = None
    """Returns the given transcript with this request appended. Set if the server can hold the history."""
    build_whole_request: "Callable[[Transcript], Request] | None" = None
    """Returns this continuation as a request that starts with the given transcript and continues nothing."""


@dataclass(slots=True)
class Usage:
    """Token counts reported by the provider. The input counts do not overlap. The field names are stored."""

    uncached: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_long: int = 0
    output: int = 0

    @property
    def prompt_tokens(self) -> int:
        return self.uncached + self.cache_read + self.cache_write + self.cache_write_long


class ModelResponse:
    """A response, accumulated from its events. Each API implements `read_event`."""

    def __init__(self) -> None:
        self.id = ""
        self.blocks: list[Block] = []
        self.items: list[Json] = []
        """The response as list items of a later request. Only APIs whose server can hold the history set it."""
        self.usage = Usage()
        """All counts are 0 if any is unknown."""
        self.side_usage: list[tuple[str, Usage]] = []
        """Additional work billed for this call, as (model, usage). The model is empty if it is the request's."""
        self.price_tiers: list[str] = []
        """The reported tiers that may change the price, such as "fast"."""
        self.cleared_result_count = 0
        """The number of oldest tool results that the server removed from the prompt."""
        self.rate_limits: Json = None
        """The plan's usage, if an event reported it."""
        self.error = ""
        self.is_complete = False
        """The final event has arrived, so the client may continue before the stream closes."""

    def read_event(self, event: Json) -> None:
        """Update the response from `event`, which is one stream event or a whole non-streaming body."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Api:
    name: str
    matches_path: Callable[[str], bool]
    """Returns True if a POST to the path, given without its query, is a model call."""
    parse_request: Callable[[bytes], Request]
    create_response: Callable[[], ModelResponse]
    build_error_body: Callable[[int, str], Json]
    parse_model_from_path: Callable[[str], str] = lambda path: ""
    """Returns the model named in the path, for requests whose body names none."""


def compute_identity(*parts: Json) -> bytes:
    """Return a 16-byte hash of `parts`. Identities are stored, so the inputs of existing callers must not change."""
    return hashlib.sha256(rawjson.encode_json(parts, sort_keys=True)).digest()[:16]


def require_type[T](value: Json, expected_type: type[T]) -> T:
    """Return `value`, or raise SchemaError if it is not an `expected_type`."""
    if not isinstance(value, expected_type):
        raise SchemaError(f"expected {expected_type.__name__}, got {type(value).__name__}")
    return value


def parse_parameters(fields: dict[str, Fragment], *excluded_keys: str) -> dict[str, Json]:
    """Return `fields` decoded, without `excluded_keys` (the long lists)."""
    parameters = {key: rawjson.decode_json(raw) for key, raw in fields.items() if key not in excluded_keys}
    rawjson.check_depth(parameters, 0)
    return parameters


def get_list_field(fields: dict[str, Fragment], key: str) -> Fragment:
    """Return the raw field `key`, or an empty array if it is absent or null."""
    raw = fields.get(key, b"null")
    if len(raw) == len(b"null") and bytes(raw) == b"null":  # the length check avoids copying a long list
        return b"[]"
    return raw


def strip_cache_markers(block: Json) -> Json:
    return {key: value for key, value in block.items() if key not in _CACHE_MARKER_KEYS}


def iter_content_parts(content: Json, path: Path) -> Iterator[tuple[Json, Path]]:
    """Yield each part of `content` with its path. A text part is yielded as a string, with the path of that string."""
    if isinstance(content, str):
        yield content, path
    elif content is not None:
        for index, part in enumerate(require_type(content, list)):
            if part.get("type") in _TEXT_TYPES:
                yield require_type(part["text"], str), (*path, index, "text")
            else:
                yield strip_cache_markers(part), (*path, index)


def parse_message_part(role: str, part: Json, path: Path = ()) -> Iterator[Block]:
    """Yield the block for `part`. An empty text yields none, because clients may or may not resend it."""
    is_from_model = role == "assistant"
    if not isinstance(part, str):
        is_unknown = _MEDIA_PART_TYPES.isdisjoint([str(part.get("type")), *part])
        yield Block(BlockKind.OTHER, compute_identity(role, part), is_from_model, is_unknown=is_unknown)
    elif part and role in ("system", "developer"):
        # The identity excludes the text, because a system prompt can change while the history stays the same.
        yield Block(BlockKind.PROMPT, compute_identity("system"), texts=(part,), paths=(path,), is_instruction=True)
    elif part:
        kind = BlockKind.ASSISTANT_TEXT if is_from_model else BlockKind.PROMPT
        part_path = path[:-1] if path[-1:] == ("text",) else path
        yield Block(
            kind, compute_identity(role, part), is_from_model, texts=(part,), paths=(path,), part_path=part_path
        )


def parse_message_content(role: str, content: Json) -> Iterator[Block]:
    for part, path in iter_content_parts(content, ("content",)):
        yield from parse_message_part(role, part, path)


def build_call_block(call_id: str | None, name: str, arguments: Json) -> Block:
    """Return the block for a tool call. `arguments` is an object, its JSON encoding, or free text."""
    if isinstance(arguments, str):
        arguments = _parse_arguments(arguments)
    arguments = require_type(arguments or {}, dict)
    identity = compute_identity(call_id, require_type(name, str), arguments)
    return Block(
        BlockKind.CALL,
        identity,
        is_from_model=True,
        call_id=require_type(call_id or identity.hex(), str),
        name=name,
        arguments=arguments,
    )


def _parse_arguments(text: str) -> Json:
    """Return the JSON object in `text`, or `{"input": text}` if it is not one."""
    try:
        return require_type(rawjson.decode_json(text or "{}"), dict)
    except (ValueError, TypeError, RecursionError):
        return {"input": text}


def build_result_block(call_id: str, parts: Sequence[tuple[Json, Path]], name: str = "") -> Block:
    """Return the block for a tool result, given its `parts` as `iter_content_parts` yields them."""
    text_parts = [(part, path) for part, path in parts if isinstance(part, str)]
    images = extract_images(parts)
    return Block(
        BlockKind.RESULT,
        compute_identity("result", call_id, name, [part for part, _ in parts]),
        texts=tuple(text for text, _ in text_parts),
        paths=tuple(path for _, path in text_parts),
        call_id=require_type(call_id, str),
        name=require_type(name, str),
        images=images,
        has_opaque_content=len(text_parts) + len(images) < len(parts),
    )


def extract_images(parts: Sequence[tuple[Json, Path]]) -> tuple[Image, ...]:
    """Return the inline images in `parts`. Remote images are skipped, because their content can change."""
    images = []
    for part, path in parts:
        match part:
            case {"type": "image", "source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
                images.append(Image(compute_identity(part), f"data:{media_type};base64,{data}", path, "text"))
            case {"type": "input_image", "image_url": str(url)} if url.startswith("data:"):
                images.append(Image(compute_identity(part), url, path, "input_text"))
    return tuple(images)


def build_tool_block(function: Json, path: Path = ()) -> Block:
    """Return the block for the tool definition `function`, which is at `path` in its list item."""
    identity = compute_identity(strip_cache_markers(function))
    block = Block(BlockKind.TOOL, identity, name=require_type(function["name"], str))
    if not function.get("defer_loading"):
        block.definition_length = len(rawjson.encode_json(function))
    description = function.get("description")
    if isinstance(description, str):
        block.texts = (description,)
        block.paths = ((*path, "description"),)
    return block


def pair_results_with_calls(blocks: Sequence[Block]) -> list[Block]:
    """Return `blocks` with call ids filled in, for APIs where ids are optional.

    A result whose id matches no call gets the id of the first unanswered call with the same tool name.
    """
    paired_blocks: list[Block] = []
    pending_ids_by_name: dict[str, list[str]] = {}
    call_ids: set[str] = set()
    for block in blocks:
        if block.kind is BlockKind.CALL:
            if paired_blocks and not paired_blocks[-1].is_from_model:
                pending_ids_by_name.clear()
            pending_ids_by_name.setdefault(block.name, []).append(block.call_id)
            pending_ids_by_name.setdefault("", []).append(block.call_id)
            call_ids.add(block.call_id)
        elif block.kind is BlockKind.RESULT and block.call_id not in call_ids and pending_ids_by_name.get(block.name):
            block = replace(block, call_id=pending_ids_by_name[block.name].pop(0))
        paired_blocks.append(block)
    return paired_blocks


def is_programmatic_call(item: Json) -> bool:
    caller = item.get("caller") or {}
    return bool(caller.get("type", "direct") != "direct")


def mask_programmatic_results(blocks: list[Block]) -> list[Block]:
    """Return `blocks` with the results of programmatic calls as `OTHER`, so they are never rewritten or referenced."""
    call_ids = {block.call_id for block in blocks if block.is_programmatic}
    if not call_ids:
        return blocks
    masked_blocks = list(blocks)
    for index, block in enumerate(blocks):
        if block.kind is BlockKind.RESULT and block.call_id in call_ids:
            masked_blocks[index] = Block(BlockKind.OTHER, block.identity)
    return masked_blocks


def get_openai_ttl_options(parameters: Mapping[str, Json]) -> tuple[int, int] | None:
    """Return `Request.cache_ttl_options` for either OpenAI API. A client that chose a long retention keeps it."""
    ttl = (parameters.get("prompt_cache_options") or {}).get("ttl")
    is_default = ttl in (None, "30m") and "prompt_cache_retention" not in parameters
    return OPENAI_CACHE_TTL_OPTIONS if is_default else None


def set_openai_long_ttl(fields: dict[str, Fragment]) -> None:
    options = rawjson.decode_json(fields.get("prompt_cache_options", b"null")) or {}
    fields["prompt_cache_options"] = rawjson.encode_json(options | {"ttl": "12h"})


def get_error_message(event: Json) -> str:
    """Return the message of the `error` field of `event`, or an empty string."""
    error = event.get("error") or ""
    if isinstance(error, dict):
        return str(error.get("message", ""))
    return str(error)
