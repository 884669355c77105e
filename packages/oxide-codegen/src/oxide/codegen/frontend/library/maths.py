"""The `math` module.

Most functions become one `math` operation, which the back end takes from libdevice or the C
library. `hypot` and `dist` are written here instead, and give the same bits on every device:
libdevice's `hypot` overflows near the largest double, and Windows has no `hypotf`.
"""

import cmath
import functools
import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data.objects import special_method
from oxide.codegen.frontend.flow.unions import CommonKind, split_types, split_union, split_unions
from oxide.codegen.frontend.intrinsics import handles, primitive, substitute
from oxide.codegen.frontend.kinds import FLOAT, Kind, kind_of, number_kind
from oxide.codegen.frontend.numbers import algorithms
from oxide.codegen.frontend.numbers.conversion import convert, to_ir
from oxide.codegen.frontend.numbers.promotion import mark, note_promotion, promote
from oxide.codegen.frontend.structure import describe
from oxide.codegen.frontend.values import Scalar, is_constant
from oxide.ir.dialects.core import MATH_ARITY

_IN_MATH = {name: name for name in MATH_ARITY if hasattr(math, name)} | {
    "fabs": "abs",
    "gamma": "tgamma",
}
_ON_HOST: dict[str, Any] = {
    **{
        ours: getattr(math, name)
        for name, ours in _IN_MATH.items()
        if ours not in ("fma", "nextafter")
    },
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint")},
    "rsqrt": lambda x: 1 / math.sqrt(x),
}
_SLOW, _MOST_FACTORS = (math.factorial, math.perm, math.comb), 1 << 14


def common_kind(cx: Context, name: str, numbers: tuple[Any, ...]) -> Kind:
    """The kind that `numbers` promote to."""
    for number in numbers:
        if kind_of(number) is None:
            raise cx.python_error(TypeError, f"`{name}` needs real numbers, not {describe(number)}")
    return promoted(*map(number_kind, numbers))


def promoted(*kinds: Kind) -> Kind:
    return functools.reduce(lambda a, b: promote(a, b) or Kind(ir.F64), kinds)


def math_kind(*kinds: Kind) -> Kind:
    """What `math` computes in: the arguments' float type, but at least f32."""
    kind = promoted(*kinds)
    return Kind(ir.F32) if kind.type.is_narrow_float else kind if kind.type.is_float else FLOAT


def substitute_numeric(
    function: Any, replacement: Callable[..., Any], common: CommonKind | None = None
) -> None:
    """As `substitute`, but `replacement` is compiled separately for each type of a mixed number."""

    @handles(function)
    def call(cx: Context, /, *args: Any, **kwargs: Any) -> Any:
        return split_types(cx, partial(cx.call, replacement, **kwargs), *args, common=common)


@primitive
def library_function(cx: Context, function: str, /, *numbers: Any, narrow: bool = False) -> Any:
    """Call a function of the C maths library, in the float type of its arguments, and at least f32.

    With `narrow`, a narrower float type is kept: the arguments and the result are rounded to it.
    """
    if len(numbers) != MATH_ARITY[function]:
        problem = f"`{function}` takes {MATH_ARITY[function]} arguments, not {len(numbers)}"
        raise cx.python_error(TypeError, problem)
    apply, common = partial(_apply, cx, function, narrow), promoted if narrow else math_kind
    return split_unions(
        cx, numbers, lambda *options: split_types(cx, apply, *options, common=common)
    )


def _apply(cx: Context, function: str, narrow: bool, *numbers: Any) -> Any:
    kind = common_kind(cx, function, numbers)
    kind = kind if narrow and kind.type.is_float else math_kind(kind)
    note_promotion(cx, kind, numbers)
    if function == "nextafter" and kind.type.is_narrow_float:
        raise cx.error(f"`nextafter` needs f32 or f64, not {kind}")
    # Through f32, `fma` would round twice.
    working = Kind(ir.F32) if kind.type.is_narrow_float and function != "fma" else kind
    numbers = tuple(convert(cx, convert(cx, number, kind), working) for number in numbers)
    if is_constant(numbers) and function in _ON_HOST:
        try:
            return convert(cx, float(_ON_HOST[function](*map(float, numbers))), kind)
        except (ArithmeticError, ValueError):
            pass  # Where Python raises, a kernel gives IEEE's answer, as the device will.
    operands = [to_ir(cx, number, working) for number in numbers]
    result = cx.value("math", operands, working.type, function=function, **mark(cx, working))
    return convert(cx, Scalar(result, working.weak), kind)


