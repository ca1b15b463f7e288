"""Keeps the proxy's port bound while clients point at it and no proxy runs. `listener.spawn_holder` starts it.

Clients send their API keys to whichever program listens on their base URL, and any account can bind a free port. This
process has a copy of the proxy's listening socket, so a stop, restart or crash does not free the port. Until the next
proxy takes the socket, it responds 503 with the command that starts one. It exits once no client needs the port.
"""

import json
import os
import select
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from squeezr_addons.errors import SqueezrError
from squeezr_addons.service.listener import BUSY_RESPONSE, EXIT_REQUEST, IDLE_RESPONSE, TAKE_REQUEST, get_socket_path

_POLL_SECONDS = 1
_TIMEOUT_SECONDS = 5
_ACCEPT_RETRY_SECONDS = 0.1
_RECEIVE_BYTES = 1 << 16
_ERROR = {"type": "api_error", "message": "Squeezr is not running. Run `squeezr start`."}
_BODY = json.dumps({"type": "error", "error": _ERROR})
_UNAVAILABLE_RESPONSE = (
    "HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\nretry-after: 3\r\nconnection: close\r\n"
    f"content-length: {len(_BODY)}\r\n\r\n{_BODY}"
).encode()


class PortHolder:
    def __init__(
        self, home: Path, listener: socket.socket, control_socket: socket.socket, proxy_connection: socket.socket
    ) -> None:
        self._home = home
        self._listener = listener
        self._port: int = listener.getsockname()[1]
        self._control_socket = control_socket
        self._proxy_connection: socket.socket | None = proxy_connection
        """Open while a proxy accepts on the listener."""
        self._is_released = False

    def hold_port(self) -> None:
        """Return once no proxy has the listener and no client needs the port, or after `EXIT_REQUEST`."""
        self._listener.setblocking(False)
        while not self._is_released:
            if self._proxy_connection:
                readable = select.select([self._control_socket, self._proxy_connection], [], [])[0]
            else:
                readable = select.select([self._control_socket, self._listener], [], [], _POLL_SECONDS)[0]
            if self._proxy_connection and self._proxy_connection in readable:
                self._proxy_connection.close()
                self._proxy_connection = None
            if not self._proxy_connection and not self._is_port_needed():
                self._release_port()
                return
            try:
                if self._control_socket in readable:
                    self._handle_control_request()
                elif self._listener in readable:
                    threading.Thread(target=_send_unavailable, args=(self._listener.accept()[0],), daemon=True).start()
            except (OSError, RuntimeError):  # running out of descriptors or threads must not free the port
                time.sleep(_ACCEPT_RETRY_SECONDS)

    def _release_port(self) -> None:
        with suppress(OSError):
            get_socket_path(self._home, self._port).unlink()
        self._listener.close()
        self._is_released = True

    def _handle_control_request(self) -> None:
        with self._control_socket.accept()[0] as connection:
            connection.settimeout(_TIMEOUT_SECONDS)
            request = connection.recv(1)
            if not request:
                return
            if self._proxy_connection:
                connection.sendall(BUSY_RESPONSE)
            elif request == TAKE_REQUEST:
                socket.send_fds(connection, [IDLE_RESPONSE], [self._listener.fileno()])
                self._proxy_connection = connection.dup()
            elif request == EXIT_REQUEST:
                self._release_port()
            else:
                connection.sendall(IDLE_RESPONSE)

    def _is_port_needed(self) -> bool:
        """Return True if setup points clients at the port or a client is open, or if that cannot be read."""
        if not os.path.exists(get_socket_path(self._home, self._port)):  # no proxy could take the listener
            return False
        try:
            # These imports would double the memory of a holder that only waits for the proxy's exit.
            from squeezr_addons.service.control import has_active_lease
            from squeezr_addons.service.runtime import Installation

            installation = Installation(self._home)
            if installation.routes and installation.port == self._port:
                return True
            return has_active_lease(self._home)
        except ImportError:  # Squeezr was removed or replaced after this process started
            return os.path.exists(self._home / "setup.json")
        except (SqueezrError, OSError):
            return True


def _send_unavailable(connection: socket.socket) -> None:
    """Respond 503 on `connection`, and discard its request."""
    with connection, suppress(OSError):
        connection.settimeout(_TIMEOUT_SECONDS)
        connection.recv(_RECEIVE_BYTES)
        connection.sendall(_UNAVAILABLE_RESPONSE)
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(_RECEIVE_BYTES):  # closing with unread data would reset the connection
            pass


if __name__ == "__main__":
    PortHolder(Path(sys.argv[1]), *(socket.socket(fileno=int(number)) for number in sys.argv[2:])).hold_port()
