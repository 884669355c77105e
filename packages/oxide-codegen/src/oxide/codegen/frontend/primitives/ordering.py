"""What orders threads: barriers, atomics and fences."""

from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.numbers.kinds import BOOL, Kind
from oxide.codegen.frontend.permissions import require_writable, whole_array
from oxide.codegen.frontend.values import Array, Provenance, Scalar, is_constant
from oxide.ir.dialects import gpu
from oxide.runtime.abi.fault_record import CLAIM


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
    """The words that the launch provides for the grid's barrier, as an array."""
    cx.emit("gpu.require", what="grid_barrier", value=True)
    pointer, words = Scalar(cx.value("gpu.grid_barrier", [], ir.GLOBAL)), CLAIM["grid_barrier"]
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
    allowed = [t for t in gpu.ATOMIC_TYPES if t.is_integer or operation not in gpu.INTEGER_ATOMICS]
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
