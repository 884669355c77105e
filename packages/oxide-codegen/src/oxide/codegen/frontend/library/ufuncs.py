"""NumPy's ufuncs, and a few of its other functions. `data.elementwise` applies them to arrays."""

import cmath
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data.operators import elementwise
from oxide.codegen.frontend.flow.unions import CommonKind, split_types, split_unions
from oxide.codegen.frontend.intrinsics import handles, primitive, substitute
from oxide.codegen.frontend.kinds import Kind, kind_of, number_kind
from oxide.codegen.frontend.library import complex_maths, maths
from oxide.codegen.frontend.numbers import algorithms, complexes
from oxide.codegen.frontend.numbers.conversion import convert
from oxide.codegen.frontend.numbers.promotion import float_for, note_promotion
from oxide.codegen.frontend.structure import is_complex, is_time, python_type
from oxide.codegen.frontend.values import Union
from oxide.ir.dialects.core import MATH_ARITY

_COMPLEX = (complex, np.complexfloating)
_KEEPS_FIRST: dict[Any, Callable[[Any, Any], Any]] = {min: operator.le, max: operator.ge}


@primitive
def _typed(cx: Context, *numbers: Any, floats: bool = False) -> Any:
    """Promote `numbers` to one NumPy type, as a ufunc does. With `floats`, that is a float type."""
    promote = partial(split_types, cx, partial(_promoted, cx, floats), common=maths.promoted)
    return split_unions(cx, numbers, promote)


def _promoted(cx: Context, floats: bool, *numbers: Any) -> Any:
    if any(map(is_complex, numbers)) and all(kind_of(n) or is_complex(n) for n in numbers):
        pairs = [complexes.parts(number) for number in numbers]
        kind = Kind(complexes.part_kind(*(part for pair in pairs for part in pair)).type)
        return tuple(complexes.assemble(cx, *pair, kind) for pair in pairs)
    type = maths.common_kind(cx, "a ufunc", numbers).type
    kind = Kind(float_for(type) if floats else type)
    note_promotion(cx, kind, numbers)
    return tuple(convert(cx, number, kind) for number in numbers)


def _is_integer(x: Any) -> bool:
    return isinstance(x, (np.integer, np.bool_))


def _is_complex(x: Any) -> bool:
    return isinstance(x, np.complexfloating)


def _on_typed(function: Callable[..., Any], /, *numbers: Any) -> Any:
    return function(*_typed(*numbers))


def _on_floats(function: Callable[..., Any], /, *numbers: Any) -> Any:
    return function(*_typed(*numbers, floats=True))


def _in_own_type(function: Callable[..., Any], /, x: Any, *more: Any) -> Any:
    """Call a `math` function, keeping the argument's type as NumPy does, not widening to f32."""
    return type(x)(function(x, *more))


def _from_library(name: str, /, *numbers: Any) -> Any:
    if name in ("floor", "ceil", "trunc", "fmod") and _is_integer(_typed(*numbers)[0]):
        return _on_typed(_integer_fmod if name == "fmod" else _identity, *numbers)
    numbers = _typed(*numbers, floats=True)
    if _is_complex(numbers[0]) and name in complex_maths.FUNCTIONS:
        return complex_maths.FUNCTIONS[name](*numbers)
    return maths.library_function(name, *numbers, narrow=True)


def _identity(x: Any) -> Any:
    return x


def _divide(a: Any, b: Any, /) -> Any:
    """NumPy divides integers in f64, so a Python `int` need not fit the other operand's type."""
    if isinstance(a, (int, np.integer, np.bool_)) and isinstance(b, (int, np.integer, np.bool_)):
        return np.float64(a) / np.float64(b)
    return _on_typed(operator.truediv, a, b)


def _float_power(a: Any, b: Any, /) -> Any:
    """NumPy converts each operand straight to 64-bit floats, never to the other's type."""
    base, exponent, _ = _typed(a, b, np.float64(0))
    return base**exponent


def _integer_fmod(a: Any, b: Any) -> Any:
    floored = a % b
    return floored - b if floored != 0 and (a < 0) != (b < 0) else floored


