"""Prices a call's savings and its cache miss, and estimates what other cache settings would have saved."""

from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from squeezr_addons.accounting.models import (
    COMPACTION_WRITE_TECHNIQUE,
    EXPANDS_TECHNIQUE,
    LONG_TTL_PREMIUM_TECHNIQUE,
    OVERFLOW_NAME,
    CacheMiss,
    MissReason,
    Record,
    Saving,
    Summary,
)
from squeezr_addons.accounting.token_counts import RequestTokenCounts
from squeezr_addons.config.schema import KeepaliveSettings
from squeezr_addons.conversation.expand import EXPAND_TOOL
from squeezr_addons.conversation.models import COMPACTION, History, Policy
from squeezr_addons.pricing import Rates
from squeezr_addons.prompt_cache import (
    LONG_TTL_SECONDS,
    SHORT_TTL_SECONDS,
    get_write_rate,
    plan_keepalives,
)

MAX_RECORD_NAMES = 40

KEEPALIVE_ADVICE = "keep_warm"
LONG_TTL_ADVICE = "long_cache"
CACHING_ADVICE = "caching"
ADVICE_TEMPLATES = {
    KEEPALIVE_ADVICE: "With an API key, keeping the cache warm would have saved a further {}: set keep_warm.enabled.",
    LONG_TTL_ADVICE: "Setting your client to a 1-hour cache would have saved a further {}.",
    CACHING_ADVICE: "Your client asks for no prompt caching. Turning that on would have saved a further {}.",
}
MISS_REMEDIES: dict[str, str] = {
    "idle expiry": "Answer before the countdown in `squeezr statusline` ends. With an API key, set prompt_cache.ttl"
    ' = "1h" or keep_warm.enabled.',
    "model switch": "Each model has its own cache. Switch at the start of a task, or in a subagent.",
    "tools changed": "Connect MCP servers and install plugins before the conversation starts.",
    "system changed": "Change instruction files, output styles and client versions between conversations.",
    "message changed": "The client rewrote its history. Turn off its clearing of old tool results.",
    "context editing": "Raise the trigger and clear_at_least of the client's context_management, or remove it.",
    "Squeezr": "Keep a conversation on one side of the proxy.",
    "provider": "Keep the effort, thinking and speed settings fixed in a conversation. Nothing prevents an eviction.",
}

_CACHE_TOOL_NAME = "prompt cache"
_HISTORY_TOOL_NAME = "old history"
_UNCACHED_HISTORY_THRESHOLD = 0.9
_MIN_MISS_TOKENS = 1024
_MISS_TOLERANCE = 0.05
_MIN_CACHEABLE_TOKENS = 1024
_MIN_ADVICE_USD = 0.01
_MIN_ADVICE_COST_RATIO = 0.01


class DirectCacheUse(NamedTuple):
    """How the cache would have served the client's own request, where that differs from the request as sent."""

    miss_prevented_by: str = ""
    """The technique without which the cache would have expired."""
    rewritten_tokens: int | None = None
    """Set if Squeezr changed cached history: the tokens that were written again for that reason."""


def add_savings(
    record: Record, request_counts: RequestTokenCounts, scale: float, rates: Rates, direct_cache_use: DirectCacheUse
) -> float:
    """Add to `record` the difference between the cost of a direct call and its own, by technique.

    Return the direct call's price for one token of old history. `scale` converts local token counts to the model's.
    """
    usage = record.usage
    client_rates = rates
    if record.position.client_ttl_seconds:
        client_rates = rates._replace(write_long=rates.write)
        premium_usd = usage.cache_write_long * (rates.write_long - rates.write)
        _add_saving(record, LONG_TTL_PREMIUM_TECHNIQUE, _CACHE_TOOL_NAME, 0, -premium_usd)
    uncached_rate = client_rates.compute_uncached_rate(usage)
    # The fractions of the preamble, the old history and the new blocks that a direct call would read from the cache.
    cached_ratios = (float(usage.cache_read > 0), _estimate_cached_ratio(record, request_counts, scale), 0.0)
    if direct_cache_use.miss_prevented_by:
        uncached_rate = get_write_rate(client_rates, record.position.cache_ttl_seconds or 0)
        cached_ratios = (0.0, 0.0, 0.0)
        saved_usd = usage.cache_read * (uncached_rate - rates.read)
        _add_saving(record, direct_cache_use.miss_prevented_by, _CACHE_TOOL_NAME, 0, saved_usd)
    elif direct_cache_use.rewritten_tokens is not None:
        cached_ratios = (1.0, 1.0, 0.0)
        write_usd = direct_cache_use.rewritten_tokens * (uncached_rate - rates.read)
        technique = "cache misses"
        if record.compaction:
            technique = COMPACTION_WRITE_TECHNIQUE
            record.compaction = replace(record.compaction, write_usd=write_usd)
        _add_saving(record, technique, _CACHE_TOOL_NAME, 0, -write_usd)
    token_rates = [ratio * rates.read + (1 - ratio) * uncached_rate for ratio in cached_ratios]
    for counts, rate in zip(request_counts, token_rates, strict=True):
        for (technique, tool), tokens in counts.saved_tokens.items():
            _add_saving(record, technique, tool, round(tokens * scale), tokens * scale * rate)
    _, history_rate, _ = token_rates
    _add_saving(record, COMPACTION, _HISTORY_TOOL_NAME, record.compacted_tokens, record.compacted_tokens * history_rate)
    return history_rate


