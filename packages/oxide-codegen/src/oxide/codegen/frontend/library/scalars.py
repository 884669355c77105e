"""The number classes as conversions, the attributes and methods of numbers, and `round`.

`round` is exact decimal rounding for a Python `float`, and NumPy's simpler scaling for its types.
"""

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays, records, sequences
from oxide.codegen.frontend.data.indices import integer
from oxide.codegen.frontend.data.objects import special_method
from oxide.codegen.frontend.flow.unions import split_types, split_union
from oxide.codegen.frontend.intrinsics import (
    METHODS,
    ML_HANDLERS,
    Handler,
    attribute,
    handles,
    method,
    substitute,
)
from oxide.codegen.frontend.kinds import (
    INT,
    ML_KINDS,
    STANDARD_KINDS,
    UINT,
    Kind,
    integer_type,
    kind_of,
    kind_of_class,
    number_kind,
    type_of_dtype,
)
from oxide.codegen.frontend.library.maths import library_function, to_int
from oxide.codegen.frontend.library.ufuncs import substitute_ufunc
from oxide.codegen.frontend.numbers import algorithms, arithmetic
from oxide.codegen.frontend.numbers.conversion import convert, reinterpret, to_ir
from oxide.codegen.frontend.numbers.mixed import cases_of
from oxide.codegen.frontend.numbers.promotion import meet, require_one_dtype
from oxide.codegen.frontend.structure import describe
from oxide.codegen.frontend.values import Array, Scalar, Union, is_constant

_NUMBERS = (int, float, np.generic)


def dtype_of(cx: Context, value: Any) -> np.dtype[Any]:
    """The dtype that a constant such as `ox.f32`, `"float32"` or a frozen dataclass names."""
    if records.is_record_class(value):
        return records.dtype_for(cx, value)
    if isinstance(value, Union) and all(map(kind_of_class, value.options)):
        # `type(x)` of a mixed number is a union of classes. As a dtype, it means the NumPy one.
        kinds = [*filter(None, map(kind_of_class, value.options))]
        require_one_dtype(cx, kinds)
        value = (meet([kind for kind in kinds if not kind.weak] or kinds, ()) or INT).python_type
    spelling = sequences.as_host(cx, value)
    try:
        if spelling is not sequences.RUN_TIME and spelling is not None:
            dtype: np.dtype[Any] = cx.guards.call(np.dtype, (spelling,), {})
            return dtype
    except (TypeError, ValueError):
        pass
    raise cx.python_error(TypeError, f"expected a dtype such as `ox.f32`, not {describe(value)}")


def scalar_type(cx: Context, dtype: Any) -> ir.Type:
    type = type_of_dtype(dtype_of(cx, dtype))
    if type is None:
        raise cx.error(f"expected a real number type, not {dtype_of(cx, dtype)}")
    return type


def _cast(kind: Kind, cx: Context, value: Any = 0, /, *more: Any) -> Any:
    def one(option: Any) -> Any:
        if isinstance(option, Array) and not option.shape:
            option = arrays.load(cx, option)
        if isinstance(option, Array) and not kind.weak and not more:
            return cx.call(np.astype, option, kind.python_type, copy=False)
        if isinstance(option, str):
            return cx.call_on_host(kind.python_type, option, *more)
        if hook := special_method(cx, option, "__float__" if kind.type.is_float else "__int__"):
            option = cx.call(hook, option)
        source = kind_of(option)
        if source is None or more:
            raise cx.python_error(TypeError, f"cannot convert {describe(option)} to {kind}")
        return _as_int(cx, option) if kind == INT else convert(cx, option, kind)

    return split_union(cx, value, one)


def _as_int(cx: Context, number: Any) -> Any:
    if all(number_kind(case.number).type is not ir.U64 for case in cases_of(number)):
        return convert(cx, number, INT)

    def one(plain: Any) -> Any:
        return convert(cx, plain, UINT if number_kind(plain).type is ir.U64 else INT)

    return split_types(cx, one, number)


