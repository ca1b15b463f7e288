"""JSON reports for the dashboard and `squeezr top`. They serialize statistics and settings, and compute nothing."""

from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from squeezr_addons import __version__
from squeezr_addons.accounting import conversations
from squeezr_addons.accounting.conversations import Conversation
from squeezr_addons.accounting.definition_usage import list_unused_definitions
from squeezr_addons.accounting.models import Period, Record, add_values, serialize_record
from squeezr_addons.accounting.savings import MISS_REMEDIES, get_cache_advice
from squeezr_addons.accounting.usage_store import BlockChange, UsageStatistics
from squeezr_addons.ai.rate_limits import AiStatus, get_ai_status
from squeezr_addons.config.schema import Settings
from squeezr_addons.conversation.models import Policy
from squeezr_addons.service.runtime import read_runtime
from squeezr_addons.store.store import Store
from squeezr_addons.store.usage_tables import SearchFilter

type Report = dict[str, Any]

MAX_TEXT_CHARS = 200_000
_TODAY = Period("day")
_LATEST_REQUEST_COUNT = 5
_CARRIED_PAGE_SIZE = 25
_CONTEXT_LINE_COUNT = 20
_INTERNAL_RECORD_FIELDS = ("origin", "places", "follows", "new_choices", "conversation")
_MAX_CHART_CALLS = 5000


def build_stats_report(store: Store) -> Report:
    statistics = UsageStatistics(store)
    last_call = statistics.get_last_call()
    return {
        "today": _serialize_period(statistics, _TODAY, store.clock()),
        "session": statistics.get_summary(Period("session")).totals.to_json(),
        "all_time": statistics.get_summary(Period("all")).totals.to_json(),
        "last_request": last_call and _serialize_record(statistics, last_call),
        "latest": build_request_list(store, _LATEST_REQUEST_COUNT),
        "generation": store.retention.get_generation(),
    }


def build_history_report(store: Store, period: Period) -> Report:
    return _serialize_period(UsageStatistics(store), period, store.clock())


def build_request_list(store: Store, limit: int, before_id: int | None = None) -> list[Report]:
    """Return the newest `limit` records, or the newest of those older than `before_id`."""
    statistics = UsageStatistics(store)
    return [_serialize_record(statistics, record) for record in statistics.list_recent_records(limit, before_id)]


def build_request_report(store: Store, record_id: int) -> Report | None:
    statistics = UsageStatistics(store)
    record = statistics.get_record(record_id)
    if record is None:
        return None
    return _serialize_labelled_record(statistics, record)


def build_changes_report(store: Store, record_id: int) -> list[Report] | None:
    """Return the blocks first rewritten in request `record_id`. They contain conversation text."""
    statistics = UsageStatistics(store)
    record = statistics.get_record(record_id)
    if record is None:
        return None
    return [_serialize_change(change) for change in statistics.list_new_changes(record)]


def build_carried_report(store: Store, record_id: int, offset: int) -> Report | None:
    """Return a page of the earlier rewrites in request `record_id`, from `offset`. They contain conversation text."""
    statistics = UsageStatistics(store)
    record = statistics.get_record(record_id)
    if record is None:
        return None
    changes, total_count = statistics.list_carried_changes(record, slice(offset, offset + _CARRIED_PAGE_SIZE))
    return {"changes": [_serialize_change(change) for change in changes], "total": total_count}


def build_search_report(store: Store, search: SearchFilter, project: str, limit: int, before_id: int | None) -> Report:
    """Return the newest records that match `search` and the display name `project`, with their blocks' labels."""
    statistics = UsageStatistics(store)
    if project:
        directories = tuple(directory for directory, name in statistics.project_names.items() if name == project)
        search = search._replace(projects=directories)
    records = statistics.search_records(search, limit, before_id)
    for record in records:
        record.conversation = record.conversation or search.conversation  # a record of store format 1 has none
    return {"requests": [_serialize_labelled_record(statistics, record) for record in records]}