def charge_expand_call(record: Record, parent: Record, rates: Rates, history_rate: float) -> None:
    """Charge `record` for sending the prompt of `parent` again, since `parent` only called the expand tool."""
    tokens = parent.tokens_before  # includes the savings of `parent`, which are cancelled too
    usd = compute_expand_cost(rates, tokens, history_rate, parent.usage.output)
    _add_saving(record, EXPANDS_TECHNIQUE, EXPAND_TOOL.name, -tokens, -usd)


def compute_expand_cost(rates: Rates, prompt_tokens: int, prompt_rate: float, output_tokens: int) -> float:
    """Return the cost of the extra round trip of an expand, without that of the expanded text.

    The model writes `output_tokens` to call the tool, and `prompt_tokens` are sent once more at `prompt_rate`.
    """
    return prompt_tokens * prompt_rate + output_tokens * rates.output


def _estimate_cached_ratio(record: Record, request_counts: RequestTokenCounts, scale: float) -> float:
    """Return the fraction of the old history that was read from the cache."""
    usage = record.usage
    if not usage.cache_read:
        return 0.0
    old_tokens = max(1.0, request_counts.old.token_count * scale)
    if record.miss:
        return max(0.0, 1 - record.miss.tokens / old_tokens)
    uncached_old_tokens = usage.prompt_tokens - usage.cache_read - request_counts.new.token_count * scale
    return float(uncached_old_tokens < _UNCACHED_HISTORY_THRESHOLD * old_tokens)


def _add_saving(record: Record, technique: str, tool: str, tokens: int, usd: float) -> None:
    if not tokens and not usd:
        return
    if tool not in record.by_tool and len(record.by_tool) >= MAX_RECORD_NAMES:
        tool = OVERFLOW_NAME
    for table, name in ((record.by_technique, technique), (record.by_tool, tool)):
        saving = table.get(name)
        if saving is None:
            table[name] = Saving(tokens, usd)
        else:
            saving.tokens += tokens
            saving.usd += usd


def find_cache_miss(
    record: Record, parent: Record, reusable_tokens: int, rates: Rates, diagnosis: tuple[MissReason, str]
) -> CacheMiss | None:
    """Return the call's cache miss, or None. `reusable_tokens` of its prompt may have been in that of `parent`."""
    usage = record.usage
    expected_tokens = min(count_cached_tokens(parent, rates), reusable_tokens)
    missed_tokens = expected_tokens - usage.cache_read
    if missed_tokens < max(_MIN_MISS_TOKENS, expected_tokens * _MISS_TOLERANCE):
        return None
    reason, detail = diagnosis
    usd = missed_tokens * (rates.compute_uncached_rate(usage) - rates.read)
    return CacheMiss(reason, missed_tokens, usd, detail)


def extends_parent(history: History, parent: Record) -> bool:
    """Return True if `history` starts with all blocks of the request of `parent`."""
    block_count = parent.position.block_count
    if not 0 < block_count <= len(history.prefix_hashes):
        return False
    return history.prefix_hashes[block_count - 1].hex() == parent.position.last_prefix_hash


def has_revisions(history: History, start: int) -> bool:
    """Return True if an entry at index `start` or later changed the rewrites of earlier blocks."""
    return any(state.entry.is_reset or state.entry.compaction for state in history.states[start:])


def count_cached_tokens(record: Record, rates: Rates) -> int:
    """Return the number of tokens in the provider's cache after the call of `record`."""
    usage = record.usage
    if usage.cache_write + usage.cache_write_long:
        return usage.prompt_tokens - usage.uncached
    # Some providers cache every prompt without a marker or a charge, and report only the reads.
    has_automatic_cache = record.position.cache_ttl_seconds is None and rates.read < rates.input
    if usage.cache_read or has_automatic_cache:
        return usage.prompt_tokens
    return 0


