"""Commands that report usage and savings: `gain`, `replay`, `resume` and `top`."""

import re
import time
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from squeezr_addons.accounting.models import Cost, Period, PeriodUnit, Saving, Summary, Totals
from squeezr_addons.cli.formatting import format_cache_state, format_quota, format_usd
from squeezr_addons.cli.output import Section, build_table, print_json, print_lines, print_sections
from squeezr_addons.config.schema import Mode
from squeezr_addons.errors import SqueezrError
from squeezr_addons.pricing import get_price_table_date
from squeezr_addons.system import get_home_directory

if TYPE_CHECKING:
    from rich.table import Table

_PERIOD_LABELS = {
    "day": "Today",
    "week": "This week",
    "month": "This month",
    "all": "All time",
    "session": "This session",
}

_ROW_COUNT = 5
_DETAIL_ROW_COUNT = 20

_DURATION = re.compile(r"(\d{1,5}) ?([hdw])", re.IGNORECASE)
_SECONDS_BY_UNIT = {"h": 3600, "d": 86_400, "w": 7 * 86_400}
_DEFAULT_TRANSCRIPT_COUNT = 50

app = typer.Typer()


@app.command("gain")
def show_savings(
    session: Annotated[bool, typer.Option("--session", help="Only since the proxy last started.")] = False,
    details: Annotated[bool, typer.Option("--details", help="Also by tool, model, client and project.")] = False,
    reset: Annotated[bool, typer.Option("--reset", help="Clear the statistics. The rewrite log stays.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print all statistics as JSON.")] = False,
) -> None:
    """Show what Squeezr has saved, net of what it cost."""
    from squeezr_addons.accounting.usage_store import UsageStatistics, UsageStore
    from squeezr_addons.store.store import Store
    from squeezr_addons.web.reports import build_conversation_list, build_quota_report, build_unused_report

    store = Store(get_home_directory())
    if reset:
        UsageStore(store).reset_statistics()
        typer.echo("The statistics are reset. The rewrite log and the stored originals are unchanged.", err=as_json)
        if not as_json:
            return
    units: tuple[PeriodUnit, ...] = ("session",) if session else ("day", "week", "month", "all")
    summaries = {unit: UsageStatistics(store).get_summary(Period(unit)) for unit in units}
    extras = {
        "conversations": build_conversation_list(store, _DETAIL_ROW_COUNT if details or as_json else _ROW_COUNT),
        "quota": build_quota_report(store),
        "unused": build_unused_report(store),
    }
    if as_json:
        reports = {unit: summary.to_json() for unit, summary in summaries.items()}
        print_json({"prices_as_of": str(get_price_table_date())} | reports | extras)
    else:
        print_sections(_build_savings_report(summaries, extras, include_details=details))


@app.command("replay")
def show_replay(
    paths: Annotated[
        list[Path] | None, typer.Argument(help="Transcripts or directories. By default, your clients' own.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the statistics as JSON.")] = False,
    diff: Annotated[bool, typer.Option("--diff", help="Show what the model would have seen.")] = False,
    sample: Annotated[bool, typer.Option("--sample", help="Replay the sample that comes with Squeezr.")] = False,
    since: Annotated[
        str | None, typer.Option(help="Only calls since a date, as in 2027-01-31, or in the last 12h, 7d or 4w.")
    ] = None,
    project: Annotated[str, typer.Option(help="Only sessions in this directory, given by its path or name.")] = "",
    model: Annotated[str, typer.Option(help="Price every call as this model.")] = "",
    prefix_tokens: Annotated[
        int | None,
        typer.Option(min=0, max=10**7, help="Ignore the recorded usage, and assume a system prompt of this size."),
    ] = None,
    compaction: Annotated[
        bool, typer.Option("--compaction/--no-compaction", "--fold/--no-fold", help="Compact old history.")
    ] = True,
    keep_warm: Annotated[bool, typer.Option("--keep-warm", help="Simulate keepalive requests.")] = False,
    mode: Annotated[Mode | None, typer.Option(case_sensitive=False, help="Replay this mode only.")] = None,
    latest: Annotated[
        int | None,
        typer.Option(
            min=1, help="How many of your clients' newest transcripts to take: 50, or with --since or --project all."
        ),
    ] = None,
) -> None:
    """Estimate what Squeezr would have saved on your past sessions. Needs no key and no network."""
    from squeezr_addons.cli import replay_view
    from squeezr_addons.replay.report import ReplayOptions
    from squeezr_addons.replay.transcripts import SAMPLE_TRANSCRIPT_PATH

    if diff and as_json:
        raise typer.BadParameter("--diff prints text, so it cannot go with --json")
    paths = list(paths or ())
    if sample:
        paths.append(SAMPLE_TRANSCRIPT_PATH)
    if paths:
        latest = None
    elif latest is None and since is None and not project:
        latest = _DEFAULT_TRANSCRIPT_COUNT
    settings = replay_view.load_replay_settings(mode, keepalive=keep_warm)
    options = ReplayOptions(
        settings,
        modes=(mode,) if mode else replay_view.list_compared_modes(settings),
        model=model,
        prefix_tokens=prefix_tokens,
        should_compact=compaction,
        since=None if since is None else _parse_since(since),
        project=project,
        max_transcripts=latest,
    )
    sources = replay_view.find_sources(paths, options)
    if diff:
        replay_view.print_diffs(sources, options)
    else:
        replay_view.print_replay_report(sources, options, as_json=as_json)


