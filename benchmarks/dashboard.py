"""The latency of each dashboard page's requests, through a real proxy whose store has a million records.

usage: python -m benchmarks.dashboard [HOME]    With HOME, the populated store is kept there and reused.
"""

import random
import statistics
import sys
import tempfile
import time
from itertools import batched
from pathlib import Path

from squeezr_addons.accounting.models import CacheMiss, Origin, Record, Saving
from squeezr_addons.accounting.usage_store import ROLLUP_BATCH_SIZE, UsageStore
from squeezr_addons.protocols.models import Usage
from squeezr_addons.service.runtime import get_control_token
from squeezr_addons.store.store import STORE_FILE, Store
from tests.support.proxy import Proxy

RECORD_COUNT = 1_000_000
DAY_COUNT = 730
RUN_COUNT = 20
PATH_BY_PAGE = {
    "The page itself": "dashboard",
    "Overview": "stats",
    "Savings, day": "history?span=day",
    "Savings, week": "history?span=week&back=1",
    "Savings, month": "history?span=month&back=1",
    "Savings, all time": "history?span=all",
    "Requests": "requests",
    "Requests, one": f"requests/{RECORD_COUNT}",
    "Settings": "config",
    "Metrics": "metrics",
}


def build_random_record(rng, timestamp):
    def build_savings(kind, names):
        return {f"{kind} {n}": Saving(rng.randrange(9000), rng.random() / 99) for n in rng.sample(names, 6)}

    origin = Origin(f"client {rng.randrange(5)}", f"/projects/{rng.randrange(30)}")
    record = Record("call", timestamp, origin, model=f"model {rng.randrange(10)}", usd=rng.random() / 10)
    record.usage = Usage(3, rng.randrange(150_000), rng.randrange(5000), 0, 300)
    record.tokens_after = record.usage.prompt_tokens
    record.context = {f"part {n}": 1000 for n in range(12)}
    record.by_technique = build_savings("technique", range(15))
    record.by_tool = build_savings("tool", range(40))
    record.miss = CacheMiss("idle expiry", 90_000, 0.5) if rng.random() < 0.03 else None
    return record


def add_records(store, timestamps):
    usage_store = UsageStore(store)
    rng = random.Random(0)
    for batch in batched(timestamps, 1000):
        with store.database.begin_transaction():
            for timestamp in batch:
                usage_store.add_record(build_random_record(rng, timestamp))


def measure_latency(label, action, run_count=RUN_COUNT):
    durations_ms = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        action()
        durations_ms.append(1000 * (time.perf_counter() - start_time))
    print(f"{label:24} median {statistics.median(durations_ms):5.0f} ms   slowest {max(durations_ms):5.0f} ms")


def main(home):
    now = time.time()
    is_populated = (home / STORE_FILE).exists()
    store = Store(home)
    if not is_populated:
        add_records(store, (now - DAY_COUNT * 86_400 * (1 - n / RECORD_COUNT) for n in range(RECORD_COUNT)))
    with Proxy(home) as proxy:
        proxy.http.headers["authorization"] = f"Bearer {get_control_token(home)}"
        # Queries are slowest just before a rollup.
        add_records(store, [now] * (ROLLUP_BATCH_SIZE - 1))
        measure_latency("First use", lambda: proxy.http.get("/squeezr/dashboard").raise_for_status(), run_count=1)
        print(f"{proxy.http.get('/squeezr/stats').json()['all_time']['requests']:,} records over {DAY_COUNT} days")
        for label, path in PATH_BY_PAGE.items():
            measure_latency(label, lambda path=path: proxy.http.get(f"/squeezr/{path}").raise_for_status())
        for command in ("statusline", "top"):
            measure_latency(
                f"squeezr {command}", lambda command=command: proxy.run_cli(command).check_returncode(), run_count=5
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(sys.argv[1]).absolute() if sys.argv[1:] else Path(temp_directory, "home"))
