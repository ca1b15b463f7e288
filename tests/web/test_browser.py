"""The dashboard in headless Chromium."""

import re
import time
from datetime import date, timedelta

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from squeezr_addons.accounting.models import BlockLabel, Origin, Record
from squeezr_addons.ai import rate_limits
from squeezr_addons.ai.rate_limits import CircuitBreaker
from squeezr_addons.conversation.models import Rewrite
from squeezr_addons.protocols.models import Usage
from squeezr_addons.service.runtime import find_running_proxy
from tests.support.browser import SCRIPT_PAYLOAD, open_dashboard, select_page
from tests.support.proxy import wait_until
from tests.support.records import IDLE_MISS, build_read_request, build_record, extend_read_request

pytestmark = pytest.mark.real_client

UNKNOWN_VALUE = "\N{EN DASH}"


def locate_tile_value(page, label):
    return page.get_by_label(label, exact=True).locator(".figure")


def test_new_request_appears_live_and_matches_top_and_gain(page, proxy):
    proxy.run_cli("dashboard", env=proxy.environment | {"BROWSER": "true %s"})
    page.goto((proxy.home / "dashboard.html").as_uri())
    expect(page.get_by_text("squeezr run -- claude")).to_be_visible()
    assert proxy.token not in page.url
    assert page.evaluate("sessionStorage.token") == proxy.token
    page.evaluate("window.sameDocument = true")
    proxy.post_request(build_read_request()).raise_for_status()
    expect(page.locator(".links")).to_contain_text("claude-sonnet-4-6")
    expect(page.get_by_text("squeezr run -- claude")).to_be_hidden()
    assert page.evaluate("window.sameDocument")

    top_output = proxy.run_cli("top").stdout
    gain_output = proxy.run_cli("gain").stdout
    today = next(line for line in gain_output.splitlines() if "Today" in line).split()
    for label in ("Net money saved", "Net tokens saved", "Share of today"):
        value = locate_tile_value(page, label).inner_text()
        assert re.search("[1-9]", value)
        assert value in today
        assert re.search(f"{label} +{re.escape(value)} ", top_output)


def test_numbers_are_rounded_as_in_terminal(page, proxy):
    proxy.usage_store.add_record(build_record(time.time(), saved=5000, usd=0.125))
    open_dashboard(page, proxy)
    expect(locate_tile_value(page, "Share of today")).to_have_text(f"{6.25:.1f}%")
    expect(locate_tile_value(page, "Net money saved")).to_have_text(f"${0.125:.2f}")


def test_overrides_apply_and_persist_across_restart(page, proxy):
    open_dashboard(page, proxy)
    page.get_by_role("button", name="Aggressive").click()
    page.get_by_role("switch", name="AI compression").click()
    bypass = page.get_by_role("switch", name="Bypass")
    bypass.press("Space")
    expect(bypass).to_be_checked()
    expect(bypass).to_be_focused()
    request = build_read_request()
    proxy.post_request(request).raise_for_status()
    assert proxy.upstream.requests[-1].json == request

    previous_start = find_running_proxy(proxy.home).started
    page.get_by_role("link", name="Settings").click()
    page.get_by_role("button", name="Restart").click()
    wait_until(lambda: (runtime := find_running_proxy(proxy.home)) and runtime.started > previous_start)
    expect(page.get_by_text("It has restarted.")).to_be_visible()
    page.reload()
    expect(page.get_by_role("button", name="Aggressive")).to_have_attribute("aria-pressed", "true")
    expect(page.get_by_role("switch", name="AI compression")).to_be_checked()
    expect(bypass).to_be_checked()
    bypass.click()
    expect(bypass).not_to_be_checked()
    assert not proxy.store.overrides.get_overrides().bypass


def test_dashboard_without_token_shows_statistics_only(page, proxy):
    proxy.post_request(build_read_request("launch_code = 'tangerine'")).raise_for_status()
    page.goto(f"{proxy.url}/squeezr/dashboard")
    expect(locate_tile_value(page, "Net tokens saved")).to_have_text(re.compile("[1-9]"))
    expect(page.get_by_text("Shown only in a tab")).to_have_count(3)
    page.get_by_role("switch", name="Bypass").click()
    expect(page.get_by_role("alert")).to_contain_text("squeezr dashboard")
    select_page(page, "Requests")
    expect(page.locator(".list")).to_contain_text("read-only")
    assert "tangerine" not in page.content()
    assert not proxy.store.overrides.get_overrides().bypass
    open_dashboard(page, proxy)  # opens the URL with the token in the same tab
    expect(page.locator(".bars").last).to_contain_text("Read")


