"""Sends the calls of one recorded session through the real engine, in memory and on the recorded clock."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from squeezr_addons.accounting.token_counts import (
    BLOCK_OVERHEAD_TOKENS,
    EXPAND_CALL_TOKENS,
    EXPAND_TOOL_TECHNIQUE,
    EXPAND_TOOL_TOKENS,
)
from squeezr_addons.compression.text_scan import count_tokens
from squeezr_addons.compression.wrappers import unwrap_output
from squeezr_addons.config.schema import Settings
from squeezr_addons.conversation.cache_ttl import PauseCounts, save_pause_counts
from squeezr_addons.conversation.compaction.compactor import estimate_compactable_share
from squeezr_addons.conversation.compaction.index import OLD_TEXT_KEYS
from squeezr_addons.conversation.engine import Engine
from squeezr_addons.conversation.expand import EXPAND_TOOL
from squeezr_addons.conversation.models import COMPACTION, History
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.prompt_cache import LONG_TTL_SECONDS, SHORT_TTL_SECONDS, KeepaliveSchedule, plan_keepalives
from squeezr_addons.protocols.models import (
    OPENAI_CACHE_TTL_OPTIONS,
    Block,
    BlockKind,
    ModelResponse,
    Request,
    Usage,
    compute_identity,
)
from squeezr_addons.replay.billing import (
    Bill,
    DirectCall,
    SentRequest,
    SessionBiller,
    count_block_tokens,
    get_block_text,
    get_call_rates,
    get_client_ttl,
    is_anthropic_model,
)
from squeezr_addons.replay.formats import RecordedSession
from squeezr_addons.services import resolve_policy
from squeezr_addons.store.store import Store
from squeezr_addons.store.tables import Overrides

ACTUAL_SCENARIO = "actual"
KEEPALIVE_SCENARIO = "keep_warm"
LONG_TTL_SCENARIO = "long_cache"

_EXPAND_TOOL_BLOCK = Block(BlockKind.TOOL, compute_identity("tool"), name=f"mcp__squeezr__{EXPAND_TOOL.name}")
"""The expand tool, as `squeezr run` and `squeezr setup` give it to a client."""
_WORD = re.compile(r"\w{6,}", re.ASCII)
_IDENTIFIER_HINT = re.compile(r"[\d_]|[a-z][A-Z]")
_MIN_LINE_LENGTH = 12


class ExpandPredictor:
    """Predicts which texts the agent of one recorded session would have had to expand.

    A recording shows the identifiers that the agent typed later and the lines that it edited. If one came from a
    call or result and is not in the request as sent, that block counts as expanded. Text can matter without being
    quoted, so this is a lower bound.
    """

    def __init__(self) -> None:
        self._sent_texts: list[str] = []
        """The blocks as sent, and the texts that were expanded since the last compaction."""
        self._block_count = 0
        self._original_texts: list[str] = []
        """Of the calls and results that have a rewrite. No other block can have lost text."""
        self._original_by_identifier: dict[str, str] = {}

    def predict_expands(self, response: Sequence[Block], history: History) -> list[str]:
        """Return the original texts that the agent would have expanded in order to write `response`."""
        self._index_blocks(history)
        identifiers = {name for block in response for name in _extract_identifiers(get_block_text(block))}
        lines = {line for block in response for line in _extract_replaced_lines(block)}
        expanded_texts = []
        for substring in (*sorted(identifiers & self._original_by_identifier.keys()), *sorted(lines)):
            if any(substring in text for text in reversed(self._sent_texts)):
                continue
            original = self._original_by_identifier.get(substring)
            original = original or next((text for text in reversed(self._original_texts) if substring in text), "")
            if original:
                expanded_texts.append(original)
                self._sent_texts.append(original)
        return expanded_texts

    def _index_blocks(self, history: History) -> None:
        if history.new_compaction:
            self._block_count = 0
            self._sent_texts.clear()
            self._original_texts.clear()
        start = self._block_count
        for block, rewrite in zip(history.blocks[start:], history.rewrites[start:], strict=True):
            self._sent_texts.append("\n".join(rewrite.texts) if rewrite else get_block_text(block))
            if rewrite and block.kind in (BlockKind.CALL, BlockKind.RESULT):
                original = "\n".join(unwrap_output(text).original for text in block.texts) or get_block_text(block)
                self._original_texts.append(original)
                self._original_by_identifier |= dict.fromkeys(_extract_identifiers(original), original)
        self._block_count = len(history.blocks)


class _SavingCounter:
    """Counts the tokens that the rewrites and compactions of one session remove from each request."""

    def __init__(self) -> None:
        self._local_tokens: Counter[str] = Counter()
        self._thinking_tokens: dict[int, int] = {}
        """By the index of the response's first block."""
        self._removed_thinking_tokens = 0

    def measure_request(self, turn: Turn, direct: DirectCall) -> SentRequest:
        """Return the tokens saved in the request of `turn`. Call it once for each turn, in order."""
        history = turn.history
        start = history.stored_block_count
        stable_tokens = None
        if history.new_compaction:
            start = 0
            self._local_tokens.clear()
            end = history.compaction_end
            self._removed_thinking_tokens = sum(count for index, count in self._thinking_tokens.items() if index < end)
            stable_tokens = _count_stable_tokens(history, direct)
        for index in range(start, len(history.blocks)):
            self._local_tokens.update(_count_saved_tokens(history, index))
        self._thinking_tokens[len(history.blocks)] = direct.thinking_tokens

        saved_tokens = Counter({name: round(direct.token_scale * count) for name, count in self._local_tokens.items()})
        saved_tokens[EXPAND_TOOL_TECHNIQUE] = -EXPAND_TOOL_TOKENS
        if history.compaction:
            saved_tokens[COMPACTION] += round(direct.carried_thinking_share * self._removed_thinking_tokens)
        return SentRequest(saved_tokens, stable_tokens)


