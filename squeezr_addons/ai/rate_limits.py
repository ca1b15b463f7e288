"""The limits on backend calls: the circuit breaker, the cloud rate limit and the governor.

Their state is kept in the store, so it survives a restart and is shared by the proxy and the gateways. `now` is always
the store's clock. A wait applies only while `now` is inside its interval, so setting the clock back cannot extend it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import msgspec
from msgspec import Struct, field

from squeezr_addons.ai.backends import DEFAULT, LOCAL, ZEST, NoBackendError, select_backend
from squeezr_addons.config.schema import Settings
from squeezr_addons.store.database import StoreError
from squeezr_addons.store.store import Store

BREAKER_FAILURES = 3
BREAKER_SECONDS = 60
MAX_CLOUD_CALLS = 20
CLOUD_WINDOW_SECONDS = 300
GOVERNOR_SECONDS = 1800

_MAX_GOVERNOR_LEVEL = 2
_MIN_ATTEMPTS = 6
_ATTEMPTS_PER_WINDOW = 20
_MIN_EXPANDS = 2
_MAX_REJECTED_RATIO = 0.5
_MAX_EXPANDED_RATIO = 0.2
_MAX_TRACKED_REWRITES = 100
_STATE_KEY = "ai state"

type BreakerState = Literal["closed", "open", "half-open"]
type GovernorState = Literal["normal", "raised", "paused"]


def get_remaining_seconds(start: float, duration: float, now: float) -> float:
    """Return the time from `now` to the end of the interval, or 0 if `now` is outside it."""
    if start <= now < start + duration:
        return start + duration - now
    return 0.0


class CircuitBreaker(Struct):
    """Opens for BREAKER_SECONDS after BREAKER_FAILURES consecutive failures. One more failure then reopens it."""

    failures: int = 0
    failed_at: float = 0.0
    error: str = ""

    def get_open_seconds(self, now: float) -> float:
        """Return how much longer the breaker stays open, or 0."""
        if self.failures < BREAKER_FAILURES:
            return 0.0
        return get_remaining_seconds(self.failed_at, BREAKER_SECONDS, now)

    def get_state(self, now: float) -> BreakerState:
        if self.get_open_seconds(now):
            return "open"
        return "half-open" if self.failures >= BREAKER_FAILURES else "closed"

    def record_failure(self, error: str, now: float) -> None:
        self.failures += 1
        self.failed_at = now
        self.error = error


class CloudRateLimiter(Struct):
    """Allows MAX_CLOUD_CALLS in a sliding window of CLOUD_WINDOW_SECONDS."""

    times: list[float] = []

    def get_recent_calls(self, now: float) -> list[float]:
        return [called_at for called_at in self.times if abs(now - called_at) < CLOUD_WINDOW_SECONDS]

    def try_acquire_call(self, now: float) -> bool:
        """Record a call and return True, or return False if the window is full."""
        recent_calls = self.get_recent_calls(now)
        if len(recent_calls) >= MAX_CLOUD_CALLS:
            return False
        self.times = [*recent_calls, now]
        return True


class Governor(Struct):
    """Restricts AI compression while its rewrites are often rejected or expanded.

    Each window of attempts with too many of either raises the level. Levels 1 and 2 each double the minimum text
    length, and level 3 pauses. A window within the limits, or GOVERNOR_SECONDS without a change, lowers the level.
    """

    stored_level: int = field(default=0, name="raised")
    """The level at `changed_at`."""
    changed_at: float = 0.0
    attempt_count: int = field(default=0, name="tried")
    rejected_count: int = field(default=0, name="rejected")
    expanded_count: int = field(default=0, name="expanded")
    unexpanded_ids: list[str] = field(default_factory=list, name="forms")
    """The original ids of the latest rewrites that have not been expanded."""

    def get_backoff_level(self, now: float) -> int:
        elapsed_periods = int(abs(now - self.changed_at) // GOVERNOR_SECONDS)
        return max(0, self.stored_level - elapsed_periods)

    def get_min_length(self, base_length: int, now: float) -> int:
        """Return `base_length`, doubled for each level."""
        return base_length << min(self.get_backoff_level(now), _MAX_GOVERNOR_LEVEL)

    def get_pause_seconds(self, now: float) -> float:
        """Return how much longer AI compression is paused, or 0."""
        if self.stored_level <= _MAX_GOVERNOR_LEVEL:
            return 0.0
        return get_remaining_seconds(self.changed_at, GOVERNOR_SECONDS, now)

    def get_state(self, now: float) -> GovernorState:
        if self.get_pause_seconds(now):
            return "paused"
        return "raised" if self.get_backoff_level(now) else "normal"

    def record_acceptance(self, original_id: str, now: float) -> None:
        self.attempt_count += 1
        self.unexpanded_ids = [*self.unexpanded_ids, original_id][-_MAX_TRACKED_REWRITES:]
        self._update_level(now)

    def record_rejection(self, now: float) -> None:
        self.attempt_count += 1
        self.rejected_count += 1
        self._update_level(now)

    def record_expand(self, original_id: str, now: float) -> None:
        if original_id in self.unexpanded_ids:
            self.unexpanded_ids = [other_id for other_id in self.unexpanded_ids if other_id != original_id]
            self.expanded_count += 1
            self._update_level(now)

    def _update_level(self, now: float) -> None:
        if self._has_excess_rejections() or self._has_excess_expands():
            self._start_window(self.get_backoff_level(now) + 1, now)
        elif self.attempt_count >= _ATTEMPTS_PER_WINDOW:
            self._start_window(self.get_backoff_level(now) - 1, now)

    def _has_excess_rejections(self) -> bool:
        return self.attempt_count >= _MIN_ATTEMPTS and self.rejected_count > _MAX_REJECTED_RATIO * self.attempt_count

    def _has_excess_expands(self) -> bool:
        accepted_count = self.attempt_count - self.rejected_count
        return self.expanded_count >= _MIN_EXPANDS and self.expanded_count > _MAX_EXPANDED_RATIO * accepted_count

    def _start_window(self, level: int, now: float) -> None:
        self.stored_level = min(max(level, 0), _MAX_GOVERNOR_LEVEL + 1)
        self.changed_at = now
        self.attempt_count = 0
        self.rejected_count = 0
        self.expanded_count = 0


class LimiterState(Struct):
    breakers: dict[str, CircuitBreaker] = {}
    """Keyed by backend name."""
    cloud: CloudRateLimiter = field(default_factory=CloudRateLimiter)
    governor: Governor = field(default_factory=Governor)
    local_call: tuple[float, float] = (0.0, 0.0)
    """The start time and maximum duration of the running call to the local model."""
    outcomes: dict[str, int] = {}
    """The number of texts with each `Outcome.reason`, among those that passed screening."""


def load_limiter_state(store: Store) -> LimiterState:
    return msgspec.json.decode(store.database.get_meta(_STATE_KEY) or b"{}", type=LimiterState)


@contextmanager
def edit_limiter_state(store: Store) -> Iterator[LimiterState]:
    """Yield the state inside a transaction, and save it unless the block raises."""
    with store.database.begin_transaction():
        state = load_limiter_state(store)
        yield state
        store.database.set_meta(_STATE_KEY, msgspec.json.encode(state))


def record_ai_expand(store: Store, original_id: str) -> None:
    """Tell the governor that `original_id` was expanded. Ids that belong to no AI rewrite are ignored."""
    with suppress(StoreError):  # the expand call must succeed even if the count is lost
        if original_id in load_limiter_state(store).governor.unexpanded_ids:
            with edit_limiter_state(store) as state:
                state.governor.record_expand(original_id, store.clock())


class AiStatus(Struct, frozen=True):
    """The backend and the state of its limits, for the command line and the dashboard."""

    is_enabled: bool = msgspec.field(name="enabled")
    backend: str
    """If `compression.backend` is unset, the backend in use, or both candidates while AI compression is off."""
    model: str
    """The local model if `backend` is `auto`."""
    backend_error: str = msgspec.field(name="problem")
    """The reason why the backend cannot be called at all, such as a missing key."""
    breaker: BreakerState
    breaker_seconds: int
    failure_count: int = msgspec.field(name="failures")
    last_error: str
    governor: GovernorState
    paused_seconds: int
    min_length: int = msgspec.field(name="floor")
    """The minimum text length, in characters."""
    cloud_calls: int
    cloud_limit: int
    outcomes: dict[str, int]


def get_ai_status(store: Store, settings: Settings) -> AiStatus:
    """Return the current status. No model is called, and Ollama is not contacted while AI compression is off."""
    now = store.clock()
    state = load_limiter_state(store)
    backend_name: str = settings.compression.backend
    model = ""
    backend_error = ""
    is_enabled = store.overrides.get_overrides().is_ai_enabled(settings)
    if backend_name == DEFAULT and settings.local.enabled and not is_enabled:
        backend_name = f"{LOCAL} or {ZEST}"
        model = f"{LOCAL} if Ollama has {settings.local.compression_model}"
    else:
        try:
            backend = select_backend(settings, store.home)
            model = backend.model
            if backend_name == DEFAULT:
                backend_name = backend.name
        except NoBackendError as error:
            backend_error = str(error)
    breakers = [breaker for name, breaker in state.breakers.items() if backend_name in (name, "auto")]
    latest_breaker = max(breakers, key=lambda breaker: breaker.failed_at, default=CircuitBreaker())
    return AiStatus(
        is_enabled=is_enabled,
        backend=backend_name,
        model=model,
        backend_error=backend_error,
        breaker=latest_breaker.get_state(now),
        breaker_seconds=round(latest_breaker.get_open_seconds(now)),
        failure_count=latest_breaker.failures,
        last_error=latest_breaker.error,
        governor=state.governor.get_state(now),
        paused_seconds=round(state.governor.get_pause_seconds(now)),
        min_length=state.governor.get_min_length(settings.ai.min_characters, now),
        cloud_calls=len(state.cloud.get_recent_calls(now)),
        cloud_limit=MAX_CLOUD_CALLS,
        outcomes=state.outcomes,
    )
