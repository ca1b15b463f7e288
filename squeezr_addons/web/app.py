"""The ASGI app for the paths under /squeezr/ that no addon handles, and the server that runs it."""

import asyncio
import hmac
import importlib
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from squeezr_addons.errors import SqueezrError
from squeezr_addons.services import Lifecycle, Services
from squeezr_addons.store.database import StoreError
from squeezr_addons.web import endpoints, usage_endpoints
from squeezr_addons.web.endpoints import RESPONSE_HEADERS, build_json_response, get_services, require_token

_STATIC_DIRECTORY = Path(__file__).with_name("static")
# The system's MIME table may map .js to text/plain, which browsers refuse to execute.
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_STATIC_FILES = {
    path.relative_to(_STATIC_DIRECTORY).as_posix(): path
    for path in _STATIC_DIRECTORY.rglob("*")
    if path.suffix in _MEDIA_TYPES
}


class McpEndpoint:
    """The ASGI endpoint that serves Squeezr's MCP server over HTTP."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        require_token(request)
        # Importing the MCP SDK takes about a second, which on the event loop would stall every stream.
        mcp_server = await asyncio.to_thread(importlib.import_module, "squeezr_addons.mcp_server")
        services = get_services(request)
        await mcp_server.handle_http_request(services.home, services.store, scope, receive, send)


async def get_dashboard(_: Request) -> Response:
    return FileResponse(_STATIC_DIRECTORY / "index.html", headers=RESPONSE_HEADERS, media_type="text/html")


async def redirect_to_dashboard(_: Request) -> Response:
    return RedirectResponse("/squeezr/dashboard")


async def get_static_file(request: Request) -> Response:
    path = _STATIC_FILES.get(request.path_params["name"])
    if path is None:
        raise HTTPException(404)
    headers = RESPONSE_HEADERS | {"cache-control": "no-cache"}
    return FileResponse(path, headers=headers, media_type=_MEDIA_TYPES[path.suffix])


def _build_flag_routes() -> Iterator[Route]:
    for name in endpoints.OVERRIDE_FIELD_BY_FLAG:
        path = f"/squeezr/{name.replace('_', '-')}"
        yield Route(path, partial(endpoints.get_flag, name))
        yield Route(path, endpoints.create_flag_endpoint(name), methods=["POST"])


ROUTES = [
    Route("/squeezr/", redirect_to_dashboard),
    Route("/squeezr/dashboard", get_dashboard),
    Route("/squeezr/static/{name:path}", get_static_file),
    Route("/squeezr/events", endpoints.stream_events),
    Route("/squeezr/stats", endpoints.get_stats),
    Route("/squeezr/history", endpoints.get_history),
    Route("/squeezr/requests", endpoints.list_requests),
    Route("/squeezr/requests/{id}", endpoints.get_request),
    Route("/squeezr/requests/{id}/changes", endpoints.get_request_changes),
    Route("/squeezr/requests/{id}/carried", endpoints.get_carried_changes),
    Route("/squeezr/metrics", endpoints.get_metrics),
    Route("/squeezr/config", endpoints.get_config),
    Route("/squeezr/config", endpoints.update_config, methods=["POST"]),
    *_build_flag_routes(),
    *usage_endpoints.ROUTES,
    Route("/squeezr/control/stop", endpoints.request_stop, methods=["POST"]),
    Route("/squeezr/control/restart", endpoints.request_restart, methods=["POST"]),
    Route("/squeezr/control/check-update", endpoints.get_update_status, methods=["POST"]),
    Route("/squeezr/mcp", McpEndpoint(), methods=["POST"]),
]


def build_app(services: Services, lifecycle: Lifecycle) -> Starlette:
    """Return the app, with `services` and `lifecycle` in `app.state` for the endpoints."""
    app = Starlette(routes=ROUTES, exception_handlers={HTTPException: _handle_error, SqueezrError: _handle_error})
    app.state.services = services
    app.state.lifecycle = lifecycle
    return app


async def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = build_json_response({"error": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response
    status = 503 if isinstance(error, StoreError) else 400
    return build_json_response({"error": str(error)}, status)


class ControlServer:
    """Serves the app on a loopback port, on the proxy's event loop.

    mitmproxy's ASGI addon buffers responses, so it cannot stream events. Every request needs `password`, which only
    the proxy knows, so the port cannot be used to bypass the proxy's checks.
    """

    PASSWORD_HEADER = "x-squeezr-pass"

    def __init__(self, services: Services, lifecycle: Lifecycle) -> None:
        self.password = secrets.token_hex(16)
        self._app = build_app(services, lifecycle)
        # asyncio sets TCP_NODELAY only if the socket was created with IPPROTO_TCP.
        listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        self.port: int = listener.getsockname()[1]
        config = uvicorn.Config(
            self._authenticate_request,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=3600,
        )
        self._uvicorn = _EmbeddedUvicorn(config)
        self._task = asyncio.create_task(self._uvicorn.serve([listener]))

    async def close(self) -> None:
        self._uvicorn.should_exit = True
        self._uvicorn.force_exit = True
        for connection in list(self._uvicorn.server_state.connections):
            connection.transport.close()  # an event stream never ends by itself
        await asyncio.wait([self._task], timeout=2)

    async def _authenticate_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        password = dict(scope["headers"]).get(self.PASSWORD_HEADER.encode(), b"")
        if hmac.compare_digest(password, self.password.encode()):
            await self._app(scope, receive, send)
        else:
            await Response(status_code=403)(scope, receive, send)


class _EmbeddedUvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the proxy handles signals
