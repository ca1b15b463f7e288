import json

import pytest

from squeezr_addons.compression import text_scan
from tests.support.gateway import make_scripted_server, write_tool_definitions


@pytest.fixture
def server(tmp_path):
    return make_scripted_server(**write_tool_definitions(tmp_path / "tools.json", 196))


def test_lazy_list_is_short_and_constant(open_gateway, server):
    gateway = open_gateway(server)
    all_tools = open_gateway(server, lazy_above=1000).list_tools()
    lazy_tools = gateway.list_tools()
    assert [tool["name"] for tool in lazy_tools] == [
        "squeezr_expand",
        "search_tools",
        "call_tool",
        "release_capabilities",
    ]
    assert len(all_tools) == 201
    assert text_scan.count_tokens(json.dumps(lazy_tools)) * 10 < text_scan.count_tokens(json.dumps(all_tools))
    definition = json.loads(gateway.call_tool_for_text("search_tools", query="archiving old invoices").split("\n")[0])
    assert definition == next(tool for tool in all_tools if tool["name"] == "archive_invoice")
    assert gateway.call_tool_for_text("call_tool", name="archive_invoice", arguments={"workspace": "a"}) == "1"
    assert gateway.call_tool_for_text("archive_invoice") == "2"
    assert gateway.list_tools() == lazy_tools
    assert not any("method" in message for message in gateway.received_messages)


def test_schema_is_returned_once_unless_released_or_named(open_gateway, server):
    gateway = open_gateway(server)
    assert "inputSchema" in gateway.call_tool_for_text("search_tools", query="export a report")
    assert "inputSchema" not in gateway.call_tool_for_text("search_tools", query="export a report")
    assert json.loads(gateway.call_tool_for_text("search_tools", query="export_report"))["name"] == "export_report"
    assert gateway.call_tool_for_text("release_capabilities", domain="other") == "Released 0 tools; 5 still loaded."
    assert gateway.call_tool_for_text("release_capabilities", domain="one") == "Released 5 tools; 0 still loaded."
    assert "inputSchema" in gateway.call_tool_for_text("search_tools", query="export a report")
    assert "count_alert" in gateway.call_tool_for_text("search_tools", query="zebra")


def test_announced_tools_are_added_to_and_removed_from_the_list(open_gateway, server):
    gateway = open_gateway(server, announce_tools=True)
    assert gateway.initialize_response["result"]["capabilities"]["tools"]["listChanged"]
    gateway.call_tool_for_text("search_tools", query="export_report")
    assert gateway.list_tools()[-1]["name"] == "export_report"
    gateway.call_tool_for_text("release_capabilities")
    assert len(gateway.list_tools()) == 4
    assert [message["method"] for message in gateway.received_messages if "method" in message] == [
        "notifications/tools/list_changed"
    ] * 2


def test_call_tool_is_subject_to_the_policy(open_gateway, server):
    gateway = open_gateway(server)
    assert "blocks this call" in gateway.call_tool_for_text(
        "call_tool", name="run_command", arguments={"command": "rm -rf x"}
    )
    assert gateway.call_tool("call_tool", name=7)["error"]["code"] == -32602


def test_upstream_tool_with_a_builtin_name_is_qualified(open_gateway, tmp_path):
    (tmp_path / "tools.json").write_text('[{"name": "search_tools", "inputSchema": {}}]')
    assert (
        open_gateway(make_scripted_server(TOOLS=str(tmp_path / "tools.json"))).call_tool_for_text("one__search_tools")
        == "1"
    )
