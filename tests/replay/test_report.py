import pytest
from typer.testing import CliRunner

from squeezr_addons.cli.main import app
from squeezr_addons.errors import SqueezrError
from tests.support.chat import make_source_lines, number_lines
from tests.support.model import make_text_block, make_tool_call
from tests.support.transcripts import (
    build_claude_code_entries,
    build_entries,
    format_timestamp,
    make_tool_result,
    make_usage,
    run_replay,
    run_replay_json,
    set_usages,
    write_jsonl,
)

DAY = 86_400


def build_long_session(last_text="Done.", pause_seconds=600):
    """Return one turn of large reads with signed thinking, then a pause and a second turn."""
    messages = [("user", "Read the modules.", 0)]
    for index in range(24):
        thinking = {"type": "thinking", "thinking": "", "signature": f"s{index}"}
        call = make_tool_call(f"t{index}", "Read", file_path=f"/src/module{index}.py")
        content = number_lines(make_source_lines(230, f"module{index}"))
        messages += [("assistant", [thinking, call], index), ("user", [make_tool_result(f"t{index}", content)], index)]
    messages += [
        ("assistant", [make_text_block("I have read them.")], 30),
        ("user", "Go on.", 30 + pause_seconds),
        ("assistant", [make_text_block(last_text)], 31 + pause_seconds),
    ]
    return build_entries(messages)


@pytest.mark.parametrize(
    ("usages", "expected_usd"),
    [
        ([make_usage(0, 100_000)] + [make_usage(100_000, 0)] * 14, 0.375 + 14 * 0.03),
        ([make_usage(0, 100_000)] * 15, 15 * 0.375),
        ([make_usage(0, 100_000, speed="fast")] * 15, 2 * 15 * 0.375 + 15 * 0.00153),
        ([make_usage(0, 100_000)] + [make_usage(20_000, 1000)] * 14, 0.375 + 14 * (0.006 + 0.00375)),
        ([make_usage(0, 100_000, cache_creation={"ephemeral_1h_input_tokens": 100_000})] * 15, 15 * 0.6),
    ],
)
def test_direct_bill_follows_recorded_usage(tmp_path, usages, expected_usd):
    report = run_replay_json(write_jsonl(tmp_path / "a.jsonl", set_usages(build_claude_code_entries(), usages)))
    assert report["direct_usd"] == pytest.approx(expected_usd + 15 * (10 * 3 + 100 * 15) / 1e6, abs=0.0001)
    assert report["estimated_calls"] == 0
    assert report["with_squeezr_usd"] == pytest.approx(report["direct_usd"] - report["net_saved_usd"], abs=0.0002)


def test_recorded_misses_price_saved_tokens_as_cache_writes(tmp_path):
    entries = set_usages(build_claude_code_entries(), [make_usage(0, 100_000)] * 15)
    report = run_replay_json(write_jsonl(tmp_path / "a.jsonl", entries))
    assert report["tokens_saved"] > 10_000
    assert report["net_saved_usd"] == pytest.approx(report["tokens_saved"] * 3.75 / 1e6, abs=0.0002)


def test_rewound_response_is_billed_without_saving(tmp_path):
    entries = set_usages(build_claude_code_entries(), [make_usage(50_000, 0)] * 15)
    baseline = run_replay_json(write_jsonl(tmp_path / "a.jsonl", entries))
    message = entries[3]["message"] | {"id": "msg_rewound", "usage": make_usage(0, 100_000)}
    rewound = entries[3] | {"uuid": "x", "message": message}
    report = run_replay_json(write_jsonl(tmp_path / "a.jsonl", [*entries[:3], rewound, *entries[3:]]))
    assert report["direct_usd"] == pytest.approx(baseline["direct_usd"] + 0.37653, abs=0.0002)
    assert report["net_saved_usd"] == baseline["net_saved_usd"]


