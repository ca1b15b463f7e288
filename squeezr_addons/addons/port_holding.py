"""Makes the reverse proxy listen on a socket that it shares with `service.port_holder`."""

import asyncio
import logging
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from mitmproxy import addonmanager, ctx
from mitmproxy.proxy.mode_servers import AsyncioServerInstance, ReverseInstance

from squeezr_addons.service.listener import spawn_holder, take_listener

_RESPAWN_DELAY_SECONDS = 5

logger = logging.getLogger(__name__)


class PortHolding:
    """Takes the listener from the holder or starts a holder, and gives the listener back when the server stops."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._supervision_tasks: dict[ReverseInstance, asyncio.Task[None]] = {}

    def load(self, loader: addonmanager.Loader) -> None:
        if sys.platform == "win32":  # it cannot pass descriptors over a Unix socket
            return

        async def listen(server: ReverseInstance, host: str, port: int) -> list[Any]:
            if host != "127.0.0.1" or not port or server.mode.transport_protocol != "tcp":
                return await AsyncioServerInstance.listen(server, host, port)
            return [await self._start_server(server, host, port)]

        # mitmproxy has no option for an existing socket.
        ReverseInstance.listen = listen  # type: ignore[method-assign,assignment]
        ctx.master.addons.get("proxyserver").servers.changed.connect(self._release_stopped_servers)

    async def _start_server(self, server: ReverseInstance, host: str, port: int) -> asyncio.Server:
        listener, connection = take_listener(self._home, port) or (socket.create_server((host, port)), None)
        # asyncio sets TCP_NODELAY only on the connections of a socket object whose protocol is IPPROTO_TCP.
        listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())
        if connection is None:
            connection = self._try_spawn_holder(listener)
            if connection is None:
                logger.warning("no port holder can start in %s, so port %d is freed on exit", self._home, port)
        asyncio_server = await asyncio.start_server(server.handle_stream, sock=listener)
        self._supervision_tasks[server] = asyncio.create_task(self._supervise_holder(listener, connection))
        return asyncio_server

    def _try_spawn_holder(self, listener: socket.socket) -> socket.socket | None:
        with suppress(OSError):  # the home directory is not writable
            return spawn_holder(self._home, listener)
        return None

    async def _supervise_holder(self, listener: socket.socket, connection: socket.socket | None) -> None:
        """Start another holder whenever there is none. Cancelling this closes `connection`."""
        while True:
            if connection:
                with connection, suppress(OSError):
                    connection.setblocking(False)
                    await asyncio.get_running_loop().sock_recv(connection, 1)
            await asyncio.sleep(_RESPAWN_DELAY_SECONDS)
            connection = self._try_spawn_holder(listener)

    def _release_stopped_servers(self) -> None:
        for server in self._supervision_tasks.keys() - set(ctx.master.addons.get("proxyserver").servers):
            self._supervision_tasks.pop(server).cancel()
