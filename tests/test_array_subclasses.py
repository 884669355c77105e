"""A kernel reads an array's memory, so it takes only subclasses that do the same."""

from types import SimpleNamespace

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt


@ox.kernel
def call(function, value, out: ox.Mut):
    out[0] = function(value)


def redefining(name):
    return np.arange(4.0).view(type("Odd", (np.ndarray,), {name: lambda self, *args: 1}))


@pytest.mark.parametrize(
    "name", ["__getitem__", "__setitem__", "__len__", "__iter__", "shape", "T"]
)
def test_one_that_redefines_what_a_kernel_does_is_refused(name):
    with pytest.raises(TypeError, match=f"Odd has its own `{name}`"):
        call[1, 1](len, redefining(name), np.zeros(1))


MATRIX = np.ones((2, 5)).view(np.matrix)


def test_wherever_it_is():
    out, child = np.zeros(1), MATRIX.view(type("Child", (np.matrix,), {}))
    for value in child, (MATRIX,), SimpleNamespace(parts=[MATRIX]):
        with pytest.raises(TypeError, match=r"np\.asarray"):
            call[1, 1](len, value, out)
    with pytest.raises(ox.CompileError, match=r"np\.asarray"):
        call[1, 1](lambda _: len(MATRIX[0]), 0, out)
    with pytest.raises(TypeError, match=r"np\.asarray"):
        ok.sum(MATRIX, axis=0)
    with pytest.raises(TypeError, match=r"np\.asarray"), rt.lend([MATRIX]):
        pass


def test_asarray_gives_the_plain_array_but_drops_no_mask():
    assert rt.asarray(MATRIX)[0].shape == (5,)
    with pytest.raises(TypeError, match="mask"):
        rt.asarray(np.ma.array([1, 2], mask=[0, 1]))


def test_harmless_ones_are_taken(tmp_path):
    class WithUnit(np.ndarray):
        def __array_finalize__(self, model):
            self.unit = getattr(model, "unit", "m")

    mapped, out = np.memmap(tmp_path / "x", np.float64, "w+", shape=2), np.zeros(1)
    mapped[:] = 3, 4
    for array in mapped, np.array([3.0, 4]).view(WithUnit):
        call[1, 1](lambda x: x[1], array, out)
        assert (out[0], ok.sum(array)) == (4, 7)
    call[1, 1](lambda x: x[1]["b"], np.rec.fromarrays([[1, 2], [5, 6]], names="a,b"), out)
    assert out[0] == 6
