"""Direct convolution, for when few channels or few filters would leave a GEMM's tiles empty.

A thread computes a *strip* of output pixels in one column, for a few filters. In each step it loads
one column of one channel, through L1, and slides several rows of taps along it in registers. So an
input is loaded once for all the taps, pixels and filters that use it there. Adjacent threads have
adjacent columns, which coalesces their accesses whatever the alignment. The CTA's weights are in
shared memory.
"""

import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.tiles import Number
from oxide.kernels.conv.implicit_gemm import Window
from oxide.kernels.conv.pixels import store_pixels
from oxide.kernels.dispatch.dtypes import accumulator_dtype
from oxide.kernels.dispatch.indexing import FastUnravel
from oxide.kernels.dispatch.plan import hand_tuned
from oxide.kernels.gemm.layouts import wrapped

THREADS = 128
_SHARED_BYTES = 16 * 1024
"""For the weights. The rest of the SM's memory is better spent on L1."""


@dataclass(frozen=True)
class DirectConfig:
    """How the work is divided among the threads."""

    pixels: int
    """In a thread's strip."""
    filters: int
    """Of a thread."""
    filter_lanes: int = 1
    """This many adjacent lanes share a strip, and have different filters."""
    channel_lanes: int = 1
    """Or this many share a strip, and each sums a part of the channels."""
    taps: int = 1
    """The rows of taps in a step."""
    slide: int = 1
    """A pixel of the strip has its first tap where the one before it has this tap."""
    is_ragged: bool = False
    """Whether the last step down a filter has fewer rows."""
    store_width: int = 1
    """Of the vectors of channels in which the result is written."""

    @property
    def name(self) -> str:
        """As it appears in a variant's name."""
        kinds = {"filters": self.filter_lanes, "channels": self.channel_lanes}
        lanes = "".join(f"-{kind}{count}" for kind, count in kinds.items() if count > 1)
        return f"{self.pixels}x{self.filters}{lanes}"

    @property
    def vector(self) -> int:
        """The weights that a thread reads at once."""
        return min(self.filters, 4)

    @property
    def lanes(self) -> int:
        return self.filter_lanes * self.channel_lanes

    @property
    def cta_filters(self) -> int:
        return self.filters * self.filter_lanes

    @property
    def inputs(self) -> int:
        """How many a step loads."""
        return (self.pixels - 1) * self.slide + self.taps

    def filter_at(self, group: int, i: int, lane: int) -> int:
        """A thread's `i`th filter. Lanes interleave what they store, so that NHWC coalesces."""
        (run, within), lanes = divmod(i, self.store_width), self.filter_lanes
        runs = wrapped(group) * (self.filters // self.store_width) + wrapped(run)
        return int(runs * lanes + wrapped(lane) % lanes) * self.store_width + within


class DirectIndex(NamedTuple):
    """Finds a thread's work."""

    window: Window
    spacing: int
    """The output rows between two pixels of a strip. So many strips interleave to make a band."""
    ctas: FastUnravel
    """A CTA's strips, its split of the channels, and its group of filters."""
    split_channels: int
    """In one split. Each split has its own copy of the result's images."""
    strips: FastUnravel
    """A strip's image, band, place in the band, and column."""
    steps: FastUnravel
    """A step's group of channels, group of tap rows, and tap column."""


class _Column:
    """Walks through a strip's steps, and loads the inputs of each. The padding gives zeros."""

    def __init__(
        self, image: ox.Array, at: tuple[ox.u32, ...], index: DirectIndex, config: DirectConfig
    ) -> None:
        self.image, self.index, self.config = image, index, config
        self.top, self.left = map(wrapped, index.window.origin(int(at[0]), int(at[1])))
        self.channel = at[2] + wrapped(ox.block.rank % config.lanes // config.filter_lanes)
        self.tap_row, self.tap_col = ox.u32(0), ox.u32(0)

    def load(self) -> tuple[Number, ...]:
        image, window, config = self.image, self.index.window, self.config
        down, right = map(wrapped, window.dilation)
        pitch = down if config.taps > 1 else wrapped(self.index.spacing) * wrapped(window.stride[0])
        top, col = self.top + self.tap_row * down, self.left + self.tap_col * right
        rows = [top + i * pitch for i in range(config.inputs)]
        zero = image.dtype.type(0)
        if (col < image.shape[1]) & (self.channel < image.shape[2]):
            column = image[:, col, self.channel]
            return tuple(column[row] if row < len(column) else zero for row in rows)
        return (zero,) * config.inputs

    def advance(self) -> None:
        rows, cols = (wrapped(each.value) for each in self.index.steps.inner)
        self.tap_col += 1
        if self.tap_col == cols:
            self.tap_col = ox.u32(0)
            self.tap_row += self.config.taps
            if self.tap_row == rows * self.config.taps:
                self.tap_row = ox.u32(0)
                self.channel += self.config.channel_lanes


def _stage_weights(
    weights: ox.Mut,
    w: ox.Array,
    first: int,
    first_channel: ox.u32,
    group: int,
    steps: FastUnravel,
    config: DirectConfig,
) -> None:
    """Fill `weights` for the steps from `first`."""
    vectors = weights.shape[2]
    last_filter, last_row, last_col, last_channel = (length - 1 for length in w.shape)
    assert all(w.shape)
    for at in ox.block.stride(min(steps.size - first, len(weights)) * vectors * config.lanes):
        rest, lane = divmod(at, config.lanes)
        step, vector = divmod(rest, vectors)
        channels, row, col = map(wrapped, steps.indices(first + step))
        channel = (
            first_channel + channels * config.channel_lanes + wrapped(lane // config.filter_lanes)
        )
        mine = [vector * config.vector + i for i in range(config.vector)]
        # What is clamped is not used, except that a channel after the last meets inputs of zero.
        filters = [min(config.filter_at(group, i, lane), last_filter) for i in mine]
        rows = [min(int(row * config.taps + tap), last_row) for tap in range(config.taps)]
        column = w[:, :, min(int(col), last_col), min(int(channel), last_channel)]
        loaded = [[column[each, row] for each in filters] for row in rows]
        for tap, values in ox.unroll(enumerate(loaded)):
            kept = [weights.dtype.type(each if channel <= last_channel else 0) for each in values]
            ox.store_vector(weights[step, tap, vector], lane * config.vector, kept)


@hand_tuned(block=THREADS)
def conv_direct(
    x: ox.Array, w: ox.Array, y: ox.Mut, index: DirectIndex, config: ox.Const[DirectConfig]
) -> None:
    """The arrays are NHWC with any strides. A step's inputs are loaded during the step before."""
    dtype, width = accumulator_dtype(x.dtype), config.vector
    step_shape = config.taps, config.filters // width, config.lanes * width
    step_bytes = config.taps * config.filters * config.lanes * dtype.itemsize
    weights = ox.shared((min(max(_SHARED_BYTES // step_bytes, 1), 256), *step_shape), dtype)
    cta, split, group = index.ctas.indices(ox.block_idx.x)
    channel = wrapped(split) * wrapped(index.split_channels)
    strip, lane = divmod(ox.block.rank, config.lanes)
    position = int(wrapped(cta) * (THREADS // config.lanes) + wrapped(strip))
    image, band, place, col = map(wrapped, index.strips.indices(position))
    row = band * config.pixels * wrapped(index.spacing) + place
    # A strip after the last is clamped, since its thread must still stage weights.
    column = _Column(x[min(int(image), len(x) - 1)], (row, col, channel), index, config)
    acc = np.zeros((config.pixels, config.filters), dtype)

    def multiply(inputs: list[Number], tap: int, vectors: ox.Array) -> None:
        for vector in ox.unroll(range(len(vectors))):
            loaded = ox.load_vector(vectors[vector], lane * width, width)
            for pixel in ox.unroll(range(config.pixels)):
                for i, weight in ox.unroll(enumerate(loaded, vector * width)):
                    acc[pixel, i] += inputs[pixel * config.slide + tap] * weight

    ox.grid.wait_for_previous()
    ahead = column.load()
    for first in range(0, index.steps.size, len(weights)):
        ox.block.sync()
        _stage_weights(weights, w, first, channel, group, index.steps, config)
        ox.block.sync()
        for step in range(min(index.steps.size - first, len(weights))):
            inputs, tap_row = [*map(dtype.type, ahead)], column.tap_row
            column.advance()
            ahead = column.load()
            for tap in ox.unroll(range(config.taps)):
                # A weight of zero would turn an infinity beyond the filter into a NaN.
                if not config.is_ragged or tap_row + tap < w.shape[1]:
                    multiply(inputs, tap, weights[step, tap])

    for at in ox.unroll(range(acc.size if config.channel_lanes > 1 else 0)):
        pixel, i = divmod(at, config.filters)
        acc[pixel, i] = ox.warp.tile(config.lanes).reduce(operator.add, acc[pixel, i])
    if (lane < config.filter_lanes) & (image < len(x)):
        image += wrapped(split) * wrapped(len(x))
        pixels = [(image, row + i * wrapped(index.spacing), col) for i in range(config.pixels)]
        starts = [
            config.filter_at(group, i, lane) for i in range(0, config.filters, config.store_width)
        ]
        store_pixels(y, pixels, starts, acc)
