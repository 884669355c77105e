"""What `cumsum`, `cumprod` and `scan` promise. Small arrays suffice, and compile fastest."""

import math
import operator
from dataclasses import dataclass

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call
from oxide.kernels.scan.rows import warp_per_row_scan

from .reference import assert_same, integers, normal


def test_unsigned_integers_widen_to_unsigned():
    x = integers(1001, ox.u8)
    assert_same(ok.cumsum(x), x.cumsum())


def test_halves_keep_their_dtype_and_round_once():
    x = integers(2001, ox.bf16) + ox.bf16(1)
    assert_same(ok.cumsum(x), x.astype(np.float64).cumsum().astype(ox.bf16))


@pytest.mark.parametrize(("source", "dtype"), [(ox.f32, ox.i8), (ox.i32, bool)])
def test_each_element_is_cast_to_the_dtype_asked_for(source, dtype):
    x = (30 * normal(500, ox.f32)).astype(source)
    x[:4] = 0, 1, -1, 0
    assert_same(ok.cumsum(x, dtype=dtype), x.cumsum(dtype=dtype))


def test_products_widen_and_wrap():
    x = integers(700, ox.i32) | 1
    assert_same(ok.cumprod(x), x.cumprod())


@pytest.mark.parametrize(
    ("shape", "axis"), [((0, 3), 0), ((0, 3), 1), ((3, 0), None), ((), None), ((), -1), ((1, 4), 1)]
)
def test_empty_and_zero_dimensional_arrays(shape, axis):
    x = np.full(shape, 2, ox.f32)
    assert_same(ok.cumsum(x, axis), x.cumsum(axis))


@pytest.mark.parametrize("shift", [0, 4, -4])
def test_out_may_overlap_the_input(shift):
    memory = integers(2008, ox.f32)
    x, out = memory[4:2004], memory[4 + shift : 2004 + shift]
    expected = x.cumsum()
    assert ok.cumsum(x, out=out) is out
    assert_same(out, expected)


def test_a_small_call_is_one_launch_with_no_workspace():
    x = integers(1237, ox.f32)
    assert_same(ok.cumsum(rt.asarray(x)).to_numpy(), x.cumsum())
    plan, _ = plan_call(rt.default_device().info, ok.cumsum, x)
    assert (len(plan.launches), plan.workspaces) == (1, [])


def test_a_segmented_scan_is_one_call():
    def add_within_segments(earlier, later):
        return earlier[0] | later[0], later[1] if later[0] else earlier[1] + later[1]

    x, heads = integers(1000, ox.f32), np.arange(1000) % 77 == 5
    seen, sums = ok.scan(add_within_segments, (heads, x), (False, 0.0))
    assert_same(seen, np.logical_or.accumulate(heads))
    assert_same(sums, np.concatenate([p.cumsum() for p in np.split(x, np.flatnonzero(heads))]))


@dataclass(frozen=True)
class Spread:
    extremes: tuple
    count: int


def test_the_result_has_the_structure_of_the_identity():
    def widen(a, b):
        (low, high), (lower, higher) = a.extremes, b.extremes
        return Spread((min(low, lower), max(high, higher)), a.count + b.count)

    x, identity = normal(300, ox.f32), Spread((math.inf, -math.inf), ox.i16(0))
    result = ok.scan(widen, x, identity, transform=lambda v: Spread((v, v), 1))
    assert_same(result.extremes[0], np.minimum.accumulate(x))
    assert_same(result.extremes[1], np.maximum.accumulate(x))
    assert_same(result.count, np.arange(1, 301, dtype=ox.i16))


def test_new_captured_values_do_not_recompile():
    x, compiled = integers(300, ox.f32), []
    for limit in (1.0, -2.0):
        counts = ok.scan(operator.add, x, 0, exclusive=True, transform=lambda v, at=limit: v > at)
        assert_same(counts, (x > limit).cumsum() - (x > limit))
        compiled.append(len(warp_per_row_scan.specializations))
    assert compiled[0] == compiled[1]


def test_a_reverse_scan_starts_from_the_end_and_may_be_in_place():
    x = integers(300, ox.i32) * (np.arange(300) % 7 == 0)
    expected = np.array([next((v for v in x[at:] if v), 0) for at in range(300)], ox.i32)
    assert ok.scan(lambda earlier, later: later or earlier, x, 0, reverse=True, out=x) is x
    assert_same(x, expected)


@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"axis": -3}, np.exceptions.AxisError),
        ({"axis": (0, 1)}, TypeError),
        ({"axis": 1.0}, TypeError),
        ({"axis": True}, TypeError),
        ({"out": np.zeros((2, 3))}, ValueError),
        ({"out": np.broadcast_to(0.0, 6)}, ValueError),
        ({"out": [0.0] * 6}, TypeError),
    ],
)
def test_numpys_errors(name, options, error):
    for module in (np, ok):
        with pytest.raises(error):
            getattr(module, name)(np.ones((2, 3)), **options)


ONES = np.ones(4, ox.i8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"op": 3}, TypeError, "must be functions"),
        ({"x": ()}, ValueError, "empty tuple"),
        ({"x": (ONES, ONES[1:])}, ValueError, "differ in shape"),
        ({"x": (ONES, ONES)}, TypeError, "structure of `identity`"),
        ({"x": (ONES, ONES), "identity": (0, 0)}, TypeError, "`out` is one array"),
        ({"identity": None}, TypeError, "must be a number"),
        ({"identity": 300}, OverflowError, "300"),
        ({"transform": lambda v: (v, v)}, TypeError, "results of `transform`"),
        ({"transform": lambda v: None}, TypeError, "results of `transform`"),
        ({"op": lambda a, b: (a, b)}, ox.CompileError, "structure of `identity`"),
        ({"axis": 1}, np.exceptions.AxisError, "axis 1"),
        ({"variant": "fastest"}, ValueError, "waves"),
    ],
)
def test_a_bad_scan_is_refused_before_anything_is_written(changes, error, message):
    out = np.full(4, 7, ox.i8)
    with pytest.raises(error, match=message):
        ok.scan(**{"op": operator.add, "x": ONES, "identity": 0, "out": out, **changes})
    assert (out == 7).all()


def test_nested_tuples_of_arrays_arrive_nested():
    x = np.arange(1, 6)
    found = ok.scan(max, (x, (x, x)), 0, transform=lambda v: v[0] + v[1][0] * v[1][1])
    assert found.tolist() == (x + x * x).tolist()
