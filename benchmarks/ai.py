"""Measures the savings of a real local model behind the guards, the guards' overhead, and Zest's speed.

    .venv/bin/python -m benchmarks.ai [OLLAMA_URL MODEL]

With no arguments it starts the tests' Ollama and its tiny model. Each sample gets a store of its own, so that neither
the governor nor the breaker hides an outcome, and a deadline of 120 s, so that the whole delay shows.
"""

import statistics
import sys
import time
from collections import Counter
from contextlib import nullcontext

from squeezr_addons.compression import text_scan, zest_lines
from squeezr_addons.compression.lossy.excerpt import RuleContext
from squeezr_addons.config.schema import AiSettings
from tests.support import ollama
from tests.support.ai import AiHarness, ScriptedBackend
from tests.support.ai_samples import generate_log, generate_prose

LOGS = [generate_log(seed, 30 + 5 * seed, has_failure=seed % 2 == 1) for seed in range(12)]
PROSE = [(generate_prose(seed, 4 + seed % 3), "") for seed in range(8)]


def time_compression(harness, text):
    context = RuleContext(harness.store.originals.compute_id(text))
    started_at = time.perf_counter()
    return harness.create_compressor().compress_text(text, context), time.perf_counter() - started_at


def compress_with_model(url, model, text):
    harness = AiHarness(None, url)
    harness.update_settings("local", compression_model=model)
    harness.update_settings("ai", deadline_seconds=120)
    return time_compression(harness, text)


def measure_samples(name, samples, url, model):
    reason_counts = Counter()
    delays = []
    original_tokens = 0
    compressed_tokens = 0
    notable_kept_count = 0
    for text, notable_line in samples:
        outcome, seconds = compress_with_model(url, model, text)
        reason_counts[outcome.reason] += 1
        delays.append(seconds)
        original_tokens += text_scan.count_tokens(text)
        compressed_tokens += text_scan.count_tokens(outcome.rewrite or text)
        notable_kept_count += bool(notable_line and outcome.rewrite and notable_line in outcome.rewrite)
    in_time_count = sum(seconds <= AiSettings().deadline_seconds for seconds in delays)
    saving = 1 - compressed_tokens / original_tokens
    median_delay = statistics.median(delays)
    print(f"{name}: {dict(reason_counts)}; {original_tokens} tokens to {compressed_tokens} ({saving:.0%} saved)")
    print(f"  delay: median {median_delay:.1f} s, worst {max(delays):.1f} s; {in_time_count} within the default")
    if samples[0][1]:
        print(f"  accepted rewrites that keep the notable line: {notable_kept_count} of {reason_counts['accepted']}")


def measure_overhead():
    with ScriptedBackend() as backend:
        for line_count in (25, 450, 1_000_000):
            text = generate_log(0, line_count)[0]
            harness = AiHarness(None, backend.url)
            harness.update_settings("cache", enabled=False)
            runs = [time_compression(harness, text) for _ in range(9)]
            milliseconds = 1000 * statistics.median(seconds for _, seconds in runs)
            print(f"instant backend, {len(text):,} characters: {runs[0][0].reason}, {milliseconds:.1f} ms")


def measure_zest():
    """Print the CPU time to score 10,000 log lines, each of which has a name of its own."""
    messages = generate_log(0, 10_000)[0].split("\n")
    lines = [f"12:{n // 60 % 60:02}:{n % 60:02} INFO jobs/job_{n}.py {message}" for n, message in enumerate(messages)]
    context = RuleContext("1", query_terms=frozenset(text_scan.extract_terms(PROSE[0][0])))
    durations = []
    for _ in range(9):
        started_at = time.process_time()
        zest_lines.score_lines(lines, context)
        durations.append(1000 * (time.process_time() - started_at))
    print(f"Zest, 10,000 lines: median {statistics.median(durations):.0f} ms, worst {max(durations):.0f} ms")


def main():
    measure_zest()
    measure_overhead()
    arguments = sys.argv[1:]
    with nullcontext(arguments[0]) if arguments else ollama.run_ollama() as url:
        model = arguments[1] if arguments else ollama.MODEL
        compress_with_model(url, model, generate_log(99, 25)[0])  # loads the model
        measure_samples("logs", LOGS, url, model)
        measure_samples("prose", PROSE, url, model)


if __name__ == "__main__":
    main()
