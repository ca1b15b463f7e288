"""Copilot CLI, Qwen Code, Pi and Cline CLI: a read, a second read, an edit, an expand and a shell command."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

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

API_KEY = "dummy-gateway-key"
MODELS = {"anthropic": "claude-sonnet-4-5", "openai": "qwen3-coder"}
OLD_LINE = task.LINES[59]
NEW_LINE = "    total_60 = 0"
PRINT_OPTIONS = 'echo "options=$NODE_OPTIONS$BUN_OPTIONS."'
OFFLINE_VARIABLES = {
    "COPILOT_OFFLINE": "true",
    "COPILOT_AUTO_UPDATE": "false",
    "QWEN_USAGE_STATISTICS_ENABLED": "false",
    "PI_OFFLINE": "1",
    "PI_TELEMETRY": "0",
    "CLINE_TELEMETRY_DISABLED": "1",
    "CLINE_NO_AUTO_UPDATE": "1",
}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def configure_copilot(environment, api, base_url, other_url):
    environment |= {
        "COPILOT_PROVIDER_BASE_URL": base_url,
        "COPILOT_PROVIDER_TYPE": api,
        "COPILOT_PROVIDER_API_KEY": API_KEY,
        "COPILOT_MODEL": MODELS[api],
        "OPENAI_BASE_URL": other_url,
    }
    program = agents.install_copilot()
    environment["XDG_CACHE_HOME"] = str(program.parents[2] / "cache")  # it unpacks itself on first use
    return [program, "--allow-tool=write", "--allow-tool=shell", "-p", "Do the task."]


def configure_qwen(environment, api, base_url, other_url):
    models = [
        {"id": MODELS[api], "envKey": "OTHER_KEY", "baseUrl": other_url},
        {"id": MODELS[api], "envKey": "GATEWAY_KEY", "baseUrl": base_url},
    ]
    settings = {
        "$version": 4,
        "modelProviders": {api: models},
        "model": {"name": MODELS[api], "baseUrl": base_url},
        "memory": {"enableManagedAutoMemory": False},
        "security": {"auth": {"selectedType": api}},
    }
    write_json(Path(environment["HOME"], ".qwen/settings.json"), settings)
    environment |= {"GATEWAY_KEY": API_KEY, "OTHER_KEY": "other", f"{api.upper()}_BASE_URL": other_url}
    return [agents.install_qwen(), "Do the task.", "--approval-mode=auto-edit", "--allowed-tools=run_shell_command"]


def configure_pi(environment, api, base_url, other_url):
    provider = {
        "baseUrl": other_url,
        "api": "anthropic-messages" if api == "anthropic" else "openai-completions",
        "apiKey": API_KEY,
        "models": [{"id": "other"}, {"id": MODELS[api], "baseUrl": base_url}],
    }
    write_json(Path(environment["HOME"], ".pi/agent/models.json"), {"providers": {"gateway": provider}})
    return [agents.install_pi(), "--model", f"gateway/{MODELS[api]}", "-p", "Do the task."]


def configure_cline(environment, api, base_url, other_url):
    name = "anthropic" if api == "anthropic" else "openai-compatible"
    providers = {}
    for provider, url in {"openrouter": other_url, name: base_url.removesuffix("/v1") + "/v1"}.items():
        settings = {"provider": provider, "apiKey": API_KEY, "model": MODELS[api], "baseUrl": url}
        providers[provider] = {"settings": settings, "updatedAt": "2026-01-01T00:00:00.000Z"}
    path = Path(environment["HOME"], ".cline/data/settings/providers.json")
    write_json(path, {"version": 1, "lastUsedProvider": name, "providers": providers})
    return [agents.install_cline(), "--act", "--auto-approve", "true", "Do the task."]


@dataclass
class Agent:
    """`configure` selects `base_url` and returns the command. The other callbacks return a tool and its arguments."""

    configure: Callable
    build_read: Callable
    build_edit: Callable
    build_shell: Callable
    expand_tool: str
    expand_parts: tuple[dict, ...] = ({},)
    """The further arguments of each expand call. Together, the calls return the whole file."""
    has_read_cache: bool = False
    """The client itself answers a second read with a notice, so the task repeats it in the shell."""


AGENTS = {
    "copilot": Agent(
        configure_copilot,
        lambda path: ("view", {"path": path}),
        lambda path: ("edit", {"path": path, "old_str": OLD_LINE, "new_str": NEW_LINE}),
        lambda command: ("bash", {"command": command, "description": "Run"}),
        "squeezr-squeezr_expand",
    ),
    "qwen": Agent(
        configure_qwen,
        lambda path: ("read_file", {"file_path": path}),
        lambda path: ("edit", {"file_path": path, "old_string": OLD_LINE, "new_string": NEW_LINE}),
        lambda command: ("run_shell_command", {"command": command}),
        "mcp__squeezr__squeezr_expand",
        has_read_cache=True,
    ),
    "pi": Agent(
        configure_pi,
        lambda path: ("read", {"path": path}),
        lambda path: ("edit", {"path": path, "edits": [{"oldText": OLD_LINE, "newText": NEW_LINE}]}),
        lambda command: ("bash", {"command": command}),
        "mcp__squeezr__squeezr_expand",
    ),
    "cline": Agent(
        configure_cline,
        lambda path: ("read_files", {"files": [{"path": path}]}),
        lambda path: ("editor", {"path": path, "old_text": OLD_LINE, "new_text": NEW_LINE}),
        lambda command: ("run_commands", {"commands": [command]}),
        "squeezr__squeezr_expand",
        expand_parts=({}, {"page": 2}),  # it truncates a result at 8,000 characters
    ),
}


def has_expand_tool(agent, request):
    return f'"{agent.expand_tool}"' in json.dumps(request.get("tools"))


def get_response_blocks(agent, path, request, results):
    original_ids = re.findall(r"; id (\d+)\]", "".join(results[1:2]))
    steps = [
        agent.build_read(str(path)),
        agent.build_shell(f"cat {path.name}") if agent.has_read_cache else agent.build_read(str(path)),
        agent.build_edit(str(path)),
        *((agent.expand_tool, {"id": "".join(original_ids[-1:]), **part}) for part in agent.expand_parts),
        agent.build_shell(PRINT_OPTIONS),
    ]
    if not has_expand_tool(agent, request) or len(results) >= len(steps):
        return [make_text_block(task.FINAL_RESPONSE)]
    tool, arguments = steps[len(results)]
    return [make_tool_call(f"call_{len(results)}", tool, **arguments)]


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize("api", MODELS)
def test_client_reads_edits_and_expands(tmp_path, project_directory, offline_variables, name, api):
    agent = AGENTS[name]
    path = project_directory / "a.py"
    get_results = anthropic.get_result_texts if api == "anthropic" else DIALECTS["chat"].get_results
    if api == "anthropic":
        # Qwen Code itself removes thinking without text, such as the mock's, from earlier messages.
        model = Model(
            lambda request: get_response_blocks(agent, path, request, get_results(request)), thinking=name != "qwen"
        )
    else:
        model = Provider(lambda _, request: get_response_blocks(agent, path, request, get_results(request)))
    environment = build_clean_environment(tmp_path / "squeezr home", **OFFLINE_VARIABLES, **offline_variables)
    environment["PATH"] = f"{agents.install_node()}{os.pathsep}{environment['PATH']}"
    base_path = "/gateway" if api == "anthropic" else "/gateway/v1"

    with Upstream(model.handle_request) as upstream, Upstream(model.handle_request) as other_upstream:
        command = agent.configure(environment, api, upstream.url + base_path, other_upstream.url)
        task.run_client(command, project_directory, environment)

    turns = [request for request in model.requests if has_expand_tool(agent, request)]
    assert turns, f"no request offered {agent.expand_tool}"
    first_read, second_read, _, *expanded, shell_output = get_results(turns[-1])
    task.assert_task_results([first_read, second_read, "".join(expanded)])
    assert path.read_text(encoding="utf-8").splitlines() == [*task.LINES[:59], NEW_LINE, *task.LINES[60:]]
    assert "options=." in shell_output
    assert not other_upstream.requests
    for received in (received for received in upstream.requests if received.method == "POST"):
        assert received.path.startswith("/gateway/v1/")
        assert API_KEY in received.headers.get("x-api-key", "") + received.headers.get("authorization", "")
    if api == "anthropic":
        assert all(anthropic.is_extension_of(later, earlier) for earlier, later in pairwise(turns))
        assert not model.rejected_requests
    else:
        task.assert_append_only([get_results(request) for request in turns])
