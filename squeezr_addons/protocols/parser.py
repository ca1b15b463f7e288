"""Incremental parsing of request bodies.

A request repeats most of the previous one, and two caches use that. The item cache parses each message or tool
once. The prefix cache avoids scanning the leading bytes that a body shares with an earlier one.
"""

import secrets
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from operator import getitem
from typing import NamedTuple

import msgspec
from xxhash import xxh3_128_digest

from squeezr_addons import rawjson
from squeezr_addons.lru_cache import LruCache
from squeezr_addons.protocols.models import Block, BlockRewrite
from squeezr_addons.rawjson import Fragment, Json

type ItemParser = Callable[[Json], Iterable[Block]]
type IndexEncoder = Callable[[Json, Block, BlockRewrite], Json]
"""Returns the expand call or the index that replaces a call or a result, given the JSON that it replaces."""
type ItemEditor = Callable[[Fragment, Sequence[Block], int], Fragment]
"""Returns a rendered item with further edits, given the item, its blocks and the index of its first block."""

ITEM_CACHE_BYTES = 16 << 20
PREFIX_CACHE_BYTES = 12 << 20
MAX_CACHE_BYTES = 160 << 20
"""The limit of each cache while its conversations are active. Both hold the same items."""

_BLOCK_OVERHEAD_BYTES = 600
_MAX_CACHED_PREFIXES = 64
# Clients move their cache markers among the last few items.
_UNSTABLE_ITEM_COUNT = 4
# The number of bytes compared before a whole prefix is hashed or matched.
_SAMPLE_BYTES = 256
# Replaces the cached items of a list while the rest of the body is parsed.
_PLACEHOLDER = b'["%b",' % secrets.token_hex(16).encode()
_REMOVED_ITEM = b""
_HASH_SEED = secrets.randbits(64)


@dataclass(slots=True, eq=False)
class _Item:
    blocks: tuple[Block, ...]
    last_render: tuple[Sequence[BlockRewrite | None], Fragment] = ((), b"")
    """The most recent rewrites and the JSON that they gave, in one tuple so that threads replace both at once."""


_item_cache: LruCache[tuple[ItemParser, bytes], _Item] = LruCache(ITEM_CACHE_BYTES, MAX_CACHE_BYTES)


class _RenderedItems(NamedTuple):
    """The leading `items` of a list, the `rewrites` of their blocks, and the JSON that each item then has."""

    items: list[_Item]
    rewrites: Sequence[BlockRewrite | None]
    raw_items: list[Fragment]


@dataclass(slots=True)
class _RenderCache:
    """Shared by the lists that extend one another, so that each renders only what it adds."""

    latest: _RenderedItems


