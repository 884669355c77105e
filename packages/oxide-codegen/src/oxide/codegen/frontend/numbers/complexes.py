"""The operators on complex numbers, written in the kernel language over their two parts."""

import cmath
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import FLOAT, Kind, kind_of, number_kind
from oxide.codegen.frontend.numbers.algorithms import integer_power
from oxide.codegen.frontend.numbers.arithmetic import SYMBOLS
from oxide.codegen.frontend.numbers.conversion import convert
from oxide.codegen.frontend.numbers.promotion import note_promotion, promote
from oxide.codegen.frontend.structure import as_record
from oxide.codegen.frontend.values import Record

_FOLLOWS_ANNEX_G = sys.version_info >= (3, 14)
"""Whether Python keeps a real operand real, and gives quotients of infinities as C does."""


def parts(number: Any) -> tuple[Any, Any]:
    record = None if kind_of(number) else as_record(number)
    return (number, False) if record is None else (record.fields["real"], record.fields["imag"])


def part_kind(*reals: Any) -> Kind:
    """The kind of the parts of a complex number that is computed from these."""
    kind = number_kind(reals[0])
    for real in reals[1:]:
        kind = promote(kind, number_kind(real)) or Kind(ir.F64)
    kind = promote(kind, FLOAT) or FLOAT
    return Kind(ir.F32) if kind.type.is_narrow_float else kind


def assemble(cx: Context, real: Any, imag: Any, kind: Kind) -> Record:
    return Record(complex, {"real": convert(cx, real, kind), "imag": convert(cx, imag, kind)})


@primitive
def make(cx: Context, real: Any, imag: Any) -> Any:
    """A complex number of the class that suits its parts."""
    return assemble(cx, real, imag, part_kind(real, imag))


def binary(cx: Context, name: str, a: Any, b: Any) -> Any:
    """An operator on two numbers, of which one or both are complex."""
    if name not in _BINARY:
        problem = f"`{SYMBOLS[name]}` is not defined for complex numbers"
        hint = "compare their `abs`, or order them by their parts with `np.less` and the like"
        raise cx.python_error(TypeError, problem, hint * (name in ("lt", "le", "gt", "ge")))
    kind = part_kind(*parts(a), *parts(b))
    note_promotion(cx, kind, [part for z in (a, b) for part in parts(z) if part is not False])
    left, right = assemble(cx, *parts(a), kind), assemble(cx, *parts(b), kind)
    if _FOLLOWS_ANNEX_G and kind.weak and name in _MIXED:
        if kind_of(a):
            return cx.call(_MIXED[name][0], left.fields["real"], right)
        if kind_of(b):
            return cx.call(_MIXED[name][1], left, right.fields["real"])
    function = python_divide if kind.weak and name == "truediv" else _BINARY[name]
    return cx.call(function, left, right)


