"""Decides and stores the rewrites of one request."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from operator import attrgetter
from typing import Any

from xxhash import xxh3_128_digest

from squeezr_addons import rawjson
from squeezr_addons.compression.markers import MARKER_PREFIX
from squeezr_addons.compression.secrets import mask_credentials
from squeezr_addons.compression.tool_calls import CallInfo, classify_call_or_script
from squeezr_addons.compression.wrappers import extract_refusal_message, unwrap_output
from squeezr_addons.conversation import expand, rewrite_states, tool_results
from squeezr_addons.conversation.cache_barrier import (
    Thread,
    ThreadCache,
    apply_cache_barrier,
    compute_id_key,
    has_unseen_start,
    link_responses,
)
from squeezr_addons.conversation.cache_ttl import choose_cache_ttl, load_cache_state
from squeezr_addons.conversation.compaction import recovery
from squeezr_addons.conversation.compaction.compactor import compact_history
from squeezr_addons.conversation.history_layout import HistoryLayout
from squeezr_addons.conversation.line_index import LineIndex, LineIndexCache
from squeezr_addons.conversation.models import (
    ATTESTATION,
    DRY_RUN,
    DefinitionRewrites,
    EntryState,
    History,
    LogEntry,
    Policy,
    Rewrite,
    format_digest,
)
from squeezr_addons.conversation.rewrite_log import RewriteLog, WriteConflictError, create_states
from squeezr_addons.conversation.tool_definitions import (
    DefinitionPlan,
    DefinitionPlanner,
    deduplicate_skill_texts,
    find_blocked_tools,
)
from squeezr_addons.conversation.tool_results import ResultContext
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.protocols.models import BlockKind, Request, mask_programmatic_results
from squeezr_addons.store.database import StoreError, is_corruption
from squeezr_addons.store.store import Store

_NOT_SEEN_BEFORE = "not seen before"

type Stage = Callable[[Turn], None]
"""One step in deciding a turn's rewrites. After a write conflict or error, all stages run again on a new turn."""


