"""The commands as a new user meets them, in an empty home directory."""

import re
import time

import pytest

from squeezr_addons import __version__
from squeezr_addons.accounting.models import Origin, Record
from squeezr_addons.accounting.usage_store import UsageStore
from squeezr_addons.conversation.models import ATTESTATION
from squeezr_addons.errors import SqueezrError
from squeezr_addons.store.store import Store


def add_claude_record(home, **fields):
    UsageStore(Store(home)).add_record(Record("call", time.time(), Origin("Claude Code", "/project"), **fields))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--version", f"squeezr {__version__}"),
        ("-V", f"squeezr {__version__}"),
        ("-h", "Usage: squeezr [OPTIONS]"),
        ("help", "Usage: squeezr [OPTIONS]"),
        ("help mcp install", "Usage: squeezr mcp install"),
        ("gain -h", "Usage: squeezr gain"),
    ],
)
def test_conventional_version_and_help_arguments_work(user_environment, arguments, expected):
    assert expected in user_environment.run_squeezr(*arguments.split(), prog_name="squeezr").output


def test_misspelled_command_gets_suggestion(user_environment):
    assert "Did you mean 'dashboard'?" in user_environment.run_squeezr("dashbord", expected_exit_code=2).output


def test_help_groups_commands_and_starts_with_run(user_environment):
    output = user_environment.run_squeezr("--help").output
    assert re.findall(r"╭─ ([\w ]+) ─", output) == ["Options", "Getting started", "Savings", "Service", "Advanced"]
    assert re.findall(r"^│ ([a-z]+) ", output, re.MULTILINE)[:3] == ["run", "setup", "init"]
    assert "`squeezr init` needs no proxy" in " ".join(output.split())


@pytest.mark.parametrize(
    ("arguments", "next_command"),
    [
        ("setup", "squeezr run -- PROGRAM"),
        ("init", "squeezr init --only"),
        ("mcp install", "squeezr mcp install --only"),
        ("dashboard", "squeezr start"),
        ("replay", "squeezr replay --sample"),
        ("resume", "squeezr run --"),
        ("ca path", "squeezr ca install"),
    ],
)
def test_command_that_cannot_work_yet_names_next_command(user_environment, arguments, next_command):
    with pytest.raises(SqueezrError, match=next_command):
        user_environment.run_squeezr(*arguments.split())
    assert not (user_environment.user_directory / ".config").exists()


@pytest.mark.parametrize(
    ("arguments", "exit_code", "next_command"),
    [
        ("status", 3, "squeezr start"),
        ("logs", 0, "squeezr start"),
        ("discover", 0, "squeezr setup"),
        ("gain", 0, "squeezr run -- claude"),
        ("desktop status", 3, "squeezr desktop start"),
    ],
)
def test_empty_report_names_next_command(user_environment, arguments, exit_code, next_command):
    assert next_command in user_environment.run_squeezr(*arguments.split(), expected_exit_code=exit_code).output


def test_doctor_does_not_pass_checks_that_do_not_apply(user_environment):
    output = user_environment.run_squeezr("doctor").output
    assert re.findall(r"^ok +(.*)", output, re.MULTILINE) == ["settings", "pipeline", "store", "home"]
    assert "not running. `squeezr start`" in output
    assert "no client found" in output
    assert "no traffic yet" in output


@pytest.mark.parametrize(
    ("arguments", "undo_command"),
    [("init", "init --remove --only codex"), ("mcp install", "mcp uninstall --only codex")],
)
def test_edits_need_confirmation_and_name_undo_command(user_environment, arguments, undo_command):
    user_environment.add_program("codex")
    before = user_environment.take_snapshot()
    assert "To do:" in user_environment.run_squeezr(*arguments.split(), input="n\n", expected_exit_code=1).output
    with pytest.raises(SqueezrError, match="--yes"):
        user_environment.run_squeezr(*arguments.split(), input="")
    assert user_environment.take_snapshot() == before

    output = user_environment.run_squeezr(*arguments.split(), input="y\n").output
    assert f"`squeezr {undo_command}` undoes it" in output
    assert ("out of version control" in output) == (arguments == "init")
    user_environment.run_squeezr(*undo_command.split())
    assert not list(user_environment.user_directory.rglob(".codex"))


def test_init_refuses_home_directory(user_environment, monkeypatch):
    monkeypatch.chdir(user_environment.user_directory)
    with pytest.raises(SqueezrError, match="--global"):
        user_environment.run_squeezr("init", "--yes", "--only", "codex")
    user_environment.run_squeezr("init", "--yes", "--only", "codex", "--global")


def test_uninstall_with_nothing_installed_does_not_ask(user_environment):
    first_line, last_line = user_environment.run_squeezr("uninstall").output.splitlines()
    assert first_line == "Nothing to undo."
    assert re.search(r"`.* uninstall .*squeezr`", last_line)


def test_uninstall_describes_removals(user_environment):
    user_environment.run_squeezr("init", "--yes", "--only", "claude,codex,kiro")
    output = user_environment.run_squeezr("uninstall", "--yes").output
    assert set(re.findall(r"^    (\w+)", output, re.MULTILINE)) == {"remove"}
    assert "cache miss" not in output
    assert f"Deleted {user_environment.home}." in output


@pytest.mark.parametrize("arguments", ["doctor", "uninstall --dry-run"])
def test_remedies_are_named_once_claude_code_has_used_proxy(user_environment, arguments):
    assert "/provider-memory" not in user_environment.run_squeezr(*arguments.split()).output
    add_claude_record(user_environment.home)
    output = user_environment.run_squeezr(*arguments.split()).output
    assert "/provider-memory" in output
    assert "Continue here" in output


def test_doctor_explains_attested_requests(user_environment):
    add_claude_record(user_environment.home, skip_reasons={ATTESTATION: 1})
    (problem,) = user_environment.run_squeezr_json("doctor", expected_exit_code=1)["today's traffic"]
    assert "attestation token" in problem
    assert "`squeezr run -- claude`" in problem
