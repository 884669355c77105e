"""Calls with a user's function are recorded, and are never stale."""

import dataclasses
import functools
import gc
import itertools
import math
import operator
import sys
import weakref

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import frame, plan_cache

from .reference import assert_same, integers

X = integers((8, 8), "f4")
PRODUCT = X @ X
TIMES = 4
"""Enough for a call to be sighted, recorded and repeated."""
SHIFT = TABLE = None


def on_torch(x):
    return pytest.importorskip("torch").as_tensor(x).to(str(rt.default_device()))


def on_cupy(x):
    return pytest.importorskip("cupy").asarray(x)


LIBRARIES = [
    pytest.param(on_torch, marks=[pytest.mark.gpu, pytest.mark.torch]),
    pytest.param(on_cupy, marks=pytest.mark.gpu),
]


@pytest.fixture(params=[rt.asarray, *LIBRARIES])
def make(request):
    return lambda values: request.param(np.array(values))


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    """Has an entry for each call that was planned, starting with nothing remembered."""
    for name in "_plain", "_custom", "_seen_once":
        monkeypatch.setattr(plan_cache, name, rt.BoundedCache(getattr(plan_cache, name)._capacity))
    planned, choose = [], frame.chosen
    monkeypatch.setattr(frame, "chosen", lambda *args: planned.append(1) or choose(*args))
    return planned


@pytest.fixture
def rebind(monkeypatch):
    return functools.partial(monkeypatch.setattr, sys.modules[__name__])


def host(x):
    return rt.asarray(x).to_numpy()


def repeatedly(expected, function, *args, **kwargs):
    for _ in range(TIMES):
        assert_same(host(function(*args, **kwargs)), expected)


def biased(bias):
    return lambda value, row, col: value + bias[col]


def adding(residual):
    return lambda value, row, col: value + residual[col, row]


def scaled(factor):
    return lambda value, row, col: value * factor


def shifted(value, row, col):
    return helper(value) + SHIFT


def helper(value):
    return value


def with_table(value, row, col):
    return value + TABLE[col, row]


def test_new_closures_over_other_arrays_are_planned_twice_and_not_kept(make, plans, monkeypatch):
    a = make(X)
    monkeypatch.setattr(rt.Routine, "repeat", None)  # Only the quickest way is left.
    for row in X:
        bias = make(row)
        assert_same(host(ok.matmul(a, a, epilogue=biased(bias))), PRODUCT + row)
        alive = weakref.ref(bias)
        del bias
        rt.synchronize()
        gc.collect()
        assert alive() is None
    assert len(plans) == 2


@pytest.mark.parametrize(("ours", "theirs"), [(ok.scan, np.cumsum), (ok.reduce, np.sum)])
def test_scans_and_reductions_are_recorded(make, plans, ours, theirs):
    indices = np.arange(3000, dtype="i4") % 8
    for row in X:
        table = make(row)
        found = ours(lambda p, q: p + q, make(indices), 0.0, transform=lambda i, t=table: t[i])
        assert_same(host(found), theirs(row[indices]))
    assert len(plans) == 2


def test_a_captured_number_counts_by_its_type_and_bits():
    a = rt.full((1, 1), 2**24 + 1, "i4")
    b = rt.full((1, 1), 1, "i4")
    for factor in 1, 1.0, True, ox.f16(0), ox.f32(1), 0.0, -0.0, math.nan, 2:
        expected = np.float64(np.int32(2**24 + 1) * factor)
        for _ in range(TIMES):
            found = host(ok.matmul(a, b, out_dtype="f8", epilogue=scaled(factor))).item()
            assert repr(found) == repr(float(expected))


def test_the_identity_counts():
    x = rt.asarray(np.array([1, 2], "i4"))
    for identity, dtype in (0, "i4"), (0.0, "f8"), (-1, "i4"), (ox.i64(0), "i8"):
        repeatedly(np.array([identity, 1], dtype), ok.scan, max, x, identity, exclusive=True)


@dataclasses.dataclass
class Scale:
    factor: float

    def __call__(self, value, row, col):
        return value * self.factor


def test_what_is_changed_in_place_counts():
    a, scale, listed = rt.asarray(X), Scale(0.0), [0.0]

    def by_default(value, row, col, factor=0.0):
        return value * factor

    by_keyword = functools.partial(by_default, factor=0.0)
    for factor in 2.0, 3.0:
        scale.factor = listed[0] = by_keyword.keywords["factor"] = factor
        by_default.__defaults__ = (factor,)
        for epilogue in scale, by_default, by_keyword, lambda value, row, col: value * listed[0]:
            repeatedly(PRODUCT * factor, ok.matmul, a, a, epilogue=epilogue)


