"""Commands that run, stop and inspect the proxy, and launch a client through it."""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

import typer

from squeezr_addons import __version__
from squeezr_addons.cli.output import (
    JsonOption,
    YesOption,
    print_json,
    print_lines,
    print_startup_report,
    print_warnings,
)
from squeezr_addons.cli.status import print_status, print_statusline
from squeezr_addons.errors import SqueezrError
from squeezr_addons.system import HostEnvironment, get_home_directory, write_private_file

app = typer.Typer()


@app.command("run", context_settings={"allow_interspersed_args": False})
def run_proxy_or_client(
    client: Annotated[list[str] | None, typer.Argument(help="A client and its arguments, after --.")] = None,
    web: Annotated[bool, typer.Option("--web", help="Use mitmweb, to see each request before and after.")] = False,
    no_compaction: Annotated[bool, typer.Option("--no-compaction", help="Start no compaction in this launch.")] = False,
    yes: YesOption = False,
    until_idle: Annotated[bool, typer.Option("--until-idle", hidden=True)] = False,
    background: Annotated[bool, typer.Option("--background", hidden=True)] = False,
) -> None:
    """Run the proxy in the foreground, or one client through it: squeezr run -- claude"""
    if client and web:
        raise typer.BadParameter("start `squeezr run --web` first, then launch the client from another terminal")
    if no_compaction and not client:
        raise typer.BadParameter("--no-compaction needs a client: squeezr run --no-compaction -- claude")
    if client:
        from squeezr_addons.cli.launch import launch_client

        launch_client(client, {"SQUEEZR_COMPRESS_CONVERSATION": "false"} if no_compaction else {}, assume_yes=yes)

    from squeezr_addons.server import run_server
    from squeezr_addons.service.status import check_shell

    home = get_home_directory()

    def print_addresses(port: int, mitmweb_url: str) -> None:
        with suppress(OSError):  # standard error may be a file on a full disk
            typer.echo(f"Squeezr is listening on http://127.0.0.1:{port}", err=True)
            if mitmweb_url:
                typer.echo(f"Each request, before and after: {mitmweb_url}", err=True)
            if not background:
                print_warnings(check_shell(home))

    run_server(home, web=web, until_idle=until_idle, background=background, on_ready=print_addresses)


@app.command("start")
def start_service() -> None:
    """Start the proxy in the background, and run its self-test."""
    from squeezr_addons.service import control

    home = get_home_directory()
    control.start_proxy(home, HostEnvironment())
    print_startup_report(home)


@app.command("stop")
def stop_service(
    force: Annotated[bool, typer.Option("--force", help="Kill the proxy, aborting responses in progress.")] = False,
) -> None:
    """Stop the proxy, once the responses in flight have finished."""
    from squeezr_addons.service import control
    from squeezr_addons.service.listener import has_holder
    from squeezr_addons.service.runtime import Installation

    home = get_home_directory()
    was_running = control.stop_proxy(home, force=force)
    print_lines("Squeezr has stopped." if was_running else "Squeezr is not running.")
    if control.has_active_lease(home):
        print_warnings(["A client is still open, and may start the proxy again. `squeezr bypass` pauses Squeezr."])
    elif Installation(home).routes:
        print_warnings(["Claude Code and Codex start it again on demand. Other programs need `squeezr start`."])
    port = Installation(home).port
    if has_holder(home, port):
        print_lines(f"Port {port} stays reserved for your clients. `squeezr ports --http PORT` moves them to another.")


@app.command("restart")
def restart_service() -> None:
    """Restart the proxy, once the responses in flight have finished."""
    from squeezr_addons.service import control

    home = get_home_directory()
    control.restart_proxy(home, HostEnvironment())
    print_startup_report(home)


@app.command("status")
def show_status(as_json: JsonOption = False) -> None:
    """Show the proxy's state, ports and self-test result. Exits with 3 if it is not running."""
    raise typer.Exit(print_status(as_json=as_json))


@app.command("statusline")
def show_statusline() -> None:
    """Print today's savings in one line, for Claude Code's status line or a prompt."""
    print_statusline()


@app.command("logs")
def show_logs(
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="The number of lines.")] = 50,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Print the end of the proxy's log."""
    from squeezr_addons.service.runtime import follow_log, read_log_tail

    if follow and as_json:
        raise typer.BadParameter("--follow and --json cannot be used together")
    home = get_home_directory()
    new_lines = follow_log(home)
    last_lines = read_log_tail(home, lines)
    if as_json:
        print_json(last_lines)
    elif last_lines:
        print_lines(*last_lines)
    else:
        print_lines("The log is empty. `squeezr start` starts the proxy.")
    if follow:
        for line in new_lines:
            print_lines(line)


