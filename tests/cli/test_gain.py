import json
import time

import pytest
from typer.testing import CliRunner

from squeezr_addons.cli.main import app
from tests.support.metered import FakeClock, MeteredChat
from tests.support.model import is_extension_of


def run_gain(*arguments):
    result = CliRunner().invoke(app, ["gain", *arguments], catch_exceptions=False, env={"COLUMNS": "120"})
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def recorded_chat(home):
    chat = MeteredChat(home, clock=FakeClock(time.time() - 3600), thinking=True)
    chat.read_files("alpha", "alpha", "beta", lines=400)
    chat.advance_clock(400)
    chat.add_tool_call("\x1b[2J[red]tool[/]", {}, "same line again and again\n" * 200)
    chat.run_small_calls(1)
    return chat


def test_gain_without_records_suggests_next_command():
    assert "squeezr replay" in run_gain()
    assert json.loads(run_gain("--json"))["all"]["totals"]["requests"] == 0


def test_gain_table_matches_json(recorded_chat):
    totals = json.loads(run_gain("--json"))["all"]["totals"]
    output = run_gain()
    assert totals["net_usd"] == pytest.approx(
        recorded_chat.direct_meter.usd - recorded_chat.proxied_meter.usd, rel=0.02
    )
    row = next(line for line in output.splitlines() if "All time" in line).split()
    assert row[3] == f"{totals['tokens_saved']:,}"
    assert row[-1] == f"{totals['net_pct']:.1f}%"
    assert "idle expiry" in output
    assert "Cache hit rate" in output


def test_gain_details_escape_names(recorded_chat):
    output = run_gain("--details", "--session")
    assert "\\x1b[2J[red]tool[/]" in output
    assert "\x1b" not in output
    assert "shop" in output


def test_gain_reset_preserves_rewrite_log(recorded_chat):
    run_gain("--reset")
    assert json.loads(run_gain("--json"))["all"]["totals"]["requests"] == 0
    previous_request = recorded_chat.sent[-1]
    recorded_chat.restart_engine()
    recorded_chat.run_small_calls(1)
    assert is_extension_of(recorded_chat.sent[-1], previous_request)
    assert recorded_chat.get_summary().totals.requests == 1
