"""Plans a whole-array reduction: kernel, threads per row, splits. Constants affect only speed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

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
from oxide.kernels.collective.monoid import Fragment, Monoid, Partial
from oxide.kernels.collective.tiles import Number
from oxide.kernels.dispatch.indexing import (
    VECTOR_BYTES,
    FastUnravel,
    FastUnravel32,
    Shape,
    cast,
    ceil_div,
    coalesced_shape,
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

ONE_LAUNCH_BYTES = 128 * 1024
"""A CTA reads this much in about the time of a second launch."""
MANY_SPLITS = 256
"""With more than this, the second launch uses `reduce_rows` whatever the partials' layout."""
WORKSPACE_RATIO = 128
"""The input is at least this many times larger than the splits' partials."""
_MOST_SPLITS = 65_535
"""The limit of a grid's y."""

Views = tuple[rt.ArrayView, ...]


class Rows(NamedTuple):
    """Any arrays and reduced axes, seen as rows with as few axes as their strides allow.

    The inputs have the `kept` axes and then the `reduced` ones: at least one of each.
    """

    inputs: Views
    results: Views
    kept: Shape
    reduced: Shape

    @property
    def number(self) -> int:
        return math.prod(self.kept)

    @property
    def length(self) -> int:
        return math.prod(self.reduced)

    @property
    def positions(self) -> FastUnravel | FastUnravel32:
        """Each load from a row of several axes takes a division, which is cheaper in 32 bits."""
        is_narrow = len(self.reduced) > 1 and self.length < 2**31
        return (FastUnravel32 if is_narrow else FastUnravel).of(self.reduced)

    @property
    def itemsize(self) -> int:
        """That of the widest input."""
        return max(x.dtype.itemsize for x in self.inputs)

    @property
    def run_along_memory(self) -> bool:
        """Whether an element is nearer to the next in its row than to the next row."""
        strides = self.inputs[0].strides
        along, across = abs(strides[-1]), abs(strides[len(self.kept) - 1])
        return self.number == 1 or (self.length > 1 and (along <= across or not across))


def rows_of(
    inputs: Sequence[rt.ArrayView],
    axes: Shape,
    results: Sequence[rt.ArrayView] = (),
    any_order: bool = False,
) -> Rows:
    """The rows over `axes`, whose elements are in C order unless `any_order` will do."""
    shape, strides = inputs[0].shape, inputs[0].strides
    others = [n for n in range(len(shape)) if n not in axes]

    def outermost_first(axis: int) -> float:
        return -abs(strides[axis]) or -math.inf

    kept = sorted(others, key=outermost_first)
    reduced = sorted(axes, key=outermost_first if any_order else None)
    steps = [-1 if s < 0 and (any_order or n in others) else 1 for n, s in enumerate(strides)]

    def forwards(x: rt.ArrayView, its_axes: Sequence[int]) -> rt.ArrayView:
        return x[(*(slice(None, None, steps[n]) for n in its_axes), ...)]

    inputs = [forwards(x.transpose(kept + reduced), kept + reduced) for x in inputs]
    results = [x.reshape([shape[n] for n in others]) for x in results]
    results = [forwards(x.transpose([others.index(n) for n in kept]), kept) for x in results]
    outer = coalesced_shape([*inputs, *results], range(len(kept))) or (1,)
    inner = coalesced_shape(inputs, range(len(kept), len(shape))) if inputs[0].size else (0,)
    inner = inner or (1,)
    return Rows(
        tuple(x.reshape(outer + inner) for x in inputs),
        tuple(x.reshape(outer) for x in results),
        outer,
        inner,
    )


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
        suits = is_large and rows.run_along_memory and _width(rows) == 1
        methods = lines | methods if suits else methods | lines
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
class _Unfinished(Monoid):
    """Another monoid, whose results are left as partials."""

    inner: Monoid

    @property
    def identity(self) -> Partial:
        return self.inner.identity

    @property
    def is_commutative(self) -> bool:
        return self.inner.is_commutative

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        return self.inner.combine(earlier, later)

    def padding(self, array: ox.Array) -> Number:
        return self.inner.padding(array)

    def fold(self, fragment: Fragment) -> Partial:
        return self.inner.fold(fragment)


@dataclass(frozen=True)
class _OfPartials(Monoid):
    """Its elements are the partials that another monoid left for parts of a row."""

    identity: Partial
    inner: Monoid

    @property
    def is_commutative(self) -> bool:
        return self.inner.is_commutative

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        return self.inner.combine(earlier, later)

    def finish(self, partial: Partial) -> tuple[Number, ...]:
        return self.inner.finish(partial)


@dataclass(frozen=True)
class _SecondPass(_OfPartials):
    """For the splits of a row, which are too few to be split again."""


def _by_rows(plan: Plan, monoid: Monoid, rows: Rows) -> None:
    width = _width(rows)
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
        *(monoid, rows.inputs, outputs, FastUnravel.of(rows.kept), rows.positions),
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
    if isinstance(monoid, _OfPartials) or monoid.nbytes >= HUGE_BYTES:
        return with_more_registers(kernel, FEWEST_CTAS)
    is_crowded = partials * monoid.nbytes >= CROWDED_BYTES and loads > VECTOR_LOADS
    return with_more_registers(kernel, CROWDED_CTAS) if is_crowded else kernel


def _by_lines(plan: Plan, monoid: Monoid, rows: Rows) -> None:
    """Reduce the last axis alone, whose loads need no division, and then those partials."""
    shape, kept = rows.inputs[0].shape[:-1], len(rows.kept)
    partials = [plan.workspace(shape, np.dtype(type(field))) for field in monoid.identity]
    _by_rows(plan, _Unfinished(monoid), rows_of(rows.inputs, (len(shape),), partials))
    rest = rows_of(partials, tuple(range(kept, len(shape))), rows.results)
    _by_rows(plan, _OfPartials(monoid.identity, monoid), rest)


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
    shape = rows.inputs[0].shape
    if len(shape) != 2 or min(shape) < 2 or len(rows.inputs) > MOST_STAGED_INPUTS:
        return 0
    if any(x.strides != (shape[1] * x.dtype.itemsize, x.dtype.itemsize) for x in rows.inputs):
        return 0
    fit = STAGED_BYTES // (rows.length * rows.itemsize)
    return fit - fit % (VECTOR_BYTES // rows.itemsize)  # So that each CTA's first row is aligned.


def _has_long_lines(monoid: Monoid, rows: Rows) -> bool:
    """Whether rows have several axes, and the last is long enough to afford a partial for each."""
    is_long = rows.reduced[-1] * rows.itemsize >= 2 * WORKSPACE_RATIO * monoid.nbytes
    return len(rows.reduced) > 1 and is_long and not monoid.uses_positions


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
