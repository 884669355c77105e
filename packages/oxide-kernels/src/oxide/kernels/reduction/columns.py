"""Reduces lines that run across memory: adjacent threads read adjacent lines."""

from typing import Any

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import Unraveller
from oxide.kernels.reduction.batches import Batch, Share, load_elements
from oxide.kernels.reduction.meeting import meet_in_block
from oxide.kernels.reduction.monoids import Monoid
from oxide.kernels.reduction.tuning import MIN_BLOCKS, THREADS


@ox.kernel(block=THREADS, min_blocks=MIN_BLOCKS, negative_indices=False)
def reduce_columns(
    monoid: Monoid,
    inputs: Any,
    outputs: Any,
    kept: Unraveller,
    reduced: Unraveller,
    share: Share,
    down: ox.u16,
    across: ox.u16,
    width: ox.Const[int],
    loads: ox.Const[int],
    is_final: ox.Const[bool],
) -> None:
    """The inputs have the reduced axes, then the kept ones. The rest is as in `reduce_rows`.

    A block is `across` threads wide and `down` deep, and each thread has `width` columns.
    """
    ox.grid.wait_for_previous()
    member, place = map(int, divmod(ox.u16(ox.block.rank), across))
    column, piece = (ox.block_idx.x * int(across) + place) * width, ox.block_idx.y
    at, states = kept.indices(column), (monoid.identity,) * width
    has_work = member < down and column < kept.size and 0 <= at[-1] <= inputs[0].shape[-1] - width
    if has_work:
        padding = (monoid.padding(inputs),) * width
        for start in share.starts(piece, member, reduced.size):
            rows, present = [], []
            for load in ox.unroll(range(loads)):
                row = start + load * int(share.load)
                exists = load == 0 or row < reduced.size
                where = (*reduced.indices(row), *at)
                rows.append(load_elements(inputs, where, width) if exists else padding)
                present.append(exists)
            batches = [
                Batch([elements[k] for elements in rows], present, start, gap=int(share.load))
                for k in range(width)
            ]
            states = tuple(monoid.combine(states[k], monoid.fold(batches[k])) for k in range(width))

    states = meet_in_block(monoid, states, member, int(down), int(across))
    if has_work and member == 0:
        results = [monoid.finish(state) if is_final else state for state in states]
        for n, output in enumerate(outputs):
            numbers = [output.dtype.type(result[n]) for result in results]
            ox.store_vector(output[(piece, *at[:-1], ...)], at[-1], numbers)
