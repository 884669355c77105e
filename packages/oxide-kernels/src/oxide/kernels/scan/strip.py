"""A strip of neighbouring columns, which a block goes down a tile at a time.

The block's threads form a grid, `lanes` across and `chunks` down. Each has `depth` consecutive rows
of `vector` columns in its registers.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import oxide.lang as ox
from oxide.kernels.indexing import count_parts, part
from oxide.kernels.scan import tuning
from oxide.kernels.scan.exchange import Slots
from oxide.kernels.scan.rules import Rule, Value
from oxide.kernels.scan.runs import Arrays


class StripShape(NamedTuple):
    vector: int
    """If over 1, the arrays' axes are (*columns, rows, vector). Otherwise they lack the last."""
    depth: int
    narrow: int | None
    """The lanes of a strip so narrow that its tiles must be rearranged in shared memory."""


@dataclass(frozen=True)
class Abreast(Rule):
    """Another rule in several columns at once, whose values are laid end to end."""

    inner: Rule
    columns: int

    @property
    def identity(self) -> Value:
        return self.join([self.inner.identity] * self.columns)

    def term(self, elements: Value) -> Value:
        """From each input's elements in these columns."""
        return self.join([self.inner.term(each) for each in zip(*elements, strict=True)])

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
        self, rule: Rule, arrays: tuple[Arrays, Arrays], number: int, lanes: int, shape: StripShape
    ) -> None:
        self.rule, self.shape = Abreast(rule, shape.vector), shape
        self.lanes = lanes = lanes if shape.narrow is None else shape.narrow
        self.chunks = ox.block.size // lanes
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
        if shape.narrow is not None:
            self.staging = Slots((self.tile_rows + shape.depth, lanes), self.rule.identity)

    def load(self, top: int) -> list[Value]:
        """This thread's rows of the tile that starts at row `top`, as operands."""
        rule, shares = self.rule, [self._share(x, top) for x in self.sources]
        loaded = zip(*[self._read(share) for share in shares], strict=True)
        values = [
            rule.term(row) if n < len(shares[0]) else rule.identity for n, row in enumerate(loaded)
        ]
        return self._rearranged(values, to_consecutive=True)

    def store(self, top: int, values: list[Value]) -> None:
        rows = [self.rule.split(value) for value in self._rearranged(values, to_consecutive=False)]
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
        for level in range((chunks - 1).bit_length()):
            distance = 1 << level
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
        if self.shape.narrow is None:
            return column[top + self.chunk * self.shape.depth :]
        return column[top + self.chunk :: self.chunks]  # So a warp's accesses are adjacent.

    def _read(self, share: Any) -> tuple[Any, ...]:
        def row(n: int) -> Any:
            return (share[n],) if share.ndim == 1 else ox.load_vector(share[n], 0, vector)

        vector, depth, _ = self.shape
        if len(share) >= depth:  # Nearly always, and then nothing stands between the loads.
            return tuple(row(n) for n in range(depth))
        blank = (share.dtype.type(0),) * vector
        return tuple(row(n) if n < len(share) else blank for n in range(depth))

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

    def _rearranged(self, values: list[Value], to_consecutive: bool) -> list[Value]:
        """Trade the rows that threads access for those that they scan, or back."""
        if self.shape.narrow is None:
            return values
        spread = [self.chunk + n * self.chunks for n in range(self.shape.depth)]
        consecutive = [self.chunk * self.shape.depth + n for n in range(self.shape.depth)]
        given, taken = (spread, consecutive) if to_consecutive else (consecutive, spread)
        is_in_grid = self.chunk < self.chunks
        if is_in_grid:
            for row, value in ox.unroll(zip(given, values, strict=True)):
                self.staging[row, self.lane] = value
        ox.block.sync()
        return [self.staging[row, self.lane] if is_in_grid else self.rule.identity for row in taken]
