"""A convolution for Hopper: its persistent matmul, with a producer that walks the taps.

A row of the matmul is a pixel of the result, and a column is a filter. The rows of a tile are made
of *runs*: one pixel of consecutive images, or consecutive columns of one image. Under any tap, a
run's inputs are then one box for TMA, which reads the padding as zeros. Runs of images take any
stride, and waste nothing on a small image.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import oxide.lang as ox
from oxide.kernels.conv.rules import Window
from oxide.kernels.conv.words import signed, word
from oxide.kernels.dispatch.indexing import Divisor, Unraveller, divide_up
from oxide.kernels.matmul.hopper import REGISTERS
from oxide.kernels.matmul.outboxes import WARP_ROWS, Outbox
from oxide.kernels.matmul.ring import Ring, multiply
from oxide.kernels.matmul.tilings import Tiling


@dataclass(frozen=True)
class Runs:
    """Each has `length` rows of the matmul, which is a multiple of the rows that a warp holds."""

    of_images: bool
    length: int

    def counts(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """How many cover the images, the rows and the columns of a result."""
        images, rows, cols, _ = shape
        if self.of_images:
            return divide_up(images, self.length), rows, cols
        return images, rows, divide_up(cols, self.length)

    def first_pixel(self, image: int, row: int, col: int) -> tuple[Any, Any, Any]:
        """Of the run with these indices among `counts`."""
        if self.of_images:
            return ox.i64(image) * self.length, row, col
        return image, row, ox.i64(col) * self.length

    def ordered(self, image: Any, row: Any, col: Any) -> tuple[Any, Any, Any]:
        """With the runs' own axis last, as a box needs it."""
        return (row, col, image) if self.of_images else (image, row, col)


@dataclass(frozen=True)
class Schedule:
    """The stacks of tiles, which go across the filters first so that they share pixels in L2."""

    places: Unraveller
    """Of the runs. Those that fill the last tile lie beyond the last image."""
    across: Divisor
    stacks: int

    @staticmethod
    def of(shape: tuple[int, ...], tiling: Tiling, runs: Runs) -> "Schedule":
        places, across = Unraveller.of(runs.counts(shape)), divide_up(shape[-1], tiling.cols)
        down = divide_up(places.size * runs.length, tiling.rows * tiling.stacked)
        return Schedule(places, Divisor.of(across), down * across)

    def tiles(self, tiling: Tiling, runs: Runs) -> Iterator[tuple[Any, Any]]:
        """The first run and the first filter of each tile that this block works on.

        The host has seen that positions fit, so they are i64s, which have no test for overflow.
        """
        blocks = tiling.stacked
        for position in range(ox.block_idx.x // blocks, self.stacks, ox.grid_dim.x // blocks):
            down, across = map(ox.i64, self.across.divide(position))
            tile = down * blocks + ox.cluster.block_rank
            yield tile * (tiling.rows // runs.length), across * tiling.cols


def produce(x: Any, w: Any, window: Window, schedule: Schedule, runs: Runs, ring: Ring) -> None:
    def origin(run: Any) -> tuple[Any, ...]:
        image, row, col = runs.first_pixel(*schedule.places.indices(run))
        return tuple(map(word, (image, *window.origin(ox.i64(row), ox.i64(col)))))

    def load(origins: Any, tap: tuple[int, int], channel: int, first_filter: Any) -> None:
        down, across = map(word, window.reach(*map(ox.i64, tap)))
        with ring.pipeline.produce(ring.a[0].nbytes + ring.b[0].nbytes) as (stage, arrival):
            for run, (image, row, col) in ox.unroll(enumerate(origins)):
                corner = signed(*runs.ordered(image, row + down, col + across), word(channel))
                ox.tma.load(ring.a[stage].band(run, runs.length), x, corner, arrival)
            share = ring.share_of_b(stage)
            mine = first_filter + ox.cluster.block_rank * share.shape[1]
            corner = signed(*map(word, (*tap, channel, mine)))
            ox.tma.load(share, w, corner, arrival, multicast=ring.is_shared)

    for first, first_filter in schedule.tiles(ring.tiling, runs):
        origins = [origin(first + run) for run in range(ring.tiling.rows // runs.length)]
        for row in range(w.shape[0]):
            for col in range(w.shape[1]):
                for channel in range(0, w.shape[2], ring.depth):
                    load(origins, (row, col), channel, first_filter)


def consume(y: Any, schedule: Schedule, runs: Runs, ring: Ring) -> None:
    tiling = ring.tiling
    # The broadcast shows the assembler that a warp agrees, so it uses uniform registers.
    warp = int(ox.warp.broadcast(ox.u32(ox.warp.index_in_block()), 0))
    group, warp = divmod(warp, ox.warpgroup.size // ox.warp.size)
    consumer = (group + tiling.consumers - 1) % tiling.consumers
    total = ox.Accumulator(tiling.cols)
    outbox = Outbox(y, total, consumer, tiling.consumers)
    run, within = divmod(consumer * total.rows + warp * WARP_ROWS, runs.length)
    for first, first_filter in schedule.tiles(tiling, runs):
        multiply(total, ring, consumer, ring.steps, outbox)
        *outer, along = runs.ordered(*runs.first_pixel(*schedule.places.indices(first + run)))
        # Each warp has a run of its own, so this undoes the offset that the outbox gives it.
        outbox.put(total, tuple(outer), along + within - warp * WARP_ROWS, first_filter)
    outbox.close()


def hopper_conv(
    x: ox.Array,
    w: ox.Array,
    y: ox.Mut,
    window: Window,
    schedule: Schedule,
    tiling: ox.Const[Tiling],
    runs: ox.Const[Runs],
) -> None:
    """`x` and `y` are `runs.ordered`, and `w` has its filters last."""
    assert x.shape[-1] == w.shape[-2] > 0
    ring = Ring(x, w, tiling, "CF", tiling.stages(by_tma=True))
    ring.steps = max(ring.steps * w.shape[0] * w.shape[1], 1)
    # Only the widest sums need more than an equal share of the registers.
    is_wide = tiling.consumers == 2
    ox.grid.wait_for_previous()
    if ox.warpgroup.index_in_block() == 0:
        if is_wide:
            ox.warpgroup.set_registers(REGISTERS[0])
        if ox.block.rank == 0:
            produce(x, w, window, schedule, runs, ring)
    else:
        if is_wide:
            ox.warpgroup.set_registers(REGISTERS[1])
        consume(y, schedule, runs, ring)
    if ox.cluster.blocks > 1:
        ox.cluster.sync()
