"""Data types of the conversation layer: stored rewrites, a request's policy and its history."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, pairwise
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from squeezr_addons import rawjson
from squeezr_addons.config.schema import FallbackSettings, Settings
from squeezr_addons.protocols.models import Block, BlockKind

if TYPE_CHECKING:
    from squeezr_addons.ai.compressor import Compressor

DRY_RUN = "dry run"
ATTESTATION = "attestation token"
"""The skip reason of a request that is forwarded byte for byte, because a token of the client covers its body."""
COMPACTION = "compaction"
"""The name of the technique in `Rewrite.saved_tokens`."""

_DIGEST_BYTES = 8
_INTERRUPT_NOTICE = re.compile(r"\s*(?:\[Request interrupted by user|<turn_aborted>)")

type CompactionReason = Literal["cache expired", "read cost"]
type Workload = Literal["interactive", "headless", "subagent"]


class Rewrite(Struct, frozen=True, eq=False, omit_defaults=True):
    """The content that is sent instead of a block's own."""

    texts: tuple[str, ...]
    original_ids: tuple[str, ...] = msgspec.field(default=(), name="originals")
    targets: tuple[str, ...] = ()
    """The fingerprints of the sources that its back-references point to."""
    is_lossy: bool = msgspec.field(default=False, name="lossy")
    is_expand_result: bool = msgspec.field(default=False, name="succeeds")
    """True if it replaces the error result of an expand call that the client could not run."""
    images: tuple[str, ...] = ()
    """For each image of the block, the text that replaces it, or "" if the image stays."""
    is_removed: bool = msgspec.field(default=False, name="removed")
    """True if the block is left out of the request: a filtered tool definition, or a compacted block."""
    tool: str = ""
    tokens_before: int = 0
    saved_tokens: dict[str, int] = msgspec.field(default={}, name="saved")
    """Saved tokens by technique."""
    index_id: str = ""
    """Set if the block, a call or its result, becomes a call of `tool` that expands this id, or that call's result."""
    call_count: int = 0
    """On the result that holds an index, the number of calls in the index."""

    @property
    def is_compacted(self) -> bool:
        return self.is_removed or bool(self.index_id)


class Compaction(Struct, frozen=True, omit_defaults=True):
    """One compaction. Indexes are those of `History.blocks`, and token counts are estimates in the model's tokens."""

    reason: CompactionReason
    end: int
    """The index of the turn start ahead of which all thinking is removed."""
    tokens_before: int
    tokens_after: int
    thinking_tokens: int
    rewrites: dict[int, Rewrite | None]
    """The new rewrites of earlier blocks."""
    breakpoint_index: int | None = None
    """The last block that the next compaction leaves unchanged, with all blocks ahead of it."""
    result_digests: dict[int, str] = {}
    """Identifies the results, so that the compaction is recognized after the client clears some of them."""


class LogEntry(Struct, frozen=True, omit_defaults=True):
    """The stored decision for one block after one prefix. It applies only to requests that extend that prefix."""

    rewrite: Rewrite | None = msgspec.field(default=None, name="form")
    reason: str = msgspec.field(default="", name="why")
    """The reason that a tool result has no rewrite."""
    is_file_read: bool = msgspec.field(default=False, name="from_file")
    is_reset: bool = msgspec.field(default=False, name="resets")
    """True if the provider last received all earlier blocks without rewrites."""
    revisions: dict[str, Rewrite | None] = {}
    """New rewrites for earlier blocks, by prefix hash in hex. Only store format 1 wrote them, when it folded."""
    compaction: Compaction | None = None
    definitions_id: str | None = msgspec.field(default=None, name="choices")
    """On one block of a proxied response, the hex id of the `DefinitionRewrites` of its request."""
    signature_digest: str = msgspec.field(default="", name="signature")
    """On the blocks of a response and on its results: identifies the response's thinking, if it had any."""
    call_digest: str = msgspec.field(default="", name="call")
    """On a tool result: identifies the name and arguments of its call, if the request had that call."""


class DefinitionRewrites(Struct, frozen=True, omit_defaults=True):
    """The rewrites of a conversation's tool definitions and system blocks."""

    rewrites: dict[str, Rewrite | None] = msgspec.field(default={}, name="forms")
    """By block identity in hex."""
    should_add_expand_tool: bool = msgspec.field(default=False, name="adds_expand")


