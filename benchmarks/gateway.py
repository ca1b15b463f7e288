"""Measures the latency that the gateway adds to a call, and the tokens that listing 200 tools costs.

python -m benchmarks.gateway
"""

import http.client
import json
import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from squeezr_addons.compression import text_scan
from squeezr_addons.config.schema import McpServerSettings
from tests.support.gateway import (
    SCRIPTED_SERVER_COMMAND,
    GatewayClient,
    install_reference_servers,
    make_scripted_server,
    run_http_gateway,
    write_tool_definitions,
)
from tests.support.proxy import SQUEEZR, build_clean_environment

INITIALIZE_PARAMS = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "benchmark", "version": "1"},
}
SMALL_CALL_PARAMS = {"name": "echo", "arguments": {"message": "hello"}}
SMALL_CALL_COUNT = 2000


def encode_request(method, params):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode() + b"\n"


@contextmanager
def connect_stdio(command, home):
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=build_clean_environment(home)
    ) as process:

        def send_request(line):
            process.stdin.write(line)
            process.stdin.flush()
            while b'"result"' not in (response := process.stdout.readline()):
                assert b'"method"' in response, response

        send_request(encode_request("initialize", INITIALIZE_PARAMS))
        yield send_request


@contextmanager
def connect_http(server, home):
    with run_http_gateway(home, server) as url:
        connection = http.client.HTTPConnection(urlsplit(url).netloc)
        headers = {}

        def send_request(line):
            connection.request("POST", "/mcp", line, headers)
            response = connection.getresponse()
            body = response.read()
            assert b'"result"' in body
            return response

        headers["mcp-session-id"] = send_request(encode_request("initialize", INITIALIZE_PARAMS)).headers[
            "mcp-session-id"
        ]
        yield send_request


def measure_median_ms(connection, params, call_count):
    with connection as send_request:
        line = encode_request("tools/call", params)
        durations = []
        for _ in range(call_count):
            start_time = time.perf_counter()
            send_request(line)
            durations.append(time.perf_counter() - start_time)
    return statistics.median(durations) * 1000


def report_call_overhead(title, command, params, call_count, home):
    direct_ms = measure_median_ms(connect_stdio(command, home), params, call_count)
    stdio_ms = measure_median_ms(connect_stdio([SQUEEZR, "mcp", "wrap", "--", *command], home), params, call_count)
    http_ms = measure_median_ms(
        connect_http(McpServerSettings("server", command[0], tuple(command[1:])), home), params, call_count
    )
    print(
        f"{title}: direct {direct_ms:.2f} ms;"
        f" added on stdio {stdio_ms - direct_ms:.2f} ms, on HTTP {http_ms - direct_ms:.2f} ms"
    )


def report_listing_cost(directory):
    server = make_scripted_server(**write_tool_definitions(directory / "tools.json", 196))
    token_counts = []
    for lazy_above in (1000, 60):
        gateway = GatewayClient(directory / "home", server, lazy_above=lazy_above)
        token_counts.append(text_scan.count_tokens(json.dumps(gateway.list_tools(), separators=(",", ":"))))
        search_response = gateway.call_tool("search_tools", query="archive an invoice")
        gateway.close()
    search_token_count = text_scan.count_tokens(search_response["result"]["content"][0]["text"])
    print(
        f"200 tools: {token_counts[0]} tokens whole, {token_counts[1]} lazy"
        f" ({1 - token_counts[1] / token_counts[0]:.1%} fewer); a search {search_token_count}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        report_call_overhead(
            "small call",
            [str(install_reference_servers() / "mcp-server-everything")],
            SMALL_CALL_PARAMS,
            SMALL_CALL_COUNT,
            directory / "home",
        )
        for line_count in (1_000, 10_000):
            log = "".join(
                f"2027-01-02 10:00:00 INFO order {index} packed in {index % 9} ms\n" for index in range(line_count)
            )
            arguments = {"query": "order 777", "response": {"content": [{"type": "text", "text": log}]}}
            report_call_overhead(
                f"log of {len(log) // 1000} kB",
                SCRIPTED_SERVER_COMMAND,
                {"name": "do", "arguments": arguments},
                5,
                directory / "home",
            )
        report_listing_cost(directory)
