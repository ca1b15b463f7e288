"""Determines what the provider has already received of the blocks that are not in the rewrite log.

Only a request's last turn can be new to the provider. Every block before a response has reached it
earlier, with or without the proxy, and a cache entry or a thinking signature may cover that block.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from squeezr_addons import rawjson
from squeezr_addons.conversation.models import History, find_response_end, find_response_start
from squeezr_addons.lru_cache import LruCache
from squeezr_addons.protocols.models import Block, BlockKind, ModelResponse, Request, Transcript, compute_identity
from squeezr_addons.store.store import Store
from squeezr_addons.store.tables import TurnTable

THREAD_CACHE_CHARACTERS = 32 << 20
MAX_THREAD_CACHE_CHARACTERS = 96 << 20
_BLOCK_REFERENCE_BYTES = 16
_MAX_CACHED_RESPONSES = 10_000
_UNSEEN_START = "a start that we never saw"


def compute_id_key(response_or_call_id: str) -> bytes:
    """Return the response key for an id. Clients normalize a call's arguments when they resend it, but keep its id."""
    return compute_identity("id", response_or_call_id)


def iter_response_keys(block: Block) -> Iterator[bytes]:
    """Yield the keys by which `block`, a part of a response, is recognized in later requests."""
    yield block.identity
    if block.kind is BlockKind.CALL:
        yield compute_id_key(block.call_id)


def apply_cache_barrier(history: History, store: Store) -> int:
    """Clear the rewrites before the last new thinking block that bypassed the proxy.

    The provider last received that part of `history` without rewrites. Return the index of the last block of the
    response with that thinking block, or 0 if there is none. Other conversations may share its earlier blocks.
    """
    for index, thinking in reversed(history.signatures):
        last_index = find_response_end(history.blocks, index)
        if not index or last_index < history.stored_block_count:
            break
        if store.signature_backup.find_definitions_id(thinking.identity) is not None:
            break  # its request had the stored rewrites, whatever preceded it
        if index < len(history.blocks) and not _was_proxied(history, index, thinking, store.turns):
            history.update_entry(last_index, is_reset=True)
            history.resolve_rewrites()
            return last_index
    return 0


def link_responses(history: History, store: Store, cache_barrier: int) -> None:
    """Set `definitions_id` on the last block of each new response after `cache_barrier`, from its request."""
    blocks = history.blocks
    first_index = history.stored_block_count
    if cache_barrier:
        first_index = max(first_index, cache_barrier + 1)
    for index in range(first_index, history.last_turn_start):
        if not blocks[index].is_from_model or (index + 1 < len(blocks) and blocks[index + 1].is_from_model):
            continue
        start = find_response_start(history.blocks, index)
        # Text comes last, because other conversations are likeliest to have the same.
        response = sorted(blocks[start : index + 1], key=lambda block: block.kind is BlockKind.ASSISTANT_TEXT)
        signature = history.signatures_by_response.get(index)
        if signature:
            response.insert(0, Block(BlockKind.THINKING, signature))
        request_hash = history.prefix_hashes[start - 1] if start else b""
        definitions_id = _find_definitions_id(response, request_hash, store)
        if definitions_id is not None:
            history.update_entry(index, definitions_id=definitions_id.hex())


def _find_definitions_id(response: list[Block], last_prefix_hash: bytes, store: Store) -> bytes | None:
    """Return the definitions id of the request that `response` answered, which should end in `last_prefix_hash`."""
    turns = store.turns
    backup_id = store.signature_backup.find_definitions_id(response[0].identity)
    if backup_id is not None:  # the rows of this response may be lost, and other matches are another conversation's
        return turns.find_definitions_id(response[0].identity) or backup_id or None
    for block in response:
        for response_key in iter_response_keys(block):
            definitions_id = turns.find_definitions_id(response_key, last_prefix_hash)
            if definitions_id is not None:
                return definitions_id
    turn = turns.get_turn(last_prefix_hash)
    if turn:
        return turn.definitions_id
    # The client has changed the earlier history. Assistant text repeats too often to identify a response.
    for block in response:
        if block.kind is not BlockKind.ASSISTANT_TEXT:
            definitions_id = turns.find_definitions_id(block.identity)
            if definitions_id is not None:
                return definitions_id
    return None


def _was_proxied(history: History, index: int, thinking: Block, turns: TurnTable) -> bool:
    """Return True if the response with `thinking`, which precedes the block at `index`, passed through the proxy."""
    if turns.find_definitions_id(thinking.identity) is not None:
        return True
    while index and history.blocks[index - 1].is_from_model:
        index -= 1
    if not index:
        return False
    # "answered" means that the proxy forwarded the request and could parse no signature in its response.
    turn = turns.get_turn(history.prefix_hashes[index - 1])
    return turn is not None and turn.state == "answered"


class Thread(NamedTuple):
    """A history that the provider stores."""

    blocks: list[Block]
    transcript: Transcript | None
    """The same history as JSON, or None if a part of it is unknown."""


class ThreadCache:
    """Copies of the histories that the provider stores, for requests that carry only the new turn.

    They are kept in memory only. The rewrite log also finds a tool result by its call and content, so a later
    request with the full history gets the same rewrites.
    """

    def __init__(self) -> None:
        self._threads: LruCache[str, Thread] = LruCache(THREAD_CACHE_CHARACTERS, MAX_THREAD_CACHE_CHARACTERS)
        self._expand_tool_by_response: LruCache[str, str] = LruCache(_MAX_CACHED_RESPONSES)

    def get_thread(self, request: Request) -> Thread:
        """Return the history that `request` continues, or one placeholder block if that history is unknown."""
        response_id = request.previous_response_id
        if response_id is None:
            return Thread([], Transcript())
        thread = self._threads.get(response_id)
        if thread is not None:
            return thread
        placeholder = Block(BlockKind.OTHER, compute_id_key(response_id), is_from_model=True, name=_UNSEEN_START)
        return Thread([placeholder], None)

    def get_inherited_expand_tool(self, request: Request) -> str:
        """Return the name of the expand tool among the tools that `request` inherits, or ""."""
        if not request.has_inherited_tools:
            return ""
        return self._expand_tool_by_response.get(request.previous_response_id or "") or ""

    def save_thread(self, preceding: Thread, request: Request, response: ModelResponse, expand_tool: str = "") -> None:
        """Cache the history that the provider now stores under `response.id`."""
        self._expand_tool_by_response.put(response.id, expand_tool)
        blocks = [*preceding.blocks, *request.blocks, *response.blocks]
        transcript = None
        if preceding.transcript and request.extend_transcript:
            transcript = request.extend_transcript(preceding.transcript)
            transcript = replace(transcript, items=(*transcript.items, *map(rawjson.encode_json, response.items)))
        size = sum(sum(map(len, block.texts)) + block.image_bytes + 1 for block in blocks)
        if request.previous_response_id and self._threads.get(request.previous_response_id) is preceding:
            # The new thread, which is evicted later, shares its text. Counted twice, it would evict other threads.
            self._threads.put(request.previous_response_id, preceding, _BLOCK_REFERENCE_BYTES * len(preceding.blocks))
        self._threads.put(response.id, Thread(blocks, transcript), size)


def has_unseen_start(preceding_blocks: list[Block]) -> bool:
    """Return True if the start of the thread is unknown. A back-reference could then not number similar results."""
    return bool(preceding_blocks) and preceding_blocks[0].name == _UNSEEN_START
