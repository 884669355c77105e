"""The warpgroup's accumulator. The operands are small integers, so every product is exact."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox

pytestmark = pytest.mark.usefixtures("assembled")


def filled(x, shape, order):
    tile = ox.Tiles(1, shape, x.dtype, order)[0]
    for position in ox.block.stride(x.size):
        at = divmod(position, shape[1])
        tile[at] = x[at]
    ox.fence_async()
    ox.block.sync()
    return tile


def operands(rows, depth, cols, dtype):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 10, (rows, depth)), rng.integers(-9, 10, (depth, cols))
    return a.astype(dtype), b.astype(dtype), a @ b


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize(
    ("dtype", "orders", "depth", "cols"),
    [
        (ox.bf16, "CF", 64, 8),
        (ox.f16, "CF", 128, 40),
        (ox.f16, "CC", 64, 256),
        (ox.bf16, "CC", 128, 64),
        (ox.bf16, "FC", 16, 128),
        (ox.f16, "FC", 48, 192),
        (ox.f16, "FF", 64, 24),
    ],
)
def test_two_warpgroups_multiply_their_bands(dtype, orders, depth, cols):
    @ox.kernel(block=256)
    def product(a: ox.Array, b: ox.Array, out: ox.Mut):
        left, right = filled(a, (128, depth), orders[0]), filled(b, (depth, cols), orders[1])
        total, band = ox.Accumulator(cols), ox.warpgroup.index_in_block()
        total.multiply(left.band(band, total.rows), right)
        total.wait()
        for row, col, value in total:
            out[band * total.rows + row, col] += value

    a, b, expected = operands(128, depth, cols, dtype)
    out = np.zeros((128, cols), np.float32)
    product[1, 256](a, b, out)
    assert_array_equal(out, expected)


@ox.kernel(block=128)
def repeat(a: ox.Array, b: ox.Array, turns: int, restart: int, out: ox.Mut, order: ox.Const[str]):
    left, right = filled(a, (64, 64), "C"), filled(b, (64, 128), "C")
    total, staging = ox.Accumulator(128), ox.Tiles(1, (64, 64), out.dtype, order)[0]
    for turn in range(turns):
        total.multiply(left, right, accumulate=turn != restart)
        total.wait(pending=1)
    total.wait()
    for first in ox.unroll((0, 64)):
        total.store(staging, first)
        ox.warpgroup.sync()
        for position in ox.block.stride(64 * 64):
            row, col = divmod(position, 64)
            out[row, first + col] = staging[row, col]
        ox.warpgroup.sync()


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize(
    ("dtype", "order"), [(ox.bf16, "C"), (ox.f16, "C"), (ox.bf16, "F"), (ox.f32, "C")]
)
def test_products_accumulate_and_are_rounded_once_when_stored(dtype, order):
    a, b, expected = operands(64, 64, 128, ox.bf16)
    for turns, restart, terms in [(0, -1, 0), (5, -1, 5), (5, 2, 3)]:
        out = np.ones((64, 128), dtype)
        repeat[1, 128](a, b, turns, restart, out, order)
        assert_array_equal(out, (terms * expected).astype(dtype))


@ox.kernel(block=256)
def pipelined(a: ox.Array, b: ox.Array, at: ox.Array, seen: ox.Mut, out: ox.Mut):
    left, right = ox.Tiles(2, (64, 64), a.dtype), ox.Tiles(2, (64, 64), b.dtype)
    pipeline = ox.Pipeline(2, releases=1)
    if ox.warpgroup.index_in_block() == 0:
        for depth in range(0, a.shape[1], 64):
            seen[at[ox.block.rank]] = 1
            if ox.block.rank == 0:
                stage, arrival = pipeline.acquire(2 * left[0].nbytes)
                ox.tma.load(left[stage], a, (0, depth), arrival)
                ox.tma.load(right[stage], b, (depth, 0), arrival)
        return
    total = ox.Accumulator(64)
    for _ in range(0, a.shape[1], 64):
        stage = pipeline.wait()
        seen[at[ox.block.rank]] = 1
        total.multiply(left[stage], right[stage])
        total.wait()
        ox.warpgroup.sync()
        if ox.warpgroup.rank == 0:
            pipeline.release(stage)
    for row, col, value in total:
        out[row, col] = value


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize(
    "culprit", [0, 1, 128, 255], ids=["producer", "idle", "leader", "consumer"]
)
def test_a_fault_in_a_pipelined_kernel_raises_and_the_device_goes_on(culprit):
    a, b, expected = operands(64, 320, 64, ox.f16)
    at, seen, out = np.arange(256), np.zeros(256, np.int32), np.zeros((64, 64), np.float32)
    with pytest.raises(IndexError, match=rf"999.*test_wgmma\.py.*thread \({culprit}, 0, 0\)"):
        pipelined[1, 256](a, b, np.where(at == culprit, 999, at), seen, out)
    pipelined[1, 256](a, b, at, seen, out)
    assert_array_equal(out, expected)


def tile(shape, dtype=ox.f16):
    return ox.Tiles(1, shape, dtype)[0]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda _: ox.Accumulator(12), "multiple of 8"),
        (lambda _: ox.Accumulator(264), "at most 256"),
        (lambda total: total.multiply(tile((64, 64)), tile((64, 64), ox.bf16)), "both be f16"),
        (lambda total: total.multiply(tile((64, 64)), tile((32, 64))), "cannot multiply"),
        (lambda total: total.store(tile((64, 64)), 8), "does not fit"),
        (lambda total: total.rounded(ox.f32), "of f16 or bf16"),
        (lambda total: total.rounded(ox.f16).columns(8, 64), "multiples of 8"),
        (lambda total: total.rounded(ox.bf16).store(tile((64, 64))), "needs a tile of"),
        (lambda total: total.wait(-1), "constant count"),
        (lambda _: ox.warpgroup.set_registers(100), "multiple of 8"),
    ],
)
def test_misuse_is_refused(misuse, message):
    @ox.kernel(block=128, min_blocks=1)
    def run():
        misuse(ox.Accumulator(64))

    with pytest.raises(ox.CompileError, match=message):
        run.compile(target="sm_90a")
