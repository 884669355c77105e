"""The `gpu` dialect: threads, shared memory, barriers, atomics and clocks, on any back end."""

from oxide.ir.dialects.definition import (
    define,
    leading_pointer,
    leading_type,
    one_of,
    require,
    signature,
)
from oxide.ir.nodes import Op
from oxide.ir.types import (
    BF16,
    BOOL,
    CLUSTER,
    F16,
    F32,
    F64,
    GENERIC,
    GLOBAL,
    I32,
    I64,
    SHARED,
    U32,
    U64,
)

WARP_SIZE = 32
POSITIONS = ("thread_idx", "block_idx", "block_dim", "grid_dim")
ORDERS = ("relaxed", "acquire", "release", "acq_rel", "seq_cst")
SCOPES = ("block", "cluster", "device", "system")
REQUIREMENTS = (
    *("index_dims", "every_thread", "cooperative", "early_start", "grid_barrier"),
    "real_threads",
)

ATOMIC_INPUTS = {
    "load": 0,
    "compare_exchange": 2,
    **dict.fromkeys(("store", "exchange", "add", "min", "max", "and", "or", "xor"), 1),
    **dict.fromkeys(("nanmin", "nanmax", "inc", "dec"), 1),
}
_INTEGERS, _FLOATS = (I32, U32, I64, U64), (F16, BF16, F32, F64)
ATOMIC_TYPES = {
    **dict.fromkeys(ATOMIC_INPUTS, _INTEGERS + _FLOATS),
    **dict.fromkeys(("and", "or", "xor"), _INTEGERS),
    **dict.fromkeys(("nanmin", "nanmax"), _FLOATS),
    **dict.fromkeys(("inc", "dec"), (U32, U64)),
}
ATOMIC_EXTREMES = ("min", "max", "nanmin", "nanmax")


@define("gpu.position", attributes=("name", "axis"), removable=True)
def _position(op: Op) -> None:
    """One coordinate of this thread or block, or one length of the block or the grid."""
    one_of(op, "name", POSITIONS)
    one_of(op, "axis", (0, 1, 2))
    signature(op, [], [I64])


@define("gpu.logical_position")
def _logical_position(op: Op) -> None:
    """Names the logical thread that this one now runs: its global x, y and z, and its block's three
    lengths, all below 2^31. Later faults report that thread in place of the hardware's.

    The innermost `for` around it, if there is one, must run one logical thread in each iteration.
    The CPU device reports the lowest thread that faults, so there a fault ends only that iteration.
    It takes a block to run the box of `tile * block` logical threads (the kernel's attributes) at
    its place in the grid.
    """
    signature(op, [I64] * 6, [])


@define("gpu.shared", attributes=("bytes", "align"), removable=True)
def _shared(op: Op) -> None:
    """Uninitialised shared memory: the same bytes each time the operation runs. Operations with the
    same `pool` share their bytes."""
    signature(op, [], [SHARED])


@define("gpu.dynamic_shared", removable=True)
def _dynamic_shared(op: Op) -> None:
    """The shared memory that the launch asked for, and its size in bytes."""
    signature(op, [], [SHARED, I64])


@define("gpu.cluster_pointer", pure=True, traits=("cluster",))
def _cluster_pointer(op: Op) -> None:
    """Maps a shared pointer into another block of the cluster (`mapa`). The operands are the
    pointer, that block's rank, and this block's."""
    signature(op, [SHARED, I64, I64], [CLUSTER])


@define("gpu.is_convergent", removable=True)
def _is_convergent(op: Op) -> None:
    """True only if all threads of the block reach this together, faults aside. With the attribute
    `lanes`, the group is this thread's aligned group of that many threads. It is false unless the
    pass `elide_participation_checks` proves it."""
    signature(op, [], [BOOL])


@define("gpu.barrier", traits=("yields", "communicates"))
def _barrier(op: Op) -> None:
    """Waits for every thread of the block that has not exited. Given a bool, it gives the number of
    threads in which that is true. `aligned` promises that they all wait at this same operation."""
    signature(op, *(([BOOL], [I64]) if op.operands else ([], [])))


@define("gpu.ballot", traits=("yields", "communicates"))
def _ballot(op: Op) -> None:
    """Waits for every lane of the warp that has not exited, and orders their accesses. It gives the
    mask of those in which the operand is true."""
    signature(op, [BOOL], [U32])


@define("gpu.shuffle_down", attributes=("distance",), traits=("yields", "communicates"))
def _shuffle_down(op: Op) -> None:
    """Waits for every lane of the warp that has not exited, and gives the operand of the one that
    is `distance` higher. If there is no such lane, the result is unspecified."""
    signature(op, [U32], [U32])


