"""Bulk copies (`cp.async.bulk`), and the multicast, completion and reductions of all TMA copies.

A copy into shared memory completes at an mbarrier, and one into global memory in a commit group. A
bulk copy needs no tensor map. It raises `ValueError` unless its two 1-d arrays are equally long and
contiguous, and their addresses and size are multiples of 16 bytes.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import primitives
from oxide.codegen.frontend.primitives import asm, compiling_for, constant
from oxide.lang import atomic
from oxide.lang.dtypes import Integer, i64, low_word, u16
from oxide.lang.groups.cluster import cluster
from oxide.lang.hardware import target
from oxide.lang.inline_ptx import pending_count
from oxide.lang.mbarrier import MBarrier, has_block, require_one
from oxide.runtime.abi.architectures import CHUNK_BYTES

STORE_QUALIFIERS = "global.shared::cta.bulk_group"
_FIRST_WITH_PTX_8_6 = (10, 0)

Multicast = bool | Sequence[int]


def bulk_asm(template: str, *operands: Any, writes: tuple[int, ...] = ()) -> None:
    """An instruction of the `cp.async.bulk` family."""
    asm(template, *operands, writes=writes, traits=("bulk_copy",))


def multicast_mask(multicast: Multicast) -> u16 | None:
    """A bit for each block that a load fills, or `None` if that is just this one."""
    if isinstance(multicast, bool):
        if not constant(multicast):
            raise CompileError("`multicast` must be a constant, or the ranks of some blocks")
        return u16((1 << cluster.blocks) - 1) if multicast and cluster.blocks > 1 else None
    if not len(multicast):
        raise CompileError("`multicast` needs the rank of at least one block")
    mask = 0
    for rank in multicast:
        mask |= 1 << range(cluster.blocks)[rank]
    return u16(i64(mask)) if cluster.blocks > 1 else None


def load_qualifiers(mask: u16 | None) -> str:
    """The qualifiers of a load into the blocks that `multicast_mask` gave."""
    if mask is not None:
        return "shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
    # On sm_120 a load to `shared::cluster` calls a driver routine, which takes much memory.
    # `shared::cta` needs PTX 8.6, which an H100's driver may lack but a later chip's has.
    is_own = compiling_for().architecture.capability >= _FIRST_WITH_PTX_8_6
    return f"shared::{'cta' if is_own else 'cluster'}.global.mbarrier::complete_tx::bytes"


def ranks_in(mask: u16 | None) -> Iterator[int]:
    """For a model: the blocks that `multicast_mask` gave."""
    for rank in range(cluster.blocks):
        if rank == cluster.block_rank if mask is None else int(mask) >> rank & 1:
            yield rank


def commit() -> None:
    """Close a commit group: this thread's stores and reductions since the last one."""
    target.require("tma")
    if target.is_gpu:
        bulk_asm("cp.async.bulk.commit_group;")
    else:
        hooks.committed_group(hooks.Channel.TMA_STORE)


def wait(pending: int = 0, *, only_reads: bool = False) -> None:
    """Wait until at most `pending` of this thread's commit groups are unfinished.

    With `only_reads`, a group is finished once its shared memory has been read, and may be reused.
    """
    target.require("tma")
    pending = pending_count(pending)
    if not constant(only_reads):
        raise CompileError("`only_reads` must be a constant")
    if target.is_gpu:
        bulk_asm(f"cp.async.bulk.wait_group{'.read' if only_reads else ''} {pending};")
    else:
        hooks.waited_for_groups(hooks.Channel.TMA_STORE, 0, pending, only_reads)


_BITWISE = ("int32", "uint32", "uint64")
_ORDERED = ("int32", "uint32", "int64", "uint64", "float16", "bfloat16")


@dataclass(frozen=True)
class Reduction:
    """Each element is updated as a relaxed atomic of the device's scope would update it."""

    mnemonic: str
    model: Callable[..., Any]
    dtypes: tuple[str, ...]
    bulk_dtypes: tuple[str, ...] = ()
    """The dtypes that only a bulk copy takes. With a tensor map, they are illegal."""

    def typed_mnemonic(self, dtype: np.dtype[Any]) -> str:
        """The operation and its type, for a copy that has no tensor map to give the type."""
        bits = 8 * dtype.itemsize
        if self.mnemonic in ("and", "or", "xor"):
            return f"{self.mnemonic}.b{bits}"
        if dtype.kind in "iu":
            is_signed = dtype.kind == "i" and self.mnemonic != "add"
            return f"{self.mnemonic}.{'s' if is_signed else 'u'}{bits}"
        exact = ".noftz" if self.mnemonic == "add" and bits == 16 else ""
        return f"{self.mnemonic}{exact}.{'bf' if dtype.name == 'bfloat16' else 'f'}{bits}"


def _skipping_nans(keep: Callable[..., Any]) -> Callable[..., None]:
    def model(array: Any, index: Any, value: Any) -> None:
        if value == value:
            if (old := atomic.load(array, index)) != old:
                atomic.compare_exchange(array, index, old, value)
            keep(array, index, value)

    return model


