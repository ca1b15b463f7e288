"""Commands that connect clients to Squeezr and revert those changes. Each prints its plan before it applies it."""

import os
import shlex
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from squeezr_addons.cli.changes import (
    ChangesByOwner,
    apply_changes,
    print_edits,
    print_plan,
    print_preserved_paths,
    require_confirmation,
)
from squeezr_addons.cli.consent import Connection, load_answers, request_consent, save_answers
from squeezr_addons.cli.output import (
    DryRunOption,
    JsonOption,
    OnlyOption,
    SkipOption,
    YesOption,
    exit_on_problems,
    print_json,
    print_lines,
    print_startup_report,
    print_warnings,
)
from squeezr_addons.cli.status import EXIT_NOT_RUNNING
from squeezr_addons.errors import SqueezrError
from squeezr_addons.service.runtime import INSTALLATION_FILE, Installation, find_running_proxy, require_available_ports
from squeezr_addons.system import HostEnvironment, get_home_directory, try_run_program

if TYPE_CHECKING:
    from squeezr_addons.clients.base import Changes, Client, InstallTarget


_PORT_VARIABLES = {"port": "SQUEEZR_PORT", "mitm_port": "SQUEEZR_MITM_PORT"}
_NO_CLIENT_MESSAGE = "no coding tool was found. Name yours, as in `squeezr {command} --only claude`"
_SYSTEM_PROXY_HELP = "Set HTTPS_PROXY for every program, and put the CA into the system's trust store."

app = typer.Typer()
ca_app = typer.Typer(add_completion=False, no_args_is_help=True, help="Manage the CA of the intercepting proxy.")
desktop_app = typer.Typer(no_args_is_help=True, help="Send Claude Desktop and Codex Desktop through the same proxy.")
app.add_typer(ca_app, name="ca")
app.add_typer(desktop_app, name="desktop")


@app.command("setup")
def run_setup(
    yes: YesOption = False,
    dry_run: DryRunOption = False,
    system_proxy: Annotated[
        bool | None, typer.Option("--system-proxy/--no-system-proxy", help=_SYSTEM_PROXY_HELP)
    ] = None,
    claude: Annotated[Connection | None, typer.Option(help="How to connect Claude Code. Otherwise, it asks.")] = None,
) -> None:
    """Send the clients on this machine through Squeezr from now on. Shows its plan first."""
    from squeezr_addons.setup.installer import list_installed_clients

    target = build_local_target()
    installation = Installation(target.home)
    if not (list_installed_clients(target.host_environment) or system_proxy or installation.is_setup_done):
        raise SqueezrError(
            "no coding tool was found. Install one and run `squeezr setup` again,"
            " or run any program through the proxy with `squeezr run -- PROGRAM`"
        )
    if not installation.is_setup_done:
        installation.is_setup_done = True
        installation.is_desktop_enabled = True
    if system_proxy is not None:
        installation.is_system_proxy_enabled = system_proxy
    answers = _collect_answers(target, {"claude": claude} if claude else {}, assume_yes=yes or dry_run)

    def confirm_plan() -> bool:
        if dry_run:
            return False
        if not yes:
            require_confirmation()
        return True

    apply_installation(
        target, installation, answers=answers, extra_changes=plan_mcp_registration(target), confirm=confirm_plan
    )


def _collect_answers(target: "InstallTarget", given_answers: dict[str, str], *, assume_yes: bool) -> dict[str, str]:
    """Return how to connect each installed client that has a base URL notice, by key. Asks if that is not known."""
    from squeezr_addons.setup.installer import list_installed_clients

    answers = load_answers(target.home) | given_answers
    for client in list_installed_clients(target.host_environment):
        previous_answer = answers.get(client.key, "")
        if client.base_url_notice and previous_answer != Connection.HOOK:
            answers[client.key] = request_consent(client, previous_answer, assume_yes=assume_yes)
    return answers


