"""The 64 bits by which a wgmma finds an operand in shared memory.

Here a tile's columns are the product's depth, so a right operand comes transposed.
"""

from typing import Any

from oxide.codegen.checker import hooks
from oxide.codegen.frontend.primitives import address, shared_at
from oxide.lang.tiles import PATTERN_LINES, Tile, oriented
from oxide.runtime.abi.swizzling import CHUNK_BYTES, swizzled

STEP_BYTES = 32
"""The depth of one instruction."""

# There are three byte counts, each in 14 bits and in units of 16, and then the swizzle's number.
_FIELD_MASK = (1 << 14) - 1
_START, _LEADING, _STRIDE, _SWIZZLE = 0, 16, 32, 62
_LINE_BYTES = (16, 128, 64, 32)


def _fields(tile: Tile) -> tuple[int, int]:
    """Those for the distances between panels, and between patterns of 8 lines."""
    is_swapped = tile.order == "F" and tile.swizzle.line_bytes == CHUNK_BYTES
    return (_STRIDE, _LEADING) if is_swapped else (_LEADING, _STRIDE)


def descriptors(tile: Tile) -> list[int]:
    """One for each step along the depth."""
    panels, patterns = _fields(tile)
    layout = _LINE_BYTES.index(tile.swizzle.line_bytes) << _SWIZZLE
    layout |= tile._panel_bytes // CHUNK_BYTES << panels
    layout |= tile.swizzle._pattern_bytes // CHUNK_BYTES << patterns
    signed = layout - (layout >> 63 << 64)
    first = signed | (address(tile._start) // CHUNK_BYTES & _FIELD_MASK) << _START
    depths = range(0, tile.shape[1], STEP_BYTES // tile.dtype.itemsize)
    return [first + tile._offset(0, depth) // CHUNK_BYTES for depth in depths]


def read_through(descriptor: int, tile: Tile, row: int, depth: int) -> Any:
    """The model decodes a descriptor as the hardware does, so that tests check its encoding."""
    start, panel_bytes, pattern_bytes = [
        (descriptor >> field & _FIELD_MASK) * CHUNK_BYTES for field in (_START, *_fields(tile))
    ]
    line_bytes = tile.swizzle.line_bytes
    line, along = oriented((row, depth), tile.order)
    panel, within = divmod(along * tile.dtype.itemsize, line_bytes)
    at = start + line // PATTERN_LINES * pattern_bytes + line % PATTERN_LINES * line_bytes
    at = swizzled(at + panel * panel_bytes + within, line_bytes)
    return hooks.unwatched(shared_at(at, tile.dtype))[()]
