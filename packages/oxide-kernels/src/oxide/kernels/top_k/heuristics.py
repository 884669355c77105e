"""Plans `topk`: chunks, the threads of a row, and the final sort. Constants affect only speed.

A long row is first narrowed, in one read whatever it holds. A reduction finds the best element of
each chunk, and the `k` best of those are selected. An element of any other chunk loses to all `k`,
so only their chunks are read again.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.heuristics import device_reduce
from oxide.kernels.collective.monoid import identity_of_extreme
from oxide.kernels.collective.radix_select import BINS, Team
from oxide.kernels.collective.tiles import Number
from oxide.kernels.dispatch.dtypes import DType, accumulator_dtype, is_float
from oxide.kernels.dispatch.indexing import (
    FastUnravel,
    ceil_div,
    coalesced_shape,
    maximum,
    minimum,
    next_power_of_2,
)
from oxide.kernels.dispatch.plan import Plan, hand_tuned
from oxide.kernels.sorting.api import launch_argsort
from oxide.kernels.top_k.kernels import (
    RUN,
    THREADS,
    Best,
    Chunks,
    Least,
    gather,
    select_by_radix,
    select_by_rounds,
)

ROUNDS_WORK = 6144
"""Rounds are faster than a radix select while `k` times the row's length is no more than this."""
SORT_RATIO = 2
"""A longer row is sorted whole if it is less than so many times `k`."""

# The radix select
HELD_BYTES = 64 * 1024
"""The keys that a CTA may keep in registers, which must not take over 1,024 threads."""
STREAMING_THREADS = 512
"""In a CTA whose keys do not fit there."""
RESIDENT_THREADS = 1024
"""On an SM, which limits their registers. Every chip can hold so many."""
MOST_RESIDENT_CTAS = 16
"""Likewise."""
UNSPLIT_TILES = 3
"""One CTA takes so many in the time of the grid's barriers, and of a sort in further launches."""
SORTED_ITEMS = (1, 3)
"""The results that each thread may take, if the CTA that selects them is to sort them too."""

# Chunks
LARGE_BYTES = 8 * 2**20
"""From this size an input's time is in its bytes, and not in its launches."""
LARGE_CHUNK = 64
"""The least for a large input and a small `k`, so that scratch memory is under 2% of the input."""
SMALL_K, SMALL_K_RATIO = 128, 512
"""`k` is small if it is at most the first, or if a row is the second times as long."""
STREAMED_NARROWING, HELD_NARROWING = 2, 4
"""Chunks must leave so many times fewer elements, by whether a CTA could hold the whole row."""
LEAST_CHUNKED = 4096
"""The shortest row that gains from them."""

_MOST_PER_CTA = 2**31
"""A CTA counts in 32 bits."""


class Problem(NamedTuple):
    """Rows along the last axis of `x`, and their results. None is empty."""

    x: rt.ArrayView
    values: rt.ArrayView
    indices: rt.ArrayView
    largest: bool

    @staticmethod
    def along(axis: int, largest: bool, *arrays: rt.ArrayView) -> "Problem":
        others = [n for n in range(arrays[0].ndim) if n != axis]
        moved = [array.transpose([*others, axis]) for array in arrays]
        rows = coalesced_shape(moved, range(len(others))) or (1,)
        x, values, indices = (array.reshape((*rows, array.shape[-1])) for array in moved)
        return Problem(x, values, indices, largest)

    @property
    def k(self) -> int:
        return self.indices.shape[-1]


Method = Callable[[Plan, Problem], None]


def variants_for(x: rt.ArrayView, length: int, k: int) -> dict[str, Method]:
    """The ways to take `k` from each of the rows of `length` in `x`, with the fastest first."""
    methods: dict[str, Method] = {"radix": _by_radix, "sort": _by_sort}
    if length < SORT_RATIO * k:
        methods = dict(reversed(methods.items()))
    if length <= ox.warp.size * RUN:
        rounds = {"rounds": _by_rounds}
        methods = rounds | methods if k * length <= ROUNDS_WORK else methods | rounds
    if length > k * RUN:
        chunks = {"chunks": _by_chunks}
        methods = chunks | methods if _gains_from_chunks(x, length, k) else methods | chunks
    return methods


