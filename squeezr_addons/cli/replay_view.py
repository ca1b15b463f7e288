"""The report and the diffs of `squeezr replay`. This module loads the whole engine, so only that command imports it."""

import difflib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer
from msgspec.structs import replace
from rich.console import Console
from rich.progress import track
from rich.text import Text

from squeezr_addons.accounting.models import compute_percent
from squeezr_addons.cli.formatting import escape_control_characters, format_usd
from squeezr_addons.cli.output import Section, build_table, print_json, print_sections
from squeezr_addons.compression.markers import format_count
from squeezr_addons.config.loader import load_settings
from squeezr_addons.config.schema import Mode, Settings
from squeezr_addons.errors import SqueezrError
from squeezr_addons.pricing import get_price_table_date
from squeezr_addons.replay import transcripts
from squeezr_addons.replay.billing import Bill
from squeezr_addons.replay.report import (
    UNKNOWN_PROJECT,
    ReplayChange,
    ReplayOptions,
    ReplayReport,
    iter_session_changes,
    plan_transcripts,
    replay_transcripts,
)
from squeezr_addons.replay.simulator import KEEPALIVE_SCENARIO, LONG_TTL_SCENARIO
from squeezr_addons.replay.transcripts import TranscriptSource
from squeezr_addons.system import get_home_directory

_COMPARED_MODES: tuple[Mode, ...] = ("lossless", "normal", "aggressive")
_DIFF_COLORS = {"+": "green", "-": "red", "@": "cyan"}
_MAX_TABLE_ROWS = 10
_MIN_ADVICE_GAIN_PCT = 0.5
_ADVICE_TEMPLATES = {
    KEEPALIVE_SCENARIO: "With an API key, keeping the cache warm would have saved a further {}: set keep_warm.enabled.",
    LONG_TTL_SCENARIO: 'Always using the long cache TTL would have saved a further {}: set prompt_cache.ttl to "1h".',
}
_PROGRAM_BY_CLIENT = {"Claude Code": "claude", "Codex": "codex", "Gemini CLI": "gemini", "OpenCode": "opencode"}

logger = logging.getLogger(__name__)


def load_replay_settings(mode: Mode | None, *, keepalive: bool) -> Settings:
    """Return the user's settings with the command's options applied."""
    settings = load_settings(get_home_directory(), Path.cwd())
    return replace(
        settings,
        compression=replace(settings.compression, mode=mode or settings.compression.mode),
        keep_warm=replace(settings.keep_warm, enabled=keepalive or settings.keep_warm.enabled),
    )


def list_compared_modes(settings: Settings) -> tuple[Mode, ...]:
    return tuple(dict.fromkeys((*_COMPARED_MODES, settings.compression.mode)))


def find_sources(paths: Sequence[Path], options: ReplayOptions) -> list[TranscriptSource]:
    """Return the transcripts in `paths`, or by default the clients' own. Raise SqueezrError if there are none."""
    sources = transcripts.find_transcripts(paths) if paths else transcripts.find_default_transcripts()
    if not sources:
        searched_paths = paths or [directory for directory, _ in transcripts.list_transcript_locations()]
        locations = ", ".join(map(str, searched_paths))
        raise SqueezrError(f"found no transcript in {locations}; `squeezr replay --sample` shows an example")
    if options.since is not None and not paths:
        sources = [source for source in sources if source.modified_at >= options.since]
    # Only its content tells the project of a transcript, so with that filter the limit applies later.
    return sources if options.project else sources[: options.max_transcripts]


def print_replay_report(sources: Sequence[TranscriptSource], options: ReplayOptions, *, as_json: bool) -> None:
    """Replay `sources`, with a progress bar on standard error, and print the savings."""
    report = replay_transcripts(sources, options, _track_progress)
    if not report.sessions:
        raise _build_empty_error(len(sources), report.skipped_files)
    if as_json:
        print_json(report.to_json(options))
        return
    bill = report.bills[options.settings.compression.mode]
    print_sections(
        [
            *_build_summary(report, bill, options),
            *_build_tables(report, bill, options),
            *_build_cache_advice(report, bill),
            *_build_notes(report, bill),
            _build_next_step(report),
        ]
    )


