"""Asks once whether a client may use the proxy, if a base URL has persistent effects on it, and stores the answer."""

import json
import sys
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from squeezr_addons.system import write_private_file

if TYPE_CHECKING:
    from squeezr_addons.clients.base import Client

_CONSENT_FILE = "consent.json"
_NOTIFIED = "notified"
"""Stored when the notice was printed and nobody could be asked."""


class Connection(StrEnum):
    PROXY = "proxy"
    HOOK = "hook"


def load_answers(home: Path) -> dict[str, str]:
    """Return the stored answers by client key. An unreadable file counts as empty, so the user is asked again."""
    try:
        return dict(json.loads((home / _CONSENT_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def save_answers(home: Path, answers: dict[str, str]) -> None:
    if answers:
        with suppress(OSError):  # a full disk must not fail a launch
            write_private_file(home / _CONSENT_FILE, json.dumps(load_answers(home) | answers) + "\n")


def has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def request_consent(client: "Client", previous_answer: str, *, assume_yes: bool) -> str:
    """Print the base URL notice of `client` and ask, unless `previous_answer` covers it. Return the answer to store."""
    can_ask = has_terminal() and not assume_yes
    if previous_answer == Connection.PROXY or (previous_answer == _NOTIFIED and not can_ask):
        return previous_answer
    typer.echo(client.base_url_notice, err=True)
    if not can_ask:
        return _NOTIFIED
    while True:
        answer = typer.prompt("Use the proxy or the hook? Ctrl-C cancels (proxy, hook)", "proxy", err=True)
        with suppress(ValueError):
            return Connection(answer.strip().lower())
        typer.echo(f"Expected proxy or hook, got {answer!r}.", err=True)
