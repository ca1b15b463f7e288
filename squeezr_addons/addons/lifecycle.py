"""The addons for the lifetime of the proxy process: listener setup, graceful shutdown and store maintenance."""

import asyncio
import atexit
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakSet

from mitmproxy import addonmanager, certs, ctx, http
from mitmproxy.proxy.mode_specs import ReverseMode
from mitmproxy.proxy.server_hooks import ServerConnectionHookData

from squeezr_addons import __version__
from squeezr_addons.addons.context import CONTROL_PATH_PREFIX
from squeezr_addons.addons.upstream_proxy import UpstreamProxy
from squeezr_addons.config.loader import load_settings
from squeezr_addons.config.schema import is_loopback
from squeezr_addons.lru_cache import trim_idle_caches
from squeezr_addons.protocols.openai_responses import FINAL_EVENT_TYPES
from squeezr_addons.service.login import RESTART_EXIT_CODE, SUPERVISED_VARIABLE
from squeezr_addons.service.runtime import (
    DRAIN_TIMEOUT_SECONDS,
    IDLE_TIMEOUT_SECONDS,
    RUNTIME_FILE,
    PortInUseError,
    Runtime,
    is_port_free,
    prepare_next_token,
    read_control_token,
    read_runtime,
    rotate_control_token,
    write_runtime,
)
from squeezr_addons.service.self_test import UNWRITABLE_MESSAGE, check_store, run_self_test
from squeezr_addons.services import Services
from squeezr_addons.store.database import StoreError
from squeezr_addons.store.store import run_cleanup_loop
from squeezr_addons.system import is_writable_directory, write_private_file
from squeezr_addons.tls import authority, trust

PLACEHOLDER_ADDRESS = ("127.0.0.1", 9)
"""The target that reverse mode requires. `Routing` replaces it on every request, so nothing connects to it."""

_FIRST_WEB_PORT = 8082
_POLL_INTERVAL_SECONDS = 0.1
_SELF_TEST_RETRY_SECONDS = 2
_CHECKPOINT_INTERVAL_SECONDS = 2
_FINAL_EVENT_PATTERN = re.compile(rb'"type":\s*"(?:%b)"' % "|".join(FINAL_EVENT_TYPES).encode())

_MITMPROXY_OPTIONS = {
    "connection_strategy": "lazy",
    # Names copied from the upstream certificate would violate the CA's name constraints.
    "upstream_cert": False,
    "ssl_insecure": False,
    "keep_host_header": True,
    # A model can think for many minutes without sending any data.
    "tcp_timeout": 3600,
    # `AccessControl` has a much lower limit; this one only bounds what is read and discarded.
    "body_size_limit": "256m",
    "http2": False,
    "rawtcp": False,
}

logger = logging.getLogger(__name__)


