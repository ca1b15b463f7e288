"""Failure modes in which comparable tools have misled a model, each tested with the default settings."""

import json
import re
import time

import pytest

from squeezr_addons.compression import text_scan
from tests.support.chat import Chat, extract_original_id, make_policy, make_tool, number_lines
from tests.support.model import get_result_texts, make_tool_call
from tests.support.reader import parse_tabulated_json

# These lines would be collapsed if they were command output.
LOG = [f"10:{n // 60:02}:{n % 60:02} INFO worker took job {n} from the queue of pending orders" for n in range(200)]
TEXT = "\n".join(LOG)


@pytest.fixture(autouse=True)
def use_default_policy(chat):
    chat.policy = make_policy()


def test_parameter_named_like_schema_keyword_is_kept(chat):
    schema = {"type": "object", "properties": {"title": {"type": "string"}, "description": {}}, "required": ["title"]}
    description = "Files an issue.\n\n" + "It is a way to tell the team of a fault. " * 40
    chat.fields["tools"] = [make_tool("issue", description) | {"input_schema": schema}]
    sent = chat.send_request()["tools"][0]
    assert sent["input_schema"] == schema
    assert len(sent["description"]) < 200


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Bash", {"command": "cat notes.txt"}),
        ("Bash", {"command": "cd docs && make && sed -n 1,200p notes.txt"}),
        ("Bash", {"command": "sed -n 1,200p $(go env GOPATH)/notes.txt"}),
        ("Bash", {"command": "head -n 200 `which tool`"}),
        ("Bash", {"command": "grep -A200 took notes.txt"}),
        ("Bash", {"command": "git show HEAD:notes.txt"}),
        ("read_file", {"absolute_path": "/repo/notes.txt"}),
        ("read_file", {"absolute_path": "/repo/server.log"}),
        ("mcp__files__get_file_contents", {"path": "notes.txt"}),
    ],
)
def test_file_content_is_exact_for_every_read_tool(chat, name, arguments, newline):
    assert chat.send_tool_result(name, arguments, newline.join(LOG)) == newline.join(LOG)


def test_document_read_has_no_omitted_range(chat):
    sent_text = chat.send_tool_result("Read", {"file_path": "notes.md"}, number_lines(LOG))
    assert [line for line in sent_text.split("\n") if not line.startswith("@@ line ")] == LOG


def test_kept_lines_are_unchanged(chat):
    lines = [*LOG[:90], "  Configuration for /srv/application/répertoire  was\tread ", *LOG[90:]]
    sent_text = chat.run_command("./worker", "\n".join(lines)).split("\n")
    assert lines[90] in sent_text
    assert len(sent_text) < 10
    assert all(line in lines or line.startswith("[squeezr: ") for line in sent_text)


def test_search_results_keep_file_and_line_number(chat):
    search_results = [
        f"src/part{file_number}.py:{n}:    value = find(table_{file_number}_{n}, key)"
        for file_number in range(12)
        for n in range(1, 40)
    ]
    sent_text = chat.run_command("rg -n find", "\n".join(search_results))
    directory = ""
    restored = []
    for line in sent_text.split("\n"):
        if line.startswith("@@ under "):
            directory = line.removeprefix("@@ under ")
        elif line.startswith("@@ file "):
            file = directory + line.removeprefix("@@ file ")
        elif line[0].isdigit():
            restored.append(f"{file}:{line}")
    assert 20 < len(restored) < len(search_results)
    assert restored == [search_result for search_result in search_results if search_result in restored]


def test_omitted_json_items_have_a_marker(chat):
    text = json.dumps([{"id": n, "name": f"customer number {n}", "plan": "basic"} for n in range(300)])
    sent_text = chat.run_command("curl https://example.com/customers", text)
    omitted_range = re.search(r'"\[squeezr: items (\d+)-(\d+) of 300 omitted; id \d+\]"', sent_text)
    assert sent_text.count("customer number") + int(omitted_range[2]) - int(omitted_range[1]) + 1 == 300
    assert chat.engine.store.originals.get_text(extract_original_id(sent_text)) == text


