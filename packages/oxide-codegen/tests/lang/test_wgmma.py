"""The warpgroup's accumulator. The operands are small integers, so every product is exact."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

from .matrices import SUMS, cells, filled, operands

pytestmark = pytest.mark.usefixtures("assembled")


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
        (ox.f16, "CC", 32, 32),
        (ox.bf16, "CC", 48, 48),
        (ox.f16, "CC", 16, 24),
        (ox.f32, "CF", 32, 24),
        (ox.f32, "CF", 8, 8),
        (ox.f8e4m3, "CF", 128, 40),
        (ox.f8e5m2, "CF", 64, 8),
        (ox.i8, "CF", 256, 48),
        (ox.u8, "CF", 32, 24),
    ],
)
def test_two_warpgroups_multiply_their_bands(dtype, orders, depth, cols):
    @ox.kernel(block=256)
    def product(a: ox.Array, b: ox.Array, out: ox.Mut):
        left, right = filled(a, (128, depth), orders[0]), filled(b, (depth, cols), orders[1])
        total, band = ox.Accumulator(cols, SUMS[dtype]), ox.warpgroup.index_in_block()
        total.multiply(left.band(band, total.rows), right, tf32=True)
        total.wait()
        for row, col, value in total:
            out[band * total.rows + row, col] += value

    a, b, expected = operands(128, depth, cols, dtype)
    out = np.zeros((128, cols), np.float32)
    product[1, 256](a, b, out)
    assert_array_equal(out, expected)


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize("line_bytes", [16, 32, 64])
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_every_swizzle_is_understood(orders, line_bytes):
    @ox.kernel(block=128)
    def product(a: ox.Array, b: ox.Array, out: ox.Mut, swizzle: ox.Const[ox.Swizzle]):
        total = ox.Accumulator(64)
        total.multiply(
            *[filled(x, (64, 64), o, swizzle) for x, o in zip((a, b), orders, strict=True)]
        )
        total.wait()
        for row, col, value in total:
            out[row, col] = value

    a, b, expected = operands(64, 64, 64, ox.f16)
    out = np.zeros((64, 64), np.float32)
    product[1, 128](a, b, out, ox.Swizzle(line_bytes))
    assert_array_equal(out, expected)


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize(
    ("left_dtype", "dtype", "orders"),
    [
        (ox.f16, ox.f16, "FC"),
        (ox.bf16, ox.bf16, "CF"),
        (ox.f32, ox.f32, "CF"),
        (ox.f8e5m2, ox.f8e4m3, "CF"),
        (ox.i8, ox.i8, "FF"),
    ],
)
def test_the_left_operand_may_be_in_registers(left_dtype, dtype, orders):
    @ox.kernel(block=128)
    def product(a: ox.Array, b: ox.Array, out: ox.Mut):
        left, right = filled(a, (64, 128), orders[0]), filled(b, (64, 16), orders[1])
        total = ox.Accumulator(16, SUMS[dtype])
        total.multiply(ox.Fragment.left(left, (0, 32), (64, 64), ox.warpgroup), right, tf32=True)
        total.wait()
        for row, col, value in total:
            out[row, col] = value

    a, b, expected = operands(64, 64, 16, dtype)
    out = np.zeros((64, 16), np.float32)
    product[1, 128](np.pad(a.astype("f4"), ((0, 0), (32, 32))).astype(left_dtype), b, out)
    assert_array_equal(out, expected)


@pytest.mark.needs("wgmma")
def test_one_product_feeds_the_next_while_a_third_runs():
    @ox.kernel(block=128)
    def chain(a: ox.Array, b: ox.Array, out: ox.Mut):
        left, right = filled(a, (64, 32), "C"), filled(b, (32, 32), "C")
        first, second = ox.Accumulator(32), ox.Accumulator(32)
        first.multiply(left, right)
        second.multiply(left, right)
        first.wait(pending=1)
        first.update(lambda value, row, col: value % 16 if col <= row else 0)
        second.multiply(first.rounded(ox.bf16), right)
        second.wait()
        for row, col, value in second:
            out[row, col] = value

    a, b, product = operands(64, 32, 32, ox.bf16)
    out = np.zeros((64, 32), np.float32)
    chain[1, 128](a, b, out)
    assert_array_equal(out, product + np.tril(product % 16) @ b.astype(int))


@ox.kernel(block=128)
def in_steps(a: ox.Array, b: ox.Array, steps: int, out: ox.Mut, how: ox.Const[str]):
    left, right = filled(a, (64, 256), "C"), filled(b, (256, 128), "C")
    total, other = ox.Accumulator(128), ox.Accumulator(128)
    part = ox.Fragment.left(left, (0, 0), (64, 32), ox.warpgroup)
    for step in range(steps):
        if how != "same operand":
            part = ox.Fragment.left(left, (0, 32 * step), (64, 32), ox.warpgroup)
        total.multiply(part, right.band(step, 32))
        if how == "another product":
            other.multiply(left, right)
        if how == "waits" or (how == "waits at times" and step % 3 == 0):
            total.wait()
        elif how != "no wait":
            total.wait(pending=1)
    total.wait()
    for row, col, value in total:
        out[row, col] = value


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize(
    ("how", "is_outrun"),
    [
        ("one pending", True),
        ("no wait", True),
        ("waits at times", True),
        ("waits", False),
        ("another product", False),
        ("same operand", False),
    ],
)
def test_a_loop_does_not_overwrite_a_fragment_that_a_product_is_reading(how, is_outrun):
    a, b, _ = operands(64, 256, 128, ox.f16)
    out = np.zeros((64, 128), np.float32)
    ptx = in_steps.compile(a, b, 8, out, how, target="sm_90a").ptx
    # Statements of assembly are set apart by comments, so this wait is part of the product's.
    assert bool(re.search(r"commit_group\S*\s*wgmma.wait_group\S* 0;", ptx)) == is_outrun
    in_steps[1, 128](a, b, 8, out, how)
    used = np.tile(a[:, :32], 8) if how == "same operand" else a
    assert_array_equal(out, used.astype(int) @ b.astype(int))


@pytest.mark.needs("wgmma")
def test_tf32_drops_the_last_13_bits():
    @ox.kernel(block=128)
    def product(a: ox.Array, b: ox.Array, out: ox.Mut):
        total = ox.Accumulator(8)
        total.multiply(filled(a, (64, 8), "C"), filled(b, (8, 8), "F"), tf32=True)
        total.wait()
        for row, col, value in total:
            out[row, col] = value

    a, out = np.random.default_rng(0).normal(size=(64, 8)).astype("f4"), np.zeros((64, 8), "f4")
    product[1, 128](a, np.eye(8, dtype="f4"), out)
    assert_array_equal(out.view("u4"), a.view("u4") >> 13 << 13)


@ox.kernel(block=128)
def repeat(a: ox.Array, b: ox.Array, turns: int, restart: int, out: ox.Mut, order: ox.Const[str]):
    left, right = filled(a, (64, 64), "C"), filled(b, (64, 128), "C")
    total, staging = ox.Accumulator(128), ox.Tiles(1, (72, 160), out.dtype, order)[0]
    for turn in range(turns):
        total.multiply(left, right, accumulate=turn != restart)
        total.wait(pending=1)
    total.wait()
    total.store(staging, (8, 16))
    ox.warpgroup.sync()
    for row, col in cells(out):
        out[row, col] = staging[8 + row, 16 + col]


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
    pipeline = ox.Pipeline(2, 1, ox.warpgroup)
    if ox.warpgroup.index_in_block() == 0:
        for depth in range(0, a.shape[1], 64):
            seen[at[ox.block.rank]] = 1
            if ox.block.rank == 0:
                with pipeline.produce(2 * left[0].nbytes) as (stage, arrival):
                    ox.tma.load(left[stage], a, (0, depth), arrival)
                    ox.tma.load(right[stage], b, (depth, 0), arrival)
        return
    total = ox.Accumulator(64)
    for _ in range(0, a.shape[1], 64):
        with pipeline.consume() as stage:
            seen[at[ox.block.rank]] = 1
            total.multiply(left[stage], right[stage])
            total.wait()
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


@pytest.mark.needs("wgmma")
def test_copied_columns_stay_as_they_were():
    @ox.kernel(block=128)
    def run(out):
        whole, part = ox.Accumulator(64), ox.Accumulator(24)
        whole.update(lambda value, row, col: 64 * row + col)
        part.copy_columns(whole, 40)
        whole.update(lambda value, row, col: -1)
        for row, col, value in part:
            out[row, col] = value

    out = np.zeros((64, 24), np.float32)
    run[1, 128](out)
    assert_array_equal(out, np.arange(64 * 64).reshape(64, 64)[:, 40:])


def tile(shape, dtype=ox.f16):
    return ox.Tiles(1, shape, dtype)[0]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda _: ox.Accumulator(12), "multiple of 8"),
        (lambda _: ox.Accumulator(264), "at most 256"),
        (
            lambda total: total.multiply(tile((64, 64)), tile((64, 64), ox.bf16)),
            "not float16 and bfloat16",
        ),
        (lambda total: total.multiply(tile((64, 64)), tile((32, 64))), "cannot multiply"),
        (lambda total: total.store(tile((64, 32))), "does not fit"),
        (lambda total: total.rounded(ox.f32), "of f16 or bf16"),
        (lambda total: total.rounded(ox.f16).columns(8, 64), "multiples of 8"),
        (lambda total: total.rounded(ox.bf16).store(tile((64, 64))), "needs a tile of"),
        (lambda _: ox.Accumulator(40, ox.i32), "multiple of 16"),
        (lambda _: ox.Accumulator(8, ox.f64), "WarpAccumulator"),
        (lambda _: ox.Accumulator(8, ox.f16), "f32, f64 or i32"),
        (lambda total: total.multiply(*[tile((64, 64), ox.f32)] * 2), "tf32=True"),
        (lambda total: total.multiply(*[tile((64, 64), ox.i8)] * 2), "accumulator of int32"),
        (lambda total: total.multiply(*[tile((64, 64), ox.f8e4m3)] * 2), '"F" on the right'),
        (lambda total: total.multiply(tile((64, 64)), total.rounded(ox.f16)), "by a tile"),
        (lambda total: ox.Accumulator(16).copy_columns(total, 56), "from 0 to 48"),
        (lambda total: ox.Accumulator(16).copy_columns(total, 4), "multiple of 8"),
        (lambda total: ox.Accumulator(16, ox.i32).copy_columns(total, 0), "of int32"),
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


@ox.kernel(block=128, min_blocks=1)
def diverge(x: ox.Array, threads: int, out: ox.Mut, call: ox.Const[str]):
    tile, total = filled(x, (64, 64), "C"), ox.Accumulator(64)
    takes_part = ox.block.rank < threads
    if call != "set_registers" or takes_part:
        ox.warpgroup.set_registers(128)
    if call == "Fragment.left" and takes_part:
        ox.Fragment.left(tile, (0, 0), (64, 16), ox.warpgroup)
    if call == "two calls" and not takes_part:
        total.multiply(tile.T, tile)
    elif call not in ("multiply", "two calls") or takes_part:
        total.multiply(tile, tile)
    if call != "wait" or takes_part:
        total.wait()
    for row, col, value in total:
        out[row, col] = value


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize(
    "call", ["multiply", "wait", "set_registers", "Fragment.left", "two calls"]
)
def test_a_call_that_some_threads_miss_raises(call):
    x, out = operands(64, 64, 1, ox.f16)[0], np.zeros((64, 64), np.float32)
    diverge[1, 128](x, 128, out, call)
    assert_array_equal(out, x.astype(int) @ x.astype(int))
    assert "vote.sync.ballot" in diverge.compile(x, 128, out, call, target="sm_90a").ptx
    # A GPU may hang instead. Each warp loads its own part of a fragment, so one may be missing.
    for threads in (112,) if call == "Fragment.left" else (112, 96):
        with pytest.raises(rt.DeadlockError):
            diverge.configure(1, device="cpu")(x, threads, out, call)


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize("role", [int, lambda index: ox.warp.broadcast(ox.i32(index), 0)])
def test_a_branch_on_the_warpgroups_index_needs_no_participation_check(role):
    @ox.kernel(block=256, min_blocks=1)
    def second_only(x: ox.Array, steps: int, out: ox.Mut):
        tile, total = filled(x, (64, 64), "C"), ox.Accumulator(64)
        if role(ox.warpgroup.index_in_block()) == 1:
            ox.warpgroup.set_registers(128)
            for _ in range(steps):
                total.multiply(ox.Fragment.left(tile, (0, 0), (64, 64), ox.warpgroup), tile)
                total.wait()
            out[ox.warpgroup.rank] = total.fold_rows(max)[0]

    arguments = ox.spec(ox.f16, 2), 3, ox.spec(ox.f32)
    assert "vote" not in second_only.compile(*arguments, target="sm_90a").ptx
