"""Which tile a kernel gets, what its code then loads and stores, and why some get none."""

import math
import re
from collections import Counter

import numpy as np
import pytest

import oxide.lang as ox
from oxide import ir

from .programs import BOUNDARY_CONDITIONS

N, SIDE = 2**22, 2048


def empty(*shape, dtype="f4"):
    """An array that starts at a multiple of 16 bytes. It is never touched, so takes no memory."""
    return np.empty(shape, dtype)


def compiled(function, *arguments, **settings):
    return ox.kernel(function, **settings).compile(*arguments, target="sm_90a")


def accesses(build, name, space=ir.GLOBAL):
    """How many of the tile's loads or stores move each number of bytes, at its edges aside."""
    found = Counter()

    def visit(region):
        for op in region.ops:
            if op.name == name and op.operands[0].type is space:
                values = op.results or op.operands[1:]
                found[len(values) * values[0].type.size] += 1
            for nested in op.regions[:1] * (not op.attributes.get("fallback")):
                visit(nested)

    visit(ir.parse(build.ir).body)
    return found


def add(a: ox.Array, b: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = a[i] + b[i]


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
def test_an_elementwise_kernel_moves_16_bytes_a_thread(dtype):
    build = compiled(add, *(empty(N, dtype=dtype) for _ in range(3)))
    assert build.tile == (16 // np.dtype(dtype).itemsize, 1, 1)
    assert (accesses(build, "load"), accesses(build, "store")) == ({16: 2}, {16: 1})
    assert len(re.findall(r"ld\.global(?:\.nc)?\.(?:v4\.[bfu]32|v2\.[bfu]64)", build.ptx)) == 2


def test_misaligned_arrays_get_coalesced_scalar_accesses():
    build = compiled(add, *(empty(N + 1, dtype="f2")[1:] for _ in range(3)))
    assert build.tile == (8, 1, 1)
    assert (accesses(build, "load"), accesses(build, "store")) == ({2: 16}, {2: 8})


def by_hand(x, out):
    i = ox.block_dim.x * ox.block_idx.x + ox.thread_idx.x
    if i >= len(out):
        return
    if x[i] > 0:
        out[i] = x[i]
    elif x[i] < -1:
        out[i] = -1
    else:
        out[i] = 0


def test_a_store_on_every_branch_is_one_vector():
    build = compiled(by_hand, empty(N), empty(N))
    assert accesses(build, "load").keys() == accesses(build, "store").keys() == {16}


def blur(u: ox.Array, w: ox.Array, out: ox.Disjoint):
    r, c = ox.index_2d()
    if r < u.shape[0] - 4 and c < u.shape[1] - 4:
        out[r, c] = sum(w[i, j] * u[r + i, c + j] for i in range(5) for j in range(5))


def test_a_stencil_loads_each_element_of_its_tile_once():
    build = compiled(blur, empty(SIDE, SIDE), empty(5, 5), empty(SIDE, SIDE))
    assert build.tile == (4, 4, 1)
    assert "64 elements of u are loaded by 16 loads" in build.optimizations


@pytest.mark.parametrize("inside", BOUNDARY_CONDITIONS)
def test_a_row_with_a_boundary_condition_is_loaded_in_vectors(inside):
    def smooth(u: ox.Array, out: ox.Disjoint):
        r, c = ox.index_2d()
        rows, cols = u.shape
        if r < rows and c < cols:
            out[r, c] = sum(u[r, inside(c + k, cols)] for k in range(-4, 5))

    build = compiled(smooth, empty(SIDE, SIDE), empty(SIDE, SIDE))
    assert accesses(build, "load") == {16: 3 * build.tile[1]}


def test_a_window_that_is_cut_at_the_edges_is_unrolled():
    def moving_sum(x: ox.Array, radius: int, out: ox.Disjoint):
        i = ox.index()
        if i < len(x):
            out[i] = sum(x[k] for k in range(max(i - radius, 0), min(i + radius + 1, len(x))))

    assert accesses(compiled(moving_sum, empty(N), 4, empty(N)), "load").keys() == {16}


def transpose(x: ox.Array, out: ox.Disjoint):
    r, c = ox.index_2d()
    if r < out.shape[0] and c < out.shape[1]:
        out[r, c] = x[c, r]


def test_a_transpose_is_made_in_registers():
    build = compiled(transpose, empty(SIDE, SIDE), empty(SIDE, SIDE))
    assert (accesses(build, "load"), accesses(build, "store")) == ({16: 4}, {16: 4})


def product(a: ox.Array, b: ox.Array, out: ox.Disjoint):
    r, c = ox.index_2d()
    if r < out.shape[0] and c < out.shape[1]:
        total = 0.0  # From Python 3.12, `sum` is compensated, and so has more arithmetic.
        for k in range(a.shape[1]):
            total += a[r, k] * b[k, c]
        out[r, c] = total


def test_a_contraction_has_vectors_along_its_loop_too():
    build = compiled(product, *(empty(SIDE, SIDE) for _ in range(3)))
    assert build.tile == (4, 8, 1)
    # Four iterations ahead, then loops of eight and of four, and the remainder.
    assert accesses(build, "load")[16] == 12 + 24 + 12 + 1


@pytest.mark.parametrize("smaller", [min, np.fmin])
def test_a_running_minimum_is_one_instruction(smaller):
    def min_plus(a: ox.Array, b: ox.Array, out: ox.Disjoint):
        r, c = ox.index_2d()
        if r < out.shape[0] and c < out.shape[1]:
            best = ox.f32(math.inf)
            for k in range(a.shape[1]):
                best = smaller(best, a[r, k] + b[k, c])
            out[r, c] = best

    build = compiled(min_plus, *(empty(SIDE, SIDE) for _ in range(3)))
    assert build.ptx.count("min.f32") == math.prod(build.tile) * (8 + 1)


def brighten(rgb: ox.Array, out: ox.Disjoint):
    r, c = ox.index_2d()
    if r < out.shape[0] and c < out.shape[1]:
        for k in range(4):
            out[r, c, k] = min(int(rgb[r, c, k]) + 20, 255)


@pytest.mark.parametrize(("width", "vector"), [(2048, 16), (2050, 8), (2049, 4)])
def test_rows_get_the_vectors_that_their_pitch_allows(width, vector):
    build = compiled(brighten, *(empty(SIDE, width, 4, dtype="u1") for _ in range(2)))
    assert accesses(build, "load").keys() == accesses(build, "store").keys() == {vector}


def test_a_smaller_launch_gets_a_smaller_tile():
    tiles = [
        compiled(product, *(empty(side, side) for _ in range(3))).tile
        for side in (8, 128, 512, 1024)
    ]
    assert [tile and math.prod(tile) for tile in tiles] == [None, 4, 8, 32]
    assert compiled(add, *(empty(2**17) for _ in range(3))).tile is None


def with_barrier(x, out):
    ox.block.sync()  # Here.
    out[ox.index()] = x[ox.index()]


def with_while(x, out):
    i = ox.index()
    while x[i] < out[i]:  # Here.
        out[i] /= 2


def with_break(x, out):
    for k in range(len(x)):
        if x[k] > out[ox.index()]:
            break  # Here.
    else:
        out[ox.index()] = 0


def with_own_bounds(x, out):
    i = ox.index()
    out[i] = sum(x[k] for k in range(int(x[i])))  # Here.


def with_costly_branch(x, out):
    i = ox.index()
    if x[i] > 3:  # Here.
        out[i] = sum(math.lgamma(x[i] + k) for k in range(8))


def reading_back(x, out):
    i = ox.index()
    out[i] = 0
    out[int(x[i])] = 1  # Here.


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (with_barrier, "work together"),
        (with_while, "`while` loop"),
        (with_break, "leave a loop"),
        (with_own_bounds, "bounds"),
        (with_costly_branch, "costly branch"),
        (reading_back, "has just written"),
    ],
)
def test_a_kernel_that_is_left_alone_has_the_reason_and_the_line(function, reason):
    build = compiled(function, empty(N), empty(N))
    assert build.tile is None
    assert reason in build.not_coarsened
    path, line = re.search(r"\((.*):(\d+)\)$", build.not_coarsened).groups()
    with open(path) as file:
        assert file.readlines()[int(line) - 1].endswith("# Here.\n")


def test_an_offset_from_a_short_length_keeps_the_vectors():
    def swap_halves(x: ox.Array, out: ox.Disjoint):
        r, c = ox.index_2d()
        if r < len(x) and c < x.shape[1]:
            half = x.shape[1] // 2
            out[r, c] = x[r, c + half] if c < half else x[r, c - half]

    build = compiled(swap_halves, empty(2**16, 128), empty(2**16, 128))
    assert accesses(build, "load").keys() == {16}
