"""The number classes as conversions, and the attributes and methods of numbers."""

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays, records, sequences
from oxide.codegen.frontend.data.attributes import special_method
from oxide.codegen.frontend.data.indices import integer
from oxide.codegen.frontend.flow.unions import each
from oxide.codegen.frontend.natives import METHODS, attribute, handles, method, substitute
from oxide.codegen.frontend.numbers import algorithms, arithmetic
from oxide.codegen.frontend.numbers.conversion import convert, reinterpret, to_ir
from oxide.codegen.frontend.numbers.kinds import (
    FLOAT,
    INT,
    KINDS,
    Kind,
    kind_of,
    number_kind,
    type_of_dtype,
)
from oxide.codegen.frontend.structure import describe
from oxide.codegen.frontend.values import Array, Scalar

NUMBERS = tuple(KINDS)


def dtype_of(cx: Context, value: Any) -> np.dtype[Any]:
    """The dtype that a constant such as `ox.f32`, `"float32"` or a frozen dataclass names."""
    if records.is_record_class(value):
        return records.dtype_for(cx, value)
    spelling = sequences.as_host(cx, value)
    try:
        if spelling is not sequences.RUN_TIME and spelling is not None:
            cx.guards.watch(spelling)
            dtype: np.dtype[Any] = np.dtype(spelling)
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
        if isinstance(option, str):
            return cx.call_on_host(kind.python_type, option, *more)
        if hook := special_method(cx, option, "__float__" if kind.type.is_float else "__int__"):
            option = cx.call(hook, option)
        source = kind_of(option)
        if source is None or more:
            raise cx.python_error(TypeError, f"cannot convert {describe(option)} to {kind}")
        if (
            kind == INT
            and not isinstance(option, Scalar)
            and (not source.type.is_float or math.isfinite(option))
        ):
            return int(option)
        return convert(cx, option, kind)

    return each(cx, value, one)


for _cls, _kind in KINDS.items():
    if _cls is not bool:
        handles(_cls)(partial(_cast, _kind))

handles(operator.index)(lambda cx, value, /: integer(cx, value, "an index", allow_bool=True))
attribute(np.generic, "dtype")(lambda cx, number: np.dtype(number_kind(number).python_type))
attribute(np.generic, "itemsize")(lambda cx, number: number_kind(number).type.size)
attribute(NUMBERS, "real")(lambda cx, number: number)
attribute(NUMBERS, "imag")(lambda cx, number: number_kind(number).python_type(0))
method(NUMBERS, "conjugate")(lambda cx, number: number)
METHODS[float, "is_integer"] = METHODS[np.floating, "is_integer"] = lambda x: bool(x % 1 == 0)
if hasattr(int, "is_integer"):
    METHODS[int, "is_integer"] = lambda n: True
method(np.generic, "view")(
    lambda cx, number, dtype: reinterpret(cx, number, scalar_type(cx, dtype))
)


@method(np.generic, "astype")
def _astype(cx: Context, number: Any, dtype: Any) -> Any:
    return convert(cx, number, Kind(scalar_type(cx, dtype)))


@method(np.generic, "item")
def _item(cx: Context, number: Any) -> Any:
    type = number_kind(number).type
    return convert(cx, number, FLOAT if type.is_float else INT if type.is_integer else KINDS[bool])


def count_bits(cx: Context, operation: str, number: Any) -> Any:
    """`popcount` or `clz` of an integer's two's-complement bits, as an `int`."""
    kind = kind_of(number)
    if kind is None or not kind.type.is_integer:
        raise cx.python_error(TypeError, f"`{operation}` needs an integer, not {describe(number)}")
    if not isinstance(number, Scalar):
        bits = int(number) % (1 << kind.type.bits)
        return bits.bit_count() if operation == "popcount" else kind.type.bits - bits.bit_length()
    return convert(cx, Scalar(cx.value(operation, [to_ir(cx, number, kind)], kind.type)), INT)


@method((int, np.integer), "bit_count")
def _bit_count(cx: Context, number: Any) -> Any:
    return count_bits(cx, "popcount", arithmetic.unary(cx, "abs", number))


@method(int, "bit_length")
def _bit_length(cx: Context, number: Any) -> Any:
    return arithmetic.binary(
        cx, "sub", 64, count_bits(cx, "clz", arithmetic.unary(cx, "abs", number))
    )


def _divmod(a: Any, b: Any, /) -> tuple[Any, Any]:
    if not isinstance(a, NUMBERS) and hasattr(a, "__divmod__"):
        return a.__divmod__(b)  # type: ignore[no-any-return]
    return a // b, a % b


def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    return base**exp if mod is None else algorithms.modular_power(base, exp, mod)


substitute(divmod, _divmod)
substitute(pow, _pow)
