import cmath
import itertools
import math
import operator

import ml_dtypes
import numpy as np
import pytest

import oxide.lang as ox
from oxide.codegen.frontend.kinds import kind_of_class
from oxide.codegen.frontend.numbers.promotion import promote

from .oracle import agrees, in_kernel, refusal, within

INTEGERS = [ox.i8, ox.i16, ox.i32, ox.i64, ox.u8, ox.u16, ox.u32, ox.u64]
NARROW = [ox.f16, ox.bf16, ox.f8e4m3, ox.f8e5m2]
FLOATS = [*NARROW, ox.f32, ox.f64]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 7.0, 240.0, math.inf, -math.inf, math.nan]


@ox.kernel(fma=False)
def elementwise(functions: ox.Const[tuple], inputs: tuple, outputs: tuple):
    for i in ox.grid_stride(len(inputs[0])):
        for function, out in zip(functions, outputs, strict=True):
            result = function(*[x[i] for x in inputs])
            assert type(result) is out.dtype.type
            out[i] = result


def on_device(functions, dtypes, *inputs):
    outputs = tuple(np.empty(len(inputs[0]), dtype) for dtype in dtypes)
    elementwise.over(len(inputs[0]))(tuple(functions), inputs, outputs)
    return outputs


def assert_like_numpy(functions, *inputs, ulps=0):
    with np.errstate(all="ignore"):
        expected = [function(*inputs) for function in functions]
    results = on_device(functions, [e.dtype for e in expected], *inputs)
    for function, actual, wanted in zip(functions, results, expected, strict=True):
        if ulps and wanted.dtype.kind in "fc":
            limits = np.finfo(wanted.dtype)
            np.testing.assert_allclose(
                actual, wanted, ulps * limits.eps, limits.tiny, err_msg=str(function)
            )
        else:
            assert list(map(repr, actual.tolist())) == list(map(repr, wanted.tolist())), function


def pairs(values, dtype):
    with np.errstate(all="ignore"):
        return np.array(list(itertools.product(values, values)), object).astype(dtype).T


