"""The policy of the modes: what a rewrite may omit, and what counts as a file."""

import json
import random
import re
from pathlib import Path

import pytest

from squeezr_addons.compression import validation
from squeezr_addons.compression.lossy import logs
from squeezr_addons.compression.lossy.excerpt import MIN_SAMPLING_LIMIT, RuleContext
from squeezr_addons.compression.tool_calls import classify_call
from squeezr_addons.conversation.tool_results import compress_standalone_output
from squeezr_addons.store.store import Store
from tests.compression.lossy.test_pipeline import NAMES, WORDS, make_diff
from tests.support.chat import make_policy
from tests.support.reader import parse_tabulated_json, restore_results

CASES = json.loads(Path(__file__).with_name("misleading_cases.json").read_text(encoding="utf-8"))
JSON_FILE = json.dumps({"routes": [{"path": f"/{name}", "auth": None} for name in NAMES]}, indent=2)
PASSING_TESTS = "".join(f"tests/test_a.py::test_{name} PASSED\n" for name in NAMES[:40]) + "=== 40 passed in 1s ===\n"
RECORD_TEMPLATES = {
    "psql": "-[ RECORD {n} ]-----\nemail | {name}@example.com\nrole  | {role}\nseen  | 2027-01-02 10:00:00\n",
    "mysql": "*********** {n}. row ***********\nemail: {name}@example.com\n role: {role}\n",
    "paragraphs": "User {name}\nRole {role}\nShell /bin/sh\n\n",
    "indented": "account {name}\n  shell /bin/sh\n  role {role}\n",
    "fields": "user: {name}\nshell: /bin/sh\nrole: {role}\n",
    "titled fields": "{name}\nshell = /bin/sh\nrole = {role}\n",
    "sections": "[{name}]\nshell = /bin/sh\nrole = {role}\n",
    "aligned fields": "  User: {name}\n Shell: /bin/sh\nAccess: {role}\nDevice: 254\n Birth: today\n",
    "yaml": "- user: {name}\n  shell: /bin/sh\n  role: {role}\n",
    "nested": "  - user: {name}\n    shell: /bin/sh\n    role: {role}\n",
    "log": "2027-01-02 10:00:00 INFO session opened for user {n}\n  role {role}\n",
}


@pytest.fixture
def compress_output(home):
    store = Store(home)

    def compress_command_output(command, text, mode="normal", exit_code=0):
        call = classify_call("Bash", {"command": command})
        return compress_standalone_output(text, call, store, make_policy(mode=mode), is_error=exit_code != 0)

    return compress_command_output


@pytest.mark.parametrize(
    ("case", "mode"), [pytest.param(case, mode, id=f"{case['id']}-{mode}") for case in CASES for mode in case["modes"]]
)
def test_rewrite_does_not_mislead(compress_output, case, mode):
    output = compress_output(case["command"], case["input"], mode, case["exit_code"])
    assert [text for text in case["must_contain"] if text not in output] == []
    assert [text for text in case["must_not_contain"] if text in output] == []


def generate_output(generator, kind):
    """Return the text of `kind` for random rows, below the sampling limit, and the rows."""
    rows = [
        {
            "time": f"2027-01-02 10:{n // 60:02}:{n % 60:02}",
            "name": generator.choice(NAMES),
            "role": generator.choice(["member"] * 9 + ["admin"]),
            "amount": generator.choice([n, generator.randrange(-5, 900)]),
            "note": generator.choice([None, generator.choice(WORDS)]),
        }
        for n in range(generator.randrange(5, 75))
    ]
    if kind == "json":
        return json.dumps(rows, indent=generator.choice([None, 2])), rows
    if kind == "records":
        template = generator.choice(list(RECORD_TEMPLATES.values()))
    elif kind == "log":
        template = "{time} INFO transfer settled for account {n} amount {amount}\n"
    else:
        template = generator.choice(["\t", ",", " | ", "   "]).join(["{time}", "{name}", "{role}", "{amount}\n"])
    return "".join(template.format(n=n, **row) for n, row in enumerate(rows)), rows


