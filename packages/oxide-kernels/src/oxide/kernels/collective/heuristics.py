"""Chooses a kernel for some lines, and how its threads share them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.device_reduce import reduce_rows
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, Unraveller, divide_up, power_of_two
from oxide.kernels.dispatch.plan import Candidates, Plan
from oxide.kernels.reduction import tuning
from oxide.kernels.reduction.axes import Axes
from oxide.kernels.reduction.batches import Share
from oxide.kernels.reduction.columns import reduce_columns
from oxide.kernels.reduction.lines import Lines, Views, lines_of
from oxide.kernels.reduction.monoids import Monoid, Resumed
from oxide.kernels.reduction.short_rows import reduce_short_rows
from oxide.kernels.reduction.tuning import THREADS

_MOST_PIECES = 65_535
"""The limit of a grid's y."""


def job(
    monoid: Monoid, inputs: Sequence[rt.ArrayView], axes: Axes, dtypes: Sequence[DType]
) -> Candidates:
    """The ways to reduce `inputs` over `axes`, into a result of each of `dtypes`."""
    any_order = monoid.is_commutative and not monoid.counts_positions

    def compute(way: Callable[..., None], plan: Plan, *views: rt.ArrayView) -> None:
        given, results = views[: len(inputs)], views[len(inputs) :]
        way(plan, monoid, lines_of(given, results, axes.reduced, any_order))

    results = [(axes.result_shape, dtype) for dtype in dtypes]
    if 0 in axes.result_shape:
        return Candidates(results, {"rows": partial(compute, _by_rows)})
    lines = lines_of(inputs, [], axes.reduced, any_order)
    ways: dict[str, Callable[..., None]] = {"rows": _by_rows, "columns": _by_columns}
    if not lines.runs_along_memory:
        ways = dict(reversed(ways.items()))
    if _rows_per_tile(lines):
        short = {"short_rows": _by_short_rows}
        ways = short | ways if _prefers_short_rows(lines) else ways | short
    return Candidates(results, {name: partial(compute, way) for name, way in ways.items()})


def _by_rows(plan: Plan, monoid: Monoid, lines: Lines) -> None:
    width = VECTOR_BYTES // lines.itemsize
    if not _has_vectors(lines.inputs) or (len(lines.reduced) > 1 and lines.reduced[-1] % width):
        width = 1
    loads, runs = _loads(monoid, lines, width), lines.length // width
    batches = divide_up(runs, loads)
    turns = tuning.ROW_TURNS if _fills(plan, lines.count * batches) else 1
    wanted = max(divide_up(batches, turns), min(batches, tuning.ROW_THREADS), 1)
    levels = (min(wanted, THREADS) - 1).bit_length()
    members = 1 << levels
    blocks = divide_up(lines.count * members, THREADS)
    in_order = not monoid.is_commutative
    pieces = _pieces(plan, monoid, lines, blocks, divide_up(batches, members), in_order)
    outputs = _outputs(plan, monoid, lines, pieces)
    share = _share(runs, pieces, members, loads, in_order)
    plan.launch(
        reduce_rows.configure((blocks, pieces)),
        *(monoid, lines.inputs, outputs, Unraveller.of(lines.kept), Unraveller.of(lines.reduced)),
        *(share, ox.u8(levels), width, loads, pieces == 1),
    )
    _gather(plan, monoid, lines, outputs)