def _track_progress(results: Iterable[Any], description: str, total: int) -> Iterable[Any]:
    stderr = Console(stderr=True)
    return track(results, description, total, console=stderr, transient=True, disable=not stderr.is_terminal)


def _build_empty_error(source_count: int, skipped_files: Sequence[str]) -> SqueezrError:
    if skipped_files and len(skipped_files) == source_count:
        return SqueezrError("\n".join(sorted(skipped_files)))
    return SqueezrError("\n".join(["no model call matches --since and --project", *sorted(skipped_files)]))


def _build_summary(report: ReplayReport, bill: Bill, options: ReplayOptions) -> Iterator[Section]:
    """Yield the headline. `bill` is that of the configured mode."""
    clients = ", ".join(f"{count} {client}" for client, count in report.sessions.most_common())
    sessions = format_count(report.sessions.total(), "session")
    yield f"Replayed {sessions} ({clients}), {format_count(bill.calls, 'model call')}."
    if not bill.direct_usd:
        return
    is_estimate = 2 * bill.estimated_calls > bill.calls
    label = "Without Squeezr:" if is_estimate else "As recorded:"
    estimate_note = f" ({format_count(bill.estimated_calls, 'call')} estimated)" if bill.estimated_calls else ""
    yield f"{label:<17}{format_usd(bill.direct_usd)}{estimate_note}"
    direction = "less" if bill.net_usd >= 0 else "more"
    change = f"{abs(bill.net_pct):.1f}% {direction}"
    details = f"{options.settings.compression.mode} mode, {format_count(bill.compaction_count, 'compaction')}"
    line = f"{'With Squeezr:':<17}{format_usd(bill.direct_usd - bill.net_usd)}, {change} ({details})"
    yield Text(line, "bold green" if bill.net_usd >= 0 else "bold red")
    monthly_usd = report.project_monthly_usd(bill.net_usd)
    if monthly_usd is not None:
        yield f"{'Per month:':<17}about {format_usd(abs(monthly_usd))} {direction}, at the rate of these sessions"


def _build_tables(report: ReplayReport, bill: Bill, options: ReplayOptions) -> Iterator[Section]:
    headings = ("Input tokens saved", "Net", "Of the bill")
    savings = sorted(bill.by_technique.items(), key=lambda item: (-item[1].usd, -item[1].tokens))
    technique_rows = [_build_saving_row(technique, saving.tokens, saving.usd, bill) for technique, saving in savings]
    yield build_table(("Technique", *headings), technique_rows)
    if set(report.bills_by_project) != {UNKNOWN_PROJECT}:
        yield _build_bills_table("Project", report.bills_by_project)
    if len(report.bills_by_client) > 1:
        yield _build_bills_table("Client", report.bills_by_client)

    mode_rows = []
    for mode in options.modes:
        mode_bill = report.bills[mode]
        row = _build_saving_row(mode, mode_bill.tokens_saved, mode_bill.net_usd, mode_bill)
        mode_rows.append((*row, f"{mode_bill.missed_calls:,}"))
    yield build_table(("Mode", *headings, "Expands"), mode_rows)


def _build_saving_row(name: str, tokens: int, usd: float, bill: Bill) -> tuple[str, ...]:
    if not bill.direct_usd:
        return name, f"{tokens:,}", "", ""
    return name, f"{tokens:,}", format_usd(usd), f"{round(compute_percent(usd, bill.direct_usd), 1) + 0.0}%"