def to_int(function: str, special: str, cx: Context, value: Any, /) -> Any:
    """Round `value` to an `int` with the library `function`, or with its own method `special`."""

    def one(number: Any) -> Any:
        if method := special_method(cx, number, special):
            return cx.call(method, number)
        if common_kind(cx, function, (number,)).type.is_float:
            number = cx.call(library_function, function, number)
        return cx.call(int, number)

    return split_union(cx, value, partial(split_types, cx, one))


for _name, _ours in _IN_MATH.items():
    substitute(getattr(math, _name), partial(library_function, _ours))
for _name in ("floor", "ceil", "trunc"):
    handles(getattr(math, _name))(partial(to_int, _name, f"__{_name}__"))


def _real(x: Any) -> Any:
    """`x` in the type that `math` computes it in."""
    return library_function("copysign", x, x)


def _log(x: Any, base: Any = None, /) -> Any:
    natural = library_function("log", x)
    return natural if base is None else natural / library_function("log", base)


def modf(x: Any, /) -> tuple[Any, Any]:
    whole = library_function("trunc", x)
    return math.copysign(type(whole)(0) if math.isinf(x) else x - whole, whole), whole


def frexp(x: Any, /) -> tuple[Any, int]:
    x = _real(x)
    if x == 0 or not math.isfinite(x):
        return x, 0
    shift = 64 if abs(float(x)) < 2.0**-1000 else 0
    exponent = (
        int(np.float64(float(x) * _power_of_two(shift)).view(np.int64)) >> 52 & 0x7FF
    ) - 1022
    return ldexp(x, shift - exponent), exponent - shift


def ldexp(x: Any, exponent: int, /) -> Any:
    x, exponent = _real(x), max(-2200, min(operator.index(exponent), 2200))
    # In three steps that each fit a double, of which only the last can round.
    last = max(-1022, min(exponent, 1023))
    first = (exponent - last) // 2
    return type(x)(
        float(x)
        * _power_of_two(first)
        * _power_of_two(exponent - last - first)
        * _power_of_two(last)
    )


def _power_of_two(exponent: int) -> float:
    return float(np.int64(exponent + 1023 << 52).view(np.float64))


def _isclose(
    number: Any, /, a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0
) -> bool:
    a, b, rel_tol, abs_tol = number(a), number(b), float(rel_tol), float(abs_tol)
    if rel_tol < 0 or abs_tol < 0:
        raise ValueError("tolerances must be non-negative")
    if a == b or cmath.isinf(a) or cmath.isinf(b):
        return bool(a == b)
    gap = abs(a - b)
    return bool(gap <= abs_tol or gap <= rel_tol * abs(a) or gap <= rel_tol * abs(b))


def _isqrt(n: int, /) -> int:
    n = operator.index(n)
    if n < 0:
        raise ValueError("isqrt() argument must be nonnegative")
    root = min(int(math.sqrt(n)), math.isqrt(2**63 - 1))
    return root - (root * root > n) + (n - root * root > 2 * root)


def _perm(n: int, k: int | None = None, /) -> int:
    n, k = operator.index(n), operator.index(n if k is None else k)
    if n < 0 or k < 0:
        raise ValueError("the arguments must not be negative")
    return math.prod(range(n - k + 1, n + 1)) if k <= n else 0


def _comb(n: int, k: int, /) -> int:
    n, k = operator.index(n), operator.index(k)
    if n < 0 or k < 0:
        raise ValueError("the arguments must not be negative")
    ways = int(k <= n)
    for chosen in range(1, min(k, n - k) + 1):
        # Divided first, so that nothing overflows unless the result does.
        common = algorithms.gcd(ways, chosen)
        ways = ways // common * ((n - chosen + 1) // (chosen // common))
    return ways


