"""The source of `version_1.oxk`, for sm_75, sm_90a and cpu. That file must never be built again."""

from typing import NamedTuple, TypeVar

import numpy as np

import oxide.lang as ox

T = TypeVar("T")
SQUARES = np.arange(8, dtype=np.int16) ** 2


class Window(NamedTuple):
    start: int
    scale: float


class TooLarge(ValueError):
    pass


@ox.kernel
def saxpy(a: T, x: ox.Array[T], y: ox.Disjoint[T]):
    i = ox.index()
    if i < len(y):
        y[i] += a * x[i]


@ox.kernel
def lookup(window, out: ox.Mut[ox.f16], bias: ox.Array | None = None, *, sign: ox.Const[int] = -1):
    if window.scale > 100:
        raise TooLarge(f"{window.scale:.1f} is over 100")
    out[0, 1] = sign * window.scale * SQUARES[window.start]
    print(f"from {window.start}: {out[0, 1]}")


@ox.kernel(block=32)
def swap_rows(x: ox.Array, out: ox.Mut):
    """Each of two blocks takes a row of 32, by TMA where there is that, and then the other."""
    row, lane = ox.block_idx.x, ox.thread_idx.x
    if ox.target.has("tma"):
        box, barrier = ox.shared((1, 32), x.dtype), ox.MBarriers(1)[0]
        if lane == 0:
            barrier.arrive(expect_bytes=32 * x.itemsize)
            ox.tma.load(box, x, (row, 0), barrier)
        barrier.wait(0)
        out[row, lane] = box[0, lane]
    else:
        out[row, lane] = x[row, lane]
    ox.grid.sync()
    other = out[1 - row, lane]
    ox.grid.sync()
    out[row, lane] = other


KERNELS = {
    saxpy: [(ox.f32, ox.spec(ox.f32), ox.spec(ox.f32))],
    lookup: [(Window(int, ox.f32), ox.spec(ox.f16, 2))],
    swap_rows: [(ox.spec(ox.i32, 2, order="C"), ox.spec(ox.i32, 2))],
}
