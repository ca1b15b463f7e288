"""The task that every real client runs: read a file, read it again, and expand the second read."""

import json
import re
import subprocess
from itertools import pairwise

from tests.support.chat import make_source_lines
from tests.support.model import make_text_block
from tests.support.proxy import SQUEEZR

LINES = [f"{line}  # naïve 日本語 🙂" for line in make_source_lines(120)]
FINAL_RESPONSE = "Fini, 完了."


def create_project(tmp_path):
    project_directory = tmp_path / "project"
    project_directory.mkdir()
    subprocess.run(["git", "init", "-q", project_directory], check=True)
    (project_directory / "a.py").write_text("\n".join(LINES) + "\n", encoding="utf-8")
    return project_directory


def get_next_step(results, make_read_call, make_expand_call):
    """Return the model's next blocks, given the `results` so far. The two callbacks build a client's tool calls."""
    if len(results) < 2:
        return [make_read_call(f"call_{len(results)}")]
    ids = re.findall(r"; id (\d+)\]", results[1])
    if len(results) == 2 and ids:
        return [make_expand_call("call_2", ids[-1])]
    return [make_text_block(FINAL_RESPONSE)]


def run_client(command, project_directory, environment, use_launcher=True):
    command = [SQUEEZR, "run", "--", *command] if use_launcher else command
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 300}
    result = subprocess.run(command, cwd=project_directory, env=environment, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert FINAL_RESPONSE in result.stdout, result.stdout + result.stderr
    return result


def assert_task_results(results):
    first_read, second_read, expanded = results
    assert all(line in first_read for line in LINES[1:])  # some clients trim the first line
    assert "[squeezr: " in second_read
    assert len(second_read) < len(first_read) / 10
    assert all(line in expanded for line in LINES[1:])


def assert_append_only(histories):
    assert len(histories) > 1
    for earlier, later in pairwise(histories):
        assert json.dumps(later[: len(earlier)]) == json.dumps(earlier)
