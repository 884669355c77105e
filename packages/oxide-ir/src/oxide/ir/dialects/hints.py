"""The part of the `gpu` dialect that bears only on time: prefetching, sleep and clocks."""

from oxide.ir.dialects.definition import define, one_of, signature
from oxide.ir.nodes import Op
from oxide.ir.types import GLOBAL, I64, U32

CACHE_LEVELS = ("L1", "L2")
CLOCKS = ("clock64", "globaltimer")


@define("gpu.prefetch", attributes=("level",))
def _prefetch(op: Op) -> None:
    """Starts to fetch the cache line at a pointer. Given a size, it fetches that many bytes to L2,
    and both are multiples of 16. Only GPUs have it."""
    is_bulk = len(op.operands) > 1
    one_of(op, "level", CACHE_LEVELS[is_bulk:])
    signature(op, [GLOBAL, *[U32] * is_bulk], [])


@define("gpu.sleep")
def _sleep(op: Op) -> None:
    """Lets other threads run: on a GPU for about the operand's nanoseconds. The CPU's has none."""
    signature(op, [U32][: len(op.operands)], [])


@define("gpu.clock", attributes=("name",), removable=True)
def _clock(op: Op) -> None:
    """The multiprocessor's cycles, or the device's nanoseconds."""
    one_of(op, "name", CLOCKS)
    signature(op, [], [I64])
