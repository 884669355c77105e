"""The interface through which the CPU model of a hardware feature describes itself to the checker.

In a kernel that is not being checked, all of these compile to nothing. Loads, stores, atomics,
fences and block barriers need no hook, because the lowering instruments them.
"""

# ruff: noqa: F401
import importlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.values import Scalar

if TYPE_CHECKING:
    from oxide.codegen.checker.tracking.async_ops import (
        arrived_at_mbarrier,
        begin_async_in_group,
        begin_async_on_mbarrier,
        committed_group,
        completed_mbarrier_phase,
        cp_async_arrived,
        end_async,
        fenced_proxy,
        needs_own_block,
        read_registers,
        registers_in_use,
        waited_at_mbarrier,
        waited_for_groups,
    )
    from oxide.codegen.checker.tracking.barriers import (
        CLUSTER_BARRIER,
        completed_barrier,
        exchanged_with,
        exchanged_with_lanes,
        left_barrier,
        reached_grid_barrier,
        synced_with,
        synced_with_cluster,
        synced_with_lanes,
        warp_arrived,
    )
    from oxide.runtime.abi.checking import Channel
else:

    def __getattr__(name: str) -> object:
        """Only CPU models call the tracker, so a process that uses a GPU never imports it."""
        for home in ("async_ops", "barriers") if not name.startswith("_") else ():
            names = vars(importlib.import_module(f"{__package__}.tracking.{home}"))
            if name in names:
                return globals().setdefault(name, names[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@primitive
def is_checking(cx: Context) -> bool:
    """Whether the kernel is being compiled for the checker."""
    return cx.target.is_checked


@primitive
def iteration_hash(cx: Context) -> Any:
    """A hash that two threads share only if they are here in the same iteration of every loop."""
    if not cx.target.is_checked:
        return 0
    from oxide.codegen.checker.iterations import ITERATION_HASH

    return Scalar(
        cx.value("target.call", [], ir.I64, routine=ITERATION_HASH, from_kernel=True), weak=True
    )


@primitive
def unwatched(cx: Context, array: Any) -> Any:
    """A view of `array` whose accesses the checker ignores, for a model's own bookkeeping."""
    if not cx.target.is_checked:
        return array
    pointer = cx.value("target.unwatched", [array.pointer.value], ir.GENERIC)
    return replace(array, pointer=Scalar(pointer))


@primitive
def touch(cx: Context, element: Any, writes: bool = False) -> None:
    """Record a read or a write of `element`, a 0-d view of shared memory, without making one."""
    if cx.target.is_checked:
        size = element.dtype.itemsize
        cx.emit("target.touch", [element.pointer.value], bytes=size, align=size, writes=writes)
