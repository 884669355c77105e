"""The complex classes, and `cmath`. Like `math`, it computes in the type of its argument."""

import cmath
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.flow.unions import each
from oxide.codegen.frontend.natives import METHODS, attribute, handles, substitute
from oxide.codegen.frontend.numbers.complexes import assemble, make, parts
from oxide.codegen.frontend.numbers.kinds import COMPLEX_TYPES, Kind, kind_of
from oxide.codegen.frontend.structure import describe, is_complex, python_type


def _construct(kind: Kind, cx: Context, real: Any = 0, imag: Any = None) -> Any:
    def one(number: Any) -> Any:
        if not (kind_of(number) or is_complex(number)):
            raise cx.python_error(TypeError, f"cannot convert {describe(number)} to complex")
        if imag is None:
            return assemble(cx, *parts(number), kind)
        if not (kind_of(number) and kind_of(imag)):
            raise cx.python_error(TypeError, "the two parts of a complex number must be real")
        return assemble(cx, number, imag, kind)

    return each(cx, real, one)


for _kind, _cls in COMPLEX_TYPES.items():
    handles(_cls)(partial(_construct, _kind))
    METHODS[_cls, "conjugate"] = lambda z: make(z.real, -z.imag)
attribute(np.complexfloating, "dtype")(lambda cx, z: np.dtype(python_type(z)))


def _times_i(z: Any) -> Any:
    return make(-z.imag, z.real)


def _over_i(z: Any) -> Any:
    return make(z.imag, -z.real)


def _sqrt(z: Any) -> Any:
    x, y = z.real, z.imag
    if math.isinf(y):
        return make(math.inf, y)
    if z == 0:
        return make(0.0, y)
    # Scaled by an even power of two, away from overflow and from the subnormals.
    scale = 0.5 if max(abs(x), abs(y)) > 1 else 2.0**20
    squared = type(x)(scale * scale)
    larger = math.sqrt((abs(x) * squared + math.hypot(x * squared, y * squared)) / 2) / scale
    smaller = abs(y) / (2 * larger)
    if x >= 0:
        return make(larger, math.copysign(smaller, y))
    return make(smaller, math.copysign(larger, y))


def _scaled(size: Any, factor: Any) -> Any:
    """`size * factor`, where a factor of zero stays one even if the size is infinite."""
    return factor * math.copysign(1.0, size) if factor == 0 else size * factor


def _exp(z: Any) -> Any:
    size = math.exp(z.real)
    return make(size * math.cos(z.imag), _scaled(size, math.sin(z.imag)))


def _log(z: Any) -> Any:
    larger, smaller = max(abs(z.real), abs(z.imag)), min(abs(z.real), abs(z.imag))
    if 0.7 < larger < 1.4:
        size = math.log1p((larger - 1) * (larger + 1) + smaller * smaller) / 2
    else:
        size = math.log(abs(z))
    return make(size, math.atan2(z.imag, z.real))


def _sinh(z: Any) -> Any:
    return make(math.sinh(z.real) * math.cos(z.imag), _scaled(math.cosh(z.real), math.sin(z.imag)))


def _cosh(z: Any) -> Any:
    return make(math.cosh(z.real) * math.cos(z.imag), _scaled(math.sinh(z.real), math.sin(z.imag)))


def _tanh(z: Any) -> Any:
    across, along, shrink = math.tanh(z.real), math.tan(z.imag), 1 / math.cosh(z.real)
    size = 1 + (across * along) ** 2
    return make(across * (1 + along * along) / size, along / size * shrink * shrink)


# The inverse functions follow Kahan's forms, whose square roots put the branch cuts in place.


def _acos(z: Any) -> Any:
    below, above = _sqrt(make(1 - z.real, -z.imag)), _sqrt(make(1 + z.real, z.imag))
    height = math.asinh(above.real * below.imag - above.imag * below.real)
    return make(2 * math.atan2(below.real, above.real), height)


def _acosh(z: Any) -> Any:
    below, above = _sqrt(make(z.real - 1, z.imag)), _sqrt(make(z.real + 1, z.imag))
    size = math.asinh(below.real * above.real + below.imag * above.imag)
    return make(size, 2 * math.atan2(below.imag, above.real))


def _asin(z: Any) -> Any:
    below, above = _sqrt(make(1 - z.real, -z.imag)), _sqrt(make(1 + z.real, z.imag))
    angle = math.atan2(z.real, below.real * above.real - below.imag * above.imag)
    return make(angle, math.asinh(below.real * above.imag - below.imag * above.real))


def _atanh(z: Any) -> Any:
    x, y = abs(z.real), z.imag
    size = math.log1p(4 * x / ((1 - x) * (1 - x) + y * y)) / 4
    return make(math.copysign(size, z.real), math.atan2(2 * y, (1 - x) * (1 + x) - y * y) / 2)


FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    **{"sqrt": _sqrt, "exp": _exp, "log": _log, "sinh": _sinh, "cosh": _cosh, "tanh": _tanh},
    **{"acos": _acos, "acosh": _acosh, "asin": _asin, "atanh": _atanh},
    "log10": lambda z: _log(z) / math.log(10),
    "log2": lambda z: _log(z) / math.log(2),
    "sin": lambda z: _over_i(_sinh(_times_i(z))),
    "cos": lambda z: _cosh(_times_i(z)),
    "tan": lambda z: _over_i(_tanh(_times_i(z))),
    "asinh": lambda z: _over_i(_asin(_times_i(z))),
    "atan": lambda z: _over_i(_atanh(_times_i(z))),
}
"""The functions of one complex number, by the names that `cmath` gives them."""


def _of_complex(function: Callable[[Any], Any], z: Any, /) -> Any:
    return function(make(z.real, z.imag))


def _log_to_base(z: Any, base: Any = None, /) -> Any:
    return _of_complex(_log, z) if base is None else _of_complex(_log, z) / _of_complex(_log, base)


for _name, _function in FUNCTIONS.items():
    if hasattr(cmath, _name):
        substitute(getattr(cmath, _name), partial(_of_complex, _function))
substitute(cmath.log, _log_to_base)
substitute(cmath.phase, lambda z, /: math.atan2(z.imag, z.real))
substitute(cmath.polar, lambda z, /: (math.hypot(z.real, z.imag), math.atan2(z.imag, z.real)))
substitute(cmath.rect, lambda r, phi, /: make(r * math.cos(phi), _scaled(r, math.sin(phi))))
substitute(cmath.isnan, lambda z, /: math.isnan(z.real) or math.isnan(z.imag))
substitute(cmath.isinf, lambda z, /: math.isinf(z.real) or math.isinf(z.imag))
substitute(cmath.isfinite, lambda z, /: math.isfinite(z.real) and math.isfinite(z.imag))
