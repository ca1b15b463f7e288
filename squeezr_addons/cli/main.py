"""The root `squeezr` command, which imports only the module of the subcommand that runs."""

import difflib
import importlib
import logging
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typer.main import get_group

from squeezr_addons import __version__
from squeezr_addons.cli.formatting import escape_control_characters
from squeezr_addons.errors import SqueezrError

# Each of these modules registers its commands on a Typer named `app`.
_COMMANDS_BY_MODULE = {
    "service_commands": (
        "run",
        "start",
        "stop",
        "restart",
        "status",
        "statusline",
        "logs",
        "tunnel",
        "update",
        "version",
        "doctor",
        "dashboard",
    ),
    "setup_commands": ("setup", "init", "uninstall", "desktop", "discover", "ca", "ports"),
    "report_commands": ("gain", "replay", "resume", "top"),
    "config_commands": ("config", "ai", "bypass", "purge"),
    "tool_commands": ("mcp", "approve", "compress", "expand"),
}
_MODULE_BY_COMMAND = {name: module for module, names in _COMMANDS_BY_MODULE.items() for name in names}
_COMMANDS_BY_HELP_PANEL = {
    "Getting started": ("run", "setup", "init", "doctor", "discover", "uninstall"),
    "Savings": ("gain", "replay", "dashboard", "top", "statusline"),
    "Service": ("start", "stop", "restart", "status", "logs", "bypass", "config", "update", "version"),
}
_HELP_PANEL_BY_COMMAND = {name: panel for panel, names in _COMMANDS_BY_HELP_PANEL.items() for name in names}
_DEFAULT_HELP_PANEL = "Advanced"


class _LazyCommandGroup(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return [*_HELP_PANEL_BY_COMMAND, *sorted(_MODULE_BY_COMMAND.keys() - _HELP_PANEL_BY_COMMAND.keys())]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _MODULE_BY_COMMAND:
            return None
        module = importlib.import_module(f"{__package__}.{_MODULE_BY_COMMAND[cmd_name]}")
        command: Any = get_group(module.app).commands[cmd_name]
        command.rich_help_panel = _HELP_PANEL_BY_COMMAND.get(cmd_name, _DEFAULT_HELP_PANEL)
        return command

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Also accept `help [COMMAND...]`, and suggest commands for an unknown name."""
        if ctx.resilient_parsing or args[0] in _MODULE_BY_COMMAND:
            return super().resolve_command(ctx, args)
        if args[0] == "help":
            return self.resolve_command(ctx, [*args[1:], "--help"])
        if not args[0].startswith("-"):
            matches = difflib.get_close_matches(args[0], _MODULE_BY_COMMAND)
            suggestion = f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""
            ctx.fail(f"No such command {args[0]!r}.{suggestion}")
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_LazyCommandGroup,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"squeezr {__version__}")
        raise typer.Exit


@app.callback()
def _define_root_command(
    version: Annotated[
        bool, typer.Option("--version", "-V", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Squeezr lowers the bill of AI coding agents without making them worse.

    Try it with `squeezr run -- claude`, and keep it with `squeezr setup`. `squeezr init` needs no proxy but saves less.
    """


def run_cli() -> None:
    logging.basicConfig(format="squeezr: %(message)s", level=logging.WARNING)
    try:
        app(prog_name="squeezr")
    except (SqueezrError, OSError) as error:  # an OSError names its file and reason, such as a full disk
        sys.exit(f"squeezr: {escape_control_characters(str(error))}")
