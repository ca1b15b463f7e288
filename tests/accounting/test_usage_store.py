import time
from datetime import datetime

import pytest

from squeezr_addons.accounting import usage_store
from squeezr_addons.accounting.models import Origin, Period, Record, Saving
from squeezr_addons.accounting.usage_store import UsageStatistics, UsageStore
from squeezr_addons.protocols.models import Usage
from squeezr_addons.store import usage_tables
from squeezr_addons.store.store import Store
from tests.support.metered import DAY, HOUR, FakeClock, MeteredChat
from tests.support.stored_data import read_stored_bytes


@pytest.fixture
def half_hour_timezone(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "IST-5:30")
        time.tzset()
        yield
    time.tzset()


@pytest.fixture
def store(half_hour_timezone):
    return Store(None, FakeClock(datetime(2027, 1, 13, 0, 10).timestamp()))


def add_call_record(store, age_seconds=0, tokens=10, model="m", **origin):
    record = Record("call", store.clock() - age_seconds, Origin(**origin), model=model, tokens_after=90, usd=1.0)
    record.by_technique = {"pointers": Saving(tokens, 0.25)}
    UsageStore(store).add_record(record)


def count_requests(store, *period):
    return UsageStatistics(store).get_summary(Period(*period)).totals.requests


@pytest.mark.parametrize("batch_size", [1, 3, 200])
def test_periods_follow_local_calendar_for_any_rollup_batch_size(store, monkeypatch, batch_size):
    monkeypatch.setattr(usage_store, "ROLLUP_BATCH_SIZE", batch_size)
    for age_seconds in (0, HOUR, 2 * DAY, 3 * DAY, 13 * DAY, 60 * DAY, 0):  # the 13th is a Wednesday
        add_call_record(store, age_seconds)
    periods = [("day",), ("day", 1), ("week",), ("week", 1), ("month",), ("month", 1), ("all",)]
    assert [count_requests(store, *period) for period in periods] == [2, 1, 4, 1, 5, 1, 7]

    def get_request_series(*period):
        return {label: totals.requests for label, totals in UsageStatistics(store).get_series(Period(*period))}

    assert get_request_series("all") == {"2026-11": 1, "2026-12": 1, "2027-01": 5}
    assert list(get_request_series("week").values()) == [1, 1, 2, 0, 0, 0, 0]
    assert get_request_series("day", 1)["2027-01-12T23"] == 1
    assert UsageStatistics(store).get_summary(Period()).by_technique == {"pointers": Saving(70, 1.75)}


def test_old_records_are_deleted_and_their_totals_kept(store, monkeypatch):
    monkeypatch.setattr(usage_tables, "MAX_RECORDS", 50)
    for index in range(450):
        add_call_record(store, model=f"model {index}")
    summary = UsageStatistics(store).get_summary(Period())
    assert [record.id for record in UsageStatistics(store).list_recent_records(1000)] == list(range(450, 350, -1))
    assert [record.id for record in UsageStatistics(store).list_recent_records(2, before=400)] == [399, 398]
    assert len(summary.by_model) == 201
    assert sum(totals.requests for totals in summary.by_model.values()) == 450


def test_session_and_route_have_separate_totals(store):
    add_call_record(store, route="a")
    UsageStore(store).start_session()
    add_call_record(store, route="a")
    add_call_record(store, route="b")
    assert count_requests(store, "session") == 2
    assert UsageStatistics(store).get_route_summary("a").totals.requests == 2
    assert count_requests(store) == 3


def test_results_count_as_tokens_and_own_spend_reduces_net_saving(store):
    add_call_record(store)
    UsageStore(store).record_result("gateway", Origin("Cursor"), "search", 1000, {"relevance": 800})
    UsageStore(store).record_spend("ai", "claude-haiku-4-5", Usage(uncached=400_000, output=20_000), {})
    summary = UsageStatistics(store).get_summary(Period())
    assert summary.totals.tokens_saved == 810
    assert summary.totals.net_usd == pytest.approx(-0.25)
    assert summary.totals.net_pct == pytest.approx(-20)
    assert summary.by_client["Cursor"].saved_pct == 80


def test_project_can_be_renamed(store):
    add_call_record(store, project="/src/api")
    add_call_record(store, project="/src/web\udcff")
    UsageStore(store).set_project_name("/src/api", "Shop")
    assert list(UsageStatistics(store).get_summary(Period()).by_project) == ["Shop", "web\udcff"]


def test_purge_keeps_statistics_and_deletes_conversation_text(home):
    chat = MeteredChat(home)
    chat.add_user_turn("Mind the aardvark.")
    chat.read_files("aardvark", "aardvark", "other")
    assert UsageStatistics(chat.store).list_new_changes(chat.record)
    chat.store.retention.purge_conversations()
    assert not UsageStatistics(chat.store).list_new_changes(chat.record)
    assert chat.get_summary().totals.requests == 4
    assert b"aardvark" not in read_stored_bytes(home)
