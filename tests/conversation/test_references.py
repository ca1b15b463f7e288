import re

import pytest

from tests.support.chat import extract_original_id, make_policy, make_source_lines, number_lines
from tests.support.model import get_result_texts
from tests.support.reader import restore_results

FILE_LINES = [f"    total_{n} = compute_total(records[{n}])" for n in range(1, 101)]


def quote_range(lines, first_number, last_number):
    return f"“{lines[first_number - 1].strip()}” to “{lines[last_number - 1].strip()}”"


def split_without_ids(text):
    return re.sub(r"; id \d+", "", text).split("\n")


def test_reread_of_changed_file_contains_only_changes(chat):
    chat.read_file("/repo/src/a.go", FILE_LINES)
    chat.add_user_turn()
    sent_text = chat.read_file("/repo/src/a.go", [*FILE_LINES[:30], "\tnew line", *FILE_LINES[30:]])
    assert split_without_ids(sent_text) == [
        f"[squeezr: lines 1-30 are lines 1-30 {quote_range(FILE_LINES, 1, 30)} of the earlier read of src/a.go]",
        "\tnew line",
        f"[squeezr: lines 32-101 are lines 31-100 {quote_range(FILE_LINES, 31, 100)} of the earlier read of src/a.go]",
    ]
    assert chat.engine.store.originals.get_text(extract_original_id(sent_text)) == number_lines(
        [*FILE_LINES[:30], "\tnew line", *FILE_LINES[30:]]
    )


def test_reference_never_targets_another_reference(chat):
    chat.read_file("/repo/a.go", FILE_LINES)
    for _ in range(2):
        for n in range(4):
            chat.run_command(f"echo {n}", "ok")
        sent_text = chat.read_file("/repo/a.go", FILE_LINES)
    assert split_without_ids(sent_text) == [
        f"[squeezr: lines 1-100 are lines 1-100 {quote_range(FILE_LINES, 1, 100)} of the 1st read of repo/a.go]"
    ]


def test_reference_to_unnumbered_source_has_quotes_and_no_offsets(chat):
    chat.run_command("cat a.go", "\n".join(FILE_LINES))
    quotes = quote_range(FILE_LINES, 21, 50)
    assert split_without_ids(chat.read_file("a.go", FILE_LINES[20:50], 21)) == [
        f"[squeezr: lines 21-50 are the 30 lines {quotes} of the earlier output of `cat a.go`]"
    ]


def test_reference_into_a_patch_of_several_files_names_the_right_file(chat):
    added = [f"+{line}" for line in FILE_LINES[:30]]
    patch = ["*** Begin Patch", "*** Add File: a.toml", "+x = 1", "*** Add File: b.go", *added, "*** End Patch"]
    chat.add_tool_call("apply_patch", {"input": "\n".join(patch)}, "Success.")
    sent_text = chat.run_command("cat b.go", "\n".join(FILE_LINES[:30]))
    assert "patch to a.toml and other files, in its section for b.go" in sent_text
    assert restore_results(chat.sent[-1]) == get_result_texts(chat.build_request())


def test_writes_and_patches_are_reference_sources(chat):
    chat.add_tool_call("Write", {"file_path": "a.go", "content": "\n".join(FILE_LINES)}, "Written.")
    assert split_without_ids(chat.read_file("a.go", FILE_LINES)) == [
        f"[squeezr: lines 1-100 are the 100 lines {quote_range(FILE_LINES, 1, 100)} of the earlier write of a.go]"
    ]
    added = [line.replace("total", "added") for line in FILE_LINES[:30]]
    patch = "\n".join(["*** Begin Patch", "*** Add File: b.go", *(f"+{line}" for line in added), "*** End Patch"])
    chat.add_tool_call("apply_patch", {"input": patch}, "Success.")
    assert split_without_ids(chat.run_command("cat b.go", "\n".join(added))) == [
        f"[squeezr: same as the 30 lines {quote_range(added, 1, 30)} of the earlier patch to b.go]"
    ]


