"""`datetime64` and `timedelta64`. A run-time one is a `Record` of one i64, its count of *ticks*.

The field is named by the dtype, so the unit is always a constant. NumPy's rules of promotion
choose each operation's dtypes. As in NumPy, a count wraps, and the lowest stands for NaT.
"""

import datetime
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.flow.unions import split_types, split_unions
from oxide.codegen.frontend.kinds import kind_of, number_kind
from oxide.codegen.frontend.structure import as_record, describe, is_time, python_type
from oxide.codegen.frontend.values import Array, Partial, Record, is_constant
from oxide.runtime.abi import as_dtype

_NAT = -(2**63)
_DAYS = np.dtype("datetime64[D]")
_DAYS_IN_400_YEARS = 146_097
_MARCH_OF_YEAR_0 = -719_468
"""In days since 1970. Years that start in March end with their leap day."""
_SECONDS: dict[str, Fraction | int] = {
    "Y": Fraction(_DAYS_IN_400_YEARS * 86_400, 400),
    "M": Fraction(_DAYS_IN_400_YEARS * 86_400, 4_800),
    **{"W": 7 * 86_400, "D": 86_400, "h": 3_600, "m": 60, "s": 1},
    **{f"{prefix}s": Fraction(1, 1_000**power) for power, prefix in enumerate("munpfa", 1)},
}
_MONTHS = {"Y": 12, "M": 1}
_AS_COUNT = "`.astype(np.int64)` gives a time's count of units"
_READ_ON_HOST = (str, bytes, datetime.date, datetime.timedelta)


def _parts(time: Any) -> tuple[np.dtype[Any], Any]:
    """The dtype and the ticks."""
    record = as_record(time)
    assert record is not None
    ((name, ticks),) = record.fields.items()
    return np.dtype(name), ticks


def dtype_of(time: Any) -> np.dtype[Any]:
    return _parts(time)[0]


def _time(dtype: np.dtype[Any], ticks: Any) -> Any:
    if is_constant(ticks) and (dtype.kind == "m" or _unit(dtype) != "generic" or ticks == _NAT):
        return np.int64(ticks).view(dtype)
    return Record(dtype.type, {str(dtype): ticks})


def _unit(dtype: np.dtype[Any]) -> str:
    return np.datetime_data(dtype)[0]


def _size(dtype: np.dtype[Any], units: dict[str, Any]) -> Any:
    unit, count = np.datetime_data(dtype)
    return units[unit] * count


def _in_unit(cx: Context, ticks: Any, old: np.dtype[Any], new: np.dtype[Any]) -> Any:
    """Convert ticks to another unit, rounding down."""
    if old == new or _unit(old) == "generic":
        return ticks
    if _unit(new) == "generic":
        raise cx.python_error(ValueError, f"cannot convert {old} to {new}, which has no unit")
    if old.kind == "M" and (_unit(old) in _MONTHS) != (_unit(new) in _MONTHS):
        if _unit(old) in _MONTHS:
            return _in_unit(cx, cx.call(_first_day, ticks, _size(old, _MONTHS)), _DAYS, new)
        return cx.call(_month_of, _in_unit(cx, ticks, old, _DAYS), _size(new, _MONTHS))
    ratio = Fraction(_size(old, _SECONDS)) / _size(new, _SECONDS)
    if max(ratio.numerator, ratio.denominator) >= 2**63:
        raise cx.python_error(OverflowError, f"the units of {old} and {new} are too far apart")
    return cx.call(_scaled, ticks, ratio.numerator, ratio.denominator)


def _scaled(ticks: Any, numerator: int, denominator: int) -> Any:
    return ticks if ticks == _NAT else ticks * numerator // denominator


def _first_day(ticks: Any, months_in_tick: int) -> Any:
    if ticks == _NAT:
        return ticks
    year, month = divmod(ticks * months_in_tick + (1970 * 12 - 2), 12)
    leap_days = year // 4 - year // 100 + year // 400
    return year * 365 + leap_days + (153 * month + 2) // 5 + _MARCH_OF_YEAR_0


