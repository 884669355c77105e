"""How a group's threads share the copy of a tile from global memory, and `RegisterCopy`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import primitives
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import address, asm, constant, unchecked
from oxide.lang.dtypes import Integer, i64, low_word, u32
from oxide.lang.groups.block import block
from oxide.lang.groups.cluster import Cluster
from oxide.lang.groups.grid import Grid
from oxide.lang.groups.warp import Lanes
from oxide.lang.hardware import target
from oxide.lang.tiles import Tile, oriented
from oxide.runtime.abi.architectures import CHUNK_BYTES

_WORDS = CHUNK_BYTES // 4


def require_tile(tile: Any) -> None:
    if not isinstance(tile, Tile):
        raise CompileError("this fills an `ox.Tile`", "`load_vector` fills a shared array")


def require_source(source: Any, ndim: int, dtype: Any) -> None:
    if primitives.memory_space(source) != "global" or (source.ndim, source.dtype) != (ndim, dtype):
        raise CompileError(f"this copies from a {ndim}-d view of an argument of {dtype}")


@dataclass(frozen=True)
class ThreadShare:
    """One thread's 16-byte chunks of a tile's copy. The tile and the matrix are in order "C"."""

    tile: Tile
    matrix: Any
    top: int
    left: int
    members: int
    rank: int

    @staticmethod
    def of(tile: Tile, matrix: Any, corner: Sequence[Integer], group: Any) -> "ThreadShare":
        require_tile(tile)
        if isinstance(group, Cluster | Grid):
            raise CompileError("only the threads of its own block can fill a tile")
        require_source(matrix, 2, tile.dtype)
        top, left = oriented(tuple(map(primitives.as_position, corner)), tile.order)
        if tile.order == "F":
            tile, matrix = tile.T, matrix.T
        members = group._members() if isinstance(group, Lanes) else group.size
        return ThreadShare(tile, matrix, top, left, members, group.rank)

    @property
    def across(self) -> int:
        return self.tile.shape[1] // self.tile._chunk_length

    @property
    def count(self) -> int:
        """The chunks of the whole tile."""
        return self.tile.shape[0] * self.across

    @property
    def is_aligned(self) -> bool:
        """Whether each chunk can be moved by one instruction."""
        matrix = self.matrix
        bits = address(matrix) | matrix.strides[0] | self.left * matrix.itemsize
        return target.is_gpu and (matrix.strides[1] == matrix.itemsize) & (bits % CHUNK_BYTES == 0)

    @property
    def is_regular(self) -> bool:
        """Whether every thread has the same constant number of chunks, below one another."""
        members = self.members
        return constant(members) and members % self.across == 0 and self.count % members == 0

    def chunks(self) -> Iterator[tuple[Any, Any, u32]]:
        """Each chunk's place in the tile and in the matrix, and how many of its bytes exist."""
        if self.is_regular:
            yield from self._column(self.rank, range(0, self.count, self.members))
            return
        turns = range(0, self.count, self.members)
        for first in unroll(turns) if constant(self.members) else turns:
            if first + self.rank < self.count:
                yield from self._column(first + self.rank, range(1))

    def chunk_bytes(self, number: int) -> u32:
        """The size of a chunk, and of those below it, unless it is wholly outside the matrix.

        If the lines are known to be whole chunks this is the constant 16, and a copy needs only a
        predicate. Any other size costs `cp.async` four more instructions.
        """
        cols, unit = self.matrix.shape[1], self.tile._chunk_length
        col, tail = i64(self.left) + number % self.across * unit, cols % unit
        length = tail if (tail > 0) & (col >= cols - tail) else unit
        return low_word(length * self.matrix.itemsize)

    def _column(self, first: int, later: range) -> Iterator[tuple[Any, Any, u32]]:
        """The chunks that are `later` than chunk `first` by whole lines."""
        tile, matrix, unit = self.tile, self.matrix, self.tile._chunk_length
        (rows, cols), (down, chunk) = matrix.shape, divmod(first, self.across)
        row, col = i64(self.top) + down, i64(self.left) + chunk * unit
        size = self.chunk_bytes(first)
        # The matrix has the lines from `begin` up to `end`, counted from this thread's first.
        begin, end = (low_word(min(max(at - row, 0), tile.shape[0])) for at in (0, rows))
        end = end if (col >= 0) & (col < cols) else u32(0)
        offset = row * matrix.strides[0] + col * matrix.itemsize
        for number in unroll(later):
            lower = number // self.across
            yield (
                tile._displaced(down, chunk * unit, lower, 0),
                unchecked(matrix, int(offset + i64(lower) * matrix.strides[0])),
                size if (begin <= lower) & (lower < end) else u32(0),
            )

    def copy_elements(self) -> None:
        """The whole copy, for any strides and alignment."""
        tile, matrix, unit = self.tile, self.matrix, self.tile._chunk_length
        for number in range(self.rank, self.count, self.members):
            down, chunk = divmod(number, self.across)
            for along in range(chunk * unit, chunk * unit + unit):
                row, col = self.top + down, self.left + along
                is_inside = 0 <= row < matrix.shape[0] and 0 <= col < matrix.shape[1]
                value = matrix[row, col] if is_inside else matrix.dtype.type(0)
                tile._element(down, along)[()] = value


@dataclass(frozen=True)
class RegisterCopy:
    """A tile on its way from global to shared memory through registers, which works on any chip."""

    _share: ThreadShare
    _words: tuple[tuple[u32, ...], ...]

    @staticmethod
    def start(
        tile: Tile, matrix: Any, corner: Sequence[Integer], group: Any = block
    ) -> "RegisterCopy":
        """Load this thread's share. The arguments and the errors are those of `cp_async.load`.

        Until `finish` the tile is not written, and the matrix must not change. It is fastest if the
        group has a constant size, which divides the tile's chunks of 16 bytes into whole lines.
        """
        share = ThreadShare.of(tile, matrix, corner, group)
        if not (target.is_gpu and share.is_regular):
            return RegisterCopy(share, ())
        words = tuple(
            _load_chunk(source, size if share.is_aligned else u32(0))
            for _, source, size in share.chunks()
        )
        return RegisterCopy(share, words)

    def finish(self) -> None:
        """Store this thread's share. The other threads see it after a barrier."""
        share = self._share
        if not self._words or not share.is_aligned:
            share.copy_elements()
            return
        masks = [_mask(share.chunk_bytes(share.rank), word) for word in range(_WORDS)]
        for (place, _, _), words in unroll(zip(list(share.chunks()), self._words, strict=True)):
            masked = [word & mask for word, mask in zip(words, masks, strict=True)]
            primitives.store_adjacent(unchecked(place, 0, u32), masked, CHUNK_BYTES)


def _load_chunk(source: Any, size: u32) -> tuple[u32, ...]:
    """Zeros if `size` is 0. A partial chunk is read whole, which stays within the array's pages."""
    zeros = "mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
    load = "@p ld.global.L2::128B.v4.b32 {$0, $1, $2, $3}, [$4];"
    template = f"{{ .reg .pred p; setp.ne.u32 p, $5, 0; {zeros} {load} }}"
    return asm(template, source, size, returns=(u32,) * _WORDS, version="7.4")  # type: ignore[no-any-return]


def _mask(size: u32, word: int) -> u32:
    """The bits of a chunk's `word` that are among its first `size` bytes."""
    return u32((i64(1) << 8 * min(max(int(size) - 4 * word, 0), 4)) - 1)
