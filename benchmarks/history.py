"""Large histories compared with plain mitmdump: alternating conversations, many turns, a restart and the store's size.

usage: python -m benchmarks.history [SECTION...]

A delay is the median round trip, with the stand-in's own time. The proxy's CPU time includes its work after the
response. The histories are reads of this Python's library, with signed thinking.
"""

import json
import statistics
import sys
import tempfile
import time
import uuid
from pathlib import Path

from benchmarks.proxy import SSE_HEADERS, Conversation, generate_reads, start_proxy
from tests.support.model import encode_stream, make_tool_call
from tests.support.upstream import MockResponse, Upstream

PROXIES = (("mitmdump", True), ("Squeezr", False))
CHARACTERS_PER_TOKEN = 3.9
PARALLEL_CALL_COUNT = 50
TOOL_RUN_SECONDS = 0.02


class Model:
    """Answers each request with `next_content`."""

    def __init__(self):
        self.next_content = []
        self.upstream = Upstream(self.handle_request)

    def handle_request(self, request):
        self.upstream.requests.clear()
        usage = {"input_tokens": len(request.body) // 4}
        events = encode_stream({"content": self.next_content, "stop_reason": "tool_use", "usage": usage})
        return MockResponse([b"".join(events)], headers=SSE_HEADERS)


class Agent(Conversation):
    """A conversation whose history holds the responses that it got."""

    def __init__(self, proxy, model, reads):
        super().__init__(proxy)
        self.model = model
        self.reads = reads
        self.token_count = 0

    def run_turn(self, call_count=1, *, should_send=True):
        """Get a response with `call_count` calls, append it and its results, and return the delay in milliseconds."""
        content = [{"type": "thinking", "thinking": "", "signature": uuid.uuid4().hex * 8}]
        results = []
        for _ in range(call_count):
            name, arguments, text = next(self.reads)
            call_id = f"toolu_{uuid.uuid4().hex}"
            content.append(make_tool_call(call_id, name, **arguments))
            results.append({"type": "tool_result", "tool_use_id": call_id, "content": text})
            self.token_count += len(text) / CHARACTERS_PER_TOKEN
        delay_ms = 0
        if should_send:
            self.model.next_content = content
            self.send_request().read()
            delay_ms = 1000 * (time.perf_counter() - self.start_time)
        self.messages.append(json.dumps({"role": "assistant", "content": content}))
        self.messages.append(json.dumps({"role": "user", "content": results}))
        return delay_ms

    def grow_history(self, token_count):
        """Add `token_count` tokens: half in single calls that the proxy never saw, and half through it in batches."""
        while self.token_count < token_count / 2:
            self.run_turn(should_send=False)
        while self.token_count < token_count:
            self.run_turn(PARALLEL_CALL_COUNT)
        self.run_turn()
        self.run_turn()


def measure_agents(proxy, agents, request_count=16):
    """Return a description of the delay, CPU time and memory of `proxy` while `agents` alternate."""
    for agent in agents:
        agent.run_turn()
    delays_ms = []
    start_cpu_seconds = proxy.get_cpu_seconds()
    for index in range(request_count):
        time.sleep(TOOL_RUN_SECONDS)
        delays_ms.append(agents[index % len(agents)].run_turn())
    cpu_ms = 1000 * (proxy.get_cpu_seconds() - start_cpu_seconds) / request_count
    return f"{statistics.median(delays_ms):.1f} ms (CPU {cpu_ms:.0f}), {proxy.get_rss_megabytes():.0f} MB"


def benchmark_alternation(model):
    reads = generate_reads()
    for token_count in (220_000, 1_000_000):
        for name, is_baseline in PROXIES:
            with start_proxy(model.upstream, is_baseline=is_baseline) as proxy:
                agents = []
                for agent_count in (1, 2, 8):
                    while len(agents) < agent_count:
                        agents.append(Agent(proxy, model, reads))
                        agents[-1].grow_history(token_count)
                    print(f"{name}, {agent_count} of {token_count:,} tokens: {measure_agents(proxy, agents)}")


def benchmark_turn_count(model):
    reads = generate_reads(line_count=5)
    for name, is_baseline in PROXIES:
        with start_proxy(model.upstream, is_baseline=is_baseline) as proxy:
            for turn_count in (200, 2000, 20_000):
                agent = Agent(proxy, model, reads)
                for _ in range(turn_count):
                    agent.run_turn(should_send=False)
                first_ms = agent.run_turn()
                print(f"{name}, {turn_count:,} turns: {measure_agents(proxy, [agent], 8)}; first {first_ms:.0f} ms")


def benchmark_restart(model):
    with tempfile.TemporaryDirectory() as temp_directory:
        home = Path(temp_directory) / "home"
        with start_proxy(model.upstream, home=home) as proxy:
            agent = Agent(proxy, model, generate_reads())
            agent.grow_history(1_000_000)
        for name, is_baseline in PROXIES[::-1]:
            for idle_seconds in (0, 1):
                with start_proxy(model.upstream, is_baseline=is_baseline, home=home, should_warm_up=False) as proxy:
                    agent.connect(proxy)
                    time.sleep(idle_seconds)
                    delay_ms = agent.run_turn()
                    print(f"{name}, 1,000,000 tokens, first request {idle_seconds} s after a start: {delay_ms:.0f} ms")


SECTIONS = {"alternation": benchmark_alternation, "turns": benchmark_turn_count, "restart": benchmark_restart}

if __name__ == "__main__":
    stand_in = Model()
    with stand_in.upstream:
        for section in sys.argv[1:] or SECTIONS:
            SECTIONS[section](stand_in)
