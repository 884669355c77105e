"""The counting kernel of `histogram` and `bincount`. `heuristics.py` chooses how to launch it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import oxide.lang as ox
from oxide.kernels.collective.monoid import Element
from oxide.kernels.collective.tiles import Number, assume_same_shape, load_vector
from oxide.kernels.dispatch.indexing import FastUnravel, ceil_div
from oxide.kernels.dispatch.plan import hand_tuned
from oxide.kernels.histograms.binning import EqualBinner, OwnValue, Rule
from oxide.kernels.histograms.sums import Adder, Sums
from oxide.kernels.histograms.tables import LANES, ByteTable, Table

THREADS = 1024
"""In a CTA, which has an SM to itself, so that there are as few tables to flush as can be."""
_DIRECT_TILES = 2**15
"""For each warp between flushes. With up to 64 elements a lane, no u32 count overflows."""
MOST_CELLS = 2**30
"""In a window, whose cells are numbered by u32s."""


class Config(NamedTuple):
    """The kernel's constants."""

    table: str
    """`"bytes"`, `"shared"` or `"cached"`."""
    width: int
    loads: int
    """Each lane has `loads` vectors of `width` elements in flight."""
    samples: bool
    """Counting would take several windows, so a sample decides whether one cached pass will do."""
    is_alone: bool
    """The grid is one CTA, which also does the work of `prepare_bins`."""


class Limits(NamedTuple):
    """The kernel's tuning that needs no code of its own."""

    direct: int
    cached: int
    """The most cells that one pass accumulates, with each kind of table."""
    passes: int
    """If float sums in direct tables would take more passes than this, they go through caches."""
    cached_tiles: int
    """For each warp between the flushes of a cache."""
    repeats: int
    """If each run of 32 sampled elements has so many that share a bin, caches take nearly all."""


@hand_tuned(block=THREADS, fma=False)
def prepare_bins(rule: Rule, totals: ox.Mut, summary: ox.Mut) -> None:
    """Zeroes the totals, and writes the edges or zeroes the greatest element."""
    ox.grid.wait_for_previous()
    _clear(rule, totals, summary)
    rule.write_edges(summary)


