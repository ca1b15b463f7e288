"""The gateway's entry points for the command line, and its server for one client on stdin and stdout."""

import asyncio
import logging
import shutil
import signal
import sys
import threading
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from squeezr_addons.compression.shell import get_program_name
from squeezr_addons.config.loader import USER_FILE
from squeezr_addons.config.schema import GatewaySettings, McpServerSettings
from squeezr_addons.errors import SqueezrError
from squeezr_addons.gateway.jsonrpc import (
    INVALID_REQUEST,
    MAX_MESSAGE_BYTES,
    TOO_LARGE_TEXT,
    BackgroundTasks,
    Message,
    RpcError,
    parse_batch,
)
from squeezr_addons.gateway.services import GatewayServices, load_gateway_config
from squeezr_addons.gateway.session import Session
from squeezr_addons.gateway.stdio_transport import recover_message_id
from squeezr_addons.store.store import run_cleanup_loop

# A script that pipes in its requests closes stdin immediately, and still expects the responses.
_SHUTDOWN_GRACE_SECONDS = 10
_OVERSIZED_LINE_TAIL_BYTES = 1000


def run_gateway(home: Path, config_path: Path | None, port: int | None, *, stdio: bool) -> None:
    """Serve the configured servers until interrupted, on stdio or over HTTP on `port`."""
    config = load_gateway_config(home, config_path)
    if not config.servers:
        raise SqueezrError(f"no servers are configured; add [[gateway.servers]] to {config_path or home / USER_FILE}")
    if stdio:
        _run_coroutine_until_interrupted(serve_stdio(_create_services(config, home)))
        return
    from squeezr_addons.gateway.http_server import serve_http

    _run_coroutine_until_interrupted(serve_http(_create_services(config, home), port or config.port, _print_url))


def wrap_server(home: Path, config_path: Path | None, command: Sequence[str]) -> None:
    """Serve only the server that `command` starts, on stdio, until interrupted."""
    program, *arguments = command
    if not shutil.which(program):
        raise SqueezrError(f"there is no program {program!r} to wrap")
    server = McpServerSettings(get_program_name(program), program, tuple(arguments))
    config = replace(load_gateway_config(home, config_path), servers=(server,))
    _run_coroutine_until_interrupted(serve_stdio(_create_services(config, home)))


async def serve_stdio(services: GatewayServices) -> None:
    """Serve one session until stdin or stdout closes, or SIGTERM arrives."""
    loop = asyncio.get_running_loop()
    client_closed = asyncio.Event()
    server_task = asyncio.current_task()
    assert server_task

    def write_message(message: Message) -> None:
        try:
            sys.stdout.buffer.write(message.encode_line())
            sys.stdout.buffer.flush()
        except OSError:
            client_closed.set()

    def handle_line(line: bytes) -> None:
        try:
            if len(line) > MAX_MESSAGE_BYTES:
                raise RpcError(f"the request is {TOO_LARGE_TEXT}", INVALID_REQUEST)
            for message in parse_batch(line):
                session.handle_message(message, write_message)
        except RpcError as error:
            write_message(error.to_response().with_id(recover_message_id(line)))

    def read_stdin() -> None:
        # `call_soon_threadsafe` raises RuntimeError once the loop is closed.
        with suppress(RuntimeError):
            for line in _read_stdin_lines():
                loop.call_soon_threadsafe(handle_line, line)
            loop.call_soon_threadsafe(client_closed.set)

    session = Session(services, write_message)
    background_tasks = BackgroundTasks()
    background_tasks.start_task(run_cleanup_loop(services.store.retention, services.settings))
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(server_task.cancel))
    threading.Thread(target=read_stdin, daemon=True).start()
    with suppress(asyncio.CancelledError):
        await client_closed.wait()
        await session.close(_SHUTDOWN_GRACE_SECONDS)
    await session.close()
    await background_tasks.stop_tasks()


def _read_stdin_lines() -> Iterator[bytes]:
    """Yield the non-blank lines of stdin. Of a line over `MAX_MESSAGE_BYTES`, only the start and end are kept."""
    # Not sys.stdin, whose lock a daemon thread must not hold when Python exits.
    with open(sys.stdin.fileno(), "rb", closefd=False) as stdin:
        while line := stdin.readline(MAX_MESSAGE_BYTES + 1):
            chunk = line if len(line) > MAX_MESSAGE_BYTES else b""
            while chunk and not chunk.endswith(b"\n"):
                chunk = stdin.readline(MAX_MESSAGE_BYTES)
                tail = (line[MAX_MESSAGE_BYTES:] + chunk)[-_OVERSIZED_LINE_TAIL_BYTES:]
                line = line[:MAX_MESSAGE_BYTES] + tail
            if not line.isspace():
                yield line


def _create_services(config: GatewaySettings, home: Path) -> GatewayServices:
    logging.getLogger(__package__).setLevel(config.log_level.upper())
    return GatewayServices(config, home)


def _print_url(url: str) -> None:
    print(f"squeezr: the MCP gateway is at {url}", file=sys.stderr, flush=True)


def _run_coroutine_until_interrupted(coroutine: Coroutine[None, None, None]) -> None:
    with suppress(KeyboardInterrupt):
        asyncio.run(coroutine)
