"""Schedules keepalive requests for the prompt caches of idle conversations, within a daily budget."""

from dataclasses import dataclass
from datetime import date

from squeezr_addons import rawjson
from squeezr_addons.accounting.models import Record
from squeezr_addons.accounting.recorder import Recorder
from squeezr_addons.config.schema import Settings
from squeezr_addons.conversation.compaction.compactor import estimate_compactable_share
from squeezr_addons.conversation.turn import Turn
from squeezr_addons.pricing import get_rates
from squeezr_addons.prompt_cache import KEEPALIVE_TECHNIQUE, KeepaliveSchedule, get_write_rate, plan_keepalives
from squeezr_addons.protocols.models import Usage
from squeezr_addons.store.store import Store

_BUDGET_META_KEY = "spent on renewals"
_MAX_ENTRIES = 8
_LATENCY_MARGIN_SECONDS = 3
_MIN_CACHE_HIT_RATIO = 0.9


class DailyBudget:
    """Today's spending on keepalives. It is stored apart from the statistics, which the user can reset."""

    def __init__(self, store: Store) -> None:
        self._database = store.database
        self._clock = store.clock

    def try_reserve_usd(self, usd: float, max_usd: float) -> bool:
        """Add `usd` to today's spending and return True, unless the sum would exceed `max_usd`.

        Call it before spending, so that neither a crash nor a second process can exceed the limit.
        """
        with self._database.begin_transaction():
            day, spent_usd = self._read_spending()
            today = _format_day(self._clock())
            if day != today:
                spent_usd = 0.0
            is_within_budget = spent_usd + usd <= max_usd
            if is_within_budget:
                self._write_spending(today, spent_usd + usd)
        return is_within_budget

    def refund_reservation(self, usd: float, reserved_at: float) -> None:
        """Subtract `usd` from the spending, if that is still for the day of `reserved_at`."""
        with self._database.begin_transaction():
            day, spent_usd = self._read_spending()
            if day == _format_day(reserved_at):
                self._write_spending(day, spent_usd - usd)

    def _read_spending(self) -> tuple[str, float]:
        day, spent_usd = rawjson.decode_json(self._database.get_meta(_BUDGET_META_KEY) or b'["", 0]')
        return day, spent_usd

    def _write_spending(self, day: str, spent_usd: float) -> None:
        self._database.set_meta(_BUDGET_META_KEY, rawjson.encode_json([day, spent_usd]))


@dataclass(slots=True)
class KeepaliveEntry[T]:
    key: object
    request: T
    """The request that a keepalive sends, including credentials."""
    record: Record
    last_prefix_hash: bytes
    settings: Settings
    schedule: KeepaliveSchedule
    max_usd: float
    """The cost of one keepalive that misses the cache."""
    last_request_time: float
    sent_count: int = 0