@app.command("init")
def init_clients(
    is_global: Annotated[bool, typer.Option("--global", "-g", help="For all projects, not only this one.")] = False,
    only: OnlyOption = None,
    skip: SkipOption = None,
    remove: Annotated[bool, typer.Option("--remove", help="Undo an init of the same scope.")] = False,
    yes: YesOption = False,
    dry_run: DryRunOption = False,
) -> None:
    """Compress tool output without the proxy: a hook where a tool has one, or else rules and the MCP server."""
    from squeezr_addons.clients.registry import select_clients

    target = build_local_target(None if is_global else Path.cwd())
    if target.project and not remove and Path.home().resolve().is_relative_to(target.project.resolve()):
        raise SqueezrError(
            f"{target.project} is not a project. Run `squeezr init` in a project's directory,"
            " or `squeezr init --global` for all projects"
        )
    clients = select_clients(only, skip, None if remove else target.host_environment)
    if not clients:
        raise SqueezrError(_NO_CLIENT_MESSAGE.format(command="init"))
    if remove:
        apply_changes({_get_init_owner(client, target): [] for client in clients}, dry_run=dry_run)
        return
    notes = [client.global_note if is_global else client.project_note for client in clients]
    if target.project:
        notes.append("The MCP and hook settings contain paths on this machine, so keep them out of version control.")
    apply_changes(
        plan_init_changes(clients, target),
        dry_run=dry_run,
        yes=yes,
        undo_command=_format_command(["init", "--remove", *(["--global"] if is_global else [])], clients),
        notes=list(filter(None, notes)),
    )


def _get_init_owner(client: "Client", target: "InstallTarget") -> str:
    return f"init {client.key} {target.project}" if target.project else f"init {client.key}"


def plan_init_changes(clients: Iterable["Client"], target: "InstallTarget") -> ChangesByOwner:
    return {
        _get_init_owner(client, target): [*client.plan_mcp_changes(target), *client.plan_compression_changes(target)]
        for client in clients
    }


def _format_command(arguments: list[str], clients: Iterable["Client"]) -> str:
    return " ".join(["squeezr", *arguments, "--only", ",".join(client.key for client in clients)])


def install_mcp_server(only: str | None, skip: str | None, *, yes: bool, dry_run: bool) -> None:
    """Register Squeezr's MCP server with the clients that `only` and `skip` select."""
    from squeezr_addons.clients.registry import select_clients

    target = build_local_target()
    clients = select_clients(only, skip, target.host_environment)
    if not clients:
        raise SqueezrError(_NO_CLIENT_MESSAGE.format(command="mcp install"))
    undo_command = _format_command(["mcp", "uninstall"], clients)
    apply_changes(plan_mcp_registration(target, only, skip), dry_run=dry_run, yes=yes, undo_command=undo_command)


@app.command("uninstall")
def run_uninstall(
    yes: YesOption = False,
    keep_data: Annotated[
        bool, typer.Option("--keep-data", help="Keep the rewrite log, originals and statistics.")
    ] = False,
    dry_run: DryRunOption = False,
) -> None:
    """Undo setup, init and mcp install, stop the proxy, and offer to delete its data."""
    from squeezr_addons.edits.journal import Journal
    from squeezr_addons.service import control
    from squeezr_addons.service.listener import release_unused_ports
    from squeezr_addons.service.updates import get_removal_command
    from squeezr_addons.setup.diagnostics import describe_proxy_removal_effects

    home = get_home_directory()
    journal = Journal(home)
    installation = Installation(home)
    edits = [entry.edit for entry in journal.list_entries()]
    is_running = find_running_proxy(home) is not None
    print_edits(edits, is_undo=True)
    if not edits:
        print_lines("Nothing to undo.")
    if is_running:
        print_lines("The proxy will be stopped.")
    print_lines(*describe_proxy_removal_effects(home))
    if dry_run:
        return
    if (edits or is_running) and not yes:
        require_confirmation("Uninstall?")
    # Revert the clients first, so that none points at a stopped proxy.
    journal.undo_edits(lambda owner: owner != "service")
    with control.acquire_start_lock(home) if home.exists() else nullcontext():
        if installation.routes and not journal.errors:  # an open client must not start the proxy again
            installation.routes = {}
            installation.save_file(home)
        control.stop_proxy(home, force=not find_running_proxy(home))
        journal.undo_edits()
    print_preserved_paths(journal)
    if journal.errors:
        exit_on_problems([*journal.errors, "Fix that and run `squeezr uninstall` again. No data was deleted."])
    (home / INSTALLATION_FILE).unlink(missing_ok=True)
    release_unused_ports(home)
    if not keep_data and home.exists():
        _confirm_and_delete_data(home, skip_confirmation=yes)
    if installation.variables or installation.aliased_programs:
        print_lines("Terminals that are open still have the old variables and aliases; open a new one.")
    if installation.service_manager == "systemd" and installation.is_desktop_enabled:
        print_lines("If you have logged in since setup, the desktop has them too, until you log in again.")
    if edits:
        print_lines("Squeezr is removed from your clients.")
    print_lines(f"To remove the program itself, run `{get_removal_command()}`.")


