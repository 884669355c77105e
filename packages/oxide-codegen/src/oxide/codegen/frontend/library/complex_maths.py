"""The complex number classes, `cmath`, and the elementary functions behind it and NumPy's ufuncs.

They are written in the kernel language, and compute in the type of their argument's parts. Signed
zeros, infinities and NaNs follow C's Annex G, or `cmath` where that leaves a sign open.
"""

import cmath
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.flow.unions import split_union
from oxide.codegen.frontend.intrinsics import METHODS, attribute, handles, substitute
from oxide.codegen.frontend.kinds import COMPLEX_TYPES, Kind, kind_of
from oxide.codegen.frontend.library.maths import as_floats, library_function, substitute_numeric
from oxide.codegen.frontend.numbers.complexes import assemble, make, parts, python_divide
from oxide.codegen.frontend.structure import describe, is_complex, python_type

_LN2 = math.log(2)
_HUGE = 2.0**60
"""Large enough that adding 1 is lost even in a double, yet its square fits an f32."""


def _signed(size: Any, model: Any) -> Any:
    """`size` with the sign of `model`. A NaN's sign differs between devices, so it is ignored."""
    return size if math.isnan(model) else math.copysign(size, model)


def _times_i(z: Any) -> Any:
    return make(-z.imag, z.real)


def _over_i(z: Any) -> Any:
    return make(z.imag, -z.real)


def _over_real(z: Any, divisor: Any) -> Any:
    return make(z.real / divisor, z.imag / divisor)


def _rescaled(z: Any) -> tuple[Any, Any]:
    """`z * s * s` and `s`, a power of two that keeps `abs` clear of overflow and subnormals."""
    real = type(z.real)
    scale = real(0.5) if abs(z.real) > 1 or abs(z.imag) > 1 else real(2**28)
    return make(z.real * (scale * scale), z.imag * (scale * scale)), scale


def sign(z: Any) -> Any:
    """`z / abs(z)`, as NumPy defines it."""
    x, y = z.real, z.imag
    if math.isinf(x) and not math.isinf(y):
        return type(z)(math.copysign(1, x), 0)
    if math.isinf(y) and not math.isinf(x):
        return type(z)(0, math.copysign(1, y))
    if z == 0:
        return type(z)(0)
    scaled, _ = _rescaled(z)
    return _over_real(scaled, abs(scaled))


def _sqrt(z: Any) -> Any:
    x, y = z.real, z.imag
    if math.isinf(y):
        return make(abs(y), y)
    if z == 0:
        return make(abs(x), y)
    scaled, scale = _rescaled(z)
    larger = math.sqrt((abs(scaled.real) + abs(scaled)) / 2) / scale
    smaller = abs(y) / (2 * larger)
    real, imag = (larger, smaller) if x >= 0 else (smaller, larger)
    return make(real, _signed(imag, y))


def rect(radius: Any, angle: Any) -> Any:
    """The complex number that has these polar coordinates."""
    real, imag = radius * math.cos(angle), radius * math.sin(angle)
    if angle == 0:
        imag = abs(angle) if math.isnan(radius) else math.copysign(1, radius) * angle
    elif not math.isfinite(angle) and radius == 0:
        real = imag = abs(radius)
    elif not math.isfinite(angle) and math.isinf(radius):
        real = abs(radius)
    return make(real, imag)


def _exp_limit(x: Any) -> float:
    """The largest whole number whose `exp` the type of `x` holds."""
    return 88.0 if type(x) is np.float32 else 709.0


def _times_exp(a: Any, b: Any, x: Any) -> tuple[Any, Any]:
    """`a * exp(x)` and `b * exp(x)`, which may be finite where `exp(x)` is not."""
    limit = _exp_limit(x)
    # Three factors of `exp(limit)` make even the smallest subnormal overflow.
    for _ in (1, 2):
        if x > limit:
            a, b, x = a * math.exp(limit), b * math.exp(limit), x - limit
    size = math.exp(min(x, type(x)(limit)))
    return a * size, b * size


def _exp(z: Any) -> Any:
    x, y = z.real, z.imag
    real, imag = _times_exp(math.cos(y), math.sin(y), x)
    if y == 0:
        imag = y
    elif math.isinf(x) and not math.isfinite(y):
        real, imag = (x, imag) if x > 0 else (type(x)(0), type(x)(0))
    return make(real, imag)


def _expm1(z: Any) -> Any:
    x, y = z.real, z.imag
    if _exp_limit(x) < x < math.inf:
        return _exp(z) - 1
    real = math.expm1(x) * math.cos(y) - 2 * math.sin(y / 2) ** 2
    return make(real, math.exp(x) * math.sin(y))


def _times_sinh_and_cosh(a: Any, b: Any, x: Any) -> tuple[Any, Any]:
    """`a * sinh(x)` and `b * cosh(x)`, which may be finite where `cosh(x)` is not."""
    limit = _exp_limit(x)
    if abs(x) > limit:
        factor = math.exp(limit) / 2
        return _times_exp(a * math.copysign(factor, x), b * factor, abs(x) - limit)
    return a * math.sinh(x), b * math.cosh(x)


