"""Formatters applied to whole requests by the engine."""

import pytest

from squeezr_addons.config.loader import load_settings
from tests.compression.formatters.samples import load_sample
from tests.compression.formatters.test_apply import PASSING_LINES, SUMMARY_LINE
from tests.compression.formatters.test_custom import ROWS, SEED_FORMATTER_TOML, load_custom_formatters
from tests.support.chat import extract_original_id, make_policy


@pytest.fixture(autouse=True)
def set_normal_mode(chat):
    chat.policy = make_policy(mode="normal")


def test_load_errors_reach_model_as_failures(chat):
    sample = load_sample("jest.load-error")
    passing_lines = "".join(f"PASS src/orders/price{n}.test.js\n" for n in range(40))
    output = chat.run_command("npm test", passing_lines + sample.text, is_error=True)
    assert "40 passing test files" in output
    assert "Cannot find module './ledger'" in output
    assert "Test Suites: 1 failed, 6 passed, 7 total" in output


@pytest.mark.parametrize(
    "header", ["Exit code 101\n", "Wall time: 1.0 seconds\nProcess exited with code 101\nOutput:\n"]
)
def test_exit_code_and_error_flag_stay_when_all_tests_pass(chat, header):
    output = chat.run_command("timeout 60 ./wrap.sh cargo test", header + PASSING_LINES + SUMMARY_LINE, is_error=True)
    assert output.startswith(header)
    assert "passing tests" in output
    assert chat.sent[-1]["messages"][-1]["content"][0]["is_error"] is True


def test_file_containing_test_output_is_unchanged(chat):
    assert chat.run_command("cat expected.txt", PASSING_LINES + SUMMARY_LINE) == PASSING_LINES + SUMMARY_LINE


def test_git_status_keeps_every_file_name(chat):
    names = [f"part_{n}_{'abcdefg'[n % 7]}.py" for n in range(400)]
    status = "Changes not staged for commit:\n" + "".join(f"\tmodified:   {name}\n" for name in names)
    untracked_names = [f"new_{n}.py" for n in range(400)]
    names += untracked_names
    output = chat.run_command(
        "git status", status + "\nUntracked files:\n" + "".join(f"\t{name}\n" for name in untracked_names)
    )
    assert [name for name in names if name not in output] == []


def test_linter_output_keeps_every_location(chat):
    locations = [f"shop.py:{n}:5" for n in range(1, 300)]
    findings = "".join(f"{location}: F821 Undefined name `total_{n}`\n" for n, location in enumerate(locations))
    output = chat.run_command("ruff check --output-format concise", findings + "Found 299 errors.\n", is_error=True)
    assert [location for location in locations if location not in output] == []


def test_engine_applies_custom_formatters(chat, home):
    load_custom_formatters(home, SEED_FORMATTER_TOML)
    chat.policy = make_policy(settings=load_settings(home))
    output = chat.run_command("seed load", ROWS * 2 + "done\n")
    assert output == f"[squeezr: 60 loaded rows omitted; id {extract_original_id(output)}]\ndone\n"
