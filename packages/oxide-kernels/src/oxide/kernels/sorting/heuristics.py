"""Plans a sort along the last axis: which kernel suits it, and the shape of that kernel's tiles.

The constants decide only the speed. Any that keep to the stated limits give right results.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import (
    FastDivmod32,
    FastUnravel,
    cast,
    ceil_div,
    coalesced_shape,
    maximum,
    minimum,
    round_up,
)
from oxide.kernels.dispatch.operands import flattened
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.sorting import look_back
from oxide.kernels.sorting.keys import INDEX_BITS, Elements, HighHalves, Indices, Order
from oxide.kernels.sorting.radix import LOADS, RADIX, RadixConfig, TeamState, radix_kernel
from oxide.kernels.sorting.rows import RowLayout, RowsConfig, rows_kernel

# The merge sort
MERGE_THREADS = (256, 512, 1024)
MERGE_ITEMS = (3, 9, 17)
"""For each thread. They are odd, and just enough for rows of a power of two."""
MERGE_THREAD_BYTES = 136
"""The registers that a thread's items may take."""

# The radix sort
RADIX_THREADS = 384
"""At least `RADIX`."""
RADIX_CTAS_PER_SM = 2
MAX_TILE_BYTES = 64 * 1024
MAX_TILE_ITEMS = 16 * 1024
LOOK_BACK_WINDOW = 4

MAX_ARGSORT_LENGTH = 2**INDEX_BITS

_SPARE_BYTES = 1024
"""Shared memory that the driver reserves for each CTA. The collectives take less than that."""
_REGISTER_BYTES = 4


class Problem(NamedTuple):
    """A sort along the last axis of `out`. Each line along that axis is a *row*."""

    order: Order
    gives_indices: bool
    x: rt.ArrayView
    """Of the shape of `out`, or of several axes if it is to be flattened and no view can be."""
    out: rt.ArrayView

    @property
    def length(self) -> int:
        return self.out.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.out.shape[:-1])

    def along(self, axis: int | None) -> "Problem":
        """Bring `axis` last, and the others into the order of `out` in memory, and merge those."""
        x, out = self.x, self.out
        if axis is None:
            x, axis = flattened(x), 0
            if x.ndim != 1:
                return self._replace(out=out[None])
        others = sorted(set(range(out.ndim)) - {axis}, key=lambda n: -abs(out.strides[n]))
        shape = *(coalesced_shape([x, out], others) or (1,)), out.shape[axis]
        x, out = (array.transpose([*others, axis]).reshape(shape) for array in (x, out))
        return self._replace(x=x, out=out)

    def with_flat_input(self, plan: Plan) -> "Problem":
        if self.x.shape == self.out.shape:
            return self
        plan.copy(self.x, dense := plan.workspace(self.x.shape, self.x.dtype))
        return self._replace(x=dense.reshape(self.out.shape))


Method = Callable[[Plan, Problem], None]


def methods(device: rt.DeviceInfo, order: Order, indices: bool, length: int) -> dict[str, Method]:
    """By name, those that can sort rows of `length`. The first is the default."""
    if indices and length > MAX_ARGSORT_LENGTH:
        raise ValueError(f"at most 2**{INDEX_BITS} elements along the axis can get their indices")
    found: dict[str, Method] = {
        "radix": partial(_by_radix, True),
        "radix-ballots": partial(_by_radix, False),
    }
    fits = any(length <= threads * items for threads, items in _merge_tiles(device, order, indices))
    return {"merge": _by_merging, **found} if fits else found


def _merge_tiles(device: rt.DeviceInfo, order: Order, indices: bool) -> list[tuple[int, int]]:
    """The threads and the items for each that fit the chip, from the smallest."""
    sizes = [order.dtype.itemsize, *[2] * (indices or order.key is not None)]
    held = sum(max(size, _REGISTER_BYTES) for size in sizes)
    return [
        (threads, items)
        for items in MERGE_ITEMS
        for threads in MERGE_THREADS
        if items * held <= MERGE_THREAD_BYTES
        and threads * items * sum(sizes) <= device.max_shared_bytes
    ]


