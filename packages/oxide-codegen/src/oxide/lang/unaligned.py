"""Tiles of any shape and alignment in shared memory, which still move in 16-byte chunks.

A tile is placed so that each element's shared address equals its global one modulo 16. The aligned
chunks that cover a contiguous *run* of elements can then be copied whole, and what they bring from
before its start lands in the padding between runs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import (
    address,
    asm,
    constant,
    load_adjacent,
    memory_space,
    naturally_aligned,
    store_adjacent,
    unchecked,
)
from oxide.lang.dtypes import f32, i64, low_word, u8, u32, u64
from oxide.lang.groups.block import block
from oxide.lang.groups.ranks import WARP_SIZE
from oxide.lang.hardware import target
from oxide.lang.maths import mulhi, rsqrt
from oxide.runtime.abi.architectures import CHUNK_BYTES

_LIMIT = 2**18
"""More bytes than any chip has of shared memory, and so few that no offset overflows 32 bits."""
_CHUNK = u32(CHUNK_BYTES)
_REACH = 64
_UNROLL, _MAX_TEAM = 4, 16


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
        return naturally_aligned(unchecked(self._memory, int(offset), self.dtype))


class UnalignedTiles:
    """`count` uninitialised tiles in shared memory, each for a box of an argument's last 3 axes.

    Every number is a u32, and need not be a constant. The tiles start `offset` bytes into `memory`,
    a contiguous 1-d shared array of u8. `strides` are the bytes from one tile to the next, and
    along a tile's first two axes. Raises `ValueError` unless each tile starts at a multiple of 16
    bytes, holds a box of `shape` and 16 bytes more, and lies in `memory`, which must have
    room for 64 elements after the last.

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
        self._memory, self._array, size, bits = memory, array, u32(array.itemsize), offset
        self._offset, self._last, self._shape, self._strides = (
            offset,
            count - u32(1),
            shape,
            strides,
        )
        for number in unroll(_words((self._last, *shape, *strides))):
            bits |= number
        self._lengths = [low_word(min(length, 2**32 - 1)) for length in array.shape]

        # Axes with no gaps are merged into the runs, which are otherwise single lines.
        span, is_dense, skews = u64(shape[2] * size), True, low_word(address(array))
        self._moves_chunks = (array.strides[-1] == size) | (array.shape[-1] == 1)
        self._is_merged = []
        for axis in unroll((1, 0)):
            length, pitch, stride = shape[axis], strides[axis + 1], array.strides[axis - 3]
            is_whole = shape[axis + 1] == array.shape[axis - 2]
            is_dense &= (length == 1) | is_whole & (pitch == span) & (stride == pitch)
            is_padded = ((low_word(stride) - pitch) % _CHUNK == 0) & (pitch >= span + u64(_CHUNK))
            self._moves_chunks &= is_dense | is_padded | (length == 1)
            span += u64(length - u32(1)) * u64(pitch)
            self._is_merged = [is_dense, *self._is_merged]
        for stride in unroll(array.strides):
            skews |= low_word(stride)
        self._moves_chunks &= skews % size == 0
        self._is_stacked = (shape[1] == array.shape[-2]) & (strides[1] == shape[1] * strides[2])
        self._is_stacked &= array.strides[-3] == i64(shape[1]) * array.strides[-2]
        """Each matrix follows the one before it as each line does, so all are one list of runs."""
        self._team = _Team.of(self._runs(shape), self._threads, self._rank)

        end = u64(offset) + u64(count) * u64(strides[0]) + u64(_REACH * size)
        fits = (bits < _LIMIT) & (span + u64(_CHUNK) <= strides[0]) & (end <= len(memory))
        skew = (low_word(address(memory)) | offset | strides[0]) % _CHUNK
        if not fits & (skew | (strides[1] | strides[2]) % size == 0) & (memory.strides[0] == 1):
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
            for group in self._groups(tile, box):
                group.load(self._team)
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
        for group in self._groups(tile, box):
            group.store_chunks(self._team)
            group.store_ends(self._threads, self._rank)

    def _locate(self, number: u32, corner: Sequence[u32]) -> tuple[UnalignedTile, Any]:
        """The tile, and the box's first element in the array."""
        array, offset, is_inside, rests = self._array, i64(0), True, []
        if len(corner) != array.ndim:
            raise CompileError(f"the corner needs a position along each of {array.ndim} axes")
        for at, length, stride in unroll(
            zip(_words(corner), self._lengths, array.strides, strict=True)
        ):
            offset, is_inside = offset + i64(at) * stride, is_inside & (at < length)
            rests = [*rests, length - at]
        matrices, lines, length = map(min, rests[-3:], self._shape)
        box, size = unchecked(array, offset), u32(array.itemsize)
        start = self._offset + min(_words((number,))[0], self._last) * self._strides[0]
        start += low_word(address(box)) % _CHUNK // size * size
        shape, strides = (
            (matrices if is_inside else u32(0), lines, length),
            (*self._strides[1:], size),
        )
        return UnalignedTile(self._memory, start, strides, shape, array.dtype), box

    def _has_gaps(self, corner: Sequence[u32]) -> Any:
        """Whether a merged run would include elements that are outside the box."""
        in_lines = self._is_merged[1] & (self._shape[1] > 1) & (corner[-1] != 0)
        is_offset = corner[-1] | corner[-2] != 0
        return in_lines | (self._is_merged[0] | self._is_stacked) & (self._shape[0] > 1) & is_offset

    def _runs(self, shape: Sequence[u32]) -> "_Runs":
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
        return _Runs(min(groups, matrices), count, nbytes, pitch, stride)

    def _groups(self, tile: UnalignedTile, box: Any) -> Iterator["_Group"]:
        runs, number = self._runs(tile.shape), u32(0)
        while number < runs.groups:
            near = tile._start + number * self._strides[1]
            yield _Group(tile, near, unchecked(box, i64(number) * self._array.strides[-3]), runs)
            number += u32(1)

    def _elements(self, tile: UnalignedTile, box: Any) -> Iterator[tuple[Any, Any]]:
        (matrices, lines, length), position = tile.shape, self._rank
        by_length, by_lines = _reciprocal(length), _reciprocal(lines)
        while (
            matrix := mulhi(u32(2) * (line := mulhi(u32(2) * position, by_length)), by_lines)
        ) < matrices:
            at, far = (matrix, line - matrix * lines, position - line * length), i64(0)
            for index, stride in unroll(zip(at, self._array.strides[-3:], strict=True)):
                far += i64(index) * stride
            yield tile._element(at), unchecked(box, far)
            position += self._threads


