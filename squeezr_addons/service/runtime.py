"""The state that the proxy shares with other processes: its files in the home directory, and its health endpoint.

`status` and `statusline` load this module, so it imports slow libraries only where it uses them.
"""

import hashlib
import hmac
import http.client
import json
import os
import re
import secrets
import socket
import time
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from squeezr_addons.errors import SqueezrError
from squeezr_addons.system import ensure_private_file, is_writable_directory, write_private_file

RUNTIME_FILE = "runtime.json"
INSTALLATION_FILE = "setup.json"
TOKEN_FILE = "token"
NEXT_TOKEN_FILE = "token.next"
LOG_FILE = "squeezr.log"
START_LOG_FILE = "start.log"
"""The output of the last background proxy, including the traceback of a crash."""

HEALTH_PATH = "/squeezr/health"

DRAIN_TIMEOUT_SECONDS = 600
"""How long a proxy that is shutting down waits for the responses in progress."""
IDLE_TIMEOUT_SECONDS = 60
"""How long a restart keeps accepting requests before it drains, waiting for a time with none in progress."""

MAX_LOG_BYTES = 2 << 20
_LOG_BACKUP_COUNT = 3
_LOG_POLL_SECONDS = 0.2


# runtime.json


class Runtime(NamedTuple):
    """The process that serves a home directory. The field names are the keys of runtime.json."""

    pid: int
    port: int
    mitm_port: int | None
    version: str
    started: float
    """The start time, in seconds since the epoch."""
    problems: list[str] | None = None
    """The result of the self-test, or None until it has run."""

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


def write_runtime(home: Path, runtime: Runtime) -> None:
    write_private_file(home / RUNTIME_FILE, json.dumps(runtime._asdict(), indent=2) + "\n")