def diagnose_miss(record: Record, parent: Record, history: History, *, is_expired: bool) -> tuple[MissReason, str]:
    """Return the reason that a cache miss of this call would have, and a detail for the user."""
    current = record.position
    previous = parent.position
    if record.model != parent.model:
        return "model switch", f"from {parent.model}"
    if is_expired:
        return "idle expiry", f"idle for {(record.timestamp - parent.timestamp) / 60:.0f} min"
    if current.tools_digest != previous.tools_digest:
        return "tools changed", ""
    if current.system_digest != previous.system_digest:
        return "system changed", ""
    if not extends_parent(history, parent):
        return "message changed", f"message {_find_changed_message_number(history)}"
    has_new_definitions = current.definition_rewrites_id != previous.definition_rewrites_id
    if has_new_definitions or has_revisions(history, previous.block_count):
        return "Squeezr", "earlier text was sent in another form"
    return "provider", "the request extends the one before; a setting such as effort may have changed"


def _find_changed_message_number(history: History) -> int:
    """Return the 1-based message number of the first block that was not in the rewrite log.

    Consecutive blocks with the same role count as one message.
    """
    roles = [block.is_from_model for block in history.blocks[: history.stored_block_count + 1]]
    return 1 + sum(role != next_role for role, next_role in pairwise(roles))


def get_cache_advice(summary: Summary) -> list[tuple[str, float]]:
    """Return the template and the USD amount of each cache setting that would have saved enough to mention."""
    min_usd = max(_MIN_ADVICE_USD, _MIN_ADVICE_COST_RATIO * summary.totals.cost_usd)
    return [(ADVICE_TEMPLATES[name], usd) for name, usd in summary.potential_savings.items() if usd >= min_usd]


def estimate_potential_savings(record: Record, parent: Record | None, rates: Rates, policy: Policy) -> dict[str, float]:
    """Return this call's contribution, in USD, to what each other cache setting would save. It may be negative."""
    ttl_seconds = record.position.cache_ttl_seconds
    if ttl_seconds is None or policy.subscription or rates.write == rates.input:
        return {}
    if ttl_seconds == 0:
        if record.usage.cache_read or record.usage.prompt_tokens < _MIN_CACHEABLE_TOKENS:
            return {}
        return {CACHING_ADVICE: _estimate_caching_saving(record, parent, rates)}
    settings = policy.settings.keep_warm
    if settings.enabled:
        return {}
    savings = {KEEPALIVE_ADVICE: _estimate_keepalive_saving(record, parent, rates, ttl_seconds, settings)}
    if ttl_seconds == SHORT_TTL_SECONDS and policy.settings.prompt_cache.ttl == "client":
        savings[LONG_TTL_ADVICE] = _estimate_long_ttl_saving(record, parent, rates)
    return savings


def _estimate_caching_saving(record: Record, parent: Record | None, rates: Rates) -> float:
    read_tokens = 0
    if parent and record.timestamp - parent.timestamp <= SHORT_TTL_SECONDS:
        read_tokens = min(parent.usage.prompt_tokens, record.usage.prompt_tokens)
    written_tokens = record.usage.prompt_tokens - read_tokens
    return read_tokens * (rates.input - rates.read) - written_tokens * (rates.write - rates.input)


def _estimate_keepalive_saving(
    record: Record, parent: Record | None, rates: Rates, ttl_seconds: int, settings: KeepaliveSettings
) -> float:
    # Any call may be the last, so each is charged for all its keepalives, and the next call refunds the unsent ones.
    schedule = plan_keepalives(rates, ttl_seconds, settings, is_awaiting_tool=record.is_awaiting_tool)
    usd = -schedule.max_keepalives * record.usage.prompt_tokens * rates.read
    if parent is None:
        return usd
    idle_seconds = record.timestamp - parent.timestamp
    parent_ttl_seconds = parent.position.cache_ttl_seconds or ttl_seconds
    parent_schedule = plan_keepalives(rates, parent_ttl_seconds, settings, is_awaiting_tool=parent.is_awaiting_tool)
    unsent_count = parent_schedule.max_keepalives - parent_schedule.count_keepalives(idle_seconds)
    usd += unsent_count * parent.usage.prompt_tokens * rates.read
    if record.miss and record.miss.reason == "idle expiry" and parent_schedule.is_cache_alive_after(idle_seconds):
        # A live cache would have delayed the compaction, whose cache write is then still to be paid.
        usd += 0.0 if record.compaction else record.miss.usd
    return usd


def _estimate_long_ttl_saving(record: Record, parent: Record | None, rates: Rates) -> float:
    retained_tokens = 0
    if (
        parent
        and record.miss
        and record.miss.reason == "idle expiry"
        and record.timestamp - parent.timestamp <= LONG_TTL_SECONDS
    ):
        retained_tokens = record.miss.tokens
    write_premium = (record.usage.cache_write - retained_tokens) * (rates.write_long - rates.write)
    return retained_tokens * (rates.write - rates.read) - write_premium
