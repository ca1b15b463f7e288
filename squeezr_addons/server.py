"""Runs mitmdump or mitmweb in this process, with the addons of `bundle`."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import Timeout
from mitmproxy import master, options

from squeezr_addons.config.loader import load_usable_settings
from squeezr_addons.errors import SqueezrError
from squeezr_addons.service import control
from squeezr_addons.service.listener import release_port
from squeezr_addons.service.runtime import configure_file_logging, read_runtime, require_available_ports
from squeezr_addons.system import acquire_file_lock

_REQUIRED_BUILT_IN_ADDONS = ("Core", "Block", "DisableH2C", "Proxyserver", "NextLayer", "TlsConfig", "ErrorCheck")

logger = logging.getLogger(__name__)


def run_server(
    home: Path, *, web: bool, until_idle: bool, background: bool, on_ready: Callable[[int, str], None]
) -> None:
    """Run the proxy of `home` until it is stopped or, if `until_idle` is set, until no launch uses it.

    `on_ready` receives the port, and the URL of mitmweb's page if `web` is set.
    """
    os.umask(0o077)
    configure_file_logging(home, file_only=background)
    try:
        proxy_settings = load_usable_settings(home).proxy
        port = proxy_settings.port
        mitm_port = proxy_settings.mitm_port
        with _acquire_instance_lock(home):
            if mitm_port == port:
                raise SqueezrError(f"port and mitm_port are both {port}; SQUEEZR_MITM_PORT sets the second")
            # A launch does not need the intercepting listener.
            require_available_ports(home, port, mitm_port, ignored_ports=[mitm_port] if until_idle else [])
            if not until_idle:
                release_port(home, mitm_port)  # it may have been the base URL's port until now
            asyncio.run(_run_master(web, until_idle, lambda web_url: on_ready(port, web_url)))
    except Exception as error:
        if background:  # nobody reads a service's standard error
            logger.error("%s", error, exc_info=not isinstance(error, SqueezrError))
        raise


def _acquire_instance_lock(home: Path) -> AbstractContextManager[object]:
    try:
        return acquire_file_lock(home / "instance.lock", timeout_seconds=1)
    except Timeout:
        runtime = read_runtime(home)
        location = f" on port {runtime.port} (pid {runtime.pid})" if runtime else ""
        raise SqueezrError(f"a proxy for {home} is running already{location}; `squeezr stop` ends it") from None


class _ReadyNotifier:
    """An addon whose `running` hook is `on_ready`."""

    def __init__(self, on_ready: Callable[[], None]) -> None:
        self.running = on_ready


async def _run_master(web: bool, until_idle: bool, on_ready: Callable[[str], None]) -> None:
    from squeezr_addons.bundle import addons, lifecycle, services

    proxy = _create_master(options.Options(confdir=str(services.home / "mitmproxy")), web)
    # mitmproxy exits if an error is logged during startup. Squeezr's errors, such as a full disk, are not fatal.
    proxy.addons.get("errorcheck").logger.addFilter(lambda record: not record.name.startswith("squeezr_addons"))
    proxy.addons.add(*addons, _ReadyNotifier(lambda: on_ready(getattr(proxy, "web_url", ""))))

    def handle_signal(*_: object) -> None:
        """Shut down: after the responses in progress on the first signal, and immediately on the second."""
        if lifecycle.is_shutting_down:
            proxy.shutdown()
        lifecycle.request_stop()

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handle_signal)
    if until_idle:
        control.start_idle_shutdown_thread(services.home, lifecycle.request_stop)
    # The objects loaded so far are permanent, so garbage collections during a request need not scan them.
    gc.freeze()
    gc.set_threshold(2000, 10, 10)
    # A worker that compresses a large result releases the GIL this often, so that other responses keep streaming.
    sys.setswitchinterval(0.001)
    await proxy.run()


def _create_master(master_options: options.Options, web: bool) -> master.Master:
    if web:
        from mitmproxy.tools.web.master import WebMaster

        return WebMaster(master_options)
    from mitmproxy.tools.dump import DumpMaster

    proxy = DumpMaster(master_options, with_termlog=False, with_dumper=False)
    # The other built-in addons are for interactive use.
    proxy.addons.chain = [addon for addon in proxy.addons.chain if type(addon).__name__ in _REQUIRED_BUILT_IN_ADDONS]
    return proxy
