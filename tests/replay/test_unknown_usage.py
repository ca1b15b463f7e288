"""A call whose logged usage has a missing, null or invalid count is estimated, and the report says so."""

import copy

import pytest

from tests.replay.test_transcripts import build_codex_entries, build_opencode_messages, build_script, read_sessions
from tests.support.transcripts import (
    build_claude_code_entries,
    make_usage,
    run_replay,
    run_replay_json,
    set_usages,
    write_jsonl,
)

MISSING = object()


# Each builder returns a transcript's entries, and the usage of its second call with the keys that it must have.
def build_codex_case():
    entries = build_codex_entries(["ok"], build_script("true"))
    usage = entries[-1]["payload"]["info"]["last_token_usage"]
    return entries, usage, list(usage)


def build_claude_code_case():
    usages = [make_usage(20_000, 100) for _ in range(15)]
    return set_usages(build_claude_code_entries(), usages), usages[1], ["input_tokens", "output_tokens"]


def build_opencode_case():
    messages = [copy.deepcopy(message) for message in build_opencode_messages()]
    return [{"info": {}, "messages": messages}], messages[2]["info"]["tokens"], ["input", "output", "cache"]


def build_gemini_case():
    usages = [{"input": 20_000, "output": 100, "cached": 15_000} for _ in range(2)]
    call = {"id": "c", "name": "run", "result": [{"functionResponse": {"response": {"output": "ok"}}}]}
    responses = [
        {"id": f"r{index}", "type": "gemini", "content": "Text.", "tokens": usage, "toolCalls": [call]}
        for index, usage in enumerate([*usages, usages[0]])
    ]
    return [{"id": "u", "type": "user", "content": "Go."}, *responses], usages[1], list(usages[1])


def build_generic_case():
    usages = [{"prompt": 20_000, "output": 100} for _ in range(2)]
    messages = [{"role": role, "content": "Text."} for role in ("user", "assistant") * 2]
    return [{"messages": messages, "usage": usages}], usages[1], list(usages[1])


@pytest.mark.parametrize(
    "build_case", [build_codex_case, build_claude_code_case, build_opencode_case, build_gemini_case, build_generic_case]
)
def test_only_the_usage_of_that_call_is_unknown(tmp_path, build_case):
    def read_calls(entries):
        return read_sessions(write_jsonl(tmp_path / "a.jsonl", entries))[0].calls

    entries, _, keys = build_case()
    expected = [(call.usage, len(call.new_blocks)) for call in read_calls(entries)]
    assert all(usage for usage, _ in expected)
    expected[1] = (None, expected[1][1])
    for key in keys:
        for value in (MISSING, None, "many", True, -1, [5]):
            entries, usage, _ = build_case()
            usage[key] = value
            if value is MISSING:
                del usage[key]
            assert [(call.usage, len(call.new_blocks)) for call in read_calls(entries)] == expected, (key, value)


def test_report_estimates_the_call_and_says_so(tmp_path):
    entries, usage, _ = build_codex_case()
    usage["input_tokens"] = None
    path = write_jsonl(tmp_path / "a.jsonl", entries)
    assert run_replay_json(path)["estimated_calls"] == 1
    assert "(1 call estimated)" in run_replay(path, "--mode", "normal")


def test_rewound_call_with_unknown_usage_is_not_free(tmp_path):
    entries, _, _ = build_claude_code_case()
    rewound_message = entries[1]["message"] | {"id": "rewound", "usage": {"input_tokens": None}}
    recorded_usd = run_replay_json(write_jsonl(tmp_path / "a.jsonl", entries))["direct_usd"]
    entries.insert(1, entries[1] | {"uuid": "rewound", "message": rewound_message})
    report = run_replay_json(write_jsonl(tmp_path / "a.jsonl", entries))
    assert report["estimated_calls"] == 1
    assert report["direct_usd"] == pytest.approx(recorded_usd * 16 / 15, abs=0.0002)
