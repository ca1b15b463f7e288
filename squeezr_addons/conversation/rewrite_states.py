"""The rules for when a rewrite is proposed, accepted and withdrawn. This module does no I/O.

A log entry with a rewrite or a compaction is in one of three states:

    PROPOSED ---(4) rejection---> WITHDRAWN
       |     <--(6) failed retry--    |
       +--(3) response--> ACCEPTED <--+

1. A rewrite is proposed only for a block that the provider has not answered yet, and is stored before its request
   leaves. While the store cannot be written, nothing is proposed.
2. A request holds every entry of its history, from when it loads them until its outcome is known. Only its sole
   holder may change an entry, so all requests in flight have the entry as it is stored.
3. The first part of a successful response accepts the entries as they were sent. An accepted entry never changes,
   because a signature or a cache entry may cover it.
4. A rejection (400 or 413) withdraws the proposed entries only if they may be its cause. No other failure changes
   anything. New definition rewrites follow the same rule, for the retry of that request only.
5. A rejected request that has a new compaction or our cache TTL is sent again without them, before the client sees
   anything. The compaction is withdrawn first, with the new rewrites, which may rely on it.
6. If that retry fails too, what it omitted is not the cause, and is proposed again. If it succeeds, the conversation
   is not compacted again, or the upstream gets no more of our TTL, unless the error named another cause.
"""

import re
from collections.abc import Iterable, Mapping
from enum import Flag, auto
from typing import NamedTuple
from weakref import WeakSet

from msgspec.structs import replace

from squeezr_addons.conversation.models import History, LogEntry

REJECTION_STATUSES = (400, 413)
WITHDRAWN = "withdrawn"
COMPACTION_REJECTED = "compaction rejected"
"""The reason of a withdrawn entry whose compaction may have caused the rejection."""

_SIZE_ERROR = re.compile(
    r"(?:prompt|input|request)[ _](?:is )?too[ _](?:long|large)|context[ _](?:window|length|limit)"
    r"|input token count",
    re.IGNORECASE,
)
_CACHE_ERROR = re.compile(r"\bttl\b|cache_control|prompt_cache", re.IGNORECASE)
_SIGNATURE_ERROR = re.compile(r"signature|encrypted[ _]content", re.IGNORECASE)
_EDITED_FIELD = re.compile(r"\b(?:messages|input|contents|tools|system)(?:\.\d|\[\d)|\btool_(?:use|result)\b")
# Errors about the account, or about a parameter that Squeezr never changes.
_UNRELATED_ERROR = re.compile(
    r"\b(?:max_?(?:output_?|completion_)?tokens|budget_tokens|temperature|top_?[pk]|stop_sequences|service_tier"
    r"|effort|verbosity|metadata|anthropic-(?:beta|version)|api[ _-]key|credit balance|billing|quota|usage limits?)\b"
    r"|^(?:model|thinking|output_config|stream)[.:]|\bmodel\b.{0,80}(?:does not exist|not found|not supported)"
    r"|\b(?:invalid|unknown) model\b",
    re.IGNORECASE,
)


class Change(Flag):
    """The kinds of change that Squeezr makes to a request."""

    NONE = 0
    RESULTS = auto()
    DEFINITIONS = auto()
    COMPACTION = auto()
    LONG_TTL = auto()


class Rejection(NamedTuple):
    """The provider's 400 or 413."""

    status: int = 400
    message: str = ""

    @property
    def is_size_error(self) -> bool:
        return self.status == 413 or bool(_SIZE_ERROR.search(self.message))


def find_possible_causes(rejection: Rejection, *, is_enlarged: bool) -> Change:
    """Return the kinds of change that may have caused `rejection`. An unknown error may be due to any of them.

    `is_enlarged` is True if a new change made a part of the request larger than the client's.
    """
    message = rejection.message
    if rejection.is_size_error:
        return ~Change.LONG_TTL if is_enlarged else Change.NONE
    if _CACHE_ERROR.search(message):
        return Change.LONG_TTL | Change.COMPACTION  # a compaction adds a cache breakpoint
    if _SIGNATURE_ERROR.search(message):
        return Change.DEFINITIONS | Change.COMPACTION  # new results follow all that is signed
    if _UNRELATED_ERROR.search(message) and not _EDITED_FIELD.search(message):
        return Change.NONE
    return ~Change.NONE