@pytest.mark.parametrize("mode", ["lossless", "normal"])
def test_tabulated_records_keep_fields_and_nulls(chat, mode):
    chat.policy = make_policy(mode=mode)
    records = [
        {"name": f"customer number {n}", "phone": [None, "", "555"][n % 3], "paid": n % 2 == 0} for n in range(18)
    ]
    sent_text = chat.run_command("curl https://example.com/customers", json.dumps(records, indent=4))
    assert "@rows" in sent_text
    assert parse_tabulated_json(sent_text) == records


def test_collection_error_is_not_shown_as_success(chat):
    passed_lines = [f"tests/test_a.py::test_case_{n} PASSED [ 50%]" for n in range(80)]
    final_lines = [
        "____ ERROR collecting tests/test_b.py ____",
        "tests/test_b.py:1: in <module>",
        "    import missing",
        "E   ModuleNotFoundError: No module named 'missing'",
        "==== 80 passed, 1 error in 0.31s ====",
    ]
    sent_text = chat.run_command("pytest", "\n".join(passed_lines + final_lines), is_error=True)
    assert sent_text.endswith("\n".join(final_lines))
    assert sent_text.count("PASSED") < 10


def test_exit_code_and_error_flag_are_kept(chat):
    sent_text = chat.run_command("./worker", f"Exit code 3\n{TEXT}", is_error=True)
    assert sent_text.startswith("Exit code 3\n")
    assert "199 lines" not in sent_text
    assert "omitted (3-200)" in sent_text
    assert chat.sent[-1]["messages"][-1]["content"][0]["is_error"] is True


def test_commands_are_never_rewritten(chat):
    command = "./worker | tee all.txt; git diff > change.patch"
    assert "omitted" in chat.run_command(command, TEXT)
    assert chat.sent[-1]["messages"][1] == chat.messages[1]
    assert chat.messages[2]["content"][0]["content"] == TEXT


def test_markers_refer_only_to_text_in_the_conversation(chat):
    lines = [f"queue {chr(97 + n % 26) * 2}{chr(97 + n // 26)} holds some jobs today" for n in range(70)]
    chat.run_command("./queues", "\n".join(lines))
    assert "[squeezr: " in chat.run_command("./queues", "\n".join(lines[5:]))
    other = Chat(engine=chat.engine, first_prompt="Another task.")
    other.policy = make_policy()
    assert other.run_command("./queues", "\n".join(lines)) == "\n".join(lines)
    del chat.messages[1:3]  # compaction
    chat.messages[1]["content"].pop(0)
    assert get_result_texts(chat.send_request()) == ["\n".join(lines[5:])]


def test_expand_works_in_parallel_with_another_call(chat):
    original_id = extract_original_id(chat.run_command("./worker", TEXT))
    chat.add_response(make_tool_call("a", "squeezr_expand", id=original_id), make_tool_call("b", "Bash", command="pwd"))
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "No such tool", "is_error": True},
        {"type": "tool_result", "tool_use_id": "b", "content": "/repo"},
    ]
    chat.messages.append({"role": "user", "content": results})
    expanded, other = get_result_texts(chat.send_request())[-2:]
    assert expanded.endswith(TEXT)
    assert other == "/repo"


def test_nothing_is_omitted_without_expand_tool(chat):
    chat.policy = make_policy(can_handle_unknown_tool=False)
    assert chat.run_command("./worker", TEXT) == TEXT


def test_original_survives_restart_and_unknown_id_is_final(chat):
    original_id = extract_original_id(chat.run_command("./worker", TEXT))
    chat.restart_engine()
    chat.engine.store.clock = lambda: time.time() + 3600
    assert chat.send_tool_result("squeezr_expand", {"id": original_id}, "No such tool", is_error=True).endswith(TEXT)
    assert "that is final" in chat.send_tool_result("squeezr_expand", {"id": "123"}, "No such tool", is_error=True)


def test_small_output_never_grows_and_rerun_is_verbatim(chat):
    for line_count in (1, 5, 20, 40, 200):
        text = "\n".join(LOG[:line_count]).replace("worker", f"worker{line_count}")
        sent_text = chat.run_command(f"./worker {line_count}", text)
        assert text_scan.count_tokens(sent_text) <= text_scan.count_tokens(text)
    assert "omitted" in sent_text
    assert "omitted" not in chat.run_command("./worker 200", text)
