"""The proxy's port stays bound while clients point at it, and is freed afterwards."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Thread

import httpx2
import psutil
import pytest

from squeezr_addons.service import control, listener
from squeezr_addons.service.port_check import claim_port
from squeezr_addons.service.port_holder import PortHolder
from squeezr_addons.service.runtime import Installation, PortInUseError, fetch_health, is_port_available, is_port_free
from tests.support.proxy import Proxy, find_free_port, wait_until


def save_setup(home, port):
    installation = Installation(home)
    installation.port = port
    installation.routes = {"Codex": "0123"}
    installation.save_file(home)


def find_holder_process(home):
    expected_arguments = {"squeezr_addons.service.port_holder", str(home)}
    processes = psutil.process_iter(["cmdline"])
    return next((process for process in processes if expected_arguments <= set(process.info["cmdline"] or ())), None)


@pytest.fixture
def held_port(tmp_path):
    """A home with a path that is too long for a socket address, and the port that its holder has."""
    home = tmp_path / ("é" * 60)
    port = find_free_port()
    save_setup(home, port)
    listener.hold_free_port(home, port)
    yield home, port
    (home / "setup.json").unlink()
    listener.release_unused_ports(home)
    assert is_port_free(port)
    assert not list(home.iterdir())


def test_holder_responds_with_remedy_and_hands_listener_to_one_proxy(held_port):
    home, port = held_port
    response = httpx2.post(f"http://127.0.0.1:{port}/v1/messages", content=bytes(4 << 20), trust_env=False)
    assert response.status_code == 503
    assert "`squeezr start`" in response.json()["error"]["message"]
    assert listener.get_socket_path(home, port).stat().st_mode & 0o777 == 0o600
    assert is_port_available(home, port)
    assert not is_port_available(home.parent, port)

    server, connection = listener.take_listener(home, port)
    with server, connection:
        assert server.getsockname() == ("127.0.0.1", port)
        assert listener.take_listener(home, port) is None
        assert not is_port_available(home, port)

    (home / "setup.json").write_text("{corrupt")
    assert listener.is_holder_idle(home, port)
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", port), reuse_port=True)


def test_holder_is_reachable_from_deleted_working_directory(held_port, tmp_path, monkeypatch):
    working_directory = tmp_path / "deleted"
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    inode = working_directory.stat().st_ino
    working_directory.rmdir()
    assert listener.has_holder(*held_port)
    assert os.stat(os.curdir).st_ino == inode


def test_port_error_names_home_of_holder(held_port):
    home, port = held_port
    assert f"held by Squeezr for the clients of {home} (pid" in str(PortInUseError(port))


def test_release_port_frees_port_unless_proxy_has_it(held_port):
    home, port = held_port
    server, connection = listener.take_listener(home, port)
    with server, connection:
        listener.release_port(home, port)
    assert listener.is_holder_idle(home, port)
    listener.release_port(home, port)
    assert is_port_free(port)


def test_shell_check_fails_if_holder_does_not_keep_port(tmp_path):
    port = find_free_port()
    assert not claim_port(tmp_path, port)
    assert is_port_free(port)


def test_holder_frees_port_without_setup_after_package_is_removed(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "squeezr_addons.service.control", None)
    control_socket, control_peer = socket.socketpair()
    proxy_connection, proxy_peer = socket.socketpair()
    proxy_peer.close()
    with control_socket, control_peer, socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        listener.get_socket_path(tmp_path, port).touch()
        holder = PortHolder(tmp_path, server, control_socket, proxy_connection)
        Thread(target=holder.hold_port, daemon=True).start()
        wait_until(lambda: is_port_free(port))


@pytest.mark.real_client
def test_port_is_never_free_during_restart_stop_and_kill(home):
    is_finished = Event()

    def count_free_probes(port):
        free_count = 0
        while not is_finished.wait(0.002):
            free_count += is_port_free(port)
        return free_count

    control.create_lease(home, os.getpid())
    with Proxy(home) as proxy, ThreadPoolExecutor() as pool:
        future = pool.submit(count_free_probes, proxy.port)
        try:
            proxy.restart_process()
            assert proxy.run_cli("restart").returncode == 0
            assert control.stop_proxy(home)
            assert fetch_health(proxy.port) is None
        finally:
            is_finished.set()
    assert future.result() == 0
    (home / "launches" / str(os.getpid())).unlink()
    wait_until(lambda: is_port_free(proxy.port))


@pytest.mark.real_client
def test_proxy_replaces_killed_holder(proxy, home):
    holder = wait_until(lambda: find_holder_process(home))
    holder.kill()
    wait_until(lambda: not holder.is_running())
    wait_until(lambda: listener.has_holder(home, proxy.port))
    assert fetch_health(proxy.port)["pid"] == proxy.process.pid
