"""Builds and stores the record of each model call, in time proportional to the new blocks of its request."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, takewhile

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from squeezr_addons.accounting import conversations, definition_usage, savings, session_notes
from squeezr_addons.accounting.models import (
    EXPANDS_TECHNIQUE,
    LONG_TTL_TECHNIQUE,
    CompactionRecord,
    Origin,
    Position,
    Record,
)
from squeezr_addons.accounting.savings import DirectCacheUse
from squeezr_addons.accounting.session_notes import SessionNote
from squeezr_addons.accounting.token_counts import (
    RequestTokenCounts,
    TokenCalibrator,
    TokenCounts,
    count_history_tokens,
    count_preamble_tokens,
)
from squeezr_addons.accounting.usage_store import QuotaWindow, UsageStore, truncate_name
from squeezr_addons.conversation.engine import Engine
from squeezr_addons.conversation.models import EntryState, History, decode_struct
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.lru_cache import LruCache
from squeezr_addons.pricing import UNPRICED, Rates, get_rates
from squeezr_addons.prompt_cache import KEEPALIVE_TECHNIQUE, has_cache_expired
from squeezr_addons.protocols.models import Block, BlockKind, ModelResponse, compute_identity
from squeezr_addons.store.database import StoreError

BINDING_ERROR_TEXT = "bound to a different conversation"
UNCOUNTED_CATEGORY = "schemas, thinking and images"
_ATTRIBUTION_PREFIX = "x-anthropic-billing-header"
_CLIENT_SUMMARY_PREFIX = "This session is being continued from"
_MAX_CACHED_CALLS = 512


@dataclass(slots=True)
class _CallState:
    """What the next call of a conversation can reuse. After a restart, only `record` is available."""

    record: Record
    last_state: EntryState | None = None
    history_counts: TokenCounts | None = None
    preamble_counts: TokenCounts | None = None
    note: SessionNote | None = None
    keepalive_expiry: float = 0.0
    cleared_result_count: int = 0
    definitions: definition_usage.DefinitionSet | None = None


class Recorder:
    def __init__(self, engine: Engine) -> None:
        self.usage_store = UsageStore(engine.store)
        self._engine = engine
        self._store = engine.store
        self._calibrator = TokenCalibrator(engine.store.database)
        self._calls_by_prefix_hash: LruCache[bytes, _CallState] = LruCache(_MAX_CACHED_CALLS)

    def record_call(
        self,
        turn: Turn,
        response: ModelResponse,
        origin: Origin,
        status: int = 200,
        quota: Mapping[str, QuotaWindow] | None = None,
    ) -> Record:
        """Store and return the record of an HTTP or WebSocket call. Call it after the last response byte is sent."""
        record = Record("call", turn.started_at, origin, model=truncate_name(turn.request.model), status=status)
        record.usage = response.usage
        record.has_binding_error = BINDING_ERROR_TEXT in response.error and not _has_new_client_summary(turn.history)
        record.is_subscription = turn.policy.subscription
        if response.error and status < 400:
            record.status = 500  # the error arrived inside a stream
        rates = _find_rates(record, turn, response)
        if rates:
            record.usd = rates.compute_cost(record.usage) + _compute_side_cost(turn, response)
        lookup_key = _get_lookup_key(turn, origin)
        call, note = self._fill_record(record, turn, response, rates or UNPRICED, lookup_key)
        # A deferred write must not keep the request in memory.
        labels = conversations.label_blocks(turn, record)
        switch_key = turn.history.get_switch_key(turn.response_blocks) or lookup_key
        definitions = call.definitions
        used_keys = definition_usage.find_used_keys(turn, record)

        def write_record() -> None:
            with self._store.database.begin_transaction():
                self.usage_store.add_record(record, None if record.has_failed else lookup_key, labels)
                conversations.update_conversation(self._store, record, switch_key, rates)
                self._calibrator.save_samples()
                if quota:
                    self.usage_store.update_quota(record, quota)
                if not record.has_failed:
                    definition_usage.record_usage(self._store, record, definitions, used_keys, rates or UNPRICED)
                if note:
                    session_notes.save_session_note(self._store, record.origin.project, note)
                if origin.route:
                    self._store.routes.refresh_retention(origin.route)

        self._engine.rewrite_log.submit_write(write_record)
        return record

    def record_keepalive(self, record: Record, expires_at: float) -> None:
        """Note that the cache of `record` now lasts until `expires_at`. The next call is credited with the saving."""
        call = self._calls_by_prefix_hash.get(bytes.fromhex(record.position.last_prefix_hash))
        if call:
            call.keepalive_expiry = expires_at

    def _fill_record(
        self, record: Record, turn: Turn, response: ModelResponse, rates: Rates, lookup_key: bytes
    ) -> tuple[_CallState, SessionNote | None]:
        """Set the position, sizes and savings of `record`. Return its state, and the session note if that changed."""
        history = turn.history
        start = history.find_last_response_start()
        last_record = self._load_last_record(lookup_key)
        previous = self._find_previous_call(history, start, record.origin, last_record)
        parent = previous.record if previous else None
        _fill_position(record, turn, parent)
        record.conversation = _get_conversation_id(record, history, lookup_key, parent, last_record)
        record.is_first_call = parent is None and last_record is None and not record.has_failed

        request_counts = _count_request_tokens(turn, start, record, previous, response.cleared_result_count)
        call = _CallState(record, history.states[-1], request_counts.old + request_counts.new, request_counts.preamble)
        call.cleared_result_count = response.cleared_result_count
        if previous and previous.preamble_counts is request_counts.preamble:
            call.definitions = previous.definitions
        else:
            call.definitions = definition_usage.measure_definitions(turn)
        if parent and parent.position.block_count == start and not savings.has_revisions(history, start):
            self._calibrator.add_sample(history, record, parent)
        scale = self._calibrator.get_scale(record.model)
        prompt_counts = request_counts.preamble + request_counts.old + request_counts.new
        record.tokens_after = record.usage.prompt_tokens or round(scale * prompt_counts.token_count)
        record.context = _compute_context_sizes(prompt_counts, scale, record.tokens_after)
        _fill_new_rewrites(record, turn, request_counts.new)
        _fill_compaction(record, history, parent, scale)
        rewrite_tokens = sum(
            round(tokens * scale)
            for (technique, _), tokens in prompt_counts.saved_tokens.items()
            if technique != EXPANDS_TECHNIQUE
        )
        record.received_tokens = max(1, record.tokens_after + rewrite_tokens + record.compacted_tokens)
        if record.has_failed:
            record.compaction = None
            record.expand_count = 0
            return call, None

        direct_cache_use = DirectCacheUse()
        if previous and record.usage.prompt_tokens:
            direct_cache_use = _compare_cache_use(
                call, previous, history, round(request_counts.new.token_count * scale), rates
            )
        history_rate = savings.add_savings(record, request_counts, scale, rates, direct_cache_use)
        new_block_count = len(history.blocks) - history.last_turn_start
        if parent and new_block_count > 0 and request_counts.new.expand_count == new_block_count:
            savings.charge_expand_call(record, parent, rates, history_rate)
        record.potential_savings = savings.estimate_potential_savings(record, parent, rates, turn.policy)
        if last_record and last_record.position.last_prefix_hash == record.position.last_prefix_hash:
            record.expand_count = 0  # a repeated request
            record.compaction = None

        old_note = _get_previous_note(history, previous)
        call.note = old_note.apply_blocks([*history.blocks[history.last_turn_start :], *turn.response_blocks])
        self._calls_by_prefix_hash.put(history.last_prefix_hash, call)
        if call.note != old_note and _is_main_thread(record, turn):
            return call, replace(call.note, timestamp=record.timestamp)
        return call, None

    def _find_previous_call(
        self, history: History, start: int, origin: Origin, last_record: Record | None
    ) -> _CallState | None:
        """Return the call whose request ends at index `start`, or else the last stored call of the conversation."""
        if not start:
            return None
        previous = self._calls_by_prefix_hash.get(history.prefix_hashes[start - 1])
        # Another session may have sent the same opening request, so this session's stored call takes precedence.
        if previous and (last_record or previous.record.origin.session == origin.session):
            return previous
        # The key changes with the first response and with the first tool call.
        for prefix_hash in (history.conversation_key, history.previous_request_hash):
            last_record = last_record or self._load_last_record(_hash_with_session(prefix_hash, origin))
        return _CallState(last_record) if last_record else previous

    def _load_last_record(self, lookup_key: bytes) -> Record | None:
        try:
            body = self._store.records.get_last_record(lookup_key)
        except StoreError:
            return None  # the call is still recorded once the store recovers
        return decode_struct(body, Record) if body else None


def _has_new_client_summary(history: History) -> bool:
    """Return True after Claude Code's `/compact`, which keeps thinking that is rejected with or without a proxy."""
    opening_blocks = list(takewhile(lambda block: not block.is_from_model, history.blocks))
    new_blocks = opening_blocks[history.stored_block_count :]
    return any(text.startswith(_CLIENT_SUMMARY_PREFIX) for block in new_blocks for text in block.texts)


