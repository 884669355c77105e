"""Copies of contiguous 1-d arrays, which need no tensor map.

Each raises `ValueError` unless both arrays are equally long and contiguous, and their addresses and
size are multiples of 16 bytes.
"""

from collections.abc import Callable
from typing import Any

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import primitives
from oxide.codegen.frontend.primitives import asm
from oxide.lang.dtypes import Integer, low_word
from oxide.lang.groups.cluster import cluster
from oxide.lang.hardware import target
from oxide.lang.mbarrier import MBarrier, has_block, require_one
from oxide.lang.tma.completion import LEAVING, Multicast, arriving, ranks_in, receivers
from oxide.lang.tma.reductions import Reduction, reduction_for
from oxide.runtime.abi.swizzling import CHUNK_BYTES

_NAMES = {"global": "argument", "shared": "shared array"}


def _measure(destination: Any, source: Any, to: str, origin: str) -> tuple[int, bool]:
    """The bytes to copy, and whether the hardware can. The thread goes on if it cannot."""
    target.require("tma")
    if (
        (primitives.memory_space(destination), primitives.memory_space(source)) != (to, origin)
        or (destination.ndim, source.ndim) != (1, 1)
        or destination.dtype != source.dtype
    ):
        raise CompileError(
            f"this copies from a 1-d {_NAMES[origin]} to a 1-d {_NAMES[to]} of its dtype"
        )
    nbytes = len(destination) * source.itemsize
    bits = primitives.address(destination) | primitives.address(source) | nbytes
    is_valid = (len(source) == len(destination)) & (bits % CHUNK_BYTES == 0)
    is_valid &= (source.strides[0] == source.itemsize) & (destination.strides[0] == source.itemsize)
    primitives.expect(
        is_valid,
        ValueError,
        "a bulk copy needs equally long, contiguous runs of whole, aligned 16-byte chunks",
    )
    return nbytes, is_valid


def _model_arrival(destination: Any, source: Any, barrier: MBarrier, rank: int) -> None:
    barrier, destination = barrier._in_block(rank), cluster._in_block(destination, rank)
    barrier._begin_copy()
    if primitives.memory_space(source) == "shared":
        hooks.needs_own_block()
    for at in range(len(source)):
        destination[at] = source[at]
    barrier._end_copy(len(source) * source.itemsize)


def load_run(
    destination: Any, source: Any, barrier: MBarrier, *, multicast: Multicast = False
) -> None:
    """Start to copy a run of an argument to shared memory, with `barrier` and `multicast` as in
    `load`."""
    require_one(barrier)
    nbytes, is_valid = _measure(destination, source, "shared", "global")
    mask = receivers(multicast)
    operands = destination, source, low_word(nbytes), barrier._memory
    if not is_valid:
        barrier._give_up(nbytes)
    elif not nbytes:
        # No phase would wait for an empty copy, so it could outlive its block.
        return
    elif not target.is_gpu:
        for rank in ranks_in(mask):
            _model_arrival(destination, source, barrier, rank)
    elif mask is None:
        asm(f"cp.async.bulk.{arriving(mask)} [$0], [$1], $2, [$3];", *operands)
    else:
        asm(f"cp.async.bulk.{arriving(mask)} [$0], [$1], $2, [$3], $4;", *operands, mask)


def send_run(destination: Any, source: Any, barrier: MBarrier, block: Integer) -> None:
    """Start to copy a run of this block's shared memory to another block of the cluster.

    It lands in that block's `destination`, and counts at its `barrier`. Neither block may end, nor
    the source change, before that phase has. Raises `IndexError` if there is no such `block`, and
    `ValueError` if it is this one.
    """
    require_one(barrier)
    nbytes, is_valid = _measure(destination, source, "shared", "shared")
    exists, block = has_block(block), range(cluster.blocks)[block]
    is_other = block != cluster.block_rank
    primitives.expect(is_other, ValueError, f"block {block} cannot send a run to itself")
    if not is_valid & exists & is_other & (nbytes > 0):
        return
    if target.is_gpu:
        asm(
            "{ .reg .b32 there, its_barrier; mapa.shared::cluster.u32 there, $0, $4;"
            " mapa.shared::cluster.u32 its_barrier, $3, $4;"
            " cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
            " [there], [$1], $2, [its_barrier]; }",
            *(destination, source, low_word(nbytes), barrier._memory, low_word(block)),
        )
    else:
        _model_arrival(destination, source, barrier, block)


def store_run(destination: Any, source: Any) -> None:
    """Start to copy a run of shared memory to an argument. Follow it as a `store` is followed."""
    _write(destination, source, None)


def reduce_run(op: Callable[[Any, Any], Any], destination: Any, source: Any) -> None:
    """As `store_run`, but combining the elements as `reduce` does. It can also add i64 and f64."""
    _write(destination, source, reduction_for(op, source.dtype, is_run=True))


def _write(destination: Any, source: Any, reduction: Reduction | None) -> None:
    nbytes, is_valid = _measure(destination, source, "global", "shared")
    if not is_valid:
        return
    if target.is_gpu:
        name = f"cp.async.bulk.{LEAVING}"
        if reduction is not None:
            name = f"cp.reduce.async.bulk.{LEAVING}.{reduction.spelled_for(source.dtype)}"
        asm(f"{name} [$0], [$1], $2;", destination, source, low_word(nbytes), writes=(0,))
        return
    hooks.act_until_group(hooks.Channel.TMA_STORE, 0)
    for at in range(len(source)):
        if reduction is None:
            destination[at] = source[at]
        else:
            reduction.model(destination, at, source[at])
    hooks.act_as_thread()
