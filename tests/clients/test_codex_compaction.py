"""The real Codex across a compaction, against a provider that validates each history and bills a cache."""

import itertools
import json

import pytest

from tests.clients import compaction_task as task
from tests.clients.compaction_task import REMOVED_LINES, list_index_ids, make_call, make_calls
from tests.clients.test_codex import create_codex_home
from tests.support import agents
from tests.support.dialects import DIALECTS
from tests.support.proxy import SQUEEZR, build_clean_environment
from tests.support.strict_provider import StrictProvider
from tests.support.upstream import Upstream

pytestmark = pytest.mark.real_client

RESPONSES = DIALECTS["responses"]
CONFIG = 'approval_policy = "never"\nsandbox_mode = "danger-full-access"\nallow_login_shell = false\n'
LAUNCHER = (SQUEEZR, "run", "--")


def make_script_call(tool, argument):
    return make_call("exec", input=f"text(await tools.{tool}({json.dumps(argument)}));")


def make_read_call(name):
    return make_script_call("exec_command", {"cmd": f"cat {name}"})


def make_expand_call(**arguments):
    return make_script_call("mcp__squeezr__squeezr_expand", arguments)


class CodexProcess(task.JsonLinesProcess):
    """`codex app-server`, which runs many turns on one connection, as the interactive client does."""

    _request_ids = itertools.count()

    def __init__(self, command, directory, environment, client_name="codex_cli_rs", client_version="0"):
        super().__init__(command, directory, environment)
        self._client_info = {"name": client_name, "version": client_version}

    def __enter__(self):
        self.call_method("initialize", clientInfo=self._client_info)
        return self

    def call_method(self, method, **params):
        request_id = next(self._request_ids)
        self.send_message({"id": request_id, "method": method, "params": params})
        response = self.wait_for_message(lambda message: message.get("id") == request_id)
        assert "result" in response, response
        return response["result"]

    def open_thread(self, method, **params):
        self.thread_id = self.call_method(method, **params)["thread"]["id"]
        return self.thread_id

    def run_method(self, method, **params):
        """Call a `method` that starts a turn in the open thread, and return that turn once it has ended."""
        self.call_method(method, threadId=self.thread_id, **params)
        message = self.wait_for_message(
            lambda message: (
                message.get("method") == "turn/completed" and message["params"]["threadId"] == self.thread_id
            )
        )
        return message["params"]["turn"]

    def send_prompt(self, text):
        return self.run_method("turn/start", input=[{"type": "text", "text": text}])


class Session:
    def __init__(self, project_directory, use_websocket):
        self.project_directory = project_directory
        self.environment = {}
        self.provider = StrictProvider(self._respond_to_request, supports_websockets=use_websocket)
        self.main = task.TurnScript("main", RESPONSES.get_results)
        self.subagent = task.TurnScript("subagent", RESPONSES.get_results)
        self.last_turn_id = None

    def start_codex(self, *arguments, launcher=LAUNCHER):
        command = [*launcher, agents.install_codex(), *arguments, "app-server"]
        return CodexProcess(command, self.project_directory, self.environment)

    def run_turn(self, codex, prompt, calls=()):
        """Run one turn in which the model makes `calls`, and return the turn's last request."""
        self.main.start_turn(calls)
        turn = codex.send_prompt(prompt)
        assert turn["status"] == "completed", turn
        assert not self.provider.violations
        self.last_turn_id = turn["id"]
        return self.main.requests[-1]

    def read_files(self, codex):
        calls = task.read_files(make_read_call, lambda number: make_call("exec", input=f"text({number});"), 45)
        return self.run_turn(codex, "Read the files.", calls)

    def _respond_to_request(self, request):
        messages = [item for item in request["input"] if item["type"].endswith("message")]
        return (self.subagent if task.SUBAGENT_PROMPT in str(messages) else self.main)(request)


@pytest.fixture(params=[True, False], ids=["websocket", "http"])
def session(request, home, project_directory, offline_variables):
    task.create_files(project_directory, home)
    session = Session(project_directory, use_websocket=request.param)
    with Upstream(session.provider.handle_request) as upstream:
        session.environment = build_clean_environment(home, **offline_variables)
        codex_home = create_codex_home(session.environment, f'{CONFIG}openai_base_url = "{upstream.url}/v1"\n')
        (codex_home / "auth.json").write_text(json.dumps({"auth_mode": "apikey", "OPENAI_API_KEY": "sk-dummy"}))
        yield session
    assert bool(session.provider.frames) is request.param


def assert_read_from_cache(provider):
    """Assert that the last request was billed as an extension of an earlier one."""
    exchange = provider.exchanges[-1]
    assert exchange.cached_tokens > 0.8 * exchange.prompt_tokens


