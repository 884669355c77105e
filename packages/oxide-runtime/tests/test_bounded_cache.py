import sys
from concurrent.futures import ThreadPoolExecutor

import oxide.runtime as rt


def test_only_the_least_recently_put_entry_is_evicted():
    cache = rt.BoundedCache(3)
    assert [cache.put(key, key.upper()) for key in "abcad"] == [*"ABCAD"]
    assert [*cache.items()] == [("c", "C"), ("a", "A"), ("d", "D")]


def test_threads_may_share_one():
    cache, interval = rt.BoundedCache(8), sys.getswitchinterval()

    def fill(thread):
        for n in range(5000):
            assert cache.put((thread, n), n) == n == cache.get((thread, n), n)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(fill, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert 0 < len(cache) <= 8
