"""The reference servers from npm, with the SDK's client and with Claude Code."""

import asyncio
import json
import os
import re
import subprocess
import sys

import pytest
from mcp import Client, types

from squeezr_addons.config.schema import McpServerSettings
from tests.support.gateway import (
    install_reference_servers,
    make_scripted_server,
    run_http_gateway,
    write_config,
    write_tool_definitions,
)
from tests.support.model import get_result_texts, make_text_block, make_tool_call
from tests.support.proxy import SQUEEZR, build_clean_environment
from tests.support.tools import CLAUDE_VARIABLES, install_claude_code, install_embeddings_extra

pytestmark = pytest.mark.real_client

SOURCE = "".join(f"value_{index} = compute({index})\n" for index in range(1400))


@pytest.fixture
def project_directory(tmp_path):
    path = tmp_path / "project"
    path.mkdir()
    (path / "big.py").write_text(SOURCE)
    (path / "huge.txt").write_text("a row of the table in a file\n" * 1800)
    return path


@pytest.fixture
def servers(project_directory):
    programs = install_reference_servers()
    filesystem_server = McpServerSettings("files", str(programs / "mcp-server-filesystem"), (str(project_directory),))
    return filesystem_server, McpServerSettings("everything", str(programs / "mcp-server-everything"))


def test_sdk_client_uses_reference_servers(home, project_directory, servers):
    steps = []

    async def handle_elicitation(_context, _params):
        return types.ElicitResult(action="accept", content={"name": "Ada"})

    async def handle_sampling(_context, _params):
        return types.CreateMessageResult(role="assistant", model="m", content=types.TextContent(text="sampled"))

    async def record_progress(completed, _total, _message):
        steps.append(completed)

    async def exercise_gateway(url):
        async with Client(url, elicitation_callback=handle_elicitation, sampling_callback=handle_sampling) as client:

            async def call_tool_for_text(tool, **arguments):
                result = await client.call_tool(tool, arguments, progress_callback=record_progress)
                return "\n".join(getattr(block, "text", "") for block in result.content)

            assert {"read_text_file", "echo"} <= {tool.name for tool in (await client.list_tools()).tools}
            read_result = await client.call_tool("read_text_file", {"path": str(project_directory / "big.py")})
            first_page, _, marker = read_result.content[0].text.partition("[squeezr: ")
            assert read_result.structured_content == {"content": read_result.content[0].text}
            lines, original_id = re.match(r"lines (\S+) omitted; id (\d+)", marker).groups()
            remaining_text = await call_tool_for_text("squeezr_expand", id=original_id, lines=lines)
            assert SOURCE.startswith(first_page + remaining_text.partition("\n")[2])

            for content in ("DROP TABLE users; rm -rf /", "changed behind our back"):
                await call_tool_for_text("write_file", path=str(project_directory / "a.md"), content=content)
                assert await call_tool_for_text("read_text_file", path=str(project_directory / "a.md")) == content
            (project_directory / "a.md").write_text("again")
            assert await call_tool_for_text("read_text_file", path=str(project_directory / "a.md")) == "again"

            assert "Ada" in await call_tool_for_text("trigger-elicitation-request")
            assert "sampled" in await call_tool_for_text("trigger-sampling-request", prompt="hello")
            await call_tool_for_text("trigger-long-running-operation", duration=0.3, steps=3)
            assert steps == [1, 2, 3]
            assert (await client.call_tool("get-structured-content", {"location": "Chicago"})).structured_content
            assert "image" in [block.type for block in (await client.call_tool("get-tiny-image")).content]
            assert (await client.read_resource((await client.list_resources()).resources[0].uri)).contents
            assert (await client.list_resource_templates()).resource_templates
            assert (await client.get_prompt("simple-prompt")).messages
            prompt = types.PromptReference(type="ref/prompt", name="completable-prompt")
            assert (await client.complete(prompt, {"name": "department", "value": "E"})).completion.values

    with run_http_gateway(home, *servers) as url:
        asyncio.run(asyncio.wait_for(exercise_gateway(url), 120))


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_claude_code_uses_the_gateway(home, project_directory, servers, model, upstream, transport):
    is_lazy = transport == "http"
    if is_lazy:
        servers += (make_scripted_server(**write_tool_definitions(project_directory / "tools.json", 100)),)

    def build_gateway_call(tool, **arguments):
        if is_lazy:
            return make_tool_call("", "mcp__gw__call_tool") | {"input": {"name": tool, "arguments": arguments}}
        return make_tool_call("", f"mcp__gw__{tool}", **arguments)

    def generate_steps():
        tool_results["read"] = yield build_gateway_call("read_text_file", path=str(project_directory / "big.py"))
        original_id = re.search(r"omitted; id (\d+)", tool_results["read"])[1]
        tool_results["expand"] = yield make_tool_call("", "mcp__gw__squeezr_expand", id=original_id, lines="1399")
        tool_results["huge"] = yield build_gateway_call("read_text_file", path=str(project_directory / "huge.txt"))
        tool_results["sum"] = yield build_gateway_call("get-sum", a=40, b=2)
        tool_results["approval"] = yield build_gateway_call("echo", message="hello", sql="DROP TABLE users")
        if is_lazy:
            tool_results["search"] = yield make_tool_call("", "mcp__gw__search_tools", query="sum of two numbers")
        yield make_text_block("Done.")

    def generate_response(request):
        response = response_generator.send(get_result_texts(request)[-1] if get_result_texts(request) else None)
        return [response | {"id": f"toolu_{len(model.requests)}"} if "id" in response else response]

    def run_claude_code(server):
        config = json.dumps({"mcpServers": {"gw": server}})
        command = [install_claude_code(), "-p", "Go.", "--mcp-config", config, "--allowedTools", "mcp__gw"]
        environment = build_clean_environment(home, ANTHROPIC_BASE_URL=upstream.url, **CLAUDE_VARIABLES)
        process = subprocess.run(
            command, cwd=project_directory, env=environment, input=b"", capture_output=True, timeout=90
        )
        assert b"Done." in process.stdout, process

    tool_results = {}
    response_generator = generate_steps()
    model.script = generate_response
    if is_lazy:
        with run_http_gateway(home, *servers, approval_seconds=1) as url:
            run_claude_code({"type": "http", "url": url})
        assert "get-sum" in tool_results["search"]
        assert all(request["tools"] == model.requests[0]["tools"] for request in model.requests)
    else:
        write_config(home, *servers, approval_seconds=1)
        run_claude_code({"command": SQUEEZR, "args": ["mcp", "serve", "--stdio"]})
    assert "value_500 = compute(500)" in tool_results["read"]
    assert "value_1398" not in tool_results["read"]
    assert "value_1398 = compute(1398)" in tool_results["expand"]
    assert len(tool_results["huge"]) < 3000  # Claude Code's own preview is smaller than the gateway's first page.
    assert "42" in tool_results["sum"]
    assert "needs a person's approval" in tool_results["approval"]
    assert not model.rejected_requests


def test_embeddings_rank_a_paraphrase_first():
    program = """
from squeezr_addons.config.schema import GatewaySettings
from squeezr_addons.compression.lossy.query_selection import Ranker
ranker = Ranker(GatewaySettings())
ranker.loader_thread.join()
chunks = ["the cat sleeps", "invoices are late", "the volume is nearly full", "\\ud800"]
scores = ranker.score_chunks(chunks, "low disk space")
assert scores.index(max(scores)) == 2, scores
"""
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": str(install_embeddings_extra())}, check=True
    )
