"""Lists the methods that can compute a convolution, by an estimate of their time."""

import math
from collections.abc import Iterator
from functools import partial

import oxide.runtime as rt
from oxide.kernels.conv import gathered, methods, packing, pointwise
from oxide.kernels.conv.hopper import Runs, Schedule
from oxide.kernels.conv.methods import Convolution, Method
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.indexing import TMA_MAX_LENGTH, divide_up, round_up
from oxide.kernels.matmul.tilings import Tiling
from oxide.kernels.matmul.warps import tiles_in

TILINGS = [
    *(Tiling(128, cols, stacked) for cols in (256, 128) for stacked in (1, 2)),
    *(Tiling(*shape) for shape in [(192, 128), (256, 64), (128, 64), (64, 64)]),
]
RUN_LENGTHS = (128, 64, 32, 16)
GATHERED_TILES = [(128, 128), (128, 64), (64, 64)]

# Times are in nanoseconds, for a step of 64 channels unless it says otherwise. Only their order
# matters. The first two were fitted to matmuls on an H200.
_TENSOR_CORES = 1 / 48
"""For each element of a tile."""
_COPY = 1.35
"""For each line that TMA brings to a block."""
_BOX = 15
"""For each box that it starts."""
_GATHERED_COPY = 2.5
"""For each line that threads bring, in vectors of 16 bytes."""
_TILE, _GATHERED_TILE, _CLUSTER = 200, 600, 600
"""Once for each tile, and once for a launch with clusters."""

_Candidate = tuple[float, str, Method]


def methods_for(device: rt.DeviceInfo, conv: Convolution) -> dict[str, Method]:
    """By name, with the one that should be fastest first."""
    timed: list[_Candidate] = []
    if _suits_tensor_cores(device, conv):
        timed += [*_by_runs(device, conv), *_by_gathering(device, conv)]
    ranked = {name: method for _, name, method in sorted(timed, key=lambda each: each[0])}
    return pointwise.methods_for(device, conv) | ranked | {"tiled": methods.by_tiles}


def _suits_tensor_cores(device: rt.DeviceInfo, conv: Convolution) -> bool:
    x, w, y, window = conv
    if not (device.has("async_copy") and x.dtype in dtypes.HALVES and x.size and y.size):
        return False
    vectors = math.prod(x.shape[:3]) * divide_up(x.shape[3], packing.vector_for(x.shape[3]))
    padded = (x.shape[1 + axis] + 2 * window.padding[axis] + 1 for axis in (0, 1))
    return max(vectors, x.shape[3], w.size, *conv.matrix, *padded) < TMA_MAX_LENGTH


def _by_runs(device: rt.DeviceInfo, conv: Convolution) -> Iterator[_Candidate]:
    if not device.has("wgmma") or packing.vector_for(conv.x.shape[3]) != packing.CHUNK:
        return
    # A box has no stride of its own, so only a run of images can skip columns.
    for of_images in (True, False) if conv.window.stride[1] == 1 else (True,):
        for tiling in TILINGS:
            fitting = [Runs(of_images, n) for n in RUN_LENGTHS if tiling.rows % n == 0]
            if fitting:
                runs = min(fitting, key=partial(_time_of_runs, device, conv, tiling))
                name = f"{'images' if of_images else 'columns'}-{tiling.name}"
                method = partial(methods.by_runs, tiling, runs)
                yield _time_of_runs(device, conv, tiling, runs), name, method


def _time_of_runs(device: rt.DeviceInfo, conv: Convolution, tiling: Tiling, runs: Runs) -> float:
    stacks = Schedule.of(conv.y.shape, tiling, runs).stacks
    waves = divide_up(stacks, device.sm_count // tiling.stacked or 1)
    _, rows, cols, channels = conv.w.shape
    copies = _COPY * (tiling.rows + tiling.cols / tiling.stacked)
    step = _step(tiling.rows, tiling.cols, copies) + _BOX * (tiling.rows // runs.length)
    steps = rows * cols * divide_up(channels, gathered.DEPTH)
    return waves * (_TILE + steps * step) + _CLUSTER * (tiling.stacked > 1)


def _by_gathering(device: rt.DeviceInfo, conv: Convolution) -> Iterator[_Candidate]:
    _, rows, cols, channels = conv.w.shape
    vector = packing.vector_for(channels)
    steps = divide_up(rows * cols * round_up(channels, vector), gathered.DEPTH)
    for tile in GATHERED_TILES:
        waves = divide_up(tiles_in(conv.matrix, tile), device.sm_count)
        step = _step(*tile, _GATHERED_COPY * (tile[0] * packing.CHUNK / vector + tile[1]))
        method = partial(methods.by_gathering, tile)
        yield waves * (_GATHERED_TILE + steps * step), f"gathered-{tile[0]}x{tile[1]}", method


def _step(rows: int, cols: int, copies: float) -> float:
    """Copies cost power even while they are hidden, and each warpgroup reads all the filters."""
    return max(rows * cols * _TENSOR_CORES, copies) + 0.2 * rows + 0.1 * cols + copies / 100