def _on_integers(function: Any, replacement: Callable[..., Any]) -> None:
    """Register `replacement` for run-time integers. Constants get Python's result, if quick."""

    @handles(function)
    def call(cx: Context, /, *numbers: Any) -> Any:
        is_exact = all(type(number) is int for number in numbers)
        if is_exact and (function not in _SLOW or min(numbers, default=0) <= _MOST_FACTORS):
            return cx.call_on_host(function, *numbers)
        return cx.call(replacement, *numbers)


def _over_integers(function: Any, identity: int, *numbers: int) -> Any:
    return functools.reduce(function, [operator.index(number) for number in numbers], identity)


substitute(math.log, _log)
substitute_numeric(math.modf, modf)
substitute_numeric(math.frexp, frexp)
substitute_numeric(math.ldexp, ldexp)
substitute(math.isclose, partial(_isclose, float))
substitute(cmath.isclose, partial(_isclose, complex))
_on_integers(math.isqrt, _isqrt)
_on_integers(math.perm, _perm)
_on_integers(math.factorial, lambda n, /: _perm(n))
_on_integers(math.comb, _comb)
_on_integers(math.gcd, partial(_over_integers, algorithms.gcd, 0))
_on_integers(math.lcm, partial(_over_integers, algorithms.lcm, 1))
substitute(math.isnan, lambda x, /: bool(_real(x) != _real(x)))
substitute(math.isinf, lambda x, /: bool(math.fabs(x) == math.inf))
substitute(math.isfinite, lambda x, /: not (math.isnan(x) | math.isinf(x)))
substitute(math.degrees, lambda x, /: _real(x) * (180 / math.pi))
substitute(math.radians, lambda x, /: _real(x) * (math.pi / 180))


@primitive
def as_floats(cx: Context, name: str, /, *numbers: Any) -> Any:
    """The arguments of the function `name`, converted to the float type that it computes in."""
    converted = partial(split_types, cx, partial(_converted, cx, name), common=math_kind)
    return split_unions(cx, numbers, converted)


def _converted(cx: Context, name: str, *numbers: Any) -> tuple[Any, ...]:
    kind = math_kind(common_kind(cx, name, numbers)) if numbers else FLOAT
    note_promotion(cx, kind, numbers)
    return tuple(convert(cx, number, kind) for number in numbers)


@handles(math.hypot)
def _hypot(cx: Context, /, *sides: Any) -> Any:
    return split_types(
        cx, partial(_norm, cx), *cx.call(as_floats, "hypot", *sides), common=math_kind
    )


def _norm(cx: Context, *sides: Any) -> Any:
    if is_constant(sides):
        length = math.hypot(*sides)
        return cx.call(type(sides[0]), length) if sides else length
    return cx.call(_scaled_norm if len(sides) > 1 else abs, *sides)


def _scaled_norm(first: Any, *rest: Any) -> Any:
    """Scales by a power of two, so that the largest square neither overflows nor underflows."""
    real = type(first)
    largest, others = abs(first), []
    is_infinite = largest == math.inf
    for side in rest:
        size = abs(side)
        is_infinite |= size == math.inf
        smaller, largest = (largest, size) if size > largest else (size, largest)
        others.append(smaller)
    limit, step = (2.0**50, 2.0**100) if real is np.float32 else (2.0**450, 2.0**700)
    scale, unscale = real(1), real(1)
    if largest > limit:
        scale, unscale = real(1 / step), real(step)
    if largest < 1 / limit:
        scale, unscale = real(step), real(1 / step)
    # The largest goes last, so the order of two sides does not change the rounding.
    total = (others[0] * scale) ** 2
    for size in (*others[1:], largest):
        total = library_function("fma", size * scale, size * scale, total)
    length = math.sqrt(total) * unscale
    return real(math.inf) if is_infinite else length


def _dist(p: Iterable[Any], q: Iterable[Any], /) -> float:
    # Converted first, since a difference of integers could wrap.
    pairs = [as_floats("dist", a, b) for a, b in zip(p, q, strict=True)]
    return math.hypot(*[a - b for a, b in pairs])


substitute(math.dist, _dist)