def test_compaction_is_charged_for_rereading_and_for_used_text(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", build_long_session())
    baseline = run_replay_json(path)
    assert baseline["compactions"] == baseline["folds"] == 1
    assert baseline["missed_calls"] == 0
    assert baseline["by_technique"]["compaction"]["tokens"] > 30_000
    assert baseline["by_technique"]["reading again after compaction"]["usd"] < -6000 * 3.75 / 1e6
    report = run_replay_json(write_jsonl(path, build_long_session("Look at module3_117.")))
    assert report["missed_calls"] == 1
    assert report["by_technique"]["expands"]["usd"] < 0


@pytest.mark.parametrize("option", ["--no-compaction", "--no-fold"])
def test_option_turns_compaction_off(option):
    report = run_replay_json("--sample", option)
    assert report["compactions"] == 0
    assert "compaction" not in report["by_technique"]


def test_pauses_of_earlier_sessions_select_long_ttl(tmp_path):
    def write_session(day, pause_seconds, **fields):
        entries = build_claude_code_entries(start_seconds=day * DAY, pause_seconds=pause_seconds, **fields)
        return write_jsonl(tmp_path / f"{day}.jsonl", entries)

    for day in range(9):
        write_session(day, 600, cwd="/srv/shop")
    last_path = write_session(9, 600, cwd="/srv/last")
    write_session(10, 600, cwd="/srv/headless", entrypoint="sdk-cli")
    alone = run_replay_json(last_path)
    projects = run_replay_json(tmp_path)["by_project"]
    assert projects["/srv/last"]["by_technique"]["cache TTL"]["usd"] > 0
    assert projects["/srv/last"]["net_saved_usd"] > alone["net_saved_usd"]
    assert projects["/srv/headless"]["net_saved_usd"] == alone["net_saved_usd"]


def test_subscription_keeps_client_ttl(tmp_path):
    route = {"type": "api-request-route", "credential": "login"}
    path = write_jsonl(tmp_path / "a.jsonl", [route, *build_claude_code_entries(pause_seconds=600)])
    report = run_replay_json(path)
    assert {bill["net_saved_usd"] for bill in report["what_if"].values()} == {report["net_saved_usd"]}
    assert "API-equivalent" in run_replay(path, "--mode", "normal")


def test_keepalive_scenario_matches_keep_warm_option(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", build_claude_code_entries(pause_seconds=600))
    report = run_replay_json(path)
    keepalive_report = run_replay_json(path, "--keep-warm")
    assert report["what_if"]["keep_warm"]["net_bill_saved_pct"] == keepalive_report["net_bill_saved_pct"]
    assert report["net_bill_saved_pct"] < keepalive_report["net_bill_saved_pct"]
    assert keepalive_report["net_bill_saved_pct"] < keepalive_report["net_bill_saved_pct_if_closed"]
    assert "keep_warm.enabled" in run_replay(path)


def test_since_and_project_select_calls(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", build_claude_code_entries(cwd="/srv/a/api", pause_seconds=2 * DAY))
    write_jsonl(tmp_path / "b.jsonl", build_claude_code_entries(cwd="/srv/b/api", start_seconds=9 * DAY))
    report = run_replay_json(tmp_path)
    assert list(report["by_project"]) == ["/srv/a/api", "/srv/b/api"]
    assert report["monthly_saved_usd"] == pytest.approx(report["net_saved_usd"] * 3, abs=0.01)
    assert run_replay_json(tmp_path, "--since", format_timestamp(DAY))["calls"] == 5 + 15
    assert run_replay_json(tmp_path, "--project", "api")["calls"] == 30
    assert list(run_replay_json(tmp_path, "--project", "b/api")["by_project"]) == ["/srv/b/api"]
    assert list(run_replay_json(tmp_path, "--project", "/srv/a")["by_project"]) == ["/srv/a/api"]
    with pytest.raises(SqueezrError, match="no model call matches"):
        run_replay(tmp_path, "--project", "other")


def test_since_accepts_duration_and_rejects_other_text(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", build_claude_code_entries(start_seconds=-800 * DAY))
    assert run_replay_json(path, "--since", "2000w")["calls"] == 15
    with pytest.raises(SqueezrError, match="no model call matches"):
        run_replay(path, "--since", "7d")
    result = CliRunner().invoke(app, ["replay", str(path), "--since", "01/02/2027"])
    assert result.exit_code == 2
    assert "2027-01-31" in result.output


def test_report_shows_bills_projects_projection_and_next_command(tmp_path):
    for day, project in enumerate(["/srv/[bold]shop\x1b[2J", "/srv/blog"]):
        entries = build_claude_code_entries(cwd=project, start_seconds=3 * day * DAY)
        write_jsonl(tmp_path / f"{day}.jsonl", set_usages(entries, [make_usage(0, 100_000)] * 15))
    output = run_replay(tmp_path)
    assert "As recorded:     $11.30" in output
    assert "Per month:       about $" in output
    assert "/srv/[bold]shop\\x1b[2J" in output
    assert output.endswith("Next: `squeezr run -- claude` starts a session through Squeezr.\n")


def test_calls_copied_by_fork_are_billed_once(tmp_path):
    first = build_claude_code_entries()
    fork = build_claude_code_entries(last_block=make_text_block("Done another way."))
    single_report = run_replay_json(write_jsonl(tmp_path / "a.jsonl", first))
    write_jsonl(tmp_path / "part.jsonl", first[:10])
    write_jsonl(tmp_path / "same.jsonl", first)
    assert run_replay_json(tmp_path)["direct_usd"] == pytest.approx(single_report["direct_usd"], abs=0.0002)
    write_jsonl(tmp_path / "fork.jsonl", fork)
    combined_report = run_replay_json(tmp_path)
    assert combined_report["calls"] == single_report["calls"] + 1
    assert combined_report["direct_usd"] < 1.1 * single_report["direct_usd"]


def test_sessions_with_same_first_messages_are_billed_separately(tmp_path):
    def build_session(start_seconds, *contents):
        return [
            {
                "type": role,
                "timestamp": format_timestamp(start_seconds + index),
                "message": {"role": role, "content": content},
            }
            for index, (role, content) in enumerate(zip(["user", "assistant"] * 2, contents, strict=False))
        ]

    write_jsonl(tmp_path / "monday.jsonl", build_session(0, "Say OK.", "OK"))
    write_jsonl(tmp_path / "tuesday.jsonl", build_session(86_400, "Say OK.", "OK"))
    assert run_replay_json(tmp_path)["sessions"] == 2
    assert run_replay_json(tmp_path)["calls"] == 2
    # A call id identifies a copy, regardless of its timestamps.
    for start in (100, 200):
        write_jsonl(
            tmp_path / f"{start}.jsonl",
            build_session(start, "Hello.", "Hello.", "Look.", [make_tool_call("t1", "Read")]),
        )
    assert run_replay_json(tmp_path)["calls"] == 4


def test_unknown_model_reports_tokens_without_cost(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", build_claude_code_entries(model="house-model"))
    assert run_replay_json(path)["net_bill_saved_pct"] is None
    assert run_replay_json(path)["direct_usd"] is None
    assert run_replay_json(path)["tokens_saved"] > 0
    output = run_replay(path)
    assert "$" not in output
    assert "house-model" in output
    assert run_replay_json(path, "--model", "claude-opus-5")["net_bill_saved_pct"] > 0


def test_sample_shows_compaction_and_creates_no_store(home):
    report = run_replay_json("--sample")
    assert report["compactions"] == 1
    assert report["by_technique"]["compaction"]["usd"] > 0
    assert report["monthly_saved_usd"] is None
    assert "+[squeezr: index of " in run_replay("--sample", "--diff")
    assert not (home / "squeezr.db").exists()


def test_diff_shows_rewritten_blocks(tmp_path):
    entries = build_claude_code_entries()
    entries[2]["message"]["content"][0]["content"] += "\n81\t\x1b[2Jclear"
    output = run_replay(write_jsonl(tmp_path / "a.jsonl", entries), "--diff")
    assert "--- a.jsonl, call 3: read of /a.py" in output
    assert "\n+[squeezr: lines 1-80 are" in output
    assert "\\x1b[2Jclear" in output
    assert "\x1b" not in output
