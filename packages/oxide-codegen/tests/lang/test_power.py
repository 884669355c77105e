import math
from fractions import Fraction

import numpy as np
import pytest

import oxide.lang as ox


@ox.kernel
def power(x: ox.Array, y: ox.Array, out: ox.Disjoint):
    for i in ox.grid_stride(len(out)):
        out[i] = x[i] ** y[i]


@pytest.mark.parametrize("dtype", [ox.f32, ox.f64])
def test_whole_powers_and_square_roots_are_exact_where_they_can_be(dtype):
    cases = [(2, n) for n in range(-90, 90)] + [(10, n) for n in range(-10, 11)]
    cases += [(-3, n) for n in range(15)] + [(4, -2), (1.5, 7), (-0.5, -3)]
    expected = [float(Fraction(x) ** n) for x, n in cases]
    cases += [(n * n, 0.5) for n in range(50)]
    x, y = np.array(cases, dtype).T
    out = np.empty_like(x)
    power.over(len(x))(x, y, out)
    np.testing.assert_array_equal(out, np.array([*expected, *range(50)], dtype))


def test_special_values():
    values = [0.0, -0.0, 1.0, -1.0, 0.5, -2.0, 3.0, 1e300, math.inf, -math.inf, math.nan]
    x, y = (a.ravel() for a in np.meshgrid(values, values))
    out = np.empty_like(x)
    power.over(len(x))(x, y, out)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(out, np.float_power(x, y), rtol=4 * np.finfo(float).eps)
