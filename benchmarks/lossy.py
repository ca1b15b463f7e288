"""Measures the CPU time of the lossy rules on large and pathological output."""

import json
import time

from squeezr_addons.compression import text_scan
from squeezr_addons.compression.tool_calls import classify_call
from squeezr_addons.conversation.models import Policy
from squeezr_addons.conversation.tool_results import compress_standalone_output
from squeezr_addons.store.store import Store


def generate_lines(size, make_line):
    return "\n".join(map(make_line, range(size // len(make_line(1000)))))


def make_word(number):
    return "".join(chr(ord("g") + int(digit)) for digit in f"{number:06}")


INPUTS = {
    "log": (
        "./serve",
        lambda size: generate_lines(size, lambda n: f"10:00:{n % 60:02} INFO served item {n} in {n % 90} ms"),
    ),
    "search": (
        "rg -n load",
        lambda size: generate_lines(size, lambda n: f"src/f{n // 20}.py:{n}:    v{n} = load(request)"),
    ),
    "JSON": (
        "curl https://example.com/items",
        lambda size: json.dumps([{"id": n, "state": "done", "x": None} for n in range(size // 42)]),
    ),
    "varied": (
        "journalctl",
        lambda size: generate_lines(size, lambda n: f"DEBUG user {make_word(n)} opened {make_word(n * 7)}/a.txt"),
    ),
    "one line": ("journalctl", lambda size: "a/b. " * (size // 5)),
}

if __name__ == "__main__":
    text_scan.count_tokens("")
    for name, (command, make_text) in INPUTS.items():
        for size in (30_000, 1_000_000, 10_000_000):
            text = make_text(size)
            started_at = time.process_time()
            rewrite = compress_standalone_output(
                text, classify_call("Bash", {"command": command}), Store(None), Policy()
            )
            seconds = time.process_time() - started_at
            print(f"{name}, {len(text):,} characters: {seconds:.3f} s, {len(rewrite):,} left")