def get_ttl_options(session: RecordedSession, model: str) -> tuple[int, int] | None:
    """Return `Request.cache_ttl_options` for the requests of `session` to `model`."""
    if not is_anthropic_model(model):
        return OPENAI_CACHE_TTL_OPTIONS
    is_short = get_client_ttl(model, has_long_ttl=session.has_long_ttl) == SHORT_TTL_SECONDS
    return (SHORT_TTL_SECONDS, LONG_TTL_SECONDS) if is_short else None


def simulate_session(
    session: RecordedSession,
    calls: Sequence[DirectCall],
    settings: Settings,
    earlier_pauses: PauseCounts,
    alternatives: Sequence[str] = (),
) -> Iterator[tuple[Turn, dict[str, Bill]]]:
    """Yield the turn of each of `calls`, and its bills by scenario.

    `earlier_pauses` are those of the user's earlier sessions. Each of `alternatives` is a scenario that bills the
    same requests with another cache setting.
    """
    now = calls[0].recorded.timestamp
    store = Store(None, lambda: now)
    engine = Engine(store)
    policy = resolve_policy(settings, Overrides(), {}, store)
    policy = replace(policy, subscription=session.is_subscription, workload=session.workload)
    ttl_options_by_model = {model: get_ttl_options(session, model) for model in {call.model for call in calls}}
    first_ttl_options = ttl_options_by_model[calls[0].model]
    if first_ttl_options:
        save_pause_counts(store, first_ttl_options, policy, earlier_pauses)

    predictor = ExpandPredictor()
    counter = _SavingCounter()
    billers = {scenario: SessionBiller(settings) for scenario in (ACTUAL_SCENARIO, *alternatives)}
    blocks: list[Block] = []
    for direct, next_direct in zip(calls, [*calls[1:], None], strict=True):
        call = direct.recorded
        now = call.timestamp
        blocks = blocks + call.new_blocks
        marker_ttl_seconds = direct.ttl_seconds if is_anthropic_model(direct.model) else None
        preamble = [replace(_EXPAND_TOOL_BLOCK, cache_ttl_seconds=marker_ttl_seconds or 0)]
        request = Request(direct.model, preamble, blocks, lambda _: b"", can_add_tool=True)
        request.cache_ttl_seconds = marker_ttl_seconds
        request.cache_ttl_options = ttl_options_by_model[direct.model]
        turn = engine.prepare_turn(request, policy)
        assert turn

        turn.record_response_blocks(call.response)
        sent = counter.measure_request(turn, direct)
        expanded_texts = predictor.predict_expands(call.response, turn.history)
        expand_tokens = [round(direct.token_scale * count_tokens(text)) for text in expanded_texts]
        idle_seconds = next_direct.recorded.timestamp - now if next_direct else None
        can_set_ttl = turn.cache.ttl_options is not None and policy.can_edit_beyond_results
        for scenario, biller in billers.items():
            has_long_ttl = turn.cache.has_long_ttl or (scenario == LONG_TTL_SCENARIO and can_set_ttl)
            usage = biller.charge_call(direct, sent, has_long_ttl=has_long_ttl)
            biller.charge_extra_calls(expand_tokens, has_new_compaction=turn.history.new_compaction is not None)
            if scenario == ACTUAL_SCENARIO:
                response = ModelResponse()
                response.usage = usage
                turn.record_completion(response)

            ttl_seconds = turn.cache.ttl_options[1] if turn.cache.ttl_options and has_long_ttl else direct.ttl_seconds
            schedule = KeepaliveSchedule(ttl_seconds, max_keepalives=0)
            is_idle = idle_seconds is None or idle_seconds >= schedule.interval_seconds
            if is_idle and (settings.keep_warm.enabled or scenario == KEEPALIVE_SCENARIO):
                schedule = _plan_session_keepalives(turn, direct, usage, ttl_seconds)
            keepalive_count = biller.charge_pause(schedule, idle_seconds)
            if keepalive_count and scenario == ACTUAL_SCENARIO:
                now += keepalive_count * schedule.interval_seconds
                store.last_request_times.record_cache_read(turn.history.last_prefix_hash)
        yield turn, {scenario: biller.bill for scenario, biller in billers.items()}
        blocks = blocks + call.response
    store.database.close()


