"""Where a thread is in its block and its grid."""

from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.library import array_methods
from oxide.codegen.frontend.numbers.arithmetic import add, multiply
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.numbers.kinds import INT
from oxide.codegen.frontend.values import Ownership, Scalar
from oxide.runtime.abi import MAX_THREADS


@primitive
def position(cx: Context, name: str, axis: int) -> Any:
    """One coordinate or length. A declared block makes some of them constants."""
    block = cx.options.block
    if block is not None and name == "block_dim":
        return block[axis]
    if block is not None and name == "thread_idx" and block[axis] == 1:
        return 0
    return Scalar(cx.value("gpu.position", [], ir.I64, name=name, axis=axis), weak=True)


@primitive
def flat_position(cx: Context, name: str, lengths: str) -> Any:
    """The three coordinates of `name` as one number, with x running fastest."""
    flat = 0
    for axis in (2, 1, 0):
        flat = (
            multiply(cx, flat, cx.call(position, lengths, axis)) if isinstance(flat, Scalar) else 0
        )
        flat = add(cx, flat, cx.call(position, name, axis))
    return _bounded(cx, flat, lengths, 0)


@primitive
def volume(cx: Context, lengths: str) -> Any:
    size = array_methods.size(cx, tuple(cx.call(position, lengths, axis) for axis in range(3)))
    return _bounded(cx, size, lengths, 1)


def _bounded(cx: Context, count: Any, lengths: str, extra: int) -> Any:
    """Tell the passes the limit on a whole block or grid, which those on its axes do not show."""
    limit = MAX_THREADS if lengths == "block_dim" else cx.options.max_blocks
    if limit is None or not isinstance(count, Scalar):
        return count
    operands = [count.value, ir.Constant(ir.I64, limit + extra)]
    return Scalar(cx.value("index", operands, ir.I64, axis=None, wrap=False, trusted=True), True)


@primitive
def own(cx: Context, index: Any, way: str, axis: int, axes: int, launch_dims: int) -> Any:
    """`index`, marked as unique to this thread."""
    return Scalar(to_ir(cx, index, INT), weak=True, owned=Ownership(way, axis, axes, launch_dims))
