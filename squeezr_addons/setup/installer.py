"""Plans and applies `squeezr setup`, and deletes the data on `squeezr uninstall`.

Clients must keep working if a step fails, so the service is installed first, and the clients are changed only once
the proxy responds.
"""

import sys
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from squeezr_addons.clients import claude_code, codex
from squeezr_addons.clients.base import Changes, Client, InstallTarget, resolve_upstreams
from squeezr_addons.clients.clouds import CloudLaunchError, list_enabled_clouds
from squeezr_addons.clients.registry import CLIENTS
from squeezr_addons.config.loader import load_settings
from squeezr_addons.config.schema import ENVIRONMENT_VARIABLES, ProxySettings
from squeezr_addons.edits.journal import Journal
from squeezr_addons.errors import SqueezrError
from squeezr_addons.service import control
from squeezr_addons.service.autostart import ServiceManager, get_service_manager
from squeezr_addons.service.listener import SOCKET_FILE_PATTERN, release_unused_ports
from squeezr_addons.service.runtime import (
    Installation,
    find_running_proxy,
    remove_url_credentials,
    require_available_ports,
)
from squeezr_addons.setup.environment import (
    ShellVariable,
    plan_profile_changes,
    plan_session_changes,
    plan_trust_changes,
)
from squeezr_addons.store.signature_backup import SIGNATURE_BACKUP_FILE
from squeezr_addons.store.store import Store, open_existing_store
from squeezr_addons.store.tables import Route
from squeezr_addons.system import HostEnvironment, try_run_program
from squeezr_addons.tls import authority, trust

# The owners of setup's changes in the journal.
SERVICE_OWNER = "service"
TRUST_OWNER = "trust"
CLIENTS_OWNER = "setup"

_DESKTOP_CLIENTS = (claude_code.CLIENT, codex.CLIENT)
_SQUEEZR_VARIABLES = ("SQUEEZR_HOME", "SQUEEZR_PORT", "SQUEEZR_MITM_PORT")
_PROXY_VARIABLES = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY")
_SERVICE_VARIABLES = (
    *(name for name in ENVIRONMENT_VARIABLES if name.endswith(("_PORT", "_UPSTREAM"))),
    *_PROXY_VARIABLES,
    "SQUEEZR_COMPANY_PROXY",
    *map(str.lower, _PROXY_VARIABLES),
    *trust.CA_BUNDLE_VARIABLES,
    "CURL_CA_BUNDLE",
)
"""The variables that the service copies from the shell: those that set its ports and its connections to providers."""

# Data is deleted by name, because SQUEEZR_HOME may contain other files too.
_DATA_DIRECTORIES = ("launches", "mitmproxy", "approvals")
_DATA_FILE_PATTERNS = (
    *(
        f"{store}{part}"
        for store in ("squeezr.db", "squeezr.damaged-*.db")
        for part in ("", "-wal", "-shm", "-journal")
    ),
    "squeezr.rescue.lock",
    SIGNATURE_BACKUP_FILE,
    "squeezr.log",
    "squeezr.log.[0-9]",
    "start.log",
    "start.lock",
    "instance.lock",
    "ca.lock",
    "runtime.json",
    SOCKET_FILE_PATTERN,
    "cloudflared.yml",
    "token",
    "token.next",
    "token.*.tmp",
    "setup.json",
    "consent.json",
    "changes.json",
    "changes.lock",
    "launches/[0-9]*",
    *(f"mitmproxy/{name}" for name in ("mitmproxy-ca*", "mitmproxy-dhparam.pem", "squeezr-ca.pem", "*-bundle.pem")),
    *(f"approvals/*{state}" for state in (".asked", ".approved", ".denied")),
    "dashboard.html",
    "ai-*.key",
)