class Listeners:
    """Configures the two listeners and the mitmproxy options that Squeezr requires, however the bundle was loaded."""

    def __init__(self, services: Services, upstream_proxy: UpstreamProxy | None) -> None:
        self._home = services.home
        self._settings = services.settings.get_settings().proxy
        self._upstream_proxy = upstream_proxy

    def load(self, loader: addonmanager.Loader) -> None:
        options: dict[str, Any] = dict(_MITMPROXY_OPTIONS)
        certificate_home = self._prepare_certificates()
        if not ctx.options.has_changed("mode"):
            options["confdir"] = str(authority.get_ca_directory(certificate_home))
            options["mode"] = self._build_modes()
            options["allow_hosts"] = self._build_host_patterns()
        if not ctx.options.ssl_verify_upstream_trusted_ca:
            options["ssl_verify_upstream_trusted_ca"] = str(authority.get_upstream_bundle_path(certificate_home))
            options["ssl_verify_upstream_trusted_confdir"] = os.environ.get("SSL_CERT_DIR")
        if not ctx.options.listen_host:
            options["listen_host"] = "127.0.0.1"
            _cancel_default_listeners()
        if "web_port" in ctx.options and not ctx.options.has_changed("web_port"):
            options["web_port"] = self._find_web_port()
        ctx.options.update_defer(**options)

    def running(self) -> None:
        # Stock mitmdump chooses its listeners before it loads scripts, and rereads `mode` only when it is updated.
        ctx.options.update(mode=ctx.options.mode)

    def server_connect(self, data: ServerConnectionHookData) -> None:
        """Clear mitmproxy's false loop error for a client that sends even our base URL to HTTPS_PROXY."""
        host, port = data.server.address or ("", 0)
        if is_loopback(host) and port == self._settings.port and not isinstance(data.client.proxy_mode, ReverseMode):
            data.server.error = None

    def _prepare_certificates(self) -> Path:
        """Return the home directory that has the certificates: a temporary one if they cannot be written to ours."""
        try:
            self._renew_certificates(self._home)
        except OSError as error:
            logger.warning("cannot renew the certificates: %s", error)
            if not self._has_certificates():
                temp_home = self._create_temp_home()
                self._renew_certificates(temp_home)
                return temp_home
        return self._home

    def _renew_certificates(self, home: Path) -> None:
        if not ctx.options.has_changed("mode"):
            if authority.ensure_ca(home, self._settings.intercept_hosts):
                logger.info("created a new CA; `squeezr ca install` shows how to trust it")
            # mitmproxy would write this file itself, and one truncated by a full disk would break every later start.
            write_private_file(authority.get_dh_parameters_path(home), certs.DEFAULT_DHPARAM.decode())
        if not ctx.options.ssl_verify_upstream_trusted_ca:
            trust.write_bundles(home, os.environ, self._settings.ca_bundle)

    def _has_certificates(self) -> bool:
        required_paths = (
            authority.get_key_path(self._home),
            authority.get_dh_parameters_path(self._home),
            authority.get_upstream_bundle_path(self._home),
        )
        return all(path.exists() for path in required_paths)

    def _create_temp_home(self) -> Path:
        """Return a directory with a copy of the certificates. It is deleted when the process exits."""
        self._temp_directory = tempfile.TemporaryDirectory(prefix="squeezr-")
        temp_home = Path(self._temp_directory.name)
        for path in authority.get_ca_directory(self._home).glob("*.pem"):
            write_private_file(authority.get_ca_directory(temp_home) / path.name, path.read_text(encoding="utf-8"))
        return temp_home

    def _build_modes(self) -> list[str]:
        placeholder_host, placeholder_port = PLACEHOLDER_ADDRESS
        port = ctx.options.listen_port or self._settings.port
        mitm_port = self._settings.mitm_port
        modes = [f"reverse:http://{placeholder_host}:{placeholder_port}@127.0.0.1:{port}"]
        if not is_port_free(mitm_port):  # a launch does not need this listener, and `squeezr run` has already failed
            logger.warning("no intercepting proxy: %s", PortInUseError(mitm_port, "SQUEEZR_MITM_PORT"))
        elif self._upstream_proxy:
            modes.append(f"upstream:{self._upstream_proxy.origin}@127.0.0.1:{mitm_port}")
        else:
            modes.append(f"regular@127.0.0.1:{mitm_port}")
        return modes

    def _build_host_patterns(self) -> list[str]:
        """Return the patterns of the addresses to intercept. All other connections are tunnelled unchanged."""
        addresses = [PLACEHOLDER_ADDRESS, *((host, 443) for host in self._settings.intercept_hosts)]
        return ["^" + re.escape(f"{host}:{port}") + "$" for host, port in addresses]

    def _find_web_port(self) -> int:
        """Return a free port for mitmweb, whose default port is that of our second listener."""
        listener_ports = (self._settings.port, self._settings.mitm_port)
        return next(port for port in count(_FIRST_WEB_PORT) if port not in listener_ports and is_port_free(port))


def _cancel_default_listeners() -> None:
    """Cancel the listeners that stock mitmdump is starting on all interfaces.

    It loads a script while it resolves their address, so they are not bound yet. `Listeners.running` starts ours.
    """
    servers = ctx.master.addons.get("proxyserver").servers
    if any(server.is_running for server in servers):
        return
    for task in asyncio.all_tasks():
        if task.get_name() == "setup_servers":
            task.cancel()
            servers._instances = {}