def _sinh(z: Any) -> Any:
    x, y = z.real, z.imag
    real, imag = _times_sinh_and_cosh(math.cos(y), math.sin(y), x)
    if not math.isfinite(y) and (x == 0 or math.isinf(x)):
        real = abs(x)
    return make(real, y if y == 0 else imag)


def _cosh(z: Any) -> Any:
    x, y = z.real, z.imag
    imag, real = _times_sinh_and_cosh(math.sin(y), math.cos(y), x)
    if (math.isnan(x) and y == 0) or (x == 0 and not math.isfinite(y)):
        imag = type(x)(0)
    elif math.isinf(x) and not math.isfinite(y):
        real = abs(x)
    return make(real, imag)


def _tanh(z: Any) -> Any:
    """By the addition formula, which has no difference to cancel."""
    x, y = z.real, z.imag
    if math.isinf(x) and not math.isfinite(y):
        return make(math.copysign(1, x), type(x)(0))
    tanh, tan, decay = math.tanh(x), math.tan(y), math.exp(-2 * abs(x))
    sech_squared = 4 * decay / (1 + decay) ** 2
    divisor = 1 + (tanh * tan) ** 2
    real, imag = tanh * ((1 + tan**2) / divisor), tan / divisor * sech_squared
    return make(x if x == 0 else real, y if y == 0 else imag)


