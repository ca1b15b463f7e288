"""Writes usage records and their rollups (`UsageStore`), and queries them (`UsageStatistics`)."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from functools import cached_property, lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from squeezr_addons import rawjson
from squeezr_addons.accounting.models import (
    ALL_TIME_BUCKET,
    SESSION_BUCKET,
    BlockLabel,
    Origin,
    Period,
    Record,
    Saving,
    Summary,
    Totals,
    add_to_table,
    format_hour,
    list_months_between,
    list_record_buckets,
)
from squeezr_addons.compression.markers import IMAGE_MARKER
from squeezr_addons.config.schema import Price
from squeezr_addons.conversation.models import (
    Compaction,
    DefinitionRewrites,
    LogEntry,
    Rewrite,
    decode_struct,
    encode_struct,
)
from squeezr_addons.errors import SqueezrError
from squeezr_addons.pricing import get_rates
from squeezr_addons.protocols.models import Usage
from squeezr_addons.store.database import StoreError
from squeezr_addons.store.store import Store
from squeezr_addons.store.usage_tables import RecordFacets, SearchFilter

ROLLUP_BATCH_SIZE = 200
UNKNOWN_NAME = "unknown"
_PROJECT_NAMES_META_KEY = "project names"
_QUOTA_META_KEY = "plan quota"
_MAX_NAME_LENGTH = 100
_MAX_SERIES_MONTHS = 120
_LAST_CALL_SEARCH_LIMIT = 50
_FIRST_MONTH_SEARCH_LIMIT = 1000
_MAX_PROJECT_NAME_PARTS = 6
_NO_LABEL = BlockLabel("", "")

type _LabelledRewrite = tuple[Rewrite | None, BlockLabel]

logger = logging.getLogger(__name__)


class SeriesPoint(NamedTuple):
    label: str
    """A local hour as 2027-01-02T16, a day as 2027-01-02 or a month as 2027-01."""
    totals: Totals


class BlockChange(NamedTuple):
    """A rewritten block, as received and as sent. The field names are JSON keys."""

    tool: str
    saved: dict[str, int]
    """Saved tokens, by technique."""
    original_ids: tuple[str, ...]
    received: str
    sent: str
    label: str = ""
    """The command or path of the block's call."""


class QuotaWindow(msgspec.Struct, frozen=True):
    """The use of a subscription plan in one time window, as the provider last reported it."""

    used_pct: float
    resets_at: float | None
    reported_at: float = 0.0
    initial_pct: float = 0.0
    """`used_pct` at the first recorded call of the window. The dollar amounts are those of the calls since."""
    cost_usd: float = 0.0
    saved_usd: float = 0.0

    @property
    def saved_pct(self) -> float | None:
        """The estimated percentage of the quota that was saved, assuming that its use follows list prices."""
        if self.cost_usd <= 0 or self.used_pct <= self.initial_pct:
            return None
        return (self.used_pct - self.initial_pct) * self.saved_usd / self.cost_usd


