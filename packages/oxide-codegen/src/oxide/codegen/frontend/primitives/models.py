"""What the CPU's models of hardware features are built from: per-block state, and waiting."""

import math
from dataclasses import replace
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import INT, Kind
from oxide.codegen.frontend.library import scalars
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.values import Array, Provenance, Scalar

_U32 = Kind(ir.U32)


@primitive
def model_state(cx: Context, name: str | None, shape: tuple[int, ...], dtype: Any) -> Any:
    """An array that starts as zeros in each block: one for each `name`, or else each call site."""
    dtype = scalars.dtype_of(cx, dtype)
    pointer = cx.value(
        "target.state", [], ir.GENERIC, name=name, bytes=math.prod(shape) * dtype.itemsize
    )
    strides = arrays.contiguous_strides(cx, shape, dtype.itemsize)
    provenance = Provenance(name or "a model's state", "mut", -1)
    return Array(Scalar(pointer), dtype, shape, strides, provenance, dtype.alignment)


@primitive
def shared_at(cx: Context, at: Any, dtype: Any) -> Any:
    """A 0-d view of the element at an address in shared memory."""
    dtype = scalars.dtype_of(cx, dtype)
    pointer = cx.value("target.shared_pointer", [to_ir(cx, at, INT)], ir.SHARED)
    return Array(
        Scalar(pointer), dtype, (), (), Provenance("shared memory", "mut", -1), dtype.alignment
    )


@primitive
def wait_while(cx: Context, word: Any, value: Any) -> None:
    """Let other threads run for as long as the first 32 bits of the array `word` are `value`."""
    cx.emit("target.wait", [word.pointer.value, to_ir(cx, value, _U32, "wrap")])


@primitive
def rendezvous(cx: Context, mask: Any, value: Any, lane: Any) -> Any:
    """Wait for the lanes in `mask`. Gives the `value` of `lane`, and the ballot of the values."""
    operands = [to_ir(cx, number, _U32, "wrap") for number in (mask, value, lane)]
    return tuple(map(Scalar, cx.emit("target.rendezvous", operands, [ir.U32, ir.U32]).results))


@primitive
def in_other_block(cx: Context, array: Any, distance: Any) -> Any:
    """Shared memory or model state of the block that is `distance` further on in the cluster."""
    operands = [array.pointer.value, to_ir(cx, distance, INT)]
    return replace(
        array, pointer=Scalar(cx.value("target.other_block", operands, array.pointer.type))
    )
