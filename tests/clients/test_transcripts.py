"""`replay` reads what the real clients write, and `gain` and `resume` see what they send."""

import json
import subprocess

import pytest

from tests.clients import task
from tests.clients.test_codex import EXEC_ARGUMENTS, create_codex_home, respond_with_tool_calls
from tests.clients.test_gemini import respond_to_gemini, run_gemini
from tests.support import agents
from tests.support.model import get_result_texts, make_text_block, make_tool_call
from tests.support.provider import Provider
from tests.support.proxy import SQUEEZR, build_clean_environment
from tests.support.tools import CLAUDE_VARIABLES, install_claude_code
from tests.support.upstream import Upstream

pytestmark = pytest.mark.real_client


def assert_session_is_reported(environment, project_directory, client, call_count):
    def run_squeezr(*arguments):
        return subprocess.check_output(
            [SQUEEZR, *arguments], env=environment, cwd=project_directory, text=True, timeout=120
        )

    report = json.loads(run_squeezr("replay", "--json", "--mode", "normal"))
    assert report["by_client"] == {client: 1}
    assert report["calls"] == call_count
    assert report["damaged_lines"] == 0
    # The count is scaled to the stand-in's reported usage, which is smaller than the text.
    assert report["by_technique"]["pointers"]["tokens"] > 500
    assert not report["unpriced_models"]
    assert (
        json.loads(run_squeezr("gain", "--json"))["all"]["by_project"][project_directory.name]["requests"] >= call_count
    )
    assert f"Last request: Go.\nLast response: {task.FINAL_RESPONSE}" in run_squeezr("resume")


def test_claude_code_session_is_reported(home, project_directory, offline_variables, model, upstream):
    def respond_with_parallel_reads(request):
        parallel_calls = [make_tool_call(f"toolu_{n}", "Bash", command=f"head -n {120 - n} a.py") for n in range(2)]
        return [make_text_block(task.FINAL_RESPONSE)] if get_result_texts(request) else parallel_calls

    model.script = respond_with_parallel_reads
    environment = build_clean_environment(
        home, **CLAUDE_VARIABLES, ANTHROPIC_BASE_URL=upstream.url, **offline_variables
    )
    task.run_client([install_claude_code(), "-p", "Go.", "--allowedTools", "Bash"], project_directory, environment)
    assert_session_is_reported(environment, project_directory, "Claude Code", 2)


def test_codex_session_is_reported(home, project_directory, offline_variables):
    with Upstream(Provider(respond_with_tool_calls).handle_request) as upstream:
        environment = build_clean_environment(
            home, CODEX_API_KEY="sk-dummy", SQUEEZR_OPENAI_UPSTREAM=upstream.url, **offline_variables
        )
        create_codex_home(environment, 'model = "gpt-5.5"\n')
        task.run_client([agents.install_codex(), *EXEC_ARGUMENTS, "Go."], project_directory, environment)
    assert_session_is_reported(environment, project_directory, "Codex", 4)


def test_gemini_session_is_reported(home, project_directory, offline_variables):
    with Upstream(Provider(respond_to_gemini).handle_request) as upstream:
        variables = agents.GEMINI_API_KEY_VARIABLES | offline_variables
        environment = build_clean_environment(home, SQUEEZR_GEMINI_UPSTREAM=upstream.url, **variables)
        agents.write_gemini_settings(environment)
        run_gemini(project_directory, environment)
    assert_session_is_reported(environment, project_directory, "Gemini CLI", 4)