def _by_numpy_type(handler: Handler) -> Handler:
    """Wrap the handler of a NumPy-only attribute, to convert a mixed number's Python cases."""

    def split(cx: Context, number: Any, *args: Any, **kwargs: Any) -> Any:
        kinds = {number_kind(case.number) for case in cases_of(number)}
        typed = [kind for kind in kinds if not kind.weak]
        if len(typed) == 1:
            return handler(cx, convert(cx, number, typed[0]), *args, **kwargs)
        return split_types(cx, lambda plain: handler(cx, plain, *args, **kwargs), number)

    return split


for _cls, _kind in STANDARD_KINDS.items():
    if _cls is not bool:
        handles(_cls)(partial(_cast, _kind))
ML_HANDLERS.update({name: partial(_cast, kind) for name, kind in ML_KINDS.items()})

handles(operator.index)(lambda cx, value, /: integer(cx, value, "an index", allow_bool=True))
attribute(np.generic, "dtype")(
    _by_numpy_type(lambda cx, number: np.dtype(number_kind(number).python_type))
)
attribute(np.generic, "itemsize")(_by_numpy_type(lambda cx, number: number_kind(number).type.size))
attribute(np.generic, "shape")(lambda cx, number: ())
attribute(np.generic, "ndim")(lambda cx, number: 0)
attribute(np.generic, "size")(lambda cx, number: 1)
attribute(_NUMBERS, "real")(lambda cx, number: number)
attribute(_NUMBERS, "imag")(lambda cx, number: cx.call(cx.call(type, number), 0))
method(_NUMBERS, "conjugate")(lambda cx, number: number)
METHODS[float, "is_integer"] = METHODS[np.floating, "is_integer"] = lambda x: bool(x % 1 == 0)
if hasattr(int, "is_integer"):
    METHODS[int, "is_integer"] = lambda n: True
method(np.generic, "view")(
    _by_numpy_type(lambda cx, number, dtype: reinterpret(cx, number, scalar_type(cx, dtype)))
)


@method(np.generic, "astype")
def _astype(cx: Context, number: Any, dtype: Any) -> Any:
    return convert(cx, number, Kind(scalar_type(cx, dtype)))


@method(np.generic, "item")
def _item(cx: Context, number: Any) -> Any:
    def one(plain: Any) -> Any:
        type = number_kind(plain).type
        return cx.call(float if type.is_float else int if type.is_integer else bool, plain)

    return split_types(cx, one, number)


def count_bits(cx: Context, operation: str, number: Any) -> Any:
    """`popcount` or `clz` of an integer's two's-complement bits, as an `int`."""
    kind = kind_of(number)
    if kind is None or not kind.type.is_integer:
        raise cx.python_error(TypeError, f"`{operation}` needs an integer, not {describe(number)}")
    if not isinstance(number, Scalar):
        bits = int(number) % (1 << kind.type.bits)
        return bits.bit_count() if operation == "popcount" else kind.type.bits - bits.bit_length()
    return convert(cx, Scalar(cx.value(operation, [to_ir(cx, number, kind)], kind.type)), INT)


def _of_magnitude(name: str, cx: Context, number: Any) -> Any:
    """`int`'s method `name`, which ignores the sign. NumPy's integers get `bit_length` too."""

    def one(plain: Any) -> Any:
        if not isinstance(plain, Scalar):
            return getattr(int(plain), name)()
        kind = number_kind(plain)
        if kind.type.kind == "signed":
            # Negated as an unsigned number, since the lowest one's magnitude would overflow.
            unsigned = Kind(integer_type(False, kind.type.bits))
            bits = convert(cx, convert(cx, plain, Kind(kind.type)), unsigned)
            plain = cx.call(_magnitude, bits, cx.call(operator.lt, plain, 0))
        elif kind.type is ir.BOOL:
            return convert(cx, plain, INT)
        if name == "bit_count":
            return count_bits(cx, "popcount", plain)
        return arithmetic.binary(cx, "sub", kind.type.bits, count_bits(cx, "clz", plain))

    return split_types(cx, one, number)


def _magnitude(bits: Any, is_negative: bool) -> Any:
    return -bits if is_negative else bits


for _name in ("bit_count", "bit_length"):
    method((int, np.integer), _name)(partial(_of_magnitude, _name))


def _divmod(a: Any, b: Any, /) -> tuple[Any, Any]:
    if not isinstance(a, _NUMBERS) and hasattr(a, "__divmod__"):
        return a.__divmod__(b)  # type: ignore[no-any-return]
    return a // b, a % b