def _by_rounds(plan: Plan, problem: Problem) -> None:
    x, values, indices, largest = problem
    padded, rows = int(next_power_of_2(x.shape[-1])), FastUnravel.of(x.shape[:-1])
    lanes = ceil_div(padded, RUN)
    plan.launch(
        select_by_rounds.configure(ceil_div(rows.size * lanes, THREADS)),
        *(x, values, indices, rows, _worst(x.dtype, largest), largest, lanes, padded // lanes),
    )


def _by_radix(plan: Plan, problem: Problem, chunks: Chunks | None = None) -> None:
    x, values, indices, largest = problem
    layout = _radix_layout(plan, x, chunks)
    fitting = (n for n in SORTED_ITEMS if problem.k <= n * layout.threads and layout.splits == 1)
    if items := next(fitting, 0):
        _launch_radix(plan, x, chunks, values, indices, largest, items)
        return
    positions = plan.workspace(indices.shape, ox.i64)
    _launch_radix(plan, x, chunks, values, positions, largest)
    _sort(plan, problem, values, positions, indices)


def _by_chunks(plan: Plan, problem: Problem) -> None:
    # Nothing else needs `indices` until the chunks have been read.
    _by_radix(plan, problem, _choose_chunks(plan, problem.x, problem.indices, problem.largest))


def _by_sort(plan: Plan, problem: Problem) -> None:
    x, _, indices, _ = problem
    order = indices if problem.k == x.shape[-1] else plan.workspace(x.shape, ox.i64)
    _sort(plan, problem, x, None, order)


def _sort(
    plan: Plan,
    problem: Problem,
    elements: rt.ArrayView,
    positions: rt.ArrayView | None,
    order: rt.ArrayView,
) -> None:
    """Write the best of `elements`, which are those of `x` at the ascending `positions`."""
    x, values, indices, largest = problem
    launch_argsort(plan, elements, order, descending=largest)
    plan.launch(
        gather.configure(ceil_div(indices.size, THREADS)),
        *(x, positions, order, values, indices, FastUnravel.of(indices.shape)),
    )


def _choose_chunks(plan: Plan, x: rt.ArrayView, chosen: rt.ArrayView, largest: bool) -> Chunks:
    """Narrow each row of `x` to as many chunks as a row of `chosen` has room for."""
    (*rows, length), k = x.shape, chosen.shape[-1]
    chunk = _chunk_length(x, length, k)
    bests = plan.workspace((*rows, length // chunk), x.dtype)
    whole = x[..., : length // chunk * chunk].reshape((*bests.shape, chunk))
    identity = accumulator_dtype(x.dtype).type(_worst(x.dtype, largest))
    device_reduce(plan, (Best if largest else Least)((identity,)), whole, (x.ndim,), bests)
    narrowed = None
    if _gains_from_chunks(bests, length // chunk, k):
        narrowed = _choose_chunks(plan, bests, plan.workspace(chosen.shape, ox.i64), largest)
    _launch_radix(plan, bests, narrowed, None, chosen, largest)
    return Chunks(chosen, (chunk - 1).bit_length())


def _is_large(x: rt.ArrayView) -> bool:
    return bool(x.size * x.dtype.itemsize >= LARGE_BYTES)


def _chunk_length(x: rt.ArrayView, length: int, k: int) -> int:
    """A power of two, of which a row has at least `k`. It is whole runs if the row allows that."""
    ratio = length // k
    is_lean = _is_large(x) and (k <= SMALL_K or ratio >= SMALL_K_RATIO)
    least, held = LARGE_CHUNK if is_lean else RUN, _most_held(x) // (k + 1)
    # Both selections are about equally long, unless shorter chunks let one CTA hold the last.
    chunk = maximum(1 << ratio.bit_length() // 2, least)
    chunk = minimum(chunk, held if held >= least else chunk, ratio)
    return next_power_of_2(chunk + 1) // 2


def _gains_from_chunks(x: rt.ArrayView, length: int, k: int) -> bool:
    narrowing = length // (k * _chunk_length(x, length, k))
    if length > _most_held(x):
        return narrowing >= STREAMED_NARROWING
    return length >= LEAST_CHUNKED and _is_large(x) and narrowing >= HELD_NARROWING


def _most_held(x: rt.ArrayView) -> int:
    return HELD_BYTES // max(int(x.dtype.itemsize), 4)


class _RadixLayout(NamedTuple):
    """A row has `splits` CTAs of `threads`, each with `tiles`, or with None if it holds all."""

    threads: int
    splits: int
    tiles: int | None


def _radix_layout(plan: Plan, x: rt.ArrayView, chunks: Chunks | None) -> _RadixLayout:
    count, rows = x.shape[-1], math.prod(x.shape[:-1])
    if chunks is not None:
        count = (chunks.chosen.shape[-1] << chunks.bits) + count % (1 << chunks.bits)
    if count <= _most_held(x):
        threads = next_power_of_2(maximum(ceil_div(count, RUN), ox.warp.size))
        return _RadixLayout(int(threads), 1, None)
    tiles = ceil_div(count, STREAMING_THREADS * RUN)
    resident = plan.device.sm_count * (RESIDENT_THREADS // STREAMING_THREADS)
    splits = maximum(minimum(resident // rows, tiles), 1) if tiles > UNSPLIT_TILES else 1
    if count > splits * _MOST_PER_CTA:
        raise ValueError(f"{rows} rows of {count} elements are too long for a radix select")
    return _RadixLayout(STREAMING_THREADS, splits, ceil_div(tiles, splits))


def _launch_radix(
    plan: Plan,
    x: rt.ArrayView,
    chunks: Chunks | None,
    values: rt.ArrayView | None,
    indices: rt.ArrayView,
    largest: bool,
    sorted_items: int = 0,
) -> None:
    threads, splits, tiles = _radix_layout(plan, x, chunks)
    rows, worst, teams = FastUnravel.of(x.shape[:-1]), _worst(x.dtype, largest), None
    if splits > 1:
        totals = plan.workspace((rows.size, x.dtype.itemsize, BINS), ox.i64, zeroed=True)
        teams = Team(totals, plan.workspace((rows.size, splits, 2), ox.i64))
    plan.launch(
        _radix_kernel(threads).configure((rows.size, splits)),
        *(x, chunks, values, indices, rows, worst, tiles, teams, largest, sorted_items),
    )


@functools.cache
def _radix_kernel(threads: int) -> ox.Kernel:
    ctas = min(RESIDENT_THREADS // threads, MOST_RESIDENT_CTAS)
    return hand_tuned(block=threads, min_blocks=ctas)(select_by_radix)


def _worst(dtype: DType, largest: bool) -> Number:
    """The number that beats no other."""
    if is_float(dtype) and not largest:
        return dtype.type(math.nan)
    return identity_of_extreme(dtype, largest)