def _plan_session_keepalives(turn: Turn, direct: DirectCall, usage: Usage, ttl_seconds: int) -> KeepaliveSchedule:
    """Return the keepalive schedule for the pause after `turn`."""
    settings = turn.policy.settings
    if turn.policy.subscription or not is_anthropic_model(direct.model):
        return KeepaliveSchedule(ttl_seconds, max_keepalives=0)
    return plan_keepalives(
        get_call_rates(direct.recorded, direct.model, settings, usage),
        ttl_seconds,
        settings.keep_warm,
        is_awaiting_tool=any(block.kind is BlockKind.CALL for block in direct.recorded.response),
        compactable_ratio=estimate_compactable_share(turn, usage.prompt_tokens),
    )


def _count_saved_tokens(history: History, index: int) -> dict[str, int]:
    """Return the local tokens that the rewrite at `index` saves. A compaction's own estimate is replaced by a count."""
    rewrite = history.rewrites[index]
    if rewrite is None:
        return {}
    if COMPACTION not in rewrite.saved_tokens:
        return rewrite.saved_tokens
    saved_tokens = rewrite.saved_tokens | {COMPACTION: 0}
    total_tokens = count_block_tokens([history.blocks[index]]) - _count_sent_tokens(history, index)
    return saved_tokens | {COMPACTION: total_tokens - sum(saved_tokens.values())}


def _count_sent_tokens(history: History, index: int) -> int:
    rewrite = history.rewrites[index]
    if rewrite is None:
        return count_block_tokens([history.blocks[index]])
    if rewrite.is_removed:
        return 0
    if not rewrite.texts:  # the call that expands an index
        return EXPAND_CALL_TOKENS // 2
    return sum(map(count_tokens, rewrite.texts)) + BLOCK_OVERHEAD_TOKENS


def _count_stable_tokens(history: History, direct: DirectCall) -> int:
    """Return the size of the prefix that ends at a cache breakpoint and that a new compaction leaves unchanged."""
    if not is_anthropic_model(direct.model):
        return 0
    anchors = history.compaction_anchors
    previous = history.states[anchors[-2]].entry.compaction if len(anchors) > 1 else None
    end = previous.breakpoint_index + 1 if previous and previous.breakpoint_index is not None else 0
    local_tokens = sum(_count_sent_tokens(history, index) for index in range(end))
    return direct.prefix_tokens + round(direct.token_scale * local_tokens)


def _extract_identifiers(text: str) -> frozenset[str]:
    words = set(_WORD.findall(text))
    return frozenset(word for word in words if _IDENTIFIER_HINT.search(word) and not word.isdecimal())


def _extract_replaced_lines(block: Block) -> list[str]:
    """Return the existing file lines that an edit or patch call quotes, except short ones."""
    lines = [line for key in OLD_TEXT_KEYS for line in str(block.arguments.get(key, "")).split("\n")]
    if block.kind is BlockKind.CALL:
        patch = get_block_text(block)
        if "*** Update File" in patch:
            lines += [line[1:] for line in patch.split("\n") if line.startswith((" ", "-"))]
    return [line for line in lines if len(line.strip()) >= _MIN_LINE_LENGTH]
