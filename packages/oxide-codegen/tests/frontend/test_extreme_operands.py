"""Every function of floats and complex numbers against CPython and NumPy, at extreme operands.

The kernels have the default settings and run on the default device. A failure lists the differences
of a whole table, so that one run on a GPU shows all of libdevice's.
"""

import cmath
import math
import operator
import platform
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest

import oxide.lang as ox

from .oracle import agrees

inf, nan = math.inf, math.nan


class Case(NamedTuple):
    name: str
    function: Callable
    reference: Callable
    """Takes the same operands, and gives a number or a tuple, or `None` where it cannot judge."""
    ulps: int = 0
    floor: Callable | None = None
    """Of the operands: a size below which errors are absolute, since the reference cancels."""
    open_signs: Callable | None = None
    """Of the operands and the result: whether a zero or an infinity may have either sign."""


def evaluate(functions: ox.Const[tuple], weak: ox.Const[bool], inputs: tuple, out: ox.Mut):
    for i in ox.grid_stride(len(inputs[0])):
        operands = [as_python(x[i]) if weak else x[i] for x in inputs]
        for row, function in enumerate(functions):
            first, second = two_parts(function(*operands))
            out[row, i, 0], out[row, i, 1] = first, second


by_default, unfused = ox.kernel(evaluate), ox.kernel(fma=False)(evaluate)


def as_python(x):
    return complex(x) if isinstance(x, np.complexfloating) else x.item()


def two_parts(result):
    return result if isinstance(result, tuple) else (result.real, result.imag)


def differences(case, rows, actual, real):
    """A line for each row of operands at which `actual` is not the reference's result."""
    results = [case.reference(*row) for row in rows]
    judged = np.array([result is not None for result in results])
    assert judged.mean() > 0.25, case.name
    expected = np.array([two_parts(0 if r is None else r) for r in results], real)
    actual, size = actual.astype(real), abs(expected)
    if case.floor:
        size = np.fmax(size, np.array([[case.floor(*row)] for row in rows], real))
    size = np.minimum(size, np.nextafter(np.finfo(real).max, 0))
    close = (actual == expected) | (abs(actual - expected) <= case.ulps * np.spacing(size))
    same_sign = np.signbit(actual) == np.signbit(expected)
    if case.floor:
        same_sign |= (size > 0) & np.isfinite(expected)
    good = (close & same_sign) | (np.isnan(actual) & np.isnan(expected))
    if case.open_signs:
        is_open = [[case.open_signs(*row, r)] for row, r in zip(rows, results, strict=True)]
        good |= np.array(is_open) & (actual == -expected) & ((size == 0) | np.isinf(expected))
    return [
        f"{case.name}({', '.join(map(str, rows[i]))}) is {actual[i]}, not {expected[i]}"
        for i in np.flatnonzero(judged & ~good.all(axis=1))
    ]


