"""TMA's tiled copies, between shared memory and a box of the array that a tensor map describes.

The array is a whole argument, with its axes in any order. Its address and its outer strides must be
multiples of 16 bytes, or the launch is refused.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import primitives
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import asm, constant, expect, unchecked
from oxide.lang.dtypes import Integer, i32
from oxide.lang.groups.cluster import cluster
from oxide.lang.hardware import target
from oxide.lang.inline_ptx import operand_list
from oxide.lang.mbarrier import MBarrier, require_one
from oxide.lang.tiles import Tile
from oxide.lang.tma.bulk import (
    STORE_QUALIFIERS,
    Multicast,
    Reduction,
    bulk_asm,
    load_qualifiers,
    multicast_mask,
    ranks_in,
    reduction_for,
)
from oxide.runtime.abi.architectures import BANK_BYTES, CHUNK_BYTES

_MAX_AXES, _MAX_LENGTH = 5, 256


@dataclass(frozen=True)
class Box:
    """The TMA box that one call copies, and its layout in shared memory. `shape` and every corner
    have an entry for each axis of `array`, whose last axis is the contiguous one."""

    array: Any
    memory: Any
    """A `Tile` in order "C", or a contiguous shared array."""
    shape: tuple[int, ...]
    is_transposed: bool
    """The caller's last two axes are the other way round."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.array.itemsize  # type: ignore[no-any-return]

    @property
    def _panel_length(self) -> int:
        return self.memory._line_length if isinstance(self.memory, Tile) else self.shape[-1]

    def descriptor(self) -> Any:
        line_bytes = self.memory.swizzle.line_bytes if isinstance(self.memory, Tile) else 0
        swizzle = line_bytes if line_bytes > CHUNK_BYTES else 0
        return primitives.tensor_map(self.array, (*self.shape[:-1], self._panel_length), swizzle)

    def is_aligned(self) -> bool:
        """Whether the shared memory is aligned for TMA. If not, the thread faults but runs on."""
        if isinstance(self.memory, Tile):
            return True
        is_aligned: bool = primitives.address(self.memory) % BANK_BYTES == 0
        expect(is_aligned, ValueError, "TMA's box must start at a multiple of 128 shared bytes")
        return is_aligned

    def checked_corner(self, corner: Sequence[Integer]) -> tuple[int, ...]:
        """Check the caller's corner. The result is legal for TMA even after a failed check."""
        if not isinstance(corner, tuple | list) or len(corner) != self.array.ndim:
            raise CompileError(f"the corner needs a position along each of {self.array.ndim} axes")
        *outer, along = [int(operator.index(at)) for at in corner]
        if self.is_transposed:
            outer[-1], along = along, outer[-1]
        unit = CHUNK_BYTES // self.array.itemsize
        expect(
            along % unit == 0,
            ValueError,
            f"TMA starts at a multiple of {unit} along the contiguous axis, not at {along}",
        )
        return *outer, along & -unit

    def panels(self, corner: Sequence[int]) -> Iterator[tuple[Any, tuple[i32, ...]]]:
        """What each instruction copies: its shared memory, and its corner, innermost axis first."""
        for number in unroll(range(self.shape[-1] // self._panel_length)):
            memory = self.memory._panel(number) if isinstance(self.memory, Tile) else self.memory
            along = corner[-1] + number * self._panel_length
            yield memory, tuple(map(i32, (along, *corner[:-1][::-1])))

    def elements(self, corner: Sequence[int]) -> Iterator[tuple[Any, tuple[int, ...], bool]]:
        """For a model: each shared element, its index in the array, and if that is in bounds."""
        tuple(self.panels(corner))  # For its checks of the coordinates.
        inner = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        for number in range(math.prod(self.shape)):
            steps = [number // step % n for step, n in zip(inner, self.shape, strict=True)]
            index = tuple(first + step for first, step in zip(corner, steps, strict=True))
            exists = all(0 <= at < n for at, n in zip(index, self.array.shape, strict=True))
            if isinstance(self.memory, Tile):
                yield self.memory._element(*steps[-2:]), index, exists
            else:
                yield unchecked(self.memory, number * self.array.itemsize), index, exists


def make_box(array: Any, memory: Any) -> Box:
    """`memory` stands for the last axes of `array`. Raises `CompileError` if TMA cannot copy it."""
    target.require("tma")
    is_tile = isinstance(memory, Tile)
    if not is_tile:
        _require_packed(memory)
    axes = len(memory.shape)
    if not 1 <= axes <= array.ndim <= _MAX_AXES or array.dtype != memory.dtype:
        raise CompileError(
            f"a {axes}-d box of {memory.dtype} needs an array of the same dtype, with at least as"
            f" many axes and 1 to {_MAX_AXES} of them, not a {array.ndim}-d array of {array.dtype}"
        )
    is_transposed = is_tile and memory.order == "F"
    if is_transposed:
        array, memory = array.transpose(*range(array.ndim - 2), -1, -2), memory.T
    if not constant(array.strides[-1]) or array.strides[-1] != array.itemsize:
        raise CompileError(
            f"this needs an array with contiguous {'columns' if is_transposed else 'rows'}"
        )
    longest = memory.shape[0] if is_tile else max(memory.shape)
    if longest > _MAX_LENGTH:
        raise CompileError(f"TMA copies at most {_MAX_LENGTH} along an axis, not {longest}")
    return Box(array, memory, (1,) * (array.ndim - axes) + memory.shape, is_transposed)


def _require_packed(memory: Any) -> None:
    shape, strides = memory.shape, memory.strides
    if (
        primitives.memory_space(memory) != "shared"
        or not constant((shape, strides))
        or any(strides[n] != math.prod(shape[n + 1 :]) * memory.itemsize for n in range(len(shape)))
        or not math.prod(shape)
    ):
        raise CompileError("TMA's box is an `ox.Tile`, or a contiguous shared array of fixed shape")
    row_bytes = math.prod(shape[-1:]) * memory.itemsize
    if row_bytes % CHUNK_BYTES or CHUNK_BYTES % (2 * memory.itemsize):
        raise CompileError(
            f"a row of TMA's box must be a multiple of {CHUNK_BYTES} bytes, of elements of 1, 2,"
            f" 4 or 8, not {row_bytes} bytes of {memory.dtype}"
        )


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
    box, mask = make_box(array, destination), multicast_mask(multicast)
    descriptor, corner = box.descriptor(), box.checked_corner(corner)
    if not box.is_aligned():
        barrier._cancel_copy(box.nbytes)
    elif target.is_gpu:
        last = "" if mask is None else f", ${3 + len(corner)}"
        name = f"cp.async.bulk.tensor.{len(corner)}d.{load_qualifiers(mask)}"
        for panel, position in box.panels(corner):
            operands = panel, barrier._memory, descriptor, *position, *[mask] * (mask is not None)
            bulk_asm(f"{name} [$0], {_tensor(box, 2)}, [$1]{last};", *operands)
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
    _store_box(make_box(array, source), corner, None)


def reduce(
    op: Callable[[Any, Any], Any], array: Any, corner: Sequence[Integer], source: Any
) -> None:
    """As `store`, but each element of `array` is combined with the source's, atomically.

    `op` is `min`, `max`, or `operator`'s `add`, `and_`, `or_` or `xor`. Raises `CompileError` if
    the hardware lacks it for this dtype.
    """
    _store_box(make_box(array, source), corner, reduction_for(op, array.dtype))


def _store_box(box: Box, corner: Sequence[Integer], reduction: Reduction | None) -> None:
    descriptor, start = box.descriptor(), box.checked_corner(corner)
    expect(min(start) >= 0, IndexError, f"TMA cannot store at {tuple(corner)}")
    width = box.array.shape[-1] * box.array.itemsize
    has_whole_chunks = width % CHUNK_BYTES == 0
    expect(
        has_whole_chunks,
        ValueError,
        f"TMA stores whole chunks of 16 bytes, and would write past lines of {width}",
    )
    if not has_whole_chunks & box.is_aligned():
        return
    if target.is_gpu:
        name = f"cp.async.bulk.tensor.{len(start)}d.{STORE_QUALIFIERS}"
        if reduction is not None:
            name = f"cp.reduce{name.removeprefix('cp')}.{reduction.mnemonic}"
        for panel, position in box.panels(start):
            # A faulted thread keeps running, and a negative coordinate would kill the CUDA context.
            operands = box.array, panel, descriptor, *[max(at, i32(0)) for at in position]
            bulk_asm(f"{name} {_tensor(box, 2)}, [$1];", *operands, writes=(0,))
        return
    hooks.begin_async_in_group(hooks.Channel.TMA_STORE, 0)
    for element, index, exists in box.elements(start):
        if exists and reduction is not None:
            reduction.model(box.array, index, element[()])
        elif exists:
            box.array[index] = element[()]
    hooks.end_async()


def prefetch(array: Any, corner: Sequence[Integer], like: Any) -> None:
    """Prefetch into L2 the box that a `load` into `like` would read."""
    box = make_box(array, like)
    descriptor = box.descriptor()
    for _, position in box.panels(box.checked_corner(corner)):
        if target.is_gpu:
            name = f"cp.async.bulk.prefetch.tensor.{len(position)}d.L2.global"
            bulk_asm(f"{name} {_tensor(box, 0)};", descriptor, *position)


def prefetch_descriptor(array: Any, like: Any) -> None:
    """Prefetch the TMA descriptor for copies between `array` and shared memory like `like`."""
    descriptor = make_box(array, like).descriptor()
    if target.is_gpu:
        asm("prefetch.tensormap [$0];", descriptor)