def _find_rates(record: Record, turn: Turn, response: ModelResponse) -> Rates | None:
    """Return the rates of the call, or None if its price or its usage is unknown."""
    rates = get_rates(record.model, turn.policy.settings.prices, record.usage.prompt_tokens)
    if rates is None or not record.usage.prompt_tokens:
        return None
    return rates.apply_tiers(response.price_tiers)


def _get_lookup_key(turn: Turn, origin: Origin) -> bytes:
    """Return the identity of the first tool call, if any. It is stable even if the client changes earlier blocks."""
    history = turn.history
    for block in chain(history.blocks, turn.response_blocks):
        if block.kind is not BlockKind.CALL:
            continue
        if block.call_id == block.identity.hex():  # the API gave it no id, so other conversations may make it too
            return _hash_with_session(block.identity + history.prefix_hashes[0], origin)
        return block.identity
    return _hash_with_session(history.conversation_key or history.last_prefix_hash, origin)


def _hash_with_session(prefix_hash: bytes, origin: Origin) -> bytes:
    """Return a key that tells apart the conversations of different sessions that start with the same prompt."""
    return compute_identity(prefix_hash.hex(), origin.session) if origin.session else prefix_hash


def _get_conversation_id(
    record: Record, history: History, lookup_key: bytes, parent: Record | None, last_record: Record | None
) -> str:
    """Return an id that, unlike `lookup_key`, is the same from the first request of a conversation on."""
    if last_record:
        return last_record.conversation or lookup_key.hex()
    has_call = any(block.kind is BlockKind.CALL for block in history.blocks)
    if parent and parent.conversation and parent.origin.session == record.origin.session and not has_call:
        return parent.conversation
    if record.has_failed and not history.last_turn_start:
        return ""  # the id depends on the first response
    return lookup_key.hex()