def test_period_buttons_navigate_history(page, proxy):
    for days, saved in ((400, 4000), (7, 300), (1, 20), (0, 1)):
        proxy.usage_store.add_record(build_record(time.time() - days * 86_400, saved))
    open_dashboard(page, proxy, "Savings")
    tokens = locate_tile_value(page, "Net tokens saved")
    title = page.get_by_role("heading", level=1)

    def press_button(name):
        page.get_by_role("button", name=name, exact=True).press("Enter")

    def get_saved_series():
        return page.evaluate("Chart.getChart(document.querySelectorAll('canvas')[1]).data.datasets[1].data")

    press_button("Day")
    expect(title).to_have_text(str(date.today()))
    expect(tokens).to_have_text("1")
    expect(page.get_by_role("button", name="Later")).to_be_disabled()
    press_button("Earlier")
    expect(title).to_have_text(str(date.today() - timedelta(1)))
    assert tokens.inner_text() == "20"
    assert len(get_saved_series()) == 24
    assert sum(get_saved_series()) == 20
    press_button("Later")
    expect(tokens).to_have_text("1")
    press_button("Month")
    expect(title).to_have_text(f"{date.today():%B %Y}")
    press_button("Week")
    expect(title).to_contain_text(" to ")
    press_button("Earlier")
    expect(tokens).to_have_text(re.compile("^3[02]0$"))
    press_button("All time")
    expect(tokens).to_have_text("4,321")
    assert sum(get_saved_series()) == 4321
    page.go_back()
    expect(tokens).to_have_text(re.compile("^3[02]0$"))


def test_html_in_result_or_name_is_rendered_as_text(page, proxy):
    proxy.usage_store.add_record(build_record(time.time(), name=SCRIPT_PAYLOAD))
    proxy.post_request(build_read_request(SCRIPT_PAYLOAD, model=SCRIPT_PAYLOAD)).raise_for_status()
    open_dashboard(page, proxy)
    for name in ("Overview", "Savings", "Requests"):
        page.get_by_role("link", name=name, exact=True).click()
        expect(page.locator("main")).to_contain_text(SCRIPT_PAYLOAD)
        assert page.locator("main script, main img").count() == 0
    expect(page.locator(".compare")).to_contain_text(SCRIPT_PAYLOAD)
    assert page.locator("main script, main img").count() == 0
    received, sent = page.locator(".pair", has_text=SCRIPT_PAYLOAD).locator("pre").all_text_contents()
    assert received.startswith(f"1\t{SCRIPT_PAYLOAD}\n")
    assert sent.startswith(f"{SCRIPT_PAYLOAD}\n")
    expect(page.locator(".change summary")).to_contain_text("line numbers")
    assert page.evaluate("window.hacked") is None


def test_request_list_explains_cache_miss_and_supports_keyboard(page, proxy):
    for number in range(1, 61):
        proxy.usage_store.add_record(build_record(time.time(), miss=IDLE_MISS if number == 59 else None))
    open_dashboard(page, proxy, "Requests")
    page.locator(".links [aria-current=true]").press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator(".detail")).to_contain_text("idle for 12 min")
    proxy.usage_store.add_record(build_record(time.time(), name="newest"))
    expect(page.locator(".links")).to_contain_text("newest")
    expect(page.locator(".detail")).to_contain_text("#59")
    page.get_by_role("button", name="Older").press("Enter")
    expect(page.locator(".links li")).to_have_count(11)


def test_carried_blocks_are_paginated(page, proxy):
    request = build_read_request(SCRIPT_PAYLOAD)
    for number in range(27):
        proxy.post_request(request).raise_for_status()
        request = extend_read_request(request, f"read{number}")
    wait_until(lambda: proxy.store.records.get_record(27))
    open_dashboard(page, proxy, "Requests")
    carried = page.locator(".card", has_text="Carried from earlier").locator(".change")
    expect(carried).to_have_count(25)
    page.get_by_role("button", name="Show older blocks").press("Enter")
    expect(carried).to_have_count(26)
    page.keyboard.press("Enter")
    expect(carried.last.locator(".compare")).to_contain_text(SCRIPT_PAYLOAD)


def test_purge_and_reset_clear_open_request(page, proxy):
    proxy.post_request(build_read_request("launch_code = 'tangerine'")).raise_for_status()
    open_dashboard(page, proxy)
    page.locator(".links a").click()
    expect(page.locator(".detail")).to_contain_text("tangerine")
    proxy.store.retention.purge_conversations()
    expect(page.locator(".detail")).to_contain_text("Not shown: 1 rewritten block")
    assert "tangerine" not in page.content()
    proxy.usage_store.reset_statistics()
    proxy.usage_store.add_record(build_record(time.time(), name="newest"))
    expect(page.locator(".links")).to_contain_text("newest")
    expect(page.locator(".detail")).to_have_text("There is no such request, or it is no longer kept.")


