"""Parses the transcript formats of Claude Code, Codex, Gemini CLI and OpenCode into recorded sessions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain, repeat

from squeezr_addons.conversation.models import Workload
from squeezr_addons.protocols.models import Block, BlockKind, Usage, compute_identity, require_type
from squeezr_addons.protocols.openai_responses import ResponsesApiResponse
from squeezr_addons.protocols.registry import PARSE_ERRORS
from squeezr_addons.protocols.usage import parse_anthropic_usage
from squeezr_addons.rawjson import Json
from squeezr_addons.replay.logged_usage import (
    parse_codex_usage,
    parse_gemini_cli_usage,
    parse_generic_usage,
    parse_opencode_usage,
)

type EntryReader = Callable[[Json, Transcript], None]
"""Adds one entry to a transcript. Entries are read singly, so that a corrupt one does not affect the others."""

ENTRY_ERRORS = (*PARSE_ERRORS, RecursionError, OverflowError)
_MAX_TIMESTAMP = 10**11
_CLAUDE_ROLES = ("user", "assistant")
_ABANDONED_KEY = "squeezr abandoned"
_CLIENT_NAMES = {"claude-code": "Claude Code", "codex": "Codex", "gemini-cli": "Gemini CLI", "opencode": "OpenCode"}


@dataclass(slots=True)
class RecordedCall:
    new_blocks: list[Block] = field(default_factory=list)
    """The blocks that the client added after the previous response."""
    response: list[Block] = field(default_factory=list)
    timestamp: float = 0.0
    model: str = ""
    usage: Usage | None = None
    """None if it is unknown."""
    has_usage_entry: bool = False
    has_cache_usage: bool = False
    """`usage` divides the prompt into cache reads, cache writes and uncached tokens."""
    price_tiers: Sequence[str] = ()


@dataclass(slots=True)
class RecordedSession:
    client: str
    calls: list[RecordedCall]
    project: str = ""
    """The working directory, or "" if the transcript has none."""
    workload: Workload = "interactive"
    is_subscription: bool = False
    abandoned_calls: Sequence[RecordedCall] = ()
    """Calls that were billed but are not in the history, such as rewound ones. They have no blocks."""

    @property
    def has_long_ttl(self) -> bool:
        """True if the client requested the long cache TTL for its messages."""
        usages = [call.usage for call in self.calls if call.usage]
        return sum(usage.cache_write_long - usage.cache_write for usage in usages) > 0


class Transcript:
    """Collects the sessions of one file. There are several if the client compacted its history."""

    def __init__(self, client: str) -> None:
        self.client = client
        self.model = ""
        self.project = ""
        self.workload: Workload = "interactive"
        self.is_subscription = False
        self.corrupt_line_count = 0
        self.abandoned_calls: dict[str, RecordedCall] = {}
        """By response id."""
        self.cumulative_usage: Json = None
        """Codex's running total, by which a repeated usage event is recognized."""
        self._sessions: list[list[RecordedCall]] = [[RecordedCall()]]
        self._timestamp = 0.0
        self._block_count = 0
        self._response_id = ""

    @property
    def current_call(self) -> RecordedCall:
        return self._sessions[-1][-1]

    def list_sessions(self) -> list[RecordedSession]:
        """Return the non-empty sessions, without the calls that have no response."""
        completed_calls = ([call for call in calls if call.response] for calls in self._sessions)
        sessions = [
            RecordedSession(self.client, calls, self.project, self.workload, self.is_subscription)
            for calls in completed_calls
            if calls
        ]
        if sessions:
            sessions[-1].abandoned_calls = list(self.abandoned_calls.values())
        return sessions

    def set_timestamp(self, timestamp: str | float | None) -> None:
        """Advance the clock to `timestamp`, in ISO 8601 or epoch seconds. None and earlier times are ignored."""
        self._timestamp = max(self._timestamp, _parse_timestamp(timestamp))

    def set_model(self, model: Json) -> None:
        """Set the model of the following responses, unless `model` is empty."""
        self.model = require_type(model or self.model, str)

    def set_project(self, directory: Json) -> None:
        """Set the project to `directory`, unless an earlier entry has set it."""
        self.project = self.project or require_type(directory or "", str)

    def set_usage(self, usage: Usage | None, *, has_cache_usage: bool = True) -> None:
        """Set the usage of the last call that has a response. None is unknown, and one without a prompt is ignored."""
        call = next((call for call in reversed(self._sessions[-1]) if call.response), None)
        if call and (usage is None or usage.prompt_tokens):
            call.usage = usage
            call.has_cache_usage = has_cache_usage
            call.has_usage_entry = True

    def start_session(self) -> None:
        self._sessions.append([RecordedCall()])

    def start_response(self, response_id: str) -> None:
        """Start another call if `response_id` directly follows a response with a different id."""
        if self.current_call.response and response_id != self._response_id:
            self.add_prompt("")
        self._response_id = response_id

    def add_prompt(self, text: str) -> None:
        self.add_block(self._build_block(BlockKind.PROMPT, [text], is_from_model=False))

    def add_result(self, call_id: str, texts: Sequence[str], *, is_error: bool = False) -> None:
        block = self._build_block(BlockKind.RESULT, texts, is_from_model=False)
        block.call_id = require_type(call_id, str)
        block.is_error = is_error
        self.add_block(block)

    def add_assistant_text(self, text: str) -> None:
        self.add_block(self._build_block(BlockKind.ASSISTANT_TEXT, [text], is_from_model=True))

    def add_signed_thinking(self, signature: str = "") -> None:
        block = self._build_block(BlockKind.THINKING, [], is_from_model=True)
        block.signature_length = len(signature)
        self.add_block(block)

    def add_tool_call(self, call_id: str, name: str, arguments: Json) -> None:
        block = self._build_block(BlockKind.CALL, [], is_from_model=True)
        block.call_id = require_type(call_id, str)
        block.name = require_type(name, str)
        block.arguments = require_type(arguments, dict)
        self.add_block(block)

    def add_block(self, block: Block) -> None:
        if block.is_from_model:
            if not self.current_call.new_blocks:  # the request is missing from the transcript
                self.add_prompt("")
            self.current_call.response.append(block)
            self.current_call.model = self.model
            return
        if self.current_call.response:
            self._sessions[-1].append(RecordedCall())
        self.current_call.new_blocks.append(block)
        self.current_call.timestamp = self._timestamp

    def _build_block(self, kind: BlockKind, texts: Sequence[str], *, is_from_model: bool) -> Block:
        self._block_count += 1
        validated_texts = tuple(require_type(text, str) for text in texts)
        return Block(kind, compute_identity(self._block_count), is_from_model, validated_texts)


