"""Starts and stops the proxy of a home directory.

Launches share one proxy. The first launch starts it, and it exits after the last. Each launch creates a lease,
which is a file named after its pid. Joining the proxy and stopping it both happen under the start lock, so no launch
joins a proxy that is about to exit.
"""

import http.client
import json
import logging
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path

import psutil

from squeezr_addons.config.loader import load_usable_settings
from squeezr_addons.config.schema import LAUNCH_VARIABLES
from squeezr_addons.errors import SqueezrError
from squeezr_addons.service.listener import hold_free_port, release_unused_ports
from squeezr_addons.service.login import SERVE_COMMAND
from squeezr_addons.service.runtime import (
    DRAIN_TIMEOUT_SECONDS,
    IDLE_TIMEOUT_SECONDS,
    START_LOG_FILE,
    TOKEN_FILE,
    Installation,
    PortInUseError,
    Runtime,
    compute_home_id,
    fetch_own_health,
    find_running_proxy,
    get_control_token,
    is_port_available,
    read_log_tail,
    read_runtime,
    require_available_ports,
)
from squeezr_addons.system import (
    HostEnvironment,
    acquire_file_lock,
    ensure_private_file,
    is_writable_directory,
    run_program,
)

START_TIMEOUT_SECONDS = 60
_STOP_TIMEOUT_SECONDS = IDLE_TIMEOUT_SECONDS + DRAIN_TIMEOUT_SECONDS + START_TIMEOUT_SECONDS
_LEASE_POLL_SECONDS = 0.5

_NO_WINDOW_FLAG = getattr(subprocess, "CREATE_NO_WINDOW", 0)

logger = logging.getLogger(__name__)


def wait_until[T](condition: Callable[[], T], timeout_seconds: float) -> T:
    """Call `condition` until its result is true or `timeout_seconds` have passed, and return the last result."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        result = condition()
        if result or time.monotonic() >= deadline:
            return result
        time.sleep(0.02)


# The proxy


def start_proxy(home: Path, host_environment: HostEnvironment, *, require_service: bool = False) -> Runtime:
    """Start the proxy, and return once it responds. A proxy that a launch started no longer exits when idle.

    If the installed service cannot be started, the proxy runs as a background process, unless `require_service` is set.
    """
    from squeezr_addons.service.autostart import get_service_manager

    with acquire_start_lock(home):
        runtime = find_running_proxy(home)
        if runtime:
            create_lease(home, runtime.pid)
            return runtime
        installation = Installation(home)
        if installation.routes:
            hold_free_port(home, installation.port)
        environment = installation.proxy_environment
        proxy_settings = load_usable_settings(home, environment=environment).proxy
        require_available_ports(home, proxy_settings.port, proxy_settings.mitm_port)
        if not installation.service_manager:
            return spawn_proxy(home, environment)
        try:
            run_program(get_service_manager(host_environment, home).start_command)
        except SqueezrError as error:  # as over SSH, where the manager may be unreachable
            if require_service:
                raise
            logger.warning("%s. The proxy starts without %s.", error, installation.service_manager)
            return spawn_proxy(home, _build_service_environment(installation))
        runtime = wait_until(lambda: find_running_proxy(home), START_TIMEOUT_SECONDS)
        if not runtime:
            raise create_start_error(home)
        return runtime


def _build_service_environment(installation: Installation) -> dict[str, str]:
    """Return this process's environment with the service's Squeezr and proxy variables instead of its own."""
    environment = {}
    for name, value in os.environ.items():
        if not (name.startswith("SQUEEZR_") or name.upper().endswith("_PROXY") or name in installation.variables):
            environment[name] = value
    return environment | installation.resolve_service_variables(os.environ)


def stop_proxy(home: Path, *, force: bool = False) -> bool:
    """Stop the proxy, or kill it if `force` is set, and wait for its exit. Return whether it was running."""
    runtime = read_runtime(home)
    if not (runtime and _find_proxy_process(runtime)):
        runtime = find_running_proxy(home)
    if runtime is None:
        return False
    process = _find_proxy_process(runtime)
    if process is None:
        return False
    with suppress(psutil.NoSuchProcess):
        if force:
            process.kill()
        elif find_running_proxy(home):
            if (home / TOKEN_FILE).exists() or is_writable_directory(home):
                send_control_request(home, runtime, "stop")
            else:
                process.terminate()
        elif not is_port_available(home, runtime.port):  # otherwise it is already shutting down
            raise SqueezrError(f"the proxy (pid {runtime.pid}) does not answer; `squeezr stop --force` kills it")
    if not wait_until(lambda: not _find_proxy_process(runtime), _STOP_TIMEOUT_SECONDS):
        raise SqueezrError(
            f"the proxy (pid {runtime.pid}) has not exited after {_STOP_TIMEOUT_SECONDS} seconds;"
            " `squeezr stop --force` kills it"
        )
    release_unused_ports(home)
    return True


def restart_proxy(home: Path, host_environment: HostEnvironment) -> Runtime:
    """Restart the proxy, or start it if it is not running, and return once it responds."""
    old_runtime = find_running_proxy(home)
    if not old_runtime:
        return start_proxy(home, host_environment)
    send_control_request(home, old_runtime, "restart")

    def find_new_proxy() -> Runtime | None:
        runtime = find_running_proxy(home)
        if runtime and runtime.started != old_runtime.started:
            return runtime
        return None

    wait_until(lambda: not _find_proxy_process(old_runtime) or find_new_proxy(), _STOP_TIMEOUT_SECONDS)
    new_runtime = wait_until(find_new_proxy, START_TIMEOUT_SECONDS)
    if not new_runtime:
        raise create_start_error(home)
    return new_runtime


def spawn_proxy(home: Path, environment: Mapping[str, str], *options: str) -> Runtime:
    """Start the proxy as a background process with the command-line `options`, and return once it responds."""
    log_path = Path(os.devnull)
    if is_writable_directory(home):
        log_path = ensure_private_file(home / START_LOG_FILE)
    with log_path.open("wb") as log_file:
        process = subprocess.Popen(
            [*SERVE_COMMAND, *options],
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            cwd=home if home.is_dir() else home.anchor,
            env={**environment, "SQUEEZR_HOME": os.fspath(home)},
            start_new_session=True,
            creationflags=_NO_WINDOW_FLAG,
        )
    wait_until(lambda: find_running_proxy(home) or process.poll() is not None, START_TIMEOUT_SECONDS)
    runtime = find_running_proxy(home)
    if not runtime:
        process.kill()
        raise create_start_error(home, log_path.read_text(encoding="utf-8", errors="replace")[-2000:])
    return runtime


def create_start_error(home: Path, output: str = "") -> SqueezrError:
    """Return an error that quotes the proxy's `output`, or else the end of its log."""
    details = output.strip() or "\n".join(read_log_tail(home, 10))
    return SqueezrError(f"the proxy did not start:\n{details}")


