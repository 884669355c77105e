"""Plans a whole-array reduction: kernel, threads per row, splits. Constants affect only speed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.device_reduce import (
    THREADS,
    VECTOR_LOADS,
    Arrangement,
    reduce_columns,
    reduce_rows,
    reduce_short_rows,
    with_more_registers,
)
from oxide.kernels.collective.layout import Rows, Views, rows_of
from oxide.kernels.collective.monoid import Monoid, OfPartials, Unfinished
from oxide.kernels.dispatch.indexing import (
    VECTOR_BYTES,
    FastUnravel,
    Shape,
    cast,
    ceil_div,
    maximum,
    minimum,
    next_power_of_2,
)
from oxide.kernels.dispatch.plan import Plan, Variant

CTAS_PER_SM = 24
"""Rows are split until there are this many CTAs, which is several waves of them."""
NARROW_LOADS = 8
"""The loads that a thread has in flight, if they are under 16 bytes each."""
FRAGMENT_BYTES = 256
"""The most that their elements may take once they are widened, or they would spill. A product
of floats needs this to be under 512."""
LOADED_BYTES = 128
"""The most that the loads from all the inputs may take together, for the same reason."""

ROW_THREADS = 8
"""The fewest that share a row with work for them all, so that a load takes whole cache lines."""
TILES_PER_THREAD = 4
"""A row gets as many threads as leave each about this many tiles, if the rows fill the device."""
BLOCKED_TILES = 2
"""The most tiles for a thread in a blocked arrangement, whose loads coalesce less with more."""
MOST_TILES = 256
"""The most tiles for any other thread, which limits the rounding error of its partial."""

COLUMNS_PER_THREAD = 4
"""Each has a partial in registers."""
LARGE_PARTIAL_BYTES = 24
"""A thread takes only one column if a partial is larger."""
COLUMN_THREADS = 32
"""The threads side by side over a wide array. Up to twice as many span a narrow one."""
FEW_COLUMN_THREADS = 8
"""The same for a small array, which needs more CTAs and deeper ones."""

SPILLING_BYTES = 16
"""Smaller partials fit in a thread's usual registers."""
CROWDED_BYTES, CROWDED_CTAS = 32, 3
"""An SM has only so many CTAs if each thread has that many bytes of them beside `NARROW_LOADS`."""
HUGE_BYTES, FEWEST_CTAS = 64, 2
"""The same if one partial is that large, and in a second launch, whose grid is small anyway."""

STAGED_BYTES = THREADS * VECTOR_LOADS * VECTOR_BYTES
"""The short rows of one input that a CTA copies to shared memory."""
MOST_STAGED_INPUTS = 2
"""More would leave room for too few CTAs."""
SHORT_ALIGNED_BYTES = 48
SHORT_UNALIGNED_BYTES = 1024
"""The longest rows that go through shared memory, by whether they are whole vectors."""

LINES_BYTES = 4 * 2**20
"""From this size, rows of several axes that have no vectors are reduced one line at a time."""
NARROW_ITEMSIZE = 2
"""Single loads of elements so small keep too few bytes in flight. So a matrix whose rows are not
whole vectors goes to `packed_rows` or `folded_columns`."""
FOLDING_BYTES = 32 * 2**20
"""A smaller matrix is not worth the launches that folding adds."""

ONE_LAUNCH_BYTES = 128 * 1024
"""A CTA reads this much in about the time of a second launch."""
MANY_SPLITS = 256
"""With more than this, the second launch uses `reduce_rows` whatever the partials' layout."""
WORKSPACE_RATIO = 128
"""The input is at least this many times larger than the splits' partials."""
_MOST_SPLITS = 65_535
"""The limit of a grid's y."""


_Method = Callable[[Plan, Monoid, Rows], None]


