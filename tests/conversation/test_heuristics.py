import pytest

from squeezr_addons.config.schema import AdaptiveSettings, CompressionSettings, Settings
from squeezr_addons.conversation.heuristics import compute_threshold, estimate_context_usage
from tests.support.chat import extract_original_id, make_policy


def make_log(name, line_count):
    return "\n".join(f"10:{n // 60:02}:{n % 60:02} INFO {name} is waiting for a worker" for n in range(line_count))


@pytest.mark.parametrize(
    ("context_usage", "expected_threshold"), [(0.0, 1500), (0.49, 1500), (0.5, 800), (0.8, 400), (0.95, 150)]
)
def test_threshold_decreases_with_context_usage(context_usage, expected_threshold):
    assert compute_threshold(Settings(), context_usage, 0) == expected_threshold


@pytest.mark.parametrize(("mode", "expected_threshold"), [("soft", 6000), ("aggressive", 400), ("critical", 150)])
def test_threshold_depends_on_mode(mode, expected_threshold):
    assert compute_threshold(Settings(CompressionSettings(mode=mode)), 0, 0) == expected_threshold


def test_configured_threshold_applies_when_adaptive_is_disabled():
    settings = Settings(CompressionSettings(threshold=2000), adaptive=AdaptiveSettings(enabled=False))
    assert compute_threshold(settings, 0.95, 0) == 2000


@pytest.mark.parametrize(
    ("model", "context_usage"),
    [("claude-sonnet-4-5", 0.5), ("claude-sonnet-4-20250514", 0.5), ("claude-opus-5-6", 0.1), ("someones-model", 0)],
)
def test_context_usage_depends_on_model_window(model, context_usage):
    assert estimate_context_usage(model, 400_000) == context_usage


@pytest.mark.parametrize("model", ["claude-fable-5-2", "claude-mythos-5-2", "claude-haiku-5-5"])
def test_newer_models_have_a_window_of_one_million_tokens(model):
    assert estimate_context_usage(model, 400_000) == 0.1


@pytest.mark.parametrize(("mode", "is_sampled"), [("normal", False), ("aggressive", True)])
def test_context_usage_lowers_the_sampling_limit_only_in_aggressive_modes(chat, mode, is_sampled):
    chat.policy = make_policy(mode=mode, compress_conversation=False)
    chat.fields["model"] = "claude-haiku-4-5"
    assert chat.run_command("./a", make_log("first", 25)) == make_log("first", 25)
    chat.add_user_turn("word " * 150_000)
    assert ("omitted" in chat.run_command("./b", make_log("second", 25))) == is_sampled
    assert chat.sent[-1]["messages"][2]["content"][0]["content"] == make_log("first", 25)


def test_repeated_expand_calls_raise_the_threshold(chat):
    chat.policy = make_policy(mode="aggressive")
    for name in ("first", "second"):
        sent_text = chat.run_command(f"./{name}", make_log(name, 40))
        chat.send_tool_result("squeezr_expand", {"id": extract_original_id(sent_text)}, "No such tool", is_error=True)
    assert chat.run_command("./third", make_log("third", 40)) == make_log("third", 40)
    assert "omitted" in chat.run_command("./fourth", make_log("fourth", 200))
