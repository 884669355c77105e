"""Tiles of any shape and alignment in shared memory, which still move in 16-byte chunks.

A tile is placed so that each element's shared address equals its global one modulo 16, which is
what `unaligned_runs` needs.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import (
    address,
    constant,
    memory_space,
    naturally_aligned,
    unchecked,
)
from oxide.lang.dtypes import i64, low_word, u8, u32, u64
from oxide.lang.groups.block import block
from oxide.lang.hardware import target
from oxide.lang.unaligned_runs import CHUNK, LIMIT, RunCopy, Runs, Team, element_at
from oxide.runtime.abi.architectures import CHUNK_BYTES

_REACH = 64


@dataclass(frozen=True)
class UnalignedTile:
    """A batch of matrices in shared memory, which is indexed by three u32s with no checks.

    Beyond the end of an axis, a read gives the last element along it, and a write does nothing.
    """

    _memory: Any
    _start: u32
    _strides: tuple[u32, ...]
    shape: tuple[u32, ...]
    """Its three lengths."""
    dtype: Any
    """The type of the elements."""

    def ahead(self, key: Sequence[u32], steps: u32) -> Any:
        """The element `steps % 64` further along the last axis than `key`, or any value if there
        is none. Reads from one `key` share its address, and so take one instruction each."""
        steps = _words((steps,))[0] % u32(_REACH)
        if not target.is_gpu:
            return self[key[0], key[1], key[2] + steps]
        first = self._element(key)
        return naturally_aligned(unchecked(first, int(steps) * first.itemsize))[()]

    def __getitem__(self, key: Sequence[u32]) -> Any:
        return self._element(key)[()]

    def __setitem__(self, key: Sequence[u32], value: Any) -> None:
        (matrix, line, along), (matrices, lines, length) = _words(key), self.shape
        first = self._at(self._start + matrix * self._strides[0] + line * self._strides[1])
        if (matrix < matrices) & (line < lines) & (along < length):
            naturally_aligned(unchecked(first, int(along) * first.itemsize))[()] = value

    def _element(self, key: Sequence[u32]) -> Any:
        offset = self._start
        for at, length, stride in unroll(zip(_words(key), self.shape, self._strides, strict=True)):
            offset += min(at, max(length, u32(1)) - u32(1)) * stride
        return self._at(offset)

    def _at(self, offset: u32) -> Any:
        return element_at(self._memory, offset, self.dtype)


class UnalignedTiles:
    """`count` uninitialised tiles in shared memory, each for a box of an argument's last 3 axes.

    Every number is a u32, and need not be a constant. The tiles start `offset` bytes into `memory`,
    a contiguous 1-d shared array of u8. `strides` are the bytes from one tile to the next, and
    along a tile's first two axes. Raises `ValueError` unless each tile starts at a multiple of 16
    bytes, holds a box of `shape` with no overlap and 16 bytes more, and lies in `memory`, which
    must have room for 64 elements after the last.

    `threads` is the constant range of the block's threads that make each copy together. Copies
    move whole chunks if the array's last axis is contiguous, and each of the two strides
    equals the array's modulo 16 and leaves 16 bytes of padding, or neither side has a gap along it.
    Otherwise they move single elements.

    A `corner` has an index for each axis of the array, to which the box is clipped. A tile's
    `number` beyond the last means the last.
    """

    def __init__(
        self,
        memory: Any,
        offset: u32,
        count: u32,
        array: Any,
        shape: Sequence[u32],
        strides: Sequence[u32],
        threads: range,
    ) -> None:
        if memory_space(array) != "global" or array.ndim < 3 or CHUNK_BYTES % array.itemsize:
            raise CompileError("the tiles are of an argument with at least 3 axes of numbers")
        if memory_space(memory) != "shared" or (memory.ndim, memory.dtype) != (1, u8):
            raise CompileError("the tiles' memory is a 1-d shared array of u8")
        if len(shape) != 3 or len(strides) != 3:
            raise CompileError("the tiles need three lengths and three strides")
        if not constant(threads) or threads.step != 1 or not threads:
            raise CompileError("`threads` must be a constant range of adjacent threads")
        self._threads, self._rank = u32(len(threads)), low_word(block.rank - threads.start)
        self._memory, self._offset, self._last = memory, offset, count - u32(1)
        self._array, self._shape, self._strides = array, _words(shape), _words(strides)
        self._lengths = [low_word(min(length, 2**32 - 1)) for length in array.shape]
        size, bits = u32(array.itemsize), offset
        for number in unroll((self._last, *(length - u32(1) for length in shape), *strides)):
            bits |= number

        # Axes with no gaps are merged into the runs, which are otherwise single lines.
        span, is_dense, fits = u64(shape[2] * size), True, bits < LIMIT
        self._moves_chunks = (array.strides[-1] == size) | (array.shape[-1] == 1)
        self._is_merged: list[Any] = []
        for axis in unroll((1, 0)):
            length, pitch, stride = shape[axis], strides[axis + 1], array.strides[axis - 3]
            is_whole = shape[axis + 1] == array.shape[axis - 2]
            is_dense &= (length == 1) | is_whole & (pitch == span) & (stride == pitch)
            is_padded = ((low_word(stride) - pitch) % CHUNK == 0) & (pitch >= span + u64(CHUNK))
            self._moves_chunks &= is_dense | is_padded | (length == 1)
            fits &= ((pitch >= span) | (length == 1)) & (pitch % size == 0)
            span += u64(length - u32(1)) * u64(pitch)
            self._is_merged = [is_dense, *self._is_merged]
        for number in unroll((address(array), *array.strides)):
            self._moves_chunks &= low_word(number) % size == 0
        self._is_stacked = (shape[1] == array.shape[-2]) & (strides[1] == shape[1] * strides[2])
        """Each matrix follows the one before it as each line does, so all are one list of runs."""
        self._is_stacked &= array.strides[-3] == i64(shape[1]) * array.strides[-2]
        self._team = Team.of(self._runs(shape)[1], self._threads, self._rank)

        end = u64(offset) + u64(count) * u64(strides[0]) + u64(_REACH * size)
        fits &= (span + u64(CHUNK) <= strides[0]) & (end <= len(memory)) & (memory.strides[0] == 1)
        if not fits & ((low_word(address(memory)) | offset | strides[0]) % CHUNK == 0):
            raise ValueError("the tiles do not fit their memory, or are not aligned in it")

    def view(self, number: u32, corner: Sequence[u32]) -> UnalignedTile:
        """Tile `number`, as it stands for the box at `corner`."""
        return self._locate(number, corner)[0]

    def load(self, number: u32, corner: Sequence[u32]) -> None:
        """Start this thread's share of filling `view(number, corner)` from the array.

        From sm_80 these are `ox.cp_async` copies.
        """
        tile, box = self._locate(number, corner)
        if is_async := not target.is_gpu and target.has("async_copy"):
            hooks.begin_async_in_group(hooks.Channel.ASYNC_COPY, 0)
        if self._moves_chunks:
            for copy in self._copies(tile, box):
                copy.load(self._team)
        else:
            for near, far in self._elements(tile, box):
                near[()] = far[()]
        if is_async:
            hooks.end_async()

    def store(self, number: u32, corner: Sequence[u32]) -> None:
        """Write this thread's share of `view(number, corner)` to the array.

        It needs a barrier after the writes to the tile.
        """
        tile, box = self._locate(number, corner)
        if not self._moves_chunks or self._has_gaps(corner):
            for near, far in self._elements(tile, box):
                far[()] = near[()]
            return
        for copy in self._copies(tile, box):
            copy.store(self._team, self._threads, self._rank)

    def _locate(self, number: u32, corner: Sequence[u32]) -> tuple[UnalignedTile, Any]:
        """The tile, and the box's first element in the array."""
        array, offset, size = self._array, i64(0), u32(self._array.itemsize)
        if len(_words(corner)) != array.ndim:
            raise CompileError(f"the corner needs a position along each of {array.ndim} axes")
        for at, stride in unroll(zip(corner, array.strides, strict=True)):
            offset += i64(at) * stride
        is_inside = functools.reduce(operator.and_, map(operator.lt, corner, self._lengths))
        rests = map(operator.sub, self._lengths[-3:], corner[-3:])
        (matrices, lines, length), box = map(min, rests, self._shape), unchecked(array, offset)
        start = self._offset + min(_words((number,))[0], self._last) * self._strides[0]
        start += low_word(address(box)) % CHUNK // size * size
        shape = matrices if is_inside else u32(0), lines, length
        return UnalignedTile(self._memory, start, (*self._strides[1:], size), shape, box.dtype), box

    def _has_gaps(self, corner: Sequence[u32]) -> Any:
        """Whether a merged run would include elements that are outside the box."""
        in_lines = self._is_merged[1] & (self._shape[1] > 1) & (corner[-1] != 0)
        is_offset = corner[-1] | corner[-2] != 0
        return in_lines | (self._is_merged[0] | self._is_stacked) & (self._shape[0] > 1) & is_offset

    def _runs(self, shape: Sequence[u32]) -> tuple[u32, Runs]:
        """A box as so many lists of runs, which are a matrix apart."""
        (matrices, lines, length), (_, *pitches) = shape, self._strides
        nbytes, strides = length * u32(self._array.itemsize), self._array.strides
        groups, count, pitch, stride = matrices, lines, pitches[1], strides[-2]
        if self._is_stacked:
            groups, count = u32(1), (matrices - u32(1)) * self._shape[1] + lines
        if self._is_merged[1]:
            nbytes += (lines - u32(1)) * pitches[1]
            groups, count, pitch, stride = u32(1), matrices, pitches[0], strides[-3]
        if self._is_merged[0]:
            nbytes, count = nbytes + (matrices - u32(1)) * pitches[0], u32(1)
        return min(groups, matrices), Runs(count, nbytes, pitch, stride)

    def _copies(self, tile: UnalignedTile, box: Any) -> Iterator[RunCopy]:
        (lists, runs), number = self._runs(tile.shape), u32(0)
        while number < lists:
            first = unchecked(box, i64(number) * self._array.strides[-3])
            yield RunCopy(self._memory, tile._start + number * self._strides[1], first, runs)
            number += u32(1)

    def _elements(self, tile: UnalignedTile, box: Any) -> Iterator[tuple[Any, Any]]:
        (matrices, lines, length), position = tile.shape, self._rank
        while position < matrices * lines * length:
            line, along = divmod(position, max(length, u32(1)))
            at, far = (*divmod(line, max(lines, u32(1))), along), i64(0)
            for index, stride in unroll(zip(at, self._array.strides[-3:], strict=True)):
                far += i64(index) * stride
            yield tile._element(at), unchecked(box, far)
            position += self._threads


def _words(numbers: Sequence[u32]) -> Sequence[u32]:
    if not all(type(number) is u32 for number in numbers):
        raise CompileError("an unaligned tile's lengths and indices are u32s")
    return numbers
