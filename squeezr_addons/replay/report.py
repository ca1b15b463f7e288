"""Selects the calls to bill, replays them under each mode and cache setting, and sums the results."""

import multiprocessing
import signal
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from msgspec import structs

from squeezr_addons.accounting.models import add_values, compute_percent
from squeezr_addons.compression.tool_calls import classify_call
from squeezr_addons.config.schema import Mode, Settings
from squeezr_addons.conversation.cache_ttl import PauseCounts, count_pauses
from squeezr_addons.conversation.models import Rewrite
from squeezr_addons.pricing import get_price_table_date, get_rates
from squeezr_addons.protocols.models import Block, BlockKind, Usage, compute_identity
from squeezr_addons.replay.billing import (
    Bill,
    DirectCall,
    compute_direct_bill,
    compute_direct_calls,
    get_block_text,
)
from squeezr_addons.replay.formats import RecordedSession
from squeezr_addons.replay.simulator import (
    ACTUAL_SCENARIO,
    KEEPALIVE_SCENARIO,
    LONG_TTL_SCENARIO,
    get_ttl_options,
    simulate_session,
)
from squeezr_addons.replay.transcripts import TranscriptError, TranscriptSource, read_transcript

type ProgressTracker = Callable[[Iterable[Any], str, int], Iterable[Any]]
"""Returns the given results. Its other arguments are a description of the work and the number of results."""

UNKNOWN_PROJECT = "(unknown)"

# Starting a worker process takes about as long as replaying this many bytes.
_MIN_PARALLEL_BYTES = 1 << 20
_MAX_WORKERS = 8
# The proxy halves its pause counts at this many conversations.
_MAX_REMEMBERED_SESSIONS = 200
# A smaller timestamp is relative to the start of its session.
_MIN_EPOCH_SECONDS = 10**9
_SECONDS_PER_DAY = 86_400
_DAYS_PER_MONTH = 30
_MIN_PROJECTION_DAYS = 1


@dataclass(frozen=True, slots=True)
class ReplayOptions:
    settings: Settings
    """Their mode and cache settings determine the report's main result."""
    modes: tuple[Mode, ...]
    model: str = ""
    prefix_tokens: int | None = None
    should_compact: bool = True
    since: float | None = None
    """Calls before this time, in epoch seconds, are not billed."""
    project: str = ""
    """A directory, or its last components."""
    max_transcripts: int | None = None

    def build_settings(self, mode: Mode) -> Settings:
        """Return the settings for `mode`, with the rules enabled and without AI compression, which calls a model."""
        compression = structs.replace(
            self.settings.compression,
            mode=mode,
            disabled=False,
            dry_run=False,
            ai_compression=False,
            compress_conversation=self.should_compact and self.settings.compression.compress_conversation,
        )
        return structs.replace(self.settings, compression=compression)

    @property
    def alternatives(self) -> tuple[str, ...]:
        """The cache scenarios that the configured mode is compared with."""
        return () if self.settings.keep_warm.enabled else (KEEPALIVE_SCENARIO, LONG_TTL_SCENARIO)


@dataclass(slots=True)
class ReplayReport:
    sessions: Counter[str] = field(default_factory=Counter)
    """The number of sessions, by client."""
    corrupt_line_counts: Counter[str] = field(default_factory=Counter)
    """By file."""
    skipped_files: list[str] = field(default_factory=list)
    unpriced_models: set[str] = field(default_factory=set)
    has_subscription: bool = False
    timestamps: list[float] = field(default_factory=list)
    """The times of the first and the last billed call of each session."""
    bills: defaultdict[str, Bill] = field(default_factory=lambda: defaultdict(Bill))
    """One bill per mode, and one per alternative cache setting in the configured mode."""
    bills_by_client: defaultdict[str, Bill] = field(default_factory=lambda: defaultdict(Bill))
    bills_by_project: defaultdict[str, Bill] = field(default_factory=lambda: defaultdict(Bill))

    @property
    def day_count(self) -> float | None:
        """The time from the first to the last call, or None if a transcript has no dates."""
        if min(self.timestamps) < _MIN_EPOCH_SECONDS:
            return None
        return (max(self.timestamps) - min(self.timestamps)) / _SECONDS_PER_DAY

    def project_monthly_usd(self, usd: float) -> float | None:
        """Return `usd` scaled to 30 days, or None if the replayed period is unknown or too short."""
        day_count = self.day_count
        if day_count is None or day_count < _MIN_PROJECTION_DAYS:
            return None
        # The period ends with a working day whose night it lacks.
        return usd * _DAYS_PER_MONTH / (int(day_count + 0.5) + 1)

    def add_report(self, other: "ReplayReport") -> None:
        self.sessions += other.sessions
        self.corrupt_line_counts += other.corrupt_line_counts
        self.skipped_files += other.skipped_files
        self.unpriced_models |= other.unpriced_models
        self.has_subscription |= other.has_subscription
        self.timestamps += other.timestamps
        for bills, other_bills in (
            (self.bills, other.bills),
            (self.bills_by_client, other.bills_by_client),
            (self.bills_by_project, other.bills_by_project),
        ):
            for name, bill in other_bills.items():
                bills[name].add_bill(bill)

    def to_json(self, options: ReplayOptions) -> dict[str, Any]:
        mode = options.settings.compression.mode
        bill = self.bills[mode]
        monthly_usd = self.project_monthly_usd(bill.net_usd) if bill.direct_usd else None
        return {
            **_serialize_bill(bill),
            "mode": mode,
            "sessions": self.sessions.total(),
            "monthly_saved_usd": None if monthly_usd is None else round(monthly_usd, 2),
            "by_client": dict(sorted(self.sessions.items())),
            "bill_by_client": _serialize_bills(self.bills_by_client),
            "by_project": _serialize_bills(self.bills_by_project),
            "by_mode": {name: _serialize_bill(self.bills[name]) for name in options.modes},
            "what_if": {name: _serialize_bill(self.bills[name]) for name in options.alternatives},
            "damaged_lines": self.corrupt_line_counts.total(),
            "damaged_files": dict(sorted(self.corrupt_line_counts.items())),
            "skipped_files": sorted(self.skipped_files),
            "unpriced_models": sorted(self.unpriced_models),
            "prices_as_of": str(get_price_table_date()),
        }


