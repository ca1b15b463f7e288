"""A scripted session that is long enough to be compacted, and a driver for clients that speak JSON lines."""

import json
import os
import queue
import re
import signal
import subprocess
import threading

from squeezr_addons.service.runtime import fetch_health
from tests.support.chat import make_source_lines
from tests.support.model import make_text_block, make_tool_call
from tests.support.proxy import wait_until

LINES_BY_FILE = {f"{name}.py": make_source_lines(480, name) for name in ("alpha", "beta", "gamma", "delta", "epsilon")}
REMOVED_LINES = LINES_BY_FILE["alpha.py"]
SUBAGENT_PROMPT = "Read beta.py and report on it."
SUBAGENT_REPORT = "The subagent found 480 totals."
_INDEX_HEADER = re.compile(r"\[squeezr: index of [^\]]*?id (\d+)")
_TIMEOUT_SECONDS = 120


def create_files(project_directory, home):
    """Write the files that the session reads, and settings with which they are enough for a compaction."""
    for name, lines in LINES_BY_FILE.items():
        (project_directory / name).write_text("\n".join(lines) + "\n")
    home.mkdir(exist_ok=True)
    (home / "squeezr.toml").write_text("[compaction]\nkeep_tokens = 1000\n")


def kill_proxy_and_wait_for_restart(port):
    proxy_pid = fetch_health(port)["pid"]
    os.kill(proxy_pid, signal.SIGKILL)
    wait_until(lambda: (fetch_health(port) or {"pid": proxy_pid})["pid"] != proxy_pid)


def list_index_ids(request):
    return _INDEX_HEADER.findall(json.dumps(request))


def make_call(name, **arguments):
    return make_tool_call("", name, **arguments)


def make_calls(*calls):
    """Yield `calls` and ignore their results."""
    for call in calls:  # noqa: UP028 - `yield from` would send each result to the tuple's iterator
        yield call


def read_files(make_read_call, make_short_call, short_call_count):
    """Read every file, then make enough short calls for the cache reads to have cost as much as a compaction."""
    for name in LINES_BY_FILE:
        yield make_read_call(name)
    for number in range(short_call_count):
        yield make_short_call(number)


class TurnScript:
    """Answers a turn from a generator, which yields each call and receives its result."""

    def __init__(self, name, get_results):
        self.requests = []
        self._name = name
        self._get_results = get_results
        self.start_turn(())

    def start_turn(self, calls, answer="Done."):
        self._calls = self._generate_blocks(calls, answer)
        self._has_open_call = False

    def __call__(self, request):
        self.requests.append(request)
        block = self._calls.send(self._get_results(request)[-1] if self._has_open_call else None)
        self._has_open_call = block["type"] == "tool_use"
        return [block | {"id": f"toolu_{self._name}_{len(self.requests)}"} if self._has_open_call else block]

    def _generate_blocks(self, calls, answer):
        yield from calls
        while True:
            yield make_text_block(answer)


def expand_removed_read(script, make_expand_call):
    """Expand the first call of the first index, search that index, and return both results."""
    index_id = list_index_ids(script.requests[-1])[0]
    call_result = yield make_expand_call(id=f"{index_id}/1", lines="1-60")
    search_result = yield make_expand_call(id=index_id, pattern="beta_77 ")
    return call_result, search_result


def assert_expand_results(call_result, search_result):
    assert "alpha.py" in call_result
    assert REMOVED_LINES[20] in call_result
    assert LINES_BY_FILE["beta.py"][76].strip() in search_result
    assert "beta_78 " not in search_result


class JsonLinesProcess:
    """A client process that reads and writes one JSON message per line."""

    def __init__(self, command, directory, environment):
        self._log_path = directory.parent / "client.log"
        self._messages = queue.SimpleQueue()
        with self._log_path.open("a") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._process = subprocess.Popen(command, cwd=directory, env=environment, text=True, **pipes)
        threading.Thread(target=self._read_messages, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.stdin.close()
        try:
            self._process.wait(30)
        finally:
            self._process.terminate()

    def send_message(self, message):
        self._process.stdin.write(json.dumps(message) + "\n")
        self._process.stdin.flush()

    def wait_for_message(self, condition):
        while True:
            message = self._messages.get(timeout=_TIMEOUT_SECONDS)
            assert message is not None, self._log_path.read_text()
            if condition(message):
                return message

    def _read_messages(self):
        with self._process.stdout as lines:
            for line in lines:
                self._messages.put(json.loads(line))
        self._messages.put(None)
