"""Threads: their positions and convergence, and the barriers, atomics and fences among them."""

from dataclasses import replace
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import BOOL, INT, Kind
from oxide.codegen.frontend.library import array_methods
from oxide.codegen.frontend.numbers.arithmetic import add, multiply
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.permissions import require_writable, whole_array
from oxide.codegen.frontend.primitives.memory import allocate_shared
from oxide.codegen.frontend.values import Array, Ownership, Provenance, Scalar, is_constant
from oxide.ir.dialects import gpu
from oxide.runtime.abi import MAX_THREADS
from oxide.runtime.abi.fault_record import FAULT_FLAG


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
    """Tell range analysis a whole block's or grid's limit, which those of its axes do not imply."""
    limit = MAX_THREADS if lengths == "block_dim" else cx.options.max_blocks
    if limit is None or not isinstance(count, Scalar):
        return count
    operands = [count.value, ir.Constant(ir.I64, limit + extra)]
    return Scalar(cx.value("index", operands, ir.I64, axis=None, wrap=False, trusted=True), True)


@primitive
def own(cx: Context, index: Any, group_kind: str, axis: int, axes: int, launch_dims: int) -> Any:
    """`index`, marked as owned by this thread, so that it may index a `Disjoint`."""
    return Scalar(
        to_ir(cx, index, INT), weak=True, owned=Ownership(group_kind, axis, axes, launch_dims)
    )


@primitive
def is_convergent(cx: Context, /, **lanes: int) -> Any:
    """True only if the compiler can prove that all threads of the block reach this call together,
    or with `lanes`, all those of this thread's aligned group of that many."""
    if cx.options.is_exported:
        return False
    return Scalar(cx.value("gpu.is_convergent", [], ir.BOOL, **lanes), weak=True)


@primitive
def assume_uniform(cx: Context, number: Any, lanes: int) -> Any:
    """Promise that `number`, just computed, is uniform in each aligned group of `lanes` threads."""
    if isinstance(number, Scalar):
        for op in cx.builder.region.ops[-1:]:
            if number.value in op.results:
                op.attributes["uniform_across"] = lanes
    return number


@primitive
def call_site_id(cx: Context) -> Any:
    """A u32 that identifies this call site. Each inlined or unrolled copy gets its own."""
    cx.site_ids.append(number := ir.Constant(ir.U32, len(cx.site_ids) + 1))
    return Scalar(number)


@primitive
def aligned_barrier(cx: Context) -> None:
    """An `.aligned` block barrier, which is valid only where `is_convergent()`."""
    cx.emit("gpu.barrier", aligned=True)


@primitive
def pooled_shared(cx: Context, pool: str, shape: Any, dtype: Any) -> Any:
    """A shared array that all calls with the same `pool` share."""
    array = cx.call(allocate_shared, shape, dtype)
    cx.builder.region.ops[-1].attributes["pool"] = pool
    return array


@primitive
def named_barriers(cx: Context, /, count: int, **pool: str) -> Any:
    """The first of `count` named-barrier ids, which are this call's own or else its `pool`'s."""
    return Scalar(cx.value("gpu.named_barriers", [], ir.I64, count=count, **pool), weak=True)


@primitive
def cluster_barrier(cx: Context, part: str) -> Any:
    return Scalar(cx.value("gpu.cluster_barrier", [], ir.BOOL, part=part), weak=True)


@primitive
def map_to_cluster(cx: Context, array: Any, rank: Any, own_rank: Any) -> Any:
    """A shared array's counterpart in the block of that `rank`, which must exist."""
    array = whole_array(cx, array)
    operands = [array.pointer.value, to_ir(cx, rank, INT), to_ir(cx, own_rank, INT)]
    return replace(array, pointer=Scalar(cx.value("gpu.cluster_pointer", operands, ir.CLUSTER)))


def _one_of(cx: Context, what: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        shown = repr(value) if is_constant(value) else "a run-time value"
        raise cx.error(f"{what} must be one of {', '.join(choices)}, not {shown}")
    return value


@primitive
def barrier(cx: Context, vote: Any = None) -> Any:
    """Wait for the block. Given a vote, count the threads for which it is true."""
    if vote is None:
        cx.emit("gpu.barrier")
        return None
    return Scalar(cx.value("gpu.barrier", [to_ir(cx, cx.truth(vote), BOOL)], ir.I64), weak=True)


@primitive
def mbarrier_wait(cx: Context, barrier: Array, parity: Any, scope: str) -> None:
    operands = [barrier.pointer.value, to_ir(cx, parity, Kind(ir.U32))]
    cx.emit("gpu.mbarrier_wait", operands, scope=scope)


@primitive
def grid_barrier(cx: Context) -> Any:
    """The grid barrier's two counters, which the launch provides, as an array."""
    cx.emit("gpu.require", what="grid_barrier", value=True)
    pointer, words = Scalar(cx.value("gpu.grid_barrier", [], ir.GLOBAL)), FAULT_FLAG["grid_barrier"]
    provenance, size = Provenance("the grid's barrier", "mut", -1), words.base.itemsize
    return Array(pointer, words.base, words.shape, (size,), provenance, size)


@primitive
def atomic(
    cx: Context, operation: str, array: Any, index: Any, *values: Any, order: Any, scope: Any
) -> Any:
    array = whole_array(cx, array)
    if operation != "load":
        require_writable(cx, array)
    element, type = arrays.view(cx, array, index)[0], arrays.element_type(cx, array)
    if not type.is_float:
        operation = operation.removeprefix("nan")
    allowed = gpu.ATOMIC_TYPES[operation]
    if type not in allowed:
        raise cx.error(f"atomic {operation} works on {', '.join(map(str, allowed))}, not {type}")
    if element.align < type.size:
        raise cx.error(f"an atomic needs its {type} to be aligned to {type.size} bytes")
    if element.shape or element.pointer.type in (ir.LOCAL, ir.CONSTANT):
        raise cx.error("an atomic works on one element of an argument or of a shared array")
    excluded = {"load": ("release", "acq_rel"), "store": ("acquire", "acq_rel")}.get(operation, ())
    orders = tuple(choice for choice in gpu.ORDERS if choice not in excluded)
    op = cx.emit(
        "gpu.atomic",
        [element.pointer.value, *(arrays.stored(cx, array, value) for value in values)],
        [type] * (operation != "store"),
        operation=operation,
        order=_one_of(cx, f"the order of an atomic {operation}", order, orders),
        scope=_scope(cx, scope),
    )
    return Scalar(op.result) if op.results else None


@primitive
def fence(cx: Context, order: Any, scope: Any) -> None:
    cx.emit(
        "gpu.fence",
        order=_one_of(cx, "a fence's order", order, gpu.ORDERS[1:]),
        scope=_scope(cx, scope),
    )


def _scope(cx: Context, scope: Any) -> str:
    has_clusters = "cluster" in cx.target.architecture.features
    scopes = tuple(choice for choice in gpu.SCOPES if has_clusters or choice != "cluster")
    return _one_of(cx, f"the scope on {cx.target.architecture.name}", scope, scopes)
