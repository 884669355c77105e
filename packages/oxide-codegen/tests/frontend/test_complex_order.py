"""NumPy's ufuncs order complex numbers by their real parts, and then by their imaginary ones."""

import itertools

import numpy as np
from numpy.testing import assert_array_equal

import oxide.lang as ox

from .oracle import agrees, refusal

COMPARISONS = np.less, np.less_equal, np.greater, np.greater_equal
UFUNCS = *COMPARISONS, np.minimum, np.maximum, np.fmin, np.fmax


def test_every_pair_of_edge_values():
    @ox.kernel
    def order(a: ox.Array, b: ox.Array, out: ox.Mut):
        i = ox.index()
        for n, ufunc in enumerate(UFUNCS):
            out[n, i] = ufunc(a[i], b[i])

    parts = np.array([*itertools.product([-1, 0.0, -0.0, np.inf, np.nan], repeat=4)], np.float32)
    a, b = parts.view(np.complex64).T
    out = np.zeros((len(UFUNCS), len(a)), np.complex64)
    order[1, len(a)](a, b, out)
    with np.errstate(invalid="ignore"):
        expected = np.array([ufunc(a, b) for ufunc in UFUNCS])
    assert_array_equal(out.view(np.uint64), expected.view(np.uint64))


def test_with_python_and_real_numbers():
    agrees(lambda a, b: (np.less(a, b), np.maximum(a, b)), (1j, 2j), (ox.f32(0), 1j), (2 - 1j, 2))
    assert "np.less" in refusal(lambda a, b: a < b, 1j, 2j).hint


def test_a_complex_number_has_an_itemsize():
    agrees(lambda z: z.itemsize, (ox.c64(1j),), (ox.c128(1j),))
