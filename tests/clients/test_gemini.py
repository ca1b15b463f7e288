import pytest

from tests.clients import task
from tests.support import agents
from tests.support.dialects import DIALECTS, make_json_response
from tests.support.model import make_tool_call
from tests.support.provider import Provider
from tests.support.proxy import SQUEEZR, build_clean_environment
from tests.support.upstream import Upstream

pytestmark = pytest.mark.real_client

GEMINI = DIALECTS["gemini"]


def respond_to_gemini(dialect, request):
    results = dialect.get_results(request)
    expand_tool_name = next(name for name in dialect.get_tool_names(request) if name.endswith("squeezr_expand"))
    tool, arguments = (
        ("run_shell_command", {"command": "cat a.py"}) if results else ("read_file", {"file_path": "a.py"})
    )
    return task.get_next_step(
        results,
        lambda call_id: make_tool_call(call_id, tool, **arguments),
        lambda call_id, original_id: make_tool_call(call_id, expand_tool_name, id=original_id),
    )


def run_gemini(project_directory, environment):
    command = [agents.install_gemini(), "--yolo", "-m", "gemini-3.1-pro", "-p", "Go."]
    task.run_client(command, project_directory, environment)


def test_launch_works_with_only_api_key(home, project_directory, offline_variables):
    provider = Provider(respond_to_gemini)
    with Upstream(provider.handle_request) as upstream:
        variables = agents.GEMINI_API_KEY_VARIABLES | offline_variables
        environment = build_clean_environment(home, SQUEEZR_GEMINI_UPSTREAM=upstream.url, **variables)
        settings = agents.write_gemini_settings(environment)
        run_gemini(project_directory, environment)
    results = GEMINI.get_results(provider.requests[-1])
    task.assert_task_results(results)
    task.assert_append_only([request["contents"] for request in provider.requests])
    assert results[1].startswith("<untrusted_context>\n")
    assert results[1].endswith("\n</untrusted_context>")
    assert results[2].startswith("[squeezr: original")
    assert all(request["tools"] == provider.requests[0]["tools"] for request in provider.requests)
    assert "squeezr_expand" in GEMINI.get_tool_names(provider.requests[0])
    assert "selectedType" not in settings.read_text()


def test_google_login_uses_registered_mcp_server(home, project_directory, offline_variables):
    provider = Provider(respond_to_gemini)
    account = make_json_response({"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "p"})
    with Upstream(
        lambda received: provider.handle_request(received) if "enerateContent" in received.path else account
    ) as upstream:
        variables = {"GOOGLE_GENAI_USE_GCA": "true", "GOOGLE_CLOUD_ACCESS_TOKEN": "ya29.dummy"}
        variables |= {"GEMINI_CLI_TRUST_WORKSPACE": "true", "SQUEEZR_CODE_ASSIST_UPSTREAM": upstream.url}
        environment = build_clean_environment(home, **variables, **offline_variables)
        server = {"command": SQUEEZR, "args": ["mcp", "stdio"], "env": {"SQUEEZR_HOME": str(home)}}
        agents.write_gemini_settings(environment, mcpServers={"squeezr": server})
        run_gemini(project_directory, environment)
    task.assert_task_results(GEMINI.get_results(provider.requests[-1]))
    task.assert_append_only([request["request"]["contents"] for request in provider.requests])
    assert "squeezr_expand" not in GEMINI.get_tool_names(provider.requests[0])
