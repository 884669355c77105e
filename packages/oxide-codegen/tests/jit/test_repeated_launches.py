"""A launch like an earlier one skips most of the work, and must notice every difference."""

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
