"""Conversations, search, plan quota and unused definitions, through the ASGI app over a real store."""

import json
import time

import pytest
from msgspec.structs import replace
from starlette.testclient import TestClient

from squeezr_addons.accounting.conversations import index_old_records, label_call
from squeezr_addons.accounting.models import Origin
from squeezr_addons.accounting.usage_store import BlockChange
from squeezr_addons.addons.stats import parse_quota
from squeezr_addons.conversation.models import Rewrite, encode_struct
from squeezr_addons.service.runtime import get_control_token
from squeezr_addons.services import Services
from squeezr_addons.web import reports, usage_endpoints
from squeezr_addons.web.app import build_app
from tests.support.chat import make_tool
from tests.support.metered import HOUR, FakeClock, MeteredChat
from tests.support.records import build_record
from tests.support.stored_data import read_stored_bytes

SECRET = "ghp_" + "a1B2c3D4e5" * 4


@pytest.fixture
def chat(home):
    chat = MeteredChat(home, thinking=True, clock=FakeClock(time.time()))
    chat.origin = Origin("Claude Code", "/srv/client-a/api", session="session-1")
    return chat


@pytest.fixture
def client(home, chat):
    services = Services(home)
    services.store = chat.store
    headers = {"authorization": f"Bearer {get_control_token(home)}"}
    return TestClient(build_app(services, None), base_url="http://127.0.0.1/squeezr/", headers=headers)


def get_json(client, path, **query):
    return client.get(path, params=query).raise_for_status().json()


def test_every_route_needs_the_token(client):
    del client.headers["authorization"]
    for route in usage_endpoints.ROUTES:
        path = route.path.removeprefix("/squeezr/").replace("{id}", "1")
        assert client.request("POST" if "POST" in route.methods else "GET", path).status_code == 401


def test_conversation_has_cost_compaction_countdown_and_subagent(client, chat):
    chat.add_user_turn()
    chat.add_long_turn()
    chat.advance_clock(2 * HOUR)
    chat.run_small_calls(1)
    subagent = chat.fork_conversation()
    subagent.messages = [{"role": "user", "content": "Search."}]
    subagent.origin = replace(chat.origin, is_subagent=True)
    subagent.run_small_calls(2)

    (row,) = get_json(client, "conversations")["conversations"]
    assert (row["title"], row["project"]) == ("Fix the bug.", "api")
    assert [member["title"] for member in row["subagents"]] == ["Search."]
    assert row["totals_with_subagents"]["cost_usd"] == pytest.approx(chat.proxied_meter.usd)
    assert row["cache"]["seconds_left"] == pytest.approx(row["cache"]["ttl_seconds"] - 15)
    assert row["cache"]["cold_usd"] > 10 * row["cache"]["warm_usd"]
    detail = get_json(client, f"conversations/{row['id']}")
    assert len(detail["calls"]) == row["totals"]["requests"] == 18
    assert detail["calls"][-1]["outcomes"] == ["miss", "compaction"]
    compaction_path = f"requests/{detail['compactions'][0]['request']}/compaction"
    assert "module0.py" in get_json(client, compaction_path)["indexes"][0]["text"]

    chat.store.retention.purge_conversations()
    assert get_json(client, compaction_path)["indexes"] == []
    assert get_json(client, "conversations")["conversations"][0]["title"] is None


def test_compaction_switch_survives_reset(client, chat):
    chat.add_user_turn()
    path = f"conversations/{chat.record.conversation}/compaction"
    assert client.post(path, json={"enabled": "no"}).status_code == 400
    assert client.post(path, json={"enabled": False}).json() == {"enabled": False}
    chat.run_small_calls(2)
    chat.recorder.usage_store.reset_statistics()
    chat.run_small_calls(1)
    assert chat.record.id == 4
    assert get_json(client, "conversations")["conversations"][0]["compaction_enabled"] is False


def test_search_filters_and_masks_credentials(client, chat, home):
    chat.add_tool_call("Bash", {"command": f"TOKEN={SECRET} pytest Größe_100%"}, "ok")
    chat.read_files("alpha", lines=150)
    chat.run_small_calls(1)
    chat.recorder.usage_store.add_record(replace(build_record(chat.clock()), origin=Origin("", "/srv/client-b/api")))

    def find_ids(**query):
        return [row["id"] for row in get_json(client, "search", **query)["requests"]]

    assert find_ids(q="GRÖSSE_100% pytest") == find_ids(q="%") == find_ids(tool="Bash") == [2]
    assert find_ids(outcome="compressed") == find_ids(q="alpha.py") == [3]
    assert find_ids(project="client-b/api") == [4]
    assert find_ids(conversation=chat.record.conversation, before=3) == [2, 1]
    assert find_ids(q="' OR 1=1 --") == find_ids(tool="Bas") == find_ids(project="api") == []
    assert get_json(client, "search/filters") == {
        "projects": ["client-a/api", "client-b/api"],
        "tools": ["Bash", "Read"],
    }
    assert get_json(client, "requests/3")["blocks"] == [{"tool": "Read", "label": "/src/alpha.py"}]
    assert client.get("search", params={"outcome": "other"}).status_code == 400
    assert "pytest" in get_json(client, "search", tool="Bash")["requests"][0]["blocks"][0]["label"]
    assert SECRET.lower().encode() not in read_stored_bytes(home).lower()


def test_records_of_format_1_join_conversations_once(client, chat):
    for _ in range(2):
        chat.store.records.add_record(encode_struct(build_record(chat.clock())), b"key")
    for _ in range(2):
        index_old_records(chat.store)
    (row,) = get_json(client, "conversations")["conversations"]
    assert row["totals"]["cost_usd"] == 3
    assert len(get_json(client, "search", conversation=row["id"])["requests"]) == 2


