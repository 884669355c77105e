"""Huge, tiny and special operands, against exact or wider arithmetic."""

import decimal
import itertools
import operator

import ml_dtypes
import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

from .reference import assert_same, normal
from .test_norms import SHARED, assert_norm

pytestmark = pytest.mark.slow

EXACT = decimal.Context(prec=60, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX, traps=[])


def running_products(x):
    """Down the first axis, rounded once. Zeros, infinities and NaN multiply as floats do."""
    numbers = np.frompyfunc(decimal.Decimal, 1, 1)(x.astype(ox.f64))
    products = np.frompyfunc(EXACT.multiply, 2, 1).accumulate(numbers)
    with np.errstate(over="ignore"):
        return products.astype(ox.f64).astype(x.dtype)


def assert_within_a_step(result, expected):
    info = ml_dtypes.finfo(expected.dtype)
    assert result.dtype == expected.dtype
    result, expected = result.astype(ox.f64), expected.astype(ox.f64)
    np.testing.assert_allclose(result, expected, float(info.eps), float(info.smallest_subnormal))
    for special in (expected == 0) & (result == 0), np.isinf(expected):
        assert_same(np.signbit(result[special]), np.signbit(expected[special]))


def hard_factors(dtype, length=700):
    """A column for each way in which a product goes wrong in some order."""
    info, count = ml_dtypes.finfo(dtype), np.arange(length)
    huge, tiny = float(info.max) / 3, float(info.smallest_subnormal) * 3
    columns = [
        count,
        -count[::-1],
        np.resize([1 / huge, huge, huge, 1 / huge], length),
        np.where(count < length // 2, huge, 1 / huge),
        np.resize([tiny, huge, 1 / (tiny * huge)], length),
        np.where(count == 0, np.inf, -tiny),
        np.select([count == 9, count == 600], [0, np.inf], 1.5),
        np.where(count == 300, np.nan, 0.5),
        np.where(count == 0, -0.0, huge),
        np.full(length, 1 + 3 * float(info.eps)),
        np.full(length, -2 + float(info.eps)),
        np.exp(normal(length, ox.f64)),
    ]
    return np.stack(columns, 1).astype(dtype)


@pytest.mark.parametrize("dtype", [ox.bf16, ox.f32, ox.f64])
def test_a_product_is_exact_but_for_its_last_rounding(dtype):
    x = hard_factors(dtype)
    expected = running_products(x)[-1]
    assert_within_a_step(ok.prod(x, 0), expected)
    assert_within_a_step(ok.prod(x.T.copy(), 1), expected)


@pytest.mark.parametrize(
    ("variant", "dtype"),
    [("waves", ox.f32), ("warps", ox.f64), ("blocks", ox.f16), ("teams", ox.f32)],
)
def test_so_is_each_running_product(variant, dtype):
    x = hard_factors(dtype)
    lines = x.T if variant in ("blocks", "teams") else x.T.copy()
    out = np.empty_like(lines)
    assert_within_a_step(ok.cumprod(lines, 1, out=out, variant=variant).T, running_products(x))


@pytest.mark.parametrize("device", ["cpu:sm_90a", "cpu:sm_86"], ids=["fast f64", "slow f64"])
def test_unbroken_runs_of_the_largest_and_smallest_factors(device):
    """Each chip has its own form of partial product, and neither may leave its range."""
    info = np.finfo(ox.f32)
    tiny, huge = [info.smallest_subnormal] * 128, [2.0**127] * 149 + [2.0**127, 2.0**22]
    x = np.float32((tiny + huge + [1.5] + huge + tiny + [0.75]) * 20)
    hard = hard_factors(ox.f32)
    with rt.Stream(device):
        assert_within_a_step(ok.prod(x, keepdims=True), running_products(x)[-1:])
        assert_within_a_step(ok.cumprod(x, variant="waves"), running_products(x))
        assert_within_a_step(ok.prod(hard, 0), running_products(hard)[-1])
        assert_within_a_step(ok.cumprod(hard.T.copy(), 1).T, running_products(hard))


@pytest.mark.parametrize("op", [np.multiply, lambda left, right: left * right])
def test_multiplication_as_an_operator_is_such_a_product(op):
    x = hard_factors(ox.f32)
    expected = running_products(x)
    assert_within_a_step(ok.reduce(op, -x, 1.0, axis=0, transform=operator.neg), expected[-1])
    found = ok.scan(op, x[::-1], 1, axis=0, exclusive=True, reverse=True)[::-1]
    assert_within_a_step(found, np.vstack([np.ones_like(x[0]), expected[:-1]]))


@pytest.mark.parametrize(("dtype", "step"), [(ox.f32, 2.0**-17), (ox.f64, 2.0**-30)])
def test_the_roundings_of_a_million_factors_near_one_do_not_add_up(dtype, step):
    """The square of `1 + step` rounds down, as it would in every pair of a plain tree."""
    x = np.full(2**20, 1 + step, dtype)
    expected = np.array([EXACT.power(decimal.Decimal(1 + step), len(x))], ox.f64).astype(dtype)
    assert_within_a_step(ok.prod(x, keepdims=True), expected)
    if dtype is ox.f32:
        assert_within_a_step(ok.cumprod(x)[-1:], expected)


def test_exponents_that_add_up_beyond_32_bits():
    x = np.repeat([2.0**1023, 2.0**-1023], 2**21 + 2**15)
    assert (ok.prod(x), ok.prod(x[: len(x) // 2]), ok.prod(x[len(x) // 2 :])) == (1, np.inf, 0)


@pytest.mark.parametrize("dtype", [ox.f32, ox.f64])
def test_a_mean_and_a_variance_overflow_only_if_the_answer_does(dtype):
    info, unit = np.finfo(dtype), normal((1000, 8), dtype)
    root = dtype(2.0 ** (info.maxexp // 2))
    x = unit * (root / 2)
    x[:, 1], x[:, 2], x[:, 3] = info.max, np.sign(unit[:, 2]) * info.max, info.smallest_subnormal
    x[:, 4], x[77, 4] = 0, 8 * root
    x[5, 5], x[999, 6], x[:, 7] = np.inf, np.nan, unit[:, 7]
    with decimal.localcontext(EXACT, prec=800):
        exact = np.frompyfunc(decimal.Decimal, 1, 1)(x.astype(ox.f64))
        means, sizes = exact.sum(0) / len(x), abs(exact).sum(0) / len(x)
        variances = ((exact - means) ** 2).sum(0) / len(x)
    with np.errstate(over="ignore"):
        means, variances = (each.astype(ox.f64).astype(dtype) for each in (means, variances))
    finite, allowed = np.isfinite(means), 16 * info.eps * sizes.astype(ox.f64)
    for lines, axis in (x, 0), (x.T.copy(), 1):
        np.testing.assert_allclose(ok.var(lines, axis), variances, 16 * info.eps)
        found = ok.mean(lines, axis)
        assert_same(found[~finite], means[~finite])
        assert (abs(found[finite] - means[finite]) <= allowed[finite]).all()


def hard_rows(dtype, length):
    """Every other row is ordinary, since neighbours share their warps and blocks."""
    x = normal((22, length), ox.f64)
    x[0:12:2] *= [[1e30], [5e37], [3e18], [1e-30], [1e-39], [1e-21]]
    x[12] = 1e30 + 1e28 * x[12]
    x[14], x[16], x[18] = -3.3e38, 1.2345678e15, 7e12
    x[18, 3] *= 1 + float(ml_dtypes.finfo(dtype).eps)
    x[20, -1] = 1e25
    return x.astype(dtype)


@pytest.mark.parametrize(
    ("name", "dtype", "variant", "length"),
    [
        *(("layer_norm", ox.f32, variant, 4000) for variant in ("registers", "passes", "columns")),
        pytest.param("layer_norm", ox.f32, "shared", 4000, marks=SHARED.marks),
        ("layer_norm", ox.f32, "registers", 7),
        pytest.param("layer_norm", ox.f32, "shared", 20_001, marks=SHARED.marks),
        ("layer_norm", ox.bf16, "registers", 768),
        ("rms_norm", ox.f32, "registers", 768),
        pytest.param("rms_norm", ox.bf16, "shared", 4096, marks=SHARED.marks),
    ],
)
def test_norms_of_huge_tiny_and_constant_rows(name, dtype, variant, length):
    x = hard_rows(dtype, length)
    given = [normal(length, dtype, seed) for seed in range(1 + (name == "layer_norm"))]
    for eps in 1e-5, 0, 1e-37:
        result = x.copy()
        getattr(ok, name)(result, *given, eps, out=result, variant=variant)
        assert_norm(name, result, x, *given, eps=eps)


def test_a_norm_of_f64_is_the_same_at_any_scale():
    x = normal((5, 768), ox.f64)
    scaled = x * 2.0 ** np.array([[1020], [520], [0], [-520], [-1000]])
    assert_norm("layer_norm", ok.layer_norm(scaled, None, None, 0), x, eps=0)


@pytest.mark.parametrize(
    ("variant", "length"),
    [
        ("registers", 2000),
        ("shared", 20_001),
        ("columns", 600),
        # In these, a rescaled row shares its CTA or its warp with an ordinary one.
        ("registers", 512),
        ("passes", 512),
        ("passes", 64),
    ],
)
def test_no_race_in_rescaled_rows(variant, length):
    x = hard_rows(ox.f32, length)[:3]
    given, result = [normal(length, ox.f32)] * 2, x.copy()
    with rt.Stream("cpu"), rt.check():
        ok.layer_norm(result, *given, out=result, variant=variant)
    assert_norm("layer_norm", result, x, *given)


def full_range(shape, dtype, seed=0):
    low, high = (0, 1) if dtype is np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.random.default_rng(seed).integers(low, high, shape, dtype, endpoint=True)


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (ox.u8, ox.u8, ox.i32),
        (ox.u8, ox.i8, ox.f32),
        (ox.i16, ox.i16, ox.i64),
        (ox.u32, ox.u32, ox.u64),
        (ox.i64, ox.i64, ox.f64),
        (np.bool_, np.bool_, ox.i32),
    ],
)
def test_a_matmul_wraps_only_as_its_result_does(left, right, result):
    a, b = full_range((9, 300), left), full_range((300, 5), right, 1)
    wide = ox.i64 if result is ox.f32 else result
    expected = (a.astype(wide) @ b.astype(wide)).astype(result)
    for found in ok.matmul(a, b, out_dtype=result), ok.matmul(a, b, out=np.empty_like(expected)):
        if left is ox.i64:
            np.testing.assert_allclose(found, expected, atol=300 * 2.0 ** (126 - 52))
        else:
            assert_same(found, expected)


def test_a_matmul_too_deep_for_32_bits():
    a = np.full((2, 40_000), 255, ox.u8)
    assert_same(ok.matmul(a, a.T, out_dtype=ox.i64), np.full((2, 2), 40_000 * 255**2))


def test_an_epilogue_gets_the_whole_sum():
    a, b = full_range((9, 64), ox.u8), full_range((64, 5), ox.u8, 1)
    found = ok.matmul(a, b, epilogue=lambda value, row, col: value >> 14)
    assert_same(found, (a.astype(int) @ b >> 14).astype(ox.u8))


def test_f32_operands_are_summed_in_f64_for_a_result_of_f64():
    a = np.float32([[2.0**100, 2.0**80], [1, 2.0**-20]])
    assert_same(ok.matmul(a, a.T, out_dtype=ox.f64), a.astype(ox.f64) @ a.T)


@pytest.mark.parametrize(
    ("dtype", "op"),
    [(ox.u8, operator.add), (ox.i16, np.add), (ox.u32, lambda a, b: a + b), (np.bool_, np.add)],
)
def test_a_sum_from_a_python_zero_is_as_wide_as_numpys(dtype, op):
    x = full_range(1000, dtype)
    assert_same(ok.reduce(op, x, 0), x.sum())
    assert_same(ok.scan(op, x, 0), x.cumsum())


def within_segments(earlier, later):
    return earlier[0] or later[0], later[1] if later[0] else earlier[1] + later[1]


@pytest.mark.parametrize("dtype", [ox.u8, ox.u32])
def test_any_operator_that_adds_gets_room(dtype):
    x, heads = full_range(200, dtype), np.arange(200) == 120
    seen, sums = ok.scan(within_segments, (heads, x), (False, 0))
    assert_same(seen, np.arange(200) >= 120)
    assert_same(sums, np.concatenate([x[:120].cumsum(dtype=int), x[120:].cumsum(dtype=int)]))


@pytest.mark.parametrize("dtype", [ox.i32, ox.u32])
def test_so_does_one_that_multiplies(dtype):
    def add_and_multiply(a, b):
        return a[0] + b[0], a[1] * b[1]

    x, prime = np.full(3, 2 * 10**9, dtype), 1_000_000_007
    assert_same(ok.reduce(lambda a, b: a * b % prime, x, 1), ox.i64(8 * 10**27 % prime))
    found = ok.reduce(add_and_multiply, x[:2], (0, 1), transform=lambda v: (v, v))
    assert found == (4 * 10**9, 4 * 10**18)


def test_the_dtype_follows_from_what_the_operator_does():
    x = np.uint8([200, 250, 3, 7])
    assert_same(ok.reduce(max, x, 0), ox.u8(250))
    assert_same(ok.reduce(operator.add, x, ox.u8(0)), x.sum(dtype=ox.u8))
    assert_same(ok.reduce(np.lcm, x, 1), ox.i64(21_000))
    assert_same(ok.reduce(lambda a, b: int(a) + int(b), x > 5, False), ox.i64(3))
    length = ok.reduce(lambda a, b: (a * a + b * b) ** 0.5, x, 0)
    assert length == pytest.approx(np.linalg.norm(x.astype(float)), 1e-14)


def test_a_scan_is_not_narrowed_on_its_way_to_out():
    x = np.full(50, 60_000, ox.f16)
    assert_same(ok.scan(operator.add, x, 0, out=np.empty(50, ox.f32)), x.cumsum(dtype=ox.f32))
    x, out = np.full(50, 200, ox.u8), np.empty(50, ox.u8)
    saturated = ok.scan(lambda a, b: min(a + b, 255), x, 0, out=out)
    assert saturated.tolist() == [*itertools.accumulate([200] * 50, lambda a, b: min(a + b, 255))]


def test_an_index_must_fit_out():
    with pytest.raises(TypeError, match="cannot hold the index 299"):
        ok.argmax(np.arange(300), out=np.zeros((), ox.u8))
