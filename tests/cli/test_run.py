"""`squeezr run`, with a stub in place of Claude Code."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import httpx2
import pytest

from squeezr_addons.clients.base import Invocation
from squeezr_addons.clients.claude_code import CLIENT as CLAUDE_CODE
from squeezr_addons.service.runtime import fetch_health, is_port_free
from squeezr_addons.store.store import Store
from tests.support.proxy import SQUEEZR, Proxy, build_clean_environment, wait_until

STUB_CLIENT = f"""#!{sys.executable}
import json, os, sys, urllib.request
print("ready", flush=True)
for line in sys.stdin:
    body = json.dumps({{"model": "m", "messages": [{{"role": "user", "content": line}}]}}).encode()
    print(urllib.request.urlopen(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", body).status, flush=True)
sys.exit(7)
"""


@pytest.fixture
def environment(home, tmp_path):
    client = tmp_path / "claude"
    client.write_text(STUB_CLIENT)
    client.chmod(0o755)
    environment = build_clean_environment(home, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    yield environment
    wait_until(lambda: is_port_free(int(environment["SQUEEZR_PORT"])))


def launch_client(environment, **variables):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [SQUEEZR, "run", "--", "claude"]
    env = environment | variables
    process = subprocess.Popen(command, env=env, cwd=env["HOME"], text=True, start_new_session=True, **pipes)
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    return process


def send_prompt(process):
    print("hello", file=process.stdin, flush=True)
    return process.stdout.readline().strip()


def test_launches_share_proxy_until_last_one_exits(environment, upstream, tmp_path):
    port = int(environment["SQUEEZR_PORT"])
    first = launch_client(environment, ANTHROPIC_BASE_URL=f"{upstream.url}/first")
    settings_path = tmp_path / "user/.claude/settings.json"
    settings_path.parent.mkdir()
    settings_path.write_text(
        "\ufeff// mine\r\n" + json.dumps({"env": {"ANTHROPIC_BASE_URL": f"{upstream.url}/second"}})
    )
    second = launch_client(environment, ANTHROPIC_BASE_URL=f"{upstream.url}/first")
    assert send_prompt(first) == "200"
    pid = fetch_health(port)["pid"]
    assert "1 call" in first.communicate()[1]
    assert first.returncode == 7
    assert send_prompt(second) == "200"
    assert fetch_health(port)["pid"] == pid
    assert [request.path for request in upstream.requests] == ["/first/v1/messages", "/second/v1/messages"]

    def has_new_proxy():
        assert not is_port_free(port)
        return (fetch_health(port) or {"pid": pid})["pid"] != pid

    os.kill(pid, signal.SIGKILL)
    wait_until(has_new_proxy)
    assert send_prompt(second) == "200"
    second.terminate()
    assert second.wait() == -signal.SIGTERM


@pytest.mark.parametrize("arguments", [[], ["--", "claude"]])
def test_port_in_use_error_names_owning_process(environment, arguments):
    with socket.create_server(("127.0.0.1", int(environment["SQUEEZR_PORT"]))):
        result = subprocess.run([SQUEEZR, "run", *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"(pid {os.getpid()})" in result.stderr


def test_killed_launch_leaves_no_temp_settings(environment, tmp_path):
    temp_directory = tmp_path / "temp"
    temp_directory.mkdir()
    process = launch_client(environment, TMPDIR=str(temp_directory))
    assert list(temp_directory.glob("*/settings.json"))
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    wait_until(lambda: not list(temp_directory.iterdir()))


def test_idle_proxy_stops_when_temp_directory_is_not_writable(home):
    # No file can grow, as on a full disk.
    script = f"""
import os, pathlib, resource, time
from squeezr_addons.service import control
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
control.start_idle_shutdown_thread(pathlib.Path({str(home)!r}), lambda: os._exit(7))
time.sleep(10)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 7


def test_launch_reuses_route_while_store_is_locked(environment, upstream, home):
    launch_client(environment, ANTHROPIC_BASE_URL=f"{upstream.url}/gateway").communicate()
    wait_until(lambda: is_port_free(int(environment["SQUEEZR_PORT"])))
    with Store(home).database.begin_transaction():
        process = launch_client(environment, ANTHROPIC_BASE_URL=f"{upstream.url}/gateway")
        assert send_prompt(process) == "200"
        assert upstream.requests[-1].path == "/gateway/v1/messages"
        assert "locked" in process.communicate()[1]
        assert process.returncode == 7


def test_pipe_arguments_reach_client(environment, tmp_path):
    (tmp_path / "claude").write_text('#!/bin/sh\ncat "$4" "$6"')
    command = f"""{SQUEEZR} run -- claude --settings <(echo '{{"model": "mine"}}') --mcp-config <(echo servers)"""
    result = subprocess.run(["bash", "-c", command], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert '"model": "mine"' in result.stdout, result.stderr
    assert result.stdout.endswith("servers\n"), result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], "project"), (["--setting-sources", "user,project"], "project"), (["--setting-sources=user"], "shell")],
)
def test_upstream_is_read_only_from_enabled_setting_sources(tmp_path, arguments, expected):
    settings_path = tmp_path / ".claude/settings.json"
    settings_path.parent.mkdir()
    settings_path.write_text(json.dumps({"env": {"ANTHROPIC_BASE_URL": "project"}}))
    variables = {"ANTHROPIC_BASE_URL": "shell", "CLAUDE_CONFIG_DIR": str(tmp_path / "none")}
    assert CLAUDE_CODE.find_upstreams(Invocation(["claude", "-p", *arguments], variables, tmp_path)) == {
        "anthropic": expected
    }


def test_web_option_prints_mitmweb_url_on_separate_port(home):
    with Proxy(home, (SQUEEZR, "run", "--web"), BROWSER="true") as proxy:
        wait_until(lambda: "token=" in proxy.log_path.read_text())
        mitmweb_url = httpx2.URL(re.search(r"http\S+token=\w+", proxy.log_path.read_text())[0])
        assert mitmweb_url.port not in (8080, 8081)
        assert httpx2.get(mitmweb_url, trust_env=False).status_code == 200
    assert mitmweb_url.params["token"] not in (home / "squeezr.log").read_text()


def test_launch_names_invalid_config_key_and_forwards_requests(environment, upstream, home):
    home.mkdir(exist_ok=True)
    (home / "squeezr.toml").write_text("[compression]\nmode = 'tiny'\n")
    first = launch_client(environment, ANTHROPIC_BASE_URL=upstream.url)
    assert send_prompt(first) == "200"
    (home / "squeezr.toml").write_text("[proxy]\nport = 'none'\n")
    second = launch_client(environment, ANTHROPIC_BASE_URL=upstream.url)
    assert send_prompt(second) == "200"
    assert "squeezr.toml: compression.mode" in first.communicate()[1]
    assert "squeezr.toml: proxy.port" in second.communicate()[1]
