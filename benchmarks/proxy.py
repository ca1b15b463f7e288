"""The proxy compared with plain mitmdump: start-up, large results, streams, long histories, large stores and memory.

usage: python -m benchmarks.proxy [SECTION...]
"""

import html
import http.client
import json
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from squeezr_addons.service.runtime import is_port_free
from squeezr_addons.store.store import Store
from squeezr_addons.store.tables import EntryRow
from tests.support.chat import extract_original_id, make_tool, number_lines
from tests.support.model import encode_stream, make_text_block, make_tool_call
from tests.support.proxy import BIN, CLAUDE_HEADERS, SQUEEZR, build_clean_environment, wait_until
from tests.support.upstream import MockResponse, Upstream

RESPONSE_BODY = b"".join(
    encode_stream({"content": [make_text_block("Done.")], "stop_reason": "end_turn", "usage": {"input_tokens": 9000}})
)
SSE_HEADERS = {"content-type": "text/event-stream"}
# Without the expand tool, only the lossless rules would be timed.
TOOLS = [make_tool("Read"), make_tool("Bash"), make_tool("mcp__squeezr__squeezr_expand")]
rng = random.Random(1)


def iter_library_lines():
    """Yield (path, line number, line) of real code that no rule was tuned on: the standard library and packages."""
    for root in (Path(random.__file__).parent, Path(psutil.__file__).parents[1]):
        for path in sorted(root.glob("*.py")) + sorted(root.glob("[a-r]*/*.py")):
            for number, line in enumerate(path.read_text(errors="replace").split("\n"), 1):
                yield f"{path.parent.name}/{path.name}", number, line


def take_lines(lines, size):
    """Return the first of `lines`, up to the one that reaches `size` characters in total."""
    selected = []
    for line in lines:
        selected.append(line)
        size -= len(line) + 1
        if size <= 0:
            break
    return selected


def generate_log_lines():
    for n in range(10**9):
        event = rng.choice(["GET /api/orders/{} 200", "cache miss for key user:{}", "worker {} is idle"])
        yield f"2027-01-02T10:{n // 60 % 60:02}:{n % 60:02}Z INFO {event.format(rng.randrange(10**6))}"


def build_large_results(size):
    hits = (f"{path}:{number}:{line}" for path, number, line in iter_library_lines() if line)
    rows = [{"id": n, "name": uuid.uuid4().hex, "active": n % 3 == 0, "note": None} for n in range(size // 100)]
    return {
        "file read": (
            "Read",
            {"file_path": "big.py"},
            number_lines(take_lines((line for *_, line in iter_library_lines()), size * 0.85)),
        ),
        "search hits": ("Bash", {"command": "rg -n e"}, "\n".join(take_lines(hits, size))),
        "log": ("Bash", {"command": "./serve"}, "\n".join(take_lines(generate_log_lines(), size))),
        "JSON": ("Bash", {"command": "curl localhost/rows"}, json.dumps(rows, indent=1)),
        "HTML": ("Bash", {"command": "curl https://www.python.org/"}, build_html_page(size)),
    }


def build_html_page(size):
    """Return a page of under `size` characters, with a paragraph and a link for each of the library's lines."""
    paragraphs = (
        f'<p id="l{number}"><a href="/{path}">{number}</a> {html.escape(line)}</p>'
        for path, number, line in iter_library_lines()
        if line
    )
    return "\n".join(["<!doctype html><html><body>", *take_lines(paragraphs, size * 0.95), "</body></html>"])


def handle_request(request):
    def generate_pings():
        for _ in range(int(request.headers["x-ticks"])):
            time.sleep(0.002)
            yield b'data: {"type":"ping","at":%r}\n\n' % time.perf_counter()

    return MockResponse(generate_pings() if "x-ticks" in request.headers else [RESPONSE_BODY], headers=SSE_HEADERS)


class ProxyProcess:
    def __init__(self, process, port, seconds, environment):
        self.process = process
        self.port = port
        self.start_seconds = seconds
        self.environment = environment

    def get_rss_megabytes(self):
        return self.process.memory_info().rss / 1e6

    def get_cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])


