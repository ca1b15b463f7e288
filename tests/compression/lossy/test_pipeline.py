"""Which lossy rule applies to a tool result, through the real engine."""

import re

import pytest

from squeezr_addons.compression.lossy import pipeline
from tests.support.chat import extract_original_id, make_policy, make_source_lines

pytestmark = pytest.mark.usefixtures("set_aggressive_mode")

WORDS = "amber birch cedar dune ember fjord grove heath inlet jade knoll larch marsh north oasis pine".split()  # noqa: SIM905
NAMES = [f"{first}_{second}" for first in WORDS for second in WORDS]
STEPS = [f"Linking module {name} into the bundle" for name in NAMES]


def make_hits(file_count=4, hits_per_file=40):
    return [
        f"src/{WORDS[file_index]}.py:{n + 10}:    {NAMES[file_index * hits_per_file + n]} = load_user(request)"
        for file_index in range(file_count)
        for n in range(hits_per_file)
    ]


def test_long_search_keeps_definitions_and_counts_every_hit(chat):
    lines = make_hits()
    lines.insert(150, "src/dune.py:400:def load_user(request):")
    output = chat.run_command("rg -n load_user src", "\n".join(lines))
    assert "\n400:def load_user(request):\n" in output
    assert all(f"{name}.py" in output for name in WORDS[:4])
    kept_lines = re.findall(r"^\d+:", output, re.M)
    omitted_matches = re.findall(r"(\d+) more hits?, at ([\d ]+);", output)
    assert len(kept_lines) + sum(int(count) for count, _ in omitted_matches) == 161
    assert len(kept_lines) < 100
    assert all(int(count) == len(numbers.split()) for count, numbers in omitted_matches)
    assert output.startswith(f"[squeezr: {161 - len(kept_lines)} of 161 hits omitted")


def test_search_keeps_hits_for_task_and_each_pattern(chat):
    chat.add_user_turn("The invoice total is wrong.")
    lines = [*make_hits(), "src/dune.py:500:    invoice = load_user(request)", "src/dune.py:600:    drop_user(request)"]
    output = chat.run_command("rg -n 'load_user|drop_user' src", "\n".join(lines))
    assert "hits omitted" in output
    assert "500:    invoice =" in output
    assert "600:    drop_user" in output


def test_files_without_kept_hits_are_listed(chat):
    lines = [f"src/{name[0]}/{name}.py:3:    user = load_user(request, {name!r})" for name in NAMES[:150]]
    output = chat.run_command("grep -rn load_user src", "\n".join(lines))
    assert re.search(r"more hits in \d+ files: ", output)
    assert all(f"{name}.py" in output for name in NAMES[:150])


def test_long_hit_is_truncated_around_match(chat):
    line = "dist/app.js:1:" + "a=b+c;" * 2000 + "loadUser(x);" + "d=e;" * 2000
    output = chat.run_command("rg -n loadUser . | head", line)
    assert "loadUser(x);" in output
    assert "cut from 20012 characters" in output
    assert len(output) < 500


@pytest.mark.parametrize("command", ["rg -n load_user src | head -200", "rg -n -A2 load_user src"])
def test_search_with_limit_or_context_keeps_every_hit(chat, command):
    assert chat.run_command(command, "\n".join(make_hits())).count("load_user(") == 160


@pytest.mark.parametrize(
    ("tool", "heading", "line_prefix"), [("grep", "{}:", "  Line "), ("grep_search", "File: {}", "L")]
)
def test_search_formats_of_other_clients_are_compressed(chat, tool, heading, line_prefix):
    headings = [heading.format(f"/repo/{word}.py") for word in WORDS[:4]]
    lines = []
    for index, line in enumerate(headings):
        lines += [line, *(f"{line_prefix}{n}: {NAMES[index * 50 + n]} = load_user(request)" for n in range(1, 50))]
    output = chat.send_tool_result(tool, {"pattern": "load_user"}, "\n".join(lines)).split("\n")
    kept_lines = [line for line in output if not line.startswith("[squeezr: ")]
    assert kept_lines == [line for line in lines if line in kept_lines]
    assert set(headings) < set(kept_lines)
    assert len(kept_lines) < 120


def test_output_of_chained_program_is_not_treated_as_hits(chat):
    warnings = [f"src/{name}.c:3:1: warning: unused variable" for name in NAMES[:30]]
    output = chat.run_command("rg -n load_user src; make", "\n".join(make_hits() + warnings))
    assert "hits omitted" in output
    assert all(line in output for line in warnings)


def make_diff(path, before, added, after=()):
    sizes = len(before) + len(after), len(before) + len(after) + len(added)
    header = [f"diff --git a/{path} b/{path}", "index 1a2b3c4..5d6e7f8 100644", f"--- a/{path}", f"+++ b/{path}"]
    body = [*(f" {line}" for line in before), *(f"+{line}" for line in added), *(f" {line}" for line in after)]
    return "\n".join([*header, f"@@ -1,{sizes[0]} +1,{sizes[1]} @@", *body, ""])