def test_a_rebound_name_counts(make, rebind):
    a = make(X)
    for shift in 1, 2, 1:
        rebind("SHIFT", shift)
        repeatedly(PRODUCT + shift, ok.matmul, a, a, epilogue=shifted)
    rebind("helper", operator.neg)
    repeatedly(1 - PRODUCT, ok.matmul, a, a, epilogue=shifted)


@pytest.mark.parametrize("length", [0, 3])
def test_a_rebound_name_may_change_the_dtype(rebind, length):
    x = rt.zeros(length, "i4")
    for shift in ox.i64(1), ox.f64(1):
        rebind("SHIFT", shift)
        expected = np.arange(1, length + 1, dtype=shift.dtype)
        repeatedly(expected, ok.scan, operator.add, x, 0, transform=lambda v: v + SHIFT)


def test_an_array_reached_by_name_is_read_afresh(make, rebind, plans):
    a = make(X)
    for table in make(X), make(X + 1), X + 2:
        rebind("TABLE", table)
        repeatedly(PRODUCT + host(table).T, ok.matmul, a, a, epilogue=with_table)
        plans.clear()
        rt.copy(table, -X)
        repeatedly(PRODUCT - X.T, ok.matmul, a, a, epilogue=with_table)
        assert not plans


def test_a_captured_array_may_be_an_operand_or_of_any_form(make):
    a, b, wide = make(X), make(X + 1), make(np.hstack([X, -X]))
    for residual in a, b, make(-X), a.T, wide[:, 1:9], wide[:, 8:], X + 3, rt.asarray(X + 4):
        expected = X @ (X + 1) + host(residual).T
        repeatedly(expected, ok.matmul, a, b, epilogue=adding(residual))


def test_views_of_one_array_are_told_apart():
    whole = np.stack([X, X + 1, X + 2])
    there = rt.asarray(whole)
    views = rt.view(there)
    for i, j in itertools.product(range(3), repeat=2):
        expected = whole[i] @ whole[i] + whole[j].T
        repeatedly(expected, ok.matmul, views[i], views[i], epilogue=adding(views[j]))
        expected = whole[i] @ whole[i] + whole[1].T
        epilogue = lambda value, row, col: value + there[1, col, row]  # noqa: E731
        repeatedly(expected, ok.matmul, views[i], views[i], epilogue=epilogue)


@pytest.mark.parametrize("way", ["captured", "as a view", "by name"])
@pytest.mark.parametrize("on_host", [False, True])
def test_an_epilogue_reads_what_out_held_before(make, rebind, way, on_host):
    x = integers((80, 80), "f4")
    a = make(x)
    read, other = (x.copy(), x.copy()) if on_host else (make(x), make(x))
    rebind("TABLE", read)
    epilogue = {"captured": adding(read), "as a view": adding(read[:]), "by name": with_table}[way]
    for out in [read, other] * 2 + [other, read, read, read, other]:
        rt.copy(read, x)
        ok.matmul(a, a, out=out, epilogue=epilogue)
        assert_same(host(out), x @ x + x.T)


def test_a_scan_in_place_may_read_its_own_input():
    indices = np.arange(5000)[::-1].copy()
    for _ in range(TIMES):
        x = rt.asarray(indices)
        ok.scan(operator.add, x, ox.i64(0), transform=lambda i, x=x: x[i], out=x)
        assert_same(host(x), np.arange(5000).cumsum())


def test_a_fault_is_raised_by_a_repeated_call():
    table, zeros = rt.zeros(2, "i4"), rt.zeros(3, "i4")
    total = functools.partial(ok.reduce, max, identity=ox.i32(0), transform=lambda i: table[i])
    repeatedly(np.int32(0), total, zeros)
    with pytest.raises(IndexError):
        host(total(rt.full(3, 2, "i4")))


def test_under_the_checker_and_in_a_graph():
    a, bias, out = rt.asarray(X), rt.asarray(X[1]), rt.zeros((8, 8), "f4")
    repeatedly(PRODUCT + X[0], ok.matmul, a, a, out=out, epilogue=biased(rt.asarray(X[0])))
    with rt.capture() as graph:
        ok.matmul(a, a, out=out, epilogue=biased(bias))
    assert_same(host(out), PRODUCT + X[0])
    graph.replay()
    assert_same(host(out), PRODUCT + X[1])

    def racing(value, row, col):
        bias[0] = value
        return value

    repeatedly(PRODUCT, ok.matmul, a, a, epilogue=racing)
    with rt.check(), pytest.raises(rt.RaceError):
        ok.matmul(a, a, epilogue=racing)


