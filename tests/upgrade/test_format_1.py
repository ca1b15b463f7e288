"""Checks that the data written by the release at commit 2b996d4 (store format 1) still works.

The files in `format_1/` are permanent: never regenerate them with later code.

- `squeezr.db` has rows in every table, including a folded conversation and one with signed thinking.
- `changes.json` and `setup.json` come from `setup` and `init` for macOS, which makes every kind of change.
- `user_files.json` has the user's files before and after those commands, as Latin-1 text.
- `conversations.json` has each conversation's last forwarded request and the client's next request.
- `expected.json` has the stored originals and the all-time statistics of `gain --json`.

The tests use only the `squeezr` command and HTTP, so they do not depend on the package's internals.
"""

import json
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import pytest

FIXTURE_DIRECTORY = Path(__file__).with_name("format_1")
SQUEEZR_COMMAND = str(Path(sys.executable).with_name("squeezr"))
USER_DIRECTORY_PLACEHOLDER = "/tmp/USER_DIRECTORY"
STORED_PROJECT = b"/projects/inventory"
TIMEOUT_SECONDS = 120

# Logs each call, and answers `getenv NAME` from the variable of that name.
FAKE_LAUNCHCTL = """#!/bin/sh
echo "$@" >> "$0.log"
if [ "$1" = getenv ]; then eval "echo \\"\\$SESSION_$2\\""; fi
"""


def load_fixture(name):
    return json.loads((FIXTURE_DIRECTORY / name).read_bytes())


CONVERSATIONS = load_fixture("conversations.json")
EXPECTED = load_fixture("expected.json")
USER_FILES = load_fixture("user_files.json")
SETUP = load_fixture("setup.json")


