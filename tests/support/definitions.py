"""The tool definitions that real clients send, and the engine's rewrites of them."""

import json
import os
import subprocess
import tempfile

from squeezr_addons.compression import text_scan
from tests.support.agents import OPENCODE_VARIABLES, install_opencode
from tests.support.chat import Chat, make_policy
from tests.support.model import Model
from tests.support.tools import CLAUDE_VARIABLES, install_claude_code
from tests.support.upstream import Upstream

CLIENT_COMMANDS = {
    "Claude Code": lambda: [install_claude_code(), "-p", "Say hello."],
    "Claude Code, Sonnet 4.5": lambda: [install_claude_code(), "-p", "Say hello.", "--model", "claude-sonnet-4-5"],
    "OpenCode": lambda: [install_opencode(), "run", "-m", "anthropic/claude-sonnet-4-5", "Say hello."],
}


def capture_tool_definitions(client):
    model = Model(thinking=False)
    with Upstream(model.handle_request) as upstream, tempfile.TemporaryDirectory() as directory:
        base_url = upstream.url + ("/v1" if client == "OpenCode" else "")
        environment = {"PATH": os.environ["PATH"], "HOME": directory, "ANTHROPIC_BASE_URL": base_url}
        environment |= CLAUDE_VARIABLES | OPENCODE_VARIABLES
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": 300, "check": True}
        subprocess.run(CLIENT_COMMANDS[client](), env=environment, cwd=directory, **options)
    return max((request.get("tools") or [] for request in model.requests), key=len)


def rewrite_tool_definitions(tools):
    chat = Chat()
    chat.policy = make_policy()
    chat.fields["tools"] = tools
    return chat.send_request()["tools"]


def count_definition_tokens(tools):
    return text_scan.count_tokens(json.dumps(tools, ensure_ascii=False, separators=(",", ":")))
