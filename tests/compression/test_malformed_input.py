"""Malformed text in results and calls. The client never sees an exception in a rule, so tests check the log."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from squeezr_addons.compression.lossy import json_data
from squeezr_addons.compression.lossy.excerpt import RuleContext
from tests.support.chat import Chat, make_policy

FRAGMENTS = [
    *"aA1 \n\t\r/.[]{}()\"'\\-`|;,:\0\ud800²٣漢İ",
    *("\x1b[", "\x1b]", "$(", "<<A\n", "sh -c ", "sudo ", "key=", "://", "9" * 4400, "1e999", "NaN", "null", '{"a":'),
    *("a.py:1:x\n", "a.py-2-y\n", "--\n", "a/b\n", "1\tx\n", "1: x\n", "     1\tx\n", "error: x\n", "  at a.js:1\n"),
    *("diff --git a/a b/a\n", "@@ -1,9 +1,9 @@\n", "+a\n", " a\n", "@@ line ", "[squeezr: lines 1-", "<html>", "<td>"),
    *("- generic [ref=e1]:\n", "-----BEGIN A-----\n", "10:00:00 INFO took 1 ms\n", "5 lines truncated", "def a():\n"),
    *("Exit code 1\n", "Wall time: 0 seconds\nOutput:\n", '{"output":"', "\n<system-reminder></system-reminder>"),
    *("*** Begin Patch\n", "await tools.exec_command({cmd:", "cat ", "sed -n ", "rg -n ", "git diff ", "nl "),
]
COMMANDS = ["./x", "rg -n a", "git diff", "nl -ba a.py", "pytest", "curl https://example.test", "find ."]

runs = st.builds(
    lambda parts, repeat_count: ("".join(parts) * repeat_count)[:9000],
    st.lists(st.sampled_from(FRAGMENTS), max_size=3),
    st.sampled_from([1, 1, 40, 900]),
)
texts = st.lists(runs, min_size=1, max_size=4).map("".join)
calls = st.one_of(
    st.sampled_from(COMMANDS).map(lambda command: ("Bash", {"command": command})),
    st.just(("Read", {"file_path": "a.py"})),
    st.tuples(
        st.sampled_from(["Bash", "exec", "Read", "Grep", "Edit", "squeezr_expand"]),
        st.dictionaries(
            st.sampled_from(["command", "input", "file_path", "pattern", "id", "lines"]), texts, max_size=2
        ),
    ),
)


@pytest.mark.parametrize("mode", ["normal", "critical"])
@given(tool_calls=st.lists(st.tuples(calls, texts), min_size=1, max_size=2))
def test_rules_log_no_error_for_malformed_input(mode, tool_calls, caplog):
    chat = Chat()
    chat.policy = make_policy(mode=mode)
    for (tool, arguments), text in tool_calls * 2:
        chat.add_tool_call(tool, arguments, text)
    chat.send_request()
    log_text = caplog.text
    caplog.clear()
    assert not log_text


def test_nested_long_arrays_are_measured_a_bounded_number_of_times(monkeypatch):
    measured = []
    select_items = json_data._select_items

    def record_selection(items, context):
        measured.append(items)
        return select_items(items, context)

    monkeypatch.setattr(json_data, "_select_items", record_selection)
    text = "[" * 100 + "1" + (",1" * 20 + "]") * 100
    assert json.loads(json_data.compress_json(text, RuleContext("1"))) == json.loads(text)
    assert len(measured) == 4


def test_huge_log_is_compressed_and_keeps_its_failure():
    lines = [
        f"10:00:{n % 60:02} INFO served the item {n} from the nearest cache, {'as usual ' * 9}" for n in range(17_000)
    ]
    lines[9000] = "10:00:00 ERROR the disk is full"
    chat = Chat()
    chat.policy = make_policy()
    text = "\n".join(lines)
    assert len(text) > 2 << 20
    output = chat.run_command("./serve", text)
    assert lines[9000] in output
    assert len(output) < 5000
