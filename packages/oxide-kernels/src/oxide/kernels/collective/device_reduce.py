"""The kernels that reduce whole arrays by any monoid. `heuristics.py` chooses and launches them.

A *row* is the elements that go into one result, whichever axes they lie along. Rows too few to fill
the device are each *split* among the CTAs along the grid's y. Those write their partials to a
workspace, and a second launch reduces that. With no atomics, every run gives the same bits.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import NamedTuple

import oxide.lang as ox
from oxide.kernels.collective.block import WARP_LEVELS, block_reduce, warp_reduce
from oxide.kernels.collective.monoid import Fragment, Monoid, Partial
from oxide.kernels.collective.tiles import (
    Number,
    Vector,
    assume_same_shape,
    bounded,
    load_vector,
    store_vector,
)
from oxide.kernels.dispatch.indexing import FastUnravel, FastUnravel32
from oxide.kernels.dispatch.plan import hand_tuned

THREADS = 256
"""In a CTA: a power of two."""
VECTOR_LOADS = 4
"""The loads that a thread has in flight, if they are 16 bytes each."""

_MIN_CTAS = 4
"""Without this, ptxas saves registers by waiting for some loads before it starts others."""
_STAGED_VECTORS = THREADS * VECTOR_LOADS
_STAGED_LOADS = 4
"""The single elements that a thread reads from shared memory at once."""


class Arrangement(NamedTuple):
    """Which of a row's vectors each thread loads: distances in vectors, u32 for provable bounds."""

    split: ox.u32
    thread: ox.u32
    load: ox.u32
    """Between the vectors of one tile."""
    tile: ox.u32
    """Between the tiles of one thread."""
    span: int
    """From a thread's first vector to the end of its share."""

    def starts(self, split: int, rank: int, length: Number, width: int = 1) -> range:
        """The elements at which this thread's tiles begin, in a row of `length`."""
        first = (split * int(self.split) + rank * int(self.thread)) * width
        stop = min(first + self.span * width, length - width + 1)
        return range(first, stop, max(int(self.tile), 1) * width)