class Engine:
    """The entry point of the conversation layer, shared by all conversations of one process."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.rewrite_log = RewriteLog(store)
        self.definitions = DefinitionPlanner(store)
        self.threads = ThreadCache()
        self._line_indexes = LineIndexCache()

    def prepare_turn(self, request: Request, policy: Policy, stages: Sequence[Stage] | None = None) -> Turn | None:
        """Decide and store each block's rewrite. Return None if `request` is to be sent unchanged and unrecorded.

        `stages` defaults to `place_cache_barrier`, `filter_mcp_tools` and `compress_new_blocks`, in that order.
        """
        if stages is None:
            stages = (self.place_cache_barrier, self.filter_mcp_tools, self.compress_new_blocks)
        if self.store.database.is_placeholder:
            return None  # a later request finds that the conversation continued without the proxy
        if request.has_attestation:
            return self._build_attested_turn(request, policy)
        while True:
            try:
                return self._try_prepare_turn(request, policy, stages)
            except WriteConflictError:
                continue  # the next attempt loads the rewrites that the concurrent request stored

    def place_cache_barrier(self, turn: Turn) -> None:
        """Determine what the provider has already seen of `turn`, and load its stored definition rewrites."""
        history = turn.history
        # While writes are pending, a signature that is missing from the store may still have passed through the proxy.
        turn.cache_barrier = apply_cache_barrier(history, self.store) if turn.is_store_writable else 0
        link_responses(history, self.store, turn.cache_barrier)
        recovery.carry_over_compactions(history, self.store, turn.policy.session_id)
        turn.definition_plan, turn.new_definitions = self.definitions.load_plan(turn.request, history, turn.policy)

    def filter_mcp_tools(self, turn: Turn) -> None:
        """Select the new tool definitions of `turn` that are removed because their MCP server is blocked."""
        new = turn.new_definitions
        if new.blocks and new.can_edit:
            new.blocked_tools = find_blocked_tools(turn.request, turn.history.blocks, turn.policy.settings.compression)

    def compress_new_blocks(self, turn: Turn) -> None:
        """Rewrite the new definitions of `turn`, compact its history, then rewrite its new results and skill texts."""
        history = turn.history
        policy = turn.policy
        turn.definition_plan = self.definitions.extend_plan(
            turn.definition_plan, turn.new_definitions, turn.request, policy
        )
        # A compaction starts from the earlier results as they were sent, and new results see the compacted history.
        self._compute_result_rewrites(turn, range(history.stored_block_count, history.first_new_index))
        compact_history(turn, partial(self._build_result_context, turn))
        choose_cache_ttl(self.store, turn.cache, turn.request, history, policy)
        self._compute_result_rewrites(turn, range(history.first_new_index, len(history.blocks)))
        if policy.can_edit_beyond_results and policy.settings.compression.compress_system_prompt:
            start = max(history.first_new_index, turn.cache_barrier)
            can_reference = not turn.request.can_truncate_history
            deduplicate_skill_texts(history, start, self.store.originals.compute_id, can_reference=can_reference)

    def prefetch_line_index(self, turn: Turn) -> None:
        """Index the new lines of `turn` and classify its response's calls, while the client runs those calls."""
        if turn.policy.pause_reason:
            return
        with self._line_indexes.acquire_index(turn.history) as line_index:
            line_index.index_blocks(turn.history, len(turn.history.blocks))
            line_index.index_pending_lines()
        for block in turn.response_blocks:
            if block.kind is BlockKind.CALL:
                classify_call_or_script(block.name, block.arguments)

    def _try_prepare_turn(
        self, request: Request, policy: Policy, stages: Sequence[Stage], *, has_write_error: bool = False
    ) -> Turn | None:
        thread = self.threads.get_thread(request)
        history = self.rewrite_log.load_history(mask_programmatic_results([*thread.blocks, *request.blocks]))
        if not history.blocks:
            return None
        is_writable = self.rewrite_log.flush_pending_writes() and not has_write_error
        turn = self._build_turn(request, policy, thread, history, is_store_writable=is_writable)
        had_long_ttl = turn.cache.has_long_ttl
        try:
            for stage in stages:
                stage(turn)
            if is_writable and self._try_commit_turn(turn):
                return turn
        except BaseException:
            self.rewrite_log.release_history(history)
            raise
        if is_writable and turn.cache_barrier:
            # The signature may have been among the pending writes of an exited process.
            self.rewrite_log.release_history(history)
            return self._try_prepare_turn(request, policy, stages, has_write_error=True)
        rewrite_states.discard_proposals(history)
        turn.is_store_writable = False
        turn.definition_plan = turn.definition_plan.withdraw_new_rewrites()
        turn.cache.has_long_ttl = had_long_ttl  # a change of the TTL is a new decision too
        self.rewrite_log.commit_history(history, turn.build_sent_write(), defer_on_error=True)
        return turn

    def _build_turn(
        self, request: Request, policy: Policy, thread: Thread, history: History, *, is_store_writable: bool
    ) -> Turn:
        return Turn(
            store=self.store,
            rewrite_log=self.rewrite_log,
            definitions=self.definitions,
            threads=self.threads,
            request=request,
            policy=policy,
            thread=thread,
            history=history,
            is_store_writable=is_store_writable,
            cache=load_cache_state(self.store, request, history, policy),
        )

    def _build_attested_turn(self, request: Request, policy: Policy) -> Turn | None:
        """Return a turn that changes nothing, not even by a stored rewrite, and serves only the usage record.

        It leaves no trace in the rewrite log, so a later request finds that the provider last saw the history raw.
        """
        history = HistoryLayout().add_blocks(list(request.blocks)).build_history()
        if not history.blocks:
            return None
        history.states = create_states(len(history.blocks))
        history.update_entry(len(history.blocks) - 1, reason=ATTESTATION)
        history.resolve_rewrites()
        policy = replace(policy, has_attestation=True)
        turn = self._build_turn(request, policy, Thread([], None), history, is_store_writable=True)
        turn.cache_barrier = 0
        turn.definition_plan = DefinitionPlan(b"", DefinitionRewrites(), DefinitionRewrites())
        return turn

    def _try_commit_turn(self, turn: Turn) -> bool:
        """Store the decisions of `turn`. Return False if the store cannot be written."""
        write_sent_state = turn.build_sent_write()

        def write_turn() -> None:
            write_sent_state()
            if turn.history.new_compaction:
                recovery.record_compaction_key(turn.history, self.store, turn.policy.session_id)

        for _ in range(2):  # a write that finds corruption fails, and the store is then recovered
            try:
                self.rewrite_log.commit_history(turn.history, write_turn)
                return True
            except StoreError as error:
                if not (isinstance(error.__cause__, Exception) and is_corruption(error.__cause__)):
                    break
        return False

    def _compute_result_rewrites(self, turn: Turn, indexes: range) -> None:
        history = turn.history
        result_indexes = [index for index in indexes if history.blocks[index].kind is BlockKind.RESULT]
        if not result_indexes:
            return
        identities = {history.blocks[index].identity for index in result_indexes}
        earlier_blocks = [block for block in history.blocks[: indexes.start] if block.identity in identities]
        occurrences = Counter(block.identity for block in earlier_blocks if block.kind is BlockKind.RESULT)
        earlier_reads = recovery.EarlierReads(history)
        with self._line_indexes.acquire_index(history) as line_index:
            context = self._build_result_context(turn, line_index)
            for index in result_indexes:
                block = history.blocks[index]
                result_key = b"%b%d" % (block.identity, occurrences[block.identity])
                history.states[index].result_key = xxh3_128_digest(result_key)
                occurrences[block.identity] += 1
                if index < turn.cache_barrier:
                    history.update_entry(index, reason=_NOT_SEEN_BEFORE)
                elif history.rewrites[index] is None:  # otherwise a compaction that was carried over has decided
                    line_index.index_blocks(history, index)
                    self._compute_result_rewrite(turn, index, context, earlier_reads)
                    if context.ai:
                        call = line_index.find_call(block)
                        tool_results.record_expand_call(context.ai, call, history.rewrites[index])

    def _build_result_context(self, turn: Turn, line_index: LineIndex) -> ResultContext:
        request = turn.request
        return ResultContext(
            turn.policy.settings,
            self.store.originals.compute_id,
            line_index,
            can_reference=not (request.can_truncate_history or has_unseen_start(turn.thread.blocks)),
            can_expand=turn.can_expand(),
            model=request.model,
            context_window=request.context_window,
            preamble_length=sum(len(text) for block in request.preamble for text in block.texts),
            ai=None if turn.policy.pause_reason else turn.policy.ai,
        )

    def _compute_result_rewrite(
        self, turn: Turn, index: int, context: ResultContext, earlier_reads: recovery.EarlierReads
    ) -> None:
        """Set the rewrite of the tool result at `index`, or the reason that it has none."""
        history = turn.history
        block = history.blocks[index]
        call = context.line_index.find_call(block)
        history.update_entry(index, is_file_read=call.output_type.has_file_content)
        _identify_result(turn, index)

        was_sent = index < history.last_turn_start
        # A result that no response follows yet is decided afresh, whatever another conversation got for it.
        earlier_entries = self._find_earlier_entries(history.states[index]) if was_sent else []
        is_signed_unchanged = was_sent and not earlier_entries and bool(history.signatures)
        earlier_read = earlier_reads.restore_read(index) if history.compaction and not is_signed_unchanged else None
        if earlier_read:
            history.set_rewrite(index, earlier_read, is_accepted=was_sent)
            return
        for entry in earlier_entries:
            if _is_reusable(entry, call, context):
                history.update_entry(index, reason=entry.reason)
                if entry.rewrite:
                    history.set_rewrite(index, entry.rewrite, is_accepted=was_sent)
                return
        if was_sent and not earlier_entries:
            history.update_entry(index, reason=_NOT_SEEN_BEFORE)
            return

        restored = self._build_expand_rewrite(history, index, call)
        if restored:
            history.set_rewrite(index, restored)
            return

        pause_reason = turn.policy.pause_reason
        if pause_reason and pause_reason != DRY_RUN:
            history.update_entry(index, reason=pause_reason)
            return
        decision = tool_results.decide_rewrite(block, call, context)
        history.update_entry(index, reason=pause_reason or decision.reason)
        if decision.rewrite and pause_reason == DRY_RUN:
            turn.dry_run_saved_tokens += sum(decision.rewrite.saved_tokens.values())
        elif decision.rewrite:
            history.set_rewrite(index, decision.rewrite)
            history.originals |= decision.originals

    def _find_earlier_entries(self, state: EntryState) -> list[LogEntry]:
        """Return the entries that the result of `state` has after other prefixes of its own conversation."""
        own_entry = state.entry
        entries = list(self.rewrite_log.find_entries(state.result_key or b""))
        if own_entry.signature_digest:
            same_response = [entry for entry in entries if entry.signature_digest == own_entry.signature_digest]
            if same_response:
                return same_response
            entries = [entry for entry in entries if not entry.signature_digest]
        return [
            entry for entry in entries if not own_entry.call_digest or entry.call_digest in ("", own_entry.call_digest)
        ]

    def _build_expand_rewrite(self, history: History, index: int, call: CallInfo) -> Rewrite | None:
        """Return the requested original if the result at `index` is the client's error for an expand call."""
        block = history.blocks[index]
        arguments = self._find_expand_arguments(history, block.call_id, call)
        if arguments is None or not block.texts:
            return None
        if any(MARKER_PREFIX in unwrap_output(text).body[:200] for text in block.texts):
            return None  # the client ran the call itself
        # The user's message in the error is kept, and so are the reminders that the client appended.
        error, reminder_tag, reminders = block.texts[0].partition("\n<system-reminder>")
        text = mask_credentials(expand.build_expand_result(self.store.originals, arguments))
        refusal_message = extract_refusal_message(error)
        if refusal_message:
            text += f"\n\n{refusal_message}"
        texts = (text + reminder_tag + reminders, *block.texts[1:])
        return Rewrite(texts, is_expand_result=True, tool=expand.EXPAND_TOOL.name)

    def _find_expand_arguments(self, history: History, call_id: str, call: CallInfo) -> Mapping[str, Any] | None:
        """Return the arguments that the model passed if `call` is an expand call, and None otherwise."""
        if not expand.is_expand_tool(str(call.arguments.get("tool"))):
            return call.arguments if expand.is_expand_tool(call.tool) else None
        # OpenCode replaces a call to an unknown tool by a placeholder call that has only the tool's name.
        earlier_indexes = reversed(range(history.last_turn_start))
        request_end = next((index for index in earlier_indexes if not history.blocks[index].is_from_model), 0)
        encoded = self.store.turns.find_call_arguments(compute_id_key(call_id), history.prefix_hashes[request_end])
        if encoded is None:
            return None
        arguments: Mapping[str, Any] = rawjson.decode_json(encoded)
        return arguments