def _confirm_and_delete_data(home: Path, *, skip_confirmation: bool) -> None:
    from squeezr_addons.setup.installer import delete_data

    if not skip_confirmation:
        is_confirmed = False
        with suppress(typer.Abort):
            is_confirmed = typer.confirm(f"Delete the rewrite log, originals, statistics, CA and keys in {home}?")
        if not is_confirmed:
            print_lines(f"The data stays in {home}. `squeezr uninstall --yes` deletes it.")
            return
    remaining_files = delete_data(home)
    if remaining_files:
        print_lines(f"Deleted Squeezr's data. {home} still holds {', '.join(remaining_files)}.")
    else:
        print_lines(f"Deleted {home}.")


@app.command("discover")
def list_clients(as_json: JsonOption = False) -> None:
    """List the coding tools on this machine, and whether their traffic really reaches Squeezr."""
    from rich.console import Console
    from rich.table import Table

    from squeezr_addons.setup.diagnostics import discover_clients

    clients = discover_clients(HostEnvironment(), get_home_directory(), Path.cwd())
    if as_json:
        print_json(clients)
        return
    table = Table("Tool", "Connected by", "Calls", "Hooked", "Tokens saved", "Last seen", box=None)
    missing_clients = []
    for client in clients:
        counts = [client[key] for key in ("requests", "hooked_results", "tokens_saved")]
        if not client["installed"] and not any(counts):
            missing_clients.append(client["tool"])
            continue
        last_seen = "-"
        if client["last_seen"]:
            last_seen = time.strftime("%Y-%m-%d %H:%M", time.localtime(client["last_seen"]))
        integrations = ", ".join(client["connected_by"]) or "nothing"
        table.add_row(client["tool"], integrations, *(f"{count:,}" for count in counts), last_seen)
    if table.rows:
        Console().print(table)
    for client in clients:
        skip_reason = client["most_often_left_alone"]
        if skip_reason and client["tokens_saved"] <= 0:
            print_lines(f"{client['tool']} reaches Squeezr and saves nothing; most often: {skip_reason}.")
    if missing_clients:
        print_lines(f"Not found: {', '.join(missing_clients)}.")
    if not any(client["connected_by"] for client in clients):
        print_lines("To connect a tool, run `squeezr setup`, or `squeezr run -- PROGRAM` for one launch.")


