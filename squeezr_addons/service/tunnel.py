"""A public URL for clients that call the model from their vendor's servers, as Cursor does.

cloudflared never connects to the proxy directly. It connects to `TunnelFilter`, which forwards only the model API
paths, and only under a secret path prefix that is new on each run.
"""

import asyncio
import hmac
import os
import re
import secrets
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mitmproxy import http, options
from mitmproxy.tools.dump import DumpMaster

from squeezr_addons.errors import SqueezrError
from squeezr_addons.system import write_private_file

MODEL_PATHS = frozenset({"/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/models"})

_CLOUDFLARED_CONFIG_FILE = "cloudflared.yml"
_TUNNEL_URL_PATTERN = re.compile(r"https://(?!api\.)[a-z0-9-]+\.trycloudflare\.com")
# The tunnel adds these headers, and the provider would not have received them without it.
_TUNNEL_HEADER_PREFIXES = ("cf-", "x-forwarded-", "cdn-loop", "origin", "sec-fetch-")


class TunnelFilter:
    """A mitmproxy addon that forwards `/SECRET/MODEL_PATH` to the route `route_id`, and responds 404 to the rest."""

    def __init__(self, route_id: str) -> None:
        self._route_id = route_id
        self.secret = secrets.token_hex(24)
        self.ready_event = asyncio.Event()

    def running(self) -> None:
        self.ready_event.set()

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        request = flow.request
        secret, slash, remaining_path = request.path.removeprefix("/").partition("/")
        has_secret = hmac.compare_digest(secret.encode(errors="replace"), self.secret.encode())
        api_path = slash + remaining_path.partition("?")[0]
        if not has_secret or api_path not in MODEL_PATHS:
            flow.response = http.Response.make(404)
            return
        request.path = f"/r/{self._route_id}/{remaining_path}"
        for name in {name for name in request.headers if name.lower().startswith(_TUNNEL_HEADER_PREFIXES)}:
            request.headers.pop(name, None)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        assert flow.response
        flow.response.stream = flow.response.raw_content is None


async def run_tunnel(home: Path, port: int, route_id: str, on_ready: Callable[[str], None]) -> None:
    """Run a tunnel to `port` until a signal arrives or cloudflared exits. `on_ready` receives the public base URL."""
    mode = f"reverse:http://127.0.0.1:{port}@127.0.0.1:0"
    master = DumpMaster(
        options.Options(mode=[mode], confdir=str(home / "mitmproxy")), with_termlog=False, with_dumper=False
    )
    master.options.update(rawtcp=False, body_size_limit="64m", tcp_timeout=3600, connection_strategy="lazy")
    tunnel_filter = TunnelFilter(route_id)
    master.addons.add(tunnel_filter)
    server_task = asyncio.create_task(master.run())
    await tunnel_filter.ready_event.wait()
    (listen_address,) = master.addons.get("proxyserver").listen_addrs()
    try:
        await _run_cloudflared(home, listen_address[1], lambda url: on_ready(f"{url}/{tunnel_filter.secret}/v1"))
    finally:
        master.shutdown()
        await server_task


async def _run_cloudflared(home: Path, port: int, on_url: Callable[[str], None]) -> None:
    # The `ingress` rules of the user's own config file would override --url, and could publish another service.
    config_path = home / _CLOUDFLARED_CONFIG_FILE
    write_private_file(config_path, "no-autoupdate: true\n")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TUNNEL_")}
    arguments = ["tunnel", "--no-autoupdate", "--url", f"http://127.0.0.1:{port}", "--config", str(config_path)]
    process = await asyncio.create_subprocess_exec(
        "cloudflared", *arguments, env=environment, stderr=asyncio.subprocess.PIPE
    )
    assert process.stderr
    is_stop_requested = False
    is_url_reported = False
    recent_lines = deque[str](maxlen=10)

    def terminate_process(*_: object) -> None:
        nonlocal is_stop_requested
        is_stop_requested = True
        with suppress(ProcessLookupError):
            process.terminate()

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, terminate_process)
    async for raw_line in process.stderr:
        line = raw_line.decode(errors="replace")
        recent_lines.append(line)
        match = _TUNNEL_URL_PATTERN.search(line)
        if match and not is_url_reported:
            is_url_reported = True
            on_url(match[0])
    await process.wait()
    if not is_stop_requested:
        raise SqueezrError(f"cloudflared exited with code {process.returncode}:\n{''.join(recent_lines).strip()}")
