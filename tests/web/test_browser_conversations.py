"""Conversations, search, plan quota and advice in headless Chromium, over a store with more than 5,000 requests.

Set SCREENSHOT_DIRECTORY to save a screenshot of each view in each theme and width.
"""

import os
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from squeezr_addons.accounting import conversations
from squeezr_addons.accounting.models import BlockLabel, Origin
from squeezr_addons.accounting.savings import MISS_REMEDIES
from squeezr_addons.accounting.usage_store import QuotaWindow
from squeezr_addons.cli.formatting import format_usd
from tests.support.browser import SCRIPT_PAYLOAD, open_dashboard, select_page
from tests.support.chat import make_tool
from tests.support.metered import DAY, HOUR, FakeClock, MeteredChat
from tests.support.records import IDLE_MISS, build_record

pytestmark = pytest.mark.real_client

BULK_CALL_COUNT = 5000
LONG_CONVERSATION_ID = "ab" * 16
SHORT_CONVERSATION_COUNT = 55
CARD_COLORS = {"light": "rgb(255, 255, 255)", "dark": "rgb(22, 27, 34)"}


def add_call(proxy, record, *labels):
    proxy.usage_store.add_record(record, labels=labels)
    conversations.update_conversation(proxy.store, record, bytes.fromhex(record.conversation), None)


def add_bulk_calls(proxy, start_time):
    """Add one subscription conversation of `BULK_CALL_COUNT` calls, and more one-call ones than fit on a page."""
    with proxy.store.database.begin_transaction():
        for index in range(SHORT_CONVERSATION_COUNT):
            record = build_record(
                start_time, name="notes", conversation=f"{index:032x}", status=529 if not index else 200
            )
            add_call(proxy, record, BlockLabel("", f"Question {index} {SCRIPT_PAYLOAD}"))
        for index in range(BULK_CALL_COUNT):
            record = build_record(start_time + index, conversation=LONG_CONVERSATION_ID, is_subscription=True)
            record.origin = Origin("Codex", "/src/billing")
            record.tokens_after = 20_000 + 20 * index
            record.miss = IDLE_MISS if index % 1000 == 500 else None
            labels = (
                [BlockLabel("exec", f"pytest -v tests/test_case_{index}.py")]
                if index
                else [BlockLabel("", "Migrate billing.")]
            )
            add_call(proxy, record, *labels)


@pytest.fixture(scope="module")
def stored_records(shared_proxy):
    """The shared proxy with the bulk calls, then a conversation through the engine with a compaction and a subagent."""
    now = time.time()
    add_bulk_calls(shared_proxy, now - DAY)
    chat = MeteredChat(shared_proxy.home, thinking=True, clock=FakeClock(now - 2 * HOUR))
    chat.set_cache_ttl("1h")
    chat.origin = Origin("Claude Code", "/src/shop", session="session-1")
    chat.fields["tools"] += [make_tool("mcp__jira__search", "Searches issues. " * 200)]
    chat.add_tool_call("Bash", {"command": f"echo '{SCRIPT_PAYLOAD}'"}, SCRIPT_PAYLOAD)
    chat.read_files("<img src=x>", lines=300)
    chat.add_user_turn()
    chat.add_long_turn()
    subagent = chat.fork_conversation()
    subagent.messages = [{"role": "user", "content": "Find the callers."}]
    subagent.origin = replace(chat.origin, is_subagent=True)
    subagent.run_small_calls(2)
    chat.clock.now = time.time() - 60
    chat.run_small_calls(1)
    compaction_id = chat.record.id
    chat.run_small_calls(4)
    for used_pct in (10, 16):
        windows = {"5-hour": QuotaWindow(used_pct, now + HOUR), "weekly": QuotaWindow(used_pct + 30, now + 3 * DAY)}
        shared_proxy.usage_store.update_quota(build_record(now, name="Codex"), windows)
    return SimpleNamespace(proxy=shared_proxy, chat=chat, compaction_id=compaction_id)


def locate_fact(container, name):
    return container.locator(".facts div").filter(has_text=name).first.locator("dd")


def read_chart_points(page):
    script = "Chart.getChart(document.querySelector('canvas')).data.datasets.map(set => [set.label, set.data])"
    return dict(page.evaluate(script))