@pytest.mark.parametrize("kind", ["table", "records", "log", "json"])
def test_every_value_stays_under_its_record_below_the_limit(compress_output, kind):
    generator = random.Random(kind)
    commands = ["./report", "docker logs api", "kubectl get users", "curl https://example.com/v1/users", "npm test"]
    for _ in range(60):
        text, rows = generate_output(generator, kind)
        assert len(text) < MIN_SAMPLING_LIMIT
        output = compress_output(generator.choice(commands), text)
        if kind == "json":
            assert parse_tabulated_json(re.sub(r"(?m)^\[squeezr: .*\n?", "", output)) == rows
        else:
            assert output == text


@pytest.mark.parametrize("mode", ["normal", "aggressive"])
@pytest.mark.parametrize("template", RECORD_TEMPLATES.values(), ids=RECORD_TEMPLATES)
def test_long_output_is_sampled_by_whole_records(compress_output, template, mode):
    names = [f"{name}_{word}" for word in WORDS[:2] for name in NAMES]
    records = [template.format(n=n, name=name, role="admin" if n == 300 else "member") for n, name in enumerate(names)]
    output = compress_output("kubectl get users", "".join(records), mode)
    # No line can represent a bare name, and a right-aligned name looks indented under the previous record.
    is_kept_whole = template.startswith(("{name}\n", "[{name}]", "  User"))
    assert ("omitted" in output) != is_kept_whole
    assert records[300].rstrip() in output
    remainder = re.sub(r"(?m)^\[squeezr: .*\n", "", output)
    for record in records:
        remainder = remainder.replace(record.rstrip(), "")
    assert remainder.strip() == ""


def test_marker_counts_a_category_in_every_omitted_row(compress_output):
    rows = [f"file {name}{n} {'staff' if n % 3 else 'root'} 4096" for n, name in enumerate(NAMES * 2)]
    rows[::5] = [f"link {name} root 12" for name in NAMES[: len(rows[::5])]]
    output = compress_output("ls -l", "\n".join(rows))
    omitted_count = sum(map(int, re.findall(r"(\d+) with `root`", output)))
    assert omitted_count
    assert omitted_count + len(re.findall(r"(?m)^\w.* root ", output)) == sum(" root " in row for row in rows)


@pytest.mark.parametrize(
    "command",
    [
        "Get-Content app.json",
        "[IO.File]::ReadAllText('app.json')",
        "Get-ChildItem *.json | % { Get-Content $_ }",
        "type app.json",
        "p4 print -q //depot/app.json",
        "tar -xf a.tar -O app.json",
        "tar -f a.tar -x --to-stdout app",
        "aws s3 cp s3://bucket/app -",
        "sops -d secrets",
        "gpg --decrypt app.gpg",
        "curl https://example.com/app.json",
        "kubectl exec web -- show-config",
        "cargo run -q",
        "make print-config",
        "ls; ./dump",
        "ls | xargs vcs-show",
        "python dump.py",
        'echo "`vault read app`"',
        "cp app.json /dev/stdout",
        "aws s3 cp s3://bucket/app /dev/stdout",
        "prettier app.json",
        "black -q - < app.py",
        "find . -name app -exec sops -d {} +",
        "source show.sh",
        "kubectl get cm app -o jsonpath={.data.app}",
        "tsc --showConfig",
        "bazel run //:dump",
        "gradle -q printConfig",
        "",
    ],
)
def test_possible_file_is_unchanged(compress_output, command):
    assert len(JSON_FILE) > MIN_SAMPLING_LIMIT
    assert compress_output(command, JSON_FILE) == JSON_FILE


