"""Cache hints, prefetching, sleep and clocks."""

import contextlib
from dataclasses import replace
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context, PathEnded
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import Kind
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.permissions import any_array
from oxide.codegen.frontend.values import Array, Scalar


def _words(cx: Context, *numbers: Any) -> list[ir.Value]:
    return [to_ir(cx, number, Kind(ir.U32), "wrap") for number in numbers]


@primitive
def with_cache(cx: Context, array: Any, cache: tuple[str, str, str]) -> Any:
    """The same array, even an unindexed `Disjoint`, whose accesses carry the hint `cache`."""
    provenance = any_array(cx, array).provenance._replace(cache=cache)
    return replace(array, provenance=provenance)


@primitive
def read_only(cx: Context, array: Any) -> Any:
    """The same memory, even that of a `Disjoint`, as an array that cannot be written."""
    provenance = any_array(cx, array).provenance._replace(access="read")
    return replace(array, provenance=provenance)


@primitive
def start_prefetch(cx: Context, first: Array, level: str, *nbytes: Any) -> None:
    cx.emit("gpu.prefetch", [first.pointer.value, *_words(cx, *nbytes)], level=level)


@primitive
def sleep(cx: Context, *nanoseconds: Any) -> None:
    cx.emit("gpu.sleep", _words(cx, *nanoseconds))


@primitive
def read_clock(cx: Context, name: str) -> Any:
    return Scalar(cx.value("gpu.clock", [], ir.I64, name=name), weak=True)


@primitive
def arrays_read(cx: Context, function: Any, *args: Any) -> tuple[Array, ...]:
    """Inline the call, see which arguments of the kernel it reads, and roll it back."""
    start = cx.checkpoint()
    with contextlib.suppress(PathEnded):
        cx.call(function, *args)
    call = ir.Kernel(cx.kernel.name, parameters=cx.kernel.parameters)
    call.body.ops = start.region.ops[start.ops :]
    cx.restore(start)
    read = ir.analysis.read_parameters(call)
    return tuple(cx.call(read_only, array) for at, array in cx.arrays.items() if at in read)