class ReplayChange(NamedTuple):
    """A block that a replay rewrote, as received and as sent."""

    call_number: int
    label: str
    saved: dict[str, int]
    """Saved tokens, by technique."""
    received: str
    sent: str


class SessionPlan(NamedTuple):
    """What the replay of one session needs to know about the other sessions."""

    session_index: int
    first_call_index: int
    """Earlier calls are replayed but not billed: they are copies, or precede `ReplayOptions.since`."""
    earlier_pauses: PauseCounts


class _ReplayTask(NamedTuple):
    source: TranscriptSource
    plans: list[SessionPlan]
    modes: tuple[Mode, ...]


class _SessionOutline(NamedTuple):
    source: TranscriptSource
    session_index: int
    timestamps: list[float]
    call_keys: list[bytes]
    workload: str
    ttl_options: tuple[int, int] | None


def replay_transcripts(
    sources: Sequence[TranscriptSource], options: ReplayOptions, track_progress: ProgressTracker
) -> ReplayReport:
    """Return the sum of the sessions in `sources` that `options` selects."""
    report = ReplayReport()
    with _open_worker_pool(sources, len(sources) * len(options.modes)) as map_in_order:
        outlines = track_progress(
            map_in_order(partial(_outline_sessions, options=options), sources), "Reading", len(sources)
        )
        plans = _plan_sessions(outlines, options, report.skipped_files)
        # With few transcripts, only separate tasks for the modes keep the workers busy.
        mode_groups = [(mode,) for mode in options.modes] if len(plans) < _MAX_WORKERS else [options.modes]
        tasks = [_ReplayTask(source, plans[source], modes) for source in plans for modes in mode_groups]
        reports = map_in_order(partial(_run_task, options=options), tasks)
        for source_report in track_progress(reports, "Replaying", len(tasks)):
            report.add_report(source_report)
    return report


def plan_transcripts(
    sources: Sequence[TranscriptSource], options: ReplayOptions, skipped_files: list[str]
) -> dict[TranscriptSource, list[SessionPlan]]:
    """Return the sessions in `sources` that `options` selects, and add each unreadable source to `skipped_files`."""
    return _plan_sessions((_outline_sessions(source, options) for source in sources), options, skipped_files)


def iter_session_changes(session: RecordedSession, plan: SessionPlan, options: ReplayOptions) -> Iterator[ReplayChange]:
    """Yield a change each time that a block of `session` gets a different rewrite."""
    calls = compute_direct_calls(session, options.model, options.prefix_tokens)
    settings = options.build_settings(options.settings.compression.mode)
    reported_rewrites: dict[int, Rewrite | None] = {}
    for call_index, (turn, _) in enumerate(simulate_session(session, calls, settings, plan.earlier_pauses)):
        history = turn.history
        start = 0 if history.new_compaction else history.stored_block_count
        for index in range(start, len(history.blocks)):
            rewrite = history.rewrites[index]
            if rewrite is reported_rewrites.get(index):
                continue
            reported_rewrites[index] = rewrite
            if call_index < plan.first_call_index:
                continue
            label = _find_call_label(history.blocks, index)
            received = get_block_text(history.blocks[index])
            if rewrite:
                yield ReplayChange(call_index + 1, label, rewrite.saved_tokens, received, "\n".join(rewrite.texts))
            else:
                yield ReplayChange(call_index + 1, label, {}, received, received)


