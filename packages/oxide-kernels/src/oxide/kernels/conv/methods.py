"""The ways to compute a convolution: each readies the arrays for one kernel, and launches it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import oxide.runtime as rt
from oxide.kernels.conv import gathered, hopper, packing, tiled
from oxide.kernels.conv.rules import Window
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.indexing import Divisor, Unraveller, divide_up
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.matmul.hopper import kernel_for
from oxide.kernels.matmul.tilings import Tiling
from oxide.kernels.matmul.warps import tiles_in


class Convolution(NamedTuple):
    """`y` is `x` under the filters `w`. Each has four axes, of which the channels are the last."""

    x: rt.ArrayView
    w: rt.ArrayView
    y: rt.ArrayView
    window: Window

    @property
    def matrix(self) -> tuple[int, int]:
        """The shape of the result as a matmul's: its pixels by its filters."""
        return math.prod(self.y.shape[:3]), self.y.shape[3]


Method = Callable[[Plan, Convolution], None]


def by_runs(tiling: Tiling, runs: hopper.Runs, plan: Plan, conv: Convolution) -> None:
    x, w = packing.packed_images(plan, conv.x), packing.packed_filters(plan, conv.w)
    schedule, axes = hopper.Schedule.of(conv.y.shape, tiling, runs), (*runs.ordered(0, 1, 2), 3)
    room = max(plan.device.sm_count * tiling.blocks_per_multiprocessor // tiling.stacked, 1)
    launch = kernel_for(tiling, hopper.hopper_conv).configure(
        min(schedule.stacks, room) * tiling.stacked
    )
    with packing.packed_result(plan, conv.y) as y:
        arrays = x.transpose(axes), w.transpose(1, 2, 3, 0), y.transpose(axes)
        plan.launch(launch, *arrays, conv.window, schedule, tiling, runs)


def by_gathering(tile: tuple[int, int], plan: Plan, conv: Convolution) -> None:
    x, w = packing.packed_images(plan, conv.x), packing.packed_filters(plan, conv.w)
    vector = packing.vector_for(conv.x.shape[3])
    _, rows, cols, channels = x.shape
    gathering = gathered.Gathering(
        conv.window,
        (rows, cols, channels // vector),
        Unraveller.of(conv.y.shape[:3]),
        Unraveller.of((*w.shape[1:3], channels // vector)),
    )
    launch = gathered.kernel_for(tile).configure(tiles_in(conv.matrix, tile))
    across = Divisor.of(divide_up(len(w), tile[1]))
    with packing.packed_result(plan, conv.y) as y:
        arrays = x.reshape(-1), w.reshape(len(w), -1).T, y.reshape(-1, y.shape[3])
        plan.launch(launch, *arrays, gathering, across, tile, vector)


def by_tiles(plan: Plan, conv: Convolution) -> None:
    x, w, y, window = conv
    # With no channels there is no depth, but nothing may be divided by zero.
    taps = Unraveller.of((*w.shape[1:3], max(w.shape[3], 1)))._replace(size=w[0].size)
    launch = tiled.tiled_conv.configure(tiles_in(conv.matrix, (tiled.SIDE, tiled.SIDE)))
    accumulator = dtypes.accumulator_dtype(x.dtype)
    plan.launch(launch, x, w, y, window, Unraveller.of(y.shape[:3]), taps, accumulator)