class UsageStore:
    """Writes records. Model calls arrive through `Recorder`; the gateway, hooks and AI layer call it directly."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def add_record(self, record: Record, conversation: bytes | None = None, labels: Sequence[BlockLabel] = ()) -> None:
        """Store `record` with the `labels` of its new blocks, and set its id. Raises `StoreError`.

        Rollups are updated in batches. Queries add the records since the last batch, so they are never stale.
        """
        with self._store.database.begin_transaction():
            record.id = self._store.records.add_record(encode_struct(record), conversation)
            self._store.search.put_facets(record.id, build_facets(record, labels))
            if labels:
                search_text = "\n".join(label.text for label in labels)
                self._store.search.put_labels(record.id, search_text, rawjson.encode_json(msgspec.to_builtins(labels)))
            if record.id % ROLLUP_BATCH_SIZE == 0:
                self._update_rollups()

    def record_result(
        self,
        purpose: str,
        origin: Origin,
        tool: str,
        tokens_before: int,
        saved: Mapping[str, int],
        *,
        expands: int = 0,
        label: BlockLabel | None = None,
    ) -> None:
        """Record a tool result. `purpose` is "gateway" or "hook", and `saved` has the saved tokens by technique.

        There is no provider usage, so the tokens count once and have no price. An expand is a negative saving.
        """
        saved_tokens = sum(saved.values())
        record = Record("result", self._store.clock(), origin, purpose=purpose, expand_count=expands)
        record.tokens_after = tokens_before - saved_tokens
        record.rewrite_count = int(saved_tokens > 0)
        record.by_technique = {technique: Saving(tokens) for technique, tokens in saved.items() if tokens}
        if saved_tokens:
            record.by_tool = {truncate_name(tool): Saving(saved_tokens)}
        self._try_add_record(record, [label or BlockLabel(truncate_name(tool), "")])

    def record_spend(
        self, purpose: str, model: str, usage: Usage, prices: Mapping[str, Price], origin: Origin | None = None
    ) -> Record:
        """Record a model call that Squeezr itself made, and return the record. `prices` is `Settings.prices`."""
        record = Record("spend", self._store.clock(), origin or Origin(), model=truncate_name(model), purpose=purpose)
        record.usage = usage
        rates = get_rates(model, prices, record.usage.prompt_tokens)
        if rates:
            record.usd = rates.compute_cost(record.usage)
        self._try_add_record(record)
        return record

    def update_quota(self, record: Record, windows: Mapping[str, QuotaWindow]) -> None:
        """Store the plan usage that the response to `record` reported, by window name."""
        quotas = _load_quotas(self._store)
        stored_windows = quotas.setdefault(record.origin.client or UNKNOWN_NAME, {})
        for name, window in windows.items():
            stored = stored_windows.get(name)
            updated = replace(window, reported_at=record.timestamp, initial_pct=window.used_pct)
            if stored and record.timestamp < (stored.resets_at or math.inf) and window.used_pct >= stored.initial_pct:
                updated = replace(
                    updated,
                    initial_pct=stored.initial_pct,
                    cost_usd=stored.cost_usd + (record.usd or 0.0),
                    saved_usd=stored.saved_usd + record.saved_usd,
                )
            stored_windows[name] = updated
        self._store.database.set_meta(_QUOTA_META_KEY, msgspec.json.encode(quotas))

    def start_session(self) -> None:
        """Reset the statistics of the period "session"."""
        with self._store.database.begin_transaction():
            self._update_rollups()
            self._store.records.delete_rollup(SESSION_BUCKET)

    def reset_statistics(self) -> None:
        """Delete all records and rollups. The rewrite log is not changed."""
        self._store.records.delete_statistics()
        self._store.database.set_meta(_QUOTA_META_KEY, None)

    def set_project_name(self, directory: str, name: str) -> None:
        """Set the display name of the project in `directory`. An empty `name` restores the default."""
        name = name.strip()
        if len(name) > _MAX_NAME_LENGTH:
            raise SqueezrError(f"the project name must have at most {_MAX_NAME_LENGTH} characters, got {len(name)}")
        with self._store.database.begin_transaction():
            names = load_project_names(self._store) | {directory: name}
            nonempty_names = {key: value for key, value in names.items() if value}
            self._store.database.set_meta(_PROJECT_NAMES_META_KEY, rawjson.encode_json(nonempty_names))

    def _try_add_record(self, record: Record, labels: Sequence[BlockLabel] = ()) -> None:
        """Store `record`, or log the error: a lost record must not fail the operation that it describes."""
        try:
            self.add_record(record, labels=labels)
        except StoreError as error:
            logger.error("%s", error)

    def _update_rollups(self) -> None:
        table = self._store.records
        _, pending_records = table.read_snapshot(())
        rollups = {}
        for bucket, summary in summarize_records(pending_records).items():
            stored_rollup = table.get_rollup(bucket)
            if stored_rollup:
                summary = merge_summaries(decode_struct(stored_rollup, Summary), summary)
            rollups[bucket] = encode_struct(summary)
        table.save_rollups(rollups)


class UsageStatistics:
    """Queries records for `gain`, the dashboard, `top`, the status line, Prometheus and the MCP server."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # One page makes several queries over the same pending records.
        self._summarize_records = lru_cache(1)(summarize_records)

    def get_summary(self, period: Period) -> Summary:
        summaries = self._read_summaries(period.list_buckets(self._store.clock()))
        return self._apply_display_names(merge_summaries(*summaries))

    def get_route_summary(self, route: str) -> Summary:
        (summary,) = self._read_summaries([f"route {route}"])
        return self._apply_display_names(summary)

    def get_series(self, period: Period) -> list[SeriesPoint]:
        """Return the totals of a day by hour, of a week or month by day, and otherwise by month.

        Intervals without records are included.
        """
        now = self._store.clock()
        days = period.list_days(now)
        if period.unit == "day":
            interval = "hour"
            labels = [f"{days[0]}T{hour:02}" for hour in range(24)]
        elif days:
            interval = "day"
            labels = [str(day) for day in days]
        else:
            interval = "month"
            labels = [f"{month:%Y-%m}" for month in self._list_months(now)]
        summaries = self._read_summaries([f"{interval} {label}" for label in labels])
        return [SeriesPoint(label, summary.totals) for label, summary in zip(labels, summaries, strict=True)]

    def list_recent_records(self, limit: int = 50, before: int | None = None) -> list[Record]:
        """Return up to `limit` records, newest first. Pass the last id as `before` to get the next page."""
        return [
            _decode_record(record_id, body) for record_id, body in self._store.records.list_latest_rows(limit, before)
        ]

    def get_record(self, record_id: int) -> Record | None:
        body = self._store.records.get_record(record_id)
        if not body:
            return None
        return _decode_record(record_id, body)

    def get_last_call(self) -> Record | None:
        """Return the newest successful model call that has a token count."""
        for record in self.list_recent_records(_LAST_CALL_SEARCH_LIMIT):
            if record.kind == "call" and record.tokens_after and not record.has_failed:
                return record
        return None

    def search_records(self, search: SearchFilter, limit: int, before: int | None = None) -> list[Record]:
        """Return up to `limit` records that match `search`, newest first."""
        return [_decode_record(*row) for row in self._store.search.find_records(search, limit, before)]

    def list_labels(self, record_id: int) -> list[BlockLabel]:
        return msgspec.convert(rawjson.decode_json(self._store.search.get_labels(record_id) or b"[]"), list[BlockLabel])

    def list_quota_windows(self) -> list[tuple[str, str, QuotaWindow]]:
        """Return the client, the name and the state of each plan window that has not been reset since its report."""
        now = self._store.clock()
        return [
            (client, name, window)
            for client, windows in _load_quotas(self._store).items()
            for name, window in windows.items()
            if now < (window.resets_at or math.inf)
        ]

    def list_new_changes(self, record: Record) -> list[BlockChange]:
        """Return the blocks that got a rewrite in this request. They are conversation text, which a purge deletes."""
        rewrites = self._load_definition_rewrites(record) if record.has_new_definitions else []
        rewrites += self._load_rewrites(record).values()
        return [self._build_change(rewrite, label) for rewrite, label in rewrites if rewrite]

    def list_carried_changes(self, record: Record, page: slice) -> tuple[list[BlockChange], int]:
        """Return one `page` of the blocks whose rewrites are from earlier requests, newest first, and their count."""
        inherited: dict[str, _LabelledRewrite] = {}
        for ancestor in reversed(self._list_ancestors(record)):
            inherited |= self._load_rewrites(ancestor)
        new_rewrites = self._load_rewrites(record)
        candidates = [inherited[prefix_hash] for prefix_hash in reversed(inherited) if prefix_hash not in new_rewrites]
        if not record.has_new_definitions:
            candidates += self._load_definition_rewrites(record)
        rewrites = [(rewrite, label) for rewrite, label in candidates if rewrite]
        return [self._build_change(*pair) for pair in rewrites[page]], len(rewrites)

    def load_compaction(self, record: Record) -> Compaction | None:
        """Return the compaction that is new in `record`, unless its text has been purged or has expired."""
        row = record.compaction and self._store.entries.get_row(bytes.fromhex(record.position.compaction_hash))
        return decode_struct(row.body, LogEntry).compaction if row else None

    def get_project_name(self, directory: str) -> str:
        return self.project_names.get(directory) or _get_path_suffix(directory, 1)

    @cached_property
    def project_names(self) -> dict[str, str]:
        """The display name of each recorded project directory: the user's, or else its shortest unique suffix."""
        (summary,) = self._read_summaries([ALL_TIME_BUCKET])
        names: dict[str, str] = {}
        directories = set(summary.by_project)
        for part_count in range(1, _MAX_PROJECT_NAME_PARTS):
            suffixes = {directory: _get_path_suffix(directory, part_count) for directory in directories}
            counts = Counter(suffixes.values())
            names |= suffixes
            directories = {directory for directory in directories if counts[suffixes[directory]] > 1}
        return names | {directory: directory for directory in directories} | load_project_names(self._store)

    def _load_definition_rewrites(self, record: Record) -> list[_LabelledRewrite]:
        body = self._store.turns.get_definitions(bytes.fromhex(record.position.definition_rewrites_id))
        if not body:
            return []
        return [(rewrite, _NO_LABEL) for rewrite in decode_struct(body, DefinitionRewrites).rewrites.values()]

    def _load_rewrites(self, record: Record) -> dict[str, _LabelledRewrite]:
        """Return the rewrites that were decided in this request, by prefix hash."""
        if record.kind == "call" and not record.prefix_hashes:
            return {}
        labels = {label.prefix_hash: label for label in self.list_labels(record.id)}
        rewrites: dict[str, _LabelledRewrite] = {
            key: (label.rewrite, label) for key, label in labels.items() if label.rewrite
        }
        for prefix_hash in record.prefix_hashes:
            row = self._store.entries.get_row(bytes.fromhex(prefix_hash))
            if row:
                entry = decode_struct(row.body, LogEntry)
                rewrites |= {key: (rewrite, _NO_LABEL) for key, rewrite in entry.revisions.items()}
                rewrites[prefix_hash] = (entry.rewrite, labels.get(prefix_hash, _NO_LABEL))
        return rewrites

    def _list_ancestors(self, record: Record) -> list[Record]:
        """Return the calls that led to `record`, newest first. Forks share its conversation id, and are excluded."""
        ancestors = []
        parent_prefix_hash = record.parent_prefix_hash
        for record_id, body in self._store.records.list_preceding_records(record.id):
            candidate = _decode_record(record_id, body)
            if candidate.position.last_prefix_hash == parent_prefix_hash:
                ancestors.append(candidate)
                parent_prefix_hash = candidate.parent_prefix_hash
        return ancestors

    def _build_change(self, rewrite: Rewrite, label: BlockLabel) -> BlockChange:
        rewrite_text = "\n".join(rewrite.texts)
        if rewrite.is_removed:
            return BlockChange(rewrite.tool, rewrite.saved_tokens, (), received=rewrite_text, sent="")
        originals = filter(None, map(self._store.originals.get_text, rewrite.original_ids))
        parts = ["[an image]" if text.startswith(IMAGE_MARKER) else text for text in originals]
        for index in label.unchanged_parts:
            parts[index:index] = rewrite.texts[index : index + 1]
        received = "\n".join(parts)
        return BlockChange(rewrite.tool, rewrite.saved_tokens, rewrite.original_ids, received, rewrite_text, label.text)

    def _read_summaries(self, buckets: Sequence[str]) -> list[Summary]:
        """Return the rollup of each bucket, plus the records that are not rolled up yet."""
        rollups, pending_records = self._store.records.read_snapshot(buckets)
        pending_summaries = self._summarize_records(tuple(pending_records))
        summaries = []
        for bucket in buckets:
            summary = decode_struct(rollups[bucket], Summary) if bucket in rollups else Summary()
            summary.add_summary(pending_summaries.get(bucket, Summary()))
            summaries.append(summary)
        return summaries

    def _list_months(self, now: float) -> list[date]:
        """Return the months from that of the first record to the current one."""
        first_bucket = self._store.records.get_first_bucket("month")
        if first_bucket:
            months = [first_bucket.removeprefix("month ")]
        else:
            months = [
                format_hour(record.timestamp)[:7] for record in self.list_recent_records(_FIRST_MONTH_SEARCH_LIMIT)
            ]
        today = date.fromtimestamp(now)
        first_day = min([today, *(date.fromisoformat(f"{month}-01") for month in months)])
        return list_months_between(first_day, today)[-_MAX_SERIES_MONTHS:]

    def _apply_display_names(self, summary: Summary) -> Summary:
        """Replace project directories and the empty client name in `summary` with display names, and return it."""
        totals_by_directory = summary.by_project
        summary.by_project = {}
        for directory, totals in totals_by_directory.items():
            add_to_table(summary.by_project, self.get_project_name(directory), totals)
        if "" in summary.by_client:
            add_to_table(summary.by_client, UNKNOWN_NAME, summary.by_client.pop(""))
        return summary