def test_adjacent_references_share_one_marker(chat):
    chat.read_file("a.go", FILE_LINES)
    chat.add_user_turn()
    assert split_without_ids(chat.read_file("a.go", FILE_LINES[:30] + FILE_LINES[40:])) == [
        f"[squeezr: lines 1-90 are lines 1-30 {quote_range(FILE_LINES, 1, 30)} of the earlier read of a.go,"
        f" then lines 41-100 {quote_range(FILE_LINES, 41, 100)} of the same text]"
    ]
    assert restore_results(chat.sent[-1]) == get_result_texts(chat.build_request())


def test_single_line_is_never_replaced(chat):
    long_line = " ".join(FILE_LINES)
    chat.run_command("cat a.txt", f"first\n{long_line}\n\n")
    assert chat.run_command("cat b.txt", f"second\n{long_line}\n\n") == f"second\n{long_line}\n\n"


@pytest.mark.parametrize("edge_line", ["", "}", "    return the_same_value", "“quoted”; id 1] text"])
def test_ambiguous_or_unquotable_edge_lines_stay(chat, edge_line):
    lines = [edge_line, *FILE_LINES[:20], edge_line, *FILE_LINES[20:40], edge_line]
    chat.run_command("cat a.go", "\n".join([*lines, "end of a"]))
    sent_lines = split_without_ids(chat.run_command("cat b.go", "\n".join([*lines, "end of b"])))
    assert sent_lines[1].startswith(f"[squeezr: same as the 41 lines {quote_range(FILE_LINES, 1, 40)} of ")
    assert restore_results(chat.sent[-1]) == get_result_texts(chat.build_request())


@pytest.mark.parametrize(("heading", "indentation"), [("-[ RECORD {} ]------", ""), ("user_{}:", "  ")])
def test_changed_line_stays_under_its_heading(chat, heading, indentation):
    def format_records(admin_number):
        lines = []
        for n in range(32):
            role = "admin" if n == admin_number else "member"
            lines += [heading.format(n), f"{indentation}email | user{n}@example.com", f"{indentation}role  | {role}"]
        return "\n".join(lines)

    chat.run_command("psql -x -c 'select * from users'", format_records(None))
    sent_text = chat.run_command("psql -x -c 'select * from users'", format_records(20))
    assert "[squeezr: same as " in sent_text
    assert f"\n{heading.format(20)}\n{indentation}email | user20@example.com\n{indentation}role  | admin\n" in sent_text
    assert restore_results(chat.sent[-1]) == get_result_texts(chat.build_request())


@pytest.mark.parametrize("heading", ["src/package_{}:", "==> worker_{}.log <=="])
def test_changed_line_stays_under_its_paragraph_heading(chat, heading):
    def format_listing(changed_number):
        lines = []
        for n in range(8):
            rows = [f"-rw-r--r-- 1 root root 375 Jan 8 module_{n}_{index}.py" for index in range(12)]
            lines += [heading.format(n), *rows, f"size {379 if n == changed_number else 375}", ""]
        return "\n".join(lines)

    chat.run_command("ls -lR", format_listing(None))
    sent_text = chat.run_command("ls -lR", format_listing(4))
    assert "[squeezr: same as " in sent_text
    assert f"\n{heading.format(4)}\n" in sent_text.partition("size 379")[0]
    assert restore_results(chat.sent[-1]) == get_result_texts(chat.build_request())


@pytest.mark.parametrize(("command", "is_collapsed"), [("make", True), ("cat a.txt", False)])
def test_wait_result_is_classified_by_its_script(chat, command, is_collapsed):
    script = f'text(await tools.exec_command({{cmd: "{command}"}}))'
    chat.add_tool_call("exec", {"input": script}, "Script running with cell ID 4\nWall time 10 seconds\nOutput:\n")
    output = "waiting for the lock\n" * 50
    assert ("49 more times" in chat.send_tool_result("wait", {"cell_id": "4"}, output)) == is_collapsed
    assert "more times" not in chat.send_tool_result("wait", {"cell_id": "5"}, output.replace("lock", "port"))


