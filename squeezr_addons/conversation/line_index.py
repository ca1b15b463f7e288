"""An index of the lines that a conversation contains as it is sent, which are the targets of back-references."""

import threading
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import compress, zip_longest
from operator import attrgetter, is_not

from xxhash import xxh3_64_hexdigest

from squeezr_addons.compression import markers
from squeezr_addons.compression.markers import MARKER_PREFIX, NumberedLines
from squeezr_addons.compression.tool_calls import (
    SHORT_PATH_PARTS,
    UNKNOWN_CALL,
    CallInfo,
    classify_call,
    classify_call_or_script,
    find_source_call,
)
from squeezr_addons.compression.wrappers import unwrap_output
from squeezr_addons.conversation.models import History, Rewrite
from squeezr_addons.lru_cache import LruCache
from squeezr_addons.protocols.models import Block, BlockKind, Image

UNMATCHABLE_LINE = "\n"
"""A placeholder for a line that no back-reference may point to. No real line equals it."""

DIFF_SIDE_NOTE = " (less the first column)"
"""Ends the note of a source that is the new side of a diff. Stored fingerprints include it; markers do not."""

LINE_INDEX_CACHE_BYTES = 32 << 20
MAX_LINE_INDEX_CACHE_BYTES = 288 << 20
_LONG_LINE_LENGTH = 160
_LINE_OVERHEAD_BYTES = 250
_MAX_RUN_STARTS = 24
_WAIT_LOOKBACK_BLOCKS = 60
_COMPACTED_BLOCK = Block(BlockKind.OTHER, b"")
_GET_REWRITE = attrgetter("rewrite")


@dataclass(slots=True, eq=False)
class ReferenceSource:
    """A text that back-references can point to, split into lines as the model sees them."""

    label: str
    lines: list[str]
    positions: list[int]
    """For each line, its displayed number, or else its 1-based index."""
    is_numbered: bool = False
    """True if the displayed numbers alone identify each line."""
    note: str = ""
    path: tuple[str, ...] = ()
    """The parts of the full path, if `label` ends in a path."""
    block_index: int = 0
    fingerprint: str = ""

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.lines)) + _LINE_OVERHEAD_BYTES * len(self.lines)

    def bind_to_block(self, block_index: int, identity: bytes, ordinal: int) -> None:
        """Set `block_index` and `fingerprint`, a hash of everything that a back-reference states or depends on."""
        self.block_index = block_index
        content = "\n".join([self.label, self.note, str(ordinal), *self.lines]).encode("utf-8", "surrogatepass")
        self.fingerprint = xxh3_64_hexdigest(identity + content)


@dataclass(slots=True)
class IndexedBlock:
    block: Block
    prefix_hash: bytes
    rewrite: Rewrite | None
    cumulative_length: int
    """The number of characters sent up to the end of this block."""
    call: CallInfo | None = None
    sources: list[ReferenceSource] = field(default_factory=list)