@app.command("resume")
def show_last_session() -> None:
    """Summarize this project's last conversation in about 200 tokens. No model is called."""
    from squeezr_addons.accounting.session_notes import describe_last_session
    from squeezr_addons.store.store import Store

    description = describe_last_session(Store(get_home_directory()), Path.cwd())
    if description is None:
        raise SqueezrError(f"no conversation in {Path.cwd()} is stored; `squeezr run -- claude` starts one")
    print_lines(description)


@app.command("top")
def show_terminal_dashboard(
    once: Annotated[bool, typer.Option("--once", help="Print one frame and exit. The default in a pipe.")] = False,
) -> None:
    """Show today's savings live in the terminal, until Ctrl-C."""
    from squeezr_addons.cli.top import run_dashboard

    run_dashboard(get_home_directory(), once=once)


def _build_savings_report(
    summaries: Mapping[PeriodUnit, Summary], extras: Mapping[str, list[dict[str, Any]]], *, include_details: bool
) -> list[Section]:
    """Return the output of `gain`: the totals of all `summaries`, then a breakdown of the last one."""
    last_unit, last_summary = list(summaries.items())[-1]
    if last_summary.totals == Totals():
        time_range = "since the proxy started" if last_unit == "session" else "yet"
        return [
            f"Nothing has been recorded {time_range}."
            " `squeezr run -- claude` starts a session, and `squeezr replay` shows what past ones would have saved."
        ]
    totals_by_period = {_PERIOD_LABELS[unit]: summary.totals for unit, summary in summaries.items()}
    tables = list(_build_breakdown_tables(last_summary))
    if include_details:
        tables.extend(_build_detail_tables(last_summary))
    tables.append(_build_conversation_table(extras["conversations"]))
    unused = extras["unused"] if include_details else extras["unused"][:_ROW_COUNT]
    tables.append(_build_unused_table(unused))
    return [
        _build_totals_table("", totals_by_period),
        *(table for table in tables if table.rows),
        *map(format_quota, extras["quota"]),
        *_build_savings_notes(last_summary),
    ]


def _build_breakdown_tables(summary: Summary) -> Iterator["Table"]:
    yield _build_savings_table("Technique", summary.by_technique)
    yield _build_costs_table("Squeezr's own spend", "Calls", summary.spend)
    yield _build_costs_table("Reason for compaction", "Compactions", summary.compactions)
    yield _build_costs_table("Cause of cache miss", "Misses", summary.misses)


def _build_conversation_table(conversations: list[dict[str, Any]]) -> "Table":
    rows = []
    for conversation in conversations:
        totals = conversation["totals_with_subagents"]
        cache = conversation["cache"]
        start = time.strftime("%m-%d %H:%M", time.localtime(conversation["started_at"]))
        amounts = [format_usd(totals[key]) if totals["is_priced"] else "" for key in ("cost_usd", "net_usd")]
        counts = [f"{totals['requests']:,}", str(len(conversation["subagents"]))]
        cache_state = format_cache_state(cache["seconds_left"], cache["warm_usd"], cache["cold_usd"])
        rows.append([f"{conversation['project']} {start}", *counts, *amounts, cache_state])
    return build_table(("Latest conversations", "Calls", "Subagents", "Paid", "Saved", "Cache"), rows)


def _build_unused_table(definitions: list[dict[str, Any]]) -> "Table":
    rows = (
        (
            f"{definition['kind']} {definition['name']} ({definition['client']}). {definition['remedy']}",
            f"{definition['tokens']:,}",
            _format_nonzero_usd(definition["monthly_usd"] or 0.0),
        )
        for definition in definitions
    )
    return build_table(("Sent but never used", "Tokens", "A month"), rows)