@contextmanager
def start_proxy(
    upstream, *, is_baseline=False, streaming=False, prepare_home=lambda home: None, home=None, should_warm_up=True
):
    with tempfile.TemporaryDirectory() as temp_directory:
        home = home or Path(temp_directory) / "home"
        prepare_home(home)
        environment = build_clean_environment(home, SQUEEZR_ANTHROPIC_UPSTREAM=upstream.url)
        port = int(environment["SQUEEZR_PORT"])
        mitmdump_command = [BIN / "mitmdump", "-q", "--mode", f"reverse:{upstream.url}@127.0.0.1:{port}"]
        if streaming:
            mitmdump_command += ["--set", "stream_large_bodies=1"]
        start_time = time.perf_counter()
        process = psutil.Popen(
            mitmdump_command if is_baseline else [SQUEEZR, "run"], env=environment, stderr=subprocess.DEVNULL
        )
        wait_until(
            lambda: (
                any(connection.laddr.port == port for connection in process.net_connections())
                and not is_port_free(port)
            )
        )
        proxy = ProxyProcess(process, port, time.perf_counter() - start_time, environment)
        try:
            if should_warm_up:
                Conversation(proxy).measure_turn_ms("Read", {"file_path": "a.py"}, number_lines(["warm up"] * 50))
            yield proxy
        finally:
            process.kill()
            process.wait()


class Conversation:
    def __init__(self, proxy):
        self.connect(proxy)
        self.messages = [json.dumps({"role": "user", "content": f"Task {uuid.uuid4()}"})]

    def connect(self, proxy):
        self.connection = http.client.HTTPConnection("127.0.0.1", proxy.port)

    def add_tool_call(self, name, arguments, text):
        call_id = f"toolu_{uuid.uuid4().hex}"
        result = {"type": "tool_result", "tool_use_id": call_id, "content": text}
        self.messages.append(json.dumps({"role": "assistant", "content": [make_tool_call(call_id, name, **arguments)]}))
        self.messages.append(json.dumps({"role": "user", "content": [result]}))

    def send_request(self, **headers):
        fields = json.dumps({"model": "claude-sonnet-4-6", "stream": True, "tools": TOOLS})
        body = f'{fields[:-1]}, "messages": [{",".join(self.messages)}]}}'.encode()
        self.start_time = time.perf_counter()
        self.connection.request("POST", "/v1/messages", body, CLAUDE_HEADERS | headers)
        response = self.connection.getresponse()
        assert response.status == 200
        return response

    def measure_turn_ms(self, *call_and_text):
        """Append a tool call and its result, send the conversation, and return the latency in milliseconds."""
        self.add_tool_call(*call_and_text)
        self.send_request().read()
        return 1000 * (time.perf_counter() - self.start_time)

    def measure_lags_ms(self, ping_count):
        events = (line for line in self.send_request(**{"x-ticks": str(ping_count)}) if line.strip())
        return [1000 * (time.perf_counter() - json.loads(line[5:])["at"]) for line in events]


def generate_reads(line_count=100):
    lines = take_lines((line for *_, line in iter_library_lines()), 16_000_000)
    while True:
        start = rng.randrange(len(lines) - line_count)
        yield "Read", {"file_path": f"src/{start}.py"}, number_lines(lines[start : start + line_count])


def benchmark_startup(upstream):
    for name, is_baseline in (("mitmdump", True), ("Squeezr", False)):
        seconds = []
        for _ in range(5):
            with start_proxy(upstream, is_baseline=is_baseline) as proxy:
                seconds.append(proxy.start_seconds)
        print(f"{name}: listening after {statistics.median(seconds):.2f} s")


def benchmark_large_results(upstream, size=1 << 20):
    with start_proxy(upstream, is_baseline=True) as baseline_proxy, start_proxy(upstream) as proxy:
        for kind, result in build_large_results(size).items():
            baseline_ms = statistics.median(Conversation(baseline_proxy).measure_turn_ms(*result) for _ in range(3))
            squeezr_ms = statistics.median(Conversation(proxy).measure_turn_ms(*result) for _ in range(3))
            concurrent_conversation = Conversation(proxy)
            concurrent_conversation.add_tool_call(*result)
            threading.Timer(
                0.2, lambda conversation=concurrent_conversation: conversation.send_request().read()
            ).start()
            max_lag_ms = max(Conversation(proxy).measure_lags_ms(150 + int(squeezr_ms)))
            size_ratio = max(len(request.body) for request in upstream.requests[-2:]) / len(json.dumps(result[2]))
            print(
                f"new {kind} of {len(result[2]) / 1e6:.0f} MB: {squeezr_ms:.0f} ms (mitmdump {baseline_ms:.0f}),"
                f" {size_ratio:.0%} kept, another stream delayed {max_lag_ms:.0f} ms"
            )
            upstream.requests.clear()


