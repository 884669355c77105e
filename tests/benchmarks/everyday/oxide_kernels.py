"""Ten everyday kernels as a newcomer writes them: default options, and no hints to the compiler."""

import math
import operator

import oxide.lang as ox

TILE = 16
SQUARE = 32
BINS = 256
SOFTENING = 0.01


@ox.kernel
def saxpy(a: float, x: ox.Array, y: ox.Disjoint):
    i = ox.index()
    if i < len(y):
        y[i] = a * x[i] + y[i]


@ox.kernel
def naive_matmul(a: ox.Array, b: ox.Array, c: ox.Disjoint):
    row, col = ox.index_2d()
    if row < c.shape[0] and col < c.shape[1]:
        total = 0.0
        for k in range(a.shape[1]):
            total += a[row, k] * b[k, col]
        c[row, col] = total


@ox.kernel
def tiled_matmul(a: ox.Array, b: ox.Array, c: ox.Disjoint):
    tile_a = ox.shared((TILE, TILE), ox.f32)
    tile_b = ox.shared((TILE, TILE), ox.f32)
    rows, cols = c.shape
    depth = a.shape[1]
    row, col = ox.index_2d()
    x, y = ox.thread_idx.x, ox.thread_idx.y
    total = 0.0
    for first in range(0, depth, TILE):
        tile_a[y, x] = a[row, first + x] if row < rows and first + x < depth else 0.0
        tile_b[y, x] = b[first + y, col] if first + y < depth and col < cols else 0.0
        ox.block.sync()
        for k in range(TILE):
            total += tile_a[y, k] * tile_b[k, x]
        ox.block.sync()
    if row < rows and col < cols:
        c[row, col] = total


@ox.kernel
def stencil(u: ox.Array, out: ox.Disjoint):
    rows, cols = u.shape
    i, j = ox.index_2d()
    if 0 < i < rows - 1 and 0 < j < cols - 1:
        out[i, j] = 0.2 * (u[i, j] + u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    elif i < rows and j < cols:
        out[i, j] = u[i, j]


@ox.kernel
def transpose(a: ox.Array, out: ox.Mut):
    tile = ox.shared((SQUARE, SQUARE + 1), ox.f32)
    rows, cols = a.shape
    top, left = ox.block_idx.y * SQUARE, ox.block_idx.x * SQUARE
    x = ox.thread_idx.x
    for y in range(ox.thread_idx.y, SQUARE, ox.block_dim.y):
        if top + y < rows and left + x < cols:
            tile[y, x] = a[top + y, left + x]
    ox.block.sync()
    for y in range(ox.thread_idx.y, SQUARE, ox.block_dim.y):
        if left + y < cols and top + x < rows:
            out[left + y, top + x] = tile[x, y]


@ox.kernel
def histogram(x: ox.Array, counts: ox.Mut):
    local = ox.shared(BINS, ox.i32)
    for b in ox.block.stride(BINS):
        local[b] = 0
    ox.block.sync()
    for i in ox.grid_stride(len(x)):
        ox.atomic.add(local, int(x[i] * BINS), 1)
    ox.block.sync()
    for b in ox.block.stride(BINS):
        ox.atomic.add(counts, b, local[b])


@ox.kernel
def csr_matvec(starts: ox.Array, columns: ox.Array, values: ox.Array, x: ox.Array, y: ox.Disjoint):
    row = ox.index()
    if row < len(y):
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        y[row] = total


@ox.kernel
def nbody(position: ox.Array, mass: ox.Array, acceleration: ox.Disjoint):
    i = ox.index()
    if i < len(position):
        x, y, z = position[i]
        ax = ay = az = 0.0
        for j in range(len(position)):
            dx, dy, dz = position[j, 0] - x, position[j, 1] - y, position[j, 2] - z
            inverse = ox.rsqrt(dx * dx + dy * dy + dz * dz + SOFTENING)
            pull = mass[j] * inverse * inverse * inverse
            ax += pull * dx
            ay += pull * dy
            az += pull * dz
        acceleration[i] = ax, ay, az


@ox.kernel
def mandelbrot(left: ox.f32, top: ox.f32, step: ox.f32, limit: int, out: ox.Disjoint):
    row, col = ox.index_2d()
    if row < out.shape[0] and col < out.shape[1]:
        cx, cy = left + col * step, top + row * step
        x = y = 0.0
        count = 0
        while count < limit and x * x + y * y <= 4.0:
            x, y = x * x - y * y + cx, 2.0 * x * y + cy
            count += 1
        out[row, col] = count


@ox.kernel
def softmax(x: ox.Array, out: ox.Disjoint):
    row, cols = ox.block.index(), x.shape[1]
    largest = -math.inf
    for j in ox.block.stride(cols):
        largest = max(largest, x[row, j])
    largest = ox.block.reduce(max, largest)
    total = 0.0
    for j in ox.block.stride(cols):
        total += math.exp(x[row, j] - largest)
    total = ox.block.reduce(operator.add, total)
    for j in ox.block.stride(cols):
        out[row, j] = math.exp(x[row, j] - largest) / total
