"""`rsqrt`, `fma`, `popcount`, `clz` and `mulhi` give the same on the host and in a kernel."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oxide.lang as ox


@ox.kernel
def apply(f, columns, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = f(*[column[i] for column in columns])


def on_both(f, *columns):
    on_host = np.array([f(*row) for row in zip(*columns, strict=True)], columns[0].dtype)
    in_kernel = np.empty_like(on_host)
    apply.over(len(on_host))(f, columns, in_kernel)
    return in_kernel, on_host


def test_known_answers():
    assert (ox.popcount(-1), ox.popcount(ox.i8(-1)), ox.popcount(ox.u32(0b1011))) == (64, 8, 3)
    assert (ox.clz(0), ox.clz(ox.u16(1)), ox.clz(ox.i32(-1))) == (64, 15, 0)
    assert (ox.mulhi(ox.u32(2**31), ox.u32(6)), ox.mulhi(-1, 1)) == (3, -1)
    assert (ox.rsqrt(4), ox.rsqrt(0.0), type(ox.rsqrt(ox.f32(4)))) == (0.5, math.inf, ox.f32)
    assert ox.fma(1 + 2**-30, 1 - 2**-30, -1.0) == -(2**-60)
    assert ox.fma(1e300, 1e300, -math.inf) == -math.inf
    assert math.copysign(1, ox.fma(-0.0, 1.0, -0.0)) == -1


@pytest.mark.parametrize("dtype", [ox.i8, ox.u8, ox.i16, ox.i32, ox.u32, ox.i64, ox.u64])
def test_bit_functions(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = np.random.default_rng(0).integers(low, high, (2, 200), dtype)
    a >>= (np.arange(200) % (8 * a.itemsize)).astype(dtype)
    a[:4], b[:4] = (0, 1, low, high), (high, high, low, high)
    assert_array_equal(*on_both(lambda a, b: (ox.popcount(a), ox.clz(a), ox.mulhi(a, b)), a, b))


@pytest.mark.parametrize("dtype", [ox.f16, ox.f32, ox.f64])
def test_fma_rounds_once(dtype):
    a, b, c = np.random.default_rng(1).standard_normal((3, 300)).astype(dtype)
    c[:200] = -a[:200] * b[:200]
    edges = [0.0, -0.0, 1.0, -1.0, np.finfo(dtype).max, -np.inf, np.nan]
    special = np.array(list(itertools.product(edges, repeat=3)), dtype).T
    in_kernel, on_host = on_both(lambda *abc: ox.fma(*abc), *np.hstack([[a, b, c], special]))
    assert_array_equal(in_kernel, on_host)
    assert_array_equal(np.signbit(in_kernel[on_host == 0]), np.signbit(on_host[on_host == 0]))
    assert in_kernel[:200].any()


@pytest.mark.parametrize("dtype", [ox.f16, ox.f32, ox.f64])
def test_rsqrt_is_within_two_units(dtype):
    info = np.finfo(dtype)
    edges = [0.0, -0.0, -1.0, np.inf, np.nan, info.max, info.smallest_subnormal]
    x = np.array([*np.geomspace(1e-3, 1e3, 200), *edges], dtype)
    assert_allclose(*on_both(lambda v: ox.rsqrt(v), x), rtol=2 * info.eps)


@pytest.mark.parametrize("dtype", [ox.bf16, ox.f8e4m3, ox.f8e5m2, ox.f16])
def test_on_the_host_a_narrow_float_keeps_its_type(dtype):
    results = ox.rsqrt(dtype(4)), ox.fma(dtype(2), 0.5, dtype(1)), ox.fma(dtype(0), 0.5, 0)
    assert [(type(x), float(x)) for x in results] == [(dtype, 0.5), (dtype, 2), (dtype, 0)]


def test_fast_math_makes_single_instructions_that_still_skip_nan():
    @ox.kernel(fast_math=True)
    def fast(a: ox.Array, b: ox.Array, out: ox.Disjoint):
        if (i := ox.index()) < len(out):
            out[i] = np.fmin(a[i], b[i]), np.fmax(a[i], b[i]), math.exp2(a[i])

    values = [np.nan, -np.inf, -3, 0.5, np.inf]
    a, b = np.array([*itertools.product(values, values)], ox.f32).T
    out = np.empty((len(a), 3), ox.f32)
    fast.over(len(a))(a, b, out)
    assert_array_equal(out.T[:2], [np.fmin(a, b), np.fmax(a, b)])
    assert_allclose(out.T[2], np.exp2(a), rtol=2**-22)
    ptx = fast.compile(a, b, out, target="sm_80").ptx
    assert all(name in ptx for name in ("min.f32", "max.f32", "ex2.approx.ftz.f32"))
