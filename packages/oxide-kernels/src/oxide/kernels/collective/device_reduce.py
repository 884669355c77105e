"""Reduces lines that run along memory: adjacent threads read adjacent runs of one line."""

from typing import Any

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import Unraveller
from oxide.kernels.reduction.batches import Batch, Element, Share, load_elements
from oxide.kernels.reduction.meeting import WARP_LEVELS, meet_in_block, meet_in_warp
from oxide.kernels.reduction.monoids import Monoid
from oxide.kernels.reduction.tuning import MIN_BLOCKS, THREADS


@ox.kernel(block=THREADS, min_blocks=MIN_BLOCKS, negative_indices=False)
def reduce_rows(
    monoid: Monoid,
    inputs: Any,
    outputs: Any,
    kept: Unraveller,
    reduced: Unraveller,
    share: Share,
    levels: ox.u8,
    width: ox.Const[int],
    loads: ox.Const[int],
    is_final: ox.Const[bool],
) -> None:
    """The inputs have the kept axes, then the reduced ones. An output has pieces, then the kept.

    `2**levels` threads share each piece of a row, and each has `loads` runs of `width` in flight.
    A block's y is its piece, for which it writes a state, or the result if that `is_final`.
    """
    ox.grid.wait_for_previous()
    shift = int(levels & 15)  # A bound that the compiler can see keeps the indices narrow.
    members, piece = 1 << shift, ox.block_idx.y
    row = (ox.block_idx.x * THREADS + ox.block.rank) >> shift
    member = ox.block.rank & (members - 1)
    at, state = kept.indices(row), monoid.identity
    if row < kept.size:
        line = [array[(*at, ...)] for array in inputs]
        length, gap = line[0].size, int(share.load) * width
        padding = (monoid.padding(inputs),) * width
        for start in share.starts(piece, member, length, width):
            elements: list[Element] = []
            present: list[bool] = []
            for load in ox.unroll(range(loads)):
                position = start + load * gap
                exists = load == 0 or position <= length - width
                where = reduced.indices(position)
                elements += load_elements(line, where, width) if exists else padding
                present += [exists] * width
            batch = Batch(elements, present, start, width, gap)
            state = monoid.combine(state, monoid.fold(batch))
        # What is less than a run comes last, so the last thread takes it.
        if width > 1 and member == members - 1 and piece == ox.grid_dim.y - 1:
            for position in range(length - length % width, length):
                last = load_elements(line, reduced.indices(position), 1)
                state = monoid.combine(state, monoid.fold(Batch(last, [True], position)))

    state = meet_in_warp(monoid, state, member, shift)
    (state,) = meet_in_block(monoid, [state], member, members, 1, WARP_LEVELS)
    if row < kept.size and member == 0:
        numbers = monoid.finish(state) if is_final else state
        for output, number in zip(outputs, numbers, strict=True):
            output[(piece, *at)] = output.dtype.type(number)
