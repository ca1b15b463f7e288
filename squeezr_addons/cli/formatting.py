"""Text formatting for the terminal. `status` and `statusline` load this module, so it needs neither Typer nor Rich."""

import re
import sys
import time
from collections.abc import Mapping
from typing import Any

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def format_usd(usd: float) -> str:
    """Return `usd` with two decimals, or with four if it is nonzero and under 10 cents."""
    decimals = 2 if abs(usd) >= 0.1 or not usd else 4
    sign = "-" if round(usd, decimals) < 0 else ""
    return f"{sign}${abs(usd):,.{decimals}f}"


def escape_control_characters(text: str) -> str:
    """Return `text` with backslash escapes for control characters, bidirectional overrides and surrogates.

    Text from files and tools must not be able to control the terminal or reverse the direction of a line.
    """
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def write_stdout(text: str) -> None:
    """Write `text` byte for byte to a pipe or file, or with control characters escaped to a terminal."""
    if sys.stdout.isatty():
        text = escape_control_characters(text.replace("\r\n", "\n"))
    try:
        data = text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        data = text.encode("utf-8", "surrogatepass")
    sys.stdout.buffer.write(data)


def format_countdown(seconds: float) -> str:
    """Return `seconds` as 4:05 under ten minutes, as 42 min under two hours, and otherwise as 11 h."""
    minutes, remainder = divmod(int(seconds), 60)
    if minutes < 10:
        return f"{minutes}:{remainder:02}"
    if minutes < 120:
        return f"{minutes} min"
    return f"{minutes // 60} h"


def format_cache_state(seconds_left: float | None, warm_usd: float | None, cold_usd: float | None) -> str:
    """Return the time until a cache expires with the next message's input cost, or "" if the TTL is unknown."""
    if seconds_left is None:
        return ""
    state = f"expires in {format_countdown(seconds_left)}" if seconds_left else "expired"
    if warm_usd is None or cold_usd is None:
        return state
    if seconds_left:
        return f"{state}, next {format_usd(warm_usd)} → {format_usd(cold_usd)}"
    return f"{state}, next {format_usd(cold_usd)}"


def format_quota(window: Mapping[str, Any]) -> str:
    """Return a sentence for one entry of the quota report."""
    text = f"{window['client']} {window['window']} quota: {window['used_pct']:.0f}% used"
    saved_pct = window["saved_pct"]
    if saved_pct is not None:
        text += f", an estimated {abs(saved_pct):.1f}% of it {'saved' if saved_pct >= 0 else 'lost'}"
    if window["resets_at"]:
        text += f", resets {time.strftime('%a %H:%M', time.localtime(window['resets_at']))}"
    return text + "."