def _multiply(a: Any, b: Any) -> Any:
    return make(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _times_real(z: Any, x: Any) -> Any:
    return make(z.real * x, z.imag * x)


def _divide(a: Any, b: Any) -> Any:
    """Scaled by the divisor's larger part, so that nothing overflows on the way."""
    if abs(b.real) >= abs(b.imag):
        if b.real == 0:
            return make(a.real / abs(b.real), a.imag / abs(b.real))
        ratio = b.imag / b.real
        size = b.real + b.imag * ratio
        return make((a.real + a.imag * ratio) / size, (a.imag - a.real * ratio) / size)
    ratio = b.real / b.imag
    size = b.real * ratio + b.imag
    return make((a.real * ratio + a.imag) / size, (a.imag * ratio - a.real) / size)


def divide_real(x: Any, z: Any) -> Any:
    """`x / z` with no imaginary part given to `x`, which would change the signs of zeros."""
    if abs(z.real) >= abs(z.imag):
        if z.real == 0:
            return make(x / abs(z.real), type(z.real)(math.nan))
        ratio = z.imag / z.real
        size = z.real + z.imag * ratio
        return make(x / size, -x * ratio / size)
    ratio = z.real / z.imag
    size = z.real * ratio + z.imag
    return make(x * ratio / size, -x / size)


def _is_all_nan(z: Any) -> bool:
    return math.isnan(z.real) and math.isnan(z.imag)


def _direction(z: Any) -> Any:
    """Where an infinite `z` points: 1 for an infinite part and 0 for another, with their signs."""
    return make(*[math.copysign(type(x)(math.isinf(x)), x) for x in (z.real, z.imag)])


def _multiply_infinities(a: Any, b: Any) -> Any:
    """The product as Annex G of C has it: an infinity times a nonzero number is infinite."""
    product = a * b
    if _is_all_nan(product) and (cmath.isinf(a) or cmath.isinf(b)):
        return _times_real(_finite_factor(a) * _finite_factor(b), math.inf)
    return product


def _finite_factor(z: Any) -> Any:
    if cmath.isinf(z):
        return _direction(z)
    zero = type(z.real)(0)
    return make(zero if math.isnan(z.real) else z.real, zero if math.isnan(z.imag) else z.imag)


def python_divide(a: Any, b: Any) -> Any:
    """Python's quotient. Under Annex G it is infinite or zero if just one operand is infinite."""
    quotient = _divide(a, b)
    if _FOLLOWS_ANNEX_G and _is_all_nan(quotient):
        if cmath.isinf(a) and cmath.isfinite(b):
            return _times_real(_direction(a) * b.conjugate(), math.inf)
        if cmath.isinf(b) and cmath.isfinite(a):
            return _times_real(a * _direction(b).conjugate(), 0.0)
    return quotient


def _python_divide_real(x: Any, z: Any) -> Any:
    quotient = divide_real(x, z)
    if _is_all_nan(quotient) and cmath.isinf(z) and math.isfinite(x):
        return _times_real(_direction(z).conjugate(), x * 0.0)
    return quotient


def _is_small_whole(exponent: Any, limit: int) -> Any:
    real = exponent.real
    return exponent.imag == 0 and abs(real) <= limit and type(real)(np.int32(real)) == real


def _whole_power(base: Any, exponent: Any) -> Any:
    """Multiplied out, which keeps it exact where it can be."""
    result = integer_power(base, abs(np.int32(exponent)))
    return type(base)(1) / result if exponent < 0 else result


def _power_by_logarithm(base: Any, exponent: Any) -> Any:
    return cmath.exp(_multiply_infinities(exponent, cmath.log(base)))


def _python_power(base: Any, exponent: Any) -> Any:
    if exponent == 2:
        return complex(1) * (base * base)  # The product with 1 changes the signs of zeros.
    if _is_small_whole(exponent, 100):
        return _whole_power(base, exponent.real)
    if base == 0 and exponent.imag == 0 and not exponent.real < 0:
        return 0j
    radius, angle = abs(base), math.atan2(base.imag, base.real)
    size, phase = radius**exponent.real, angle * exponent.real
    if exponent.imag != 0:
        size /= math.exp(angle * exponent.imag)
        phase += exponent.imag * math.log(radius)
    if math.isinf(phase) or (math.isinf(size) and math.isfinite(phase)):
        return _power_by_logarithm(base, exponent)  # Python raises here, so the result is C's.
    return make(size * math.cos(phase), size * math.sin(phase))


def _numpy_power(base: Any, exponent: Any) -> Any:
    if exponent == 2:
        return base * base
    if exponent == 0:
        return type(base)(1)
    if base == 0:
        return type(base)(0) if exponent.real > 0 else type(base)(math.nan, math.nan)
    if exponent == 1:
        return base
    if exponent == 3:
        return base * (base * base)
    if _is_small_whole(exponent, 99):
        return _whole_power(base, exponent.real)
    return _power_by_logarithm(base, exponent)


def _power(base: Any, exponent: Any) -> Any:
    """Python and NumPy use different formulas, which disagree at zeros and infinities."""
    return (_python_power if type(base) is complex else _numpy_power)(base, exponent)


_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "add": lambda a, b: make(a.real + b.real, a.imag + b.imag),
    "sub": lambda a, b: make(a.real - b.real, a.imag - b.imag),
    "eq": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "ne": lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    "mul": _multiply,
    "truediv": _divide,
    "pow": _power,
}
_MIXED: dict[str, tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]] = {
    "add": (lambda x, z: make(x + z.real, z.imag), lambda z, x: make(z.real + x, z.imag)),
    "sub": (lambda x, z: make(x - z.real, -z.imag), lambda z, x: make(z.real - x, z.imag)),
    "mul": (lambda x, z: _times_real(z, x), _times_real),
    "truediv": (_python_divide_real, lambda z, x: make(z.real / x, z.imag / x)),
}
"""Each operator with a real number on its left, and with one on its right."""
UNARY: dict[str, Callable[[Any], Any]] = {
    "neg": lambda z: make(-z.real, -z.imag),
    "pos": lambda z: z,
    "abs": lambda z: math.hypot(z.real, z.imag),
}
