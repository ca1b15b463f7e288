"""The transport to an MCP server that runs as a child process."""

import asyncio
import os
import re
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from subprocess import DEVNULL, PIPE

from squeezr_addons.config.schema import McpServerSettings
from squeezr_addons.gateway.jsonrpc import (
    MAX_MESSAGE_BYTES,
    TOO_LARGE_TEXT,
    BackgroundTasks,
    Message,
    TransportListener,
)

_EXIT_TIMEOUT_SECONDS = 1.0
_EDGE_BYTES = 100
_MESSAGE_ID_PATTERN = re.compile(
    rb'\A\s*\{\s*(?:"jsonrpc":\s*"2.0",\s*)?"id":\s*(\d{1,15})|"id":\s*(\d{1,15})[^{}\[\]]*\}\s*\Z'
)
# Terminates the process group $0 when the script's stdin closes, which happens even if the gateway gets SIGKILL.
_REAPER_SCRIPT = (
    "read _; kill -TERM -$0 || exit; for _ in 1 2 3 4 5; do sleep 0.2; kill -0 -$0 || exit; done; kill -KILL -$0"
)


def recover_message_id(raw: bytes) -> int | None:
    """Return the id at the start or end of the unparsable message `raw`, if there is one."""
    match = _MESSAGE_ID_PATTERN.search(raw[:_EDGE_BYTES] + b"{" + raw[-_EDGE_BYTES:])
    if not match:
        return None
    return int(match[1] or match[2])


class StdioTransport:
    def __init__(self, server: McpServerSettings, listener: TransportListener) -> None:
        self._server = server
        self._listener = listener
        self._tasks = BackgroundTasks()
        self._process: asyncio.subprocess.Process | None = None
        self._reaper: asyncio.subprocess.Process | None = None

    async def open_connection(self) -> None:
        server = self._server
        environment = os.environ | {name: os.path.expandvars(value) for name, value in server.env.items()}
        command = os.path.expanduser(server.command)
        process = await asyncio.create_subprocess_exec(
            shutil.which(command, path=environment.get("PATH")) or command,
            *server.args,
            stdin=PIPE,
            stdout=PIPE,
            env=environment,
            cwd=os.path.expanduser(server.cwd) or None,
            limit=MAX_MESSAGE_BYTES,
            start_new_session=True,
        )
        self._process = process
        if sys.platform != "win32":
            reaper_command = ["/bin/sh", "-c", _REAPER_SCRIPT, str(process.pid)]
            self._reaper = await asyncio.create_subprocess_exec(
                *reaper_command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, process_group=0
            )
        read_task = self._tasks.start_task(self._read_stdout(process))
        self._tasks.start_task(self._watch_process(process, read_task))

    def send_message(self, message: Message, headers: Mapping[str, str]) -> None:
        assert self._process
        assert self._process.stdin
        self._process.stdin.write(message.encode_line())

    def cancel_request(self, request_id: int) -> None:
        """Do nothing: a pipe has no per-request resources."""

    async def close(self) -> None:
        await self._tasks.stop_tasks()
        process = self._process
        if not process:
            return
        assert process.stdin
        process.stdin.close()
        await _wait_for_exit(process)
        if self._reaper:
            await self._reaper.communicate(b"\n")
        elif process.returncode is None:
            _kill_process_tree(process.pid)
        await _wait_for_exit(process)

    async def _watch_process(self, process: asyncio.subprocess.Process, read_task: asyncio.Task[None]) -> None:
        """Report the connection as lost when `process` exits or closes its stdout."""
        # Waiting for EOF is not enough, since the server's own children can hold the pipe open.
        while process.returncode is None and not read_task.done():
            await asyncio.wait([read_task], timeout=_EXIT_TIMEOUT_SECONDS)
        await asyncio.wait([read_task], timeout=_EXIT_TIMEOUT_SECONDS)
        await _wait_for_exit(process)
        if process.returncode is None:
            self._listener.on_connection_lost("closed its output")
        else:
            self._listener.on_connection_lost(f"exited with status {process.returncode}")

    async def _read_stdout(self, process: asyncio.subprocess.Process) -> None:
        """Pass each line to the listener until EOF. An oversized line fails the request that it responds to."""
        assert process.stdout
        oversized_edges = b""
        with suppress(asyncio.IncompleteReadError):
            while True:
                try:
                    line = await process.stdout.readuntil()
                except asyncio.LimitOverrunError as overrun:
                    chunk = await process.stdout.readexactly(overrun.consumed)
                    oversized_edges = (oversized_edges or chunk)[:_EDGE_BYTES] + chunk[-_EDGE_BYTES:]
                    continue
                if oversized_edges:
                    request_id = recover_message_id(oversized_edges + line)
                    self._listener.on_request_failed(request_id, f"sent a response {TOO_LARGE_TEXT}")
                elif not line.isspace():
                    self._listener.on_data_received(line)
                oversized_edges = b""


async def _wait_for_exit(process: asyncio.subprocess.Process) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(process.wait(), _EXIT_TIMEOUT_SECONDS)


def _kill_process_tree(pid: int) -> None:
    import psutil

    with suppress(psutil.Error):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            process.kill()
