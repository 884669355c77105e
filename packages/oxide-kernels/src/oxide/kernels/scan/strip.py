"""A strip of neighbouring columns, which a block goes down a tile at a time.

The block's threads form a grid, `lanes` across and `chunks` down. Each has `depth` consecutive rows
of `vector` columns in its registers.
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import oxide.lang as ox
from oxide.kernels.collective.tile_status import Slots
from oxide.kernels.dispatch.indexing import count_parts, part
from oxide.kernels.scan import tuning
from oxide.kernels.scan.rules import Rule, Value
from oxide.kernels.scan.runs import Arrays

_SECTOR_WORDS = 8


class StripShape(NamedTuple):
    vector: int
    """If over 1, the arrays' axes are (*columns, rows, vector). Otherwise they lack the last."""
    depth: int
    lanes: int
    is_narrow: bool
    """Rows are so short that tiles must be rearranged in shared memory."""
    buffers: int
    """The tiles that shared memory can keep."""

    def chunks(self, threads: int) -> int:
        """Rows that a block accesses at once come to whole sectors, if that costs few threads."""
        most = threads // self.lanes
        return most - most % _SECTOR_WORDS if self.is_narrow and most > 2 * _SECTOR_WORDS else most


@dataclass(frozen=True)
class Abreast(Rule):
    """Another rule in several columns at once, whose values are laid end to end."""

    inner: Rule
    columns: int

    @property
    def identity(self) -> Value:
        return self.join([self.inner.identity] * self.columns)

    def lift(self, elements: Value) -> Value:
        """From each input's elements in these columns."""
        return self.join([self.inner.lift(each) for each in zip(*elements, strict=True)])

    def combine(self, earlier: Value, later: Value) -> Value:
        return self.join(self.inner.combine_each(self.split(earlier), self.split(later)))

    def split(self, value: Value) -> list[Value]:
        fields = len(self.inner.identity)
        return [value[at : at + fields] for at in range(0, len(value), fields)]

    def join(self, values: Any) -> Value:
        return tuple(field for value in values for field in value)


