"""Graphs of compiled kernels, and of the library's calls."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

STEP = 1


def on_torch(x):
    return pytest.importorskip("torch").as_tensor(x).to(str(rt.default_device()))


@pytest.mark.parametrize(
    "make", [rt.asarray, np.array, pytest.param(on_torch, marks=pytest.mark.torch)]
)
def test_the_library_with_its_scratch_memory(make):
    x, a = make(np.zeros(40_000, "i4")), make(np.zeros((128, 128), "f2"))
    with rt.capture() as graph:
        running, total, square = ok.cumsum(x), ok.sum(x), ok.matmul(a, a)
    for seed in range(2):
        values = np.random.default_rng(seed).integers(-3, 3, 40_000, "i4")
        matrix = values[: 128 * 128].reshape(128, 128).astype("f2")
        rt.copy(x, values)
        rt.copy(a, matrix)
        graph.replay()
        assert_array_equal(rt.asarray(running), values.cumsum())
        assert_array_equal(rt.asarray(total), values.sum())
        assert_array_equal(rt.asarray(square), matrix.astype("f4") @ matrix.astype("f4"))


def test_names_are_fixed_and_prints_are_replayed(monkeypatch, capsys):
    @ox.kernel
    def advance(x: ox.Mut, loud: ox.Const[bool]):
        x[0] += STEP
        if loud:
            print(x[0])

    x = rt.zeros(1, int)
    with rt.capture() as graph:
        for loud in (False, True, False):
            advance[1, 1](x, loud)
    monkeypatch.setitem(globals(), "STEP", 100)
    graph.replay()
    graph.replay()
    assert (capsys.readouterr().out, x.item()) == ("2\n5\n", 6)


def test_a_grid_barrier_is_clear_at_each_replay():
    @ox.kernel(block=32)
    def rotate(x: ox.Mut):
        value = x[ox.index() - 32]
        ox.grid.sync()
        x[ox.index()] = value

    x = rt.asarray(np.arange(128))
    with rt.capture() as graph:
        rotate.configure(4)(x)
    for stream in (None, rt.Stream(), None):
        graph.replay(stream)
    assert_array_equal(x, np.roll(np.arange(128), 96))


def test_a_replay_may_be_checked():
    @ox.kernel
    def race(x: ox.Mut):
        x[0] = ox.index()

    with rt.capture() as graph:
        race[1, 2](rt.zeros(1, int))
    graph.replay()
    with rt.check(), pytest.raises(rt.RaceError):
        graph.replay()
