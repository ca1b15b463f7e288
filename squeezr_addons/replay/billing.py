"""Computes the token counts, the cache usage and the cost of recorded calls, without and with Squeezr."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from squeezr_addons.accounting.models import EXPANDS_TECHNIQUE, Saving, add_to_table, compute_percent
from squeezr_addons.accounting.savings import compute_expand_cost
from squeezr_addons.accounting.token_counts import BLOCK_OVERHEAD_TOKENS, EXPAND_CALL_TOKENS
from squeezr_addons.compression.text_scan import count_tokens
from squeezr_addons.config.schema import Settings
from squeezr_addons.conversation.models import COMPACTION
from squeezr_addons.pricing import UNPRICED, Rates, get_rates
from squeezr_addons.prompt_cache import (
    KEEPALIVE_TECHNIQUE,
    LONG_TTL_SECONDS,
    SHORT_TTL_SECONDS,
    TYPICAL_DEFAULT_TTL_SECONDS,
    KeepaliveSchedule,
)
from squeezr_addons.protocols.models import Block, BlockKind, Usage
from squeezr_addons.rawjson import Json
from squeezr_addons.replay.formats import RecordedCall, RecordedSession

DEFAULT_PREFIX_TOKENS = 12_000
TRAILING_KEEPALIVE_TECHNIQUE = "renewals after the last call"
"""A transcript does not record when its client exited, so all of these keepalives are charged."""
TTL_TECHNIQUE = "cache TTL"
REREAD_TECHNIQUE = "reading again after compaction"

# In a smaller step, the client's unlogged reminders distort the ratio of the provider's tokens to local ones.
_MIN_SAMPLE_TOKENS = 1500
_MAX_TOKEN_SCALE = 1.8
# A recording cannot show what an agent reads again after a compaction. Predicted expands are charged in addition.
_REREAD_CALLS = 2
_REREAD_TOKENS = 6000


class Bill(Struct):
    """The cost of calls without Squeezr, and the savings with it."""

    calls: int = 0
    unpriced_calls: int = 0
    estimated_calls: int = 0
    """Calls whose usage or cache usage is estimated, because the transcript does not have it."""
    missed_calls: int = 0
    """Calls before which the agent would have had to expand a result."""
    compaction_count: int = 0
    direct_tokens: int = 0
    direct_usd: float = 0.0
    by_technique: dict[str, Saving] = {}

    @property
    def tokens_saved(self) -> int:
        return sum(saving.tokens for saving in self.by_technique.values())

    @property
    def net_usd(self) -> float:
        return sum(saving.usd for saving in self.by_technique.values())

    @property
    def net_pct(self) -> float:
        return compute_percent(self.net_usd, self.direct_usd)

    @property
    def net_usd_if_closed(self) -> float:
        """`net_usd` if each client had exited right after its last call."""
        return self.net_usd - self.by_technique.get(TRAILING_KEEPALIVE_TECHNIQUE, Saving()).usd

    def add_saving(self, technique: str, tokens: int, usd: float) -> None:
        if tokens or usd:
            add_to_table(self.by_technique, technique, Saving(tokens, usd))

    def add_bill(self, other: "Bill") -> None:
        self.calls += other.calls
        self.unpriced_calls += other.unpriced_calls
        self.estimated_calls += other.estimated_calls
        self.missed_calls += other.missed_calls
        self.compaction_count += other.compaction_count
        self.direct_tokens += other.direct_tokens
        self.direct_usd += other.direct_usd
        for technique, saving in other.by_technique.items():
            add_to_table(self.by_technique, technique, saving)


@dataclass(slots=True)
class DirectCall:
    """One call without Squeezr. Token counts are the provider's."""

    recorded: RecordedCall
    model: str
    ttl_seconds: int
    """The TTL that the client requests, or the provider's typical one."""
    usage: Usage
    is_estimated: bool
    """The cache counts in `usage` are simulated."""
    token_scale: float
    """The provider's tokens per local token."""
    prefix_tokens: int
    """The tool definitions and the system prompt, which transcripts omit."""
    thinking_tokens: int
    """The thinking in the response."""
    carried_thinking_share: float
    """The share of all earlier thinking that is in the prompt. Some models drop the thinking of earlier turns."""


class SentRequest(NamedTuple):
    """How Squeezr changed one request. Token counts are the provider's."""

    saved_tokens: Counter[str]
    """Tokens removed from the whole request, by technique."""
    stable_tokens: int | None
    """If the request has a new compaction, the size of the prefix that is still cached."""


