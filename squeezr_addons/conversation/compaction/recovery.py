"""Keeps a compacted history right when the client acts on results that it believes the model still has."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from squeezr_addons.compression.markers import MARKER_PREFIX
from squeezr_addons.compression.secrets import MASK_NOTICE, mask_credentials
from squeezr_addons.compression.text_scan import count_tokens
from squeezr_addons.compression.wrappers import unwrap_output
from squeezr_addons.conversation.compaction.retention import ToolCall, is_unchanged_notice, pair_tool_calls
from squeezr_addons.conversation.models import COMPACTION, Compaction, History, LogEntry, Rewrite, decode_struct
from squeezr_addons.protocols.models import Block, BlockKind, compute_identity
from squeezr_addons.store.store import Store

_CLEARED_RESULT = re.compile(r"\s*(?:\[(?:Old tool result content|[\w ]{0,40}) cleared\b|<tool_output_masked>)")
_DIGEST_BYTES = 6


def compute_result_digests(blocks: Sequence[Block]) -> dict[int, str]:
    """Return a short hash of each result in `blocks`, by index."""
    results = ((index, block) for index, block in enumerate(blocks) if block.kind is BlockKind.RESULT)
    return {index: block.identity[:_DIGEST_BYTES].hex() for index, block in results}


def record_compaction_key(history: History, store: Store, session_id: str) -> None:
    """Store keys for the request's new compaction that do not depend on the content of any result."""
    anchor_index = history.compaction_anchor
    for scope in (None, session_id):
        *_, key = _iter_outline_hashes(history.blocks[: anchor_index + 1], scope)
        store.turns.put_response_data(key, history.prefix_hashes[anchor_index], b"")


def carry_over_compactions(history: History, store: Store, session_id: str) -> None:
    """Attach the stored compactions of the same history from before the client cleared some of its results.

    A cleared result may be all that distinguishes two conversations, unless the provider gives unique call ids, as
    those that sign thinking do. So without signed thinking, only the compactions of `session_id` are attached.
    """
    new_indexes = range(history.stored_block_count, len(history.blocks))
    if not any(_is_cleared_result(history.blocks[index]) for index in new_indexes):
        return
    outline_hashes = list(_iter_outline_hashes(history.blocks, None if history.signatures else session_id))
    for index in new_indexes:
        for prefix_hash in store.turns.list_prefix_hashes(outline_hashes[index]):
            row = store.entries.get_row(prefix_hash)
            compaction = decode_struct(row.body, LogEntry).compaction if row and row.is_accepted else None
            compaction = compaction and _adapt_compaction(compaction, history.blocks[: index + 1])
            if compaction and not any(state.entry.is_reset for state in history.states[index:]):
                history.add_compaction(compaction, anchor_index=index)
                break


class EarlierReads:
    """Finds the reads that a client's "file unchanged" notices refer to, in one history."""

    def __init__(self, history: History) -> None:
        self._history = history

    def restore_read(self, index: int) -> Rewrite | None:
        """Return the content of the read that the notice at `index` refers to, if a compaction removed that read."""
        history = self._history
        if not is_unchanged_notice(history.blocks[index]):
            return None
        read = self._read_by_notice_index.get(index)
        if read is None or not history.is_compacted(read.index):
            return None
        content = "\n".join(output.body for output in read.outputs)
        masked_content = mask_credentials(content)
        fact = "the file is unchanged since an earlier read that is no longer shown; this is the result of that read"
        if masked_content != content:
            fact += f"; {MASK_NOTICE}"
        notice = unwrap_output(history.blocks[index].texts[0])
        text = mask_credentials(notice.wrap_body(f"{MARKER_PREFIX}{fact}]\n{content}"))
        tokens_before = count_tokens(notice.original)
        saved_tokens = {COMPACTION: tokens_before - count_tokens(text)}
        return Rewrite((text,), tool=read.block.name, tokens_before=tokens_before, saved_tokens=saved_tokens)

    @cached_property
    def _read_by_notice_index(self) -> dict[int, ToolCall | None]:
        """For each notice, the latest earlier read with the same arguments, or else of the same file."""
        blocks = self._history.blocks
        read_by_notice_index: dict[int, ToolCall | None] = {}
        latest_reads: dict[tuple[str, ...] | bytes, ToolCall] = {}
        for call in pair_tool_calls(blocks, 0, len(blocks)) or []:
            if not call.read_paths or _is_cleared_result(call.results[0]):
                continue
            arguments_key = compute_identity(call.block.name, call.block.arguments)
            file_key = (call.block.name, *call.read_paths)
            if is_unchanged_notice(call.results[0]):
                read = latest_reads.get(arguments_key) or latest_reads.get(file_key)
                read_by_notice_index[call.result_indexes[0]] = read
            else:
                latest_reads[arguments_key] = latest_reads[file_key] = call
        return read_by_notice_index


def _adapt_compaction(compaction: Compaction, blocks: Sequence[Block]) -> Compaction | None:
    """Return `compaction` for `blocks`, or None if one of their results is neither the same nor cleared."""
    digests = compute_result_digests(blocks)
    changed_indexes = [index for index, digest in digests.items() if compaction.result_digests.get(index) != digest]
    if not all(_is_cleared_result(blocks[index]) for index in changed_indexes):
        return None
    removals = {index: rewrite for index, rewrite in compaction.rewrites.items() if rewrite and rewrite.is_compacted}
    if removals.keys() >= set(changed_indexes):
        return compaction
    # The client cleared a result that the compaction kept, and another may refer to it.
    rewrites = {
        index: rewrite
        for index, rewrite in compaction.rewrites.items()
        if index in removals or not (index in changed_indexes or (rewrite and rewrite.targets))
    }
    return replace(compaction, rewrites=rewrites)


def _iter_outline_hashes(blocks: Sequence[Block], session_id: str | None) -> Iterator[bytes]:
    """Yield the hash of `session_id` and each prefix of `blocks`, leaving out the content of results."""
    outline_hash = compute_identity("outline", session_id)
    for block in blocks:
        # The identity of a Gemini call excludes its id.
        identity = compute_identity(block.call_id) if block.kind is BlockKind.RESULT else block.identity
        outline_hash = xxh3_128_digest(outline_hash + identity)
        yield outline_hash


def _is_cleared_result(block: Block) -> bool:
    return block.kind is BlockKind.RESULT and any(map(_CLEARED_RESULT.match, block.texts))
