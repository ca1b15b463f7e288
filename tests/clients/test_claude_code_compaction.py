"""The real Claude Code across a compaction, against a provider that validates each history and bills a cache."""

import json

import pytest

from tests.clients import compaction_task as task
from tests.clients.compaction_task import REMOVED_LINES, list_index_ids, make_call, make_calls
from tests.support.model import BINDING_ERROR, flatten_request, get_result_texts, is_extension_of, make_text_block
from tests.support.proxy import SQUEEZR, build_clean_environment
from tests.support.strict_provider import StrictProvider
from tests.support.tools import CLAUDE_VARIABLES, install_claude_code
from tests.support.upstream import Upstream

pytestmark = pytest.mark.real_client

EXPAND_TOOL = "mcp__squeezr__squeezr_expand"
SUMMARY = "<summary>The files were read.</summary>"
LAUNCHER = (SQUEEZR, "run", "--")


class ClaudeProcess(task.JsonLinesProcess):
    def send_prompt(self, text):
        """Return the result message of the turn that `text` starts."""
        self.send_message({"type": "user", "message": {"role": "user", "content": text}})
        return self.wait_for_message(lambda message: message["type"] == "result")

    def send_control_request(self, subtype, **fields):
        self.send_message({"type": "control_request", "request_id": subtype, "request": {"subtype": subtype, **fields}})
        response = self.wait_for_message(lambda message: message["type"] == "control_response")["response"]
        assert response["subtype"] == "success", response


class Session:
    def __init__(self, project_directory):
        self.project_directory = project_directory
        self.environment = {}
        self.provider = StrictProvider(self._respond_to_request)
        self.main = task.TurnScript("main", get_result_texts)
        self.subagent = task.TurnScript("subagent", get_result_texts)
        self.summary_requests = []

    def start_claude(self, *arguments, launcher=LAUNCHER):
        options = ["-p", "--verbose", "--input-format", "stream-json", "--output-format", "stream-json"]
        options += ["--permission-mode", "default", "--allowedTools", "Read,Edit,Bash,Agent"]
        command = [*launcher, install_claude_code(), *arguments, *options]
        return ClaudeProcess(command, self.project_directory, self.environment)

    def run_turn(self, claude, prompt, calls=()):
        """Run one turn in which the model makes `calls`, and return the turn's last request."""
        self.main.start_turn(calls)
        result = claude.send_prompt(prompt)
        assert result["result"] == "Done.", result
        assert not self.provider.violations
        return self.main.requests[-1]

    def make_read_call(self, name):
        return make_call("Read", file_path=str(self.project_directory / name))

    def read_files(self, claude):
        # A subscription's cache writes cost more, so more reads have to precede a compaction.
        call_count = 45 if "ANTHROPIC_API_KEY" in self.environment else 75
        calls = task.read_files(
            self.make_read_call, lambda index: make_call("Bash", command=f"echo {index}"), call_count
        )
        request = self.run_turn(claude, "Read the files.", calls)
        assert not list_index_ids(request)
        return request

    def _respond_to_request(self, request):
        user_messages = [message for message in request["messages"] if message["role"] == "user"]
        if "<summary>" in str(user_messages[-1]) and "summary of the conversation" in str(user_messages[-1]):
            self.summary_requests.append(request)
            return [make_text_block(SUMMARY)]
        return (self.subagent if task.SUBAGENT_PROMPT in str(user_messages[0]) else self.main)(request)


@pytest.fixture
def session(home, project_directory, offline_variables):
    task.create_files(project_directory, home)
    session = Session(project_directory)
    with Upstream(session.provider.handle_request) as upstream:
        variables = CLAUDE_VARIABLES | offline_variables
        session.environment = build_clean_environment(home, ANTHROPIC_BASE_URL=upstream.url, **variables)
        yield session


def assert_read_from_cache(provider):
    """Assert that the last request was billed as an extension of an earlier one."""
    exchange = provider.exchanges[-1]
    assert exchange.cached_tokens > 0.9 * exchange.prompt_tokens