def _by_merging(plan: Plan, problem: Problem) -> None:
    order, indices, x, out = problem = problem.with_flat_input(plan)
    length, tiles = problem.length, _merge_tiles(plan.device, order, indices)
    most = tiles[-1][1]
    # More items for each thread take fewer instructions in all, but longer.
    least = most if out.size >= plan.device.sm_count * MERGE_THREADS[0] * most else MERGE_ITEMS[1]
    threads, items = next(
        (threads, items)
        for threads, items in tiles
        if length <= (threads * items if items >= least else items)
    )
    group = ceil_div(length, items)
    rows = threads // group
    layout = RowLayout(
        FastUnravel.of(out.shape[:-1]), *map(FastDivmod32.of, (rows, group, group * items))
    )
    across = [bool(0 < abs(a.strides[-2]) < abs(a.strides[-1])) for a in (x, out)]
    launch = rows_kernel(threads).configure(ceil_div(problem.rows, rows))
    plan.launch(launch, order, x, out, layout, RowsConfig(items, indices, *across))


def _by_radix(tries_atomics: bool, plan: Plan, problem: Problem) -> None:
    """The passes need contiguous rows, so others are sorted in a copy."""
    order, indices, x, out = problem.with_flat_input(plan) if problem.gives_indices else problem
    work = out if _is_contiguous(out) else plan.workspace(out.shape, out.dtype)
    is_copied = not indices and not (x.shape == out.shape and _is_contiguous(x))
    if is_copied:
        plan.copy(x, work.reshape(x.shape))

    extras = [np.dtype(ox.u32)] * (indices and order.dtype.itemsize == 8)
    sizes = [dtype.itemsize for dtype in (out.dtype, *extras)]
    capacity, ctas_per_sm = _radix_tile(plan.device, sum(sizes))
    ctas = min(plan.device.sm_count * ctas_per_sm, (2**look_back.COUNT_BITS - 1) // capacity)
    length, unit = problem.length, RADIX_THREADS * LOADS
    members = minimum(maximum(ctas // problem.rows, 1), ceil_div(length, unit))
    tile = minimum(round_up(ceil_div(length, members), unit), capacity)
    members = minimum(members, ceil_div(length, tile))
    teams = minimum(problem.rows, ctas // members)

    # Until the end, the memory of a result that is sorted in a copy is free.
    free = flattened(out.transpose(sorted(range(out.ndim), key=lambda n: -out.strides[n])))
    if work is not out and free.ndim == 1 and _is_contiguous(free):
        spare = free[: teams * length].reshape(teams, length)
    else:
        spare = plan.workspace((teams, length), out.dtype)
    codec = Indices(order) if indices else Elements(order)
    state = TeamState(
        plan.workspace((teams,), ox.i64),
        plan.workspace((teams, 2, codec.digits, RADIX), ox.i64),
        plan.workspace((teams, look_back.ROUNDS * members, RADIX), ox.u32),
    )
    offset = ox.u32 if length <= 2**32 else ox.u64
    config = RadixConfig(capacity, LOOK_BACK_WINDOW, tries_atomics, offset)
    shared = state, cast(ox.u16, tile // (RADIX_THREADS // ox.warp.size)), config
    launch = radix_kernel(RADIX_THREADS, ctas_per_sm).configure(teams * members)
    halves = tuple(plan.workspace((teams, 2, length), dtype) for dtype in extras)
    plan.launch(launch, codec, None if is_copied else x, work, spare, halves, *shared)
    if extras:
        plan.launch(launch, HighHalves(order), None, work, spare, (), *shared)
    if work is not out:
        plan.copy(work, out)


def _radix_tile(device: rt.DeviceInfo, item_bytes: int) -> tuple[int, int]:
    """The most items in a tile, and the CTAs that fit a multiprocessor."""
    fixed = (RADIX_THREADS // ox.warp.size + 2) * RADIX * _REGISTER_BYTES + _SPARE_BYTES
    unit = RADIX_THREADS * LOADS
    room = min(MAX_TILE_BYTES, device.max_shared_bytes - fixed)
    capacity = min(room // item_bytes, MAX_TILE_ITEMS)
    capacity -= capacity % (unit if capacity > unit else RADIX_THREADS)
    fitting = device.max_shared_bytes // (fixed + capacity * item_bytes + _SPARE_BYTES)
    return capacity, max(min(fitting, RADIX_CTAS_PER_SM), 1)


def _is_contiguous(x: rt.ArrayView) -> bool:
    return x.spec.unit_axis == x.ndim - 1
