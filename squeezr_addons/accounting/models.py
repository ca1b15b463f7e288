"""The data types of accounting: one `Record` per request, their sums, and the periods that they are summed over.

Every statistic is derived from records. A record contains no conversation text.
"""

import operator
import time
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct, field
from msgspec.structs import astuple

from squeezr_addons.conversation.models import Rewrite
from squeezr_addons.protocols.models import Usage

type PeriodUnit = Literal["day", "week", "month", "all", "session"]
type Outcome = Literal["failed", "miss", "compaction", "compressed", "unchanged", "expand"]
type MissReason = Literal[
    "idle expiry",
    "model switch",
    "tools changed",
    "system changed",
    "message changed",
    "context editing",
    "Squeezr",
    "provider",
]

ALL_TIME_BUCKET = "all"
SESSION_BUCKET = "session"
EXPANDS_TECHNIQUE = "expands"
COMPACTION_WRITE_TECHNIQUE = "compaction writes"
LONG_TTL_TECHNIQUE = "long TTL"
LONG_TTL_PREMIUM_TECHNIQUE = "long TTL premium"
OVERFLOW_NAME = "others"
"""The key that collects further names once a table has reached its size limit."""

_MAX_SUMMARY_NAMES = 200
_DERIVED_TOTALS = ("tokens_before", "saved_pct", "net_usd", "net_pct", "hit_pct", "expand_pct", "is_priced")
_DERIVED_RECORD_FIELDS = ("tokens_saved", "tokens_before", "saved_usd", "saved_pct", "is_estimated", "outcomes")


class Origin(Struct, frozen=True, omit_defaults=True):
    client: str = ""
    project: str = ""
    """The directory that the client was launched in."""
    route: str = ""
    is_subagent: bool = msgspec.field(default=False, name="subagent")
    session: str = ""
    """The client's session id, which its subagents share."""


class Saving(Struct, array_like=True):
    """Saved tokens and their value. A loss is negative."""

    tokens: int = 0
    usd: float = 0.0


class CacheMiss(Struct, frozen=True, omit_defaults=True):
    reason: MissReason = msgspec.field(name="cause")
    tokens: int
    """Tokens that had been cached and were billed as uncached."""
    usd: float = 0.0
    detail: str = ""


class CompactionRecord(Struct, frozen=True):
    reason: str
    tokens_before: int
    tokens_after: int
    thinking_tokens: int
    call_count: int
    """The number of tool calls that were replaced by indexes."""
    write_usd: float = 0.0
    """The extra cost of writing history that a direct call would have read from the cache."""


class Position(Struct, frozen=True, array_like=True):
    """The position of a call in its conversation, and digests of the inputs that the prompt cache depends on."""

    last_prefix_hash: str = ""
    block_count: int = 0
    tools_digest: str = ""
    system_digest: str = ""
    definition_rewrites_id: str = ""
    cache_ttl_seconds: int | None = None
    """The TTL of the end of the prompt, as sent."""
    client_ttl_seconds: int | None = None
    """The client's own TTL, if the request was sent with a longer one."""
    compaction_hash: str = ""
    """The prefix hash of the entry that holds the latest compaction."""


