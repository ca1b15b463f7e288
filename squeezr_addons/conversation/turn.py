"""One request in flight: renders the body to forward, and records the response in the rewrite log."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from squeezr_addons import rawjson
from squeezr_addons.compression.secrets import mask_json_strings
from squeezr_addons.conversation import expand, rewrite_states
from squeezr_addons.conversation.cache_barrier import Thread, ThreadCache, compute_id_key, iter_response_keys
from squeezr_addons.conversation.cache_ttl import CacheState, record_pause, record_ttl_rejection
from squeezr_addons.conversation.call_usage import USAGE_KEY, CallUsage
from squeezr_addons.conversation.models import History, LogEntry, Policy, Rewrite, encode_struct
from squeezr_addons.conversation.rewrite_log import RewriteLog
from squeezr_addons.conversation.rewrite_states import Change, Rejection
from squeezr_addons.conversation.tool_definitions import (
    DefinitionPlan,
    DefinitionPlanner,
    NewDefinitions,
    compute_client_digest,
    compute_rejection_key,
)
from squeezr_addons.prompt_cache import get_max_ttl
from squeezr_addons.protocols.models import Block, BlockKind, ModelResponse, Request, RequestChanges, Usage
from squeezr_addons.protocols.openai_responses import NAMESPACED_EXPAND_TOOL, REMOVED_EXPAND_TOOL, SCRIPT_TOOL_NAME
from squeezr_addons.store.database import StoreError
from squeezr_addons.store.store import Store
from squeezr_addons.store.tables import TurnState

_REMOVAL = Rewrite((), is_removed=True)
_UNKNOWN_REJECTION = Rejection()

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Retries:
    """The progress of the retries of one rejected request."""

    remaining: list[Change]
    """What each further retry omits."""
    omitted: Change = Change.NONE
    """What the retry in flight omits."""
    withdrawn_entries: dict[int, LogEntry] = field(default_factory=dict)
    ruled_out: Change = Change.NONE
    """The changes without which the request was also rejected."""


@dataclass(slots=True)
class Turn:
    store: Store
    rewrite_log: RewriteLog
    definitions: DefinitionPlanner
    threads: ThreadCache
    request: Request
    policy: Policy
    thread: Thread
    """The history that the provider stores, if the request carries only the new turn."""
    history: History
    is_store_writable: bool
    cache: CacheState
    cache_barrier: int = field(init=False)
    """The index before which the provider last saw the history unchanged, or 0. The first stage sets it."""
    definition_plan: DefinitionPlan = field(init=False)
    new_definitions: NewDefinitions = field(init=False)
    dry_run_saved_tokens: int = 0
    """In a dry run, the tokens that rewriting the new tool results would have saved."""
    response_blocks: list[Block] = field(default_factory=list)
    has_rejected_compaction: bool = False
    """The provider refused this request with a new compaction, so it is sent again without."""
    started_at: float = field(init=False)
    _retries: _Retries | None = None

    def __post_init__(self) -> None:
        self.started_at = self.store.clock()

    def render_body(self) -> bytes | None:
        """Return the rewritten request body, or None if the original bytes are to be forwarded."""
        history = self.history
        # The server holds the history without a new compaction, so that request carries all of it.
        request = self.build_whole_request() if history.new_compaction else self.request
        thinking = BlockKind.THINKING  # a lookup for each block would double the time of the loop
        index = 0
        if request.previous_response_id is not None:
            index = len(history.blocks) - sum(block.kind is not thinking for block in request.blocks)
        compaction_end = history.compaction_end
        breakpoint_block_index = self._find_breakpoint_index()
        rewrites: list[Rewrite | None] = []
        changes = RequestChanges(rewrites, self.definition_plan.get_rewrites(request))
        for block in request.blocks:
            if block.kind is thinking:
                rewrites.append(_REMOVAL if 0 < index <= compaction_end else None)
                continue
            if index == breakpoint_block_index:
                changes.breakpoint_index = len(rewrites)
            rewrites.append(history.rewrites[index])
            index += 1
            if index == compaction_end:
                changes.compacted_block_count = len(rewrites)
        if self.definition_plan.should_add_expand_tool(request):
            changes.added_tool = expand.EXPAND_TOOL
        if self.cache.has_long_ttl:
            changes.cache_ttl_seconds = self.cache.ttl_seconds or 0
        return request.render(changes) if changes else None

    def build_whole_request(self) -> Request:
        """Return the request with the history that the server holds for it. Raise ValueError if that is unknown."""
        request = self.request
        if request.previous_response_id is None:
            return request
        if not (self.thread.transcript and request.build_whole_request):
            raise ValueError(f"the history of response {request.previous_response_id!r} is unknown")
        whole_request = request.build_whole_request(self.thread.transcript)
        expected_blocks = [*self.thread.blocks, *request.blocks]
        if [block.identity for block in whole_request.blocks] != [block.identity for block in expected_blocks]:
            raise ValueError(f"the history of response {request.previous_response_id!r} could not be rebuilt")
        return whole_request

    def can_expand(self) -> bool:
        """Return True if the model can call the expand tool."""
        return bool(self.get_expand_tool_name())

    def get_expand_tool_name(self) -> str:
        """Return the name of the tool through which the model expands an id, or "" if it has none."""
        request = self.request
        names = [block.name for block in request.preamble if expand.is_expand_tool(block.name)]
        if names:
            return names[0]
        if self.definition_plan.should_add_expand_tool(request):
            return expand.EXPAND_TOOL.name
        # Codex lists its MCP servers in a message, and omits their tools from the request.
        blocks = self.history.blocks
        offers = [block.name for block in blocks if block.name in (NAMESPACED_EXPAND_TOOL, REMOVED_EXPAND_TOOL)]
        if offers and offers[-1] == REMOVED_EXPAND_TOOL:
            return ""
        if not offers:
            return self.threads.get_inherited_expand_tool(request)
        uses_scripts = any(block.kind is BlockKind.CALL and block.name == SCRIPT_TOOL_NAME for block in blocks)
        return SCRIPT_TOOL_NAME if uses_scripts else NAMESPACED_EXPAND_TOOL

    def build_sent_write(self) -> Callable[[], None]:
        """Return the write that stores the turn's state as "sent", and the time of its request."""
        write_state = self._build_state_write(self.history.last_prefix_hash, "sent")
        write_request_time = self._build_request_time_write()

        def write_sent_state() -> None:
            write_state()
            write_request_time()

        return write_sent_state

    def record_response_blocks(self, blocks: Sequence[Block], response_id: str = "") -> None:
        """Accept the new rewrites, and store the keys of completed `blocks`, before the client receives them."""
        self.response_blocks += blocks
        if self.policy.has_attestation:
            return
        store = self.store
        definitions = self.definitions
        request_hash = self.history.last_prefix_hash
        plan = self.definition_plan
        plan_keys = [block.identity for block in blocks if block.kind is BlockKind.THINKING]
        keys = [(key, _encode_expand_arguments(block)) for block in blocks for key in iter_response_keys(block)]
        if not self._has_thinking():
            client_digest = compute_client_digest(self.request, self.policy)
            plan_keys = [block.identity + client_digest for block in blocks]
            keys += [(key, None) for key in plan_keys]
        if response_id and self.request.is_stateful:
            keys.append((compute_id_key(response_id), None))
        for key in plan_keys:
            definitions.hold_unsaved_plan(key + request_hash, plan)

        def write_keys() -> None:
            store.turns.add_response_keys(request_hash, plan.id, keys)
            for key in plan_keys:
                store.database.call_after_commit(partial(definitions.release_unsaved_plan, key + request_hash))

        self._accept_request(write_keys)
        if self.rewrite_log.has_pending_writes:
            for block in blocks:
                if block.kind is BlockKind.THINKING:
                    store.signature_backup.add_signature(block.identity, plan.id if self.is_store_writable else b"")

    def record_completion(self, response: ModelResponse | None = None) -> None:
        """Accept the new rewrites, and store the usage and the thread of `response` if it could be parsed."""
        if self.policy.has_attestation:
            return
        if response and response.id and self.request.is_stateful:
            self.record_response_blocks([], response.id)
            self.threads.save_thread(self.thread, self.request, response, self.get_expand_tool_name())
        new_states = self.history.states[self.history.last_turn_start :]
        self.has_rejected_compaction |= any(
            state.entry.reason == rewrite_states.COMPACTION_REJECTED for state in new_states
        )
        usage = response.usage if response else Usage()
        call_usage = CallUsage(
            self.started_at, usage.prompt_tokens, usage.cache_read, usage.output, self.has_rejected_compaction
        )
        turns = self.store.turns
        request_hash = self.history.last_prefix_hash
        response_key = self._get_response_key()
        write_state = self._build_state_write(request_hash, "signed" if self._has_thinking() else "answered")

        def write_completion() -> None:
            write_state()
            turns.put_response_data(USAGE_KEY, request_hash, encode_struct(call_usage), response_key)

        self._accept_request(write_completion)
        self.rewrite_log.release_history(self.history)
        if response_key and not self.history.last_turn_start:  # other conversations may send the same request
            request_times = self.store.last_request_times
            ttl_seconds = get_max_ttl(self.cache.ttl_seconds)
            self.rewrite_log.submit_write(request_times.defer_request(request_hash + response_key, ttl_seconds))
        if self.definition_plan.is_after_rejection:  # a later conversation with the same request decides again
            self.definitions.release_unsaved_plan(self._compute_rejection_key())
            self.rewrite_log.submit_write(self._build_state_write(self._compute_rejection_key(), "answered"))
        with suppress(StoreError):  # a statistic, which is not worth keeping the history in memory for
            record_pause(self.store, self.cache, self.request, self.history, self.policy)

    def prepare_retry(self, rejection: Rejection) -> bool:
        """Change the turn for its next retry after `rejection`, the first error. Return False if none is left."""
        history = self.history
        if self._retries is None:
            has_new_compaction = history.new_compaction is not None
            self._retries = _Retries(
                rewrite_states.plan_retries(
                    rejection, has_new_compaction=has_new_compaction, has_long_ttl=self.cache.has_long_ttl
                )
            )
        retries = self._retries
        retries.ruled_out |= retries.omitted
        self._undo_retry()
        while retries.remaining:
            retries.omitted = retries.remaining.pop(0)
            if Change.LONG_TTL in retries.omitted:
                self.cache.has_long_ttl = False
            if Change.COMPACTION not in retries.omitted:
                return True
            reason = rewrite_states.get_withdrawal_reason(rejection, has_new_compaction=True)
            retries.withdrawn_entries = self.rewrite_log.withdraw_rewrites(history, reason)
            if history.new_compaction is None:
                return True
            self._undo_retry()  # another request has the compaction
        return False

    def record_rejection(self, rejection: Rejection = _UNKNOWN_REJECTION) -> None:
        """Withdraw the new rewrites that may have caused `rejection`, so that the client's retry omits them."""
        self._undo_retry()
        causes = rewrite_states.find_possible_causes(rejection, is_enlarged=self._is_request_enlarged())
        has_new_compaction = self.history.new_compaction is not None
        is_ruled_out = self._retries is not None and Change.COMPACTION in self._retries.ruled_out
        if not is_ruled_out and (Change.COMPACTION if has_new_compaction else Change.RESULTS) in causes:
            reason = rewrite_states.get_withdrawal_reason(rejection, has_new_compaction=has_new_compaction)
            self.rewrite_log.withdraw_rewrites(self.history, reason)
        if Change.DEFINITIONS in causes and self.definition_plan.has_new_rewrites:
            self._withdraw_definitions()
        self.rewrite_log.release_history(self.history)

    def release_request(self) -> None:
        """Record that the request is no longer in flight. Unless it got a response, its rewrites stay proposed."""
        self._undo_retry()
        self.rewrite_log.release_history(self.history)

    def _accept_request(self, write: Callable[[], None]) -> None:
        """Store that the provider has accepted the request as it was last rendered, together with `write`."""
        self.rewrite_log.accept_rewrites(self.history, write)
        retries = self._retries
        self._retries = None
        if retries and Change.COMPACTION in retries.omitted:
            logger.warning("%s rejected a compaction, and accepted the request without it", self.policy.upstream)
        if retries and Change.LONG_TTL in retries.omitted:
            logger.warning("%s rejected the long cache TTL, so it gets the client's from now on", self.policy.upstream)
            self.rewrite_log.submit_write(partial(record_ttl_rejection, self.store, self.policy.upstream))
        if retries and retries.omitted:
            self.rewrite_log.submit_write(self._build_request_time_write())

    def _undo_retry(self) -> None:
        retries = self._retries
        if retries is None:
            return
        if Change.LONG_TTL in retries.omitted:
            self.cache.has_long_ttl = True
        if retries.withdrawn_entries:
            self.rewrite_log.restore_rewrites(self.history, retries.withdrawn_entries)
        retries.omitted = Change.NONE
        retries.withdrawn_entries = {}

    def _withdraw_definitions(self) -> None:
        self.definition_plan = self.definition_plan.withdraw_new_rewrites()
        key = self._compute_rejection_key()
        write_state = self._build_state_write(key, "refused")
        release_plan = partial(self.definitions.release_unsaved_plan, key)
        database = self.store.database

        def write_rejection() -> None:
            write_state()
            database.call_after_commit(release_plan)

        self.definitions.hold_unsaved_plan(key, self.definition_plan)
        self.rewrite_log.submit_write(write_rejection)

    def _is_request_enlarged(self) -> bool:
        """Return True if a change that the provider has not accepted yet adds to what the client sent."""
        history = self.history
        plan = self.definition_plan
        if history.new_compaction and self.request.previous_response_id:
            return True
        for index in rewrite_states.find_unaccepted_indexes(history):
            rewrite = history.rewrites[index]
            if rewrite and sum(map(len, rewrite.texts)) > sum(map(len, history.blocks[index].texts)):
                return True
        return plan.current.should_add_expand_tool and not plan.accepted.should_add_expand_tool

    def _has_thinking(self) -> bool:
        return any(block.kind is BlockKind.THINKING for block in self.response_blocks)

    def _get_response_key(self) -> bytes:
        """Return what `History.get_response_key` will return for this turn's response, or b"" if it is empty."""
        thinking_blocks = [block for block in self.response_blocks if block.kind is BlockKind.THINKING]
        blocks = thinking_blocks or self.response_blocks
        return blocks[-1].identity if blocks else b""

    def _compute_rejection_key(self) -> bytes:
        return compute_rejection_key(self.history, compute_client_digest(self.request, self.policy))

    def _find_breakpoint_index(self) -> int | None:
        """Return the block that gets our cache breakpoint. A new compaction reads the entry of the one before it."""
        history = self.history
        anchors = history.compaction_anchors
        if len(anchors) > 1 and history.new_compaction and not self.cache.is_expired:
            anchors = anchors[:-1]
        compaction = history.states[anchors[-1]].entry.compaction if anchors else None
        return compaction.breakpoint_index if compaction else None

    # A write may stay queued for as long as the disk is full, so none of them refers to the turn.
    def _build_state_write(self, key: bytes, state: TurnState) -> Callable[[], None]:
        definitions = self.definitions
        turns = self.store.turns
        plan = self.definition_plan

        def write_state() -> None:
            definitions.save_plan(plan)
            turns.put_turn(key, plan.id, state)

        return write_state

    def _build_request_time_write(self) -> Callable[[], None]:
        """Return the write that records this request's cache entry, and its read of the preceding one."""
        history = self.history
        request_times = self.store.last_request_times
        write_request = request_times.defer_request(history.last_prefix_hash, get_max_ttl(self.cache.ttl_seconds))
        is_cache_hit = self.is_store_writable and not (self.cache.is_expired or history.new_compaction)
        read_hash = history.previous_request_hash if is_cache_hit else b""
        response_key = history.last_response_key

        def write_request_time() -> None:
            write_request()
            if read_hash:
                request_times.record_cache_read(read_hash, response_key)

        return write_request_time


def _encode_expand_arguments(block: Block) -> bytes | None:
    """Return the arguments of `block` as JSON if it is an expand call. Some clients drop them from the history."""
    if not expand.is_expand_tool(block.name):
        return None
    return rawjson.encode_json(mask_json_strings(block.arguments))