def check(cases, dtype, *axes, kernel=by_default):
    """Runs all the cases on the product of `axes`, in one launch."""
    weak, real = dtype in (float, complex), np.finfo(dtype).dtype.type
    inputs = tuple(a.ravel() for a in np.meshgrid(*axes, indexing="ij"))
    out = np.empty((len(cases), len(inputs[0]), 2))
    kernel.over(len(inputs[0]))(tuple(case.function for case in cases), weak, inputs, out)
    rows = list(zip(*(x.tolist() if weak else x for x in inputs), strict=True))
    report = []
    with np.errstate(all="ignore"), np.printoptions(floatmode="unique"):
        for case, actual in zip(cases, out, strict=True):
            lines = differences(case, rows, actual, real)
            report += lines[:: len(lines) // 40 + 1]
            report += [f"({case.name} differs at {len(lines)} of {len(rows)})"] * bool(lines)
    if report:
        pytest.fail("\n".join(report), pytrace=False)


def signed(sizes, dtype):
    return np.array([*sizes, *(-size for size in sizes), nan], dtype)


def extremes(dtype):
    limits = np.finfo(dtype)
    return [0.0, limits.smallest_subnormal, 0.5, 1.0, 2.0, limits.max, inf]


def reals(dtype):
    """The ends of the range, and where squares, `exp` and whole numbers reach them."""
    limits = np.finfo(dtype)
    eps, tiny, largest = map(float, (limits.eps, limits.tiny, limits.max))
    sizes = [tiny / 3, tiny, math.sqrt(tiny) / 3, eps / 3, 0.3, 1 - eps / 2, 1 + eps, math.pi / 2]
    sizes += [2.5, 3.0, 30.0, math.log(largest) + 0.3, 1.04 * math.log(largest)]
    sizes += [1.9 * math.log(largest), 1 / eps + 1, 1e19, 3 * math.sqrt(largest), largest / 1.7]
    return signed(extremes(dtype) + sizes, dtype)


def plane(parts):
    z = np.empty((len(parts), len(parts)), np.result_type(parts, np.complex64))
    z.real, z.imag = parts[:, None], parts
    return z.ravel()


def in_double(function):
    """NumPy's own f32 routines are off by several ulps."""
    return lambda *operands: function(*(x.astype(np.result_type(x, np.float64)) for x in operands))


def or_ieee(function, ieee):
    """CPython's result, or `ieee`'s where CPython raises."""

    def reference(*operands):
        operands = [x.item() if isinstance(x, np.generic) else x for x in operands]
        try:
            return function(*operands)
        except (ArithmeticError, ValueError):
            return ieee(*(np.array(x)[()] for x in operands))

    return reference


def from_math(name, ulps, ieee=None, **options):
    function = getattr(math, name)
    reference = or_ieee(function, ieee or getattr(np, name, None))
    return Case(f"math.{name}", function, reference, ulps, **options)


def from_numpy(name, ulps, **options):
    function = getattr(np, name)
    return Case(f"np.{name}", function, in_double(function) if ulps else function, ulps, **options)


def from_operator(name, dtype, ulps, ieee, **options):
    function = getattr(operator, name)
    reference = or_ieee(function, ieee) if dtype in (float, complex) else ieee
    return Case(name, function, reference, ulps, **options)


def one(*operands):
    return 1


# Real numbers. The bounds leave room for the errors that NVIDIA documents, and for the host's.

REALS = [ox.f32, ox.f64, float]
ELEMENTARY = "exp log log10 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
TRANSCENDENTAL = f"{ELEMENTARY} cbrt exp2 expm1 log2 log1p degrees radians"


def ieee_gamma(x):
    return nan if x < 0 and not x % 1 > 0 else math.copysign(inf, x)


@pytest.mark.parametrize("dtype", REALS)
def test_math_of_one_real(dtype):
    cases = [from_math(name, 4) for name in TRANSCENDENTAL.split()]
    exact = "sqrt fabs frexp modf isnan isinf isfinite"
    cases += [from_math(name, 0) for name in exact.split()]
    cases += [from_math("erf", 4), from_math("erfc", 8)]
    cases += [from_math("gamma", 16, ieee_gamma), from_math("lgamma", 16, lambda x: inf, floor=one)]
    cases += [Case("rsqrt", ox.rsqrt, lambda x: 1 / np.sqrt(np.float64(x)), 2)]
    cases += [Case("is_integer", lambda x: x.is_integer(), lambda x: float(x).is_integer())]
    poles = [-2.9999, -34.5, -40.5, -170.5, -177.5, -200.5, 35.0, 35.1, 171.6, 171.7, 9.5, 27.0]
    check(cases, dtype, np.append(reals(dtype), np.array(poles, dtype)))


@pytest.mark.parametrize("dtype", [ox.f32, ox.f64])
def test_ufuncs_of_one_real(dtype):
    exact = """sqrt fabs absolute negative positive square reciprocal sign signbit floor ceil trunc
    rint frexp modf isnan isinf isfinite angle"""
    cases = [from_numpy(name, 0) for name in exact.split()]
    check(cases + [from_numpy(name, 4) for name in TRANSCENDENTAL.split()], dtype, reals(dtype))


def real_power(x, y):
    """`x ** y`, unless Python would make that complex."""
    return nan if type(x) is float and -inf < x < 0 and y % 1 > 0 else x**y


@pytest.mark.parametrize("dtype", REALS)
def test_math_of_two_reals(dtype):
    cases = [from_math("atan2", 4), from_math("hypot", 1), from_math("pow", 4, np.float_power)]
    cases += [from_math(name, 0) for name in ("copysign", "fmod")]
    cases += [from_math("remainder", 0, lambda x, y: nan), from_math("isclose", 0)]
    cases += [from_math("log", 8, lambda x, base: np.log(x) / np.log(base))]
    cases += [Case("math.nextafter", math.nextafter, np.nextafter)]
    power = or_ieee(real_power, np.float_power) if dtype is float else in_double(np.float_power)
    cases += [Case("**", real_power, power, 4)]
    cases += [from_operator("truediv", dtype, 0, np.divide)]
    cases += [from_operator("floordiv", dtype, 0, np.floor_divide)]
    cases += [from_operator("mod", dtype, 0, np.remainder)]
    for name, function, ulps in [
        ("hypot of three", lambda x, y: math.hypot(x, 0.5, y), 2),
        ("dist", lambda x, y: math.dist((x, y), (y, 0)), 2),
        ("isclose", lambda x, y: math.isclose(x, y, rel_tol=0.75, abs_tol=1e-30), 0),
        ("isclose to", lambda x, y: math.isclose(x, 0.0, rel_tol=abs(y), abs_tol=1.0), 0),
        ("isclose within", lambda x, y: math.isclose(x, 1.0, rel_tol=0.5, abs_tol=abs(y)), 0),
    ]:
        cases.append(Case(name, function, or_ieee(function, None), ulps))
    check(cases, dtype, reals(dtype), reals(dtype))


def unless_zeros_tie(function):
    """Which zero NumPy takes depends on the processor."""
    return lambda x, y: None if x == y == 0 else function(x, y)


@pytest.mark.parametrize("dtype", [ox.f32, ox.f64])
def test_ufuncs_of_two_reals(dtype):
    exact = "copysign nextafter fmod remainder floor_divide divmod heaviside"
    cases = [from_numpy(name, 0) for name in exact.split()]
    cases += [from_numpy(name, 4) for name in ("arctan2", "hypot", "float_power")]
    # On single numbers, `np.power(x, 0.5)` is a square root, which differs at -0.0 and -inf.
    cases += [Case("np.power", np.power, in_double(np.float_power), 4)]
    larger = lambda x, y: abs(max(x, y))  # noqa: E731
    cases += [from_numpy(name, 4, floor=larger) for name in ("logaddexp", "logaddexp2")]
    for function in (np.minimum, np.maximum, np.fmin, np.fmax):
        cases.append(Case(function.__name__, function, unless_zeros_tie(function)))
    check(cases, dtype, reals(dtype), reals(dtype))


@pytest.mark.parametrize("dtype", REALS)
def test_functions_of_a_real_and_an_integer(dtype):
    counts = [1, 2, 15, 22, 23, 38, 39, 45, 127, 149, 277, 308, 309, 323, 324, 1023, 1074, 2098]
    counts = [0, *counts, *(-n for n in counts)]
    overflowed = lambda x, n: math.copysign(inf, x)  # noqa: E731
    ldexp = or_ieee(math.ldexp, overflowed)
    cases = [Case("math.ldexp", math.ldexp, ldexp), Case("np.ldexp", np.ldexp, ldexp)]
    rounded = or_ieee(round, overflowed) if dtype is float else round
    cases += [Case("round", round, rounded)]
    check(cases, dtype, reals(dtype), np.array(counts))
    check(cases[:2], dtype, reals(dtype), np.array([2**31, -(2**32), 2**63 - 1, -(2**63)]))


@pytest.mark.parametrize("dtype", [ox.f32, ox.f64])
def test_fma(dtype):
    values = signed([*extremes(dtype), 0.3], dtype)
    check([Case("ox.fma", ox.fma, ox.fma)], dtype, values, values, values)


# Complex numbers. Each part is judged by itself.

COMPLEXES = [ox.c64, ox.c128, complex]


def is_undefined(z, result):
    """Whether an angle is infinite or a part is NaN, where C leaves some signs open."""
    return cmath.isnan(z) or cmath.isnan(result) or (math.isinf(z.real) and math.isinf(z.imag))


def where_it_raises(function):
    raises = or_ieee(lambda z: function(z) is None, one)
    return lambda z, result: raises(z) and is_undefined(z, result)


def ieee_rect(z):
    return complex(inf if math.isinf(z.real) else nan, nan)


@pytest.mark.parametrize("dtype", COMPLEXES)
def test_cmath(dtype):
    cases = []
    for name in f"{ELEMENTARY} sqrt".split():
        function, ieee = getattr(cmath, name), getattr(np, name)
        cases += [
            Case(name, function, or_ieee(function, ieee), 8, open_signs=where_it_raises(function))
        ]
    for name, function, ulps, ieee in [
        ("phase", cmath.phase, 4, np.angle),
        ("polar", cmath.polar, 4, lambda z: (np.hypot(z.real, z.imag), np.angle(z))),
        ("abs", abs, 1, lambda z: np.hypot(z.real, z.imag)),
        ("rect", lambda z: cmath.rect(z.real, z.imag), 4, ieee_rect),
        *((f.__name__, f, 0, None) for f in (cmath.isnan, cmath.isinf, cmath.isfinite)),
    ]:
        cases.append(Case(name, function, or_ieee(function, ieee), ulps))
    check(cases, dtype, plane(reals(np.finfo(dtype).dtype)))


# NumPy's own formulas for these three overflow or cancel where the result need not.


def exact_expm1(z):
    return np.exp(z) - 1 if 700 < z.real < inf else np.expm1(z)


def expm1_terms(z):
    """The real part is a difference of terms about this large."""
    return min(abs(float(z.real)), 1) + (z.imag != 0) * np.finfo(z.dtype).smallest_subnormal


def exact_log1p(z):
    shifted = complex(1 + z.real, z.imag)
    if not 0.5 < np.abs(shifted) < 2:
        return np.log(shifted)
    excess = (1 + Fraction(z.real)) ** 2 + Fraction(z.imag) ** 2 - 1
    return complex(math.log1p(excess) / 2, np.angle(shifted))


def reciprocal(z):
    """Older versions of NumPy give NaN in both parts for 0."""
    return np.reciprocal(z) if z else 1 / z


def exact_sign(z):
    larger = np.maximum(abs(z.real), abs(z.imag))
    return np.sign(complex(z.real / larger, z.imag / larger) if 0 < larger < inf else z)


def exact_acosh(z):
    """C17's value at 0 + NaN i, which NumPy 2.1 does not give."""
    return complex(nan, math.pi / 2) if z.real == 0 and math.isnan(z.imag) else np.acosh(z)


@pytest.mark.parametrize("dtype", [ox.c64, ox.c128])
def test_ufuncs_of_one_complex(dtype):
    cases = [from_numpy(name, 8) for name in f"{ELEMENTARY} sqrt log2".split() if name != "acosh"]
    cases += [Case("np.acosh", np.acosh, in_double(exact_acosh), 8)]
    cases += [Case("np.exp2", np.exp2, np.exp2, 8)]
    cases += [Case("np.log1p", np.log1p, in_double(exact_log1p), 8)]
    cases = [case._replace(open_signs=is_undefined) for case in cases]
    cases += [from_numpy(name, 4) for name in ("absolute", "angle")]
    cases += [Case("np.sign", np.sign, in_double(exact_sign), 4)]
    cases += [Case("np.reciprocal", np.reciprocal, reciprocal, 4)]
    exact = "rint conjugate negative isnan isinf isfinite"
    cases += [from_numpy(name, 0) for name in exact.split()]
    cases += [Case("np.expm1", np.expm1, in_double(exact_expm1), 8, floor=expm1_terms)]
    check(cases, dtype, plane(reals(np.finfo(dtype).dtype)))


@pytest.mark.parametrize("dtype", [ox.c64, ox.c128])
def test_logarithms_near_the_unit_circle(dtype):
    turns = np.exp(1j * np.linspace(-3, 3, 500))
    check([from_numpy("log", 4)], dtype, turns.astype(dtype))
    check([Case("log1p", np.log1p, in_double(exact_log1p), 4)], dtype, (turns - 1).astype(dtype))


def operands(dtype):
    limits = np.finfo(dtype)
    return signed([0.0, limits.tiny, 0.5, 3.0, limits.max, inf], limits.dtype)


def quotient(a, b):
    """NumPy's, which ignores the sign of a real zero, where C does not."""
    return None if b == 0 and np.isrealobj(b) and np.signbit(b) else a / b


def product(a, b):
    """A kernel's product never looks for infinities among NaNs, as Python's does from 3.14."""
    plain = complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)
    is_lost = math.isnan(plain.real) and math.isnan(plain.imag)
    return plain if is_lost and type(a) is type(b) is complex else a * b


