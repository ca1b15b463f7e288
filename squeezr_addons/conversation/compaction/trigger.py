"""When a compaction is allowed, and when it is cost-effective."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence

from squeezr_addons.conversation.call_usage import ModelCall, TokenEstimator
from squeezr_addons.conversation.models import CompactionReason, History
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.pricing import TYPICAL_RATES, get_rates
from squeezr_addons.prompt_cache import get_write_rate
from squeezr_addons.protocols.models import Block, BlockKind

MIN_REMOVABLE_TOKENS = 30_000
REREAD_CALLS = 6
REREAD_TOKENS = 12_000
"""What an agent is assumed to spend after a compaction, on reading files again and on expanding removed calls."""

# During a turn, the costs are compared once in this many blocks.
_MID_TURN_INTERVAL_BLOCKS = 16
_OPT_OUT = re.compile(r"squeezr:\s?no-compact", re.IGNORECASE)
# Requests that a client makes for its own purposes: a summary, a side question or a suggested prompt.
_AUXILIARY_PROMPT = re.compile(
    r"summar(?:y|ize|ise)\b[^.\n]{0,40}\b(?:conversation|session)|checkpoint compaction|state_snapshot"
    r"|side question|suggestion mode",
    re.IGNORECASE,
)
_AUXILIARY_PROMPT_RANGE = 1500


def find_compaction_end(turn: Turn) -> int:
    """Return the index of the turn start ahead of which `turn` may be compacted, or 0 if it may not be."""
    history = turn.history
    if not is_compaction_enabled(turn) or history.stored_block_count == len(history.blocks):
        return 0
    new_blocks = history.blocks[history.last_turn_start :]
    if any(block.kind is BlockKind.RESULT for block in new_blocks):
        interval = _MID_TURN_INTERVAL_BLOCKS
        is_due = history.stored_block_count // interval != len(history.blocks) // interval
        if history.signatures or not (is_due or turn.cache.is_expired):
            return 0
    if turn.request.is_auxiliary or any(map(_is_auxiliary_prompt, new_blocks)) or not new_blocks:
        return 0
    end = history.find_turn_starts()[-1]
    if end <= history.compaction_end or (history.signatures and end != history.last_turn_start):
        return 0
    if any(block.is_unknown or _is_opt_out(block) for block in history.blocks):
        return 0
    if turn.store.conversations.is_compaction_off(history.get_switch_key()):
        return 0
    return end


def is_compaction_enabled(turn: Turn) -> bool:
    if turn.policy.compaction_off_reason:
        return False
    return not turn.request.has_server_edits and turn.thread.transcript is not None and turn.can_expand()


def find_compaction_reason(
    turn: Turn, model_calls: Sequence[ModelCall], estimator: TokenEstimator, removable_tokens: Mapping[int, float]
) -> CompactionReason | None:
    """Return why removing `removable_tokens`, given by block index, is cost-effective now, or None.

    How long a conversation goes on is unknown. Waiting until the reads have cost about as much as the compaction
    would limits the loss, whether it ends at once or goes on for long.
    """
    if turn.cache.is_expired:
        return "cache expired"
    rates = get_rates(turn.request.model, turn.policy.settings.prices)
    rates = rates if rates and rates.input else TYPICAL_RATES
    read_rate = rates.read
    write_rate = get_write_rate(rates, turn.cache.ttl_seconds or 0)
    last_usage = model_calls[-1].usage if model_calls else None
    if turn.cache.ttl_seconds == 0 and rates is not TYPICAL_RATES and last_usage and not last_usage.cache_read_tokens:
        read_rate = write_rate = rates.input  # nothing is cached
    read_cost = read_rate * _count_tokens_read(turn.history, model_calls, removable_tokens)
    tokens_after = max(0.0, estimator.count_prompt_tokens(turn.request.preamble) - sum(removable_tokens.values()))
    written_tokens = max(0.0, tokens_after - _count_cached_preamble_tokens(turn, model_calls, estimator))
    compaction_cost = write_rate * (written_tokens + REREAD_TOKENS) + REREAD_CALLS * read_rate * tokens_after
    return "read cost" if read_cost >= compaction_cost else None


def _count_cached_preamble_tokens(turn: Turn, model_calls: Sequence[ModelCall], estimator: TokenEstimator) -> float:
    """Return the size of the tools and the system prompt if a cache marker of their own keeps them cached, or 0."""
    first_usage = model_calls[0].usage if model_calls else None
    if not first_usage or not any(block.cache_ttl_seconds for block in turn.request.preamble):
        return 0.0
    return max(0.0, first_usage.prompt_tokens - sum(map(estimator.count_block_tokens, range(model_calls[0].start))))


def _count_tokens_read(history: History, model_calls: Sequence[ModelCall], token_counts: Mapping[int, float]) -> float:
    """Return how many of these tokens the model calls since the last compaction have read, in all."""
    starts = [call.start for call in model_calls if call.start >= history.compaction_anchor]
    return sum(tokens * (len(starts) - bisect_right(starts, index)) for index, tokens in token_counts.items())


def _is_auxiliary_prompt(block: Block) -> bool:
    if block.kind is not BlockKind.PROMPT or block.is_instruction:
        return False
    return bool(_AUXILIARY_PROMPT.search(block.texts[0], 0, _AUXILIARY_PROMPT_RANGE))


def _is_opt_out(block: Block) -> bool:
    if block.kind is not BlockKind.PROMPT or "-compact" not in block.texts[0]:
        return False
    return bool(_OPT_OUT.search(block.texts[0]))
