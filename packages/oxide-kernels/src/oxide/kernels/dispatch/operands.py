"""Checks and converts a library call's arguments (arrays, `out`, axes) and its results."""

import operator
from typing import Any, NoReturn

import numpy as np

import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DTypeCheck, is_real, require_real

_PLAIN = (list, tuple, int, float, np.generic)


class Encoded:
    """The base of operands that are not arrays, but codes and scales.

    By it a family knows one without importing the family that makes them.
    """


def operand(x: Any, name: str, require: DTypeCheck = require_real) -> rt.ArrayView:
    """The view of an input, which may also be a number or nested lists of numbers."""
    if isinstance(x, _PLAIN):
        x = rt.full((), x) if rt.symbolic.is_symbolic(x) else np.asarray(x)
    view = rt.view(x)
    if not is_real(view.dtype):
        require(view.dtype, name)
    if view.requires_grad:
        _refuse_gradient(f"`{name}`")
    return view


def unconjugated(x: Any) -> tuple[Any, bool]:
    """`x` as it lies in memory, and whether it is a tensor whose conjugation is still pending."""
    is_conj = getattr(x, "is_conj", None)
    return (x.conj(), True) if is_conj is not None and is_conj() else (x, False)


def require_no_gradient(array: rt.ArrayView) -> None:
    """For an array that a user's function captures, or reads through a global name."""
    if array.requires_grad:
        _refuse_gradient(f"a tensor of shape {array.shape} that the call's function reads")


def _refuse_gradient(subject: str) -> NoReturn:
    raise RuntimeError(
        f"{subject} requires grad, and Oxide records none: detach it, or use `torch.no_grad()`"
    )


def output(out: Any, require: DTypeCheck = require_real) -> rt.ArrayView:
    """The view of an `out` argument, which must be writable."""
    view = operand(out, "out", require)
    if view.owner is not out and isinstance(out, _PLAIN):
        raise TypeError(f"`out` must be an array, not {type(out).__name__}")
    if view.readonly:
        raise ValueError("`out` is read-only")
    if view.overlaps_itself:
        raise ValueError("`out` has elements that share memory")
    return view


def as_scalars(value: Any) -> Any:
    """Turn 0-d arrays back into NumPy scalars, since `torch.compile` does the reverse."""
    if type(value) is tuple:
        return tuple(map(as_scalars, value))
    return value[()] if type(value) is np.ndarray and not value.ndim else value


def integer_axis(axis: Any) -> int:
    """`axis` as an `int`. `1.0` and `True` must be refused here: as cache keys they equal `1`."""
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"`axis` must be an integer, not {type(axis).__name__}")
    return operator.index(axis)


def one_axis(axis: Any) -> int | None:
    return axis if axis is None or type(axis) is int else integer_axis(axis)


def flattened(x: rt.ArrayView) -> rt.ArrayView:
    """`x` with one axis, if that takes no copy; else as it is."""
    flat = x if x.ndim == 1 else reshaped(x, x.size)
    return x if flat is None else flat


def reshaped(x: rt.ArrayView, *shape: int) -> rt.ArrayView | None:
    """`x.reshape(shape)`, or `None` if that would take a copy."""
    try:
        return x.reshape(shape)
    except ValueError:
        return None
