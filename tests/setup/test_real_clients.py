"""The real clients, started without `squeezr run` in a new shell, after `setup` or `init`."""

import json
import os
import shlex
import socket
import subprocess
from contextlib import ExitStack

import pytest

from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.service.runtime import find_running_proxy, read_runtime
from squeezr_addons.store.store import Store
from tests.faults.test_ports import start_server
from tests.support import agents
from tests.support.chat import extract_original_id, make_source_lines
from tests.support.model import get_result_texts, make_text_block, make_tool_call
from tests.support.provider import Provider
from tests.support.proxy import SQUEEZR, wait_until
from tests.support.tools import CLAUDE_VARIABLES, install_claude_code, install_from_npm
from tests.support.upstream import Upstream

pytestmark = pytest.mark.real_client

NOISY_COMMAND = "yes 'waiting for the test database' | head -n 200"


@pytest.fixture(scope="module")
def programs():
    """The clients' paths. They are installed before `UserEnvironment` replaces the environment variables."""
    node = subprocess.check_output(["node", "-p", "process.execPath"], text=True).strip()
    return {
        "claude": install_claude_code(),
        "codex": agents.install_codex(),
        "opencode": agents.install_opencode(),
        "node": node,
    }


@pytest.fixture(scope="module")
def newer_claude():
    """The first version that refuses to resume a conversation of another provider."""
    return install_from_npm("@anthropic-ai/claude-code@2.1.359") / "claude"


@pytest.fixture
def real_environment(programs, user_environment, upstream, monkeypatch):
    for name, program in programs.items():
        (user_environment.bin_directory / name).symlink_to(program)
    for name, value in (CLAUDE_VARIABLES | agents.OPENCODE_VARIABLES | {"ANTHROPIC_BASE_URL": upstream.url}).items():
        monkeypatch.setenv(name, value)
    subprocess.run(["git", "init", "-q"], check=True)
    (user_environment.project / "check").write_text(f"#!/bin/sh\n{NOISY_COMMAND}\necho 'all done'\nexit ${{1:-0}}\n")
    (user_environment.project / "check").chmod(0o755)
    return user_environment


def script_tool_calls(model, *steps):
    """Make `model` call one tool for each of `steps`, which are functions of the tool results so far."""

    def respond_to_request(request):
        results = get_result_texts(request)
        if not request.get("tools") or len(results) == len(steps):
            return [make_text_block("Done.")]
        return [steps[len(results)](results) | {"id": f"toolu_{len(results)}"}]

    model.script = respond_to_request


def make_bash_step(command, name="Bash"):
    return lambda _: make_tool_call("", name, command=command, description="Run it")


def make_expand_step(tool):
    """Return a step that expands the last marker's id. Without a marker the id is 0, which fails the test."""
    return lambda results: make_tool_call("", tool, id=extract_original_id("; id 0]" + "".join(results)))


def list_client_records(user_environment, client):
    return [
        record
        for record in UsageStatistics(Store(user_environment.home)).list_recent_records()
        if record.origin.client == client
    ]


@pytest.mark.parametrize("has_service", [True, False], ids=["service", "per launch"])
def test_setup_routes_claude_and_codex_through_proxy(real_environment, model, monkeypatch, has_service):
    monkeypatch.setenv("SYSTEM_FAILS", "" if has_service else "systemctl")
    path = real_environment.project / "totals.py"
    path.write_text("\n".join(make_source_lines(80)))
    read_call = make_tool_call("", "Read", file_path=str(path))
    script_tool_calls(model, lambda _: read_call, lambda _: read_call, make_expand_step("mcp__squeezr__squeezr_expand"))
    provider = Provider()
    with Upstream(provider.handle_request) as openai:
        real_environment.write_files(
            {".codex/config.toml": f'openai_base_url = "{openai.url}/v1"\n{agents.CODEX_CONFIG}'.encode()}
        )
        real_environment.run_squeezr("setup", "--yes")
        real_environment.stop_proxy()  # each client has to start it
        real_environment.run_in_shell("claude -p Read --permission-mode default")
        real_environment.stop_proxy()
        real_environment.run_in_shell("codex exec Hello", CODEX_API_KEY="dummy")
    _, second_read, original = get_result_texts(model.requests[-1])
    assert len(second_read) < 600
    assert "total_40 = " in original
    assert provider.requests
    assert not model.rejected_requests
    for client in ("Claude Code", "Codex"):
        assert wait_until(lambda client=client: list_client_records(real_environment, client))[0].origin.project == str(
            real_environment.project
        )


@pytest.mark.parametrize("scope", [[], ["--global"]], ids=["project", "global"])
def test_init_compresses_claude_code_output_and_preserves_permissions(real_environment, model, scope):
    rules = {"permissions": {"allow": ["Bash(./check:*)"], "deny": ["Bash(rm:*)"]}}
    real_environment.write_files({".claude/settings.json": json.dumps(rules).encode()})
    real_environment.run_squeezr("init", "--yes", "--only", "claude", *scope)
    commands = ("./check", "rm check", "touch unasked", "./check 3")
    script_tool_calls(model, *map(make_bash_step, commands), make_expand_step("mcp__squeezr__squeezr_expand"))
    real_environment.run_in_shell("claude -p Check --permission-mode default")
    compressed, denied, unapproved, failed, original = get_result_texts(model.requests[-1])
    assert compressed.count("waiting for") < 5
    assert "all done" in compressed
    assert "denied" in denied
    assert (real_environment.project / "check").exists()
    assert not (real_environment.project / "unasked").exists(), unapproved
    assert failed.startswith("Exit code 3")
    assert original.count("waiting for") == 200
    assert find_running_proxy(real_environment.home) is None


