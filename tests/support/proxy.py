"""Runs the real `squeezr` command as a subprocess."""

import itertools
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx2

from squeezr_addons.service.runtime import fetch_health, is_port_free

BIN = Path(sys.executable).parent
SQUEEZR = str(BIN / "squeezr")
CLAUDE_HEADERS = {
    "anthropic-version": "2023-06-01",
    "content-type": "application/json",
    "x-api-key": "sk-ant-api03-dummy",
    "user-agent": "claude-cli/2.1.358 (external, cli)",
}


def _cycle_worker_ports():
    """Return this xdist worker's ports. They are below the ephemeral range, so nothing else binds them first."""
    worker_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(10_000 + worker_index, 32_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
    return itertools.cycle(random.SystemRandom().sample(ports, len(ports)))


_PORTS = _cycle_worker_ports()


def find_free_port():
    return next(filter(is_port_free, _PORTS))


def build_clean_environment(home, **variables):
    """Return an environment with a temporary HOME, free ports and `variables`. Only PATH is inherited."""
    user_home = home.parent / "user"
    user_home.mkdir(exist_ok=True)
    base = {"PATH": os.environ["PATH"], "HOME": str(user_home), "LANG": "C.UTF-8", "SQUEEZR_HOME": str(home)}
    return base | {"SQUEEZR_PORT": str(find_free_port()), "SQUEEZR_MITM_PORT": str(find_free_port())} | variables


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` and return its first truthy value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} seconds"
        time.sleep(0.02)
    return value


class Proxy:
    def __init__(self, home, command=(SQUEEZR, "run"), **variables):
        self.home = home
        self.command = command
        self.environment = build_clean_environment(home, **variables)
        self.port = int(self.environment["SQUEEZR_PORT"])
        self.url = f"http://127.0.0.1:{self.port}"
        self.log_path = home.parent / "proxy.log"
        self.http = httpx2.Client(base_url=self.url, trust_env=False, verify=False, timeout=60)

    def __enter__(self):
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(self.command, env=self.environment, stdout=log, stderr=log)
        wait_until(lambda: fetch_health(self.port) or self.process.poll() is not None)
        assert self.process.poll() is None, self.log_path.read_text()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def restart_process(self):
        """Kill the process with SIGKILL and start it again."""
        self.__exit__()
        self.__enter__()

    def post_request(self, body, path="/v1/messages", **headers):
        content = {"content": body} if isinstance(body, bytes) else {"json": body}
        return self.http.post(path, headers=CLAUDE_HEADERS | headers, **content)

    def open_connection(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def run_cli(self, *arguments, **options):
        options = {"env": self.environment, "capture_output": True, "text": True, "timeout": 120} | options
        return subprocess.run([SQUEEZR, *arguments], check=False, **options)