@handles(pow)
def _pow(cx: Context, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return cx.call(operator.pow, base, exp)
    if all(type(number) is int for number in (base, exp, mod)):
        return cx.call_on_host(pow, base, exp, mod)
    return cx.call(algorithms.modular_power, base, exp, mod)


substitute(divmod, _divmod)


_MOST_DIGITS = 323
"""No double has a digit further from the point than this."""


@handles(round)
def _round(cx: Context, number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return to_int("rint", "__round__", cx, number)
    if method := special_method(cx, number, "__round__"):
        return cx.call(method, number, ndigits)
    return split_types(cx, lambda plain: _round_number(cx, plain, ndigits), number)


def _round_number(cx: Context, number: Any, ndigits: Any) -> Any:
    kind = kind_of(number)
    if kind is not None and kind.weak and is_constant((number, ndigits)):
        return cx.call_on_host(round, number, ndigits)
    return cx.call(_to_digits, number, ndigits)


def _to_digits(number: Any, digits: int) -> Any:
    digits = operator.index(digits)
    if isinstance(number, (int, np.integer)):
        return type(+number)(_round_integer(int(number), -digits)) if digits < 0 else +number
    return _round_float(number, digits) if type(number) is float else _as_numpy_does(number, digits)


def _round_integer(number: int, zeros: int) -> int:
    if zeros > 18:
        if zeros == 19 and not -5 * 10**18 <= number <= 5 * 10**18:
            raise OverflowError("the rounded number does not fit the 64 bits of an int")
        return 0
    unit: int = 10**zeros
    whole, rest = divmod(number, unit)
    return (whole + (2 * rest > unit or (2 * rest == unit and whole % 2 == 1))) * unit


def _as_numpy_does(number: Any, digits: int) -> Any:
    scale = 1.0
    for _ in range(min(abs(digits), _MOST_DIGITS)):
        scale *= 10
    return np.rint(number * scale) / scale if digits >= 0 else np.rint(number / scale) * scale


def _fma(a: float, b: float, c: float) -> Any:
    return library_function("fma", a, b, c)


def _round_float(x: float, digits: int) -> float:
    """`round(x, digits)` in double-double arithmetic, since rounding errors decide the ties."""
    if digits > _MOST_DIGITS or not math.isfinite(x):
        return x
    # 10 ** n is (high + low) * 2 ** n.
    count, high, low = min(abs(digits), _MOST_DIGITS), 1.0, 0.0
    for _ in range(count):
        product = _fma(high, 5.0, 0.0)
        high, low = product, _fma(low, 5.0, _fma(high, 5.0, -product))
    shifted = math.ldexp(x, count if digits >= 0 else -count)
    scaled, error = _product(shifted, high, low) if digits >= 0 else _quotient(shifted, high, low)
    if not abs(scaled) < 2.0**53:
        return x
    whole = library_function("rint", scaled)
    if abs(scaled - whole) == 0.5 and error != 0:
        whole = math.copysign(scaled + math.copysign(0.5, error), x)
    if whole == 0:
        return math.copysign(0.0, x)
    back = _quotient(whole, high, low) if digits >= 0 else _product(whole, high, low)
    return math.ldexp(back[0], -count if digits >= 0 else count)


def _product(x: float, high: float, low: float) -> tuple[float, float]:
    """`x * (high + low)` rounded, and its rounding error."""
    rounded = _fma(x, high, _fma(x, low, 0.0))
    return rounded, _fma(x, low, _fma(x, high, -rounded))


def _quotient(x: float, high: float, low: float) -> tuple[float, float]:
    """`x / (high + low)` rounded, and a number with the sign of its rounding error."""
    rounded = x / high
    if low != 0:
        rounded += _fma(-rounded, low, _fma(-rounded, high, x)) / high
    return rounded, _fma(-rounded, low, _fma(-rounded, high, x))


def _numpy_round(a: Any, decimals: int = 0) -> Any:
    return _to_digits(np.positive(a), decimals)


substitute_ufunc(np.round, _numpy_round)
substitute_ufunc(np.around, _numpy_round)