@pytest.mark.parametrize("dtype", COMPLEXES)
@pytest.mark.parametrize("kinds", ["complex complex", "complex real", "real complex"])
def test_complex_operators(dtype, kinds):
    parts = operands(dtype)
    axes = [plane(parts) if kind == "complex" else parts for kind in kinds.split()]
    cases = [Case(f.__name__, f, f) for f in (operator.add, operator.sub, operator.eq)]
    cases += [Case("mul", operator.mul, product)]
    cases += [from_operator("truediv", dtype, 0 if dtype is complex else 4, quotient)]
    cases += [Case("isclose", cmath.isclose, cmath.isclose)]
    check(cases, dtype, *axes, kernel=unfused)


@pytest.mark.parametrize("dtype", COMPLEXES)
def test_logarithms_to_a_base(dtype):
    reference = or_ieee(cmath.log, lambda z, base: None)
    size = lambda z, base: abs(reference(z, base) or 0)  # noqa: E731
    bases = np.array([2, 10, 0.5, -3, 1j, 3 - 4j, 1e30, inf, nan], dtype)
    check([Case("log", cmath.log, reference, 8, size)], dtype, plane(operands(dtype)), bases)


@pytest.mark.parametrize("dtype", [ox.c64, ox.c128])
def test_ufuncs_that_multiply_complex_numbers(dtype):
    cases = [Case("np.square", np.square, lambda z: z * z)]
    for name, function in [
        ("np.power", lambda z: np.power(z, 3)),
        ("np.float_power", lambda z: np.float_power(z, 1)),
    ]:
        cases.append(Case(name, function, function, 2))
    values = plane(signed([0.0, 0.5, 3.0, inf], np.finfo(dtype).dtype))
    check(cases, dtype, values, kernel=unfused)


