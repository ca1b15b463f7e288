"""Derives the prefix hashes and signatures of a history from its blocks, reusing those of its previous request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xxhash import xxh3_128_digest

from squeezr_addons.conversation.models import History, find_response_end, find_response_start, format_digest
from squeezr_addons.lru_cache import LruCache
from squeezr_addons.protocols.models import Block, BlockKind
from squeezr_addons.protocols.parser import MAX_CACHE_BYTES, PREFIX_CACHE_BYTES

_BLOCK_OVERHEAD_BYTES = 600
# Clients move their cache markers among the last few messages, which are then parsed into new blocks.
_UNSTABLE_RESPONSE_COUNT = 2


class SignedBlock(NamedTuple):
    """A block of a response that has signed thinking."""

    block_index: int
    last_index: int
    """The index of the response's last block."""
    signature_digest: str


@dataclass(frozen=True, slots=True)
class HistoryLayout:
    """What depends only on `all_blocks`, which include thinking. `History` describes the fields that it shares."""

    all_blocks: list[Block] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    prefix_hashes: list[bytes] = field(default_factory=list)
    last_turn_start: int = 0
    signatures: list[tuple[int, Block]] = field(default_factory=list)
    signatures_by_response: dict[int, bytes] = field(default_factory=dict)
    signed_blocks: list[SignedBlock] = field(default_factory=list)
    size_bytes: int = 0

    def add_blocks(self, new_blocks: list[Block]) -> "HistoryLayout":
        """Return a copy with `new_blocks` appended. `all_blocks` must not end in a response."""
        blocks = self.blocks.copy()
        last_turn_start = self.last_turn_start
        size_bytes = self.size_bytes
        new_signatures = []
        for block in new_blocks:
            size_bytes += sum(map(len, block.texts)) + block.image_bytes + _BLOCK_OVERHEAD_BYTES
            if block.kind is BlockKind.THINKING:
                new_signatures.append((len(blocks), block))
                continue
            blocks.append(block)
            if block.is_from_model:
                last_turn_start = len(blocks)
        signatures_by_response = {
            find_response_end(blocks, index): thinking.identity
            for index, thinking in new_signatures
            if index < len(blocks)
        }
        signed_blocks = [
            SignedBlock(index, last_index, format_digest(signature))
            for last_index, signature in signatures_by_response.items()
            for index in range(find_response_start(blocks, last_index), last_index + 1)
        ]
        last_hash = self.prefix_hashes[-1] if self.prefix_hashes else b""
        return HistoryLayout(
            self.all_blocks + new_blocks,
            blocks,
            self.prefix_hashes + hash_prefixes(blocks[len(self.blocks) :], last_hash),
            last_turn_start,
            self.signatures + new_signatures,
            self.signatures_by_response | signatures_by_response,
            self.signed_blocks + signed_blocks,
            size_bytes,
        )

    def build_history(self) -> History:
        """Return a history that shares this layout's lists. The caller sets its `states` and resolves its rewrites."""
        return History(
            self.blocks,
            self.prefix_hashes,
            [],
            [],
            0,
            self.last_turn_start,
            self.signatures,
            self.signatures_by_response,
        )


class LayoutCache:
    """Keeps the layout of the stable part of each recent conversation."""

    def __init__(self) -> None:
        self._layouts: LruCache[bytes, HistoryLayout] = LruCache(PREFIX_CACHE_BYTES, MAX_CACHE_BYTES)

    def compute_layout(self, all_blocks: list[Block]) -> HistoryLayout:
        """Return the layout of `all_blocks`, whose lists the caller may change."""
        stable_end = _find_stable_end(all_blocks)
        if not stable_end:
            return HistoryLayout().add_blocks(all_blocks)
        key = next(block.identity for block in all_blocks if block.is_from_model)
        layout = self._layouts.get(key) or HistoryLayout()
        cached_count = len(layout.all_blocks)
        if cached_count > stable_end or all_blocks[:cached_count] != layout.all_blocks:  # compares by object identity
            layout = HistoryLayout()
        layout = layout.add_blocks(all_blocks[len(layout.all_blocks) : stable_end])
        self._layouts.put(key, layout, layout.size_bytes)
        return layout.add_blocks(all_blocks[stable_end:])


def hash_prefixes(blocks: Sequence[Block], prefix_hash: bytes = b"") -> list[bytes]:
    """Return the prefix hash of each of `blocks`, which follow a prefix with the hash `prefix_hash`."""
    prefix_hashes = []
    for block in blocks:
        prefix_hash = xxh3_128_digest(prefix_hash + block.identity)
        prefix_hashes.append(prefix_hash)
    return prefix_hashes


def _find_stable_end(all_blocks: Sequence[Block]) -> int:
    """Return the index at which the last _UNSTABLE_RESPONSE_COUNT responses start, or 0 if there are fewer."""
    response_count = 0
    for index in range(len(all_blocks) - 1, 0, -1):
        previous = all_blocks[index - 1]
        if all_blocks[index].is_from_model and not previous.is_from_model and previous.kind is not BlockKind.THINKING:
            response_count += 1
            if response_count == _UNSTABLE_RESPONSE_COUNT:
                return index
    return 0