class KeepaliveScheduler[T]:
    """Decides which conversations get a keepalive, and when. Its entries are never written to disk."""

    def __init__(self, store: Store, recorder: Recorder) -> None:
        self._store = store
        self._recorder = recorder
        self._budget = DailyBudget(store)
        self._entries: dict[object, KeepaliveEntry[T]] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add_entry(self, key: object, request: T, turn: Turn, record: Record) -> None:
        """Schedule keepalives for a call that has just completed, if it is eligible. Replaces the entry for `key`."""
        if not _is_keepalive_allowed(turn) or not _can_conversation_continue(turn, record):
            return
        settings = turn.policy.settings
        usage = record.usage
        ttl_seconds = record.position.cache_ttl_seconds
        rates = get_rates(record.model, settings.prices, usage.prompt_tokens)
        if not ttl_seconds or rates is None or usage.prompt_tokens <= usage.uncached:
            return
        schedule = plan_keepalives(
            rates,
            ttl_seconds,
            settings.keep_warm,
            is_awaiting_tool=record.is_awaiting_tool,
            compactable_ratio=estimate_compactable_share(turn, usage.prompt_tokens),
        )
        max_usd = usage.prompt_tokens * max(get_write_rate(rates, ttl_seconds), rates.input)
        self.remove_entry(key)
        self._entries[key] = KeepaliveEntry(
            key, request, record, turn.history.last_prefix_hash, settings, schedule, max_usd, record.timestamp
        )
        if len(self._entries) > _MAX_ENTRIES:
            oldest_key = next(iter(self._entries))
            self.remove_entry(oldest_key)

    def remove_entry(self, key: object) -> None:
        self._entries.pop(key, None)

    def claim_due_entries(self, settings: Settings) -> list[KeepaliveEntry[T]]:
        """Return the entries whose keepalive must be sent now, and reserve their cost.

        `settings` are the current ones, which may have changed since an entry was added.
        """
        now = self._store.clock()
        due_entries = []
        for entry in list(self._entries.values()):
            schedule = entry.schedule
            idle_seconds = now - entry.last_request_time
            # After a system suspend beyond the TTL, the keepalive itself would pay for the miss.
            is_expired = not 0 <= idle_seconds < schedule.ttl_seconds - _LATENCY_MARGIN_SECONDS
            if is_expired or entry.sent_count >= schedule.max_keepalives or not settings.keep_warm.enabled:
                self.remove_entry(entry.key)
                continue
            if idle_seconds < schedule.interval_seconds or not self._is_entry_active(entry):
                continue
            if not self._budget.try_reserve_usd(entry.max_usd, settings.keep_warm.max_usd_per_day):
                continue
            # Recorded before sending, so that no compaction starts while the keepalive is in flight.
            self._store.last_request_times.record_cache_read(entry.last_prefix_hash)
            entry.last_request_time = now
            entry.sent_count += 1
            due_entries.append(entry)
        return due_entries

    def record_response(self, entry: KeepaliveEntry[T], usage: Usage | None) -> None:
        """Record the cost of a keepalive, and remove `entry` unless the keepalive hit the cache.

        `usage` is None if no response arrived. The keepalive is then assumed to have been billed.
        """
        record = entry.record
        expected_usage = _estimate_keepalive_usage(record.usage)
        spent_usd = 0.0
        if usage is None or usage.prompt_tokens:
            spend_record = self._recorder.usage_store.record_spend(
                KEEPALIVE_TECHNIQUE, record.model, usage or expected_usage, entry.settings.prices, record.origin
            )
            spent_usd = spend_record.usd or 0.0
        self._budget.refund_reservation(entry.max_usd - spent_usd, reserved_at=entry.last_request_time)
        if usage and usage.cache_read >= _MIN_CACHE_HIT_RATIO * expected_usage.cache_read:
            self._recorder.record_keepalive(record, expires_at=entry.last_request_time + entry.schedule.ttl_seconds)
        elif self._entries.get(entry.key) is entry:
            self.remove_entry(entry.key)

    def _is_entry_active(self, entry: KeepaliveEntry[T]) -> bool:
        """Return False if bypass is on or the client of `entry` has exited."""
        route = self._store.routes.get_route(entry.record.origin.route)
        return not (self._store.overrides.get_overrides().bypass or (route and route.has_ended))


def _is_keepalive_allowed(turn: Turn) -> bool:
    policy = turn.policy
    if policy.subscription or policy.pause_reason or turn.request.is_stateful:
        return False
    return policy.settings.keep_warm.enabled


def _can_conversation_continue(turn: Turn, record: Record) -> bool:
    """Return False for a subagent's final answer, and for a single call without tools, such as a title request."""
    if record.origin.is_subagent and not record.is_awaiting_tool:
        return False
    return bool(turn.request.can_add_tool or turn.history.conversation_key)


def _estimate_keepalive_usage(usage: Usage) -> Usage:
    """Return the usage of a keepalive that hits the cache left by a call with `usage`."""
    return Usage(uncached=usage.uncached, cache_read=usage.prompt_tokens - usage.uncached)


def _format_day(timestamp: float) -> str:
    return str(date.fromtimestamp(timestamp))
