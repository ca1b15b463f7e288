"""The real Gemini CLI and OpenCode each pass a compaction and an expand."""

import json

import pytest

from tests.clients import compaction_task as task
from tests.clients.compaction_task import REMOVED_LINES, list_index_ids, make_call
from tests.clients.task import FINAL_RESPONSE, run_client
from tests.support import agents
from tests.support.dialects import DIALECTS
from tests.support.model import flatten_request, get_result_texts, make_text_block
from tests.support.provider import Provider
from tests.support.proxy import build_clean_environment
from tests.support.strict_provider import StrictProvider
from tests.support.upstream import Upstream

pytestmark = pytest.mark.real_client

GEMINI = DIALECTS["gemini"]


def run_two_turns(script, run_turn, read_calls, expand_tool):
    """Read the files in one turn and expand them in the next. Return that turn's first request."""

    def expand_calls():
        expand_results.extend((yield from task.expand_removed_read(script, make_expand_call)))

    def make_expand_call(**arguments):
        return make_call(expand_tool, **arguments)

    expand_results = []
    script.start_turn(read_calls, FINAL_RESPONSE)
    run_turn("Read the files.", is_resumed=False)
    assert not list_index_ids(script.requests[-1])
    first_index = len(script.requests)
    script.start_turn(expand_calls(), FINAL_RESPONSE)
    run_turn("Think about it.", is_resumed=True)
    task.assert_expand_results(*expand_results)
    compacted = script.requests[first_index]
    assert REMOVED_LINES[10] not in json.dumps(compacted)
    assert "Read the files." in json.dumps(compacted)
    return compacted


def test_gemini_expands_a_removed_read(home, project_directory, offline_variables):
    def run_turn(prompt, is_resumed):
        options = ["--yolo", "-m", "gemini-3.8-flash", *(["--resume", "latest"] if is_resumed else [])]
        run_client([agents.install_gemini(), *options, "-p", prompt], project_directory, environment)

    task.create_files(project_directory, home)
    script = task.TurnScript("main", GEMINI.get_results)
    read_calls = task.read_files(
        lambda name: make_call("read_file", file_path=name),
        lambda number: make_call("glob", pattern=f"{number}.md"),
        20,
    )
    with Upstream(Provider(lambda _, request: script(request)).handle_request) as upstream:
        variables = agents.GEMINI_API_KEY_VARIABLES | offline_variables
        environment = build_clean_environment(home, SQUEEZR_GEMINI_UPSTREAM=upstream.url, **variables)
        agents.write_gemini_settings(environment)
        compacted = run_two_turns(script, run_turn, read_calls, "squeezr_expand")
    parts = [part for content in compacted["contents"] for part in content["parts"]]
    calls = [part["functionCall"] for part in parts if "functionCall" in part]
    responses = [part["functionResponse"] for part in parts if "functionResponse" in part]
    assert [(call.get("id"), call["name"]) for call in calls] == [(item.get("id"), item["name"]) for item in responses]
    assert (calls[0]["name"], calls[0]["args"]) == ("squeezr_expand", {"id": list_index_ids(compacted)[0]})
    assert "squeezr_expand" in GEMINI.get_tool_names(compacted)


def test_opencode_expands_a_removed_read(home, project_directory, offline_variables):
    def run_turn(prompt, is_resumed):
        options = ["-m", "anthropic/claude-sonnet-4-5", *(["--continue"] if is_resumed else [])]
        run_client([agents.install_opencode(), "run", *options, prompt], project_directory, environment)

    task.create_files(project_directory, home)
    expand_tool = "squeezr_squeezr_expand"
    script = task.TurnScript("main", get_result_texts)
    read_calls = task.read_files(
        lambda name: make_call("read", filePath=name), lambda number: make_call("bash", command=f"echo {number}"), 20
    )
    provider = StrictProvider(lambda request: script(request) if request.get("tools") else [make_text_block("A title")])
    with Upstream(provider.handle_request) as upstream:
        variables = {"ANTHROPIC_API_KEY": "sk-ant-api03-dummy"} | agents.OPENCODE_VARIABLES | offline_variables
        environment = build_clean_environment(home, SQUEEZR_ANTHROPIC_UPSTREAM=upstream.url, **variables)
        compacted = run_two_turns(script, run_turn, read_calls, expand_tool)
    assert not provider.violations
    first_call = next(block for _, block in flatten_request(compacted) if block.get("type") == "tool_use")
    assert (first_call["name"], first_call["input"]) == (expand_tool, {"id": list_index_ids(compacted)[0]})
    assert expand_tool in [tool["name"] for tool in compacted["tools"]]
    title_requests = [exchange.request for exchange in provider.exchanges if not exchange.request.get("tools")]
    assert title_requests
    assert not list_index_ids(title_requests)