class ItemList:
    """A JSON array of messages or tools, with the blocks of each item."""

    def __init__(self, array: Fragment, item_parser: ItemParser, preceding: "ItemList | None" = None) -> None:
        """Parse `array` with `item_parser`. The items of `preceding`, a `copy_without_last`, come first."""
        raw_items = rawjson.split_array(array)
        items = [_parse_item(raw_item, item_parser) for raw_item in raw_items]
        blocks = [block for item in items for block in item.blocks]
        block_count = len(preceding.blocks) if preceding else 0
        block_starts = list(accumulate((len(item.blocks) for item in items), initial=block_count))
        if preceding:
            raw_items = preceding.raw_items + raw_items
            items = preceding._items + items
            blocks = preceding.blocks + blocks
            block_starts = preceding._block_starts[:-1] + block_starts
        self.item_parser = item_parser
        self.raw_items: list[Fragment] = raw_items
        self.blocks: list[Block] = blocks
        self._items: list[_Item] = items
        self._block_starts: list[int] = block_starts
        """The index of each item's first block, and then the number of blocks."""
        self._copied_count: int = len(preceding.raw_items) if preceding else 0
        """The number of leading `raw_items` that hold no reference to a request body."""
        self._render_cache: _RenderCache = (
            preceding._render_cache if preceding else _RenderCache(_RenderedItems([], [], []))
        )

    def copy_without_last(self, item_count: int) -> "ItemList":
        """Return a copy without the last `item_count` items. It holds no reference to the request body."""
        truncated = copy(self)
        truncated.raw_items = self.raw_items[:-item_count]
        truncated.raw_items[self._copied_count :] = map(bytes, truncated.raw_items[self._copied_count :])
        truncated._block_starts = self._block_starts[:-item_count]
        truncated.blocks = self.blocks[: truncated._block_starts[-1]]
        truncated._items = self._items[:-item_count]
        return truncated

    def render_items(
        self,
        rewrites: Sequence[BlockRewrite | None],
        encode_index: IndexEncoder | None = None,
        edit_item: ItemEditor | None = None,
        edited_block_indexes: Iterable[int] | None = None,
    ) -> list[Fragment]:
        """Return the JSON of each item with `rewrites` applied: one rewrite, or None, for each of `blocks`.

        `edit_item` is then applied to the items that have one of `edited_block_indexes`, by default to all.
        """
        raw_items = self._rewrite_items(rewrites, encode_index)
        if edit_item:
            item_indexes: Iterable[int] = range(len(raw_items))
            if edited_block_indexes is not None:
                item_indexes = {bisect_right(self._block_starts, index) - 1 for index in edited_block_indexes}
            for index in item_indexes:
                blocks = self._items[index].blocks
                if blocks and raw_items[index] is not _REMOVED_ITEM:
                    raw_items[index] = edit_item(raw_items[index], blocks, self._block_starts[index])
        return list(filter(None, raw_items))

    def _rewrite_items(
        self, rewrites: Sequence[BlockRewrite | None], encode_index: IndexEncoder | None
    ) -> list[Fragment]:
        """Return the JSON of each item with `rewrites` applied, or _REMOVED_ITEM."""
        latest = self._render_cache.latest
        is_reusable = (
            self._items[: len(latest.items)] == latest.items and rewrites[: len(latest.rewrites)] == latest.rewrites
        )
        reused_items = latest.raw_items if is_reusable else []
        raw_items = reused_items + self.raw_items[len(reused_items) :]
        starts = self._block_starts
        for index in range(len(reused_items), len(raw_items)):
            item_rewrites = rewrites[starts[index] : starts[index + 1]]
            if any(item_rewrites):
                item = self._items[index]
                last_rewrites, rendered = item.last_render
                if last_rewrites != item_rewrites:
                    rendered = bytes(_apply_rewrites(raw_items[index], item.blocks, item_rewrites, encode_index))
                    item.last_render = (item_rewrites, rendered)
                raw_items[index] = rendered
        count = self._copied_count
        self._render_cache.latest = _RenderedItems(self._items[:count], rewrites[: starts[count]], raw_items[:count])
        return raw_items


def compute_digest(raw: Fragment | memoryview) -> bytes:
    """Return a cache key for `raw`, which is valid only in this process."""
    return xxh3_128_digest(raw, _HASH_SEED)


def _parse_item(raw_item: Fragment, item_parser: ItemParser) -> _Item:
    key = (item_parser, compute_digest(raw_item))
    item = _item_cache.get(key)
    if item is None:
        value = rawjson.decode_json(raw_item)
        rawjson.check_depth(value, 2)
        item = _Item(tuple(item_parser(value)))
        _item_cache.put(key, item, 2 * len(raw_item) + _BLOCK_OVERHEAD_BYTES * (len(item.blocks) + 1))
    return item


def _apply_rewrites(
    raw_item: Fragment,
    blocks: Sequence[Block],
    rewrites: Sequence[BlockRewrite | None],
    encode_index: IndexEncoder | None,
) -> Fragment:
    edits: list[rawjson.Edit] = []
    removed_paths: list[rawjson.Path] = []
    for block, rewrite in zip(blocks, rewrites, strict=True):
        if rewrite and rewrite.is_removed:
            removed_paths.append(block.part_path)
        elif rewrite and rewrite.index_id and encode_index:
            part = reduce(getitem, block.part_path, rawjson.decode_json(raw_item))
            edits.append((block.part_path, rawjson.encode_json(encode_index(part, block, rewrite))))
        elif rewrite:
            edits += _build_edits(block, rewrite)
    if len(removed_paths) == len(blocks):
        return _REMOVED_ITEM
    # A block without a path is one of several in an item that an index replaces whole.
    return _remove_parts(rawjson.apply_edits(raw_item, edits), list(filter(None, removed_paths)))


def _build_edits(block: Block, rewrite: BlockRewrite) -> list[rawjson.Edit]:
    edits: list[rawjson.Edit] = []
    for path, old_text, new_text in zip(block.paths, block.texts, rewrite.texts, strict=True):
        if new_text != old_text:
            edits.append((path, rawjson.encode_json(new_text)))
    if rewrite.is_expand_result:
        edits += block.success_edits
    for image, replacement in zip(block.images, rewrite.images, strict=False):
        if replacement:
            edits.append((image.path, rawjson.encode_json({"type": image.text_type, "text": replacement})))
    return edits