def _get_previous_note(history: History, previous: _CallState | None) -> SessionNote:
    if previous and previous.note:
        return previous.note
    return SessionNote().apply_blocks(history.blocks[: history.last_turn_start])


def _fill_position(record: Record, turn: Turn, parent: Record | None) -> None:
    """Set the fields of `record` that relate it to its conversation and project."""
    record.position = _build_position(turn, parent)
    record.has_new_definitions = (
        parent is None or parent.position.definition_rewrites_id != record.position.definition_rewrites_id
    )
    if parent and savings.extends_parent(turn.history, parent):
        new_states = turn.history.states[parent.position.block_count :]
        if not any(state.entry.is_reset for state in new_states):
            record.parent_prefix_hash = parent.position.last_prefix_hash
    record.is_awaiting_tool = any(block.kind is BlockKind.CALL for block in turn.response_blocks)
    if not record.origin.project:
        directory = parent.origin.project if parent else session_notes.parse_working_directory(turn.request)
        record.origin = replace(record.origin, project=directory)


def _build_position(turn: Turn, parent: Record | None) -> Position:
    request = turn.request
    history = turn.history
    if parent and request.previous_response_id and not request.preamble:
        tools_digest = parent.position.tools_digest
        system_digest = parent.position.system_digest
    else:
        tools_digest = _hash_blocks(block for block in request.preamble if block.kind is not BlockKind.SYSTEM)
        system_digest = _hash_system_prompt(turn)
    return Position(
        last_prefix_hash=turn.history.last_prefix_hash.hex(),
        block_count=len(turn.history.blocks),
        tools_digest=tools_digest,
        system_digest=system_digest,
        definition_rewrites_id=turn.definition_plan.id.hex(),
        cache_ttl_seconds=_get_history_ttl(turn),
        client_ttl_seconds=turn.cache.client_ttl_seconds if turn.cache.has_long_ttl else None,
        compaction_hash=history.prefix_hashes[history.compaction_anchor].hex() if history.compaction else "",
    )


