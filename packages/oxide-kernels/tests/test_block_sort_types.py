"""`block_sort` of values whose types differ, from one to the next or from path to path."""

import contextlib
import dataclasses

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

from .reference import assert_same

X = np.random.default_rng(0).normal(size=64).astype(ox.f32)


@ox.kernel(block=32)
def sort_pairs(make, x: ox.Array, out: ox.Mut):
    first = 2 * ox.block.rank
    ranked = ok.block_sort(make(x[first], x[first + 1]), key=lambda pair: pair[0])
    out[first], out[first + 1] = ranked[0][1], ranked[1][1]


@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, pytest.param(rt.debug, marks=pytest.mark.slow)]
)
def test_no_value_is_cast_to_the_type_of_the_first(mode):
    def make(a, b):
        return (max(a, 0), 0), (b if b < 1 else np.inf, b)

    pairs = [pair for a, b in X.reshape(-1, 2) for pair in make(a, b)]
    out = np.zeros_like(X)
    with mode():
        sort_pairs[1, 32](make, X, out)
    assert_same(out, np.array([p[1] for p in sorted(pairs, key=lambda p: p[0])], ox.f32))


@dataclasses.dataclass(frozen=True)
class Whole:
    number: int


@pytest.mark.parametrize("nest", [lambda b: (b, b), Whole])
def test_nested_tuples_and_dataclasses_are_refused(nest):
    with pytest.raises(ox.CompileError, match="a sort moves numbers"):
        sort_pairs[1, 32](lambda a, b: [(a, nest(b))] * 2, X, np.zeros_like(X))


def test_promote_holds_every_value():
    @ox.kernel
    def promoted(out: ox.Mut):
        a, b = ox.promote((ox.u8(200), ox.f16(1)), (ox.i8(-1), 1e-12))
        assert type(a[0]) is type(b[0]) is ox.i16
        assert type(a[1]) is type(b[1]) is ox.f32
        out[0], out[1], out[2], out[3] = a + b

    out = np.zeros(4, ox.f32)
    promoted[1, 1](out)
    assert_same(out, np.array([200, 1, -1, 1e-12], ox.f32))
