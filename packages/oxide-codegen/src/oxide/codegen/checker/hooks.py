"""What a hardware feature's model tells the checker. In any other kernel these do nothing.

Loads, stores, atomics, fences and block barriers need no call: the lowering adds theirs.
"""

from dataclasses import replace
from typing import Any

from oxide import ir
from oxide.codegen.checker.iterations import ASKING
from oxide.codegen.checker.tracking.async_ops import (
    act_as_thread,
    act_until_group,
    act_until_phase,
    arrived_at,
    committed,
    copies_count_at,
    ended_phase,
    fenced_proxy,
    needs_own_block,
    read_registers,
    registers_in_use,
    waited_at,
    waited_for_groups,
)
from oxide.codegen.checker.tracking.barriers import (
    CLUSTER_BARRIER,
    exchanged_with,
    exchanged_with_lanes,
    left_barrier,
    opened_barrier,
    reached_grid_barrier,
    synced_with,
    synced_with_cluster,
    synced_with_lanes,
    warp_arrived,
)
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.values import Scalar
from oxide.runtime.abi.checking import Channel


@primitive
def is_checking(cx: Context) -> bool:
    """Whether the kernel is being compiled for the checker."""
    return cx.target.is_checked


@primitive
def current_pass(cx: Context) -> Any:
    """An `int` that differs for threads that are here in different passes of a loop."""
    if not cx.target.is_checked:
        return 0
    return Scalar(cx.value("target.call", [], ir.I64, routine=ASKING, from_kernel=True), weak=True)


@primitive
def unwatched(cx: Context, array: Any) -> Any:
    """The same memory, for a model to use without the checker seeing it."""
    if not cx.target.is_checked:
        return array
    pointer = cx.value("target.unwatched", [array.pointer.value], ir.GENERIC)
    return replace(array, pointer=Scalar(pointer))


@primitive
def touch(cx: Context, element: Any, writes: bool = False) -> None:
    """Count as a read or a write of a 0-d view of shared memory."""
    if cx.target.is_checked:
        size = element.dtype.itemsize
        cx.emit("target.touch", [element.pointer.value], bytes=size, align=size, writes=writes)


__all__ = [
    "CLUSTER_BARRIER",
    "Channel",
    "act_as_thread",
    "act_until_group",
    "act_until_phase",
    "arrived_at",
    "committed",
    "copies_count_at",
    "current_pass",
    "ended_phase",
    "exchanged_with",
    "exchanged_with_lanes",
    "fenced_proxy",
    "is_checking",
    "left_barrier",
    "needs_own_block",
    "opened_barrier",
    "reached_grid_barrier",
    "read_registers",
    "registers_in_use",
    "synced_with",
    "synced_with_cluster",
    "synced_with_lanes",
    "touch",
    "unwatched",
    "waited_at",
    "waited_for_groups",
    "warp_arrived",
]
