"""Asynchronous copies into swizzled tiles, from matrices whose lines have any alignment.

TMA and `cp.async` move only aligned data. So each line of a panel arrives as the aligned 16-byte
chunks that cover it, which start up to 15 bytes early: its *skew*. That takes one chunk more than
the line has, which lands in a side buffer. One thread then shifts the line into place.
"""

from collections.abc import Sequence
from typing import Any

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import (
    address,
    as_position,
    asm,
    constant,
    expect,
    load_adjacent,
    memory_space,
    store_adjacent,
    unchecked,
)
from oxide.lang.dtypes import Integer, i32, i64, low_word, u32, u64
from oxide.lang.groups.warpgroup import warpgroup
from oxide.lang.hardware import target
from oxide.lang.memory import shared
from oxide.lang.tensor_cores.layouts import register_range
from oxide.lang.tiles import Tile, Tiles, oriented
from oxide.runtime.abi.architectures import CHUNK_BYTES

_WORDS = CHUNK_BYTES // 4


def skew(array: Any, alignment: int = CHUNK_BYTES) -> int:
    """How many bytes after a multiple of `alignment`, a power of two, an array or a view starts."""
    return int(address(array) % alignment)


class SkewedTiles:
    """Fills `tiles` in two steps: `load`, and once those copies have arrived, `realign`.

    It allocates 16 bytes for each line of each panel. Raises `CompileError` before sm_80.
    """

    def __init__(self, tiles: Tiles) -> None:
        target.require("async_copy")
        if not isinstance(tiles, Tiles):
            raise CompileError("this fills an `ox.Tiles`")
        self._tiles, first = tiles, tiles[0]
        self._lines, self._panels = first._lines, first._width // first._line_length
        self.lines = 0 if first.dtype.itemsize == 8 else self._lines * self._panels
        """The lines to realign in one tile: a constant. Elements of 8 bytes arrive in place."""
        self._extra = shared((len(tiles), self.lines + 1, _WORDS), u32)
        """Each line's last chunk. After those, the first line's address and the lines' stride."""

    def load(self, number: Integer, matrix: Any, corner: Sequence[Integer]) -> None:
        """Start to fill tile `number` from `matrix` at the `(row, col)` in `corner`.

        Every thread of a warpgroup calls it, and the copies complete as those of `ox.cp_async`.
        What lies beyond the matrix reads as zero. Raises `IndexError` for a negative corner, and
        `CompileError` unless the matrix is a view of an argument, contiguous along the tile's axis.
        """
        tile, extra = self._in_c_order(number), self._extra[number]
        is_global = memory_space(matrix) == "global"
        if not is_global or (matrix.ndim, matrix.dtype) != (2, tile.dtype):
            raise CompileError(f"this copies from a 2-d view of an argument of {tile.dtype}")
        order, size = self._tiles[0].order, matrix.itemsize
        matrix = matrix if order == "C" else matrix.T
        if not constant(matrix.strides[1]) or matrix.strides[1] != size:
            raise CompileError(f"this needs contiguous {'rows' if order == 'C' else 'columns'}")
        top, left = oriented(tuple(map(as_position, corner)), order)
        expect(min(top, left) >= 0, IndexError, f"a tile cannot start at {tuple(corner)}")
        top, left, pitch = max(top, 0), max(left, 0), i64(matrix.strides[0])
        lines = low_word(min(max(matrix.shape[0] - top, 0), self._lines))
        length = i32(min(max(matrix.shape[1] - left, 0), tile.shape[1]) * size)
        start, line_bytes = i64(top) * pitch + i64(left) * size, tile.swizzle.line_bytes
        low_bits = low_word(address(matrix)) + u32(start), u32(pitch)

        def copy(place: Any, first: int, later: int, at: int, is_whole: bool = False) -> None:
            """The chunk `at` bytes into a line. Lines 16 apart have the same skew."""
            early = at - ((low_bits[0] + u32(first) * low_bits[1]) % u32(CHUNK_BYTES)).view(i32)
            offset = start + i64(first) * pitch + i64(early) + i64(later) * pitch
            # A chunk with nothing of the matrix may lie outside its pages.
            count = min(max(length - early, i32(0)), i32(CHUNK_BYTES)) if length else i32(0)
            count = count if is_whole or u32(first + later) < lines else i32(0)
            _copy_chunk(place, unchecked(matrix, int(offset)), early, count)

        if not self.lines:
            _copy_elements(tile, unchecked(matrix, int(start)), pitch, lines, length)
            return
        rank, across = warpgroup.rank, line_bytes // CHUNK_BYTES
        (line, chunk), step = divmod(rank, across), warpgroup.size // across
        if rank == 0:
            store_adjacent(extra[self.lines], low_bits, 8)

        def copy_tile(is_whole: bool) -> None:
            near = tile._element(line, chunk * tile._chunk_length)
            for panel in register_range(self._panels):
                for turn in register_range(-(-self._lines // step)):
                    later = turn * step
                    if later + step <= self._lines or line + later < self._lines:
                        place = unchecked(near, panel * tile._panel_bytes + later * line_bytes)
                        copy(place, line, later, panel * line_bytes + chunk * CHUNK_BYTES, is_whole)

        hooks.begin_async_in_group(hooks.Channel.ASYNC_COPY, 0)
        # With one size for all its lines, a copy takes three instructions and not nine.
        if target.is_gpu and lines == self._lines:
            copy_tile(True)
        else:
            copy_tile(False)
        for first in unroll(range(0, self.lines, warpgroup.size)):
            if first + rank < self.lines:
                panel, own = divmod(first + rank, self._lines)
                place = unchecked(extra[first + rank], 0, tile.dtype)
                copy(place, own, 0, (panel + 1) * line_bytes)
        hooks.end_async()

    def realign(self, number: Integer, line: Integer) -> None:
        """Shift one of tile `number`'s `lines` into place. Some thread must, once, for each line.

        Adjacent threads should take adjacent lines. Raises `IndexError` if there is no such line.
        """
        tile, extra = self._in_c_order(number), self._extra[number]
        index = range(self.lines)[as_position(line)]
        if not self.lines:
            return
        panel, line = divmod(index, self._lines)
        first, pitch = load_adjacent(extra[self.lines], 2, 8)
        early = first + u32(line) * pitch
        columns = range(0, tile._line_length, tile._chunk_length)
        places = [
            unchecked(tile._element(line, column), panel * tile._panel_bytes, u32)
            for column in columns
        ]
        words = [
            word
            for at in (*places, extra[index])
            for word in load_adjacent(at, _WORDS, CHUNK_BYTES)
        ]
        # Registers cannot be indexed at run time, so each bit of the skew is a select.
        for nbytes in unroll([n for n in (8, 4) if n >= tile.dtype.itemsize]):
            is_set = early & u32(nbytes) != 0
            pairs = zip(words, words[nbytes // 4 :], strict=False)
            words = [later if is_set else word for word, later in pairs]
        if tile.dtype.itemsize < 4:
            bits = early % u32(4) * u32(8)
            words = [_funnel_shift(words[i], words[i + 1], bits) for i in range(len(words) - 1)]
        for at, place in unroll(enumerate(places)):
            store_adjacent(place, words[at * _WORDS : (at + 1) * _WORDS], CHUNK_BYTES)

    def _in_c_order(self, number: Integer) -> Tile:
        tile = self._tiles[number]
        return tile if tile.order == "C" else tile.T


def _copy_elements(tile: Tile, first: Any, pitch: i64, lines: u32, length: i32) -> None:
    """This thread's share, of elements of 8 bytes. So many `lines` of `length` bytes exist."""
    (line, along), size = divmod(warpgroup.rank, tile._line_length), first.itemsize
    step, near = warpgroup.size // tile._line_length, tile._element(line % tile.shape[0], along)
    hooks.begin_async_in_group(hooks.Channel.ASYNC_COPY, 0)
    for panel in register_range(tile.shape[1] // tile._line_length):
        at = panel * tile.swizzle.line_bytes + along * size
        end = lines if at < length else u32(0)
        for turn in register_range(-(-tile.shape[0] // step)):
            later = turn * step
            if later + step <= tile.shape[0] or line + later < tile.shape[0]:
                place = unchecked(near, panel * tile._panel_bytes + later * tile.swizzle.line_bytes)
                source = unchecked(first, int(i64(line) * pitch + at + i64(later) * pitch))
                exists = u32(line + later) < end
                if target.is_gpu:
                    text = f"cp.async.ca.shared.global.L2::128B [$0], [$1], {size}, $2;"
                    asm(text, place, source, u32(size if exists else 0), version="7.4")
                else:
                    place[()] = source[()] if exists else first.dtype.type(0)
    hooks.end_async()


def _copy_chunk(place: Any, source: Any, early: i32, count: i32) -> None:
    """`count` bytes and then zeros. What precedes the line's start is not used."""
    if target.is_gpu:
        text = f"cp.async.cg.shared.global.L2::128B [$0], [$1], {CHUNK_BYTES}, $2;"
        asm(text, place, source, count, version="7.4")
        return
    for at in range(0, CHUNK_BYTES, source.itemsize):
        exists = -int(early) <= at < count
        unchecked(place, at)[()] = unchecked(source, at)[()] if exists else source.dtype.type(0)


def _funnel_shift(low: u32, high: u32, bits: u32) -> u32:
    if target.is_gpu:
        return asm("shf.r.wrap.b32 $0, $1, $2, $3;", low, high, bits, returns=u32, effects=False)  # type: ignore[no-any-return]
    return u32((u64(high) << u64(32) | u64(low)) >> u64(bits))