def _build_bills_table(heading: str, bills: Mapping[str, Bill]) -> Section:
    """Return a table of the largest `bills`, with one row for the sum of the others."""
    ranked = sorted(bills.items(), key=lambda item: (-item[1].direct_usd, item[0]))
    if len(ranked) > _MAX_TABLE_ROWS:
        remainder = Bill()
        for _, bill in ranked[_MAX_TABLE_ROWS - 1 :]:
            remainder.add_bill(bill)
        ranked[_MAX_TABLE_ROWS - 1 :] = [(f"{len(ranked) - _MAX_TABLE_ROWS + 1} others", remainder)]
    rows = []
    for name, bill in ranked:
        costs = ["", "", ""]
        if bill.direct_usd:
            costs = [format_usd(bill.direct_usd), format_usd(bill.direct_usd - bill.net_usd), f"{bill.net_pct:.1f}%"]
        rows.append((name, f"{bill.calls:,}", *costs))
    return build_table((heading, "Calls", "Without", "With Squeezr", "Saved"), rows)


def _build_cache_advice(report: ReplayReport, bill: Bill) -> Iterator[str]:
    """Yield a sentence for each cache setting that would have saved more than `bill`."""
    for scenario, template in _ADVICE_TEMPLATES.items():
        alternative = report.bills.get(scenario)
        if alternative and alternative.net_pct - bill.net_pct >= _MIN_ADVICE_GAIN_PCT:
            extra_saving = format_usd(alternative.net_usd - bill.net_usd)
            yield template.format(f"{extra_saving} ({alternative.net_pct:.1f}% in all)")


def _build_notes(report: ReplayReport, bill: Bill) -> Iterator[Section]:
    if report.unpriced_models:
        models = ", ".join(sorted(report.unpriced_models))
        yield f"No price is known for {models}: {format_count(bill.unpriced_calls, 'call')} counted in tokens only."
    for path, line_count in sorted(report.corrupt_line_counts.items()):
        yield f"Skipped {format_count(line_count, 'cut or corrupt line')} in {path}."
    for reason in sorted(report.skipped_files):
        yield f"Skipped {reason}."
    notes = [f"The saving is an estimate at list prices of {get_price_table_date()}."]
    if bill.estimated_calls:
        notes.append(f"Usage is estimated for {format_count(bill.estimated_calls, 'call')} with incomplete counts.")
    if report.has_subscription:
        notes.append("For a subscription, dollars are API-equivalent.")
    notes.append("Extra calls are charged after each compaction, and wherever the agent used text that was removed.")
    yield Text(" ".join(notes), "dim")


def _build_next_step(report: ReplayReport) -> Section:
    client, _ = report.sessions.most_common(1)[0]
    program = _PROGRAM_BY_CLIENT.get(client, "claude")
    return Text(f"Next: `squeezr run -- {program}` starts a session through Squeezr.", "bold")


def print_diffs(sources: Sequence[TranscriptSource], options: ReplayOptions) -> None:
    """Print a unified diff of each rewritten block, and log the transcripts and lines that are skipped."""
    skipped_files: list[str] = []
    plans_by_source = plan_transcripts(sources, options, skipped_files)
    if not plans_by_source:
        raise _build_empty_error(len(sources), skipped_files)
    for reason in skipped_files:
        logger.warning("skipped %s", escape_control_characters(reason))
    for source, plans in plans_by_source.items():
        transcript = transcripts.read_transcript(source)
        if transcript.corrupt_line_count:
            corrupt_lines = format_count(transcript.corrupt_line_count, "cut or corrupt line")
            logger.warning("%s: skipped %s", escape_control_characters(str(source)), corrupt_lines)
        sessions = transcript.list_sessions()
        for plan in plans:
            for change in iter_session_changes(sessions[plan.session_index], plan, options):
                _print_diff(source.session_id or source.path.name, change)


def _print_diff(transcript_name: str, change: ReplayChange) -> None:
    savings = ", ".join(f"{technique} {tokens:,}" for technique, tokens in change.saved.items()) or "none"
    lines = difflib.unified_diff(
        change.received.split("\n"),
        change.sent.split("\n") if change.sent else [],
        fromfile=f"{transcript_name}, call {change.call_number}: {change.label}",
        tofile=f"as sent; tokens saved: {savings}",
        lineterm="",
    )
    for line in lines:
        typer.secho(escape_control_characters(line), fg=_DIFF_COLORS.get(line[:1]))
