"""Builds transcripts as the clients write them, and runs `squeezr replay` on them."""

import json
from datetime import UTC, datetime

from typer.testing import CliRunner

from squeezr_addons.cli.main import app
from tests.support.chat import make_source_lines, number_lines
from tests.support.model import make_text_block, make_tool_call

FILE_CONTENT = number_lines(make_source_lines(80))


def run_replay(*arguments):
    result = CliRunner().invoke(app, ["replay", *map(str, arguments)], catch_exceptions=False, env={"COLUMNS": "200"})
    assert result.exit_code == 0, result.output
    return result.stdout


def run_replay_json(*arguments):
    return json.loads(run_replay(*arguments, "--json", "--mode", "normal"))


def format_timestamp(seconds):
    return datetime.fromtimestamp(1_800_000_000 + seconds, UTC).isoformat().replace("+00:00", "Z")


def make_tool_result(call_id, text):
    return {"type": "tool_result", "tool_use_id": call_id, "content": text}


def write_jsonl(path, entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


def build_entries(messages, *, model="claude-sonnet-4-6", **fields):
    """Return a Claude Code entry with `fields` for each role, content and time in seconds of `messages`."""
    return [
        {
            "type": role,
            "uuid": f"u{index}",
            "parentUuid": f"u{index - 1}" if index else None,
            "timestamp": format_timestamp(seconds),
            "message": {"role": role, "content": content, "model": model},
            **fields,
        }
        for index, (role, content, seconds) in enumerate(messages)
    ]


def build_claude_code_entries(*, last_block=None, start_seconds=0, pause_seconds=0, **fields):
    """Return 15 calls: two reads of one file, then small calls with `pause_seconds` before the last five."""
    steps = [("Read", {"file_path": "/a.py"}, FILE_CONTENT)] * 2 + [("Bash", {"command": "true"}, "ok")] * 12
    messages = [("user", "Fix it.", start_seconds)]
    for index, (name, arguments, output) in enumerate(steps):
        call_id = f"t{start_seconds}_{index}"
        seconds = start_seconds + index
        messages += [
            ("assistant", [make_tool_call(call_id, name, **arguments)], seconds),
            ("user", [make_tool_result(call_id, output)], seconds + (pause_seconds if index >= 9 else 0)),
        ]
    messages.append(("assistant", [last_block or make_text_block("Done.")], start_seconds + pause_seconds + 20))
    return build_entries(messages, **fields)


def set_usages(entries, usages):
    """Give each response in `entries` an id and one of `usages`, and return `entries`."""
    responses = [entry for entry in entries if entry["type"] == "assistant"]
    for index, (entry, usage) in enumerate(zip(responses, usages, strict=True)):
        entry["message"] |= {"id": f"msg_{index}", "usage": usage}
    return entries


def make_usage(read_tokens, write_tokens, **fields):
    counts = {"cache_read_input_tokens": read_tokens, "cache_creation_input_tokens": write_tokens}
    return {"input_tokens": 10, "output_tokens": 100, **counts, **fields}