def test_conversation_shows_cost_chart_compaction_and_subagent(page, stored_records):
    open_dashboard(page, stored_records.proxy, "Conversations")
    expect(page.locator(".links [aria-current=true]")).to_contain_text(
        re.compile("Fix the bug.*shop.*1 compaction1 subagent")
    )
    expect(locate_fact(page, "Cost")).to_have_text(format_usd(stored_records.chat.proxied_meter.usd))
    points = read_chart_points(page)
    (compaction,) = points["Compaction"]
    assert compaction["call"]["id"] == stored_records.compaction_id
    assert [point["x"] for point in points["Cache miss"]] == [compaction["x"]]
    assert points["With Squeezr"][-1]["y"] == stored_records.chat.record.tokens_after
    assert points["Without Squeezr"][-1]["y"] == stored_records.chat.record.tokens_before
    expect(page.locator(".compaction")).to_contain_text(re.compile(r"cache expired.*Removed \d+ tool calls"))
    expect(page.locator(".index")).to_contain_text("module0.py")
    expect(page.locator(".index")).to_contain_text("<img src=x>")
    assert page.locator("main script, main img").count() == 0

    page.get_by_label("Subagents").get_by_role("link", name="Find the callers.").click()
    expect(locate_fact(page, "Calls")).to_have_text("2")
    expect(page.get_by_label("Compactions")).to_be_hidden()
    page.get_by_role("link", name="Show requests").click()
    expect(page.locator(".links li")).to_have_count(2)
    expect(page.get_by_label("Conversation").locator("option:checked")).to_have_text("shop: Find the callers.")


def test_countdown_runs_until_expiry(page, stored_records):
    page.clock.install()
    open_dashboard(page, stored_records.proxy, "Conversations")
    cache = page.get_by_label("Prompt cache")
    conversation = conversations.load_conversation(stored_records.proxy.store, stored_records.chat.record.conversation)
    expect(cache.get_by_role("timer")).to_have_text(re.compile(r"^5\d:\d\d$"))
    expect(locate_fact(cache, "before expiry")).to_have_text(format_usd(conversation.warm_usd))
    expect(locate_fact(cache, "after expiry")).to_have_text(format_usd(conversation.cold_usd))
    page.clock.fast_forward("30:00")
    expect(cache.get_by_role("timer")).to_have_text(re.compile(r"^2\d:\d\d$"))
    page.clock.fast_forward("30:00")
    expect(cache.get_by_role("timer")).to_have_text("Expired")
    expect(cache).not_to_contain_text("before expiry")


def test_switch_turns_compaction_off_and_on(page, stored_records):
    store = stored_records.proxy.store
    conversation = conversations.load_conversation(store, stored_records.chat.record.conversation)
    open_dashboard(page, stored_records.proxy, "Conversations")
    switch = page.get_by_role("switch", name="Allow for this conversation")
    for is_enabled in (False, True):
        switch.press("Space")
        expect(switch).to_be_checked(checked=is_enabled)
        expect(switch).to_be_focused()
        assert conversations.is_compaction_enabled(store, conversation) is is_enabled


def test_switch_is_replaced_by_reason_while_compaction_is_off(page, stored_records):
    open_dashboard(page, stored_records.proxy, "Conversations")
    switch = page.get_by_role("switch", name="Allow for this conversation")
    expect(switch).to_be_visible()
    stored_records.proxy.store.overrides.update_overrides(bypass=True)
    try:
        expect(page.get_by_text("Off (bypass)")).to_be_visible()
        expect(switch).to_have_count(0)
    finally:
        stored_records.proxy.store.overrides.update_overrides(bypass=False)


def test_long_conversation_charts_every_call_and_list_has_pages(page, stored_records):
    open_dashboard(page, stored_records.proxy, "Conversations")
    page.get_by_role("link", name="Migrate billing.").click()
    expect(locate_fact(page, "Cost (API-equivalent)")).to_have_text("$7,500.00")
    points = read_chart_points(page)
    assert len(points["With Squeezr"]) == BULK_CALL_COUNT
    assert len(points["Cache miss"]) == 5
    page.get_by_role("button", name="Older").click()
    expect(page.locator(".links li")).to_have_count(SHORT_CONVERSATION_COUNT + 2 - 50)
    expect(page.get_by_role("button", name="Older")).to_be_disabled()
    page.locator("canvas").click()
    expect(page.locator(".detail .blocks")).to_contain_text(re.compile(r"tests/test_case_2\d\d\d.py"))


def test_search_and_filters_find_requests(page, stored_records):
    open_dashboard(page, stored_records.proxy, "Requests")
    rows = page.locator(".links li")
    search_box = page.get_by_label("Search", exact=True)
    search_box.press_sequentially("CASE_1234.py pytest")
    expect(rows).to_have_text([re.compile("exec pytest -v tests/test_case_1234.py")])
    expect(search_box).to_be_focused()
    rows.first.click()
    page.reload()
    expect(search_box).to_have_value("CASE_1234.py pytest")
    expect(rows).to_have_count(1)
    search_box.clear()

    page.get_by_label("Outcome").select_option("miss")
    expect(rows).to_have_count(6)
    page.get_by_label("Project").select_option("billing")
    expect(rows).to_have_count(5)
    expect(page.locator(".detail")).to_contain_text("Answer before the countdown")
    page.get_by_label("Tool").select_option("Read")
    expect(page.locator(".list")).to_have_text("No request matches.")
    expect(page.locator(".detail")).to_be_empty()
    page.get_by_label("Project").select_option("")
    page.get_by_label("Outcome").select_option("compressed")
    expect(rows).to_have_count(13)
    expect(page.locator(".change summary").first).to_contain_text("/src/module11.py")
    page.get_by_label("Conversation").select_option(label="billing: Migrate billing.")
    expect(rows).to_have_count(0)