@pytest.mark.parametrize("times", [1, 2])
def test_changing_numbers_evict_no_plain_call(plans, times):
    a = rt.asarray(X)
    ok.matmul(a, a)
    for factor in range(200):
        for _ in range(times):
            assert_same(host(ok.matmul(a, a, epilogue=scaled(float(factor)))), PRODUCT * factor)
    assert len(plan_cache._custom) == (0 if times == 1 else 64)
    assert len(plan_cache._plain) == 1
    plans.clear()
    ok.matmul(a, a)
    assert not plans


def test_a_map_is_recorded_once_for_each_type_of_number(make, plans):
    x = make(X)
    for kind in int, float, ox.f64, ox.bf16:
        for factor in map(kind, range(TIMES)):
            (scaled,) = ok.map(lambda v, by, plus: (v * by + plus,), x, factor, True)
            assert_same(host(scaled), X * factor + 1)
    assert len(plans) == 4 * 2


def test_a_recorded_map_checks_each_new_number(make):
    table, x = make(np.arange(4)), make(X)

    def looked_up(at):
        return host(ok.map(lambda v, i: table[i], x, at))[0, 0]

    assert [looked_up(at) for at in (0, 1, 2, 3, -1, -4, 2)] == [0, 1, 2, 3, 3, 0, 2]
    with pytest.raises(IndexError):
        looked_up(4)
    with pytest.raises(OverflowError):
        looked_up(2**64)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_random_numbers_are_planned_once_for_any_seed_and_offset(make, plans, dtype):
    starts = [{"seed": 2**64 - 1 - n, "offset": 3**n} for n in range(6)]
    expected = [ok.random.uniform(out=np.empty((3, 5), dtype), **start) for start in starts]
    plans.clear()
    out = make(np.empty((3, 5), dtype))
    for start, drawn in zip(starts, expected, strict=True):
        assert_same(host(ok.random.uniform(out=out, **start)), drawn)
        assert_same(host(ok.random.uniform((3, 5), dtype=dtype, **start)), drawn)
    assert len(plans) == 2


def test_a_map_in_place_is_recorded_and_tells_which_array_is_its_out(make, plans):
    a, b, expected = make(X), make(X.T.copy()), [X.copy(), X.T.copy()]
    for step in range(2 * TIMES):
        ok.map(operator.sub, a, b, out=(a, b)[step % 2])
        expected[step % 2] = expected[0] - expected[1]
        assert_same(np.stack([host(a), host(b)]), np.stack(expected))
    assert len(plans) == 2 * 2


def test_a_map_follows_a_name_that_changes_its_dtype_or_is_its_out(make, rebind):
    def shifted(value):
        return value + SHIFT

    def looked_up(index):
        return TABLE[-1 - index]

    for x in X.astype("i4"), X[:0].astype("i4"):
        for shift in 1, 0.5:
            rebind("SHIFT", shift)
            repeatedly(x + shift, ok.map, shifted, make(x))
    indices, out = make(np.arange(300)), make(np.arange(300))
    rebind("TABLE", indices)
    repeatedly(np.arange(300)[::-1], ok.map, looked_up, indices, out=out)
    rebind("TABLE", out)
    assert_same(host(ok.map(looked_up, indices, out=out)), np.arange(300))


def test_a_call_whose_out_is_its_input_is_recorded(make, plans):
    x, expected = make(np.eye(8, k=1, dtype="f4")), np.eye(8, k=1, dtype="f4")
    other = make(np.eye(8, k=-1, dtype="f4") + 1)
    for _ in range(TIMES):
        expected = expected @ host(other)
        assert_same(host(ok.matmul(x, other, out=x)), expected)
    assert len(plans) == 1


def test_a_function_that_prints_does_so_at_every_call(capsys):
    def epilogue(value, row, col):
        print(value)
        return value

    a = rt.asarray(np.ones((1, 2), np.float32))
    for _ in range(4):
        ok.matmul(a, a.T, epilogue=epilogue)
    assert capsys.readouterr().out.split() == ["2.0"] * 4


def test_a_function_computes_with_a_small_array_that_it_captures(make):
    def scaled(weights):
        return lambda v: (weights * v).sum()

    x = np.arange(5.0)
    for length in 3, 3, 3, 4, 3:
        weights = np.arange(length) + 1.0
        assert np.array_equal(host(ok.map(scaled(make(weights)), make(x))), x * weights.sum())