def test_c64_needs_no_doubles():
    @ox.kernel
    def every_function(z: ox.Mut):
        for function in (cmath.exp, cmath.log10, cmath.sinh, cmath.tan, cmath.asin, cmath.atan):
            z[0] = function(z[0]) ** z[1] / abs(z[2])

    assert "f64" not in every_function.compile(ox.spec(ox.c64), target="sm_90a").ir


def numpy_power(base, exponent):
    """An array's square keeps the sign of a zero, and a single number's does not."""
    return base * base if exponent == 2 else base**exponent


def finite_power(base, exponent):
    power = base**exponent
    return power if cmath.isfinite(power) else None


def power_error(base, exponent):
    """An error in `exponent * log(base)` is a relative one in the power."""
    base, exponent = np.complex128(base), np.complex128(exponent)
    size = np.abs(base**exponent) * (1 + np.abs(exponent * np.log(base)))
    return size if size < inf else 0


@pytest.mark.parametrize("dtype", COMPLEXES)
def test_complex_powers(dtype):
    case = from_operator("pow", dtype, 0, finite_power if dtype is complex else numpy_power)
    bases = plane(operands(dtype))
    if dtype is complex and sys.version_info >= (3, 14):
        bases = bases[abs(bases) < 4]  # See `product`.
    check([case._replace(ulps=4)], dtype, bases, np.arange(-2, 8).astype(dtype), kernel=unfused)
    is_open = lambda a, b, result: not (cmath.isfinite(a) and cmath.isfinite(b))  # noqa: E731
    case = case._replace(ulps=8, floor=power_error, open_signs=is_open)
    exponents = [0.5, -0.5, 1j, -0.5j, 0.5 + 0.25j, -0.25 + 1j, inf, -inf, nan, complex(0, inf)]
    check([case], dtype, plane(operands(dtype)), np.array(exponents, dtype), kernel=unfused)


def test_a_power_that_overflows_in_python_keeps_its_finite_part():
    case = Case("pow", operator.pow, lambda a, b: np.complex128(a) ** b, 2048)
    check([case], complex, np.array([1e200 + 0j, 1e200 + 1e-100j]), np.array([2.5 + 0j]))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="NumPy's choice depends on the host")
@pytest.mark.parametrize("dtype", [ox.f16, ox.f32, ox.f64])
def test_the_sign_where_zeros_tie(dtype):
    def extremes(a, b):
        return np.maximum(a, b), np.minimum(a, b), np.clip(a, b, 1), np.clip(a, b, None)

    agrees(extremes, (dtype(0.0), dtype(-0.0)), (dtype(-0.0), dtype(0.0)))


def test_a_remainder_by_a_nan_that_is_known_not_to_be_zero():
    agrees(lambda n: (n // math.nan, n % math.nan, math.fmod(n, math.nan)), 78)
    agrees(lambda n, x: math.isnan(math.fmod(n, abs(x) + 1.0)), (78, math.nan), (78, 4.0))
