"""Recorded costs and savings must match the provider's bill."""

import pytest

from squeezr_addons.accounting.models import Origin
from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.compression.text_scan import count_tokens
from squeezr_addons.protocols.anthropic import MessagesResponse
from squeezr_addons.protocols.models import ModelResponse, Usage
from tests.support.chat import extract_original_id, make_policy, make_source_lines, make_tool
from tests.support.metered import HOUR, MINUTE, MeteredChat
from tests.support.model import get_result_texts


def run_session(chat):
    chat.read_files("alpha", "beta", "alpha", "gamma", "beta", lines=150)
    chat.run_small_calls()
    chat.advance_clock(10 * MINUTE)
    chat.read_files("gamma", "delta", lines=150)
    chat.run_small_calls()


@pytest.mark.parametrize("thinking", [False, True], ids=["unsigned", "signed"])
@pytest.mark.parametrize(
    ("scale", "cache_control"), [(1, {"ttl": "5m"}), (1.3, {"ttl": "5m"}), (1, {"ttl": "1h"}), (1, None)]
)
def test_net_saving_equals_difference_between_bills(thinking, scale, cache_control):
    chat = MeteredChat(thinking=thinking, scale=scale)
    chat.fields["cache_control"] = cache_control
    run_session(chat)
    summary = chat.get_summary()
    assert summary.totals.cost_usd == pytest.approx(chat.proxied_meter.usd)
    assert summary.totals.net_usd == pytest.approx(chat.direct_meter.usd - chat.proxied_meter.usd, rel=0.02)
    for table in (summary.by_technique, summary.by_tool):
        assert sum(saving.usd for saving in table.values()) == pytest.approx(summary.totals.saved_usd)


def test_bypass_saves_nothing_despite_cache_discount():
    chat = MeteredChat(bypass=True)
    run_session(chat)
    summary = chat.get_summary()
    assert summary.totals.tokens_saved == 0
    assert summary.totals.net_usd == 0
    assert summary.by_technique == {}
    assert summary.totals.hit_pct > 80
    assert summary.skip_reasons == {"bypass": 18}


def test_dry_run_reports_potential_saving_separately():
    chat = MeteredChat(dry_run=True)
    run_session(chat)
    assert chat.get_summary().totals.tokens_saved == 0 < chat.get_summary().totals.would_save


def test_restart_does_not_change_statistics(home):
    uninterrupted = MeteredChat()
    restarted = MeteredChat(home)
    for chat in (uninterrupted, restarted):
        chat.read_files("alpha", "alpha", "beta")
        if chat is restarted:
            chat.restart_engine()
        chat.advance_clock(HOUR)
        chat.run_small_calls(3)
    assert restarted.get_summary().totals.net_usd == pytest.approx(uninterrupted.get_summary().totals.net_usd, rel=0.02)
    assert list(restarted.get_summary().misses) == ["idle expiry"]


def expand_last_result(chat):
    """Send the history, and add an expand call for its last result that the client fails and the proxy answers."""
    original_id = extract_original_id(get_result_texts(chat.send_request())[-1])
    chat.add_tool_call("squeezr_expand", {"id": original_id}, "No such tool", is_error=True)


def test_expanded_text_counts_as_loss():
    chat = MeteredChat()
    chat.read_files("alpha", "alpha")
    expand_last_result(chat)
    chat.run_small_calls(1)
    assert chat.record.tokens_before > chat.record.tokens_after
    assert -100 <= chat.record.saved_pct < 0
    chat.run_small_calls(1)
    summary = chat.get_summary()
    assert summary.totals.expands == 1
    assert summary.by_technique["expands"].usd < 0
    assert summary.totals.net_usd < 0
    assert summary.totals.tokens_saved < 0


def test_unknown_model_has_tokens_but_no_cost():
    chat = MeteredChat()
    chat.fields["model"] = "claude-sonnet-99"
    chat.read_files("alpha", "alpha", "beta")
    totals = chat.get_summary().totals
    assert totals.tokens_saved > 0
    assert totals.cost_usd == 0
    assert totals.saved_usd == 0
    assert totals.unpriced == 3