def benchmark_streaming(upstream):
    for name, is_baseline in (("mitmdump", True), ("Squeezr", False)):
        with start_proxy(upstream, is_baseline=is_baseline, streaming=True) as proxy:
            lags = sorted(Conversation(proxy).measure_lags_ms(1000))
            print(f"{name}: a chunk arrives after {lags[500]:.2f} ms (p99 {lags[990]:.2f})")


def benchmark_long_history(upstream):
    results = generate_reads()
    for turn_count in (60, 600):
        for name, is_baseline in (("mitmdump", True), ("Squeezr", False)):
            with start_proxy(upstream, is_baseline=is_baseline) as proxy:
                conversation = Conversation(proxy)
                durations_ms = []
                for _ in range(turn_count):
                    durations_ms.append(conversation.measure_turn_ms(*next(results)))
                    upstream.requests.clear()
                    time.sleep(0.01)
                median_ms = statistics.median(durations_ms[-20:])
                print(f"{name}, turn {turn_count}: {median_ms:.1f} ms, {proxy.get_rss_megabytes():.0f} MB")


def benchmark_large_store(upstream):
    results = generate_reads()
    for row_count in (50_000, 500_000):

        def populate_store(home, row_count=row_count):
            store = Store(home)
            with store.database.begin_transaction():
                keys = ((rng.randbytes(16), rng.randbytes(16)) for _ in range(row_count))
                store.entries.add_rows([EntryRow(*pair, True, 0, b"{}" + b" " * 600) for pair in keys])
            store.database.close()

        with start_proxy(upstream, prepare_home=populate_store) as proxy:
            conversation = Conversation(proxy)
            median = statistics.median(conversation.measure_turn_ms(*next(results)) for _ in range(60))
            print(f"{row_count:,} rewrite log entries: {median:.1f} ms, {proxy.get_rss_megabytes():.0f} MB")


def benchmark_concurrency(upstream):
    results = generate_reads()
    workloads = [[next(results) for _ in range(30)] for _ in range(32)]
    for name, is_baseline in (("mitmdump", True), ("Squeezr", False)):
        with start_proxy(upstream, is_baseline=is_baseline) as proxy, ThreadPoolExecutor(32) as pool:
            start_time = time.perf_counter()
            list(
                pool.map(
                    lambda conversation, turns: [conversation.measure_turn_ms(*turn) for turn in turns],
                    [Conversation(proxy) for _ in workloads],
                    workloads,
                )
            )
            print(f"{name}: 32 conversations at once, {960 / (time.perf_counter() - start_time):.0f} requests a second")


def benchmark_memory(upstream):
    results = generate_reads()
    sizes = []
    with start_proxy(upstream) as proxy:
        for conversation_number in range(1, 501):
            conversation = Conversation(proxy)
            for _ in range(40):
                conversation.measure_turn_ms(*next(results))
            conversation.connection.close()
            upstream.requests.clear()
            if conversation_number % 100 == 0:
                sizes.append(f"{proxy.get_rss_megabytes():.0f}")
    print(f"MB after each 4,000 of 20,000 requests: {', '.join(sizes)}")


def benchmark_commands(_):
    def time_command(*arguments, text=""):
        start_time = time.perf_counter()
        output = subprocess.check_output([SQUEEZR, *arguments], input=text, text=True, env=environment)
        return output, 1000 * (time.perf_counter() - start_time)

    with tempfile.TemporaryDirectory() as temp_directory:
        environment = build_clean_environment(Path(temp_directory) / "home")
        for size in (5_000, 1 << 20, 10 << 20):
            compressed, compress_ms = time_command("compress", text="\n".join(take_lines(generate_log_lines(), size)))
            _, expand_ms = time_command("expand", extract_original_id(compressed))
            print(f"log of {size:,} bytes: compress {compress_ms:.0f} ms, expand {expand_ms:.0f} ms")


SECTIONS = {
    "start": benchmark_startup,
    "large": benchmark_large_results,
    "huge": partial(benchmark_large_results, size=10 << 20),
    "chunks": benchmark_streaming,
    "history": benchmark_long_history,
    "store": benchmark_large_store,
    "crowd": benchmark_concurrency,
    "memory": benchmark_memory,
    "commands": benchmark_commands,
}

if __name__ == "__main__":
    with Upstream(handle_request) as server:
        for section in sys.argv[1:] or SECTIONS:
            SECTIONS[section](server)
            server.requests.clear()
