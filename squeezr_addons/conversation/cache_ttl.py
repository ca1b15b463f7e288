"""Whether a conversation's prompt cache has expired, and which TTL its next request gets.

A long TTL costs a premium on every write, and prevents the misses after pauses between the two TTLs. It can be
chosen only while nothing is cached, because a live prefix is not promoted. It can be given up at a compaction.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import msgspec

from squeezr_addons.conversation.call_usage import USAGE_KEY, CallUsage, load_model_calls
from squeezr_addons.conversation.models import History, Policy, decode_struct
from squeezr_addons.pricing import TYPICAL_RATES, Rates, get_rates
from squeezr_addons.prompt_cache import MAX_DEFAULT_TTL_SECONDS
from squeezr_addons.protocols.models import OPENAI_CACHE_TTL_OPTIONS, Request
from squeezr_addons.store.store import Store

# A request reaches the provider a little after it leaves the proxy.
_EXPIRY_MARGIN_SECONDS = 10
# The user's other conversations weigh as much as this many of the conversation's own pauses.
_PRIOR_WEIGHT = 3
# If the conversation ends now, the premium is lost. Until pauses are the rule, it is limited to a share of the bill.
_MAX_PREMIUM_SHARE = 0.15
# After this many misses, the premium on a prompt of constant size is within that share of the writes alone.
_REGULAR_PAUSE_COUNT = 3
_REGULAR_PAUSE_SHARE = 0.9
# Counts are halved at this many conversations, so that recent conversations weigh more.
_MAX_CONVERSATION_COUNT = 200


class PauseCounts(msgspec.Struct, frozen=True):
    """How a user's conversations of one workload have paused. A pause is medium if only the long TTL covers it."""

    conversations: float = 0
    conversations_with_medium_pause: float = 0
    medium_pauses: float = 0
    long_pauses: float = 0


@dataclass(slots=True)
class CacheState:
    """The prompt cache as one request finds it."""

    requested_at: float
    client_ttl_seconds: int | None
    """None if neither the request nor the model's prices tell."""
    ttl_options: tuple[int, int] | None = None
    """The default and the long TTL, if the request can have either."""
    idle_seconds: float | None = None
    """The time since the preceding request or a keepalive. None if no preceding request is known."""
    is_expired: bool = False
    had_long_ttl: bool = False
    has_long_ttl: bool = False
    """The request is sent with the long TTL instead of the client's."""

    @property
    def ttl_seconds(self) -> int | None:
        """The TTL with which the request is sent."""
        return self.ttl_options[1] if self.ttl_options and self.has_long_ttl else self.client_ttl_seconds


def load_cache_state(store: Store, request: Request, history: History, policy: Policy) -> CacheState:
    """Return the state of the cache, with the TTL of the preceding request carried on."""
    options = request.cache_ttl_options
    if options == OPENAI_CACHE_TTL_OPTIONS and not _has_openai_cache_options(request, policy):
        options = None
    state = CacheState(store.clock(), options[0] if options else request.cache_ttl_seconds, options)
    previous_hash = history.previous_request_hash
    previous = (
        store.last_request_times.get_idle_time(previous_hash, history.last_response_key) if previous_hash else None
    )
    if previous:
        state.idle_seconds = previous.seconds
        # Without a TTL, as on a local server, the expiry time of a cache is unknown.
        state.is_expired = previous.seconds > (previous.ttl_seconds or MAX_DEFAULT_TTL_SECONDS) + _EXPIRY_MARGIN_SECONDS
        state.had_long_ttl = options is not None and previous.ttl_seconds == options[1]
        state.has_long_ttl = state.had_long_ttl and _can_change_ttl(store, state, policy)
    return state


def choose_cache_ttl(store: Store, state: CacheState, request: Request, history: History, policy: Policy) -> None:
    """Set `state.has_long_ttl` if this request is one at which the TTL may change."""
    can_lengthen = state.is_expired or history.last_turn_start == 0
    if not state.ttl_options or not (can_lengthen or state.idle_seconds is None or history.new_compaction):
        return
    if not _can_change_ttl(store, state, policy):
        return
    if policy.settings.prompt_cache.ttl == "1h":
        state.has_long_ttl = state.has_long_ttl or can_lengthen or state.idle_seconds is None
    elif request.is_auxiliary or (history.last_turn_start == 0 and not request.can_add_tool):
        return
    elif can_lengthen or state.has_long_ttl:
        state.has_long_ttl = _is_long_ttl_cheaper(store, state, request, history, policy)


