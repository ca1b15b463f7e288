"""Starts the proxy for a client that `squeezr setup` connected: `python -m squeezr_addons.service.on_demand HOME ROLE`.

A client retries a proxy that is down for minutes, or forever. So setup gives each client this program in two roles:

- `mcp` is an MCP server without tools, because a client keeps such a process for as long as it is open. It starts the
  proxy whenever that is down. If the first start fails, so does `initialize`, and Codex exits with the error.
- `hook` runs before each prompt of Claude Code, which ignores a failed MCP server. It blocks the prompt with the error.

An optional third argument names the client's base URL variable. If that has another URL, the proxy is not needed.
"""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from squeezr_addons import __version__
from squeezr_addons.errors import SqueezrError
from squeezr_addons.service.runtime import Installation, find_running_proxy, is_port_available
from squeezr_addons.system import HostEnvironment

_POLL_SECONDS = 1
_RESTART_DELAY_SECONDS = 5
"""How long the proxy must be down. A restart, by the user or the service manager, has priority during this time."""
_BLOCK_PROMPT_EXIT_CODE = 2
_INTERNAL_ERROR_CODE = -32603
_METHOD_NOT_FOUND_CODE = -32601


def is_proxy_needed(home: Path, base_url_variable: str) -> bool:
    """Return True if setup is in effect, and the client's `base_url_variable`, if it has one, is a route of setup."""
    route_ids = Installation(home).routes.values()
    if not base_url_variable:
        return bool(route_ids)
    return any(f"/r/{route_id}" in os.environ.get(base_url_variable, "") for route_id in route_ids)


def ensure_proxy_running(home: Path, base_url_variable: str) -> str:
    """Start the proxy if the client needs it. Return an error message for the user, or an empty string."""
    try:
        if not is_proxy_needed(home, base_url_variable):
            return ""
        runtime = find_running_proxy(home)
        if not runtime:
            from squeezr_addons.service import control

            with control.acquire_start_lock(home):
                if not is_proxy_needed(home, base_url_variable):  # `uninstall` had the lock
                    return ""
                runtime = control.start_proxy(home, HostEnvironment())
        expected_port = Installation(home).port
    except (SqueezrError, OSError) as error:
        return f"Squeezr could not start: {error}. Fix that and run `squeezr start`, or run `squeezr uninstall`."
    if runtime.port != expected_port:
        return f"Squeezr runs on port {runtime.port}, but this client uses {expected_port}. Run `squeezr setup`."
    return ""


def _watch_proxy(home: Path, base_url_variable: str) -> None:
    """Start the proxy whenever it has been down for `_RESTART_DELAY_SECONDS`. Never returns."""
    from squeezr_addons.service import control

    last_open_time = time.monotonic()
    while True:
        with suppress(SqueezrError):  # setup.json is invalid, which `ensure_proxy_running` reports
            if is_proxy_needed(home, base_url_variable):
                control.create_lease(home, os.getpid())  # `squeezr stop` then says that a client is open
                if not is_port_available(home, Installation(home).port):
                    last_open_time = time.monotonic()
                elif time.monotonic() - last_open_time >= _RESTART_DELAY_SECONDS:
                    ensure_proxy_running(home, base_url_variable)
                    last_open_time = time.monotonic()
        time.sleep(_POLL_SECONDS)


def _build_response(request: dict[str, Any], start_error: str) -> dict[str, Any]:
    """Return the `result` or `error` member of the response to `request`."""
    method = request.get("method")
    if method == "initialize" and start_error:
        return {"error": {"code": _INTERNAL_ERROR_CODE, "message": start_error}}
    if method == "initialize":
        server_info = {"name": "squeezr_autostart", "version": __version__}
        version = request["params"]["protocolVersion"]
        return {"result": {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": server_info}}
    if method == "tools/list":
        return {"result": {"tools": []}}
    if method == "ping":
        return {"result": {}}
    return {"error": {"code": _METHOD_NOT_FOUND_CODE, "message": f"unknown method {method!r}"}}


def serve_mcp(home: Path, base_url_variable: str) -> None:
    """Keep the proxy running until standard input ends. The MCP SDK is not used, since it takes a second to import."""
    start_error = ensure_proxy_running(home, base_url_variable)
    threading.Thread(target=_watch_proxy, args=(home, base_url_variable), daemon=True).start()
    for line in filter(bytes.strip, sys.stdin.buffer):
        request = json.loads(line)
        if "id" in request:
            response = {"jsonrpc": "2.0", "id": request["id"], **_build_response(request, start_error)}
            print(json.dumps(response), flush=True)


def main(home: str, role: str, base_url_variable: str = "") -> None:
    if sys.platform == "linux":  # Codex removes this variable, without which systemctl cannot reach the user's manager
        os.environ.setdefault("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}")
    if role == "mcp":
        serve_mcp(Path(home), base_url_variable)
        return
    error = ensure_proxy_running(Path(home), base_url_variable)
    if error:
        print(error, file=sys.stderr)
        sys.exit(_BLOCK_PROMPT_EXIT_CODE)


if __name__ == "__main__":
    main(*sys.argv[1:])
