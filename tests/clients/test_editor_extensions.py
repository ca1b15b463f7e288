"""The VS Code instructions in docs/clients.md, with the real CLIs in the modes that the extensions use."""

import json
import subprocess

import pytest

from tests.clients import task
from tests.clients.test_codex import RESPONSES, create_codex_home, respond_with_tool_calls
from tests.clients.test_codex_compaction import CodexProcess
from tests.support import agents
from tests.support.model import Model, get_result_texts, make_tool_call
from tests.support.provider import Provider
from tests.support.proxy import SQUEEZR, Proxy, build_clean_environment
from tests.support.tools import CLAUDE_VARIABLES, install_claude_code
from tests.support.upstream import Upstream

pytestmark = pytest.mark.real_client

TIMEOUT_SECONDS = 200


def test_claude_code_process_wrapper(tmp_path, home, project_directory, offline_variables):
    def get_response_blocks(request):
        return task.get_next_step(
            get_result_texts(request),
            lambda call_id: make_tool_call(call_id, "Bash", command="cat a.py"),
            lambda call_id, original_id: make_tool_call(call_id, "mcp__squeezr__squeezr_expand", id=original_id),
        )

    wrapper = tmp_path / "squeezr-wrapper"
    wrapper.write_text(f'#!/bin/sh\nexec "{SQUEEZR}" run -- "$@"\n')
    wrapper.chmod(0o700)
    options = ["--output-format", "stream-json", "--verbose", "--input-format", "stream-json"]
    prompt = json.dumps({"type": "user", "message": {"role": "user", "content": "Go."}})
    model = Model(get_response_blocks)
    with Upstream(model.handle_request) as upstream:
        variables = {"ANTHROPIC_BASE_URL": upstream.url, "CLAUDE_CODE_ENTRYPOINT": "claude-vscode"}
        variables |= CLAUDE_VARIABLES | {"ANTHROPIC_API_KEY": "", "ANTHROPIC_AUTH_TOKEN": "dummy"}
        result = subprocess.run(
            [wrapper, install_claude_code(), *options, "--allowedTools", "Bash"],
            input=f"{prompt}\n",
            cwd=project_directory,
            env=build_clean_environment(home, **variables, **offline_variables),
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr
    events = [json.loads(line) for line in result.stdout.splitlines()]
    assert [event["result"] for event in events if event["type"] == "result"] == [task.FINAL_RESPONSE]
    task.assert_task_results(max(map(get_result_texts, model.requests), key=len))


def run_app_server_turn(project_directory, environment):
    """Run one turn in `codex app-server`, and return the turn's status."""
    command = [agents.install_codex(), "app-server"]
    with CodexProcess(command, project_directory, environment, client_name="squeezr_test", client_version="1") as codex:
        codex.call_method("account/login/start", type="apiKey", apiKey="sk-proj-dummy")
        codex.open_thread("thread/start", model="gpt-5.5", sandbox="danger-full-access", approvalPolicy="never")
        return codex.send_prompt("Go.")["status"]


def test_codex_app_server_uses_config_file(home, project_directory, offline_variables):
    provider = Provider(respond_with_tool_calls)
    with Upstream(provider.handle_request) as upstream, Proxy(home, SQUEEZR_OPENAI_UPSTREAM=upstream.url) as proxy:
        environment = proxy.environment | offline_variables
        create_codex_home(environment, f'openai_base_url = "http://127.0.0.1:{proxy.port}/v1"\n')
        subprocess.run([SQUEEZR, "mcp", "install", "--only", "codex", "--yes"], env=environment, check=True)
        assert run_app_server_turn(project_directory, environment) == "completed"
    task.assert_task_results(max(map(RESPONSES.get_results, provider.requests), key=len))
