"""The reports of `squeezr discover` and `squeezr doctor`. Neither needs a running proxy."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from squeezr_addons.accounting.models import Period, Totals
from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.clients.base import Client, InstallTarget, Invocation
from squeezr_addons.clients.registry import CLIENTS, CLIENTS_BY_KEY
from squeezr_addons.config.loader import load_settings
from squeezr_addons.conversation.models import ATTESTATION
from squeezr_addons.edits.journal import Journal
from squeezr_addons.errors import SqueezrError
from squeezr_addons.service import self_test, status
from squeezr_addons.service.runtime import Installation, find_running_proxy
from squeezr_addons.setup.installer import list_installed_clients
from squeezr_addons.store.store import Store, open_existing_store
from squeezr_addons.system import HostEnvironment

_RECENT_RECORD_COUNT = 1000
_REPAIR_COMMANDS = {"init": "squeezr init", "mcp": "squeezr mcp install"}


def discover_clients(host_environment: HostEnvironment, home: Path, working_directory: Path) -> list[dict[str, Any]]:
    """Return a row for each client: whether it is installed, how it is connected, and what traffic it has sent."""
    statistics = UsageStatistics(open_existing_store(home))
    totals_by_client = statistics.get_summary(Period()).by_client
    recent_records = statistics.list_recent_records(_RECENT_RECORD_COUNT)
    installation = Installation(home)
    owners = {owner for entry in Journal(home).list_entries() for owner in entry.owners}
    rows = []
    for client in CLIENTS:
        connections = []
        proxy_connection = _describe_proxy_connection(client, host_environment, installation, working_directory)
        if proxy_connection:
            connections.append(proxy_connection)
        if f"init {client.key}" in owners or f"init {client.key} {working_directory}" in owners:
            connections.append("init")
        if f"mcp {client.key}" in owners:
            connections.append("MCP")
        totals = totals_by_client.get(client.name, Totals())
        records = [record for record in recent_records if record.origin.client == client.name]
        reasons = [reason for record in records for reason in record.skip_reasons]
        rows.append(
            {
                "tool": client.name,
                "installed": client.is_installed(host_environment),
                "connected_by": connections,
                "requests": totals.requests,
                "hooked_results": totals.results,
                "tokens_saved": totals.tokens_saved,
                "last_seen": records[0].timestamp if records else None,
                "most_often_left_alone": max(dict.fromkeys(reasons), key=reasons.count, default=None),
            }
        )
    return rows


def _describe_proxy_connection(
    client: Client, host_environment: HostEnvironment, installation: Installation, working_directory: Path
) -> str:
    """Return how `client` reaches the proxy from this shell and `working_directory`, or an empty string."""
    route_id = installation.routes.get(client.name)
    if not route_id:
        return "alias" if client.program in installation.aliased_programs else ""
    try:
        upstreams = client.find_upstreams(Invocation([client.program], host_environment.environment, working_directory))
    except SqueezrError:
        return "base URL (its settings cannot be read)"
    if any(route_id in url for url in upstreams.values()):
        return "base URL"
    return "base URL (not in effect here)"


def run_diagnostics(home: Path) -> dict[str, list[str]]:
    """Run every check now, and return the problems by check name."""

    def get_port() -> int:
        runtime = find_running_proxy(home)
        return runtime.port if runtime else Installation(home).port

    checks: dict[str, Callable[[], list[str]]] = {
        "settings": lambda: _check_settings(home),
        "proxy and ports": lambda: status.check_proxy(home, find_running_proxy(home)),
        "pipeline": self_test.check_pipeline,
        "store": lambda: (
            self_test.check_store(open_existing_store(home)) + _check_store_size(home, open_existing_store(home))
        ),
        "home": lambda: status.check_home(home),
        "clients' settings": lambda: self_test.check_setup(home, open_existing_store(home), get_port()),
        "service, hooks and MCP": lambda: _check_integrations(Journal(home)) + _check_init_paths(home),
        "this shell": lambda: status.check_shell(home),
        "today's traffic": lambda: _check_traffic(open_existing_store(home)),
    }
    return {name: _run_check(check) for name, check in checks.items()}


def list_notes(home: Path) -> dict[str, str]:
    """Return, by check name, why a check has nothing to test and what to run next, and each used client's remedies."""
    notes = {}
    with suppress(SqueezrError):  # `run_diagnostics` reports it
        installation = Installation(home)
        if not find_running_proxy(home):
            notes["proxy and ports"] = "not running. `squeezr start` starts it, and so does `squeezr run -- CLIENT`."
        if not list_installed_clients(HostEnvironment()):
            notes["clients' settings"] = "no client found. Install one, then run `squeezr setup`."
        elif not installation.routes and not installation.aliased_programs:
            notes["clients' settings"] = "no client is set up to use the proxy. `squeezr setup` does that."
        if not Journal(home).list_entries():
            notes["service, hooks and MCP"] = "none is installed."
        if not installation.variables:
            notes["this shell"] = "setup has set no variable."
        totals = UsageStatistics(open_existing_store(home)).get_summary(Period("day")).totals
        if not totals.requests and not totals.results:
            notes["today's traffic"] = "no traffic yet. Try `squeezr run -- claude`, or another client."
        served_clients = _list_served_clients(home)
        for client in CLIENTS:
            is_connected = client.name in installation.routes or client.program in installation.aliased_programs
            if client.base_url_remedy and (is_connected or client.name in served_clients):
                notes[client.name] = client.base_url_remedy
    return notes