def edges(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return [v for v in (low, -7, -2, -1, 1, 2, 3, 7, 64, 100, high) if low <= v <= high and v]


COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
ARITHMETIC = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.truediv,
    operator.floordiv,
    operator.mod,
]
BITWISE = [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operators(dtype):
    unary = [lambda a, b: -a, lambda a, b: ~a, lambda a, b: abs(a), lambda a, b: a ** (b & 7)]
    by_constants = [
        lambda a, b: a // 4,
        lambda a, b: a % 8,
        lambda a, b: a // 3,
        lambda a, b: a % 5,
    ]
    functions = ARITHMETIC + BITWISE + COMPARISONS + unary + by_constants
    assert_like_numpy(functions, *pairs(edges(dtype), dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_operators(dtype):
    unary = [lambda a, b: -a, lambda a, b: abs(a)]
    ours = ARITHMETIC if np.dtype(dtype).kind == "f" and dtype is not ox.f8e5m2 else ARITHMETIC[:4]
    assert_like_numpy(ours + COMPARISONS + unary, *pairs(SPECIAL, np.float64).astype(dtype))


@pytest.mark.skipif(
    ml_dtypes.__version__.startswith("0.6"), reason="ml_dtypes 0.6 promotes differently"
)
def test_the_promotion_table_is_numpys():
    for a, b in itertools.product([np.bool_, *INTEGERS, *FLOATS, int, float], repeat=2):
        kind, expected = promote(kind_of_class(a), kind_of_class(b)), type(a(1) * b(1))
        if kind is None:
            assert ox.u64 in (a, b)
            assert expected is ox.f64
        else:
            assert kind.python_type is expected, (a, b)


def test_python_numbers_are_weak():
    agrees(lambda x, n, s: (x * 0.5, x + n, x * s, n / 2, n * s), (ox.f32(0.1), 3, 0.1))
    agrees(lambda x, n: (x + n, x * 0.5, x < n), (ox.u8(200), 100), (ox.u8(1), 256), (ox.u8(1), -1))
    agrees(lambda x, n: (x < n, x == n, x > -1, x < 2**70), (ox.u64(2**63), -1), (ox.u64(5), 5))
    agrees(lambda a, b: (a < b, a >= b), (ox.u64(2**63), ox.i8(-1)), (ox.u64(1), ox.i8(2)))
    agrees(lambda a, b: (a + b, -a, ~int(a), a & b, a * 2.5), (True, True), (False, True))


def test_division_floors_for_constants_too():
    cases = [(-7, 2), (7, -2), (-1, 2), (-6, 5), (6, -5), (-7, 3), (5, 0)]
    agrees(divmod, *cases, *[(ox.i32(a), ox.i32(b)) for a, b in cases[:-1]])
    agrees(lambda: [divmod(ox.i32(a), b) for a, b in cases[:-1]])
    agrees(operator.truediv, (1, 0), (7, 2))
    agrees(divmod, (-7.5, 2.0), (7.5, -2), (1e300, 3.0))


def test_integer_division_by_zero_raises_for_every_type():
    for function in (operator.floordiv, operator.mod):
        with pytest.raises(ZeroDivisionError):
            in_kernel(function, ox.u16(1), ox.u16(0))


def test_shifts():
    agrees(operator.rshift, (ox.i32(-8), 1), (ox.u32(2**31), 1), (-8, 70), (1, -1))


def test_the_listed_differences_from_python():
    assert (
        in_kernel(lambda x: (x / 0.0, 1.0 / 0.0, math.sqrt(-x), math.log(0.0)), 1.0)
        == "(inf, inf, nan, -inf)"
    )
    assert in_kernel(math.sqrt, ox.f32(2)) == repr(np.sqrt(ox.f32(2)))
    saturated = in_kernel(lambda x: (ox.i64(x), ox.u8(x), ox.i16(-x)), 1e30)
    assert saturated == repr((ox.i64(2**63 - 1), ox.u8(255), ox.i16(-32768)))


def test_an_int_and_a_float_compare_exactly():
    big = 2**53
    cases = [
        (big + 1, float(big)),
        (big, float(big)),
        (2**63 - 1, 2.0**63),
        (1, math.nan),
        (3, 2.5),
    ]
    agrees(lambda n, x: (n == x, n < x, n > x, x <= n, n != x), *cases)


@pytest.mark.parametrize("source", [np.bool_, *INTEGERS])
def test_casts_from_integers(source):
    values = np.array([0, 1] if source is np.bool_ else edges(source), source)
    targets = [np.bool_, *INTEGERS, ox.f16, ox.f32, ox.f64]
    for target, actual in zip(targets, on_device(targets, targets, values), strict=True):
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(actual, values.astype(target))


def test_casts_between_unsigned_and_float():
    agrees(lambda a, b: (ox.f64(a), ox.u32(b)), (ox.u8(200), ox.f64(3e9)))


@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_floats_convert_exactly(dtype):
    bits = np.dtype(dtype).itemsize * 8
    every = np.arange(1 << bits, dtype=f"u{bits // 8}").view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(on_device([ox.f32], [ox.f32], every)[0], wide)
        finite = np.unique(wide[np.isfinite(wide)])
        ties = finite[:-1] / 2 + finite[1:] / 2
        nudged = [np.nextafter(ties, np.float32(way)) for way in (-np.inf, np.inf)]
        inputs = np.concatenate([wide, ties, *nudged, finite * np.float32(1.1), np.float32([3e38])])
        rounded = on_device([dtype], [dtype], inputs)[0]
        np.testing.assert_array_equal(
            rounded.astype(np.float32), inputs.astype(dtype).astype(np.float32)
        )
    # A double just beyond a tie must not be rounded to the tie first.
    above = on_device([dtype], [dtype], np.nextafter(ties.astype(np.float64), np.inf))[0]
    np.testing.assert_array_equal(above.astype(np.float32), finite[1:])


def test_stores_check_what_numpy_checks():
    def store(dtype):
        def function(value):
            array = np.zeros(1, dtype)
            array[0] = value
            return array[0]

        return function

    agrees(store(ox.i32), 2**31, -(2**31), ox.i64(2**40), ox.u32(2**31), 2.7)
    agrees(store(ox.u8), -1, 255, 256, ox.i32(300))


def test_view():
    agrees(lambda x: (x.view(ox.u32), ox.u32(0x7FC00123).view(ox.f32).view(ox.u32)), ox.f32(-1.5))


def test_min_and_max_treat_nan_as_python_does():
    agrees(
        lambda a, b: (min(a, b), max(a, b)),
        *itertools.product([0.0, -0.0, 1.0, math.nan], repeat=2),
    )


@pytest.mark.parametrize(
    ("function", "argument", "advice"),
    [
        (lambda x: sum(x), np.ones(3, ox.u8), "ox.i64(0)"),
        (lambda x: sum(x), np.ones(3, ox.f16), "ox.f32(0)"),
        (lambda x: x + ox.i8(1), ox.u64(1), "ox.u64("),
        (lambda x: (x > 0) + (x > 1), ox.f32(1), "int(a) + int(b)"),
        (lambda n: n % (2**64 - 59), 1, "ox.u64("),
    ],
)
def test_numpys_traps_are_refused(function, argument, advice):
    assert advice in refusal(function, argument).hint


def test_a_narrow_maximum_is_no_trap():
    def largest(x):
        best = 0
        for value in x:
            best = max(best, value)
        return best

    agrees(largest, np.array([3, 250, 7], ox.u8))


def test_round():
    agrees(round, 0.5, 1.5, -2.5, ox.f32(2.5), 7)
    hard = [(2e-5, 25), (2.675, 2), (0.125, 2), (0.375, 2), (1e300, -299), (25.0, -1), (-0.4, 0)]
    hard += [(5e-324, 400), (1e22, 300), (123.456, -400), (math.inf, 1), (1.2345e-200, 203)]
    random = np.random.default_rng(0)
    hard += [
        (round(x, n + 1), n) for x in random.normal(0, 100, 40).tolist() for n in (-1, 0, 2, 9)
    ]
    agrees(round, *hard, (ox.f32(2.675), 2), (ox.f64(2.675), 2), (1250, -2), (-1350, -2), (7, 1))


def test_integer_functions():
    def use(a, b):
        return math.gcd(a, b, 12), math.lcm(a, b), math.isqrt(abs(a)), a.bit_length(), a.bit_count()

    agrees(use, (18, -12), (0, 0), (-(2**40) + 1, 3), (2**62 - 1, 1), (3037000499**2 - 1, 1))
    agrees(
        lambda n, k: (math.comb(n, k), math.perm(n % 20, k), math.factorial(k % 20)),
        (60, 30),
        (3, 5),
        (-1, 0),
    )
    agrees(pow, (3, 5), (7, 10**15, 2**61 - 1), (-3, 5, -7), (38, -1, 97), (2, -1, 4), (2, 2, 0))
    agrees(lambda n: (n**-2, 2**n, n**0), 4, 0)


def test_exact_float_functions():
    def use(x):
        exact = math.frexp(x), math.modf(x), math.ldexp(x, -1030), math.copysign(2, x), math.fabs(x)
        return (
            exact,
            math.isnan(x),
            math.isinf(x),
            math.isfinite(x),
            math.isclose(x, 1.0),
            x.is_integer(),
        )

    agrees(use, *SPECIAL, 5e-324, 1e308, 1 + 1e-12)
    agrees(lambda x: (math.floor(x), math.ceil(x), math.trunc(x)), -2.5, 2.5, 3, ox.f64(1.5))


def test_math():
    names = (
        "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh"
    )
    functions = [getattr(math, n) for n in (names + " asinh atanh erf erfc gamma degrees").split()]

    def use(x, y):
        pair = (
            math.atan2(x, y),
            math.hypot(x, y, 1),
            math.pow(x, y),
            math.fmod(y, x),
            math.log(x, 3),
        )
        return (
            *[f(x) for f in functions],
            *pair,
            math.acosh(1 + x),
            math.lgamma(9 + x),
            math.remainder(y, x),
            x**y,
        )

    agrees(use, (0.3, 2.5), (0.8, -7.0), compare=within(8))


def ufuncs(names):
    return [getattr(np, name) for name in names.split()]


UNARY_FLOAT = """sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan sinh
cosh tanh arcsinh arccosh arctanh fabs rint degrees radians signbit"""
UNARY = """floor ceil trunc absolute negative positive square sign conjugate isnan isinf isfinite
logical_not"""
BINARY = """add subtract multiply divide floor_divide remainder fmod minimum maximum fmin fmax equal
not_equal less less_equal greater greater_equal logical_and logical_or logical_xor"""
BINARY_FLOAT = "arctan2 hypot copysign logaddexp logaddexp2 heaviside float_power"


@pytest.mark.parametrize("dtype", [ox.f16, ox.f32, ox.f64])
def test_ufuncs_on_floats(dtype):
    assert_like_numpy(ufuncs(f"{UNARY_FLOAT} {UNARY} reciprocal"), np.array(SPECIAL, dtype), ulps=8)
    assert_like_numpy(ufuncs(f"{BINARY} {BINARY_FLOAT} power"), *pairs(SPECIAL, dtype), ulps=8)


@pytest.mark.parametrize("dtype", [ox.i16, ox.u32])
def test_ufuncs_on_integers(dtype):
    values = [v for v in (-7, -2, 1, 2, 3, 12) if v > 0 or dtype is ox.i16]
    assert_like_numpy(
        ufuncs(f"{UNARY_FLOAT} {UNARY} invert bitwise_count"), np.array(values, dtype), ulps=8
    )
    bits = "bitwise_and bitwise_or bitwise_xor left_shift right_shift gcd lcm"
    assert_like_numpy(ufuncs(f"{BINARY} {BINARY_FLOAT} {bits}"), *pairs(values, dtype), ulps=8)


def test_ufuncs_that_do_not_compute_in_the_integer_type_take_any_python_int():
    names = "divide equal less logical_and arctan2 hypot copysign logaddexp heaviside float_power"

    def beside(ufunc, n):
        return lambda x: ufunc(x, n), lambda x: ufunc(n, x)

    functions = [f for ufunc in ufuncs(names) for n in (300, -1) for f in beside(ufunc, n)]
    assert_like_numpy(functions, np.array([0, 1, 3], ox.u8), ulps=8)


def test_float_power_does_not_round_a_python_number_to_the_other_type():
    functions = [lambda x: np.float_power(x, 0.1), lambda x: np.float_power(0.1, x)]
    for dtype in ox.f16, ox.f32, ox.c64:
        assert_like_numpy(functions, np.array([0.5, 3], dtype), ulps=8)


def test_float_power_takes_only_numbers():
    assert "needs real numbers" in str(refusal(lambda x: np.float_power("3", x), 2.0))


def test_numpy_functions_on_numbers():
    def use(x, n):
        return (
            np.clip(x, 0, 1),
            np.where(n, x, 2) + 0,
            np.round(x, 1),
            np.frexp(x),
            np.ldexp(x, n),
            np.add(n, 1),
        )

    agrees(use, (ox.f32(2.25), 0), (-0.75, 3))


COMPLEX = [1 + 2j, -0.5 + 0.25j, -3 - 4j, 0.1 - 7j, complex(-2, 0.0), complex(-2, -0.0), 3j]


def test_complex_arithmetic():
    def use(a, b):
        return (
            a + b,
            a - b,
            a * b,
            a / b,
            a**2,
            a**-3,
            a**b,
            2 * a,
            1.5 / b,
            -a,
            abs(a),
            a.conjugate(),
            a == b,
        )

    agrees(use, *itertools.product(COMPLEX[:4], repeat=2), compare=within(64))
    agrees(use, (ox.c64(1 + 2j), ox.c64(0.5 - 1j)), (ox.c64(1 + 2j), 0.5 - 1j), compare=within(64))
    agrees(
        lambda x, n: (x * 1j, x + ox.c128(1), complex(x, n), ox.c64(n), bool(n * 1j)),
        (ox.f32(0.5), 2),
    )


def test_a_real_total_becomes_complex():
    def total(z):
        result = 0
        for value in z:
            result += value
        return result

    agrees(total, np.array(COMPLEX, ox.c64), np.array(COMPLEX))


def test_cmath():
    names = (
        "sqrt exp log log10 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh phase polar"
    )
    functions = [getattr(cmath, name) for name in names.split()]
    agrees(lambda z: tuple(f(z) for f in functions), *COMPLEX, 0.5, compare=within(16))
    agrees(
        lambda z: (cmath.rect(z.real, z.imag), cmath.log(z, 2), cmath.isnan(z)),
        1 + 2j,
        compare=within(8),
    )


@pytest.mark.parametrize("dtype", [ox.c64, ox.c128])
def test_ufuncs_on_complex_numbers(dtype):
    names = "sqrt exp log sin cos tanh arcsin arctan absolute square conjugate negative isnan"
    names += " sign angle real"
    assert_like_numpy(ufuncs(names), np.array(COMPLEX, dtype), ulps=16)


@pytest.mark.parametrize(("real", "bits"), [(ox.f16, ox.u16), (ox.f32, ox.u32), (ox.f64, ox.u64)])
def test_the_low_bits_of_a_computed_float_are_stored_as_bits(real, bits):
    def low(dtype):
        return lambda x: dtype((x + x).view(bits))

    values = np.random.default_rng(0).normal(size=32).astype(real)
    assert_like_numpy([low(dtype) for dtype in (ox.u8, ox.u16, ox.u32)], values)
