"""The first ten kernels of oxide_kernels.py in Numba, which checks nothing.

Numba makes f64 of an f32 that meets a Python number, so every such number is cast.
"""

import math

import numpy as np

np.row_stack = np.vstack  # numba-cuda 0.30 still looks for it.

from numba import cuda, float32, int32  # noqa: E402
from numba.cuda import libdevice  # noqa: E402

TILE = 16
SQUARE = 32
PADDED = SQUARE + 1
BINS = 256
SOFTENING = 0.01


@cuda.jit
def saxpy(a, x, y):
    i = cuda.grid(1)
    if i < len(y):
        y[i] = float32(a) * x[i] + y[i]


@cuda.jit
def naive_matmul(a, b, c):
    col, row = cuda.grid(2)
    if row < c.shape[0] and col < c.shape[1]:
        total = float32(0)
        for k in range(a.shape[1]):
            total += a[row, k] * b[k, col]
        c[row, col] = total


@cuda.jit
def tiled_matmul(a, b, c):
    tile_a = cuda.shared.array((TILE, TILE), float32)
    tile_b = cuda.shared.array((TILE, TILE), float32)
    rows, cols = c.shape
    depth = a.shape[1]
    col, row = cuda.grid(2)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    total = float32(0)
    for first in range(0, depth, TILE):
        tile_a[y, x] = a[row, first + x] if row < rows and first + x < depth else float32(0)
        tile_b[y, x] = b[first + y, col] if first + y < depth and col < cols else float32(0)
        cuda.syncthreads()
        for k in range(TILE):
            total += tile_a[y, k] * tile_b[k, x]
        cuda.syncthreads()
    if row < rows and col < cols:
        c[row, col] = total


@cuda.jit
def stencil(u, out):
    rows, cols = u.shape
    j, i = cuda.grid(2)
    if 0 < i < rows - 1 and 0 < j < cols - 1:
        out[i, j] = float32(0.2) * (u[i, j] + u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    elif i < rows and j < cols:
        out[i, j] = u[i, j]


@cuda.jit
def transpose(a, out):
    tile = cuda.shared.array((SQUARE, PADDED), float32)
    rows, cols = a.shape
    top, left = cuda.blockIdx.y * SQUARE, cuda.blockIdx.x * SQUARE
    x = cuda.threadIdx.x
    for y in range(cuda.threadIdx.y, SQUARE, cuda.blockDim.y):
        if top + y < rows and left + x < cols:
            tile[y, x] = a[top + y, left + x]
    cuda.syncthreads()
    for y in range(cuda.threadIdx.y, SQUARE, cuda.blockDim.y):
        if left + y < cols and top + x < rows:
            out[left + y, top + x] = tile[x, y]


@cuda.jit
def histogram(x, counts):
    local = cuda.shared.array(BINS, int32)
    for b in range(cuda.threadIdx.x, BINS, cuda.blockDim.x):
        local[b] = 0
    cuda.syncthreads()
    for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        cuda.atomic.add(local, int(x[i] * float32(BINS)), 1)
    cuda.syncthreads()
    for b in range(cuda.threadIdx.x, BINS, cuda.blockDim.x):
        cuda.atomic.add(counts, b, local[b])


@cuda.jit
def csr_matvec(starts, columns, values, x, y):
    row = cuda.grid(1)
    if row < len(y):
        total = float32(0)
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        y[row] = total


@cuda.jit
def nbody(position, mass, acceleration):
    i = cuda.grid(1)
    if i < len(position):
        x, y, z = position[i, 0], position[i, 1], position[i, 2]
        ax = ay = az = float32(0)
        for j in range(len(position)):
            dx, dy, dz = position[j, 0] - x, position[j, 1] - y, position[j, 2] - z
            inverse = libdevice.rsqrtf(dx * dx + dy * dy + dz * dz + float32(SOFTENING))
            pull = mass[j] * inverse * inverse * inverse
            ax += pull * dx
            ay += pull * dy
            az += pull * dz
        acceleration[i, 0], acceleration[i, 1], acceleration[i, 2] = ax, ay, az


@cuda.jit
def mandelbrot(left, top, step, limit, out):
    col, row = cuda.grid(2)
    if row < out.shape[0] and col < out.shape[1]:
        cx = float32(left) + float32(col) * float32(step)
        cy = float32(top) + float32(row) * float32(step)
        x = y = float32(0)
        count = 0
        while count < limit and x * x + y * y <= float32(4):
            x, y = x * x - y * y + cx, float32(2) * x * y + cy
            count += 1
        out[row, col] = count


def _block_reduction(op, identity):
    """A device function like ox.block.reduce, for a block of whole warps."""

    @cuda.jit(device=True)
    def warp_reduce(value):
        for step in range(5):
            value = op(value, cuda.shfl_xor_sync(0xFFFFFFFF, value, 1 << step))
        return value

    @cuda.jit(device=True)
    def block_reduce(value):
        totals = cuda.shared.array(32, float32)
        result = cuda.shared.array(1, float32)
        rank = cuda.threadIdx.x
        value = warp_reduce(value)
        if rank % 32 == 0:
            totals[rank // 32] = value
        cuda.syncthreads()
        if rank < 32:
            value = warp_reduce(totals[rank] if rank < cuda.blockDim.x // 32 else float32(identity))
            if rank == 0:
                result[0] = value
        cuda.syncthreads()
        return result[0]

    return block_reduce


_block_max = _block_reduction(cuda.jit(lambda a, b: max(a, b), device=True), -math.inf)
_block_sum = _block_reduction(cuda.jit(lambda a, b: a + b, device=True), 0.0)


@cuda.jit
def softmax(x, out):
    row, cols = cuda.blockIdx.x, x.shape[1]
    largest = float32(-math.inf)
    for j in range(cuda.threadIdx.x, cols, cuda.blockDim.x):
        largest = max(largest, x[row, j])
    largest = _block_max(largest)
    total = float32(0)
    for j in range(cuda.threadIdx.x, cols, cuda.blockDim.x):
        total += math.exp(x[row, j] - largest)
    total = _block_sum(total)
    for j in range(cuda.threadIdx.x, cols, cuda.blockDim.x):
        out[row, j] = math.exp(x[row, j] - largest) / total
