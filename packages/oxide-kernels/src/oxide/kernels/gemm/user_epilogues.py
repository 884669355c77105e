"""Adapts a user's epilogue function to the form that kernels take."""

import inspect
from collections.abc import Callable
from typing import Any

import oxide.lang as ox
from oxide.kernels.gemm.epilogues import EpilogueOp


def as_op(epilogue: Callable[..., Any] | None) -> EpilogueOp:
    """The `epilogue` of a call. It gets the batch or group only if it needs a fourth argument."""
    if epilogue is None:
        return None
    if not callable(epilogue):
        raise TypeError(f"`epilogue` must be a function, not {type(epilogue).__name__}")
    if _needs_batch(epilogue):
        return lambda value, row, col, batch: _number(epilogue(value, row, col, batch))
    return lambda value, row, col, batch: _number(epilogue(value, row, col))


def _number(result: Any) -> Any:
    if result is None or isinstance(result, tuple | list):
        raise ox.CompileError("`epilogue` must return one number, the element of the result")
    return result


def _needs_batch(epilogue: Callable[..., Any]) -> bool:
    try:
        signature = inspect.signature(epilogue, follow_wrapped=False)
    except ValueError:  # A built-in function may have none.
        return False
    if not _binds(signature, 3):
        if not _binds(signature, 4):
            raise TypeError(
                "`epilogue` must take (value, row, col) or (value, row, col, batch),"
                f" not {signature}"
            )
        return True
    wrapped = inspect.signature(epilogue)
    if _binds(wrapped, 3) or not (_binds(wrapped, 4) and _binds(signature, 4)):
        return False
    # A decorator's wrapper may pass on what it gets, or supply the fourth argument itself.
    try:
        ox.result_type(epilogue, ox.f32, int, int)
    except ox.CompileError:
        return True
    return False


def _binds(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True
