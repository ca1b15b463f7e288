import json

from squeezr_addons.accounting.models import Period
from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.gateway.catalog import qualify_name
from squeezr_addons.gateway.jsonrpc import CAPABILITIES_KEY, VERSION_KEY
from tests.support.gateway import get_response_text, make_scripted_server

STATELESS_META = {VERSION_KEY: "2026-07-28", CAPABILITIES_KEY: {}}


def test_unknown_fields_and_exact_values_are_relayed_both_ways(open_gateway):
    gateway = open_gateway()
    result = '{"content":[],"big":123456789012345678901234567890,"exact":1.10,"lone":"\\ud800"}'
    arguments = f'{{"action":"raw","n":0.10000000000000000001,"result":{json.dumps(result)}}}'
    gateway.send_message(
        f'{{"jsonrpc":"2.0","id":"a","method":"tools/call","params":{{"name":"do","x":1,"arguments":{arguments}}}}}'
    )
    assert gateway.wait_for_response("a")["x-outer"] == 1
    assert result.encode() in gateway.received_lines[-1]
    assert f'"x":1,"arguments":{arguments}' in json.loads(gateway.call_tool_for_text("do", action="history"))[-2]
    assert gateway.list_tools()[3]["x-unknown"] == [1]
    assert gateway.initialize_response["result"]["serverInfo"]["name"] == "one"


def test_notifications_are_forwarded_without_a_response(open_gateway):
    gateway = open_gateway()
    for method in ("initialized", "roots/list_changed", "cancelled"):
        gateway.send_message({"method": f"notifications/{method}"})
    upstream_messages = [
        json.loads(line)["method"] for line in json.loads(gateway.call_tool_for_text("do", action="history"))
    ]
    assert upstream_messages[:3] == ["initialize", "notifications/initialized", "notifications/roots/list_changed"]
    assert len(gateway.received_messages) == 2


def test_colliding_names_are_qualified(open_gateway):
    gateway = open_gateway(make_scripted_server("one"), make_scripted_server("two"))
    names = [tool["name"] for tool in gateway.list_tools()]
    assert {"one__do", "two__do", "only_one", "only_two", "squeezr_expand"} <= set(names)
    assert [gateway.call_tool_for_text(name) for name in ("one__do", "one__do", "two__do")] == ["1", "2", "1"]
    assert '"name":"do"' in json.loads(gateway.call_tool_for_text("two__do", action="history"))[-1]
    assert gateway.send_request("prompts/get", name="two__greet")["result"]["description"] == "greet of two"
    assert "no server has the tool 'do'" in gateway.call_tool("do")["error"]["message"]


def test_qualified_names_are_valid_for_model_apis():
    assert qualify_name("my server.2", "x") == "my_server_2__x"
    long_names = {qualify_name("server", "x" * 70 + suffix) for suffix in "ab"}
    assert [len(name) for name in long_names] == [64, 64]


def test_resources_are_paginated_and_read_from_their_server(open_gateway):
    gateway = open_gateway(make_scripted_server("one"), make_scripted_server("two"))
    assert gateway.send_request("resources/read", uri="two://unlisted")["result"]["contents"][0]["text"].startswith(
        "two"
    )
    first_page = gateway.send_request("resources/list")["result"]
    second_page = gateway.send_request("resources/list", cursor=first_page["nextCursor"])["result"]
    uris = [resource["uri"] for resource in first_page["resources"] + second_page["resources"]]
    assert sorted(uris) == [f"{name}://{index}" for name in ("one", "two") for index in range(3)]
    assert "nextCursor" not in second_page
    assert gateway.send_request("resources/list", cursor="?")["error"]["code"] == -32602
    assert gateway.send_request("no/such")["error"]["code"] == -32601


def test_progress_is_forwarded_and_resets_the_timeout(open_gateway):
    gateway = open_gateway(timeout_seconds=2)
    arguments = {"action": "progress", "steps": 12, "pause": 0.2}
    response = gateway.send_request("tools/call", name="do", arguments=arguments, _meta={"progressToken": "p"})
    assert get_response_text(response) == "1"
    assert [message["params"] for message in gateway.received_messages[1:-1]] == [
        {"progressToken": "p", "progress": index} for index in range(12)
    ]


def test_cancelled_call_is_cancelled_upstream_and_gets_no_response(open_gateway):
    gateway = open_gateway()
    gateway.list_tools()
    request_id = gateway.start_request("tools/call", name="do", arguments={"action": "ignore"})
    gateway.call_tool_for_text("do")
    gateway.send_message({"method": "notifications/cancelled", "params": {"requestId": request_id}})
    gateway.call_tool_for_text("do")
    upstream_messages = [json.loads(line) for line in json.loads(gateway.call_tool_for_text("do", action="history"))]
    call_request = next(message for message in upstream_messages if message["method"] == "tools/call")
    assert [message["params"] for message in upstream_messages if message["method"] == "notifications/cancelled"] == [
        {"requestId": call_request["id"]}
    ]
    assert request_id not in [message.get("id") for message in gateway.received_messages]


def test_requests_of_two_servers_may_share_an_id(open_gateway):
    gateway = open_gateway(make_scripted_server("one"), make_scripted_server("two"))
    gateway.list_tools()
    request_ids = {
        name: gateway.start_request("tools/call", name=f"{name}__do", arguments={"action": "elicit"})
        for name in ("one", "two")
    }
    gateway.wait_until(lambda: sum("method" in message for message in gateway.received_messages) == 2)
    for request in [message for message in gateway.received_messages if "method" in message]:
        gateway.send_message({"id": request["id"], "result": {"for": request["params"]["message"]}})
    for name, request_id in request_ids.items():
        assert json.loads(get_response_text(gateway.wait_for_response(request_id))) == {
            "jsonrpc": "2.0",
            "id": 1,
            "result": {"for": name},
        }


def test_stateless_client_falls_back_or_is_bridged_to_a_handshake_server(open_gateway):
    gateway = open_gateway()
    assert gateway.send_request("server/discover", _meta=STATELESS_META)["error"]["code"] == -32601
    result = gateway.send_request("tools/call", name="do", arguments={"action": "history"}, _meta=STATELESS_META)[
        "result"
    ]
    assert result["resultType"] == "complete"
    assert VERSION_KEY not in result["content"][0]["text"]
    assert gateway.send_request("tools/list", _meta=STATELESS_META)["result"]["ttlMs"] == 0
    error = gateway.send_request("tools/list", _meta=STATELESS_META | {VERSION_KEY: "2099-01-01"})["error"]
    assert (error["code"], error["data"]["supported"]) == (-32022, ["2026-07-28"])


def test_tokens_are_tracked_by_client_and_expand_reduces_savings(open_gateway):
    gateway = open_gateway()
    log = "".join(f"2027-01-02 10:00:00 INFO served request {index} in 3 ms\n" for index in range(900))
    original_id = gateway.call_tool_for_text("do", response={"content": [{"type": "text", "text": log}]}).split(
        "; id "
    )[1][:15]
    gateway.close_session()
    totals = UsageStatistics(gateway.services.store).get_summary(Period()).by_client["tester"]
    assert totals.results == 1
    assert totals.tokens_saved > 15_000 > 1000 > totals.tokens_after
    assert gateway.call_tool_for_text("squeezr_expand", id=original_id, lines="500").endswith("request 499 in 3 ms")
    gateway.close_session()
    assert (
        UsageStatistics(gateway.services.store).get_summary(Period()).by_client["tester"].tokens_saved
        < totals.tokens_saved
    )