@dataclass(slots=True)
class SetupPlan:
    """What sends this machine's clients through the proxy."""

    changes: Changes = field(default_factory=list)
    routes: dict[str, Route] = field(default_factory=dict)
    """By client name."""
    variables: dict[str, ShellVariable] = field(default_factory=dict)
    aliased_programs: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Installer:
    """Makes the service, the trust store and the clients match `installation`."""

    target: InstallTarget
    installation: Installation
    """The user's choices. The installer fills in the other fields."""
    hook_client_keys: Container[str] = ()
    """The clients that get their hook instead of the proxy."""
    service_notice: str = field(default="", init=False)
    """Why no service is installed although there is a service manager, and the remedy."""

    def __post_init__(self) -> None:
        host_environment = self.target.host_environment
        installation = self.installation
        manager = get_service_manager(host_environment, self.target.home)
        stored_environment = dict(installation.environment) if installation.service_manager else {}
        needs_service = installation.is_setup_done or installation.is_desktop_enabled
        # A manager that is already in use is not probed, because it may be unreachable over SSH.
        if needs_service and (installation.service_manager or try_run_program(manager.probe_command)):
            installation.service_manager = manager.name
        else:
            installation.service_manager = ""
        if installation.is_system_proxy_enabled and not installation.service_manager:
            raise SqueezrError(f"--system-proxy needs {manager.name}, since every program would depend on the proxy")
        for name in _SERVICE_VARIABLES:
            value = host_environment.environment.get(name)
            if value and (name in ENVIRONMENT_VARIABLES or value != installation.variables.get(name)):
                installation.environment[name] = value
        self._remove_proxy_credentials(manager, stored_environment)

    def _remove_proxy_credentials(self, manager: ServiceManager, stored_environment: dict[str, str]) -> None:
        """Remove the credentials from the service's variables, and give up a service that would then lack them.

        Raise SqueezrError if the installation is of no use without the service.
        """
        installation = self.installation
        names = installation.list_credential_variables()
        for name in names:
            installation.environment[name] = remove_url_credentials(installation.environment[name])
        if not names:
            return
        if installation.service_manager:
            # An earlier setup has checked the manager, which may be unreachable over SSH.
            is_unchanged = all(stored_environment.get(name) == installation.environment[name] for name in names)
            if manager.has_proxy_credentials() or (is_unchanged and not try_run_program(manager.probe_command)):
                return
            self.service_notice = (
                f"{names[0]} has credentials, which Squeezr does not store, so a login service would lack them."
                f" To get the service, set {trust.UPSTREAM_PROXY_VARIABLE} to that URL {manager.variable_location}."
                " Then repeat this command"
            )
            if installation.is_system_proxy_enabled or not installation.is_setup_done:
                raise SqueezrError(self.service_notice)
        installation.service_manager = ""
        for name in names:  # each launch passes its own value to the proxy
            del installation.environment[name]

    @property
    def proxy_settings(self) -> ProxySettings:
        return load_settings(self.target.home, environment=self.installation.environment).proxy

    def preview_changes(self) -> tuple[dict[str, Changes], SetupPlan]:
        """Return the changes by owner, and the plan for the clients, without changing anything."""
        plan = plan_clients(
            self.target, self.installation, self.proxy_settings, self.hook_client_keys, create_routes=False
        )
        changes_by_owner = {
            SERVICE_OWNER: self._plan_service_changes(),
            TRUST_OWNER: self._plan_trust_changes(),
            CLIENTS_OWNER: plan.changes,
        }
        return changes_by_owner, plan

    def apply_changes(self, journal: Journal) -> SetupPlan:
        """Make the changes, record them in `journal`, save the installation, and return the plan for the clients."""
        home = self.target.home
        installation = self.installation
        if installation.service_manager:
            is_new_ca = authority.ensure_ca(home, self.proxy_settings.intercept_hosts)
            trust.write_bundles(home, installation.environment, self.proxy_settings.ca_bundle)
            self._start_service(journal, force_restart=is_new_ca)
            journal.sync_edits(TRUST_OWNER, self._plan_trust_changes())
            if journal.list_pending_edits(self._plan_trust_changes()):
                installation.is_system_proxy_enabled = False
        plan = plan_clients(self.target, installation, self.proxy_settings, self.hook_client_keys, create_routes=True)
        installation.port = self.proxy_settings.port
        installation.routes = {name: route.id for name, route in plan.routes.items()}
        installation.upstreams = {name: route.upstreams for name, route in plan.routes.items()}
        if installation.is_setup_done:
            installation.variables = {name: variable.value for name, variable in plan.variables.items()}
        else:
            installation.variables = {}
        installation.aliased_programs = plan.aliased_programs
        installation.save_file(home)
        journal.sync_edits(CLIENTS_OWNER, plan.changes)
        if not installation.service_manager:
            journal.undo_edits(lambda owner: owner in (SERVICE_OWNER, TRUST_OWNER))
        release_unused_ports(home)
        return plan

    def _plan_service_changes(self) -> Changes:
        if not self.installation.service_manager:
            return []
        return get_service_manager(self.target.host_environment, self.target.home).changes

    def _plan_trust_changes(self) -> Changes:
        if not self.installation.is_system_proxy_enabled:
            return []
        return plan_trust_changes(self.target.host_environment, self.target.home)

    def _start_service(self, journal: Journal, *, force_restart: bool) -> None:
        """Install the service, and return once its proxy responds with the current settings."""
        home = self.target.home
        stored_installation = Installation(home)
        runtime = find_running_proxy(home)
        proxy_settings = self.proxy_settings
        current_ports = (runtime.port, runtime.mitm_port) if runtime else ()
        require_available_ports(home, proxy_settings.port, proxy_settings.mitm_port, ignored_ports=current_ports)
        is_up_to_date = (
            stored_installation.service_manager == self.installation.service_manager
            and stored_installation.environment == self.installation.environment
            and current_ports == (proxy_settings.port, proxy_settings.mitm_port)
        )
        try:
            # The lock keeps a launch from taking the port between the old proxy's exit and the service's start.
            with control.acquire_start_lock(home):
                pending_edits = journal.list_pending_edits(self._plan_service_changes())
                if force_restart or not is_up_to_date or pending_edits:
                    control.stop_proxy(home)
                if pending_edits:  # a manager keeps the definition that it has loaded, even after the file changes
                    journal.undo_edits(lambda owner: owner == SERVICE_OWNER)
                stored_installation.service_manager = self.installation.service_manager
                stored_installation.environment = self.installation.environment
                stored_installation.save_file(home)
                journal.sync_edits(SERVICE_OWNER, self._plan_service_changes())
                if journal.list_pending_edits(self._plan_service_changes()):
                    raise SqueezrError("; ".join(journal.errors) or "the service could not be installed")
                control.start_proxy(home, self.target.host_environment, require_service=True)
        except SqueezrError as error:
            if not stored_installation.routes:
                journal.undo_edits(lambda owner: owner == SERVICE_OWNER)
                stored_installation.service_manager = ""
                stored_installation.save_file(home)
            raise SqueezrError(f"no client was changed, since {error}") from None