class LineIndex:
    """The index of one conversation. It is updated only where a request differs from the previous one."""

    def __init__(self) -> None:
        self.blocks: list[IndexedBlock] = []
        self.size_bytes = 0
        self.context_start = 0
        """The server may have dropped the blocks before this index."""
        # Line ids run across all sources. The lines with the same run key form a linked list, newest first.
        self._newest_line_by_key: dict[int, int] = {}
        self._previous_lines = array("i")
        self._source_by_line: list[ReferenceSource] = []
        self._first_line_by_source: dict[ReferenceSource, int] = {}
        self._pending_sources: list[ReferenceSource] = []
        """The newest sources, whose lines get their ids at the next lookup. A compaction may remove them first."""
        self._source_names = SourceNames()
        self._source_by_fingerprint: dict[str, ReferenceSource] = {}
        self._calls_by_id: defaultdict[str, list[CallInfo]] = defaultdict(list)
        self._result_counts: defaultdict[str, int] = defaultdict(int)
        self._context_starts = [0]

    def sync_with_history(self, history: History) -> None:
        """Remove the indexed blocks from the first one on whose content or rewrite differs in `history`."""
        common_count = min(len(self.blocks), history.stored_block_count)
        # Equal prefix hashes imply that all earlier blocks are equal too.
        while common_count and self.blocks[common_count - 1].prefix_hash != history.prefix_hashes[common_count - 1]:
            common_count -= 1
        changed_indexes = compress(range(common_count), map(is_not, map(_GET_REWRITE, self.blocks), history.rewrites))
        self._truncate_blocks(next(changed_indexes, common_count))

    def index_blocks(self, history: History, end: int) -> None:
        """Make the index contain exactly the blocks of `history` before `end`. Their rewrites must be final."""
        self._truncate_blocks(end)
        for index in range(len(self.blocks), end):
            self._add_block(index, history.blocks[index], history.prefix_hashes[index], history.rewrites[index])
        self.context_start = self._context_starts[-1]

    def find_call(self, result: Block) -> CallInfo:
        """Return the call that produced `result`, the next block. Calls that share an id get their results in order."""
        if result.arguments:
            return classify_call(result.name, result.arguments)
        calls = self._calls_by_id.get(result.call_id)
        if not calls:
            return UNKNOWN_CALL
        call = calls[min(self._result_counts[result.call_id], len(calls) - 1)]
        if call.tool.endswith("wait") and "cell_id" in call.arguments:
            return self._find_awaited_call(call)
        return find_source_call(call, result.script_part, result.texts)

    def _find_awaited_call(self, wait_call: CallInfo) -> CallInfo:
        """Return the script whose further output `wait_call` returns, under the label of `wait_call`.

        Return `wait_call`, whose output counts as a file read, if that script is not found or may print a file.
        """
        notice = f"Script running with cell ID {wait_call.arguments['cell_id']}\n"
        for indexed in reversed(self.blocks[-_WAIT_LOOKBACK_BLOCKS:]):
            block = indexed.block
            if indexed.call and any(text.startswith(notice) for text in (block.header, *block.texts[:1])):
                if indexed.call.is_exact or indexed.call.line_number_prefix:
                    break
                return replace(indexed.call, label=wait_call.label, script=None)
        return wait_call

    def find_run_starts(self, key: int) -> list[tuple[ReferenceSource, int]]:
        """Return the source and line index of the latest runs that have the run key `key`, oldest first."""
        if self._pending_sources:
            self.index_pending_lines()
        starts: list[tuple[ReferenceSource, int]] = []
        line_id = self._newest_line_by_key.get(key, -1)
        while line_id >= 0 and len(starts) < _MAX_RUN_STARTS:
            source = self._source_by_line[line_id]
            starts.append((source, line_id - self._first_line_by_source[source]))
            line_id = self._previous_lines[line_id]
        return starts[::-1]

    def select_run_keys(self, keys: Iterable[int]) -> set[int]:
        """Return those of `keys` for which `find_run_starts` may return a run."""
        self.index_pending_lines()
        return set(filter(self._newest_line_by_key.__contains__, keys))

    def index_pending_lines(self) -> None:
        """Do the work that the next `find_run_starts` would otherwise do first."""
        for source in self._pending_sources:
            self._index_source(source)
        self._pending_sources.clear()

    def get_source_name(self, source: ReferenceSource) -> str:
        return self._source_names.get_name(source, self.context_start)

    def has_source(self, fingerprint: str) -> bool:
        """Return True if the model still sees the source with `fingerprint`."""
        source = self._source_by_fingerprint.get(fingerprint)
        return source is not None and source.block_index >= self.context_start

    def _add_block(self, index: int, block: Block, prefix_hash: bytes, rewrite: Rewrite | None) -> None:
        if rewrite and rewrite.is_compacted:  # nothing may refer to it, or count it among similar calls
            block = _COMPACTED_BLOCK
        length = sum(map(len, rewrite.texts if rewrite else block.texts))
        length += sum(len(value) for value in block.arguments.values() if isinstance(value, str))
        previous_length = self.blocks[-1].cumulative_length if self.blocks else 0
        indexed = IndexedBlock(block, prefix_hash, rewrite, previous_length + length)
        if block.kind is BlockKind.CALL:
            indexed.call = classify_call_or_script(block.name, block.arguments)
            self._calls_by_id[block.call_id].append(indexed.call)
            indexed.sources = build_call_sources(indexed.call)
        elif block.kind is BlockKind.RESULT:
            indexed.call = self.find_call(block)
            self._result_counts[block.call_id] += 1
            indexed.sources = build_result_sources(block, rewrite, indexed.call)
        if block.is_context_boundary:
            self._context_starts.append(index)
        self.blocks.append(indexed)
        self.size_bytes += block.image_bytes
        for source in indexed.sources:
            ordinal = self._source_names.add_source(source)
            source.bind_to_block(index, block.identity, ordinal)
            self._source_by_fingerprint[source.fingerprint] = source
            self.size_bytes += source.size_bytes
            self._pending_sources.append(source)

    def _truncate_blocks(self, block_count: int) -> None:
        if block_count < len(self.blocks) // 2:  # indexing the remaining lines again is faster than removing the others
            self._pending_sources[:0] = self._first_line_by_source
            self._first_line_by_source.clear()
            self._newest_line_by_key.clear()
            self._source_by_line.clear()
            del self._previous_lines[:]
        while len(self.blocks) > block_count:
            indexed = self.blocks.pop()
            block = indexed.block
            self.size_bytes -= block.image_bytes
            if block.kind is BlockKind.CALL:
                self._calls_by_id[block.call_id].pop()
            elif block.kind is BlockKind.RESULT:
                self._result_counts[block.call_id] -= 1
            if block.is_context_boundary:
                self._context_starts.pop()
            for source in reversed(indexed.sources):
                self._source_names.remove_source(source)
                del self._source_by_fingerprint[source.fingerprint]
                self.size_bytes -= source.size_bytes
                self._unindex_source(source)

    def _index_source(self, source: ReferenceSource) -> None:
        newest_line_by_key = self._newest_line_by_key
        previous_lines = self._previous_lines
        first_line_id = len(self._source_by_line)
        self._first_line_by_source[source] = first_line_id
        self._source_by_line += [source] * len(source.lines)
        for line_id, key in enumerate(compute_run_keys(source.lines), first_line_id):
            previous_lines.append(newest_line_by_key.get(key, -1))
            newest_line_by_key[key] = line_id

    def _unindex_source(self, source: ReferenceSource) -> None:
        """Remove the lines of `source`, the newest source."""
        if self._pending_sources:
            self._pending_sources.pop()
            return
        first_line_id = self._first_line_by_source.pop(source)
        del self._source_by_line[first_line_id:]
        for key in reversed(compute_run_keys(source.lines)):
            previous_line_id = self._previous_lines.pop()
            if previous_line_id < 0:
                del self._newest_line_by_key[key]
            else:
                self._newest_line_by_key[key] = previous_line_id