def _build_detail_tables(summary: Summary) -> Iterator["Table"]:
    yield _build_savings_table("Tool", summary.by_tool)
    dimensions = {"Model": summary.by_model, "Client": summary.by_client, "Project": summary.by_project}
    for heading, totals_by_name in dimensions.items():
        ranked = sorted(totals_by_name.items(), key=lambda item: -item[1].tokens_before)
        yield _build_totals_table(heading, dict(ranked))
    skip_counts = sorted(summary.skip_reasons.items(), key=lambda item: -item[1])
    yield build_table(("Left as it came", "Results"), ((reason, f"{count:,}") for reason, count in skip_counts))


def _build_totals_table(heading: str, totals_by_name: Mapping[str, Totals]) -> "Table":
    rows = []
    for name, totals in totals_by_name.items():
        row = [name, f"{totals.requests + totals.results:,}", f"{totals.tokens_saved:,}", f"{totals.saved_pct:.1f}%"]
        if totals.cost_usd or totals.spend_usd:
            paid_usd = totals.cost_usd + totals.spend_usd
            row += [format_usd(paid_usd), format_usd(totals.net_usd), f"{totals.net_pct:.1f}%"]
        else:
            row += ["", "", ""]
        rows.append(row)
    return build_table((heading, "Calls", "Tokens saved", "Of input", "Paid", "Net saved", "Of bill"), rows)


def _build_savings_table(heading: str, savings: Mapping[str, Saving]) -> "Table":
    ranked = sorted(savings.items(), key=lambda item: (-item[1].usd, -item[1].tokens))
    rows = ((name, f"{saving.tokens:,}", _format_nonzero_usd(saving.usd)) for name, saving in ranked)
    return build_table((heading, "Tokens saved", "Saved"), rows)


def _build_costs_table(heading: str, count_heading: str, costs: Mapping[str, Cost]) -> "Table":
    ranked = sorted(costs.items(), key=lambda item: -item[1].usd)
    rows = ((name, f"{cost.count:,}", f"{cost.tokens:,}", _format_nonzero_usd(cost.usd)) for name, cost in ranked)
    return build_table((heading, count_heading, "Tokens", "Cost"), rows)


def _format_nonzero_usd(usd: float) -> str:
    return format_usd(usd) if usd else ""


def _build_savings_notes(summary: Summary) -> Iterator[Section]:
    from rich.text import Text

    from squeezr_addons.accounting.savings import MISS_REMEDIES, get_cache_advice
    from squeezr_addons.compression.markers import format_count

    totals = summary.totals
    if totals.uncached or totals.cache_read or totals.cache_write:
        yield f"Cache hit rate: {totals.hit_pct:.1f}%. That discount is the provider's, and is not counted as saved."
    if totals.shortened:
        yield f"Expanded: {totals.expands:,} of {totals.shortened:,} rewritten blocks ({totals.expand_pct:.1f}%)."
    if totals.would_save:
        yield f"Dry run: new results would have been {totals.would_save:,} tokens shorter."
    if totals.binding_errors:
        errors = format_count(totals.binding_errors, "thinking-binding error")
        yield Text(f"{errors}: history had changed ahead of signed thinking, and the model lost it.", "bold red")
    for reason in summary.misses:
        if reason in MISS_REMEDIES:
            yield f"Against {reason!r} misses: {MISS_REMEDIES[reason]}"
    for template, usd in get_cache_advice(summary):
        yield template.format(format_usd(usd))
    if totals.unpriced:
        unpriced_calls = format_count(totals.unpriced, "call")
        yield f"Counted in tokens only, for want of a price or of usage figures: {unpriced_calls}."
    if totals.subscription_calls:
        yield f"Dollars are API-equivalent for the {format_count(totals.subscription_calls, 'call')} on a subscription."
    price_date = get_price_table_date()
    yield Text(f"Savings are estimates, at list prices of {price_date}. A subscription is not billed this way.", "dim")


def _parse_since(text: str) -> float:
    """Return the epoch seconds of `text`: an ISO 8601 date or time, or a duration before now."""
    duration = _DURATION.fullmatch(text.strip())
    if duration:
        return time.time() - int(duration[1]) * _SECONDS_BY_UNIT[duration[2].lower()]
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        message = f"expected a date such as 2027-01-31, or a duration such as 12h, 7d or 4w, got {text!r}"
        raise typer.BadParameter(message, param_hint="--since") from None