@dataclass(frozen=True, slots=True)
class Policy:
    """The settings and conditions that limit how one request may be rewritten."""

    settings: Settings = field(default_factory=Settings)
    bypass: bool = False
    subscription: bool = False
    can_handle_unknown_tool: bool = False
    is_store_full: bool = False
    ai: "Compressor | None" = None
    """Set only by the proxy, which creates one for each request."""
    upstream: str = ""
    """The host and port that the request goes to."""
    workload: Workload = "interactive"
    session_id: str = ""
    """Tells apart the clients that send the same request, as far as their route and headers allow."""
    has_attestation: bool = False

    @property
    def pause_reason(self) -> str:
        """The reason that no block may get a new rewrite, or "" if new rewrites are allowed."""
        compression = self.settings.compression
        if self.has_attestation:
            return ATTESTATION
        if self.bypass:
            return "bypass"
        if isinstance(self.settings, FallbackSettings):
            return "invalid config"
        if compression.disabled:
            return "disabled"
        if self.is_store_full:
            return "store full"
        if compression.dry_run:
            return DRY_RUN
        return ""

    @property
    def compaction_off_reason(self) -> str:
        """The setting or condition that prevents every new compaction, or "" if there is none."""
        compression = self.settings.compression
        if self.pause_reason:
            return self.pause_reason
        if compression.mode == "lossless":
            return "lossless mode"
        return "" if compression.compress_conversation else "compress_conversation = false"

    @property
    def can_edit_beyond_results(self) -> bool:
        """True if blocks other than tool results may get new rewrites."""
        is_allowed = not self.subscription or self.settings.compression.edit_subscription_requests
        return is_allowed and not self.pause_reason


@dataclass(slots=True)
class EntryState:
    """A log entry and its mutable state."""

    entry: LogEntry
    is_accepted: bool = True
    """True once the provider has accepted a request with this entry. It can then no longer be withdrawn."""
    last_used_day: int = -1
    result_key: bytes | None = None
    """Identifies a tool result by its call and content, independently of its prefix."""


