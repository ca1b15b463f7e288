import pytest

from squeezr_addons.accounting.models import CacheMiss, Record
from squeezr_addons.accounting.savings import DirectCacheUse, add_savings
from squeezr_addons.accounting.token_counts import RequestTokenCounts, TokenCounts
from squeezr_addons.pricing import get_rates
from squeezr_addons.protocols.models import Usage


def test_miss_caused_by_squeezr_does_not_increase_value_of_saved_tokens():
    rates = get_rates("claude-sonnet-4-6", {}, 0)
    miss = CacheMiss("Squeezr", 10_000, 10_000 * (rates.write - rates.read))
    record = Record("call", 0, usage=Usage(cache_write=10_000), miss=miss)
    old_counts = TokenCounts({"user": 10_000}, {("folding", "Read"): 30_000})
    add_savings(
        record,
        RequestTokenCounts(TokenCounts(), old_counts, TokenCounts()),
        1.0,
        rates,
        DirectCacheUse(rewritten_tokens=10_000),
    )
    assert record.saved_usd == pytest.approx(40_000 * rates.read - 10_000 * rates.write)