def parse_transcript(entries: list[Json]) -> Transcript | None:
    """Return the transcript that the JSON objects `entries` hold, or None if their format is unknown."""
    detected_format = _detect_format(entries)
    if detected_format is None:
        return None
    client, read_entry, entries = detected_format
    transcript = Transcript(client)
    for entry in entries:
        try:
            read_entry(entry, transcript)
        except ENTRY_ERRORS:
            transcript.corrupt_line_count += 1
    return transcript


def _detect_format(entries: list[Json]) -> tuple[str, EntryReader, list[Json]] | None:
    """Return the client's name, the reader for the format of `entries`, and the entries to pass to it."""
    for entry in entries:
        match entry:
            case {"type": "session_meta" | "response_item", "payload": dict()}:
                return "Codex", _read_codex_entry, entries
            case {"type": "user" | "assistant", "message": dict()}:
                return "Claude Code", _read_claude_code_entry, _order_claude_code_entries(entries)
            case {"projectHash": str()} | {"type": "gemini"} | {"messages": [{"type": "user"}, *_]}:
                return "Gemini CLI", _read_gemini_entry, _select_latest_messages(entries)
            case {"info": dict(info), "messages": list(messages)}:
                return "OpenCode", _read_opencode_message, [(info, message) for message in messages]
            case {"messages": [{"role": str()}, *_]}:
                agent = str(entry.get("agent") or "unknown")
                return _CLIENT_NAMES.get(agent, agent), _read_generic_message, _zip_generic_messages(entry)
    return None


