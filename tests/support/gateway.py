"""Helpers that run the gateway, in process or as the real command, and its upstream servers."""

import asyncio
import itertools
import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import msgspec
import tomlkit

from squeezr_addons.config.schema import GatewaySettings, McpServerSettings
from squeezr_addons.gateway.jsonrpc import build_message, parse_message
from squeezr_addons.gateway.services import GatewayServices
from squeezr_addons.gateway.session import Session
from tests.support import tools
from tests.support.proxy import SQUEEZR, build_clean_environment, find_free_port, wait_until

SCRIPTED_SERVER_COMMAND = [sys.executable, "-S", str(Path(__file__).with_name("scripted_server.py"))]
SDK_SERVER_COMMAND = [sys.executable, str(Path(__file__).with_name("sdk_server.py"))]


def make_scripted_server(name="one", **variables):
    return McpServerSettings(
        name, SCRIPTED_SERVER_COMMAND[0], tuple(SCRIPTED_SERVER_COMMAND[1:]), {"NAME": name, **variables}
    )


def install_reference_servers():
    names = ("filesystem", "everything")
    return tools.install_from_npm(*(f"@modelcontextprotocol/server-{name}@2026.8.31" for name in names))


def get_response_text(response):
    return "\n".join(block["text"] for block in response["result"]["content"])


class GatewayClient:
    """An in-process gateway session, driven with raw JSON-RPC. Its event loop runs only during a method call."""

    def __init__(self, home, *servers, capabilities=None, **settings):
        settings.setdefault("ranking", "lexical")
        config = GatewaySettings(servers=servers or (make_scripted_server(),), **settings)
        self.services = GatewayServices(config, home)
        self.session = Session(self.services, self._handle_message)
        self.received_messages = []
        self.received_lines = []
        # Returns the result for a request from the gateway, or None to leave it pending.
        self.on_server_request = lambda request: None
        self._runner = asyncio.Runner()
        self._request_ids = itertools.count(100)
        self.initialize_response = self.send_request(
            "initialize",
            protocolVersion="2025-11-25",
            capabilities=capabilities or {},
            clientInfo={"name": "tester", "version": "1"},
        )

    def send_message(self, message):
        """Send `message`, a dict or raw JSON text, without waiting for a response."""

        async def deliver_message():
            raw = message if isinstance(message, str) else json.dumps({"jsonrpc": "2.0", **message})
            self.session.handle_message(parse_message(raw.encode()), self._handle_message)

        self._runner.run(deliver_message())

    def start_request(self, method, /, **params):
        """Send a request without waiting for its response, and return its id."""
        request_id = next(self._request_ids)
        self.send_message({"id": request_id, "method": method, "params": params})
        return request_id

    def wait_until(self, condition):
        """Run the event loop until `condition` returns a truthy value, and return that value."""

        async def poll_condition():
            while not (value := condition()):
                await asyncio.sleep(0.002)
            return value

        return self._runner.run(asyncio.wait_for(poll_condition(), 60))

    def wait_for_response(self, request_id):
        def find_response():
            responses = (message for message in self.received_messages if "method" not in message)
            return next((response for response in responses if response.get("id") == request_id), None)

        return self.wait_until(find_response)

    def send_request(self, method, /, **params):
        return self.wait_for_response(self.start_request(method, **params))

    def call_tool(self, tool_name, /, **arguments):
        return self.send_request("tools/call", name=tool_name, arguments=arguments)

    def call_tool_for_text(self, tool_name, /, **arguments):
        return get_response_text(self.call_tool(tool_name, **arguments))

    def list_tools(self):
        return self.send_request("tools/list")["result"]["tools"]

    def close_session(self):
        """Stop the servers and write the usage records. The client remains usable."""
        self._runner.run(self.session.close())

    def close(self):
        self.close_session()
        self._runner.close()

    def _handle_message(self, message):
        line = message.encode_line()
        self.received_lines.append(line)
        self.received_messages.append(json.loads(line))
        if message.is_request:
            result = self.on_server_request(self.received_messages[-1])
            if result:
                self.session.handle_message(build_message(id=message.id, result=result), self._handle_message)


def write_config(home, *servers, **settings):
    home.mkdir(exist_ok=True)
    values = {"servers": json.loads(msgspec.json.encode(servers)), "ranking": "lexical", **settings}
    (home / "squeezr.toml").write_text(tomlkit.dumps({"gateway": values}))


@contextmanager
def run_http_server(command, port, environment=None):
    """Run `command`, which listens on `port`, for the duration of the block, and yield its MCP URL."""

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(is_listening)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            process.terminate()
            process.wait(30)


def run_http_gateway(home, *servers, **settings):
    port = find_free_port()
    write_config(home, *servers, port=port, **settings)
    return run_http_server([SQUEEZR, "mcp", "serve"], port, build_clean_environment(home))


def write_tool_definitions(path, count):
    """Write `count` definitions of about 170 tokens each to `path`. Return the scripted server's variables for them."""
    entities = ["invoice", "customer", "order", "ticket", "branch", "release", "comment", "label", "webhook", "report"]
    entities += ["user", "team", "project", "milestone", "secret", "runner", "package", "page", "alert", "backup"]
    actions = ["create", "update", "delete", "list", "archive", "restore", "export", "import", "assign", "count"]
    definitions = []
    for entity, action in itertools.islice(itertools.product(entities, actions), count):
        properties = {
            "workspace": {"type": "string", "description": "The name of the workspace that owns it."},
            f"{entity}_id": {"type": "integer", "description": f"The number of the {entity}, as lists give it."},
            "fields": {"type": "array", "items": {"type": "string"}, "description": "Which fields to return."},
            "dry_run": {"type": "boolean", "description": "Check the request and change nothing."},
        }
        description = f"{action.title()} a {entity} in a workspace. Returns the {entity} as it then stands, as JSON."
        schema = {"type": "object", "properties": properties, "required": ["workspace"]}
        definitions.append({"name": f"{action}_{entity}", "description": description, "inputSchema": schema})
    path.write_text(json.dumps(definitions))
    return {"TOOLS": str(path)}
