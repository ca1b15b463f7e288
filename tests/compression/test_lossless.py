import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from squeezr_addons.compression import lossless, text_scan
from tests.support.chat import extract_original_id, make_source_lines, number_lines
from tests.support.reader import parse_tabulated_json, ungroup_lines

paths = st.builds(
    lambda root, directories, name: root + "".join(f"{directory}/" for directory in directories) + name,
    st.sampled_from(["", "./", "/home/dev/projects/a-long-name/packages/"]),
    st.lists(st.sampled_from(["src", "components", "v1-2-3"]), max_size=3),
    st.sampled_from(["a.py", "index.ts", "b-12-c.go", "Makefile"]),
)
code = st.text("ab:-{} \t\r12/.é", max_size=12)


@st.composite
def draw_search_results(draw):
    lines = []
    has_line_numbers = draw(st.booleans())
    for path in draw(st.lists(paths, max_size=8)):
        for number, text in enumerate(draw(st.lists(code, min_size=1, max_size=4)), 9):
            separator = "-" if has_line_numbers and number % 2 == 0 else ":"
            lines.append(f"{path}{separator}{number}{separator}{text}" if has_line_numbers else f"{path}:{text}")
        lines += draw(st.sampled_from([[], [], ["--"], ["Binary file x matches"], [""]]))
    return "\n".join(lines)


@given(draw_search_results())
def test_grouped_search_results_round_trip(text):
    assert ungroup_lines(lossless.group_search_results(text)) == text


@given(st.lists(paths | st.sampled_from(["", "3 files", "src/"]), max_size=40))
def test_path_lists_round_trip(lines):
    assert ungroup_lines(lossless.group_paths("\n".join(lines))) == "\n".join(lines)


@given(st.lists(st.tuples(st.sampled_from(["", "waiting for the lock to be freed ", "ok\r"]), st.integers(1, 30))))
def test_repeats_round_trip(runs):
    text = "\n".join(line for line, count in runs for _ in range(count))
    assert ungroup_lines(lossless.collapse_repeats(text, "1")) == text


scalars = st.none() | st.booleans() | st.integers(-(10**30), 10**30) | st.text(max_size=5)
tables = st.lists(st.fixed_dictionaries({"id": scalars, "name": scalars}, optional={"odd": scalars}), max_size=6)


@given(st.recursive(tables, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner)))
def test_json_round_trips(value):
    text = json.dumps(value, indent=2)
    assert parse_tabulated_json(lossless.tabulate_json(text) or lossless.minify_json(text)) == value


def test_tabulated_json_has_marker_with_original_id(chat):
    text = json.dumps([{"id": n, "name": f"user {n}", "active": True} for n in range(8)], indent=2)
    marker, table = chat.run_command("curl -s http://localhost:3000/api/users", text).split("\n", 1)
    assert marker.startswith('[squeezr: arrays of objects are shown as "@keys" and "@rows", which the original does')
    assert chat.engine.store.originals.get_text(extract_original_id(marker)) == text
    assert parse_tabulated_json(table) == json.loads(text)


def test_grouped_paths_have_marker(chat):
    text = "\n".join(f"src/components/widgets/{n}.ts" for n in range(30))
    marker, groups = chat.run_command("find src -name '*.ts'", text).split("\n", 1)
    assert marker.startswith("[squeezr: paths grouped by directory; id ")
    assert ungroup_lines(groups) == text


@pytest.mark.parametrize("number", ["", "7:"])
def test_log_prefixes_round_trip(number):
    lines = [f"{number}lint\tRun cargo\t2026-07-08T14:{11 + n // 20}:{n:02}.2421039Z step {n}" for n in range(41)]
    text = "\n".join([*lines[:10], "a line without a prefix", *lines[10:]])
    factored = lossless.factor_log_prefixes(text, "1")
    assert factored.split("\n")[:2] == [
        "[squeezr: down to @@ end, each line's first … is “lint\tRun cargo\t2026-07-08T14:11:”; id 1]",
        f"{number}…00.2421039Z step 0",
    ]
    assert ungroup_lines(factored) == text


@pytest.mark.parametrize(
    "record",
    [
        "{n},amber,11/0{n}/2026,7",
        "amber\tdiscount {n}%",
        "store {n} discount {n}%",
        "part {n}/20 weighs {n} MB",
        "### Heading {n}",
        "- item {n}",
    ],
)
def test_records_ending_in_carriage_return_are_kept(record):
    text = "".join(record.format(n=n) + "\r" for n in range(1, 10))
    assert lossless.collapse_redraws(text) == text