def test_diff_keeps_changes_and_omits_context_and_lock_files(chat):
    lock_diff = make_diff("uv.lock", [], [f'name = "{name}"' for name in NAMES])
    context = make_source_lines(60)
    output = chat.run_command(
        "git diff", make_diff("app.py", context[:30], ["    fixed = True"], context[30:]) + lock_diff
    )
    assert re.sub(r"; id \d+", "", output).split("\n")[1:] == [
        "diff --git a/app.py b/app.py",
        "@@ -1,60 +1,61 @@",
        "[squeezr: 28 lines omitted (6-33), all unchanged]",
        *(f" {line}" for line in context[28:30]),
        "+    fixed = True",
        *(f" {line}" for line in context[30:32]),
        "[squeezr: 28 lines omitted (39-66), all unchanged]",
        "diff --git a/uv.lock b/uv.lock",
        "[squeezr: 257 lines omitted (71-327), changes to this file: 256 added and 0 removed]",
        "",
    ]


def test_requested_lock_file_diff_is_kept(chat):
    lock_diff = make_diff("uv.lock", [], [f'name = "{name}"' for name in NAMES])
    assert chat.run_command("git diff -- uv.lock", lock_diff) == lock_diff


def test_sampling_keeps_rare_relevant_first_and_last_lines(chat):
    chat.add_user_turn("Why is oasis_heath so big?")
    lines = [*STEPS[:100], "note: the cache is cold", *STEPS[100:], "Wrote bundle.bin"]
    output = chat.run_command("journalctl -u bundle", "\n".join(lines))
    assert all(line in output for line in (lines[0], lines[100], "module oasis_heath", lines[-1]))
    assert "other rows starting `Linking`" in output
    assert len(output) < 4000
    first, last = re.search(r"omitted \((\d+)-(\d+)\)", output).groups()
    expanded = chat.send_tool_result(
        "squeezr_expand", {"id": extract_original_id(output), "lines": f"{first}-{last}"}, "No such tool", is_error=True
    )
    assert expanded.split("\n")[1:] == lines[int(first) - 1 : int(last)]


def test_path_list_markers_name_omitted_directories(chat):
    output = chat.run_command("find . -type f", "\n".join(f"./assets/icons/{name}_outline_24px.svg" for name in NAMES))
    assert re.search(r"lines omitted \(\d+-\d+\), paths in ./assets/icons/ \(\d+\)", output)


@pytest.mark.parametrize(
    ("tool", "arguments", "lines"),
    [
        ("Agent", {"prompt": "Report."}, STEPS),
        ("Bash", {"command": "journalctl -u bundle | tail -300"}, STEPS),
        ("Bash", {"command": "journalctl -u show-source"}, make_source_lines(300)),
        ("Bash", {"command": "vcs status"}, [f" M src/{name}.py" for name in NAMES * 2]),
        ("Bash", {"command": "journalctl -u lint"}, [f"warning: {name} is unused here" for name in NAMES]),
        (
            "Bash",
            {"command": "issues show 4"},
            [f"- {name} has to be read with care by whoever takes it" for name in NAMES],
        ),
    ],
    ids=["a report", "its own limit", "code", "changed files", "warnings", "prose"],
)
def test_exempt_output_is_not_sampled(chat, tool, arguments, lines):
    assert "omitted" not in chat.send_tool_result(tool, arguments, "\n".join(lines))


@pytest.mark.parametrize(
    ("command", "is_sampled"), [("journalctl -f", True), ("cat steps.txt", False), ("./dump", False)]
)
def test_polled_output_follows_the_command_that_started_it(chat, command, is_sampled):
    running = "Chunk ID: a1\nWall time: 5.0 seconds\nProcess running with session ID 9\nOutput:\n"
    chat.send_tool_result("exec_command", {"cmd": command}, running)
    output = chat.send_tool_result("write_stdin", {"session_id": 9, "chars": ""}, running + "\n".join(STEPS[:200]))
    assert ("lines omitted" in output) == is_sampled


def test_poll_finds_its_command_by_a_session_id_in_json(chat):
    chat.send_tool_result(
        "exec_command", {"cmd": "journalctl -f"}, '{"wall_time_seconds":5,"session_id":9,"output":""}'
    )
    assert "lines omitted" in chat.send_tool_result("write_stdin", {"session_id": 9, "chars": ""}, "\n".join(STEPS))