class UpgradedInstallation:
    """A copy of the fixtures under `root`, with a fake `launchctl` as the only program on PATH."""

    def __init__(self, root):
        self.user_directory = root.resolve() / "user"
        self.home = self.user_directory / ".squeezr"
        self.project_directory = self.user_directory / "project"
        self.launchctl = root / "bin" / "launchctl"
        for directory in (self.home, self.project_directory, self.launchctl.parent):
            directory.mkdir(parents=True)
        self.launchctl.write_text(FAKE_LAUNCHCTL)
        self.launchctl.chmod(0o755)
        self.environment = {"PATH": str(self.launchctl.parent), "HOME": str(self.user_directory), "LANG": "C.UTF-8"}
        for name, value in SETUP["variables"].items():
            self.environment[f"SESSION_{name}"] = value
        for name, text in USER_FILES["after_setup"].items():
            path = self.user_directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode("latin-1"))
        shutil.copyfile(FIXTURE_DIRECTORY / "setup.json", self.home / "setup.json")
        self._copy_journal()
        self._copy_database()

    def _copy_journal(self):
        """Replace the placeholder in the paths of changed files. Their contents keep it, so the digests match."""
        journal = load_fixture("changes.json")
        for record in journal["records"]:
            if "path" in record["change"]:
                record["change"]["path"] = self._resolve_path(record["change"]["path"])
        journal["created"] = [self._resolve_path(path) for path in journal["created"]]
        (self.home / "changes.json").write_text(json.dumps(journal))

    def _resolve_path(self, fixture_path):
        return str(self.user_directory / Path(fixture_path).relative_to(USER_DIRECTORY_PLACEHOLDER))

    def _copy_database(self):
        """Set the last request times to now, so that no cache has expired, and move the note to our project."""
        path = shutil.copyfile(FIXTURE_DIRECTORY / "squeezr.db", self.home / "squeezr.db")
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute("UPDATE touches SET at = ?", [time.time()])
            database.execute(
                "UPDATE notes SET project = ? WHERE project = ?", [bytes(self.project_directory), STORED_PROJECT]
            )

    def run_squeezr(self, *arguments, expected_exit_code=0):
        """Run the command in the project directory, and return its standard output."""
        result = subprocess.run(
            [SQUEEZR_COMMAND, *arguments],
            env=self.environment,
            cwd=self.project_directory,
            capture_output=True,
            encoding="utf-8",
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
        assert result.returncode == expected_exit_code, result.stdout + result.stderr
        return result.stdout

    def execute_sql(self, sql):
        with closing(sqlite3.connect(self.home / "squeezr.db", isolation_level=None)) as database:
            return database.execute(sql).fetchall()

    def read_user_files(self):
        paths = [path for path in self.user_directory.rglob("*") if path.is_file()]
        return {str(path.relative_to(self.user_directory)): path.read_bytes().decode("latin-1") for path in paths}


class RecordingHandler(BaseHTTPRequestHandler):
    """Appends each request body to `server.request_bodies`, and responds with an empty object."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.request_bodies.append(json.loads(body))
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


def find_free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def wait_until_healthy(client, process):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        assert process.poll() is None, f"the proxy exited with code {process.returncode}"
        assert time.monotonic() < deadline, f"the proxy did not respond within {TIMEOUT_SECONDS} seconds"
        with suppress(httpx2.TransportError):
            if client.get("/squeezr/health").is_success:
                return
        time.sleep(0.05)


def select_expected_keys(actual, expected):
    """Return `actual` without the keys that `expected` lacks, at any depth, since later releases may add fields."""
    if not (isinstance(actual, dict) and isinstance(expected, dict)):
        return actual
    return {key: select_expected_keys(value, expected[key]) for key, value in actual.items() if key in expected}


@pytest.fixture
def installation(tmp_path):
    return UpgradedInstallation(tmp_path)


@pytest.fixture(scope="module")
def recording_upstream():
    with ThreadingHTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        server.request_bodies = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def run_proxy(installation, recording_upstream):
    """Yield an HTTP client of a proxy that runs on `installation`."""
    port, mitm_port = find_free_ports()
    environment = installation.environment | {"SQUEEZR_PORT": str(port), "SQUEEZR_MITM_PORT": str(mitm_port)}
    for provider in ("ANTHROPIC", "OPENAI", "GEMINI"):
        environment[f"SQUEEZR_{provider}_UPSTREAM"] = f"http://127.0.0.1:{recording_upstream.server_port}"
    with (
        subprocess.Popen([SQUEEZR_COMMAND, "run"], env=environment, cwd=installation.project_directory) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=TIMEOUT_SECONDS) as client,
    ):
        try:
            wait_until_healthy(client, process)
            yield client
            process.terminate()  # lets the proxy finish its deferred writes
            process.wait(TIMEOUT_SECONDS)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def proxy_client(tmp_path_factory, recording_upstream):
    with run_proxy(UpgradedInstallation(tmp_path_factory.mktemp("upgrade")), recording_upstream) as client:
        yield client


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_conversation_continues_with_unchanged_prefix(name, proxy_client, recording_upstream):
    conversation = CONVERSATIONS[name]
    history_key = conversation["history_key"]
    previous_request = conversation["last_forwarded_request"]
    next_request = conversation["next_request"]

    response = proxy_client.post(conversation["path"], headers=conversation["headers"], json=next_request)

    assert response.status_code == 200, response.text
    new_messages = next_request[history_key][len(previous_request[history_key]) :]
    expected_request = previous_request | {history_key: previous_request[history_key] + new_messages}
    assert expected_request[history_key] != next_request[history_key]
    # Compared as text, because the order of keys is part of the provider's cache key.
    assert json.dumps(recording_upstream.request_bodies[-1], indent=1) == json.dumps(expected_request, indent=1)


def test_store_is_upgraded_to_format_2(installation):
    tables_sql = "SELECT name FROM sqlite_schema WHERE type = 'table'"
    old_tables = set(installation.execute_sql(tables_sql))
    assert installation.execute_sql("PRAGMA user_version") == [(1,)]

    installation.run_squeezr("gain")

    assert installation.execute_sql("PRAGMA user_version") == [(2,)]
    added_names = ("record_facets", "record_labels", "conversations", "definition_sets", "definition_usage")
    assert set(installation.execute_sql(tables_sql)) == old_tables | {(name,) for name in added_names}


def build_read_messages(file_count):
    """Return an assistant message with `file_count` reads of about 4,000 tokens each, and their results."""
    calls = []
    results = []
    for number in range(file_count):
        call_id = f"toolu_upgrade_{number}"
        text = "\n".join(f"{line}\tprice_{number}_{line} = compute_price({line}, rate)" for line in range(1, 350))
        calls.append({"type": "tool_use", "id": call_id, "name": "Read", "input": {"file_path": f"/src/{number}.py"}})
        results.append({"type": "tool_result", "tool_use_id": call_id, "content": text})
    return [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]


def test_stored_conversation_is_compacted_and_its_calls_can_be_expanded(installation, recording_upstream):
    conversation = CONVERSATIONS["folded"]
    messages = list(conversation["next_request"]["messages"])
    blocks = [block for message in messages if isinstance(message["content"], list) for block in message["content"]]
    first_result = next(block for block in blocks if block["type"] == "tool_result")

    def send_messages(client, new_messages):
        messages.extend(new_messages)
        request = conversation["next_request"] | {"messages": messages}
        client.post(conversation["path"], headers=conversation["headers"], json=request).raise_for_status()
        return json.dumps(recording_upstream.request_bodies[-1])

    installation.run_squeezr("config", "compaction.keep_tokens", "0")
    with run_proxy(installation, recording_upstream) as client:
        send_messages(client, [])
        assert first_result["tool_use_id"] in send_messages(client, build_read_messages(16))
    installation.execute_sql("UPDATE touches SET at = at - 7200, steady = steady - 7200")
    with run_proxy(installation, recording_upstream) as client:
        forwarded = send_messages(
            client, [{"role": "assistant", "content": "Read."}, {"role": "user", "content": "Go."}]
        )

    index_id = re.search(r"\[squeezr: index of.*?; id (\d+)", forwarded)[1]
    assert first_result["content"] in installation.run_squeezr("expand", f"{index_id}/1")


def test_mode_override_is_loaded(proxy_client):
    assert proxy_client.get("/squeezr/config").json()["mode"] == "soft"


def test_expand_returns_stored_originals(installation):
    for original_id, expected_text in EXPECTED["originals"].items():
        assert installation.run_squeezr("expand", original_id) == expected_text


def test_gain_reports_same_statistics(installation):
    statistics = json.loads(installation.run_squeezr("gain", "--json"))["all"]
    assert select_expected_keys(statistics, EXPECTED["gain"]) == EXPECTED["gain"]


def test_resume_reads_stored_note(installation):
    output = installation.run_squeezr("resume")
    assert "Fix the signed_thinking tests." in output
    assert "The total is off by one." in output


def test_ai_state_is_loaded(installation):
    assert "3 shortened" in installation.run_squeezr("ai")


def test_setup_state_is_loaded(installation):
    status = json.loads(installation.run_squeezr("desktop", "status", "--json", expected_exit_code=3))
    assert status["pointed"] == ["Claude Code", "Codex"]


def test_uninstall_restores_user_files(installation):
    installation.run_squeezr("uninstall", "--yes")

    assert installation.read_user_files() == USER_FILES["before_setup"]
    launchctl_calls = installation.launchctl.with_suffix(".log").read_text().splitlines()
    assert "bootout gui/501/local.squeezr.proxy" in launchctl_calls
    assert "unsetenv ANTHROPIC_BASE_URL" in launchctl_calls
