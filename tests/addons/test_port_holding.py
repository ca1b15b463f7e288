import asyncio
import socket

from squeezr_addons.addons.port_holding import PortHolding


class OptionReporter:
    """A server that sends each client the TCP_NODELAY option of its connection."""

    async def handle_stream(self, reader, writer):
        option = writer.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        writer.write(b"on" if option else b"off")
        writer.close()


def test_accepted_connection_sends_small_writes_at_once(tmp_path):
    async def fetch_option():
        # No holder process starts without a home directory.
        server = await PortHolding(tmp_path / "missing")._start_server(OptionReporter(), "127.0.0.1", 0)
        async with server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            option = await reader.read()
            writer.close()
        return option

    assert asyncio.run(fetch_option()) == b"on"