def _remove_parts(raw_item: Fragment, paths: Sequence[rawjson.Path]) -> Fragment:
    """Return `raw_item` without the members and array elements at `paths`. An emptied array is removed too."""
    if not paths:
        return raw_item
    fields = rawjson.split_object(raw_item)
    for key in dict.fromkeys(str(path[0]) for path in paths):
        removed_steps = {path[1:] for path in paths if path[0] == key}
        elements = [] if () in removed_steps else rawjson.split_array(fields[key])
        elements = [element for index, element in enumerate(elements) if (index,) not in removed_steps]
        if elements:
            fields[key] = rawjson.join_array(elements)
        else:
            del fields[key]
    return rawjson.join_object(fields)


@dataclass(frozen=True, slots=True, eq=False)
class _BodyPrefix:
    """The first `length` bytes of a request body, which end where the item after `stable_items` starts."""

    stable_items: ItemList
    list_start: int
    length: int
    last_bytes: bytes
    digest: bytes

    def is_prefix_of(self, body: bytes) -> bool:
        if not body.endswith(self.last_bytes, 0, self.length):
            return False
        return _compute_prefix_digest(body, self.length) == self.digest


_prefix_cache: LruCache[_BodyPrefix, _BodyPrefix] = LruCache(PREFIX_CACHE_BYTES, MAX_CACHE_BYTES)


def split_body(body: bytes, key: str, item_parser: ItemParser) -> tuple[dict[str, Fragment], ItemList | None]:
    """Return the raw fields of the JSON object `body`, and the items of its field `key` if that is an array."""
    prefix = _find_prefix(body, item_parser)
    if prefix:
        fields_and_items = _split_after_prefix(body, key, prefix)
        if fields_and_items:
            return fields_and_items
    fields = rawjson.split_object(body)
    array = memoryview(fields.get(key, b""))
    if bytes(array[:1]) != b"[":
        return fields, None
    items = ItemList(fields[key], item_parser)
    list_start = body.find(array[:_SAMPLE_BYTES])
    if body.startswith(array, list_start):
        _cache_prefix(body, list_start, list_start + len(array), items)
    return fields, items


def _find_prefix(body: bytes, item_parser: ItemParser) -> _BodyPrefix | None:
    for prefix in _prefix_cache.list_newest_first():
        if prefix.stable_items.item_parser is item_parser and prefix.is_prefix_of(body):
            return prefix
    return None


def _split_after_prefix(body: bytes, key: str, prefix: _BodyPrefix) -> tuple[dict[str, Fragment], ItemList] | None:
    """Split `body` without scanning the items in `prefix`. Return None if they are not the items of field `key`."""
    try:
        fields = rawjson.split_object(b"".join([body[: prefix.list_start], _PLACEHOLDER, body[prefix.length :]]))
    except ValueError:  # `body` may still be valid, if the cached offset was inside a string
        return None
    # Only parsing shows that the list is still the value of `key`, because a key can occur twice.
    remainder = bytes(fields.get(key, b""))
    if not remainder.startswith(_PLACEHOLDER):
        return None
    stable_items = prefix.stable_items
    items = ItemList(b"[" + remainder.removeprefix(_PLACEHOLDER), stable_items.item_parser, stable_items)
    list_end = prefix.length + len(remainder) - len(_PLACEHOLDER)
    fields[key] = msgspec.Raw(memoryview(body)[prefix.list_start : list_end])
    _prefix_cache.pop(prefix)
    _cache_prefix(body, prefix.list_start, list_end, items)
    return fields, items


def _cache_prefix(body: bytes, list_start: int, list_end: int, items: ItemList) -> None:
    weight = 3 * (list_end - list_start)  # each item is held raw, parsed and rewritten
    if len(items.raw_items) <= _UNSTABLE_ITEM_COUNT or weight > MAX_CACHE_BYTES:
        return
    length = list_end
    for raw_item in reversed(items.raw_items[-_UNSTABLE_ITEM_COUNT:]):
        length = body.rindex(raw_item, list_start, length)
    prefix = _BodyPrefix(
        stable_items=items.copy_without_last(_UNSTABLE_ITEM_COUNT),
        list_start=list_start,
        length=length,
        last_bytes=body[max(0, length - _SAMPLE_BYTES) : length],
        digest=_compute_prefix_digest(body, length),
    )
    _prefix_cache.put(prefix, prefix, max(weight, PREFIX_CACHE_BYTES // _MAX_CACHED_PREFIXES))


def _compute_prefix_digest(body: bytes, length: int) -> bytes:
    return compute_digest(memoryview(body)[:length])
