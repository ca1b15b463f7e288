import json
from itertools import pairwise

import pytest

from tests.clients import task
from tests.support import agents
from tests.support import model as anthropic
from tests.support.dialects import DIALECTS
from tests.support.model import Model, make_text_block, make_tool_call
from tests.support.provider import Provider
from tests.support.proxy import build_clean_environment
from tests.support.upstream import Upstream

pytestmark = pytest.mark.real_client


def get_response_blocks(request, results):
    if not request.get("tools"):
        return [make_text_block("A title")]
    return task.get_next_step(
        results,
        lambda call_id: make_tool_call(call_id, "read", filePath="a.py"),
        lambda call_id, original_id: make_tool_call(call_id, "squeezr_squeezr_expand", id=original_id),
    )


def run_opencode(home, project_directory, model, **variables):
    environment = build_clean_environment(home, **agents.OPENCODE_VARIABLES, **variables)
    task.run_client([agents.install_opencode(), "run", "-m", model, "Go."], project_directory, environment)


def test_launch_compresses_anthropic_requests(home, project_directory, offline_variables):
    model = Model(lambda request: get_response_blocks(request, anthropic.get_result_texts(request)))
    with Upstream(model.handle_request) as upstream:
        variables = {"ANTHROPIC_API_KEY": "sk-ant-api03-dummy", "SQUEEZR_ANTHROPIC_UPSTREAM": upstream.url}
        run_opencode(home, project_directory, "anthropic/claude-sonnet-4-5", **variables, **offline_variables)
    turns = [request for request in model.requests if request.get("tools")]
    results = anthropic.get_result_texts(turns[-1])
    task.assert_task_results(results)
    assert "<content>\n@@ line 1\n" in results[0]
    assert results[1].endswith("</content>")
    assert all(anthropic.is_extension_of(later, earlier) for earlier, later in pairwise(turns))
    assert not model.rejected_requests


@pytest.mark.parametrize("dialect", ["responses", "chat"])
def test_launch_uses_base_url_from_config(home, project_directory, offline_variables, dialect):
    provider = Provider(lambda dialect, request: get_response_blocks(request, dialect.get_results(request)))
    name, table = ("openai", {}) if dialect == "responses" else ("my-gateway", {"npm": "@ai-sdk/openai-compatible"})
    with Upstream(provider.handle_request) as upstream:
        table |= {"options": {"baseURL": f"{upstream.url}/api/v4", "apiKey": "dummy"}, "models": {"gpt-5.5": {}}}
        (project_directory / "opencode.jsonc").write_text("// A comment.\n" + json.dumps({"provider": {name: table}}))
        run_opencode(home, project_directory, f"{name}/gpt-5.5", **offline_variables)
    turns = [request for request in provider.requests if request.get("tools")]
    task.assert_task_results(DIALECTS[dialect].get_results(turns[-1]))
    task.assert_append_only([DIALECTS[dialect].get_history(request) for request in turns])
    assert all(received.path.startswith("/api/v4/") for received in upstream.requests)