def test_search_text_and_commands_stay_text(page, stored_records):
    open_dashboard(page, stored_records.proxy, "Requests")
    search_box = page.get_by_label("Search", exact=True)
    search_box.fill(f"echo {SCRIPT_PAYLOAD}")
    expect(page.locator(".links li")).to_have_count(1)
    expect(page.locator(".blocks")).to_contain_text(SCRIPT_PAYLOAD)
    assert page.locator("main script, main img").count() == 0
    text = "100% a+b&outcome=miss #token=x /?\\ ' größe"
    search_box.fill(text)
    expect(page.locator(".list")).to_have_text("No request matches.")
    page.reload()
    expect(search_box).to_have_value(text)
    expect(page.get_by_label("Outcome")).to_have_value("")
    assert page.evaluate("window.hacked") is None


def test_pagination_resets_scroll_position(page, stored_records):
    open_dashboard(page, stored_records.proxy, "Requests")
    expect(page.locator(".change").first).to_be_visible()
    last_row = page.locator(".links a").last
    last_row.scroll_into_view_if_needed()
    last_href = last_row.get_attribute("href")
    page.get_by_role("button", name="Older").click()
    expect(last_row).not_to_have_attribute("href", last_href)
    expect(page.locator(".list")).to_have_js_property("scrollTop", 0)


def test_quota_and_advice_are_shown(page, stored_records):
    open_dashboard(page, stored_records.proxy)
    expect(page.get_by_role("meter", name="Codex, 5-hour")).to_have_attribute("aria-valuenow", "16")
    expect(page.get_by_label("Plan quota")).to_contain_text("saved about 2.0% of the quota")
    select_page(page, "Savings")
    page.get_by_role("button", name="All time").click()
    expect(page.get_by_label("Net money saved")).to_contain_text("API-equivalent")
    select_page(page, "What else to do")
    page.get_by_role("button", name="All time").click()
    miss = page.locator(".remedies li", has_text="idle expiry")
    expect(miss).to_contain_text(f"${stored_records.chat.get_summary().misses['idle expiry'].usd:.2f}6 misses")
    expect(miss).to_contain_text(MISS_REMEDIES["idle expiry"].replace("`", ""))
    expect(page.locator(".remedies li", has_text="jira")).to_contain_text(re.compile(r'\$\d.*MCP server.*"jira"'))
    page.get_by_role("link", name="Show requests with a miss").click()
    expect(page.locator(".links li")).to_have_count(6)


def test_conversation_views_show_no_names_without_token(page, stored_records):
    page.goto(f"{stored_records.proxy.url}/squeezr/dashboard#conversations")
    expect(page.locator(".list")).to_contain_text("read-only")
    select_page(page, "What else to do")
    expect(page.locator("main")).to_contain_text("Shown only in a tab")
    assert "jira" not in page.content()


@pytest.mark.parametrize("width", [1280, 400])
@pytest.mark.parametrize("theme", CARD_COLORS)
def test_views_fit_viewport(page, stored_records, theme, width):
    page.emulate_media(color_scheme=theme)
    page.set_viewport_size({"width": width, "height": 800})
    open_dashboard(page, stored_records.proxy)
    views = {
        "overview": ("overview", ".quota li"),
        "conversations": ("conversations", ".index"),
        "search": ("requests?q=module", ".compare"),
        "long-conversation": (f"conversations/{LONG_CONVERSATION_ID}", ".headline:has-text('Migrate')"),
        "compaction": ("requests?outcome=compaction", ".index"),
        "advice": ("advice/all", ".remedies li"),
    }
    for name, (fragment, selector) in views.items():
        page.goto(f"{stored_records.proxy.url}/squeezr/dashboard#{fragment}")
        expect(page.locator(selector).first).to_be_visible()
        expect(page.locator(".card:visible").first).to_have_css("background-color", CARD_COLORS[theme])
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        overflowing_cards = page.locator(".card").evaluate_all(
            "cards => cards.filter(card => card.scrollWidth > card.clientWidth).map(card => card.textContent)"
        )
        assert overflowing_cards == [], name
        directory = os.environ.get("SCREENSHOT_DIRECTORY")
        if directory:
            page.screenshot(path=Path(directory, f"{name}-{theme}-{width}.png"), full_page=True)
