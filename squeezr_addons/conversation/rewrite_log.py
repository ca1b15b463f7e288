"""The rewrite log, which maps "this block, after these messages" to the rewrite that was sent.

The key of an entry is its prefix hash, which leaves out thinking because clients drop it. Two conversations can
therefore have the same key. The entry at the end of a response names the thinking that it was stored with, and a
conversation with other thinking there adds its own to the hash, so that it shares no later entry.

`rewrite_states` decides when an entry may change, and this module stores the outcome.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from squeezr_addons.conversation import rewrite_states
from squeezr_addons.conversation.history_layout import LayoutCache, SignedBlock, hash_prefixes
from squeezr_addons.conversation.models import (
    EntryState,
    History,
    LogEntry,
    decode_struct,
    encode_struct,
    find_response_start,
    format_digest,
)
from squeezr_addons.lru_cache import LruCache
from squeezr_addons.protocols.models import Block
from squeezr_addons.store.database import StoreError
from squeezr_addons.store.store import Store
from squeezr_addons.store.tables import EntryRow

ENTRY_CACHE_BYTES = 16 << 20
MAX_ENTRY_CACHE_BYTES = 96 << 20
_ENTRY_OVERHEAD_BYTES = 500

logger = logging.getLogger(__name__)


class WriteConflictError(Exception):
    """A concurrent request wrote one of the same entries first."""


class RewriteLog:
    """Reads and writes log entries, with an in-memory cache and a queue for writes that failed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._states: LruCache[bytes, EntryState] = LruCache(ENTRY_CACHE_BYTES, MAX_ENTRY_CACHE_BYTES)
        self._layouts = LayoutCache()
        self._generation = store.retention.get_generation()
        self._pending_writes: deque[Callable[[], object]] = deque()
        self._pending_states: dict[bytes, EntryState] = {}
        """The states that pending writes will store. Unlike `_states`, it evicts nothing."""
        self._pending_writes_lock = threading.Lock()
        self._has_write_error = False
        self._in_flight = rewrite_states.InFlightRequests()
        self._in_flight_lock = threading.Lock()

    @property
    def has_pending_writes(self) -> bool:
        return bool(self._pending_writes)

    def load_history(self, all_blocks: list[Block]) -> History:
        """Return `all_blocks` aligned with their stored entries, which it holds until `release_history` is called."""
        layout = self._layouts.compute_layout(all_blocks)
        history = layout.build_history()
        with self._in_flight_lock:
            self._drop_outdated_states()
            stored_states = self._load_own_states(history, layout.signed_blocks)
            history.states = stored_states + create_states(len(history.blocks) - len(stored_states))
            self._in_flight.hold_entries(history)
        history.stored_block_count = len(stored_states)
        for last_index, signature in reversed(history.signatures_by_response.items()):
            if last_index < history.stored_block_count:
                break
            # Another conversation's response may end at any block of this one.
            start = max(find_response_start(history.blocks, last_index), history.stored_block_count)
            for index in range(start, last_index + 1):
                history.update_entry(index, signature_digest=format_digest(signature))
        history.resolve_rewrites()
        return history

    def release_history(self, history: History) -> None:
        """Record that the request of `history` is no longer in flight."""
        with self._in_flight_lock:
            self._in_flight.release_entries(history)

    def find_entries(self, result_key: bytes) -> Iterator[LogEntry]:
        """Return the entries of the same tool result after other prefixes, newest first."""
        return (decode_struct(row.body, LogEntry) for row in self._store.entries.find_by_result_key(result_key))

    def commit_history(
        self, history: History, extra_write: Callable[[], object], *, defer_on_error: bool = False
    ) -> None:
        """Write the new entries and originals of `history`, and call `extra_write`, in one transaction.

        Raise WriteConflictError if another request stored the first new entry, and StoreError if the write fails.
        With `defer_on_error`, existing entries are kept instead, and a failed write is queued as by `submit_write`.
        """
        start = history.stored_block_count
        new_entries = [
            (prefix_hash, state, encode_struct(state.entry))
            for prefix_hash, state in zip(history.prefix_hashes[start:], history.states[start:], strict=True)
        ]

        originals = history.originals

        def write_entries() -> None:
            today = self._store.retention.get_current_day()
            self._store.originals.put_texts(originals)
            rows = [
                EntryRow(prefix_hash, state.result_key, state.is_accepted, today, body)
                for prefix_hash, state, body in new_entries
            ]
            if not self._store.entries.add_rows(rows[:1]) and not defer_on_error:
                raise WriteConflictError
            # Entries exist after a missing one only after expiry or corruption, and their rewrites were just reused.
            self._store.entries.add_rows(rows[1:], replace=not defer_on_error)
            extra_write()

        if defer_on_error:
            self.submit_write(write_entries, {prefix_hash: state for prefix_hash, state, _ in new_entries})
        else:
            with self._store.database.begin_transaction():
                write_entries()
                self._refresh_retention(history, self._store.retention.get_current_day())
        for prefix_hash, state, body in new_entries:
            self._states.put(prefix_hash, state, len(body) + _ENTRY_OVERHEAD_BYTES)

    def accept_rewrites(self, history: History, extra_write: Callable[[], object]) -> None:
        """Mark the entries of `history` as accepted by the provider, and call `extra_write` in that transaction."""
        states = _select_states(history, rewrite_states.accept_entries(history))
        self._update_cached_states(states)

        def write_acceptance() -> None:
            self._store.entries.mark_rows_accepted(states)
            extra_write()

        self.submit_write(write_acceptance, states)

    def withdraw_rewrites(self, history: History, reason: str) -> dict[int, LogEntry]:
        """Withdraw the proposals of `history` that no other request has, and return their earlier entries by index."""
        with self._in_flight_lock:
            self._reload_acceptance(history)
            entries = self._in_flight.withdraw_entries(history, reason)
            self._save_changed_entries(history, entries)
        return entries

    def restore_rewrites(self, history: History, entries: Mapping[int, LogEntry]) -> None:
        """Undo the `withdraw_rewrites` that returned `entries`, unless another request was sent without them."""
        with self._in_flight_lock:
            self._reload_acceptance(history)
            self._save_changed_entries(history, self._in_flight.restore_entries(history, entries))

    def submit_write(self, write: Callable[[], object], states: Mapping[bytes, EntryState] | None = None) -> None:
        """Call `write` in a transaction. If the store fails, queue it for later instead of failing the request.

        No write is dropped, so `write` must not keep a request or a history alive. `states` are those that it stores.
        """
        with self._pending_writes_lock:
            self._pending_writes.append(write)
            self._pending_states.update(states or {})
        self.flush_pending_writes()

    def flush_pending_writes(self) -> bool:
        """Run the queued writes in order, and return True if all of them succeeded."""
        with self._pending_writes_lock:
            try:
                while self._pending_writes:
                    self._run_write(self._pending_writes[0])
                    self._pending_writes.popleft()
            except StoreError as error:
                if not self._has_write_error:
                    logger.error("%s. No new rewrites until it can be written.", error)
                self._has_write_error = True
            else:
                self._pending_states.clear()
                self._has_write_error = False
        return not self._has_write_error

    def _run_write(self, write: Callable[[], object]) -> None:
        try:
            with self._store.database.begin_transaction():
                write()
        except StoreError:
            raise
        except Exception:  # left in the queue, it would block the writes of all conversations
            logger.exception("a write to the store failed and is skipped")

    def _drop_outdated_states(self) -> None:
        generation = self._store.retention.get_generation()
        if generation != self._generation:
            self._states.clear()
            self._generation = generation

    def _load_own_states(self, history: History, signed_blocks: Iterable[SignedBlock]) -> list[EntryState]:
        """Return the stored leading states of `history`, and change its hashes where it meets another conversation."""
        prefix_hashes = history.prefix_hashes
        states = self._load_leading_states(prefix_hashes)
        diverged_index = -1
        for index, last_index, own_digest in signed_blocks:
            if index >= len(states):
                break
            entry = states[index].entry
            if entry.signature_digest in (own_digest, "") or last_index == diverged_index:
                continue
            # Ahead of a response's last block, an entry has no effect on this conversation unless it is a reset.
            if index == last_index or entry.is_reset:
                signature = history.signatures_by_response[last_index]
                prefix_hashes[index:] = hash_prefixes(history.blocks[index:], prefix_hashes[index] + signature)
                states[index:] = self._load_leading_states(prefix_hashes[index:])
                diverged_index = last_index
        return states

    def _load_leading_states(self, prefix_hashes: Sequence[bytes]) -> list[EntryState]:
        states = self._states.get_leading_values(prefix_hashes)
        batch_size = 1  # doubled while rows are found: usually there are none, and after a restart all
        while len(states) < len(prefix_hashes):
            batch = prefix_hashes[len(states) : len(states) + batch_size]
            for state in self._get_states(batch):
                if state is None:
                    return states
                states.append(state)
            batch_size *= 2
        return states

    def _get_states(self, prefix_hashes: Sequence[bytes]) -> list[EntryState | None]:
        """Return the state of each of `prefix_hashes` from memory, or else from the store."""
        states = {key: self._states.get(key) or self._pending_states.get(key) for key in prefix_hashes}
        for row in self._store.entries.get_rows([key for key, state in states.items() if state is None]):
            state = EntryState(decode_struct(row.body, LogEntry), row.is_accepted, row.last_used_day)
            self._states.put(row.prefix_hash, state, len(row.body) + _ENTRY_OVERHEAD_BYTES)
            states[row.prefix_hash] = state
        return list(states.values())

    def _reload_acceptance(self, history: History) -> None:
        """Mark the entries of `history` that other requests have accepted, whose states may be separate copies."""
        with suppress(StoreError):
            self._drop_outdated_states()
            for prefix_hash, state in _select_states(history, rewrite_states.find_unaccepted_indexes(history)).items():
                [current_state] = self._get_states([prefix_hash])
                state.is_accepted = bool(current_state and current_state.is_accepted)

    def _update_cached_states(self, states: Mapping[bytes, EntryState]) -> None:
        for prefix_hash, state in states.items():
            cached_state = self._states.get(prefix_hash)
            if cached_state:
                cached_state.entry = state.entry
                cached_state.is_accepted = state.is_accepted

    def _save_changed_entries(self, history: History, indexes: Iterable[int]) -> None:
        states = _select_states(history, indexes)
        if states:
            self._update_cached_states(states)
            bodies = [(prefix_hash, encode_struct(state.entry)) for prefix_hash, state in states.items()]
            self.submit_write(lambda: self._store.entries.replace_unaccepted_rows(bodies), states)

    def _refresh_retention(self, history: History, today: int) -> None:
        """Restart the retention period of the rows that `history` depends on, at most once a day."""
        stale = [
            (prefix_hash, state)
            for prefix_hash, state in zip(history.prefix_hashes, history.states, strict=True)
            if state.last_used_day < today
        ]
        # The new entries are last in `stale`, and were just written with today's date.
        new_block_count = len(history.states) - history.stored_block_count
        stale_stored = stale[: len(stale) - new_block_count]
        self._store.entries.refresh_retention(prefix_hash for prefix_hash, _ in stale_stored)

        entries = [state.entry for _, state in stale]
        rewrites = [rewrite for entry in entries for rewrite in (entry.rewrite, *entry.revisions.values())]
        rewrites += [rewrite for entry in entries if entry.compaction for rewrite in entry.compaction.rewrites.values()]
        self._store.originals.refresh_retention(
            original_id for rewrite in rewrites if rewrite for original_id in rewrite.original_ids
        )
        self._store.turns.refresh_definitions(
            {bytes.fromhex(entry.definitions_id) for entry in entries if entry.definitions_id}
        )
        for _, state in stale:
            state.last_used_day = today


def create_states(count: int) -> list[EntryState]:
    return [EntryState(LogEntry()) for _ in range(count)]


def _select_states(history: History, indexes: Iterable[int]) -> dict[bytes, EntryState]:
    return {history.prefix_hashes[index]: history.states[index] for index in indexes}
