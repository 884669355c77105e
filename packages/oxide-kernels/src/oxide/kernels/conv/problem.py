"""A convolution as the cost models see it, and as a variant gets it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import oxide.runtime as rt
from oxide.kernels.conv.implicit_gemm import Pair, Window
from oxide.kernels.dispatch.indexing import TMA_MAX_LENGTH
from oxide.kernels.dispatch.plan import Plan

# In nanoseconds, on an H200.
LAUNCH = 3000
_DRAM = 1 / 3300
"""For each byte."""


class Convolution(NamedTuple):
    """`y` is `x` convolved with the filters `w`. Each has four axes, with the channels last."""

    x: rt.ArrayView
    w: rt.ArrayView
    y: rt.ArrayView
    window: Window

    @property
    def mn(self) -> tuple[int, int]:
        """The GEMM's M and N: the output's pixels and its channels."""
        return math.prod(self.y.shape[:3]), self.y.shape[3]

    @property
    def is_narrow(self) -> bool:
        """Whether no array is empty, and the coordinates and the counts of pixels fit 31 bits."""
        x, w, y, window = self
        if not (x.size and y.size):
            return False
        padded = (x.shape[1 + axis] + 2 * window.padding[axis] + 1 for axis in (0, 1))
        return all(n < TMA_MAX_LENGTH for n in (w.size, *self.mn, *padded))


ConvVariant = Callable[[Plan, Convolution], None]


class Estimate(NamedTuple):
    """A variant that can compute a convolution, and how long it should take in nanoseconds."""

    time: float
    name: str
    variant: ConvVariant


class Problem(NamedTuple):
    """What the estimates depend on."""

    device: rt.DeviceInfo
    itemsize: int
    window: Window
    is_channels_last: bool
    """Of the images, and so probably of the output."""
    taps: Pair
    channels: int
    output: tuple[int, ...]

    @property
    def mn(self) -> tuple[int, int]:
        return math.prod(self.output[:3]), self.output[3]

    @property
    def elements(self) -> tuple[int, int, int]:
        """Of the smallest images that give this output, of the weights and of the output."""
        sides = [
            max((pixels - 1) * stride + (taps - 1) * dilation + 1 - 2 * padding, 1)
            for pixels, taps, stride, padding, dilation in zip(
                self.output[1:3], self.taps, *self.window, strict=True
            )
        ]
        (m, n), channels = self.mn, self.channels
        return (
            self.output[0] * math.prod(sides) * channels,
            n * math.prod(self.taps) * channels,
            m * n,
        )

    @property
    def transposed(self) -> "Problem":
        """With the rows and the columns exchanged."""
        images, rows, cols, filters = self.output
        output = images, cols, rows, filters
        return self._replace(window=self.window.transposed, taps=self.taps[::-1], output=output)

    def overlapped(self, *times: float) -> float:
        """The time of a kernel in which these overlap each other, and the traffic to memory."""
        traffic = _DRAM * self.itemsize * sum(self.elements)
        return float(sum(time**3 for time in (*times, traffic)) ** (1 / 3))

    def copy_time(self, elements: int) -> float:
        return LAUNCH + 2 * _DRAM * self.itemsize * elements