class LineIndexCache:
    """Keeps the line indexes of active conversations between requests."""

    def __init__(self) -> None:
        self._indexes: LruCache[bytes | None, tuple[threading.Lock, LineIndex]] = LruCache(
            LINE_INDEX_CACHE_BYTES, MAX_LINE_INDEX_CACHE_BYTES
        )

    @contextmanager
    def acquire_index(self, history: History) -> Iterator[LineIndex]:
        """Lock and yield the conversation's index, truncated to the blocks that it shares with `history`."""
        conversation_key = history.conversation_key
        lock, line_index = self._indexes.get(conversation_key) or (threading.Lock(), LineIndex())
        with lock:
            line_index.sync_with_history(history)
            try:
                yield line_index
            except BaseException:
                self._indexes.pop(conversation_key)
                raise
            self._indexes.put(conversation_key, (lock, line_index), line_index.size_bytes)


class SourceNames:
    """Names the source of a back-reference so that the name identifies exactly one call."""

    def __init__(self) -> None:
        self._sources_by_label: defaultdict[str, list[ReferenceSource]] = defaultdict(list)
        """Grouped by their label with the path reduced to the file name."""

    def add_source(self, source: ReferenceSource) -> int:
        """Add `source`, and return the number of sources that could be confused with it, including itself."""
        similar_sources = self._sources_by_label[_format_label(source, 1)]
        similar_sources.append(source)
        return len(similar_sources)

    def remove_source(self, newest_source: ReferenceSource) -> None:
        self._sources_by_label[_format_label(newest_source, 1)].pop()

    def get_name(self, source: ReferenceSource, context_start: int) -> str:
        """Return a name such as "the 2nd Read of src/a.py", with enough path parts to distinguish files.

        The ordinal counts only the calls from block `context_start` on, which the model still sees.
        """
        similar_sources = [
            other for other in self._sources_by_label[_format_label(source, 1)] if other.block_index >= context_start
        ]
        paths = {other.path for other in similar_sources}
        shared_counts = {path: _count_shared_parts(source.path, path) for path in paths}
        other_file_paths = {path for path, count in shared_counts.items() if count < min(len(path), len(source.path))}
        part_count = max([SHORT_PATH_PARTS, *(shared_counts[path] + 1 for path in other_file_paths)])
        block_indexes = sorted({other.block_index for other in similar_sources if other.path not in other_file_paths})
        qualifier = "earlier"
        if len(block_indexes) > 1:
            qualifier = _format_ordinal(block_indexes.index(source.block_index) + 1)
        return f"the {qualifier} {_format_label(source, part_count)}"


