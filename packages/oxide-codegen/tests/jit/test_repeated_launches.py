"""A launch like an earlier one skips most of the work, and must notice every difference."""

import dataclasses
import functools
import gc
import weakref
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

OFFSET = 0


def torch_tensor(x):
    return pytest.importorskip("torch").as_tensor(x).to(str(rt.default_device()))


def cupy_array(x):
    return pytest.importorskip("cupy").asarray(x)


LIBRARIES = [
    pytest.param(torch_tensor, marks=[pytest.mark.gpu, pytest.mark.torch]),
    pytest.param(cupy_array, marks=pytest.mark.gpu),
]


@pytest.fixture(params=[rt.asarray, *LIBRARIES])
def make(request):
    return lambda values, dtype="i4": request.param(np.array(values, dtype))


def listed(x):
    return rt.asarray(x).to_numpy().tolist()


@pytest.fixture
def shift():
    @ox.kernel
    def shift(x: ox.Array, out: ox.Disjoint, n: ox.i32, sign: ox.Const[int]):
        i = ox.index()
        if i < n:
            out[i] = sign * x[i] + OFFSET

    return shift


def test_the_arguments_are_not_described_again(shift, make, monkeypatch):
    x, y, z = make(range(4)), make([0] * 4), make([0] * 4)
    for _ in range(2):
        shift[1, 4](x, y, 4, 2)
    monkeypatch.setattr(shift, "describe_call", None)
    shift[1, 4](y, z, 3, 2)
    assert listed(z) == [0, 4, 8, 0]


def test_a_change_of_constant_name_layout_or_dtype_counts(shift, make, monkeypatch):
    x, out = make(range(12)), make([0] * 4)

    def result(source, sign=1):
        for _ in range(3):
            shift[1, 4](source, out, 4, sign)
        return listed(out)

    assert result(x[:4]) == [0, 1, 2, 3]
    assert result(x[:4], -1) == [0, -1, -2, -3]
    assert result(x[1:5]) == [1, 2, 3, 4]
    assert result(x[::3]) == [0, 3, 6, 9]
    assert result(make(range(4), "i2")) == [0, 1, 2, 3]
    monkeypatch.setitem(globals(), "OFFSET", 10)
    assert result(x[:4]) == [10, 11, 12, 13]


def test_every_check_is_still_made(shift, make):
    x, launch = make(range(16)), shift[1, 8]
    for _ in range(2):
        launch(x[:8], x[8:], 8, 1)
        launch(x[:4], x[8:], 4, 1)
    with pytest.raises(rt.AliasError):
        launch(x[:8], x[4:12], 8, 1)
    with pytest.raises(OverflowError, match="`n`"):
        launch(x[:8], x[8:], 2**31, 1)
    with pytest.raises(IndexError):  # noqa: PT012 (a GPU raises it only at the wait)
        launch(x[:4], x[8:], 5, 1)
        rt.synchronize()


def test_defaults_and_keywords(make):
    @ox.kernel
    def add(x: ox.Mut, step: int = 1, *, sign: ox.Const[int] = 1):
        x[0] += sign * step

    x = make([0])
    for _ in range(4):
        add[1, 1](x)
        add[1, 1](x, 10)
        add[1, 1](x, 100, sign=-1)
    assert listed(x) == [-356]


def test_it_is_captured_checked_and_ordered(make):
    @ox.kernel
    def count(x: ox.Mut, spins: int):
        for _ in range(spins):
            ox.nanosleep(1_000_000)
        x[0] += 1

    x = make([-1])
    count[1, 1](x, 0)
    count[1, 1](x, 0)
    with rt.capture() as graph:
        count[1, 1](x, 0)
    assert listed(x) == [1]
    with rt.Stream():
        count[1, 1](x, 50)
    count[1, 1](x, 0)
    graph.replay()
    assert listed(x) == [4]
    for _ in range(2):
        count[1, 2](x, 0)
    with rt.check(), pytest.raises(rt.RaceError):
        count[1, 2](x, 0)


@dataclasses.dataclass
class Affine:
    table: object
    factor: object

    def __call__(self, i):
        return self.table[i] * self.factor


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenAffine:
    table: object
    factor: object
    __call__ = Affine.__call__


