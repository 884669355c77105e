"""A warp's fragments and its accumulator."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

from .matrices import SUMS, cells, filled, operands

pytestmark = pytest.mark.usefixtures("assembled")


def case(dtype, *values):
    feature = {ox.bf16: "bf16", ox.f32: "tf32", ox.f64: "f64_mma"}.get(dtype)
    return pytest.param(dtype, *values, marks=[pytest.mark.needs(feature)] if feature else [])


@pytest.mark.parametrize(
    ("dtype", "orders", "rows", "step", "cols"),
    [
        case(ox.f16, "CF", 16, 16, 8),
        case(ox.f16, "FC", 32, 32, 24),
        case(ox.bf16, "CC", 48, 16, 32),
        case(ox.f32, "CF", 32, 16, 16),
        case(ox.f32, "FC", 16, 8, 8),
        case(ox.f64, "CC", 32, 16, 8),
        case(ox.i8, "CF", 32, 32, 16),
        case(ox.u8, "FC", 16, 32, 16),
    ],
)
def test_two_warps_multiply_their_bands(dtype, orders, rows, step, cols):
    @ox.kernel(block=64)
    def product(a: ox.Array, b: ox.Array, out: ox.Mut):
        left, right = filled(a, (2 * rows, 64), orders[0]), filled(b, (64, cols), orders[1])
        total, top = ox.WarpAccumulator((rows, cols), SUMS[dtype]), ox.warp.index_in_block() * rows
        for depth in range(0, 64, step):
            across = ox.Fragment.left(left, (top, depth), (rows, step))
            total.multiply(across, ox.Fragment.right(right, (depth, 0), (step, cols)), tf32=True)
        for row, col, value in total:
            out[top + row, col] += value

    a, b, expected = operands(2 * rows, 64, cols, dtype)
    out = np.zeros(expected.shape, SUMS[dtype])
    product[1, 64](a, b, out)
    assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("dtype", "orders", "shape", "line_bytes"),
    [
        (ox.f16, "CCF", (32, 16), 128),
        (ox.f16, "FCC", (8, 8), 64),
        (ox.bf16, "CFF", (16, 24), 32),
        (ox.f16, "FFC", (24, 16), 16),
        (ox.f32, "CCC", (8, 8), 128),
        (ox.u8, "FFC", (32, 8), 32),
        (ox.f64, "CCF", (8, 12), 64),
    ],
)
def test_a_fragment_knows_its_places_and_is_stored_there(dtype, orders, shape, line_bytes):
    """The orders are those of the source, the fragment and the destination."""

    @ox.kernel
    def move(x: ox.Array, iterated: ox.Mut, stored: ox.Mut):
        source = filled(x, (64, 64), orders[0], ox.Swizzle(line_bytes))
        destination = filled(stored, (64, 64), orders[2], ox.Swizzle(line_bytes))
        read = ox.Fragment.left if orders[1] == "C" else ox.Fragment.right
        fragment = read(source, (16, 32), shape)
        for row, col, value in fragment.T:
            iterated[col, row] += value
        fragment.store(destination, (32, 16))
        ox.warp.sync()
        for at in cells(stored):
            stored[at] = destination[at]

    x = np.random.default_rng(0).integers(1, 250, (64, 64)).astype(dtype)
    iterated, stored, expected = np.zeros(shape, dtype), np.zeros_like(x), np.zeros_like(x)
    move[1, 32](x, iterated, stored)
    assert_array_equal(iterated, x[16:, 32:][: shape[0], : shape[1]])
    expected[32:, 16:][: shape[0], : shape[1]] = iterated
    assert_array_equal(stored, expected)


@dataclass(frozen=True)
class Scaled:
    codes: np.ndarray
    dtype = ox.f16

    def __getitem__(self, at):
        return self.codes[at] * 0.5


def test_operands_come_from_arrays_from_objects_and_from_other_products():
    @ox.kernel(block=32)
    def chain(a: ox.Array, codes: ox.Array, out: ox.Mut):
        right = ox.Fragment.right(Scaled(codes), (0, 0), (16, 32))
        first, second = ox.WarpAccumulator((32, 32)), ox.WarpAccumulator((32, 32))
        first.multiply(ox.Fragment.left(a, (0, 0), (32, 16)), right)
        second.update(lambda _, row, col: 100 * row + col)
        second.multiply(first.rounded(ox.f16).columns(8, 16), right)
        staging = ox.Tiles(1, (32, 32), ox.f32)[0]
        second.store(staging)
        ox.warp.sync()
        for at in cells(out):
            out[at] = staging[at]

    a, b, product = operands(32, 16, 32, ox.f16)
    out, (rows, cols) = np.zeros((32, 32), np.float32), np.indices((32, 32))
    chain[1, 32](a, (2 * b).astype(np.int8), out)
    assert_array_equal(out, 100 * rows + cols + product[:, 8:24] @ b.astype(int))


@pytest.mark.needs("tf32")
def test_tf32_drops_the_last_13_bits():
    @ox.kernel(block=32)
    def product(a: ox.Array, b: ox.Array, out: ox.Mut):
        total = ox.WarpAccumulator((16, 8))
        pair = ox.Fragment.left(a, (0, 0), (16, 8)), ox.Fragment.right(b, (0, 0), (8, 8))
        total.multiply(*pair, tf32=True)
        for row, col, value in total:
            out[row, col] = value

    a, out = np.random.default_rng(0).normal(size=(16, 8)).astype("f4"), np.zeros((16, 8), "f4")
    product[1, 32](a, np.eye(8, dtype="f4"), out)
    assert_array_equal(out.view("u4"), a.view("u4") >> 13 << 13)


@ox.kernel
def square(x: ox.Array, row: int, col: int, lanes: int, out: ox.Mut):
    tile, total = filled(x, (32, 32), "C"), ox.WarpAccumulator((16, 16))
    if ox.block.rank >= lanes:
        return
    part = ox.Fragment.left(tile, (row, col), (16, 16))
    total.multiply(part, part.T)
    for down, across, value in total:
        out[down, across] = value


@pytest.mark.parametrize(
    ("threads", "args", "error"),
    [
        (32, (17, 0, 32), IndexError),
        (32, (0, -8, 32), IndexError),
        (32, (0, 4, 32), ValueError),
        (32, (0, 0, 31), rt.DeadlockError),
        (20, (0, 0, 32), rt.DeadlockError),
    ],
)
def test_a_bad_corner_or_a_missing_lane_raises(threads, args, error):
    x, out = operands(32, 32, 1, ox.f16)[0], np.zeros((16, 16), np.float32)
    with pytest.raises(error):
        square[1, threads](x, *args, out)
    square[1, 32](x, 3, 8, 32, out)
    assert_array_equal(out, x[3:19, 8:24].astype(int) @ x[3:19, 8:24].T.astype(int))


def test_a_fragment_of_a_tile_needs_the_last_warp_to_be_whole():
    @ox.kernel
    def read(x: ox.Array, out: ox.Mut):
        for row, col, value in ox.Fragment.left(filled(x, (16, 16), "C"), (0, 0), (16, 16)):
            out[row, col] = value

    with pytest.raises(rt.DeadlockError, match="all 32 lanes"):
        read[1, 20](np.ones((16, 16), ox.f16), np.ones((16, 16), ox.f16))


@pytest.mark.parametrize("corner", [(-8, 0), (0, -1), (1, 0)])
def test_a_fragment_does_not_wrap_round_an_array(corner):
    @ox.kernel(block=32)
    def read(x: ox.Array, corner, out: ox.Mut):
        for row, col, value in ox.Fragment.left(x, corner, (16, 16)):
            out[row, col] = value

    with pytest.raises(IndexError):
        read[1, 32](np.ones((16, 16), ox.f16), corner, np.ones((16, 16), ox.f16))


def left(shape, dtype=ox.f16, group=ox.warp):
    return ox.Fragment.left(ox.Tiles(1, (64, 64), dtype)[0], (0, 0), shape, group)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda _: ox.WarpAccumulator((8, 8)), r"multiple of \(16, 8\)"),
        (lambda total: total.store(ox.shared((16, 16), ox.f32)), "to an `ox.Tile`"),
        (lambda _: left((16, 12)), r"parts of \(8, 8\)"),
        (lambda _: left((16, 16), group=ox.warpgroup), r"parts of \(32, 8\)"),
        (lambda _: left((16, 16), group=ox.block), "belongs to"),
        (lambda _: left((16, 16), ox.i32), "not int32"),
        (lambda _: left((16, 128)), "does not fit"),
        (lambda _: left((16, 16)).T.columns(0, 8), "only a left operand"),
        (lambda total: total.multiply(left((16, 16)), left((16, 16))), "Fragment.right"),
        (lambda total: total.multiply(left((16, 16)), left((8, 16)).T), "cannot multiply"),
        (lambda total: total.multiply(left((16, 8)), left((16, 8)).T), "multiple of 16"),
        (lambda t: t.multiply(left((16, 8), ox.f32), left((16, 8), ox.f32).T), "tf32=True"),
        (lambda t: t.multiply(left((16, 32), ox.f8e5m2), left((16, 32), ox.f8e5m2).T), "fp8"),
    ],
)
def test_misuse_is_refused(misuse, message):
    @ox.kernel(block=128)
    def run():
        misuse(ox.WarpAccumulator((16, 16)))

    with pytest.raises(ox.CompileError, match=message):
        run.compile(target="sm_90a")


def test_rows_are_folded_joined_and_updated():
    @ox.kernel(block=32)
    def centre(x: ox.Array, out):
        total = ox.WarpAccumulator((32, 24))
        total.update(lambda value, row, col: x[row, col])
        total.update_rows(
            lambda value, peak: value - peak, total.join_rows(max, total.fold_rows(max))
        )
        for row, col, value in total:
            out[row, col] = value

    @ox.kernel(block=32)
    def too_few():
        ox.WarpAccumulator((32, 24)).update_rows(max, (1, 2))

    x, out = np.random.default_rng(0).random((2, 32, 24), "f4")
    centre[1, 32](x, out)
    np.testing.assert_array_equal(out, x - x.max(1, keepdims=True))
    with pytest.raises(ox.CompileError, match="has 4 rows, not 2"):
        too_few.compile()


def test_a_warps_lanes_may_not_be_at_different_products():
    @ox.kernel(block=32)
    def split(x: ox.Array, lanes: int, out: ox.Mut):
        a, b = ox.Fragment.left(x, (0, 0), (16, 16)), ox.Fragment.right(x, (0, 0), (16, 8))
        first, second = ox.WarpAccumulator((16, 8)), ox.WarpAccumulator((16, 8))
        if ox.warp.rank < lanes:
            first.multiply(a, b)
        else:
            second.multiply(a, b)
        first.add(second)
        for row, col, value in first:
            out[row, col] = value

    x, out = np.ones((16, 16), ox.f16), np.zeros((16, 8), np.float32)
    with pytest.raises(rt.DeadlockError, match="at the same call"):
        split.configure(1, device="cpu")(x, 16, out)  # A GPU may hang instead.
    split[1, 32](x, 32, out)
    assert (out == 16).all()
