"""Serves `/squeezr/*`: the health check and the hook directly, and all other paths through the web app."""

import asyncio
import importlib
import os
from typing import TYPE_CHECKING

from mitmproxy import connection, http

from squeezr_addons import __version__
from squeezr_addons.addons.context import CONTROL_PATH_PREFIX, is_reverse_mode, make_json_response, reject_request
from squeezr_addons.addons.lifecycle import ProcessLifecycle
from squeezr_addons.clients import hooks
from squeezr_addons.errors import SqueezrError
from squeezr_addons.hook import HOOK_PATH
from squeezr_addons.protocols.registry import PARSE_ERRORS
from squeezr_addons.service.runtime import (
    HEALTH_PATH,
    compute_home_id,
    compute_token_proof,
    is_control_token,
    parse_bearer_token,
    read_control_token,
)
from squeezr_addons.services import Lifecycle, Services

if TYPE_CHECKING:
    from squeezr_addons.web.app import ControlServer

_CONTROL_METADATA_KEY = "squeezr.page"


def is_control_request(flow: http.HTTPFlow) -> bool:
    """Return True if `WebAppForwarder.requestheaders` marked `flow` as a request to `/squeezr/*`."""
    return _CONTROL_METADATA_KEY in flow.metadata


class HealthEndpoint:
    """Tells a launcher that Squeezr listens on this port, and proves that it has its home directory's token."""

    def __init__(self, services: Services, lifecycle: ProcessLifecycle) -> None:
        self._home = services.home
        self._lifecycle = lifecycle
        self._static_fields = {
            "service": "squeezr",
            "version": __version__,
            "pid": os.getpid(),
            "home": compute_home_id(services.home),
        }

    def request(self, flow: http.HTTPFlow) -> None:
        if flow.response or not is_control_request(flow) or flow.request.path.partition("?")[0] != HEALTH_PATH:
            return
        body = dict(self._static_fields)
        runtime = self._lifecycle.runtime
        if runtime:
            body |= {"mitm_port": runtime.mitm_port, "started": runtime.started}
        challenge = flow.request.query.get("challenge")
        token = read_control_token(self._home)
        if challenge and token:
            body["proof"] = compute_token_proof(token, flow.client_conn.sockname[1], challenge)
        flow.response = make_json_response(200, body)


class HookEndpoint:
    """Handles the events of `squeezr-hook`, so that the hook process does not have to load the engine."""

    def __init__(self, services: Services) -> None:
        self._services = services

    async def request(self, flow: http.HTTPFlow) -> None:
        if flow.response or flow.request.path != HOOK_PATH or not is_control_request(flow):
            return
        services = self._services
        token = parse_bearer_token(flow.request.headers.get("authorization", ""))
        if not is_control_token(services.home, token):
            reject_request(flow, 401, "this needs the control token")
            return
        try:
            response_body = await asyncio.to_thread(
                hooks.handle_hook_message, flow.request.raw_content or b"", services.settings, services.store
            )
        except (*PARSE_ERRORS, SqueezrError) as error:
            reject_request(flow, 400, f"cannot use this event: {type(error).__name__}")
        else:
            flow.response = http.Response.make(200, response_body)


class WebAppForwarder:
    """Forwards the remaining control requests to the web app, which is imported and started on first use."""

    def __init__(self, services: Services, lifecycle: Lifecycle) -> None:
        self._services = services
        self._lifecycle = lifecycle
        self._server: ControlServer | None = None

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        """Mark control requests. This runs before `Routing` strips a route prefix, so a routed path is never marked."""
        if is_reverse_mode(flow) and flow.request.path.startswith(CONTROL_PATH_PREFIX):
            flow.metadata[_CONTROL_METADATA_KEY] = True

    async def request(self, flow: http.HTTPFlow) -> None:
        if flow.response or not is_control_request(flow):
            return
        server = await self._get_server()
        request = flow.request
        host_header = request.host_header  # setting `host` overwrites it
        request.scheme = "http"
        request.host = "127.0.0.1"
        request.port = server.port
        request.host_header = host_header
        request.headers[server.PASSWORD_HEADER] = server.password
        if flow.server_conn.via:  # an upstream proxy persists across the requests of a client connection
            flow.server_conn = connection.Server(address=None)

    async def done(self) -> None:
        if self._server:
            await self._server.close()

    async def _get_server(self) -> "ControlServer":
        if self._server is None:
            # Import in a thread, because it takes long enough to stall other clients' streams.
            module = await asyncio.to_thread(importlib.import_module, "squeezr_addons.web.app")
            # A concurrent request may have started the server during the import.
            self._server = self._server or module.ControlServer(self._services, self._lifecycle)
        return self._server
