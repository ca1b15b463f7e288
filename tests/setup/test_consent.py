"""The question that precedes Claude Code's first use of the proxy."""

import os
import pty
import subprocess

import pytest

from squeezr_addons.cli import consent
from squeezr_addons.edits.operations import read_settings
from squeezr_addons.service import child, control
from squeezr_addons.service.runtime import Installation
from tests.support.proxy import SQUEEZR

NOTICE = "/provider-memory"
QUESTION = "Use the proxy or the hook?"


@pytest.fixture(autouse=True)
def stub_client(user_environment, monkeypatch, no_proxy_process):
    """A `claude` that writes its base URL to a file. It sends no request, so no proxy is started."""
    user_environment.add_program("claude", 'echo "$ANTHROPIC_BASE_URL" > base_url')
    monkeypatch.setattr(control, "join_shared_proxy", lambda *_: None)
    monkeypatch.setattr(child, "run_child", lambda command, environment, _: subprocess.call(command, env=environment))


def list_hook_events(user_environment):
    return list(read_settings(user_environment.user_directory / ".claude/settings.json")["hooks"])


def test_notice_is_printed_once_without_terminal_and_asked_once_with_one(user_environment, monkeypatch):
    result = user_environment.run_squeezr("run", "--", "claude")
    assert NOTICE in result.stderr
    assert QUESTION not in result.stderr
    assert "/r/" in (user_environment.project / "base_url").read_text()
    assert NOTICE not in user_environment.run_squeezr("run", "--", "claude").output

    monkeypatch.setattr(consent, "has_terminal", lambda: True)
    assert QUESTION not in user_environment.run_squeezr("run", "--yes", "--", "claude").output
    assert "got 'maybe'" in user_environment.run_squeezr("run", "--", "claude", input="maybe\n\n").output
    assert NOTICE not in user_environment.run_squeezr("run", "--", "claude").output
    assert NOTICE not in user_environment.run_squeezr("setup", input="y\n").output


def test_cancelled_question_starts_no_client(user_environment, monkeypatch):
    monkeypatch.setattr(consent, "has_terminal", lambda: True)
    user_environment.run_squeezr("run", "--", "claude", input="", expected_exit_code=1)
    assert not (user_environment.project / "base_url").exists()


def test_choosing_hook_in_terminal_launches_without_base_url(user_environment):
    controller, terminal = pty.openpty()
    os.write(controller, b"hook\n")
    subprocess.run([SQUEEZR, "run", "--", "claude"], stdin=terminal, stderr=terminal, check=True, timeout=60)
    assert QUESTION.encode() in os.read(controller, 65_536)
    os.close(controller)
    os.close(terminal)
    assert (user_environment.project / "base_url").read_text() == "\n"
    assert list_hook_events(user_environment) == ["PostToolUse"]


def test_setup_keeps_choice_of_hook_until_option_changes_it(user_environment, monkeypatch):
    monkeypatch.setattr(consent, "has_terminal", lambda: True)
    assert NOTICE in user_environment.run_squeezr("setup", input="hook\ny\n").output
    assert "No setting needs to change" in user_environment.run_squeezr("setup", "--yes").output
    assert list_hook_events(user_environment) == ["PostToolUse"]
    assert Installation(user_environment.home).routes == {}

    user_environment.run_squeezr("setup", "--yes", "--claude", "proxy")
    assert list_hook_events(user_environment) == ["UserPromptSubmit"]
    assert "Claude Code" in Installation(user_environment.home).routes