def describe_proxy_removal_effects(home: Path) -> list[str]:
    """Return the consequences of `uninstall` for the conversations that went through the proxy, if there are any."""
    served_clients = _list_served_clients(home)
    if not served_clients:
        return []
    lines = ["A conversation that continues without Squeezr pays for one cache miss and loses its earlier thinking."]
    for client in CLIENTS:
        if client.base_url_remedy and client.name in served_clients:
            lines.append(f"{client.name}: {client.base_url_remedy}")
    return lines


def _list_served_clients(home: Path) -> list[str]:
    """Return the names of the clients whose requests the proxy has recorded, or none if the store is unreadable."""
    try:
        totals_by_client = UsageStatistics(open_existing_store(home)).get_summary(Period()).by_client
    except SqueezrError:
        return []
    return [name for name, totals in totals_by_client.items() if totals.requests]


def _run_check(check: Callable[[], list[str]]) -> list[str]:
    try:
        return check()
    except SqueezrError as error:
        return [str(error)]


def _check_settings(home: Path) -> list[str]:
    load_settings(home, Path.cwd())
    return []


def _check_store_size(home: Path, store: Store) -> list[str]:
    max_mb = load_settings(home).store.max_mb
    if store.retention.get_size_mb() < max_mb:
        return []
    return [f"The store has reached {max_mb} MB, so nothing new is rewritten. Raise store.max_mb, or `squeezr purge`."]


def _check_integrations(journal: Journal) -> list[str]:
    problems = []
    for entry in journal.list_entries(lambda owner: owner != "setup"):
        if journal.list_pending_edits([entry.edit]):
            owner_type = min(entry.owners).split()[0]
            command = _REPAIR_COMMANDS.get(owner_type, "squeezr setup")
            problems.append(f"{entry.edit.target} is missing a Squeezr setting. `{command}` fixes that.")
    return [*dict.fromkeys(problems), *journal.errors]


def _check_init_paths(home: Path) -> list[str]:
    """Return a problem for each client that now reads its rules or hook from another file than `init` wrote."""
    entries = Journal(home).list_entries()
    problems = []
    for owner in sorted({owner for entry in entries for owner in entry.owners if owner.startswith("init ")}):
        client_key, _, project = owner.removeprefix("init ").partition(" ")
        client = CLIENTS_BY_KEY.get(client_key)
        if not client:
            continue
        target = InstallTarget(HostEnvironment(), home, Path(project) if project else None)
        written_paths = {entry.edit.target for entry in entries if owner in entry.owners}
        for edit in client.plan_compression_changes(target):
            if edit.target not in written_paths and not edit.is_applied():
                command = f"squeezr init --only {client_key}{'' if project else ' --global'}"
                problems.append(f"{client.name} reads {edit.target}, which lacks Squeezr's part. `{command}` adds it.")
    return problems


def _check_traffic(store: Store) -> list[str]:
    summary = UsageStatistics(store).get_summary(Period("day"))
    problems = []
    error_count = summary.totals.binding_errors
    if error_count:
        problems.append(
            f"Thinking-binding errors today: {error_count}."
            " Keep each conversation on Squeezr, or off it, from its start."
        )
    if ATTESTATION in summary.skip_reasons:
        problems.append(
            "Requests of Claude Code carried an attestation token today, as they do through HTTPS_PROXY. The token may"
            " cover the whole body, so Squeezr forwards them unchanged and saves nothing. Behind a base URL there is no"
            " token: use `squeezr run -- claude` or `squeezr setup`. `squeezr init --global` needs no proxy."
        )
    return problems
