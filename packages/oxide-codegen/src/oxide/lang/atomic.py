"""Atomic operations on one element of an argument or a shared array, which may be another block's.

`index` is an integer, or a tuple of them, and is checked like any other. All but `store` return
the element's old value. Elements are 32- or 64-bit integers, f16, bf16, f32 or f64, but `and_`,
`or_` and `xor` need integers, and `inc` and `dec` unsigned ones. Any other dtype, order or scope is
a `CompileError`.
"""

from typing import Any, Literal

from oxide.codegen.frontend.primitives import as_element as _as_element
from oxide.codegen.frontend.primitives import atomic as _atomic

__all__ = [
    "add",
    "and_",
    "compare_exchange",
    "dec",
    "exchange",
    "inc",
    "load",
    "max",
    "min",
    "nanmax",
    "nanmin",
    "or_",
    "store",
    "sub",
    "xor",
]

Order = Literal["relaxed", "acquire", "release", "acq_rel", "seq_cst"]
Scope = Literal["block", "cluster", "device", "system"]


def add(
    array: Any, index: Any, value: Any, order: Order = "relaxed", scope: Scope = "device"
) -> Any:
    """Add `value`. An f32 add in global memory flushes subnormal operands and sums to zero."""
    return _atomic("add", array, index, value, order=order, scope=scope)


def min(
    array: Any, index: Any, value: Any, order: Order = "relaxed", scope: Scope = "device"
) -> Any:
    """Store the minimum of the element and `value`. A NaN propagates, and -0.0 is less than 0.0."""
    return _atomic("min", array, index, value, order=order, scope=scope)


def max(
    array: Any, index: Any, value: Any, order: Order = "relaxed", scope: Scope = "device"
) -> Any:
    """Store the maximum of the element and `value`. A NaN propagates, and -0.0 is less than 0.0."""
    return _atomic("max", array, index, value, order=order, scope=scope)


def nanmin(
    array: Any, index: Any, value: Any, order: Order = "relaxed", scope: Scope = "device"
) -> Any:
    """As `min`, but a NaN is a missing value: any number replaces it, and it replaces none."""
    return _atomic("nanmin", array, index, value, order=order, scope=scope)


def nanmax(
    array: Any, index: Any, value: Any, order: Order = "relaxed", scope: Scope = "device"
) -> Any:
    """As `max`, but a NaN is a missing value: any number replaces it, and it replaces none."""
    return _atomic("nanmax", array, index, value, order=order, scope=scope)


def inc(
    array: Any, index: Any, limit: Any, order: Order = "relaxed", scope: Scope = "device"
) -> Any:
    """Add 1 to a u32 or a u64, or store 0 if it is at least `limit`, as `atomicInc` does."""
    return _atomic("inc", array, index, limit, order=order, scope=scope)


def dec(
    array: Any, index: Any, limit: Any, order: Order = "relaxed", scope: Scope = "device"
) -> Any:
    """Subtract 1 from a u32 or a u64, or store `limit` if it is 0 or above `limit`."""
    return _atomic("dec", array, index, limit, order=order, scope=scope)


def and_(
    array: Any, index: Any, value: Any, order: Order = "relaxed", scope: Scope = "device"
) -> Any:
    """Clear the bits that are clear in `value`."""
    return _atomic("and", array, index, value, order=order, scope=scope)


def or_(
    array: Any, index: Any, value: Any, order: Order = "relaxed", scope: Scope = "device"
) -> Any:
    """Set the bits that are set in `value`."""
    return _atomic("or", array, index, value, order=order, scope=scope)


def xor(
    array: Any, index: Any, value: Any, order: Order = "relaxed", scope: Scope = "device"
) -> Any:
    """Flip the bits that are set in `value`."""
    return _atomic("xor", array, index, value, order=order, scope=scope)


def exchange(
    array: Any, index: Any, value: Any, order: Order = "relaxed", scope: Scope = "device"
) -> Any:
    """Replace the element with `value`."""
    return _atomic("exchange", array, index, value, order=order, scope=scope)


def sub(
    array: Any, index: Any, value: Any, order: Order = "relaxed", scope: Scope = "device"
) -> Any:
    """Subtract `value`, as `add` of its negation does."""
    return add(array, index, -_as_element(array, value), order, scope)


def compare_exchange(
    array: Any,
    index: Any,
    expected: Any,
    new: Any,
    order: Order = "relaxed",
    scope: Scope = "device",
) -> Any:
    """Compare and swap: replace the element with `new` if it has the same bits as `expected`."""
    return _atomic("compare_exchange", array, index, expected, new, order=order, scope=scope)


def load(array: Any, index: Any, order: Order = "relaxed", scope: Scope = "device") -> Any:
    """Read the element. Unlike a plain read, a repeated `load` sees other threads' writes."""
    return _atomic("load", array, index, order=order, scope=scope)


def store(
    array: Any, index: Any, value: Any, order: Order = "relaxed", scope: Scope = "device"
) -> None:
    """Write the element."""
    _atomic("store", array, index, value, order=order, scope=scope)
