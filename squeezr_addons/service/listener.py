"""Shares the proxy's listening socket with `port_holder`, so that the port stays bound while no proxy runs.

The holder listens on a Unix socket in the home directory, which only this account can reach. A request is one byte:

- `TAKE_REQUEST`: the response carries the listening descriptor. The holder accepts nothing until this connection ends.
- `STATE_REQUEST`: the response is `IDLE_RESPONSE`. A holder that is no longer needed exits instead.
- `EXIT_REQUEST`: the holder exits.

While a proxy has the listener, the response to every request is `BUSY_RESPONSE`.
"""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

HOLDER_MODULE = "squeezr_addons.service.port_holder"
SOCKET_FILE_PATTERN = "port-[0-9]*.sock"
TAKE_REQUEST = b"T"
STATE_REQUEST = b"S"
EXIT_REQUEST = b"X"
IDLE_RESPONSE = b"I"
BUSY_RESPONSE = b"B"

_MAX_SOCKET_PATH_BYTES = 100
_TIMEOUT_SECONDS = 10


def get_socket_path(home: Path, port: int) -> Path:
    return home / f"port-{port}.sock"


def has_holder(home: Path, port: int) -> bool:
    """Return True if the holder of `home` has `port`, with or without a proxy."""
    return bool(_send_request(home, port, STATE_REQUEST))


def is_holder_idle(home: Path, port: int) -> bool:
    """Return True if the holder of `home` has `port`, and no proxy accepts on it."""
    return _send_request(home, port, STATE_REQUEST) == IDLE_RESPONSE


def release_port(home: Path, port: int) -> None:
    """Return once the holder of `home` has freed `port`, even if clients point at it. A proxy's port stays bound."""
    _send_request(home, port, EXIT_REQUEST)


def release_unused_ports(home: Path) -> None:
    """Return once each holder of `home` that is no longer needed has freed its port."""
    for path in home.glob(SOCKET_FILE_PATTERN):
        port_text = path.stem.removeprefix("port-")
        if port_text.isdecimal():
            _send_request(home, int(port_text), STATE_REQUEST)


def take_listener(home: Path, port: int) -> tuple[socket.socket, socket.socket] | None:
    """Return the holder's listener on `port` and the connection whose closing gives it back, or None if it has none."""
    with suppress(OSError), ExitStack() as cleanup:
        connection = cleanup.enter_context(_connect_to_holder(home, port))
        connection.sendall(TAKE_REQUEST)
        descriptors = socket.recv_fds(connection, 1, 1)[1]
        if descriptors:
            cleanup.pop_all()
            os.set_inheritable(descriptors[0], False)
            return socket.socket(fileno=descriptors[0]), connection
    return None


def hold_free_port(home: Path, port: int) -> None:
    """Start a holder of `port` if that is free, so that it stays bound even if the proxy then fails to start."""
    if sys.platform != "win32":
        with suppress(OSError), socket.create_server(("127.0.0.1", port)) as listener:
            spawn_holder(home, listener).close()


def spawn_holder(home: Path, listener: socket.socket) -> socket.socket:
    """Start a holder of `listener`, and return a connection as `take_listener` does. Raises OSError."""
    import subprocess
    import threading

    path = get_socket_path(home, listener.getsockname()[1])
    path.unlink(missing_ok=True)  # the caller has the port, so no other holder has it
    connection, holder_connection = socket.socketpair()
    with holder_connection, socket.socket(socket.AF_UNIX) as control_socket, ExitStack() as cleanup:
        cleanup.enter_context(connection)
        _call_with_short_path(control_socket.bind, path)
        path.chmod(0o600)
        control_socket.listen()
        descriptors = (listener.fileno(), control_socket.fileno(), holder_connection.fileno())
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", HOLDER_MODULE, home, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=home.anchor,
            pass_fds=descriptors,
            start_new_session=True,
        )
        cleanup.pop_all()
    threading.Thread(target=process.wait, daemon=True).start()  # reaps a holder that exits first
    return connection


def _send_request(home: Path, port: int, request: bytes) -> bytes:
    """Return the response of the holder of `port` to `request`, or b"" if there is no holder or it has exited."""
    with suppress(OSError), _connect_to_holder(home, port) as connection:
        connection.sendall(request)
        return connection.recv(1)
    return b""


def _connect_to_holder(home: Path, port: int) -> socket.socket:
    """Return a connection to the holder of `port`. Raises OSError if there is none, as on Windows."""
    path = get_socket_path(home, port)
    path.stat()
    with ExitStack() as cleanup:
        connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(_TIMEOUT_SECONDS)
        _call_with_short_path(connection.connect, path)
        cleanup.pop_all()
    return connection


def _call_with_short_path(method: Callable[[str], None], path: Path) -> None:
    """Call a socket's `method` with `path`, or with its relative form if it is too long for a socket address."""
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH_BYTES:
        method(os.fspath(path))
        return
    previous_directory = os.open(os.curdir, os.O_RDONLY)  # it has no path if it was deleted
    try:
        os.chdir(path.parent)
        method(path.name)
    finally:
        os.fchdir(previous_directory)
        os.close(previous_directory)