def read_runtime(home: Path) -> Runtime | None:
    """Return the contents of runtime.json, which are stale if the last proxy was killed."""
    try:
        return Runtime(**json.loads((home / RUNTIME_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def find_running_proxy(home: Path) -> Runtime | None:
    """Return the proxy of `home`, or None if it does not respond."""
    stored_runtime = read_runtime(home)
    if stored_runtime:
        reported_runtime = _fetch_runtime(home, stored_runtime.port)
        if reported_runtime and reported_runtime.started == stored_runtime.started:
            return stored_runtime
        if reported_runtime:
            return reported_runtime
    if is_writable_directory(home):
        return None

    # A proxy may be running that could not write runtime.json.
    from squeezr_addons.config.loader import load_usable_settings

    settings = load_usable_settings(home, environment=Installation(home).proxy_environment)
    return _fetch_runtime(home, settings.proxy.port)


def _fetch_runtime(home: Path, port: int) -> Runtime | None:
    """Return what the health endpoint on `port` reports, if it belongs to the proxy of `home`."""
    health = fetch_own_health(home, port)
    if health is None or "started" not in health:
        return None
    return Runtime(health["pid"], port, health["mitm_port"], health["version"], health["started"])


def fetch_own_health(home: Path, port: int, timeout_seconds: float = 10) -> dict[str, Any] | None:
    """Return the health body on `port` if the listener proves that it is the proxy of `home`, and otherwise None.

    Any program can bind a free port and replay a health body, so the listener must answer a new challenge.
    """
    challenge = secrets.token_hex(16)
    health = fetch_health(port, timeout_seconds, challenge)
    if health is None or health.get("home") != compute_home_id(home):
        return None
    token = read_control_token(home)
    if token and health.get("proof") == compute_token_proof(token, port, challenge):
        return health
    # A proxy has no proof if it could not write its token, or if it was started before an upgrade.
    return health if _is_own_listener(health.get("pid"), port) else None


def _is_own_listener(pid: object, port: int) -> bool:
    """Return True if `pid` is a process of this account that listens on `port`."""
    import psutil

    with suppress(psutil.Error, TypeError, ValueError, OverflowError):
        process = psutil.Process(int(str(pid)))
        if process.username() != psutil.Process().username():
            return False
        connections = process.net_connections("tcp")
        return any(item.status == psutil.CONN_LISTEN and item.laddr.port == port for item in connections)
    return False


# setup.json


class Installation:
    """The choices of `squeezr setup` and `squeezr desktop`, as stored in setup.json.

    This is not a dataclass, because importing `dataclasses` would be a tenth of the run time of `squeezr status`.
    """

    def __init__(self, home: Path) -> None:
        self._stored_values = _read_installation_file(home / INSTALLATION_FILE)
        values = self._stored_values
        self.is_setup_done: bool = values.get("done", False)
        """Whether `squeezr setup` has run."""
        self.port: int = values.get("port", 0)
        """The port in the clients' base URLs."""
        self.service_manager: str = values.get("manager", "")
        """The name of the service manager that starts the proxy at login, if any."""
        self.environment: dict[str, str] = values.get("environment", {})
        """The variables of that service, which inherits none from a shell. Setup stores no credentials in them."""
        self.routes: dict[str, str] = values.get("routes", {})
        """Route ids, by client name."""
        self.upstreams: dict[str, dict[str, str]] = values.get("upstreams", {})
        """A copy of each route's upstreams, by client name, in case the store is lost."""
        self.aliased_programs: list[str] = values.get("launched", [])
        """The programs that an alias starts through `squeezr run`."""
        self.variables: dict[str, str] = values.get("variables", {})
        """The variables that every new shell should have."""
        self.is_system_proxy_enabled: bool = values.get("system_proxy", False)
        self.is_desktop_enabled: bool = values.get("desktop", False)

    @property
    def proxy_environment(self) -> Mapping[str, str]:
        """The environment of the proxy that `squeezr start` would start."""
        return self.environment if self.service_manager else os.environ

    def list_credential_variables(self) -> list[str]:
        """Return the names of the service's proxy variables whose URL has a user name or password."""
        return [name for name, url in self.environment.items() if name.upper().endswith("_PROXY") and "@" in url]

    def resolve_service_variables(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Return the service's variables. A proxy URL is taken from `inherited` if it only adds credentials."""
        variables = dict(self.environment)
        for name, value in self.environment.items():
            if remove_url_credentials(inherited.get(name, "")) == value:
                variables[name] = inherited.get(name, value)
        return variables

    def save_file(self, home: Path) -> None:
        values = self._stored_values | {
            "done": self.is_setup_done,
            "port": self.port,
            "manager": self.service_manager,
            "environment": self.environment,
            "routes": self.routes,
            "upstreams": self.upstreams,
            "launched": self.aliased_programs,
            "variables": self.variables,
            "system_proxy": self.is_system_proxy_enabled,
            "desktop": self.is_desktop_enabled,
        }
        write_private_file(home / INSTALLATION_FILE, json.dumps(values, indent=2) + "\n")

    def find_changed_variables(self, environment: Mapping[str, str] = os.environ) -> list[str]:
        """Return the names of the variables whose value in `environment` is not the one that setup exports."""
        return [name for name, value in self.variables.items() if environment.get(name) != value]


def remove_url_credentials(url: str) -> str:
    """Return the proxy's `url` without its user name and password. Its scheme is optional."""
    scheme = re.match(r"(?:\w+://)?", url)
    assert scheme
    return scheme[0] + url[scheme.end() :].rpartition("@")[2]


def _read_installation_file(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise SqueezrError(f"{path} is corrupt; delete it and run `squeezr setup` again: {error}") from None


# The control token. Every account on this machine can connect to a loopback port, but only this user can read it.


def get_control_token(home: Path) -> str:
    """Return the token of `home`. It is created on first use, and each start of the proxy replaces it."""
    path = home / TOKEN_FILE
    if not path.exists():
        temp_path = home / f"{TOKEN_FILE}.{secrets.token_hex(4)}.tmp"
        write_private_file(temp_path, secrets.token_urlsafe(32))
        with suppress(FileExistsError):  # another process created it first
            os.link(temp_path, path)
        temp_path.unlink()
    return path.read_text(encoding="utf-8").strip()


def read_control_token(home: Path) -> str:
    """Return the token of `home`, or an empty string if it has none."""
    try:
        return (home / TOKEN_FILE).read_text(encoding="utf-8").strip()
    except (OSError, ValueError):
        return ""


def rotate_control_token(home: Path) -> None:
    """Replace the token of `home` by the one that `prepare_next_token` wrote, or by a new one. Raises OSError."""
    prepare_next_token(home)
    (home / NEXT_TOKEN_FILE).replace(home / TOKEN_FILE)


def prepare_next_token(home: Path) -> str:
    """Return the token of the next proxy process of `home`, creating it on first use. Raises OSError."""
    path = home / NEXT_TOKEN_FILE
    if not path.exists():
        write_private_file(path, secrets.token_urlsafe(32))
    return path.read_text(encoding="utf-8")


def compute_token_proof(token: str, port: int, challenge: str) -> str:
    """Return the MAC with which the listener on `port` shows that it has `token`. `hook` computes the same value."""
    key = token.encode()[: hashlib.blake2b.MAX_KEY_SIZE]
    return hashlib.blake2b(f"{port} {challenge}".encode(errors="replace"), key=key).hexdigest()


def is_control_token(home: Path, token: str) -> bool:
    if not token:
        return False
    try:
        expected_token = get_control_token(home)
    except OSError:  # the file could not be created
        return False
    return hmac.compare_digest(token.encode(errors="replace"), expected_token.encode())


def parse_bearer_token(authorization: str) -> str:
    """Return the token in the header value `authorization`, or an empty string if its scheme is not Bearer."""
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


# The log


def configure_file_logging(home: Path, *, file_only: bool) -> None:
    """Send log records to the rotating log of `home`, and warnings also to the terminal unless `file_only` is set.

    Credentials are masked. A record that cannot be written is dropped, and the next record opens the file again.
    """
    import logging.handlers

    from squeezr_addons.compression.secrets import mask_credentials

    class MaskingFormatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return mask_credentials(super().format(record))

    logging.raiseExceptions = False
    with suppress(OSError):
        ensure_private_file(home / LOG_FILE)
    handler = logging.handlers.RotatingFileHandler(
        home / LOG_FILE, "a", MAX_LOG_BYTES, _LOG_BACKUP_COUNT, "utf-8", delay=True, errors="backslashreplace"
    )
    handler.setFormatter(MaskingFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    root_logger = logging.getLogger()
    for terminal_handler in root_logger.handlers:
        terminal_handler.setLevel(logging.CRITICAL if file_only and is_writable_directory(home) else logging.WARNING)
        terminal_handler.setFormatter(MaskingFormatter("squeezr: %(message)s"))  # it may be `START_LOG_FILE`
    root_logger.addHandler(handler)
    logging.getLogger("squeezr_addons").setLevel(logging.INFO)


def read_log_tail(home: Path, line_count: int) -> list[str]:
    """Return the last `line_count` lines of the log, including its rotated files."""
    backup_paths = [home / f"{LOG_FILE}.{number}" for number in range(1, _LOG_BACKUP_COUNT + 1)]
    lines: list[str] = []
    for path in (home / LOG_FILE, *backup_paths):
        if len(lines) < line_count and path.exists():
            lines = path.read_text(encoding="utf-8", errors="replace").splitlines() + lines
    return lines[-line_count:]


def follow_log(home: Path) -> Iterator[str]:
    """Return an endless iterator over the lines that are logged after this call, across rotations."""
    path = home / LOG_FILE

    def get_size() -> int:
        return path.stat().st_size if path.exists() else 0

    def iter_lines(offset: int) -> Iterator[str]:
        while True:
            size = get_size()
            if size and size != offset:
                with path.open("rb") as file:
                    if size > offset:  # otherwise the file was rotated
                        file.seek(offset)
                    text = file.read().decode(errors="replace")
                    offset = file.tell()
                yield from text.splitlines()
            time.sleep(_LOG_POLL_SECONDS)

    return iter_lines(get_size())


# Ports


class PortInUseError(SqueezrError):
    def __init__(self, port: int, variable: str = "SQUEEZR_PORT") -> None:
        super().__init__(
            f"port {port} is held by {_describe_port_owner(port)}. Stop that, or choose another port with {variable}"
            " or with `squeezr ports`"
        )


def compute_home_id(home: Path) -> str:
    return hashlib.sha256(os.fsencode(home.resolve())).hexdigest()[:16]


def fetch_health(port: int, timeout_seconds: float = 2.0, challenge: str = "") -> dict[str, Any] | None:
    """Return the body of the health endpoint on `port`, or None if no Squeezr responds there."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=timeout_seconds)
    try:
        connection.request("GET", f"{HEALTH_PATH}?challenge={challenge}")
        body = json.loads(connection.getresponse().read(65_536))
    except (OSError, ValueError, http.client.HTTPException):
        return None
    finally:
        connection.close()
    if isinstance(body, dict) and body.get("service") == "squeezr":
        return body
    return None


def is_port_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def is_port_available(home: Path, port: int) -> bool:
    """Return True if a new proxy of `home` can listen on `port`: it is free, or only the holder of `home` has it."""
    if is_port_free(port):
        return True
    from squeezr_addons.service.listener import is_holder_idle

    return is_holder_idle(home, port) or is_port_free(port)  # a holder that is no longer needed exits when asked


def require_available_ports(home: Path, port: int, mitm_port: int, ignored_ports: Container[int | None] = ()) -> None:
    """Raise PortInUseError if `port` or `mitm_port` is neither available to `home` nor in `ignored_ports`."""
    for number, variable in ((port, "SQUEEZR_PORT"), (mitm_port, "SQUEEZR_MITM_PORT")):
        if number not in ignored_ports and not is_port_available(home, number):
            raise PortInUseError(number, variable)


def _describe_port_owner(port: int) -> str:
    import psutil

    from squeezr_addons.service.listener import HOLDER_MODULE

    health = fetch_health(port)
    if health:
        return f"another Squeezr (pid {health.get('pid')})"
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            for connection in process.net_connections("tcp"):
                if connection.status != psutil.CONN_LISTEN or connection.laddr.port != port:
                    continue
                match process.cmdline():
                    case [_, _, _, module, holder_home, *_] if module == HOLDER_MODULE:
                        return f"Squeezr for the clients of {holder_home} (pid {process.pid})"
                return f"{process.name()} (pid {process.pid})"
    return "a program of another user"