@pytest.mark.parametrize(("status", "error", "failed"), [(529, "", 1), (200, "Overloaded", 1), (200, "", 0)])
def test_call_without_usage_saves_no_money(status, error, failed):
    chat = MeteredChat()
    response = ModelResponse()
    chat.read_file("/a.py", make_source_lines(200))
    response.error = error
    record = chat.recorder.record_call(chat.turn, response, Origin(), status)
    assert record.usd is None
    assert record.saved_usd == 0
    assert (record.tokens_saved > 0) == (not failed)
    assert chat.get_summary().totals.failed == failed


def test_call_with_invalid_usage_has_no_cost():
    chat = MeteredChat()
    response = MessagesResponse()
    chat.send_request()
    response.read_event({"type": "message", "usage": {"input_tokens": 1000, "output_tokens": "many"}})
    record = chat.recorder.record_call(chat.turn, response, Origin())
    assert record.usd is None
    assert record.is_estimated


def test_cost_includes_provider_compaction_and_advisor():
    chat = MeteredChat()
    response = MessagesResponse()
    chat.send_request()
    counts = {"input_tokens": 1000, "output_tokens": 0, "cache_creation": None}
    kinds = [{"type": "compaction"}, {"type": "advisor_message", "model": "claude-haiku-4-5"}, {"type": "message"}]
    response.read_event({"type": "message", "usage": counts | {"iterations": [counts | kind for kind in kinds]}})
    record = chat.recorder.record_call(chat.turn, response, Origin())
    assert record.usd == pytest.approx(0.003 + 0.003 + 0.001)
    assert record.tokens_after == 1000


def edit_history(chat):
    chat.messages[2]["content"][0]["content"] = "[cleared]"


def send_unproxied_call(chat):
    chat.add_tool_call("Bash", {"command": "true"}, "ok", proxied=False)


@pytest.mark.parametrize(
    ("modify_chat", "reason", "detail"),
    [
        (lambda chat: chat.advance_clock(7 * MINUTE), "idle expiry", "idle for 7 min"),
        (lambda chat: chat.fields.update(model="claude-sonnet-4-5"), "model switch", "from claude-sonnet-4-6"),
        (lambda chat: chat.fields["tools"].append(make_tool("Grep")), "tools changed", ""),
        (lambda chat: chat.fields.update(system="Be brief."), "system changed", ""),
        (edit_history, "message changed", "message 3"),
        (send_unproxied_call, "Squeezr", "earlier text was sent in another form"),
    ],
)
def test_cache_miss_has_reason_and_cost(modify_chat, reason, detail):
    chat = MeteredChat(thinking=reason == "Squeezr")
    chat.read_files("alpha", "beta", "gamma", "delta", lines=150)
    assert not chat.get_summary().misses
    modify_chat(chat)
    chat.run_small_calls(1)
    miss = chat.record.miss
    assert miss.reason == reason
    assert miss.detail == detail
    assert miss.tokens > 4000
    assert miss.usd == pytest.approx(miss.tokens * (3.75 - 0.3) / 1e6)
    assert ("cache misses" in chat.record.by_technique) is (reason == "Squeezr")


def test_rewind_and_fork_are_not_cache_misses():
    chat = MeteredChat()
    chat.read_files("alpha", "beta", "gamma", "delta", lines=150)
    chat.fork_conversation(5).read_files("other", "another", lines=150)
    chat.run_small_calls(2)
    assert not chat.get_summary().misses


