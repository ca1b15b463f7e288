import codecs
import gzip
import json
import sqlite3
from contextlib import closing

import pytest

from squeezr_addons.errors import SqueezrError
from squeezr_addons.protocols.models import BlockKind, Usage
from squeezr_addons.replay import transcripts
from tests.support.chat import make_source_lines
from tests.support.transcripts import (
    build_claude_code_entries,
    build_entries,
    make_usage,
    run_replay,
    run_replay_json,
    set_usages,
    write_jsonl,
)

TEST_LOG = "\n".join(
    [*(f"tests/test_a.py::test_{number} PASSED [ 50%]" for number in range(300)), "===== 300 passed in 1.00s ====="]
)


def read_sessions(path):
    return transcripts.read_transcript(transcripts.TranscriptSource(path)).list_sessions()


def build_codex_entries(outputs, script):
    """Return a rollout of two calls, the first of which runs `script`. Each usage event is repeated."""

    def build_usage_events(call_number):
        usage = {"input_tokens": 20_000, "cached_input_tokens": 15_000, "output_tokens": 100}
        info = {"last_token_usage": usage, "total_token_usage": {"input_tokens": 20_000 * call_number}}
        return [{"type": "event_msg", "payload": {"type": "token_count", "info": info}}] * 2

    parts = [{"type": "input_text", "text": text} for text in ("Script completed\nOutput:\n", *outputs)]
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Go."}]},
        {"type": "custom_tool_call", "call_id": "c", "name": "exec", "input": script},
        {"type": "custom_tool_call_output", "call_id": "c", "output": parts},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]},
    ]
    entries = [{"type": "response_item", "payload": item} for item in items]
    context = {"type": "turn_context", "payload": {"model": "gpt-5.5"}}
    return [context, *entries[:3], *build_usage_events(1), entries[3], *build_usage_events(2)]


def build_script(*commands):
    return "\n".join(f'text((await tools.exec_command({{cmd: "{command}"}})).output);' for command in commands)


def build_opencode_messages():
    tokens = {"input": 1000, "output": 80, "reasoning": 20, "cache": {"read": 10_000, "write": 2000}}
    info = {"role": "assistant", "modelID": "claude-sonnet-4-6", "tokens": tokens, "time": {"created": 1.8e12}}
    state = {"status": "completed", "input": {"command": "pytest"}, "output": TEST_LOG}
    return [
        {"info": {"id": "m0", "role": "user"}, "parts": [{"type": "text", "text": "Go."}]},
        {"info": info | {"id": "m1"}, "parts": [{"type": "tool", "tool": "bash", "callID": "c", "state": state}]},
        {"info": info | {"id": "m2"}, "parts": [{"type": "step-start"}, {"type": "text", "text": "Done."}]},
    ]