class ProcessLifecycle:
    """Publishes `runtime.json`, and implements `services.Lifecycle` without truncating responses in flight."""

    def __init__(self, services: Services) -> None:
        self._home = services.home
        self._store = services.store
        self._self_test_task: asyncio.Task[None] | None = None
        self._active_flows: WeakSet[http.HTTPFlow] = WeakSet()
        self._should_restart = False
        self.is_shutting_down = False
        self.runtime: Runtime | None = None

    def load(self, loader: addonmanager.Loader) -> None:
        # An open dashboard sends its token to whichever program holds the port while no proxy runs.
        try:
            rotate_control_token(self._home)
        except OSError as error:
            logger.warning("cannot replace the control token: %s", error)

    def running(self) -> None:
        # In stock mitmdump, the listeners start after this hook.
        ctx.master.addons.get("proxyserver").servers.changed.connect(self._publish_runtime)
        self._publish_runtime()

    def _publish_runtime(self) -> None:
        """Write `runtime.json` and start the self-test, once the listeners are bound."""
        servers = ctx.master.addons.get("proxyserver").servers
        if self.runtime:
            return
        port = None
        mitm_port = None
        for server in servers:
            if server.listen_addrs and isinstance(server.mode, ReverseMode):
                port = server.listen_addrs[0][1]
            elif server.listen_addrs:
                mitm_port = server.listen_addrs[0][1]
        if port is None or any(not (server.is_running or server.last_exception) for server in servers):
            return
        self.runtime = Runtime(os.getpid(), port, mitm_port, __version__, time.time())
        self._try_write_runtime(self.runtime)
        logger.info("Squeezr %s is listening on %s", __version__, self.runtime.url)
        self._self_test_task = asyncio.create_task(self._publish_self_test(self.runtime))

    def done(self) -> None:
        if self._self_test_task:
            self._self_test_task.cancel()
        runtime = read_runtime(self._home)
        if runtime and runtime.pid == os.getpid():
            with suppress(OSError):
                (self._home / RUNTIME_FILE).unlink()
        if self._should_restart:
            atexit.register(_restart_process)

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        if not flow.request.path.startswith(CONTROL_PATH_PREFIX):
            self._active_flows.add(flow)

    def websocket_message(self, flow: http.HTTPFlow) -> None:
        """Count a WebSocket as active only during a model call, because it stays open between calls."""
        assert flow.websocket
        message = flow.websocket.messages[-1]
        if message.from_client:
            self._active_flows.add(flow)
        elif _FINAL_EVENT_PATTERN.search(message.content):
            self._active_flows.discard(flow)

    def response(self, flow: http.HTTPFlow) -> None:
        self._active_flows.discard(flow)

    error = websocket_end = response

    def request_stop(self) -> None:
        self._should_restart = False
        self._begin_shutdown()

    def request_restart(self) -> str:
        """Begin a restart and return the next token. If the settings are invalid, raise SqueezrError instead."""
        load_settings(self._home)
        try:
            next_token = prepare_next_token(self._home)
        except OSError:  # the next process cannot replace the token either
            next_token = read_control_token(self._home)
        self._should_restart = True
        self._begin_shutdown()
        return next_token

    async def _publish_self_test(self, runtime: Runtime) -> None:
        """Write the self-test's problems to `runtime.json`, and repeat until that file and the store are writable."""
        problems = await asyncio.to_thread(run_self_test, self._home, self._store, runtime.port)
        for problem in problems:
            logger.warning("self-test: %s", problem)
        while True:
            is_written = self._try_write_runtime(runtime._replace(problems=problems))
            if is_written and not any(UNWRITABLE_MESSAGE in problem for problem in problems):
                return
            await asyncio.sleep(_SELF_TEST_RETRY_SECONDS)
            if is_writable_directory(self._home) and not await asyncio.to_thread(check_store, self._store):
                problems = await asyncio.to_thread(run_self_test, self._home, self._store, runtime.port)

    def _try_write_runtime(self, runtime: Runtime) -> bool:
        try:
            write_runtime(self._home, runtime)
        except OSError:
            return False
        return True

    def _begin_shutdown(self) -> None:
        if not self.is_shutting_down:
            self.is_shutting_down = True
            self._shutdown_future = asyncio.run_coroutine_threadsafe(
                self._drain_flows_and_shut_down(), ctx.master.event_loop
            )

    async def _drain_flows_and_shut_down(self) -> None:
        action = "restarting" if self._should_restart else "stopping"
        logger.info("%s; requests in flight: %d", action, self._count_active_flows())
        # A restart keeps serving until the proxy is idle, so that the port is closed only briefly.
        deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
        while self._should_restart and self._count_active_flows() and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        await ctx.master.addons.get("proxyserver").servers.update([])
        deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
        while self._count_active_flows() and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)  # the last bytes of a response are written after its hook
        ctx.master.shutdown()

    def _count_active_flows(self) -> int:
        return sum(flow.live for flow in self._active_flows)


def _restart_process() -> None:
    command = [sys.executable, *sys.orig_argv[1:]]
    if SUPERVISED_VARIABLE in os.environ:
        os._exit(RESTART_EXIT_CODE)
    elif os.name == "nt":
        subprocess.Popen(command)
    else:  # keeps the pid, so that a service manager or a terminal still tracks the process
        os.execv(sys.executable, command)


class StoreMaintenance:
    """Periodically deletes expired data, flushes pending writes, checkpoints the write-ahead log and trims caches."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._tasks: list[asyncio.Task[None]] = []

    def running(self) -> None:
        self._tasks = [
            asyncio.create_task(run_cleanup_loop(self._services.store.retention, self._services.settings)),
            asyncio.create_task(self._run_checkpoint_loop()),
        ]

    def done(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._services.engine.rewrite_log.flush_pending_writes()

    async def _run_checkpoint_loop(self) -> None:
        while True:
            await asyncio.to_thread(self._services.store.signature_backup.allocate_file)
            await asyncio.sleep(_CHECKPOINT_INTERVAL_SECONDS)
            await asyncio.to_thread(trim_idle_caches)
            await asyncio.to_thread(self._services.engine.rewrite_log.flush_pending_writes)
            with suppress(StoreError):  # the writes that matter report an unwritable store
                await asyncio.to_thread(self._services.store.database.checkpoint_wal)