@define("gpu.named_barriers", attributes=("count",))
def _named_barriers(op: Op) -> None:
    """Gives the first of `count` consecutive named-barrier ids, shared by all with one `pool`."""
    signature(op, [], [I64])


@define("gpu.cluster_barrier", attributes=("part",), traits=("cluster",))
def _cluster_barrier(op: Op) -> None:
    """The split cluster barrier. Only GPUs have it.

    If the thread has arrived and not yet waited, every `part` first waits, and the result says
    whether that was so. `arrive` then arrives, and `both` arrives and waits. So does
    `relaxed`, but it releases no writes.
    """
    one_of(op, "part", ("arrive", "wait", "both", "relaxed"))
    signature(op, [], [BOOL])


@define("gpu.mbarrier_wait", attributes=("scope",), traits=("needs_peers",))
def _mbarrier_wait(op: Op) -> None:
    """Waits out an mbarrier's phase of that parity. GPU only: the CPU's model has `target.wait`."""
    one_of(op, "scope", ("block", "cluster"))
    signature(op, [SHARED, U32], [])


@define("gpu.grid_barrier", removable=True)
def _grid_barrier(op: Op) -> None:
    """The address of the grid barrier's two 64-bit counters, which start each launch at zero."""
    signature(op, [], [GLOBAL])


def _ordering(op: Op) -> None:
    one_of(op, "order", ORDERS)
    one_of(op, "scope", SCOPES)


@define(
    "gpu.atomic",
    attributes=("operation", "order", "scope"),
    writes=lambda op: op.operands[: op.attributes["operation"] != "load"],
    traits=("memory",),
)
def _atomic(op: Op) -> None:
    """An atomic access. All but `store` give the old value, and `compare_exchange` compares bits.
    Float `min` and `max` propagate a NaN, and order -0.0 below 0.0; `nanmin` and `nanmax` skip a
    NaN. `inc` and `dec` count round from 0 to their operand, as PTX's do. An f32 `add` in global
    memory flushes subnormal operands and results to zero."""
    _ordering(op)
    one_of(op, "operation", list(ATOMIC_INPUTS))
    operation, pointer = op.attributes["operation"], leading_pointer(op)
    type = leading_type(op.results or op.operands[1:], "values")
    require(pointer in (GLOBAL, SHARED, CLUSTER), f"there are no atomics through {pointer}")
    require(type in ATOMIC_TYPES[operation], f"there is no atomic {operation} on {type}")
    signature(op, [pointer, *[type] * ATOMIC_INPUTS[operation]], [type] * (operation != "store"))


@define("gpu.add_ftz", pure=True)
def _add_ftz(op: Op) -> None:
    """An f32 sum that flushes subnormals to zero, as an atomic's in global memory does."""
    signature(op, [F32, F32], [F32])


@define("gpu.fence", attributes=("order", "scope"))
def _fence(op: Op) -> None:
    """Orders this thread's accesses as the threads of `scope` see them."""
    _ordering(op)
    signature(op, [], [])


@define("gpu.tensor_map", attributes=("axes", "box", "swizzle"))
def _tensor_map(op: Op) -> None:
    """A TMA descriptor, made by the launch, of the array that a parameter points to."""
    signature(op, [GLOBAL], [GENERIC])


@define("gpu.require", attributes=("what", "value"))
def _require(op: Op) -> None:
    """States something that the kernel as a whole needs; see `analysis.requirements`.
    `real_threads` stands for foreign code that could tell if threads were merged."""
    one_of(op, "what", REQUIREMENTS)
    signature(op, [], [])


CACHE_LEVELS = ("L1", "L2")
CLOCKS = ("clock64", "globaltimer")


@define("gpu.prefetch", attributes=("level",), traits=("memory",))
def _prefetch(op: Op) -> None:
    """Prefetches the cache line at a pointer. Given a size, it is a bulk prefetch to L2, and both
    address and size are multiples of 16. The CPU device ignores it."""
    is_bulk = len(op.operands) > 1
    one_of(op, "level", CACHE_LEVELS[is_bulk:])
    signature(op, [GLOBAL, *[U32] * is_bulk], [])


@define("gpu.sleep", traits=("yields",))
def _sleep(op: Op) -> None:
    """Lets other threads run: on a GPU for about its operand's nanoseconds. The CPU's has none."""
    signature(op, [U32][: len(op.operands)], [])


@define("gpu.clock", attributes=("name",), removable=True)
def _clock(op: Op) -> None:
    """The multiprocessor's cycles, or the device's nanoseconds."""
    one_of(op, "name", CLOCKS)
    signature(op, [], [I64])
