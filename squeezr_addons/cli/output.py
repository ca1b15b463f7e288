"""Output functions and options that the Typer commands share. Rich is slow to import, so it is loaded on first use."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from squeezr_addons.cli.formatting import escape_control_characters

if TYPE_CHECKING:
    from rich.table import Table
    from rich.text import Text

_SELF_TEST_TIMEOUT_SECONDS = 20

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Show the plan, and change nothing.")]
OnlyOption = Annotated[
    str | None, typer.Option(help="Only these tools, as in claude,codex. Default: all installed tools.")
]
SkipOption = Annotated[str | None, typer.Option(help="All installed tools except these.")]

type Section = Table | Text | str


def print_lines(*lines: str) -> None:
    for line in lines:
        typer.echo(escape_control_characters(line))


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2))


def print_warnings(problems: Iterable[str]) -> None:
    for problem in problems:
        typer.secho(f"! {escape_control_characters(problem)}", fg="yellow", err=True)


def exit_on_problems(problems: list[str]) -> None:
    """Print `problems` as warnings, and exit with status 1 if there are any."""
    print_warnings(problems)
    if problems:
        raise typer.Exit(1)


def print_startup_report(home: Path) -> None:
    """Wait for the self-test of the proxy in `home`, then print the proxy's URL and any problems."""
    from squeezr_addons.service.control import wait_until
    from squeezr_addons.service.runtime import find_running_proxy
    from squeezr_addons.service.status import check_home, check_shell
    from squeezr_addons.system import is_writable_directory

    def is_self_test_finished() -> bool:
        runtime = find_running_proxy(home)
        return runtime is None or runtime.problems is not None

    if is_writable_directory(home):  # the self-test writes its result there
        wait_until(is_self_test_finished, _SELF_TEST_TIMEOUT_SECONDS)
    runtime = find_running_proxy(home)
    if runtime:
        print_lines(f"Squeezr {runtime.version} is running on {runtime.url} (pid {runtime.pid}).")
        print_warnings([*(runtime.problems or ()), *check_home(home), *check_shell(home)])


def build_table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> "Table":
    """Return a table with names in the first column and numbers in the others. Negative numbers are red.

    Names come from requests and transcripts, so they are never parsed as markup.
    """
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, header_style="bold")
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    for name, *values in rows:
        cells = [Text(value, "red" if value.startswith("-") else "") for value in values]
        table.add_row(Text(escape_control_characters(name)), *cells)
    return table


def print_sections(sections: Iterable[Section]) -> None:
    """Print `sections` without parsing markup, with one blank line before and after each table."""
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, emoji=False, highlight=False)
    needs_blank_line = False
    for section in sections:
        if isinstance(section, Table):
            if needs_blank_line:
                console.print()
            console.print(section, "")
        elif isinstance(section, str):
            console.print(escape_control_characters(section))
        else:
            console.print(section)
        needs_blank_line = not isinstance(section, Table)