def test_init_compresses_opencode_output(real_environment, model, upstream):
    real_environment.run_squeezr("init", "--yes", "--only", "opencode")
    script_tool_calls(model, make_bash_step("./check", "bash"), make_expand_step("squeezr_squeezr_expand"))
    command = shlex.join(["opencode", "run", "-m", "anthropic/claude-sonnet-4-5", "Check"])
    real_environment.run_in_shell(command, ANTHROPIC_BASE_URL=f"{upstream.url}/v1")
    compressed, original = get_result_texts(model.requests[-1])
    assert compressed.count("waiting for") < 5
    assert "all done" in compressed
    assert original.count("waiting for") == 200


def test_claude_code_restarts_proxy_that_stops_during_turn(real_environment, model):
    real_environment.run_squeezr("setup", "--yes")
    script_tool_calls(model, make_bash_step(f"{SQUEEZR} stop"))
    assert real_environment.run_in_shell("claude -p Stop --allowedTools Bash").endswith("Done.")
    assert "has stopped" in get_result_texts(model.requests[-1])[0]


def test_clients_fail_with_remedy_if_proxy_cannot_start(real_environment, upstream, no_proxy_process):
    codex_config = f'openai_base_url = "{upstream.url}/v1"\n{agents.CODEX_CONFIG}'
    real_environment.write_files({".codex/config.toml": codex_config.encode()})
    real_environment.run_squeezr("setup", "--yes")
    with socket.create_server(("127.0.0.1", int(os.environ["SQUEEZR_MITM_PORT"]))):
        for command in ("claude -p Hello", "codex exec Hello"):
            output = real_environment.run_in_shell(f"timeout 60 {command} 2>&1; echo $?", CODEX_API_KEY="dummy")
            assert "is held by" in output
            assert "`squeezr start`" in output
            assert not output.endswith("124")
    assert not upstream.requests


def test_printed_command_resumes_conversation_that_plain_claude_code_refuses(
    newer_claude, real_environment, model, upstream
):
    def run_command(command, **variables):
        options = {"env": os.environ | variables, "stdin": subprocess.DEVNULL, "timeout": 120}
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    launch = run_command([SQUEEZR, "run", "--", newer_claude, "-p", "First prompt"])
    assert "another provider" in launch.stderr
    # HTTPS_PROXY keeps any request for the default host on loopback.
    plain = run_command([newer_claude, "-c", "-p", "Again"], ANTHROPIC_BASE_URL="", HTTPS_PROXY=upstream.url)
    assert "another model provider" in plain.stdout + plain.stderr
    _, *arguments = shlex.split(launch.stderr.splitlines()[-1].removeprefix("To resume: "))
    assert run_command([SQUEEZR, *arguments]).returncode == 0
    assert "First prompt" in json.dumps(model.requests[-1])
    assert "PROMPT" in json.dumps(model.requests[-1]["messages"])


@pytest.mark.parametrize(("scope", "text"), [([], ""), (["--global"], ""), (["--global"], "Be brief.")])
def test_codex_receives_rules_despite_override_file(real_environment, scope, text):
    provider = Provider()
    with Upstream(provider.handle_request) as openai:
        config = f'openai_base_url = "{openai.url}/v1"\n{agents.CODEX_CONFIG}'
        override_name = f"{'.codex' if scope else 'project'}/AGENTS.override.md"
        real_environment.write_files({".codex/config.toml": config.encode(), override_name: text.encode()})
        real_environment.run_squeezr("init", "--yes", "--only", "codex", *scope)
        real_environment.run_in_shell("codex exec Hello", CODEX_API_KEY="dummy")
    assert "squeezr compress" in str(provider.requests)


def test_codex_restarts_proxy_that_is_killed_during_turn(real_environment):
    provider = Provider()
    killed_pids = []

    def kill_proxy_once(*arguments):
        if not killed_pids:
            killed_pids.append(read_runtime(real_environment.home).pid)
            real_environment.stop_proxy(force=True)
        return provider.handle_request(*arguments)

    with Upstream(kill_proxy_once) as openai:
        config = f'openai_base_url = "{openai.url}/v1"\n{agents.CODEX_CONFIG}'
        real_environment.write_files({".codex/config.toml": config.encode()})
        real_environment.run_squeezr("setup", "--yes")
        real_environment.run_in_shell("timeout 120 codex exec Hello", CODEX_API_KEY="dummy")
    assert find_running_proxy(real_environment.home).pid != killed_pids[0]


def test_clients_send_no_request_to_program_that_took_port_before_login(real_environment, upstream, no_proxy_process):
    """With a base URL in its settings, Claude Code does not depend on the shell's check of the port."""
    claude_settings = json.dumps({"env": {"ANTHROPIC_BASE_URL": upstream.url}})
    codex_config = f'openai_base_url = "{upstream.url}/v1"\n{agents.CODEX_CONFIG}'
    real_environment.write_files(
        {".claude/settings.json": claude_settings.encode(), ".codex/config.toml": codex_config.encode()}
    )
    real_environment.run_squeezr("setup", "--yes")
    paths = set()

    def record_path(handler):
        paths.add(handler.path.partition("?")[0])
        handler.send_error(404)

    with ExitStack() as stack:
        start_server(stack, real_environment.port, record_path)
        for command in ("claude -p Hello", "codex exec Hello"):
            assert "is held by" in real_environment.run_in_shell(f"{command} 2>&1; true", CODEX_API_KEY="dummy")
    assert paths == {"/squeezr/health"}
