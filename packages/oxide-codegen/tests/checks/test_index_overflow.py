"""Signed overflow on the way to an index raises, even where it would wrap back into range."""

import numpy as np
import pytest

import oxide.lang as ox
from oxide import ir

WRAPS_TO_4 = {ox.i32: 2**30 + 1, int: 2**62 + 1}
X = np.arange(16)


@pytest.fixture(params=["DEFAULT_PASSES", "REQUIRED_PASSES"])
def read(request, monkeypatch):
    monkeypatch.setattr(ir.passes, "DEFAULT_PASSES", getattr(ir.passes, request.param))

    @ox.kernel
    def run(function, x: ox.Array, n, out: ox.Mut):
        out[0] = function(x, n)

    def call(function, n):
        out = np.zeros(1, np.int64)
        run[1, 1](function, X, n, out)
        return out[0]

    return call


def guarded(x, n):
    at = n * 4
    return x[at] if 0 <= at < len(x) else -1


def merged(x, n):
    at = n * 4 if n > 0 else n
    return x[at]


def carried(x, n):
    at = n
    for _ in range(len(x) // 8):
        at += at
    return x[at]


def counted_from(x, n):
    for at in range(n * 4, len(x)):
        return x[at]
    return -1


def doubled(n, times: int) -> int:
    return n if times == 0 else doubled(n * 2, times - 1)


@pytest.mark.parametrize("cls", WRAPS_TO_4)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[n * 4],
        lambda x, n: x[n << 2],
        lambda x, n: x[(n * 4) % (len(x) - 1)],
        lambda x, n: x[min(n * 4, len(x) - 1)],
        lambda x, n: x[n * 4 :][0],
        lambda x, n: ox.load_vector(x, n * 4, 2)[0],
        lambda x, n: x[doubled(n, len(x) // 8)],
        guarded,
        merged,
        carried,
        counted_from,
    ],
)
def test_overflow_raises(read, function, cls):
    assert read(function, cls(1)) == 4
    with pytest.raises(OverflowError, match=r"overflowed.*test_index_overflow"):
        read(function, cls(WRAPS_TO_4[cls]))


def unused(x, n):
    at = n * 4
    return x[at] if n < 4 else 4


@pytest.mark.parametrize("cls", WRAPS_TO_4)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[n * 4 & 15],
        lambda x, n: x[ox.u32(ox.i64(n) * 4) % 16],
        lambda x, n: x[n * 4 if n < 4 else 4],
        unused,
    ],
)
def test_what_asks_for_the_low_bits_or_is_unused_does_not_raise(read, function, cls):
    assert read(function, cls(WRAPS_TO_4[cls])) == 4


@pytest.mark.parametrize("function", [lambda x, n: n * 4, lambda x, n: (0, 1, 2, 3, 4)[n * 4]])
def test_where_no_array_is_indexed_only_an_int_raises(read, function):
    assert read(function, ox.i32(WRAPS_TO_4[ox.i32])) == 4
    with pytest.raises(OverflowError, match="an int overflowed"):
        read(function, WRAPS_TO_4[int])