_ADDED = (*_BITWISE, "float16", "bfloat16", "float32")
_REDUCTIONS = (
    (operator.add, Reduction("add", atomic.add, _ADDED, ("int64", "float64"))),
    (min, Reduction("min", _skipping_nans(atomic.min), _ORDERED)),
    (max, Reduction("max", _skipping_nans(atomic.max), _ORDERED)),
    (operator.and_, Reduction("and", atomic.and_, _BITWISE, ("int64",))),
    (operator.or_, Reduction("or", atomic.or_, _BITWISE, ("int64",))),
    (operator.xor, Reduction("xor", atomic.xor, _BITWISE, ("int64",))),
)


def reduction_for(op: Any, dtype: np.dtype[Any], is_bulk: bool = False) -> Reduction:
    for function, reduction in _REDUCTIONS:
        if op is function:
            dtypes = reduction.dtypes + (reduction.bulk_dtypes if is_bulk else ())
            if dtype.name not in dtypes:
                raise CompileError(
                    f"TMA's {reduction.mnemonic} works on {', '.join(dtypes)}, not on {dtype}"
                )
            return reduction
    raise CompileError("TMA reduces with `min`, `max`, or `operator`'s add, and_, or_ and xor")


_NAMES = {"global": "argument", "shared": "shared array"}


def _check_bulk_copy(destination: Any, source: Any, to: str, origin: str) -> tuple[int, bool]:
    """The bytes to copy, and whether the copy is valid. If not, the thread faults but runs on."""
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
        "a bulk copy needs equally long, contiguous arrays of whole, aligned 16-byte chunks",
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
    """Start a bulk copy from global to shared memory, with `load`'s `barrier` and `multicast`."""
    require_one(barrier)
    nbytes, is_valid = _check_bulk_copy(destination, source, "shared", "global")
    mask = multicast_mask(multicast)
    operands = destination, source, low_word(nbytes), barrier._memory
    if not is_valid:
        barrier._cancel_copy(nbytes)
    elif not nbytes:
        # No phase would wait for an empty copy, so it could outlive its block.
        return
    elif not target.is_gpu:
        for rank in ranks_in(mask):
            _model_arrival(destination, source, barrier, rank)
    elif mask is None:
        bulk_asm(f"cp.async.bulk.{load_qualifiers(mask)} [$0], [$1], $2, [$3];", *operands)
    else:
        bulk_asm(
            f"cp.async.bulk.{load_qualifiers(mask)} [$0], [$1], $2, [$3], $4;", *operands, mask
        )


def send_run(destination: Any, source: Any, barrier: MBarrier, block: Integer) -> None:
    """Start a bulk copy from this block's shared memory to another block of the cluster.

    It lands in that block's `destination`, and completes at that block's `barrier`. Neither block
    may exit, nor the source change, before that phase is complete. Raises `IndexError` if there is
    no such `block`, and `ValueError` if it is this one.
    """
    require_one(barrier)
    nbytes, is_valid = _check_bulk_copy(destination, source, "shared", "shared")
    exists, block = has_block(block), range(cluster.blocks)[block]
    is_other = block != cluster.block_rank
    primitives.expect(is_other, ValueError, f"block {block} cannot send a copy to itself")
    if not is_valid & exists & is_other & (nbytes > 0):
        return
    if target.is_gpu:
        bulk_asm(
            "{ .reg .b32 there, its_barrier; mapa.shared::cluster.u32 there, $0, $4;"
            " mapa.shared::cluster.u32 its_barrier, $3, $4;"
            " cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
            " [there], [$1], $2, [its_barrier]; }",
            *(destination, source, low_word(nbytes), barrier._memory, low_word(block)),
        )
    else:
        _model_arrival(destination, source, barrier, block)


def store_run(destination: Any, source: Any) -> None:
    """Start a bulk copy from shared to global memory. Follow it with `commit` and `wait`."""
    _write(destination, source, None)


def reduce_run(op: Callable[[Any, Any], Any], destination: Any, source: Any) -> None:
    """As `store_run`, but combining the elements as `reduce` does. It can also add i64 and f64."""
    _write(destination, source, reduction_for(op, source.dtype, is_bulk=True))


def _write(destination: Any, source: Any, reduction: Reduction | None) -> None:
    nbytes, is_valid = _check_bulk_copy(destination, source, "global", "shared")
    if not is_valid:
        return
    if target.is_gpu:
        name = f"cp.async.bulk.{STORE_QUALIFIERS}"
        if reduction is not None:
            name = (
                f"cp.reduce.async.bulk.{STORE_QUALIFIERS}.{reduction.typed_mnemonic(source.dtype)}"
            )
        bulk_asm(f"{name} [$0], [$1], $2;", destination, source, low_word(nbytes), writes=(0,))
        return
    hooks.begin_async_in_group(hooks.Channel.TMA_STORE, 0)
    for at in range(len(source)):
        if reduction is None:
            destination[at] = source[at]
        else:
            reduction.model(destination, at, source[at])
    hooks.end_async()