def test_unknown_values_are_dashes_and_misses_show_without_cache_use(page, proxy):
    record = build_record(time.time(), usd=0, miss=replace(IDLE_MISS, usd=0))
    proxy.usage_store.add_record(replace(record, usd=None, usage=Usage(uncached=75_000)))
    proxy.usage_store.add_record(Record("call", time.time(), status=529))
    proxy.usage_store.add_record(Record("call", time.time(), status=529, tokens_after=900, received_tokens=1200))
    open_dashboard(page, proxy, "Savings")
    expect(locate_tile_value(page, "Paid")).to_have_text(UNKNOWN_VALUE)
    expect(page.get_by_role("row", name="idle expiry").get_by_role("cell")).to_have_text(
        ["idle expiry", "1", UNKNOWN_VALUE]
    )
    expect(page.locator(".facts div", has_text="Saved before spend").locator("dd")).to_have_text(UNKNOWN_VALUE)
    select_page(page, "Requests")
    expect(page.locator(".headline dd")).to_have_text(["~1,200", "~900", *[UNKNOWN_VALUE] * 3])
    page.locator(".links a").nth(1).click()
    expect(page.locator(".headline dd")).to_have_text([UNKNOWN_VALUE] * 5)


def test_loss_has_loss_color_in_charts(page, proxy):
    proxy.usage_store.add_record(build_record(time.time(), saved=-12_000, usd=-0.04))
    open_dashboard(page, proxy, "Savings")
    expect(page.locator(".legend.inline", has_text="Lost")).to_have_count(2)
    colors = page.locator("canvas").evaluate_all(
        """canvases => canvases.map(canvas => Chart.getChart(canvas).getDatasetMeta(1).data
            .find(bar => bar.$context.raw < 0).options.backgroundColor)"""
    )
    expect(locate_tile_value(page, "Net money saved").locator(".loss")).to_have_css("color", colors[0])
    assert colors[0] == colors[1]


def test_diff_marks_only_removed_escape_sequences(page, proxy):
    lines = [f"{word} is built" for word in ("alpha", "beta", "gamma", "delta", "epsilon", "zeta")]
    received = "\n".join(f"\x1b[32m{line}\x1b[0m\r" for line in lines)
    proxy.store.originals.put_texts({"1": received})
    label = BlockLabel("Bash", "make all", rewrite=Rewrite(("\n".join(lines),), ("1",), tool="Bash"))
    proxy.usage_store.record_result("hook", Origin(), "Bash", 100, {"terminal": 40}, label=label)
    open_dashboard(page, proxy, "Requests")
    expect(page.locator(".change summary")).to_contain_text("make all")
    expect(page.locator(".stripped .control")).to_have_text([r"\x1b[32m", r"\x1b[0m"] * len(lines))
    assert page.locator(".gone, .new").count() == 0
    assert "\x1b" not in page.content()


def test_pages_fit_narrow_viewport(page, proxy):
    proxy.usage_store.add_record(build_record(time.time(), 10**11, 10**5, name="long" * 25, miss=IDLE_MISS))
    proxy.post_request(build_read_request("x" * 500)).raise_for_status()
    page.set_viewport_size({"width": 360, "height": 700})
    open_dashboard(page, proxy)
    for name, selector in (
        ("Overview", ".bars"),
        ("Savings", ".bars"),
        ("Requests", ".compare"),
        ("Settings", ".facts"),
    ):
        page.get_by_role("link", name=name, exact=True).click()
        expect(page.get_by_role("link", name=name, exact=True)).to_have_attribute("aria-current", "page")
        expect(page.locator(selector).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, name


def test_settings_page_copies_url_shows_breaker_sets_theme_and_stops_proxy(page, proxy):
    (proxy.home / "squeezr.toml").write_text('[compression]\nbackend = "local"\n')
    open_dashboard(page, proxy, "Settings")
    page.get_by_role("button", name=f"Copy {proxy.url}/v1").click()
    expect(page.get_by_role("alert")).to_have_text("Copied.")
    assert page.evaluate("navigator.clipboard.readText()") == f"{proxy.url}/v1"
    with rate_limits.edit_limiter_state(proxy.store) as limits:
        limits.breakers["local"] = CircuitBreaker(3, time.time())
    expect(page.locator(".facts")).to_contain_text(re.compile(r"open for \d+ s, after 3 failures"))
    page.get_by_role("button", name="Dark").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 22)")

    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#connection")).to_have_text("Offline")
    assert proxy.process.wait(60) == 0
    expect(page.get_by_text("It has stopped.")).to_be_visible()
    expect(page.locator(".facts")).not_to_contain_text("Uptime")
    proxy.restart_process()
    expect(page.locator("#connection")).to_have_text("Live")
    assert "Traceback" not in proxy.log_path.read_text()
