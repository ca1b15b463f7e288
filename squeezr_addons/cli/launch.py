"""Runs one client through the proxy, for `squeezr run -- CLIENT`."""

import os
import shlex
import shutil
import signal
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from squeezr_addons.cli.formatting import format_usd
from squeezr_addons.cli.output import print_lines, print_warnings
from squeezr_addons.errors import SqueezrError
from squeezr_addons.system import get_home_directory

if TYPE_CHECKING:
    from squeezr_addons.accounting.models import Summary
    from squeezr_addons.clients.base import Client, Invocation
    from squeezr_addons.store.store import Store
    from squeezr_addons.store.tables import Route

_EXIT_COMMAND_NOT_FOUND = 127


def launch_client(command: list[str], launch_variables: dict[str, str], *, assume_yes: bool) -> NoReturn:
    """Run `command` with its model requests routed through the proxy, then exit with its exit code or signal.

    `launch_variables` override those of the environment.
    """
    from squeezr_addons.accounting.usage_store import UsageStatistics
    from squeezr_addons.clients.base import Invocation, LaunchConfig
    from squeezr_addons.clients.clouds import CloudLaunchError, build_redirect_variables
    from squeezr_addons.clients.registry import create_generic_client, find_client_by_program
    from squeezr_addons.service import control
    from squeezr_addons.service.child import run_child
    from squeezr_addons.service.runtime import is_port_available
    from squeezr_addons.store.store import Store
    from squeezr_addons.tls.trust import build_no_proxy_variables

    program = shutil.which(command[0])
    if program is None:
        typer.echo(f"squeezr: {command[0]!r} is not a program on PATH; install it, or give its path", err=True)
        raise typer.Exit(_EXIT_COMMAND_NOT_FOUND)
    client = find_client_by_program(program) or create_generic_client(Path(program).name)
    home = get_home_directory()
    invocation = Invocation([program, *command[1:]], {**os.environ, **launch_variables}, Path.cwd())
    if client.base_url_notice and not _confirm_proxy_use(client, home, assume_yes=assume_yes):
        _propagate_exit_code(run_child(invocation.command, invocation.environment, lambda _: None))
    port = _resolve_launch_port(home, invocation.working_directory)
    store = Store(home)
    route = _build_route(client, invocation, store, port)
    try:
        route = _add_clouds(route, invocation, store, port)
    except CloudLaunchError as error:
        typer.echo(f"squeezr: {client.name} connects directly, without Squeezr: {error}.", err=True)
        _propagate_exit_code(run_child(invocation.command, invocation.environment, lambda _: None))
    route, is_new_route = _register_route(route, store)
    control.join_shared_proxy(home, port)

    def ensure_proxy_running(client_pid: int) -> None:
        control.create_lease(home, client_pid)
        if is_port_available(home, port):
            with suppress(SqueezrError):  # the client reports the failed request, and the next call retries
                control.join_shared_proxy(home, port)

    with control.create_temp_directory(home) as temp_directory:
        launch_config = LaunchConfig(f"http://127.0.0.1:{port}/r/{route.id}", home, Path(temp_directory))
        cloud_variables = build_redirect_variables(route.clouds, launch_config)
        redirected = client.redirect_invocation(invocation, replace(launch_config, cloud_variables=cloud_variables))
        environment = {**redirected.environment, **build_no_proxy_variables(os.environ), **cloud_variables}
        environment = {name: value for name, value in environment.items() if value or name not in cloud_variables}
        exit_code = run_child(redirected.command, environment, ensure_proxy_running)
    if is_new_route:
        with suppress(OSError, SqueezrError):  # the terminal may be closed, and the exit code must still be returned
            store.routes.mark_route_ended(route)
            summary = UsageStatistics(store).get_route_summary(route.id)
            typer.echo(format_launch_summary(summary), err=True)
            resume_arguments = client.get_resume_arguments(command)
            if summary.totals.requests and resume_arguments:
                resume_command = shlex.join(["squeezr", "run", "--", command[0], *resume_arguments])
                typer.echo(f"To resume: {resume_command}", err=True)
    _propagate_exit_code(exit_code)


def _resolve_launch_port(home: Path, project: Path) -> int:
    """Return the proxy's port, and print the error of an invalid config file.

    Raise ConfigError only if the error leaves the ports or upstreams unknown, and no running proxy has their values.
    """
    from squeezr_addons.config.loader import ConfigError, load_usable_settings
    from squeezr_addons.config.schema import FallbackSettings
    from squeezr_addons.service.runtime import find_running_proxy

    try:
        settings = load_usable_settings(home, project)
    except ConfigError as error:
        runtime = find_running_proxy(home)
        if not runtime:
            raise
        print_warnings([f"{error}. No new rewrites until this is fixed."])
        return runtime.port
    if isinstance(settings, FallbackSettings):
        print_warnings([f"{settings.error}. No new rewrites until this is fixed."])
    return settings.proxy.port