def _by_columns(plan: Plan, monoid: Monoid, lines: Lines) -> None:
    kept, ndim = len(lines.kept), lines.inputs[0].ndim
    inputs = tuple(x.transpose([*range(kept, ndim), *range(kept)]) for x in lines.inputs)
    width = min(VECTOR_BYTES // lines.itemsize, tuning.COLUMNS_PER_THREAD)
    if (
        not _has_vectors(inputs)
        or lines.kept[-1] % width
        or monoid.nbytes > tuning.LARGE_STATE_BYTES
    ):
        width = 1
    loads = _loads(monoid, lines, width)
    adjacent, threads = lines.kept[-1] // width, lines.count // width
    batches = divide_up(lines.length, loads)
    is_large = _fills(plan, threads * batches)
    side_by_side = tuning.COLUMN_THREADS if is_large else tuning.FEW_COLUMN_THREADS
    deepest = THREADS // (adjacent if adjacent <= 2 * side_by_side else side_by_side)
    wanted = max(divide_up(batches, tuning.COLUMN_TURNS if is_large else 1), 1)
    members = min(power_of_two(wanted), deepest)
    across = min(THREADS // members, threads)
    blocks, in_order = divide_up(threads, across), not monoid.is_commutative
    # A thread that reads whole cache lines with its neighbours loses nothing by a long share.
    strays = in_order and adjacent < tuning.COLUMN_THREADS
    pieces = _pieces(plan, monoid, lines, blocks, divide_up(batches, members), strays)
    outputs = _outputs(plan, monoid, lines, pieces)
    share = _share(lines.length, pieces, members, loads, in_order)
    plan.launch(
        reduce_columns.configure((blocks, pieces)),
        *(monoid, inputs, outputs, Unraveller.of(lines.kept), Unraveller.of(lines.reduced)),
        *(share, ox.u16(members), ox.u16(across), width, loads, pieces == 1),
    )
    _gather(plan, monoid, lines, outputs)


def _by_short_rows(plan: Plan, monoid: Monoid, lines: Lines) -> None:
    rows, width = _rows_per_tile(lines), VECTOR_BYTES // lines.itemsize
    if not rows:  # The strides are not those that were planned for.
        _by_rows(plan, monoid, lines)
        return
    plan.launch(
        reduce_short_rows.configure(divide_up(lines.count, rows)),
        *(monoid, tuple(x.reshape(-1) for x in lines.inputs), lines.results),
        *(ox.u16(lines.length), ox.u16(rows), width, lines.length % width == 0),
    )


def _rows_per_tile(lines: Lines) -> int:
    """How many short rows a block takes, or 0 unless the arrays are packed and some fit."""
    shape = lines.inputs[0].shape
    if len(shape) != 2 or min(shape) < 2 or len(lines.inputs) > tuning.MOST_TILES:
        return 0
    if any(x.strides != (shape[1] * x.dtype.itemsize, x.dtype.itemsize) for x in lines.inputs):
        return 0
    rows = tuning.TILE_BYTES // (lines.length * lines.itemsize)
    return rows - rows % (VECTOR_BYTES // lines.itemsize)  # So each tile starts at a whole vector.


def _prefers_short_rows(lines: Lines) -> bool:
    size = lines.length * lines.itemsize
    longest = tuning.SHORT_UNALIGNED_BYTES if size % VECTOR_BYTES else tuning.SHORT_ALIGNED_BYTES
    return size <= longest


def _has_vectors(arrays: Views) -> bool:
    return all(x.spec.aligned and x.spec.unit_axis == x.ndim - 1 for x in arrays)


def _loads(monoid: Monoid, lines: Lines, width: int) -> int:
    is_vector = width * lines.itemsize == VECTOR_BYTES
    widened = max(monoid.identity[0].itemsize, lines.itemsize)
    fit: int = tuning.BATCH_BYTES // (width * widened)
    return max(min(tuning.VECTOR_LOADS if is_vector else tuning.NARROW_LOADS, fit), 1)


def _fills(plan: Plan, batches: int) -> bool:
    """Whether threads can take several of the `batches` each, and still occupy the device."""
    return batches >= THREADS * tuning.BLOCKS_PER_SM * plan.device.sm_count


def _pieces(plan: Plan, monoid: Monoid, lines: Lines, blocks: int, turns: int, strays: bool) -> int:
    """How many blocks share a line, where one alone would take so many `turns` at it."""
    size = lines.length * sum(x.dtype.itemsize for x in lines.inputs)
    if isinstance(monoid, Resumed) or size * lines.count <= blocks * tuning.ONE_LAUNCH_BYTES:
        return 1
    to_fill = tuning.BLOCKS_PER_SM * plan.device.sm_count // blocks
    to_shorten = divide_up(turns, tuning.ORDERED_TURNS if strays else tuning.LONGEST_TURNS)
    affordable = size // (tuning.SCRATCH_SHARE * monoid.nbytes)
    return max(min(max(to_fill, to_shorten), turns, affordable, _MOST_PIECES), 1)


def _share(runs: int, pieces: int, members: int, loads: int, in_order: bool) -> Share:
    if in_order:
        reach = divide_up(runs, pieces * members * loads) * loads
        return Share(ox.u32(members * reach), ox.u32(reach), ox.u32(1), ox.u32(loads), reach)
    tile = members * loads
    return Share(ox.u32(tile), ox.u32(1), ox.u32(members), ox.u32(pieces * tile), runs)


def _outputs(plan: Plan, monoid: Monoid, lines: Lines, pieces: int) -> Views:
    if pieces == 1:
        return tuple(result[None] for result in lines.results)
    return tuple(plan.workspace((pieces, *lines.kept), np.dtype(type(n))) for n in monoid.identity)


def _gather(plan: Plan, monoid: Monoid, lines: Lines, states: Views) -> None:
    """If the lines were cut into pieces, a second launch reduces those."""
    if len(states[0]) > 1:
        pieces = lines_of(states, lines.results, (0,), any_order=False)
        is_long = pieces.length > tuning.MANY_PIECES
        way = _by_rows if is_long or pieces.runs_along_memory else _by_columns
        way(plan, Resumed(monoid.identity, monoid), pieces)
