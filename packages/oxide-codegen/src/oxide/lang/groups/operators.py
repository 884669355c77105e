"""The operators that a collective recognises, and so has faster ways for."""

import operator
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.structure import python_type
from oxide.codegen.frontend.values import Union
from oxide.lang.dtypes import f32, f64, i32, i64, u32, u64

_NAMES = {
    "add": (operator.add, np.add),
    "mul": (operator.mul, np.multiply),
    "min": (min, np.minimum, np.fmin),
    "max": (max, np.maximum, np.fmax),
    "and": (operator.and_, np.bitwise_and),
    "or": (operator.or_, np.bitwise_or),
    "xor": (operator.xor, np.bitwise_xor),
}


def _name(op: Any, value: Any) -> str | None:
    if isinstance(value, Union):
        return None
    # A ufunc makes a Python number a NumPy one, and a collective's boxes take one type.
    is_typed = python_type(value) in (i32, u32, i64, u64, f32, f64)
    if not is_typed and (python_type(value) not in (int, float) or isinstance(op, np.ufunc)):
        return None
    return next((name for name, ops in _NAMES.items() if any(op is known for known in ops)), None)


@primitive
def is_plain(cx: Context, op: Any, value: Any) -> bool:
    """Whether `value` is one number of 4 or 8 bytes, and `op` is short and safe on any two."""
    return _name(op, value) is not None


@primitive
def ignores_order(cx: Context, op: Any, value: Any) -> bool:
    """Whether each lane may combine the values in an order of its own, with the same outcome.

    Not so for floats, nor for signed sums and products, whose overflow an index would notice.
    """
    name = _name(op, value)
    if name in ("add", "mul"):
        return python_type(value) in (u32, u64)
    return name is not None and python_type(value) in (int, i32, u32, i64, u64)


@primitive
def redux_operation(cx: Context, op: Any, value: Any) -> str | None:
    """The operation and the type of the `redux` instruction that does `op`, if there is one."""
    name = _name(op, value)
    if name in (None, "mul") or python_type(value) not in (i32, u32):
        return None
    letter = "b" if name in ("and", "or", "xor") else "s" if python_type(value) is i32 else "u"
    return f"{name}.{letter}32"
