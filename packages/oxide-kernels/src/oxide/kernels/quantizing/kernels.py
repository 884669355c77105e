"""The quantisation kernels. A *block* here is the elements that share a scale, never a CTA.

`quantize_blocks` finds the scales and the codes in one pass. `encode_elements` and
`decode_elements` are elementwise: they convert between numbers and codes, given the scales.
"""

import functools
from typing import NamedTuple

import oxide.lang as ox
from oxide.kernels.collective.tiles import Number, Vector, load_vector, store_vector
from oxide.kernels.dispatch.indexing import FastDivmod, FastUnravel
from oxide.kernels.dispatch.plan import hand_tuned
from oxide.kernels.quantizing.formats import Format, abs_bits, divide_by_scale, scale_of

THREADS = 256
"""In a CTA: a power of two."""


class ThreadTile(NamedTuple):
    """What one thread handles: so many `vectors` of `width` elements along the last axis."""

    width: int
    vectors: int
    masked: bool
    """A vector may reach past the end of its row or block."""


@hand_tuned(block=THREADS, fma=False)
def quantize_blocks(
    x: ox.Array,
    scales: ox.Mut,
    values: ox.Mut,
    blocks: FastUnravel,
    block: int | None,
    format: ox.Const[Format],
    group_size: ox.Const[int],
    tile: ox.Const[ThreadTile],
) -> None:
    """`group_size` adjacent threads hold a block in registers, reduce its absmax, and encode it.

    The last axis of `x` is cut into blocks of `block` elements, or is one block if that is `None`.
    """
    ox.grid.wait_for_previous()
    width, per_byte = tile.width, format.codes_per_byte
    group, rank = divmod(ox.block_idx.x * THREADS + ox.block.rank, group_size)
    # Threads beyond the end repeat the last block, so that none is missing from a collective.
    at = blocks.indices(min(group, blocks.size - 1))
    if block is None:
        source, target = x[(*at, ...)], values[(*at, ...)]
    else:
        size = block // per_byte
        source = x[(*at[:-1], slice(at[-1] * block, (at[-1] + 1) * block))]
        target = values[(*at[:-1], slice(at[-1] * size, (at[-1] + 1) * size))]

    starts = [(n * group_size + rank) * width for n in range(tile.vectors)]
    # A vector beyond the end reads the last one again, which changes no maximum.
    last = (len(source) - 1) & -width
    loaded = [load_vector(source, min(start, last), width, tile.masked) for start in starts]
    elements = [element for vector in loaded for element in vector]
    absmax = functools.reduce(max, [abs_bits(element) for element in elements])
    scale = scale_of(_group_max(group_size, absmax), format)
    if group < blocks.size:
        quotients = divide_by_scale(elements, scale)
        for n in ox.unroll(range(tile.vectors)):
            codes = format.encode(quotients[n * width : (n + 1) * width])
            if starts[n] < len(source):
                store_vector(target, starts[n] // per_byte, codes, tile.masked)
        if rank == 0:
            scales[at] = scale


def _group_max(group_size: int, own: Number) -> Number:
    """All-reduce of a `u32`. Beyond one warp it uses `ox.warp.reduce`, which is one `redux`."""
    if group_size <= ox.warp.size:
        # The whole warp is known to be here, which `ox.warp.tile(n).reduce` would have to check.
        for level in ox.unroll(range(group_size.bit_length() - 1)):
            own = max(own, ox.warp.shuffle_xor(own, 1 << level))
        return own
    by_warp, warps = ox.shared(THREADS // ox.warp.size, ox.u32), group_size // ox.warp.size
    greatest, warp = ox.warp.reduce(max, own), ox.warp.index_in_block()
    if ox.warp.rank == 0:
        by_warp[warp] = greatest
    ox.block.sync()
    return functools.reduce(max, ox.load_vector(by_warp, warp & -warps, warps))


class _Position(NamedTuple):
    """Where a vector is. One that is not `valid` repeats the last, and is loaded but not stored."""

    valid: bool
    row: tuple[int, ...]
    start: int


@hand_tuned(block=THREADS, fma=False)
def encode_elements(
    x: ox.Array,
    scales: ox.Array,
    values: ox.Mut,
    vectors: FastUnravel,
    block: FastDivmod | None,
    format: ox.Const[Format],
    tile: ox.Const[ThreadTile],
    straddles: ox.Const[bool],
) -> None:
    """`values = encode(x / scales)`. A vector `straddles` if it may span more than one block.

    `scales` has one for each block along the last axis. With no `block`, it has one for each row,
    or is 0-d. `vectors` is the shape of `x`, with the last axis counted in vectors.
    """
    ox.grid.wait_for_previous()
    positions = _positions(vectors, tile)
    loaded = [load_vector(x[(*p.row, ...)], p.start, tile.width, tile.masked) for p in positions]
    divisors = [_scales_at(p, scales, block, tile.width, straddles) for p in positions]
    for n in ox.unroll(range(tile.vectors)):
        at, elements, by = positions[n], loaded[n], divisors[n]
        if straddles:
            pairs = zip(elements, by, strict=True)
            quotients: Vector = tuple(divide_by_scale([each], scale)[0] for each, scale in pairs)
        else:
            quotients = divide_by_scale(elements, by[0])
        if at.valid:
            start = at.start // format.codes_per_byte
            store_vector(values[(*at.row, ...)], start, format.encode(quotients), tile.masked)


@hand_tuned(block=THREADS, fma=False)
def decode_elements(
    x: ox.Mut,
    scales: ox.Array,
    values: ox.Array,
    vectors: FastUnravel,
    block: FastDivmod | None,
    format: ox.Const[Format],
    tile: ox.Const[ThreadTile],
    straddles: ox.Const[bool],
) -> None:
    """`x = decode(values) * scales`, with the parameters of `encode_elements`."""
    ox.grid.wait_for_previous()
    positions, per_byte = _positions(vectors, tile), format.codes_per_byte
    loaded = [
        load_vector(values[(*p.row, ...)], p.start // per_byte, tile.width // per_byte, tile.masked)
        for p in positions
    ]
    factors = [_scales_at(p, scales, block, tile.width, straddles) for p in positions]
    for n in ox.unroll(range(tile.vectors)):
        at, codes = positions[n], format.decode(loaded[n])
        numbers = [x.dtype.type(c * s) for c, s in zip(codes, factors[n], strict=True)]
        if at.valid:
            store_vector(x[(*at.row, ...)], at.start, numbers, tile.masked)


def _positions(vectors: FastUnravel, tile: ThreadTile) -> list[_Position]:
    """A thread's vectors are `THREADS` apart, so that a warp's accesses coalesce."""
    positions = []
    for n in ox.unroll(range(tile.vectors)):
        number = (ox.block_idx.x * tile.vectors + n) * THREADS + ox.block.rank
        at = vectors.indices(min(number, max(vectors.size - 1, 0)))
        positions.append(_Position(number < vectors.size, at[:-1], at[-1] * tile.width))
    return positions


def _scales_at(
    at: _Position, scales: ox.Array, block: FastDivmod | None, width: int, straddles: bool
) -> Vector:
    """The scale of each element of a vector."""
    if block is None:
        return (scales[at.row if scales.ndim else ()],) * width
    row = scales[(*at.row, ...)]
    if not straddles:
        return (row[block.divmod(at.start)[0]],) * width
    return tuple(row[min(block.divmod(at.start + k)[0], len(row) - 1)] for k in range(width))