def build_filters_report(store: Store) -> Report:
    """Return the values that the `project` and `tool` filters of a search can match, sorted."""
    project_names = set(UsageStatistics(store).project_names.values())
    return {"projects": sorted(project_names), "tools": store.search.list_tools()}


def build_compaction_report(store: Store, record_id: int) -> Report | None:
    """Return the compaction of request `record_id` with what it removed, or None if that request has none."""
    statistics = UsageStatistics(store)
    record = statistics.get_record(record_id)
    if record is None or record.compaction is None:
        return None
    compaction = statistics.load_compaction(record)
    rewrites = [rewrite for _, rewrite in sorted(compaction.rewrites.items()) if rewrite] if compaction else []
    indexes = [
        {"id": rewrite.index_id, "call_count": rewrite.call_count, "text": rewrite.texts[0]}
        for rewrite in rewrites
        if rewrite.call_count
    ]
    return _serialize_compaction(record) | {"is_stored": compaction is not None, "indexes": indexes}


def build_conversation_list(store: Store, limit: int, before_id: int | None = None) -> list[Report]:
    """Return the conversations whose last record id is less than `before_id`, latest first. Titles are user text."""
    statistics = UsageStatistics(store)
    latest = conversations.list_conversations(store, limit, before_id)
    return [_serialize_conversation(store, statistics, conversation) for conversation in latest]


def build_conversation_report(store: Store, conversation: Conversation) -> Report:
    """Return `conversation` with its calls and compactions, oldest first."""
    statistics = UsageStatistics(store)
    records = statistics.search_records(SearchFilter(conversation=conversation.id), _MAX_CHART_CALLS)[::-1]
    calls = [
        {
            "id": record.id,
            "at": record.timestamp,
            "tokens_before": record.tokens_before,
            "tokens_after": record.tokens_after,
            "usd": record.usd,
            "saved_usd": None if record.usd is None else record.saved_usd,
            "outcomes": record.outcomes,
            "miss": msgspec.to_builtins(record.miss),
        }
        for record in records
    ]
    compactions = [_serialize_compaction(record) for record in records if record.compaction]
    return _serialize_conversation(store, statistics, conversation) | {"calls": calls, "compactions": compactions}


def build_quota_report(store: Store) -> list[Report]:
    return [
        {
            "client": client,
            "window": name,
            "used_pct": window.used_pct,
            "saved_pct": window.saved_pct,
            "resets_at": window.resets_at,
            "reported_at": window.reported_at,
        }
        for client, name, window in UsageStatistics(store).list_quota_windows()
    ]


def build_unused_report(store: Store) -> list[Report]:
    return [msgspec.to_builtins(definition) for definition in list_unused_definitions(store)]


def _serialize_compaction(record: Record) -> Report:
    return {"request": record.id, "at": record.timestamp, **msgspec.to_builtins(record.compaction)}


def _serialize_conversation(store: Store, statistics: UsageStatistics, conversation: Conversation) -> Report:
    subagents = conversations.list_subagents(store, conversation)
    combined_totals = conversation.totals
    for subagent in subagents:
        combined_totals = add_values(combined_totals, subagent.totals)
    titles = [label.text for label in statistics.list_labels(conversation.first_record_id) if not label.tool]
    return {
        "id": conversation.id,
        "title": titles[0] if titles else None,
        "project": statistics.get_project_name(conversation.origin.project),
        "client": conversation.origin.client,
        "model": conversation.model,
        "is_subagent": conversation.origin.is_subagent,
        "started_at": conversation.started_at,
        "last_at": conversation.last_at or conversation.started_at,
        "last_request": conversation.last_record_id,
        "prompt_tokens": conversation.prompt_tokens,
        "totals": conversation.totals.to_json(),
        "totals_with_subagents": combined_totals.to_json(),
        "subagents": [_serialize_conversation(store, statistics, subagent) for subagent in subagents],
        "cache": {
            "ttl_seconds": conversation.cache_ttl_seconds,
            "seconds_left": conversations.get_cache_seconds_left(store, conversation),
            "warm_usd": conversation.warm_usd,
            "cold_usd": conversation.cold_usd,
        },
        "compaction_enabled": conversations.is_compaction_enabled(store, conversation),
    }