@dataclass(slots=True, eq=False, weakref_slot=True)
class History:
    """One request's message blocks, aligned with their entries in the rewrite log.

    `blocks`, `prefix_hashes`, `states` and `rewrites` are parallel lists. They exclude thinking blocks,
    because clients drop those without changing the history.
    """

    blocks: list[Block]
    prefix_hashes: list[bytes]
    """For each block, a digest of it and of all earlier blocks."""
    states: list[EntryState]
    rewrites: list[Rewrite | None]
    """The rewrites that are sent, after resets, revisions and compactions are applied."""
    stored_block_count: int
    """The number of leading blocks that were already in the rewrite log."""
    last_turn_start: int
    """The index of the first block after the model's last response."""
    signatures: list[tuple[int, Block]]
    """For each signed thinking block, the index of the next block, and the thinking block itself."""
    signatures_by_response: dict[int, bytes]
    """The identity of each response's last signed thinking block, by the index of the response's last block."""
    originals: dict[str, str] = field(default_factory=dict)
    """Texts to store before the request is forwarded, by id."""
    compaction_anchors: list[int] = field(default_factory=list)
    """The indexes of the entries whose compactions apply, oldest first."""

    @property
    def last_prefix_hash(self) -> bytes:
        return self.prefix_hashes[-1]

    @property
    def conversation_key(self) -> bytes:
        """The prefix hash of the first response, or b"". It distinguishes conversations with the same first prompt."""
        for prefix_hash, block in zip(self.prefix_hashes, self.blocks, strict=True):
            if block.is_from_model:
                return prefix_hash
        return b""

    def get_switch_key(self, response_blocks: Sequence[Block] = ()) -> bytes:
        """Return the key of the user's compaction switch, or b"" if there is no call or thinking to compact.

        Prompts and answers can be equal in two conversations, but call ids and signatures cannot.
        """
        for block in chain(self.blocks, response_blocks):
            if block.kind is BlockKind.CALL:
                has_call_id = block.call_id != block.identity.hex()
                return block.identity if has_call_id else block.identity + self.prefix_hashes[0]
        blocks = chain((block for _, block in self.signatures), response_blocks)
        return next((block.identity for block in blocks if block.kind is BlockKind.THINKING), b"")

    def find_last_response_start(self) -> int:
        """Return the index of the first block of the response ahead of `last_turn_start`, or 0 if there is none."""
        return find_response_start(self.blocks, self.last_turn_start - 1) if self.last_turn_start else 0

    @property
    def previous_request_hash(self) -> bytes:
        """The last prefix hash of the request that the last response answered, or b"" if there is no response."""
        index = self.find_last_response_start()
        return self.prefix_hashes[index - 1] if index else b""

    @property
    def last_response_key(self) -> bytes:
        """`get_response_key` of the last response, or b"" if there is none."""
        return self.get_response_key(self.last_turn_start) if self.last_turn_start else b""

    @property
    def first_new_index(self) -> int:
        """The index of the first block that is new both to the rewrite log and to the provider."""
        return max(self.stored_block_count, self.last_turn_start)

    @property
    def compaction(self) -> Compaction | None:
        """The latest compaction."""
        return self.states[self.compaction_anchors[-1]].entry.compaction if self.compaction_anchors else None

    @property
    def new_compaction(self) -> Compaction | None:
        """The latest compaction, if no response has followed it yet."""
        return self.compaction if self.compaction_anchor >= self.last_turn_start else None

    @property
    def compaction_anchor(self) -> int:
        """The index of the block whose entry holds the latest compaction, or 0."""
        return self.compaction_anchors[-1] if self.compaction_anchors else 0

    @property
    def compaction_end(self) -> int:
        """The index ahead of which all thinking is removed, or 0."""
        return self.compaction.end if self.compaction else 0

    def is_compacted(self, index: int) -> bool:
        rewrite = self.rewrites[index]
        return rewrite is not None and rewrite.is_compacted

    def is_removed(self, index: int) -> bool:
        rewrite = self.rewrites[index]
        return rewrite is not None and rewrite.is_removed

    def get_response_key(self, end: int) -> bytes:
        """Return what tells the response that ends before index `end` from other responses to the same request."""
        return self.signatures_by_response.get(end - 1) or self.blocks[end - 1].identity

    def find_response_ranges(self) -> list[tuple[int, int]]:
        """Return the start and end index of each run of blocks from the model."""
        ranges = []
        start = 0
        for is_from_model, group in groupby(self.blocks, attrgetter("is_from_model")):
            end = start + len(list(group))
            if is_from_model:
                ranges.append((start, end))
            start = end
        return ranges

    def find_turn_starts(self) -> list[int]:
        """Return 0 and each index at which a prompt follows a completed answer. An interrupt starts no turn."""
        turn_starts = [0]
        end_of_history = (len(self.blocks), 0)
        for (start, end), (next_start, _) in pairwise([*self.find_response_ranges(), end_of_history]):
            if self.blocks[end - 1].kind is not BlockKind.ASSISTANT_TEXT:
                continue
            if any(block.kind in (BlockKind.CALL, BlockKind.RESULT) for block in self.blocks[start:next_start]):
                continue
            prompts = [block for block in self.blocks[end:next_start] if block.kind is BlockKind.PROMPT]
            is_interrupt = any(_INTERRUPT_NOTICE.match(block.texts[0]) for block in prompts)
            if not is_interrupt and not all(block.is_instruction for block in prompts):
                turn_starts.append(end)
        return turn_starts

    def update_entry(self, index: int, **fields: object) -> None:
        """Set `fields` on the entry of the block at `index`, which must not be stored yet."""
        assert index >= self.stored_block_count
        self.states[index].entry = replace(self.states[index].entry, **fields)

    def set_rewrite(self, index: int, rewrite: Rewrite, *, is_accepted: bool = False) -> None:
        self.update_entry(index, rewrite=rewrite)
        self.rewrites[index] = rewrite
        self.states[index].is_accepted = is_accepted

    def add_compaction(self, compaction: Compaction, anchor_index: int | None = None) -> None:
        """Apply `compaction` to this request and to those that extend it.

        A new one is stored on the first new block. Later results rely on it, so no fork may have one of them
        without it. `anchor_index` is given for a compaction that the provider has accepted before.
        """
        index = self.first_new_index if anchor_index is None else anchor_index
        self.update_entry(index, compaction=compaction)
        self.states[index].is_accepted = anchor_index is not None
        self._apply_compaction(compaction, index)

    def resolve_rewrites(self) -> None:
        """Set `rewrites` and `compaction_anchors` by applying the resets, revisions and compactions in order."""
        entries = [state.entry for state in self.states]
        self.rewrites = [entry.rewrite for entry in entries]
        self.compaction_anchors = []
        for index, entry in enumerate(entries):
            if entry.is_reset:
                self.rewrites[:index] = [None] * index
                self.compaction_anchors.clear()
            if entry.revisions:
                index_by_hash = {prefix_hash.hex(): i for i, prefix_hash in enumerate(self.prefix_hashes[:index])}
                for hex_hash, rewrite in entry.revisions.items():
                    self.rewrites[index_by_hash[hex_hash]] = rewrite
            if entry.compaction:
                self._apply_compaction(entry.compaction, index)

    def _apply_compaction(self, compaction: Compaction, anchor_index: int) -> None:
        self.compaction_anchors.append(anchor_index)
        for index, rewrite in compaction.rewrites.items():
            self.rewrites[index] = rewrite


def find_response_start(blocks: Sequence[Block], index: int) -> int:
    """Return the index of the first block of the response that includes `index`, or `index` if none does."""
    while index and blocks[index].is_from_model and blocks[index - 1].is_from_model:
        index -= 1
    return index


def find_response_end(blocks: Sequence[Block], index: int) -> int:
    """Return the index of the last block of the response that includes `index`, or `index` if none does."""
    while index + 1 < len(blocks) and blocks[index].is_from_model and blocks[index + 1].is_from_model:
        index += 1
    return index


def format_digest(identity: bytes) -> str:
    """Return the short form of `identity` that a log entry stores. It is "" for b""."""
    return identity[:_DIGEST_BYTES].hex()


# Both functions go through builtins, because msgspec's own codecs reject lone surrogates.
def encode_struct(value: Struct) -> bytes:
    return rawjson.encode_json(msgspec.to_builtins(value))


def decode_struct[T](body: Any, struct_type: type[T]) -> T:
    return msgspec.convert(rawjson.decode_json(body), struct_type, str_keys=True)
