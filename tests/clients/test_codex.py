import base64
import json
from pathlib import Path

import pytest

from tests.clients import task
from tests.support import agents
from tests.support.dialects import DIALECTS, make_json_response
from tests.support.model import make_tool_call
from tests.support.provider import Provider
from tests.support.proxy import SQUEEZR, Proxy, build_clean_environment
from tests.support.upstream import Upstream

pytestmark = pytest.mark.real_client

RESPONSES = DIALECTS["responses"]
READ_SCRIPT = 'text(await tools.exec_command({cmd: "cat a.py"}));'
BUILD_COMMAND = "seq 300 | sed 's/.*/waiting for the build server/'"
EXEC_ARGUMENTS = ["exec", "-s", "danger-full-access"]


def respond_with_scripts(dialect, request):
    def make_expand_call(call_id, original_id):
        expand_script = f'text(await tools.mcp__squeezr__squeezr_expand({{id: "{original_id}"}}));'
        return make_tool_call(
            call_id, "exec", input=f'text(await tools.exec_command({{cmd: "{BUILD_COMMAND}"}})); {expand_script}'
        )

    return task.get_next_step(
        dialect.get_results(request),
        lambda call_id: make_tool_call(call_id, "exec", input=READ_SCRIPT),
        make_expand_call,
    )


def respond_with_tool_calls(dialect, request):
    return task.get_next_step(
        dialect.get_results(request),
        lambda call_id: make_tool_call(call_id, "exec_command", cmd="cat a.py"),
        lambda call_id, original_id: make_tool_call(call_id, "squeezr_expand", id=original_id),
    )


def create_codex_home(environment, config=""):
    home = Path(environment["HOME"], ".codex")
    home.mkdir()
    (home / "config.toml").write_text(agents.CODEX_CONFIG + config)
    return home


def log_in_to_chatgpt(home):
    claims = {
        "exp": 4_000_000_000,
        "https://api.openai.com/auth": {"chatgpt_account_id": "a", "chatgpt_plan_type": "plus"},
    }
    token = f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.dummy"
    tokens = {"id_token": token, "access_token": token, "refresh_token": "dummy", "account_id": "a"}
    login = {"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": "2090-01-01T00:00:00Z"}
    (home / "auth.json").write_text(json.dumps(login))


def create_chatgpt_handler(provider):
    account = {
        "id": "a",
        "workspace_backend_origin": "https://chatgpt.com",
        "account_routing_override": "NO_CONSTRAINT",
    }
    return lambda received: (
        make_json_response({"accounts": [account]})
        if "accounts/check" in received.path
        else provider.handle_request(received)
    )


def assert_provider_requests(provider):
    task.assert_task_results(RESPONSES.get_results(provider.requests[-1]))
    task.assert_append_only([request["input"] for request in provider.requests])
    assert bool(provider.frames) is provider.supports_websockets


def assert_script_results(provider):
    """Assert that the script's build output is compressed, and that its expand result is not."""
    assert_provider_requests(provider)
    _, build_output, expand_output = (part["text"] for part in provider.requests[-1]["input"][-1]["output"])
    assert "[squeezr: " in build_output
    assert build_output.count("waiting for the build server") == 1
    assert json.loads(expand_output)["content"][0]["text"].endswith("\n".join(task.LINES) + "\n")


@pytest.mark.parametrize("use_websocket", [True, False], ids=["websocket", "http"])
def test_launch_compresses_code_mode_output(home, project_directory, offline_variables, use_websocket):
    provider = Provider(respond_with_scripts, supports_websockets=use_websocket)
    with Upstream(provider.handle_request) as upstream:
        environment = build_clean_environment(home, CODEX_API_KEY="sk-dummy", **offline_variables)
        create_codex_home(environment, f'openai_base_url = "{upstream.url}/gateway/v1"\n')
        task.run_client(
            [agents.install_codex(), *EXEC_ARGUMENTS, "-c", "model_reasoning_effort=low", "Go."],
            project_directory,
            environment,
        )
    assert_script_results(provider)
    assert {received.path for received in upstream.requests if "responses" in received.path} == {
        "/gateway/v1/responses"
    }


def test_resume_reuses_rewrites_of_plain_tool_results(home, project_directory, offline_variables):
    provider = Provider(respond_with_tool_calls)
    with Upstream(provider.handle_request) as upstream:
        environment = build_clean_environment(
            home, CODEX_API_KEY="sk-dummy", SQUEEZR_OPENAI_UPSTREAM=upstream.url, **offline_variables
        )
        create_codex_home(environment, 'model = "gpt-5.5"\n')
        task.run_client([agents.install_codex(), *EXEC_ARGUMENTS, "Go."], project_directory, environment)
        assert_provider_requests(provider)
        incremental_request = provider.requests[-1]
        task.run_client(
            [agents.install_codex(), *EXEC_ARGUMENTS, "resume", "--last", "Go on."], project_directory, environment
        )
    assert RESPONSES.get_results(provider.requests[-1]) == RESPONSES.get_results(incremental_request)
    assert provider.requests[-1]["tools"] == incremental_request["tools"]


@pytest.mark.parametrize("use_websocket", [True, False], ids=["websocket", "http"])
def test_chatgpt_login_works_through_intercepting_proxy(home, project_directory, offline_variables, use_websocket):
    provider = Provider(respond_with_scripts, supports_websockets=use_websocket)
    with (
        Upstream(create_chatgpt_handler(provider)) as upstream,
        Proxy(home, SQUEEZR_CHATGPT_UPSTREAM=upstream.url, **offline_variables) as proxy,
    ):
        server = f'command = "{SQUEEZR}"\nargs = ["mcp", "stdio"]\nrequired = true\nenv.SQUEEZR_HOME = "{home}"\n'
        log_in_to_chatgpt(create_codex_home(proxy.environment, f"[mcp_servers.squeezr]\n{server}"))
        shell = f'eval "$({SQUEEZR} ca install)" && exec "$@"'
        task.run_client(
            ["sh", "-c", shell, "sh", agents.install_codex(), *EXEC_ARGUMENTS, "Go."],
            project_directory,
            proxy.environment,
            use_launcher=False,
        )
    assert_script_results(provider)
    calls = [received for received in upstream.requests if received.path == "/backend-api/codex/responses"]
    assert calls[-1].headers.get("content-encoding") == (None if use_websocket else "zstd")


def test_launch_routes_chatgpt_login_to_chatgpt_backend(home, project_directory, offline_variables):
    provider = Provider(respond_with_scripts)
    with Upstream(create_chatgpt_handler(provider)) as chatgpt, Upstream(provider.handle_request) as openai:
        upstreams = {"SQUEEZR_CHATGPT_UPSTREAM": chatgpt.url, "SQUEEZR_OPENAI_UPSTREAM": openai.url}
        environment = build_clean_environment(home, **upstreams, **offline_variables)
        log_in_to_chatgpt(create_codex_home(environment, f'chatgpt_base_url = "{chatgpt.url}/backend-api/"\n'))
        task.run_client([agents.install_codex(), *EXEC_ARGUMENTS, "Go."], project_directory, environment)
    assert_script_results(provider)
    assert not openai.requests
