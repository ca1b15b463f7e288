import pytest

from squeezr_addons.config.loader import ConfigError, load_settings
from squeezr_addons.pricing import get_rates


def convert_to_per_million(rates):
    return [round(rate * 1e6, 6) for rate in rates]


@pytest.mark.parametrize(
    "model",
    [
        "claude-sonnet-4-5",
        "claude-sonnet-4-5-20250929",
        "claude-sonnet-4-5[1m]",
        "claude-sonnet-4-5@20250929",
        "anthropic/Claude-Sonnet-4.5",
        "global.anthropic.claude-sonnet-4-5-20250929-v1:0",
    ],
)
def test_model_aliases_have_same_rates(model):
    assert convert_to_per_million(get_rates(model, {})) == [3, 0.3, 3.75, 6, 15]


@pytest.mark.parametrize(
    "model", ["", "claude-sonnet-4-9", "gpt-5.5-ultra", "qwen2.5-coder:1.5b", "-v1" * 100_000], ids=len
)
def test_unknown_model_has_no_rates(model):
    assert get_rates(model, {}) is None


@pytest.mark.parametrize(
    ("model", "expected_input_price"),
    [
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", 3.3),
        ("anthropic.claude-sonnet-4-6", 3.3),
        ("us-gov.anthropic.claude-sonnet-4-6", 3.6),
        ("arn:aws:bedrock:eu-west-1:123456789012:inference-profile/eu.anthropic.claude-sonnet-4-6", 3.3),
        ("arn:aws:bedrock:eu-west-1:123456789012:inference-profile/global.anthropic.claude-sonnet-4-6", 3),
        ("arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/a1b2c3", None),
        ("locations/us-east5/claude-sonnet-4-5@20250929", 3.3),
        ("my-foundry-deployment", None),
    ],
)
def test_cloud_model_has_price_of_its_endpoint(model, expected_input_price):
    rates = get_rates(model, {})
    assert (rates and convert_to_per_million(rates)[0]) == expected_input_price


def test_large_prompt_uses_large_prompt_rates():
    assert convert_to_per_million(get_rates("gpt-5.5", {}, 272_000)) == [5, 0.5, 5, 5, 30]
    assert convert_to_per_million(get_rates("gpt-5.5", {}, 272_001)) == [10, 1, 10, 10, 45]


def load_settings_from_text(home, text):
    home.mkdir()
    (home / "squeezr.toml").write_text(text)
    return load_settings(home)


def test_user_prices_add_to_and_override_table(home):
    user_prices = load_settings_from_text(
        home, '[prices]\n"My-1.5" = {input = 1, output = 2}\n"gpt-5.5" = {input = 4, output = 8}'
    ).prices
    assert convert_to_per_million(get_rates("my-1.5", user_prices)) == [1, 1, 1, 1, 2]
    assert convert_to_per_million(get_rates("gpt-5.5-2026-04-23", user_prices))[0] == 4


@pytest.mark.parametrize("price", ["input = -1, output = 2", "input = 1", "input = 1, output = 2, inptu = 3"])
def test_invalid_price_is_rejected_with_reason(home, price):
    with pytest.raises(ConfigError, match=r"prices.* is not valid; .*(>= 0|`output`|`inptu`)"):
        load_settings_from_text(home, f"[prices]\nmine = {{{price}}}")


def test_custom_tools_variant_has_rates_of_its_model():
    assert get_rates("gemini-3.1-pro-preview-customtools", {}).input == pytest.approx(2e-6)


@pytest.mark.parametrize("model", ["gemini-3.6-flash", "gemini-3.7-flash", "gemini-3.8-flash"])
def test_gemini_flash_has_prices_of_2027(model):
    rates = get_rates(model, {})
    assert (rates.input, rates.read, rates.output) == pytest.approx((1.5e-6, 0.15e-6, 7.5e-6))