def test_client_header_is_kept_verbatim(chat):
    header = "Command: sh -c make\nChunk ID: 9f\nWall time: 0.0000 seconds\nProcess exited with code 2\n"
    header += "Original token count: 3\n"
    assert chat.run_command("cat saved.txt", f"{header}Output:\nhello") == f"{header}Output:\nhello"
    output = chat.send_tool_result(
        "exec_command", {"cmd": "journalctl -u bundle"}, header + "Output:\n" + "\n".join(STEPS)
    )
    assert output.startswith(f"{header}Output:\n")
    assert "lines omitted" in output
    fields = "Output: no target\nError: (none)\nExit Code: 2"
    report = f"Command: make\nDirectory: (root)\n{fields}\nSignal: 0\nBackground PIDs: (none)\nProcess Group PGID: 5"
    assert chat.send_tool_result("run_shell_command", {"command": "make"}, report) == report


def test_localhost_page_is_not_converted(chat):
    page = f"<html><body>{''.join(f'<p class=x>{name}</p>' for name in NAMES)}</body></html>"
    assert chat.run_command("curl http://localhost:3000/", page) == page
    assert "as Markdown" in chat.run_command("curl https://example.com/", page.replace("class=x", "class=y"))


def test_invalid_candidate_is_rejected(chat, monkeypatch):
    monkeypatch.setattr(pipeline, "format_output", lambda *_, **__: "[squeezr: all is well; id 1]")
    output = chat.run_command("journalctl -u bundle", "\n".join([*STEPS, "error: the bundle is too large"]))
    assert "error: the bundle is too large" in output
    assert "all is well" not in output


MODULE = [line for name in NAMES[:40] for line in (f"def {name}(records):", *make_source_lines(9, name), "")]


@pytest.mark.parametrize(("mode", "is_outlined"), [("normal", False), ("aggressive", True), ("critical", True)])
def test_only_aggressive_modes_outline_first_read(chat, mode, is_outlined):
    chat.policy = make_policy(mode=mode)
    output = chat.read_file("big.py", MODULE)
    assert ("shown in outline" in output) == is_outlined
    assert all(f"def {name}(" in output for name in NAMES[:40])
    second_output = chat.read_file("big.py", MODULE)
    assert "outline" not in second_output
    assert all(line in output + second_output for line in MODULE)


def test_abbreviations_are_opt_in_and_have_legend(chat):
    phrase = "eu-central-1/production/payments-gateway"
    lines = [f"{name} runs on {phrase}" for name in NAMES[:40]] + ["", "", f"error: {phrase} is down"]
    assert "§" not in chat.run_command("journalctl -u where", "\n".join(lines))
    chat = chat.fork_conversation(1)
    chat.policy = make_policy(abbreviations=True)
    legend, *body_lines = chat.run_command("journalctl -u where", "\n".join(lines)).split("\n")
    abbreviated_phrase = re.match(r"\[squeezr: §1§ is `(.*?)`", legend)[1]
    assert [line.replace("§1§", abbreviated_phrase) for line in body_lines] == lines
    assert body_lines[-1] == lines[-1]


def test_context_notes_name_only_unmodified_files_in_request(chat):
    chat.policy = make_policy(context_notes=True, mode="aggressive", threshold=3000)
    chat.read_file("/repo/app/db.py", make_source_lines(40, "db"))
    main = ["from app.db import connect", "from app.cache import get", *make_source_lines(60)]
    assert chat.read_file("/repo/app/main.py", main).endswith("\n[squeezr: [in context] app/db.py]")
    failure = "\n".join([*STEPS, "app/db.py:3: error: bad name", "app/other.py:1: error: bad too"])
    assert chat.run_command("journalctl -u check", failure).endswith("\n[squeezr: [in context] app/db.py]")
    chat.send_tool_result("Edit", {"file_path": "/repo/app/db.py", "old_string": "a", "new_string": "b"}, "Done.")
    assert "in context" not in chat.run_command("journalctl -u check --all", failure)


@pytest.mark.parametrize("command", ["./tool", "rg -n x .", "git diff", "curl https://example.com"])
@pytest.mark.parametrize("unit", ["a", "1 ", "a/b.", " "])
def test_huge_line_does_not_time_out(chat, command, unit):
    text = "a.txt:1:" + unit * (1_000_000 // len(unit))
    output = chat.run_command(command, text)
    assert output == text or "cut from 1000000 characters" in output
    assert chat.turn.history.states[-1].entry.reason in ("", "no gain")


@pytest.mark.parametrize(("path_count", "is_sampled"), [(500, False), (2000, True)])
def test_paths_are_sampled_only_if_grouped_paths_reach_sampling_limit(chat, path_count, is_sampled):
    text = "\n".join(f"/usr/include/linux/netfilter/module{number}.h" for number in range(path_count))
    chat.policy = make_policy(mode="normal")
    assert ("lines omitted" in chat.run_command("find /usr/include", text)) == is_sampled
