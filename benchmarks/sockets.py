"""The latency of a Responses turn over a WebSocket: direct, through plain mitmdump, and through Squeezr.

python -m benchmarks.sockets
"""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from websockets.sync.client import connect

from squeezr_addons.service.runtime import is_port_free
from tests.support.chat import make_source_lines
from tests.support.model import make_tool_call
from tests.support.provider import Provider
from tests.support.proxy import BIN, Proxy, find_free_port, wait_until
from tests.support.upstream import Upstream

TURN_COUNT = 60
LINES_PER_RESULT = (20, 2000)


def measure_median_ms(url, line_count):
    """Return the median latency of a turn that adds one file read of `line_count` lines."""
    durations = []
    previous_response_id = None
    items = [{"role": "user", "content": f"{url} {line_count}"}]
    with connect(f"{url.replace('http', 'ws')}/v1/responses", proxy=None) as socket:
        for turn in range(TURN_COUNT):
            frame = {
                "type": "response.create",
                "model": "gpt-5.5",
                "previous_response_id": previous_response_id,
                "input": items,
            }
            start_time = time.perf_counter()
            socket.send(json.dumps(frame))
            event = json.loads(socket.recv(60))
            while event["type"] != "response.completed":
                event = json.loads(socket.recv(60))
            durations.append(time.perf_counter() - start_time)
            previous_response_id = event["response"]["id"]
            call_id = event["response"]["output"][0]["call_id"]
            output = "\n".join(make_source_lines(line_count, f"name{turn}"))
            items = [{"type": "function_call_output", "call_id": call_id, "output": output}]
    return statistics.median(durations) * 1e3


def main():
    provider = Provider(lambda *_: [make_tool_call(f"call_{len(provider.requests)}", "exec_command", cmd="cat a.py")])
    with tempfile.TemporaryDirectory() as temp_directory, Upstream(provider.handle_request) as upstream:
        port = find_free_port()
        mode = f"reverse:{upstream.url}@127.0.0.1:{port}"
        mitmdump = subprocess.Popen([BIN / "mitmdump", "-q", "--set", f"confdir={temp_directory}", "--mode", mode])
        try:
            with Proxy(Path(temp_directory, "home"), SQUEEZR_OPENAI_UPSTREAM=upstream.url) as proxy:
                wait_until(lambda: not is_port_free(port))
                urls = {"direct": upstream.url, "mitmdump": f"http://127.0.0.1:{port}", "squeezr": proxy.url}
                for line_count in LINES_PER_RESULT:
                    medians = ", ".join(
                        f"{name} {measure_median_ms(url, line_count):.1f}" for name, url in urls.items()
                    )
                    print(f"{line_count} new lines a turn, median ms: {medians}")
        finally:
            mitmdump.kill()


if __name__ == "__main__":
    main()
