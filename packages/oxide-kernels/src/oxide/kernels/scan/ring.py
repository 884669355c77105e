"""One block's tiles of a long sequence, on their way through shared memory."""

from typing import NamedTuple

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import load_run
from oxide.kernels.scan import runs, tuning
from oxide.kernels.scan.rules import Rule, Value
from oxide.kernels.scan.runs import Arrays


class RingShape(NamedTuple):
    """Each worker has `rows` rows of a tile, in which each lane has a run of `width` elements."""

    rows: int
    width: int
    by_tma: bool

    @property
    def length(self) -> int:
        return tuning.WORKERS * self.rows * ox.warp.size * self.width


class Ring:
    """Step `n` has the block's `n`th tile. In reverse, tiles and runs count from the far end."""

    def __init__(self, inputs: Arrays, tiles: int, shape: RingShape, reverse: bool) -> None:
        self.inputs, self.tiles, self.shape, self.reverse = inputs, tiles, shape, reverse
        self.size, self.length = inputs[0].size, shape.length
        self.buffers = [ox.shared((tuning.STAGES, self.length), x.dtype) for x in inputs]
        self.arrivals = ox.MBarriers(tuning.STAGES) if shape.by_tma else None

    def tile(self, step: int) -> int:
        return step * ox.grid_dim.x + ox.block_idx.x

    def start(self, step: int) -> int:
        """Where the tile lies in the arrays, so that only their last is ever cut short."""
        return (self.tiles - 1 - self.tile(step) if self.reverse else self.tile(step)) * self.length

    def is_whole(self, step: int) -> bool:
        return 0 <= self.start(step) <= self.size - self.length

    def places(self) -> list[int]:
        """How far into a tile's scan this thread's runs come."""
        rows, width = self.shape.rows, self.shape.width
        first = (ox.warp.index_in_block() * rows * ox.warp.size + ox.warp.rank) * width
        return [first + row * ox.warp.size * width for row in range(rows)]

    def offsets(self) -> list[int]:
        """Where they lie in the tile."""
        last = self.length - self.shape.width
        return [last - place if self.reverse else place for place in self.places()]

    def fetch(self, step: int) -> None:
        """For one thread: start to fill a free stage, if a bulk copy can."""
        if self.arrivals is None:
            return
        start, arrival = self.start(step), self.arrivals[step % tuning.STAGES]
        if self.is_whole(step):
            arrival.arrive(expect_bytes=self.length * sum(x.itemsize for x in self.inputs))
            for x, buffer in ox.unroll(zip(self.inputs, self._stage(step), strict=True)):
                ox.tma.load_run(buffer, x[start : start + self.length], arrival)
        elif self.reverse and self.tile(step) == 0:
            arrival.arrive()  # The short tile comes first, and later ones count on its phase.

    def receive(self, step: int) -> None:
        """Wait for the bulk copy, or else load this thread's own runs."""
        stage = step % tuning.STAGES
        if self.arrivals is not None and (self.reverse or self.is_whole(step)):
            self.arrivals[stage].wait(step // tuning.STAGES)
            if self.is_whole(step):
                return
        for x, buffer in ox.unroll(zip(self.inputs, self.buffers, strict=True)):
            loaded = [load_run(x, self.start(step) + at, self.shape.width) for at in self.offsets()]
            for at, run in ox.unroll(zip(self.offsets(), loaded, strict=True)):
                if self.arrivals is None and x.ndim == 1 and tuning.PREFETCH_STEPS:
                    ox.prefetch(x, self.start(step + tuning.PREFETCH_STEPS) + at)
                ox.store_vector(buffer[stage], at, run)
        if self.arrivals is not None:  # In reverse, bulk copies follow into this stage.
            ox.fence_async()

    def terms(self, step: int, rule: Rule) -> list[list[Value]]:
        """This thread's runs as operands, in the order of the scan."""
        loaded = [runs.load(self._stage(step), at, self.shape.width) for at in self.offsets()]
        if (rule.takes_padding and not self.reverse) or self.is_whole(step):
            found = tuple(tuple(rule.lift(each) for each in run) for run in loaded)
        else:
            left = self.size - self.start(step)
            pairs = zip(loaded, self.offsets(), strict=True)
            found = tuple(tuple(runs.terms(rule, run, left - at)) for run, at in pairs)
        return [list(run[::-1] if self.reverse else run) for run in found]

    def store(self, results: Arrays, step: int, row: int, values: list[Value]) -> None:
        at = self.start(step) + self.offsets()[row]
        runs.store(results, at, values[::-1] if self.reverse else values)

    def _stage(self, step: int) -> Arrays:
        return tuple(buffer[step % tuning.STAGES] for buffer in self.buffers)