def _parse_timestamp(timestamp: str | float | None) -> float:
    if isinstance(timestamp, str) and "-" in timestamp:
        seconds = datetime.fromisoformat(timestamp).timestamp()
    else:
        seconds = float(timestamp or 0)
    if not 0 <= seconds < _MAX_TIMESTAMP:
        raise ValueError(f"timestamp must be from 0 to {_MAX_TIMESTAMP} epoch seconds, got {timestamp!r}")
    return seconds


def _extract_texts(content: Json) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [part["text"] for part in content or () if part.get("text") is not None and not part.get("thought")]


def _read_anthropic_message(message: Json, transcript: Transcript) -> None:
    content = message["content"]
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    for block in content:
        match block["type"]:
            case "text" if message["role"] == "assistant":
                transcript.add_assistant_text(block["text"])
            case "text":
                transcript.add_prompt(block["text"])
            case "thinking" | "redacted_thinking" if block.get("signature") or block.get("data"):
                transcript.add_signed_thinking(block.get("signature") or block["data"])
            case "tool_use":
                transcript.add_tool_call(block["id"], block["name"], block["input"])
            case "tool_result":
                texts = _extract_texts(block.get("content"))
                transcript.add_result(block["tool_use_id"], texts, is_error=bool(block.get("is_error")))


def _zip_generic_messages(document: Json) -> list[Json]:
    """Return `document`, a message, its timestamp and its usage for each of the document's messages."""

    def iter_padded_values(key: str) -> Iterator[Json]:
        return chain(document[key] if isinstance(document.get(key), list) else (), repeat(None))

    usages = iter_padded_values("usage")
    entries = []
    for message, timestamp in zip(document["messages"], iter_padded_values("times"), strict=False):
        is_response = isinstance(message, dict) and message.get("role") == "assistant"
        entries.append((document, message, timestamp, next(usages) if is_response else None))
    return entries


def _read_generic_message(entry: Json, transcript: Transcript) -> None:
    document, message, timestamp, usage = entry
    transcript.model = str(document.get("model") or "")
    transcript.set_timestamp(timestamp)
    if isinstance(usage, dict) and usage.get("thinking"):
        transcript.add_signed_thinking()
    _read_anthropic_message(message, transcript)
    if usage and transcript.current_call.response:
        transcript.set_usage(parse_generic_usage(usage), has_cache_usage=False)


def _read_claude_code_entry(entry: Json, transcript: Transcript) -> None:
    if entry.get("subtype") == "compact_boundary":
        transcript.start_session()
    if entry.get("type") == "api-request-route":
        transcript.is_subscription = entry.get("credential") == "login"
    if entry.get("type") not in _CLAUDE_ROLES or entry["message"].get("model") == "<synthetic>":
        return
    message = entry["message"]
    if entry.get(_ABANDONED_KEY):
        call = RecordedCall(timestamp=_parse_timestamp(entry.get("timestamp")), model=str(message.get("model") or ""))
        call.usage = parse_anthropic_usage(message.get("usage"))
        transcript.abandoned_calls[_get_response_id(entry)] = call
        return
    if entry.get("isSidechain"):
        transcript.workload = "subagent"
    elif str(entry.get("entrypoint")).startswith("sdk-"):
        transcript.workload = "headless"
    transcript.set_project(entry.get("cwd"))
    transcript.set_timestamp(entry.get("timestamp"))
    transcript.set_model(message.get("model"))
    if entry["type"] == "assistant":
        transcript.start_response(_get_response_id(entry))
    _read_anthropic_message(message, transcript)
    if message.get("usage"):
        if not transcript.current_call.response:  # it has only block types that are not replayed
            transcript.add_assistant_text("")
        transcript.set_usage(parse_anthropic_usage(message["usage"]))
    if isinstance(message.get("usage"), dict):
        transcript.current_call.price_tiers = [str(message["usage"].get(key)) for key in ("speed", "inference_geo")]