def send_control_request(home: Path, runtime: Runtime, action: str) -> None:
    """Request `action`, which is "stop" or "restart", without waiting for it to complete."""
    with closing(http.client.HTTPConnection("127.0.0.1", runtime.port, timeout=30)) as connection:
        try:
            headers = {"authorization": f"Bearer {get_control_token(home)}"}
            connection.request("POST", f"/squeezr/control/{action}", headers=headers)
            response = json.loads(connection.getresponse().read())
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise SqueezrError(f"the {action} request to the proxy on port {runtime.port} failed: {error}") from None
    if "error" in response:
        raise SqueezrError(f"the proxy rejected the {action} request and is still running: {response['error']}")


def _find_proxy_process(runtime: Runtime) -> psutil.Process | None:
    """Return the process of `runtime`, or None if it has exited or another program has reused its pid."""
    with suppress(psutil.Error):
        process = psutil.Process(runtime.pid)
        if process.create_time() < runtime.started + 2 and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


# Leases on the shared proxy


def acquire_start_lock(home: Path) -> AbstractContextManager[object]:
    return acquire_file_lock(home / "start.lock")


def join_shared_proxy(home: Path, port: int) -> None:
    """Return once the proxy of `home` responds on `port`. It keeps running at least until this process exits."""
    with acquire_start_lock(home):
        if not has_active_lease(home):
            _remove_stale_temp_directories(home)
        create_lease(home, os.getpid())
        if is_port_available(home, port):
            _spawn_shared_proxy(home, port)
            return
        if fetch_own_health(home, port) is None:
            raise PortInUseError(port)


def _spawn_shared_proxy(home: Path, port: int) -> None:
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in LAUNCH_VARIABLES and not name.startswith("AWS_")  # AWS credentials belong to one launch
    }
    spawn_proxy(home, environment | {"SQUEEZR_PORT": str(port)}, "--until-idle")


def create_lease(home: Path, pid: int) -> None:
    with suppress(OSError):  # a full disk must not fail a launch
        ensure_private_file(home / "launches" / str(pid))


def has_active_lease(home: Path) -> bool:
    """Return True if the process of any lease is alive. Stale leases that the search finds are deleted."""
    for lease in (home / "launches").glob("[0-9]*"):
        if _is_process_alive(int(lease.name)):
            return True
        with suppress(OSError):
            lease.unlink()
    return False


def start_idle_shutdown_thread(home: Path, stop_server: Callable[[], None]) -> None:
    """Start a thread that calls `stop_server` once no lease is active."""

    def watch_leases() -> None:
        while True:
            time.sleep(_LEASE_POLL_SECONDS)
            if has_active_lease(home):
                continue
            with acquire_start_lock(home):
                if not has_active_lease(home):
                    _remove_stale_temp_directories(home)
                    stop_server()
                    threading.Event().wait()  # hold the lock until the process exits

    threading.Thread(target=watch_leases, daemon=True).start()


def create_temp_directory(home: Path) -> AbstractContextManager[str]:
    """Return a launch's temporary directory.

    It can contain a copy of the user's settings, so its name has the pid, by which it is removed after a kill.
    """
    return tempfile.TemporaryDirectory(prefix=f"squeezr-{compute_home_id(home)}-{os.getpid()}-")


def _remove_stale_temp_directories(home: Path) -> None:
    with suppress(OSError):  # `gettempdir` fails on a full disk, and the proxy still has to exit
        for directory in Path(tempfile.gettempdir()).glob(f"squeezr-{compute_home_id(home)}-*"):
            pid_text = directory.name.split("-")[2]
            if pid_text.isdecimal() and not _is_process_alive(int(pid_text[:9])):
                shutil.rmtree(directory, ignore_errors=True)


def _is_process_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