def is_anthropic_model(model: str) -> bool:
    return "claude" in model.lower()


def get_client_ttl(model: str, *, has_long_ttl: bool) -> int:
    if not is_anthropic_model(model):
        return TYPICAL_DEFAULT_TTL_SECONDS
    return LONG_TTL_SECONDS if has_long_ttl else SHORT_TTL_SECONDS


def get_call_rates(call: RecordedCall, model: str, settings: Settings, usage: Usage) -> Rates:
    rates = get_rates(model, settings.prices, usage.prompt_tokens)
    return rates.apply_tiers(call.price_tiers) if rates else UNPRICED


def get_block_text(block: Block) -> str:
    return "\n".join(block.texts or _iter_leaf_values(block.arguments))


def count_block_tokens(blocks: Sequence[Block]) -> int:
    """Return the local token count of `blocks`, without thinking."""
    texts = [get_block_text(block) for block in blocks if block.kind is not BlockKind.THINKING]
    return sum(map(count_tokens, texts)) + BLOCK_OVERHEAD_TOKENS * len(texts)


def compute_direct_calls(session: RecordedSession, model: str, prefix_tokens: int | None) -> list[DirectCall]:
    """Return the calls of `session` with their recorded usage, and with estimates where it has none.

    `model`, if set, replaces the recorded models. `prefix_tokens`, if set, replaces the recorded prompt sizes.
    """
    calls = session.calls
    new_counts = [count_block_tokens(call.new_blocks) for call in calls]
    scale = _fit_token_scale(calls, new_counts) if prefix_tokens is None else 1.0
    has_long_ttl = session.has_long_ttl
    unlogged_tokens: float = DEFAULT_PREFIX_TOKENS if prefix_tokens is None else prefix_tokens
    first_unlogged_tokens = None
    logged_tokens = 0.0
    earlier_thinking_tokens = 0
    direct_calls: list[DirectCall] = []
    for call, new_count in zip(calls, new_counts, strict=True):
        logged_tokens += scale * new_count
        recorded_usage = call.usage if prefix_tokens is None else None
        if recorded_usage:
            unlogged_tokens = recorded_usage.prompt_tokens - logged_tokens
            if first_unlogged_tokens is None:
                first_unlogged_tokens = unlogged_tokens
        prompt_tokens = round(logged_tokens + unlogged_tokens)
        prefix = max(0.0, min(unlogged_tokens, first_unlogged_tokens or unlogged_tokens))
        response_tokens = scale * count_block_tokens(call.response)
        output_tokens = call.usage.output if call.usage else round(response_tokens)
        has_thinking = any(block.kind is BlockKind.THINKING for block in call.response)
        call_model = model or call.model
        direct = DirectCall(
            recorded=call,
            model=call_model,
            ttl_seconds=get_client_ttl(call_model, has_long_ttl=has_long_ttl),
            usage=recorded_usage or Usage(uncached=prompt_tokens, output=output_tokens),
            is_estimated=not (recorded_usage and call.has_cache_usage),
            # The prompt is smaller than the transcript if the client has cleared old results.
            token_scale=scale * min(1.0, prompt_tokens / logged_tokens),
            prefix_tokens=round(prefix),
            thinking_tokens=max(0, round(output_tokens - response_tokens)) if has_thinking else 0,
            carried_thinking_share=min(1.0, max(0.0, unlogged_tokens - prefix) / max(1, earlier_thinking_tokens)),
        )
        if direct.is_estimated:
            direct.usage = _simulate_usage(direct, direct_calls[-1] if direct_calls else None)
        direct_calls.append(direct)
        logged_tokens += response_tokens
        earlier_thinking_tokens += direct.thinking_tokens
    return direct_calls


def compute_direct_bill(call: RecordedCall, model: str, settings: Settings, usage: Usage) -> Bill:
    """Return the bill of `call` with `usage`, without any saving."""
    rates = get_call_rates(call, model, settings, usage)
    usd = rates.compute_cost(usage)
    return Bill(calls=1, unpriced_calls=int(rates is UNPRICED), direct_tokens=usage.prompt_tokens, direct_usd=usd)


