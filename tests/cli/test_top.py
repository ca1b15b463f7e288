"""`top`, `statusline` and `dashboard`."""

import os
import pty
import re
import signal
import subprocess
import time

import pytest
from typer.testing import CliRunner

from squeezr_addons.accounting.usage_store import QuotaWindow, UsageStore
from squeezr_addons.cli.main import app
from squeezr_addons.protocols.models import Usage
from squeezr_addons.store.store import STORE_FILE, Store
from tests.support.metered import FakeClock, MeteredChat
from tests.support.proxy import SQUEEZR, build_clean_environment
from tests.support.records import IDLE_MISS, build_record


def run_cli(*arguments, **variables):
    return CliRunner().invoke(app, arguments, env={"COLUMNS": "120"} | variables, catch_exceptions=False).stdout


@pytest.fixture
def usage_store(home):
    return UsageStore(Store(home))


def test_commands_without_records_suggest_next_command():
    assert "squeezr run -- claude" in run_cli("top")
    assert run_cli("statusline") == "Squeezr: proxy not running · no requests today\n"
    assert "squeezr start" in str(CliRunner().invoke(app, ["dashboard"]).exception)


@pytest.mark.parametrize(("command", "slow_library"), [("statusline", "typer"), ("gain --json", "pydantic")])
def test_quick_command_does_not_import_slow_library(home, command, slow_library):
    environment = build_clean_environment(home, PYTHONPROFILEIMPORTTIME="1")
    result = subprocess.run([SQUEEZR, *command.split()], env=environment, capture_output=True, text=True, check=True)
    assert result.stdout
    assert "squeezr_addons.store" in result.stderr
    assert slow_library not in result.stderr


def test_statusline_does_not_create_store(home):
    assert "no requests" in run_cli("statusline")
    assert not (home / STORE_FILE).exists()


def test_top_statusline_and_gain_report_same_totals(usage_store):
    usage_store.add_record(build_record(time.time() - 3 * 86_400))
    usage_store.add_record(build_record(time.time(), 25_000, 0.5))
    usage_store.add_record(build_record(time.time(), 1_234, 0.02, miss=IDLE_MISS))
    today = next(line for line in run_cli("gain").splitlines() if "Today" in line)
    assert today.split()[1:] == ["2", "26,234", "14.9%", "$3.00", "$0.52", "14.8%"]
    top_output = run_cli("top")
    for pattern in (r"money saved +\$0\.52", "tokens saved +26,234", r"of today +14\.9%", "miss: idle expiry"):
        assert re.search(pattern, top_output), pattern
    line = "$0.52 and 26,234 tokens (14.9%) saved today · last 1.6% · cache miss: idle expiry\n"
    assert run_cli("statusline").endswith(line)


def test_losses_bypass_and_binding_errors_are_reported(usage_store, home):
    usage_store.add_record(build_record(time.time(), -5000, -0.25, status=400, has_binding_error=True))
    Store(home).overrides.update_overrides(bypass=True)
    for output in (run_cli("top"), run_cli("statusline")):
        for expected in ("-$0.25", "-5,000", "bypass on", "1 thinking-binding error"):
            assert expected in output


@pytest.mark.parametrize("columns", ["30", "80", "200"])
def test_top_escapes_control_characters_in_names(usage_store, columns):
    usage_store.add_record(build_record(time.time(), name="[/b][red]:smile:\x1b]0;x\x07\x9b2J\ud800\nz\t\u202e"))
    output = run_cli("top", COLUMNS=columns)
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", output)
    assert max(map(len, output.splitlines())) <= int(columns)
    if columns == "200":
        assert r"[/b][red]:smile:\x1b]0;x\x07\x9b2J\ud800 z \u202e" in output


def test_top_on_terminal_updates_live_and_restores_screen(usage_store, home):
    master_fd, slave_fd = pty.openpty()
    environment = build_clean_environment(home, TERM="xterm", COLUMNS="80", LINES="24")

    def read_until(text):
        output = b""
        deadline = time.monotonic() + 60
        while text not in output:
            assert time.monotonic() < deadline, output
            output += os.read(master_fd, 65_536)

    # A shell may start the tests with SIGINT ignored, which a child would inherit.
    restore_sigint = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    process = subprocess.Popen([SQUEEZR, "top"], env=environment, stdout=slave_fd, stderr=slave_fd, **restore_sigint)
    os.close(slave_fd)
    try:
        read_until(b"No request")
        for name in "abcdef":
            usage_store.add_record(build_record(time.time(), name=name))
        read_until(b"150,000")
        read_until(b"By client")
        process.send_signal(signal.SIGINT)
        read_until(b"\x1b[?1049l")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(master_fd)


def test_conversation_countdown_and_quota_are_in_every_view(home):
    chat = MeteredChat(home, clock=FakeClock(time.time()), subscription=True)
    chat.run_small_calls(1)
    chat.recorder.usage_store.update_quota(chat.record, {"5-hour": QuotaWindow(37, None)})
    for command in ("gain", "top", "statusline"):
        output = run_cli(command, COLUMNS="200")
        assert re.search(r"expires in [45]:\d\d, next \$0\.00\d\d → \$0\.01\d\d", output), command
        assert re.search("5-hour quota:? 37%", output), command
        assert "API-equivalent" in output


def test_unknown_cost_is_not_shown_as_zero(home):
    chat = MeteredChat(home, clock=FakeClock(time.time()))
    chat.fields["model"] = "house-model"
    chat.read_files("alpha", "beta", lines=150)
    assert "$" not in run_cli("top").replace("$0.00", "", 1)  # the one amount is the AI spend


def test_failed_call_is_not_shown_as_zero_saving(usage_store):
    usage_store.add_record(build_record(time.time()))
    failed_record = build_record(time.time(), 0, 0.0, status=529, received_tokens=80_000)
    failed_record.usage = Usage()
    usage_store.add_record(failed_record)
    assert "last 25.0%" in run_cli("statusline")
    assert re.search(r"error 529 +~80,000 → ~75,000 +- ", run_cli("top"))


def test_cache_hit_rate_without_usage_is_not_shown_as_zero(usage_store):
    record = build_record(time.time())
    record.usage = Usage()
    usage_store.add_record(record)
    assert "Cache hit rate" not in run_cli("gain")
    assert re.search(r"Cache hits \(0 missed\) +- ", run_cli("top"))