def _format_label(source: ReferenceSource, part_count: int) -> str:
    """Return the label of `source` with the last `part_count` parts of its path."""
    prefix = source.label.removesuffix("/".join(source.path[-SHORT_PATH_PARTS:]))
    return prefix + "/".join(source.path[-part_count:])


def _count_shared_parts(path: tuple[str, ...], other_path: tuple[str, ...]) -> int:
    """Return the number of trailing parts that two paths have in common."""
    pairs = list(zip(reversed(path), reversed(other_path), strict=False))
    return next((count for count, (left, right) in enumerate(pairs) if left != right), len(pairs))


def _format_ordinal(number: int) -> str:
    if 10 < number % 100 < 14:
        return f"{number}th"
    suffix = {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"


def compute_run_keys(lines: list[str]) -> list[int]:
    """Return each line's lookup key: a hash of the three lines that start there, or of a long line alone."""
    runs = zip(lines, [*lines[1:], ""], [*lines[2:], "", ""], strict=False)
    return [hash(run) if len(run[0]) < _LONG_LINE_LENGTH else hash(run[0]) for run in runs]


def build_call_sources(call: CallInfo) -> list[ReferenceSource]:
    """Return the source for the text that `call` writes to a file, if it edits one."""
    if not (call.written_text or call.edited_paths):  # an edit that only deletes still counts for ordinals
        return []
    lines = call.written_text.split("\n")
    if call.written_label.startswith("patch"):
        source = _build_diff_source(call.written_label, lines)
    else:
        source = _build_unnumbered_source(call.written_label, lines)
    return _attach_paths([source], call)


def build_result_sources(block: Block, rewrite: Rewrite | None, call: CallInfo) -> list[ReferenceSource]:
    """Return the sources for the texts and images of the tool result `block`, as it is sent with `rewrite`."""
    sources = []
    sent_texts = rewrite.texts if rewrite else block.texts
    for part_index, (text, sent_text) in enumerate(zip(block.texts, sent_texts, strict=True)):
        unwrapped = unwrap_output(sent_text, can_be_truncated=False)
        if sent_text == text or (rewrite and rewrite.is_expand_result):
            lines = markers.split_line_numbers(unwrapped.body, unwrapped.line_number_prefix or call.line_number_prefix)
        else:
            lines = markers.parse_sparse_lines(unwrapped.body)
        part_sources = [_build_source(call.label, lines)]
        if call.output_type.has_diff and not any(lines.numbers):
            part_sources.append(_build_diff_source(call.label, lines.texts))
        if part_index:
            part_sources = [replace(source, note=f", part {part_index + 1}{source.note}") for source in part_sources]
        sources += part_sources
    for image, replacement in zip_longest(block.images, rewrite.images if rewrite else ()):
        if not replacement:
            sources.append(_build_unnumbered_source(call.label, [UNMATCHABLE_LINE], format_image_note(image)))
    if not sources:
        sources.append(_build_unnumbered_source(call.label, []))
    return _attach_paths(sources, call)


def format_image_note(image: Image) -> str:
    """Return the `ReferenceSource.note` that identifies `image`."""
    return f"image {image.identity.hex()}"


def _build_source(label: str, lines: NumberedLines) -> ReferenceSource:
    if not any(lines.numbers):
        texts = [UNMATCHABLE_LINE if line.startswith((MARKER_PREFIX, "@@ under ")) else line for line in lines.texts]
        return _build_unnumbered_source(label, texts)
    texts = [text for text, number in zip(lines.texts, lines.numbers, strict=True) if number]
    numbers = list(filter(None, lines.numbers))
    return ReferenceSource(label, texts, numbers, is_numbered=len(set(numbers)) == len(numbers))


def _build_unnumbered_source(label: str, lines: list[str], note: str = "") -> ReferenceSource:
    return ReferenceSource(label, lines, list(range(1, len(lines) + 1)), note=note)


def _build_diff_source(label: str, lines: list[str]) -> ReferenceSource:
    """Return a source for the new side of a diff: its added and context lines, without their first column."""
    texts = [line[1:] if line[:1] in ("+", " ") else UNMATCHABLE_LINE for line in lines]
    return _build_unnumbered_source(label, texts, DIFF_SIDE_NOTE)


def _attach_paths(sources: list[ReferenceSource], call: CallInfo) -> list[ReferenceSource]:
    """Set `path` on each source whose label ends in the path of `call`, and return `sources`."""
    label_suffix = " " + "/".join(call.path_parts[-SHORT_PATH_PARTS:])
    for source in sources:
        if source.label.endswith(label_suffix):
            source.path = call.path_parts
    return sources
