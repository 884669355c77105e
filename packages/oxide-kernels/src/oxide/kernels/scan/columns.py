"""The kernels that scan across memory, as down the columns of a matrix.

The columns are cut into *panels* of adjacent ones, and a CTA goes down a panel one tile at a time.
Its threads form a grid, `across` wide and `down` deep. Each has `depth` consecutive rows of `width`
columns in its registers.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import oxide.lang as ox
from oxide.kernels.collective import tile_status
from oxide.kernels.collective.block import SharedPartials
from oxide.kernels.collective.monoid import Element, Monoid, Partial
from oxide.kernels.collective.tiles import SECTOR_BYTES, Vector, load_vector, store_vector
from oxide.kernels.dispatch.indexing import ceil_div, count_subarrays, subarray
from oxide.kernels.dispatch.plan import hand_tuned

THREADS = 256
"""In a CTA of `column_scan`."""
SPLIT_THREADS = 512
"""On an SM, in all its CTAs of `split_column_scan`."""
COUNTER_WORDS = 16
"""The counter that every CTA polls has a cache line to itself."""

_SECTOR_WORDS = 8


class PanelShape(NamedTuple):
    width: int
    """If over 1, the arrays' axes are (*columns, rows, width). Otherwise they lack the last."""
    depth: int
    across: int
    is_narrow: bool
    """Rows are so short that accesses coalesce only if tiles are transposed in shared memory."""
    buffers: int
    """The tiles that shared memory holds."""

    def down(self, threads: int) -> int:
        """The rows that a CTA accesses at once make whole sectors, if that idles few threads."""
        most = threads // self.across
        return most - most % _SECTOR_WORDS if self.is_narrow and most > 2 * _SECTOR_WORDS else most


@dataclass(frozen=True)
class Vectorised(Monoid):
    """Another monoid in `width` columns at once. A partial is theirs, concatenated."""

    inner: Monoid
    width: int

    @property
    def identity(self) -> Partial:
        return _concatenated([self.inner.identity] * self.width)

    def lift(self, element: Element) -> Partial:
        """`element` has a vector from each input."""
        return _concatenated([self.inner.lift(each) for each in zip(*element, strict=True)])

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        return _concatenated([*map(self.inner.combine, self.split(earlier), self.split(later))])

    def split(self, partial: Partial) -> list[Partial]:
        fields = len(self.inner.identity)
        return [partial[at : at + fields] for at in range(0, len(partial), fields)]


def _concatenated(partials: Iterable[Partial]) -> Partial:
    return tuple(field for partial in partials for field in partial)