@hand_tuned(block=THREADS, min_blocks=1, fma=False)
def count_bins(
    inputs: Sequence[ox.Array],
    positions: FastUnravel,
    rule: Rule,
    sums: Sums | None,
    totals: ox.Mut,
    out: ox.Mut,
    summary: ox.Mut,
    limits: Limits,
    config: ox.Const[Config],
) -> None:
    """Counts the elements of `inputs[0]` in each bin, or sums their weights, `inputs[1]`.

    The bins are taken in *windows* that fit shared memory or L2, with a pass over the input for
    each. In a pass, every CTA accumulates its elements in its own table, and flushes that to the
    totals. Counts are accumulated in `out`, which is then also `totals`. Sums are accumulated in a
    workspace, and after a grid barrier each is rounded to `out`, and zeroed for the next window.

    `summary` is a histogram's edges, or gets the greatest element for `bincount`.
    """
    assume_same_shape(inputs)
    ox.grid.wait_for_previous()
    if config.is_alone:
        _clear(rule, totals, summary)
    bins, kind = len(out), inputs[0].dtype.type
    binner, greatest = rule.binner(bins), rule.word.type(0) if type(rule) is OwnValue else None
    source = _Source(inputs, positions, config.width, config.loads)

    def slot_of(x: Number) -> Number:
        nonlocal greatest
        slot = binner.slot(x)
        if greatest is not None:
            greatest = max(greatest, slot)
        return slot

    if config.table == "bytes":
        patterns = ByteTable(totals, kind, slot_of)
        source.sweep(patterns, _DIRECT_TILES, lambda element: patterns.count(element[0]))
    else:
        adder = None if sums is None else sums.adder()
        cells = 1 if adder is None else adder.cells
        is_shared = config.table == "shared"
        if adder is None:
            is_clustered = config.samples and source.has_repeats(binner.slot, limits.repeats)
            is_direct = quick_is_direct = is_shared and not is_clustered
        else:
            # A weight is much code, so only the expected kind of table gets an unrolled loop.
            is_clustered, quick_is_direct = False, is_shared
            is_direct = is_shared and bins <= limits.direct // cells * limits.passes
        most = limits.direct if is_direct else MOST_CELLS if is_clustered else limits.cached
        windows = max(ceil_div(bins, max(most // cells, 1)), 1)
        window = max(ceil_div(bins, windows), 1)
        tiles = _DIRECT_TILES if is_direct else max(limits.cached_tiles, 1)
        for first in range(0, bins, window):
            size = min(window, bins - first)
            part = totals[first : first + size] if adder is None else totals[: size * cells]
            table = Table(part, adder is not None, is_direct)
            add = partial(_add, table, adder, ox.i64(first), ox.u32(size))
            quick_slot, is_quick = slot_of, adder is None or is_direct == is_shared
            if type(binner) is EqualBinner:
                quick_slot, is_quick = binner.quick_slot, is_quick and binner.is_regular
            quickly = partial(add, quick_is_direct, quick_slot)
            source.sweep(table, tiles, partial(add, is_direct, slot_of), quickly, is_quick)
            if adder is not None:
                everyone = ox.block if config.is_alone else ox.grid
                everyone.sync()
                for place in ox.grid.stride(size):
                    own = part[place * cells : (place + 1) * cells]
                    out[first + place] = out.dtype.type(adder.total(own))
                    own.fill(0)
                if first + size < bins:
                    everyone.sync()

    if greatest is not None:
        # Extending the sign leaves a negative element greater than any other.
        is_signed = inputs[0].dtype.kind == "i" and greatest.itemsize == 4
        _publish_greatest(ox.u64(ox.i32(greatest) if is_signed else greatest), summary)
    if config.is_alone:
        rule.write_edges(summary)


def _clear(rule: Rule, totals: ox.Mut, summary: ox.Mut) -> None:
    for cell in ox.grid.stride(len(totals)):
        totals[cell] = 0
    if type(rule) is OwnValue and ox.grid.rank == 0:
        summary[()] = 0


def _publish_greatest(own: ox.u64, summary: ox.Mut) -> None:
    """A block's `reduce` would take 8 KiB of shared memory from the table."""
    of_warps, own = ox.shared(THREADS // LANES, ox.u64), ox.warp.reduce(max, own)
    if ox.warp.rank == 0:
        of_warps[ox.warp.index_in_block()] = own
    ox.block.sync()
    if ox.block.rank == 0:
        ox.atomic.max(summary, (), max(ox.load_vector(of_warps, 0, len(of_warps))))


def _add(
    table: Table,
    adder: Adder | None,
    first: ox.i64,
    size: ox.u32,
    is_direct: bool,
    slot_of: Callable[[Number], Number],
    element: Element,
) -> None:
    """Accumulate the element, if it is in one of the `size` bins from `first`."""
    slot = slot_of(element[0])
    word = type(slot)
    place = ox.u32(min(slot - word(first), word(size)))

    def add(cell: ox.u32, term: Number) -> None:
        if is_direct:
            table.add_directly(cell, term)
        elif term and place < size:
            table.add_through_cache(cell, term)

    if adder is None:
        add(place, 1)
    elif place < size:
        cell, terms = adder.terms(element[1])
        for k, term in ox.unroll(enumerate(terms)):
            add(place * ox.u32(adder.cells) + cell + k, term)


class _Source(NamedTuple):
    """The inputs, in tiles of one warp each: `loads` vectors of `width` elements for each lane."""

    arrays: Sequence[ox.Array]
    positions: FastUnravel
    width: int
    loads: int

    @property
    def length(self) -> int:
        # An array's own length, where that will do, removes the bounds checks.
        return len(self.arrays[0]) if self.arrays[0].ndim == 1 else self.positions.size

    def has_repeats(self, slot_of: Callable[[Number], Number], least: int) -> bool:
        """Whether, of the adjacent elements that each warp samples, so many share a slot."""
        start = self.length // (THREADS // LANES) * ox.warp.index_in_block()
        ((x, *_),) = self._load(min(start + ox.warp.rank, self.length - 1), 1)
        is_repeated = ox.warp.match_any(slot_of(x)).bit_count() > 1
        return ox.block.all(ox.warp.ballot(is_repeated).bit_count() >= least)

    def sweep(
        self,
        table: Table | ByteTable,
        tiles: int,
        add: Callable[[Element], None],
        add_quickly: Callable[[Element], None] | None = None,
        is_quick: bool = True,
    ) -> None:
        """`add` every element once, and flush the table each time a warp has had so many `tiles`.

        `add_quickly` does the same if `is_quick`. If not, `add` is much code, and is not unrolled.
        """
        length, width, run = self.length, self.width, LANES * self.width
        whole, warps = length // (run * self.loads), ox.grid_dim.x * (THREADS // LANES)
        own = ox.warp.index_in_block() * ox.grid_dim.x + ox.block_idx.x
        for begin in range(0, whole + 1, warps * tiles):
            table.clear()
            ox.block.sync()
            for tile in range(begin + own, min(begin + warps * tiles, whole), warps):
                start = tile * run * self.loads + ox.warp.rank * width
                if is_quick:
                    vectors = [self._load(start + n * run, width) for n in range(self.loads)]
                    for element in ox.unroll([each for vector in vectors for each in vector]):
                        (add_quickly or add)(element)
                else:
                    for n in range(self.loads):
                        for element in ox.unroll(self._load(start + n * run, width)):
                            add(element)
            if begin == 0:
                for position in range(
                    whole * run * self.loads + ox.grid.rank, length, ox.grid.size
                ):
                    add(self._load(position, 1)[0])
            ox.block.sync()
            table.flush()
            ox.block.sync()

    def _load(self, position: int, count: int) -> list[Element]:
        *row, column = self.positions.indices(position)
        rows = [ox.cache_hint(x, "evict_first")[(*row, ...)] for x in self.arrays]
        return [*zip(*(load_vector(x, column, count) for x in rows), strict=True)]
