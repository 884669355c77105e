"""Kernels as a newcomer writes them: default options, and no hints to the compiler."""

import math
import operator

import numpy as np

import oxide.lang as ox

TILE = 16
SQUARE = 32
BINS = 256
SOFTENING = 0.01
TAPS = 32
GRAVITY = 9.81
RADIUS = 2
SIGMA, RHO, BETA = 10.0, 28.0, 8 / 3
CX = (0, 1, 0, -1, 0, 1, -1, -1, 1)
CY = (0, 0, 1, 0, -1, 1, 1, -1, -1)
WEIGHTS = (4 / 9, 1 / 9, 1 / 9, 1 / 9, 1 / 9, 1 / 36, 1 / 36, 1 / 36, 1 / 36)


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


@ox.kernel
def add(a: ox.Array, b: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = a[i] + b[i]


@ox.kernel
def silu(x: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        v = ox.f32(x[i])
        out[i] = v / (1 + math.exp(-v))


@ox.kernel
def threshold(x: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = 255 if x[i] > 100 else 0


@ox.kernel
def grey(rgb: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        r, g, b = rgb[i]
        out[i] = (77 * int(r) + 150 * int(g) + 29 * int(b)) >> 8


@ox.kernel
def jacobi(u: ox.Array, out: ox.Disjoint):
    r, c = ox.index_2d()
    if 0 < r < u.shape[0] - 1 and 0 < c < u.shape[1] - 1:
        out[r, c] = 0.25 * (u[r - 1, c] + u[r + 1, c] + u[r, c - 1] + u[r, c + 1])


@ox.kernel
def blur(u: ox.Array, w: ox.Array, out: ox.Disjoint):
    r, c = ox.index_2d()
    if r < u.shape[0] - 4 and c < u.shape[1] - 4:
        acc = 0.0
        for i in range(5):
            for j in range(5):
                acc += w[i, j] * u[r + i, c + j]
        out[r, c] = acc


@ox.kernel
def naive_transpose(x: ox.Array, out: ox.Disjoint):
    r, c = ox.index_2d()
    if r < out.shape[0] and c < out.shape[1]:
        out[r, c] = x[c, r]


@ox.kernel
def min_plus(a: ox.Array, b: ox.Array, out: ox.Disjoint):
    r, c = ox.index_2d()
    if r < out.shape[0] and c < out.shape[1]:
        best = ox.f32(math.inf)
        for k in range(a.shape[1]):
            best = np.fmin(best, a[r, k] + b[k, c])
        out[r, c] = best


@ox.kernel
def distances(p: ox.Array, q: ox.Array, out: ox.Disjoint):
    r, c = ox.index_2d()
    if r < out.shape[0] and c < out.shape[1]:
        acc = 0.0
        for k in range(p.shape[1]):
            acc += (p[r, k] - q[c, k]) ** 2
        out[r, c] = acc


@ox.kernel
def row_norms(x: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = math.sqrt(sum(v * v for v in x[i]))


@ox.kernel
def count_bytes(x: ox.Array, bins: ox.Mut):
    i = ox.index()
    if i < len(x):
        ox.atomic.add(bins, x[i], 1)


@ox.kernel
def atomic_dot(a: ox.Array, b: ox.Array, out: ox.Mut):
    i = ox.index()
    if i < len(a):
        ox.atomic.add(out, 0, a[i] * b[i])


@ox.kernel
def fir(x: ox.Array, taps: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        acc = 0.0
        for k in range(TAPS):
            acc += taps[k] * x[i + k]
        out[i] = acc


@ox.kernel
def sobel(image: ox.Array, out: ox.Disjoint):
    rows, cols = image.shape
    r, c = ox.index_2d()
    if r < rows and c < cols:

        def at(i, j):
            return int(image[min(max(r + i, 0), rows - 1), min(max(c + j, 0), cols - 1)])

        gx = at(-1, 1) + 2 * at(0, 1) + at(1, 1) - at(-1, -1) - 2 * at(0, -1) - at(1, -1)
        gy = at(1, -1) + 2 * at(1, 0) + at(1, 1) - at(-1, -1) - 2 * at(-1, 0) - at(-1, 1)
        out[r, c] = min(abs(gx) + abs(gy), 255)


@ox.kernel
def padded_conv(x: ox.Array, w: ox.Array, out: ox.Disjoint):
    rows, cols = x.shape
    r, c = ox.index_2d()
    if r < rows and c < cols:
        acc = 0.0
        for i in range(3):
            for j in range(3):
                if 0 <= r + i - 1 < rows and 0 <= c + j - 1 < cols:
                    acc += w[i, j] * x[r + i - 1, c + j - 1]
        out[r, c] = acc


@ox.kernel
def heat_3d(rate: float, u: ox.Array, out: ox.Disjoint):
    nz, ny, nx = u.shape
    z, y, x = ox.index_3d()
    if 0 < z < nz - 1 and 0 < y < ny - 1 and 0 < x < nx - 1:
        around = u[z - 1, y, x] + u[z + 1, y, x] + u[z, y - 1, x] + u[z, y + 1, x]
        around += u[z, y, x - 1] + u[z, y, x + 1]
        out[z, y, x] = u[z, y, x] + rate * (around - 6 * u[z, y, x])


@ox.kernel
def particles(dt: float, position: ox.Disjoint, velocity: ox.Disjoint):
    i = ox.index()
    if i < len(position):
        velocity[i, 2] -= GRAVITY * dt
        for k in range(3):
            position[i, k] += velocity[i, k] * dt


@ox.kernel
def adamw(
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    step: int,
    grad: ox.Array,
    p: ox.Disjoint,
    m: ox.Disjoint,
    v: ox.Disjoint,
):
    i = ox.index()
    if i < len(p):
        g = grad[i]
        m[i] = beta1 * m[i] + (1 - beta1) * g
        v[i] = beta2 * v[i] + (1 - beta2) * g * g
        m_hat, v_hat = m[i] / (1 - beta1**step), v[i] / (1 - beta2**step)
        p[i] = p[i] * (1 - lr * decay) - lr * m_hat / (math.sqrt(v_hat) + eps)


@ox.kernel
def grid_stride_saxpy(a: float, x: ox.Array, y: ox.Disjoint):
    for i in ox.grid_stride(len(y)):
        y[i] = a * x[i] + y[i]


@ox.kernel
def gather(table: ox.Array, indices: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = table[indices[i]]


@ox.kernel
def alpha_blend(overlay: ox.Array, background: ox.Array, out: ox.Disjoint):
    r, c = ox.index_2d()
    if r < out.shape[0] and c < out.shape[1]:
        alpha = int(overlay[r, c, 3])
        for k in range(3):
            mixed = alpha * int(overlay[r, c, k]) + (255 - alpha) * int(background[r, c, k])
            out[r, c, k] = (mixed + 127) // 255


@ox.kernel
def demosaic(raw: ox.Array, rgb: ox.Disjoint):
    rows, cols = raw.shape
    r, c = ox.index_2d()
    if 0 < r < rows - 1 and 0 < c < cols - 1:
        here = int(raw[r, c])
        across = int(raw[r, c - 1]) + int(raw[r, c + 1])
        down = int(raw[r - 1, c]) + int(raw[r + 1, c])
        corners = int(raw[r - 1, c - 1]) + int(raw[r - 1, c + 1])
        corners += int(raw[r + 1, c - 1]) + int(raw[r + 1, c + 1])
        if r % 2 == 0 and c % 2 == 0:
            red, green, blue = here, (across + down) // 4, corners // 4
        elif r % 2 == 0:
            red, green, blue = across // 2, here, down // 2
        elif c % 2 == 0:
            red, green, blue = down // 2, here, across // 2
        else:
            red, green, blue = corners // 4, (across + down) // 4, here
        rgb[r, c] = red, green, blue


@ox.kernel
def bilateral(sigma_space: float, sigma_value: float, image: ox.Array, out: ox.Disjoint):
    rows, cols = image.shape
    r, c = ox.index_2d()
    if r < rows and c < cols:
        total = weights = 0.0
        for i in range(-RADIUS, RADIUS + 1):
            for j in range(-RADIUS, RADIUS + 1):
                if 0 <= r + i < rows and 0 <= c + j < cols:
                    value = image[r + i, c + j]
                    far = (i * i + j * j) / (2 * sigma_space**2)
                    unlike = (value - image[r, c]) ** 2 / (2 * sigma_value**2)
                    weight = math.exp(-far - unlike)
                    total += weight * value
                    weights += weight
        out[r, c] = total / weights


@ox.kernel
def decibels(spectrum: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = 20 * math.log10(abs(spectrum[i]) + 1e-10)


@ox.kernel
def beamform(signals: ox.Array, delays: ox.Array, gains: ox.Array, out: ox.Disjoint):
    beam, t = ox.index_2d()
    if beam < out.shape[0] and t < out.shape[1]:
        total = 0.0
        for m in range(len(signals)):
            total += gains[m] * signals[m, t + delays[beam, m]]
        out[beam, t] = total


@ox.kernel
def gray_scott(
    du: float,
    dv: float,
    feed: float,
    kill: float,
    u: ox.Array,
    v: ox.Array,
    new_u: ox.Disjoint,
    new_v: ox.Disjoint,
):
    rows, cols = u.shape
    r, c = ox.index_2d()
    if r < rows and c < cols:
        up, down = (r - 1) % rows, (r + 1) % rows
        left, right = (c - 1) % cols, (c + 1) % cols

        def laplacian(a):
            return a[up, c] + a[down, c] + a[r, left] + a[r, right] - 4 * a[r, c]

        reaction = u[r, c] * v[r, c] * v[r, c]
        new_u[r, c] = u[r, c] + du * laplacian(u) - reaction + feed * (1 - u[r, c])
        new_v[r, c] = v[r, c] + dv * laplacian(v) + reaction - (feed + kill) * v[r, c]


@ox.kernel
def lattice_boltzmann(omega: float, cells: ox.Array, out: ox.Disjoint):
    rows, cols, _ = cells.shape
    r, c = ox.index_2d()
    if r < rows and c < cols:
        f = np.empty(9, np.float32)
        density = ux = uy = 0.0
        for k in range(9):
            f[k] = cells[(r - CY[k]) % rows, (c - CX[k]) % cols, k]
            density += f[k]
            ux += CX[k] * f[k]
            uy += CY[k] * f[k]
        ux /= density
        uy /= density
        for k in range(9):
            along = CX[k] * ux + CY[k] * uy
            series = 1 + 3 * along + 4.5 * along * along - 1.5 * (ux * ux + uy * uy)
            out[r, c, k] = f[k] + omega * (WEIGHTS[k] * density * series - f[k])


@ox.kernel
def lorenz(dt: float, state: ox.Disjoint):
    def slope(x, y, z):
        return SIGMA * (y - x), x * (RHO - z) - y, x * y - BETA * z

    i = ox.index()
    if i < len(state):
        x, y, z = state[i, 0], state[i, 1], state[i, 2]
        ax, ay, az = slope(x, y, z)
        bx, by, bz = slope(x + dt / 2 * ax, y + dt / 2 * ay, z + dt / 2 * az)
        cx, cy, cz = slope(x + dt / 2 * bx, y + dt / 2 * by, z + dt / 2 * bz)
        dx, dy, dz = slope(x + dt * cx, y + dt * cy, z + dt * cz)
        state[i, 0] = x + dt / 6 * (ax + 2 * bx + 2 * cx + dx)
        state[i, 1] = y + dt / 6 * (ay + 2 * by + 2 * cy + dy)
        state[i, 2] = z + dt / 6 * (az + 2 * bz + 2 * cz + dz)


@ox.kernel
def batch_norm(
    eps: float,
    x: ox.Array,
    mean: ox.Array,
    variance: ox.Array,
    gamma: ox.Array,
    beta: ox.Array,
    out: ox.Disjoint,
):
    batch, channels, pixels = x.shape
    n, c, p = ox.index_3d()
    if n < batch and c < channels and p < pixels:
        out[n, c, p] = (x[n, c, p] - mean[c]) / math.sqrt(variance[c] + eps) * gamma[c] + beta[c]


@ox.kernel
def rotary(x: ox.Array, cos: ox.Array, sin: ox.Array, out: ox.Disjoint):
    tokens, heads, width = x.shape
    t, h, d = ox.index_3d()
    if t < tokens and h < heads and d < width:
        half = width // 2
        other = -x[t, h, d + half] if d < half else x[t, h, d - half]
        out[t, h, d] = x[t, h, d] * cos[t, d] + other * sin[t, d]