@pytest.mark.parametrize("ttl", ["client", "1h"])
@pytest.mark.parametrize(("idle_seconds", "reason"), [(2 * HOUR, "cache expired"), (0, "read cost")])
def test_saving_with_compaction_and_ttl_equals_difference_between_bills(home, ttl, idle_seconds, reason):
    chat = MeteredChat(home, thinking=True)
    chat.direct_meter.thinking_tokens = chat.proxied_meter.thinking_tokens = 900
    chat.set_cache_ttl(ttl)
    chat.read_files(*(f"module{number}" for number in range(12)), lines=300)
    chat.run_small_calls(3 if idle_seconds else 40)
    chat.add_user_turn()
    chat.advance_clock(idle_seconds)
    chat.run_small_calls(1)
    compaction = chat.record.compaction
    assert compaction.reason == reason
    assert compaction.tokens_after == chat.record.usage.prompt_tokens
    assert compaction.tokens_before > compaction.tokens_after + 30_000
    assert (compaction.write_usd > 0) == (reason == "read cost")
    assert (chat.record.miss is None) == (reason == "read cost")
    chat.restart_engine()
    chat.advance_clock(20 * MINUTE)
    chat.run_small_calls(3)
    summary = chat.get_summary()
    assert summary.totals.compactions == summary.totals.conversations == 1
    assert ("long TTL" in summary.by_technique) == ("long TTL premium" in summary.by_technique) == (ttl == "1h")
    direct_usd = chat.direct_meter.usd
    assert summary.totals.net_usd == pytest.approx(direct_usd - chat.proxied_meter.usd, abs=0.01 * direct_usd)


def test_long_ttl_without_pause_is_a_loss():
    chat = MeteredChat(mode="lossless")
    chat.set_cache_ttl("1h")
    chat.run_small_calls()
    net_usd = chat.get_summary().totals.net_usd
    assert net_usd < 0
    assert net_usd == pytest.approx(chat.direct_meter.usd - chat.proxied_meter.usd, rel=0.05)


def record_response(chat, usage, status=200, **attributes):
    """Send the chat's history without extending it, and return the record of a response with `usage`."""
    chat.send_request()
    response = ModelResponse()
    vars(response).update(attributes, usage=usage)
    return chat.recorder.record_call(chat.turn, response, chat.origin, status)


def test_consecutive_misses_of_an_automatic_cache_are_counted():
    chat = MeteredChat()
    chat.fields["model"] = "gpt-5.5"
    for cached_tokens in (0, 50_000, 0, 0, 0):
        chat.send_request()
        chat.turn.cache.client_ttl_seconds = None  # as in OpenAI's APIs
        response = ModelResponse()
        response.usage = Usage(50_000 - cached_tokens, cached_tokens)
        chat.recorder.record_call(chat.turn, response, chat.origin)
        chat.messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Go on."}]
    assert chat.get_summary().totals.misses == 3
    assert chat.get_summary().totals.missed_usd == pytest.approx(0.675)


def test_repeated_request_counts_its_rewrite_and_conversation_once():
    chat = MeteredChat()
    for _ in range(3):
        record_response(chat, Usage(3000))
    assert chat.get_summary().totals.conversations == 1
    chat.read_files("alpha", lines=150)
    rewrite_count = chat.get_summary().totals.shortened
    for _ in range(3):
        record_response(chat, Usage(3000))
    assert chat.get_summary().totals.shortened == rewrite_count + 1


def test_token_ratio_survives_restart(home):
    chat = MeteredChat(home, scale=1.3)
    chat.read_files("alpha", "beta", lines=150)
    chat.run_small_calls(2)
    saved_tokens = chat.record.tokens_saved
    chat.restart_engine()
    chat.run_small_calls(1)
    assert chat.record.tokens_saved == saved_tokens


@pytest.mark.parametrize(("usage", "status", "error"), [(Usage(3000), 200, "Overloaded"), (Usage(), 529, "")])
def test_failed_call_has_sizes_and_rewrites_but_no_saving(usage, status, error):
    chat = MeteredChat()
    chat.read_files("alpha", lines=150)
    record = record_response(chat, usage, status, error=error)
    assert record.has_failed
    assert record.by_technique == {}
    assert record.tokens_before > record.tokens_after > 1000
    assert len(UsageStatistics(chat.store).list_new_changes(record)) == 1


@pytest.mark.parametrize(("tiers", "expected_usd"), [(["fast"], 0.8), (["standard", "us"], 0.44), ([], 0.4)])
def test_cost_includes_tier_surcharge(tiers, expected_usd):
    chat = MeteredChat()
    chat.fields["model"] = "claude-opus-5-5"
    assert record_response(chat, Usage(100_000), price_tiers=tiers).usd == pytest.approx(expected_usd)


