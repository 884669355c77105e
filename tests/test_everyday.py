"""The benchmark's ten everyday kernels, at sizes that fill no block, against NumPy."""

import numpy as np
import pytest

from .benchmarks.everyday import oxide_kernels as kernels
from .benchmarks.everyday.rounding import escape_counts, sum_error


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def poisoned(*shape):
    return np.full(shape, np.nan, np.float32)


def assert_within(got, want, error):
    assert got.shape == want.shape
    wrong = ~(abs(got - want) <= error)
    assert not wrong.any(), f"at {np.argwhere(wrong)[0]}: {got[wrong][0]}, not {want[wrong][0]}"


def test_saxpy(rng):
    x, y = rng.standard_normal((2, 1001), np.float32)
    want, magnitude = 2.5 * x.astype(float) + y, 2.5 * abs(x) + abs(y)
    kernels.saxpy[4, 256](2.5, x, y)
    assert_within(y, want, sum_error(2, magnitude))


@pytest.mark.parametrize("kernel", [kernels.naive_matmul, kernels.tiled_matmul], ids=repr)
@pytest.mark.parametrize("depth", [0, 5, 53])
def test_matmul(rng, kernel, depth):
    a = rng.standard_normal((19, depth), np.float32)
    b = rng.standard_normal((depth, 37), np.float32)
    c = poisoned(19, 37)
    kernel[(3, 2), (kernels.TILE, kernels.TILE)](a, b, c)
    assert_within(c, a.astype(float) @ b, sum_error(depth, abs(a) @ abs(b)))


def test_stencil(rng):
    u, out = rng.random((21, 45), np.float32), poisoned(21, 45)
    kernels.stencil[(2, 3), (32, 8)](u, out)
    v = u.astype(float)
    v[1:-1, 1:-1] = (v[1:-1, 1:-1] + v[:-2, 1:-1] + v[2:, 1:-1] + v[1:-1, :-2] + v[1:-1, 2:]) / 5
    assert_within(out, v, sum_error(5, v))


def test_transpose(rng):
    a, out = rng.random((45, 70), np.float32), poisoned(70, 45)
    kernels.transpose[(3, 2), (kernels.SQUARE, 8)](a, out)
    np.testing.assert_array_equal(out, a.T)


def test_histogram(rng):
    x, counts = rng.random(5003, np.float32), np.zeros(kernels.BINS, np.int32)
    kernels.histogram[3, 96](x, counts)
    np.testing.assert_array_equal(counts, np.histogram(x, kernels.BINS, (0, 1))[0])


def test_a_value_outside_the_histogram_raises():
    with pytest.raises(IndexError, match="384"):
        kernels.histogram[1, 32](np.float32([0.5, 1.5]), np.zeros(kernels.BINS, np.int32))


def test_csr_matvec(rng):
    dense = rng.standard_normal((131, 57), np.float32) * (rng.random((131, 57)) < 0.2)
    dense[[0, 64, 130]] = 0
    rows, columns = dense.nonzero()
    starts = np.searchsorted(rows, range(132)).astype(np.int32)
    x, y = rng.standard_normal(57, np.float32), poisoned(131)
    kernels.csr_matvec[3, 64](starts, columns.astype(np.int32), dense[rows, columns], x, y)
    assert_within(y, dense.astype(float) @ x, sum_error(57, abs(dense) @ abs(x)))


def test_nbody(rng):
    position, mass = rng.standard_normal((77, 3), np.float32), rng.random(77, np.float32)
    acceleration = poisoned(77, 3)
    kernels.nbody[2, 64](position, mass, acceleration)
    apart = position.astype(float) - position[:, None]
    pulls = apart * (mass * ((apart**2).sum(2) + kernels.SOFTENING) ** -1.5)[:, :, None]
    assert_within(acceleration, pulls.sum(1), sum_error(77, abs(pulls).sum(1)))


def test_mandelbrot():
    out = np.full((83, 90), -1, np.int32)
    kernels.mandelbrot[(3, 11), (32, 8)](-2.125, -1.25, 1 / 32, 100, out)
    row, col = np.indices(out.shape) / 32
    with np.errstate(over="ignore", invalid="ignore"):
        least, most = escape_counts(col - 2.125, row - 1.25, 100)
    assert (least == most).mean() > 0.99
    assert_within(out, (least + most) / 2, (most - least) / 2)


@pytest.mark.parametrize("cols", [1, 77, 301])
def test_softmax(rng, cols):
    # Without the largest taken off first, these would overflow.
    x, out = rng.standard_normal((5, cols), np.float32) + 100, poisoned(5, cols)
    kernels.softmax[5, 128](x, out)
    want = np.exp(x.astype(float))
    want /= want.sum(1, keepdims=True)
    assert_within(out, want, sum_error(cols, want))
