"""Loops whose exit is tested once for several iterations."""

import numpy as np
import pytest

import oxide.lang as ox

from .both_ways import BothWays
from .test_latency import is_noted
from .test_tiles import N, compiled, empty

DEFERRED = "tests its exit once"


def with_while(x: ox.Array, limit: int, banned: ox.f32, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        v, count = x[i], 0
        while count < limit and v != 50:  # It would go on again, an iteration later.
            assert v != banned
            v, count = v + 1, count + 1
        out[i] = v + 1000 * count


def with_break(x: ox.Array, limit: int, banned: ox.f32, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        v, count = x[i], limit
        for k in range(limit):
            if v == 50:
                count = k
                break
            assert v != banned
            v += 1
        out[i] = v + 1000 * count


@pytest.mark.parametrize("function", [with_while, with_break])
def test_a_loop_ends_at_every_iteration(function):
    kernel, x = BothWays(function), np.arange(51, dtype="f4")
    for limit in (100, *range(34)):
        # A speculative iteration beyond the exit fails the assertion, and must not raise.
        found = kernel.agree(51, x, limit, np.float32(52), x * 0)
        count = np.minimum(50 - x, limit)
        assert found[1] == (x + 1001 * count).tobytes()
    assert type(kernel.agree(51, x[:1], 100, np.float32(29), x[:1] * 0)) is str
    assert is_noted(kernel.builds, DEFERRED)


def test_a_loop_with_no_cap_on_its_count_is_left_alone():
    def halve(x: ox.Array, out: ox.Disjoint):
        v = x[ox.index()]
        while v > 1:
            v /= 2
        out[ox.index()] = v

    assert not is_noted([compiled(halve, empty(N), empty(N))], DEFERRED)
