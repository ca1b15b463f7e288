"""Sampling of output that has no formatter, where one line in hundreds matters."""

import json
import re

import pytest

from tests.compression.lossy.test_pipeline import NAMES, STEPS, make_diff
from tests.support.chat import extract_original_id

pytestmark = pytest.mark.usefixtures("set_aggressive_mode")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("template", "common_values", "outlier"),
    [
        ("test {name} ... {} (2 ms)", ["passed"], "flaked"),
        ("Test {name}: {}.", ["bestanden"], "fehlgeschlagen"),
        ("Тест {name}: {}.", ["пройден"], "провален"),
        ("default   {name}   {}   Running   4d", ["1/1"], "0/1"),
        ("default   {name}   Running   {}   4d", ["0", "1", "2", "3"], "57"),
        ('10.0.0.1 - - "GET /{name} HTTP/1.1" {} "curl/8"', ["200", "304"], "502"),
        ("2027-01-02 10:00:00 INFO {} {name}", ["user opened"], "pool drained by"),
        ('<testcase name="{name}"{}', ["/>"], '><skipped why="x"/></testcase>'),
        ("- TICKET [{}] {name} (owner)", ["Done", "Open", "Review"], "Blocked"),
    ],
)
def test_outlier_line_is_kept(chat, template, common_values, outlier, newline):
    lines = [
        template.format(outlier if n == 130 else common_values[n % len(common_values)], name=name)
        for n, name in enumerate(NAMES)
    ]
    output = chat.run_command("journalctl -u report", newline.join(lines))
    assert lines[130] in output
    assert "lines omitted" in output
    assert len(output) < 2500


def test_frequent_failures_are_kept(chat):
    lines = [f"check {name} {'failed' if n % 80 < 40 else 'passed'} after 2 ms" for n, name in enumerate(NAMES)]
    for _ in range(2):
        chat.add_tool_call("Edit", {"file_path": "a.py", "old_string": "a", "new_string": "b"}, "Done.")
        output = chat.run_command("journalctl -u check", "\n".join(lines))
        assert all(line in output for line in lines if "failed" in line)


@pytest.mark.parametrize(
    "serialize", [json.dumps, lambda rows: "\n".join(f"host {' '.join(row.values())} 4d" for row in rows)]
)
def test_frequent_minority_state_is_visible(chat, serialize):
    rows = [{"name": name, "state": "stopped" if 100 < n < 180 else "running"} for n, name in enumerate(NAMES)]
    output = chat.run_command("journalctl -u hosts", serialize(rows))
    assert "stopped" in output
    assert "omitted" in output


@pytest.mark.parametrize(
    "template", ["{name}-7d9f   1/1   {}   0   4d   10.0.0.1   node-a", "{name},{name}@example.org,{},12.50,EUR,web"]
)
def test_outlier_row_is_kept_when_rows_start_with_unique_names(chat, template):
    names = [name + suffix for suffix in "ab" for name in NAMES]
    lines = [template.format("Evicted" if n == 330 else "Running", name=name) for n, name in enumerate(names)]
    output = chat.run_command("journalctl -u report", "\n".join(lines))
    assert lines[330] in output
    assert "lines omitted" in output


@pytest.mark.parametrize("template", ["default   {name}   {}   4d", "check {name} {}", "pod {name},{},4d"])
@pytest.mark.parametrize("minority_states", [["Evicted"] * 4, ["Evicted", "Pending", "Unknown", "Stuck"]])
def test_markers_count_frequent_minority_states(chat, template, minority_states):
    states = [*minority_states, *["Running"] * 8] * 20
    output = chat.run_command(
        "journalctl -u report", "\n".join(template.format(state, name=NAMES[n] * 2) for n, state in enumerate(states))
    )
    reported_count = sum(map(int, re.findall(r"(\d+) with `Evicted`", output)))
    assert reported_count
    assert reported_count + len(re.findall(r"[ ,]Evicted", output)) == states.count("Evicted")


def test_failure_keeps_heading_and_indented_lines(chat):
    records = [
        f"check {name} ran\n  it failed\n    wanted {name} rows" if n % 15 == 9 else f"check {name} ran"
        for n, name in enumerate(NAMES)
    ]
    output = chat.run_command("journalctl -u check", "\n".join(records))
    assert all(record in output for record in records[9::15])
    assert "lines omitted" in output


def test_state_previously_seen_in_another_record_counts_as_change(chat):
    for degraded in ({5}, {5, 30}):
        states = ["degraded" if n in degraded else "healthy" for n in range(60)]
        records = [f"host {NAMES[n]} in zone west\n  state: {state}" for n, state in enumerate(states)]
        chat.add_tool_call("Edit", {"file_path": "a.py", "old_string": "a", "new_string": "b"}, "Done.")
        output = chat.run_command("journalctl -u hosts", "\n".join(records))
    assert records[30] in output


