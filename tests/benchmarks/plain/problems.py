"""Each kernel's arguments, launch and reference, at any size, in NumPy or in PyTorch.

`PROBLEMS["blur"](Arrays(), 10**4)` makes one of about so many elements, and `.run()` launches it.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

import oxide.lang as ox

from . import oxide_kernels as kernels
from .common import ROUNDING, THREADS, Arrays, Problem, covering, linear, square, vector
from .oxide_kernels import BINS, GRAVITY, SOFTENING, SQUARE, TAPS, TILE
from .rounding import escape_counts, sum_error
from .unseen_problems import UNSEEN_PROBLEMS


def _launch(threads: tuple[int, ...], block: tuple[int, ...]) -> dict:
    return {"over": (), "geometry": covering(threads, block)}


def _window(make: Arrays, x, w):
    """The sums of `w` times each window of `x`."""
    rows, cols = (a - b + 1 for a, b in zip(x.shape, w.shape, strict=True))
    total = make.xp.zeros_like(x[:rows, :cols])
    for i, j in np.ndindex(*w.shape):
        total += w[i, j] * x[i : i + rows, j : j + cols]
    return total


def saxpy(make: Arrays, n: int, grid_stride: bool = False) -> Problem:
    x, y = make.normal(n), make.normal(n)
    threads = min(n, 8 * make.sm_count * THREADS) if grid_stride else n
    return vector(
        kernels.grid_stride_saxpy if grid_stride else kernels.saxpy,
        n,
        (2.5, x, make.zeros(n)),
        linear(make, 2, lambda x, y: 2.5 * x + y, x, y),
        **_launch((threads,), (THREADS,)),
        initial=y,
        work=3 * x.nbytes,
        elementwise=True,
    )


def matmul(kernel: ox.Kernel, make: Arrays, n: int) -> Problem:
    n = math.isqrt(n)
    a, b = make.normal(n, n), make.normal(n, n)
    return square(
        kernel,
        n,
        (a, b, make.zeros(n, n)),
        linear(make, n, lambda a, b: a @ b, a, b),
        **_launch((n, n), (TILE, TILE)),
        lengths=(n, n, n),
        size=f"{n:,} cubed",
        work=2 * n**3,
        unit="GFLOP/s",
    )


def stencil(make: Arrays, n: int) -> Problem:
    def smoothed(u):
        out = u + 0
        neighbours = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        out[1:-1, 1:-1] = 0.2 * (u[1:-1, 1:-1] + neighbours)
        return out

    n = math.isqrt(n)
    u, launch = make.normal(n, n), _launch((n, n), (32, 8))
    reference = linear(make, 5, smoothed, u)
    return square(kernels.stencil, n, (u, make.zeros(n, n)), reference, **launch)


def transpose(make: Arrays, n: int) -> Problem:
    n = math.isqrt(n)
    a, (grid, _) = make.normal(n, n), covering((n, n), (SQUARE, SQUARE))
    launch = {"over": (), "geometry": (grid, (SQUARE, 8))}
    return square(kernels.transpose, n, (a, make.zeros(n, n)), lambda: (a.T, 0.0), **launch)


def histogram(make: Arrays, n: int) -> Problem:
    x = make.uniform(n)
    return vector(
        kernels.histogram,
        n,
        (x, make.zeros(BINS, dtype="int32")),
        lambda: (make.xp.bincount(make.cast(x * BINS, "int32"), minlength=BINS), 0),
        **_launch((min(n, 8 * make.sm_count * THREADS),), (THREADS,)),
        initial=make.zeros(BINS, dtype="int32"),
    )


def csr_matvec(make: Arrays, n: int, longest: int = 32) -> Problem:
    def product(values, x):
        terms, total = values * x[columns], make.xp.zeros_like(x)
        for k in range(longest):
            inside = starts[:-1] + k < starts[1:]
            total += terms[(starts[:-1] + k) * inside] * inside
        return total

    rows = 2 * n // longest
    starts = make.zeros(rows + 1, dtype="int32")
    starts[1:] = make.integers(longest + 1, rows, dtype="int32").cumsum(0)
    columns = make.integers(rows, int(starts[-1]), dtype="int32")
    values, x = make.normal(len(columns)), make.normal(rows)
    return Problem(
        kernels.csr_matvec,
        (starts, columns, values, x, make.zeros(rows)),
        (rows,),
        f"{rows:,} rows of 0 to {longest}",
        linear(make, longest, product, values, x),
        **_launch((rows,), (THREADS,)),
    )


def nbody(make: Arrays, n: int) -> Problem:
    """`n` counts the pairs."""

    def reference():
        at = make.wide(position)
        sums, magnitudes = make.xp.zeros_like(at), make.xp.zeros_like(at)
        for some in (slice(first, first + 512) for first in range(0, n, 512)):
            apart = at - at[some, None]
            pulls = apart * (mass * ((apart * apart).sum(2) + SOFTENING) ** -1.5)[:, :, None]
            sums[some], magnitudes[some] = pulls.sum(1), abs(pulls).sum(1)
        return sums, sum_error(n, magnitudes)

    n = math.isqrt(n)
    position, mass = make.normal(n, 3), make.uniform(n)
    arguments, launch = (position, mass, make.zeros(n, 3)), _launch((n,), (128,))
    speed = {"work": n * n, "unit": "G steps/s"}
    return Problem(kernels.nbody, arguments, (n,), f"{n:,} bodies", reference, **launch, **speed)


def mandelbrot(make: Arrays, n: int, limit: int = 256) -> Problem:
    def reference():
        along = make.wide(make.arange(n)) * step
        with np.errstate(over="ignore", invalid="ignore"):
            least, most = escape_counts(left + along, (top + along)[:, None], limit)
        assert make.wide(least == most).mean() > 0.95, "too few counts are checked exactly"
        return (least + most) / 2, (most - least) / 2

    n = math.isqrt(n)
    left, top, step = -2.25, -1.5, 3 / 2 ** (n - 1).bit_length()  # Every point is exact in f32.
    arguments = left, top, step, limit, make.zeros(n, n, dtype="int32")
    launch, speed = _launch((n, n), (32, 8)), {"work": n * n, "unit": "G elements/s"}
    return square(kernels.mandelbrot, n, arguments, reference, **launch, **speed)


def softmax(make: Arrays, n: int) -> Problem:
    def reference():
        powers = make.xp.exp(make.wide(x))
        expected = powers / powers.sum(1)[:, None]
        return expected, sum_error(cols, expected)

    rows, cols = 2 * math.isqrt(n), math.isqrt(n) // 2
    x, size = make.normal(rows, cols), f"{rows:,} rows of {cols:,}"
    arguments, geometry = (x, make.zeros(rows, cols)), ((rows,), (THREADS,))
    return Problem(kernels.softmax, arguments, (cols,), size, reference, geometry=geometry)


def add(dtype: str, make: Arrays, n: int) -> Problem:
    def reference():
        total = make.wide(a) + make.wide(b)
        return total, abs(total) * ROUNDING[dtype]

    a, b = make.normal(n, dtype=dtype), make.normal(n, dtype=dtype)
    return vector(kernels.add, n, (a, b, make.zeros(n, dtype=dtype)), reference, elementwise=True)


def silu(make: Arrays, n: int) -> Problem:
    def reference():
        v = make.wide(x)
        v /= 1 + make.xp.exp(-v)
        # The constant is half of f16's least step.
        return v, abs(v) * (ROUNDING["float16"] + sum_error(1, 1)) + 2.0**-25

    x, out = make.normal(n, dtype="float16"), make.zeros(n, dtype="float16")
    return vector(kernels.silu, n, (x, out), reference, elementwise=True)


def threshold(make: Arrays, n: int) -> Problem:
    def reference():
        return make.cast(x > 100, "int16") * 255, 0

    x, out = make.integers(256, n), make.zeros(n, dtype="uint8")
    return vector(kernels.threshold, n, (x, out), reference, elementwise=True)


def grey(make: Arrays, n: int) -> Problem:
    def reference():
        r, g, b = make.cast(rgb, "int32").T
        return (77 * r + 150 * g + 29 * b) // 256, 0

    rgb, out = make.integers(256, n, 3), make.zeros(n, dtype="uint8")
    return vector(kernels.grey, n, (rgb, out), reference, elementwise=True)


def jacobi(make: Arrays, n: int) -> Problem:
    def smoothed(u):
        out = make.xp.zeros_like(u)
        out[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        return out

    n = math.isqrt(n)
    u, out = make.normal(n, n), make.zeros(n, n)
    reference = linear(make, 4, smoothed, u)
    return square(kernels.jacobi, n, (u, out), reference, initial=make.zeros(n, n))


def blur(make: Arrays, n: int) -> Problem:
    def blurred(u, w):
        out = make.xp.zeros_like(u)
        out[:-4, :-4] = _window(make, u, w)
        return out

    n = math.isqrt(n)
    u, w, out = make.normal(n, n), make.uniform(5, 5), make.zeros(n, n)
    reference = linear(make, 25, blurred, u, w)
    return square(kernels.blur, n, (u, w, out), reference, initial=make.zeros(n, n))


def naive_transpose(make: Arrays, n: int) -> Problem:
    n = math.isqrt(n)
    x, kind = make.normal(n, n), {"elementwise": True, "transposed": True}
    return square(kernels.naive_transpose, n, (x, make.zeros(n, n)), lambda: (x.T, 0.0), **kind)


def min_plus(make: Arrays, n: int) -> Problem:
    def reference():  # Exact, since each sum is rounded once.
        return functools.reduce(make.xp.minimum, (a[:, k, None] + b[k] for k in range(n))), 0.0

    n = math.isqrt(n)
    a, b = make.uniform(n, n), make.uniform(n, n)
    details = {"lengths": (n, n, n), "size": f"{n:,} cubed", "work": n**3, "unit": "G steps/s"}
    return square(kernels.min_plus, n, (a, b, make.zeros(n, n)), reference, **details)


def distances(make: Arrays, n: int, depth: int = 64) -> Problem:
    def reference():
        a, b = make.wide(p), make.wide(q)
        squares = (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T
        return squares, sum_error(depth, squares)

    n = math.isqrt(n)
    p, q = make.normal(n, depth), make.normal(n, depth)
    details = {"lengths": (n, n, depth), "work": n * n * depth, "unit": "G steps/s"}
    return square(kernels.distances, n, (p, q, make.zeros(n, n)), reference, **details)


def row_norms(make: Arrays, n: int, cols: int = 96) -> Problem:
    rows = n // cols
    x, size = make.normal(rows, cols), f"{rows:,} rows of {cols}"
    reference = linear(make, cols, lambda x: (x * x).sum(1) ** 0.5, x)
    return Problem(kernels.row_norms, (x, make.zeros(rows)), (rows, cols), size, reference, (rows,))


def count_bytes(make: Arrays, n: int) -> Problem:
    def reference():
        return make.xp.bincount(make.cast(x, "int32"), minlength=256), 0

    x, (bins, zeros) = make.integers(256, n), (make.zeros(256, dtype="int32") for _ in range(2))
    return vector(kernels.count_bytes, n, (x, bins), reference, initial=zeros)


def atomic_dot(make: Arrays, n: int) -> Problem:
    def reference():
        total = (a * b).sum().reshape(1)
        return total, total * n * 2.0**-52  # The worst case, for any order.

    a, b = make.uniform(n, dtype="float64"), make.uniform(n, dtype="float64")
    out, zero = make.zeros(1, dtype="float64"), make.zeros(1, dtype="float64")
    return vector(kernels.atomic_dot, n, (a, b, out), reference, initial=zero, repeatable=False)


def fir(make: Arrays, n: int) -> Problem:
    x, taps = make.normal(n + TAPS - 1), make.normal(TAPS)
    reference = linear(make, TAPS, lambda x, taps: _window(make, x[None], taps[None])[0], x, taps)
    return vector(kernels.fir, n, (x, taps, make.zeros(n)), reference)


def sobel(make: Arrays, n: int) -> Problem:
    def reference():
        clamped = (make.arange(n + 2) - 1).clip(0, n - 1)
        x = make.cast(image, "int16")[clamped][:, clamped]
        across, down = x[:, 2:] - x[:, :-2], x[2:] - x[:-2]
        gx = across[:-2] + 2 * across[1:-1] + across[2:]
        gy = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
        return (abs(gx) + abs(gy)).clip(0, 255), 0

    n = math.isqrt(n)
    image = make.integers(96, n, n)  # With more contrast, most results would be 255.
    return square(kernels.sobel, n, (image, make.zeros(n, n, dtype="uint8")), reference)


def padded_conv(make: Arrays, n: int) -> Problem:
    def convolved(x, w):
        padded = make.buffer((n + 2) ** 2, "float64").reshape(n + 2, n + 2)
        padded[1:-1, 1:-1] = x
        return _window(make, padded, w)

    n = math.isqrt(n)
    x, w = make.normal(n, n), make.normal(3, 3)
    reference = linear(make, 9, convolved, x, w)
    return square(kernels.padded_conv, n, (x, w, make.zeros(n, n)), reference)


def heat_3d(make: Arrays, n: int, rate: float = 0.125) -> Problem:
    def stepped(u, sign):
        out, s = make.xp.zeros_like(u), slice(1, -1)
        around = (
            u[:-2, s, s] + u[2:, s, s] + u[s, :-2, s] + u[s, 2:, s] + u[s, s, :-2] + u[s, s, 2:]
        )
        out[s, s, s] = u[s, s, s] + rate * (around + sign * 6 * u[s, s, s])
        return out

    def reference():
        return stepped(make.wide(u), -1), sum_error(8, stepped(abs(u), 1))

    shape = (round(n ** (1 / 3)),) * 3
    u, size = make.normal(*shape), f"{shape[0]} cubed"
    arguments, zeros = (rate, u, make.zeros(*shape)), make.zeros(*shape)
    return Problem(kernels.heat_3d, arguments, shape, size, reference, shape, initial=zeros)


def _stacked(make: Arrays, count: int, n: int, *tail: int):
    """Normal values for `count` arrays that a kernel updates, a buffer, and its parts to pass."""
    shape = count, -(-n // 128) * 128, *tail  # So that the parts are aligned alike.
    state = make.zeros(*shape)
    return make.normal(*shape), state, state[:, :n]


def particles(make: Arrays, n: int, dt: float = 0.01) -> Problem:
    def stepped(state, gravity):
        position, velocity = state[:, :n]
        velocity[:, 2] += gravity * dt
        position += velocity * dt
        return state

    def reference():
        return stepped(make.wide(initial), -GRAVITY), sum_error(3, stepped(abs(initial), GRAVITY))

    initial, state, parts = _stacked(make, 2, n, 3)
    details = {"out": state, "initial": initial, "work": 2 * parts.nbytes, "elementwise": True}
    return vector(kernels.particles, n, (dt, *parts), reference, **details)


def adamw(make: Arrays, n: int) -> Problem:
    def stepped(state, g, sign):
        p, m, v = state[:, :n]
        m += (1 - beta1) * (g - m)
        v += (1 - beta2) * (g * g - v)
        p *= 1 - lr * decay
        p += sign * lr / (1 - beta1**step) * m / ((v / (1 - beta2**step)) ** 0.5 + eps)
        return state

    def reference():
        magnitude = stepped(abs(initial), abs(grad), 1)
        return stepped(make.wide(initial), make.wide(grad), -1), sum_error(8, magnitude)

    # The C++ takes the betas as f32s, and these lose nothing by that.
    lr, beta1, beta2, eps, decay, step = numbers = 1e-2, 0.875, 1 - 2**-6, 1e-8, 0.1, 50
    grad, (initial, state, parts) = make.normal(n), _stacked(make, 3, n)
    initial[2] = abs(initial[2])
    details = {"out": state, "initial": initial, "work": 7 * grad.nbytes, "elementwise": True}
    return vector(kernels.adamw, n, (*numbers, grad, *parts), reference, **details)


def gather(make: Arrays, n: int) -> Problem:
    table = make.normal(min(n, 2**20))
    indices = make.integers(len(table), n, dtype="int32")
    arguments = table, indices, make.zeros(n)
    return vector(kernels.gather, n, arguments, lambda: (table[indices], 0.0))


PROBLEMS: dict[str, Callable[[Arrays, int], Problem]] = {
    "saxpy": saxpy,
    "naive_matmul": functools.partial(matmul, kernels.naive_matmul),
    "tiled_matmul": functools.partial(matmul, kernels.tiled_matmul),
    "grid_stride_saxpy": functools.partial(saxpy, grid_stride=True),
    "add_f32": functools.partial(add, "float32"),
    "add_bf16": functools.partial(add, "bfloat16"),
} | {
    problem.__name__: problem
    for family in (
        (stencil, transpose, histogram, csr_matvec, nbody, mandelbrot, softmax, silu, threshold),
        (grey, jacobi, blur, naive_transpose, min_plus, distances, row_norms, count_bytes),
        (atomic_dot, fir, sobel, padded_conv, heat_3d, particles, adamw, gather),
        UNSEEN_PROBLEMS,
    )
    for problem in family
}
"""By the name of the C++ kernel."""
