"""The real proxy, in a home that it cannot write."""

import json
import os
import signal
import subprocess
from contextlib import suppress

import pytest

from squeezr_addons.service.runtime import fetch_health, is_port_free
from tests.support.caller import RetryingClient, request_next_read
from tests.support.disk import TmpfsMount
from tests.support.model import get_result_texts, is_extension_of
from tests.support.proxy import SQUEEZR, build_clean_environment, wait_until

pytestmark = pytest.mark.real_client


class ServiceOnTmpfs:
    def __init__(self, disk, environment):
        self.disk = disk
        self.environment = environment
        self.port = int(environment["SQUEEZR_PORT"])
        self.client = RetryingClient(f"http://127.0.0.1:{self.port}", "task")

    def run_process(self, *arguments, expected_exit_code=0):
        command = [*self.disk.command_prefix, SQUEEZR, *arguments]
        result = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=120)
        assert result.returncode == expected_exit_code, result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def run_squeezr(self, *arguments, expected_exit_code=0):
        result = self.run_process(*arguments, expected_exit_code=expected_exit_code)
        return result.stdout + result.stderr

    def get_status(self):
        return json.loads(self.run_process("status", "--json").stdout)

    def kill_proxy(self):
        health = fetch_health(self.port)
        if health:
            with suppress(ProcessLookupError):
                os.kill(health["pid"], signal.SIGKILL)
        wait_until(lambda: is_port_free(self.port))

    def kill_and_delete_wal_index(self):
        """SQLite truncates the WAL index to rebuild it, and on a full disk another file can take the freed space."""
        self.kill_proxy()
        self.disk.run_shell('rm "$0/squeezr.db-shm"')

    def stop_proxy(self):
        assert "has stopped" in self.run_squeezr("stop")


@pytest.fixture
def service(home, model, upstream):
    model.script = request_next_read
    with TmpfsMount(home) as disk:
        service = ServiceOnTmpfs(disk, build_clean_environment(home, SQUEEZR_ANTHROPIC_UPSTREAM=upstream.url))
        yield service
        service.kill_proxy()


def is_next_read_rewritten(service, model):
    service.client.run_step()
    service.client.run_step()
    return "@@ line" in get_result_texts(model.requests[-1])[-1]


@pytest.mark.parametrize(
    "end_proxy", [ServiceOnTmpfs.stop_proxy, ServiceOnTmpfs.kill_proxy, ServiceOnTmpfs.kill_and_delete_wal_index]
)
@pytest.mark.parametrize("inject_fault", [TmpfsMount.fill_disk, TmpfsMount.remount_read_only])
def test_proxy_replays_rewrites_in_unwritable_home_and_recovers(service, model, inject_fault, end_proxy):
    service.run_squeezr("start")
    assert is_next_read_rewritten(service, model)
    assert is_next_read_rewritten(service, model)
    end_proxy(service)
    inject_fault(service.disk)
    assert "cannot be written" in service.run_squeezr("start")
    is_next_read_rewritten(service, model)
    status = service.get_status()
    assert status["pid"] == fetch_health(service.port)["pid"]
    assert "cannot be written" in status["problems"][0]
    assert "is running" in service.run_squeezr("restart")
    is_next_read_rewritten(service, model)

    service.disk.restore_writes()
    wait_until(lambda: str(status["pid"]) in service.disk.run_shell('cat "$0/runtime.json" 2>&1; true'))
    wait_until(lambda: not service.get_status()["problems"])
    assert is_next_read_rewritten(service, model)
    service.stop_proxy()
    assert not model.rejected_requests
    assert all(map(is_extension_of, model.requests[1:], model.requests))
    assert ".tmp" not in service.disk.run_shell('ls -R "$0"')


def test_conversation_continues_if_the_proxy_is_killed_before_the_disk_has_space(service, model):
    service.run_squeezr("start")
    assert is_next_read_rewritten(service, model)
    service.stop_proxy()
    service.disk.fill_disk()
    service.run_squeezr("start")
    assert not is_next_read_rewritten(service, model)
    service.kill_proxy()
    service.disk.restore_writes()
    service.run_squeezr("start")
    assert is_next_read_rewritten(service, model)
    assert not model.rejected_requests
    assert all(map(is_extension_of, model.requests[1:], model.requests))


@pytest.mark.parametrize("inject_fault", [TmpfsMount.fill_disk, TmpfsMount.remount_read_only])
def test_first_start_in_unwritable_home_forwards_requests_unchanged(service, model, inject_fault):
    inject_fault(service.disk)
    assert "cannot be written" in service.run_squeezr("start")
    assert not is_next_read_rewritten(service, model)
    assert "cannot be written" in service.run_squeezr("doctor", expected_exit_code=1)
    assert "squeezr: " in service.run_squeezr("config", "compression.mode", "soft", expected_exit_code=1)
    service.stop_proxy()
