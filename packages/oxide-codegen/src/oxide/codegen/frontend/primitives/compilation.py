"""What a kernel is compiled for, and what it requires."""

from typing import Any

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data.indices import exact_position
from oxide.codegen.frontend.data.text import as_text
from oxide.codegen.frontend.faults import check
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.values import is_constant


@primitive
def compiling_for(cx: Context) -> Any:
    """The `Target`."""
    return cx.target


@primitive
def declared_block(cx: Context) -> Any:
    return cx.options.block


@primitive
def declared_cluster(cx: Context) -> Any:
    """The declared cluster shape, or else one block. The launch must then have that shape."""
    cx.cluster = cx.options.cluster or (1, 1, 1)
    return cx.cluster


@primitive
def constant(cx: Context, value: Any) -> bool:
    """Whether `value` is known at compile time."""
    if cx.options.is_interpreted and cx.location is not None:
        cx.constant_tests[cx.location] = is_constant(value)
    return is_constant(value)


@primitive
def require(cx: Context, what: str, value: Any = True) -> None:
    cx.emit("gpu.require", what=what, value=value)


@primitive
def as_position(cx: Context, number: Any) -> Any:
    """An `int` that raises `OverflowError`, as an index does, if it was computed with overflow."""
    return exact_position(cx, number, "a position")


@primitive
def expect(cx: Context, condition: Any, exception: type[BaseException], message: Any) -> None:
    """Like `assert`, with any exception. The thread keeps running if others depend on that."""
    text = as_text(message)
    check(cx, cx.truth(condition), exception, text.template, text.values)