@pytest.mark.parametrize("template", ["a = {}" + " " * 30 + "\n", "{}%\r", "src/lib/util/a{}.py\n"])
def test_lossless_rules_do_not_reformat_a_possible_file(compress_output, template):
    text = "".join(map(template.format, range(40)))
    assert compress_output("./dump", text, "aggressive") == text


def test_known_noise_is_evidence_of_a_report_unless_a_file_is_named(compress_output):
    assert "40 passing tests" in compress_output("./ci", PASSING_TESTS)
    assert compress_output("jj file show expected.txt", PASSING_TESTS) == PASSING_TESTS


@pytest.mark.parametrize("options", ["-v", "-xvs", "--verbose", "-k total", "tests/test_a.py::test_b", "| grep PASSED"])
def test_requested_passing_tests_are_kept(compress_output, options):
    assert "40 passing tests" in compress_output("pytest", PASSING_TESTS)
    assert compress_output(f"pytest {options}", PASSING_TESTS) == PASSING_TESTS


def test_code_from_a_known_program_is_a_possible_file(compress_output):
    code = "".join(f"int {name} = 1;" + " " * 30 + "\n" for name in NAMES[:40])
    assert compress_output("cmake -P generate.cmake", code) == code


def test_activating_an_environment_does_not_make_a_possible_file(compress_output):
    assert "@keys" in compress_output("source .venv/bin/activate && gh api routes", JSON_FILE)


COMPILER_CALLS = [f"gcc {'-O0' if n == 13 else '-O2'} -c {name}.c -o {name}.o" for n, name in enumerate(NAMES[:40])]


def test_first_compiler_call_with_each_set_of_options_is_kept(compress_output):
    output = compress_output("make", "\n".join(COMPILER_CALLS))
    assert "25 compiler calls" in output
    assert COMPILER_CALLS[0] in output
    assert COMPILER_CALLS[13] in output


@pytest.mark.parametrize("command", ["make -n", "make -Bn all", "make --dry-run", "make --just-print"])
def test_dry_run_keeps_its_steps(compress_output, command):
    text = "\n".join(COMPILER_CALLS)
    assert compress_output(command, text) == text


def test_progress_bars_do_not_split_a_run_of_build_steps(compress_output):
    steps = [f"   Compiling {name} v1.0.0\n    Building [==>   ] {n}/40: {name}\n" for n, name in enumerate(NAMES[:40])]
    output = compress_output("cargo build", "".join(steps) + "    Finished `dev` profile in 2s")
    assert output.startswith("[squeezr: 80 lines with 40 build steps omitted; ")


def test_listing_entries_are_not_noise(compress_output):
    listing = "".join(f"./node_modules/{name}/index.js\n" for name in NAMES[:100])
    output = compress_output("find . -type f", listing)
    assert all(name in output for name in NAMES[:100])


def test_hidden_line_stays_as_the_heading_of_a_visible_line(compress_output):
    lines = [f"PASS src/{name}.test.js" for name in NAMES[:60]]
    lines.insert(31, "  console.log the total is 41")
    output = compress_output("jest", "\n".join([*lines, "Test Suites: 60 passed, 60 total"]))
    assert f"{lines[30]}\n{lines[31]}" in output
    assert "passing test files" in output


@pytest.mark.parametrize("unusual_values", [(0, 0), (-400, -400), (700, 690)])
def test_long_log_keeps_low_and_mismatched_numbers(compress_output, unusual_values):
    values = [unusual_values if n == 210 else (400 + n * 37 % 500,) * 2 for n in range(400)]
    lines = [f"10:00:00 INFO invoice {n} expected {pair[0]} received {pair[1]}" for n, pair in enumerate(values)]
    output = compress_output("docker logs api", "\n".join(lines))
    assert lines[210] in output
    assert "omitted" in output


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("2<sup>32</sup> H<sub>2</sub>O", "2^(32) H_(2)O"),
        ("<select><option>10</option><option selected>25</option></select>", "[selected: 25]"),
        ('<svg aria-label="Included"></svg>', "[Included]"),
        ('<input type="checkbox" name="sso" checked>', '[name="sso" checked]'),
        ("<span>10</span><span>25</span>", "10 25"),
    ],
)
def test_long_page_keeps_its_values(compress_output, markup, expected):
    page = f"<html><body><p>{markup}</p>" + "".join(
        f'<p class="lead text-muted">About {name}.</p>' for name in NAMES * 2
    )
    output = compress_output("curl https://example.com/", page)
    assert "as Markdown" in output
    assert expected in output