def _find_call_label(blocks: Sequence[Block], index: int) -> str:
    """Return the label of the tool call to which `blocks[index]` belongs, or "response" if there is none."""
    for block in reversed(blocks[: index + 1]):
        if block.kind is BlockKind.CALL and block.call_id == blocks[index].call_id:
            label = classify_call(block.name, block.arguments).label
            return f"input of {label}" if block is blocks[index] else label
    return "response"


@contextmanager
def _open_worker_pool(sources: Sequence[TranscriptSource], task_count: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield a `map` function, which uses processes only if `sources` are large enough."""
    paths = {source.path for source in sources}
    if task_count < 2 or sum(path.stat().st_size for path in paths) < _MIN_PARALLEL_BYTES:
        yield map
        return
    worker_count = min(task_count, multiprocessing.cpu_count(), _MAX_WORKERS)
    context = multiprocessing.get_context("spawn")
    with context.Pool(worker_count, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN)) as pool:
        yield pool.imap


def _outline_sessions(source: TranscriptSource, options: ReplayOptions) -> list[_SessionOutline] | str:
    """Return the outlines of the selected project's sessions in `source`, or the reason that it is skipped."""
    try:
        sessions = read_transcript(source).list_sessions()
    except TranscriptError as error:
        return str(error)
    if options.since is not None and sessions[-1].calls[-1].timestamp < _MIN_EPOCH_SECONDS:
        return f"{source}: has no dates, which --since needs"
    if options.project and not sessions[0].project:
        return f"{source}: names no directory, which --project needs"
    if options.project and not _is_in_project(sessions[0].project, options.project):
        return []
    return [
        _SessionOutline(
            source,
            index,
            [call.timestamp for call in session.calls],
            _compute_call_keys(session),
            session.workload,
            get_ttl_options(session, options.model or session.calls[0].model),
        )
        for index, session in enumerate(sessions)
    ]


def _is_in_project(directory: str, project: str) -> bool:
    """Return True if `directory` is in the directory `project`, or ends with the components of `project`."""
    recorded_path = PurePosixPath(directory.replace("\\", "/"))
    parts = PurePosixPath(project.replace("\\", "/")).parts
    if parts and recorded_path.parts[-len(parts) :] == parts:
        return True
    path = Path(project).expanduser()
    return recorded_path.is_relative_to(path.absolute()) or recorded_path.is_relative_to(path.resolve())


def _compute_call_keys(session: RecordedSession) -> list[bytes]:
    """Return a digest of each call and all calls before it. A copy of `session` has the same digests."""
    keys = []
    digest = b""
    has_call_id = False
    for call in session.calls:
        contents = [(block.texts, block.call_id, block.arguments) for block in call.new_blocks + call.response]
        digest = compute_identity(digest.hex(), contents)
        has_call_id |= any(block.call_id for block in call.response)
        # Two sessions can have the same text. Until there is a tool call id, the timestamp distinguishes them.
        keys.append(digest if has_call_id else compute_identity(digest.hex(), call.timestamp))
    return keys


def _plan_sessions(
    results: Iterable[list[_SessionOutline] | str], options: ReplayOptions, skipped_files: list[str]
) -> dict[TranscriptSource, list[SessionPlan]]:
    """Return a plan for each session that has calls to bill, and add the reasons in `results` to `skipped_files`.

    A forked or resumed session starts with a copy of calls that were billed only once. Pause counts depend only on
    timestamps, so each session gets those of the earlier ones without waiting for their replay.
    """
    outlines_by_source = []
    for result in results:
        if isinstance(result, str):
            skipped_files.append(result)
        elif result:
            outlines_by_source.append(result)
    outlines = [outline for group in outlines_by_source[: options.max_transcripts] for outline in group]
    outlines.sort(key=lambda outline: (outline.timestamps[0], outline.source, outline.session_index))

    plans: dict[TranscriptSource, list[SessionPlan]] = {}
    seen_keys: set[bytes] = set()
    pauses_by_kind: defaultdict[object, deque[PauseCounts]] = defaultdict(
        lambda: deque(maxlen=_MAX_REMEMBERED_SESSIONS)
    )
    for outline in outlines:
        copied_count = max((count for count, key in enumerate(outline.call_keys, 1) if key in seen_keys), default=0)
        seen_keys.update(outline.call_keys)
        if copied_count == len(outline.call_keys):
            continue
        earlier_pauses = pauses_by_kind[outline.workload, outline.ttl_options]
        first_index = max(copied_count, sum(timestamp < (options.since or 0) for timestamp in outline.timestamps))
        if first_index < len(outline.timestamps):
            plan = SessionPlan(outline.session_index, first_index, reduce(add_values, earlier_pauses, PauseCounts()))
            plans.setdefault(outline.source, []).append(plan)
        if outline.ttl_options:
            earlier_pauses.append(count_pauses(outline.timestamps[copied_count:], outline.ttl_options))
    return plans


def _run_task(task: _ReplayTask, options: ReplayOptions) -> ReplayReport:
    """Return the bills of `task`. Only the task with the configured mode reports the counts."""
    has_main_mode = options.settings.compression.mode in task.modes
    try:
        transcript = read_transcript(task.source)
    except TranscriptError as error:  # the client has moved or deleted it since the first pass
        return ReplayReport(skipped_files=[str(error)] if has_main_mode else [])
    report = ReplayReport()
    if has_main_mode and transcript.corrupt_line_count:
        report.corrupt_line_counts[str(task.source)] = transcript.corrupt_line_count
    sessions = transcript.list_sessions()
    for plan in task.plans:
        if plan.session_index < len(sessions):
            report.add_report(_replay_session(sessions[plan.session_index], plan, task.modes, options))
    return report


def _replay_session(
    session: RecordedSession, plan: SessionPlan, modes: Sequence[Mode], options: ReplayOptions
) -> ReplayReport:
    calls = compute_direct_calls(session, options.model, options.prefix_tokens)
    billed_calls = session.calls[plan.first_call_index :]
    start_time = billed_calls[0].timestamp if plan.first_call_index else options.since or 0
    abandoned_calls = [call for call in session.abandoned_calls if call.timestamp >= start_time]
    abandoned_bill = Bill()
    for call in abandoned_calls:
        usage = call.usage or _find_nearest_usage(calls, call.timestamp)
        abandoned_bill.add_bill(compute_direct_bill(call, options.model or call.model, options.settings, usage))
        abandoned_bill.estimated_calls += call.usage is None

    report = ReplayReport()
    main_mode = options.settings.compression.mode
    for mode in modes:
        alternatives = options.alternatives if mode == main_mode else ()
        results = simulate_session(session, calls, options.build_settings(mode), plan.earlier_pauses, alternatives)
        for _, bills in islice(results, plan.first_call_index, None):
            for scenario, bill in bills.items():
                report.bills[mode if scenario == ACTUAL_SCENARIO else scenario].add_bill(bill)
    for bill in report.bills.values():
        bill.add_bill(abandoned_bill)
    if main_mode not in modes:
        return report

    report.sessions[session.client] = 1
    report.has_subscription = session.is_subscription
    report.timestamps = [billed_calls[0].timestamp, billed_calls[-1].timestamp]
    report.bills_by_client[session.client] = report.bills[main_mode]
    report.bills_by_project[session.project or UNKNOWN_PROJECT] = report.bills[main_mode]
    for model in {options.model or call.model for call in (*billed_calls, *abandoned_calls)}:
        if get_rates(model, options.settings.prices) is None:
            report.unpriced_models.add(model or "(none named)")
    return report


def _find_nearest_usage(calls: Sequence[DirectCall], timestamp: float) -> Usage:
    """Return the usage of the call that is closest to `timestamp`."""
    return min(calls, key=lambda call: abs(call.recorded.timestamp - timestamp)).usage


def _serialize_bills(bills: dict[str, Bill]) -> dict[str, Any]:
    return {name: _serialize_bill(bill) for name, bill in sorted(bills.items())}


def _serialize_bill(bill: Bill) -> dict[str, Any]:
    def compute_bill_percent(usd: float) -> float | None:
        return round(compute_percent(usd, bill.direct_usd), 2) if bill.direct_usd else None

    def round_usd(usd: float) -> float | None:
        return round(usd, 4) if bill.unpriced_calls < bill.calls else None

    savings = sorted(bill.by_technique.items(), key=lambda item: -item[1].usd)
    return {
        "net_bill_saved_pct": compute_bill_percent(bill.net_usd),
        "net_bill_saved_pct_if_closed": compute_bill_percent(bill.net_usd_if_closed),
        "net_saved_usd": round_usd(bill.net_usd),
        "direct_usd": round_usd(bill.direct_usd),
        "with_squeezr_usd": round_usd(bill.direct_usd - bill.net_usd),
        "tokens_saved_pct": round(compute_percent(bill.tokens_saved, bill.direct_tokens), 2),
        "tokens_saved": bill.tokens_saved,
        "calls": bill.calls,
        "unpriced_calls": bill.unpriced_calls,
        "estimated_calls": bill.estimated_calls,
        "missed_calls": bill.missed_calls,
        "compactions": bill.compaction_count,
        "folds": bill.compaction_count,
        "by_technique": {
            technique: {
                "tokens": saving.tokens,
                "usd": round_usd(saving.usd),
                "bill_pct": compute_bill_percent(saving.usd),
            }
            for technique, saving in savings
        },
    }
