"""Commands for tool output and MCP: `compress`, `expand`, `approve` and `mcp`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from squeezr_addons.cli.formatting import escape_control_characters, write_stdout
from squeezr_addons.cli.output import DryRunOption, OnlyOption, SkipOption, YesOption
from squeezr_addons.errors import SqueezrError
from squeezr_addons.system import get_home_directory

MAX_INPUT_BYTES = 64 << 20

ConfigFileOption = Annotated[
    Path | None, typer.Option("--config", help="A TOML file with a gateway table, or a config.yaml.")
]

app = typer.Typer()
mcp_app = typer.Typer(no_args_is_help=True, help="Squeezr's MCP server, and the gateway in front of others.")
app.add_typer(mcp_app, name="mcp")


@app.command("compress")
def compress_stdin(
    command: Annotated[str, typer.Option(help="The command that printed the text.")] = "",
    exit_code: Annotated[int, typer.Option(help="That command's exit code.")] = 0,
) -> None:
    """Compress standard input as the proxy would, and print the result."""
    from squeezr_addons.compression.tool_calls import classify_call
    from squeezr_addons.config.loader import load_settings
    from squeezr_addons.conversation.tool_results import compress_standalone_output
    from squeezr_addons.services import resolve_policy
    from squeezr_addons.store.store import Store

    home = get_home_directory()
    settings = load_settings(home, Path.cwd())
    store = Store(home)
    data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise SqueezrError(f"standard input is larger than the limit of 64 MB ({MAX_INPUT_BYTES:,} bytes)")
    policy = resolve_policy(settings, store.overrides.get_overrides(), os.environ, store)
    call = classify_call("Bash", {"command": command})
    text = data.decode("utf-8", "surrogateescape")
    write_stdout(compress_standalone_output(text, call, store, policy, is_error=exit_code != 0))


@app.command("expand")
def print_original(
    original_id: Annotated[str, typer.Argument(metavar="ID", help="The id in a marker.")],
    lines: Annotated[str | None, typer.Option(help="A range, such as 10-40.")] = None,
    pattern: Annotated[str | None, typer.Option(help="Only lines that match this regular expression.")] = None,
    page: Annotated[int | None, typer.Option(min=1, help="Only this page of 24,000 characters.")] = None,
) -> None:
    """Print the original behind a marker."""
    from squeezr_addons.conversation.expand import select_original_lines, split_pages
    from squeezr_addons.store.store import Store

    text = select_original_lines(Store(get_home_directory()).originals, original_id.strip(), lines, pattern)
    if page:
        pages = split_pages(text)
        if page > len(pages):
            raise SqueezrError(f"page must be from 1 to {len(pages)}, got {page}")
        text = pages[page - 1]
    write_stdout(text)


@app.command("approve")
def approve_call(
    call_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="The call's id. Omit it to list the pending calls.")
    ] = None,
    deny: Annotated[bool, typer.Option("--deny", help="Refuse the call.")] = False,
) -> None:
    """Allow, once, a call that the MCP gateway holds for a person's approval."""
    from squeezr_addons.gateway.approval_queue import ApprovalQueue

    queue = ApprovalQueue(get_home_directory())
    if call_id:
        description = queue.record_decision(call_id.strip(), is_approved=not deny)
        decision = "Denied" if deny else "Approved once"
        print(f"{decision}: {escape_control_characters(description)}")
        return
    pending_calls = queue.list_pending_calls()
    if not pending_calls:
        print("No call is waiting.")
        return
    for pending_id, description in pending_calls.items():
        print(f"{pending_id}  {escape_control_characters(description)}")
    print("Allow one with `squeezr approve ID`, or refuse it with `squeezr approve --deny ID`.")


@mcp_app.command("stdio")
def run_mcp_server(
    expand_only: Annotated[bool, typer.Option("--expand-only", help="Offer only squeezr_expand.")] = False,
    handshake_only: Annotated[bool, typer.Option("--handshake-only", hidden=True)] = False,
) -> None:
    """Serve Squeezr's own tools on standard input and output."""
    from squeezr_addons.mcp_server import serve_stdio

    serve_stdio(get_home_directory(), expand_only=expand_only, handshake_only=handshake_only)


@mcp_app.command("install")
def register_mcp_server(
    only: OnlyOption = None, skip: SkipOption = None, yes: YesOption = False, dry_run: DryRunOption = False
) -> None:
    """Register Squeezr's MCP server with the coding tools on this machine."""
    from squeezr_addons.cli.setup_commands import install_mcp_server

    install_mcp_server(only, skip, yes=yes, dry_run=dry_run)


@mcp_app.command("uninstall")
def unregister_mcp_server(only: OnlyOption = None, skip: SkipOption = None, dry_run: DryRunOption = False) -> None:
    """Remove that registration. A tool whose hook or rules need the server keeps it."""
    from squeezr_addons.cli.changes import apply_changes
    from squeezr_addons.clients.registry import select_clients

    apply_changes({f"mcp {client.key}": [] for client in select_clients(only, skip, None)}, dry_run=dry_run)


@mcp_app.command("serve")
def serve_gateway(
    config: ConfigFileOption = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The port to listen on. Default: gateway.port.")
    ] = None,
    stdio: Annotated[bool, typer.Option("--stdio", help="Serve one client on standard input and output.")] = False,
) -> None:
    """Run the gateway for the configured MCP servers, and compress their results."""
    from squeezr_addons.gateway import stdio_server

    stdio_server.run_gateway(get_home_directory(), config, port, stdio=stdio)


@mcp_app.command("wrap", context_settings={"allow_interspersed_args": False})
def wrap_server(
    command: Annotated[list[str], typer.Argument(help="The server's command, after --.")],
    config: ConfigFileOption = None,
) -> None:
    """Run the gateway for one stdio MCP server. Needs no config file."""
    from squeezr_addons.gateway import stdio_server

    stdio_server.wrap_server(get_home_directory(), config, command)