class Record(Struct, omit_defaults=True):
    """The usage, cost and savings of one request. The encoded field names are stored, and are JSON keys."""

    kind: Literal["call", "result", "spend"]
    """A client's model call, a tool result that the gateway or a hook compressed, or Squeezr's own model call."""
    timestamp: float = msgspec.field(name="at")
    origin: Origin = Origin()
    id: int = 0
    model: str = ""
    purpose: str = ""
    """The component that compressed a result, or the purpose of Squeezr's own call."""
    status: int = 200
    has_binding_error: bool = msgspec.field(default=False, name="binding_error")
    is_first_call: bool = msgspec.field(default=False, name="opens")
    """True for the first recorded call of a conversation."""
    usage: Usage = field(default_factory=Usage)
    """The provider's token counts. All zero if it reported none."""
    tokens_after: int = 0
    """Input tokens as sent: the provider's count, or an estimate if there is none."""
    usd: float | None = None
    """The cost of the call. None if the model's price or the usage is unknown."""
    by_technique: dict[str, Saving] = {}
    by_tool: dict[str, Saving] = {}
    """The same savings, grouped by tool. Both tables cover all blocks of the request, old and new."""
    dry_run_saved_tokens: int = msgspec.field(default=0, name="would_save")
    """In a dry run, the tokens that compressing the new results would have saved."""
    rewrite_count: int = msgspec.field(default=0, name="shortened")
    """The number of blocks that got a rewrite in this request."""
    expand_count: int = msgspec.field(default=0, name="expands")
    skip_reasons: dict[str, int] = msgspec.field(default={}, name="left_alone")
    """The number of new results that were sent unchanged, by reason."""
    context: dict[str, int] = {}
    """Estimated tokens of the prompt as sent, by category."""
    miss: CacheMiss | None = None
    potential_savings: dict[str, float] = field(default_factory=dict, name="would_pay")
    """This call's contribution, in USD, to what other cache settings would have saved."""
    prefix_hashes: list[str] = field(default_factory=list, name="places")
    """The keys of the rewrite log entries whose rewrites are new in this request."""
    parent_prefix_hash: str = field(default="", name="follows")
    """The last prefix hash of the call whose rewrites this one inherits, if any."""
    has_new_definitions: bool = field(default=False, name="new_choices")
    """True if the definition rewrites differ from those of the previous call."""
    is_awaiting_tool: bool = field(default=False, name="awaits_tool")
    """True if the response called a tool."""
    position: Position = Position()
    conversation: str = ""
    received_tokens: int = 0
    """Estimated input tokens of the client's request. 0 in the records of store format 1."""
    compaction: CompactionRecord | None = None
    """The compaction that is new in this request."""
    compacted_tokens: int = 0
    """The tokens that all compactions so far have removed from this request, thinking included."""
    is_subscription: bool = field(default=False, name="subscription")

    @property
    def has_failed(self) -> bool:
        return self.status >= 400

    @property
    def outcomes(self) -> list[Outcome]:
        is_present: dict[Outcome, bool] = {
            "failed": self.has_failed,
            "miss": self.miss is not None,
            "compaction": self.compaction is not None,
            "compressed": self.rewrite_count > 0,
            "unchanged": not self.rewrite_count and self.compaction is None,
            "expand": self.expand_count > 0,
        }
        return [outcome for outcome, value in is_present.items() if value]

    @property
    def is_estimated(self) -> bool:
        """True if `tokens_after` is not the provider's count."""
        return not self.usage.prompt_tokens

    @property
    def tokens_saved(self) -> int:
        return sum(saving.tokens for saving in self.by_technique.values())

    @property
    def tokens_before(self) -> int:
        return self.received_tokens or self.tokens_after + self.tokens_saved

    @property
    def saved_usd(self) -> float:
        return sum(saving.usd for saving in self.by_technique.values())

    @property
    def saved_pct(self) -> float:
        return compute_percent(self.tokens_saved, self.tokens_before)


class BlockLabel(Struct, omit_defaults=True):
    """Identifies a new block of a request to the user. It is conversation text, so it is stored apart from `Record`."""

    tool: str
    """Empty for the first prompt of a conversation."""
    text: str
    """The call's command or path, with credentials masked."""
    prefix_hash: str = ""
    unchanged_parts: tuple[int, ...] = ()
    """The indexes of the texts that the block's rewrite left as they came."""
    rewrite: Rewrite | None = None
    """The rewrite of a hook's result, which is in no rewrite log."""


class Totals(Struct, array_like=True):
    """Sums over records. The field order is the storage format, and the field names are JSON keys."""

    requests: int = 0
    """Model calls, including failed ones."""
    results: int = 0
    """Results that the gateway or a hook handled."""
    failed: int = 0
    binding_errors: int = 0
    unpriced: int = 0
    """Records whose tokens are counted but whose cost is unknown."""
    tokens_after: int = 0
    tokens_saved: int = 0
    """Net of the tokens that were expanded again."""
    would_save: int = 0
    uncached: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0
    shortened: int = 0
    expands: int = 0
    misses: int = 0
    missed_usd: float = 0.0
    cost_usd: float = 0.0
    """The cost of the clients' calls."""
    saved_usd: float = 0.0
    spend_calls: int = 0
    spend_tokens: int = 0
    spend_usd: float = 0.0
    """The cost of Squeezr's own calls."""
    conversations: int = 0
    compactions: int = 0
    subscription_calls: int = 0
    """Calls that a plan covers. Their dollars are API-equivalent."""

    @property
    def is_priced(self) -> bool:
        """False if the dollar amounts are unknown, because no record had a price."""
        return bool(self.cost_usd or self.spend_usd or not self.unpriced)

    @property
    def tokens_before(self) -> int:
        return self.tokens_after + self.tokens_saved

    @property
    def saved_pct(self) -> float:
        """The percentage of input tokens saved. See `net_pct` for the percentage of the cost."""
        return compute_percent(self.tokens_saved, self.tokens_before)

    @property
    def net_usd(self) -> float:
        return self.saved_usd - self.spend_usd

    @property
    def net_pct(self) -> float:
        """`net_usd` as a percentage of the cost without Squeezr."""
        return compute_percent(self.net_usd, self.cost_usd + self.saved_usd)

    @property
    def hit_pct(self) -> float:
        return compute_percent(self.cache_read, self.uncached + self.cache_read + self.cache_write)

    @property
    def expand_pct(self) -> float:
        return compute_percent(self.expands, self.shortened)

    def to_json(self) -> dict[str, Any]:
        return _get_encoded_fields(self) | {name: getattr(self, name) for name in _DERIVED_TOTALS}


