"""The TTLs of providers' prompt caches, and the schedule of keepalive requests that extend them."""

from dataclasses import dataclass

from squeezr_addons.config.schema import KeepaliveSettings
from squeezr_addons.pricing import Rates

SHORT_TTL_SECONDS = 300
LONG_TTL_SECONDS = 3600

# The TTL that is assumed if a request specifies none depends on the purpose.
MIN_DEFAULT_TTL_SECONDS = 300
"""For diagnosing a miss: after this time, expiry is a possible reason."""
TYPICAL_DEFAULT_TTL_SECONDS = 1800
"""For simulating the cache in a replay."""
MAX_DEFAULT_TTL_SECONDS = 24 * 3600
"""For compaction: no provider keeps a cache entry longer."""

KEEPALIVE_TECHNIQUE = "keeping warm"
_KEEPALIVE_LEAD_SECONDS = 15
_TOOL_RETURN_PROBABILITY = 0.75
_USER_RETURN_PROBABILITY = 0.5
_CALLS_AFTER_COMPACTION = 20


@dataclass(frozen=True, slots=True)
class KeepaliveSchedule:
    ttl_seconds: int
    max_keepalives: int

    @property
    def interval_seconds(self) -> int:
        return self.ttl_seconds - _KEEPALIVE_LEAD_SECONDS

    def count_keepalives(self, idle_seconds: float) -> int:
        """Return the number of keepalive requests sent during a pause of `idle_seconds`."""
        return min(self.max_keepalives, int(max(0.0, idle_seconds) // self.interval_seconds))

    def is_cache_alive_after(self, idle_seconds: float) -> bool:
        return idle_seconds <= self.max_keepalives * self.interval_seconds + self.ttl_seconds


def has_cache_expired(idle_seconds: float, ttl_seconds: int | None) -> bool:
    """Return True if a cache entry may have expired. `ttl_seconds` is None or 0 if the request specified no TTL."""
    return idle_seconds > (ttl_seconds or MIN_DEFAULT_TTL_SECONDS)


def get_max_ttl(ttl_seconds: int | None) -> int:
    """Return the longest time that a request's cache entry can last. `ttl_seconds` is None if it specifies no TTL."""
    if ttl_seconds is None:
        return MAX_DEFAULT_TTL_SECONDS
    return ttl_seconds


def get_write_rate(rates: Rates, ttl_seconds: int) -> float:
    """Return the price of writing one token to a cache with this TTL."""
    if ttl_seconds >= LONG_TTL_SECONDS:
        return rates.write_long
    return rates.write


def plan_keepalives(
    rates: Rates, ttl_seconds: int, settings: KeepaliveSettings, *, is_awaiting_tool: bool, compactable_ratio: float = 0
) -> KeepaliveSchedule:
    """Return a schedule in which each keepalive costs less than the expected cost of the miss that it prevents.

    A keepalive reads the prompt and a miss writes it, so the prompt size cancels out. `compactable_ratio` is the
    fraction of the prompt that could be compacted after a miss, which makes the miss cheaper.

    Pause lengths are heavy-tailed: a pause that has lasted n intervals ends in the next one with a probability of
    about 1 / (n + 1), if it ends at all.
    """
    write_cost = get_write_rate(rates, ttl_seconds) * (1 - compactable_ratio)
    read_cost = rates.read * (1 + compactable_ratio * _CALLS_AFTER_COMPACTION)
    miss_cost = write_cost - read_cost
    return_probability = _TOOL_RETURN_PROBABILITY if is_awaiting_tool else _USER_RETURN_PROBABILITY
    break_even_count = 0
    if rates.read:
        break_even_count = int(return_probability * miss_cost / rates.read) - 1
    allowed_count = settings.max_idle_minutes * 60 // ttl_seconds
    return KeepaliveSchedule(ttl_seconds, max(0, min(break_even_count, allowed_count)))