def _confirm_proxy_use(client: "Client", home: Path, *, assume_yes: bool) -> bool:
    """Return True if `client` may use the proxy. If the user chooses its hook instead, install that."""
    from squeezr_addons.cli import consent

    previous_answer = consent.load_answers(home).get(client.key, "")
    answer = consent.request_consent(client, previous_answer, assume_yes=assume_yes)
    # A launch that asked nobody must not revoke the choice of the hook.
    if previous_answer != consent.Connection.HOOK or answer == consent.Connection.PROXY:
        consent.save_answers(home, {client.key: answer})
    if answer != consent.Connection.HOOK:
        return True

    from squeezr_addons.cli.changes import apply_changes
    from squeezr_addons.cli.setup_commands import build_local_target, plan_init_changes

    with redirect_stdout(sys.stderr):  # standard output belongs to the client
        undo_command = f"squeezr init --remove --global --only {client.key}"
        apply_changes(plan_init_changes([client], build_local_target()), dry_run=False, undo_command=undo_command)
        print_lines(f"From now on, run `{client.program}` by itself.")
    return False


def _build_route(client: "Client", invocation: "Invocation", store: "Store", port: int) -> "Route":
    from squeezr_addons.clients.base import resolve_upstreams
    from squeezr_addons.config.schema import LAUNCH_VARIABLES
    from squeezr_addons.store.tables import Route

    environment = invocation.environment
    return Route(
        client=client.name,
        project=str(invocation.working_directory),
        upstreams=resolve_upstreams(client, invocation, store.routes, port),
        variables={name: environment[name] for name in sorted(LAUNCH_VARIABLES) if environment.get(name)},
    )


def _add_clouds(route: "Route", invocation: "Invocation", store: "Store", port: int) -> "Route":
    """Return `route` with the clouds that `invocation` selects, and start its signer if it needs one.

    Raise CloudLaunchError if the client has to connect directly.
    """
    from msgspec import structs

    from squeezr_addons.clients import clouds
    from squeezr_addons.clients.registry import find_client_by_program

    client = find_client_by_program(invocation.command[0])
    variables = invocation.environment
    if client is None:
        selected_clouds = clouds.list_sdk_clouds(invocation)
    elif client.find_cloud_variables:
        variables = client.find_cloud_variables(invocation)
        selected_clouds = clouds.list_enabled_clouds(variables)
    else:
        return route
    if not selected_clouds:
        return route

    from squeezr_addons.service.aws_signer import AwsSigner, find_profile_region

    endpoints = {
        cloud.key: clouds.resolve_endpoint(cloud, variables, store.routes, port, lambda: find_profile_region(variables))
        for cloud in selected_clouds
    }
    route = structs.replace(route, clouds=endpoints)
    if not any(cloud.needs_signature(variables) for cloud in selected_clouds):
        return route
    try:
        return structs.replace(route, signer=AwsSigner(variables).start_server())
    except SqueezrError as error:
        raise clouds.CloudLaunchError(str(error)) from None


def _register_route(route: "Route", store: "Store") -> tuple["Route", bool]:
    """Store `route`, and return the route to use and whether it is new.

    If `store` is not writable, an equivalent route of an earlier launch is used, so that its conversations continue.
    """
    from squeezr_addons.store.database import StoreError

    try:
        return store.routes.add_route(route), True
    except StoreError as error:
        existing_route = store.routes.find_equivalent_route(route)
        if existing_route is None:
            raise
        typer.echo(f"squeezr: {error}. No new rewrites until this is fixed.", err=True)
        return existing_route, False


def _propagate_exit_code(exit_code: int) -> NoReturn:
    """Exit with `exit_code`. A negative value is the signal that ended the child, and is sent to this process."""
    if exit_code < 0:
        signal_number = -exit_code
        with suppress(OSError):
            signal.signal(signal_number, signal.SIG_DFL)
        os.kill(os.getpid(), signal_number)
    sys.exit(exit_code)


def format_launch_summary(summary: "Summary") -> str:
    """Return the line that `squeezr run -- CLIENT` prints when the client exits."""
    from squeezr_addons.compression.markers import format_count

    totals = summary.totals
    if not totals.requests:
        return "Squeezr: no model call came through. If the client called a model, it connected directly."
    verb = "saved" if totals.tokens_saved >= 0 else "added"
    line = f"Squeezr: {format_count(totals.requests, 'call')}, about {abs(totals.tokens_saved):,} input tokens {verb}"
    line += f" ({abs(totals.saved_pct):.0f}%)"
    if totals.cost_usd:
        outcome = "saving" if totals.net_usd >= 0 else "loss"
        basis = "API-equivalent" if totals.subscription_calls else "at list prices"
        line += f"; net {outcome} {format_usd(abs(totals.net_usd))} {basis}"
        line += f", {abs(totals.net_pct):.0f}% of the bill"
    for reason, cost in summary.compactions.items():
        line += f"; {format_count(cost.count, 'compaction')} ({reason}) removed {cost.tokens:,} tokens"
    for technique, usd in summary.list_cache_effects():
        line += f"; {technique} {'saved' if usd > 0 else 'cost'} {format_usd(abs(usd))}"
    if totals.binding_errors:
        line += f"; {format_count(totals.binding_errors, 'thinking-binding error')}, see `squeezr gain`"
    return line + "."