def _sign(x: Any) -> Any:
    if _is_complex(x):
        return complex_maths.sign(x)
    return type(x)(1) if x > 0 else -type(x)(1) if x < 0 else abs(x)


def _log_add(exp: Callable[[Any], Any], base_log: float, a: Any, b: Any) -> Any:
    if a == b:
        return a + math.log(2) / base_log
    return np.maximum(a, b) + math.log1p(exp(-abs(a - b))) / base_log


@primitive
def _may_take_either_zero(cx: Context, x: Any) -> bool:
    return cx.options.fast_math and cx.target.is_gpu and number_kind(x).type is ir.F32


def _skipping_nan(name: str, choose: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """`np.fmin` or `np.fmax`. Only `fast_math` uses the GPU's, which orders -0.0 below 0.0."""
    if _is_complex(a):
        return a if b != b or _compare(_KEEPS_FIRST[choose], a, b) else b
    if _may_take_either_zero(a):
        return maths.library_function(name, a, b)
    return b if a != a else choose(a, b)


def _first_extreme(choose: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    return b if b != b else choose(a, b)


def _extreme(choose: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """Where 0.0 ties with -0.0, NumPy's choice depends on the processor. This is that of x86."""
    if _is_complex(a):
        return a if a != a or _compare(_KEEPS_FIRST[choose], a, b) else b
    if type(a) is np.float16:
        return _first_extreme(choose, a, b)
    return _first_extreme(choose, b, a)


def _truths(function: Callable[..., Any], /, *values: Any) -> Any:
    return function(*[np.bool_(bool(value)) for value in values])


def _compare(function: Callable[[Any, Any], Any], a: Any, b: Any, /) -> Any:
    has_complex = isinstance(a, _COMPLEX) or isinstance(b, _COMPLEX)
    if not has_complex or function in (operator.eq, operator.ne):
        return np.bool_(function(a, b))
    a, b = _typed(a, b)  # NumPy orders complex numbers by their real parts first.
    if a.real == b.real:
        return function(a.imag, b.imag)
    return function(a.real, b.real) & (a.imag == a.imag) & (b.imag == b.imag)


def _frexp(x: Any) -> tuple[Any, Any]:
    mantissa, exponent = maths.frexp(x)
    return type(x)(mantissa), np.int32(exponent)


def _where(condition: Any, a: Any, b: Any, /) -> Any:
    first, second = _typed(a, b)
    return first if condition else second


def _clip(a: Any, a_min: Any, a_max: Any) -> Any:
    if isinstance(a, np.integer):  # A Python bound beyond the type's range clips nothing.
        limits = np.iinfo(type(a))
        a_min = max(a_min, limits.min) if type(a_min) is int else a_min
        a_max = min(a_max, limits.max) if type(a_max) is int else a_max
    if a_min is None:
        return np.positive(a) if a_max is None else np.minimum(a, a_max)
    if a_max is None:
        return np.maximum(a, a_min)
    return _first_extreme(min, *_typed(_first_extreme(max, *_typed(a, a_min)), a_max))


_NOT_NUMPYS = ("abs", "pow", "remainder", "fmin", "fmax")
_LIBRARY = {name: name for name in MATH_ARITY if name not in _NOT_NUMPYS}
_LIBRARY |= {
    f"arc{name[1:]}": name for name in MATH_ARITY if name.startswith("a") and name != "abs"
}
_LIBRARY["fabs"] = "abs"

_TYPED: dict[Any, Callable[..., Any]] = {
    **{np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul},
    **{np.floor_divide: operator.floordiv, np.remainder: operator.mod},
    **{np.power: operator.pow, np.divmod: divmod, np.absolute: abs},
    **{np.negative: operator.neg, np.positive: operator.pos, np.invert: operator.invert},
    **{np.bitwise_and: operator.and_, np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor},
    **{np.left_shift: operator.lshift, np.right_shift: operator.rshift},
    **{np.gcd: algorithms.gcd, np.lcm: algorithms.lcm, np.sign: _sign},
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: complexes.divide_real(1, x) if _is_complex(x) else type(x)(1 / x),
    np.conjugate: lambda x: x.conjugate(),
    np.bitwise_count: lambda x: np.uint8(x.bit_count()),
    np.minimum: partial(_extreme, min),
    np.maximum: partial(_extreme, max),
    np.fmin: partial(_skipping_nan, "fmin", min),
    np.fmax: partial(_skipping_nan, "fmax", max),
    np.isnan: lambda x: np.bool_(cmath.isnan(x)),
    np.isinf: lambda x: np.bool_(cmath.isinf(x)),
    np.isfinite: lambda x: np.bool_(cmath.isfinite(x)),
}
_FLOATING: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((np.degrees, np.rad2deg), partial(_in_own_type, math.degrees)),
    **dict.fromkeys((np.radians, np.deg2rad), partial(_in_own_type, math.radians)),
    np.frexp: _frexp,
    np.angle: lambda z: type(z.real)(cmath.phase(z)),
    np.modf: lambda x: tuple(map(type(x), maths.modf(x))),
    np.logaddexp: partial(_in_own_type, partial(_log_add, math.exp, 1.0)),
    np.logaddexp2: partial(_in_own_type, partial(_log_add, math.exp2, math.log(2))),
    np.hypot: partial(_in_own_type, math.hypot),
    np.signbit: lambda x: np.bool_(math.copysign(1.0, x) < 0),
    np.heaviside: lambda x, at_zero: at_zero if x == 0 else x if x != x else type(x)(x > 0),
}
_COMPARISONS = {
    **{np.equal: operator.eq, np.not_equal: operator.ne, np.less: operator.lt},
    **{np.less_equal: operator.le, np.greater: operator.gt, np.greater_equal: operator.ge},
}
_LOGICAL: dict[Any, Callable[..., Any]] = {
    **{np.logical_and: operator.and_, np.logical_or: operator.or_},
    np.logical_xor: operator.xor,
    np.logical_not: operator.invert,
}


def substitute_ufunc(
    ufunc: Any, replacement: Callable[..., Any], common: CommonKind | None = None
) -> None:
    """In a kernel, `ufunc` inlines `replacement` for numbers, and so for each element of arrays."""
    handles(ufunc)(partial(call_ufunc, ufunc, replacement, common))


def call_ufunc(
    ufunc: Any,
    replacement: Callable[..., Any],
    common: CommonKind | None,
    cx: Context,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    has_more = isinstance(ufunc, np.ufunc) and (kwargs or len(args) > ufunc.nin)
    if not has_more and not any(map(_may_be_array, args)):
        if any(map(is_time, args)):
            from oxide.codegen.frontend.data import times

            return times.ufunc(cx, ufunc, *args, **kwargs)
        return split_types(cx, partial(cx.call, replacement, **kwargs), *args, common=common)
    if isinstance(ufunc, np.ufunc):
        return elementwise().ufunc(cx, ufunc, args, kwargs)
    return elementwise().apply(cx, partial(cx.call, ufunc, **kwargs), args)


def _may_be_array(value: Any) -> bool:
    if isinstance(value, Union):
        return any(map(_may_be_array, value.options))
    return issubclass(python_type(value), np.ndarray | tuple | list | range)


for _name, _ours in _LIBRARY.items():
    if isinstance(getattr(np, _name, None), np.ufunc):
        substitute_ufunc(getattr(np, _name), partial(_from_library, _ours), maths.promoted)
_table: Any
for _apply, _table in (
    (_on_typed, _TYPED),
    (_on_floats, _FLOATING),
    (_compare, _COMPARISONS),
    (_truths, _LOGICAL),
):
    for _ufunc, _function in _table.items():
        _common = maths.promoted if _table in (_TYPED, _FLOATING) else None
        substitute_ufunc(_ufunc, partial(_apply, _function), _common)
substitute_ufunc(np.divide, _divide)
substitute_ufunc(np.float_power, _float_power)
substitute_ufunc(np.ldexp, lambda x, n, /: _in_own_type(maths.ldexp, _typed(x, floats=True)[0], n))
handles(np.matmul)(lambda cx, *args, **kwargs: elementwise().ufunc(cx, np.matmul, args, kwargs))
substitute(np.real, lambda x, /: x.real)
substitute(np.imag, lambda x, /: x.imag)
substitute_ufunc(np.where, _where)
substitute_ufunc(np.clip, _clip)
