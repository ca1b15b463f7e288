"""Measures formatter CPU time, then compares Squeezr with RTK on real test, build and log output.

    .venv/bin/python -m benchmarks.formatters [PATH_TO_RTK]

Each tool is taken from PATH and run in a temporary project. Squeezr gets the command's output; RTK runs the command
itself, as it does for an agent. A failure counts as kept if its name or location and its expected value are both shown.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import sample_projects as projects
from squeezr_addons.compression import text_scan
from squeezr_addons.compression.formatters.apply import format_output
from squeezr_addons.compression.tokenizer import get_encoding
from squeezr_addons.compression.tool_calls import classify_call
from squeezr_addons.config.schema import Settings
from squeezr_addons.conversation.models import Policy
from squeezr_addons.conversation.tool_results import compress_standalone_output
from squeezr_addons.store.store import Store

PASSING_COUNT = 200
SETUP_NOTICE = re.compile(r"^\[rtk\] .*No hook installed.*\n", re.MULTILINE)  # RTK's users do not see it
TEST_FAILURE_COUNTS = (0, 2, 15)
BUILD_FAILURE_COUNTS = (0, 2)
LINT_FAILURE_COUNTS = (15,)
NAME_AND_VALUE = ("refund_{n}", "{value}")

# Command, RTK's command if it differs, project builder, failure counts, and the texts expected for each failure.
CASES = [
    ("pytest", "", projects.build_python_project, TEST_FAILURE_COUNTS, NAME_AND_VALUE),
    ("pytest -v", "", projects.build_python_project, TEST_FAILURE_COUNTS, NAME_AND_VALUE),
    ("cargo test", "", projects.build_rust_project, TEST_FAILURE_COUNTS, NAME_AND_VALUE),
    ("go test -v ./...", "", projects.build_go_project, TEST_FAILURE_COUNTS, NAME_AND_VALUE),
    ("jest --verbose", "", projects.build_javascript_project, TEST_FAILURE_COUNTS, NAME_AND_VALUE),
    ("vitest run", "", projects.build_javascript_project, TEST_FAILURE_COUNTS, NAME_AND_VALUE),
    ("mvn -B test", "", projects.build_java_project, TEST_FAILURE_COUNTS, NAME_AND_VALUE),
    ("cargo build", "", projects.build_broken_rust_project, BUILD_FAILURE_COUNTS, ("lib.rs:{line}:", "{value}")),
    ("make", "", projects.build_c_project, BUILD_FAILURE_COUNTS, ("refund.c:{line}:", "{value}")),
    ("tsc", "", projects.build_typescript_project, LINT_FAILURE_COUNTS, ("refund.ts", "{value}")),
    ("mypy refund.py", "", projects.build_typed_python_project, LINT_FAILURE_COUNTS, ("refund.py", "{third_line}")),
    (
        "ruff check --select F",
        "",
        projects.build_typed_python_project,
        LINT_FAILURE_COUNTS,
        ("refund.py", "unused_{n}`"),
    ),
    ("cat app.log", "log app.log", projects.build_log_project, (2, 15), NAME_AND_VALUE),
]


def run_in_project(command, files):
    """Return the output and exit code of `command` in a new project of `files`, so that no build cache is shared."""
    with tempfile.TemporaryDirectory() as temp_directory:
        project_directory = Path(temp_directory, "shop")
        for name, text in files.items():
            (project_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (project_directory / name).write_text(text)
        environment = os.environ | {"NO_COLOR": "1", "RTK_TELEMETRY_DISABLED": "1", "RUST_BACKTRACE": "0"}
        environment |= {"XDG_DATA_HOME": temp_directory, "XDG_CONFIG_HOME": temp_directory}
        process = subprocess.run(
            command, cwd=project_directory, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    return process.stdout.decode(), process.returncode


def format_score(output, raw_output, failure_count, expected_templates):
    values = [{"n": n, "value": 9000 + n, "line": n + 1, "third_line": 5 * n + 3} for n in range(failure_count)]
    kept_count = sum(all(template.format(**value) in output for template in expected_templates) for value in values)
    token_count = text_scan.count_tokens(output)
    saved_fraction = 1 - token_count / max(1, text_scan.count_tokens(raw_output))
    return f"{token_count} ({saved_fraction:.0%}) | {kept_count if failure_count else ''}"


def compare_with_rtk(rtk_path):
    print("| Command | Failures | Tokens | Squeezr (saved) | Kept | RTK (saved) | Kept |\n|---" + "|--:" * 6 + "|")
    for command, rtk_command, build_project, failure_counts, expected_templates in CASES:
        if not shutil.which(command.split()[0]):
            print(f"| `{command}` | not installed |")
            continue
        for failure_count in failure_counts:
            files = build_project(PASSING_COUNT, failure_count)
            raw_output, exit_code = run_in_project(command.split(), files)
            call = classify_call("Bash", {"command": command})
            squeezr_output = compress_standalone_output(
                raw_output, call, Store(None), Policy(Settings()), is_error=exit_code != 0
            )
            rtk_output, _ = run_in_project([rtk_path, *(rtk_command or command).split()], files)
            rtk_output = SETUP_NOTICE.sub("", rtk_output)
            scores = " | ".join(
                format_score(output, raw_output, failure_count, expected_templates)
                for output in (squeezr_output, rtk_output)
            )
            print(f"| `{command}` | {failure_count} | {text_scan.count_tokens(raw_output)} | {scores} |", flush=True)


def measure_speed():
    get_encoding()
    for label, command, test_count in [
        ("first call", "cargo test", 200),
        ("named", "cargo test", 200),
        ("first call by shape", "./check.sh", 200),
        ("by shape", "./check.sh", 200),
        ("named", "cargo test", 30_000),
        ("by shape", "./check.sh", 30_000),
    ]:
        text = f"running {test_count} tests\n" + "".join(
            f"test shop::prices::order_{n} ... ok\n" for n in range(test_count)
        )
        start = time.process_time()
        format_output(text, classify_call("Bash", {"command": command}), "1", 0)
        print(f"{label}, {len(text) // 1000} kB: {(time.process_time() - start) * 1000:.1f} ms of CPU")


if __name__ == "__main__":
    measure_speed()
    if sys.argv[1:]:
        compare_with_rtk(os.path.abspath(sys.argv[1]))
