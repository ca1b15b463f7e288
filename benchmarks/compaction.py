"""The time to compact a history of 500,000 tokens, and to score 1,000 calls with Zest; the growth of the store.

The history is made of this Python's standard library: reads, searches and edits.
"""

import json
import random
import statistics
import sysconfig
import tempfile
import time
from pathlib import Path

from squeezr_addons.accounting.models import Origin
from squeezr_addons.accounting.recorder import Recorder
from squeezr_addons.compression.text_scan import count_tokens
from squeezr_addons.compression.zest import load_models
from squeezr_addons.conversation.compaction import retention, scoring
from squeezr_addons.protocols import anthropic
from tests.support.chat import number_lines
from tests.support.compaction import CompactingChat
from tests.support.model import make_text_block, make_tool_call

HISTORY_TOKENS = 500_000
GROWTH_TOKENS = 250_000
RUN_COUNT = 5


def build_messages(seed, min_token_count=HISTORY_TOKENS):
    generator = random.Random(seed)
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    messages = [{"role": "user", "content": "Review the library."}]
    token_count = 0
    while token_count < min_token_count:
        path = generator.choice(paths)
        lines = path.read_text(encoding="utf-8").split("\n")
        start = generator.randrange(len(lines))
        lines = lines[start : start + generator.choice([10, 40, 150])]
        name, arguments, output = generator.choice(
            [
                ("Read", {"file_path": str(path), "offset": start + 1}, number_lines(lines, start + 1)),
                ("Bash", {"command": f"grep -n . {path.name} | tail -{len(lines)}"}, "\n".join(lines)),
                ("Bash", {"command": f"python check.py {path.name} {start}"}, "\n".join(lines)),
                ("Edit", {"file_path": str(path), "old_string": lines[0], "new_string": "\n".join(lines)}, "Success."),
            ]
        )
        call = make_tool_call(f"call_{len(messages)}", name) | {"input": arguments}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": output}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        token_count += count_tokens(output) + count_tokens("\n".join(map(str, arguments.values())))
        if generator.random() < 0.03:
            messages += [{"role": "assistant", "content": "Done so far."}, {"role": "user", "content": "Go on."}]
    return messages


def measure_run(seed):
    """Return the milliseconds for the compacting request and for scoring 1,000 calls, and the number of calls."""
    with tempfile.TemporaryDirectory() as home:
        chat = CompactingChat(Path(home), keep_tokens=25_000, thinking=False, bypass=True)
        chat.messages = build_messages(seed)
        chat.add_response(make_text_block("Done."))
        chat.messages.append({"role": "user", "content": "Next."})
        chat.clock.now += 7200
        body = json.dumps(chat.build_request()).encode()
        policy = CompactingChat(keep_tokens=25_000).policy

        started = time.perf_counter()
        turn = chat.engine.prepare_turn(anthropic.parse_request(body), policy)
        turn.render_body()
        compaction_ms = 1000 * (time.perf_counter() - started)
        assert turn.history.new_compaction

        calls = retention.pair_tool_calls(turn.history.blocks, 0, len(turn.history.blocks))
        retention.find_pinned_calls(calls, ())
        token_counts = {call: sum(map(len, call.results[0].texts)) / 4 + 20 for call in calls}
        started = time.perf_counter()
        scoring.score_calls(load_models()["retention"], turn.history, token_counts)
        scoring_ms = 1000 * (time.perf_counter() - started) * 1000 / len(calls)
    return compaction_ms, scoring_ms, len(calls)


def measure_store_growth():
    """Return the store's MB per million tokens, for a conversation that is sent call by call and then compacted."""
    with tempfile.TemporaryDirectory() as home:
        chat = CompactingChat(Path(home), keep_tokens=25_000, thinking=False)
        get_size_mb = chat.engine.store.retention.get_size_mb
        initial_mb = get_size_mb()
        messages = build_messages(0, GROWTH_TOKENS)
        recorder = Recorder(chat.engine)
        messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Next."}]
        for end in range(1, len(messages) + 1, 2):
            if end == len(messages):
                chat.clock.now += 7200
            chat.messages = messages[:end]
            request = anthropic.parse_request(json.dumps(chat.build_request()).encode())
            turn = chat.engine.prepare_turn(request, chat.policy)
            turn.record_completion()
            recorder.record_call(turn, anthropic.MessagesResponse(), Origin())
        assert turn.history.compaction
        return (get_size_mb() - initial_mb) * 1e6 / GROWTH_TOKENS


def main():
    compaction_times, scoring_times, call_counts = zip(*map(measure_run, range(RUN_COUNT)), strict=True)
    print(
        f"{HISTORY_TOKENS:,} tokens, about {statistics.median(call_counts)} calls; median and worst of {RUN_COUNT} runs"
    )
    print(f"compacting request: {statistics.median(compaction_times):.0f} ms, {max(compaction_times):.0f} ms")
    print(f"Zest, per 1,000 calls: {statistics.median(scoring_times):.0f} ms, {max(scoring_times):.0f} ms")
    print(f"store growth per million tokens: {measure_store_growth():.1f} MB")


if __name__ == "__main__":
    main()
