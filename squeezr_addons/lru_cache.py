"""A least-recently-used cache that is bounded by the total weight of its values."""

import sys
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any
from weakref import WeakSet

ACTIVE_SECONDS = 300

_growing_caches: "WeakSet[LruCache[Any, Any]]" = WeakSet()
_growing_caches_lock = threading.Lock()


@dataclass(slots=True)
class _Entry[V]:
    value: V
    weight: int
    used_at: float


class LruCache[K, V]:
    """A thread-safe LRU cache. The newest value is never evicted, even if its weight exceeds `capacity`.

    With `max_capacity`, the cache grows up to that weight rather than evict a value that was used in the last
    ACTIVE_SECONDS. Otherwise conversations that alternate would each evict the one that is needed next.
    """

    def __init__(self, capacity: int, max_capacity: int = 0, clock: Callable[[], float] = time.monotonic) -> None:
        self._capacity = capacity
        self._max_capacity = max_capacity
        self._clock = clock
        self._weight = 0
        self._entries: OrderedDict[K, _Entry[V]] = OrderedDict()
        self._lock = threading.Lock()
        if max_capacity:
            with _growing_caches_lock:
                _growing_caches.add(self)

    def get(self, key: K) -> V | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            entry.used_at = self._clock()
            return entry.value

    def get_leading_values(self, keys: Sequence[K]) -> list[V]:
        """Return the values of `keys` up to the first missing key, without a Python-level call per key."""
        now = self._clock()
        with self._lock:
            entries = list(filter(None, takewhile(bool, map(self._entries.get, keys))))
            deque(map(self._entries.move_to_end, keys[: len(entries)]), maxlen=0)
            for entry in entries:
                entry.used_at = now
        return [entry.value for entry in entries]

    def list_newest_first(self) -> list[V]:
        with self._lock:
            return [entry.value for entry in reversed(self._entries.values())]

    def put(self, key: K, value: V, weight: int = 1) -> None:
        with self._lock:
            self._remove_entry(key)
            self._entries[key] = _Entry(value, weight, self._clock())
            self._weight += weight
            self._evict_entries()

    def pop(self, key: K) -> V | None:
        with self._lock:
            return self._remove_entry(key)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._weight = 0

    def evict_idle_entries(self) -> int:
        """Evict idle values down to `capacity`, as `put` does, and return their total weight."""
        with self._lock:
            initial_weight = self._weight
            self._evict_entries()
            return initial_weight - self._weight

    def _evict_entries(self) -> None:
        while self._weight > self._capacity and len(self._entries) > 1:
            key, oldest = next(iter(self._entries.items()))
            if self._weight <= self._max_capacity and self._clock() - oldest.used_at < ACTIVE_SECONDS:
                return
            self._remove_entry(key)

    def _remove_entry(self, key: K) -> V | None:
        entry = self._entries.pop(key, None)
        if entry is None:
            return None
        self._weight -= entry.weight
        return entry.value


def trim_idle_caches() -> None:
    """Evict the idle values of every cache that has grown beyond its `capacity`, and release their memory."""
    with _growing_caches_lock:
        caches = list(_growing_caches)
    evicted_weight = sum(cache.evict_idle_entries() for cache in caches)
    if evicted_weight and sys.platform == "linux":
        import ctypes

        # Without this call, glibc keeps nearly all freed memory. musl does not have it.
        malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        if malloc_trim:
            malloc_trim(ctypes.c_size_t(0))