def test_result_cleared_by_server_is_not_credited():
    chat = MeteredChat()
    chat.read_files("alpha", lines=300)
    chat.run_small_calls(2)
    record = record_response(chat, Usage(cache_write=30_000), cleared_result_count=1)
    assert record.miss.reason == "context editing"
    assert "Read" in chat.record.by_tool
    assert "Read" not in record.by_tool


def test_tier_and_server_edits_are_read_from_the_response():
    response = MessagesResponse()
    edits = [{"type": "clear_tool_uses_20250919", "cleared_tool_uses": 3}]
    response.read_event(
        {"type": "message_delta", "usage": {"speed": "fast"}, "context_management": {"applied_edits": edits}}
    )
    assert "fast" in response.price_tiers
    assert response.cleared_result_count == 3


def test_binding_error_after_client_summary_is_not_counted():
    chat = MeteredChat()
    chat.messages[0]["content"] = "This session is being continued from a previous conversation."
    error = "thinking is bound to a different conversation"
    assert not record_response(chat, Usage(), 400, error=error).has_binding_error
    chat.run_small_calls(1)
    assert record_response(chat, Usage(), 400, error=error).has_binding_error


def test_shortest_ttl_applies_to_history():
    chat = MeteredChat()
    chat.fields["cache_control"] = None
    chat.fields["system"] = [{"type": "text", "text": "Hi.", "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    chat.messages[0]["content"] = [{"type": "text", "text": "Fix it.", "cache_control": {"type": "ephemeral"}}]
    assert record_response(chat, Usage(cache_write=50_000)).position.cache_ttl_seconds == 5 * MINUTE


@pytest.mark.parametrize(
    "text", ["请修复这个函数的错误并且运行测试。" * 600, "1043,22.75,9081\n" * 600], ids=["CJK", "CSV"]
)
def test_context_size_follows_token_density(text):
    chat = MeteredChat()
    chat.messages[0]["content"] = text
    chat.run_small_calls(1)
    assert chat.record.context["user"] == pytest.approx(count_tokens(text), rel=0.05)


def test_context_sizes_sum_to_prompt_tokens():
    chat = MeteredChat()
    chat.read_files("alpha", "beta", lines=300)
    context = chat.record.context
    assert sum(context.values()) == chat.record.usage.prompt_tokens
    assert max(context, key=context.get) == "results of Read"


def test_cache_advice_matches_difference_between_bills():
    chats = {name: MeteredChat(thinking=True) for name in ("none", "5m", "1h")}
    for name, chat in chats.items():
        chat.fields["cache_control"] = None if name == "none" else {"ttl": name}
        chat.set_cache_ttl("client")
        run_session(chat)
    costs = {name: chat.proxied_meter.usd for name, chat in chats.items()}
    assert chats["none"].get_summary().potential_savings["caching"] == pytest.approx(
        costs["none"] - costs["5m"], rel=0.02
    )
    assert chats["5m"].get_summary().potential_savings["long_cache"] == pytest.approx(
        costs["5m"] - costs["1h"], abs=0.002
    )


def test_subscription_gets_no_cache_advice():
    chat = MeteredChat()
    chat.policy = make_policy(subscription=True)
    run_session(chat)
    assert not chat.get_summary().potential_savings


@pytest.mark.parametrize("is_cached", [True, False])
def test_expand_call_cost_matches_provider_bill(is_cached):
    chat = MeteredChat()
    baseline_chat = MeteredChat()
    for current_chat in (chat, baseline_chat):
        current_chat.fields["cache_control"] = current_chat.fields["cache_control"] if is_cached else None
        current_chat.read_files("alpha", "alpha")
    expand_last_result(chat)
    for current_chat in (chat, baseline_chat):
        current_chat.run_small_calls(2)
    assert chat.get_summary().totals.net_usd == pytest.approx(
        baseline_chat.direct_meter.usd - chat.proxied_meter.usd, rel=0.15
    )