@app.command("ports")
def show_or_set_ports(
    http: Annotated[int | None, typer.Option(min=1, max=65535, help="A new port for base URLs.")] = None,
    mitm: Annotated[int | None, typer.Option(min=1, max=65535, help="A new port for HTTPS_PROXY.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Print the ports, or change them for the proxy and its clients."""
    from squeezr_addons.service.status import get_status

    status = get_status(get_home_directory())
    current_ports = {key: status[key] for key in _PORT_VARIABLES}
    requested_ports = {key: port for key, port in (("port", http), ("mitm_port", mitm)) if port}
    if requested_ports:
        new_ports = current_ports | requested_ports
        if new_ports["port"] == new_ports["mitm_port"]:
            raise SqueezrError(f"the two ports must differ, got {new_ports['port']} for both --http and --mitm")
        exempt_ports = [port for key, port in current_ports.items() if status["running"] or key not in requested_ports]
        require_available_ports(get_home_directory(), new_ports["port"], new_ports["mitm_port"], exempt_ports)
        _change_ports(requested_ports, is_running=status["running"])
    elif as_json:
        print_json(current_ports)
    else:
        print_lines(f"HTTP  {current_ports['port']}", f"MITM  {current_ports['mitm_port'] or 'off'}")


def _change_ports(ports: dict[str, int], *, is_running: bool) -> None:
    """Save `ports`, given by config key, and reconfigure the proxy and the clients to use them."""
    from squeezr_addons.edits.operations import set_config_values
    from squeezr_addons.service import control

    target = build_local_target()
    installation = Installation(target.home)
    set_config_values(target.home, "proxy", ports)
    for key in ports:
        variable = _PORT_VARIABLES[key]
        installation.environment.pop(variable, None)
        if os.environ.pop(variable, None):
            print_warnings([f"{variable} is set in this shell, and overrides the new port there until you unset it."])
    print_lines("The new ports are saved. Clients that are open must be restarted.")
    if installation.is_setup_done or installation.is_desktop_enabled:
        apply_installation(target, installation)
    if is_running and not installation.service_manager:
        control.stop_proxy(target.home)
        control.start_proxy(target.home, target.host_environment)
        print_startup_report(target.home)


@desktop_app.command("start")
def enable_desktop() -> None:
    """Start the proxy, now and at login, and point the desktop apps at it."""
    from squeezr_addons.service.autostart import get_service_manager

    target = build_local_target()
    installation = Installation(target.home)
    manager = get_service_manager(target.host_environment, target.home)
    if not try_run_program(manager.probe_command):
        raise SqueezrError(
            f"{manager.name} is not available, and without it the apps would fail after a restart."
            " `squeezr init --global` works without the proxy"
        )
    installation.is_desktop_enabled = True
    apply_installation(target, installation, answers=_collect_answers(target, {}, assume_yes=False))


@desktop_app.command("stop")
def disable_desktop() -> None:
    """Restore the desktop apps' settings. What `squeezr setup` did for terminals stays."""
    installation = Installation(get_home_directory())
    if not installation.is_desktop_enabled:
        print_lines("The desktop apps are not pointed at Squeezr.")
        return
    installation.is_desktop_enabled = False
    apply_installation(build_local_target(), installation)


@desktop_app.command("status")
def show_desktop_status(as_json: JsonOption = False) -> None:
    """Say whether the desktop apps are pointed at a running proxy. Exits 3 if not."""
    home = get_home_directory()
    installation = Installation(home)
    runtime = find_running_proxy(home)
    configured_clients = list(installation.routes) if installation.is_desktop_enabled else []
    if as_json:
        print_json({"running": runtime is not None, "pointed": configured_clients})
    else:
        print_lines(f"The proxy is running on {runtime.url}." if runtime else "The proxy is not running.")
        print_lines(f"Desktop settings are in place for {', '.join(configured_clients) or 'no app'}.")
        if not runtime or not configured_clients:
            print_lines(f"Run `squeezr {'start' if configured_clients else 'desktop start'}`.")
    if not runtime or not configured_clients:
        raise typer.Exit(EXIT_NOT_RUNNING)


@ca_app.command("install")
def install_ca() -> None:
    """Make the CA, and print the variables that send a shell through the proxy: eval "$(squeezr ca install)" """
    from squeezr_addons.config.loader import load_settings
    from squeezr_addons.tls import trust

    home = get_home_directory()
    settings = load_settings(home).proxy
    proxy_url = f"http://127.0.0.1:{settings.mitm_port}"
    ca_variables = trust.install_ca(home, settings.intercept_hosts, os.environ, settings.ca_bundle)
    variables = ca_variables | trust.build_no_proxy_variables(os.environ)
    previous_proxy_url = os.environ.get("https_proxy") or os.environ.get("HTTPS_PROXY")
    if previous_proxy_url and previous_proxy_url != proxy_url:
        variables[trust.UPSTREAM_PROXY_VARIABLE] = previous_proxy_url
    variables |= {"HTTPS_PROXY": proxy_url, "https_proxy": proxy_url}
    for name, value in variables.items():
        typer.echo(_format_shell_export(name, value))
    hosts = ", ".join(settings.intercept_hosts) or "no host"
    typer.echo(f"The CA can sign only for {hosts}. A running proxy takes a new CA at `squeezr restart`.", err=True)


def _format_shell_export(name: str, value: str) -> str:
    """Return the statement that sets an environment variable: PowerShell on Windows, and POSIX shell elsewhere."""
    if os.name == "nt":
        escaped_value = value.replace("'", "''")
        return f"$env:{name} = '{escaped_value}'"
    return f"export {name}={shlex.quote(value)}"


@ca_app.command("path")
def print_ca_path() -> None:
    """Print the path of the CA's certificate."""
    from squeezr_addons.tls import authority

    certificate_path = authority.get_certificate_path(get_home_directory())
    if not certificate_path.exists():
        raise SqueezrError("there is no CA yet; `squeezr ca install` makes one")
    typer.echo(certificate_path)


@ca_app.command("remove")
def remove_ca() -> None:
    """Delete the CA and its key."""
    from squeezr_addons.tls import trust

    if trust.remove_ca(get_home_directory()):
        typer.echo("Deleted the CA and its key. A running proxy keeps them until it stops.")
    else:
        typer.echo("There is no CA.")


def build_local_target(project: Path | None = None) -> "InstallTarget":
    """Return the install target for this host: the `project` directory, or by default the user's global settings."""
    from squeezr_addons.clients.base import InstallTarget

    return InstallTarget(HostEnvironment(), get_home_directory(), project)


def plan_mcp_registration(target: "InstallTarget", only: str | None = None, skip: str | None = None) -> ChangesByOwner:
    """Return the edits that register Squeezr's MCP server with the clients that `only` and `skip` select."""
    from squeezr_addons.clients.registry import select_clients

    clients = select_clients(only, skip, target.host_environment)
    return {f"mcp {client.key}": client.plan_mcp_changes(target) for client in clients}


def apply_installation(
    target: "InstallTarget",
    installation: Installation,
    *,
    answers: dict[str, str] | None = None,
    extra_changes: Mapping[str, "Changes"] = {},
    confirm: Callable[[], bool] = lambda: True,
) -> None:
    """Print the plan that makes the service and the clients match `installation`, and apply it if `confirm` agrees.

    `answers` says how to connect clients, by key. By default the stored answers apply.
    """
    from squeezr_addons.edits.journal import Journal
    from squeezr_addons.setup.installer import Installer

    answers = answers or load_answers(target.home)
    hook_client_keys = {key for key, answer in answers.items() if answer == Connection.HOOK}
    installer = Installer(target, installation, hook_client_keys)
    journal = Journal(target.home)
    requested, plan = installer.preview_changes()
    if installer.service_notice:
        print_lines(f"{installer.service_notice}.")
    if installation.is_setup_done and not installation.service_manager:
        print_lines(
            "Nothing here can start the proxy at login or after a crash, so no client gets a permanent base URL.",
            "Each launch starts it instead. `squeezr start` keeps it running, as the dashboard requires.",
        )
    print_plan(journal, {**requested, **extra_changes})
    print_lines(*plan.notes)
    reported_problems = [*plan.problems, *journal.errors]
    print_warnings(reported_problems)
    if not confirm():
        return

    plan = installer.apply_changes(journal)
    save_answers(target.home, answers)
    for owner, edits in extra_changes.items():
        journal.sync_edits(owner, edits)
    print_lines(*_describe_installation(installer.installation))
    problems = [*plan.problems, *journal.errors]
    print_warnings(problem for problem in problems if problem not in reported_problems)
    if problems:
        raise typer.Exit(1)


def _describe_installation(installation: Installation) -> Iterable[str]:
    if installation.service_manager:
        url = f"http://127.0.0.1:{installation.port}"
        yield f"The proxy answers on {url}, and {installation.service_manager} keeps it running."
    if installation.find_changed_variables() or installation.aliased_programs:
        yield "Open a new terminal to use it."
    if installation.service_manager == "systemd" and installation.is_desktop_enabled:
        yield "Desktop apps get the variables at your next login."
    yield "Done. `squeezr uninstall` undoes all of it."