def test_quota_saving_is_a_share_of_the_window(client, chat):
    prefix = "anthropic-ratelimit-unified-5h"
    for utilization in ("0.10", "0.16"):
        headers = {f"{prefix}-utilization": utilization, f"{prefix}-reset": str(chat.clock() + HOUR)}
        chat.recorder.usage_store.update_quota(build_record(chat.clock()), parse_quota(headers))
    (window,) = get_json(client, "quota")["quota"]
    assert window["window"] == "5-hour"
    assert (window["used_pct"], window["saved_pct"]) == pytest.approx((16, 2))
    chat.advance_clock(2 * HOUR)
    assert get_json(client, "quota")["quota"] == []


def test_codex_quota_is_parsed_from_headers_and_events():
    headers = {"x-codex-primary-used-percent": "12.5", "x-codex-primary-window-minutes": "300"}
    windows = parse_quota(headers, {"secondary": {"used_percent": 40, "window_minutes": 10_080, "reset_at": 5}})
    assert {name: window.used_pct for name, window in windows.items()} == {"5-hour": 12.5, "weekly": 40}
    assert parse_quota(headers | {"x-codex-primary-used-percent": "nan"}, ["invalid"]) == {}


def test_unused_definitions_have_cost_and_remedy(client, chat):
    chat.fields["tools"] += [make_tool(name) for name in ("mcp__jira__a", "mcp__jira__b", "mcp__db__a", "Skill")]
    chat.fields["system"] = (
        "The following skills are available for use with the Skill tool:\n\n- pdf: PDFs\n- xl: Sheets"
    )
    chat.add_tool_call("mcp__db__a", {}, "ok")
    chat.add_tool_call("Skill", {"skill": "xl"}, "ok")
    chat.run_small_calls(18)
    unused = get_json(client, "unused")["unused"]
    assert [(row["kind"], row["name"]) for row in unused] == [
        ("MCP server", "jira"),
        ("tool", "Read"),
        ("skill", "pdf"),
    ]
    assert unused[0]["monthly_usd"] == pytest.approx(30 * unused[0]["tokens"] * (3.75 + 19 * 0.3) / 1e6)
    assert json.dumps("jira") in unused[0]["remedy"]


def test_long_original_keeps_every_line_that_was_sent():
    received = "\n".join(
        [*(f"tests/test_a.py::test_{number} PASSED {' ' * 40}" for number in range(5000)), "5000 passed"]
    )
    change = reports._serialize_change(BlockChange("Bash", {}, (), received, "5000 passed"))
    assert change["cut"]
    assert change["received"].endswith("\n5000 passed")
    assert "[4,960 more removed lines are not shown]" in change["received"]


def test_hook_result_has_its_text_and_command(client, chat):
    chat.store.originals.put_texts({"1": "long output"})
    label = label_call("Bash", {"command": "pytest -v"})
    label.rewrite = Rewrite(("short",), ("1",), tool="Bash")
    chat.recorder.usage_store.record_result("hook", chat.origin, "Bash", 100, {"formatters": 90}, label=label)
    (change,) = get_json(client, "requests/1/changes")["changes"]
    assert (change["label"], change["received"], change["sent"]) == ("pytest -v", "long output", "short")


def test_compaction_switch_stops_new_compactions(client, chat):
    chat.add_long_turn()
    client.post(f"conversations/{chat.record.conversation}/compaction", json={"enabled": False}).raise_for_status()
    chat.advance_clock(2 * HOUR)
    chat.run_small_calls(1)
    assert chat.record.compaction is None


@pytest.mark.parametrize("has_thinking", [True, False])
def test_conversations_with_same_first_request_have_separate_switches(client, chat, has_thinking):
    chat.thinking = has_thinking
    other_chat = chat.fork_conversation()
    other_chat.origin = replace(chat.origin, session="session-2")
    for member in (chat, other_chat):
        member.add_user_turn()
    client.post(f"conversations/{chat.record.conversation}/compaction", json={"enabled": False}).raise_for_status()
    for member in (other_chat, chat):
        member.add_long_turn()
    chat.advance_clock(2 * HOUR)
    for member in (other_chat, chat):
        member.run_small_calls(1)

    assert chat.record.compaction is None
    assert other_chat.record.compaction is not None
    assert [row["compaction_enabled"] for row in get_json(client, "conversations")["conversations"]] == [False, True]


@pytest.mark.parametrize(
    ("project_config", "overrides", "expected_reason"),
    [
        ("", {}, None),
        ("", {"mode": "lossless"}, "lossless mode"),
        ("", {"bypass": True}, "bypass"),
        ("compress_conversation = false", {}, "compress_conversation = false"),
    ],
)
def test_conversation_names_setting_that_turns_compaction_off(
    client, chat, tmp_path, project_config, overrides, expected_reason
):
    chat.origin = replace(chat.origin, project=str(tmp_path))
    chat.add_user_turn()
    (tmp_path / ".squeezr.toml").write_text(f"[compression]\n{project_config}")
    if overrides:
        client.post("config", json=overrides).raise_for_status()
    (row,) = get_json(client, "conversations")["conversations"]
    assert row["compaction_off_reason"] == expected_reason
    assert get_json(client, f"conversations/{row['id']}")["compaction_off_reason"] == expected_reason


def test_metrics_omit_dollars_of_unpriced_calls(client, chat):
    chat.fields["model"] = "house-model"
    chat.add_user_turn()
    metrics = client.get("metrics").text
    assert 'squeezr_requests_total{model="house-model"} 1.0' in metrics
    assert "squeezr_net_usd" not in metrics
    assert "squeezr_cost_usd_total{" not in metrics
