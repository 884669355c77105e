"""Quantises blocks that stay in registers while their threads agree on the scale."""

import functools
from typing import Any

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import Unraveller
from oxide.kernels.quantizing import vectors
from oxide.kernels.quantizing.formats import Format
from oxide.kernels.quantizing.scaling import magnitude, quotients, scale_of
from oxide.kernels.quantizing.tuning import THREADS


@ox.kernel(block=THREADS, negative_indices=False, fma=False)
def quantize_blocks(
    x: ox.Array,
    scales: ox.Mut,
    values: ox.Mut,
    blocks: Unraveller,
    block: int | None,
    format: ox.Const[Format],
    members: ox.Const[int],
    loads: ox.Const[int],
    run: ox.Const[int],
    is_ragged: ox.Const[bool],
) -> None:
    """The last axis is cut into blocks, or is one if `block` is `None`.

    `members` adjacent threads share each, and take `loads` runs of `run` elements in turn.
    A block `is_ragged` unless it is whole runs.
    """
    ox.grid.wait_for_previous()
    number, member = divmod(ox.block_idx.x * THREADS + ox.block.rank, members)
    # Threads beyond the end repeat the last block, so that none is missing from a collective.
    at = blocks.indices(min(number, blocks.size - 1))
    if block is None:
        source, target = x[(*at, ...)], values[(*at, ...)]
    else:
        size = block // format.per_byte
        source = x[(*at[:-1], slice(at[-1] * block, (at[-1] + 1) * block))]
        target = values[(*at[:-1], slice(at[-1] * size, (at[-1] + 1) * size))]

    starts = [(load * members + member) * run for load in range(loads)]
    # To read the last run again changes no maximum.
    last = (len(source) - 1) & -run
    loaded = [vectors.load(source, min(start, last), run, is_ragged) for start in starts]
    elements = [element for vector in loaded for element in vector]
    greatest = functools.reduce(max, [magnitude(element) for element in elements])
    scale = scale_of(_greatest_among(members, greatest), format)
    if number < blocks.size:
        divided = quotients(elements, scale)
        for load in ox.unroll(range(loads)):
            codes = format.encode(divided[load * run : (load + 1) * run])
            if starts[load] < len(source):
                vectors.store(target, starts[load] // format.per_byte, codes, is_ragged)
        if member == 0:
            scales[at] = scale


def _greatest_among(members: int, own: Any) -> Any:
    if members <= ox.warp.size:
        # The whole warp is here, which a tile's `reduce` would have to test.
        for level in ox.unroll(range(members.bit_length() - 1)):
            own = max(own, ox.warp.shuffle_xor(own, 1 << level))
        return own
    by_warp, warps = ox.shared(THREADS // ox.warp.size, ox.u32), members // ox.warp.size
    greatest, warp = ox.warp.reduce(max, own), ox.warp.index_in_block()
    if ox.warp.rank == 0:
        by_warp[warp] = greatest
    ox.block.sync()
    return functools.reduce(max, ox.load_vector(by_warp, warp & -warps, warps))
