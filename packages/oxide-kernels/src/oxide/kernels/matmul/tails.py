"""Shares out the Hopper matmul's last tiles, if they are too few to keep every block busy.

Each is cut along the depth into parts, whose sums go to scratch memory. That array, the tail, has
the axes part, span and element; the last runs down the columns if a relay does. A second kernel
adds the parts in a fixed order and ends the work.
"""

import math
import operator
from typing import Any

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import divide_up
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.matmul.batches import Epilogue, finished
from oxide.kernels.matmul.outboxes import store_whole
from oxide.kernels.matmul.schedule import count_spans, span_at
from oxide.kernels.matmul.tilings import Tiling

THREADS, RUN = 256, 4
_FEW_AT_ONCE, _MANY_AT_ONCE = 4, 12
_TEAM = 8
"""So many threads share a run if one would have to wait for its loads more than twice."""


def allocate(plan: Plan, c: rt.ArrayView, tiling: Tiling, parts: int, dtype: DType) -> rt.ArrayView:
    """For the spans of the last wave."""
    spans = (count_spans(c, tiling) - 1) % tiling.clusters_on(plan.device.sm_count) + 1
    return plan.workspace((parts, spans, math.prod(tiling.span)), dtype)


def leave(
    total: ox.Accumulator, tail: Any, slot: int, tiling: Tiling, consumer: int, way: str
) -> None:
    """In a kernel: store a consumer's sums of one part."""
    sums, bands = tail.reshape(-1, math.prod(tiling.span))[slot], tiling.stacked * tiling.consumers
    band = ox.cluster.block_rank * tiling.consumers + consumer
    if way == "F":
        mine = sums.reshape(tiling.cols, bands, total.rows)[:, band].T
    else:
        mine = sums.reshape(bands, total.rows, tiling.cols)[band]
    store_whole(mine, None, total, 0, 0)


def finish(
    plan: Plan, tail: rt.ArrayView, c: rt.ArrayView, epilogue: Epilogue, tiling: Tiling, way: str
) -> None:
    parts, spans, size = tail.shape
    at_once = _FEW_AT_ONCE if parts <= _FEW_AT_ONCE else _MANY_AT_ONCE
    team = _TEAM if parts > 2 * at_once else 1
    launch = add_tail.configure((divide_up(size * team, THREADS * RUN), spans))
    plan.launch(launch, tail, c, epilogue, tiling, way == "F", at_once, team)


@ox.kernel(block=THREADS, negative_indices=False)
def add_tail(
    sums: ox.Array,
    c: ox.Mut,
    epilogue: Any,
    tiling: ox.Const[Tiling],
    is_turned: ox.Const[bool],
    at_once: ox.Const[int],
    team: ox.Const[int],
) -> None:
    """Each `team` of threads has a run of one line: a row, or if `is_turned` a column."""

    def oriented(row: Any, col: Any) -> tuple[Any, Any]:
        return (col, row) if is_turned else (row, col)

    number, (run, member) = ox.block_idx.y, divmod(ox.block_idx.x * THREADS + ox.block.rank, team)
    batch, *corner = span_at(count_spans(c, tiling) - sums.shape[1] + number, c, tiling)
    matrix, (top, left) = c[(*batch, ...)], oriented(*corner)
    lines = matrix.T if is_turned else matrix
    down, across = divmod(run, oriented(*tiling.span)[1] // RUN)
    line, along = top + down, (left // RUN + across) * RUN
    ox.grid.wait_for_previous()
    is_inside = 0 <= line < lines.shape[0] and 0 <= along < lines.shape[1]
    if not is_inside or run * RUN > sums.shape[2] - RUN:
        return
    totals = total_of(sums[member::team, number], run * RUN, at_once)
    if team > 1:
        totals = tuple(ox.warp.tile(team).reduce(operator.add, total) for total in totals)
        if member:
            return

    def result(n: int) -> Any:
        return finished(c, epilogue, totals[n], *oriented(line, along + n))

    if along <= lines.shape[1] - RUN:
        ox.store_vector(lines[line], along, [result(n) for n in range(RUN)])
        return
    for n in ox.unroll(range(RUN - 1)):
        if along + n < lines.shape[1]:
            lines[line, along + n] = result(n)


def total_of(parts: Any, start: int, at_once: int) -> tuple[Any, ...]:
    """The sum of a run of each row, from the first to the last."""
    totals = nothing = (parts.dtype.type(0),) * RUN
    for first in range(0, len(parts), at_once):
        runs = [
            ox.load_vector(parts[first + n], start, RUN) if first + n < len(parts) else nothing
            for n in range(at_once)
        ]
        totals = tuple(sum((run[n] for run in runs), totals[n]) for n in range(RUN))
    return totals