@pytest.mark.parametrize(
    "states",
    [
        [f"Receiving objects: {n * 10}% ({n}/10), 1.{n} MiB" for n in range(11)],
        [f"Building [{'=' * n}>     ] {n}/90: crate{n}" for n in range(5)],
        [f"Uploaded {n}/4" for n in range(5)],
        ["| Solving", "/ Solving", "- Solving"],
        ["⠋ Resolving a", "⠙ Fetching b", "Done"],
    ],
)
def test_progress_keeps_its_last_state(states):
    assert lossless.collapse_redraws("\r".join(states)) == states[-1]


def test_cursor_movement_does_not_join_values():
    assert lossless.strip_escapes("10\x1b[5C25\x1b[20G\x1b[1m50\x1b[0m%") == "10 25 50%"


def test_json_values_keep_their_spelling():
    text = '[{"n": 1e400, "s": ""}, {"n": 1.10, "s": null}, {"n": -0, "s": "\\u00e9"}]'
    assert lossless.tabulate_json(text) == '{"@keys":["n","s"],"@rows":[\n[1e400,""],\n[1.10,null],\n[-0,"\\u00e9"]]}'
    duplicate_keys = '[{"a":1,"a":2},{"a":3},{"a":4}]'
    assert lossless.tabulate_json(duplicate_keys) is None
    assert lossless.minify_json(duplicate_keys) == duplicate_keys


def test_search_results_name_each_file_once(chat):
    directory = "services/billing/src/invoices"
    text = "\n".join(f"{directory}/{name}.py:{n}:\tdef f{n}():" for name in "ab" for n in (3, 9, 27))
    groups = [f"@@ file {name}.py\n3:\tdef f3():\n9:\tdef f9():\n27:\tdef f27():" for name in "ab"]
    marker, hits = chat.run_command("rg -n def", text).split("\n", 1)
    assert marker.startswith("[squeezr: hits grouped by file; id ")
    assert hits == "\n".join([f"@@ under {directory}/", *groups])


def test_absolute_and_relative_paths_group_as_one_file():
    root = "/home/dev/projects/shop/"
    text = f"{root}src/a.py-1-x\nsrc/a.py:2:hit\n{root}src/a.py-3-y"
    assert lossless.group_search_results(text) == f"@@ file {root}src/a.py\n1-x\n2:hit\n3-y"


def test_terminal_noise_is_removed_from_output_but_not_files(chat):
    noise = "\x1b[32mfetching\x1b[0m\n" + "".join(f"\r{n}% done" for n in range(101)) + "\nold\rmac\n"
    marker, *lines = chat.run_command("npm install", noise + "retrying now\n" * 40).split("\n")
    assert marker.startswith("[squeezr: 100 progress updates omitted; id ")
    assert lines[:4] == ["fetching", "100% done", "old\rmac", "retrying now"]
    assert lines[4].startswith("[squeezr: the line above, 39 more times; id ")
    assert chat.run_command("cat fixture.txt", noise + "retrying now\n" * 12) == noise + "retrying now\n" * 12


def test_numbered_read_marks_start_and_end_of_numbering(chat):
    lines = make_source_lines(25)
    output = chat.send_tool_result("Read", {"file_path": "a.py"}, number_lines(lines, 11) + "\n(more follows)")
    assert output.split("\n") == ["@@ line 11", *lines[:9], "@@ line 20", *lines[9:], "@@ end", "(more follows)"]


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("cat ids.tsv", number_lines(make_source_lines(30))),
        ("cat package.json", json.dumps({f"key{n}": n for n in range(50)}, indent=4)),
        ("cat list.txt", "\n".join(f"src/components/widgets/{n}.ts" for n in range(30))),
        ("./print.sh", "\x1b[1m" * 50 + "\n[squeezr: lines 1-9 are lines 1-9 of this result; id 1]"),
        ("./print.sh # squeezr:skip", "again and again\n" * 99),
    ],
    ids=range(5),
)
def test_exact_or_skipped_output_is_unchanged(chat, command, text):
    assert chat.run_command(command, text) == text


def test_file_with_marker_lines_keeps_line_number_prefixes(chat):
    lines = [*make_source_lines(10), "@@ line 400", *make_source_lines(10, "rest")]
    assert chat.read_file("notes.md", lines) == number_lines(lines)


def test_count_tokens_works_offline_on_any_text():
    assert text_scan.count_tokens("hello world") == 2
    assert text_scan.count_tokens("") == 0
    assert text_scan.count_tokens("<|endoftext|> \ud83d") > 2
    assert 0 < text_scan.count_tokens(" " * 1_000_000) < 20_000


def test_context_lines_with_and_without_root_form_one_group():
    lines = ["src/a.go:1:one", "src/a.go-2-two", "/repo/src/a.go-3-three", "src/a.go-4-four"]
    assert lossless.group_search_results("\n".join(lines)) == "@@ file /repo/src/a.go\n1:one\n2-two\n3-three\n4-four"