def _get_history_ttl(turn: Turn) -> int | None:
    """Return the TTL with which the end of the prompt is sent. Earlier cache markers may have a longer one."""
    if not turn.cache.has_long_ttl:
        for block in reversed(turn.request.blocks):
            if block.cache_marker_ttls:
                return min(block.cache_marker_ttls)
    return turn.cache.ttl_seconds


def _hash_system_prompt(turn: Turn) -> str:
    digest = _hash_blocks(
        block for block in turn.request.preamble if block.kind is BlockKind.SYSTEM and not _is_attribution(block)
    )
    # The identity of an instruction block does not cover its text.
    for block in takewhile(lambda block: block.is_instruction, turn.history.blocks):
        digest = xxh3_64_hexdigest((digest + block.texts[0]).encode("utf-8", "surrogatepass"))
    return digest


def _is_attribution(block: Block) -> bool:
    """Return True for the billing header block, which differs between calls and which the API strips."""
    return any(text.startswith(_ATTRIBUTION_PREFIX) for text in block.texts)


def _hash_blocks(blocks: Iterable[Block]) -> str:
    return xxh3_64_hexdigest(b"".join([block.identity for block in blocks]))


def _count_request_tokens(
    turn: Turn, start: int, record: Record, previous: _CallState | None, cleared_result_count: int
) -> RequestTokenCounts:
    """Return the token counts of a request whose new blocks begin at `start`, reusing those of `previous`."""
    history = turn.history
    preamble_counts = None
    old_counts = None
    if previous:
        if _has_same_preamble(record.position, previous.record.position):
            preamble_counts = previous.preamble_counts
        # The rewrite log creates new state objects whenever its rows change.
        is_same_history = previous.last_state is history.states[start - 1] and not savings.has_revisions(history, start)
        if is_same_history and previous.cleared_result_count == cleared_result_count:
            old_counts = previous.history_counts
    return RequestTokenCounts(
        preamble=preamble_counts or count_preamble_tokens(turn),
        old=old_counts or count_history_tokens(history, 0, start, cleared_result_count),
        new=count_history_tokens(history, start, len(history.blocks)),
    )


def _has_same_preamble(current: Position, previous: Position) -> bool:
    return (
        current.tools_digest == previous.tools_digest
        and current.system_digest == previous.system_digest
        and current.definition_rewrites_id == previous.definition_rewrites_id
    )


def _fill_new_rewrites(record: Record, turn: Turn, new_counts: TokenCounts) -> None:
    """Set the fields of `record` that describe what was decided for the new blocks."""
    history = turn.history
    start = history.last_turn_start
    skip_reasons: Counter[str] = Counter()
    for index in range(start, len(history.blocks)):
        entry = history.states[index].entry
        if entry.rewrite or entry.revisions or entry.compaction:
            record.prefix_hashes.append(history.prefix_hashes[index].hex())
        if index < history.stored_block_count:
            continue  # an earlier attempt has counted it
        if entry.rewrite and not entry.rewrite.is_expand_result:
            record.rewrite_count += 1
        if entry.reason and not entry.rewrite:
            skip_reasons[entry.reason] += 1
    record.expand_count = new_counts.expand_count
    record.dry_run_saved_tokens = turn.dry_run_saved_tokens
    record.skip_reasons = dict(skip_reasons)


def _compute_context_sizes(counts: TokenCounts, scale: float, prompt_tokens: int) -> dict[str, int]:
    """Return the model's tokens by category, largest first. With the uncounted rest they sum to `prompt_tokens`."""
    scale = min(scale, prompt_tokens / max(1, counts.token_count))
    categories = sorted(counts.tokens_by_category.items(), key=lambda item: -item[1])
    sizes = {}
    for category, local_tokens in categories[: savings.MAX_RECORD_NAMES]:
        tokens = int(local_tokens * scale)
        if tokens:
            sizes[category] = tokens
    uncounted_tokens = prompt_tokens - sum(sizes.values())
    if uncounted_tokens:
        sizes[UNCOUNTED_CATEGORY] = uncounted_tokens
    return sizes