def record_pause(store: Store, state: CacheState, request: Request, history: History, policy: Policy) -> None:
    """Add an answered request to the user's `PauseCounts`, if it starts a conversation or follows a pause."""
    if not state.ttl_options or request.is_auxiliary:
        return
    short_ttl, long_ttl = state.ttl_options
    is_first = history.last_turn_start == 0 and request.can_add_tool
    # `idle_seconds` would miss a pause that a keepalive or a fork interrupted.
    [body] = store.turns.get_response_data(USAGE_KEY, [history.previous_request_hash])
    pause_seconds = state.requested_at - decode_struct(body, CallUsage).started_at if body else 0
    if not is_first and pause_seconds <= short_ttl:
        return
    is_medium = short_ttl < pause_seconds <= long_ttl
    is_first_medium = False
    if is_medium:
        timestamps = [usage.started_at for usage in _load_usages(store, history)]
        is_first_medium = not count_pauses(timestamps, state.ttl_options).medium_pauses
    counts = _load_pause_counts(store, state.ttl_options, policy)
    weight = 0.5 if counts.conversations >= _MAX_CONVERSATION_COUNT else 1
    counts = PauseCounts(
        conversations=weight * counts.conversations + is_first,
        conversations_with_medium_pause=weight * counts.conversations_with_medium_pause + is_first_medium,
        medium_pauses=weight * counts.medium_pauses + is_medium,
        long_pauses=weight * counts.long_pauses + (pause_seconds > long_ttl),
    )
    save_pause_counts(store, state.ttl_options, policy, counts)


def count_pauses(timestamps: Sequence[float], ttl_options: tuple[int, int]) -> PauseCounts:
    """Return what a conversation with calls at `timestamps` adds to its user's pause counts."""
    short_ttl, long_ttl = ttl_options
    pauses = [later - earlier for earlier, later in pairwise(timestamps)]
    medium_count = sum(short_ttl < pause <= long_ttl for pause in pauses)
    return PauseCounts(1, min(1, medium_count), medium_count, sum(pause > long_ttl for pause in pauses))


def save_pause_counts(store: Store, ttl_options: tuple[int, int], policy: Policy, counts: PauseCounts) -> None:
    store.database.set_meta(_get_counts_key(ttl_options, policy), msgspec.json.encode(counts))


def record_ttl_rejection(store: Store, upstream: str) -> None:
    store.database.set_meta(_get_rejection_key(upstream), 1)


def _has_openai_cache_options(request: Request, policy: Policy) -> bool:
    """Return True for OpenAI's models that bill cache writes, the only ones that take a TTL."""
    rates = get_rates(request.model, policy.settings.prices)
    return "gpt-" in request.model and rates is not None and rates.write_long > rates.write


def _can_change_ttl(store: Store, state: CacheState, policy: Policy) -> bool:
    if policy.settings.prompt_cache.ttl == "client" or not policy.can_edit_beyond_results:
        return False
    if policy.subscription and state.ttl_options == OPENAI_CACHE_TTL_OPTIONS:
        return False
    return not store.database.get_meta(_get_rejection_key(policy.upstream))


def _is_long_ttl_cheaper(store: Store, state: CacheState, request: Request, history: History, policy: Policy) -> bool:
    """Return True if the expected cost of a miss at the next pause exceeds the expected loss of the premium.

    Both apply to the prompt as it is at that pause, so its size cancels out.
    """
    assert state.ttl_options
    rates = get_rates(request.model, policy.settings.prices) or TYPICAL_RATES
    usages = _load_usages(store, history)
    own_counts = count_pauses([*(usage.started_at for usage in usages), state.requested_at], state.ttl_options)
    medium_count = own_counts.medium_pauses
    counts = _load_pause_counts(store, state.ttl_options, policy)
    # Each sequence of requests ends in a medium pause, a long pause or the end of its conversation.
    prior = (counts.medium_pauses + 1) / (counts.medium_pauses + counts.long_pauses + counts.conversations + 2)
    probability = (medium_count + _PRIOR_WEIGHT * prior) / (medium_count + own_counts.long_pauses + _PRIOR_WEIGHT)
    if probability * (rates.write - rates.read) <= (1 - probability) * (rates.write_long - rates.write):
        return False
    pausing_share = (counts.conversations_with_medium_pause + 1) / (counts.conversations + 2)
    if medium_count >= _REGULAR_PAUSE_COUNT or pausing_share >= _REGULAR_PAUSE_SHARE:
        return True
    # What a compaction saves covers the premium.
    return state.had_long_ttl or history.compaction is not None or _is_premium_small(usages, rates)


def _is_premium_small(usages: Sequence[CallUsage], rates: Rates) -> bool:
    if not usages:
        return False
    prompt_tokens = usages[-1].prompt_tokens
    bill = rates.write * prompt_tokens
    for usage in usages:
        bill += rates.read * usage.cache_read_tokens + rates.output * usage.output_tokens
        bill += rates.write * (usage.prompt_tokens - usage.cache_read_tokens)
    return (rates.write_long - rates.write) * prompt_tokens <= _MAX_PREMIUM_SHARE * bill


def _load_usages(store: Store, history: History) -> list[CallUsage]:
    return [call.usage for call in load_model_calls(history, store.turns) if call.usage]


def _load_pause_counts(store: Store, ttl_options: tuple[int, int], policy: Policy) -> PauseCounts:
    return msgspec.json.decode(store.database.get_meta(_get_counts_key(ttl_options, policy)) or b"{}", type=PauseCounts)


def _get_counts_key(ttl_options: tuple[int, int], policy: Policy) -> str:
    return f"pauses {policy.workload} {ttl_options[0]}"


def _get_rejection_key(upstream: str) -> str:
    return f"ttl rejected {upstream}"