def _identify_result(turn: Turn, index: int) -> None:
    """Store in the entry of the result at `index` which response and call it answers, since call ids can repeat."""
    history = turn.history
    blocks = history.blocks
    response_end = next((i for i in reversed(range(index)) if blocks[i].is_from_model), -1)
    # A client normalizes the arguments of a call when it sends it, so the server's copy would not match later.
    first_own_index = sum(block.kind is not BlockKind.THINKING for block in turn.thread.blocks)
    response = takewhile(attrgetter("is_from_model"), (blocks[i] for i in range(response_end, first_own_index - 1, -1)))
    call = next((block for block in response if block.call_id == blocks[index].call_id), None)
    history.update_entry(
        index,
        signature_digest=format_digest(history.signatures_by_response.get(response_end, b"")),
        call_digest=format_digest(call.identity if call else b""),
    )


def _is_reusable(entry: LogEntry, call: CallInfo, context: ResultContext) -> bool:
    """Return True if `entry`, which the same tool result got after another prefix, is also valid in `context`."""
    rewrite = entry.rewrite
    if rewrite is None:
        return True
    if call.output_type.has_file_content and not entry.is_file_read and call.tool:
        return False
    if rewrite.is_lossy and not context.can_expand:
        return False
    return all(map(context.line_index.has_source, rewrite.targets))