class _Runs(NamedTuple):
    """A box as `groups` lists, a matrix apart, of `count` runs each."""

    groups: u32
    count: u32
    nbytes: u32
    pitch: u32
    """From one run to the next in shared memory, as `stride` is in the array."""
    stride: int


class _Team(NamedTuple):
    """The adjacent threads that share a run. Those left over are in a team that gets none."""

    size: u32
    teams: u32
    number: u32
    lane: u32
    goes_along: bool
    """The runs are few and long, so the inner loop goes along one, and not from one to the next."""

    @staticmethod
    def of(runs: _Runs, threads: u32, rank: u32) -> "_Team":
        def quotient(number: u32, divisor: u32) -> u32:
            return mulhi(number + number, _reciprocal(divisor))

        chunks = (runs.nbytes + u32(2 * CHUNK_BYTES - 2)) // _CHUNK
        goes_along = chunks >= _UNROLL * min(threads, u32(WARP_SIZE)) - u32(WARP_SIZE // 2)
        turns = (chunks + u32(_MAX_TEAM - 1)) // u32(_MAX_TEAM)
        size = quotient(chunks + turns - u32(1), turns)
        if goes_along:
            size = threads if runs.count * u32(WARP_SIZE) < threads * u32(2) else u32(WARP_SIZE)
        size = max(min(size, threads), u32(1))
        teams, number = quotient(threads, size), quotient(rank, size)
        lane = rank - number * size
        return _Team(size, teams, number if number < teams else u32(_LIMIT), lane, goes_along)


class _Group(NamedTuple):
    """A list of runs, whose first starts at the offset `near` of a tile's memory, and at `far`."""

    tile: UnalignedTile
    near: u32
    far: Any
    runs: _Runs

    def load(self, team: _Team) -> None:
        """An aligned chunk never leaves the page, nor the allocation, of a run that it overlaps."""
        for chunks in self._chunks(team, whole=False):
            if target.is_gpu and target.has("async_copy"):
                text = f"@$2 cp.async.cg.shared.global.L2::128B [$0], [$1], {CHUNK_BYTES};"
                for each in unroll(chunks):
                    asm(text, self.tile._at(each.at), unchecked(self.far, each.far), each.exists)
            elif target.is_gpu:
                _move(
                    [
                        (self.tile._at(each.at), unchecked(self.far, each.far), each.exists)
                        for each in chunks
                    ]
                )
            else:
                for each in unroll(chunks):
                    self._load_elements(each)

    def _load_elements(self, chunk: "_Chunk") -> None:
        """For the model, in which what lies around a run may not be touched."""
        last = min(chunk.at + _CHUNK, chunk.run + self.runs.nbytes) if chunk.exists else u32(0)
        for at in range(max(chunk.at, chunk.run), last, self.far.itemsize):
            self.tile._at(u32(at))[()] = unchecked(self.far, chunk.far + int(at) - int(chunk.at))[
                ()
            ]

    def store_chunks(self, team: _Team) -> None:
        for chunks in self._chunks(team, whole=True):
            _move(
                [
                    (unchecked(self.far, each.far), self.tile._at(each.at), each.exists)
                    for each in chunks
                ]
            )

    def store_ends(self, threads: u32, rank: u32) -> None:
        """A thread takes the elements before a run's first whole chunk, or those after its last."""
        runs, size, position = self.runs, self.far.itemsize, rank
        if size == CHUNK_BYTES or (self.near | runs.nbytes | runs.pitch) % _CHUNK == 0:
            return
        while position < u32(2) * runs.count:
            number, is_last = divmod(position, u32(2))
            start = self.near + number * runs.pitch
            end = start + runs.nbytes
            first_whole = min((start + _CHUNK - u32(1)) // _CHUNK * _CHUNK, end)
            at, stop = (
                (max(end // _CHUNK * _CHUNK, first_whole), end) if is_last else (start, first_whole)
            )
            far = unchecked(self.far, i64(number) * runs.stride + i64(at - start))
            values = [
                self.tile._at(at + n if at + n < stop else start)[()]
                for n in range(0, CHUNK_BYTES - size, size)
            ]
            for n, value in unroll(enumerate(values)):
                if at + n * size < stop:
                    unchecked(far, n * size)[()] = value
            position += threads

    def _chunks(self, team: _Team, whole: bool) -> Iterator[list["_Chunk"]]:
        """This thread's chunks that overlap a run, or only the `whole` ones, a few at a time."""
        runs, step = self.runs, _opaque(team.size * _CHUNK)
        skipped = u32(CHUNK_BYTES - 1 if whole else 0)
        pitch = _opaque(runs.pitch * team.teams if runs.count > 1 else u32(_LIMIT))
        stride, length = _opaque(i64(team.teams) * runs.stride), runs.nbytes - skipped
        last_end = _opaque(self.near + (runs.count - u32(1)) * runs.pitch + length)
        first_run, lane = self.near + team.number * runs.pitch, team.lane * _CHUNK
        first_far = i64(team.number) * runs.stride + i64(skipped)
        if (team.number >= runs.count) | (runs.nbytes <= skipped):
            return

        def chunk(run: u32, far: i64, offset: u32) -> _Chunk:
            skew = (run + skipped) % _CHUNK
            at, end = run + skipped - skew + offset, min(run + length, last_end)
            return _Chunk(run, at, far - i64(skew), end)

        run, far = _opaque(first_run), _opaque(first_far + i64(lane))
        if team.goes_along:
            while run < last_end:
                _, at, source, end = chunk(run, far, lane)
                at, source = _opaque(at), _opaque(source)
                while at < end:
                    yield [
                        _Chunk(run, at + step * n, source + i64(step) * n, end)
                        for n in range(_UNROLL)
                    ]
                    at, source = _opaque(at + step * _UNROLL), _opaque(source + i64(step) * _UNROLL)
                run, far = run + pitch, far + stride
        else:
            while lane < length + _CHUNK - u32(1):
                run, far = _opaque(first_run), _opaque(first_far + i64(lane))
                while run < last_end:
                    yield [chunk(run + pitch * n, far + stride * n, lane) for n in range(_UNROLL)]
                    run, far = _opaque(run + pitch * _UNROLL), _opaque(far + stride * _UNROLL)
                lane += step


def _opaque(number: Any) -> Any:
    """Hides a value from LLVM, whose strength reduction would double a copy loop's length."""
    if not target.is_gpu:
        return number
    return asm(f"mov.b{8 * number.itemsize} $0, $1;", number, returns=type(number), effects=False)


class _Chunk(NamedTuple):
    """Offsets: of its run and of itself in shared memory, and of itself in the group."""

    run: u32
    at: u32
    far: i64
    end: u32

    @property
    def exists(self) -> Any:
        return self.at < self.end


def _move(chunks: Sequence[tuple[Any, Any, Any]]) -> None:
    """Copy each (destination, source, whether to), with all the loads first."""
    count, zeros = CHUNK_BYTES // 4, (u32(0),) * (CHUNK_BYTES // 4)
    loaded = [
        load_adjacent(unchecked(source, 0, u32), count, CHUNK_BYTES) if exists else zeros
        for _, source, exists in chunks
    ]
    for (destination, _, exists), words in unroll(zip(chunks, loaded, strict=True)):
        if exists:
            store_adjacent(unchecked(destination, 0, u32), words, CHUNK_BYTES)


def _words(numbers: Sequence[u32]) -> Sequence[u32]:
    if not all(type(number) is u32 for number in numbers):
        raise CompileError("an unaligned tile's lengths and indices are u32s")
    return numbers


def _reciprocal(divisor: u32) -> u32:
    """A little over `2**31 / divisor`, which divides any number below `_LIMIT` exactly."""
    root = rsqrt(f32(divisor))
    return u32(root * root * f32(2**31 + 2**11)) + u32(1)
