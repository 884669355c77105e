"""What groups of threads need of the compiler: scratch memory, barriers, each other's memory."""

from dataclasses import replace
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.numbers.kinds import INT
from oxide.codegen.frontend.permissions import whole_array
from oxide.codegen.frontend.primitives.memory import allocate_shared
from oxide.codegen.frontend.values import Scalar


@primitive
def is_whole(cx: Context, /, **lanes: int) -> Any:
    """True only if the compiler can prove that no thread of the block misses this place, or none
    of this thread's run of `lanes`."""
    if cx.options.is_exported:
        return False
    return Scalar(cx.value("gpu.is_whole", [], ir.BOOL, **lanes), weak=True)


@primitive
def alike(cx: Context, number: Any, lanes: int) -> Any:
    """A `number` that was just computed, and is the same in each aligned run of `lanes` threads."""
    if isinstance(number, Scalar):
        for op in cx.builder.region.ops[-1:]:
            if number.value in op.results:
                op.attributes["alike"] = lanes
    return number


@primitive
def call_number(cx: Context) -> int:
    """A constant that no other place in the kernel gets, even one in another copy of this code."""
    cx.numbered_calls += 1
    return cx.numbered_calls


@primitive
def aligned_barrier(cx: Context) -> None:
    """A block's barrier, for where `is_whole`."""
    cx.emit("gpu.barrier", aligned=True)


@primitive
def pooled_shared(cx: Context, pool: str, shape: Any, dtype: Any) -> Any:
    """A shared array whose bytes are the same wherever `pool` is."""
    array = cx.call(allocate_shared, shape, dtype)
    cx.builder.region.ops[-1].attributes["pool"] = pool
    return array


@primitive
def named_barriers(cx: Context, /, count: int, **pool: str) -> Any:
    """The first of `count` numbers of hardware barriers: this call's own, or else its `pool`'s."""
    return Scalar(cx.value("gpu.named_barriers", [], ir.I64, count=count, **pool), weak=True)


@primitive
def cluster_barrier(cx: Context, part: str) -> Any:
    return Scalar(cx.value("gpu.cluster_barrier", [], ir.BOOL, part=part), weak=True)


@primitive
def in_cluster(cx: Context, array: Any, rank: Any, own_rank: Any) -> Any:
    """A shared array's counterpart in the block of that `rank`, which must exist."""
    array = whole_array(cx, array)
    operands = [array.pointer.value, to_ir(cx, rank, INT), to_ir(cx, own_rank, INT)]
    return replace(array, pointer=Scalar(cx.value("gpu.cluster_pointer", operands, ir.CLUSTER)))