class Strip:
    """One thread's part in the `number`th strip."""

    def __init__(
        self, rule: Rule, arrays: tuple[Arrays, Arrays], number: int, shape: StripShape
    ) -> None:
        self.rule, self.shape = Abreast(rule, shape.vector), shape
        self.lanes = lanes = shape.lanes
        self.chunks = shape.chunks(ox.block.size)
        self.chunk, self.lane = divmod(ox.block.rank, lanes)
        self.tile_rows = self.chunks * shape.depth

        inputs, results = arrays
        for x in ox.unroll((*inputs, *results)):
            assert shape.vector == 1 or x.shape[-1] == shape.vector
        leading = inputs[0].ndim - (1 if shape.vector == 1 else 2)
        column, columns = number * lanes + self.lane, count_parts(inputs[0], leading)
        self.length = inputs[0].shape[leading]
        self.is_active = column < columns and self.chunk < self.chunks
        self.sources = tuple(part(x, min(column, columns - 1), leading) for x in inputs)
        self.targets = tuple(part(out, min(column, columns - 1), leading) for out in results)

        self.posts, self.turn = Slots((2, ox.block.size), self.rule.identity), 0
        if shape.buffers:
            self.buffers = Slots((shape.buffers, self.tile_rows, lanes), self.rule.identity)

    def load(self, top: int) -> list[Value]:
        """The rows that this thread accesses in the tile from row `top`, as operands."""
        rule, shares = self.rule, [self._share(x, top) for x in self.sources]
        rows, there = range(self.shape.depth), min(len(share) for share in shares)

        def read(n: int) -> Value:
            return tuple(self._row(share, n) for share in shares)

        if there >= len(rows):  # Nearly always, and then nothing stands between the loads.
            values = tuple(map(rule.lift, [read(n) for n in rows]))
        else:
            values = tuple(rule.lift(read(n)) if n < there else rule.identity for n in rows)
        return list(values)

    def scan_tile(
        self, loaded: list[Value], buffer: int, carry: Value, exclusive: bool
    ) -> tuple[list[Value], Value]:
        """For the block: this thread's consecutive results behind `carry`, and the tile's total."""
        if self.shape.is_narrow:
            self._put(buffer, self._accessed(), loaded)
            ox.block.sync()
            loaded = self._get(buffer, self._consecutive())
        running = list(itertools.accumulate(loaded, self.rule.combine))
        above, total = self.scan_down(running[-1], self.chunks)
        before = self.rule.combine(carry, above)
        values = [self.rule.combine(before, value) for value in running]
        return [before, *values[:-1]] if exclusive else values, total

    def keep(self, buffer: int, values: list[Value]) -> None:
        """Put aside what `scan_tile` gave."""
        self._put(buffer, self._consecutive(), values)

    def kept(self, buffer: int) -> list[Value]:
        """After `keep` and a barrier: the rows that this thread accesses."""
        return self._get(buffer, self._accessed())

    def store(self, top: int, values: list[Value]) -> None:
        """Write the rows that this thread accesses."""
        rows = [[*map(self.rule.inner.finish, self.rule.split(value))] for value in values]
        for field, out in ox.unroll(enumerate(self.targets)):
            numbers = [[out.dtype.type(value[field]) for value in row] for row in rows]
            self._write(self._share(out, top), numbers)

    def prefetch(self, top: int) -> None:
        """Bring a tile into L2. Neighbours whose elements share a sector take its rows in turn."""
        for x in ox.unroll(self.sources):
            share = self._share(x, top)
            sharers = max(1, tuning.PREFETCH_BYTES // (x.itemsize * self.shape.vector))
            for turn in ox.unroll(range(0, self.shape.depth, sharers)):
                ox.prefetch(share, (turn + ox.block.rank % sharers, 0)[: x.ndim])

    def scan_down(self, value: Value, chunks: int) -> tuple[Value, Value]:
        """For the block: the totals of this lane's threads above this one, and above `chunks`."""
        for level in ox.unroll(range((self.chunks - 1).bit_length())):
            if (distance := 1 << level) < chunks:
                self._post(value)
                if distance <= self.chunk < chunks:
                    value = self.rule.combine(self._posted_by(self.chunk - distance), value)
        self._post(value)
        above = self._posted_by(self.chunk - 1) if self.chunk > 0 else self.rule.identity
        return above, self._posted_by(chunks - 1)

    def broadcast(self, value: Value, chunk: int) -> Value:
        """For the block: the value of that thread in this lane."""
        self._post(value)
        return self._posted_by(chunk)

    def _post(self, value: Value) -> None:
        # With two sets of slots, a fast thread cannot overwrite what a slow one is reading.
        self.turn ^= 1
        self.posts[self.turn & 1, ox.block.rank] = value
        ox.block.sync()

    def _posted_by(self, chunk: int) -> Value:
        return self.posts[self.turn & 1, (chunk * self.lanes + self.lane) % ox.block.size]

    def _share(self, column: Any, top: int) -> Any:
        """The view of the rows that this thread accesses in a tile, and of all below."""
        if not self.is_active:
            top = self.length
        if not self.shape.is_narrow:
            return column[top + self.chunk * self.shape.depth :]
        return column[top + self.chunk :: self.chunks]  # So a warp's accesses are adjacent.

    def _row(self, share: Any, n: int) -> tuple[Any, ...]:
        return (share[n],) if share.ndim == 1 else ox.load_vector(share[n], 0, self.shape.vector)

    def _write(self, share: Any, rows: list[list[Any]]) -> None:
        def put(n: int) -> None:
            if share.ndim == 1:
                share[n] = rows[n][0]
            else:
                ox.store_vector(share[n], 0, rows[n])

        if len(share) >= len(rows):
            for n in ox.unroll(range(len(rows))):
                put(n)
        elif len(share):
            for n in ox.unroll(range(len(rows))):
                if n < len(share):
                    put(n)

    def _consecutive(self) -> list[int]:
        return [self.chunk * self.shape.depth + n for n in range(self.shape.depth)]

    def _accessed(self) -> list[int]:
        if not self.shape.is_narrow:
            return self._consecutive()
        return [self.chunk + n * self.chunks for n in range(self.shape.depth)]

    def _put(self, buffer: int, rows: list[int], values: list[Value]) -> None:
        if self.chunk < self.chunks:
            for row, value in ox.unroll(zip(rows, values, strict=True)):
                self.buffers[buffer, row, self.lane] = value

    def _get(self, buffer: int, rows: list[int]) -> list[Value]:
        if self.chunk < self.chunks:
            values = tuple(self.buffers[buffer, row, self.lane] for row in rows)
        else:
            values = (self.rule.identity,) * len(rows)
        return list(values)