@pytest.mark.parametrize("host", ["web:3000", "192.168.1.4", "[::1]:80", "shop.test", "host.docker.internal"])
def test_private_page_keeps_its_markup(compress_output, host):
    page = "<html><body>" + "".join(f'<p class="lead text-muted">About {name}.</p>' for name in NAMES * 2)
    assert compress_output(f"curl http://{host}/", page) == page


@pytest.mark.parametrize("path", ["key_gen.py", "screen.lock.ts", "door-lock.json"])
def test_long_diff_keeps_changes_of_a_file_with_a_misleading_name(compress_output, path):
    diff = make_diff(path, [], [f'name_{n} = "{name}"' for n, name in enumerate(NAMES * 3)])
    assert compress_output("git diff", diff, "aggressive") == diff


def test_long_search_keeps_the_only_hit_of_another_form(compress_output):
    hits = [f"src/a.go:{n}:\t{name}Cfg.retryLimit = defaults.{name}Limit" for n, name in enumerate(NAMES * 2, 1)]
    hits[300] = "src/a.go:301:\tif n > emberCfg.retryLimit {"
    output = compress_output("grep -rn retryLimit src", "\n".join(hits))
    assert "hits omitted" in output
    assert "if n > emberCfg.retryLimit" in output


def test_truncated_hit_keeps_every_match(compress_output):
    output = compress_output(
        "grep -rn 8443 dist", "dist/a.js:1:" + "a=b;" * 2000 + "x=8443;" + "c=d;" * 2000 + "y=8443"
    )
    assert "cut from" in output
    assert "x=8443" in output
    assert "y=8443" in output


def run_command_twice(chat, first_text, second_text):
    chat.policy = make_policy()
    chat.run_command("psql -x -f users", first_text)
    chat.add_tool_call("Edit", {"file_path": "a.py", "old_string": "a", "new_string": "b"}, "Done.")
    return chat.run_command("psql -x -f users", second_text)


ROWS = [f"{n} | {name}@example.com | member of the {name} team" for n, name in enumerate(NAMES[:32])]


def test_rerun_shows_reversed_rows(chat):
    assert run_command_twice(chat, "\n".join(ROWS), "\n".join(ROWS[::-1])) == "\n".join(ROWS[::-1])


def test_rerun_shows_duplicated_rows(chat):
    rows = [row for n, row in enumerate(ROWS) for _ in range(2 if n in (7, 15, 23) else 1)]
    output = run_command_twice(chat, "\n".join(ROWS), "\n".join(rows))
    assert "omitted" not in output
    assert restore_results(chat.sent[-1])[-1] == "\n".join(rows)


def test_rerun_shows_a_value_that_moved_to_another_record(chat):
    texts = [
        "".join(
            RECORD_TEMPLATES["psql"].format(n=n, name=name, role="admin" if n == admin_index else "member")
            for n, name in enumerate(NAMES[:32])
        )
        for admin_index in (5, 20)
    ]
    assert "role  | admin" in run_command_twice(chat, *texts)


def test_abbreviating_does_not_change_the_shared_lines():
    text = "\n".join(f"{name} runs on eu-central-1/production/payments-gateway" for name in NAMES[:40])
    protected_lines = validation.get_protected_lines(text)
    assert "§1§" in logs.abbreviate_phrases(text, RuleContext("7"))
    assert protected_lines.lines == text.split("\n")
