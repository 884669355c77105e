"""A coarsened kernel's results and exceptions, where tiles meet edges, faults and aliases."""

import math

import numpy as np
import pytest

import oxide.lang as ox

from .both_ways import BothWays, View
from .programs import BOUNDARY_CONDITIONS

RANDOM = np.random.default_rng(0)


def numbers(*shape, dtype="f4"):
    return (RANDOM.random(shape) * 9).astype(dtype)


def is_coarsened(kernel):
    return all(build.tile for build in kernel.builds)


def test_every_tail_of_a_vector():
    @BothWays
    def kernel(x: ox.Array, out: ox.Disjoint):
        i = ox.index()
        if i < len(out):
            out[i] = x[i] // 2

    for n in range(4096 - 1, 4096 + 17):
        x = numbers(n, dtype="u1")
        found = kernel.agree(n, x, View(np.full(n + 32, 99, "u1"), slice(n)))
        assert found[1] == (x // 2).tobytes() + b"\x63" * 32
    assert is_coarsened(kernel)


def test_threads_beyond_the_launch_do_not_run():
    @BothWays
    def kernel(out: ox.Disjoint):
        out[ox.index()] = ox.block_idx.x * 1000 + ox.thread_idx.x

    (found,) = kernel.agree([3, 7], np.full(64, -1, "i4"))
    expected = [block * 1000 + thread for block in range(3) for thread in range(7)]
    assert np.frombuffer(found, "i4").tolist() == expected + [-1] * 43
    assert is_coarsened(kernel)


@pytest.mark.parametrize("shape", [(9, 16), (33, 144), (6, 21), (40, 130)])
@pytest.mark.slow
def test_the_edges_of_stencils(shape):
    @BothWays
    def kernel(u: ox.Array, out: ox.Disjoint):
        r, c = ox.index_2d()
        rows, cols = u.shape
        if r < rows and c < cols:
            total = u[r - 1, c - 1] + u[(r + 1) % rows, min(c + 1, cols - 1)]
            for k in range(-2, 3):
                if 0 <= c + k < cols:
                    total += u[r, c + k]
            out[r, c] = total

    kernel.agree(shape, numbers(*shape), numbers(*shape))
    padded = [View(numbers(shape[0], 160), np.s_[:, : shape[1]]) for _ in range(2)]
    kernel.agree(shape, *padded)
    assert is_coarsened(kernel)


def gather(table: ox.Array, at: ox.Array, out: ox.Disjoint):
    r, c = ox.index_2d()
    if r < out.shape[0] and c < out.shape[1]:
        out[r, c] = table[at[r, c]]


@pytest.mark.parametrize("place", [(0, 0), (21, 38), (39, 63)])
def test_an_exception_names_the_logical_thread(place):
    at = np.zeros((40, 64), "i4")
    at[place] = 77
    kernel = ox.kernel(gather, coarsen=True)
    block = place[1] // 16, place[0] // 5, 0
    thread = place[1] % 16, place[0] % 5, 0
    with pytest.raises(IndexError, match="index 77 is out of bounds") as caught:
        kernel[(4, 8), (16, 5)](numbers(20), at, numbers(40, 64))
    assert f"block {block}, thread {thread}" in str(caught.value)
    assert kernel.specializations[0].tile


def test_a_check_that_fails_only_in_masked_lanes_raises_nothing():
    @BothWays
    def kernel(x: ox.Array, at: ox.Array, out: ox.Disjoint):
        i = ox.index()
        if i < len(out):
            out[i] = x[at[i]] + 100 // int(at[i]) if 0 < at[i] < len(x) else -1

    at = RANDOM.integers(-(2**31), 2**31, 999, "i4") % np.array([20, 2**31 - 1, 1] * 333, "i4")
    assert type(kernel.agree(999, numbers(20), at, numbers(999))) is list
    assert is_coarsened(kernel)


@pytest.mark.parametrize("n", [0, 3, 255, 256 * 9 + 2, 256 * 12])
def test_a_grid_stride_loop_resumes_with_its_carried_values(n):
    @BothWays
    def kernel(x: ox.Array, y: ox.Disjoint, totals: ox.Disjoint):
        total = ox.f32(1)
        for i in ox.grid_stride(len(y)):
            total = total * 0.5 + x[i]
            y[i] += total
        totals[ox.index()] = total

    assert type(kernel.agree([4, 64], numbers(n), numbers(n), numbers(256))) is list
    assert is_coarsened(kernel) or n < 4


def test_a_load_sees_the_store_before_it_through_an_alias():
    @BothWays
    def kernel(x, y, z):
        i = ox.index()
        if i < len(x):
            y[i] = x[i] * 2
            z[i] += x[i]

    x = numbers(1000)
    assert kernel.agree(1000, x, x, x) == [(x * 4).tobytes()]
    kernel.agree(1000, x, numbers(1000), numbers(1000))
    assert is_coarsened(kernel)


def test_a_wrapped_sum_is_shifted_as_a_whole():
    @BothWays
    def kernel(x: ox.Array, out: ox.Disjoint):
        i = ox.index()
        if i < len(out):
            out[i] = ((x[i] << 32) + 0x61C8864680B583EB) >> 16

    x = RANDOM.integers(0, 2**32, 512)
    expected = ((x << 32) + 0x61C8864680B583EB) >> 16
    assert kernel.agree(512, x, np.zeros_like(x))[1] == expected.tobytes()
    assert is_coarsened(kernel)


def test_an_array_too_short_to_load_ahead_from_gets_another_build():
    @BothWays
    def kernel(x: ox.Array, bias: ox.Array, has_bias: bool, out: ox.Disjoint):
        i = ox.index()
        if i < len(out):
            out[i] = x[i] + bias[i] if has_bias else x[i]

    kernel.agree(512, numbers(512), numbers(512), True, numbers(512))
    kernel.agree(512, numbers(512), numbers(0), False, numbers(512))
    assert [bool(build.tile) for build in kernel.builds] == [True, False]


def test_a_per_thread_array_is_kept_for_each_lane():
    @BothWays
    def kernel(points: ox.Array, turn: ox.Array, out: ox.Disjoint):
        i = ox.index()
        if i < len(out):
            total = np.zeros(3, ox.f32)
            for r in range(3):
                for c in range(3):
                    if points[i, c] > 2:
                        total[r] += turn[r, c] * points[i, c]
            out[i] = total

    kernel.agree(1001, numbers(1001, 3), numbers(3, 3), numbers(1001, 3))
    assert is_coarsened(kernel)


@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.parametrize("number", [ox.f32, ox.f64])
def test_functions_of_an_unrolled_counter_give_the_same_bits(number, fast_math):
    """Unrolling makes their arguments constants, which a compiler might evaluate its own way."""

    def gaussian(x: ox.Array, out: ox.Disjoint):
        i = ox.index()
        if i + 9 <= len(x):
            total = number(0)
            for k in range(9):
                weight = math.exp(number(k - 4) ** 2 / -7) / math.sqrt(number(k + 1))
                total += weight * math.log2(number(k + 3)) * x[i + k]
            out[i] = total

    kernel = BothWays(gaussian, fast_math=fast_math)
    kernel.agree(500, numbers(500, dtype=number), numbers(500, dtype=number))
    assert is_coarsened(kernel)


@pytest.mark.parametrize(
    ("choose", "dtype"), [(min, "f4"), (min, "f8"), (max, "f4"), (np.fmin, "f4"), (np.fmax, "f4")]
)
def test_a_running_extreme_of_zeros_and_nans(choose, dtype):
    @BothWays
    def kernel(first: ox.Array, x: ox.Array, out: ox.Disjoint):
        c = ox.index()
        if c < len(out):
            best = first[c]
            for r in range(len(x)):
                best = choose(best, x[r, c])
            out[c] = best

    x = numbers(101, 512, dtype=dtype) * (1 if choose in (min, np.fmin) else -1)
    x[:, :256] = RANDOM.choice([0.0, -0.0, math.nan, x[0, 0]], (101, 256))
    x[0, 300:304] = math.nan
    found = np.frombuffer(kernel.agree(512, x[0], x[1:], numbers(512, dtype=dtype))[-1], dtype)
    if choose in (min, max):
        expected = np.array([choose(column) for column in x.T])
        assert found.tobytes() == np.nan_to_num(expected, nan=7).tobytes()
    assert is_coarsened(kernel)


@pytest.mark.parametrize("cols", [64, 67, 4])
@pytest.mark.slow
def test_boundary_conditions_that_differ_on_one_array(cols):
    @BothWays
    def kernel(u: ox.Array, out: ox.Disjoint):
        r, c = ox.index_2d()
        rows, cols = out.shape
        if r < rows and c < cols:
            clamped = sum(u[r, min(max(c + k, 0), cols - 1)] for k in range(-5, 6))
            wrapped = sum(u[r, (c + k) % cols] for k in range(-5, 6))
            cut = sum(u[r, k] for k in range(max(c - 2, 0), min(c + 3, cols)))
            out[r, c] = clamped - 2 * wrapped + 4 * cut

    for wider in 0, 8:
        u = numbers(9, cols + wider, dtype="i4")
        found = kernel.agree((9, cols), u, numbers(9, cols, dtype="i4"))[-1]

        def window(mode, radius, u=u[:, :cols]):
            padded = np.pad(u, ((0, 0), (radius, radius)), mode)
            return sum(padded[:, k : k + cols] for k in range(2 * radius + 1))

        expected = window("edge", 5) - 2 * window("wrap", 5) + 4 * window("constant", 2)
        assert found == expected.tobytes()
    assert is_coarsened(kernel)


def test_rows_whose_places_come_from_other_rows():
    @BothWays
    def kernel(x: ox.Array, shifts: ox.Array, out: ox.Disjoint):
        r, c = ox.index_2d()
        rows, cols = out.shape
        if r < rows and c < cols:
            row = shifts[r, min(c + 1, cols - 1)] % rows
            total = x[row, max(c - 1, 0)]
            for k in range(12):
                total += x[shifts[0, k] % rows, c + shifts[r, k]]
            out[r, c] = total

    x, shifts = numbers(8, 80, dtype="i4"), numbers(8, 64, dtype="i4")
    for lowest in 0, -4:
        found = kernel.agree((8, 64), x, moved := shifts + lowest, numbers(8, 64, dtype="i4"))[-1]
        r, c = np.indices((8, 64))
        expected = x[moved[r, np.minimum(c + 1, 63)] % 8, np.maximum(c - 1, 0)]
        expected += sum(x[moved[0, k] % 8, c + moved[r, k]] for k in range(12))
        assert found == expected.tobytes()
    assert is_coarsened(kernel)


@pytest.mark.parametrize("inside", BOUNDARY_CONDITIONS)
def test_each_spelling_of_a_boundary_condition(inside):
    @BothWays
    def kernel(x: ox.Array, out: ox.Disjoint):
        i = ox.index()
        if i < len(out):
            out[i] = sum((k + 5) * x[inside(i + k, len(out))] for k in range(-4, 4))

    for n in range(60, 69):
        x = numbers(80, dtype="i4")
        expected = [sum((k + 5) * x[inside(i + k, n)] for k in range(-4, 4)) for i in range(n)]
        assert kernel.agree(n, x, numbers(n, dtype="i4"))[-1] == np.int32(expected).tobytes()
    assert is_coarsened(kernel)


@pytest.mark.parametrize("shift", [-2, -1, 1, 2])
def test_a_periodic_subscript_with_no_division(shift):
    @BothWays
    def kernel(x: ox.Array, out: ox.Disjoint):
        i = ox.index()
        if i < len(x):
            out[i] = x[(i + shift) % len(x)]

    for n in (50, 3, 2, 1):
        x = numbers(n)
        assert kernel.agree(n, x, x * 0)[1] == np.roll(x, -shift).tobytes()
    assert ("near=True" in kernel.scalar.specializations[0].ir) == (abs(shift) == 1)
