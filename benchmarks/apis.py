"""The tokens saved on the same sessions in each API, and the CPU time per request.

    python -m benchmarks.apis DIRECTORY [MODE]

DIRECTORY holds `*.json.gz` files, each an object whose `messages` are in the format of the Messages API.
"""

import gzip
import json
import statistics
import sys
import time
from pathlib import Path

from squeezr_addons import rawjson
from squeezr_addons.compression import text_scan
from squeezr_addons.conversation.engine import Engine
from squeezr_addons.protocols.registry import find_api
from squeezr_addons.store.store import Store
from tests.support.chat import make_policy, make_tool
from tests.support.dialects import DIALECTS


class AnthropicDialect:
    path = "/v1/messages"

    def build_request(self, messages):
        cache_control = {"cache_control": {"type": "ephemeral"}}  # the other APIs cache by default
        return {
            "model": "claude-sonnet-4-6",
            "tools": [make_tool("Read"), make_tool("Bash")],
            "messages": messages,
            **cache_control,
        }


def replay_session(dialect, messages, mode, cpu_seconds):
    """Return the session's input tokens as received and as sent, and append each request's time to `cpu_seconds`."""
    engine = Engine(Store(None))
    api = find_api(dialect.path)
    tokens_by_block = {}
    received_tokens = 0
    sent_tokens = 0

    def count_body_tokens(body):
        blocks = api.parse_request(body).blocks
        for block in blocks:
            if block.identity not in tokens_by_block:
                tokens_by_block[block.identity] = sum(
                    map(text_scan.count_tokens, block.texts or map(str, block.arguments.values()))
                )
        return sum(tokens_by_block[block.identity] for block in blocks)

    for end in range(1, len(messages), 2):
        body = rawjson.encode_json(dialect.build_request(messages[:end]))
        start_time = time.process_time()
        request = api.parse_request(body)
        request.model = AnthropicDialect().build_request([])["model"]  # the model's context window sets the thresholds
        turn = engine.prepare_turn(request, make_policy(mode=mode))
        sent_body = turn.render_body() or body
        cpu_seconds.append(time.process_time() - start_time)
        turn.record_completion()
        received_tokens += count_body_tokens(body)
        sent_tokens += count_body_tokens(sent_body)
    return received_tokens, sent_tokens


def main(directory, mode="normal"):
    sessions = [
        json.loads(gzip.decompress(path.read_bytes()))["messages"] for path in sorted(Path(directory).glob("*.gz"))
    ]
    print(f"{len(sessions)} sessions, {mode} mode\n{'API':12} input tokens saved   ms of CPU per request (p50, p99)")
    for name, dialect in ({"anthropic": AnthropicDialect()} | DIALECTS).items():
        cpu_seconds = []
        received_tokens, sent_tokens = map(
            sum, zip(*(replay_session(dialect, messages, mode, cpu_seconds) for messages in sessions), strict=True)
        )
        percentiles = statistics.quantiles(cpu_seconds, n=100)
        p50_ms = percentiles[49] * 1e3
        p99_ms = percentiles[98] * 1e3
        print(
            f"{name:12} {1 - sent_tokens / received_tokens:18.2%}   {p50_ms:.1f}, {p99_ms:.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