def write_opencode_database(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(
            "CREATE TABLE session (id, directory, parent_id, time_created, time_updated);"
            "CREATE TABLE message (id, session_id, time_created, data);"
            "CREATE TABLE part (id, message_id, session_id, time_created, data);"
            "INSERT INTO session VALUES ('s', '/srv/shop', NULL, 0, 0);"
        )
        for message in build_opencode_messages():
            message_id = message["info"]["id"]
            database.execute("INSERT INTO message VALUES (?, 's', 0, ?)", (message_id, json.dumps(message["info"])))
            rows = [(index, message_id, json.dumps(part)) for index, part in enumerate(message["parts"])]
            database.executemany("INSERT INTO part VALUES (?, ?, 's', 0, ?)", rows)
    return path


def test_opencode_export_and_database_give_same_report(tmp_path):
    export = {"info": {"directory": "/srv/shop"}, "messages": build_opencode_messages()}
    report = run_replay_json(write_jsonl(tmp_path / "export.json", [export]))
    assert report["direct_usd"] == pytest.approx(2 * (0.003 + 0.003 + 0.0075 + 0.0015))
    assert report["by_technique"]["formatters"]["tokens"] > 3000
    assert list(report["by_project"]) == ["/srv/shop"]
    assert run_replay_json(write_opencode_database(tmp_path / "opencode.db")) == report


def test_codex_script_outputs_are_compressed_separately(tmp_path):
    single = build_codex_entries([TEST_LOG], build_script("pytest"))
    double = build_codex_entries([TEST_LOG, "A note."], build_script("pytest", "cat notes.txt"))
    single_report = run_replay_json(write_jsonl(tmp_path / "a.jsonl", single))
    report = run_replay_json(write_jsonl(tmp_path / "a.jsonl", double))
    assert report["tokens_saved"] == single_report["tokens_saved"]
    assert report["tokens_saved"] > 3000
    assert report["direct_usd"] == pytest.approx(2 * (5000 * 5 + 15_000 * 0.5 + 100 * 30) / 1e6)


def test_subagent_file_with_metadata_line_is_replayed_with_its_parent(tmp_path):
    parent_path = write_jsonl(tmp_path / "session.jsonl", build_claude_code_entries())
    entries = [{"type": "fork-context-ref"}, *build_claude_code_entries(start_seconds=5, isSidechain=True)]
    path = write_jsonl(tmp_path / "session/subagents/agent-b.jsonl", entries)
    write_jsonl(path.with_suffix(".meta.json"), [{"agentType": "Explore"}])
    assert read_sessions(path)[0].workload == "subagent"
    report = run_replay_json(parent_path)
    assert report["calls"] == 30
    assert report["skipped_files"] == []


def test_consecutive_responses_are_separate_calls(tmp_path):
    messages = [("user", "Go.", 0), ("assistant", "First.", 1), ("assistant", [{"type": "server_tool_use"}], 2)]
    entries = set_usages(build_entries(messages), [make_usage(0, 1000), make_usage(1000, 0)])
    (session,) = read_sessions(write_jsonl(tmp_path / "a.jsonl", entries))
    assert [call.usage.cache_read for call in session.calls] == [0, 1000]


def test_generic_usage_sets_prompt_sizes(tmp_path):
    messages = [{"role": role, "content": "Text."} for role in ("user", "assistant") * 2]
    usages = [{"prompt": 50_000, "output": 100, "thinking": True}, {"prompt": 51_000, "output": 100}]
    session = {"model": "claude-sonnet-4-6", "messages": messages, "times": [0, 1, 2, 3], "usage": usages}
    report = run_replay_json(write_jsonl(tmp_path / "a.json", [session]))
    assert report["direct_usd"] == pytest.approx((51_000 * 3.75 + 50_000 * 0.3 + 200 * 15) / 1e6, abs=0.0001)
    assert report["estimated_calls"] == 2


def test_unreadable_files_are_named_and_others_replayed(tmp_path):
    data = write_jsonl(tmp_path / "valid.jsonl", build_claude_code_entries()).read_bytes()
    contents = {
        "empty.jsonl": b"",
        "foreign.json": b'{"name": "shop"}',
        "cut.jsonl.gz": gzip.compress(data)[:-50],
        "cut.jsonl.zst": transcripts.zstd.compress(data)[:-50],
        "opencode.db": b"not a database",
        "prompt.jsonl": data.splitlines()[0],
        "cut.json": b'{"messages": [{"role"',
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    assert run_replay_json(tmp_path)["calls"] == 15
    output = run_replay(tmp_path, "--mode", "normal")
    assert [name for name in contents if f"Skipped {tmp_path / name}: " not in output] == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encoding_does_not_change_report(tmp_path, encoding):
    path = write_jsonl(tmp_path / "a.jsonl", build_claude_code_entries())
    expected = run_replay_json(path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert run_replay_json(path) == expected


def test_json_array_is_read_as_json_lines(tmp_path):
    entries = build_claude_code_entries()
    expected = run_replay_json(write_jsonl(tmp_path / "a.jsonl", entries))
    assert run_replay_json(write_jsonl(tmp_path / "a.json", [entries])) == expected


def test_corrupt_lines_are_skipped_and_counted(tmp_path):
    valid_path = write_jsonl(tmp_path / "clean.jsonl", build_claude_code_entries())
    lines = valid_path.read_bytes().splitlines()
    corrupt_lines = [
        b'{"type": "user", "mess',
        b"\xff\x00",
        b"[1]",
        b"[" * 100_000,
        b'{"type":"user","message":{"content":7}}',
    ]
    path = tmp_path / "A.JSONL"
    path.write_bytes(codecs.BOM_UTF8 + b"\r\n".join([*lines[:5], *corrupt_lines, *lines[5:]]))
    assert run_replay_json(path) == run_replay_json(valid_path) | {"damaged_lines": 5, "damaged_files": {str(path): 5}}


def test_rewound_branch_is_excluded_and_compaction_starts_new_session(tmp_path):
    entries = build_claude_code_entries()
    rewound = entries[0] | {"uuid": "x", "parentUuid": "u2", "message": {"role": "user", "content": "Abandoned."}}
    boundary = {"type": "system", "subtype": "compact_boundary", "uuid": "b", "logicalParentUuid": "u7"}
    entries[8]["parentUuid"] = "b"
    path = write_jsonl(tmp_path / "a.jsonl", [*entries[:3], rewound, *entries[3:8], boundary, *entries[8:]])
    first, second = read_sessions(path)
    assert len(first.calls) == 4
    assert len(second.calls) == 11
    assert [block.kind for block in first.calls[1].new_blocks] == [BlockKind.RESULT]


def test_transcripts_of_all_clients_are_found_by_default(tmp_path, monkeypatch):
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(SqueezrError, match="--sample"):
        run_replay()
    text = "\n".join(make_source_lines(80))
    items = []
    turns = []
    for index in range(2):
        items += [
            {
                "type": "function_call",
                "call_id": f"c{index}",
                "name": "exec_command",
                "arguments": '{"cmd": "cat a.py"}',
            },
            {"type": "function_call_output", "call_id": f"c{index}", "output": text},
        ]
        tool_result = [{"functionResponse": {"response": {"output": text}}}]
        read_call = {"id": f"c{index}", "name": "read_file", "args": {"file_path": "a.py"}, "result": tool_result}
        turns += [
            {"id": index, "type": "gemini", "content": ""},
            {"id": index, "type": "gemini", "toolCalls": [read_call]},
        ]
    items.append({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]})
    turns.append({"id": 2, "type": "gemini", "content": "Done."})
    paths = [
        write_jsonl(
            tmp_path / ".codex/sessions/2027/rollout-1.jsonl",
            [{"type": "response_item", "payload": item} for item in items],
        ),
        write_jsonl(tmp_path / ".gemini/tmp/shop/chats/session-1.jsonl", turns),
        write_jsonl(tmp_path / ".claude/projects/shop/1.jsonl", build_claude_code_entries()),
    ]
    write_opencode_database(tmp_path / ".local/share/opencode/opencode.db")
    rollout = write_jsonl(tmp_path / "rollout.jsonl", build_codex_entries(["ok"], build_script("true")))
    paths[0].with_name("rollout-2.jsonl.zst").write_bytes(transcripts.zstd.compress(rollout.read_bytes()))
    assert run_replay_json()["by_client"] == {"Claude Code": 1, "Codex": 2, "Gemini CLI": 1, "OpenCode": 1}
    assert run_replay_json("--latest", 2)["sessions"] == 2
    assert all(run_replay_json(path)["by_technique"]["pointers"]["tokens"] > 1000 for path in paths)


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("a.json", b"{}", "holds no conversation"),
        ("a.json.gz", b"plain", "gzipped"),
        ("b.jsonl", None, "no such file"),
        ("c.json", b'{\n"messages": [', "cut short"),
    ],
)
def test_unreadable_transcript_error_names_file_and_reason(tmp_path, name, data, reason):
    if data:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(SqueezrError, match=f"{name}.*{reason}"):
        run_replay(tmp_path / name)


def test_response_with_interleaved_results_counts_as_one_call(tmp_path):
    entries = build_claude_code_entries()
    for entry in (entries[1], entries[3]):
        entry["message"]["id"] = "msg_1"
    (session,) = read_sessions(write_jsonl(tmp_path / "a.jsonl", entries))
    assert len(session.calls) == 14
    assert len(session.calls[0].response) == 2
    assert len(session.calls[1].new_blocks) == 2


def test_numeric_fields_accept_strings_and_floats(tmp_path):
    response = {
        "type": "gemini",
        "content": "Done.",
        "tokens": {"input": 100.0, "output": "5", "thoughts": "2", "cached": 0},
    }
    sessions = read_sessions(
        write_jsonl(tmp_path / "a.jsonl", [{"type": "user", "content": "Go.", "timestamp": "4.5"}, response])
    )
    (call,) = sessions[0].calls
    assert call.timestamp == 4.5
    assert call.usage == Usage(uncached=100, output=7)
