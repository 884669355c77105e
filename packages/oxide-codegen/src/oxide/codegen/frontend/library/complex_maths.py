"""The complex classes, and `cmath`. Like `math`, it computes in the type of its argument."""

import cmath
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.flow.unions import each
from oxide.codegen.frontend.library.complex_functions import FUNCTIONS, rect
from oxide.codegen.frontend.library.hypot import as_floats
from oxide.codegen.frontend.library.maths import substitute_numeric
from oxide.codegen.frontend.natives import METHODS, attribute, handles, substitute
from oxide.codegen.frontend.numbers.complexes import assemble, make, parts, python_divide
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
