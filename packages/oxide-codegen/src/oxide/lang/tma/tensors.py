"""Copies between shared memory and a box of an array, which a tensor map describes.

The array is a whole argument, with its axes in any order. Its address and its outer strides must
be multiples of 16 bytes, or the launch is refused.
"""

from collections.abc import Callable, Sequence
from typing import Any

from oxide.codegen.checker import hooks
from oxide.codegen.frontend.primitives import asm, expect
from oxide.lang.dtypes import Integer, i32
from oxide.lang.groups.cluster import cluster
from oxide.lang.hardware import target
from oxide.lang.mbarrier import MBarrier, require_one
from oxide.lang.templates import operand_list
from oxide.lang.tma.boxes import Box, box_of
from oxide.lang.tma.completion import LEAVING, Multicast, arriving, ranks_in, receivers
from oxide.lang.tma.reductions import Reduction, reduction_for
from oxide.runtime.abi.swizzling import CHUNK_BYTES


def _tensor(box: Box, first: int) -> str:
    """The descriptor and the coordinates, which are the operands from `first`."""
    return f"[${first}, {operand_list(first + 1, len(box.shape))}]"


def load(
    destination: Any,
    array: Any,
    corner: Sequence[Integer],
    barrier: MBarrier,
    *,
    multicast: Multicast = False,
) -> None:
    """Start to fill a `Tile` or a contiguous shared array with the box of `array` at `corner`.

    The destination's axes are the array's last. What lies outside the array reads as zero, and
    `barrier` counts the destination's bytes when all are there. With `multicast`, one read fills
    that memory and counts at that barrier in every block of the cluster, or in those whose ranks
    are given. Raises `ValueError` unless the corner lies a multiple of 16 bytes along the
    contiguous axis, and the destination starts at a multiple of 128.
    """
    require_one(barrier)
    box, mask = box_of(array, destination), receivers(multicast)
    descriptor, corner = box.descriptor(), box.placed(corner)
    if not box.is_aligned():
        barrier._give_up(box.nbytes)
    elif target.is_gpu:
        last = "" if mask is None else f", ${3 + len(corner)}"
        name = f"cp.async.bulk.tensor.{len(corner)}d.{arriving(mask)}"
        for panel, position in box.panels(corner):
            operands = panel, barrier._memory, descriptor, *position, *[mask] * (mask is not None)
            asm(f"{name} [$0], {_tensor(box, 2)}, [$1]{last};", *operands)
    else:
        for rank in ranks_in(mask):
            barrier._in_block(rank)._begin_copy()
            for element, index, exists in box.elements(corner):
                value = box.array[index] if exists else array.dtype.type(0)
                cluster._in_block(element, rank)[()] = value
            barrier._in_block(rank)._end_copy(box.nbytes)


def store(array: Any, corner: Sequence[Integer], source: Any) -> None:
    """Start to copy a `Tile` or a contiguous shared array into `array`, as `load` would place it.

    What would fall outside the array is dropped. Follow with `commit`, and `wait` before the source
    changes or the block ends. Raises as `load` does, and `IndexError` for a negative corner. The
    hardware writes whole 16-byte chunks, so it is a `ValueError` unless the array's contiguous axis
    spans a whole number of them.
    """
    _send(box_of(array, source), corner, None)


def reduce(
    op: Callable[[Any, Any], Any], array: Any, corner: Sequence[Integer], source: Any
) -> None:
    """As `store`, but each element of `array` is combined with the source's, atomically.

    `op` is `min`, `max`, or `operator`'s `add`, `and_`, `or_` or `xor`. Raises `CompileError` if
    the hardware lacks it for this dtype.
    """
    _send(box_of(array, source), corner, reduction_for(op, array.dtype))


def _send(box: Box, corner: Sequence[Integer], reduction: Reduction | None) -> None:
    descriptor, placed = box.descriptor(), box.placed(corner)
    expect(min(placed) >= 0, IndexError, f"TMA cannot store at {tuple(corner)}")
    width = box.array.shape[-1] * box.array.itemsize
    is_whole = width % CHUNK_BYTES == 0
    expect(
        is_whole,
        ValueError,
        f"TMA stores whole chunks of 16 bytes, and would write past lines of {width}",
    )
    if not is_whole & box.is_aligned():
        return
    if target.is_gpu:
        name = f"cp.async.bulk.tensor.{len(placed)}d.{LEAVING}"
        if reduction is not None:
            name = f"cp.reduce{name.removeprefix('cp')}.{reduction.mnemonic}"
        for panel, position in box.panels(placed):
            # The thread goes on after a fault, and a negative corner would end the CUDA context.
            operands = box.array, panel, descriptor, *[max(at, i32(0)) for at in position]
            asm(f"{name} {_tensor(box, 2)}, [$1];", *operands, writes=(0,))
        return
    hooks.act_until_group(hooks.Channel.TMA_STORE, 0)
    for element, index, exists in box.elements(placed):
        if exists and reduction is not None:
            reduction.model(box.array, index, element[()])
        elif exists:
            box.array[index] = element[()]
    hooks.act_as_thread()


def prefetch(array: Any, corner: Sequence[Integer], like: Any) -> None:
    """Start to bring into L2 the box that a `load` into `like` would read."""
    box = box_of(array, like)
    descriptor = box.descriptor()
    for _, position in box.panels(box.placed(corner)):
        if target.is_gpu:
            name = f"cp.async.bulk.prefetch.tensor.{len(position)}d.L2.global"
            asm(f"{name} {_tensor(box, 0)};", descriptor, *position)


def prefetch_descriptor(array: Any, like: Any) -> None:
    """Fetch the tensor map for copies between `array` and memory such as `like`, ahead of time."""
    descriptor = box_of(array, like).descriptor()
    if target.is_gpu:
        asm("prefetch.tensormap [$0];", descriptor)