def _order_claude_code_entries(entries: list[Json]) -> list[Json]:
    """Return the last branch with the entries of each response adjacent, then the abandoned responses, marked.

    Claude Code runs tools while a response is still streaming, so results can be logged between its blocks.
    """
    groups: dict[str | int, list[Json]] = {}
    for index, entry in enumerate(_select_last_branch(entries)):
        groups.setdefault(_get_response_id(entry) or index, []).append(entry)
    abandoned_entries = [
        entry | {_ABANDONED_KEY: True}
        for entry in entries
        if _get_response_id(entry) and _get_response_id(entry) not in groups
    ]
    return [*chain.from_iterable(groups.values()), *abandoned_entries]


def _select_last_branch(entries: list[Json]) -> list[Json]:
    """Return `entries` without rewound turns, and without the subagent turns that older versions log there."""
    if any(entry.get("type") in _CLAUDE_ROLES and not entry.get("isSidechain") for entry in entries):
        entries = [entry for entry in entries if not entry.get("isSidechain")]
    nodes = [(str(entry["uuid"]), entry) for entry in entries if "uuid" in entry]
    parent_ids = {uuid: entry.get("parentUuid") or entry.get("logicalParentUuid") for uuid, entry in nodes}
    messages = [(uuid, entry) for uuid, entry in nodes if entry.get("type") in _CLAUDE_ROLES]
    branch = set()
    current_id = messages[-1][0] if messages else None
    while current_id in parent_ids and current_id not in branch:
        branch.add(current_id)
        current_id = parent_ids[current_id] and str(parent_ids[current_id])
    if current_id:  # a corrupt line broke the parent chain
        return entries
    # The results of parallel calls are not on the branch. Their parents are blocks of a response that is.
    response_ids = {_get_response_id(entry) for uuid, entry in messages if uuid in branch} - {""}
    branch |= {uuid for uuid, entry in messages if _get_response_id(entry) in response_ids}
    branch |= {uuid for uuid, entry in messages if "toolUseResult" in entry and str(entry.get("parentUuid")) in branch}
    return [entry for entry in entries if "uuid" not in entry or str(entry["uuid"]) in branch]


def _get_response_id(entry: Json) -> str:
    message = entry.get("message")
    if not isinstance(message, dict):
        return ""
    return str(message.get("id") or "")


def _read_codex_entry(entry: Json, transcript: Transcript) -> None:
    transcript.set_timestamp(entry.get("timestamp"))
    payload = entry.get("payload") or {}
    match entry.get("type"), payload.get("type"):
        case "session_meta", _:
            transcript.set_project(payload.get("cwd"))
            if isinstance(payload.get("source"), dict) and "subagent" in payload["source"]:
                transcript.workload = "subagent"
            elif payload.get("originator") == "codex_exec":
                transcript.workload = "headless"
        case "turn_context", _:
            transcript.set_model(payload.get("model"))
        case "compacted", _:
            transcript.start_session()
        case "event_msg", "token_count":
            _read_codex_usage(payload, transcript)
        case "response_item", _:
            # The proxy's own parser, so that the output of a script is split in the same way.
            response = ResponsesApiResponse()
            response.read_event({"type": "response.output_item.done", "item": payload})
            for block in response.blocks:
                call = transcript.current_call
                if block.is_from_model and call.has_usage_entry and call.response[-1].kind is BlockKind.ASSISTANT_TEXT:
                    transcript.add_prompt("")  # the model continued in another call
                if block.kind is not BlockKind.OTHER:
                    transcript.add_block(block)