class SessionBiller:
    """Bills the calls of one session in order, and tracks what the provider has cached of the requests as sent.

    The recorded cache usage holds with Squeezr too, so a recorded miss stays a miss. The exceptions are an expiry
    that a longer TTL or a keepalive prevents, and the write that a compaction causes.
    """

    def __init__(self, settings: Settings) -> None:
        self.bill = Bill()
        """The bill of the last call."""
        self._settings = settings
        self._previous: DirectCall | None = None
        self._previous_savings: Counter[str] = Counter()
        self._schedule = KeepaliveSchedule(0, 0)
        self._usage = Usage()
        self._rates = UNPRICED
        self._carried_tokens: Counter[str] = Counter()
        """What the agent fetched since the last compaction, by technique."""

    def charge_call(self, direct: DirectCall, sent: SentRequest, *, has_long_ttl: bool) -> Usage:
        """Start a new `bill` for `direct`, and return the usage that the provider would report for `sent`.

        `has_long_ttl` is True if Squeezr replaces the client's TTL.
        """
        self.bill = compute_direct_bill(direct.recorded, direct.model, self._settings, direct.usage)
        self.bill.estimated_calls = int(direct.is_estimated)
        prompt_tokens = max(1, direct.usage.prompt_tokens - sent.saved_tokens.total())
        max_read_tokens = prompt_tokens if sent.stable_tokens is None else min(prompt_tokens, sent.stable_tokens)

        read_tokens = min(self._convert_read_tokens(direct), max_read_tokens)
        client_ttl_usage = _resize_usage(direct.usage, prompt_tokens, read_tokens)
        self._rates = get_call_rates(direct.recorded, direct.model, self._settings, client_ttl_usage)
        client_ttl_usd = self._rates.compute_cost(client_ttl_usage)
        self._add_token_savings(direct, sent.saved_tokens, self.bill.direct_usd - client_ttl_usd)

        extending_technique = self._find_extending_technique(direct)
        if extending_technique:
            read_tokens = max(read_tokens, min(self._usage.prompt_tokens, max_read_tokens))
        usage = _resize_usage(direct.usage, prompt_tokens, read_tokens)
        extended_usd = self._rates.compute_cost(usage)
        self.bill.add_saving(extending_technique, 0, client_ttl_usd - extended_usd)
        if has_long_ttl:
            usage.cache_write_long = prompt_tokens - read_tokens
            usage.cache_write = 0
            usage.uncached = 0
            self.bill.add_saving(TTL_TECHNIQUE, 0, extended_usd - self._rates.compute_cost(usage))

        self._previous = direct
        self._previous_savings = sent.saved_tokens
        self._usage = usage
        return usage

    def charge_extra_calls(self, expand_tokens: Sequence[int], *, has_new_compaction: bool) -> None:
        """Charge what the agent would fetch before its response, and what it still carries from earlier fetches."""
        if has_new_compaction:
            self._carried_tokens.clear()
        usage = self._usage
        rates = self._rates
        write_rate = rates.compute_uncached_rate(usage)
        is_hit = 2 * usage.cache_read >= usage.prompt_tokens
        for technique, tokens in self._carried_tokens.items():
            self.bill.add_saving(technique, -tokens, -tokens * (rates.read if is_hit else write_rate))

        prompt_tokens = usage.prompt_tokens + self._carried_tokens.total()
        call_usd = compute_expand_cost(rates, prompt_tokens, rates.read, EXPAND_CALL_TOKENS)
        fetches = []
        if expand_tokens:
            self.bill.missed_calls = 1
            fetches.append((EXPANDS_TECHNIQUE, 1, sum(expand_tokens)))
        if has_new_compaction:
            self.bill.compaction_count = 1
            fetches.append((REREAD_TECHNIQUE, _REREAD_CALLS, _REREAD_TOKENS))
        for technique, call_count, tokens in fetches:
            usd = call_count * call_usd + tokens * write_rate
            self.bill.add_saving(technique, -call_count * prompt_tokens - tokens, -usd)
            self._carried_tokens[technique] += tokens

    def charge_pause(self, schedule: KeepaliveSchedule, idle_seconds: float | None) -> int:
        """Charge the keepalives after the last call and return their number. `idle_seconds` is None at the end."""
        self._schedule = schedule
        if idle_seconds is None:
            technique = TRAILING_KEEPALIVE_TECHNIQUE
            keepalive_count = schedule.max_keepalives
        else:
            technique = KEEPALIVE_TECHNIQUE
            keepalive_count = schedule.count_keepalives(idle_seconds)
        prompt_tokens = self._usage.prompt_tokens + self._carried_tokens.total()
        self.bill.add_saving(technique, 0, -keepalive_count * prompt_tokens * self._rates.read)
        return keepalive_count

    def _convert_read_tokens(self, direct: DirectCall) -> int:
        """Return the size, as sent, of the prefix that `direct` read from the cache."""
        return direct.usage.cache_read - round(self._previous_savings.total() * self._compute_read_share(direct))

    def _compute_read_share(self, direct: DirectCall) -> float:
        """Return the share of the previous request's messages that `direct` read from the cache."""
        if self._previous is None:
            return 0.0
        cached_tokens = min(self._previous.usage.prompt_tokens, direct.usage.prompt_tokens)
        share = (direct.usage.cache_read - direct.prefix_tokens) / max(1, cached_tokens - direct.prefix_tokens)
        return min(1.0, max(0.0, share))

    def _find_extending_technique(self, direct: DirectCall) -> str:
        """Return the technique that kept the cache alive until `direct` although the client's TTL ended, or ""."""
        previous = self._previous
        if previous is None or previous.model != direct.model:
            return ""
        idle_seconds = direct.recorded.timestamp - previous.recorded.timestamp
        if idle_seconds <= previous.ttl_seconds or not self._schedule.is_cache_alive_after(idle_seconds):
            return ""
        return TTL_TECHNIQUE if idle_seconds <= self._schedule.ttl_seconds else KEEPALIVE_TECHNIQUE

    def _add_token_savings(self, direct: DirectCall, saved_tokens: Counter[str], total_usd: float) -> None:
        """Divide `total_usd` among the techniques. Compaction gets the remainder, which includes its cache write."""
        rates = get_call_rates(direct.recorded, direct.model, self._settings, direct.usage)
        write_rate = rates.compute_uncached_rate(direct.usage)
        read_share = self._compute_read_share(direct)
        for technique, tokens in saved_tokens.items():
            read_tokens = read_share * self._previous_savings[technique]
            self.bill.add_saving(technique, tokens, read_tokens * rates.read + (tokens - read_tokens) * write_rate)
        largest_technique = max(saved_tokens, key=lambda technique: abs(saved_tokens[technique]))
        remainder_technique = COMPACTION if COMPACTION in saved_tokens else largest_technique
        self.bill.add_saving(remainder_technique, 0, total_usd - self.bill.net_usd)


