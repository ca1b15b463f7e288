import json

import anyio
import httpx2
import pytest
from mcp import Client, StdioServerParameters

from squeezr_addons.accounting.models import Period
from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.compression import text_scan
from squeezr_addons.compression.markers import IMAGE_MARKER
from squeezr_addons.mcp_server import ToolContext, build_server
from squeezr_addons.service.runtime import get_control_token
from squeezr_addons.store.store import Store
from squeezr_addons.store.tables import Route
from tests.support.chat import Chat, make_source_lines, number_lines
from tests.support.model import make_text_block, make_tool_call
from tests.support.proxy import SQUEEZR, wait_until


def run_in_session(server, send_request):
    async def run_session():
        async with Client(server) as client:
            return await send_request(client)

    return anyio.run(run_session)


def list_tools(server):
    return run_in_session(server, lambda client: client.list_tools()).tools


def call_tool(server, name, **arguments):
    return run_in_session(server, lambda client: client.call_tool(f"squeezr_{name}", arguments))


@pytest.fixture
def server(home):
    return build_server(ToolContext(home, Store(home)))


def test_tool_definitions_are_short_and_marked_read_only_correctly(server):
    tools = list_tools(server)
    assert len(tools) == 11
    read_only_names = {tool.name.removeprefix("squeezr_") for tool in tools if tool.annotations}
    assert read_only_names == {"expand", "status", "stats", "config", "habits"}
    assert (
        text_scan.count_tokens(json.dumps([[tool.name, tool.description, tool.input_schema] for tool in tools])) < 500
    )


def test_expand_only_server_lists_only_expand(home):
    server_parameters = StdioServerParameters(
        command=SQUEEZR, args=["mcp", "stdio", "--expand-only"], env={"SQUEEZR_HOME": str(home)}
    )
    assert [tool.name for tool in list_tools(server_parameters)] == ["squeezr_expand"]


def test_expand_returns_an_image_block(server, home):
    Store(home).originals.put_texts({"7": f"{IMAGE_MARKER}data:image/png;base64,AAAA"})
    heading, image = call_tool(server, "expand", id="7").content
    assert heading.text == "[squeezr: original 7]"
    assert (image.type, image.mime_type, image.data) == ("image", "image/png", "AAAA")


def test_expanded_image_is_not_treated_as_an_error(server, home):
    Store(home).originals.put_texts({"7": f"{IMAGE_MARKER}data:image/png;base64,AAAA"})
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    content = [
        make_text_block(part.text) if part.type == "text" else image
        for part in call_tool(server, "expand", id="7").content
    ]
    chat = Chat(home)
    chat.add_tool_call(
        "mcp__squeezr__squeezr_expand", {"id": "7"}, [*content, make_text_block("A note of the client's.")]
    )
    assert chat.send_request()["messages"][-1] == chat.messages[-1]


def test_mode_and_bypass_tools_set_overrides(server, home):
    call_tool(server, "set_mode", mode="soft")
    assert call_tool(server, "bypass").content[0].text == "Bypass is on."
    status = json.loads(call_tool(server, "status").content[0].text)
    assert (status["running"], status["mode"], status["bypass"]) == (False, "soft", True)
    assert call_tool(server, "bypass", enabled=False).content[0].text == "Bypass is off."
    for name, arguments in [("set_mode", {"mode": "tiny"}), ("bypass", {"enabled": "no"}), ("set_project", {})]:
        assert call_tool(server, name, **arguments).is_error


def test_config_tool_redacts_secrets(server, home):
    (home / "squeezr.toml").write_text(
        '[[gateway.servers]]\nname = "a"\nurl = "https://me:hunter2@a.example/mcp?key=hunter2"\n'
        'headers = { Authorization = "hunter2" }\n'
    )
    text = call_tool(server, "config").content[0].text
    assert "a.example" in text
    assert "hunter2" not in text


def test_http_tools_report_real_traffic_and_stop_the_proxy(proxy, home, tmp_path):
    def call_tool_over_http(name, token=None, **arguments):
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
        body["params"] = {"name": f"squeezr_{name}", "arguments": arguments}
        headers = {"authorization": f"Bearer {token or get_control_token(home)}", "accept": "application/json"}
        response = proxy.http.post("/squeezr/mcp", json=body, headers=headers).raise_for_status()
        return response.json()["result"]["content"][0]["text"]

    messages = [{"role": "user", "content": f"Primary working directory: {tmp_path}\nFix it."}]
    for call_id in "ab":
        result = {"type": "tool_result", "tool_use_id": call_id, "content": number_lines(make_source_lines(60))}
        messages += [{"role": "assistant", "content": [make_tool_call(call_id, "Read", file_path="totals.py")]}]
        messages += [{"role": "user", "content": [result]}]
    route = Store(home).routes.add_route(Route(client="Claude Code"), is_persistent=True)
    proxy.post_request({"model": "claude-sonnet-4-6", "messages": messages}, f"/r/{route.id}/v1/messages")
    wait_until(lambda: json.loads(call_tool_over_http("stats"))["today"]["tokens_saved"] > 500)
    assert call_tool_over_http("habits") == "Repeated 1 time: the read of totals.py."
    for name, expected_name in [("Billing", "Billing"), ("", tmp_path.name)]:
        call_tool_over_http("set_project", project=name)
        assert list(UsageStatistics(Store(home)).get_summary(Period()).by_project) == [expected_name]
    with pytest.raises(httpx2.HTTPStatusError, match="401"):
        call_tool_over_http("stop", token="wrong")
    assert "stopping" in call_tool_over_http("stop")
    assert proxy.process.wait(60) == 0