@app.command("doctor")
def show_diagnostics(
    live: Annotated[bool, typer.Option("--live", help="Check the provider instead, with your API key.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="With --live: do not ask.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="With --live: wait until the default TTL has passed.")] = False,
    models: Annotated[list[str] | None, typer.Option("--model", help="With --live: the model to use.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Check everything that Squeezr depends on, and say how to fix what is wrong. Exits 1 if anything is."""
    from squeezr_addons.setup.diagnostics import list_notes, run_diagnostics

    notes_by_check = {}
    if live:
        problems_by_check = _run_live_checks(models or [], should_ask=not yes, should_wait=wait)
    elif wait or models:
        raise typer.BadParameter("--wait and --model need --live")
    else:
        problems_by_check = run_diagnostics(get_home_directory())
        notes_by_check = list_notes(get_home_directory())
    if as_json:
        print_json(problems_by_check)
        print_warnings(notes_by_check.values())
    else:
        for check in problems_by_check | notes_by_check:
            problems = problems_by_check.get(check)
            if problems:
                print_lines(f"FAIL  {check}")
                print_warnings(problems)
            elif check in notes_by_check:
                print_lines(f"--    {check}: {notes_by_check[check]}")
            else:
                print_lines(f"ok    {check}")
    if any(problems_by_check.values()):
        raise typer.Exit(1)


def _run_live_checks(models: list[str], *, should_ask: bool, should_wait: bool) -> dict[str, list[str]]:
    from squeezr_addons.cli.live_check import find_live_targets, run_live_checks

    def sleep_with_notice(seconds: float) -> None:
        typer.echo(f"Waiting {seconds / 60:.1f} minutes, until the default TTL has passed.", err=True)
        time.sleep(seconds)

    targets = find_live_targets(get_home_directory(), models)
    for target in targets:
        typer.echo(target.describe_cost(), err=True)
    if should_ask:
        typer.confirm("Send them? The conversation is synthetic.", abort=True, err=True)
    problems_by_check: dict[str, list[str]] = {}
    for target in targets:
        problems_by_check |= run_live_checks(target, sleep_with_notice if should_wait else None)
    return problems_by_check


@app.command("dashboard")
def open_dashboard(
    print_only: Annotated[bool, typer.Option("--print", help="Print the address, token included.")] = False,
) -> None:
    """Open the dashboard in a browser, with the token that unlocks it."""
    import html
    import webbrowser

    from squeezr_addons.service.runtime import find_running_proxy, get_control_token

    home = get_home_directory()
    runtime = find_running_proxy(home)
    if not runtime:
        raise SqueezrError("the proxy is not running. `squeezr start` starts it; `squeezr top` works without it")
    url = f"{runtime.url}/squeezr/dashboard"
    url_with_token = f"{url}#token={get_control_token(home)}"
    if not print_only:
        # Other accounts can read a browser's command line, so the token is passed in a private file.
        redirect_path = home / "dashboard.html"
        redirect_html = f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(url_with_token)}">\n'
        write_private_file(redirect_path, redirect_html)
        if webbrowser.open(redirect_path.as_uri()):
            typer.echo(f"Opened {url}. If no page appears, open the address from `squeezr dashboard --print`.")
            return
    typer.echo(url_with_token)


@app.command("tunnel")
def open_tunnel() -> None:
    """Give Cursor a public base URL through cloudflared, until Ctrl-C."""
    import asyncio

    from squeezr_addons.service import control
    from squeezr_addons.service.tunnel import run_tunnel
    from squeezr_addons.store.store import Store
    from squeezr_addons.store.tables import Route

    def print_instructions(url: str) -> None:
        print_lines(
            "In Cursor, under Settings > Models, override the OpenAI base URL with",
            f"  {url}",
            "Keep it secret. Your requests and your key pass through Cloudflare. Ctrl-C ends the tunnel.",
        )

    if not shutil.which("cloudflared"):
        raise SqueezrError("cloudflared is not on PATH; install it from Cloudflare and run this again")
    home = get_home_directory()
    control.create_lease(home, os.getpid())  # the port stays bound while the tunnel leads to it
    port = control.start_proxy(home, HostEnvironment()).port
    route = Store(home).routes.add_route(Route(client="Cursor"))
    asyncio.run(run_tunnel(home, port, route.id, print_instructions))


@app.command("update")
def update_package(
    check: Annotated[bool, typer.Option("--check", help="Only say whether there is an update.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Install again, even if nothing is new.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Update from this installation's source, and restart the proxy."""
    # These modules must be imported before the installer replaces their files.
    from squeezr_addons.service import control
    from squeezr_addons.service.runtime import find_running_proxy
    from squeezr_addons.service.updates import check_updates, get_package_origin, install_update

    origin = get_package_origin()
    update_status = check_updates(origin)
    should_install = not check and (force or update_status.available is not False)
    if should_install:
        typer.echo(f"Installing with {origin.installer}...", err=True)
        install_update(origin)
        home = get_home_directory()
        if find_running_proxy(home):
            control.restart_proxy(home, HostEnvironment())
    if as_json:
        print_json(asdict(update_status) | {"installed": should_install})
    elif should_install:
        print_lines(f"Installed from {update_status.source}.")
    else:
        print_lines(update_status.message)


@app.command("version")
def show_version(as_json: JsonOption = False) -> None:
    """Print the version."""
    if as_json:
        print_json({"version": __version__})
    else:
        print_lines(f"squeezr {__version__}")