@pytest.mark.parametrize("credential_variable", ["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"])
def test_session_continues_after_compaction(session, credential_variable):
    environment = session.environment
    if credential_variable != "ANTHROPIC_API_KEY":
        environment[credential_variable] = environment.pop("ANTHROPIC_API_KEY").replace("api03", "oat01")
    port = int(environment["SQUEEZR_PORT"])
    provider = session.provider
    path = session.project_directory / "alpha.py"

    def use_removed_reads():
        results = yield from task.expand_removed_read(session.main, lambda **args: make_call(EXPAND_TOOL, **args))
        expand_results.extend(results)
        yield make_call("Edit", file_path=str(path), old_string=REMOVED_LINES[39] + "\n", new_string="    edited = 1\n")
        reads.append((yield session.make_read_call("gamma.py")))
        yield make_call("Agent", description="Read", prompt=task.SUBAGENT_PROMPT, run_in_background=False)

    expand_results = []
    reads = []
    session.subagent.start_turn(make_calls(session.make_read_call("beta.py")), task.SUBAGENT_REPORT)
    with session.start_claude() as claude:
        session.read_files(claude)
        compaction_index = len(session.main.requests)
        tokens_before = provider.exchanges[-1].prompt_tokens
        compacted = session.run_turn(claude, "Think about it.")
        assert list_index_ids(compacted)
        assert provider.exchanges[-1].prompt_tokens < tokens_before - 30_000
        assert REMOVED_LINES[10] not in json.dumps(compacted)
        assert "Read the files." in json.dumps(compacted)
        first_call = next(block for _, block in flatten_request(compacted) if block.get("type") == "tool_use")
        assert (first_call["name"], first_call["input"]) == (EXPAND_TOOL, {"id": list_index_ids(compacted)[0]})
        assert EXPAND_TOOL in [tool["name"] for tool in compacted["tools"]]

        request = session.run_turn(claude, "Change the first file.", use_removed_reads())
        task.assert_expand_results(*expand_results)
        assert "edited = 1" in path.read_text()
        assert all(line in reads[0] for line in task.LINES_BY_FILE["gamma.py"])
        assert task.LINES_BY_FILE["beta.py"][10] in get_result_texts(session.subagent.requests[-1])[-1]
        assert task.SUBAGENT_REPORT in get_result_texts(request)[-1]

        task.kill_proxy_and_wait_for_restart(port)
        session.run_turn(claude, "Go on after the restart.")
        assert_read_from_cache(provider)
        session_id = claude.send_prompt("One more.")["session_id"]

    with session.start_claude("--resume", session_id, "--fork-session") as claude:
        forked = session.run_turn(claude, "Try another way.")
        assert_read_from_cache(provider)
    requests = session.main.requests[compaction_index:]
    assert all(map(is_extension_of, requests[1:], requests))

    with session.start_claude("--resume", session_id) as claude:
        resumed = session.run_turn(claude, "Go on after the resume.")
        assert_read_from_cache(provider)
        assert "Try another way." not in json.dumps(resumed)
        assert list_index_ids(resumed) == list_index_ids(forked) == list_index_ids(compacted)

        claude.send_prompt("/compact")
        assert list_index_ids(session.summary_requests[-1]) == list_index_ids(compacted)
        assert_read_from_cache(provider)
        assert claude.send_prompt("Go on after the summary.")["result"] == "Done."
    assert "The files were read." in json.dumps(session.main.requests[-1])
    # With or without a proxy, Claude Code keeps its last thinking behind its own summary, then retries without it.
    assert provider.violations == [BINDING_ERROR]


def test_rewind_to_before_compaction_restores_the_history(session):
    with session.start_claude() as claude:
        session.run_turn(claude, "Start.", make_calls(session.make_read_call("alpha.py")))
        session.main.start_turn(())
        claude.send_message({"type": "user", "message": {"role": "user", "content": "Mark this point."}})
        answer = claude.wait_for_message(lambda m: m["type"] == "assistant" and "Done." in str(m["message"]))
        claude.wait_for_message(lambda message: message["type"] == "result")
        request_at_mark = session.main.requests[-1]
        session.read_files(claude)
        assert list_index_ids(session.run_turn(claude, "Think about it."))
    with session.start_claude("--resume", answer["session_id"], "--resume-session-at", answer["uuid"]) as claude:
        rewound = session.run_turn(claude, "Try another way.")
    assert not list_index_ids(rewound)
    assert is_extension_of(rewound, request_at_mark)


def test_auxiliary_requests_start_no_compaction(session):
    with session.start_claude() as claude:
        last_request = session.read_files(claude)
        exchange_count = len(session.provider.exchanges)
        claude.send_control_request("generate_session_title", description="Read the files of this project.")
        claude.send_control_request("side_question", question="Which file is the longest?")
        claude.send_prompt("/compact")
    exchanges = session.provider.exchanges[exchange_count:]
    title_request, side_request, summary_request = (exchange.request for exchange in exchanges)
    assert session.summary_requests == [summary_request]
    assert not list_index_ids([title_request, side_request, summary_request])
    assert is_extension_of(side_request, last_request)
    assert is_extension_of(summary_request, last_request)


def test_reminders_in_results_do_not_prevent_compaction(session):
    """With this model, Claude Code appends a reminder to tool results. The first launch has compaction turned off."""
    model = ("--model", "claude-sonnet-4-5")
    with session.start_claude(*model, launcher=(SQUEEZR, "run", "--no-compaction", "--")) as claude:
        assert "<system-reminder>" in get_result_texts(session.read_files(claude))[0]
        assert not list_index_ids(session.run_turn(claude, "Think about it."))
    with session.start_claude(*model, "--continue") as claude:
        compacted = session.run_turn(claude, "Think again.")
    assert list_index_ids(compacted)
    assert not any(lines[10] in json.dumps(compacted) for lines in task.LINES_BY_FILE.values())


@pytest.mark.parametrize("limit", ["window", "size"])
def test_history_above_the_limit_recovers_without_the_proxy(session, limit):
    provider = session.provider
    with session.start_claude() as claude:
        body_bytes = len(json.dumps(session.read_files(claude)))
        if limit == "window":
            provider.window_tokens = provider.exchanges[-1].prompt_tokens - 20_000
        else:
            provider.max_body_bytes = body_bytes - 60_000
        assert list_index_ids(session.run_turn(claude, "Think about it."))
    session.main.start_turn(())
    with session.start_claude("--continue", launcher=()) as claude:
        result = claude.send_prompt("Go on without the proxy.")
        if limit == "size":  # it summarizes by itself only for the window, and asks the user here
            assert "compact the conversation" in result["result"]
            claude.send_prompt("/compact")
            result = claude.send_prompt("Go on without the proxy.")
    assert result["result"] == "Done.", result
    assert session.summary_requests
    assert "The files were read." in json.dumps(session.main.requests[-1])
    assert "Go on without the proxy." in json.dumps(session.main.requests[-1])