def test_session_continues_after_compaction(session):
    port = int(session.environment["SQUEEZR_PORT"])
    provider = session.provider
    patch = f"*** Begin Patch\n*** Update File: alpha.py\n@@\n-{REMOVED_LINES[39]}\n+    edited = 1\n*** End Patch"

    def use_removed_reads():
        expand_results.extend((yield from task.expand_removed_read(session.main, make_expand_call)))
        yield make_script_call("apply_patch", patch)
        reads.append((yield make_read_call("gamma.py")))
        spawn_call = make_call("spawn_agent", task_name="reader", message=task.SUBAGENT_PROMPT)
        yield spawn_call | {"namespace": "collaboration"}
        yield make_call("wait_agent", timeout_ms=60_000) | {"namespace": "collaboration"}

    expand_results = []
    reads = []
    session.subagent.start_turn(make_calls(make_read_call("beta.py")), task.SUBAGENT_REPORT)
    with session.start_codex() as codex:
        thread_id = codex.open_thread("thread/start")
        session.run_turn(codex, "Start.")
        first_turn_id = session.last_turn_id
        assert not list_index_ids(session.read_files(codex))
        tokens_before = provider.exchanges[-1].prompt_tokens
        compacted = session.run_turn(codex, "Think about it.")
        index_ids = list_index_ids(compacted)
        assert index_ids
        assert provider.exchanges[-1].prompt_tokens < tokens_before - 30_000
        assert REMOVED_LINES[10] not in json.dumps(compacted)
        assert "Read the files." in json.dumps(compacted)
        first_call = next(item for item in compacted["input"] if item["type"].endswith("_call"))
        assert (first_call["type"], first_call["name"]) == ("custom_tool_call", "exec")

        replayed = session.run_turn(codex, "Repeat that.", make_calls(make_call("exec", input=first_call["input"])))
        assert "alpha.py" in RESPONSES.get_results(replayed)[-1]
        assert list_index_ids(RESPONSES.get_results(replayed)[-1]) == index_ids[:1]

        request = session.run_turn(codex, "Change the first file.", use_removed_reads())
        task.assert_expand_results(*expand_results)
        assert "edited = 1" in (session.project_directory / "alpha.py").read_text()
        assert all(line in reads[0] for line in task.LINES_BY_FILE["gamma.py"][1:])
        assert task.LINES_BY_FILE["beta.py"][10] in RESPONSES.get_results(session.subagent.requests[-1])[-1]
        assert task.SUBAGENT_REPORT in json.dumps(request)

        task.kill_proxy_and_wait_for_restart(port)
        session.run_turn(codex, "Go on after the restart.")
        assert_read_from_cache(provider)

        codex.open_thread("thread/fork", threadId=thread_id)
        assert set(list_index_ids(session.run_turn(codex, "Try another way."))) == set(index_ids)
        assert_read_from_cache(provider)
        codex.open_thread("thread/fork", threadId=thread_id, lastTurnId=first_turn_id)
        assert not list_index_ids(session.run_turn(codex, "Start over."))

    with session.start_codex() as codex:
        codex.open_thread("thread/resume", threadId=thread_id)
        resumed = session.run_turn(codex, "Go on after the resume.")
        assert set(list_index_ids(resumed)) == set(index_ids)
        assert "Try another way." not in json.dumps(resumed)
        assert_read_from_cache(provider)

        assert codex.run_method("thread/compact/start")["status"] == "completed"
        assert set(list_index_ids(provider.exchanges[-1].request)) == set(index_ids)
        assert_read_from_cache(provider)
        summarized = session.run_turn(codex, "Go on after the summary.")
        assert "compaction" in [item["type"] for item in summarized["input"]]


def test_index_call_without_code_mode_is_one_that_codex_runs(session):
    calls = task.read_files(
        lambda name: make_call("exec_command", cmd=f"cat {name}"),
        lambda number: make_call("exec_command", cmd=f"echo {number}"),
        20,
    )
    with session.start_codex() as codex:
        codex.open_thread("thread/start", model="gpt-5.5")
        session.run_turn(codex, "Read the files.", calls)
        compacted = session.run_turn(codex, "Think about it.")
        assert list_index_ids(compacted)
        first_call = next(item for item in compacted["input"] if item["type"] == "function_call")
        repeated_call = make_call(first_call["name"], **json.loads(first_call["arguments"]))
        repeated_call |= {key: first_call[key] for key in first_call.keys() & {"namespace"}}
        result = RESPONSES.get_results(session.run_turn(codex, "Repeat that.", make_calls(repeated_call)))[-1]
    assert list_index_ids(result) == list_index_ids(compacted)[:1]


def test_summary_request_starts_no_compaction(session):
    with session.start_codex() as codex:
        codex.open_thread("thread/start")
        session.read_files(codex)
        assert codex.run_method("thread/compact/start")["status"] == "completed"
    assert session.provider.exchanges[-1].request["input"][-1]["type"] == "compaction_trigger"
    assert not list_index_ids(session.provider.exchanges[-1].request)
    assert_read_from_cache(session.provider)


def test_history_larger_than_the_window_leaves_the_proxy_after_a_summary(session):
    """Codex does not summarize after the provider's error, so its history has to be summarized through the proxy."""
    provider = session.provider
    with session.start_codex() as codex:
        thread_id = codex.open_thread("thread/start")
        session.read_files(codex)
        provider.window_tokens = provider.exchanges[-1].prompt_tokens - 20_000
        assert list_index_ids(session.run_turn(codex, "Think about it."))
    with session.start_codex(launcher=()) as codex:
        codex.open_thread("thread/resume", threadId=thread_id)
        for prompt in ("Go on without the proxy.", "Try again."):
            assert codex.send_prompt(prompt)["error"]["codexErrorInfo"] == "contextWindowExceeded"
            assert provider.exchanges[-1].request["input"][-1]["type"] != "compaction_trigger"
    with session.start_codex() as codex:
        codex.open_thread("thread/resume", threadId=thread_id)
        assert codex.run_method("thread/compact/start")["status"] == "completed"
    with session.start_codex(launcher=()) as codex:
        codex.open_thread("thread/resume", threadId=thread_id)
        assert "Read the files." in json.dumps(session.run_turn(codex, "Go on after the summary."))