def plan_clients(
    target: InstallTarget,
    installation: Installation,
    proxy_settings: ProxySettings,
    hook_client_keys: Container[str],
    *,
    create_routes: bool,
) -> SetupPlan:
    """Return the plan without changing any client. If `create_routes` is set, missing routes are added to the store."""
    plan = SetupPlan()
    host_environment = target.host_environment
    for client in CLIENTS:
        is_in_terminal = installation.is_setup_done and client.is_installed(host_environment)
        is_on_desktop = installation.is_desktop_enabled and _has_desktop_app(client, host_environment)
        if not (is_in_terminal or is_on_desktop):
            continue
        if client.key in hook_client_keys:
            plan.changes += [*client.plan_mcp_changes(target), *client.plan_compression_changes(target)]
        elif _uses_cloud(client, target):
            plan.notes.append(
                f"{client.name} uses a cloud, whose region and credentials belong to one launch. So it goes through"
                f" Squeezr only when `squeezr run -- {client.program}` or its alias starts it."
            )
            if is_in_terminal and host_environment.has_program(client.program):
                plan.aliased_programs.append(client.program)
        elif client.plan_base_url_changes and installation.service_manager:
            try:
                route = _get_persistent_route(client, target, installation, proxy_settings.port, create_routes)
                _add_route(plan, client, target, route, proxy_settings.port)
            except SqueezrError as error:
                plan.problems.append(f"{client.name} is left as it is: {error}")
        elif client.can_use_proxy and is_in_terminal and host_environment.has_program(client.program):
            plan.aliased_programs.append(client.program)
    _add_variables(plan, target, installation, proxy_settings)
    if installation.is_setup_done:
        _add_profile_changes(plan, host_environment)
    if installation.service_manager and (installation.is_desktop_enabled or host_environment.platform == "win32"):
        _add_session_changes(plan, host_environment)
    return plan


def list_installed_clients(host_environment: HostEnvironment) -> list[Client]:
    """Return the clients that are installed, as a program or as a desktop app."""
    return [
        client
        for client in CLIENTS
        if client.is_installed(host_environment) or _has_desktop_app(client, host_environment)
    ]


def _uses_cloud(client: Client, target: InstallTarget) -> bool:
    """Return True if the environment or the settings of `client` select Bedrock, Vertex AI or Foundry."""
    if client.find_cloud_variables is None:
        return False
    try:
        return bool(list_enabled_clouds(client.find_cloud_variables(target.create_invocation(client.program))))
    except CloudLaunchError:  # each launch reports the reason
        return True
    except SqueezrError:  # its settings are invalid, which planning its route reports
        return False


def _has_desktop_app(client: Client, host_environment: HostEnvironment) -> bool:
    if client not in _DESKTOP_CLIENTS:
        return False
    if client.is_installed(host_environment):
        return True
    return client is claude_code.CLIENT and (host_environment.app_data_directory / "Claude").is_dir()


