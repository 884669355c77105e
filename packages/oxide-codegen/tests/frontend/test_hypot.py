"""`hypot` and `dist`, for any number of sides."""

import math

import numpy as np
import pytest

import oxide.lang as ox

from .oracle import agrees, refusal, within


@ox.kernel
def both_ways(x: ox.Array, y: ox.Array, out: ox.Disjoint, swapped: ox.Disjoint):
    for i in ox.grid_stride(len(x)):
        out[i], swapped[i] = math.hypot(x[i], y[i]), np.hypot(y[i], x[i])


@pytest.mark.parametrize("dtype", [ox.f32, ox.f64])
def test_two_sides_are_within_an_ulp_in_either_order_at_every_exponent(dtype):
    limits, random = np.finfo(dtype), np.random.default_rng(0)
    exponents = np.arange(limits.minexp - limits.nmant, limits.maxexp).repeat(4)
    x, y = np.ldexp(random.uniform(-1, 1, (2, len(exponents))), exponents).astype(dtype)
    out, swapped = np.empty_like(x), np.empty_like(x)
    both_ways.over(len(x))(x, y, out, swapped)
    np.testing.assert_array_max_ulp(out, np.array(list(map(math.hypot, x, y)), dtype), 1)
    np.testing.assert_array_equal(out, swapped)


def test_any_number_of_sides():
    agrees(math.hypot, (), -2.5, (3, 4), (2.0, 3, 6.0), (math.nan, 1.0, -math.inf, 2.0))
    agrees(math.hypot, (5e-324,) * 9, (1.7976931348623157e308, 0.5, -1.0))
    agrees(math.hypot, (1e200, 2e-200, -3e200, 4e199, 0.0), compare=within(2))


def test_constant_sides_give_a_constant():
    agrees(lambda: len(np.zeros(int(math.hypot(3, 4) + math.dist((1, 1), (6, 13))))))


def test_a_distance_between_integers_does_not_wrap():
    agrees(lambda a, b: math.dist((a, a), (b, a)), (ox.u8(3), ox.u8(200)), (-(2**63), 2**63 - 1))


def test_what_is_no_point_or_no_side():
    agrees(lambda x: math.dist((x, x), (x,)), 1.0)
    assert "`hypot` needs real numbers" in str(refusal(math.hypot, 1j, 1.0))


def test_no_c_library_is_needed():
    assert "function='hypot'" not in both_ways.compile(*[ox.spec(ox.f32)] * 4).ir
