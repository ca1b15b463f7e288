import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from squeezr_addons.compression.formatters.apply import format_output
from squeezr_addons.compression.markers import is_marker
from squeezr_addons.compression.tool_calls import classify_call
from tests.compression.formatters.samples import SAMPLES, load_sample

PASSING_LINES = "".join(f"test prices::order_{n} ... ok\n" for n in range(40))
SUMMARY_LINE = "test result: ok. 40 passed; 0 failed\n"


def format_command_output(command, text, exit_code=0):
    return format_output(text, classify_call("Bash", {"command": command}), "7", exit_code)


def test_marker_states_size_and_contents():
    assert (
        format_command_output("cargo test", PASSING_LINES + SUMMARY_LINE)
        == "[squeezr: 40 passing tests omitted; id 7]\n" + SUMMARY_LINE
    )
    rewrite = format_command_output("cargo test", "running 40 tests\n" + PASSING_LINES + "\n" + SUMMARY_LINE)
    assert rewrite == "[squeezr: 42 lines with 40 passing tests omitted; id 7]\n" + SUMMARY_LINE


def test_lines_stay_if_marker_saves_too_few_tokens():
    text = "test a ... ok\ntest b ... ok\n" + SUMMARY_LINE
    assert format_command_output("cargo test", text) == text


@pytest.mark.parametrize(
    ("name", "expected_texts"),
    [
        ("pytest.load-error", ["No module named 'ledger'", "tests/test_refund.py:1", "8 passed, 1 error"]),
        ("jest.load-error", ["Cannot find module './ledger'", "Test Suites: 1 failed, 6 passed"]),
        ("go-test.load-error", ["a_test.go:3:26: undefined: ledger", "refund [build failed]"]),
    ],
)
def test_load_errors_stay_visible(name, expected_texts):
    sample = load_sample(name)
    rewrite = format_command_output(sample.command, sample.text, sample.exit_code)
    assert [expected for expected in expected_texts if expected not in rewrite] == []


@pytest.mark.parametrize(
    "text",
    [
        "No module named pytest\n",
        "Auf Branch main\nÄnderungen, die nicht zum Commit vorgemerkt sind:\n" * 20,
        "テスト 価格 ... 成功\n" * 50,
    ],
)
def test_unknown_output_is_not_recognized(text):
    assert format_command_output("pytest", text, 1) is None
    assert format_command_output("git status", text) is None
    assert format_command_output("./ci.sh", text) is None


def test_silent_failure_keeps_last_lines():
    assert format_command_output("cargo test", PASSING_LINES, 137).endswith(
        "id 7]\n" + "".join(PASSING_LINES.splitlines(True)[-5:])
    )


def test_unfinished_test_stays_visible():
    passing_lines = "".join(f"=== RUN   TestP{n}\n--- PASS: TestP{n} (0.00s)\n" for n in range(20))
    rewrite = format_command_output(
        "go test -v", "=== RUN   TestHang\n    a_test.go:9: waiting\n" + passing_lines + "signal: killed\n"
    )
    assert rewrite.startswith("=== RUN   TestHang\n    a_test.go:9: waiting\n[squeezr: 40 lines with 20 passing")


def test_same_test_name_can_pass_and_fail_in_different_packages():
    runs = "".join(f"=== RUN   TestA{n}\n--- {{0}}: TestA{n} (0.00s)\n" for n in range(9)) + "{0}\n"
    rewrite = format_command_output("go test -v ./...", runs.format("PASS") + runs.format("FAIL"))
    assert rewrite.count("--- PASS") == 0
    assert rewrite.count("=== RUN") == 9


def test_passing_go_test_keeps_its_log():
    assert "rate for food" in format_command_output("go test -v", load_sample("go-test").text)


def test_failing_test_output_stays_even_if_it_matches_drop_rule():
    failure = "failures:\n---- nested stdout ----\n" + PASSING_LINES + "test result: FAILED. 40 passed; 1 failed\n"
    assert format_command_output("cargo test", PASSING_LINES + failure).endswith("id 7]\n" + failure)


def test_loose_rules_are_skipped_for_chained_commands():
    steps = "".join(f"  ✓ migrated customer table {n}\n" for n in range(20))
    rewrite = format_command_output(
        "./migrate && npx mocha && cargo test", steps + "  3 passing (2ms)\n" + PASSING_LINES + SUMMARY_LINE
    )
    assert rewrite.startswith(steps)
    assert "40 passing tests" in rewrite


def test_echoed_line_stays_visible():
    assert "test mark ... ok" in format_command_output(
        "echo 'test mark ... ok'; cargo test", "test mark ... ok\n" + PASSING_LINES + SUMMARY_LINE
    )


@pytest.mark.parametrize("label", ["[test] ", "api:test: ", "api-1  | ", "#9 1.25 ", "2026-03-01T10:00:00.1Z "])
def test_output_is_recognized_after_runner_label(label):
    text = "".join(label + line for line in (PASSING_LINES + SUMMARY_LINE).splitlines(True))
    assert format_command_output("./ci.sh", text) == f"[squeezr: 40 passing tests omitted; id 7]\n{label}{SUMMARY_LINE}"


def test_kept_lines_keep_crlf():
    assert format_command_output("cargo test", (PASSING_LINES + SUMMARY_LINE).replace("\n", "\r\n")).endswith(
        "0 failed\r\n"
    )


def test_truncated_line_stays_visible():
    rewrite = format_command_output("cargo test | head -c 900", "er_0 ... ok\n" + PASSING_LINES + "test prices::ord")
    assert rewrite == "er_0 ... ok\n[squeezr: 40 passing tests omitted; id 7]\ntest prices::ord"


@pytest.mark.parametrize("unit", [" ", "test a ... ok ", "a/", "│ "])
def test_huge_line_stays_whole(unit):
    line = "test a ... ok" + unit * (10_000_000 // len(unit)) + "!\n"
    assert (
        format_command_output("./ci.sh", PASSING_LINES + line + SUMMARY_LINE)
        == "[squeezr: 40 passing tests omitted; id 7]\n" + line + SUMMARY_LINE
    )


def test_text_with_markers_is_not_formatted():
    assert (
        format_command_output("cargo test", PASSING_LINES + "[squeezr: 3 passing tests; id 1]\n" + SUMMARY_LINE) is None
    )


@given(st.lists(st.sampled_from(SAMPLES), min_size=1, max_size=3), st.integers(0, 2000), st.booleans())
def test_rewrite_equals_original_except_for_stated_line_counts(samples, truncated_length, is_script):
    text = "".join(sample.text for sample in samples)[: -truncated_length or None]
    rewrite = format_command_output("./ci.sh" if is_script else samples[0].command, text) or text
    lines = iter(text.split("\n"))
    for line in rewrite.split("\n"):
        if is_marker(line):
            total_match = re.match(r"\[squeezr: (\d+) lines? ", line)
            for _ in range(int(total_match[1]) if total_match else sum(map(int, re.findall(r"[:,] (\d+) ", line)))):
                next(lines)
        else:
            assert line == next(lines)
    assert next(lines, None) is None