def build_facets(record: Record, labels: Sequence[BlockLabel]) -> RecordFacets:
    """Return the attributes by which `record` can be found."""
    tools = {label.tool for label in labels if label.tool}
    origin = record.origin
    keywords = "\n".join([record.model, record.purpose, origin.client, origin.project, *tools])
    return RecordFacets(origin.project, record.conversation, tools, record.outcomes, keywords)


def summarize_records(bodies: Iterable[bytes]) -> dict[str, Summary]:
    """Return what the encoded records in `bodies` add to each rollup, by bucket."""
    groups: defaultdict[tuple[str, str], Summary] = defaultdict(Summary)
    for body in bodies:
        record = decode_struct(body, Record)
        groups[format_hour(record.timestamp), record.origin.route].add_summary(Summary.from_record(record))
    buckets: defaultdict[str, Summary] = defaultdict(Summary)
    for (hour, route), summary in groups.items():
        for bucket in list_record_buckets(hour, route):
            buckets[bucket].add_summary(summary)
    return buckets


def merge_summaries(total: Summary, *summaries: Summary) -> Summary:
    """Add `summaries` to `total` in place, and return it."""
    for summary in summaries:
        total.add_summary(summary)
    return total


def load_project_names(store: Store) -> dict[str, str]:
    """Return the display names that the user has set, by directory."""
    names: Any = rawjson.decode_json(store.database.get_meta(_PROJECT_NAMES_META_KEY) or b"{}")
    return msgspec.convert(names, dict[str, str])


def truncate_name(name: str) -> str:
    """Return `name` cut to a fixed length. Names come from requests, and the size of a record must be bounded."""
    return name[:_MAX_NAME_LENGTH]


def _get_path_suffix(directory: str, part_count: int) -> str:
    parts = PurePath(directory).parts[-part_count:]
    return str(PurePath(*parts)) if parts else UNKNOWN_NAME


def _load_quotas(store: Store) -> dict[str, dict[str, QuotaWindow]]:
    body = store.database.get_meta(_QUOTA_META_KEY) or b"{}"
    return msgspec.json.decode(body, type=dict[str, dict[str, QuotaWindow]])


def _decode_record(record_id: int, body: bytes) -> Record:
    record = decode_struct(body, Record)
    record.id = record_id
    return record
