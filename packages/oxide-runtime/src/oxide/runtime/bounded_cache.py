"""The one cache class: a dict of limited size."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """A dict that `put` keeps within `capacity` entries, by evicting the least recently put.

    A lookup is `dict`'s own, and so costs no more. Threads may share a cache. It has no lock, which
    a fork or a finalizer could find taken: at worst, racing threads evict an entry early.
    """

    __slots__ = ("_capacity",)

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def put(self, key: K, value: V) -> V:
        """Store `value` as the newest entry, and return it."""
        self.pop(key, None)
        self[key] = value
        while len(self) > self._capacity:
            try:
                del self[next(iter(self))]
            except (RuntimeError, StopIteration):  # Another thread changed the dict.
                continue
            except KeyError:  # Another thread is evicting, or the key's hash has changed.
                break
        return value