class Cost(Struct, array_like=True):
    count: int = 0
    tokens: int = 0
    usd: float = 0.0


class Summary(Struct):
    """The totals of a set of records, followed by their breakdown tables."""

    totals: Totals = field(default_factory=Totals)
    by_technique: dict[str, Saving] = {}
    by_tool: dict[str, Saving] = {}
    by_model: dict[str, Totals] = {}
    by_client: dict[str, Totals] = {}
    by_project: dict[str, Totals] = {}
    misses: dict[str, Cost] = {}
    """Cache misses, by reason."""
    spend: dict[str, Cost] = {}
    """Squeezr's own calls, by purpose."""
    skip_reasons: dict[str, int] = msgspec.field(default={}, name="left_alone")
    potential_savings: dict[str, float] = field(default_factory=dict, name="would_pay")
    compactions: dict[str, Cost] = {}
    """The number of compactions, the tokens that they removed and the cost of their cache writes, by reason."""

    @classmethod
    def from_record(cls, record: Record) -> Self:
        totals = compute_totals(record)
        summary = cls(
            totals=totals,
            by_technique=record.by_technique,
            by_tool=record.by_tool,
            by_client={record.origin.client: totals},
            by_project={record.origin.project: totals},
            skip_reasons=record.skip_reasons,
            potential_savings=record.potential_savings,
        )
        if record.model:
            summary.by_model[record.model] = totals
        if record.miss:
            summary.misses[record.miss.reason] = Cost(1, record.miss.tokens, record.miss.usd)
        if record.compaction:
            removed_tokens = record.compaction.tokens_before - record.compaction.tokens_after
            summary.compactions[record.compaction.reason] = Cost(1, removed_tokens, record.compaction.write_usd)
        if totals.spend_calls:
            summary.spend[record.purpose] = Cost(1, totals.spend_tokens, totals.spend_usd)
        return summary

    def list_cache_effects(self) -> list[tuple[str, float]]:
        """Return the USD saved by each change that Squeezr made to the use of the cache. A cost is negative."""
        techniques = (COMPACTION_WRITE_TECHNIQUE, LONG_TTL_TECHNIQUE, LONG_TTL_PREMIUM_TECHNIQUE)
        return [(name, self.by_technique[name].usd) for name in techniques if name in self.by_technique]

    def add_summary(self, other: "Summary") -> None:
        """Add `other` to this summary in place."""
        self.totals = add_values(self.totals, other.totals)
        for table, other_table in zip(astuple(self)[1:], astuple(other)[1:], strict=True):
            for name, value in other_table.items():
                if name in table or len(table) < _MAX_SUMMARY_NAMES:
                    add_to_table(table, name, value)
                else:
                    add_to_table(table, OVERFLOW_NAME, value)

    def to_json(self) -> dict[str, Any]:
        """Return every statistic by name, including the derived ones."""
        tables = _get_encoded_fields(self)
        del tables["totals"]
        return {"totals": self.totals.to_json()} | {name: _serialize_table(table) for name, table in tables.items()}


@dataclass(frozen=True, slots=True)
class Period:
    """A period of the local calendar."""

    unit: PeriodUnit = "all"
    """A week starts on Monday. The session began when the proxy last started."""
    offset: int = 0
    """The number of such periods before the current one."""

    def list_days(self, now: float) -> list[date]:
        """Return the days of the period, or an empty list for the units "all" and "session"."""
        today = date.fromtimestamp(now)
        match self.unit:
            case "day":
                first_day = today - timedelta(self.offset)
                day_count = 1
            case "week":
                first_day = today - timedelta(today.weekday() + 7 * self.offset)
                day_count = 7
            case "month":
                first_day = _get_month_start(today, -self.offset)
                day_count = (_get_month_start(first_day, 1) - first_day).days
            case _:
                return []
        return [first_day + timedelta(offset) for offset in range(day_count)]

    def list_buckets(self, now: float) -> list[str]:
        """Return the keys of the rollups that together cover the period."""
        days = self.list_days(now)
        if not days:
            return [self.unit]
        if self.unit == "month":
            return [f"month {days[0]:%Y-%m}"]
        return [f"day {day}" for day in days]

    def format_label(self, now: float) -> str:
        days = self.list_days(now)
        match self.unit:
            case "day":
                return str(days[0])
            case "week":
                return f"{days[0]} to {days[-1]}"
            case "month":
                return f"{days[0]:%B %Y}"
            case "all":
                return "All time"
            case _:
                return "Since the proxy started"