def reduction_variants(
    monoid: Monoid, inputs: Sequence[rt.ArrayView], axes: Shape
) -> dict[str, Variant]:
    """The ways to reduce `inputs` over `axes`, by name and with the fastest first."""
    any_order, count = monoid.is_commutative and not monoid.uses_positions, len(inputs)

    def variant(method: _Method, plan: Plan, *views: rt.ArrayView) -> None:
        method(plan, monoid, rows_of(views[:count], axes, views[count:], any_order))

    if any(n not in axes and not length for n, length in enumerate(inputs[0].shape)):
        return {"rows": partial(variant, _by_rows)}
    rows = rows_of(inputs, axes, any_order=any_order)
    methods: dict[str, _Method] = {"rows": _by_rows, "columns": _by_columns}
    if not rows.run_along_memory:
        methods = dict(reversed(methods.items()))
    if _has_long_lines(monoid, rows):
        lines = {"lines": _by_lines}
        is_large = inputs[0].size * rows.itemsize >= LINES_BYTES
        is_faster = is_large and rows.run_along_memory and _width(rows) == 1
        methods = lines | methods if is_faster else methods | lines
    for name, method, suits in (
        ("packed_rows", _by_packed_rows, _suits_packed_rows),
        ("folded_columns", _by_folded_columns, _suits_folding),
    ):
        if suits(monoid, rows):
            is_faster = rows.itemsize <= NARROW_ITEMSIZE
            methods = {name: method} | methods if is_faster else methods | {name: method}
    if _short_rows_per_cta(rows):
        size, short = rows.length * rows.itemsize, {"short_rows": _by_short_rows}
        longest = SHORT_UNALIGNED_BYTES if size % VECTOR_BYTES else SHORT_ALIGNED_BYTES
        methods = short | methods if size <= longest else methods | short
    return {name: partial(variant, method) for name, method in methods.items()}


def device_reduce(
    plan: Plan, monoid: Monoid, x: rt.ArrayView, axes: Shape, *results: rt.ArrayView
) -> None:
    """Reduce `x` over `axes` in the fastest way, as a step of another family's call."""
    next(iter(reduction_variants(monoid, [x], axes).values()))(plan, x, *results)


@dataclass(frozen=True)
class _SecondPass(OfPartials):
    """For the splits of a row, which are too few to be split again."""


def _by_rows(plan: Plan, monoid: Monoid, rows: Rows, is_flat: bool = False) -> None:
    width = VECTOR_BYTES // rows.itemsize if is_flat else _width(rows)
    inputs = tuple(x.reshape(-1) for x in rows.inputs) if is_flat else rows.inputs
    loads, vectors = _loads(monoid, rows, width), rows.length // width
    tiles = ceil_div(vectors, loads)
    each = TILES_PER_THREAD if _fills_device(plan, rows.number * tiles) else 1
    wanted = maximum(ceil_div(tiles, each), minimum(tiles, ROW_THREADS), 1)
    levels = (minimum(wanted, THREADS) - 1).bit_length()
    threads = 1 << levels
    ctas = ceil_div(rows.number * threads, THREADS)
    splits = _splits(plan, monoid, rows, ctas, ceil_div(tiles, threads), monoid.is_commutative)
    outputs = _outputs(plan, monoid, rows, splits)
    plan.launch(
        _unspilled(reduce_rows, monoid, 1, loads).configure((ctas, splits)),
        *(monoid, inputs, outputs, FastUnravel.of(rows.kept), rows.positions),
        _arrangement(monoid, vectors, splits, threads, loads),
        *(cast(ox.u8, levels), width, loads, splits == 1),
    )
    _reduce_splits(plan, monoid, rows, outputs)