def _fill_compaction(record: Record, history: History, parent: Record | None, scale: float) -> None:
    """Set the new compaction of `record`, if any, and the tokens that all compactions have removed."""
    for anchor in history.compaction_anchors:
        compaction = history.states[anchor].entry.compaction
        assert compaction
        if parent and parent.position.compaction_hash == history.prefix_hashes[anchor].hex():
            record.compacted_tokens = parent.compacted_tokens
            continue
        removed_tokens = compaction.tokens_before - compaction.tokens_after
        if compaction is history.new_compaction:
            removed_tokens = _measure_removed_tokens(record, history, parent, scale) or removed_tokens
            record.compaction = CompactionRecord(
                reason=compaction.reason,
                tokens_before=record.tokens_after + removed_tokens,
                tokens_after=record.tokens_after,
                thinking_tokens=min(compaction.thinking_tokens, removed_tokens),
                call_count=sum(rewrite.call_count for rewrite in compaction.rewrites.values() if rewrite),
            )
        record.compacted_tokens += removed_tokens


def _measure_removed_tokens(record: Record, history: History, parent: Record | None, scale: float) -> int:
    """Return by how much the provider's count falls short of `parent` plus the new blocks, or 0 if that is unknown."""
    if not parent or parent.is_estimated or record.is_estimated or parent.model != record.model:
        return 0
    is_successor = parent.position.last_prefix_hash == history.previous_request_hash.hex()
    if not is_successor or not _has_same_preamble(record.position, parent.position):
        return 0
    new_tokens = scale * count_history_tokens(history, history.last_turn_start, len(history.blocks)).token_count
    return max(0, round(parent.tokens_after + parent.usage.output + new_tokens - record.tokens_after))


def _compare_cache_use(
    call: _CallState, previous: _CallState, history: History, new_tokens: int, rates: Rates
) -> DirectCacheUse:
    """Set the cache miss of `call.record`, and return how the cache would have served the client's own request."""
    record = call.record
    parent = previous.record
    idle_seconds = record.timestamp - parent.timestamp
    ttl_seconds = parent.position.cache_ttl_seconds
    is_past_ttl = has_cache_expired(idle_seconds, ttl_seconds)
    is_expired = is_past_ttl and record.timestamp > previous.keepalive_expiry
    if record.compaction and ttl_seconds is None:
        is_expired = record.compaction.reason == "cache expired"  # in doubt, the write counts against the saving
    reason, detail = savings.diagnose_miss(record, parent, history, is_expired=is_expired)
    if reason == "provider" and call.cleared_result_count > previous.cleared_result_count:
        reason = "context editing"
        detail = f"the server cleared {call.cleared_result_count} tool results"
    reusable_tokens = record.usage.prompt_tokens
    if record.compaction or not savings.extends_parent(history, parent):
        reusable_tokens -= new_tokens
    miss = savings.find_cache_miss(record, parent, reusable_tokens, rates, (reason, detail))
    is_compaction_write = reason == "Squeezr" and record.compaction is not None
    record.miss = None if is_compaction_write else miss

    client_ttl_seconds = parent.position.client_ttl_seconds
    is_past_client_ttl = has_cache_expired(idle_seconds, client_ttl_seconds or ttl_seconds)
    if is_past_client_ttl and not is_expired and (client_ttl_seconds or previous.keepalive_expiry):
        if record.usage.cache_read and record.miss is None:
            return DirectCacheUse(miss_prevented_by=KEEPALIVE_TECHNIQUE if is_past_ttl else LONG_TTL_TECHNIQUE)
        return DirectCacheUse()
    if reason == "Squeezr" and (miss or is_compaction_write) and savings.count_cached_tokens(parent, rates):
        return DirectCacheUse(rewritten_tokens=miss.tokens if miss else 0)
    return DirectCacheUse()


def _compute_side_cost(turn: Turn, response: ModelResponse) -> float:
    """Return the cost of the additional model calls that the provider made, such as for compaction or an advisor."""
    costs = []
    for model, usage in response.side_usage:
        rates = get_rates(model or turn.request.model, turn.policy.settings.prices, usage.prompt_tokens) or UNPRICED
        costs.append(rates.compute_cost(usage))
    return sum(costs)


def _is_main_thread(record: Record, turn: Turn) -> bool:
    """Return False for a subagent, and for a client's auxiliary request, such as for a title or a suggested prompt."""
    history = turn.history
    if record.origin.is_subagent or not (turn.request.can_add_tool or history.last_turn_start):
        return False
    new_blocks = history.blocks[history.last_turn_start :]
    return any(block.kind is BlockKind.RESULT or session_notes.is_user_prompt(block) for block in new_blocks)