def format_hour(timestamp: float) -> str:
    """Return the local hour of `timestamp`, such as 2027-01-02T16."""
    return time.strftime("%Y-%m-%dT%H", time.localtime(timestamp))


def list_record_buckets(hour: str, route: str) -> list[str]:
    """Return the key of every rollup that includes a record of this `hour` and `route`."""
    return [ALL_TIME_BUCKET, SESSION_BUCKET, f"month {hour[:7]}", f"day {hour[:10]}", f"hour {hour}", f"route {route}"]


def list_months_between(first_day: date, last_day: date) -> list[date]:
    """Return the start of each month from that of `first_day` to that of `last_day`, inclusive."""
    month_count = 12 * (last_day.year - first_day.year) + last_day.month - first_day.month + 1
    return [_get_month_start(first_day, offset) for offset in range(month_count)]


def compute_percent(part: float, total: float) -> float:
    if total > 0:
        return 100 * part / total
    return 0.0


def add_values(left: Any, right: Any) -> Any:
    """Return the sum of two numbers, or the field-wise sum of two structs of numbers. Neither is modified."""
    if isinstance(left, Struct):
        return type(left)(*map(operator.add, astuple(left), astuple(right)))
    return left + right


def add_to_table[T](table: dict[str, T], name: str, value: T) -> None:
    """Add `value` to `table[name]`, inserting it if `name` is new."""
    if name in table:
        value = add_values(table[name], value)
    table[name] = value


def serialize_record(record: Record) -> dict[str, Any]:
    """Return `record` as a JSON object with its default and derived values, and without its position."""
    fields = {
        name: msgspec.to_builtins(value) for name, value in _get_encoded_fields(record).items() if name != "position"
    }
    fields["by_technique"] = _serialize_table(record.by_technique)
    fields["by_tool"] = _serialize_table(record.by_tool)
    fields["origin"] = _serialize_value(record.origin)
    fields["miss"] = _serialize_value(record.miss)
    return fields | {name: getattr(record, name) for name in _DERIVED_RECORD_FIELDS}


def _serialize_table(table: dict[str, Any]) -> dict[str, Any]:
    return {name: _serialize_value(value) for name, value in table.items()}


def _serialize_value(value: Any) -> Any:
    if isinstance(value, Totals):
        return value.to_json()
    if isinstance(value, Struct):
        return _get_encoded_fields(value)
    return value


def _get_encoded_fields(struct: Struct) -> dict[str, Any]:
    """Return all fields of `struct` under their encoded names, so that renaming an attribute changes no JSON key."""
    return dict(zip(struct.__struct_encode_fields__, astuple(struct), strict=True))


def _get_month_start(day: date, month_offset: int) -> date:
    year, month_index = divmod(12 * day.year + day.month - 1 + month_offset, 12)
    return date(year, month_index + 1, 1)


def compute_totals(record: Record) -> Totals:
    """Return what `record` adds to any sum of records."""
    usage = record.usage
    has_failed = record.has_failed
    unpriced = int(record.usd is None and not has_failed)
    if record.kind == "spend":
        return Totals(
            unpriced=unpriced,
            spend_calls=1,
            spend_tokens=usage.prompt_tokens + usage.output,
            spend_usd=record.usd or 0.0,
        )
    return Totals(
        requests=int(record.kind == "call"),
        results=int(record.kind == "result"),
        conversations=int(record.is_first_call),
        failed=int(has_failed),
        binding_errors=int(record.has_binding_error),
        unpriced=unpriced,
        tokens_after=usage.prompt_tokens if has_failed else record.tokens_after,
        tokens_saved=record.tokens_saved,
        would_save=record.dry_run_saved_tokens,
        uncached=usage.uncached,
        cache_read=usage.cache_read,
        cache_write=usage.cache_write + usage.cache_write_long,
        output=usage.output,
        shortened=record.rewrite_count,
        expands=record.expand_count,
        misses=int(record.miss is not None),
        missed_usd=record.miss.usd if record.miss else 0.0,
        cost_usd=record.usd or 0.0,
        saved_usd=record.saved_usd,
        compactions=int(record.compaction is not None),
        subscription_calls=int(record.is_subscription),
    )