def _read_codex_usage(payload: Json, transcript: Transcript) -> None:
    # Only a ChatGPT plan reports a usage window.
    transcript.is_subscription |= bool((payload.get("rate_limits") or {}).get("primary"))
    info = payload.get("info") or {}
    cumulative_usage = info.get("total_token_usage")
    if not info or (cumulative_usage and cumulative_usage == transcript.cumulative_usage):
        return
    transcript.cumulative_usage = cumulative_usage
    transcript.set_usage(parse_codex_usage(info.get("last_token_usage")))


def _read_opencode_message(entry: Json, transcript: Transcript) -> None:
    session, message = entry
    info = message["info"]
    transcript.set_project(session.get("directory"))
    if session.get("parentID"):
        transcript.workload = "subagent"
    times = info.get("time") or {}
    transcript.set_timestamp(float(times.get("created") or 0) / 1000)
    if info["role"] == "user":
        for part in message["parts"]:
            if part["type"] == "text" and not part.get("ignored"):
                transcript.add_prompt(part["text"])
        return
    transcript.set_model(info.get("modelID"))
    transcript.start_response(str(info.get("id")))
    tool_parts = []
    for part in message["parts"]:
        match part:
            case {"type": "text"}:
                transcript.add_assistant_text(part["text"])
            case {"type": "reasoning", "metadata": {"anthropic": {"signature": str(signature)}}}:
                transcript.add_signed_thinking(signature)
            case {"type": "reasoning", "metadata": {"openai": {"reasoningEncryptedContent": str(signature)}}}:
                transcript.add_signed_thinking(signature)
            case {"type": "tool"}:
                transcript.add_tool_call(part["callID"], part["tool"], part["state"].get("input") or {})
                tool_parts.append(part)
    if transcript.current_call.response:
        transcript.set_usage(parse_opencode_usage(info.get("tokens")))
    transcript.set_timestamp(float(times.get("completed") or 0) / 1000)
    for part in tool_parts:
        state = part["state"]
        text = state.get("output") or state.get("error") or ""
        transcript.add_result(part["callID"], [text], is_error=state.get("status") != "completed")
    if info.get("summary") is True:
        transcript.start_session()


def _select_latest_messages(entries: list[Json]) -> list[Json]:
    """Return the last version of each message that was not rewound. Gemini CLI logs a message again on each change."""
    messages: dict[str, Json] = {}
    for entry in entries:
        if "$rewindTo" in entry:
            target_id = str(entry["$rewindTo"])
            while target_id in messages:
                messages.popitem()
        for message in _iter_gemini_messages(entry):
            messages[str(message.get("id", len(messages)))] = message
    return list(messages.values())


def _iter_gemini_messages(entry: Json) -> Iterator[Json]:
    match entry:
        case {"messages": list(messages)} | {"$set": {"messages": list(messages)}}:
            yield from (message for message in messages if isinstance(message, dict))
        case {"type": str()}:
            yield entry


def _read_gemini_entry(entry: Json, transcript: Transcript) -> None:
    transcript.set_timestamp(entry.get("timestamp"))
    text = "\n".join(_extract_texts(entry.get("content")))
    if entry["type"] == "user" and text:
        transcript.add_prompt(text)
    elif entry["type"] == "gemini":
        transcript.start_response(str(entry.get("id", "")))
        transcript.set_model(entry.get("model"))
        calls = entry.get("toolCalls") or []
        if text or not calls:
            transcript.add_assistant_text(text)
        for call in calls:
            transcript.add_tool_call(call["id"], call["name"], call.get("args") or {})
        if entry.get("tokens"):
            transcript.set_usage(parse_gemini_cli_usage(entry["tokens"]))
        for call in calls:
            transcript.set_timestamp(call.get("timestamp"))
            texts = _extract_gemini_output(call.get("result"))
            transcript.add_result(call["id"], texts, is_error=call.get("status") == "error")


def _extract_gemini_output(parts: Json) -> list[str]:
    responses = [part["functionResponse"].get("response") or {} for part in parts or () if "functionResponse" in part]
    texts = [value for response in responses for value in response.values() if isinstance(value, str)]
    return texts + _extract_texts(parts)
