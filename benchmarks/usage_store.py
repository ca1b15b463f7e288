"""Measures the time to write one record, and the latency of statistics queries over a million records.

python -m benchmarks.usage_store [RECORDS]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from squeezr_addons.accounting.models import BlockLabel, Origin, Period
from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.store.usage_tables import SearchFilter
from squeezr_addons.web.reports import build_filters_report, build_search_report
from tests.support.metered import DAY, MeteredChat

_DAYS = 730


def time_call(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return 1000 * (time.perf_counter() - start), result


def benchmark_recording(chat):
    record_call = chat.recorder.record_call
    durations = []
    calls = []

    def measure_call(*arguments):
        milliseconds, record = time_call(record_call, *arguments)
        durations.append(milliseconds)
        calls.append(arguments)
        return record

    chat.recorder.record_call = measure_call
    chat.read_files(*(f"name{index % 40}" for index in range(400)), lines=20)
    for name, sample in (("calls 1-50", durations[:50]), ("calls 351-400", durations[350:])):
        print(f"making and writing a record, {name}: median {statistics.median(sample):.3f} ms")
    # In the run above, the fake provider evicted the CPU caches before each call.
    repeat_durations = [time_call(record_call, *arguments)[0] for arguments in calls]
    print(f"the same calls back to back: median {statistics.median(repeat_durations):.3f} ms")
    print(f"the slowest, which rolls up 200 records: {max(durations[1:]):.1f} ms")


def fill_store(chat, count):
    now = chat.clock()
    with chat.store.database.begin_transaction():
        for index in range(count):
            origin = Origin(f"client {index % 4}", f"/src/project {index // 500 % 30}", f"route {index // 500}")
            timestamp = now - _DAYS * DAY * (1 - index / count)
            chat.recorder.usage_store.add_record(
                replace(
                    chat.record,
                    timestamp=timestamp,
                    origin=origin,
                    model=f"model {index % 5}",
                    conversation=f"{index // 500:032x}",
                ),
                labels=[
                    BlockLabel("Bash", f"cd /src/project && pytest -v tests/unit/test_module_{index}.py | tail -40")
                ],
            )


def benchmark_search(store, count):
    """A search without a match is the slowest, since it scans every stored record."""
    searches = {
        "common text": (SearchFilter(("pytest",)), ""),
        "rare text": (SearchFilter(("pytest", f"test_module_{count - 1000}.py")), ""),
        "absent text": (SearchFilter(("absent",)), ""),
        "absent tool": (SearchFilter(tool="Grep"), ""),
        "absent outcome": (SearchFilter(outcome="failed"), ""),
        "project": (SearchFilter(), "project 7"),
        "conversation": (SearchFilter(conversation=f"{count // 500:032x}"), ""),
    }
    for name, (search, project) in searches.items():
        start = time.process_time()
        report = build_search_report(store, search, project, 50, None)
        cpu_ms = 1000 * (time.process_time() - start)
        print(f"search by {name}: {len(report['requests'])} rows in {cpu_ms:.0f} ms of CPU time")
    start = time.process_time()
    build_filters_report(store)
    print(f"the values of the search filters: {1000 * (time.process_time() - start):.0f} ms of CPU time")


def main():
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    with tempfile.TemporaryDirectory() as home:
        chat = MeteredChat(Path(home), thinking=True)
        benchmark_recording(chat)
        fill_store(chat, count + 199)  # the maximum number of records that are not rolled up yet
        usage_statistics = UsageStatistics(chat.store)
        print(f"{count:,} records over {_DAYS} days; the store has {chat.store.retention.get_size_mb():.0f} MB")
        for period in (Period("day"), Period("week"), Period("month", 1), Period("all")):
            summary_ms = time_call(usage_statistics.get_summary, period)[0]
            series_ms = time_call(usage_statistics.get_series, period)[0]
            print(f"{period.unit}: summary {summary_ms:.1f} ms, series {series_ms:.1f} ms")
        print(f"the latest 50 requests: {time_call(usage_statistics.list_recent_records)[0]:.1f} ms")
        benchmark_search(chat.store, count)


if __name__ == "__main__":
    main()
