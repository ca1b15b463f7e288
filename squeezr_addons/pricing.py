"""Token prices per model, from the bundled `prices.toml` and the user's configuration."""

import datetime
import math
import re
import tomllib
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from squeezr_addons.config.schema import Price
from squeezr_addons.protocols.models import Usage

_VENDOR_PREFIX = re.compile(r".*/|(?:[a-z-]+\.)?anthropic\.")
_RELEASE_SUFFIX = re.compile(r"(?:[-@]\d{8}|-\d{4}-\d\d-\d\d|-latest|-preview|-customtools|-v\d(?::\d)?|\[1m\]){1,4}$")
# A Bedrock id without `global.`, or a Vertex AI location. Every Claude model in the table has this surcharge.
_REGIONAL_MODEL = re.compile(r"(?:^|/)(?!global\.)(?:[a-z-]+\.)?anthropic\.claude|(?:^|/)locations/(?!global/).*claude")
_GOVCLOUD_MODEL = re.compile(r"(?:^|/)us-gov\.|^arn:aws-us-gov:")
_REGIONAL_PRICE_FACTOR = 1.1
_GOVCLOUD_PRICE_FACTOR = 1.2
_MAX_MODEL_NAME_LENGTH = 200
_TOKENS_PER_PRICE_UNIT = 1e6
_PRICE_FACTOR_BY_TIER = {"fast": 2.0, "priority": 2.0, "us": 1.1}


class Rates(NamedTuple):
    """Prices in USD per token. `read`, `write` and `write_long` are those of the prompt cache."""

    input: float = 0.0
    read: float = 0.0
    write: float = 0.0
    write_long: float = 0.0
    output: float = 0.0

    def compute_cost(self, usage: Usage) -> float:
        return self._compute_uncached_cost(usage) + self.read * usage.cache_read + self.output * usage.output

    def apply_tiers(self, tiers: Iterable[str]) -> "Rates":
        """Return these rates with the surcharge of each of `tiers`. An unknown tier has none."""
        factor = math.prod(_PRICE_FACTOR_BY_TIER.get(tier, 1.0) for tier in tiers)
        return Rates(*(rate * factor for rate in self))

    def compute_uncached_rate(self, usage: Usage) -> float:
        """Return the mean price of the prompt tokens that were not read from the cache, or `read` if all were."""
        token_count = usage.prompt_tokens - usage.cache_read
        if not token_count:
            return self.read
        return self._compute_uncached_cost(usage) / token_count

    def _compute_uncached_cost(self, usage: Usage) -> float:
        return self.input * usage.uncached + self.write * usage.cache_write + self.write_long * usage.cache_write_long


UNPRICED = Rates()


TYPICAL_RATES = Rates(input=1.0, read=0.1, write=1.25, write_long=2.0, output=5.0)
"""The usual ratios between prices, for decisions about a model whose price is unknown. They are not dollars."""


class _PriceTable(msgspec.Struct):
    date: datetime.date
    prices: dict[str, Price]


def get_price_table_date() -> datetime.date:
    return _load_price_table().date


def get_rates(model: str, user_prices: Mapping[str, Price], prompt_tokens: int = 0) -> Rates | None:
    """Return the rates of `model` for a prompt of `prompt_tokens`, or None if it has no price.

    `user_prices` overrides the bundled table. A price is never inferred from a similar name.
    """
    price = _find_user_price(model, user_prices)
    factor = 1.0
    if price is None:
        price = _load_price_table().prices.get(_normalize_model_name(model))
        factor = _get_regional_factor(model)
    if price is None:
        return None
    is_large_prompt = prompt_tokens > (price.large_above or prompt_tokens)
    return _compute_rates(price, is_large_prompt, factor)


def _find_user_price(model: str, user_prices: Mapping[str, Price]) -> Price | None:
    if model in user_prices:
        return user_prices[model]
    normalized_name = _normalize_model_name(model)
    for name, price in user_prices.items():
        if _normalize_model_name(name) == normalized_name:
            return price
    return None


@lru_cache(256)
def _get_regional_factor(model: str) -> float:
    """Return the factor on the list price for the cloud endpoint that `model` names."""
    name = model[-_MAX_MODEL_NAME_LENGTH:].lower()
    if _GOVCLOUD_MODEL.search(name):
        return _GOVCLOUD_PRICE_FACTOR
    return _REGIONAL_PRICE_FACTOR if _REGIONAL_MODEL.search(name) else 1.0


@lru_cache(256)
def _compute_rates(price: Price, is_large_prompt: bool, factor: float) -> Rates:
    read = price.input if price.cache_read is None else price.cache_read
    write = price.input if price.cache_write is None else price.cache_write
    write_long = write if price.cache_write_long is None else price.cache_write_long
    input_factor = factor
    output_factor = factor
    if is_large_prompt:
        input_factor *= price.large_input_factor
        output_factor *= price.large_output_factor
    input_scale = input_factor / _TOKENS_PER_PRICE_UNIT
    return Rates(
        input=price.input * input_scale,
        read=read * input_scale,
        write=write * input_scale,
        write_long=write_long * input_scale,
        output=price.output * output_factor / _TOKENS_PER_PRICE_UNIT,
    )


@lru_cache(256)
def _normalize_model_name(model: str) -> str:
    """Return `model` in lower case, without the prefix of a cloud or gateway and without a release suffix."""
    name = model[-_MAX_MODEL_NAME_LENGTH:].lower()
    name = _VENDOR_PREFIX.sub("", name)
    name = _RELEASE_SUFFIX.sub("", name)
    return name.replace(".", "-")


@cache
def _load_price_table() -> _PriceTable:
    text = Path(__file__).with_name("prices.toml").read_text(encoding="utf-8")
    table = msgspec.convert(tomllib.loads(text), _PriceTable)
    prices = {_normalize_model_name(model): price for model, price in table.prices.items()}
    return _PriceTable(table.date, prices)