class NamedAffine(NamedTuple):
    table: object
    factor: object
    __call__ = Affine.__call__


def affine(table, i, *, factor):
    return table[i] * factor


def nested(table, factor):
    parts = {"a": [SimpleNamespace(table=table)], 1: (factor,)}
    return lambda i: parts["a"][0].table[i] * parts[1][0]


FUNCTIONS = {
    "closure": lambda table, factor: lambda i: table[i] * factor,
    "defaults": lambda table, factor: lambda i, t=table, *, f=factor: t[i] * f,
    "partial": lambda table, factor: functools.partial(affine, table, factor=factor),
    "dataclass": Affine,
    "frozen": FrozenAffine,
    "named tuple": NamedAffine,
    "method": lambda table, factor: Affine(table, factor).__call__,
    "nested": nested,
}


@pytest.fixture
def tabulate():
    @ox.kernel
    def tabulate(f, out: ox.Disjoint):
        out[ox.index()] = f(ox.index())

    return tabulate


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_compound_arguments_take_the_fast_path(tabulate, make, function, monkeypatch):
    out, table = make([0] * 4), make(range(4))
    for factor in 1, 2:
        tabulate[1, 4](out=out, f=function(table, factor))
    alive, table = weakref.ref(table), make([5, 6, 7, 8])
    with monkeypatch.context() as patch:
        patch.setattr(tabulate, "describe_call", None)
        tabulate[1, 4](out=out, f=function(table, 3))
    assert listed(out) == [15, 18, 21, 24]
    gc.collect()
    assert alive() is None
    with pytest.raises(rt.AliasError):
        tabulate[1, 4](out=out, f=function(out, 3))
    with pytest.raises(OverflowError):
        tabulate[1, 4](out=out, f=function(table, 2**63))


def test_an_argument_that_changes_in_place(tabulate, make, monkeypatch):
    out, f = make([0] * 4, "f4"), Affine(make(range(4)), 1)

    def result():
        for _ in range(3):
            tabulate[1, 4](f, out)
        return listed(out)

    assert result() == [0, 1, 2, 3]
    f.factor = 0.5
    assert result() == [0, 0.5, 1, 1.5]
    f.table = make(range(8))[::2]
    assert result() == [0, 1, 2, 3]
    monkeypatch.setattr(Affine, "__call__", lambda self, i: self.factor)
    assert result() == [0.5] * 4


def test_defaults_that_change(make):
    @ox.kernel
    def store(out: ox.Mut, first=1, rest=[2]):  # noqa: B006
        out[0] = first + sum(rest)

    out, function = make([0]), store.__wrapped__

    def result():
        for _ in range(3):
            store[1, 1](out)
        return listed(out)

    assert result() == [3]
    function.__defaults__[1][0] = 4
    assert result() == [5]
    function.__defaults__[1].append(10)
    assert result() == [15]
    function.__defaults__ = 7, [0]
    assert result() == [7]


def test_arrays_reached_by_name(make, monkeypatch):
    names = SimpleNamespace(table=make([1, 2]))

    @ox.kernel
    def copy(out: ox.Disjoint):
        out[ox.index()] = names.table[ox.index()]

    out = make([0, 0])
    for _ in range(2):
        copy[1, 2](out)
    with monkeypatch.context() as patch:
        patch.setattr(copy, "describe_call", None)
        copy[1, 2](other := make([0, 0]))
    assert listed(other) == [1, 2]
    with pytest.raises(rt.AliasError, match="by name"):
        copy[1, 2].apart_from(names.table)(out)
    with pytest.raises(rt.AliasError):
        copy[1, 2](names.table)
    names.table = make([3, 4])
    copy[1, 2](out)
    assert listed(out) == [3, 4]


def test_many_geometries_evict_only_the_oldest_plans(shift, monkeypatch):
    x, out = rt.zeros(4, "i4"), rt.zeros(4, "i4")
    shift._plans = type(shift._plans)(capacity=4)
    for threads in range(1, 7):
        for _ in range(2):
            shift[1, threads](x, out, 1, 1)
    assert [geometry.block[0] for geometry in shift._plans] == [3, 4, 5, 6]
