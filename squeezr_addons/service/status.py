"""Reports whether the proxy runs, and its problems. Shell prompts and scripts call this, so it imports little."""

import time
from pathlib import Path
from typing import Any

from squeezr_addons import __version__
from squeezr_addons.config.loader import load_usable_settings
from squeezr_addons.config.schema import FallbackSettings
from squeezr_addons.service.runtime import (
    Installation,
    PortInUseError,
    Runtime,
    find_running_proxy,
    require_available_ports,
)
from squeezr_addons.store.database import list_corrupt_stores
from squeezr_addons.store.store import STORE_FILE, open_existing_store
from squeezr_addons.system import is_writable_directory


def get_status(home: Path) -> dict[str, Any]:
    """Return the body of `squeezr status --json`."""
    installation = Installation(home)
    runtime = find_running_proxy(home)
    settings = load_usable_settings(home, Path.cwd(), installation.proxy_environment)
    config_problems = []
    if isinstance(settings, FallbackSettings):
        config_problems.append(f"{settings.error}. No new rewrites until this is fixed.")
    overrides = open_existing_store(home).overrides.get_overrides()
    port = runtime.port if runtime else settings.proxy.port
    self_test_problems = runtime.problems if runtime else None
    return {
        "running": runtime is not None,
        "version": runtime.version if runtime else __version__,
        "pid": runtime and runtime.pid,
        "port": port,
        "mitm_port": runtime.mitm_port if runtime else settings.proxy.mitm_port,
        "uptime_seconds": runtime and max(0, round(time.time() - runtime.started)),
        "mode": overrides.mode or settings.compression.mode,
        "bypass": overrides.bypass,
        "service": installation.service_manager or None,
        "self_test": runtime and _get_self_test_state(home, self_test_problems),
        "problems": [*config_problems, *check_proxy(home, runtime), *check_home(home), *(self_test_problems or ())],
    }


def _get_self_test_state(home: Path, problems: list[str] | None) -> str:
    if problems is None and is_writable_directory(home):
        return "running"
    return "passed" if problems == [] else "failed"


def check_home(home: Path) -> list[str]:
    """Return the problems of `home`: a corrupt store, or no write access."""
    problems = [
        "The store was corrupt, and its readable rows were recovered. A conversation that lost a rewrite pays for one"
        f" cache miss. The corrupt file is kept as {path}; delete it to clear this notice."
        for path in list_corrupt_stores(home / STORE_FILE)
    ]
    if not is_writable_directory(home):
        problems.append(
            f"{home} cannot be written. Stored rewrites are replayed, and nothing new is rewritten."
            " Check its permissions and free space."
        )
    return problems


def check_proxy(home: Path, runtime: Runtime | None) -> list[str]:
    """Return the problems of the running proxy `runtime` or, if that is None, the problems of having none."""
    if runtime and runtime.version != __version__:
        return [f"Version {__version__} is installed, and {runtime.version} runs. `squeezr restart` fixes that."]
    if runtime:
        return []
    installation = Installation(home)
    proxy_settings = load_usable_settings(home, environment=installation.proxy_environment).proxy
    try:
        require_available_ports(home, proxy_settings.port, proxy_settings.mitm_port)
    except PortInUseError as error:
        return [f"The proxy cannot start: {error}."]
    if installation.routes:
        return ["Clients are set up to use the proxy. Claude Code and Codex start it; for others, run `squeezr start`."]
    return []


def check_shell(home: Path) -> list[str]:
    """Return the problems of this process's environment. Only a command run by the user has the user's variables."""
    names = Installation(home).find_changed_variables()
    if not names:
        return []
    verb = "is" if len(names) == 1 else "are"
    return [
        f"In this shell, {', '.join(names)} {verb} not as setup left it."
        " Open a new terminal; if you have changed it on purpose, run `squeezr setup` again."
    ]
