from squeezr_addons.lru_cache import ACTIVE_SECONDS, LruCache, trim_idle_caches


def test_active_values_exceed_capacity_up_to_max_capacity():
    cache = LruCache(2, 4, clock=lambda: 0)
    for number in range(6):
        cache.put(number, number)
    assert cache.list_newest_first() == [5, 4, 3, 2]


def test_idle_values_are_evicted_down_to_capacity():
    now = [0]
    cache = LruCache(2, 10, clock=lambda: now[0])
    for number in range(6):
        cache.put(number, number)
    now[0] = ACTIVE_SECONDS
    cache.get(0)
    cache.get_leading_values([1, 2])
    cache.put(6, 6)
    assert cache.list_newest_first() == [6, 2, 1, 0]


def test_trimming_evicts_idle_values_without_a_put():
    now = [0]
    cache = LruCache(2, 10, clock=lambda: now[0])
    for number in range(6):
        cache.put(number, number)
    trim_idle_caches()
    assert len(cache.list_newest_first()) == 6
    now[0] = ACTIVE_SECONDS
    trim_idle_caches()
    assert cache.list_newest_first() == [5, 4]