def plan_retries(rejection: Rejection, *, has_new_compaction: bool, has_long_ttl: bool) -> list[Change]:
    """Return what each retry of a rejected request omits, the likeliest cause first (rule 5)."""
    omissions = [Change.COMPACTION] if has_new_compaction else []
    if has_long_ttl and Change.LONG_TTL in find_possible_causes(rejection, is_enlarged=False):
        omissions.insert(0 if _CACHE_ERROR.search(rejection.message) else len(omissions), Change.LONG_TTL)
    if len(omissions) > 1:
        omissions.append(Change.COMPACTION | Change.LONG_TTL)
    return omissions


def get_withdrawal_reason(rejection: Rejection, *, has_new_compaction: bool) -> str:
    """Return COMPACTION_REJECTED if a success without the withdrawn entries shall stop compaction (rule 6)."""
    if has_new_compaction and Change.COMPACTION in find_possible_causes(rejection, is_enlarged=True):
        return COMPACTION_REJECTED
    return WITHDRAWN


def find_unaccepted_indexes(history: History) -> list[int]:
    """Return the indexes of the entries of `history` that are proposed or withdrawn."""
    start = min(history.stored_block_count, history.last_turn_start)
    return [index for index in range(start, len(history.states)) if not history.states[index].is_accepted]


def accept_entries(history: History) -> list[int]:
    """Accept the entries of `history` (rule 3), and return the indexes of those that changed state."""
    indexes = find_unaccepted_indexes(history)
    for index in indexes:
        history.states[index].is_accepted = True
    return indexes


def discard_proposals(history: History) -> None:
    """Remove the proposals of `history` that are not stored, because the store cannot be written (rule 1)."""
    for state in history.states[history.stored_block_count :]:
        if not state.is_accepted:
            state.entry = _strip_entry(state.entry, "store unavailable")
            state.is_accepted = True
    history.originals = {}
    history.resolve_rewrites()


class InFlightRequests:
    """The histories of the requests whose outcome is not known yet. The caller serializes all calls."""

    def __init__(self) -> None:
        # Weak references, so that a request that ends in an exception holds nothing.
        self._histories: WeakSet[History] = WeakSet()

    def hold_entries(self, history: History) -> None:
        self._histories.add(history)

    def release_entries(self, history: History) -> None:
        self._histories.discard(history)

    def withdraw_entries(self, history: History, reason: str) -> dict[int, LogEntry]:
        """Withdraw the proposals that only `history` holds (rule 4), and return their earlier entries by index."""
        entries = {index: history.states[index].entry for index in find_unaccepted_indexes(history)}
        stripped_entries = {
            index: _strip_entry(entry, reason)
            for index, entry in entries.items()
            if entry.rewrite or entry.revisions or entry.compaction
        }
        indexes = self._find_changeable_indexes(history, stripped_entries)
        _replace_entries(history, {index: stripped_entries[index] for index in indexes})
        return {index: entries[index] for index in indexes}

    def restore_entries(self, history: History, entries: Mapping[int, LogEntry]) -> list[int]:
        """Propose the withdrawn `entries` again (rule 6), and return their indexes.

        Later entries may rely on earlier ones, so none is restored unless all can be.
        """
        if len(self._find_changeable_indexes(history, entries)) < len(entries):
            return []
        _replace_entries(history, entries)
        return list(entries)

    def _find_changeable_indexes(self, history: History, indexes: Iterable[int]) -> list[int]:
        """Return those of `indexes` whose entries are not accepted, and that no other request holds (rules 2, 3)."""
        other_hashes = [other.prefix_hashes for other in self._histories if other is not history]
        return [
            index
            for index in indexes
            if not history.states[index].is_accepted
            and not any(hashes[index : index + 1] == [history.prefix_hashes[index]] for hashes in other_hashes)
        ]


def _replace_entries(history: History, entries: Mapping[int, LogEntry]) -> None:
    for index, entry in entries.items():
        history.states[index].entry = entry
    history.resolve_rewrites()


def _strip_entry(entry: LogEntry, reason: str) -> LogEntry:
    """Return a copy of `entry` without its rewrite, revisions and compaction."""
    return replace(entry, rewrite=None, revisions={}, compaction=None, reason=reason)