def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """`a + b`, and its rounding error (Knuth's TwoSum)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _two_square(x: Any) -> tuple[Any, Any]:
    """`x * x` and its rounding error. The square is an FMA, so no later sum can fuse with it."""
    square = library_function("fma", x, x, 0.0)
    return square, library_function("fma", x, x, -square)


def _plus_squares(start: Any, x: Any, y: Any) -> Any:
    """`start + x * x + y * y`, accurate even where nearly all of it cancels."""
    (xx, xx_error), (yy, yy_error) = _two_square(x), _two_square(y)
    partial, first_error = _two_sum(start, xx)
    total, second_error = _two_sum(partial, yy)
    error, last_error = _two_sum(xx_error, yy_error)
    return total + (first_error + second_error) + error + last_error


def _log_abs(z: Any) -> Any:
    """`log(abs(z))`, where `abs(z)` is far from 1, and may even overflow or be subnormal."""
    real = type(z.real)
    larger = max(abs(z.real), abs(z.imag))
    scale, shift = real(1), real(0)
    if larger > _HUGE:
        scale, shift = real(0.5), real(_LN2)
    if larger < 1 / _HUGE:
        scale, shift = real(2**56), real(-56 * _LN2)
    return math.log(math.hypot(z.real * scale, z.imag * scale)) + shift


def _is_near_unit_circle(z: Any) -> Any:
    return 0.25 < z.real**2 + z.imag**2 < 4


def _log(z: Any) -> Any:
    x, y = z.real, z.imag
    if _is_near_unit_circle(z):
        larger, smaller = (x, y) if abs(x) > abs(y) else (y, x)
        real = math.log1p(_plus_squares(type(x)(-1), larger, smaller)) / 2
    else:
        real = _log_abs(z)
    return make(real, math.atan2(y, x))


def _log1p(z: Any) -> Any:
    x, y = z.real, z.imag
    shifted = make(1 + x, y)
    if _is_near_unit_circle(shifted):
        real = math.log1p(_plus_squares(2 * x, x, y)) / 2
    else:
        real = _log_abs(shifted)
    return make(real, math.atan2(y, 1 + x))


def _is_huge(z: Any) -> Any:
    return abs(z.real) > _HUGE or abs(z.imag) > _HUGE


def _kahan_roots(z: Any) -> tuple[Any, Any, Any]:
    """`sqrt(1 - z)` and `sqrt(1 + z)` for `z` reflected into the upper half plane, and the size
    of the imaginary part of `asin(z)` and `acos(z)`. Kahan's formulas build on these, and add
    only terms of one sign."""
    x, y = z.real, abs(z.imag)
    below, above = _sqrt(make(1 - x, -y)), _sqrt(make(1 + x, y))
    return below, above, math.asinh(below.real * above.imag - below.imag * above.real)


def _asin(z: Any) -> Any:
    x, y = z.real, z.imag
    if _is_huge(z):
        angle, size = math.atan2(x, abs(y)), _log_abs(z) + _LN2
    else:
        below, above, size = _kahan_roots(z)
        angle = math.atan2(x, below.real * above.real - below.imag * above.imag)
    return make(x if x == 0 else angle, -_signed(size, -y))


def _acos(z: Any) -> Any:
    x, y = z.real, z.imag
    if _is_huge(z):
        angle, size = math.atan2(abs(y), x), _log_abs(z) + _LN2
    else:
        below, above, size = _kahan_roots(z)
        angle = 2 * math.atan2(below.real, above.real)
    return make(type(x)(math.pi / 2) if x == 0 else angle, _signed(size, -y))


def _acosh(z: Any) -> Any:
    turned = _acos(z)
    return make(abs(turned.imag), _signed(turned.real, z.imag))


def _atanh(z: Any) -> Any:
    x, y = abs(z.real), abs(z.imag)
    if _is_huge(z):
        half = math.hypot(x / 2, y / 2)
        size = type(x)(0) if math.isinf(half) else x / half / half / 4
        angle = y if math.isnan(y) else half if math.isnan(half) else type(x)(math.pi / 2)
    else:
        if x == 1 and y < 1 / _HUGE:
            size = (_LN2 - math.log(y)) / 2
        else:
            size = math.log1p(4 * x / ((1 - x) ** 2 + y**2)) / 4
        angle = math.atan2(2 * y, (1 - x) * (1 + x) - y**2) / 2
    return make(_signed(x if x == 0 else size, z.real), math.copysign(angle, z.imag))


FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    **{"sqrt": _sqrt, "exp": _exp, "expm1": _expm1, "log": _log, "log1p": _log1p},
    **{"sinh": _sinh, "cosh": _cosh, "tanh": _tanh},
    **{"acos": _acos, "acosh": _acosh, "asin": _asin, "atanh": _atanh},
    "exp2": lambda z: _exp(make(z.real * _LN2, z.imag * _LN2)),
    "log10": lambda z: _over_real(_log(z), math.log(10)),
    "log2": lambda z: _over_real(_log(z), _LN2),
    "sin": lambda z: _over_i(_sinh(_times_i(z))),
    "cos": lambda z: _cosh(_times_i(z)),
    "tan": lambda z: _over_i(_tanh(_times_i(z))),
    "asinh": lambda z: _times_i(_asin(_over_i(z))),
    "atan": lambda z: _over_i(_atanh(_times_i(z))),
    "rint": lambda z: make(library_function("rint", z.real), library_function("rint", z.imag)),
}
"""The functions of one complex number, by the names that C gives their real counterparts."""


def _construct(kind: Kind, cx: Context, real: Any = 0, imag: Any = None) -> Any:
    def one(number: Any) -> Any:
        if not (kind_of(number) or is_complex(number)):
            raise cx.python_error(TypeError, f"cannot convert {describe(number)} to complex")
        if imag is None:
            return assemble(cx, *parts(number), kind)
        if not (kind_of(number) and kind_of(imag)):
            raise cx.python_error(TypeError, "the two parts of a complex number must be real")
        return assemble(cx, number, imag, kind)

    return split_union(cx, real, one)


for _kind, _cls in COMPLEX_TYPES.items():
    handles(_cls)(partial(_construct, _kind))
    METHODS[_cls, "conjugate"] = lambda z: make(z.real, -z.imag)
attribute(np.complexfloating, "dtype")(lambda cx, z: np.dtype(python_type(z)))
attribute(np.complexfloating, "itemsize")(lambda cx, z: np.dtype(python_type(z)).itemsize)


def _complex(number: Any) -> Any:
    return make(number.real, number.imag)


def _of_complex(function: Callable[[Any], Any], z: Any, /) -> Any:
    return function(_complex(z))


def _of_complex_or_host(function: Callable[[Any], Any], host: Any, axis: str, z: Any, /) -> Any:
    """Python's versions disagree on a few results where one part is zero and the other NaN.

    `host` has this interpreter's, for when the part named `axis` is 0.0 and -0.0.
    """
    z = _complex(z)
    zero, other = (z.real, z.imag) if axis == "real" else (z.imag, z.real)
    if zero == 0 and math.isnan(other):
        return type(z)(host[0]) if math.copysign(1, zero) > 0 else type(z)(host[1])
    return function(z)


def _log_to_base(z: Any, base: Any = None, /) -> Any:
    log = partial(_of_complex, FUNCTIONS["log"])
    return log(z) if base is None else python_divide(log(z), log(base))


def _phase(z: Any, /) -> Any:
    z = _complex(z)
    return math.atan2(z.imag, z.real)


for _name, _function in FUNCTIONS.items():
    if hasattr(cmath, _name):
        substitute_numeric(getattr(cmath, _name), partial(_of_complex, _function))
for _name, _axis in (("acosh", "real"), ("tanh", "real"), ("tan", "imag")):
    _host = tuple(
        getattr(cmath, _name)(complex(**{"real": math.nan, "imag": math.nan, _axis: zero}))
        for zero in (0.0, -0.0)
    )
    substitute_numeric(
        getattr(cmath, _name), partial(_of_complex_or_host, FUNCTIONS[_name], _host, _axis)
    )
substitute_numeric(cmath.log, _log_to_base)
substitute_numeric(cmath.phase, _phase)
substitute_numeric(cmath.polar, lambda z, /: (abs(_complex(z)), _phase(z)))
substitute(cmath.rect, lambda r, phi, /: rect(*as_floats("rect", r, phi)))
substitute(cmath.isnan, lambda z, /: math.isnan(z.real) or math.isnan(z.imag))
substitute(cmath.isinf, lambda z, /: math.isinf(z.real) or math.isinf(z.imag))
substitute(cmath.isfinite, lambda z, /: math.isfinite(z.real) and math.isfinite(z.imag))
