"""The real Claude Code, through `squeezr run --`, against a model that checks thinking signatures."""

import subprocess

import pytest

from squeezr_addons.service.runtime import fetch_health, is_port_free
from tests.support.chat import extract_original_id, make_source_lines
from tests.support.model import get_result_texts, is_extension_of, make_text_block, make_tool_call
from tests.support.proxy import BIN, SQUEEZR, build_clean_environment, wait_until
from tests.support.tools import CLAUDE_VARIABLES, install_claude_code

pytestmark = pytest.mark.real_client

FILE_LINES = make_source_lines(80)
SUBAGENT_PROMPT = "Read the file and report."
TEST_COMMAND = "seq 20 | sed 's/.*/waiting for the test database/'; echo 'FAILED test_total'; exit 3"


class SessionScript:
    """The model's script. Each conversation is a generator that yields a response and receives the last tool result."""

    def __init__(self, path, kill_proxy, run_squeezr):
        self.path = str(path)
        self.kill_proxy = kill_proxy
        self.run_squeezr = run_squeezr
        self.requests = {"main": [], "subagent": []}
        self._steps = {"main": self.run_main_conversation(), "subagent": self.run_subagent()}
        self.results = {}

    def __call__(self, request):
        name = "subagent" if SUBAGENT_PROMPT in str(request["messages"][0]) else "main"
        requests = self.requests[name]
        requests.append(request)
        response = self._steps[name].send(get_result_texts(request)[-1] if len(requests) > 1 else None)
        return [response | {"id": f"toolu_{name}_{len(requests)}"} if "id" in response else response]

    def run_main_conversation(self):
        results = self.results
        read_call = make_tool_call("", "Read", file_path=self.path)
        results["read"] = yield read_call
        results["re-read"] = yield read_call
        original_id = extract_original_id(results["re-read"])
        yield make_tool_call(
            "", "Edit", file_path=self.path, old_string=FILE_LINES[39] + "\n", new_string="    changed = 'é'\n"
        )
        results["edited"] = yield read_call
        results["test"] = yield make_tool_call("", "Bash", command=TEST_COMMAND)
        results["mcp"] = yield make_tool_call("", "mcp__squeezr__squeezr_expand", id=original_id)
        results["unknown tool"] = yield make_tool_call("", "squeezr_expand", id=original_id)
        results["shell"] = yield make_tool_call("", "Bash", command=f"squeezr expand {original_id}")
        yield make_tool_call("", "Agent", description="Read", prompt=SUBAGENT_PROMPT, run_in_background=False)
        yield make_tool_call("", "Bash", command=self.kill_proxy())
        results["restarted"] = yield read_call
        self.run_squeezr("bypass", "--on")
        results["bypassed"] = yield make_tool_call("", "Bash", command=f"cat {self.path}")
        yield make_text_block("First part done.")
        results["continued"] = yield make_tool_call("", "Bash", command=f"head -n 70 {self.path}")
        yield make_text_block("Second part done.")

    def run_subagent(self):
        self.results["subagent"] = yield make_tool_call("", "Read", file_path=self.path)
        yield make_text_block("It computes totals.")


@pytest.mark.parametrize("credential_variable", ["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"])
def test_full_session_is_compressed_and_append_only(home, tmp_path, model, upstream, credential_variable):
    project = tmp_path / "project"
    project.mkdir()
    path = project / "totals.py"
    path.write_text("\n".join(FILE_LINES) + "\n")
    environment = build_clean_environment(home, **CLAUDE_VARIABLES, ANTHROPIC_BASE_URL=upstream.url)
    environment["PATH"] = f"{install_claude_code().parent}:{BIN}:{environment['PATH']}"
    if credential_variable != "ANTHROPIC_API_KEY":
        environment[credential_variable] = environment.pop("ANTHROPIC_API_KEY").replace("api03", "oat01")
    port = int(environment["SQUEEZR_PORT"])

    def run_squeezr(*arguments):
        options = {"env": environment, "cwd": project, "stdin": subprocess.DEVNULL, "timeout": 300}
        result = subprocess.run([SQUEEZR, *arguments], capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    def run_claude(*arguments):
        options = ["--permission-mode", "default", "--allowedTools", "Read,Edit,Bash,Agent"]
        return run_squeezr("run", "--", "claude", *arguments, *options)

    model.script = script = SessionScript(path, lambda: f"kill -9 {fetch_health(port)['pid']}", run_squeezr)
    first_run = run_claude("-p", "Fix the totals.")
    assert "First part done." in first_run.stdout
    assert "input tokens" in first_run.stderr
    run_squeezr("bypass", "--off")
    assert "Second part done." in run_claude("-c", "-p", "Go on.").stdout
    wait_until(lambda: is_port_free(port))

    results = script.results
    assert results["read"].startswith(f"@@ line 1\n{FILE_LINES[0]}\n")
    assert results["re-read"].startswith("[squeezr: lines 1-80 are lines 1-80 “")
    assert "” of the earlier read of project/totals.py; id " in results["re-read"]
    assert "changed = 'é'" in results["edited"]
    assert FILE_LINES[10] not in results["edited"]
    assert "changed = 'é'" in path.read_text()
    assert results["test"].startswith("Exit code 3\n")
    assert "FAILED test_total" in results["test"]
    assert results["test"].count("waiting") == 1
    assert all(f"80\t{FILE_LINES[79]}" in results[route] for route in ("mcp", "unknown tool", "shell"))
    assert FILE_LINES[10] in results["subagent"]
    assert FILE_LINES[10] in results["bypassed"]
    assert FILE_LINES[10] not in results["restarted"]
    assert FILE_LINES[10] not in results["continued"]
    assert not model.rejected_requests
    for requests in script.requests.values():
        assert all(map(is_extension_of, requests[1:], requests))


def test_expand_tool_is_injected_without_mcp_server(proxy, model, tmp_path):
    path = tmp_path / "totals.py"
    path.write_text("\n".join(FILE_LINES))

    def respond_to_request(request):
        results = get_result_texts(request)
        if len(results) == 2:
            return [make_tool_call("toolu_expand", "squeezr_expand", id=extract_original_id(results[1]))]
        return [
            make_tool_call(f"toolu_{len(results)}", "Read", file_path=str(path))
            if len(results) < 2
            else make_text_block("Done.")
        ]

    model.script = respond_to_request
    environment = proxy.environment | CLAUDE_VARIABLES | {"ANTHROPIC_BASE_URL": proxy.url}
    command = [install_claude_code(), "-p", "Read it twice.", "--allowedTools", "Read"]
    subprocess.run(command, env=environment, cwd=tmp_path, stdin=subprocess.DEVNULL, timeout=300, check=True)
    assert model.requests[0]["tools"][-1]["name"] == "squeezr_expand"
    assert f"80\t{FILE_LINES[79]}" in get_result_texts(model.requests[-1])[-1]
    assert not model.rejected_requests
    assert all(map(is_extension_of, model.requests[1:], model.requests))