def test_rerun_keeps_failures_and_summary_line(chat):
    passed = [f"tests/test_{n}.py::test_a_long_name_{n} PASSED" for n in range(30)]
    output = "\n".join(
        [*passed[:15], "FAILED tests/test_x.py - AssertionError: 1 != 2", *passed[15:], "29 passed in 2s"]
    )
    chat.run_command("pytest -v", output)
    sent_text = chat.run_command("pytest -v", output)
    assert sent_text.count("[squeezr: ") == 2
    assert "\nFAILED tests/test_x.py - AssertionError: 1 != 2\n" in sent_text
    assert sent_text.endswith("\n29 passed in 2s")


def test_reference_never_targets_another_conversation(chat):
    other = chat.fork_conversation()
    chat.read_file("a.go", FILE_LINES)
    assert "[squeezr: " not in other.read_file("a.go", FILE_LINES)


def get_source_name(sent_text):
    return re.search(r" of (the .*); id", sent_text)[1]


def test_source_name_distinguishes_paths_with_same_suffix(chat):
    chat.read_file("/repo/api/src/index.ts", make_source_lines(40, "api"))
    chat.read_file("/repo/web/src/index.ts", FILE_LINES)
    assert (
        get_source_name(chat.read_file("/repo/web/src/index.ts", [*FILE_LINES, "x"]))
        == "the earlier read of web/src/index.ts"
    )


def test_ordinal_counts_all_spellings_of_a_path(chat):
    chat.read_file("/repo/a.go", make_source_lines(40, "old"))
    chat.run_command("nl -ba ./a.go", "\n".join(f"{number:6}\t{line}" for number, line in enumerate(FILE_LINES, 1)))
    assert get_source_name(chat.read_file("/repo/a.go", FILE_LINES)) == "the 2nd read of a.go"


def test_ordinal_excludes_calls_dropped_by_server(chat):
    chat.read_file("a.go", make_source_lines(40, "old"))
    chat.add_response({"type": "compaction", "content": "A summary."})
    chat.messages.append({"role": "user", "content": "Go on."})
    chat.read_file("a.go", FILE_LINES)
    assert get_source_name(chat.read_file("a.go", [*FILE_LINES, "x"])) == "the earlier read of a.go"


def test_ordinal_includes_calls_without_source_text(chat):
    for new in ("", "\n".join(FILE_LINES)):
        chat.add_tool_call("Edit", {"file_path": "a.go", "old_string": "x", "new_string": new}, "Edited.")
    assert get_source_name(chat.read_file("a.go", FILE_LINES)) == "the 2nd edit's new text for a.go"
    other = make_source_lines(40, "other")
    for texts in (["One part."], ["Two parts.", "\n".join(other)]):
        chat.add_tool_call("report", {}, [{"type": "text", "text": text} for text in texts])
    assert get_source_name(chat.read_file("b.go", other)) == "the 2nd report result, part 2"


def test_trailing_reminders_are_unchanged(chat):
    chat.policy = make_policy(mode="normal")
    user_text = "\n".join(f"Also rename the thing number {n}, and keep it short" for n in range(60))
    reminders = "".join(f"\n\n<system-reminder>\n{text}\n</system-reminder>" for text in (user_text, "A list is open."))
    sent_text = chat.run_command("make", "waiting for the lock\n" * 50 + "done" + reminders)
    assert sent_text.endswith("done" + reminders)
    assert "49 more times" in sent_text


def test_file_resembling_client_wrapper_is_unchanged(chat):
    chat.policy = make_policy(mode="normal")
    text = "Chunk ID: abc123\nWall time: 0.0 seconds\nProcess exited with code 0\nOutput:\nhello"
    assert chat.run_command("cat sample.txt", text) == text
