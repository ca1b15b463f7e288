"""`squeezr status` and `squeezr statusline` without Typer. Each imports only the modules that it uses."""

import json
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from squeezr_addons.cli.formatting import escape_control_characters, format_cache_state, format_usd, write_stdout
from squeezr_addons.errors import SqueezrError
from squeezr_addons.system import get_home_directory

EXIT_NOT_RUNNING = 3
_STDIN_TIMEOUT_SECONDS = 0.05
_MAX_STDIN_BYTES = 65_536


def print_status(*, as_json: bool) -> int:
    """Print the proxy's status, and return the exit code."""
    from squeezr_addons.service.status import check_shell, get_status

    home = get_home_directory()
    status = get_status(home)
    status["problems"] += check_shell(home)
    if as_json:
        print(json.dumps(status, indent=2))
    else:
        _print_status_text(status)
    return 0 if status["running"] else EXIT_NOT_RUNNING


def _print_status_text(status: dict[str, Any]) -> None:
    if status["running"]:
        print(f"Squeezr {status['version']} is running on http://127.0.0.1:{status['port']} (pid {status['pid']}).")
        print(f"  Up for      {timedelta(seconds=status['uptime_seconds'])}")
        print(f"  Mode        {status['mode']}{', bypassed' if status['bypass'] else ''}")
        print(f"  MITM port   {status['mitm_port'] or 'off'}")
        print(f"  At login    {status['service'] or 'not started'}")
        print(f"  Self-test   {status['self_test']}")
    else:
        print(f"Squeezr {status['version']} is not running. `squeezr start` starts it.")
    for problem in status["problems"]:
        print(f"! {escape_control_characters(problem)}", file=sys.stderr)


def print_statusline() -> None:
    """Print today's savings, or the error that prevents reading them, on one line."""
    try:
        line = " · ".join(_iter_statusline_segments(get_home_directory()))
    except SqueezrError as error:  # Claude Code shows no status line if the command fails
        line = " ".join(str(error).split())
    write_stdout(escape_control_characters(f"Squeezr: {line}\n"))


def _iter_statusline_segments(home: Path) -> Iterator[str]:
    """Yield the segments of the status line. Problems come first, because a narrow terminal truncates the end."""
    from squeezr_addons.accounting.conversations import find_current_conversation, get_cache_seconds_left
    from squeezr_addons.accounting.models import Period
    from squeezr_addons.accounting.usage_store import UsageStatistics
    from squeezr_addons.compression.markers import format_count
    from squeezr_addons.service.runtime import find_running_proxy
    from squeezr_addons.store.store import open_existing_store

    store = open_existing_store(home)
    statistics = UsageStatistics(store)
    totals = statistics.get_summary(Period("day")).totals
    last_call = statistics.get_last_call()
    if not find_running_proxy(home):
        yield "proxy not running"
    if store.overrides.get_overrides().bypass:
        yield "bypass on"
    if totals.binding_errors:
        yield format_count(totals.binding_errors, "thinking-binding error")
    if totals.requests + totals.results == 0:
        yield "no requests today"
        return
    basis = " API-equivalent" if totals.subscription_calls else ""
    usd_prefix = f"{format_usd(totals.net_usd)}{basis} and " if totals.cost_usd else ""
    yield f"{usd_prefix}{totals.tokens_saved:,} tokens ({totals.saved_pct:.1f}%) saved today"
    if last_call:
        yield f"last {last_call.saved_pct:.1f}%"
    if last_call and last_call.miss:
        yield f"cache miss: {last_call.miss.reason}"
    elif totals.cache_read:
        yield f"cache {totals.hit_pct:.1f}%"
    conversation = find_current_conversation(store, _read_session_id())
    if conversation is None:
        return
    seconds_left = get_cache_seconds_left(store, conversation)
    if seconds_left is not None:
        yield f"cache {format_cache_state(seconds_left, conversation.warm_usd, conversation.cold_usd)}"
    for client, name, window in statistics.list_quota_windows():
        if client == conversation.origin.client:
            yield f"{name} quota {window.used_pct:.0f}%"


def _read_session_id() -> str:
    """Return the `session_id` of the JSON that Claude Code writes to standard input, or "" if there is none."""
    import select

    try:
        descriptor = sys.stdin.fileno()
        if os.isatty(descriptor) or not select.select([descriptor], [], [], _STDIN_TIMEOUT_SECONDS)[0]:
            return ""
        return str(json.loads(os.read(descriptor, _MAX_STDIN_BYTES))["session_id"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return ""