def _month_of(days: Any, months_in_tick: int) -> Any:
    if days == _NAT:
        return days
    century, quarter_days = divmod(4 * (days - _MARCH_OF_YEAR_0) + 3, _DAYS_IN_400_YEARS)
    year, quarter_days = divmod(quarter_days | 3, 4 * 365 + 1)
    month = (5 * (quarter_days // 4) + 2) // 153
    return ((100 * century + year) * 12 + month - (1970 * 12 - 2)) // months_in_tick


def _ticks_as(cx: Context, value: Any, dtype: np.dtype[Any]) -> Any:
    """The ticks of a time in the unit of `dtype`. A number is a count of them."""
    if not is_time(value):
        return cx.call(np.int64, value)
    old, ticks = _parts(value)
    return _in_unit(cx, ticks, old, np.dtype(dtype.str.replace(dtype.kind, old.kind, 1)))


def stored_ticks(cx: Context, value: Any, dtype: np.dtype[Any]) -> Any:
    """What an element of an array holds after `value` is assigned to it."""
    return _ticks_as(cx, construct(cx, dtype.type, value, np.datetime_data(dtype)), dtype)


def construct(cx: Context, cls: type, *args: Any) -> Any:
    """`np.datetime64(value, unit)` or `np.timedelta64(value, unit)`."""
    return split_unions(cx, args, partial(_construct, cx, cls)) if args else cls()


def _construct(cx: Context, cls: type, value: Any, *units: Any) -> Any:
    if isinstance(value, Array) and not value.shape:
        value = cx.call(operator.getitem, value, ())
    if isinstance(value, str | bytes) and value.lower() in ("now", "today", b"now", b"today"):
        raise cx.error(f"a kernel would keep {value!r} from when it was compiled", "pass the time")
    if is_constant(value):
        return _on_host(cx, cls, value, *units)
    kind = kind_of(value)
    if python_type(value) is cls:
        sample = _time(dtype_of(value), 0)
    elif kind is not None and not kind.type.is_float:
        sample = 0
    else:
        problem = f"cannot convert {describe(value)} to {cls.__name__}"
        raise cx.python_error(ValueError, problem, "convert it with `int(...)`" if kind else "")
    dtype = _on_host(cx, cls, sample, *units).dtype
    return _time(dtype, _ticks_as(cx, value, dtype))


def _on_host(cx: Context, function: Callable[..., Any], *constants: Any) -> Any:
    """Times, dates and strings never change, so the result needs no guard."""
    try:
        return function(*constants)
    except (OverflowError, TypeError, ValueError) as error:
        raise cx.python_error(type(error), str(error)) from None


def as_type(cx: Context, method: str, time: Any, dtype: Any) -> Any:
    """`time.astype(dtype)` or `time.view(dtype)`."""
    new, ticks = _on_host(cx, as_dtype, dtype), _parts(time)[1]
    if new.kind not in "mM":
        return cx.call(cx.attribute(ticks, method), new)
    old = dtype_of(time)
    if method == "view" or old.kind != new.kind:
        return _time(new, ticks)
    return time if _unit(new) == "generic" else _time(new, _in_unit(cx, ticks, old, new))


def fact(cx: Context, name: str, time: Any) -> Any:
    dtype = dtype_of(time)
    if name not in ("dtype", "itemsize"):
        raise cx.error(f"`.{name}` of a {dtype} is not available in a kernel", _AS_COUNT)
    return dtype if name == "dtype" else dtype.itemsize


def unary(cx: Context, name: str, time: Any) -> Any:
    if python_type(time) is np.datetime64 and name != "bool":
        raise cx.python_error(TypeError, f"`{name}` is not defined for {describe(time)}")
    dtype, ticks = _parts(time)
    if name == "bool":
        return cx.truth(ticks)
    return _time(dtype, cx.call(getattr(operator, name), ticks))  # NaT is its own negation.


def _exactly(apply: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    return np.int64(_NAT) if a == _NAT or b == _NAT else apply(a, b)


def _compare(holds: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    return np.bool_(holds is operator.ne if a == _NAT or b == _NAT else holds(a, b))


def _truncated(ticks: Any, real: Any) -> Any:
    return np.int64(real) if ticks != _NAT and math.fabs(real) < 2.0**63 else np.int64(_NAT)


def _multiply(ticks: Any, factor: Any) -> Any:
    if isinstance(factor, np.floating):
        return _truncated(ticks, np.float64(ticks) * factor)
    return ticks if ticks == _NAT else ticks * factor


def _divide(ticks: Any, divisor: Any) -> Any:
    """By a number. NumPy rounds towards zero, even for `//`."""
    if isinstance(divisor, np.floating):
        return _truncated(ticks, np.float64(ticks) / divisor)
    if ticks == _NAT or divisor == 0:
        return np.int64(_NAT)
    return (ticks - np.fmod(ticks, divisor)) // divisor


def _ratio(a: Any, b: Any) -> Any:
    return np.float64(math.nan) if a == _NAT or b == _NAT else np.float64(a) / np.float64(b)


def _quotient(a: Any, b: Any) -> Any:
    return np.int64(0) if a == _NAT or b == _NAT or b == 0 else a // b


def _remainder(a: Any, b: Any) -> Any:
    return np.int64(_NAT) if a == _NAT or b == _NAT or b == 0 else a % b


_OPERATIONS: dict[str, tuple[np.ufunc, Callable[..., Any]]] = {
    "add": (np.add, partial(_exactly, operator.add)),
    "sub": (np.subtract, partial(_exactly, operator.sub)),
    "mul": (np.multiply, _multiply),
    "truediv": (np.true_divide, _ratio),
    "floordiv": (np.floor_divide, _quotient),
    "mod": (np.remainder, _remainder),
    **{
        name: (np.less, partial(_compare, getattr(operator, name)))
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    },
}


def reflected(cx: Context, name: str, time: Any, other: Any) -> Any:
    return binary(cx, name, other, time)


def binary(cx: Context, name: str, a: Any, b: Any) -> Any:
    """An operator or a comparison, of which at least one operand is a time."""
    for operand in (a, b):
        if isinstance(operand, _READ_ON_HOST):
            raise cx.error(
                f"a kernel cannot combine {describe(a)} and {describe(b)}",
                "convert it with `np.datetime64(...)` or `np.timedelta64(...)`",
            )
        if not (is_time(operand) or kind_of(operand)):
            return NotImplemented
    return split_types(cx, partial(_binary, cx, name), a, b)


def _binary(cx: Context, name: str, a: Any, b: Any) -> Any:
    ufunc, apply = _OPERATIONS[name]
    *dtypes, result = _resolve(cx, ufunc, a, b)
    operands = [
        _ticks_as(cx, value, dtype) if dtype.kind in "mM" else cx.call(dtype.type, value)
        for value, dtype in zip((a, b), dtypes, strict=True)
    ]
    if dtypes[0].kind not in "mM":
        operands.reverse()
    if name in ("truediv", "floordiv") and result.kind == "m":
        apply = _divide
    value = cx.call(apply, *operands)
    return _time(result, value) if result.kind in "mM" else value


def _resolve(cx: Context, ufunc: np.ufunc, *operands: Any) -> tuple[np.dtype[Any], ...]:
    """The dtypes that NumPy converts the operands to, then that of its result."""
    if len(operands) != ufunc.nin or not all(is_time(one) or kind_of(one) for one in operands):
        raise cx.python_error(TypeError, f"expected {ufunc.nin} times or numbers")
    given = [
        dtype_of(one) if is_time(one) else np.dtype(number_kind(one).python_type)
        for one in operands
    ]
    try:
        return ufunc.resolve_dtypes((*given, None))
    except (OverflowError, TypeError):
        problem = f"this is not defined for {' and '.join(map(str, given))}"
        raise cx.python_error(TypeError, problem) from None


def _extreme(prefers: Callable[[Any, Any], Any], skips_nat: bool, a: Any, b: Any) -> Any:
    if a == _NAT or b == _NAT:
        return max(a, b) if skips_nat else np.int64(_NAT)
    return a if prefers(a, b) else b


_ON_TICKS: dict[Any, Callable[..., Any]] = {
    np.minimum: partial(_extreme, operator.le, False),
    np.maximum: partial(_extreme, operator.ge, False),
    np.fmin: partial(_extreme, operator.le, True),
    np.fmax: partial(_extreme, operator.ge, True),
}
_UFUNCS: dict[Any, Callable[..., Any]] = {
    **{np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul},
    **{np.true_divide: operator.truediv, np.floor_divide: operator.floordiv},
    **{np.remainder: operator.mod, np.divmod: divmod, np.absolute: abs},
    **{np.negative: operator.neg, np.positive: operator.pos},
    **{np.equal: operator.eq, np.not_equal: operator.ne, np.less: operator.lt},
    **{np.less_equal: operator.le, np.greater: operator.gt, np.greater_equal: operator.ge},
    **dict.fromkeys((np.isnat, np.isnan), lambda time: time != time),
    np.isfinite: lambda time: time == time,
    np.clip: lambda time, low, high: np.minimum(np.maximum(time, low), high),
}


def ufunc(cx: Context, function: Any, *operands: Any) -> Any:
    """A ufunc, `np.where` or `np.clip`, of which at least one operand is a time."""
    return split_unions(cx, operands, partial(_ufunc, cx, function))


def _ufunc(cx: Context, function: Any, *operands: Any) -> Any:
    if function in _UFUNCS:
        return cx.call(_UFUNCS[function], *operands)
    apply: Any
    if function is np.where:
        apply, operands = Partial(_either, (cx.truth(operands[0]),), {}), operands[1:]
    elif function in _ON_TICKS:
        apply = _ON_TICKS[function]
    else:
        given = " and ".join(map(describe, operands))
        raise cx.error(f"in a kernel, `{function.__name__}` is not defined for {given}", _AS_COUNT)
    dtype = _resolve(cx, np.maximum, *operands)[-1]
    return _time(dtype, cx.call(apply, *[_ticks_as(cx, one, dtype) for one in operands]))


def _either(condition: bool, a: Any, b: Any) -> Any:
    return a if condition else b
