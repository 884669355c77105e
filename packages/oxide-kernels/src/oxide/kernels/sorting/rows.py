"""The kernel for rows that fit in a CTA's shared memory: one read, a merge sort, and one write."""

import functools
from typing import NamedTuple

import oxide.lang as ox
from oxide.kernels.collective.merge_sort import MergeSort
from oxide.kernels.dispatch.indexing import FastDivmod32, FastUnravel
from oxide.kernels.dispatch.plan import hand_tuned
from oxide.kernels.sorting.keys import Order

_LOADS = 9
"""The most that a thread has in flight."""


class RowsConfig(NamedTuple):
    items: int
    """For each thread."""
    gives_indices: bool
    reads_across: bool
    """Adjacent threads read adjacent rows, as suits the columns of a matrix."""
    writes_across: bool


class RowLayout(NamedTuple):
    """How a CTA's slots of shared memory are divided among its rows."""

    outer: FastUnravel
    rows: FastDivmod32
    """Of one CTA."""
    group: FastDivmod32
    """The threads of a row."""
    pitch: FastDivmod32
    """The slots of a row."""

    def locate(self, number: int, across: bool) -> tuple[int, int, int]:
        """The slot, the row and the column of the `number`th element that the CTA moves.

        Every slot has one number. Some lie beyond the last row, or beyond a row's end.
        """
        slot, rows, pitch = ox.u32(number), self.rows.value, self.pitch.value
        if across:
            col, row = self.rows.divmod(slot)
            slot = row * pitch + col if col < pitch else slot
        else:
            row, col = self.pitch.divmod(slot)
            col = col if row < rows else pitch
        return int(slot), ox.block_idx.x * int(rows) + int(row), int(col)


def sort_rows(
    order: Order, x: ox.Array, out: ox.Mut, layout: RowLayout, config: ox.Const[RowsConfig]
) -> None:
    """Sort along the last axis. Items are the elements, or else keys with their positions."""
    assert out.shape == x.shape
    assert x.size > 0
    count, length, rows = config.items, x.shape[-1], layout.outer.size
    has_positions = config.gives_indices or order.key is not None
    like = (order.dtype.type(0), ox.u16(0))
    sorter = MergeSort(like if has_positions else like[:1], count, order.descending)
    keys, results = sorter.fields[0], sorter.fields[-1]

    threads, loads = ox.block.size, min(_LOADS, count)
    for first in range(0, count, loads):
        numbers = [min(first + k, count - 1) * threads + ox.block.rank for k in range(loads)]
        places = [layout.locate(number, config.reads_across) for number in numbers]
        loaded = [
            x[(*layout.outer.indices(min(row, rows - 1)), min(col, length - 1))]
            for _, row, col in places
        ]
        for (slot, _, _), element in ox.unroll(zip(places, loaded, strict=True)):
            keys[slot] = order.number(element)
    ox.block.sync()

    local, rank = layout.group.divmod(ox.u32(ox.block.rank))
    has_row = (local < layout.rows.value) & (ox.block_idx.x * layout.rows.value + local < rows)
    items = [
        (keys[ox.block.rank * count + k], ox.u16(rank * count + k))[: len(sorter.fields)]
        for k in range(count)
    ]
    ordered = sorter.sort(items, int(rank), length if has_row else 0, length)
    ox.block.sync()
    sorter.store(ordered)
    ox.block.sync()

    for number in ox.block.stride(count * threads):
        slot, row, col = layout.locate(number, config.writes_across)
        if (row < rows) & (col < length):
            at, result = layout.outer.indices(row), results[slot]
            is_gathered = has_positions and not config.gives_indices
            out[(*at, col)] = x[(*at, int(result))] if is_gathered else result


@functools.cache
def rows_kernel(threads: int) -> ox.Kernel:
    return hand_tuned(block=threads, min_blocks=1024 // threads)(sort_rows)