class Panel:
    """One thread's view of the panel that the grid's x selects. It is at (`x`, `y`) in its CTA.

    A thread *scans* consecutive rows of a tile. It also *accesses* those in global memory, unless
    the panel is narrow: then it accesses every `down`th row, so that a warp's accesses coalesce.
    """

    def __init__(
        self,
        monoid: Monoid,
        inputs: Sequence[ox.Array],
        results: Sequence[ox.Mut],
        shape: PanelShape,
    ) -> None:
        self.monoid, self.shape = Vectorised(monoid, shape.width), shape
        self.down = shape.down(ox.block.size)
        self.y, self.x = divmod(ox.block.rank, shape.across)
        self.tile_rows = self.down * shape.depth

        for array in ox.unroll((*inputs, *results)):
            assert shape.width == 1 or array.shape[-1] == shape.width
        leading = inputs[0].ndim - (1 if shape.width == 1 else 2)
        column, columns = (
            ox.block_idx.x * shape.across + self.x,
            count_subarrays(inputs[0], leading),
        )
        self.length = inputs[0].shape[leading]
        self.is_active = column < columns and self.y < self.down
        self.sources = tuple(subarray(x, min(column, columns - 1), leading) for x in inputs)
        self.targets = tuple(subarray(out, min(column, columns - 1), leading) for out in results)

        self.exchange, self.phase = SharedPartials((2, ox.block.size), self.monoid), 0
        if shape.buffers:
            axes = shape.buffers, self.tile_rows, shape.across
            self.buffers = SharedPartials(axes, self.monoid)

    def load(self, top: int) -> list[Partial]:
        """The rows that this thread accesses in the tile that starts at row `top`."""
        monoid, views = self.monoid, [self._rows_from(x, top) for x in self.sources]
        rows, valid = range(self.shape.depth), min(len(view) for view in views)

        def read(n: int) -> Element:
            return tuple(load_vector(*_vector_at(view, n), self.shape.width) for view in views)

        if valid >= len(rows):  # Nearly always, and then no branch stands between the loads.
            partials = tuple(map(monoid.lift, [read(n) for n in rows]))
        else:
            partials = tuple(monoid.lift(read(n)) if n < valid else monoid.identity for n in rows)
        return list(partials)

    def scan_tile(
        self, loaded: list[Partial], buffer: int, prefix: Partial, exclusive: bool
    ) -> tuple[list[Partial], Partial]:
        """The results of the rows that this thread scans, and the tile's aggregate. Collective."""
        if self.shape.is_narrow:
            self._put(buffer, self._accessed(), loaded)
            ox.block.sync()
            loaded = self._get(buffer, self._scanned())
        running = list(itertools.accumulate(loaded, self.monoid.combine))
        above, aggregate = self.scan_down(running[-1], self.down)
        before = self.monoid.combine(prefix, above)
        results = [self.monoid.combine(before, partial) for partial in running]
        return [before, *results[:-1]] if exclusive else results, aggregate

    def stage(self, buffer: int, results: list[Partial]) -> None:
        """Write what `scan_tile` gave to shared memory."""
        self._put(buffer, self._scanned(), results)

    def unstage(self, buffer: int) -> list[Partial]:
        """After `stage` and a barrier: the results of the rows that this thread accesses."""
        return self._get(buffer, self._accessed())

    def store(self, top: int, results: list[Partial]) -> None:
        """Write the rows that this thread accesses."""
        rows = [[*map(self.monoid.inner.finish, self.monoid.split(each))] for each in results]
        for field, out in ox.unroll(enumerate(self.targets)):
            vectors = [[out.dtype.type(numbers[field]) for numbers in row] for row in rows]
            _store_rows(self._rows_from(out, top), vectors)

    def prefetch(self, top: int) -> None:
        """Bring a tile into L2. Threads whose elements share a sector divide its rows."""
        for x in ox.unroll(self.sources):
            view = self._rows_from(x, top)
            sharers = max(1, SECTOR_BYTES // (x.itemsize * self.shape.width))
            for row in ox.unroll(range(0, self.shape.depth, sharers)):
                ox.prefetch(view, (row + ox.block.rank % sharers, 0)[: x.ndim])

    def scan_down(self, partial: Partial, count: int) -> tuple[Partial, Partial]:
        """A Hillis-Steele scan along y: the total above this thread, and that of the first `count`.

        Every thread of the CTA calls this.
        """
        for level in ox.unroll(range((self.down - 1).bit_length())):
            if (distance := 1 << level) < count:
                self._send(partial)
                if distance <= self.y < count:
                    partial = self.monoid.combine(self._receive(self.y - distance), partial)
        self._send(partial)
        above = self._receive(self.y - 1) if self.y > 0 else self.monoid.identity
        return above, self._receive(count - 1)

    def broadcast(self, partial: Partial, y: int) -> Partial:
        """The partial of the thread at this one's x and that `y`. Collective."""
        self._send(partial)
        return self._receive(y)

    def _send(self, partial: Partial) -> None:
        # With double buffering, a fast thread cannot overwrite what a slow one is reading.
        self.phase ^= 1
        self.exchange[self.phase & 1, ox.block.rank] = partial
        ox.block.sync()

    def _receive(self, y: int) -> Partial:
        return self.exchange[self.phase & 1, (y * self.shape.across + self.x) % ox.block.size]

    def _rows_from(self, column: ox.Mut, top: int) -> ox.Mut:
        """A view whose first `depth` rows are those that this thread accesses in a tile."""
        if not self.is_active:
            top = self.length
        if self.shape.is_narrow:
            return column[top + self.y :: self.down]
        return column[top + self.y * self.shape.depth :]

    def _scanned(self) -> list[int]:
        return [self.y * self.shape.depth + n for n in range(self.shape.depth)]

    def _accessed(self) -> list[int]:
        if not self.shape.is_narrow:
            return self._scanned()
        return [self.y + n * self.down for n in range(self.shape.depth)]

    def _put(self, buffer: int, rows: list[int], partials: list[Partial]) -> None:
        if self.y < self.down:
            for row, partial in ox.unroll(zip(rows, partials, strict=True)):
                self.buffers[buffer, row, self.x] = partial

    def _get(self, buffer: int, rows: list[int]) -> list[Partial]:
        if self.y < self.down:
            partials = tuple(self.buffers[buffer, row, self.x] for row in rows)
        else:
            partials = (self.monoid.identity,) * len(rows)
        return list(partials)


def _vector_at(view: ox.Mut, row: int) -> tuple[ox.Mut, int]:
    """The 1-d array that holds a row's vector, and where in it that starts."""
    return (view, row) if view.ndim == 1 else (view[row], 0)


def _store_rows(view: ox.Mut, vectors: Sequence[Vector]) -> None:
    if len(view) >= len(vectors):
        for n, vector in ox.unroll(enumerate(vectors)):
            store_vector(*_vector_at(view, n), vector)
    elif len(view):
        for n, vector in ox.unroll(enumerate(vectors)):
            if n < len(view):
                store_vector(*_vector_at(view, n), vector)


@hand_tuned(block=THREADS, min_blocks=3)
def column_scan(
    monoid: Monoid,
    inputs: Sequence[ox.Array],
    results: Sequence[ox.Mut],
    exclusive: ox.Const[bool],
    shape: ox.Const[PanelShape],
) -> None:
    """One CTA scans each panel from top to bottom, with the prefix in its threads' registers.

    For each tile, a thread scans its own rows, and shared memory scans the threads' totals.
    """
    panel = Panel(monoid, inputs, results, shape)
    prefix = panel.monoid.identity
    for top in range(0, panel.length, panel.tile_rows):
        scanned, aggregate = panel.scan_tile(panel.load(top), 0, prefix, exclusive)
        if shape.is_narrow:
            panel.stage(0, scanned)
            ox.block.sync()
            scanned = panel.unstage(0)
        panel.store(top, scanned)
        prefix = panel.monoid.combine(prefix, aggregate)


@functools.cache
def split_column_kernel(ctas_per_sm: int) -> ox.Kernel:
    return hand_tuned(block=SPLIT_THREADS // ctas_per_sm, min_blocks=ctas_per_sm)(split_column_scan)


def split_column_scan(
    monoid: Monoid,
    inputs: Sequence[ox.Array],
    results: Sequence[ox.Mut],
    workspace: ox.Mut[ox.i64],
    exclusive: ox.Const[bool],
    shape: ox.Const[PanelShape],
    polls: ox.Const[int],
    in_lockstep: ox.Const[bool],
) -> None:
    """A chained scan down each panel, whose tiles the CTAs along the grid's y take in waves.

    As in `single_pass_scan`, every CTA combines all of a wave's aggregates in a fixed order. All
    the threads have one role, and a tile goes through a software pipeline of three steps:

    1. It is loaded and scanned from the identity, its aggregate is published, and it is put in one
       of two buffers of shared memory.
    2. The CTA collects the wave's aggregates. Each thread polls up to `polls` of them.
    3. It is read back, combined with its prefix, and stored.

    With `in_lockstep`, a counter keeps each panel within one step of all the others.

    `workspace` holds statuses with the axes (2, panels, splits, words, across), and that counter.
    Two sets are enough, since a CTA that has published for a step has read all of the one before.
    """
    tile_status.clear(workspace.reshape(len(workspace), 1))
    panel = Panel(monoid, inputs, results, shape)
    monoid, panels, splits = panel.monoid, ox.grid_dim.x, ox.grid_dim.y
    axes = 2, panels, splits, tile_status.count_words(monoid), shape.across
    statuses = workspace[:-COUNTER_WORDS].reshape(axes)[:, ox.block_idx.x, :, :, panel.x]
    published = workspace[-1:]

    def top(step: int) -> int:
        return (step * splits + ox.block_idx.y) * panel.tile_rows

    def flag(step: int) -> int:
        return 1 + step // 2 % 2

    earlier_waves = prefix = monoid.identity
    for step in range(ceil_div(panel.length, splits * panel.tile_rows) + 2):
        loaded, buffer = panel.load(top(step)), step % 2
        if not in_lockstep:  # Where panels share sectors, it only slows the scan.
            panel.prefetch(top(step + 1))
        if step >= 2:
            panel.store(top(step - 2), [monoid.combine(prefix, p) for p in panel.unstage(buffer)])
        if step >= 1:
            if in_lockstep and ox.block.rank == ox.block.size - 1:
                while ox.atomic.load(published, 0) < step * panels * splits:
                    pass
            before, whole = _wave_aggregates(panel, statuses[1 - buffer], flag(step - 1), polls)
            prefix = monoid.combine(earlier_waves, before)
            earlier_waves = monoid.combine(earlier_waves, whole)
        scanned, aggregate = panel.scan_tile(loaded, buffer, monoid.identity, exclusive)
        if panel.y == 0:
            tile_status.publish(statuses[buffer, ox.block_idx.y], aggregate, flag(step))
        if in_lockstep and ox.block.rank == 0:
            ox.atomic.add(published, 0, 1)
        panel.stage(buffer, scanned)


def _wave_aggregates(
    panel: Panel, statuses: ox.Mut, flag: int, polls: int
) -> tuple[Partial, Partial]:
    """The total of a wave's tiles before this CTA's, and that of all. Collective."""
    monoid, split, splits = panel.monoid, ox.block_idx.y, ox.grid_dim.y
    # Each thread along y collects the aggregates of `polls` consecutive CTAs.
    first, before, whole = panel.y * polls, monoid.identity, monoid.identity
    if len(mine := statuses[first:]):
        polled = [mine[min(k, len(mine) - 1)] for k in range(polls)]
        for k, found in ox.unroll(enumerate(tile_status.wait_for(polled, monoid, flag))):
            before = whole if k == split - first else before
            whole = monoid.combine(whole, found) if k < len(mine) else whole
    above, whole = panel.scan_down(whole, ceil_div(splits, polls))
    return panel.broadcast(monoid.combine(above, before), split // polls), whole