def build_config_report(home: Path, store: Store, settings: Settings) -> Report:
    """Return the effective settings and the state of the proxy process. The report contains no secrets."""
    overrides = store.overrides.get_overrides()
    runtime = read_runtime(home)
    ai_status = get_ai_status(store, settings)
    port = runtime.port if runtime else settings.proxy.port
    problems = []
    if runtime and runtime.problems:
        problems.append("The proxy's self-test failed. `squeezr status` says why.")
    if ai_status.is_enabled and ai_status.backend_error:
        problems.append(f"AI compression is on, but {ai_status.backend_error}")
    return {
        "mode": overrides.mode or settings.compression.mode,
        "mode_overridden": overrides.mode is not None,
        "configured_mode": settings.compression.mode,
        "bypass": overrides.bypass,
        "paused": Policy(settings, overrides.bypass).pause_reason,
        "native_compact": overrides.native_compact,
        "ai_compression": ai_status.is_enabled,
        "ai_backend": ai_status.backend,
        "breaker": _serialize_breaker(ai_status),
        "governor": ai_status.governor,
        "version": __version__,
        "started": runtime and runtime.started,
        "port": port,
        "mitm_port": runtime and runtime.mitm_port,
        "base_urls": _build_base_urls(f"http://127.0.0.1:{port}"),
        "problems": problems,
    }


def _serialize_period(statistics: UsageStatistics, period: Period, now: float) -> Report:
    summary = statistics.get_summary(period)
    series = [{"label": point.label, **point.totals.to_json()} for point in statistics.get_series(period)]
    return {
        "label": period.format_label(now),
        **summary.to_json(),
        "advice": get_cache_advice(summary),
        "remedies": MISS_REMEDIES,
        "series": series,
    }


def _serialize_record(statistics: UsageStatistics, record: Record) -> Report:
    """Return `record` as JSON, without its directory, route and prefix hashes."""
    fields = serialize_record(record)
    for name in _INTERNAL_RECORD_FIELDS:
        del fields[name]
    return fields | {"client": record.origin.client, "project": statistics.get_project_name(record.origin.project)}


def _serialize_labelled_record(statistics: UsageStatistics, record: Record) -> Report:
    """Return `record` as JSON, with its conversation's id and the command or path of each new block."""
    blocks = [{"tool": label.tool, "label": label.text} for label in statistics.list_labels(record.id)]
    return _serialize_record(statistics, record) | {"conversation": record.conversation or None, "blocks": blocks}


def _serialize_change(change: BlockChange) -> Report:
    received = change.received
    if len(received) > MAX_TEXT_CHARS:
        received = _collapse_removed_lines(received, change.sent)[:MAX_TEXT_CHARS]
    sent = change.sent[:MAX_TEXT_CHARS]
    is_truncated = received != change.received or sent != change.sent
    return change._asdict() | {"received": received, "sent": sent, "cut": is_truncated}


def _collapse_removed_lines(received: str, sent: str) -> str:
    """Return `received` with a note for the middle of each long run of lines that `sent` lacks, so a diff is valid."""
    sent_lines = set(sent.split("\n"))
    lines = []
    for is_kept, group in groupby(received.split("\n"), sent_lines.__contains__):
        run = list(group)
        hidden_count = len(run) - 2 * _CONTEXT_LINE_COUNT
        if not is_kept and hidden_count > 1:
            run[_CONTEXT_LINE_COUNT:-_CONTEXT_LINE_COUNT] = [f"[{hidden_count:,} more removed lines are not shown]"]
        lines += run
    return "\n".join(lines)


def _serialize_breaker(ai_status: AiStatus) -> Report:
    return {"state": ai_status.breaker, "failures": ai_status.failure_count, "seconds_left": ai_status.breaker_seconds}


def _build_base_urls(origin: str) -> dict[str, str]:
    return {"ANTHROPIC_BASE_URL": origin, "OPENAI_BASE_URL": f"{origin}/v1", "GOOGLE_GEMINI_BASE_URL": origin}