def _get_persistent_route(
    client: Client, target: InstallTarget, installation: Installation, port: int, should_store: bool
) -> Route:
    """Return a route to the base URLs that `client` had before setup. It is reused while those do not change."""
    store = Store(target.home) if should_store else open_existing_store(target.home)
    invocation = target.create_invocation(client.program)
    upstreams = resolve_upstreams(client, invocation, store.routes, port, installation.port, allow_missing_route=True)
    existing_route = store.routes.get_route(installation.routes.get(client.name, ""))
    if existing_route and existing_route.upstreams == upstreams:
        return existing_route
    if not existing_route:
        # If the store was lost, the client's base URL names a missing route, whose upstreams are in setup.json.
        saved_upstreams = installation.upstreams.get(client.name, {})
        upstreams = {provider: url or saved_upstreams.get(provider, "") for provider, url in upstreams.items()}
    route = Route("NEW", client.name, upstreams=upstreams)
    if should_store:
        return store.routes.add_route(route, is_persistent=True)
    return route


def _add_route(plan: SetupPlan, client: Client, target: InstallTarget, route: Route, port: int) -> None:
    """Add `route` to `plan`, with the changes or the variable that make it the base URL of `client`."""
    assert client.plan_base_url_changes
    url = f"http://127.0.0.1:{port}/r/{route.id}"
    (upstream_url,) = route.upstreams.values()
    changes_or_variable = client.plan_base_url_changes(target, url)
    if isinstance(changes_or_variable, str):
        flag_variable = ""
        if client is claude_code.CLIENT and not upstream_url:
            flag_variable = claude_code.TOOL_SEARCH_VARIABLE
        check_command = (sys.executable, "-P", "-m", "squeezr_addons.service.port_check", str(target.home), str(port))
        plan.variables[changes_or_variable] = ShellVariable(url, upstream_url, flag_variable, check_command)
    else:
        plan.changes += changes_or_variable
    plan.changes += client.plan_autostart_changes(target)
    plan.routes[client.name] = route
    if upstream_url:
        plan.notes.append(f"The requests of {client.name} will go on to {upstream_url}, as they do now.")


def _add_variables(
    plan: SetupPlan, target: InstallTarget, installation: Installation, proxy_settings: ProxySettings
) -> None:
    environment = target.host_environment.environment
    values = {}
    if plan.routes or plan.aliased_programs:
        values = {name: environment[name] for name in _SQUEEZR_VARIABLES if environment.get(name)}
    bundle_path = str(authority.get_bundle_path(target.home))
    if codex.CLIENT.name in plan.routes:
        values["CODEX_CA_CERTIFICATE"] = bundle_path
    if installation.is_system_proxy_enabled:
        values |= dict.fromkeys(trust.CA_BUNDLE_VARIABLES, bundle_path)
        values["HTTPS_PROXY"] = f"http://127.0.0.1:{proxy_settings.mitm_port}"
    has_upstream_proxy = any(
        name.lower() in ("https_proxy", "http_proxy", "all_proxy") for name in installation.environment
    )
    if installation.is_system_proxy_enabled or (plan.routes and has_upstream_proxy):
        values |= trust.build_no_proxy_variables(installation.environment)
    if "SQUEEZR_HOME" in values:
        values["SQUEEZR_HOME"] = str(target.home)
    plan.variables |= {name: ShellVariable(value) for name, value in values.items()}


def _add_profile_changes(plan: SetupPlan, host_environment: HostEnvironment) -> None:
    changes = plan_profile_changes(host_environment, plan.variables, plan.aliased_programs)
    plan.changes += changes
    if plan.aliased_programs:
        prefix = "In a new terminal, these start" if changes else "No profile could take an alias; start these"
        plan.notes.append(f"{prefix} through `squeezr run --`: {', '.join(plan.aliased_programs)}.")


def _add_session_changes(plan: SetupPlan, host_environment: HostEnvironment) -> None:
    """Add the changes that set the variables of `plan` for desktop apps.

    Except on Windows, a variable that replaces a profile's own base URL is omitted, because the session would still
    route to that URL after the profile has changed.
    """
    values = {}
    for name, variable in plan.variables.items():
        if host_environment.platform == "win32" or not variable.expected_value:
            values[name] = variable.value
    omitted_names = plan.variables.keys() - values.keys()
    if omitted_names:
        plan.notes.append(
            f"Desktop apps do not get {', '.join(omitted_names)}, since your shell has a value of its own."
        )
    plan.changes += plan_session_changes(host_environment, values)


def delete_data(home: Path) -> list[str]:
    """Delete Squeezr's files in `home`, and return the names that remain, such as the user's config file."""
    # A process that is killed during a write leaves its temporary file.
    temp_file_patterns = [f"{pattern}.[0-9]*.tmp" for pattern in _DATA_FILE_PATTERNS]
    for pattern in (*_DATA_FILE_PATTERNS, *temp_file_patterns):
        for path in list(home.glob(pattern)):
            if not path.is_dir():
                path.unlink(missing_ok=True)
    for directory in (*(home / name for name in _DATA_DIRECTORIES), home):
        with suppress(OSError):
            directory.rmdir()
    return sorted(path.name for path in home.glob("*"))
