"""`math`, `round` and NumPy's ufuncs on real numbers."""

import functools
import math
from functools import partial
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.flow.unions import each
from oxide.codegen.frontend.natives import handles, primitive, substitute
from oxide.codegen.frontend.numbers.conversion import convert, to_ir
from oxide.codegen.frontend.numbers.kinds import FLOAT, Kind, kind_of, number_kind
from oxide.codegen.frontend.numbers.promotion import float_for, promote
from oxide.codegen.frontend.structure import describe
from oxide.codegen.frontend.values import Scalar, Union, is_constant
from oxide.ir.dialects.core import MATH_ARITY

_IN_MATH = {"fabs": "abs", "gamma": "tgamma"}
_IN_NUMPY = {"fabs": "abs", "arctan2": "atan2"} | {
    f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
}
_ON_HOST: dict[str, Any] = {
    **{name: getattr(math, name) for name in MATH_ARITY if hasattr(math, name)},
    **{ours: getattr(math, name) for name, ours in _IN_MATH.items()},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint")},
    "rsqrt": lambda x: 1 / math.sqrt(x),
}
_ON_HOST.pop("fma", None)
_ON_HOST.pop("nextafter")


def common_kind(cx: Context, name: str, numbers: tuple[Any, ...]) -> Kind:
    """The kind that `numbers` promote to."""
    for number in numbers:
        if kind_of(number) is None:
            raise cx.python_error(TypeError, f"`{name}` needs real numbers, not {describe(number)}")
    kinds = map(number_kind, numbers)
    return functools.reduce(lambda a, b: promote(a, b) or Kind(ir.F64), kinds)


def apply(cx: Context, function: str, *numbers: Any, as_numpy: bool = False) -> Any:
    """A function of the maths library, computed in the type of its arguments."""
    if len(numbers) != MATH_ARITY[function]:
        problem = f"`{function}` takes {MATH_ARITY[function]} arguments, not {len(numbers)}"
        raise cx.python_error(TypeError, problem)
    for at, number in enumerate(numbers):
        if isinstance(number, Union):
            again = partial(apply, cx, function, *numbers[:at], as_numpy=as_numpy)
            return each(cx, number, lambda option: again(option, *numbers[at + 1 :]))  # noqa: B023
    kind = common_kind(cx, function, numbers)
    if as_numpy:
        kind = Kind(float_for(kind.type))
    elif not kind.type.is_float:
        kind = FLOAT
    working = Kind(ir.F32) if kind.type.is_narrow_float else kind
    numbers = tuple(convert(cx, convert(cx, number, kind), working) for number in numbers)
    if is_constant(numbers) and function in _ON_HOST:
        try:
            return convert(cx, float(_ON_HOST[function](*map(float, numbers))), kind)
        except (ArithmeticError, ValueError):
            pass  # Where Python raises, a kernel gives IEEE's answer, as the device will.
    operands = [to_ir(cx, number, working) for number in numbers]
    result = Scalar(cx.value("math", operands, working.type, function=function), working.weak)
    return convert(cx, result, kind)


for _name in (*MATH_ARITY, *_IN_MATH):
    if hasattr(math, _name):
        handles(getattr(math, _name))(
            lambda cx, /, *numbers, _ours=_IN_MATH.get(_name, _name): apply(cx, _ours, *numbers)
        )

for _name in (*MATH_ARITY, *_IN_NUMPY):
    if isinstance(getattr(np, _name, None), np.ufunc) and _name not in ("abs", "pow", "remainder"):
        handles(getattr(np, _name))(
            lambda cx, /, *numbers, _ours=_IN_NUMPY.get(_name, _name): apply(
                cx, _ours, *numbers, as_numpy=True
            )
        )


@primitive
def _apply(cx: Context, function: str, *numbers: Any) -> Any:
    return apply(cx, function, *numbers)


def _to_int(function: str, cx: Context, value: Any, /) -> Any:
    def one(number: Any) -> Any:
        if common_kind(cx, function, (number,)).type.is_float:
            number = apply(cx, function, number)
        return cx.call(int, number)

    return each(cx, value, one)


for _name in ("floor", "ceil", "trunc"):
    handles(getattr(math, _name))(partial(_to_int, _name))
handles(round)(partial(_to_int, "rint"))


def _log(x: Any, base: Any = None, /) -> Any:
    return _apply("log", x) if base is None else _apply("log", x) / _apply("log", base)


substitute(math.log, _log)
substitute(math.isnan, lambda x, /: bool(x != x))
substitute(math.isinf, lambda x, /: bool(abs(x) == math.inf))
substitute(math.isfinite, lambda x, /: bool(abs(x) < math.inf))
substitute(math.degrees, lambda x, /: x * (180 / math.pi))
substitute(math.radians, lambda x, /: x * (math.pi / 180))


@primitive
def _as_numpy(cx: Context, *numbers: Any) -> tuple[Any, ...]:
    """The numbers as a ufunc takes them: all of one NumPy type."""
    kind = Kind(common_kind(cx, "a ufunc", numbers).type)
    return tuple(convert(cx, number, kind) for number in numbers)


def _minimum(a: Any, b: Any, /) -> Any:
    a, b = _as_numpy(a, b)
    return b if b != b else min(a, b)


def _maximum(a: Any, b: Any, /) -> Any:
    a, b = _as_numpy(a, b)
    return b if b != b else max(a, b)


def _fmin(a: Any, b: Any, /) -> Any:
    a, b = _as_numpy(a, b)
    return b if a != a else min(a, b)


def _fmax(a: Any, b: Any, /) -> Any:
    a, b = _as_numpy(a, b)
    return b if a != a else max(a, b)


substitute(np.minimum, _minimum)
substitute(np.maximum, _maximum)
substitute(np.fmin, _fmin)
substitute(np.fmax, _fmax)
substitute(np.abs, lambda x, /: abs(*_as_numpy(x)))
substitute(np.isnan, lambda x, /: np.bool_(math.isnan(x)))
substitute(np.isinf, lambda x, /: np.bool_(math.isinf(x)))
substitute(np.isfinite, lambda x, /: np.bool_(math.isfinite(x)))