def _by_columns(plan: Plan, monoid: Monoid, rows: Rows) -> None:
    kept, ndim = len(rows.kept), rows.inputs[0].ndim
    inputs = tuple(x.transpose([*range(kept, ndim), *range(kept)]) for x in rows.inputs)
    width = min(VECTOR_BYTES // rows.itemsize, COLUMNS_PER_THREAD)
    if not _has_vectors(inputs) or rows.kept[-1] % width or monoid.nbytes > LARGE_PARTIAL_BYTES:
        width = 1
    loads = _loads(monoid, rows, width)
    adjacent, columns = rows.kept[-1] // width, rows.number // width
    tiles = ceil_div(rows.length, loads)
    is_large = _fills_device(plan, columns * tiles)
    side_by_side = COLUMN_THREADS if is_large else FEW_COLUMN_THREADS
    deepest = THREADS // (adjacent if adjacent <= 2 * side_by_side else side_by_side)
    wanted = maximum(ceil_div(tiles, TILES_PER_THREAD if is_large else 1), 1)
    down = minimum(next_power_of_2(wanted), deepest)
    across = minimum(THREADS // down, columns)
    ctas = ceil_div(columns, across)
    # Even a blocked arrangement coalesces, if the threads side by side read whole cache lines.
    coalesces = monoid.is_commutative or adjacent >= COLUMN_THREADS
    splits = _splits(plan, monoid, rows, ctas, ceil_div(tiles, down), coalesces)
    outputs = _outputs(plan, monoid, rows, splits)
    plan.launch(
        _unspilled(reduce_columns, monoid, width, loads).configure((ctas, splits)),
        *(monoid, inputs, outputs, FastUnravel.of(rows.kept), rows.positions),
        _arrangement(monoid, rows.length, splits, down, loads),
        *(cast(ox.u16, down), cast(ox.u16, across), width, loads, splits == 1),
    )
    _reduce_splits(plan, monoid, rows, outputs)


def _unspilled(kernel: ox.Kernel, monoid: Monoid, partials: int, loads: int) -> ox.Kernel:
    """With enough registers for a thread's `partials`, if they are as large as a variance's."""
    if monoid.nbytes < SPILLING_BYTES:
        return kernel
    if isinstance(monoid, OfPartials) or monoid.nbytes >= HUGE_BYTES:
        return with_more_registers(kernel, FEWEST_CTAS)
    is_crowded = partials * monoid.nbytes >= CROWDED_BYTES and loads > VECTOR_LOADS
    return with_more_registers(kernel, CROWDED_CTAS) if is_crowded else kernel


def _by_lines(plan: Plan, monoid: Monoid, rows: Rows) -> None:
    """Reduce the last axis alone, whose loads need no division, and then those partials."""
    shape, kept = rows.inputs[0].shape[:-1], len(rows.kept)
    partials = [plan.workspace(shape, np.dtype(type(field))) for field in monoid.identity]
    _by_rows(plan, Unfinished(monoid), rows_of(rows.inputs, (len(shape),), partials))
    rest = rows_of(partials, tuple(range(kept, len(shape))), rows.results)
    _by_rows(plan, OfPartials(monoid.identity, monoid), rest)


def _by_packed_rows(plan: Plan, monoid: Monoid, rows: Rows) -> None:
    _by_rows(plan, monoid, rows, is_flat=_suits_packed_rows(monoid, rows))


def _suits_packed_rows(monoid: Monoid, rows: Rows) -> bool:
    return _is_ragged_matrix(rows.inputs) and rows.length * rows.itemsize > SHORT_UNALIGNED_BYTES


def _by_folded_columns(plan: Plan, monoid: Monoid, rows: Rows) -> None:
    """Sees a few of a matrix's rows as one, which is whole vectors, and then reduces those few."""
    if not _suits_folding(monoid, rows):  # The strides are not those that were planned for.
        _by_columns(plan, monoid, rows)
        return
    fold, columns = _fold(rows), rows.number
    whole, matrices = rows.length // fold, [x.T for x in rows.inputs]
    partials = [plan.workspace((fold + 1, columns), np.dtype(type(n))) for n in monoid.identity]
    folded = [x[: whole * fold].reshape(whole, fold * columns) for x in matrices]
    _by_columns(plan, Unfinished(monoid), rows_of(folded, (0,), [p[:fold] for p in partials]))
    if rows.length % fold:
        rest = [x[whole * fold :] for x in matrices]
        _by_columns(plan, Unfinished(monoid), rows_of(rest, (0,), [p[fold] for p in partials]))
    else:
        partials = [p[:fold] for p in partials]
    _by_columns(plan, _SecondPass(monoid.identity, monoid), rows_of(partials, (0,), rows.results))


def _fold(rows: Rows) -> int:
    """So many rows of any length are whole vectors."""
    return VECTOR_BYTES // min(x.dtype.itemsize for x in rows.inputs)


def _suits_folding(monoid: Monoid, rows: Rows) -> bool:
    if monoid.uses_positions or not monoid.is_commutative:
        return False
    if not _is_ragged_matrix(tuple(x.T for x in rows.inputs)):
        return False
    size = rows.length * rows.itemsize
    is_affordable = size >= 4 * WORKSPACE_RATIO * (_fold(rows) + 1) * monoid.nbytes
    return is_affordable and size * rows.number >= FOLDING_BYTES


def _is_ragged_matrix(arrays: Views) -> bool:
    """Whether they are packed, aligned matrices whose rows are not whole vectors."""
    if not _are_packed(arrays) or _has_vectors(arrays):
        return False
    return _has_vectors(tuple(x.reshape(-1) for x in arrays))


def _are_packed(arrays: Views) -> bool:
    shape = arrays[0].shape
    if len(shape) != 2 or min(shape) < 2:
        return False
    return all(x.strides == (shape[1] * x.dtype.itemsize, x.dtype.itemsize) for x in arrays)


def _by_short_rows(plan: Plan, monoid: Monoid, rows: Rows) -> None:
    each, width = _short_rows_per_cta(rows), VECTOR_BYTES // rows.itemsize
    if not each:  # The strides are not those that were planned for.
        _by_rows(plan, monoid, rows)
        return
    plan.launch(
        reduce_short_rows.configure(ceil_div(rows.number, each)),
        *(monoid, tuple(x.reshape(-1) for x in rows.inputs), rows.results),
        *(cast(ox.u16, rows.length), cast(ox.u16, each), width, rows.length % width == 0),
    )


def _short_rows_per_cta(rows: Rows) -> int:
    """0 unless the arrays are packed, and some rows fit in shared memory."""
    if len(rows.inputs) > MOST_STAGED_INPUTS or not _are_packed(rows.inputs):
        return 0
    fit = STAGED_BYTES // (rows.length * rows.itemsize)
    return fit - fit % (VECTOR_BYTES // rows.itemsize)  # So that each CTA's first row is aligned.


def _has_long_lines(monoid: Monoid, rows: Rows) -> bool:
    """Whether rows have several axes, and the last is long enough to afford a partial for each."""
    if len(rows.reduced) == 1 or monoid.uses_positions:
        return False
    return rows.reduced[-1] * rows.itemsize >= 2 * WORKSPACE_RATIO * monoid.nbytes


def _width(rows: Rows) -> int:
    """That of the vectors in `reduce_rows`."""
    width = VECTOR_BYTES // rows.itemsize
    is_ragged = len(rows.reduced) > 1 and rows.reduced[-1] % width
    return width if _has_vectors(rows.inputs) and not is_ragged else 1


def _has_vectors(arrays: Views) -> bool:
    return all(x.spec.aligned and x.spec.unit_axis == x.ndim - 1 for x in arrays)


def _loads(monoid: Monoid, rows: Rows, width: int) -> int:
    """The vectors in a thread's tile."""
    widened = max(monoid.identity[0].itemsize, rows.itemsize)
    loaded = sum(x.dtype.itemsize for x in rows.inputs)
    fit: int = min(FRAGMENT_BYTES // widened, LOADED_BYTES // loaded) // width
    return max(min(VECTOR_LOADS if width * rows.itemsize == VECTOR_BYTES else NARROW_LOADS, fit), 1)


def _fills_device(plan: Plan, tiles: int) -> bool:
    """Whether threads can take several of the `tiles` each, and still occupy every SM."""
    return tiles >= THREADS * CTAS_PER_SM * plan.device.sm_count


def _splits(plan: Plan, monoid: Monoid, rows: Rows, ctas: int, tiles: int, coalesces: bool) -> int:
    """How many CTAs share a row, given the `ctas` and each thread's `tiles` with no split."""
    size = rows.length * sum(x.dtype.itemsize for x in rows.inputs)
    if isinstance(monoid, _SecondPass) or size * rows.number <= ctas * ONE_LAUNCH_BYTES:
        return 1
    to_fill = CTAS_PER_SM * plan.device.sm_count // ctas
    to_shorten = ceil_div(tiles, MOST_TILES if coalesces else BLOCKED_TILES)
    affordable = size // (WORKSPACE_RATIO * monoid.nbytes)
    return maximum(minimum(maximum(to_fill, to_shorten), tiles, affordable, _MOST_SPLITS), 1)


def _arrangement(
    monoid: Monoid, vectors: int, splits: int, threads: int, loads: int
) -> Arrangement:
    """Striped, which coalesces, if the order is free. Otherwise blocked, which keeps it."""
    if monoid.is_commutative:
        tile = threads * loads
        steps, limit = (tile, 1, threads, splits * tile), vectors
    else:
        limit = ceil_div(vectors, splits * threads * loads) * loads
        steps = threads * limit, limit, 1, loads
    a, b, c, d = (cast(ox.u32, step) for step in steps)
    return Arrangement(a, b, c, d, limit)


def _outputs(plan: Plan, monoid: Monoid, rows: Rows, splits: int) -> Views:
    if splits == 1:
        return tuple(result[None] for result in rows.results)
    return tuple(plan.workspace((splits, *rows.kept), np.dtype(type(n))) for n in monoid.identity)


def _reduce_splits(plan: Plan, monoid: Monoid, rows: Rows, partials: Views) -> None:
    """The second launch, if the rows were split."""
    if len(partials[0]) > 1:
        splits = rows_of(partials, (0,), rows.results)
        method = _by_rows if splits.length > MANY_SPLITS or splits.run_along_memory else _by_columns
        method(plan, _SecondPass(monoid.identity, monoid), splits)
