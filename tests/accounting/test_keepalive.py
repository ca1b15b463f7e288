"""Keepalive scheduling, on a fake clock."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from mitmproxy import http
from mitmproxy.test import taddons, tflow

from squeezr_addons.accounting.keepalive import KeepaliveScheduler
from squeezr_addons.accounting.models import Origin
from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.addons.cache_keepalive import CacheKeepalive
from squeezr_addons.addons.context import get_flow_context
from squeezr_addons.config.schema import Settings
from squeezr_addons.protocols.anthropic import build_keepalive_body
from squeezr_addons.protocols.models import Usage
from squeezr_addons.store.tables import Route
from tests.support.metered import DAY, HOUR, MINUTE, MeteredChat
from tests.support.model import is_extension_of, make_error_response, make_text_block
from tests.support.proxy import CLAUDE_HEADERS
from tests.support.upstream import MockResponse, Upstream


def create_idle_chat(*, thinking=True, subscription=False, files=("alpha", "beta"), **options):
    chat = MeteredChat(thinking=thinking, subscription=subscription)
    chat.enable_keepalive(**options)
    chat.set_cache_ttl("client")
    chat.read_files(*files, lines=200)
    chat.run_small_calls()
    chat.add_user_turn()
    return chat


def simulate_idle(chat, seconds, step_seconds=2):
    """Advance the clock by `seconds`, and return the number of keepalives sent."""
    scheduler = KeepaliveScheduler(chat.store, chat.recorder)
    keepalive_count = 0
    scheduler.add_entry("key", chat.sent[-1], chat.turn, chat.record)
    for _ in range(seconds // step_seconds):
        chat.advance_clock(step_seconds)
        for entry in scheduler.claim_due_entries(chat.policy.settings):
            scheduler.record_response(entry, chat.proxied_meter.charge_request(entry.request))
            keepalive_count += 1
    return keepalive_count


def test_keepalives_prevent_miss_and_net_saving_matches_bill():
    chat = create_idle_chat()
    assert simulate_idle(chat, 12 * MINUTE) == 2
    chat.run_small_calls(2)
    summary = chat.get_summary()
    assert not summary.misses
    assert summary.spend["keeping warm"].count == 2
    assert summary.totals.net_usd == pytest.approx(chat.direct_meter.usd - chat.proxied_meter.usd, rel=0.02)
    assert summary.by_technique["keeping warm"].usd > summary.totals.spend_usd > 0


def test_keepalive_advice_predicts_actual_saving():
    keepalive_chat = create_idle_chat()
    plain_chat = MeteredChat(thinking=True)
    plain_chat.set_cache_ttl("client")
    plain_chat.read_files("alpha", "beta", lines=200)
    plain_chat.run_small_calls()
    plain_chat.add_user_turn()
    for chat in (keepalive_chat, plain_chat):
        simulate_idle(chat, 12 * MINUTE)
        chat.add_user_turn()
        simulate_idle(chat, HOUR)
    assert plain_chat.get_summary().potential_savings["keep_warm"] == pytest.approx(
        plain_chat.proxied_meter.usd - keepalive_chat.proxied_meter.usd, rel=0.15
    )


def test_keepalives_stop_below_miss_cost_and_count_as_loss():
    chat = create_idle_chat()
    before = chat.get_summary().totals.net_usd
    assert simulate_idle(chat, 2 * HOUR) == 4
    assert 0 < before - chat.get_summary().totals.net_usd < chat.record.usage.prompt_tokens * (3.75 - 0.3) / 1e6


def test_pending_tool_call_gets_more_keepalives():
    chat = create_idle_chat()
    chat.run_small_calls(1)
    assert simulate_idle(chat, 2 * HOUR) == 7


def test_idle_limit_and_daily_budget_are_enforced():
    assert simulate_idle(create_idle_chat(max_idle_minutes=10), HOUR) == 2
    chat = create_idle_chat(max_usd_per_day=compute_budget(2))
    assert simulate_idle(chat, HOUR) == 2


def compute_budget(keepalive_count):
    """Return a daily budget that covers `keepalive_count` keepalives, even if the last one misses the cache."""
    return create_idle_chat().record.usage.prompt_tokens * (3.75 + 0.3 * (keepalive_count - 0.5)) / 1e6


def test_daily_budget_survives_statistics_reset_and_restarts_next_day():
    chat = create_idle_chat(max_usd_per_day=compute_budget(2))
    assert simulate_idle(chat, 10 * MINUTE) == 2
    chat.recorder.usage_store.reset_statistics()
    chat.add_user_turn()
    assert simulate_idle(chat, 10 * MINUTE) == 0
    chat.advance_clock(DAY)
    chat.add_user_turn()
    assert simulate_idle(chat, 10 * MINUTE) == 2


def test_keepalives_that_miss_stay_within_budget():
    chat = create_idle_chat(max_usd_per_day=compute_budget(2))
    scheduler = KeepaliveScheduler(chat.store, chat.recorder)
    for key in "abc":
        scheduler.add_entry(key, None, chat.turn, chat.record)
    chat.advance_clock(285)
    for entry in scheduler.claim_due_entries(chat.policy.settings):
        scheduler.record_response(entry, Usage(cache_write=chat.record.usage.prompt_tokens))
    assert 0 < chat.get_summary().totals.spend_usd <= compute_budget(2)


def test_no_keepalive_by_default_or_for_subscription_or_unpriced_model():
    default = MeteredChat(thinking=True)
    default.read_files("alpha", "beta")
    unpriced = create_idle_chat()
    unpriced.fields["model"] = "claude-unheard-of"
    unpriced.add_user_turn()
    assert [simulate_idle(chat, HOUR) for chat in (default, create_idle_chat(subscription=True), unpriced)] == [0, 0, 0]


def test_no_keepalive_after_suspend_beyond_ttl():
    assert simulate_idle(create_idle_chat(), HOUR, step_seconds=10 * MINUTE) == 0


def test_no_keepalive_for_bypass_exited_client_or_finished_subagent():
    bypassed = create_idle_chat()
    bypassed.store.overrides.update_overrides(bypass=True)
    exited = create_idle_chat()
    subagent = create_idle_chat()
    route = exited.store.routes.add_route(Route())
    exited.store.routes.mark_route_ended(route)
    exited.origin = Origin(route=route.id)
    subagent.origin = Origin(is_subagent=True)
    exited.add_user_turn()
    subagent.add_user_turn()
    assert [simulate_idle(chat, HOUR) for chat in (bypassed, exited, subagent)] == [0, 0, 0]


def test_disabling_keepalive_removes_entries():
    chat = create_idle_chat()
    scheduler = KeepaliveScheduler(chat.store, chat.recorder)
    scheduler.add_entry("key", None, chat.turn, chat.record)
    assert scheduler
    assert not scheduler.claim_due_entries(Settings())
    assert not scheduler


def test_no_compaction_while_cache_is_kept_alive():
    chat = create_idle_chat(thinking=False, files=())
    chat.read_files("small", lines=30)
    chat.run_small_calls()
    before = chat.sent[-1]
    assert simulate_idle(chat, 8 * MINUTE) == 1
    assert is_extension_of(chat.send_request(), before)


def test_no_keepalive_when_compaction_saves_more():
    chat = create_idle_chat(files=[f"module{number}" for number in range(24)], max_usd_per_day=100)
    assert simulate_idle(chat, HOUR) == 0


def test_keepalive_interval_follows_chosen_ttl():
    chat = MeteredChat(thinking=True)
    chat.enable_keepalive(max_idle_minutes=120)
    chat.set_cache_ttl("1h")
    chat.add_user_turn()
    assert simulate_idle(chat, 70 * MINUTE) == 1


def test_request_with_server_compaction_has_no_keepalive_body():
    assert build_keepalive_body(b'{"messages": [], "compaction": {}}') is None


def run_keepalive_addon(chat, handler, **headers):
    """Return the requests that the upstream receives in the ten minutes after the last call of `chat`."""
    settings = SimpleNamespace(get_settings=lambda: chat.policy.settings)
    addon = CacheKeepalive(SimpleNamespace(store=chat.store, recorder=chat.recorder, settings=settings), None)

    async def simulate_pause(url):
        request_headers = {name: value for name, value in (CLAUDE_HEADERS | headers).items() if value}
        flow = tflow.tflow(
            req=http.Request.make("POST", f"{url}/v1/messages?beta=true", json.dumps(chat.sent[-1]), request_headers)
        )
        get_flow_context(flow).turn = chat.turn
        with taddons.context():
            addon.schedule_keepalive(flow, chat.turn, chat.record)
            for _ in range(600):
                chat.advance_clock(1)
                await addon.send_due_keepalives()
            addon.done()

    with Upstream(handler) as upstream:
        asyncio.run(simulate_pause(upstream.url))
    return upstream.requests


def make_cache_hit_handler(chat, hit_ratio=1.0):
    usage = {"cache_read_input_tokens": int(chat.record.usage.prompt_tokens * hit_ratio), "input_tokens": 1}
    usage["output_tokens"] = 0
    return lambda request: MockResponse(json.dumps({"type": "message", "content": [], "usage": usage}).encode())


def test_keepalive_repeats_sent_request_with_zero_max_tokens(home):
    chat = create_idle_chat()
    first, _ = run_keepalive_addon(chat, make_cache_hit_handler(chat))
    assert first.json == chat.sent[-1] | {"max_tokens": 0, "stream": False}
    assert first.path == "/v1/messages?beta=true"
    assert first.headers.items() >= CLAUDE_HEADERS.items()
    assert chat.get_summary().totals.spend_calls == 2


@pytest.mark.parametrize(
    "headers",
    [
        {"x-api-key": "", "authorization": "Bearer sk-ant-oat01-dummy"},
        {"x-api-key": "sk-ant-oat01-dummy"},
        {"anthropic-beta": "oauth-2025-04-20"},
        {"x-api-key": "", "authorization": "Bearer of-a-kind-that-we-cannot-tell"},
    ],
)
def test_no_keepalive_with_subscription_token(headers):
    chat = create_idle_chat()
    assert run_keepalive_addon(chat, make_cache_hit_handler(chat), **headers) == []


def test_error_response_or_cache_miss_stops_keepalives():
    rejected_chat = create_idle_chat()
    evicted_chat = create_idle_chat()
    assert len(run_keepalive_addon(rejected_chat, lambda request: make_error_response(429, "slow down"))) == 1
    assert len(run_keepalive_addon(evicted_chat, make_cache_hit_handler(evicted_chat, 0.1))) == 1
    assert rejected_chat.get_summary().totals.spend_calls == 0
    assert evicted_chat.get_summary().totals.spend_calls == 1


def test_no_keepalive_for_request_with_thinking_budget():
    chat = create_idle_chat()
    chat.fields["thinking"] = {"type": "enabled", "budget_tokens": 2000}
    chat.add_response(make_text_block("Done."))
    assert run_keepalive_addon(chat, make_cache_hit_handler(chat)) == []


def test_keepalive_without_response_is_recorded_as_billed():
    chat = create_idle_chat()
    scheduler = KeepaliveScheduler(chat.store, chat.recorder)
    scheduler.add_entry("key", None, chat.turn, chat.record)
    chat.advance_clock(285)
    scheduler.record_response(*scheduler.claim_due_entries(chat.policy.settings), None)
    assert UsageStatistics(chat.store).list_recent_records(1)[0].usage == Usage(
        cache_read=chat.record.usage.prompt_tokens
    )
    assert not scheduler