def test_non_log_numbers_collapse_only_if_ascending(chat):
    results = "\n".join(f"shard {n} has {100 + n * 37 % 90} rows missing" for n in range(200))
    assert "shown messages" not in chat.run_command("journalctl -u count", results)
    assert "198 lines omitted" in chat.run_command(
        "journalctl -u copy", "\n".join(f"copied block {n} of 200 to the disk" for n in range(200))
    )


@pytest.mark.parametrize(
    "frame",
    ["  {n}: app::{name}::run", "#{n} /app/{name}.php(12): run()", "    (app 0.1.0) lib/{name}.ex:{n}: App.run/1"],
)
def test_long_stack_trace_is_kept(chat, frame):
    trace = "\n".join(frame.format(n=n, name="walker") for n in range(40))
    output = chat.run_command("journalctl -u bundle", "\n".join([*STEPS[:150], trace, *STEPS[150:]]))
    assert trace in output
    assert "lines omitted" in output


def test_lowercase_migration_is_kept(chat):
    text = "\n".join(f"alter table {name} add column note text" for name in NAMES)
    assert chat.run_command("journalctl -u migrate", text) == text


@pytest.mark.parametrize("heading", [[], ["id\tstep"]])
def test_marker_range_is_correct_for_rows_starting_with_number(chat, heading):
    lines = [*heading, *(f"{n}\t{step}" for n, step in enumerate(STEPS, 1000))]
    output = chat.run_command("journalctl -u query", "\n".join(lines))
    (line_range,) = re.findall(r"\d+ lines omitted(?: \((\d+-\d+)\))?", output)
    expanded = chat.send_tool_result(
        "squeezr_expand", {"id": extract_original_id(output), "lines": line_range}, "No such tool", is_error=True
    )
    assert expanded.split("\n")[1:] == ([line for line in lines if line not in output] if line_range else lines)
    assert line_range or heading


def test_truncation_notice_is_kept_with_header(chat):
    header = "Chunk ID: 9f\nWall time: 0.2 seconds\nProcess running with session ID 9\n"
    header += "Original token count: 9000\nOutput:\nWarning: truncated output\n"
    text = "\n".join([*STEPS[:120], "…8000 tokens truncated…", *STEPS[120:]])
    output = chat.send_tool_result("exec_command", {"cmd": "journalctl -u bundle"}, header + text)
    assert output.startswith(header)
    assert "\n…8000 tokens truncated…\n" in output
    assert "lines omitted" in output


def test_mid_line_truncation_notice_is_kept(chat):
    lines = [*STEPS[:120], "Linking module a…8000 tokens truncated…b into the bundle", *STEPS[120:]]
    assert lines[120] in chat.run_command("journalctl -u bundle", "\n".join(lines))
    hits = [f"src/a.py:{n}:    {name} = load_user(request)" for n, name in enumerate(NAMES, 1)]
    hits[150] += "…8000 tokens truncated…load_user(request)"
    assert "…8000 tokens truncated…" in chat.run_command("rg -n load_user src", "\n".join(hits))


def test_lines_after_truncation_in_lock_file_are_kept(chat):
    lock_diff = make_diff("uv.lock", [], [f'name = "{name}"' for name in NAMES * 2]).split("\n")[:250]
    trailing_lines = ["+na…8000 tokens truncated…True", "+    fixed = 1", "@@ -9,0 +9,1 @@", "+    also_fixed = 2"]
    output = chat.run_command("git diff", "\n".join(lock_diff + trailing_lines))
    assert "changes to this file" in output
    assert output.endswith("\n".join(trailing_lines))


def test_truncation_notice_in_earlier_status_report_is_kept(chat):
    checks = [f"{name}\tpending\t0\thttps://ci.example.com/{name}\t" for name in NAMES[:30]]
    report = ["Refreshing checks status every 10 seconds. Press Ctrl+C to quit.", "", *checks]
    output = chat.run_command(
        "gh pr checks --watch", "\n".join([*report, "a…987 tokens truncated…b", *report, *report])
    )
    assert "…987 tokens truncated…" in output
    assert "earlier status report" in output


def test_output_inside_passing_test_line_is_kept(chat):
    lines = [f"tests/test_a.py::test_{name}[a b] PASSED" for name in NAMES[:80]]
    lines[30] = "tests/test_a.py::test_total sum is 41 PASSED"
    output = chat.run_command("pytest -s", "\n".join([*lines, "===== 80 passed in 0.10s ====="]))
    assert lines[30] in output
    assert lines[50] not in output
