"""`squeezr top`: the dashboard's Overview page, rendered by Rich from the same reports."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.table import Column, Table
from rich.text import Text

from squeezr_addons.cli.formatting import escape_control_characters, format_cache_state, format_quota, format_usd
from squeezr_addons.compression.markers import format_count
from squeezr_addons.config.loader import SettingsCache
from squeezr_addons.service.runtime import find_running_proxy
from squeezr_addons.store.store import Store
from squeezr_addons.web.reports import (
    Report,
    build_config_report,
    build_conversation_list,
    build_quota_report,
    build_stats_report,
)

_REFRESH_SECONDS = 1
_MAX_PANEL_ROWS = 5
_MIN_TWO_COLUMN_WIDTH = 100
_SPARKLINE_CHARACTERS = " ▁▂▃▄▅▆▇█"


def run_dashboard(home: Path, *, once: bool) -> None:
    """Redraw the dashboard until Ctrl-C. Print a single frame if `once` is set or the output is not a terminal."""
    console = Console()
    store = Store(home)
    settings = SettingsCache(home)

    def render_frame_within_height(max_height: float) -> RenderableType:
        """Return a frame with as many rows per panel as fit in `max_height` lines."""
        stats = build_stats_report(store)
        stats["conversations"] = build_conversation_list(store, _MAX_PANEL_ROWS)
        stats["quota"] = build_quota_report(store)
        config = build_config_report(home, store, settings.get_settings())
        is_running = find_running_proxy(home) is not None
        for max_rows in range(_MAX_PANEL_ROWS, 0, -1):
            frame = render_frame(stats, config, is_running=is_running, max_rows=max_rows, width=console.width)
            if len(console.render_lines(frame)) <= max_height:
                break
        return frame

    if once or not console.is_interactive:
        console.print(render_frame_within_height(math.inf))
        return
    with suppress(KeyboardInterrupt), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(render_frame_within_height(console.height), refresh=True)
            time.sleep(_REFRESH_SECONDS)


def render_frame(stats: Report, config: Report, *, is_running: bool, max_rows: int, width: int) -> RenderableType:
    today = stats["today"]
    heading = _render_heading(today["totals"], config, is_running)
    if not stats["latest"]:
        return Group(heading, Text("\nNo request has come through yet. Start an agent with `squeezr run -- claude`."))
    totals = _render_columns(_render_totals(today["totals"], stats["last_request"]))
    savings_panels = [_render_savings_panel(name, today[f"by_{name}"], max_rows) for name in ("technique", "tool")]
    totals_panels = [_render_totals_panel(name, today[f"by_{name}"], max_rows) for name in ("model", "client")]
    title = "Today, in API-equivalent dollars" if today["totals"]["subscription_calls"] else "Today"
    quota_lines = [_render_plain_text(format_quota(window)) for window in stats.get("quota", ())]
    sections: list[RenderableType] = [
        heading,
        _render_panel(title, Group(totals, *quota_lines, _render_hourly_sparkline(today["series"]))),
        _render_columns(savings_panels),
        _render_latest_requests(stats["latest"][:max_rows]),
    ]
    if stats.get("conversations"):
        sections.append(_render_conversations(stats["conversations"][:max_rows]))
    if width >= _MIN_TWO_COLUMN_WIDTH:
        sections.append(_render_columns(totals_panels))
    else:
        sections.extend(totals_panels)
    return Group(*sections)


def _render_heading(totals: Report, config: Report, is_running: bool) -> Text:
    proxy_state = f"on port {config['port']}" if is_running else ("proxy not running", "red")
    bypass_state = "on" if config["bypass"] else "off"
    ai_state = f"on, breaker {config['breaker']['state']}" if config["ai_compression"] else "off"
    heading = Text.assemble(
        ("Squeezr ", "bold green"), proxy_state, f" · mode {config['mode']} · bypass {bypass_state} · AI {ai_state}"
    )
    notices = list(config["problems"])
    if config["paused"]:
        notices.append(f"No new rewrites: {config['paused']}.")
    if totals["binding_errors"]:
        notices.append(f"{format_count(totals['binding_errors'], 'thinking-binding error')} today.")
    return Text("\n").join([heading, *(_render_plain_text(notice, "yellow") for notice in notices)])


def _render_totals(totals: Report, last_request: Report | None) -> list[Table]:
    savings = {
        "Net money saved": _format_net_usd(totals),
        "Net tokens saved": f"{totals['tokens_saved']:,}",
        "Share of today": f"{totals['saved_pct']:.1f}%",
        "Share of the last request": f"{last_request['saved_pct']:.1f}%" if last_request else "-",
    }
    has_usage = totals["uncached"] or totals["cache_read"] or totals["cache_write"]
    usage = {
        "Requests": f"{totals['requests']:,}",
        f"Cache hits ({totals['misses']:,} missed)": f"{totals['hit_pct']:.1f}%" if has_usage else "-",
        "Expand rate": f"{totals['expand_pct']:.1f}%",
        "AI spend": format_usd(totals["spend_usd"]),
    }
    return [_render_table(savings.items(), style="bold green"), _render_table(usage.items(), style="bold")]


def _render_hourly_sparkline(series: list[Report]) -> Text:
    hourly_tokens = [max(0, point["tokens_saved"]) for point in series]
    max_tokens = max([1, *hourly_tokens])
    max_level = len(_SPARKLINE_CHARACTERS) - 1
    levels = [math.ceil(tokens * max_level / max_tokens) for tokens in hourly_tokens]
    sparkline = "".join(_SPARKLINE_CHARACTERS[level] * 2 for level in levels)
    return Text.assemble(("Saved by hour  0h ", "dim"), (sparkline, "green"), (" 24h", "dim"), no_wrap=True)


def _render_savings_panel(dimension: str, savings: Report, max_rows: int) -> Panel:
    ranked = sorted(savings.items(), key=lambda item: -abs(item[1]["tokens"]))[:max_rows]
    rows = (
        (name, f"{saving['tokens']:,}", format_usd(saving["usd"]) if saving["usd"] else "-") for name, saving in ranked
    )
    return _render_panel(f"By {dimension}", _render_table(rows))


def _render_totals_panel(dimension: str, totals_by_name: Report, max_rows: int) -> Panel:
    ranked = sorted(totals_by_name.items(), key=lambda item: -item[1]["tokens_saved"])[:max_rows]
    rows = (
        (name, f"{totals['tokens_saved']:,}", f"{totals['saved_pct']:.1f}%", _format_net_usd(totals))
        for name, totals in ranked
    )
    return _render_panel(f"By {dimension}", _render_table(rows))


def _render_conversations(conversations: list[Report]) -> Panel:
    rows = []
    for conversation in conversations:
        totals = conversation["totals_with_subagents"]
        name = conversation["project"]
        if conversation["subagents"]:
            name += f" + {format_count(len(conversation['subagents']), 'subagent')}"
        cache = conversation["cache"]
        cache_state = format_cache_state(cache["seconds_left"], cache["warm_usd"], cache["cold_usd"])
        paid = format_usd(totals["cost_usd"]) if totals["is_priced"] else "-"
        rows.append((name, cache_state, paid, _format_net_usd(totals)))
    return _render_panel("Conversations: cache, paid, saved", _render_table(rows))


def _render_latest_requests(records: list[Report]) -> Panel:
    rows = (
        (
            f"{time.strftime('%H:%M:%S', time.localtime(record['at']))}  {record['model'] or record['purpose']}",
            _describe_request_problem(record),
            _format_request_sizes(record),
            "-" if record["status"] >= 400 else f"{record['saved_pct']:.1f}%",
        )
        for record in records
    )
    return _render_panel("Latest requests", _render_table(rows))


def _format_request_sizes(record: Report) -> str:
    """Return the tokens received and sent, with a tilde if they are estimated, or a dash if they are unknown."""
    if not record["tokens_before"]:
        return "-"
    prefix = "~" if record["is_estimated"] else ""
    return f"{prefix}{record['tokens_before']:,} → {prefix}{record['tokens_after']:,}"


def _describe_request_problem(record: Report) -> str:
    if record["status"] >= 400:
        return "binding error" if record["binding_error"] else f"error {record['status']}"
    if record["miss"]:
        return f"miss: {record['miss']['cause']}"
    if record["compaction"]:
        return "compaction"
    return ""


def _format_net_usd(totals: Report) -> str:
    """Return the net saving in dollars, or a dash if no call had a price."""
    if totals["cost_usd"] or totals["net_usd"] or not totals["unpriced"]:
        return format_usd(totals["net_usd"])
    return "-"


def _render_table(rows: Iterable[Sequence[str]], style: str = "") -> Table:
    """Return a grid of `rows`, each a name followed by numbers. A number is red if negative, and else has `style`."""
    table = Table.grid(Column(ratio=1, no_wrap=True), padding=(0, 2), expand=True)
    for name, *values in rows:
        cells = [
            _render_plain_text(value, "red" if value.startswith("-") and value != "-" else style) for value in values
        ]
        table.add_row(_render_plain_text(name), *cells)
    for column in table.columns[1:]:
        column.justify = "right"
        column.no_wrap = True
    return table


def _render_columns(columns: Sequence[RenderableType]) -> Table:
    grid = Table.grid(*(Column(ratio=1) for _ in columns), padding=(0, 2), expand=True)
    grid.add_row(*columns)
    return grid


def _render_panel(title: str, body: RenderableType) -> Panel:
    return Panel(body, title=Text(title, "bold not dim"), title_align="left", border_style="dim")


def _render_plain_text(text: str, style: str = "") -> Text:
    """Return `text` as one line in which markup and escape codes have no effect, since names come from requests."""
    return Text(" ".join(escape_control_characters(text).replace("\t", " ").splitlines()), style)
