"""An HTTP client for one conversation, which retries connection errors as real clients do."""

import uuid

import httpx2

from tests.support.chat import make_source_lines, make_tool, number_lines
from tests.support.model import make_tool_call
from tests.support.proxy import CLAUDE_HEADERS, wait_until


def request_next_read(request):
    """A `Model` script that answers every request with a Read call."""
    return [make_tool_call(f"toolu_{uuid.uuid4().hex}", "Read", file_path=f"{len(request['messages']) % 3}.py")]


class RetryingClient:
    def __init__(self, url, name):
        self.name = name
        self.http = httpx2.Client(base_url=url, trust_env=False, verify=False, timeout=60)
        self.messages = [{"role": "user", "content": f"Work on {name}."}]

    def post_request(self):
        request = {"model": "claude-sonnet-4-6", "tools": [make_tool("Read")], "messages": self.messages}
        try:
            return self.http.post("/v1/messages", json=request, headers=CLAUDE_HEADERS)
        except httpx2.TransportError:
            return None

    def run_step(self):
        """Make one model call and append the result of its Read call, half of whose lines were sent before."""
        response = wait_until(self.post_request)
        assert response.status_code == 200, response.text
        content = response.json()["content"]
        text = number_lines(
            make_source_lines(20, self.name) + make_source_lines(20, f"{self.name}_{len(self.messages)}")
        )
        result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": text}
        self.messages += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