def _simulate_usage(direct: DirectCall, previous: DirectCall | None) -> Usage:
    """Return the usage of `direct` if it reads all of `previous` until that expires, and writes the rest."""
    prompt_tokens = direct.usage.prompt_tokens
    usage = Usage(output=direct.usage.output)
    is_same_model = previous is not None and previous.model == direct.model
    if previous and is_same_model and direct.recorded.timestamp - previous.recorded.timestamp <= previous.ttl_seconds:
        usage.cache_read = min(prompt_tokens, previous.usage.prompt_tokens)
    if direct.ttl_seconds >= LONG_TTL_SECONDS:
        usage.cache_write_long = prompt_tokens - usage.cache_read
    else:
        usage.cache_write = prompt_tokens - usage.cache_read
    return usage


def _resize_usage(direct_usage: Usage, prompt_tokens: int, read_tokens: int) -> Usage:
    """Return `direct_usage` for a prompt of another size. What is not read is billed in the same way as there."""
    usage = copy(direct_usage)
    usage.cache_read = read_tokens
    unread_tokens = prompt_tokens - read_tokens
    written_tokens = usage.cache_write + usage.cache_write_long
    usage.uncached = min(usage.uncached, unread_tokens) if written_tokens else unread_tokens
    long_share = usage.cache_write_long / max(1, written_tokens)
    usage.cache_write_long = round(long_share * (unread_tokens - usage.uncached))
    usage.cache_write = unread_tokens - usage.uncached - usage.cache_write_long
    return usage


def _fit_token_scale(calls: Sequence[RecordedCall], new_counts: Sequence[int]) -> float:
    """Return the provider's tokens per local token, from how much the large inputs made the prompt grow."""
    ratios = []
    for (previous, call), new_count in zip(pairwise(calls), new_counts[1:], strict=True):
        if previous.usage and call.usage and new_count >= _MIN_SAMPLE_TOKENS:
            growth = call.usage.prompt_tokens - previous.usage.prompt_tokens - previous.usage.output
            ratios.append(growth / new_count)
    return min(max(statistics.median(ratios or [1.0]), 1.0), _MAX_TOKEN_SCALE)


def _iter_leaf_values(value: Json) -> Iterator[str]:
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, dict):
            stack += reversed(item.values())
        elif isinstance(item, list):
            stack += reversed(item)
        else:
            yield str(item)