@hand_tuned(block=THREADS, min_blocks=_MIN_CTAS)
def reduce_rows(
    monoid: Monoid,
    inputs: Sequence[ox.Array],
    outputs: Sequence[ox.Mut],
    kept: FastUnravel,
    reduced: FastUnravel | FastUnravel32,
    arrangement: Arrangement,
    levels: ox.u8,
    width: ox.Const[int],
    loads: ox.Const[int],
    is_final: ox.Const[bool],
) -> None:
    """Reduces rows that run along memory.

    `2**levels` adjacent threads share each split of a row. Each folds tiles of `loads` vectors of
    `width` elements into a partial in its registers. Shuffles then reduce each warp's partials,
    and shared memory the warps'. The first thread writes the result, or the partial unless the
    launch `is_final`.

    An input's axes are (kept..., reduced...), and an output's are (splits, kept...). Inputs with
    one axis are a packed matrix's elements, in which a row need not start at a whole vector.
    """
    assume_same_shape(inputs)
    ox.grid.wait_for_previous()
    shift = int(levels & 15)  # A bound that the compiler can see keeps the indices narrow.
    threads, split = 1 << shift, ox.block_idx.y
    row = (ox.block_idx.x * THREADS + ox.block.rank) >> shift
    rank = ox.block.rank & (threads - 1)
    at, partial = kept.indices(row), monoid.identity
    if row < kept.size:
        is_flat, stride = inputs[0].ndim == 1, int(arrangement.load) * width
        rows = inputs if is_flat else [array[(*at, ...)] for array in inputs]
        # Positions count from the row's first whole vector, which `lead` elements come before.
        begin = bounded(ox.i64(row) * reduced.size) if is_flat else 0
        lead = -begin % width
        length = (bounded(reduced.size) if is_flat else rows[0].size) - lead

        def single(position: int) -> Partial:
            where = reduced.indices(_index(reduced, begin + position))
            vectors = [[vector] for vector in _load(rows, where, 1)]
            return monoid.fold(Fragment(vectors, [True], position))

        if is_flat and rank == 0 and split == 0:
            for position in range(lead):
                partial = monoid.combine(partial, single(position))
        padding, end = _padding(monoid, inputs, width), _index(reduced, length - width)
        for start in arrangement.starts(split, rank, length, width):
            loaded, valid = [], []
            for n in ox.unroll(range(loads)):
                position = _index(reduced, start) + n * _index(reduced, stride)
                valid.append(n == 0 or position <= end)
                *outer, inner = reduced.indices(min(position, end) if reduced.inner else position)
                inner = begin + lead + inner if is_flat else inner
                # Rounding changes no value, but shows that the vector is aligned.
                where = (*outer, inner // width * width if outer or is_flat else inner)
                if outer:  # With a branch, each load's division would wait for the loads before it.
                    vectors = _load(rows, where, width)
                    loaded.append(vectors if valid[n] else padding)
                else:
                    loaded.append(_load(rows, where, width) if valid[n] else padding)
            fragment = Fragment([*zip(*loaded, strict=True)], valid, lead + start, stride)
            partial = monoid.combine(partial, monoid.fold(fragment))
        # The elements after the last whole vector come last in order, so the last thread has them.
        if width > 1 and rank == threads - 1 and split == ox.grid_dim.y - 1:
            for position in range(length - length % width, length):
                partial = monoid.combine(partial, single(lead + position))

    partial = warp_reduce(monoid, partial, rank, shift)
    (partial,) = block_reduce(monoid, [partial], rank, threads, first_level=WARP_LEVELS)
    if row < kept.size and rank == 0:
        numbers = monoid.finish(partial) if is_final else partial
        for output, number in zip(outputs, numbers, strict=True):
            output[(split, *at)] = output.dtype.type(number)


@hand_tuned(block=THREADS, min_blocks=_MIN_CTAS)
def reduce_columns(
    monoid: Monoid,
    inputs: Sequence[ox.Array],
    outputs: Sequence[ox.Mut],
    kept: FastUnravel,
    reduced: FastUnravel | FastUnravel32,
    arrangement: Arrangement,
    down: ox.u16,
    across: ox.u16,
    width: ox.Const[int],
    loads: ox.Const[int],
    is_final: ox.Const[bool],
) -> None:
    """Reduces rows that run across memory, as the columns of a matrix do.

    A CTA is `across` threads wide and `down` deep. Each thread has a partial for each of `width`
    adjacent columns, and loads `loads` vectors at a time down them. Shared memory then reduces the
    `down` partials of each column, and the top thread writes.

    An input's axes are the reduced ones and then the kept ones. The rest is as in `reduce_rows`.
    """
    assume_same_shape(inputs)
    ox.grid.wait_for_previous()
    rank, x = map(int, divmod(ox.u16(ox.block.rank), across))
    column, split = (ox.block_idx.x * int(across) + x) * width, ox.block_idx.y
    at, partials = kept.indices(column), (monoid.identity,) * width
    has_work = rank < down and column < kept.size and 0 <= at[-1] <= inputs[0].shape[-1] - width
    if has_work:
        padding, stride = _padding(monoid, inputs, width), int(arrangement.load)
        for start in arrangement.starts(split, rank, reduced.size):
            loaded, valid = [], []
            for n in ox.unroll(range(loads)):
                position = _index(reduced, start) + n * _index(reduced, stride)
                valid.append(n == 0 or position < reduced.size)
                where = (*reduced.indices(position), *at)
                loaded.append(_load(inputs, where, width) if valid[n] else padding)
            by_input = [*zip(*loaded, strict=True)]
            columns = [[[v[k : k + 1] for v in each] for each in by_input] for k in range(width)]
            partials = tuple(
                monoid.combine(partials[k], monoid.fold(Fragment(columns[k], valid, start, stride)))
                for k in range(width)
            )

    partials = block_reduce(monoid, partials, rank, int(down), int(across))
    if has_work and rank == 0:
        results = [monoid.finish(partial) if is_final else partial for partial in partials]
        for n, output in enumerate(outputs):
            numbers = [output.dtype.type(result[n]) for result in results]
            ox.store_vector(output[(split, *at[:-1], ...)], at[-1], numbers)


@functools.cache
def with_more_registers(kernel: ox.Kernel, min_ctas: int) -> ox.Kernel:
    """`reduce_rows` or `reduce_columns`, with as few as `min_ctas` on an SM."""
    return hand_tuned(block=THREADS, min_blocks=min_ctas)(inspect.unwrap(kernel))


@hand_tuned(block=THREADS)
def reduce_short_rows(
    monoid: Monoid,
    inputs: Sequence[ox.Array],
    outputs: Sequence[ox.Mut],
    row_length: ox.u16,
    rows_per_cta: ox.u16,
    width: ox.Const[int],
    is_whole: ox.Const[bool],
) -> None:
    """Reduces short rows that are packed one after another in flat arrays.

    All the threads of a CTA copy its rows to shared memory in coalesced vectors of `width`,
    whatever the rows' length. After one barrier, each thread reduces whole rows from there: by
    vectors if a row `is_whole` vectors, and otherwise by single elements.
    """
    ox.grid.wait_for_previous()
    length, first_row = int(row_length), ox.block_idx.x * int(rows_per_cta)
    rows = min(int(rows_per_cta), max(len(outputs[0]) - first_row, 0))
    staged = [_stage(array, first_row * length, rows * length, width) for array in inputs]
    ox.block.sync()

    for row in ox.block.stride(rows):
        partial = monoid.identity
        for start in range(0, length, width if is_whole else _STAGED_LOADS):
            # The remainder and the mask change no value, but remove the bounds checks.
            at = (row * length + start) % (_STAGED_VECTORS * width)
            if is_whole:
                loaded, valid = [_load(staged, [at & -width], width)], [True]
            else:
                valid = [k == 0 or start + k < length for k in range(_STAGED_LOADS)]
                loaded = [
                    _load(staged, [at + k], 1) if valid[k] else _padding(monoid, staged, 1)
                    for k in range(_STAGED_LOADS)
                ]
            fragment = Fragment([*zip(*loaded, strict=True)], valid, start)
            partial = monoid.combine(partial, monoid.fold(fragment))
        for output, number in zip(outputs, monoid.finish(partial), strict=True):
            output[first_row + row] = output.dtype.type(number)


def _index(reduced: FastUnravel | FastUnravel32, position: int) -> Number:
    """A position in a row, in the type that `reduced` divides."""
    return ox.u32(ox.i64(position)) if isinstance(reduced, FastUnravel32) else position


def _load(arrays: Sequence[ox.Array], at: Sequence[Number], width: int) -> tuple[Vector, ...]:
    """From each array, the vector that starts at the indices `at` and lies along the last axis."""
    return tuple(load_vector(array[(*at[:-1], ...)], at[-1], width) for array in arrays)


def _padding(monoid: Monoid, arrays: Sequence[ox.Array], width: int) -> tuple[Vector, ...]:
    return tuple((monoid.padding(array),) * width for array in arrays)


def _stage(array: ox.Array, first: int, count: int, width: int) -> ox.Array:
    """Copy `count` elements from `first` to new shared memory. A barrier must follow."""
    shared = ox.shared(_STAGED_VECTORS * width + _STAGED_LOADS, array.dtype)
    starts = [(n * THREADS + ox.block.rank) * width for n in range(VECTOR_LOADS)]
    zeros = (array.dtype.type(0),) * width
    vectors = [
        load_vector(array, first + start, width, masked=True) if start < count else zeros
        for start in starts
    ]
    for start, vector in zip(starts, vectors, strict=True):
        store_vector(shared, start, vector)
    return shared
